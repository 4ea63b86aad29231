"""The commands `pause`, `resume`, `stop`, `wait`, `rm` and `prune`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ridgeline.errors import InputError
from ridgeline_console.cli.options import (
    JsonOption,
    LatestCodeOption,
    OptionalSelectorsArgument,
    OverridesOption,
    RunsDirectoryOption,
    SelectorsArgument,
    find_selected_runs,
)
from ridgeline_console.cli.output import print_notes
from ridgeline_console.cli.run_status import (
    exit_with_summary,
    print_operation_result,
    require_exit,
)

if TYPE_CHECKING:
    pass


app = typer.Typer()


@app.command("pause")
def pause_runs(selectors: SelectorsArgument, runs: RunsDirectoryOption = None) -> None:
    """Checkpoint runs and end their workers, which frees the GPU.

    Example: ridgeline pause demo pitch=0
    """
    from ridgeline.scheduler import run_control

    result = run_control.pause_runs(find_selected_runs(runs, selectors))
    result.runs = require_exit(result.runs)
    print_operation_result(result)


@app.command("resume")
def resume_runs(
    selectors: SelectorsArgument,
    changes: OverridesOption = None,
    slurm: Annotated[
        bool | None,
        typer.Option("--slurm/--local", help="Where to resume.", show_default="where it ran"),
    ] = None,
    latest_code: LatestCodeOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Queue runs again, to resume from their last checkpoint. Returns immediately.

    --set may change `steps`, `device`, `agent.workers`, and the tables `eval`, `checkpoint`,
    `queue` and `slurm`. After a reboot, `ridgeline resume state=killed` restarts what was running.

    Example: ridgeline resume demo --set steps=1e6
    """
    from ridgeline.scheduler import run_control
    from ridgeline.settings.sweeps import parse_overrides

    overrides = parse_overrides(changes or [])
    result = run_control.resume_runs(
        find_selected_runs(runs, selectors), overrides, to_slurm=slurm, latest_code=latest_code
    )
    print_operation_result(result)
    raise typer.Exit(any(run.state == "failed" for run in result.runs))


@app.command("stop")
def stop_runs(selectors: SelectorsArgument, runs: RunsDirectoryOption = None) -> None:
    """Checkpoint runs and mark them as stopped. They can still be resumed.

    Example: ridgeline stop viewing-direction
    """
    from ridgeline.scheduler import run_control

    result = run_control.stop_runs(find_selected_runs(runs, selectors))
    result.runs = require_exit(result.runs)
    print_operation_result(result)


@app.command("wait")
def wait_for_runs(
    selectors: OptionalSelectorsArgument = None,
    json: JsonOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Show progress until runs end. Ctrl-C leaves them running.

    Example: ridgeline wait demo && ridgeline compare demo
    """
    from ridgeline_console.cli.progress import show_progress

    selected_runs = find_selected_runs(runs, selectors)
    exit_with_summary(show_progress(selected_runs) if selected_runs else [], json)


@app.command("rm")
def remove_runs(
    selectors: SelectorsArgument,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Skip the confirmation.")] = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Delete runs, after listing them and asking for confirmation.

    Example: ridgeline rm state=failed
    """
    from humanize import naturalsize

    from ridgeline.scheduler.deletion import (
        delete_runs,
        exclude_unnamed_results,
        measure_disk_usage,
        require_inactive,
    )

    result = exclude_unnamed_results(find_selected_runs(runs, selectors), selectors)
    print_notes(result.notes)
    if not (selected_runs := result.runs):
        return
    require_inactive(selected_runs)
    sizes = [measure_disk_usage(run.directory) for run in selected_runs]
    print_notes(
        f"{run.id}  {run.state}  {naturalsize(size)}"
        for run, size in zip(selected_runs, sizes, strict=True)
    )
    description = (
        f"{len(selected_runs):,} run{'s' * (len(selected_runs) > 1)} ({naturalsize(sum(sizes))})"
    )
    if not yes and not sys.stdin.isatty():
        raise InputError("Nothing was deleted: confirmation requires a terminal. Pass --yes.")
    if yes or typer.confirm(f"Delete {description}?", err=True):
        delete_runs(selected_runs)
        print_notes([f"Deleted {description}."])


@app.command("prune")
def prune_runs(selectors: SelectorsArgument, runs: RunsDirectoryOption = None) -> None:
    """Drop finished runs' replay and optimiser state, keeping weights and results.

    A pruned run can be evaluated, watched and started from, but not extended.

    Example: ridgeline prune semantic-exploration
    """
    from ridgeline.scheduler import deletion

    print_operation_result(deletion.prune_runs(find_selected_runs(runs, selectors)), "pruned")
