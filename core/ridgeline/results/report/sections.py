"""A report's section for one environment kind: its tables, figures and videos."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ridgeline.results.curves import make_pitch_rows
from ridgeline.results.falls import (
    DEFAULT_WINDOW_EPISODES,
    EpisodeWindow,
    FallStatistics,
    pool_evaluation_falls,
    pool_training_falls,
)
from ridgeline.results.groups import (
    append_caveat_marks,
    find_caveats,
    format_caveat_footnotes,
)
from ridgeline.results.records import (
    Record,
    make_aggregate_rows,
    make_comparison_rows,
    make_fall_rows,
    make_result_rows,
)
from ridgeline.results.report.figures import (
    GroupsByMethod,
    RenderedFigure,
    plot_aggregate_intervals,
    plot_evaluation_curves,
    plot_fall_maps,
    plot_final_scores,
    plot_pitch_curves,
    plot_pitch_views,
    plot_training_curves,
    use_report_style,
)
from ridgeline.results.report.videos import Video, fetch_pitch_views, fetch_videos
from ridgeline.results.tables import (
    ResultTable,
    get_measure_values,
    group_by_method,
)
from ridgeline.results.text_tables import (
    TextTable,
    get_env_kind_title,
    make_falls_table,
    make_text_tables,
)

MAX_PLOTTED_GROUPS = 12
"""The maximum number of groups (on Atari, methods) in one figure."""

_USER_CODE_NOTE = (
    "Runs of user-defined agents or environments have no video. --play imports their code."
)


class ReportSection(NamedTuple):
    title: str
    tables: list[TextTable]
    csv_rows: dict[str, list[Record]]
    """The unrounded data of each table or figure, by its name."""
    figures: list[RenderedFigure]
    videos: list[Video]
    notes: list[str]


def make_section(
    table: ResultTable, report_progress: Callable[[str], None], *, play: bool | None
) -> ReportSection:
    """`play` enables pitch views and videos; None enables those that import no user code."""
    methods = group_by_method(table.groups)
    plotted = _select_top_methods(methods)
    notes = []
    if len(methods) > MAX_PLOTTED_GROUPS:
        notes.append(
            f"The figures show the {MAX_PLOTTED_GROUPS} of {len(methods):,} that score highest."
        )
    text_tables = make_text_tables([table], all_published=True)
    csv_rows = {text_tables[0].name: list(make_result_rows(table, all_published=True))}
    if benchmark_summary := table.benchmark_summary:
        csv_rows["normalised"] = list(make_aggregate_rows(benchmark_summary))
        csv_rows["improvement"] = list(make_comparison_rows(benchmark_summary))
    with use_report_style():
        figures = list(_plot_score_figures(table, text_tables[0].name, plotted))
        if table.env_kind == "path":
            falls, episodes = _collect_falls(table)
            plotted_falls = {group.label: falls[group.label] for (group,) in plotted.values()}
            text_tables.append(make_falls_table(plotted_falls, episodes))
            csv_rows["falls"] = list(make_fall_rows(falls))
            csv_rows["gaze"] = list(make_pitch_rows(falls))
            figures += [
                plot_fall_maps(plotted_falls, episodes),
                plot_pitch_curves(plotted_falls, episodes),
            ]
            if play is not False:
                figures.insert(0, plot_pitch_views(fetch_pitch_views(table.groups)))
    recorded = [group for group in table.groups if play or not group.runs[0].user_modules]
    if play is None and len(recorded) < len(table.groups):
        notes.append(_USER_CODE_NOTE)
        report_progress(_USER_CODE_NOTE)
    videos = [] if play is False else fetch_videos(recorded, report_progress)
    title = get_env_kind_title(table.env_kind)
    return ReportSection(title, text_tables, csv_rows, list(filter(None, figures)), videos, notes)


def _plot_score_figures(
    table: ResultTable, name: str, plotted: GroupsByMethod
) -> Iterator[RenderedFigure | None]:
    """Plot scores with caveat marks in the labels, since a figure may be used without its table."""
    caveats = find_caveats(table.groups)
    caveats_by_label = {
        label: [c for g in groups for c in caveats[g]] for label, groups in plotted.items()
    }
    plotted = {
        append_caveat_marks(label, caveats_by_label[label]): groups
        for label, groups in plotted.items()
    }
    footnotes = format_caveat_footnotes(
        caveat for method_caveats in caveats_by_label.values() for caveat in method_caveats
    )
    for figure in (
        plot_training_curves(name, plotted),
        plot_evaluation_curves(name, plotted),
        plot_final_scores(name, plotted),
        table.benchmark_summary and plot_aggregate_intervals(table.benchmark_summary, plotted),
    ):
        yield figure and figure._replace(caption=" ".join([figure.caption, *footnotes]))


def _collect_falls(table: ResultTable) -> tuple[dict[str, FallStatistics], str]:
    """Return statistics by label, and which episodes they count: evaluation, or else training."""
    if any(group.results for group in table.groups):
        falls = {group.label: pool_evaluation_falls(group.runs) for group in table.groups}
        return falls, "evaluation episodes"
    window = EpisodeWindow(last=DEFAULT_WINDOW_EPISODES)
    return {g.label: pool_training_falls(g.runs, window) for g in table.groups}, str(window)


def _select_top_methods(methods: GroupsByMethod) -> GroupsByMethod:
    """Keep the `MAX_PLOTTED_GROUPS` methods with the highest mean score, preserving order."""

    def compute_mean_score(label: str) -> float:
        scores = [
            value
            for group in methods[label]
            for value in get_measure_values(group, "normalised")
            or get_measure_values(group, "score")
        ]
        return sum(scores) / len(scores) if scores else -float("inf")

    best = set(sorted(methods, key=compute_mean_score, reverse=True)[:MAX_PLOTTED_GROUPS])
    return {label: groups for label, groups in methods.items() if label in best}
