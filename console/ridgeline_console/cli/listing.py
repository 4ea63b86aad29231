"""The commands that inspect runs: `ls`, `show`, `logs` and `metrics`."""

import enum
import sys
import time
from typing import Annotated

import typer

from ridgeline.common.paths import get_runs_directory
from ridgeline.errors import InputError
from ridgeline_console.cli.options import (
    JsonOption,
    OptionalSelectorsArgument,
    RunArgument,
    RunsDirectoryOption,
    find_selected_runs,
)
from ridgeline_console.cli.output import (
    get_render_style,
    get_stderr,
    get_stdout,
    write_data,
    write_json,
)
from ridgeline_console.rendering.text import sanitize_lines, sanitize_text

app = typer.Typer()


class RowFormat(enum.StrEnum):
    CSV = "csv"
    JSON = "json"


@app.command("ls")
def list_runs(
    selectors: OptionalSelectorsArgument = None,
    json: JsonOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """List runs.

    Example: ridgeline ls demo pitch=-45
    """
    from ridgeline_console.rendering.runs import render_run_list

    selected_runs = find_selected_runs(runs, selectors)
    if json:
        write_json([run.to_json() for run in selected_runs])
    elif selected_runs:
        get_stdout().print(
            render_run_list(selected_runs, get_stdout().width, get_render_style()), soft_wrap=True
        )
    else:
        get_stderr().print(
            f"No runs in {sanitize_text(get_runs_directory(runs))}. Try `ridgeline run demo`."
        )


@app.command("show")
def show_run(
    selector: RunArgument, json: JsonOption = False, runs: RunsDirectoryOption = None
) -> None:
    """Show a run's state, results, provenance and settings.

    Example: ridgeline show demo-3f
    """
    from ridgeline.runs.selectors import find_run
    from ridgeline_console.rendering.details import render_run_details

    run = find_run(get_runs_directory(runs), selector)
    if run.read_error:
        raise InputError(run.read_error)
    if json:
        write_json(run.to_json())
    else:
        get_stdout().print(render_run_details(run, get_render_style()))


@app.command("logs")
def print_logs(
    selector: RunArgument,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")
    ] = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Print a run's log.

    Example: ridgeline logs demo-3f -f
    """
    from ridgeline.runs.jsonl import LineTailer
    from ridgeline.runs.run import ACTIVE_STATES, read_run
    from ridgeline.runs.selectors import find_run

    run = find_run(get_runs_directory(runs), selector)
    tailer = LineTailer(run.directory.log_file)
    while True:
        is_active = follow and read_run(run.directory.path).state in ACTIVE_STATES
        while data := tailer.read(1 << 20)[0]:
            lines = sanitize_lines(data.decode(errors="replace"))
            sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()
        if not is_active:
            return
        time.sleep(0.3)


@app.command("metrics")
def print_metrics(
    selector: RunArgument,
    output_format: Annotated[
        RowFormat, typer.Option("--format", case_sensitive=False, help="Output format.")
    ] = RowFormat.CSV,
    episodes: Annotated[
        bool, typer.Option("--episodes", help="Print a row per training episode instead.")
    ] = False,
    phases: Annotated[
        bool, typer.Option("--phases", help="Print the rows of pretraining and cloning instead.")
    ] = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Print a run's metrics.

    Example: ridgeline metrics demo-3f --format csv > curve.csv
    """
    import msgspec

    from ridgeline.results.formats import format_csv
    from ridgeline.runs.jsonl import read_rows
    from ridgeline.runs.selectors import find_run

    if episodes and phases:
        raise InputError("--episodes and --phases are different tables. Give one of them.")
    directory = find_run(get_runs_directory(runs), selector).directory
    path = directory.metrics_file
    if episodes or phases:
        path = directory.episodes_file if episodes else directory.phases_file
    rows = read_rows(path, dict)
    if output_format is RowFormat.JSON:
        write_data(msgspec.json.encode(rows) + b"\n")
        return
    names = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
    write_data(format_csv(rows, names).encode())
