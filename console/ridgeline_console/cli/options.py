"""Arguments and options that several commands share."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ridgeline.common.numbers import SpellingError, parse_number
from ridgeline.common.paths import get_runs_directory
from ridgeline.errors import InputError
from ridgeline_console.cli import completion
from ridgeline_console.cli.output import print_notes

if TYPE_CHECKING:
    from ridgeline.runs.run import Run

_SELECTOR_HELP = "A run id, a unique prefix, a glob, a study's name or KEY=VALUE."

SelectorsArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="SELECTOR...", help=_SELECTOR_HELP, autocompletion=completion.complete_selectors
    ),
]
OptionalSelectorsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SELECTOR...]",
        help=_SELECTOR_HELP,
        show_default=False,
        autocompletion=completion.complete_selectors,
    ),
]
RunArgument = Annotated[
    str,
    typer.Argument(
        metavar="RUN",
        help="A selector that matches one run.",
        autocompletion=completion.complete_run_ids,
    ),
]
PresetsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PRESET...]",
        help="Stacked left to right.",
        show_default=False,
        autocompletion=completion.complete_presets,
    ),
]
RunsDirectoryOption = Annotated[
    Path | None,
    typer.Option("--runs", metavar="DIR", help="Runs directory: $RIDGELINE_RUNS, or else ./runs."),
]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a setting. May be repeated.",
        autocompletion=completion.complete_overrides,
    ),
]
PresetFileOption = Annotated[
    Path | None,
    typer.Option("--file", metavar="FILE", help="More presets, or a run's settings.toml."),
]
LatestCodeOption = Annotated[
    bool, typer.Option("--latest-code", help="Execute the current code, not that of the launch.")
]
RowsOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY", help="A setting that varies by row.")
]
ColumnsOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY", help="A setting that varies by column.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def make_integer_option(*, min: int, max: float = math.inf, metavar: str = "N", help: str) -> Any:
    """Return a Typer option that accepts the same spellings as an integer setting, such as `2M`."""
    valid_range = f"at least {min:,}" if max == math.inf else f"from {min:,} to {max:,}"

    def parse_integer(text: str | int) -> int:
        try:
            if min <= (number := parse_number(str(text), integer=True)) <= max:
                return int(number)
        except SpellingError as error:
            raise typer.BadParameter(f"{text}. {error}") from None
        except ValueError:
            pass
        raise typer.BadParameter(f"{text}. Use an integer, {valid_range}.")

    return typer.Option(parser=parse_integer, metavar=metavar, help=f"{help}  [{valid_range}]")


def find_selected_runs(runs: Path | None, selectors: Sequence[str] | None) -> list["Run"]:
    """Return the runs in the `--runs` directory that match `selectors`."""
    from ridgeline.runs.selectors import find_runs

    return find_runs(get_runs_directory(runs), selectors or [])


def find_readable_runs(runs: Path | None, selectors: Sequence[str] | None) -> list["Run"]:
    """Return the selected runs, requiring a readable one. Read errors are printed to stderr."""
    selected_runs = find_selected_runs(runs, selectors)
    if not selected_runs:
        raise InputError(
            f"There are no runs in {get_runs_directory(runs)}. Try `ridgeline run demo`."
        )
    if all(run.read_error for run in selected_runs):
        raise InputError(selected_runs[0].read_error)
    print_notes(run.read_error for run in selected_runs if run.read_error)
    return selected_runs
