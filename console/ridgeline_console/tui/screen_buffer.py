"""A copy of the terminal's cells, used to send only the cells that changed.

Textual repaints a line from the left edge of its widget and repeats every color. Over SSH that is
many times the output that a few changed digits need.
"""

import functools
import re
from typing import NamedTuple

from rich.cells import cell_len
from rich.color import Color

_TOKEN = re.compile(r"\x1b\[(\d+);(\d+)H|\x1b\[([\d;]*)m|(\n)|([^\x1b\n]+)")
"""A cursor position, an SGR (select graphic rendition) sequence, a newline or text."""
_OTHER_ESCAPE = re.compile(r"\x1b(?!\[\d+;\d+H|\[[\d;]*m)")
_SGR_PARAMETER = re.compile(r"[34]8;(?:5;\d+|2;\d+;\d+;\d+)|\d+")
_ATTRIBUTE_RESETS = {"1": "22", "3": "23", "4": "24", "7": "27"}
"""Bold, italic, underline and reverse can end without a full reset, which clears both colors."""
_MAX_REWRITE_DISTANCE = 5
"""Between changed cells that are further apart, moving the cursor is cheaper than rewriting."""


class _CellStyle(NamedTuple):
    """SGR parameters."""

    attributes: tuple[str, ...] = ()
    foreground: str = "39"
    background: str = "49"


_DEFAULT_STYLE = _CellStyle()
_UNKNOWN_STYLE = _CellStyle(("?",), "?", "?")


class ScreenBuffer:
    def __init__(self, use_color: bool = True) -> None:
        self._use_color = use_color
        self._rows: dict[int, tuple[list[str], list[_CellStyle | None]]] = {}
        self._style = _DEFAULT_STYLE
        self._cursor: tuple[int, int] | None = None
        self._output: list[str] = []

    def invalidate(self) -> None:
        """Treat the terminal's content as unknown, for example after a resize."""
        self._rows, self._style = {}, _UNKNOWN_STYLE

    def diff_output(self, data: str) -> str:
        """Return shorter output with the same effect as `data`. Only frames are shortened.

        The current style persists between frames, and is reset before any other output.
        """
        first_token = _TOKEN.match(data)
        is_frame = first_token and first_token[1]
        if not is_frame or _OTHER_ESCAPE.search(data):
            reset, self._style = "\x1b[0m" * (self._style != _DEFAULT_STYLE), _DEFAULT_STYLE
            if is_frame:
                self.invalidate()
            return reset + data
        self._output, self._cursor = [], None
        x, y, style = 0, 0, _DEFAULT_STYLE
        for row, column, sgr_parameters, newline, text in _TOKEN.findall(data):
            if text:
                x += self._update_cells(x, y, text, style)
            elif row:
                x, y = int(column) - 1, int(row) - 1
            elif newline:
                x, y = 0, y + 1
            else:
                style = _parse_style(sgr_parameters, self._use_color)
        if self._output:
            self._move_cursor(x, y)  # input methods show their composition at the cursor
        return "".join(self._output)

    def _update_cells(self, x: int, y: int, text: str, style: _CellStyle) -> int:
        """Write the cells of `text` that differ from the buffer, and return its width."""
        new_characters, new_styles = _split_cells(text, style)
        width = len(new_characters) or cell_len(text)
        end = x + width
        characters, styles = self._rows.setdefault(y, ([], []))
        if (missing_count := end - len(characters)) > 0:
            characters += [""] * missing_count
            styles += [None] * missing_count
        if not new_characters:  # terminals disagree on the width of wide and combining characters
            self._write_text(x, y, text, style)
            self._cursor, styles[x:end] = None, [None] * width
            return width
        if characters[x:end] != new_characters or styles[x:end] != new_styles:
            changed_offsets = [
                i
                for i in range(width)
                if new_characters[i] != characters[x + i] or new_styles[i] != styles[x + i]
            ]
            start = changed_offsets[0]
            next_offsets = [*changed_offsets[1:], width + _MAX_REWRITE_DISTANCE]
            for offset, next_offset in zip(changed_offsets, next_offsets, strict=True):
                if next_offset - offset > _MAX_REWRITE_DISTANCE:
                    self._write_text(x + start, y, text[start : offset + 1], style)
                    start = next_offset
            characters[x:end], styles[x:end] = new_characters, new_styles
        return width

    def _write_text(self, x: int, y: int, text: str, style: _CellStyle) -> None:
        self._move_cursor(x, y)
        if text.isspace() and not style.attributes and self._style != _UNKNOWN_STYLE:
            style = style._replace(foreground=self._style.foreground)
        self._set_style(style)
        self._output.append(text)
        self._cursor = (x + len(text), y)

    def _move_cursor(self, x: int, y: int) -> None:
        if self._cursor != (x, y):
            distance = x - self._cursor[0] if self._cursor and self._cursor[1] == y else 0
            self._output.append(f"\x1b[{distance}C" if distance > 0 else f"\x1b[{y + 1};{x + 1}H")
            self._cursor = (x, y)

    def _set_style(self, style: _CellStyle) -> None:
        if style == (current := self._style):
            return
        codes = [
            _ATTRIBUTE_RESETS.get(code, "0")
            for code in current.attributes
            if code not in style.attributes
        ]
        if "0" in codes or style == _DEFAULT_STYLE:
            current, codes = _DEFAULT_STYLE, ["0"]
        codes += [code for code in style.attributes if code not in current.attributes]
        if style.foreground != current.foreground:
            codes.append(style.foreground)
        if style.background != current.background:
            codes.append(style.background)
        self._output.append(f"\x1b[{';'.join(codes)}m")
        self._style = style


@functools.lru_cache(2048)
def _split_cells(text: str, style: _CellStyle) -> tuple[list[str], list[_CellStyle]]:
    """Each cell's character and style, or empty lists if any character is not one cell wide."""
    if any(cell_len(character) != 1 for character in set(text)):
        return [], []
    # The foreground color of a space without attributes is invisible.
    space_style = style if style.attributes else _CellStyle((), "", style.background)
    return list(text), [space_style if character == " " else style for character in text]


@functools.lru_cache(4096)
def _parse_style(sgr_parameters: str, use_color: bool) -> _CellStyle:
    """Textual resets the style after each segment, so SGR sequences never accumulate."""
    attributes, foreground, background = [], "39", "49"
    for parameter in _SGR_PARAMETER.findall(sgr_parameters):
        code = int(parameter.partition(";")[0])
        if code // 10 in (3, 9):
            foreground = _shorten_color(parameter)
        elif code // 10 in (4, 10):
            background = _shorten_color(parameter)
        elif code:
            attributes.append(parameter)
    colors = (foreground, background) if use_color else ()
    return _CellStyle(tuple(sorted(attributes)), *colors)


def _shorten_color(parameter: str) -> str:
    """Replace an RGB color by its xterm index if it has one, as all palette colors do."""
    layer, _, rgb = parameter.partition(";2;")
    return f"{layer};5;{index}" if (index := _get_xterm_indices().get(rgb)) else parameter


@functools.cache
def _get_xterm_indices() -> dict[str, int]:
    """Map `r;g;b` to the xterm index. Indices below 16 are omitted: terminals redefine them."""
    return {";".join(map(str, Color.from_ansi(i).get_truecolor())): i for i in range(16, 256)}
