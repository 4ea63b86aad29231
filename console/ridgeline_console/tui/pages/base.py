"""The base classes of pages."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

from textual.binding import Binding
from textual.widget import Widget

from ridgeline_console.tui.bindings import bind_key
from ridgeline_console.tui.dialogs import MenuDialog, PromptDialog
from ridgeline_console.tui.widgets.chart import ChartPane
from ridgeline_console.tui.widgets.pane import AsyncPane, Canvas, Pane


class Page(Canvas, can_focus=True, inherit_bindings=False):
    """A page declares all of its keys in its own `BINDINGS`. Its children never take the focus."""

    TAB: ClassVar[str] = "runs"
    scroll_pane: Pane
    """The target of the scroll actions. A page that binds them sets it."""

    def activate(self) -> None:
        """Called before the page is shown."""

    def deactivate(self) -> None:
        """Called before the page is hidden."""

    def should_show_hint(self, binding: Binding) -> bool:
        """Whether the footer shows `binding` in the current state."""
        return binding.show

    def watch_has_focus(self, _has_focus: bool) -> None:
        """No style depends on the focus, so skip Textual's restyling of the whole page."""

    def redraw_screen(self) -> None:
        self.console_app.redraw()

    def action_scroll_rows(self, row_count: int) -> None:
        self.scroll_pane.scroll_rows(row_count)

    def action_scroll_pages(self, page_count: int) -> None:
        self.scroll_pane.scroll_pages(page_count)

    async def show_prompt(
        self,
        title: str,
        initial_text: str,
        help_text: str,
        validator: Callable[[str], str],
        on_submit: Callable[[str], object] | None = None,
        on_cancel: Callable[[], object] | None = None,
    ) -> None:
        """Read a line of text that `validator` accepts, and pass it to `on_submit`."""

        def handle_result(text: str | None) -> None:
            if text is not None and on_submit:
                on_submit(text)
            elif text is None and on_cancel:
                on_cancel()
            self.redraw_screen()

        dialog = PromptDialog(title, initial_text, help_text, validator)
        await self.app.push_screen(dialog, handle_result)

    async def show_menu(
        self,
        title: str,
        options: Sequence[str],
        on_select: Callable[[int], object],
        initial_index: int = 0,
    ) -> None:
        """Pass the index of the selected option to `on_select`, which may be asynchronous."""

        async def handle_result(index: int | None) -> None:
            if index is not None:
                if inspect.isawaitable(result := on_select(index)):
                    await result
                self.redraw_screen()

        await self.app.push_screen(MenuDialog(title, options, initial_index), handle_result)


CHART_BINDINGS = [
    bind_key("down,j", "cycle_metric(1)", "metric", "Next metric", show="↑↓"),
    bind_key("up,k", "cycle_metric(-1)", "metric", "Previous metric"),
    bind_key("m", "select_metric", "metrics", "Select a metric from a list"),
    bind_key("right,l", "move_cursor(1)", "cursor", "Move the cursor right", show="←→"),
    bind_key("left,h", "move_cursor(-1)", "cursor", "Move the cursor left"),
    bind_key("plus,equals_sign", "zoom_chart(2)", "zoom", "Zoom in on the cursor", show="+-"),
    bind_key("minus", "zoom_chart(0.5)", "zoom", "Zoom out"),
    bind_key("L,shift+right", "pan_chart(0.25)", "pan", "Pan right"),
    bind_key("H,shift+left", "pan_chart(-0.25)", "pan", "Pan left"),
    bind_key("0", "reset_zoom", "reset", "Reset the zoom and the cursor"),
    bind_key("greater_than_sign,full_stop", "change_smoothing(1)", "smooth", "Smooth more", "<>"),
    bind_key("less_than_sign,comma", "change_smoothing(-1)", "smooth", "Smooth less"),
    bind_key("x", "toggle_axis", "axis", "Switch between steps and wall time"),
]


class ChartPage(Page):
    """A page with a chart and a metric list. It implements `CHART_BINDINGS`."""

    def __init__(self) -> None:
        super().__init__()
        self.chart = ChartPane("chart")
        self.metric_list = AsyncPane("metrics")

    def activate(self) -> None:
        self.chart.view = replace(self.chart.view, zoom_range=None, cursor=None)

    def on_pane_clicked(self, message: Pane.Clicked) -> None:
        metrics = self.metric_list.content.metadata or []
        if message.pane is self.metric_list and 0 <= message.row_index < len(metrics):
            self.chart.select_metric(metrics[message.row_index])
            self.redraw_screen()

    def action_cycle_metric(self, offset: int) -> None:
        self.chart.cycle_metric(offset)
        self.redraw_screen()

    async def action_select_metric(self) -> None:
        chart = self.chart
        if metrics := chart.metadata.metrics:
            await self.show_menu(
                "Metric", metrics, lambda i: chart.select_metric(metrics[i]), chart.metric_index
            )

    def action_move_cursor(self, column_count: int) -> None:
        fraction = column_count / self.chart.plot_width
        self.chart.set_view(self.chart.view.move_cursor(fraction, self.chart.metadata.full_range))

    def action_zoom_chart(self, factor: float) -> None:
        self.chart.set_view(self.chart.view.zoom(factor, self.chart.metadata.full_range))

    def action_pan_chart(self, fraction: float) -> None:
        self.chart.set_view(self.chart.view.pan(fraction, self.chart.metadata.full_range))

    def action_reset_zoom(self) -> None:
        self.chart.set_view(replace(self.chart.view, zoom_range=None, cursor=None))

    def action_change_smoothing(self, offset: int) -> None:
        self.chart.set_view(self.chart.view.change_smoothing(offset))

    def action_toggle_axis(self) -> None:
        view = replace(self.chart.view, zoom_range=None)
        self.chart.set_view(replace(view, x_axis="time" if view.x_axis == "step" else "step"))


def create_row(*children: Widget, id: str | None = None) -> Widget:
    return Widget(*children, id=id, classes="row")
