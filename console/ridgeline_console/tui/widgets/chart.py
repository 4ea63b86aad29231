"""The metric chart: its view state, its pane and its render functions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from textual import events

from ridgeline.runs.run import ACTIVE_STATES, Run
from ridgeline_console.rendering.axes import (
    Y_AXIS_WIDTH,
    ValueRange,
    format_exact_duration,
    round_up_to_nice_number,
)
from ridgeline_console.rendering.runs import format_sparkline
from ridgeline_console.rendering.segments import highlight_line, make_line
from ridgeline_console.rendering.text import format_count, format_number, pad_text, sanitize_text
from ridgeline_console.tui.bindings import step_value
from ridgeline_console.tui.render_thread import MAX_RENDERED_RUNS, PaneContent, RenderContext
from ridgeline_console.tui.widgets.pane import AsyncPane

if TYPE_CHECKING:
    from ridgeline.results.metric_history import MetricHistory

_SMOOTHING_WINDOWS = (1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)
_MIN_RANGE_WIDTH = 10.0
"""In steps or seconds."""
_WHEEL_ZOOM_FACTOR = 1.3
_COUNTER_METRICS = ("episodes", "updates")
_PREFERRED_SECONDARY_METRICS = (
    "goal_rate",
    "success_rate",
    "test_score",
    "entropy",
    "progress",
    "length",
)


@dataclass(frozen=True)
class ChartView:
    metric: str = ""
    """Empty selects the first available metric."""
    x_axis: Literal["step", "time"] = "step"
    smoothing_window: int = 1
    """The number of rows in the moving average."""
    merge_seeds: bool = True
    """Whether an experiment's seeds form one line with a min-max band."""
    zoom_range: ValueRange | None = None
    cursor: float | None = None
    """A fraction of the visible range, from 0 at the left to 1."""

    def zoom(
        self, factor: float, full_range: ValueRange, anchor: float | None = None
    ) -> "ChartView":
        """Magnify by `factor` around the fraction `anchor`, which defaults to the cursor."""
        start, stop = self.zoom_range or full_range
        anchor = next(fraction for fraction in (anchor, self.cursor, 0.5) if fraction is not None)
        width = max((stop - start) / factor, _MIN_RANGE_WIDTH)
        return self._clamp_range(start + anchor * (stop - start - width), width, full_range)

    def pan(self, fraction: float, full_range: ValueRange) -> "ChartView":
        start, stop = self.zoom_range or full_range
        return self._clamp_range(start + fraction * (stop - start), stop - start, full_range)

    def move_cursor(self, fraction: float, full_range: ValueRange) -> "ChartView":
        """Movement beyond the edge of the visible range pans it."""
        target = 0.5 if self.cursor is None else self.cursor + fraction
        cursor = min(max(target, 0.0), 1.0)
        return replace(self.pan(target - cursor, full_range), cursor=cursor)

    def change_smoothing(self, offset: int) -> "ChartView":
        window = step_value(_SMOOTHING_WINDOWS, self.smoothing_window, offset)
        return replace(self, smoothing_window=window)

    def _clamp_range(self, start: float, width: float, full_range: ValueRange) -> "ChartView":
        if width >= (full_range[1] - full_range[0]) * (1 - 1e-9):
            return replace(self, zoom_range=None)
        start = min(max(start, full_range[0]), full_range[1] - width)
        return replace(self, zoom_range=(start, start + width))


class ChartMetadata(NamedTuple):
    metrics: list[str]
    full_range: ValueRange = (0.0, 1.0)


class ChartPane(AsyncPane):
    """A chart with zoom, pan and a cursor that reads values."""

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self.view = ChartView()
        self._source: tuple[Sequence[Run], int | None] | None = None
        self._drag_x: int | None = None

    @property
    def metadata(self) -> ChartMetadata:
        return self.content.metadata or ChartMetadata([])

    @property
    def plot_width(self) -> int:
        return max(self.inner_size.width - Y_AXIS_WIDTH, 1)

    @property
    def metric_index(self) -> int:
        metrics = self.metadata.metrics
        return metrics.index(self.view.metric) if self.view.metric in metrics else 0

    def plot_runs(self, runs: Sequence[Run], highlight_index: int | None = None) -> None:
        """Compare `runs`, or highlight `runs[highlight_index]` and dim the others."""
        self._source = runs, highlight_index
        if highlight_index is None:
            self.request_render(render_comparison, runs, self.view)
        else:
            self.request_render(_render_highlighted_run, runs, highlight_index, self.view)

    def set_view(self, view: ChartView) -> None:
        self.view = view
        if self._source:
            self.plot_runs(*self._source)

    def select_metric(self, metric: str) -> None:
        """The metrics of each phase have their own x axis, so changing phase resets the zoom."""
        is_same_phase = metric.rpartition("/")[0] == self.view.metric.rpartition("/")[0]
        zoom_range = self.view.zoom_range if is_same_phase else None
        self.set_view(replace(self.view, metric=metric, zoom_range=zoom_range))

    def cycle_metric(self, offset: int) -> None:
        if metrics := self.metadata.metrics:
            self.select_metric(metrics[(self.metric_index + offset) % len(metrics)])

    def handle_wheel(self, direction: int, x: int) -> None:
        factor = _WHEEL_ZOOM_FACTOR**-direction
        self.set_view(self.view.zoom(factor, self.metadata.full_range, self._get_fraction(x)))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._drag_x = event.x
        self.set_view(replace(self.view, cursor=self._get_fraction(event.x)))

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if event.button and self._drag_x is not None:
            fraction, self._drag_x = (self._drag_x - event.x) / self.plot_width, event.x
            view = self.view.pan(fraction, self.metadata.full_range)
            self.set_view(replace(view, cursor=self._get_fraction(event.x)))

    def on_mouse_up(self) -> None:
        self._drag_x = None

    def _get_fraction(self, x: int) -> float:
        return min(max((x - 1 - Y_AXIS_WIDTH + 0.5) / self.plot_width, 0.0), 1.0)


class _RunGroup(NamedTuple):
    """The runs of one series."""

    label: str
    runs: Sequence[Run]
    is_dimmed: bool = False


def render_comparison(context: RenderContext, runs: Sequence[Run], view: ChartView) -> PaneContent:
    """One series for each experiment, or for each run if seeds are not merged."""
    if all(run.read_error for run in runs):
        return context.render_placeholder("There are no runs to compare. Press n to launch some.")
    content = _render_chart(context, _group_runs(runs, None, view.merge_seeds), view)
    if len(runs) > MAX_RENDERED_RUNS:
        return content._replace(subtitle=f"the first {MAX_RENDERED_RUNS} of {len(runs):,} runs")
    return content


def _render_highlighted_run(
    context: RenderContext, runs: Sequence[Run], highlight_index: int, view: ChartView
) -> PaneContent:
    run = runs[highlight_index]
    if run.read_error or (run.message and not _list_metrics(context, [run])):
        return context.render_placeholder(sanitize_text(run.read_error or run.message), run.id)
    return _render_chart(context, _group_runs(runs, highlight_index), view)


def render_secondary_chart(
    context: RenderContext, runs: Sequence[Run], highlight_index: int | None, rank: int
) -> PaneContent:
    """A chart without a legend. `rank` indexes the metrics after the first, by preference."""
    groups = _group_runs(runs, highlight_index)
    metrics = _list_metrics(context, _get_undimmed_runs(groups))[1:]
    metrics.sort(key=lambda metric: (*_PREFERRED_SECONDARY_METRICS, metric).index(metric))
    if rank >= len(metrics):
        return PaneContent([])
    content = _render_chart(context, groups, ChartView(metrics[rank]), show_legend=False)
    return content._replace(title=metrics[rank])


def render_metric_list(context: RenderContext, runs: Sequence[Run], selected: str) -> PaneContent:
    """The metrics of `runs`. For a single run, each has a sparkline and its latest value."""
    metrics, palette, lines = _list_metrics(context, runs[:MAX_RENDERED_RUNS]), context.palette, []
    selected = _resolve_metric(metrics, selected)
    name_width = context.width - 2
    if len(runs) == 1:
        name_width = min(max(map(len, metrics), default=0), context.width - 11)
    for metric in metrics:
        # The suffix distinguishes `pretraining dynamics/reward_loss` from the adjacent metrics.
        name = sanitize_text(metric if len(metric) <= name_width else metric.rpartition("/")[2])
        row = make_line(
            ("▸" if metric == selected else " ", palette.accent), pad_text(name, name_width)
        )
        if len(runs) == 1:
            values = _read_history(context, runs[0]).get_curve(metric).y
            trend_width = context.width - name_width - 11
            trend = format_sparkline(values[:: max(1, len(values) // 256)].tolist(), trend_width)
            latest = format_number(float(values[-1])) if len(values) else ""
            row += make_line(
                " ", (trend.ljust(trend_width), palette.muted), pad_text(latest, 8, "right")
            )
        lines.append(
            highlight_line(row, context.width, context.style) if metric == selected else row
        )
    cursor_row = metrics.index(selected) if metrics else None
    return PaneContent(lines, "metrics", cursor_row=cursor_row, metadata=metrics)


def _group_runs(
    runs: Sequence[Run], highlight_index: int | None, merge_seeds: bool = True
) -> list[_RunGroup]:
    if highlight_index is not None:
        return [_RunGroup(run.id, [run], i != highlight_index) for i, run in enumerate(runs)]
    from ridgeline.results.groups import group_runs_by_label

    runs_by_label = group_runs_by_label(runs[:MAX_RENDERED_RUNS], merge_seeds=merge_seeds)
    return [_RunGroup(label, group) for label, group in runs_by_label.items()]


def _get_undimmed_runs(groups: list[_RunGroup]) -> list[Run]:
    return [run for group in groups if not group.is_dimmed for run in group.runs]


def _render_chart(
    context: RenderContext, groups: list[_RunGroup], view: ChartView, show_legend: bool = True
) -> PaneContent:
    from ridgeline.results.curves import compute_x_range
    from ridgeline_console.rendering.charts import Chart, Series

    runs = _get_undimmed_runs(groups)
    if not (metrics := _list_metrics(context, runs)):
        is_active = any(run.state in ACTIVE_STATES for run in runs)
        text = "Waiting for the first row…" if is_active else "No metrics were logged."
        return context.render_placeholder(text, "score")
    metric, series = _resolve_metric(metrics, view.metric), []
    for group in groups:
        histories = (_read_history(context, run) for run in group.runs)
        curves = [
            history.get_curve(metric, view.x_axis, view.smoothing_window) for history in histories
        ]
        series.append(Series(group.label, curves, group.is_dimmed))
    is_time_axis = view.x_axis == "time"
    is_phase_metric = any(_read_history(context, run).is_phase_metric(metric) for run in runs)
    x_label = "wall time" if is_time_axis else "updates" if is_phase_metric else "steps"
    full_range = _extend_range(
        compute_x_range(curve for item in series for curve in item.curves),
        [run for group in groups for run in group.runs],
        is_step_axis=x_label == "steps",
    )
    visible_range = view.zoom_range or full_range
    chart = Chart(series, context.style, visible_range, is_time_axis, view.cursor, show_legend)
    return PaneContent(
        list(chart.render_lines(context.width, context.height)),
        f"{metric} by {x_label}",
        _describe_view(view, visible_range, full_range),
        metadata=ChartMetadata(metrics, full_range),
    )


def _extend_range(data_range: ValueRange, runs: Sequence[Run], is_step_axis: bool) -> ValueRange:
    """While any run is active, round the upper limit up, so that the chart rarely rescales."""
    if all(run.state not in ACTIVE_STATES for run in runs):
        return data_range
    start, stop = data_range
    limit = round_up_to_nice_number(stop)
    return start, max(stop, min(limit, max(run.steps for run in runs))) if is_step_axis else limit


def _describe_view(view: ChartView, visible_range: ValueRange, full_range: ValueRange) -> str:
    parts, visible_width = [], visible_range[1] - visible_range[0]
    if view.cursor is not None:
        x = visible_range[0] + view.cursor * visible_width
        parts.append(f"at {format_exact_duration(x)}" if view.x_axis == "time" else f"at {x:,.0f}")
    if view.zoom_range:
        parts.append(f"zoom {format_count((full_range[1] - full_range[0]) / visible_width)}×")
    if view.smoothing_window > 1:
        parts.append(f"mean of {view.smoothing_window:,} rows")
    return " · ".join(parts)


def _list_metrics(context: RenderContext, runs: Sequence[Run]) -> list[str]:
    metrics = dict.fromkeys(name for run in runs for name in _read_history(context, run).names)
    return sorted(metrics, key=lambda metric: (metric != "score", metric in _COUNTER_METRICS))


def _resolve_metric(metrics: list[str], requested: str) -> str:
    return requested if requested in metrics or not metrics else metrics[0]


def _read_history(context: RenderContext, run: Run) -> "MetricHistory":
    from ridgeline.results.metric_history import MetricHistory

    return context.get_reader(
        (MetricHistory, run.directory.path), lambda: MetricHistory(run.directory)
    )
