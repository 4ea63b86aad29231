"""The dark and light themes, and the stored theme preference."""

import contextlib
from pathlib import Path

import platformdirs
from textual.theme import Theme

from ridgeline_console.rendering.style import DARK_PALETTE, LIGHT_PALETTE

PALETTES = {"dark": DARK_PALETTE, "light": LIGHT_PALETTE}


def _create_theme(name: str, foreground: str, background: str, surface: str) -> Theme:
    palette = PALETTES[name]
    return Theme(
        name,
        primary=palette.accent,
        accent=palette.accent,
        success=palette.success,
        warning=palette.warning,
        error=palette.error,
        foreground=foreground,
        background=background,
        surface=surface,
        panel=surface,
        dark=name == "dark",
        variables={
            "text-muted": palette.muted,
            "block-cursor-blurred-background": palette.selection,
            "input-selection-background": palette.faint,
            **dict.fromkeys(("scrollbar", "scrollbar-hover", "scrollbar-active"), palette.muted),
            "scrollbar-background": background,
        },
    )


THEMES = [
    _create_theme("dark", foreground="#dadada", background="#121212", surface="#262626"),
    _create_theme("light", foreground="#262626", background="#ffffff", surface="#eeeeee"),
]


def load_theme_name() -> str:
    with contextlib.suppress(OSError, ValueError):
        if (name := _get_preference_path().read_text().strip()) in PALETTES:
            return name
    return "dark"


def save_theme_name(name: str) -> None:
    path = _get_preference_path()
    with contextlib.suppress(OSError):  # the theme then applies only until the console exits
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)


def _get_preference_path() -> Path:
    return platformdirs.user_state_path("ridgeline") / "theme"
