"""Lines of styled segments, which are much faster than Rich's layouts, and half-block images."""

import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.color import Color
from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from ridgeline_console.rendering.style import RenderStyle

Line = list[Segment]
LinePart = str | tuple[str, str] | Text
"""Text without a style, text and its style, or Rich's text."""

_CONSOLE = Console(file=io.StringIO(), markup=False, emoji=False, highlight=False)


def make_line(*parts: LinePart) -> Line:
    segments: Line = []
    for part in parts:
        if isinstance(part, Text):
            text = Text.assemble(part) if part.style else part  # `render` skips the base style
            segments += text.render(_CONSOLE)
        elif isinstance(part, tuple):
            segments.append(Segment(part[0], Style.parse(part[1]) if part[1] else None))
        else:
            segments.append(Segment(part))
    return [segment for segment in segments if segment.text]


def render_to_lines(renderable: RenderableType, width: int) -> list[Line]:
    """Render `renderable`, wrapping text at `width`."""
    options = _CONSOLE.options.update(width=max(width, 1))
    return _CONSOLE.render_lines(renderable, options, pad=False)


def wrap_text(text: str, width: int, style: str = "") -> list[Line]:
    return render_to_lines(Text(text, style), width)


def get_line_width(segments: Line) -> int:
    return Segment.get_line_length(segments)


def fit_line(segments: Line, width: int) -> Line:
    return Segment.adjust_line_length(segments, max(width, 0))


def justify_line(left: Line, right: Line, width: int) -> Line:
    """Right-align `right` in a line of `width` cells, truncating `left` if necessary."""
    return fit_line(fit_line(left, width - get_line_width(right)) + right, width)


def highlight_line(segments: Line, width: int, render_style: RenderStyle) -> Line:
    """Apply the selection style to a line."""
    style = Style.parse(
        f"on {render_style.palette.selection}" if render_style.has_color else "reverse"
    )
    return list(Segment.apply_style(fit_line(segments, width), style))


def center_lines(block: Sequence[Line], width: int, height: int = 0) -> list[Line]:
    """Center `block` in a box of `width` by `height` cells."""
    indent = make_line(" " * ((width - max(map(get_line_width, block), default=0)) // 2))
    top_padding = max(0, height - len(block)) // 2
    bottom_padding = max(0, height - len(block) - top_padding)
    return [
        *[make_line()] * top_padding,
        *(indent + row for row in block),
        *[make_line()] * bottom_padding,
    ]


def join_horizontally(blocks: Iterable[Sequence[Line]], width: int) -> list[Line]:
    """Blocks from left to right, each `width` cells wide."""
    blocks = list(blocks)
    return [
        [part for block in blocks for part in fit_line(block[y] if y < len(block) else [], width)]
        for y in range(max(map(len, blocks), default=0))
    ]


_CHARACTER_RAMP = " .:-=+*#%@"
_QUANTIZATION_TABLE = bytes(min(255, (level + 4) // 8 * 8) for level in range(256))
"""32 levels per channel look like 256, and far fewer cells change between frames."""

_Pixel = tuple[int, int, int]


class HalfBlockImage(NamedTuple):
    rgb: bytes
    """Row-major, three bytes per pixel."""
    width: int
    render_style: RenderStyle

    def render_lines(self) -> Iterator[list[Segment]]:
        rgb, width = self.rgb.translate(_QUANTIZATION_TABLE), self.width
        pixels = list(zip(rgb[0::3], rgb[1::3], rgb[2::3], strict=True))
        for start in range(0, len(pixels) - width, 2 * width):
            upper, lower = pixels[start : start + width], pixels[start + width : start + 2 * width]
            line = []
            for pair, repeats in itertools.groupby(zip(upper, lower, strict=True)):
                character, style = _render_cell(
                    *pair, self.render_style.ascii, self.render_style.has_color
                )
                line.append(Segment(character * len(list(repeats)), style))
            yield line


@functools.lru_cache(8192)
def _render_cell(
    upper: _Pixel, lower: _Pixel, ascii: bool, has_color: bool
) -> tuple[str, Style | None]:
    red, green, blue = ((a + b) // 2 for a, b in zip(upper, lower, strict=True))
    if not has_color:
        return _CHARACTER_RAMP[(3 * red + 6 * green + blue) * len(_CHARACTER_RAMP) // 2560], None
    if ascii or upper == lower:
        return " ", Style.from_color(None, Color.from_rgb(red, green, blue))
    return "▀", Style.from_color(Color.from_rgb(*upper), Color.from_rgb(*lower))
