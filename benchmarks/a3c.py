"""A3C's throughput against Stable-Baselines3's A2C, and its scaling with the worker count.

On both sides, rates are steady-state: without startup and evaluation.
"""

import contextlib
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import baselines
from emulator import measure_emulator_rate
from harness import (
    COURSE,
    GAME,
    UNLIMITED_STEPS,
    BenchmarkContext,
    keep_running,
    launch_run,
    list_process_tree,
    measure_step_rate,
    run_command,
    run_to_completion,
    wait_for_run,
)
from measurements import (
    Baseline,
    MissingMeasurement,
    ResultRow,
    capture_failure,
    make_cost,
    make_rate,
)
from ridgeline.runs.run import Run
from ridgeline.scheduler.resources import count_usable_cores

A3C_SECONDS = 6
WARMUP_SECONDS = 4
"""Long enough for all workers to start."""
WHOLE_RUN_STEPS = 400_000
MAX_WORKER_COUNT = 16

_PATH = {"env.course": COURSE}
_ATARI = {"env.kind": "atari", "env.game": GAME}


def measure_path(context: BenchmarkContext) -> Iterator[ResultRow]:
    baseline = yield from measure_a2c(context, "path", ["batched"])
    yield from compare_with_a2c(context, _PATH, baseline)
    float32_rate = measure_throughput(context, _PATH | {"agent.precision": "float32"})
    yield make_rate("in float32", float32_rate, "steps/s", baseline)
    yield from measure_whole_run(context, baseline)


def measure_atari(context: BenchmarkContext) -> Iterator[ResultRow]:
    baseline = yield from measure_a2c(context, "atari", ["batched", "processes"])
    rate = yield from compare_with_a2c(context, _ATARI, baseline)
    actions = np.random.default_rng(0).integers(1 << 16, size=context.scale_size(5000))
    emulator_rate = count_usable_cores() * measure_emulator_rate(GAME, actions)
    emulator_limit = Baseline("bare emulators", emulator_rate)
    yield make_rate("all cores, against the emulator", rate, "steps/s", emulator_limit)


def measure_many_cores(context: BenchmarkContext) -> Iterator[ResultRow]:
    name = f"{MAX_WORKER_COUNT} workers"
    if count_usable_cores() < MAX_WORKER_COUNT:
        yield MissingMeasurement(name, f"there are only {count_usable_cores()} cores")
        return
    baseline = Baseline("one worker", measure_throughput(context, _PATH | {"agent.workers": 1}))
    changes = _PATH | {"agent.workers": MAX_WORKER_COUNT}
    rate = measure_throughput(context, changes, warm_up=10)
    yield make_rate(name, rate, "steps/s", baseline, min_ratio=12)
    run = run_to_completion("a3c", changes | {"steps": context.scale_size(2_000_000)})
    yield make_rate(f"goal rate at step {run.step:,}", 100 * run.result.goal_rate, "%", minimum=90)


def compare_with_a2c(
    context: BenchmarkContext, env: dict[str, Any], baseline: Baseline | None
) -> Generator[ResultRow, None, float]:
    """Returns the rate on all cores."""
    rate = measure_throughput(context, env)
    yield make_rate("all cores", rate, "steps/s", baseline, min_ratio=3)
    if count_usable_cores() < 2:
        yield MissingMeasurement("two workers against one", "there is only one core")
        return rate
    single_worker = Baseline("one worker", measure_throughput(context, env | {"agent.workers": 1}))
    two_worker_rate = rate
    if count_usable_cores() > 2:
        two_worker_rate = measure_throughput(context, env | {"agent.workers": 2})
    yield make_rate("two workers", two_worker_rate, "steps/s", single_worker, min_ratio=1.8)
    return rate


def measure_throughput(
    context: BenchmarkContext, changes: dict[str, Any], warm_up: float = WARMUP_SECONDS
) -> float:
    with keep_running("a3c", UNLIMITED_STEPS | changes) as run:
        return measure_step_rate(context, run, A3C_SECONDS, warm_up)


def measure_a2c(
    context: BenchmarkContext, kind: str, layouts: list[str]
) -> Generator[MissingMeasurement, None, Baseline | None]:
    """Returns the baseline of the fastest of `layouts`."""
    if not (version := baselines.get_installed_version(context.baselines_directory, baselines.SB3)):
        yield MissingMeasurement("Stable-Baselines3", "pip could not install it")
        return None
    python = baselines.get_python_path(context.baselines_directory)
    command = [python, Path(__file__).with_name("a2c_baseline.py"), kind]
    results = []
    for layout in layouts:
        name = f"SB3 {version} A2C, {layout}"
        with capture_failure(name) as failures:
            output = run_command(*command, layout, context.scale_seconds(A3C_SECONDS))
            results.append(Baseline(name, float(output)))
        yield from failures
    return max(results, key=lambda baseline: baseline.value, default=None)


def measure_whole_run(context: BenchmarkContext, baseline: Baseline | None) -> Iterator[ResultRow]:
    """With two workers. The time includes startup, checkpoints and the final evaluation."""
    steps, start_time, peaks = context.scale_size(WHOLE_RUN_STEPS), time.perf_counter(), [0.0]

    def sample_memory(run: Run) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            if run.state == "running" and run.status.pid:
                processes = list_process_tree(run.status.pid)
                peaks.append(max(process.memory_info().rss for process in processes) / 1e6)
        return run.state == "finished"

    episode_count = context.scale_size(1000)
    changes = _PATH | {"steps": steps, "agent.workers": 2, "eval.episodes": episode_count}
    run = wait_for_run(launch_run("a3c", changes), sample_memory, interval=0.25)
    rate = steps / (time.perf_counter() - start_time)
    yield make_rate(f"a whole run of {steps:,} steps, with evaluation", rate, "steps/s", baseline)
    yield make_rate("its goal rate", 100 * run.result.goal_rate, "%", minimum=90)
    first_half_peak = Baseline("in the first half", max(peaks[: len(peaks) // 2 + 1]))
    yield make_cost("peak worker memory", max(peaks), "MB", first_half_peak, maximum=600)
