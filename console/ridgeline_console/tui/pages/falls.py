"""The Falls page: where episodes end on the course, and the gaze pitch in the same episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.timer import Timer

from ridgeline.results.falls import (
    DEFAULT_WINDOW_EPISODES,
    EpisodeWindow,
    FallStatistics,
    OutcomeReader,
    get_run_course,
    has_gaze_control,
    is_path_run,
    open_training_outcomes,
    pool_evaluation_falls,
    pool_falls,
)
from ridgeline.results.groups import group_runs_by_label
from ridgeline.runs.run import Run
from ridgeline_console.rendering.fall_map import FallMap, format_fall_caption, render_fall_legend
from ridgeline_console.rendering.segments import Line, center_lines, join_horizontally, make_line
from ridgeline_console.rendering.text import format_count, sanitize_text, truncate_text
from ridgeline_console.tui.bindings import SCROLL_BINDINGS, bind_key
from ridgeline_console.tui.pages.base import Page, create_row
from ridgeline_console.tui.render_thread import MAX_RENDERED_RUNS, PaneContent, RenderContext
from ridgeline_console.tui.widgets.pane import AsyncPane

_INTERVAL_COUNT = 20
"""Training is divided into this many equal intervals of steps."""
_ANIMATION_FRAME_SECONDS = 0.4
_MIN_WIDTH_FOR_MAPS_AND_TABLE = 150
_MIN_TILE_WIDTH = 26
_MIN_TILE_HEIGHT = 16
_CAPTION_HEIGHT = 2
_NO_PATH_MESSAGE = "Only the path environment has falls, and none of these runs uses it."


@dataclass(frozen=True)
class FallsView:
    """The episodes whose falls are shown."""

    is_evaluation: bool = False
    interval_index: int | None = None
    """None selects the latest episodes, which are ordered after the last interval."""
    merge_seeds: bool = True

    @property
    def timeline_index(self) -> int:
        return _INTERVAL_COUNT if self.interval_index is None else self.interval_index

    def move_interval(self, offset: int) -> "FallsView":
        index = max(0, self.timeline_index + offset)
        interval_index = index if index < _INTERVAL_COUNT else None
        return replace(self, is_evaluation=False, interval_index=interval_index)

    def get_window(self, last_step: int) -> EpisodeWindow:
        if (index := self.interval_index) is None:
            return EpisodeWindow(last=DEFAULT_WINDOW_EPISODES)
        start, stop = (round(last_step * edge / _INTERVAL_COUNT) for edge in (index, index + 1))
        return EpisodeWindow(start if index else None, stop)

    def describe_episodes(self, last_step: int) -> str:
        if self.is_evaluation:
            return "evaluation episodes"
        start, stop, episode_count = self.get_window(last_step)
        if episode_count:
            return f"last {episode_count:,} episodes"
        return f"steps {format_count(start or 0)} to {format_count(stop)}"

    def format_timeline(self, last_step: int) -> str:
        if self.is_evaluation:
            return ""
        index = self.timeline_index
        return f"0 {'·' * index}■{'·' * (_INTERVAL_COUNT - index)} {format_count(last_step)}"


class FallsPage(Page):
    TAB = "falls"
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("left,h", "move_interval(-1)", "step", "Earlier in training", show="←→"),
        bind_key("right,l", "move_interval(1)", "step", "Later in training"),
        bind_key("home", f"move_interval(-{_INTERVAL_COUNT})", "first", "The start of training"),
        bind_key("end,0", f"move_interval({_INTERVAL_COUNT})", "latest", "The latest episodes"),
        bind_key("space", "toggle_animation", "play", "Play through training, or halt", show=True),
        bind_key("e", "toggle_evaluation", "train/eval", "Training or evaluation episodes", True),
        bind_key("p", "toggle_gaze", "pitch", "Pitch along the course, or the maps", show=True),
        bind_key("g", "toggle_merge", "seeds", "Merge or separate the seeds", show=True),
        bind_key("v", "toggle_table", "numbers", "Show a table instead of the maps", show=True),
        *SCROLL_BINDINGS,
    ]

    def __init__(self) -> None:
        super().__init__()
        self._view = FallsView()
        self._map_pane = self.scroll_pane = AsyncPane(throttle_seconds=2)
        self._table_pane = AsyncPane("table", throttle_seconds=2)
        self._falls_row = create_row(self._map_pane, self._table_pane)
        self._gaze_pane = AsyncPane("gaze", throttle_seconds=2)
        self._is_gaze_maximized = False
        self._animation_timer: Timer | None = None

    def compose(self) -> ComposeResult:
        yield from (self._falls_row, self._gaze_pane)

    def deactivate(self) -> None:
        self._halt_animation()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "toggle_gaze" or any(map(has_gaze_control, self.run_list.compared_runs))

    def redraw(self) -> None:
        runs, is_table_only = self.run_list.compared_runs, self.has_class("-table-only")
        has_gaze, is_tall = any(map(has_gaze_control, runs)), self.screen.has_class("-tall")
        self._falls_row.display = not (has_gaze and self._is_gaze_maximized)
        self._gaze_pane.display = has_gaze and (self._is_gaze_maximized or is_tall)
        self._gaze_pane.request_render(render_gaze_chart, runs, self._view)
        both_fit = self.app.size.width >= _MIN_WIDTH_FOR_MAPS_AND_TABLE
        self.scroll_pane = self._table_pane if is_table_only else self._map_pane
        self._map_pane.display = not is_table_only
        self._table_pane.display = is_table_only or both_fit
        self._map_pane.request_render(_render_fall_maps, runs, self._view)
        self._table_pane.request_render(_render_fall_table, runs, self._view)

    def action_move_interval(self, offset: int) -> None:
        self._halt_animation()
        self._set_view(self._view.move_interval(offset))

    def action_toggle_animation(self) -> None:
        if self._animation_timer:
            self._halt_animation()
        else:
            offset = -_INTERVAL_COUNT if self._view.interval_index is None else 0
            self._set_view(self._view.move_interval(offset))
            self._animation_timer = self.set_interval(_ANIMATION_FRAME_SECONDS, self._advance_frame)

    def action_toggle_evaluation(self) -> None:
        self._halt_animation()
        self._set_view(replace(self._view, is_evaluation=not self._view.is_evaluation))

    def action_toggle_merge(self) -> None:
        self._set_view(replace(self._view, merge_seeds=not self._view.merge_seeds))

    def action_toggle_gaze(self) -> None:
        self._is_gaze_maximized = not self._is_gaze_maximized
        self.redraw()

    def action_toggle_table(self) -> None:
        self._is_gaze_maximized = False
        self.toggle_class("-table-only")
        self.redraw()

    def _advance_frame(self) -> None:
        self._set_view(self._view.move_interval(1))
        if self._view.interval_index is None:
            self._halt_animation()

    def _halt_animation(self) -> None:
        if self._animation_timer:
            self._animation_timer.stop()
        self._animation_timer = None

    def _set_view(self, view: FallsView) -> None:
        self._view = view
        self.redraw()


class _FallCounts(NamedTuple):
    by_label: dict[str, FallStatistics]
    episode_description: str
    last_step: int = 0


def render_recent_falls(context: RenderContext, runs: Sequence[Run]) -> PaneContent:
    """One map of the latest training episodes of the runs that share the course of `runs[0]`."""
    course, width, height = get_run_course(runs[0]), context.width, context.height - 1
    runs = [
        run
        for run in runs[:MAX_RENDERED_RUNS]
        if is_path_run(run) and get_run_course(run) == course
    ]
    falls = pool_falls(
        _read_endings(context, run).count_falls(last=DEFAULT_WINDOW_EPISODES) for run in runs
    )
    lines = center_lines(_render_map(context, falls, width, height), width, height)
    lines += center_lines(
        [make_line((_format_caption(falls, width), context.palette.muted))], width
    )
    return PaneContent(
        lines, "recent falls", footer=make_line(render_fall_legend(context.style, brief=True))
    )


def render_gaze_chart(context: RenderContext, runs: Sequence[Run], view: FallsView) -> PaneContent:
    from ridgeline_console.rendering.charts import PITCH_CHART_TITLE, make_pitch_chart

    counts = _count_falls(context, [run for run in runs if has_gaze_control(run)], view)
    if not counts or not any(falls.mean_pitches for falls in counts.by_label.values()):
        return context.render_placeholder("No episodes yet.", PITCH_CHART_TITLE)
    chart, axis_description = make_pitch_chart(counts.by_label, context.style)
    return PaneContent(
        list(chart.render_lines(context.width, context.height)),
        f"{PITCH_CHART_TITLE}, {view.describe_episodes(counts.last_step)}",
        view.format_timeline(counts.last_step),
        make_line((axis_description, context.palette.muted)),
    )


def _render_fall_maps(context: RenderContext, runs: Sequence[Run], view: FallsView) -> PaneContent:
    """One map for each experiment or run, all on the same scale."""
    if not (counts := _count_falls(context, runs, view)):
        return context.render_placeholder(_NO_PATH_MESSAGE, "falls")
    title = f"falls, {view.describe_episodes(counts.last_step)}"
    if len(runs) > MAX_RENDERED_RUNS:
        title += f", first {MAX_RENDERED_RUNS} runs"
    lines, timeline = _render_grid(context, counts.by_label), view.format_timeline(counts.last_step)
    return PaneContent(lines, title, timeline, make_line(render_fall_legend(context.style)))


def _render_fall_table(context: RenderContext, runs: Sequence[Run], view: FallsView) -> PaneContent:
    """The episodes of the maps, by outcome and course segment."""
    from ridgeline.results.text_tables import make_falls_table

    if not (counts := _count_falls(context, runs, view)):
        return context.render_placeholder(_NO_PATH_MESSAGE, "outcomes")
    table = make_falls_table(counts.by_label, counts.episode_description)
    return PaneContent(context.render_table(table), "outcomes")


def _count_falls(
    context: RenderContext, runs: Sequence[Run], view: FallsView
) -> _FallCounts | None:
    runs = [run for run in runs if is_path_run(run) and not run.read_error][:MAX_RENDERED_RUNS]
    if not (groups := group_runs_by_label(runs, merge_seeds=view.merge_seeds)):
        return None
    if view.is_evaluation:
        falls = {label: pool_evaluation_falls(group) for label, group in groups.items()}
        return _FallCounts(falls, "evaluation episodes")
    readers = {
        label: [_read_endings(context, run) for run in group] for label, group in groups.items()
    }
    last_step = max(reader.last_step for group in readers.values() for reader in group)
    window = view.get_window(last_step)
    falls = {
        label: pool_falls(reader.count_falls(*window) for reader in group)
        for label, group in readers.items()
    }
    return _FallCounts(falls, str(window), last_step)


def _render_grid(context: RenderContext, falls_by_label: dict[str, FallStatistics]) -> list[Line]:
    tile_count, height = len(falls_by_label), context.height
    column_count = max(1, min(tile_count, context.width // _MIN_TILE_WIDTH))
    row_count = min(math.ceil(tile_count / column_count), max(1, height // _MIN_TILE_HEIGHT))
    width, map_height = context.width // column_count, height // row_count - _CAPTION_HEIGHT
    maps = [_render_map(context, falls, width, map_height) for falls in falls_by_label.values()]
    tiles = [
        center_lines([make_line((truncate_text(sanitize_text(label), width - 1), "bold"))], width)
        + center_lines(map_lines, width, max(map(len, maps)))
        + center_lines(
            [make_line((_format_caption(falls, width - 1), context.palette.muted))], width
        )
        for (label, falls), map_lines in zip(falls_by_label.items(), maps, strict=True)
    ]
    lines = []
    for start in range(0, tile_count, column_count):
        lines += join_horizontally(tiles[start : start + column_count], width)
    return center_lines(lines, context.width, height)


def _format_caption(falls: FallStatistics, width: int) -> str:
    """Episode counts, or percentages if the counts exceed `width`."""
    text = ", ".join(format_fall_caption(falls))
    return text if len(text) <= width else ", ".join(format_fall_caption(falls, as_percent=True))


def _render_map(
    context: RenderContext, falls: FallStatistics, width: int, height: int
) -> list[Line]:
    return [
        make_line(row) for row in FallMap(falls, context.style).render_lines(width, max(height, 1))
    ]


def _read_endings(context: RenderContext, run: Run) -> OutcomeReader:
    return context.get_reader(
        (OutcomeReader, run.directory.path), lambda: open_training_outcomes(run)
    )
