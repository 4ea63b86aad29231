"""The simulator on one core: steps, frames and resets together, at 84x84 in colour.

Actions and start positions are random. Rates are per CPU second, the best of three.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import gymnasium
import numpy as np

from harness import BenchmarkContext, time_call
from measurements import ResultRow, make_cost, make_rate
from ridgeline.envs.base import View
from ridgeline.envs.path.simulator import Simulator
from ridgeline.settings.environments import PathSettings

Stepper = tuple[Callable[[np.ndarray], object], int]
"""A function that steps a batch of environments, and the batch size."""

MIN_FRAME_RATE = 15_000
ENV_COUNT = 16
FRAME_COUNT = 16_000
RANDOMIZED = PathSettings(
    course="random", textures=("random",), bobbing=(True,), action_delay=(0, 1, 2)
)


def measure_simulator(context: BenchmarkContext) -> Iterator[ResultRow]:
    cases = {f"pitch {pitch}": PathSettings(pitch=pitch) for pitch in (0, -30, -45)}
    cases["random courses and textures"] = RANDOMIZED
    cases["1,000 blocks with 199 corners"] = PathSettings(course="5" + ",L5,R5" * 99 + ",L5")
    steppers = {
        f"{ENV_COUNT} environments, {name}": _make_batch_stepper(case)
        for name, case in cases.items()
    }
    steppers["Path-v0, one environment"] = _make_single_env_stepper()
    steppers[f"Path-v0, vector of {ENV_COUNT}"] = _make_vector_env_stepper()
    for name, stepper in steppers.items():
        yield make_rate(
            name,
            _measure_frame_rate(*stepper, context.scale_size(FRAME_COUNT)),
            "frames/CPU s",
            minimum=MIN_FRAME_RATE,
        )
    command = [sys.executable, "-c", "import ridgeline.envs.path.simulator"]
    uncached = os.environ | {"RIDGELINE_CACHE": str(context.scratch_directory / "cache")}
    for name in ("first import, which compiles", "later imports"):
        yield make_cost(name, time_call(subprocess.run, command, env=uncached, check=True))


def _make_batch_stepper(settings: PathSettings) -> Stepper:
    envs, all_indices = Simulator(settings, ENV_COUNT, seed=0), np.arange(ENV_COUNT)
    rng = np.random.default_rng(0)

    def reset_at_random_blocks(env_indices: np.ndarray) -> None:
        # From the start block, a random policy would never render the later segments.
        envs.reset(env_indices)
        for index in env_indices:
            blocks = envs.task.courses[index].blocks
            x, z = blocks[rng.integers(len(blocks) - 1)]
            envs.bodies["x"][index], envs.bodies["z"][index] = x + 0.5, z + 0.5

    def step(actions: np.ndarray) -> None:
        outcome = envs.step(actions, all_indices)
        envs.observe(View(), all_indices)
        if outcome.episodes:
            reset_at_random_blocks(all_indices[outcome.ended])

    reset_at_random_blocks(all_indices)
    return step, ENV_COUNT


def _make_single_env_stepper() -> Stepper:
    env = gymnasium.make("ridgeline/Path-v0")
    env.reset()

    def step(actions: np.ndarray) -> None:
        if any(env.step(actions[0])[2:4]):
            env.reset()

    return step, 1


def _make_vector_env_stepper() -> Stepper:
    envs = gymnasium.make_vec("ridgeline/Path-v0", ENV_COUNT)
    envs.reset()
    return envs.step, ENV_COUNT


def _measure_frame_rate(
    step: Callable[[np.ndarray], object], env_count: int, frame_count: int
) -> float:
    rates = []
    for batches in np.random.default_rng(1).integers(
        6, size=(3, frame_count // env_count, env_count)
    ):
        start_time = time.process_time()
        for actions in batches:
            step(actions)
        rates.append(batches.size / (time.process_time() - start_time))
    return max(rates)
