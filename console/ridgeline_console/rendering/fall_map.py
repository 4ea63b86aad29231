"""A top-down map of the course, with the positions where episodes fell."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from ridgeline.common.course import Block, Course
from ridgeline.common.numbers import format_percentage
from ridgeline.results.falls import FallStatistics
from ridgeline_console.rendering.style import RenderStyle
from ridgeline_console.rendering.text import sanitize_text

FALL_RATE_THRESHOLDS = (0.0, 0.01, 0.03, 0.1, 0.3)
"""Minimum fall rate for each symbol. It is fixed, so that all maps share one scale."""
FALL_RATE_SYMBOLS = "·:oO@"

_ARROWS = "↑→↓←"
_BAR_WIDTH = 8
_MIN_PANEL_WIDTH = 24
Cell = tuple[int, int]


class AgentMarker(NamedTuple):
    """The agent's pose. Yaw is in degrees: 0 faces +z, and 90 is a quarter turn to the right."""

    x: float
    z: float
    yaw: float = 0.0


class _Grid(NamedTuple):
    """The course on cells of two characters by one, with a margin of one cell."""

    course: Course
    is_rotated: bool
    """Whether the course starts to the right instead of upward."""
    zoom: int
    """Cells along a block's side."""
    columns: int
    rows: int

    @classmethod
    def fit_course(cls, course: Course, width: int, height: int | None, zoom: int) -> "_Grid":
        """Return the largest grid that fits, up to `zoom`; rotated only if that is larger."""
        grids = []
        for factor, is_rotated in itertools.product(range(1, zoom + 1), (False, True)):
            map_width, map_height = _compute_map_size(course, is_rotated, factor)
            columns, rows = min(map_width, width // 2), min(map_height, height or map_height)
            grids.append(cls(course, is_rotated, factor, max(columns, 1), max(rows, 1)))
        candidates = (grid for grid in grids if grid.zoom == 1 or not grid.is_downscaled)
        return max(candidates, key=lambda grid: grid.columns * grid.rows)

    @property
    def full_size(self) -> tuple[int, int]:
        return _compute_map_size(self.course, self.is_rotated, self.zoom)

    @property
    def is_downscaled(self) -> bool:
        return (self.columns, self.rows) != self.full_size

    def locate_points(self, points: Iterable[tuple[float, float]]) -> Iterator[Cell]:
        """Yield the (column, row) of each (x, z), clamped to the grid."""
        bounds, (map_width, map_height) = self.course.bounds, self.full_size
        for x, z in points:
            # +x is on the agent's left.
            right = (bounds.max_x + 1) * self.zoom - math.floor(x * self.zoom)
            forward = math.floor(z * self.zoom) - bounds.min_z * self.zoom + 1
            column, row = (forward, right) if self.is_rotated else (right, map_height - 1 - forward)
            yield (
                min(max(column, 0), map_width - 1) * self.columns // map_width,
                min(max(row, 0), map_height - 1) * self.rows // map_height,
            )

    def locate_blocks(self, blocks: Iterable[Block]) -> Iterator[Cell]:
        """Every cell that the blocks cover."""
        offsets = [part / self.zoom for part in range(self.zoom)]
        return self.locate_points(
            (x + i, z + j) for x, z in blocks for i in offsets for j in offsets
        )


@dataclass(frozen=True)
class FallMap:
    """A map that scales to its box. Random courses get a bar chart by section instead."""

    falls: FallStatistics
    render_style: RenderStyle
    marker: AgentMarker | None = None
    zoom: int = 2
    """At most this many cells along a block's side. Falls are counted in half blocks."""

    def render_lines(self, width: int, height: int | None) -> list[Text]:
        if not self.falls.course:
            return self._render_section_bars(width)[:height]
        grid = _Grid.fit_course(self.falls.course, width, height, self.zoom if height else 1)
        lane, symbols = self._render_lane(grid), self._render_fall_symbols(grid)
        if self.marker:
            (cell,) = grid.locate_points([self.marker[:2]])
            arrow = _ARROWS[(round(self.marker.yaw / 90) + grid.is_rotated) % 4]
            lane[cell] = arrow * 2, f"bold reverse {self.render_style.palette.warning}"
            symbols.pop(cell, None)
        lines = []
        for row in range(grid.rows):
            line = Text(no_wrap=True)
            for cell in ((column, row) for column in range(grid.columns)):
                background, style = lane.get(cell, ("  ", ""))
                if cell not in symbols:
                    line.append(background, style)
                else:
                    line.append(background[0], style).append(*symbols[cell])
            lines.append(line)
        return lines

    def _render_lane(self, grid: _Grid) -> dict[Cell, tuple[str, str]]:
        course, palette = grid.course, self.render_style.palette
        solid, fill, tile = ("##", "#", "") if self.render_style.ascii else ("██", " ", "reverse ")
        lane = dict.fromkeys(grid.locate_blocks(course.blocks), (solid, palette.muted))
        corners = () if grid.is_downscaled else enumerate(course.corners, start=1)
        labeled_blocks = [
            (block, str(n) if n < 100 else "+", palette.muted) for n, block in corners
        ]
        labeled_blocks += [(course.start, "S", f"bold {palette.accent}")]
        labeled_blocks += [(course.goal, "G", f"bold {palette.success}")]
        for block, name, style in labeled_blocks:
            first, *rest = sorted(set(grid.locate_blocks([block])))
            lane[first] = name.ljust(2, fill), tile + style
            lane |= dict.fromkeys(rest, (solid, style))
        return lane

    def _render_fall_symbols(self, grid: _Grid) -> dict[Cell, tuple[str, str]]:
        positions, counts = self.falls.positions, Counter[Cell]()
        cells = grid.locate_points(position[:2] for position in positions)
        for cell, count in zip(cells, positions.values(), strict=True):
            counts[cell] += count
        symbols = {}
        for cell, count in counts.items():
            level = bisect.bisect_right(FALL_RATE_THRESHOLDS, count / self.falls.episode_count) - 1
            color = self.render_style.palette.heat[level]
            symbols[cell] = FALL_RATE_SYMBOLS[level], f"bold {color}"
        return symbols

    def _render_section_bars(self, width: int) -> list[Text]:
        lines = [Text("random courses", self.render_style.palette.muted)]
        for section, count in self.falls.falls_by_section.items():
            fall_rate = count / self.falls.episode_count
            bar = "█" * math.ceil(fall_rate * min(_BAR_WIDTH, max(width - 16, 0)))
            lines.append(
                Text.assemble(
                    f"{section!s:<11}{fall_rate:4.0%} ", (bar, self.render_style.palette.error)
                )
            )
        return lines


def render_fall_maps(
    falls: Mapping[str, FallStatistics], render_style: RenderStyle, width: int, height: int
) -> Table:
    """Render labeled maps in as many columns as fit `width`, each up to `height` lines."""
    panels = []
    for name, statistics in falls.items():
        lines = FallMap(statistics, render_style, zoom=1).render_lines(width, height)
        panel_width = min(max(_MIN_PANEL_WIDTH, *(line.cell_len for line in lines)), width)
        texts = [Text(sanitize_text(name), "bold"), *lines]
        texts += [
            Text(phrase, render_style.palette.muted) for phrase in format_fall_caption(statistics)
        ]
        panels.append((panel_width, Group(*texts, Text())))
    panel_width = max(panel_width for panel_width, _ in panels)
    column_count = min(max(1, (width + 2) // (panel_width + 2)), len(panels))
    table = Table.grid(
        *(Column(width=panel_width, overflow="fold") for _ in range(column_count)), padding=(0, 2)
    )
    for first in range(0, len(panels), column_count):
        table.add_row(*(panel for _, panel in panels[first : first + column_count]))
    return table


def render_fall_legend(render_style: RenderStyle, *, brief: bool = False) -> Text:
    """Render the legend: 32 columns if `brief`, otherwise 78."""
    text = Text(style=render_style.palette.muted)
    if not brief:
        text.append("S start  G goal  1 corner   episodes that fell  ")
    for symbol, threshold, color in zip(
        FALL_RATE_SYMBOLS, FALL_RATE_THRESHOLDS, render_style.palette.heat, strict=True
    ):
        text.append(symbol, f"bold {color}").append(f" {threshold:.0%} " if threshold else " <1% ")
    text.rstrip()
    return text


def format_fall_caption(falls: FallStatistics, *, as_percent: bool = False) -> list[str]:
    """The phrases `31 of 1,000 fell`, or `3% fell`, and `84% at corners`."""
    if not falls.episode_count:
        return ["no episodes yet"]
    percentage = format_percentage(falls.fall_count / falls.episode_count)
    counts = f"{falls.fall_count:,} of {falls.episode_count:,}"
    phrases = [f"{percentage if as_percent else counts} fell"]
    return phrases + (
        [f"{falls.corner_fall_count / falls.fall_count:.0%} at corners"] if falls.fall_count else []
    )


def _compute_map_size(course: Course, is_rotated: bool, zoom: int) -> tuple[int, int]:
    """Width and height of the whole map in cells."""
    bounds = course.bounds
    map_width = (bounds.max_x - bounds.min_x + 1) * zoom + 2
    map_height = (bounds.max_z - bounds.min_z + 1) * zoom + 2
    return (map_height, map_width) if is_rotated else (map_width, map_height)
