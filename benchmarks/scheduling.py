"""Launch latency, queueing many runs, and the latency of pausing and resuming."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from harness import (
    UNLIMITED_STEPS,
    BenchmarkContext,
    keep_running,
    reload_run,
    stop_run,
    time_call,
    time_ridgeline,
    wait_for_run,
)
from measurements import ResultRow, make_cost, make_scaling_rows
from ridgeline import api
from ridgeline.runs.run import Run
from ridgeline.scheduler import run_control
from ridgeline.scheduler.submission import create_runs
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs
from terminal import RIDGELINE, Terminal

IDLE_SECONDS = 5
UNSCHEDULABLE = {"queue.spare_disk_gb": 1e9}
"""An impossible disk margin, so that no run starts."""


def measure_launch_latency(context: BenchmarkContext) -> Iterator[ResultRow]:
    for arguments in (["--help"], ["ls"]):
        best = min(time_ridgeline(*arguments) for _ in range(context.scale_size(5)))
        yield make_cost(f"ridgeline {arguments[0]}", best, maximum=0.25)
    time_first_step(lambda: api.launch("a3c", seeds=[9]))  # warm-up: it may compile the simulator
    seconds = time_first_step(lambda: time_ridgeline("run", "a3c", "--detach"))
    yield make_cost("a3c, by command", seconds)
    yield make_cost("a3c, from Python", time_first_step(lambda: api.launch("a3c", seeds=[1])))
    root = context.scratch_directory / "empty"
    with Terminal([RIDGELINE, "--runs", root]) as terminal:
        terminal.wait_for("Run the demo")
        terminal.press_keys("n")
        terminal.wait_for("1 run will start")
        seconds = time_first_step(lambda: terminal.press_keys("g"), root)
        yield make_cost("a3c, from the console", seconds)
    seconds = time_first_step(lambda: time_ridgeline("run", "twm", "small", "--detach"))
    yield make_cost("twm small, by command", seconds)


def time_first_step(launch: Callable[[], object], root: Path | None = None) -> float:
    """Seconds from calling `launch` until the new run's status has a step above 0."""
    initial_count, start_time = len(api.find(runs=root)), time.perf_counter()
    launch()
    while len(runs := api.find(runs=root)) == initial_count:
        time.sleep(0.02)
    wait_for_run(runs[-1], lambda run: run.step > 0)
    seconds = time.perf_counter() - start_time
    stop_run(runs[-1])
    return seconds


def measure_queueing(context: BenchmarkContext) -> Iterator[ResultRow]:
    sizes = context.scale_sizes(100, 1000)

    def time_launch_command(runs: int) -> float:
        overrides = [f"--set={key}={value}" for key, value in UNSCHEDULABLE.items()]
        root = ["--runs", context.scratch_directory / str(runs)]
        return time_ridgeline(
            "run", "a3c", "--seeds", f"0-{runs - 1}", *overrides, "--detach", *root
        )

    launch_times = {run_count: time_launch_command(run_count) for run_count in sizes}
    small, large = make_scaling_rows("{} runs, by command", launch_times)
    yield from (small, replace(large, bound=3))
    yield make_cost("that launch again", time_launch_command(sizes[-1]))
    root = context.scratch_directory / str(sizes[-1])
    yield make_cost("ls on them", time_ridgeline("ls", "--runs", root))
    yield from measure_idle_cpu(context, root)
    yield make_cost("stopping them", time_ridgeline("stop", "a3c", "--runs", root))
    seconds = time_call(api.launch, "a3c", changes=UNSCHEDULABLE, seeds=range(sizes[-1]))
    yield make_cost(f"{sizes[-1]:,} runs, from Python", seconds, maximum=3)
    yield make_cost("a snapshot of ridgeline and 300 modules", time_snapshot(context), maximum=0.5)


def time_snapshot(context: BenchmarkContext) -> float:
    """Seconds to find, hash and store the source of one run, with a user's package of 2 MB."""
    (package := context.scratch_directory / "project" / "benchmark_package").mkdir(parents=True)
    for index in range(300):
        (package / f"module_{index}.py").write_text(f"import numpy\nVALUE = {index}\n" * 250)
    with contextlib.chdir(package.parent):
        changes = {"env.kind": "gym", "env.id": f"{package.name}:CartPole-v1"}
        spec = expand_runs(PresetRegistry(), ["a3c"], changes, trust_modules=True)
        return time_call(create_runs, context.scratch_directory / "snapshot", spec)


def measure_idle_cpu(context: BenchmarkContext, root: Path) -> Iterator[ResultRow]:
    no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([RIDGELINE, "wait", "--runs", root], **no_output) as wait_process:
        while not all(run.message for run in api.find(runs=root)):
            time.sleep(1)
        time.sleep(context.scale_seconds(2))  # for `wait` to start
        processes = {"`wait`": wait_process, "the dispatcher": find_dispatcher()}
        for process in processes.values():
            process.cpu_percent()
        time.sleep(context.scale_seconds(IDLE_SECONDS))
        percentages = {name: process.cpu_percent() for name, process in processes.items()}
        wait_process.kill()
    for name, percent in percentages.items():
        yield make_cost(f"{name}, while idle", percent, "% of a core")


def find_dispatcher() -> psutil.Process:
    return next(
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if "ridgeline.scheduler.dispatcher" in (process.info["cmdline"] or ())
        and (process.info["environ"] or {}).get("XDG_STATE_HOME") == os.environ["XDG_STATE_HOME"]
    )


STARTUP_PAUSE_DELAYS = (0.2, 1.2)
"""Seconds after a worker's start at which a pause is also requested."""


def measure_pause_and_resume(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield from measure_pauses(context, "a3c", UNLIMITED_STEPS, limit=2)
    yield from measure_pauses(context, "twm small", {"agent.pretrain": 5000, "agent.prefill": 400})
    with keep_running("a3c", UNLIMITED_STEPS) as run, Terminal([RIDGELINE, run.id]) as terminal:
        wait_for_run(run, lambda run: run.step > 0)
        terminal.wait_for("p pause")
        press_time = terminal.press_keys("p")
        seconds = terminal.wait_for("‖ paused") - press_time
        yield make_cost("a3c: pause, from the console", seconds, maximum=2)
        seconds = time_resume(reload_run(run), lambda: terminal.press_keys("r"))
        yield make_cost("a3c: resume, from the console", seconds)


def measure_pauses(
    context: BenchmarkContext, presets: str, changes: dict[str, Any], limit: float | None = None
) -> Iterator[ResultRow]:
    with keep_running(presets, changes | {"eval.every": 0}) as run:
        wait_for_run(run, lambda run: run.step > 0 and run.status.phase == "training")
        time.sleep(context.scale_seconds(2))
        seconds = time_ridgeline("pause", run.id)
        yield make_cost(f"{presets}: pause, by command", seconds, maximum=limit)
        seconds = time_resume(reload_run(run), lambda: time_ridgeline("resume", run.id))
        yield make_cost(f"{presets}: resume, by command", seconds)
        pauses = [time_call(pause_and_wait, run)]
        for delay in STARTUP_PAUSE_DELAYS:
            run_control.resume_runs([reload_run(run)])
            wait_for_run(run, lambda run: run.state == "running")
            time.sleep(delay)
            pauses.append(time_call(pause_and_wait, run))
        run_control.resume_runs(
            [reload_run(run)], {"steps": reload_run(run).step, "eval.episodes": 10**6}
        )
        wait_for_run(run, lambda run: run.status.phase == "evaluating")
        pauses.append(time_call(pause_and_wait, run))
    name = f"{presets}: slowest pause while starting, training or evaluating"
    yield make_cost(name, max(pauses), maximum=limit)


def pause_and_wait(run: Run) -> None:
    run_control.pause_runs([reload_run(run)])
    wait_for_run(run, lambda run: run.state == "paused")


def time_resume(paused: Run, resume: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    resume()
    while reload_run(paused).state == "paused":
        time.sleep(0.02)
    wait_for_run(paused, lambda run: run.step > paused.step)
    return time.perf_counter() - start_time
