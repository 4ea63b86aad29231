"""Take screenshots of the console in a real terminal, showing a directory of runs on the path.

From the checkout: python -m scripts.screenshots RUNS [SELECTOR...]
"""

import argparse
import functools
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import matplotlib
import pyte
from benchmarks.terminal import RIDGELINE, Terminal
from PIL import Image, ImageDraw, ImageFont

CELL_WIDTH, CELL_HEIGHT, MARGIN = 10, 20, 10
"""In pixels."""

_BRAILLE_DOT_POSITIONS = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]
_DEFAULT_FOREGROUND, _DEFAULT_BACKGROUND = "dadada", "000000"


def render_screenshot(screen: pyte.Screen) -> Image.Image:
    size = screen.columns * CELL_WIDTH + 2 * MARGIN, screen.lines * CELL_HEIGHT + 2 * MARGIN
    image = Image.new("RGB", size, _to_hex_color(screen.buffer[1][0].bg, _DEFAULT_BACKGROUND))
    for y in range(screen.lines):
        for x in range(screen.columns):
            image.paste(
                _render_cell(screen.buffer[y][x]),
                (MARGIN + x * CELL_WIDTH, MARGIN + y * CELL_HEIGHT),
            )
    return image


@functools.cache
def _render_cell(cell: pyte.screens.Char) -> Image.Image:
    foreground, background = (
        _to_hex_color(cell.fg, _DEFAULT_FOREGROUND),
        _to_hex_color(cell.bg, _DEFAULT_BACKGROUND),
    )
    foreground, background = (background, foreground) if cell.reverse else (foreground, background)
    image = Image.new("RGB", (CELL_WIDTH, CELL_HEIGHT), background)
    draw, code = ImageDraw.Draw(image), ord(cell.data[:1] or " ")
    if 0x2800 <= code <= 0x28FF:
        for bit, (column, row) in enumerate(_BRAILLE_DOT_POSITIONS):
            if code >> bit & 1:
                draw.rectangle(
                    (1 + 5 * column, 1 + 5 * row, 3 + 5 * column, 3 + 5 * row), foreground
                )
    elif ord("▁") <= code <= ord("█"):
        draw.rectangle(
            (0, CELL_HEIGHT - CELL_HEIGHT * (code - ord("▀")) // 8, CELL_WIDTH, CELL_HEIGHT),
            foreground,
        )
    elif cell.data == "▀":
        draw.rectangle((0, 0, CELL_WIDTH, CELL_HEIGHT // 2 - 1), foreground)
    else:
        draw.text((0, 15), cell.data, foreground, _load_font(cell.bold), anchor="ls")
    if cell.underscore:
        draw.line((0, CELL_HEIGHT - 2, CELL_WIDTH, CELL_HEIGHT - 2), foreground)
    return image


@functools.cache
def _load_font(bold: bool) -> ImageFont.FreeTypeFont:
    fonts = Path(matplotlib.get_data_path(), "fonts", "ttf")
    return ImageFont.truetype(fonts / f"DejaVuSansMono{'-Bold' * bold}.ttf", 16.6)


def _to_hex_color(name: str, default: str) -> str:
    return f"#{default if name == 'default' else name}"


RENDER_WAIT_SECONDS = 1.5


class Screenshot(NamedTuple):
    name: str
    size: tuple[int, int]
    keys: str
    ready_pattern: str
    """A regular expression that the screen matches after `keys`."""


SCREENSHOTS = [
    Screenshot("runs", (132, 38), "g", "fell"),
    Screenshot("compare", (80, 24), "c>", "mean of 3 rows"),
    Screenshot("falls", (80, 24), "f\x1b[Hlll", "steps .* to"),
    Screenshot("launch", (80, 24), "Tnj\rjjjj", "will start"),
    Screenshot("watch", (80, 24), "Gw", r"step 1\d "),
]


def take_screenshot(screenshot: Screenshot, arguments: list[str], directory: Path) -> None:
    with tempfile.TemporaryDirectory() as state_directory:  # keeps the user's saved theme
        environment = {"COLORTERM": "truecolor", "XDG_STATE_HOME": state_directory}
        with Terminal([RIDGELINE, *arguments], screenshot.size, environment) as terminal:
            terminal.wait_for("CPU")
            terminal.press_keys(screenshot.keys)
            terminal.wait_for(re.compile(screenshot.ready_pattern).search)
            terminal.read_for(RENDER_WAIT_SECONDS)
            image = render_screenshot(terminal.screen).quantize(dither=Image.Dither.NONE)
    image.save(directory / f"{screenshot.name}.png", optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("selectors", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("docs/images"))
    options = parser.parse_args()
    os.environ["RIDGELINE_RUNS"] = str(options.runs.absolute())
    options.out.mkdir(parents=True, exist_ok=True)
    for screenshot in SCREENSHOTS:
        take_screenshot(screenshot, options.selectors, options.out)
