"""The commands `report` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ridgeline.errors import InputError
from ridgeline_console.cli.options import (
    ColumnsOption,
    OptionalSelectorsArgument,
    RowsOption,
    RunsDirectoryOption,
    find_readable_runs,
)
from ridgeline_console.cli.output import (
    get_stdout,
    print_notes,
)
from ridgeline_console.rendering.text import sanitize_text

if TYPE_CHECKING:
    pass

app = typer.Typer()


@app.command("report")
def create_report(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")],
    selectors: OptionalSelectorsArgument = None,
    rows: RowsOption = None,
    columns: ColumnsOption = None,
    play: Annotated[
        bool | None,
        typer.Option(
            "--play/--no-play",
            help="Render views and record videos, which is slow. Default: all runs except "
            "those that would import user code.",
            show_default=False,
        ),
    ] = None,
    runs: RunsDirectoryOption = None,
) -> None:
    """Write an HTML page of results, with its figures and tables as files.

    Example: ridgeline report viewing-direction --out report
    """
    selected_runs = find_readable_runs(runs, selectors)
    from ridgeline.results.output_directory import OutputDirectory
    from ridgeline.results.report.page import write_report

    page = write_report(
        selected_runs,
        OutputDirectory(out, "report"),
        lambda message: print_notes([message]),
        rows=rows or (),
        columns=columns or (),
        play=play,
    )
    get_stdout().print(sanitize_text(page), soft_wrap=True)


@app.command("export")
def export_runs(
    selectors: OptionalSelectorsArgument = None,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write TensorBoard's event files here.")
    ] = None,
    results: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write reduced copies here, for `compare --runs DIR`."),
    ] = None,
    runs: RunsDirectoryOption = None,
) -> None:
    """Export runs for TensorBoard, or as reduced copies for version control.

    \b
    Examples:
      ridgeline export demo --tensorboard events
      ridgeline export viewing-direction --results results
    """
    from ridgeline.results.export import export_results, export_tensorboard_events
    from ridgeline.results.output_directory import OutputDirectory

    if not tensorboard and not results:
        raise InputError("Specify an output: --tensorboard DIR or --results DIR.")
    selected_runs = [run for run in find_readable_runs(runs, selectors) if not run.read_error]
    count = f"{len(selected_runs):,} run{'s' if selected_runs[1:] else ''}"
    if tensorboard:
        export_tensorboard_events(selected_runs, OutputDirectory(tensorboard, "events"))
        print_notes([f"Wrote {count}. View them with: tensorboard --logdir {tensorboard}"])
    if results:
        export_results(selected_runs, OutputDirectory(results, "results"))
        print_notes([f"Wrote {count}. View them with: ridgeline compare --runs {results}"])
