"""The page of one run: its metrics, log, settings and provenance."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

from rich.cells import cell_len, chop_cells
from textual.app import ComposeResult
from textual.binding import BindingType

from ridgeline.runs.run import Run
from ridgeline.settings.keys import format_value
from ridgeline_console.rendering.details import format_attempt, format_evaluation
from ridgeline_console.rendering.runs import (
    format_device,
    format_rate,
    format_remaining_time,
    format_step,
    get_message_color,
    render_run_progress,
    render_state,
)
from ridgeline_console.rendering.segments import (
    Line,
    get_line_width,
    justify_line,
    make_line,
    wrap_text,
)
from ridgeline_console.rendering.text import (
    format_timestamp,
    pad_text,
    sanitize_lines,
    sanitize_text,
    truncate_text,
)
from ridgeline_console.tui.bindings import bind_key
from ridgeline_console.tui.pages.base import CHART_BINDINGS, ChartPage, create_row
from ridgeline_console.tui.pages.run_control import RUN_CONTROL_BINDINGS, RunControlPage
from ridgeline_console.tui.render_thread import PaneContent, RenderContext, indent_lines
from ridgeline_console.tui.widgets.chart import render_metric_list
from ridgeline_console.tui.widgets.pane import AsyncPane, AutoHeightCanvas, Pane

_MAX_MESSAGE_LINES = 4
_LOG_TAIL_BYTES = 128 * 1024
"""`ridgeline logs` prints the complete log."""


class RunPage(ChartPage, RunControlPage):
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("v", "cycle_text_pane", "log/settings", "Log, settings or provenance", show=True),
        *CHART_BINDINGS,
        bind_key("pagedown,ctrl+d", "scroll_pages(1)", "scroll", "Scroll the text down"),
        bind_key("pageup,ctrl+u", "scroll_pages(-1)", "scroll", "Scroll the text up"),
        bind_key("z", "toggle_text_only", "enlarge", "Maximize or restore the text", show=True),
        bind_key("right_square_bracket", "cycle_run(1)", "run", "Next run", show="[]"),
        bind_key("left_square_bracket", "cycle_run(-1)", "run", "Previous run"),
        *RUN_CONTROL_BINDINGS,
    ]

    def __init__(self) -> None:
        super().__init__()
        self._heading = AutoHeightCanvas(self._render_heading)
        self._text_panes = {
            name: AsyncPane(name, auto_scroll=name == "log") for name in _TEXT_RENDERERS
        }
        self.scroll_pane = self._text_panes["log"]
        self._run_id = ""

    def compose(self) -> ComposeResult:
        yield self._heading
        yield create_row(self.chart, self.metric_list, id="upper")
        yield create_row(*self._text_panes.values(), id="lower")

    @property
    def target_runs(self) -> list[Run]:
        return [run] if (run := self.run_list.cursor_run) and run.id == self._run_id else []

    def activate(self) -> None:
        super().activate()
        self._run_id = run.id if (run := self.run_list.cursor_run) else ""
        for pane in self._text_panes.values():
            pane.reset_scroll()

    def redraw(self) -> None:
        if not (runs := self.target_runs):  # the run was deleted or no longer matches the filter
            self.app.call_later(self.console_app.show_page, "runs")
            return
        self._heading.redraw()
        self.chart.plot_runs(runs, highlight_index=0)
        self.metric_list.request_render(render_metric_list, runs, self.chart.view.metric)
        show_all = self.screen.has_class("-wide") and not self.has_class("-text-only")
        for name, pane in self._text_panes.items():
            pane.is_selected = pane is self.scroll_pane
            pane.display = show_all or pane.is_selected
            pane.request_render(_TEXT_RENDERERS[name], runs)
            pane.redraw()

    def _render_heading(self, width: int) -> list[Line]:
        if not self.target_runs:
            return []
        (run,), style, muted = self.target_runs, self.render_style, self.palette.muted
        lines = []
        if run.message:
            message_style = f"bold {get_message_color(run, style)}"
            message = wrap_text(sanitize_text(run.message), width - 2, message_style)
            lines = indent_lines(message[:_MAX_MESSAGE_LINES])
        title = make_line((f" {self.run_list.format_title(run)}", "bold"))
        lines.append(justify_line(title, make_line((f" {sanitize_text(run.id)} ", muted)), width))
        state = make_line(" ", render_state(run, style))
        if run.state == "finished" and run.result:
            return [
                *lines,
                state + make_line(f"  {truncate_text(format_evaluation(run.result), width - 14)}"),
            ]
        state += make_line(f"  {format_step(run)}  ")
        rate, time_left = format_rate(run), format_remaining_time(run)
        parts = [rate and f"{rate} steps/s", time_left and f"{time_left} left"]
        details = make_line((f"  {' · '.join(filter(None, [*parts, format_device(run)]))}", muted))
        bar_width = max(min(width - get_line_width(state + details) - 1, 60), 0)
        return [
            *lines,
            state + make_line(render_run_progress(run, bar_width, style)) + details,
        ]

    def on_pane_clicked(self, message: Pane.Clicked) -> None:
        if message.pane.id in self._text_panes:
            self.scroll_pane = message.pane
            self.redraw_screen()

    def action_cycle_text_pane(self) -> None:
        panes: list[Pane] = list(self._text_panes.values())
        self.scroll_pane = panes[(panes.index(self.scroll_pane) + 1) % len(panes)]
        self.redraw_screen()

    def action_cycle_metric(self, offset: int) -> None:
        if self.has_class("-text-only"):
            self.action_scroll_rows(offset)
        else:
            super().action_cycle_metric(offset)

    def action_toggle_text_only(self) -> None:
        self.toggle_class("-text-only")
        self.redraw_screen()

    def action_cycle_run(self, offset: int) -> None:
        self.run_list.cycle_run(offset)
        self.activate()
        self.redraw_screen()


class _FileWatcher:
    """Detects changes to a file from its modification time and size."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mtime_ns = self.size = 0

    def refresh(self, chunk_count: int) -> bool:
        previous = self._mtime_ns, self.size
        try:
            stat = self._path.stat()
            self._mtime_ns, self.size = stat.st_mtime_ns, stat.st_size
        except FileNotFoundError:
            self._mtime_ns = self.size = 0
        return (self._mtime_ns, self.size) != previous


def _watch_file(context: RenderContext, path: Path) -> _FileWatcher:
    """Make the content of `context` stale when the file at `path` changes."""
    return context.get_reader((_FileWatcher, path), lambda: _FileWatcher(path))


def _render_log(context: RenderContext, runs: Sequence[Run]) -> PaneContent:
    path = runs[0].directory.log_file
    if not (size := _watch_file(context, path).size):
        return context.render_placeholder("The log is empty.", "log")
    with path.open("rb") as file:
        offset = file.seek(max(0, size - _LOG_TAIL_BYTES))
        text = file.read(_LOG_TAIL_BYTES).decode(errors="replace")
    lines = [
        make_line(f" {part}")
        for row in sanitize_lines(text)
        for part in chop_cells(row, context.width - 1) or [""]
    ]
    return PaneContent(lines, "log", f"last {_LOG_TAIL_BYTES // 1024} KiB" if offset else "")


def _render_settings(context: RenderContext, runs: Sequence[Run]) -> PaneContent:
    fields = [(key, format_value(value)) for key, value in runs[0].flat.items()]
    return PaneContent(render_fields(context, fields), "settings")


def _render_provenance(context: RenderContext, runs: Sequence[Run]) -> PaneContent:
    (run,) = runs
    _watch_file(context, run.directory.attempts_file)
    _watch_file(context, run.directory.evaluations_file)
    origin = f"from {run.study or 'settings'} {run.metadata.variant}".strip()
    events = [(run.metadata.created, "created", f"{origin}; code {run.metadata.code_hash}")]
    for attempt in run.directory.read_attempts():
        events.append((attempt.time, "worker", format_attempt(attempt)))
    for evaluation in run.directory.read_evaluations():
        events.append((evaluation.time, "evaluation", format_evaluation(evaluation)))
    fields = [("directory", str(run.directory.path))]
    fields += [
        (kind, f"{format_timestamp(timestamp)} {text}") for timestamp, kind, text in sorted(events)
    ]
    return PaneContent(render_fields(context, fields), "provenance")


_TEXT_RENDERERS = {
    "log": _render_log,
    "settings": _render_settings,
    "provenance": _render_provenance,
}


def render_fields(context: RenderContext, fields: Iterable[tuple[str, str]]) -> list[Line]:
    """A column of names and a column of wrapped values. Fields with an empty value are omitted."""
    fields = [
        (sanitize_text(name), sanitize_text(value)) for name, value in fields if value.strip()
    ]
    name_width = min(max((cell_len(name) for name, _ in fields), default=0), context.width * 2 // 3)
    return [
        make_line((f" {pad_text('' if index else name, name_width)}  ", context.palette.muted))
        + row
        for name, value in fields
        for index, row in enumerate(wrap_text(value, context.width - name_width - 3))
    ]
