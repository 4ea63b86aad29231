"""Command output: data to stdout; notes and progress bars to stderr."""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from ridgeline_console.rendering.style import RenderStyle, is_ascii_locale
from ridgeline_console.rendering.text import sanitize_text

if TYPE_CHECKING:
    from rich.console import Console


_UNLIMITED_WIDTH = 100_000


def get_render_style() -> RenderStyle:
    return RenderStyle(ascii=sys.stdout.encoding == "ascii" or is_ascii_locale())


@functools.cache
def get_stdout() -> "Console":
    """Return a console that ignores markup, and does not wrap or truncate unless it is a TTY."""
    return _make_console(stderr=False, width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)


@functools.cache
def get_stderr() -> "Console":
    return _make_console(stderr=True, soft_wrap=True)


def print_notes(notes: Iterable[str]) -> None:
    """Print each note on its own line of stderr."""
    if text := "\n".join(map(sanitize_text, notes)):
        get_stderr().out(text)


def write_data(data: bytes) -> None:
    """Write machine-readable bytes to stdout, bypassing the locale's encoding."""
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def write_json(value: Any) -> None:
    write_data(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _make_console(**options: Any) -> "Console":
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, **options)


def show_progress_bar(title: str, counts: Iterable[Sequence[int]]) -> None:
    """Consume the (completed, total) pairs of `counts`, showing a bar if stderr is a terminal."""
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    quiet = not get_stderr().is_terminal
    with Progress(*columns, console=get_stderr(), transient=True, disable=quiet) as bar:
        task = bar.add_task(title, total=None)
        for completed, total in counts:
            bar.update(task, completed=completed, total=total)
