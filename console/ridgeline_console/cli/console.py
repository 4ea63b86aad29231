"""The commands that open the console: `console`, which is the default, and `watch`."""

import difflib
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ridgeline.common.paths import get_runs_directory
from ridgeline.errors import InputError
from ridgeline_console.cli.options import (
    OptionalSelectorsArgument,
    RunArgument,
    RunsDirectoryOption,
)
from ridgeline_console.rendering.style import force_ascii_output, is_ascii_locale

app = typer.Typer()

AsciiOption = Annotated[bool, typer.Option("--ascii", help="Use only ASCII characters.")]


class DefaultCommandGroup(TyperGroup):
    """Dispatches to `console` unless the arguments begin with a command or a top-level option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        option_names = [name for option in self.get_params(ctx) for name in option.opts]
        # Completion parses leniently, and must list the commands on an empty line.
        if args[0] not in (*self.commands, *option_names) if args else not ctx.resilient_parsing:
            args = ["console", *args]
        return super().parse_args(ctx, args)


# A mistyped command is parsed as a selector; errors about its options must not hide the typo.
@app.command("console", context_settings={"ignore_unknown_options": True})
def start_console(
    context: typer.Context,
    selectors: OptionalSelectorsArgument = None,
    ascii: AsciiOption = False,
    runs: RunsDirectoryOption = None,
) -> None:
    """Open the console, as `ridgeline` does with no command.

    Example: ridgeline console demo pitch=-45
    """
    try:
        open_console(get_runs_directory(runs), selectors or [], ascii)
    except InputError:
        if selectors:
            _diagnose_unknown_word(
                selectors[0], get_runs_directory(runs), context.find_root().command
            )
        raise


@app.command("watch")
def watch_run(
    run: RunArgument, ascii: AsciiOption = False, runs: RunsDirectoryOption = None
) -> None:
    """Watch a run's newest checkpoint play, without affecting its training.

    For a world model, `p` steers its actor along a principal component.

    Example: ridgeline watch demo-3f
    """
    from ridgeline.common.user_code import require_trust
    from ridgeline.runs.code_snapshot import get_process_options
    from ridgeline.runs.selectors import find_run

    selected_run = find_run(get_runs_directory(runs), run)
    selected_run.parse_settings()  # raises if the run is unreadable
    get_process_options(selected_run)  # raises if its code is untrusted
    for module in () if selected_run.metadata.user_snapshot else selected_run.user_modules:
        require_trust(module)
    open_console(get_runs_directory(runs), [selected_run.id], ascii, page="watch")


def _diagnose_unknown_word(word: str, root: Path, group: Any) -> None:
    """Raise a specific `InputError` if `word` is neither a command nor a selector."""
    from ridgeline.runs.selectors import find_runs

    try:
        find_runs(root, [word])
    except InputError:
        if word.startswith("-"):
            raise InputError(f"There is no option {word}. See `ridgeline --help`.") from None
        if nearest := difflib.get_close_matches(word.lower(), group.commands, n=1):
            raise InputError(
                f"No run matches {word!r}. Did you mean to begin with `ridgeline {nearest[0]}`?"
            ) from None
        raise


_SWITCH_INTERVAL_SECONDS = 0.001
"""The GIL switch interval: bounds how long a file-reading thread delays key handling."""
_GC_THRESHOLD = 20_000
"""At Python's default of 700, opening one page triggers a full garbage collection."""
_MAX_FPS = 240
"""A render that follows a key's first frame waits up to two frames: 33 ms at 60 fps."""


def open_console(
    root: Path, selectors: Sequence[str], ascii: bool = False, *, page: str = "runs"
) -> None:
    """Run the console on the runs in `root` that match `selectors`, until the user quits."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise InputError(
            "The console needs a terminal (over SSH, pass -t). Without one, use `ridgeline ls`."
        )
    if ascii := ascii or is_ascii_locale() or sys.stderr.encoding == "ascii":
        force_ascii_output(sys.stderr)  # Textual renders to stderr
    os.environ.setdefault("TEXTUAL_FPS", str(_MAX_FPS))  # Textual reads it on import
    gc.disable()  # startup allocates many objects and almost no garbage
    from ridgeline.runs.run import list_run_paths
    from ridgeline_console.tui.app import ConsoleApp

    app = ConsoleApp(root, selectors, ascii=ascii, page=page)
    if not app.run_list.listing.runs:
        list_run_paths(root)  # raises if the directory cannot be listed
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    gc.enable()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    app.run()
    if app.return_code:
        sys.exit(app.return_code)
