"""Synthetic runs, terminal input sequences and screen matchers."""

import re

from benchmarks.synthetic_runs import make_run

ESCAPE, UP, DOWN, RIGHT, HOME, PAGE_UP = "\x1b", "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[H", "\x1b[5~"


def make_metric_rows(scores, **other_metrics):
    return [
        {"step": 1000 * index, "time": 1.7e9 + 2 * index, "score": score, **other_metrics}
        for index, score in enumerate(scores, start=1)
    ]


def make_pitch_study(root, seeds=(0,)):
    """A finished study in which each run's score is `seed - pitch / 10`."""
    return [
        make_run(
            root,
            f"pitch{-pitch}-{seed}",
            {"env.pitch": pitch, "seed": seed},
            study="pitches",
            rows=make_metric_rows([-1, seed - pitch / 10, seed - pitch / 10], entropy=1.25),
            result=seed - pitch / 10,
            step=400_000,
        )
        for pitch in (0, -30, -45)
        for seed in seeds
    ]


def press_and_wait(terminal, keys, expected):
    """Press `keys`, and wait until the screen matches `expected`: text, a regex or a predicate."""
    terminal.press_keys(keys)
    terminal.wait_for(expected.search if isinstance(expected, re.Pattern) else expected)


def match_absent(text):
    return lambda screen: text not in screen and "? help" in screen


def match_cursor_row(text):
    return re.compile(f"▸.*{re.escape(text)}").search


def match_in_order(*texts):
    return re.compile(".*".join(map(re.escape, texts)), re.DOTALL).search


def find_position(terminal, text):
    y, line = next((y, line) for y, line in enumerate(terminal.text.split("\n")) if text in line)
    return line.index(text), y


def encode_click(x, y):
    return f"\x1b[<0;{x + 1};{y + 1}M\x1b[<0;{x + 1};{y + 1}m"


def encode_wheel_up(x, y):
    return f"\x1b[<64;{x + 1};{y + 1}M"
