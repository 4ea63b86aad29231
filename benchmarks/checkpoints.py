"""Checkpoints of TWM at the published size: weights, Adam's moments and an Atari replay buffer."""

import collections
from collections.abc import Iterator

import numpy as np

from emulator import collect_random_frames
from harness import GAME, BenchmarkContext, time_call
from measurements import ResultRow, make_cost, make_scaling_rows
from ridgeline.agents.base import Context, Snapshot, Tape
from ridgeline.agents.factory import make_agent
from ridgeline.data.frame_storage import ArrayDict
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.lease import Lease
from ridgeline.scheduler.submission import create_runs
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs
from ridgeline.training.checkpoints import CheckpointManager, read_training_state, read_weights

ADDED_STEPS = 5000


def measure_checkpoints(context: BenchmarkContext) -> Iterator[ResultRow]:
    (spec,) = expand_runs(
        PresetRegistry(), ["twm", "tiny"] if context.toy else ["twm"], {"env.game": GAME}
    )
    agent = make_agent(spec.settings, Context())
    weights = agent.model.copy_weights()
    moments = {name: [w.clone(), w.clone()] for name, w in weights.items()}
    # Repeating these frames does not improve compression: zstd's window is far shorter.
    frames = collect_random_frames(GAME, agent.sight.view, context.scale_size(5000))

    def read_replay_rows(start: int, stop: int) -> ArrayDict:
        return {"frames": frames[np.arange(start, stop) % len(frames)]}

    def time_write(manager: CheckpointManager, row_count: int) -> float:
        return time_call(
            manager.write_checkpoint,
            row_count,
            Snapshot(weights, moments, Tape(0, row_count, read_replay_rows)),
            {},
            "",
        )

    writes, additions, reads = {}, {}, {}
    for row_count in (sizes := context.scale_sizes(100_000, 1_000_000)):
        (directory,) = create_runs(context.scratch_directory / str(row_count), [spec])
        (manager := open_checkpoints(directory)).truncate_logs()
        writes[row_count], additions[row_count] = (
            time_write(manager, row_count),
            time_write(manager, row_count + ADDED_STEPS),
        )
        reads[row_count] = time_call(read_checkpoint, directory)
    overhead_percent = 100 * writes[sizes[0]] / spec.settings.checkpoint.seconds
    yield make_cost(
        "a full replay buffer, over the checkpoint interval", overhead_percent, "%", maximum=2
    )
    yield from make_scaling_rows("writing {} new steps", writes)
    yield from make_scaling_rows(f"adding {ADDED_STEPS:,} to {{}}", additions)
    yield from make_scaling_rows("verifying and reading {} steps", reads)


def open_checkpoints(directory: RunDirectory) -> CheckpointManager:
    return CheckpointManager(Lease(directory, directory.read_status().lease_token))


def read_checkpoint(directory: RunDirectory) -> None:
    manager = open_checkpoints(directory)
    read_weights(manager.latest)
    read_training_state(manager.latest)
    collections.deque(manager.read_replay(manager.latest), maxlen=0)
