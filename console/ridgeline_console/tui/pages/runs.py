"""The Runs page: the run table, and a preview of the row under the cursor."""

import contextlib
import shlex
from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from ridgeline.errors import InputError
from ridgeline.results.falls import has_gaze_control, is_path_run
from ridgeline.results.labels import find_varying_keys
from ridgeline.runs.run import Run
from ridgeline_console.rendering.details import format_evaluation
from ridgeline_console.rendering.runs import format_task, get_message_color, get_state_label
from ridgeline_console.rendering.segments import (
    Line,
    center_lines,
    justify_line,
    make_line,
    wrap_text,
)
from ridgeline_console.rendering.text import (
    format_count,
    format_number,
    format_timestamp,
    sanitize_text,
)
from ridgeline_console.tui.bindings import bind_key
from ridgeline_console.tui.pages.base import create_row
from ridgeline_console.tui.pages.falls import FallsView, render_gaze_chart, render_recent_falls
from ridgeline_console.tui.pages.run import render_fields
from ridgeline_console.tui.pages.run_control import RUN_CONTROL_BINDINGS, RunControlPage
from ridgeline_console.tui.render_thread import PaneContent, RenderContext
from ridgeline_console.tui.run_list import SORT_KEYS, Study, count_states, format_state_counts
from ridgeline_console.tui.widgets.chart import ChartPane, ChartView, render_secondary_chart
from ridgeline_console.tui.widgets.pane import AsyncPane, AutoHeightCanvas, Canvas
from ridgeline_console.tui.widgets.run_table import RunTable

_PREVIEW_THROTTLE_SECONDS = 3.0
_MIN_HEIGHT_FOR_SECONDARY_PANES = 27
_MIN_HEIGHT_FOR_PREVIEW = 14
_MAX_OFFSET = 10**9
_LOGO = (
    "                    ▁▃▅▇▆▄▂                ",
    "        ▁▃▅▆▄▂  ▁▃▅▇███████▇▅▃▁  ▂▄▃▁      ",
    " ▁▂▃▄▅▆▇██████▇▇███████████████▇▇████▇▅▄▃▂▁",
)
_EMPTY_STATE_HINTS = {
    "enter": "Run the demo: three agents learn to walk a path,",
    "": "each with a different camera pitch. It takes minutes.",
    "n": "Launch any other preset.",
    "?": "List the keys.",
}


class EmptyState(Canvas):
    """Shown instead of the table when the runs directory is empty."""

    def redraw(self) -> None:
        (width, height), accent = self.size, self.palette.accent
        logo = center_lines([make_line((row, accent)) for row in _LOGO], width)
        message = wrap_text(
            f"There are no runs in {sanitize_text(self.console_app.root)} yet.", width - 4
        )
        hints = [
            make_line((f"{key:>5}  ", f"bold {accent}"), text)
            for key, text in _EMPTY_STATE_HINTS.items()
        ]
        lines = [
            *logo,
            make_line(),
            *center_lines(message, width),
            make_line(),
            *center_lines(hints, width),
        ]
        self.set_lines([*[make_line()] * ((height - len(lines)) // 2), *lines])


class RunsPage(RunControlPage):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("enter", "launch_demo", "run the demo", "Run the demo", show=True),
        bind_key("n", "screen.show_page('launch')", "new", "Launch new runs", show=True),
        bind_key("enter", "open_row", "open", "Open the run, or compare the study", show=True),
        *RUN_CONTROL_BINDINGS[:3],
        bind_key("space", "toggle_mark", "mark", "Mark or unmark", show=True),
        bind_key("a", "toggle_all_marks", "mark all", "Mark or unmark all"),
        bind_key("slash", "edit_filter", "filter", "Filter with selectors", show=True),
        bind_key("escape", "clear_marks", "clear", "Clear the marks, then the filter", show=True),
        *RUN_CONTROL_BINDINGS[3:],
        bind_key("o", "select_sort_key", "sort", "Sort by a column", show=True),
        bind_key("O", "reverse_order", "reverse", "Reverse the order"),
        bind_key("m", "cycle_metric", "metric", "Chart the next metric"),
        bind_key("z", "toggle_table_only", "table", "Maximize or restore the table"),
        bind_key("down,j", "move_cursor(1)", "down", "Next row"),
        bind_key("up,k", "move_cursor(-1)", "up", "Previous row"),
        bind_key("pagedown,ctrl+d", "scroll_pages(1)", "page down", "Next page"),
        bind_key("pageup,ctrl+u", "scroll_pages(-1)", "page up", "Previous page"),
        bind_key("home,g", f"move_cursor(-{_MAX_OFFSET})", "top", "First row"),
        bind_key("end,G", f"move_cursor({_MAX_OFFSET})", "bottom", "Last row"),
        bind_key("left,h", "set_collapsed(True)", "collapse", "Collapse the study"),
        bind_key("right,l", "set_collapsed(False)", "expand", "Expand the study"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._empty_state, self._table = EmptyState(), RunTable()
        self._status_line = AutoHeightCanvas(self._render_status_line)
        self._chart = ChartPane("chart")
        self._sidebar = AsyncPane("sidebar", throttle_seconds=_PREVIEW_THROTTLE_SECONDS)
        self._secondary_panes = [
            AsyncPane(throttle_seconds=_PREVIEW_THROTTLE_SECONDS) for _ in range(3)
        ]
        self._secondary_row = create_row(*self._secondary_panes, id="secondary")
        chart_column = Widget(self._chart, self._secondary_row, classes="column")
        self._preview = create_row(chart_column, self._sidebar)

    def compose(self) -> ComposeResult:
        yield from (self._empty_state, self._table, self._status_line, self._preview)

    @property
    def target_runs(self) -> list[Run]:
        return self.run_list.marked_runs or self.run_list.cursor_runs

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        run_list = self.run_list
        if action == "clear_marks":
            return bool(run_list.marked_runs or run_list.selectors)
        if action in ("launch_demo", "edit_filter"):
            return bool(run_list.listing.runs) == (action == "edit_filter")
        return bool(run_list.rows) or action == "screen.show_page"

    def redraw(self) -> None:
        rows, height = self.run_list.rows, self.size.height or self.app.size.height - 2
        is_empty = not self.run_list.listing.runs
        is_table_only = self.has_class("-table-only") or height < _MIN_HEIGHT_FOR_PREVIEW
        self._empty_state.display = is_empty
        self._table.display = self._status_line.display = not is_empty
        self._preview.display = bool(rows) and not is_table_only
        table_height = height - 1 if is_table_only else min(len(rows) + 1, height * 9 // 20)
        self._table.set_height(table_height)
        self._secondary_row.display = (
            self.screen.has_class("-wide")
            and height - table_height >= _MIN_HEIGHT_FOR_SECONDARY_PANES
        )
        for widget in (self._empty_state,) if is_empty else (self._table, self._status_line):
            widget.redraw()
        if self._preview.display:
            self._update_preview()

    def _update_preview(self) -> None:
        run_list = self.run_list
        run, study, cursor_runs = run_list.cursor_run, run_list.cursor_study, run_list.cursor_runs
        assert run and study
        runs, highlight_index = study.runs_in_launch_order, None
        if is_run_row := run_list.cursor_row is run:
            runs = runs if study.fits_palette else [run]
            highlight_index = runs.index(run)
        self._chart.plot_runs(runs, highlight_index)
        render_summary = _render_run_summary if is_run_row else _render_study_summary
        free_panes = list(self._secondary_panes)
        if is_path_run(run) and not run.read_error:
            self._sidebar.request_render(render_recent_falls, cursor_runs)
            free_panes.pop().request_render(render_summary, cursor_runs)
            if has_gaze_control(run):
                free_panes.pop().request_render(render_gaze_chart, cursor_runs, FallsView())
        else:
            self._sidebar.request_render(render_summary, cursor_runs)
        for rank, pane in enumerate(free_panes):
            pane.request_render(render_secondary_chart, runs, highlight_index, rank)

    def _render_status_line(self, width: int) -> list[Line]:
        run_list, palette, table, parts = self.run_list, self.palette, self._table, []
        if run_list.selectors:
            parts.append(f"/{' '.join(run_list.selectors)[:40]}: {self._format_match_count()}")
        if marked_runs := run_list.marked_runs:
            parts.append(f"{len(marked_runs):,} marked")
        if run_list.sort_key != "launch" or run_list.is_reversed:
            parts.append(f"by {run_list.sort_key}" + (", reversed" if run_list.is_reversed else ""))
        if len(run_list.rows) > table.visible_row_count and table.size.height:
            parts.append(f"row {run_list.cursor_index + 1:,} of {len(run_list.rows):,}")
        left = [] if run_list.rows else make_line(("   No run matches the filter.", palette.muted))
        if isinstance(run := run_list.cursor_row, Run) and run.message:
            color = get_message_color(run, self.render_style)
            left = make_line((f"   {sanitize_text(run.message)}", color))
        elif isinstance(run, Run) and table.is_name_truncated(run):
            left = make_line((f"   {run_list.format_name(run)}", palette.muted))
        right = (
            make_line((f" {sanitize_text(' · '.join(parts))} ", palette.accent)) if parts else []
        )
        return [justify_line(left, right, width)]

    def _format_match_count(self) -> str:
        return f"{len(self.run_list.filtered_runs):,} of {len(self.run_list.listing.runs):,}"

    def action_move_cursor(self, offset: int) -> None:
        self.run_list.move_cursor(offset)
        self._chart.view = ChartView(self._chart.view.metric)
        self.redraw_screen()

    def action_scroll_pages(self, page_count: int) -> None:
        self.action_move_cursor(page_count * self._table.visible_row_count)

    def action_set_collapsed(self, is_collapsed: bool) -> None:
        self.run_list.set_collapsed(is_collapsed)
        self.redraw_screen()

    async def action_open_row(self) -> None:
        is_study = isinstance(self.run_list.cursor_row, Study)
        await self.console_app.show_page("compare" if is_study else "run")

    def action_toggle_mark(self) -> None:
        self.run_list.toggle_marks(self.run_list.cursor_runs)
        self.action_move_cursor(1 if isinstance(self.run_list.cursor_row, Run) else 0)

    def action_toggle_all_marks(self) -> None:
        self.run_list.toggle_marks(self.run_list.filtered_runs)
        self.redraw_screen()

    def action_clear_marks(self) -> None:
        """Clear the filter instead if no run is marked."""
        if not self.run_list.marked_runs:
            self.run_list.set_filter(())
        self.run_list.marked_ids = set()
        self.redraw_screen()

    async def action_edit_filter(self) -> None:
        previous_selectors = self.run_list.selectors

        def apply_filter(text: str) -> str:
            try:
                self.run_list.set_filter(shlex.split(text))
            except ValueError:
                raise InputError("A quotation mark is not closed.") from None
            self.redraw_screen()
            return f"{self._format_match_count()} runs"

        def restore_filter() -> None:
            with contextlib.suppress(InputError):
                self.run_list.set_filter(previous_selectors)

        await self.show_prompt(
            "Filter",
            shlex.join(previous_selectors),
            "An id or id prefix, a glob, a study, or KEY=VALUE: demo pitch=-45 state=running",
            apply_filter,
            on_cancel=restore_filter,
        )

    async def action_select_sort_key(self) -> None:
        run_list, keys = self.run_list, list(SORT_KEYS)
        await self.show_menu(
            "Sort by",
            keys,
            lambda i: run_list.set_sort_order(keys[i]),
            keys.index(run_list.sort_key),
        )

    def action_reverse_order(self) -> None:
        self.run_list.set_sort_order(self.run_list.sort_key, not self.run_list.is_reversed)
        self.redraw_screen()

    def action_cycle_metric(self) -> None:
        self._chart.cycle_metric(1)

    def action_toggle_table_only(self) -> None:
        self.toggle_class("-table-only")
        self.redraw_screen()

    def action_launch_demo(self) -> None:
        from ridgeline.settings.launch_config import LaunchConfig
        from ridgeline.settings.presets import PresetRegistry
        from ridgeline_console.tui.pages.launch import LaunchRequest, submit_launch

        def launch_demo(registry: PresetRegistry) -> None:
            request = LaunchRequest(self.console_app.root, LaunchConfig(registry, ("demo",)))
            submit_launch(self.console_app, request)

        self.console_app.run_in_background(PresetRegistry, launch_demo)


def _render_run_summary(context: RenderContext, runs: Sequence[Run]) -> PaneContent:
    (run,) = runs
    if run.read_error:
        return PaneContent(
            render_fields(context, [("directory", str(run.directory.path))]), "summary"
        )
    fields = [
        ("agent", str(run.flat.get("agent.kind", ""))),
        ("task", f"{run.flat.get('env.kind', '')} {format_task(run)}"),
        ("state", get_state_label(run)),
        ("step", f"{run.step:,} of {run.steps:,}"),
        ("training", format_number(run.status.score)),
        ("eval", format_evaluation(run.result) if run.result else ""),
        ("host", " ".join(filter(None, [run.status.host, run.status.device, run.status.job_id]))),
        ("launched", format_timestamp(run.metadata.created)),
    ]
    return PaneContent(render_fields(context, fields), "summary", run.id)


def _render_study_summary(context: RenderContext, runs: Sequence[Run]) -> PaneContent:
    completed_steps, total_steps = sum(run.step for run in runs), sum(run.steps for run in runs)
    fields = [
        ("runs", format_state_counts(count_states(runs))),
        ("varies", ", ".join(find_varying_keys(runs))),
        ("seeds", f"{len({run.seed for run in runs}):,}"),
        ("steps", f"{format_count(completed_steps)} of {format_count(total_steps)}"),
        ("launched", format_timestamp(min(run.metadata.created for run in runs))),
    ]
    return PaneContent(render_fields(context, fields), "summary", runs[0].study)
