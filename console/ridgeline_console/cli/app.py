"""The `ridgeline` command."""

import sys
from typing import Annotated

import typer

from ridgeline.errors import InputError, RidgelineError
from ridgeline.scheduler.daemon import ensure_dispatcher
from ridgeline_console.cli import (
    completion,
    console,
    data,
    evaluation,
    export,
    installation,
    launch,
    listing,
    queue,
    results,
    run_control,
)
from ridgeline_console.rendering.style import force_ascii_output, is_ascii_locale
from ridgeline_console.rendering.text import sanitize_lines

_HELP = """Launch, watch and compare reinforcement-learning runs.

With no command, or with selectors alone, it opens the console.

\b
Examples:
  ridgeline run demo --console
  ridgeline viewing-direction
"""

app = typer.Typer(
    cls=console.DefaultCommandGroup,
    help=_HELP,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMAND_MODULES = (
    launch,
    listing,
    run_control,
    queue,
    results,
    export,
    evaluation,
    console,
    data,
    installation,
)
"""In the order of `--help`."""
for module in _COMMAND_MODULES:
    app.add_typer(module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        import importlib.metadata

        print(f"ridgeline {importlib.metadata.version('ridgeline')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    arguments = sys.argv[1:]
    if "--ascii" in arguments or is_ascii_locale():
        force_ascii_output(sys.stdout)
        force_ascii_output(sys.stderr)
    if completion.is_bash_completion_request():
        completion.complete_for_bash(lambda: app(prog_name="ridgeline"))
        return
    try:
        ensure_dispatcher()
        app(arguments, prog_name="ridgeline")
    except RidgelineError as error:
        _exit_with_error(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        _exit_with_error(f"{location}{error.strerror or error}. Fix that and try again.", 1)


def _exit_with_error(message: str, exit_status: int) -> None:
    print(*sanitize_lines(message), sep="\n", file=sys.stderr)
    sys.exit(exit_status)
