"""The report's Matplotlib figures: learning curves, scores, intervals, pitch and fall maps."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

from ridgeline.common.course import Course
from ridgeline.common.sanitize import escape_control_characters
from ridgeline.results.curves import (
    PROGRESS_RANGE,
    Curve,
    Trace,
    compute_pitch_curves,
    compute_x_range,
    get_course_ticks,
    merge_curves,
)
from ridgeline.results.falls import FallStatistics, get_block_sections
from ridgeline.results.groups import RunGroup
from ridgeline.results.metric_history import (
    choose_step_interval,
    read_history,
    read_interval_scores,
)
from ridgeline.results.tables import (
    MEASURE_TITLES,
    BenchmarkSummary,
    get_group_task,
    get_measure_values,
    summarize_measure,
)
from ridgeline.results.text_tables import AGGREGATE_TITLES
from ridgeline.runs.run import Run

LINE_COLORS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#d55e00",
    "#56b4e9",
    "#000000",
    "#999999",
)
"""The colour-blind-safe Okabe-Ito palette."""
LINE_STYLES = ("-", "--", "-.", ":")
"""These distinguish lines in greyscale."""

FIGURE_WIDTH_INCHES = 9.0
_DOTS_PER_INCH = 160

_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "figure.constrained_layout.wspace": 0.05,
    "legend.frameon": False,
    "text.parse_math": False,  # labels are user text, not mathtext
    "svg.hashsalt": "ridgeline",  # makes the output deterministic
}


class RenderedFigure(NamedTuple):
    """A figure encoded as PNG and SVG."""

    name: str
    caption: str
    png: bytes
    svg: bytes


@contextlib.contextmanager
def use_report_style() -> Iterator[None]:
    """Override the user's matplotlibrc. Both plotting and rendering must run in this context."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def make_subplots(
    count: int, height: float, max_columns: int = 3, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    """Create `count` subplots, each `height` inches high, in at most `max_columns` columns."""
    max_columns = min(count, max_columns)
    row_count = math.ceil(count / max_columns)
    figure = Figure((FIGURE_WIDTH_INCHES, height * row_count), layout="constrained")
    axes = list(figure.subplots(row_count, max_columns, squeeze=False, **subplot_options).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def wrap_label(text: str, width: int = 36) -> str:
    return textwrap.fill(
        escape_control_characters(text), width, max_lines=6, break_on_hyphens=False
    )


def render_figure(figure: Figure, name: str, caption: str) -> RenderedFigure:
    png, svg = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=_DOTS_PER_INCH, metadata={"Software": None})
    figure.set_layout_engine("none")  # reuse the layout, which is half of the rendering time
    figure.savefig(svg, format="svg", dpi=_DOTS_PER_INCH, metadata={"Date": None, "Creator": None})
    return RenderedFigure(name, caption, png.getvalue(), svg.getvalue())


GroupsByMethod = Mapping[str, Sequence[RunGroup]]
"""Groups by their label without the game. A method keeps its colour in every figure."""

_FIGURE_WIDTH_CHARACTERS = 110
"""The figure width in characters."""
_BAND_CAPTION = (
    "The line is the mean over seeds, and the band runs from the lowest seed to the highest."
)
_UNTRAINED_CAPTION = " A horizontal line is the evaluation score of an agent that takes no steps."


def plot_training_curves(kind: str, methods: GroupsByMethod) -> RenderedFigure | None:
    interval = choose_step_interval(max(run.step for run in _list_runs(methods)))
    figure = _plot_curves(
        methods,
        lambda run: read_interval_scores(run.directory, interval),
        interval,
        "training score",
    )
    caption = f"Mean score of the training episodes that ended in each {interval:,} steps. "
    caption += _BAND_CAPTION + _get_untrained_caption(methods)
    return render_figure(figure, f"{kind}-curves", caption) if figure else None


def plot_evaluation_curves(kind: str, methods: GroupsByMethod) -> RenderedFigure | None:
    if not (interval := math.gcd(*(run.flat.get("eval.every", 0) for run in _list_runs(methods)))):
        return None
    interval = max(interval, max(run.step for run in _list_runs(methods)) // 2000)
    figure = _plot_curves(
        methods, lambda run: _read_evaluation_curve(run, interval), interval, "evaluation score"
    )
    caption = f"Score in the periodic evaluations during training. {_BAND_CAPTION}"
    caption += _get_untrained_caption(methods)
    return render_figure(figure, f"{kind}-tests", caption) if figure else None


def plot_final_scores(kind: str, methods: GroupsByMethod) -> RenderedFigure | None:
    """Plot a bar chart for each task and measure."""
    evaluated = [group for groups in methods.values() for group in groups if group.results]
    measures = ["score", "progress", "goal_rate"] if kind == "path" else ["score"]
    tasks = list(dict.fromkeys(map(get_group_task, evaluated))) if kind == "atari" else [""]
    if not evaluated:
        return None
    subplots = [(task, measure) for task in tasks for measure in measures]
    figure, axes = make_subplots(
        len(subplots), _compute_bar_chart_height(list(methods)), sharey=True
    )
    for ax, (task, measure) in zip(axes, subplots, strict=True):
        for index, groups in enumerate(methods.values()):
            for group in groups:
                summary = summarize_measure(group, measure)
                if summary and task in ("", get_group_task(group)):
                    seeds = get_measure_values(group, measure)
                    ax.barh(
                        index, summary.mean, 0.62, color=_get_line_style(index)["color"], alpha=0.8
                    )
                    ax.plot(seeds, [index] * len(seeds), "ko", ms=4, mfc="white", clip_on=False)
        ax.set(title=wrap_label(task), xlabel=MEASURE_TITLES[measure])
        if measure in ("progress", "goal_rate"):
            ax.set_xlim(0, 100 if measure == "progress" else 1)
        _label_rows(ax, list(methods))
    caption = "The final evaluation. A bar is the mean over seeds, and each dot is one seed."
    return render_figure(figure, f"{kind}-bars", caption)


def plot_aggregate_intervals(
    benchmark_summary: BenchmarkSummary, methods: GroupsByMethod
) -> RenderedFigure | None:
    aggregates = {
        method.groups[0]: intervals for method, intervals in benchmark_summary.aggregates.items()
    }
    if sum(groups[0] in aggregates for groups in methods.values()) < 2:
        return None
    figure, axes = make_subplots(
        len(AGGREGATE_TITLES), _compute_bar_chart_height(list(methods)), max_columns=4, sharey=True
    )
    for ax, (name, title) in zip(axes, AGGREGATE_TITLES.items(), strict=True):
        for index, (group, *_) in enumerate(methods.values()):
            if group in aggregates:
                value, low, high = aggregates[group][name]
                ax.barh(
                    index, high - low, 0.62, low, color=_get_line_style(index)["color"], alpha=0.8
                )
                ax.vlines(value, index - 0.31, index + 0.31, "black")
        ax.set_title(title)
        ax.use_sticky_edges = False
        _label_rows(ax, list(methods), ticks=3)
    caption = (
        "Human-normalised score over the games, with 95% stratified bootstrap intervals. "
        "A smaller optimality gap is better."
    )
    if not all(method.has_enough_runs for method in benchmark_summary.aggregates):
        caption += " With so few runs, the intervals are too narrow."
    return render_figure(figure, "atari-normalised", caption)


def plot_pitch_curves(
    falls_by_label: Mapping[str, FallStatistics], episodes: str
) -> RenderedFigure | None:
    """`falls_by_label` includes methods without gaze control, so that each keeps its colour."""
    if not (curves := compute_pitch_curves(falls_by_label)):
        return None
    figure, (ax,) = make_subplots(1, 3.4)
    indices = {label: index for index, label in enumerate(falls_by_label) if label in curves}
    for label, index in indices.items():  # bins are centred on multiples of 0.5%
        _draw_trace(ax, merge_curves(curves[label], -0.25, 100.25, 201), index)
    ax.set(xlim=PROGRESS_RANGE, xlabel="progress", ylabel="pitch (°)")
    if ticks := get_course_ticks(falls_by_label):
        ax.set_xticks(list(ticks), list(ticks.values()))
        ax.set_xlabel("position on the course: start, corners, goal")
    ax.grid()
    _add_legend(figure, indices)
    caption = f"Mean pitch in the {episodes} that reached each position; negative is down. "
    return render_figure(figure, "path-gaze", caption + _BAND_CAPTION)


def _plot_curves(
    methods: GroupsByMethod, read_curve: Callable[[Run], Curve], interval: int, y_label: str
) -> Figure | None:
    curves = {
        group: [_cut_to_budget(read_curve(run), run.steps, interval) for run in group.runs]
        for groups in methods.values()
        for group in groups
    }
    if not any(len(curve.x) for seeds in curves.values() for curve in seeds):
        return None
    tasks = list(dict.fromkeys(map(get_group_task, curves)))
    figure, axes = make_subplots(len(tasks), 3.0 if tasks[1:] else 3.8)
    for index, groups in enumerate(methods.values()):
        for group in groups:
            ax = axes[tasks.index(get_group_task(group))]
            if not group.runs[0].steps and (summary := summarize_measure(group, "score")):
                ax.axhline(summary.mean, **_get_line_style(index))
            bins = math.ceil(compute_x_range(curves[group])[1] / interval) + 1
            trace = merge_curves(curves[group], -interval / 2, (bins - 0.5) * interval, bins)
            _draw_trace(ax, trace, index)
    for ax, task in zip(axes, tasks, strict=True):
        ax.set(title=wrap_label(task) if tasks[1:] else "", xlabel="agent steps", xlim=(0, None))
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.grid()
    for ax in axes[::3]:
        ax.set_ylabel(y_label)
    _add_legend(figure, {name: index for index, name in enumerate(methods)})
    return figure


def _draw_trace(ax: Axes, trace: Trace, index: int) -> None:
    style = _get_line_style(index)
    ax.fill_between(trace.x, trace.low, trace.high, fc=style["color"], alpha=0.18)
    ax.plot(trace.x, trace.mean, marker="." if (trace.n > 0).sum() == 1 else "", **style)


def _cut_to_budget(curve: Curve, steps: int, interval: int) -> Curve:
    """Drop the intervals of a later extension, which belong to another group."""
    is_within = curve.x < steps + interval
    return Curve(curve.x[is_within], curve.y[is_within])


def _read_evaluation_curve(run: Run, interval: int) -> Curve:
    """Return the last evaluation in each bin. TWM evaluates both before and after pretraining."""
    steps, scores = read_history(run.directory).get_curve("test_score")
    last = np.diff((steps + interval / 2) // interval, append=np.inf) > 0
    return Curve(steps[last], scores[last])


def _add_legend(figure: Figure, indices: Mapping[str, int]) -> None:
    """Add a legend above the subplots, in as many columns as fit, and enlarge the figure for it."""
    column_count = min(4, max(1, _FIGURE_WIDTH_CHARACTERS // (max(map(len, indices)) + 10)))
    labels = [wrap_label(name, _FIGURE_WIDTH_CHARACTERS - 10) for name in indices]
    handles = [Line2D([], [], **_get_line_style(index)) for index in indices.values()]
    figure.legend(handles, labels, loc="outside upper center", ncols=column_count, handlelength=3)
    line_count = math.ceil(sum(label.count("\n") + 1 for label in labels) / column_count)
    figure.set_figheight(figure.get_figheight() + 0.21 * line_count)


def _label_rows(ax: Axes, labels: Sequence[str], ticks: int = 4) -> None:
    ax.set_yticks(range(len(labels)), [wrap_label(label) for label in labels])
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.xaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 2.5, 5, 10]))
    ax.grid(axis="x")


def _compute_bar_chart_height(labels: Sequence[str]) -> float:
    lines = max(wrap_label(label).count("\n") + 1 for label in labels)
    return 0.9 + len(labels) * (0.25 + 0.15 * lines)


def _get_line_style(index: int) -> dict[str, Any]:
    dash = LINE_STYLES[(index + index // len(LINE_COLORS)) % len(LINE_STYLES)]
    return {"color": LINE_COLORS[index % len(LINE_COLORS)], "linestyle": dash, "linewidth": 1.6}


def _list_runs(methods: GroupsByMethod) -> list[Run]:
    return [run for groups in methods.values() for group in groups for run in group.runs]


def _get_untrained_caption(methods: GroupsByMethod) -> str:
    return _UNTRAINED_CAPTION if any(not run.steps for run in _list_runs(methods)) else ""


_LANE_COLOR, _CORNER_COLOR, _FALL_COLOR = "#dcdcdc", "#b4b4b4", "#d55e00"
_MAX_MARKER_AREA = 320.0
"""Area in square points."""


def plot_pitch_views(images: Mapping[float, bytes]) -> RenderedFigure:
    figure, axes = make_subplots(len(images), 3.4)
    for ax, (pitch, png) in zip(axes, images.items(), strict=True):
        ax.imshow(Image.open(io.BytesIO(png)), interpolation="nearest")
        ax.set_title(f"pitch {pitch:g}°")
        ax.set_axis_off()
    caption = "The agent's first observation at each pitch, as the simulator renders it."
    return render_figure(figure, "path-views", caption)


def plot_fall_maps(falls: Mapping[str, FallStatistics], episodes: str) -> RenderedFigure | None:
    """Plot a map for each label with a fixed course, all on one scale."""
    maps = [(name, stats, stats.course) for name, stats in falls.items() if stats.course]
    if not any(stats.episode_count for _, stats, _ in maps):
        return None
    fractions = (
        count / stats.episode_count for _, stats, _ in maps for count in stats.positions.values()
    )
    max_fraction = max(fractions, default=1.0)
    figure, axes = make_subplots(len(maps), 5.4, max_columns=4 if len(maps) in (4, 7, 8) else 3)
    for ax, (name, stats, course) in zip(axes, maps, strict=True):
        _draw_course(ax, course)
        ax.scatter(
            [position.x for position in stats.positions],
            [position.z for position in stats.positions],
            [
                _MAX_MARKER_AREA * count / stats.episode_count / max_fraction
                for count in stats.positions.values()
            ],
            _FALL_COLOR,
            alpha=0.65,
            linewidths=0.8,  # so that a single fall stays visible
        )
        count = (
            f"{stats.fall_count:,} of {stats.episode_count:,} fell"
            if stats.episode_count
            else "no episodes"
        )
        ax.set_title(f"{wrap_label(name, 24)}\n{count}")
    if any(stats.fall_count for _, stats, _ in maps):
        sizes = [float(f"{max_fraction / divisor:.1g}") for divisor in (25, 5, 1)]
        handles = [_make_marker_handle(_MAX_MARKER_AREA * size / max_fraction) for size in sizes]
        labels = [f"{size * 100:g}%" for size in sizes]
        figure.legend(handles, labels, loc="outside lower center", ncols=3, borderpad=1)
    caption = (
        f"Where {episodes} ended in a fall, seen from above, with all seeds together. A disc's "
        "area is the share of episodes that fell in that half block, on one scale for every map. "
        "S is the start and G the goal. Corners are numbered and darker."
    )
    return render_figure(figure, "path-falls", caption)


def _draw_course(ax: Axes, course: Course) -> None:
    colors = [
        _CORNER_COLOR if section.is_corner else _LANE_COLOR
        for section in get_block_sections(course)
    ]
    blocks = [Rectangle(block, 1, 1) for block in course.blocks]
    bounds = course.bounds
    is_small = max(bounds.max_x - bounds.min_x, bounds.max_z - bounds.min_z) < 40
    edge_colors = "white" if is_small else colors
    ax.add_collection(PatchCollection(blocks, facecolors=colors, edgecolors=edge_colors, lw=0.6))
    names = {block: str(n) for n, block in enumerate(course.corners, start=1)} if is_small else {}
    for (x, z), name in (names | {course.start: "S", course.goal: "G"}).items():
        weight = "normal" if name.isdigit() else "bold"
        ax.text(x + 0.5, z + 0.5, name, ha="center", va="center_baseline", weight=weight)
    ax.set_xlim(bounds.max_x + 2.5, bounds.min_x - 1.5)  # +x is on the agent's left
    ax.set_ylim(bounds.min_z - 1.5, bounds.max_z + 2.5)
    ax.set_aspect("equal")
    ax.set_axis_off()


def _make_marker_handle(area: float) -> Line2D:
    return Line2D([], [], ls="", marker="o", ms=area**0.5, color=_FALL_COLOR, alpha=0.65, mew=0.8)
