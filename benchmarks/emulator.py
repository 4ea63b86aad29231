"""Atari without an agent: the emulator's throughput limit, and real frames as benchmark input."""

import time

import numpy as np

from ridgeline.common import atari_roms
from ridgeline.envs.atari import FRAME_SKIP
from ridgeline.envs.base import View
from ridgeline.envs.factory import make_envs
from ridgeline.settings.environments import AtariSettings


def measure_emulator_rate(game: str, actions: np.ndarray) -> float:
    """Steps per CPU second, without sticky actions, frame preprocessing or inference."""
    emulator = atari_roms.create_emulator(game)
    action_set = np.array([action.value for action in emulator.getMinimalActionSet()])
    start = time.process_time()
    for action in action_set[actions % len(action_set)].tolist():
        for _ in range(FRAME_SKIP):
            emulator.act(action)
        if emulator.game_over():
            emulator.reset_game()
    return len(actions) / (time.process_time() - start)


def collect_random_frames(game: str, view: View, count: int) -> np.ndarray:
    """Frames (count, H, W, C) of a random policy."""
    envs, env_indices, frames = (
        make_envs(AtariSettings(game=game), 1, 0, training=True),
        np.array([0]),
        [],
    )
    envs.reset(env_indices)
    for action in np.random.default_rng(0).integers(len(envs.action_names), size=(count, 1)):
        frames.append(envs.observe(view, env_indices)[0])
        if envs.step(action, env_indices).ended[0]:
            envs.reset(env_indices)
    return np.stack(frames)
