"""Modal dialogs: a menu, a confirmation, the key help and a validated text prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.screen import ModalScreen
from textual.timer import Timer
from textual.widget import Widget
from textual.widgets import Input, OptionList

from ridgeline.errors import RidgelineError
from ridgeline_console.rendering.segments import (
    Line,
    get_line_width,
    join_horizontally,
    make_line,
    wrap_text,
)
from ridgeline_console.rendering.text import sanitize_text
from ridgeline_console.tui.bindings import bind_key, get_key_labels
from ridgeline_console.tui.render_thread import PaneContent, indent_lines
from ridgeline_console.tui.widgets.pane import AutoHeightCanvas, Pane

T = TypeVar("T")

_VALIDATION_DEBOUNCE_SECONDS = 0.08
"""Validation waits for this gap between keys, so that it never delays the echo."""
_MAX_INPUT_LENGTH = 20_000
_INPUT_ACTIONS = {
    binding.key: binding.action
    for binding in Binding.make_bindings(Input.BINDINGS)
    if binding.key != "ctrl+c"
}


class Dialog(ModalScreen[T | None], inherit_bindings=False):
    """Its result is None if the user cancels."""

    async def intercept_key(self, event: events.Key) -> bool:
        """Handle `event` before the next key is read, or return False to use the bindings."""
        return False

    def set_result(self, result: T | None) -> None:
        if self.is_active:
            self.dismiss(result)

    def action_cancel(self) -> None:
        self.set_result(None)

    def on_click(self, event: events.Click) -> None:
        if event.widget is self:
            self.action_cancel()


class MenuDialog(Dialog[int]):
    """Its result is the index of the selected option."""

    AUTO_FOCUS = ""  # the dialog's priority bindings move the cursor, in the order of the keys
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("down,j,tab", "move_cursor(1)", "down", "Next option"),
        bind_key("up,k,shift+tab", "move_cursor(-1)", "up", "Previous option"),
        bind_key("enter,space", "select_option", "select", "Select this option"),
        bind_key("escape,q,ctrl+c", "cancel", "cancel", "Change nothing"),
    ]

    def __init__(self, title: str, options: Sequence[str], initial_index: int = 0) -> None:
        super().__init__()
        self._menu = OptionList(*(Content(sanitize_text(option)) for option in options))
        self._menu.highlighted = initial_index
        self._menu.border_title = Content(sanitize_text(title))
        self._menu.border_subtitle = "enter select · esc cancel"

    def compose(self) -> ComposeResult:
        yield self._menu

    def action_move_cursor(self, offset: int) -> None:
        self._menu.highlighted = ((self._menu.highlighted or 0) + offset) % self._menu.option_count

    def action_select_option(self) -> None:
        self.set_result(self._menu.highlighted)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.set_result(event.option_index)


class _PaneDialog(Dialog[T]):
    """One pane, sized to its content."""

    def __init__(self) -> None:
        super().__init__()
        self.pane = Pane()
        self.pane.is_selected = True

    def build_content(self, width: int) -> PaneContent:
        raise NotImplementedError

    def format_footer(self, labels_by_key: Mapping[str, str]) -> Line:
        style, footer = f"bold {self.pane.palette.accent}", make_line()
        for key, label in labels_by_key.items():
            footer += make_line("  ", (key, style), f" {label}")
        return footer[1:]

    def compose(self) -> ComposeResult:
        yield self.pane

    def on_mount(self) -> None:
        self.redraw()

    def on_resize(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        width, height = self.app.size
        content = self.build_content(width - 6)
        line_widths = map(get_line_width, [*content.lines, content.footer or []])
        self.pane.styles.width = min(max(len(content.title) + 2, *line_widths) + 4, width)
        self.pane.set_height(min(len(content.lines) + 2, height - 2))
        self.pane.set_content(content)


class ConfirmDialog(_PaneDialog[bool]):
    """Only `y` confirms, because Enter is easily pressed twice."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("y", "confirm", "yes", "Confirm"),
        bind_key("n,escape,q,ctrl+c", "cancel", "no", "Change nothing"),
    ]

    def __init__(self, title: str, paragraphs: Sequence[str], confirm_label: str) -> None:
        super().__init__()
        self._title, self._paragraphs, self._confirm_label = title, paragraphs, confirm_label

    def build_content(self, width: int) -> PaneContent:
        rows = [
            row
            for text in self._paragraphs
            for row in wrap_text(sanitize_text(text), min(width, 70))
        ]
        footer = self.format_footer({"y": self._confirm_label, "n": "cancel"})
        return PaneContent(
            [make_line(), *indent_lines(rows, 2), make_line()], self._title, footer=footer
        )

    def action_confirm(self) -> None:
        self.set_result(True)


class HelpDialog(_PaneDialog[None]):
    """Lists bindings in titled sections: side by side if they fit, otherwise stacked."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("down,j", "scroll_rows(1)", "down", "Scroll down"),
        bind_key("up,k", "scroll_rows(-1)", "up", "Scroll up"),
        bind_key("pagedown,space", "scroll_rows(15)", "page down", "Scroll 15 rows down"),
        bind_key("pageup", "scroll_rows(-15)", "page up", "Scroll 15 rows up"),
        bind_key("escape,q,question_mark,enter,ctrl+c", "cancel", "close", "Close"),
    ]

    def __init__(self, sections: Mapping[str, Sequence[Binding]]) -> None:
        super().__init__()
        self._sections = sections

    def build_content(self, width: int) -> PaneContent:
        blocks, key_style = [], f"bold {self.pane.palette.accent}"
        for title, bindings in self._sections.items():
            labels = [" ".join(get_key_labels(binding)) for binding in bindings]
            label_width = max(map(len, labels), default=0)
            rows = (
                make_line((f"  {label:>{label_width}}  ", key_style), binding.tooltip)
                for label, binding in zip(labels, bindings, strict=True)
            )
            blocks.append([make_line((f" {title}", "bold")), *rows, make_line()])
        lines = [row for block in blocks for row in block]
        block_width = max(map(get_line_width, lines)) + 1
        if block_width * len(blocks) <= width:
            lines = join_horizontally(blocks, block_width)
        footer = self.format_footer({"↑↓": "scroll", "esc": "close"})
        return PaneContent(lines, "Keys", footer=footer)

    def action_scroll_rows(self, row_count: int) -> None:
        self.pane.scroll_rows(row_count)


class PromptDialog(Dialog[str]):
    """Reads one line of text, and validates it while the user types."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("escape,ctrl+c", "cancel", "cancel", "Cancel")
    ]

    def __init__(
        self, title: str, initial_text: str, help_text: str, validator: Callable[[str], str]
    ) -> None:
        """`validator` describes the effect of the text, or raises `RidgelineError` to reject it."""
        super().__init__()
        self._title, self._help_text, self._validator = title, help_text, validator
        self._input = Input(sanitize_text(initial_text), compact=True, max_length=_MAX_INPUT_LENGTH)
        self._input.cursor_blink = False
        self._feedback = AutoHeightCanvas(self._render_feedback)
        self._validation_message, self._is_valid = "", True
        self._debounce_timer: Timer | None = None

    def compose(self) -> ComposeResult:
        box = Widget(self._input, self._feedback, id="box")
        box.border_title = Content(sanitize_text(self._title))
        box.border_subtitle = "enter accept · esc cancel"
        yield box

    def on_mount(self) -> None:
        self.set_focus(self._input)
        self._feedback.redraw()

    def on_input_changed(self, event: Input.Changed) -> None:
        if not event.value.isprintable():  # pasted control characters
            self._input.value = sanitize_text(event.value)
        if self._debounce_timer:
            self._debounce_timer.stop()
        self._debounce_timer = self.set_timer(_VALIDATION_DEBOUNCE_SECONDS, self._run_validator)

    async def intercept_key(self, event: events.Key) -> bool:
        """In a burst of keys, `Input` itself would apply all characters before any backspace."""
        if event.key == "enter":
            self._run_validator()
            if self._is_valid:
                self.set_result(self._input.value.strip())
        elif event.is_printable and event.character:
            self._input.replace(event.character, *self._input.selection)
        elif action := _INPUT_ACTIONS.get(event.key):
            await self._input.run_action(action)
        else:
            return False
        return True

    def _run_validator(self) -> None:
        if not self.is_active:
            return
        try:
            self._validation_message = self._validator(self._input.value.strip())
            self._is_valid = True
        except RidgelineError as error:
            self._validation_message, self._is_valid = str(error), False
        self._feedback.redraw()

    def _render_feedback(self, width: int) -> list[Line]:
        palette = self._feedback.palette
        symbol, color = ("✓", palette.success) if self._is_valid else ("✗", palette.error)
        message = (
            f"{symbol} {sanitize_text(self._validation_message)}"
            if self._validation_message
            else " "
        )
        help_lines = wrap_text(sanitize_text(self._help_text), width, palette.muted)
        return wrap_text(message, width, color)[:3] + help_lines
