"""Key binding declarations, which the footer, the help and the command palette all read."""

from collections.abc import Sequence
from typing import TypeVar

from textual.binding import Binding
from textual.keys import key_to_character

T = TypeVar("T")

_KEY_LABELS = {
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
    "escape": "esc",
    "slash": "/",
    "plus": "+",
    "minus": "-",
    "pageup": "pgup",
    "pagedown": "pgdn",
}


def bind_key(keys: str, action: str, label: str, tooltip: str, show: bool | str = False) -> Binding:
    """Bind the comma-separated `keys` to `action`.

    If `show` is set, the footer shows `label`. A string also replaces the key's name there.

    The binding has priority, so its action completes before the next key is dispatched. Over a slow
    connection keys arrive in bursts, and the `p` of `/pitch` would otherwise pause a run.
    """
    key_display = show if isinstance(show, str) else None
    return Binding(keys, action, label, bool(show), key_display, priority=True, tooltip=tooltip)


SCROLL_BINDINGS = [
    bind_key("down,j", "scroll_rows(1)", "down", "Scroll down"),
    bind_key("up,k", "scroll_rows(-1)", "up", "Scroll up"),
    bind_key("pagedown,ctrl+d", "scroll_pages(1)", "page down", "Next page"),
    bind_key("pageup,ctrl+u", "scroll_pages(-1)", "page up", "Previous page"),
]


def get_key_labels(binding: Binding) -> list[str]:
    """The keys of `binding` as they are printed on a keyboard."""
    return [_format_key(key) for key in binding.key.split(",")]


def _format_key(key: str) -> str:
    *modifiers, name = key.split("+")
    character = key_to_character(name) or ""
    label = character if character.isprintable() and character.strip() else name
    return "+".join([*modifiers, _KEY_LABELS.get(name, label)])


def step_value(values: Sequence[T], current: T, offset: int) -> T:
    """For increment and decrement keys: the item `offset` from `current`, within `values`."""
    return values[min(max(values.index(current) + offset, 0), len(values) - 1)]
