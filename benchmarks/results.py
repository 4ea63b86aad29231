"""Tables, maps and reports of 10, 100 and 1,000 runs, and the curves of a million rows.

The runs are synthetic, in groups of five seeds, each with 1,000 training and evaluation episodes.
Command times include startup. `report` runs with --no-play, as these runs have no weights.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import BenchmarkContext, time_call, time_ridgeline
from measurements import ResultRow, make_cost, make_scaling_rows
from ridgeline import api
from ridgeline.results.metric_history import MetricHistory
from ridgeline.runs.jsonl import append_rows
from ridgeline.settings.environments import ATARI_GAMES
from synthetic_runs import add_evaluation, make_fall_row, make_goal_row, make_metric_row, make_run
from terminal import RIDGELINE, Terminal

SEED_COUNT = 5
EPISODE_COUNT = 1000
BIN_COUNT = 400


def measure_studies(context: BenchmarkContext) -> Iterator[ResultRow]:
    timers: dict[str, Callable[[], float]] = {
        "compare": lambda: time_ridgeline("compare"),
        "results, in the console": time_console_table,
        "results, from Python": lambda: time_call(lambda: api.results(api.find())),
        "falls": lambda: time_ridgeline("falls"),
        "report": lambda: time_ridgeline("report", "--no-play", "--out", "report"),
    }
    sizes, seconds = context.scale_sizes(10, 100, 1000), defaultdict(dict)
    for index in range(sizes[-1]):
        add_run(context.scratch_directory / "runs", index)
        if index + 1 in sizes:
            for name, timer in timers.items():
                seconds[name][index + 1] = timer()
    for name, costs in seconds.items():
        yield from make_scaling_rows(f"{name}: {{}} runs", costs)
    yield from measure_atari_tables(context)


def add_run(root: Path, index: int) -> None:
    (group, seed), rng = divmod(index, SEED_COUNT), random.Random(index)
    episodes = [
        make_goal_row(step) if rng.random() < 0.8 else make_fall_row(step, 1.4, rng.uniform(0, 6))
        for step in range(100, 100 * EPISODE_COUNT + 1, 100)
    ]
    settings = {"env.pitch": -group / 4, "seed": seed, "steps": 100 * EPISODE_COUNT}
    directory = make_run(root, f"run-{index}", settings, step=100 * EPISODE_COUNT)
    append_rows(directory.episodes_file, episodes)
    add_evaluation(directory, episodes)


def time_console_table() -> float:
    """Seconds from the key press until the table is displayed."""
    with Terminal([RIDGELINE], (120, 40)) as terminal:
        terminal.wait_for("CPU")
        press_time = terminal.press_keys("t")
        return terminal.wait_for("evaluation results") - press_time


def measure_atari_tables(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Four methods with five seeds, which takes four bootstraps and six pairwise comparisons."""
    root, rng, seconds = context.scratch_directory / "atari", random.Random(0), {}
    sizes = context.scale_sizes(3, len(ATARI_GAMES))
    for count, game in enumerate(ATARI_GAMES[: sizes[-1]], start=1):
        for method, seed in itertools.product(range(1, 5), range(SEED_COUNT)):
            settings = {"env.kind": "atari", "env.game": game, "seed": seed}
            settings["agent.lr"] = method / 1000
            make_run(root, f"{game}-{method}-{seed}", settings, result=rng.uniform(0, 3000))
        if count in sizes:
            seconds[count] = time_ridgeline("compare", "--runs", root)
    yield from make_scaling_rows("compare, with intervals: {} games", seconds)


def measure_curves(context: BenchmarkContext) -> Iterator[ResultRow]:
    rng, seconds = random.Random(0), {}
    for count in context.scale_sizes(100_000, 1_000_000):
        rows = (make_metric_row(index, rng) for index in range(count))
        history = MetricHistory(make_run(context.scratch_directory, str(count), rows=rows))
        seconds[count] = time_call(history.refresh)
    yield from make_scaling_rows("reading {} rows", seconds)

    def bin_curve(axis: str, smoothing: int) -> None:
        curve = history.get_curve("score", axis, smoothing)
        curve.to_bins(0, curve.x[-1], BIN_COUNT)

    views = {"smoothing and binning them": ("step", 100), "binning them again": ("step", 100)}
    for name, view in (views | {"binning them by wall time": ("time", 1)}).items():
        yield make_cost(name, 1000 * time_call(bin_curve, *view), "ms", maximum=50)
