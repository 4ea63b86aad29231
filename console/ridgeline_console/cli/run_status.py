"""Waiting for runs, and reporting their state in a command's output and exit status."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import typer

from ridgeline.errors import RidgelineError
from ridgeline_console.cli.output import get_stderr, get_stdout, print_notes, write_json
from ridgeline_console.rendering.text import sanitize_text

if TYPE_CHECKING:
    from ridgeline.runs.run import Run
    from ridgeline.scheduler.run_control import OperationResult

INTERRUPTED_EXIT_STATUS = 130
"""The shell convention for SIGINT: 128 + 2."""


def follow_runs(runs: "list[Run]", json: bool) -> "list[Run]":
    """Show progress and return the runs' final state. Ctrl-C pauses them and exits."""
    from ridgeline.runs.run import read_run
    from ridgeline.scheduler.run_control import pause_runs

    try:
        from ridgeline_console.cli.progress import show_progress

        return show_progress(runs)
    except KeyboardInterrupt:
        get_stderr().print("\nPausing. Repeat the command to resume.")
        require_exit(pause_runs([read_run(run.directory.path) for run in runs]).runs)
        exit_with_summary(
            [read_run(run.directory.path) for run in runs],
            json,
            exit_status=INTERRUPTED_EXIT_STATUS,
        )


def require_exit(runs: Sequence["Run"]) -> list["Run"]:
    """Wait for the workers of `runs` to exit after a pause or stop request; raise on timeout."""
    from ridgeline.scheduler.polling import wait_for_exit

    updated_runs = wait_for_exit(runs)
    for run in updated_runs:
        if run.state == "running":
            raise RidgelineError(
                f"{run.id} has not responded yet; the request is still pending. "
                f"Its worker is process {run.status.pid} on {run.status.host}."
            )
    return updated_runs


def exit_with_summary(
    runs: Sequence["Run"], json: bool, *, ids_only: bool = False, exit_status: int = 0
) -> NoReturn:
    """Print the state of `runs`, and exit with status 1 if any failed or is stuck in the queue."""
    failed_runs = [
        run for run in runs if run.state in ("failed", "killed", "unreachable", "unreadable")
    ]
    if json:
        write_json([run.to_json() for run in runs])
    elif ids_only:
        print(*(sanitize_text(run.id) for run in runs), sep="\n")
    else:
        from ridgeline_console.cli.progress import show_results

        show_results(runs)
    if json or ids_only or not get_stdout().is_terminal:
        print_notes(f"{run.id} {run.state}: {run.message}" for run in failed_runs)
    is_stuck = not ids_only and any(run.state == "queued" for run in runs)
    raise typer.Exit(exit_status or bool(failed_runs or is_stuck))


def print_operation_result(result: "OperationResult", action: str = "") -> None:
    """Print a line for each run, with `action` or else its state, and then the notes."""
    lines = [
        f"{run.id} {action}"
        if action
        else f"{run.id} {run.state} at step {run.step:,}. {run.message}"
        for run in result.runs
    ]
    lines += result.notes
    print_notes([line.strip() for line in lines] or ["There was nothing to do."])
