"""The header and the footer."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rich.text import Text
from textual import events
from textual.binding import Binding

from ridgeline_console.rendering.runs import get_state_symbol, render_progress_bar
from ridgeline_console.rendering.segments import Line, get_line_width, justify_line, make_line
from ridgeline_console.tui.bindings import get_key_labels
from ridgeline_console.tui.run_list import count_states
from ridgeline_console.tui.widgets.pane import Canvas

if TYPE_CHECKING:
    from ridgeline.scheduler.gpus import Gpu

TABS = ("runs", "compare", "falls", "results", "watch")
_GIB = 2**30
_MAX_STATES_BY_COMPACTNESS = (8, 8, 8, 3, 0)


class Header(Canvas):
    """The tabs, the number of runs in each state, and the machine's resource usage."""

    def __init__(self) -> None:
        super().__init__()
        self.active_tab = TABS[0]

    def redraw(self) -> None:
        width = self.app.size.width
        tabs = [segment for tab in self._render_tabs().values() for segment in tab]
        state_counts = count_states(self.run_list.listing.runs)
        candidates = (
            self._render_status(dict(state_counts), compactness)
            for compactness in range(len(_MAX_STATES_BY_COMPACTNESS))
        )
        status = next(
            (row for row in candidates if get_line_width(row) <= width - get_line_width(tabs) - 2),
            [],
        )
        lines = [justify_line(tabs, status, width), *self._render_gpus(width)]
        self.set_height(len(lines))
        self.set_lines(lines)

    async def on_click(self, event: events.Click) -> None:
        start = 0
        for name, tab in self._render_tabs().items():
            if event.y == 0 and name in TABS and start <= event.x < start + get_line_width(tab):
                await self.console_app.show_page(name)
            start += get_line_width(tab)

    def _render_tabs(self) -> dict[str, Line]:
        tabs = {"": make_line((" ridgeline ", f"bold {self.palette.accent}"))}
        for name in TABS:
            style = "bold underline" if name == self.active_tab else self.palette.muted
            tabs[name] = make_line(" ", (name.title(), style), " " * (self.app.size.width >= 100))
        return tabs

    def _render_status(self, state_counts: dict[str, int], compactness: int) -> Line:
        """A higher `compactness` omits more detail."""
        palette, resources = self.palette, self.console_app.poller.latest.resources
        if compactness >= 2 and len(state_counts) > 1:
            state_counts.pop("finished", None)
        parts = []
        for state, count in [*state_counts.items()][: _MAX_STATES_BY_COMPACTNESS[compactness]]:
            symbol = get_state_symbol(state)
            text = f"{symbol} {count:,}" if compactness >= 3 else f"{count:,} {state}"
            parts.append(make_line((text, palette.error if symbol == "✗" else "")))
        if resources:
            used, total = resources.memory_used, resources.memory_total
            memory = f"{used / total:.0%}" if compactness else _format_memory(used, total)
            meter = [] if compactness else [self._render_meter(resources.cpu_percent)]
            parts.append(
                make_line(("CPU ", palette.muted), *meter, f"{resources.cpu_percent:3.0f}%")
            )
            parts.append(make_line(("mem ", palette.muted), memory))
        separator = make_line((" · " if compactness < 3 else "  ", palette.muted))
        return [segment for part in parts for segment in separator + part][1:] + make_line(" ")

    def _render_gpus(self, width: int) -> list[Line]:
        resources = self.console_app.poller.latest.resources
        gpus = list(enumerate(resources.gpus if resources else []))
        cells = [self._render_gpu(index, gpu, show_name=True) for index, gpu in gpus]
        if sum(map(get_line_width, cells)) > width:
            cells = [self._render_gpu(index, gpu, show_name=False) for index, gpu in gpus]
        column_count = max(1, width // max(map(get_line_width, cells), default=1))
        rows = (cells[start : start + column_count] for start in range(0, len(cells), column_count))
        return [[segment for cell in row for segment in cell] for row in rows]

    def _render_gpu(self, index: int, gpu: "Gpu", show_name: bool) -> Line:
        if show_name:
            label = (f" GPU {index} {gpu.name.removeprefix('NVIDIA ')} ", self.palette.muted)
            memory = _format_memory(gpu.memory_used, gpu.memory_total)
            return make_line(
                label,
                self._render_meter(gpu.utilization_percent),
                f"{gpu.utilization_percent:3}% {memory}  ",
            )
        memory = f"{gpu.memory_used / _GIB:.0f}/{gpu.memory_total / _GIB:.0f}G"
        return make_line(
            (f" GPU{index:<2}", self.palette.muted), f"{gpu.utilization_percent:3}% {memory:<8}"
        )

    def _render_meter(self, percent: float) -> Text:
        return render_progress_bar(percent / 100, 8, self.palette.accent, self.render_style).append(
            " "
        )


class Footer(Canvas):
    """Clickable key hints: as many of `get_bindings()` as fit, and the last one right-aligned."""

    def __init__(self, get_bindings: Callable[[], list[Binding]]) -> None:
        super().__init__()
        self._get_bindings = get_bindings
        self._click_targets: list[tuple[range, Binding]] = []

    def redraw(self) -> None:
        *bindings, last_binding = self._get_bindings()
        width, left, right = self.app.size.width, make_line(), self._render_hint(last_binding)
        self._click_targets = [(range(width - get_line_width(right), width), last_binding)]
        for binding in bindings:
            hint, start = self._render_hint(binding), get_line_width(left)
            if start + get_line_width(hint) + get_line_width(right) > width:
                break
            self._click_targets.append((range(start, start + get_line_width(hint)), binding))
            left += hint
        self.set_lines([justify_line(left, right, width)])

    def on_click(self, event: events.Click) -> None:
        for columns, binding in self._click_targets:
            if event.x in columns:
                self.app.simulate_key(binding.key.partition(",")[0])

    def _render_hint(self, binding: Binding) -> Line:
        key_label = binding.key_display or get_key_labels(binding)[0]
        return make_line(
            (f" {key_label}", f"bold {self.palette.accent}"), f" {binding.description} "
        )


def _format_memory(used_bytes: int, total_bytes: int) -> str:
    return f"{used_bytes / _GIB:.1f}/{total_bytes / _GIB:.0f} GiB"
