"""Short Atari episodes, and writers for each importable format."""

import functools
import gzip
import struct
from typing import NamedTuple

import cv2
import numpy as np
from tensorboard.summary.writer.record_writer import RecordWriter

from ridgeline.envs.atari import AtariEnvs
from ridgeline.envs.base import View
from ridgeline.settings.environments import AtariSettings


class RecordedEpisode(NamedTuple):
    frames: np.ndarray
    """One more than there are actions."""
    actions: np.ndarray
    rewards: np.ndarray


@functools.cache
def play_random_episodes(name="MsPacman", lengths=(30, 90, 41, 100)):
    """Random play at 84x84. The episodes are truncated at `lengths`."""
    envs = AtariEnvs(AtariSettings(game=name), 1, 0, training=False)
    env_indices, view = np.array([0]), View(84, grey=True)
    rng, episodes = np.random.default_rng(0), []
    for length in lengths:
        envs.reset(env_indices)
        frames, rewards = [envs.observe(view, env_indices)[0, ..., 0]], []
        actions = rng.integers(len(envs.action_names), size=length)
        for action in actions:
            rewards.append(envs.step(action[None], env_indices).rewards[0])
            frames.append(envs.observe(view, env_indices)[0, ..., 0])
        episodes.append(RecordedEpisode(np.array(frames), actions, np.array(rewards)))
    return episodes


def save_array(path, array):
    with gzip.open(path, "wb", compresslevel=1) as file:
        np.save(file, array)


def write_dqn_replay(directory, episodes, capacity):
    """As Dopamine logs a run: whenever its buffer is one row short of full, and at the end."""
    directory.mkdir(parents=True)
    ring_buffer = {
        "observation": np.zeros((capacity, 84, 84), np.uint8),
        "action": np.zeros(capacity, np.int32),
        "reward": np.zeros(capacity, np.float32),
        "terminal": np.zeros(capacity, np.uint8),
    }

    def write_checkpoint(number, add_count):
        for name, column in ring_buffer.items():
            save_array(directory / f"$store$_{name}_ckpt.{number}.gz", column)
        save_array(directory / f"add_count_ckpt.{number}.gz", np.array(add_count))

    rows = []
    for frames, actions, rewards in episodes:
        ends = np.arange(len(actions)) == len(actions) - 1
        rows += [(0, 0, 0, 0)] * 3 + list(
            zip(frames, actions, np.sign(rewards), ends, strict=False)
        )
    for count, row in enumerate(rows, start=1):
        for column, value in zip(ring_buffer.values(), row, strict=True):
            column[(count - 1) % capacity] = value
        if count % capacity == capacity - 1:
            write_checkpoint(count // capacity, count)
    write_checkpoint((len(rows) + 1) // capacity, len(rows) % capacity)
    return directory


def _encode_varint(number):
    return (
        bytes([number])
        if number < 128
        else bytes([number & 127 | 128]) + _encode_varint(number >> 7)
    )


def _encode_field(number, payload):
    return _encode_varint(number << 3 | 2) + _encode_varint(len(payload)) + payload


def _encode_feature(values, packed):
    if isinstance(values[0], bytes):
        return _encode_field(1, b"".join(_encode_field(1, value) for value in values))
    if isinstance(values[0], int):
        number, tag, items = 3, b"\x08", [_encode_varint(value) for value in values]
    else:
        number, tag, items = 2, b"\x0d", [struct.pack("<f", value) for value in values]
    return _encode_field(
        number, _encode_field(1, b"".join(items)) if packed else tag + tag.join(items)
    )


def make_episode_features(episode):
    """RL Unplugged's layout: no final observation, and row t has the reward of action t + 1."""
    rewards = [*episode.rewards[1:].tolist(), 0.0]
    return {
        "observations": [cv2.imencode(".png", frame)[1].tobytes() for frame in episode.frames[:-1]],
        "actions": episode.actions.tolist(),
        "unclipped_rewards": rewards,
        "clipped_rewards": np.sign(rewards).tolist(),
        "discounts": [1.0] * (len(episode.actions) - 1) + [0.0],
        "episode_idx": [0],
    }


def write_shard(path, examples, packed=True):
    """Records framed by TensorBoard's writer, each holding an `Example` of the given features."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wb", compresslevel=1) as file:
        for features in examples:
            entries = (
                _encode_field(
                    1,
                    _encode_field(1, name.encode())
                    + _encode_field(2, _encode_feature(values, packed)),
                )
                for name, values in features.items()
            )
            RecordWriter(file).write(_encode_field(1, b"".join(entries)))
    return path
