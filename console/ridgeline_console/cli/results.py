"""The commands `compare` and `falls`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ridgeline.errors import InputError
from ridgeline_console.cli.options import (
    ColumnsOption,
    JsonOption,
    OptionalSelectorsArgument,
    RowsOption,
    RunsDirectoryOption,
    find_readable_runs,
    make_integer_option,
)
from ridgeline_console.cli.output import (
    get_render_style,
    get_stdout,
    write_data,
    write_json,
)
from ridgeline_console.rendering.text import sanitize_text

if TYPE_CHECKING:
    from ridgeline.results.falls import FallStatistics
    from ridgeline.results.text_tables import TextTable
    from ridgeline.runs.run import Run


app = typer.Typer()

_PIPE_WIDTH = 80
"""The width of charts and maps if stdout is not a terminal."""
_MAP_HEIGHT = 40

TableFormat = Literal["table", "md", "csv", "json", "latex"]
EachSeedOption = Annotated[bool, typer.Option("--each-seed", help="Show each run separately.")]


@app.command("compare")
def compare_runs(
    selectors: OptionalSelectorsArgument = None,
    output_format: Annotated[
        TableFormat, typer.Option("--format", case_sensitive=False, help="Output format.")
    ] = "table",
    json: JsonOption = False,
    rows: RowsOption = None,
    columns: ColumnsOption = None,
    measure: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="score, progress, goal_rate, success_rate or normalised."
        ),
    ] = None,
    all_published: Annotated[
        bool, typer.Option("--all-published", help="On Atari, list every published system.")
    ] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Show the settings that differ.")] = False,
    curve: Annotated[
        str | None, typer.Option(metavar="METRIC", help="Plot this metric's curves.")
    ] = None,
    time: Annotated[bool, typer.Option("--time", help="Plot by wall time, not by steps.")] = False,
    smooth: Annotated[
        int, make_integer_option(min=1, metavar="ROWS", help="Moving average window, in rows.")
    ] = 1,
    each_seed: EachSeedOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Compare runs: evaluation results over seeds, curves or settings.

    \b
    Examples:
      ridgeline compare viewing-direction
      ridgeline compare my-sweep --rows lr --columns pitch --format latex
      ridgeline compare demo --curve score --smooth 5
    """
    from ridgeline.results.formats import format_result_tables, format_text_table
    from ridgeline.results.groups import group_runs_by_label
    from ridgeline.results.tables import make_result_tables
    from ridgeline.results.text_tables import make_settings_table, make_text_tables

    output_format = "json" if json else output_format
    if curve is None and (time or smooth > 1):
        raise InputError("--time and --smooth are for curves. Add --curve score.")
    if curve is not None and (diff or output_format != "table"):
        raise InputError("--curve only plots. `ridgeline metrics RUN` prints the numbers.")
    if (curve is not None or diff) and (rows or columns or measure):
        raise InputError("--rows, --columns and --measure do not apply to --curve or --diff.")
    if curve is None and not diff and each_seed:
        raise InputError("--each-seed requires --curve or --diff. --json has each seed's result.")
    selected_runs = find_readable_runs(runs, selectors)
    if curve is not None:
        _print_curves(
            group_runs_by_label(selected_runs, merge_seeds=not each_seed), curve, time, smooth
        )
    elif diff:
        runs_by_label = group_runs_by_label(selected_runs, merge_seeds=False)
        if (
            not each_seed
            and len(merged := group_runs_by_label(selected_runs, merge_seeds=True)) > 1
        ):
            runs_by_label = merged
        text_table = make_settings_table(
            {name: members[0] for name, members in runs_by_label.items()}
        )
        if output_format == "table":
            _print_tables([text_table])
        else:
            write_data(format_text_table(text_table, output_format).encode())
    else:
        tables = make_result_tables(selected_runs, rows or (), columns or (), measure or ())
        if output_format == "table":
            _print_tables(make_text_tables(tables, all_published=all_published))
        else:
            write_data(
                format_result_tables(tables, output_format, all_published=all_published).encode()
            )


@app.command("falls")
def show_falls(
    selectors: OptionalSelectorsArgument = None,
    test: Annotated[
        bool | None,
        typer.Option(
            "--test/--training",
            help="Evaluation or training episodes. Default: evaluation, if every group has one.",
            show_default=False,
        ),
    ] = None,
    after: Annotated[
        int | None, make_integer_option(min=0, metavar="STEP", help="Episodes after this step.")
    ] = None,
    until: Annotated[
        int | None, make_integer_option(min=0, metavar="STEP", help="Episodes up to this step.")
    ] = None,
    last: Annotated[
        int | None,
        make_integer_option(min=1, help="Each run's last N: 1,000 unless --after is given."),
    ] = None,
    each_seed: EachSeedOption = False,
    json: JsonOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Map where episodes on the path ended in a fall, and plot pitch under gaze control.

    \b
    Examples:
      ridgeline falls viewing-direction
      ridgeline falls demo pitch=-45 --after 50000 --until 100000
    """
    from ridgeline.results.falls import (
        DEFAULT_WINDOW_EPISODES,
        EpisodeWindow,
        is_path_run,
        pool_evaluation_falls,
        pool_training_falls,
    )
    from ridgeline.results.groups import get_final_result, group_runs_by_label
    from ridgeline.results.records import make_falls_json
    from ridgeline.results.text_tables import make_falls_table
    from ridgeline_console.rendering.fall_map import render_fall_legend, render_fall_maps

    selected_runs = [run for run in find_readable_runs(runs, selectors) if is_path_run(run)]
    if not selected_runs:
        raise InputError("None of these runs is on the path, and only the path has falls.")
    runs_by_label = group_runs_by_label(selected_runs, merge_seeds=not each_seed)
    if (after, until, last) != (None, None, None):
        if test:
            raise InputError("--after, --until and --last select training episodes. Drop --test.")
        if after is not None and until is not None and after >= until:
            raise InputError("--after must be less than --until. Swap them.")
    elif test is None:
        test = all(any(map(get_final_result, members)) for members in runs_by_label.values())
    if test:
        episodes = "evaluation episodes"
        falls_by_label = {
            name: pool_evaluation_falls(members) for name, members in runs_by_label.items()
        }
    else:
        window = EpisodeWindow(
            after, until, last or (DEFAULT_WINDOW_EPISODES if after is None else None)
        )
        episodes = str(window)
        falls_by_label = {
            name: pool_training_falls(members, window) for name, members in runs_by_label.items()
        }
    if json:
        write_json(
            [
                {"label": name, "runs": [run.id for run in runs_by_label[name]], "test": bool(test)}
                | make_falls_json(falls)
                for name, falls in falls_by_label.items()
            ]
        )
        return
    get_stdout().print(
        render_fall_maps(falls_by_label, get_render_style(), _get_output_width(), _MAP_HEIGHT),
        width=_get_output_width(),
    )
    if any(falls.course for falls in falls_by_label.values()):
        get_stdout().print(render_fall_legend(get_render_style()), end="\n\n")
    _print_tables([make_falls_table(falls_by_label, episodes)])
    if any(falls.mean_pitches for falls in falls_by_label.values()):
        _print_pitch_chart(falls_by_label)


def _print_tables(text_tables: Sequence["TextTable"]) -> None:
    from ridgeline_console.rendering.tables import ResultsTable

    for index, text_table in enumerate(text_tables):
        get_stdout().line(bool(index))
        get_stdout().print(ResultsTable(text_table, get_render_style()))


def _print_curves(
    runs_by_label: dict[str, tuple["Run", ...]], name: str, by_time: bool, smoothing: int
) -> None:
    from ridgeline.results.metric_history import read_curves
    from ridgeline_console.rendering.charts import Chart, Series

    curves = read_curves(runs_by_label, name, "time" if by_time else "step", smoothing)
    step_label = "work done in its phase" if "/" in name else "agent steps"
    get_stdout().print(
        f"{sanitize_text(name)} by {'wall by_time' if by_time else step_label}", style="bold"
    )
    series = [Series(label, seeds) for label, seeds in curves.items()]
    get_stdout().print(
        Chart(series, get_render_style(), x_is_time=by_time), width=_get_output_width()
    )


def _print_pitch_chart(falls_by_label: dict[str, "FallStatistics"]) -> None:
    from ridgeline_console.rendering.charts import PITCH_CHART_TITLE, make_pitch_chart

    chart, axes = make_pitch_chart(falls_by_label, get_render_style())
    get_stdout().print(f"\n{PITCH_CHART_TITLE.capitalize()}", style="bold")
    get_stdout().print(chart, width=_get_output_width())
    get_stdout().print(axes, style=get_render_style().palette.muted)


def _get_output_width() -> int:
    return get_stdout().width if sys.stdout.isatty() else _PIPE_WIDTH
