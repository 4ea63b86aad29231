"""A results table, laid out for the terminal width."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ridgeline.results.text_tables import TableCell, TextTable
from ridgeline_console.rendering.style import RenderStyle
from ridgeline_console.rendering.text import sanitize_text

_GAP = 2
_MIN_LABEL_WIDTH = 14
_NUMBER = re.compile(r"-?[0-9,]*(\.[0-9]+)?(e-[0-9]+)?%?")

Cell = list[Text]
"""The lines of one table cell."""


@dataclass(frozen=True)
class ResultsTable:
    """If the table is too wide, details move below their values, and then columns wrap.

    Numbers are never truncated.
    """

    text_table: TextTable
    render_style: RenderStyle

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text_table, width = self.text_table, options.max_width
        names = [text_table.label_heading, *(line.label for line in text_table.rows)]
        labels = [[Text(sanitize_text(name))] for name in names]
        columns = self._render_columns(stacked=False)
        if _measure_width([labels, *columns]) > width:
            columns = self._render_columns(stacked=True)
            label_width = width - _measure_width(columns) - _GAP
            label_width = label_width if label_width >= _MIN_LABEL_WIDTH else max(width // 3, 1)
            labels = [
                list(label.wrap(console, label_width, overflow="fold")) for (label,) in labels
            ]
        yield Text(sanitize_text(text_table.title), "bold")
        for index, block in enumerate(_split_into_blocks(labels, columns, width)):
            if index:
                yield Text()
            yield from self._render_rows(block)
        for note in text_table.footnotes:
            yield Text(
                self._apply_ascii_fallback(sanitize_text(note)), self.render_style.palette.muted
            )

    def _render_columns(self, *, stacked: bool) -> list[list[Cell]]:
        """Return each column as its heading and its cells, with the numbers right-aligned."""
        columns = []
        for index, heading in enumerate(self.text_table.headings):
            entries = [line.cells[index] for line in self.text_table.rows]
            max_width = max((len(_get_leading_number(entry)) for entry in entries), default=0)
            indents = [
                max_width - len(_get_leading_number(entry)) if _get_leading_number(entry) else 0
                for entry in entries
            ]
            cells = (
                self._render_cell(*pair, stacked) for pair in zip(entries, indents, strict=True)
            )
            columns.append([[Text(sanitize_text(heading))], *cells])
        return columns

    def _render_cell(self, entry: TableCell, indent: int, stacked: bool) -> Cell:
        palette = self.render_style.palette
        text = (
            " " * indent
            + self._apply_ascii_fallback(sanitize_text(entry.text))
            + " *" * entry.is_best
        )
        lines = [Text.assemble((text, f"bold {palette.success}" if entry.is_best else ""))]
        if entry.detail:
            lines.append(Text(entry.detail, palette.muted))
        return lines if stacked else [Text(" ").join(lines)]

    def _render_rows(self, columns: Sequence[list[Cell]]) -> Iterator[Text]:
        palette, widths = (
            self.render_style.palette,
            [_measure_width([column]) for column in columns],
        )
        header, *rows = (list(_join_cells(cells, widths)) for cells in zip(*columns, strict=True))
        yield from (Text.assemble(line, style="bold") for line in header)
        yield Text("─" * _measure_width(columns), palette.faint)
        section = ""
        for line, row in zip(self.text_table.rows, rows, strict=True):
            if line.section != section:
                yield Text(section := line.section, f"italic {palette.muted}")
            yield from row

    def _apply_ascii_fallback(self, text: str) -> str:
        return text.replace("±", "+-") if self.render_style.ascii else text


def _get_leading_number(entry: TableCell) -> str:
    first = entry.text.partition(" ")[0]
    return first if _NUMBER.fullmatch(first) else ""


def _measure_width(columns: Sequence[list[Cell]]) -> int:
    widths = [max(line.cell_len for cell in column for line in cell) for column in columns]
    return sum(widths) + _GAP * (len(widths) - 1)


def _split_into_blocks(
    labels: list[Cell], columns: Sequence[list[Cell]], width: int
) -> Iterator[list[list[Cell]]]:
    """Yield groups of `columns` that fit in `width`, each preceded by `labels`."""
    block, block_width = [labels], _measure_width([labels])
    for column in columns:
        column_width = _GAP + _measure_width([column])
        if block[1:] and block_width + column_width > width:
            yield block
            block, block_width = [labels], _measure_width([labels])
        block.append(column)
        block_width += column_width
    yield block


def _join_cells(cells: Sequence[Cell], widths: Sequence[int]) -> Iterator[Text]:
    for parts in itertools.zip_longest(*cells, fillvalue=Text()):
        line = Text()
        for part, width in zip(parts, widths, strict=True):
            line.append_text(part).append(" " * (width - part.cell_len + _GAP))
        line.rstrip()
        yield line
