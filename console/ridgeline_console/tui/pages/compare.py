"""The Compare page: the curves of several runs, and the settings in which they differ."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from ridgeline.runs.run import Run
from ridgeline_console.tui.bindings import bind_key
from ridgeline_console.tui.pages.base import CHART_BINDINGS, ChartPage, create_row
from ridgeline_console.tui.render_thread import MAX_RENDERED_RUNS, PaneContent, RenderContext
from ridgeline_console.tui.widgets.chart import render_metric_list
from ridgeline_console.tui.widgets.pane import AsyncPane

_DIFF_TITLE = "settings that differ"


class ComparePage(ChartPage):
    TAB = "compare"
    BINDINGS: ClassVar[list[BindingType]] = [
        *CHART_BINDINGS,
        bind_key("g", "toggle_merge", "seeds", "Merge or separate the seeds", show=True),
        bind_key("d", "toggle_diff", "diff", "Show or hide the settings that differ", show=True),
        bind_key("pagedown,ctrl+d", "scroll_pages(1)", "scroll", "Scroll the settings down"),
        bind_key("pageup,ctrl+u", "scroll_pages(-1)", "scroll", "Scroll the settings up"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.metric_list.add_class("wide-only")
        self._diff_pane = self.scroll_pane = AsyncPane("diff", "fit-content", throttle_seconds=5)
        self._show_diff: bool | None = None
        """None until the user toggles it. The pane is then shown only in a tall terminal."""

    def compose(self) -> ComposeResult:
        yield create_row(self.chart, self.metric_list, id="upper")
        yield self._diff_pane

    def redraw(self) -> None:
        runs, view = self.run_list.compared_runs, self.chart.view
        is_tall = self.screen.has_class("-tall")
        self._diff_pane.display = is_tall if self._show_diff is None else self._show_diff
        self.chart.plot_runs(runs)
        self.metric_list.request_render(render_metric_list, runs, view.metric)
        self._diff_pane.request_render(_render_settings_diff, runs, view.merge_seeds)

    def action_toggle_merge(self) -> None:
        self.chart.view = replace(self.chart.view, merge_seeds=not self.chart.view.merge_seeds)
        self.redraw_screen()

    def action_toggle_diff(self) -> None:
        self._show_diff = not self._diff_pane.display
        self.redraw_screen()


def _render_settings_diff(
    context: RenderContext, runs: Sequence[Run], merge_seeds: bool
) -> PaneContent:
    from ridgeline.results.groups import group_runs_by_label
    from ridgeline.results.text_tables import make_settings_table
    from ridgeline_console.rendering.charts import get_series_markers

    runs_by_label = group_runs_by_label(runs[:MAX_RENDERED_RUNS], merge_seeds=merge_seeds)
    if len(runs_by_label) < 2:
        return context.render_placeholder("A diff needs at least two series.", _DIFF_TITLE)
    labels_fit = sum(len(label) + 4 for label in runs_by_label) < context.width * 3 // 4
    columns = {  # the markers match the chart's legend
        f"{marker} {label}" if labels_fit else marker: group[0]
        for marker, (label, group) in zip(
            get_series_markers(context.style), runs_by_label.items(), strict=False
        )
    }
    _, *lines = context.render_table(make_settings_table(columns))  # the border shows the title
    return PaneContent(lines, _DIFF_TITLE)
