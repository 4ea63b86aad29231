"""Sanitizing and padding user text, and formatting numbers and durations.

A number that is None or not finite formats as an empty string.

Put the result in a `rich.text.Text`, which reads no markup, never in a bare string for Rich.
"""

import math
import re
import time
from typing import Literal

from rich.cells import cell_len, set_cell_size

from ridgeline.common.numbers import format_decimals
from ridgeline.common.sanitize import escape_control_characters

_NUMBER = re.compile(r"(?<![^\s=[(,])-?[0-9][0-9,.]*(e[+-]?[0-9]+)?[kMG%]?(?![\w-])")


def sanitize_text(text: object) -> str:
    """Return `text` as one line, with control characters escaped."""
    return escape_control_characters(str(text).replace("\t", "    ").replace("\n", " "))


def sanitize_lines(text: str) -> list[str]:
    """Sanitize each line. As in a terminal, a carriage return overwrites its line."""
    lines = text.removesuffix("\n").split("\n") if text else []
    return [sanitize_text(line.rstrip("\r").rpartition("\r")[2]) for line in lines]


def truncate_text(line: str, width: int) -> str:
    """Truncate `line` to `width` cells with an ellipsis, never inside a number: `lr=…`."""
    if cell_len(line) <= width:
        return line
    if width <= 0:
        return ""
    prefix = set_cell_size(line, width - 1)
    for number in _NUMBER.finditer(line, 0, len(prefix) + 32):
        if number.start() < len(prefix) < number.end():
            prefix = prefix[: number.start()]
    return prefix + "…"


def pad_text(text: str, width: int, align: Literal["left", "right"] = "left") -> str:
    """Pad or truncate `text` to exactly `width` cells."""
    text = truncate_text(text, width)
    gap = " " * (width - cell_len(text))
    return text + gap if align == "left" else gap + text


def format_count(value: float | None) -> str:
    """At most three digits: `950`, `2.3k`, `412k`, `2M`."""
    if value is None or not math.isfinite(value):
        return ""
    for unit in ("", "k", "M", "G", "T"):
        if abs(value) < 999.5:
            return f"{value:.{3 if abs(value) >= 1 else 2}g}{unit}"
        value /= 1000
    return f"{value * 1000**5:.0e}"


def format_number(value: float | None) -> str:
    """A score or a loss: `-0.41`, `3.38`, `27.5`, `1,490`, `2.1e-04`, `1.25M`."""
    if value is None or not math.isfinite(value):
        return ""
    magnitude = abs(value)
    if magnitude >= 99_999.5:
        return format_count(value)
    if 0 < magnitude < 0.1:
        return format_decimals([value], 3)[0]
    decimals = 0 if magnitude >= 99.95 else 1 if magnitude >= 9.995 else 2
    return f"{value:,.{decimals}f}"


def format_duration(seconds: float | None) -> str:
    """`45s`, `12m`, `3h05m`, `2d04h`."""
    if seconds is None or not math.isfinite(seconds):
        return ""
    seconds = max(0, round(seconds))
    if seconds < 100:
        return f"{seconds}s"
    hours, minutes = divmod(round(seconds / 60), 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h" if days < 100 else f"{format_count(days)}d"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m"


def format_timestamp(unix_seconds: float) -> str:
    """`2025-03-14 09:26`, in local time."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_seconds))
