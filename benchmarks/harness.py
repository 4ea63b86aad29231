"""The benchmark context, timing of calls and commands, and control of real runs."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ridgeline import api
from ridgeline.runs.jsonl import Row, read_rows
from ridgeline.runs.run import ACTIVE_STATES, Run, read_run
from ridgeline.scheduler import run_control
from ridgeline.scheduler.polling import wait_for_exit
from terminal import RIDGELINE

COURSE = "8,L4,R6,R3,L5"
GAME = "Seaquest"
"""No default was tuned on this course or this game."""

_TOY_DIVISOR = 50


class BenchmarkContext(NamedTuple):
    scratch_directory: Path
    """An empty directory, which also has the default runs, datasets and queue."""
    baselines_directory: Path
    """The virtual environment of the baseline programs."""
    toy: bool
    """Whether this is a smoke test, at sizes too small for valid measurements."""

    def scale_size(self, full_size: int, minimum: int = 1) -> int:
        return max(full_size // _TOY_DIVISOR, minimum) if self.toy else full_size

    def scale_sizes(self, *sizes: int) -> list[int]:
        return [self.scale_size(size, minimum) for minimum, size in enumerate(sizes, start=1)]

    def scale_seconds(self, seconds: float) -> float:
        return min(seconds, 0.5) if self.toy else seconds


def time_call(call: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start_time = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start_time


def run_command(*command: object) -> str:
    result = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(f"{' '.join(result.args)} failed: {result.stderr[-2000:]}")
    return result.stdout


def time_ridgeline(*arguments: object) -> float:
    """The wall time of a command in seconds, including its startup."""
    return time_call(run_command, RIDGELINE, *arguments)


def list_process_tree(pid: int) -> list[psutil.Process]:
    return [parent := psutil.Process(pid), *parent.children(recursive=True)]


def get_cpu_seconds(pid: int) -> float:
    """The CPU time of process `pid` and its running descendants."""
    return sum(sum(process.cpu_times()[:2]) for process in list_process_tree(pid))


ProgressSamples = list[tuple[float, int]]
"""Pairs of a timestamp and the cumulative work done."""

UNLIMITED_STEPS = {"steps": 10**9}
"""For an agent whose memory does not grow with its steps."""


def launch_run(presets: str, changes: dict[str, Any]) -> Run:
    (run,) = api.launch(*presets.split(), changes={"device": "cpu"} | changes, again=True)
    return run


def run_to_completion(presets: str, changes: dict[str, Any]) -> Run:
    (run,) = api.wait([launch_run(presets, changes)])
    if run.state != "finished":
        raise RuntimeError(f"{run.id} is {run.state}: {run.message}")
    return run


@contextlib.contextmanager
def keep_running(presets: str, changes: dict[str, Any]) -> Iterator[Run]:
    run = launch_run(presets, changes)
    try:
        yield run
    finally:
        stop_run(run)


def stop_run(run: Run) -> None:
    wait_for_exit(run_control.stop_runs([reload_run(run)]).runs)


def reload_run(run: Run) -> Run:
    return read_run(run.directory.path, run)


def wait_for_run(run: Run, condition: Callable[[Run], object], interval: float = 0.02) -> Run:
    while not condition(run := reload_run(run)):
        if run.state not in ACTIVE_STATES:
            raise RuntimeError(f"{run.id} is {run.state}: {run.message}")
        time.sleep(interval)
    return run


def measure_step_rate(
    context: BenchmarkContext, run: Run, seconds: float, warm_up: float = 1
) -> float:
    """Steps per second in the run's metrics, from `warm_up` seconds after its first update."""

    def read_samples() -> ProgressSamples:
        rows = [row for row in read_rows(run.directory.metrics_file, Row) if row.get("updates")]
        steady_rows = (
            row for row in rows if row["time"] >= rows[0]["time"] + context.scale_seconds(warm_up)
        )
        return [(row["time"], row["step"]) for row in steady_rows]

    return _measure_rate(run, read_samples, context.scale_seconds(seconds))


def measure_phase_rate(context: BenchmarkContext, run: Run, phase: str, seconds: float) -> float:
    """Work per second of a `phase` without environment steps, in that phase's units."""

    def read_samples() -> ProgressSamples:
        rows = read_rows(run.directory.phases_file, Row)
        return [(row["time"], row["done"]) for row in rows if row["phase"] == phase]

    return _measure_rate(run, read_samples, context.scale_seconds(seconds))


def _measure_rate(run: Run, read_samples: Callable[[], ProgressSamples], seconds: float) -> float:
    wait_for_run(
        run,
        lambda _: (samples := read_samples()) and samples[-1][0] - samples[0][0] >= seconds,
        0.5,
    )
    (start_time, first), *_, (end_time, last) = read_samples()
    return (last - first) / (end_time - start_time)
