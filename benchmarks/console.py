"""The console's startup time, key latency and resource usage, in a real pseudo-terminal.

Times are from the process start or the key press to the output that shows the result.
"""

import random
import re
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import leet_baseline
from harness import BenchmarkContext, get_cpu_seconds, list_process_tree
from measurements import Baseline, ResultRow, capture_failure, make_cost
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.jsonl import append_rows
from synthetic_runs import STEPS_PER_ROW, make_fall_row, make_metric_row, make_run
from terminal import RIDGELINE, Terminal

SIZE = (120, 40)
STARTUP_REPEATS = 3
LAST_SCORE = 7.77
"""Unique to the last row, so displaying it proves that all rows were read."""
_LAST_SCORE_PATTERN = re.compile(rf"(?<![\d.]){re.escape(str(LAST_SCORE))}0*(?![\w%])")
"""Matches `LAST_SCORE`, except inside another number such as a step or a percentage."""

ScreenCondition = str | Callable[[str], object]


def measure_startup(context: BenchmarkContext) -> Iterator[ResultRow]:
    def is_chart_complete(text: str) -> bool:
        return bool(re.search("[⠁-⣿]", text) and _LAST_SCORE_PATTERN.search(text))

    if not (wandb := leet_baseline.find_wandb(context)):
        yield leet_baseline.LEET_MISSING
    for rows, limit in zip(context.scale_sizes(200, 100_000), (0.6, 1.2), strict=True):
        root, baseline = context.scratch_directory / str(rows), None
        make_run(root, "run", rows=generate_metric_rows(rows))
        measured = time_startup(context, partial(open_console, root), is_chart_complete)
        if wandb:
            with capture_failure("LEET") as failures:
                writer = leet_baseline.WandbWriter(wandb, root / ".leet", "run")
                writer.log(generate_metric_rows(rows))
                writer.finish()
                start = partial(leet_baseline.open_leet, wandb, root / ".leet", SIZE)
                baseline = Baseline("LEET", time_startup(context, start, is_chart_complete))
            yield from failures
        yield make_cost(f"a chart of {rows:,} rows", measured, "s", baseline, maximum=limit)


def measure_key_latency(context: BenchmarkContext) -> Iterator[ResultRow]:
    run_count = context.scale_size(1000, minimum=100)
    yield from measure_many_runs(context, context.scratch_directory / "many", run_count)
    yield from measure_long_run(context.scratch_directory / "long", context.scale_size(1_000_000))


def measure_many_runs(context: BenchmarkContext, root: Path, count: int) -> Iterator[ResultRow]:
    """Startup time and key latency with `count` runs in ten studies."""
    rows = list(generate_metric_rows(200))
    curve = tuple(row["score"] for row in rows[:64])
    for number in range(count):
        settings = {"seed": number % 10, "agent.lr": (1 + number // 10 % 10) / 10_000}
        status = {"step": 400_000, "score": random.random(), "score_curve": curve}
        make_run(
            root, f"run-{number}", settings, study=f"s{number * 10 // count}", rows=rows, **status
        )
    seconds = time_startup(context, partial(open_console, root), "seed 9")
    yield make_cost(f"{count:,} runs listed", seconds, maximum=1.5)
    with open_console(root) as terminal:
        terminal.wait_for("CPU")
        terminal.read_for(2)
        terminal.screen.dirty.clear()
        terminal.read_for(context.scale_seconds(4))
        redrawn_count = len(terminal.screen.dirty - {0})
        yield make_cost("redrawn while idle, except the header", redrawn_count, "lines", maximum=0)
        keys = [("j", f"row {row} of") for row in range(3, 23)]
        keys += [("G", f"row {count + 10:,} of"), ("g", "row 1 of"), ("a", f"{count:,} marked")]
        keys += [("O", "reversed"), ("o", "Sort by"), ("j\r", "by state"), ("/", "Filter")]
        keys += [("s3", "│ s3"), ("\r", "? help"), ("\r", "smooth"), ("?", "On this page")]
        yield from measure_keys(f"with {count:,} runs", terminal, keys)


def measure_long_run(root: Path, rows: int) -> Iterator[ResultRow]:
    make_run(root, "run", rows=generate_metric_rows(rows))
    with open_console(root) as terminal:
        terminal.wait_for(re.compile(f"reading|{LAST_SCORE}").search)
        keys = [(" ", "1 marked"), (" ", lambda text: "1 marked" not in text)] * 3
        yield from measure_keys(f"while {rows:,} rows load", terminal, keys)
        terminal.wait_for(_LAST_SCORE_PATTERN.search)
        keys = [("\r", "metrics"), *(("+", f"zoom {2**n}×") for n in range(1, 6))]
        keys += [("0", lambda text: "zoom 32" not in text), ("l", " at "), ("j", "advantage by")]
        keys += [(">", f"mean of {window} rows") for window in (3, 10, 30, 100)]
        keys += [("k", "score by"), ("x", "wall time"), ("x", "by steps")]
        yield from measure_keys(f"with {rows:,} rows", terminal, keys)


def measure_keys(
    description: str, terminal: Terminal, keys: Sequence[tuple[str, ScreenCondition]]
) -> Iterator[ResultRow]:
    latencies = []
    for key, expected in keys:
        terminal.read_for(0.15)
        press_time = terminal.press_keys(key)
        terminal.read_output(5)
        latencies.append(1000 * (terminal.wait_for(expected) - press_time))
    slowest = keys[latencies.index(max(latencies))][0]
    yield make_cost(f"a key {description}: median", statistics.median(latencies), "ms", maximum=50)
    yield make_cost(f"slowest of {len(keys)}, {slowest!r}", max(latencies), "ms", maximum=50)


def time_startup(
    context: BenchmarkContext, start: Callable[[], Terminal], expected: ScreenCondition
) -> float:
    times = []
    for _ in range(context.scale_size(STARTUP_REPEATS)):
        with start() as terminal:
            times.append(terminal.wait_for(expected) - terminal.start_time)
    return statistics.median(times)


def generate_metric_rows(count: int) -> Iterator[dict[str, float]]:
    rng = random.Random(0)
    yield from (make_metric_row(number, rng) for number in range(1, count))
    yield make_metric_row(count, rng, score=LAST_SCORE)


def open_console(root: Path) -> Terminal:
    return Terminal([RIDGELINE, "--runs", root], SIZE)


LIVE_SIZE, LARGE_SIZE = (120, 40), (200, 50)
WATCH_SECONDS = 12
LIMITS = [("CPU", "%", 2), ("output", "bytes/s", 700), ("memory", "MiB", 90)]


def measure_live_updates(context: BenchmarkContext) -> Iterator[ResultRow]:
    workers = [subprocess.Popen(["sleep", "3600"]) for _ in range(3)]
    runs = [
        make_run(
            context.scratch_directory / "runs",
            f"run{pitch}",
            {"env.pitch": pitch, "steps": 2_000_000},
            pid=worker.pid,
        )
        for pitch, worker in zip((0, -30, -45), workers, strict=True)
    ]
    with MetricFeed([make_run_sink(run) for run in runs]) as feed:
        with Terminal([RIDGELINE], LARGE_SIZE) as terminal:
            _, large_output_rate, _ = measure_resource_usage(context, terminal)
        yield make_cost("output at 200x50", large_output_rate, "bytes/s", maximum=700)
        with Terminal([RIDGELINE], LIVE_SIZE) as terminal:
            measured = measure_resource_usage(context, terminal)
            latency = max(feed.time_until_displayed(8.13 + n * 0.22, terminal) for n in range(5))
            killed_at = time.perf_counter()
            workers[1].kill()
            seconds = terminal.wait_for("killed") - killed_at
            yield make_cost("detecting a killed run", seconds, maximum=2)
    baselines: Sequence[Baseline | None] = [None] * 4
    if wandb := leet_baseline.find_wandb(context):
        with capture_failure("LEET") as failures:
            baselines = [Baseline("LEET", value) for value in measure_leet(context, wandb)]
        yield from failures
    else:
        yield leet_baseline.LEET_MISSING
    limits = [*LIMITS, ("a new row on screen, slowest", "s", 1)]
    values = [*measured, latency]
    for (name, unit, limit), value, baseline in zip(limits, values, baselines, strict=True):
        yield make_cost(name, value, unit, baseline, maximum=limit)


def measure_leet(context: BenchmarkContext, wandb: Path) -> list[float]:
    directory = context.scratch_directory / "leet"
    writers = [leet_baseline.WandbWriter(wandb, directory, f"run{n}") for n in range(3)]
    sinks = [lambda row, writer=writer: writer.log([row]) for writer in writers]
    with (
        MetricFeed(sinks) as feed,
        leet_baseline.open_leet(wandb, directory, LIVE_SIZE) as terminal,
    ):
        terminal.wait_for("3 items")
        terminal.press_keys("\x1b[B \x1b[B ")  # overlay all three, as the console does
        usage = measure_resource_usage(context, terminal)
        return [*usage, feed.time_until_displayed(8.13, terminal)]


def measure_resource_usage(
    context: BenchmarkContext, terminal: Terminal
) -> tuple[float, float, float]:
    """CPU percent, output bytes per second and memory in MiB, after the first chart is drawn."""
    terminal.wait_for(re.compile("[⠁-⣿]").search)
    terminal.read_for(context.scale_seconds(3))
    pid, seconds = terminal.child.pid, context.scale_seconds(WATCH_SECONDS)
    start_cpu_seconds, start_byte_count = get_cpu_seconds(pid), len(terminal.output)
    terminal.read_for(seconds)
    return (
        100 * (get_cpu_seconds(pid) - start_cpu_seconds) / seconds,
        (len(terminal.output) - start_byte_count) / seconds,
        sum(process.memory_info().rss for process in list_process_tree(pid)) / 2**20,
    )


class MetricFeed:
    """Writes 100 rows of history to each sink, then one row per second, staggered across sinks."""

    def __init__(self, sinks: Sequence[Callable[[dict[str, float]], None]]) -> None:
        self._sinks, self._rng = sinks, random.Random(0)
        self._current_overrides: dict[str, float] = {}
        self._override_time = 0.0
        self._requested_overrides: dict[str, float] = {}
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._write_rows)

    def __enter__(self) -> "MetricFeed":
        for write_row in self._sinks:
            for number in range(1, 101):
                write_row(make_metric_row(number, self._rng))
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def time_until_displayed(self, score: float, terminal: Terminal) -> float:
        """Set `score` in all later rows. Return the seconds from the first until it is shown."""
        self._override_time, self._requested_overrides = 0.0, {"score": score}
        return terminal.wait_for(f"{score:.2f}".rstrip("0")) - self._override_time

    def _write_rows(self) -> None:
        for number in range(101, 10_000):
            overrides = self._requested_overrides
            if overrides != self._current_overrides:
                self._current_overrides, self._override_time = overrides, time.perf_counter()
            for write_row in self._sinks:
                write_row(make_metric_row(number, self._rng, **overrides))
                if self._stop.wait(1 / len(self._sinks)):
                    return


def make_run_sink(run: RunDirectory) -> Callable[[dict[str, float]], None]:
    """A function that writes a metric row, 30 episodes and a heartbeat, as a worker does."""
    rng, scores = random.Random(0), []

    def write_row(row: dict[str, float]) -> None:
        scores.append(row["score"])
        positions = [(rng.choice((-0.5, 1.5)), rng.uniform(0, 6)) for _ in range(30)]
        append_rows(run.episodes_file, [make_fall_row(int(row["step"]), *xz) for xz in positions])
        append_rows(run.metrics_file, [row])
        rate = STEPS_PER_ROW * rng.uniform(0.9, 1.1)
        fields = {"step": row["step"], "score": statistics.fmean(scores[-4:]), "device": "cpu"}
        fields |= {
            "steps_per_second": rate,
            "remaining_seconds": (2e6 - row["step"]) / rate,
            "score_curve": tuple(scores[::4]),
        }
        run.write_status(run.read_status(), **fields)

    return write_row
