"""Line charts in braille characters: the canvas, the axes and the legend.

R rows and C columns of cells; B bins, two per column.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.style import Style

from ridgeline.results.curves import (
    PROGRESS_RANGE,
    Curve,
    FloatArray,
    Trace,
    compute_pitch_curves,
    compute_x_range,
    get_course_ticks,
    merge_curves,
)
from ridgeline.results.falls import FallStatistics
from ridgeline_console.rendering.axes import (
    Y_AXIS_WIDTH,
    ValueRange,
    make_number_ticks,
    make_time_ticks,
    pad_range,
)
from ridgeline_console.rendering.segments import Line, fit_line, make_line
from ridgeline_console.rendering.style import RenderStyle
from ridgeline_console.rendering.text import format_number, sanitize_text, truncate_text

BINS_PER_COLUMN = 2

_Dots = NDArray[np.bool_]
_DASH_COLUMNS = 3
"""Columns per color where several lines overlap."""
_BRAILLE = 0x2800
_BIT_OF_DOT = np.array([[1, 8], [2, 16], [4, 32], [64, 128]], np.uint8)


class BrailleCanvas:
    """A grid of braille cells. A cell has one color, so later draws cover earlier ones."""

    def __init__(self, rows: int, columns: int, y_range: ValueRange) -> None:
        self._y_range = y_range
        self._codes = np.full((rows, columns), ord(" "), "<u4")
        self._style_indices = np.zeros((rows, columns), np.uint8)
        self._styles: list[Style | None] = [None]
        self._marker_cells: set[tuple[int, int]] = set()
        self._dot_rows = np.arange(rows * 4)[:, None]

    def get_row(self, value: float) -> int:
        return int(self._to_dot_rows(np.array([value]))[0]) // 4

    def draw_vertical_line(self, column: int, style: Style) -> None:
        """Existing dots are recolored instead of replaced, so that no spike is hidden."""
        codes = self._codes[:, column]
        codes[codes == ord(" ")] = ord("│")
        self._style_indices[:, column] = self._intern_style(style)

    def draw_band(self, trace: Trace, style: Style, symbol: str = "", solid: bool = False) -> None:
        """Fill from `trace.low` to `trace.high`: solid, or stippled with both edges drawn."""
        top, bottom = self._to_dot_rows(trace.high), self._to_dot_rows(trace.low)
        dots = self._fill_between(top, bottom)
        if not solid:
            stipple = (self._dot_rows + 2 * np.arange(len(top))) % 4 == 0
            dots &= stipple | (self._dot_rows == top) | (self._dot_rows == bottom)
        self._draw_cells(self._encode_braille(dots), style, symbol)

    def draw_curves(self, curves: Iterable[tuple[Trace, Style, str]]) -> None:
        """Draw the mean of each (trace, style, optional symbol).

        Lines that share a cell all keep their dots, and alternate in setting its color.
        """
        dots, line_counts = np.zeros((2, *self._codes.shape), np.uint8)  # in each cell so far
        dash_indices = np.arange(self._codes.shape[1]) // _DASH_COLUMNS
        for trace, style, symbol in curves:
            bits = self._encode_braille(self._connect_points(self._to_dot_rows(trace.mean)))
            dots |= bits
            line_counts += bits > 0
            is_visible = (bits > 0) & (dash_indices % np.maximum(line_counts, 1) == 0)
            self._draw_cells(np.where(is_visible, dots, 0), style, symbol)
            if not symbol:
                self._codes[bits > 0] = _BRAILLE + dots[bits > 0].astype("<u4")

    def draw_end_marker(self, trace: Trace, marker: str, style: Style) -> None:
        """Draw `marker` on the last point of `trace` that is not adjacent to another marker."""
        heights = self._to_dot_rows(trace.mean)
        for index in np.flatnonzero(np.isfinite(heights))[::-1]:
            cell = int(heights[index]) // 4, int(index) // BINS_PER_COLUMN
            if not any((cell[0], cell[1] + offset) in self._marker_cells for offset in (-1, 0, 1)):
                self._marker_cells.add(cell)
                self._codes[cell] = ord(marker)
                self._style_indices[cell] = self._intern_style(style)
                return

    def render_lines(self) -> Iterator[list[Segment]]:
        for codes, indices in zip(self._codes, self._style_indices, strict=True):
            text = codes.tobytes().decode("utf-32-le")
            bounds = [0, *(np.flatnonzero(indices[1:] != indices[:-1]) + 1).tolist(), len(text)]
            yield [Segment(text[a:b], self._styles[indices[a]]) for a, b in pairwise(bounds)]

    def _to_dot_rows(self, values: FloatArray) -> FloatArray:
        """Map `values` to dot rows, counted from the top; NaN stays NaN."""
        low, high = self._y_range
        fraction = (high - values.clip(low, high)) / (high - low)
        heights: FloatArray = np.rint(fraction * (len(self._dot_rows) - 1))
        return heights

    def _fill_between(self, top: FloatArray, bottom: FloatArray) -> _Dots:
        return (self._dot_rows >= top) & (self._dot_rows <= bottom)  # (4R, B)

    def _connect_points(self, heights: FloatArray) -> _Dots:
        """Extend each bin halfway to its neighbors, so that the line has no gaps."""
        midpoints = (heights[1:] + heights[:-1]) / 2
        extents = np.array([heights, np.append(np.nan, midpoints), np.append(midpoints, np.nan)])
        top, bottom = np.ceil(np.fmin.reduce(extents)), np.floor(np.fmax.reduce(extents))
        return self._fill_between(top, bottom)

    def _encode_braille(self, dots: _Dots) -> NDArray[np.uint8]:
        bits = np.zeros(self._codes.shape, np.uint8)  # (R, C)
        for (row, column), bit in np.ndenumerate(_BIT_OF_DOT):
            bits += dots[row::4, column::2] * bit
        return bits

    def _draw_cells(self, bits: NDArray[np.uint8], style: Style, symbol: str) -> None:
        """Draw braille, or `symbol` in each cell that would have any."""
        mask = bits > 0
        self._codes[mask] = ord(symbol) if symbol else _BRAILLE + bits[mask].astype("<u4")
        self._style_indices[mask] = self._intern_style(style)

    def _intern_style(self, style: Style) -> int:
        if style not in self._styles:
            self._styles.append(style)
        return self._styles.index(style)


DEFAULT_HEIGHT = 18

_MARKERS = "123456789abcdefghijklmnopqrstuvwxyz"
_ASCII_MARKERS = "*ox#%@&$" + _MARKERS[:27]
_MAX_MAGNITUDE = 1e300


class Series(NamedTuple):
    """One line. Several curves are seeds, drawn as their mean in a min-max band."""

    label: str
    curves: Sequence[Curve]
    is_background: bool = False
    """Drawn dimmed behind the other series, and omitted from the legend."""


@dataclass(frozen=True)
class Chart:
    """A line chart that fills the width and height of its box."""

    series: Sequence[Series]
    render_style: RenderStyle
    x_range: ValueRange | None = None
    """The range of x to show; by default all of it."""
    x_is_time: bool = False
    cursor: float | None = None
    """Position of the cursor line, from 0 (left) to 1. The legend shows the values there."""
    show_legend: bool = True
    ticks: Mapping[float, str] | None = None
    """Custom x axis labels, in ascending order."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for row in self.render_lines(options.max_width, options.height or DEFAULT_HEIGHT):
            yield from row
            yield Segment.line()

    def render_lines(self, width: int, height: int) -> Iterator[Line]:
        columns = width - Y_AXIS_WIDTH
        if columns < 4 or height < 4:
            return
        x_range = self.x_range or compute_x_range(
            curve for series in self.series for curve in series.curves
        )
        with np.errstate(over="ignore", invalid="ignore"):
            traces = [
                merge_curves(s.curves, *x_range, columns * BINS_PER_COLUMN) for s in self.series
            ]
        legend = (
            self._render_legend(traces, x_range, width, height // 3) if self.show_legend else []
        )
        yield from self._render_plot(traces, height - 2 - len(legend), columns)
        yield from self._render_x_axis(x_range, columns)
        yield from legend

    def _render_plot(self, traces: list[Trace], rows: int, columns: int) -> Iterator[Line]:
        palette, ascii = self.render_style.palette, self.render_style.ascii
        y_range = _compute_y_range(traces)
        canvas = BrailleCanvas(rows, columns, y_range)
        foreground = self._list_foreground_series(traces)
        for index, series, trace in foreground:
            canvas.draw_band(
                trace, self._get_band_style(index), ":" * ascii, solid=len(series.curves) == 1
            )
        if self.cursor is not None:
            canvas.draw_vertical_line(
                min(int(self.cursor * columns), columns - 1), Style.parse(palette.muted)
            )
        if self.render_style.has_color or ascii:  # else indistinguishable from the foreground
            background = (index for index, series in enumerate(self.series) if series.is_background)
            canvas.draw_curves(
                (traces[index], self._get_band_style(index), "." * ascii) for index in background
            )
        canvas.draw_curves(
            (t, Style.parse(self._get_color(i)), self._get_marker(i) * ascii)
            for i, _, t in foreground
        )
        if len(foreground) > 1 and not ascii:
            for index, _, trace in foreground:
                canvas.draw_end_marker(
                    trace, self._get_marker(index), Style.parse(f"bold {self._get_color(index)}")
                )
        ticks = make_number_ticks(y_range, max(4, min(rows // 2, 10)), Y_AXIS_WIDTH - 1)
        labels = {canvas.get_row(value): label for value, label in ticks.items()}
        for row, dots in enumerate(canvas.render_lines()):
            axis = Segment("┤" if row in labels else "│", Style.parse(palette.faint))
            yield [
                Segment(labels.get(row, "").rjust(Y_AXIS_WIDTH - 1), Style.parse(palette.muted)),
                axis,
                *dots,
            ]

    def _render_x_axis(self, x_range: ValueRange, columns: int) -> Iterator[Line]:
        axis_line, labels = list(" " * (Y_AXIS_WIDTH - 1) + "└" + "─" * columns), ""
        make_ticks = make_time_ticks if self.x_is_time else make_number_ticks
        ticks = self.ticks or make_ticks(x_range, max(2, min(columns // 9, 12)))
        for value, label in ticks.items():
            fraction = (value - x_range[0]) / (x_range[1] - x_range[0])
            column = Y_AXIS_WIDTH + min(max(int(fraction * columns), 0), columns - 1)
            start = min(column - len(label) // 2, Y_AXIS_WIDTH + columns - len(label))
            if start > len(labels):
                axis_line[column], labels = "┬", labels.ljust(start) + label
        yield [Segment("".join(axis_line), Style.parse(self.render_style.palette.faint))]
        yield [Segment(labels, Style.parse(self.render_style.palette.muted))]

    def _render_legend(
        self, traces: list[Trace], x_range: ValueRange, width: int, max_lines: int
    ) -> list[Line]:
        """Lay out the legend in equal columns, on up to `max_lines` lines."""
        foreground, muted = self._list_foreground_series(traces), self.render_style.palette.muted
        if not foreground or not max_lines:
            return []
        values = [
            self._format_legend_value(series, trace, x_range) for _, series, trace in foreground
        ]
        labels = [sanitize_text(series.label) for _, series, _ in foreground]
        value_width = max(6, *map(len, values))
        label_width = max(4, min(max(map(cell_len, labels)), width - value_width - 6))
        entry_width = label_width + value_width + 7
        column_count = max(1, (width + 2) // entry_width)
        show_markers = len(foreground) > 1 or self.render_style.ascii
        entries = []
        for (index, *_), label, value in zip(foreground, labels, values, strict=True):
            key = f"{self._get_marker(index)}━ " if show_markers else "━━ "
            name = (truncate_text(label, label_width), muted)
            entry = make_line(" ", (key, f"bold {self._get_color(index)}"), name, f" {value}")
            entries.append(fit_line(entry, entry_width))
        capacity = column_count * max_lines
        if (excess := len(entries) - capacity) > 0:
            entries[capacity - 1 :] = [make_line((f" and {excess + 1} more", muted))]
        rows = (entries[i : i + column_count] for i in range(0, len(entries), column_count))
        return [fit_line([segment for entry in row for segment in entry], width) for row in rows]

    def _format_legend_value(self, series: Series, trace: Trace, x_range: ValueRange) -> str:
        """Format the value at the cursor, or else the last visible one, and the seed count."""
        if self.cursor is None:
            if len(series.curves) == 1:
                curve = series.curves[0]
                visible_count = int(curve.x.searchsorted(x_range[1], side="right"))
                return format_number(float(curve.y[visible_count - 1])) if visible_count else "-"
            filled_bins = np.flatnonzero(trace.n)
            index = int(filled_bins[-1]) if len(filled_bins) else 0
            mean, low, high, n = (part[index] for part in trace[1:])
        else:
            columns = len(trace.x) // BINS_PER_COLUMN
            column, width = min(int(self.cursor * columns), columns - 1), x_range[1] - x_range[0]
            start, stop = (x_range[0] + width * (column + side) / columns for side in (0, 1))
            mean, low, high, n = (
                part[0] for part in merge_curves(series.curves, start, stop, 1)[1:]
            )
        if not n:
            return "-"
        has_range = self.cursor is not None and format_number(low) != format_number(high)
        band = f" ({format_number(low)} to {format_number(high)})" if has_range else ""
        return format_number(mean) + band + (f" n={n}" if len(series.curves) > 1 else "")

    def _list_foreground_series(self, traces: list[Trace]) -> list[tuple[int, Series, Trace]]:
        """Return (index, series, trace) of each series that is not a background series."""
        return [
            (i, series, traces[i])
            for i, series in enumerate(self.series)
            if not series.is_background
        ]

    def _get_color(self, index: int) -> str:
        return self.render_style.palette.series[index % len(self.render_style.palette.series)]

    def _get_band_style(self, index: int) -> Style:
        return Style.parse(
            self.render_style.palette.bands[index % len(self.render_style.palette.bands)]
        )

    def _get_marker(self, index: int) -> str:
        return get_series_markers(self.render_style)[index % len(_MARKERS)]


def get_series_markers(render_style: RenderStyle) -> str:
    """Return the marker character of each series, in order."""
    return _ASCII_MARKERS if render_style.ascii else _MARKERS


def _compute_y_range(traces: list[Trace]) -> ValueRange:
    values = np.concatenate([[], *(t.low for t in traces), *(t.high for t in traces)])
    values = values[np.isfinite(values)].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    return pad_range(float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)


PITCH_CHART_TITLE = "pitch along the course"


def make_pitch_chart(
    falls: Mapping[str, FallStatistics], render_style: RenderStyle
) -> tuple[Chart, str]:
    """Return a chart with a line per label that has pitch data, and its axis caption.

    At least one label must have pitch data.
    """
    series = [Series(label, curves) for label, curves in compute_pitch_curves(falls).items()]
    ticks = get_course_ticks(falls)
    x_caption = "S start, 1 corner, G goal" if ticks else "by progress, 0 to 100"
    chart = Chart(series, render_style, PROGRESS_RANGE, ticks=ticks)
    return chart, f"degrees, negative is down; {x_caption}"
