"""Recording the bundled teachers, and reading a dataset."""

import time
from collections.abc import Iterator

import numpy as np

from emulator import measure_emulator_rate
from harness import BenchmarkContext, get_cpu_seconds, time_ridgeline
from measurements import Baseline, ResultRow, make_cost, make_rate, make_scaling_rows
from ridgeline.common.subprocess_rpc import SubprocessCall
from ridgeline.data.metadata import DEFAULT_FRAME_COUNT
from ridgeline.data.store import Dataset, describe_dataset
from ridgeline.data.teachers import list_teacher_files

GAMES = ("Alien", "DemonAttack", "MsPacman")
SECONDS = 5
EMULATOR_STEPS = 5000

_WARMUP_FRAMES = 4000
"""Enough for every recording process to have started."""


def measure_recording_rate(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Frames per CPU second early in a default-size recording, against random emulator steps."""
    actions = np.random.default_rng(0).integers(1 << 16, size=context.scale_size(EMULATOR_STEPS))
    for game in GAMES[: context.scale_size(len(GAMES))]:
        baseline = Baseline("bare emulator", measure_emulator_rate(game, actions))
        rate = measure_frame_rate(context, game)
        yield make_rate(game, rate, "frames/CPU s", baseline, min_ratio=0.8)


def measure_frame_rate(context: BenchmarkContext, game: str) -> float:
    frame_count = context.scale_size(DEFAULT_FRAME_COUNT)
    arguments = {"teacher": game, "frames": frame_count, "view": [64, True], "seed": 0}
    job = "ridgeline.inference.recording:serve_recording"
    with SubprocessCall(job, root=".", name=game, changes={}, **arguments) as call:
        next(items := iter(call))  # the dataset's name
        counts = (done for done, _ in items)
        first = next(done for done in counts if done > context.scale_size(_WARMUP_FRAMES))
        deadline = time.perf_counter() + context.scale_seconds(SECONDS)
        start_cpu_seconds = get_cpu_seconds(call.process.pid)
        # Progress is reported in batches, so the window must end at a batch boundary.
        count_at_deadline = next(done for done in counts if time.perf_counter() > deadline)
        last = next(done for done in counts if done > count_at_deadline)
        return (last - first) / (get_cpu_seconds(call.process.pid) - start_cpu_seconds)


def measure_record_command(context: BenchmarkContext) -> Iterator[ResultRow]:
    sizes = context.scale_sizes(20_000, 200_000)
    seconds = {frames: time_recording("path", frames) for frames in sizes}
    yield from make_scaling_rows("{} frames on the path", seconds)
    frames = context.scale_size(20_000)
    yield make_cost(f"{frames:,} frames of Alien", time_recording("Alien", frames))
    name = f"Alien-{frames}"
    megabytes = describe_dataset(name)["bytes"] / 1e6 * DEFAULT_FRAME_COUNT / frames
    yield make_cost(f"disk usage per {DEFAULT_FRAME_COUNT:,}", megabytes, "MB", maximum=1000)
    yield make_cost("`data info` on them", time_ridgeline("data", "info", name))
    yield make_rate("random reads", measure_read_rate(context, Dataset(name)), "stacks/CPU s")


def time_recording(task: str, frames: int, *options: object) -> float:
    """Seconds to record the dataset `TASK-FRAMES`."""
    arguments = ["--name", f"{task}-{frames}", "--frames", frames]
    return time_ridgeline("data", "record", list_teacher_files()[task], *arguments, *options)


def measure_read_rate(context: BenchmarkContext, dataset: Dataset) -> float:
    batches = np.random.default_rng(0).integers(len(dataset), size=(context.scale_size(100), 256))
    start = time.process_time()
    for rows in batches:
        dataset.stacks(rows, 4)
    return batches.size / (time.process_time() - start)
