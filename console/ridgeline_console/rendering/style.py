"""Palettes, the render style, and the fallback for ASCII-only terminals."""

import codecs
import io
import os
import sys
from typing import NamedTuple, TextIO

from rich.cells import cell_len


class Palette(NamedTuple):
    """Colors in Rich's syntax.

    The hues follow the colorblind-safe Okabe-Ito palette. Each is one of xterm's 256 colors,
    because most terminals report no more over SSH.
    """

    muted: str
    """Labels, axes and other secondary text."""
    faint: str
    """Borders and the empty part of progress bars."""
    selection: str
    """Background of the row under the cursor."""
    accent: str
    success: str
    warning: str
    error: str
    series: tuple[str, ...]
    """One color per chart series."""
    bands: tuple[str, ...]
    """The `series` hues at lower contrast."""
    heat: tuple[str, ...]
    """A heat map scale, in order of increasing contrast with the background."""


DARK_PALETTE = Palette(
    muted="#949494",
    faint="#4e4e4e",
    selection="#303030",
    accent="#5fafff",
    success="#00d7af",
    warning="#ffd75f",
    error="#ff875f",
    series=("#5fafff", "#ffaf00", "#00d7af", "#d787d7", "#ffff87", "#ff5f00", "#8787ff", "#d0d0d0"),
    bands=("#005f87", "#875f00", "#00875f", "#875f87", "#87875f", "#af5f00", "#5f5f87", "#626262"),
    heat=("#af5f87", "#d75f5f", "#ff875f", "#ffaf5f", "#ffff87"),
)
LIGHT_PALETTE = Palette(
    muted="#6c6c6c",
    faint="#bcbcbc",
    selection="#e4e4e4",
    accent="#005faf",
    success="#00875f",
    warning="#af5f00",
    error="#d70000",
    series=("#005fd7", "#d75f00", "#00875f", "#af5faf", "#878700", "#870000", "#00afd7", "#444444"),
    bands=("#87afff", "#ffaf87", "#87d7af", "#d7afd7", "#d7d787", "#d78787", "#87d7ff", "#b2b2b2"),
    heat=("#af875f", "#d78700", "#d75f00", "#af005f", "#5f005f"),
)
NEUTRAL_PALETTE = Palette(
    muted="#808080",
    faint="#6c6c6c",
    selection="#808080",
    accent="#0087d7",
    success="#00af87",
    warning="#d78700",
    error="#d75f00",
    series=("#0087d7", "#d78700", "#00af87", "#d75faf", "#878700", "#d75f00", "#875fff", "#808080"),
    bands=("#5f87af", "#af875f", "#5faf87", "#af87af", "#87875f", "#af5f5f", "#8787af", "#808080"),
    heat=("#af875f", "#d78700", "#d75f00", "#d7005f", "#d700af"),
)
"""For commands, which cannot know the terminal's background."""


class RenderStyle(NamedTuple):
    """Terminal capabilities. Renderers may always emit Unicode: see `force_ascii_output`."""

    palette: Palette = NEUTRAL_PALETTE
    ascii: bool = False
    """For renderers that have a better ASCII form than the per-character fallback."""
    has_color: bool = True
    """False on a monochrome terminal, where images use a character ramp."""


_ASCII_FALLBACK_GROUPS = {
    "─━═╌┄╴╶╸╺▔−–—": "-",
    "│║╎┆▏▕▎▊▌▐": "|",
    "╭╮╰╯┌┐└┘├┤┬┴┼┏┓┗┛╔╗╚╝╋": "+",
    "▁": "_",
    "▂·…░": ".",
    "▃▒": ":",
    "▄": "-",
    "▅": "=",
    "▆": "+",
    "▇●•★◆": "*",
    "█▉▓■▀┃": "#",
    "○◌": "o",
    "▸▶►→›❯": ">",
    "◂◀◄←‹": "<",
    "▴▲↑": "^",
    "▾▼↓": "v",
    "✓": "+",
    "✗×": "x",
    "‖": "=",
    "±": "~",
    "σ": "s",
    "°": " ",
    "‘’": "'",
    "“”": '"',
}
_ASCII_FALLBACKS = {
    character: fallback for group, fallback in _ASCII_FALLBACK_GROUPS.items() for character in group
}


def is_ascii_locale() -> bool:
    """Whether the locale is not UTF-8.

    Only its name is checked, because SSH forwards locales that the server may not have installed.
    """
    ctype = os.environ.get("LC_CTYPE")
    if sys.flags.utf8_mode and ctype == "C.UTF-8":  # Python's own replacement for the C locale
        ctype = None
    name = os.environ.get("LC_ALL") or ctype or os.environ.get("LANG", "")
    return "utf8" not in name.lower().replace("-", "")


def convert_to_ascii(text: str) -> str:
    """Replace each non-ASCII character in `text` with a fallback of the same width."""
    return "".join(c if c.isascii() else _ASCII_FALLBACKS.get(c, "?" * cell_len(c)) for c in text)


def force_ascii_output(stream: TextIO | None) -> None:
    """Reconfigure `stream` to encode non-ASCII characters with `convert_to_ascii`."""
    if isinstance(stream, io.TextIOWrapper):
        codecs.register_error("ascii-fallback", _handle_encode_error)
        stream.reconfigure(encoding="ascii", errors="ascii-fallback")


def _handle_encode_error(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return convert_to_ascii(error.object[error.start : error.end]), error.end
