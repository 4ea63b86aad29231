"""The `queue` command and its subcommands `hold`, `release` and `front`."""

from typing import TYPE_CHECKING

import typer

from ridgeline.common.paths import get_runs_directory
from ridgeline_console.cli.options import (
    JsonOption,
    OptionalSelectorsArgument,
    RunsDirectoryOption,
    SelectorsArgument,
    find_selected_runs,
)
from ridgeline_console.cli.output import print_notes, write_json
from ridgeline_console.cli.run_status import print_operation_result

if TYPE_CHECKING:
    pass


app = typer.Typer()
queue_app = typer.Typer(invoke_without_command=True, subcommand_metavar="[COMMAND]")
app.add_typer(queue_app, name="queue")


@queue_app.callback()
def show_queue(
    context: typer.Context, json: JsonOption = False, runs: RunsDirectoryOption = None
) -> None:
    """List your queue on this host, or hold, release or reorder its runs.

    There is one queue for all your runs directories; --runs filters it to one directory.

    Example: ridgeline queue front twm-3f
    """
    if context.invoked_subcommand:
        return
    from ridgeline.scheduler.queue_control import list_queue
    from ridgeline_console.cli.progress import show_queue_order

    selected_runs = list_queue()
    if runs:
        root = get_runs_directory(runs).resolve()
        selected_runs = [run for run in selected_runs if run.directory.path.parent == root]
    if json:
        write_json([run.to_json() for run in selected_runs])
    elif selected_runs:
        show_queue_order(selected_runs)
    else:
        print_notes(["The queue is empty."])


@queue_app.command("hold")
def hold_queued_runs(selectors: SelectorsArgument, runs: RunsDirectoryOption = None) -> None:
    """Prevent queued runs from starting.

    Example: ridgeline queue hold semantic-exploration game=Alien
    """
    from ridgeline.scheduler import queue_control

    print_operation_result(queue_control.hold_runs(find_selected_runs(runs, selectors)), "held")


@queue_app.command("release")
def release_held_runs(
    selectors: OptionalSelectorsArgument = None, runs: RunsDirectoryOption = None
) -> None:
    """Let held runs start; with no selector, all of them.

    Example: ridgeline queue release
    """
    from ridgeline.scheduler import queue_control

    print_operation_result(
        queue_control.release_runs(find_selected_runs(runs, selectors) if selectors else None),
        "released",
    )


@queue_app.command("front")
def move_runs_to_front(selectors: SelectorsArgument, runs: RunsDirectoryOption = None) -> None:
    """Make queued runs the next to start.

    Example: ridgeline queue front twm-3f
    """
    from ridgeline.scheduler import queue_control

    print_operation_result(
        queue_control.move_to_front(find_selected_runs(runs, selectors)), "moved to the front"
    )
