"""The base widgets: a canvas of lines, a bordered pane, and a pane rendered in the background."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVarTuple, cast

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Region, Size
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from ridgeline.runs.run import Run
from ridgeline_console.rendering.segments import Line, fit_line, get_line_width, make_line
from ridgeline_console.rendering.style import Palette, RenderStyle
from ridgeline_console.rendering.text import sanitize_text, truncate_text
from ridgeline_console.tui.base_app import BaseConsoleApp
from ridgeline_console.tui.render_thread import PaneContent, RenderContext, RenderThread
from ridgeline_console.tui.run_list import RunListModel

Options = TypeVarTuple("Options")

ROWS_PER_WHEEL_STEP = 3


class Canvas(Widget):
    """The base of the console's widgets. It displays the lines last passed to `set_lines`."""

    ALLOW_SELECT = False

    def __init__(self, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes)
        self.auto_links = False
        self._lines: Sequence[Line] = []
        self._height: int | None = None
        self._strip_cache: dict[int, Strip] = {}
        self._strip_cache_key: tuple[int, Style] | None = None

    @property
    def console_app(self) -> BaseConsoleApp:
        return cast(BaseConsoleApp, self.app)

    @property
    def run_list(self) -> RunListModel:
        return self.console_app.run_list

    @property
    def render_style(self) -> RenderStyle:
        return self.console_app.render_style

    @property
    def palette(self) -> Palette:
        return self.render_style.palette

    def redraw(self) -> None:
        """Display the current state. This is cheap if the state is unchanged."""

    def on_resize(self) -> None:
        self.redraw()

    def set_lines(self, lines: Sequence[Line]) -> None:
        previous, self._lines = self._lines, lines
        rows = range(max(len(previous), len(lines)))
        if changed_rows := [y for y in rows if previous[y : y + 1] != lines[y : y + 1]]:
            for y in changed_rows:
                self._strip_cache.pop(y, None)
            width = self.size.width
            self.refresh(*(Region(0, y, width, 1) for y in changed_rows))

    def set_height(self, height: int) -> None:
        if height != self._height:
            self.styles.height = self._height = height

    def render_lines(self, crop: Region) -> list[Strip]:
        """Skip Textual's borders, padding and filters, which are unused and double the cost."""
        width, base_style = self.size.width, self.rich_style
        if (width, base_style) != self._strip_cache_key:
            self._strip_cache, self._strip_cache_key = {}, (width, base_style)
        for y in crop.line_range:
            if y not in self._strip_cache:
                segments = fit_line(self._lines[y] if y < len(self._lines) else [], width)
                self._strip_cache[y] = Strip(Segment.apply_style(segments, base_style), width)
        return [self._strip_cache[y].crop(crop.x, crop.right) for y in crop.line_range]


class AutoHeightCanvas(Canvas):
    """Displays all lines that `build_lines` returns for the current width."""

    def __init__(self, build_lines: Callable[[int], Sequence[Line]]) -> None:
        super().__init__()
        self._build_lines = build_lines

    def redraw(self) -> None:
        lines = self._build_lines(self.size.width or self.app.size.width)
        self.set_height(len(lines))
        self.set_lines(lines)


class Pane(Canvas):
    """Scrollable content in a border. The CSS class `fit-content` sizes it to the content."""

    @dataclass
    class Clicked(Message):
        pane: "Pane"
        row_index: int
        is_double_click: bool

    def __init__(
        self, id: str | None = None, classes: str | None = None, *, auto_scroll: bool = False
    ) -> None:
        """With `auto_scroll`, the last line stays in view until the user scrolls up."""
        super().__init__(id, classes)
        self.content = PaneContent([])
        self.is_selected = False
        """Whether this pane receives the keys, on a page where several panes can."""
        self._auto_scroll = auto_scroll
        self._top_row = 0

    @property
    def inner_size(self) -> Size:
        width, height = self.size
        return Size(max(width - 2, 0), max(height - 2, 0))

    def set_content(self, content: PaneContent) -> None:
        was_at_end, previous = self._top_row >= self._max_top_row, self.content
        self.content, cursor_row, height = content, content.cursor_row, self.inner_size.height
        if cursor_row is not None and cursor_row != previous.cursor_row and height:
            self._top_row = max(min(self._top_row, cursor_row - 1), cursor_row + 2 - height)
        elif self._auto_scroll and was_at_end:
            self._top_row = self._max_top_row
        if self.has_class("fit-content"):
            self.set_height(len(content.lines) + 2)
        self.redraw()

    def scroll_rows(self, row_count: int) -> None:
        self._top_row += row_count
        self.redraw()

    def scroll_pages(self, page_count: int) -> None:
        self.scroll_rows(page_count * max(self.inner_size.height - 1, 1))

    def reset_scroll(self) -> None:
        self._top_row = self._max_top_row if self._auto_scroll else 0

    def handle_wheel(self, direction: int, x: int) -> None:
        self.scroll_rows(direction * ROWS_PER_WHEEL_STEP)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.handle_wheel(1, event.x)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.handle_wheel(-1, event.x)

    def on_click(self, event: events.Click) -> None:
        self.post_message(self.Clicked(self, self._top_row + event.y - 1, event.chain > 1))

    def redraw(self) -> None:
        (width, height), palette, lines = self.inner_size, self.palette, self.content.lines
        if not height:
            self.set_lines([])
            return
        self._top_row = max(0, min(self._top_row, self._max_top_row))
        color = palette.accent if self.is_selected else palette.faint
        border, thumb = make_line(("│", color)), make_line(("┃", palette.muted))
        thumb_rows = self._get_thumb_rows(height)
        rows = [self._render_top_border(width, color)]
        for y in range(height):
            row = lines[self._top_row + y] if self._top_row + y < len(lines) else []
            rows.append(border + fit_line(row, width) + (thumb if y in thumb_rows else border))
        self.set_lines([*rows, self._render_bottom_border(width, color)])

    @property
    def _max_top_row(self) -> int:
        return max(len(self.content.lines) - self.inner_size.height, 0)

    def _get_thumb_rows(self, height: int) -> range:
        if not self._max_top_row:
            return range(0)
        size = max(1, height * height // len(self.content.lines))
        start = round(self._top_row / self._max_top_row * (height - size))
        return range(start, start + size)

    def _render_top_border(self, width: int, color: str) -> Line:
        title = _format_border_label(self.content.title, width)
        subtitle = _format_border_label(self.content.subtitle, width - cell_len(title) - 1)
        return make_line(
            ("╭", color),
            (title, f"bold {color}" if self.is_selected else "bold"),
            ("─" * (width - cell_len(title + subtitle)), color),
            (subtitle, self.palette.muted),
            ("╮", color),
        )

    def _render_bottom_border(self, width: int, color: str) -> Line:
        footer = self.content.footer
        footer = (
            make_line(" ") + footer + make_line(" ")
            if footer and get_line_width(footer) + 2 <= width
            else []
        )
        return (
            make_line(("╰" + "─" * (width - get_line_width(footer)), color))
            + footer
            + make_line(("╯", color))
        )


def _format_border_label(text: str, width: int) -> str:
    return f" {truncate_text(sanitize_text(text), width - 2)} " if text and width > 6 else ""


class _RenderRequest(NamedTuple):
    render: Callable[..., PaneContent]
    runs: tuple[Run, ...]
    options: tuple[Any, ...]
    size: Size
    style: RenderStyle

    @property
    def throttle_key(self) -> tuple[Any, ...]:
        """Equal for requests that differ only in the progress of their runs."""
        run_states = [(run.id, run.state) for run in self.runs]
        return self.render, run_states, self.options, self.size, self.style


class AsyncPane(Pane):
    """A pane whose content is rendered on the render thread."""

    @dataclass
    class Rendered(Message, bubble=False):
        content: PaneContent
        is_partial: bool

    def __init__(
        self,
        id: str | None = None,
        classes: str | None = None,
        *,
        throttle_seconds: float = 0,
        auto_scroll: bool = False,
    ) -> None:
        """`throttle_seconds` is the minimum interval between renders with one `throttle_key`."""
        super().__init__(id, classes, auto_scroll=auto_scroll)
        self._throttle_seconds = throttle_seconds
        self._request: _RenderRequest | None = None
        self._submit_time = 0.0
        self._last_render: tuple[_RenderRequest, RenderContext] | None = None  # render thread only

    def request_render(
        self,
        render: Callable[[RenderContext, Sequence[Run], *Options], PaneContent],
        runs: Sequence[Run],
        *options: *Options,
    ) -> None:
        """Display the result of `render(context, runs, *options)` when it is ready."""
        request = _RenderRequest(render, tuple(runs), options, self.inner_size, self.render_style)
        previous, self._request = self._request, request
        is_early = time.monotonic() < self._submit_time + self._throttle_seconds
        if not (previous and is_early and previous.throttle_key == request.throttle_key):
            self._submit_request()

    def on_resize(self) -> None:
        if request := self._request:
            self.request_render(request.render, request.runs, *request.options)

    def on_async_pane_rendered(self, message: Rendered) -> None:
        self.set_content(message.content)
        if message.is_partial:
            self._submit_request()

    def _submit_request(self) -> None:
        if self._request and all(self._request.size) and self.is_on_screen:
            thread, self._submit_time = self.console_app.render_thread, time.monotonic()
            thread.submit(self, functools.partial(self._execute_request, thread, self._request))

    def _execute_request(self, thread: RenderThread, request: _RenderRequest) -> None:
        context, last_render = (
            RenderContext(thread, *request.size, request.style),
            self._last_render,
        )
        try:
            if last_render and last_render[0] == request and not last_render[1].is_stale():
                return
            content = request.render(context, request.runs, *request.options)
            self._last_render = request, context
        except Exception as error:  # a corrupt file of any kind must affect only this pane
            content = context.render_placeholder(sanitize_text(f"Cannot render this pane: {error}"))
            self._last_render = None
        if subtitle := "reading…" if context.is_partial else context.read_error:
            content = content._replace(subtitle=subtitle)
        self.post_message(self.Rendered(content, context.is_partial and bool(self._last_render)))
