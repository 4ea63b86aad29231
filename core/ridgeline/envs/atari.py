"""Atari 2600 games under the 100K protocol (docs/atari.md), and their frame preprocessing.

The emulator returns a frame of palette indices at almost no cost. Palette lookup, max pooling and
resizing here take a third of the time that the emulator and OpenCV need for them.
H, W input size; h, w, C output size and channels; K input pixels per output pixel along an axis.
"""

import functools
from typing import Any

import numpy as np
from ale_py import ALEInterface, ALEState
from gymnasium import spaces
from msgspec import structs
from numpy.typing import NDArray

from ridgeline.common import atari_roms
from ridgeline.common.images import ImageArray, get_preprocessed_shape
from ridgeline.common.paths import get_bundled_path
from ridgeline.envs.base import Envs, Episode, ImageSpace, Indices, Outcome, View
from ridgeline.envs.jit import jit_inline, jit_kernel, make_array_type
from ridgeline.settings.environments import AtariSettings

FRAME_SKIP = 4
"""Emulator frames per agent step (the action repeat)."""
SCREEN_SHAPE = (210, 160, 3)
RAM_BYTES = 128

_NOOP, _FIRE = 0, 1
"""Emulator action codes, which are also their indices in any minimal action set that has them."""


class AtariEnvs(Envs):
    """With `training`, `settings.noops` and `settings.lost_life_ends` apply.

    Without it, games start with up to `eval_noops` no-ops and only game over terminates them.
    """

    def __init__(
        self, settings: AtariSettings, count: int, seed: int, training: bool, eval_noops: int = 0
    ) -> None:
        if not training:
            settings = structs.replace(settings, noops=eval_noops, lost_life_ends=False)
        self.count = count
        self._games = [
            _AtariGame(settings, np.random.default_rng([seed, index])) for index in range(count)
        ]
        self.action_names = atari_roms.get_action_names(self._games[0].emulator)

    def get_observation_space(self, view: View) -> spaces.Box:
        shape = self.shape(view)
        return spaces.Box(0, 255, shape, np.uint8) if view.memory else ImageSpace(shape)

    def shape(self, view: View) -> tuple[int, ...]:
        if view.memory:
            return (RAM_BYTES,)
        return get_preprocessed_shape(SCREEN_SHAPE, view.size, view.grey)

    def reset(self, env_indices: Indices) -> None:
        for index in env_indices:
            self._games[index].reset()

    def step(self, actions: Indices, env_indices: Indices) -> Outcome:
        rewards = np.empty(len(env_indices), np.float32)
        terminated, truncated = np.zeros((2, len(env_indices)), np.bool_)
        episodes: dict[int, Episode] = {}
        for row, (index, action) in enumerate(
            zip(env_indices.tolist(), actions.tolist(), strict=True)
        ):
            game = self._games[index]
            rewards[row] = game.step(action)
            if game.between_lives:
                terminated[row] = True
            elif (game_over := game.emulator.game_over()) or game.is_time_limit_reached:
                terminated[row], truncated[row] = game_over, not game_over
                episodes[index] = {"score": float(game.score), "length": game.length}
        return Outcome(rewards, terminated, truncated, episodes)

    def observe(self, view: View, env_indices: Indices) -> NDArray[Any]:
        observations = np.empty((len(env_indices), *self.shape(view)), np.uint8)
        for row, index in zip(observations, env_indices.tolist(), strict=True):
            game = self._games[index]
            if view.memory:
                game.emulator.getRAM(row)
            else:
                preprocess_frames(game.frames, row)
        return observations

    def save(self) -> dict[str, Any]:
        return {"consoles": [game.save() for game in self._games]}

    def load(self, state: dict[str, Any]) -> None:
        for game, game_state in zip(self._games, state["consoles"], strict=True):
            game.load(game_state)

    def get_info(self, index: int) -> dict[str, Any]:
        return {"lives": self._games[index].lives}


class _AtariGame:
    """One emulator and the state of its current game."""

    _COUNTERS = ("score", "length", "lives", "between_lives", "_last_action_code")

    def __init__(self, settings: AtariSettings, rng: np.random.Generator) -> None:
        self._settings = settings
        self._rng = rng
        self.score = self.length = self.lives = 0
        self.between_lives = False
        """A lost life ended the episode, and `reset` continues the same game."""
        self._last_action_code = _NOOP
        self.frames = np.zeros((2, *SCREEN_SHAPE[:2]), np.uint8)
        """The last two frames, as palette indices."""

    @functools.cached_property
    def emulator(self) -> ALEInterface:
        return atari_roms.create_emulator(self._settings.game)

    @functools.cached_property
    def _action_codes(self) -> list[int]:
        return [action.value for action in self.emulator.getMinimalActionSet()]

    @property
    def is_time_limit_reached(self) -> bool:
        return self.length >= self._settings.time_limit

    def reset(self) -> None:
        if self.between_lives:
            self.between_lives = False
            return
        self.emulator.reset_game()
        self.score, self.length, self._last_action_code = 0, 0, _NOOP
        max_noops = self._settings.noops
        noops = int(self._rng.integers(1, max_noops + 1)) if max_noops else 0
        if self._action_codes[1] == _FIRE:
            for action in (_FIRE, 2, *[_NOOP] * noops):
                self._repeat_action(action)
        else:
            for _ in range(noops):
                self.emulator.act(_NOOP)
            self.frames[:] = self.emulator.getScreen()
        self.lives = self.emulator.lives()

    def step(self, action: int) -> int:
        """Take `action`, plus the automatic steps after a lost life. Returns the summed reward."""
        reward = self._repeat_action(action)
        self.length += 1
        # Only a decrease is a loss: some games count up their lives as they begin.
        if self.emulator.lives() < self.lives:
            if self._action_codes[1] == _FIRE:
                reward += self._repeat_action(_FIRE)
            if self._settings.lost_life_ends:
                reward += self._repeat_action(_NOOP)
                is_over = self.emulator.game_over() or self.is_time_limit_reached
                # BankHeist reports 0 lives for many steps before the game is over.
                self.between_lives = self.emulator.lives() > 0 and not is_over
        self.lives = self.emulator.lives()
        self.score += reward
        return reward

    def save(self) -> dict[str, Any]:
        return {
            "emulator": self.emulator.cloneState(include_rng=True).serialize(),
            "rng": self._rng.bit_generator.state,
            "counters": [getattr(self, name) for name in self._COUNTERS],
            "frames": self.frames.copy(),  # restoring the emulator leaves its screen stale
        }

    def load(self, game_state: dict[str, Any]) -> None:
        # ALEState is incomplete: Qbert diverges unless the emulator has run at least one frame.
        self.emulator.act(_NOOP)
        self.emulator.restoreState(ALEState(game_state["emulator"]))
        self._rng.bit_generator.state = game_state["rng"]
        for name, value in zip(self._COUNTERS, game_state["counters"], strict=True):
            setattr(self, name, value)
        self.frames[:] = game_state["frames"]

    def _repeat_action(self, action: int) -> int:
        act, code, reward = self.emulator.act, self._action_codes[action], 0
        # The emulator's own sticky actions are not always restored exactly, so sample them here.
        may_stick = self._settings.sticky and code != self._last_action_code
        delay = self._rng.geometric(1 - self._settings.sticky) - 1 if may_stick else 0
        for frame in range(FRAME_SKIP):
            if frame == delay:
                self._last_action_code = code
            reward += act(self._last_action_code)
            if frame >= FRAME_SKIP - 2:
                self.emulator.getScreen(self.frames[frame % 2])
        return reward


Uint8Array = NDArray[np.uint8]
Uint16Array = NDArray[np.uint16]

_LUMINANCE = (0.2989, 0.587, 0.114)


def preprocess_frames(frames: Uint8Array, out: ImageArray) -> None:
    """Fill `out` (h, w, C) with the maximum of two `frames` (2, H, W), resized by area."""
    height, width, channels = out.shape
    rows, columns = (
        _compute_overlaps(frames.shape[1], height),
        _compute_overlaps(frames.shape[2], width),
    )
    _preprocess_frames(frames, _load_palette(channels), rows, columns, out)


@functools.cache
def _load_palette(channels: int) -> Uint8Array:
    """(C, 256), by palette index. The Atari 2600 ignores the lowest bit of an index."""
    _, _, table = get_bundled_path("assets/atari-colours.txt").read_text().partition("\n")
    rgb = np.frombuffer(bytes.fromhex(table), np.uint8).reshape(-1, 3).repeat(2, axis=0).T
    return np.ascontiguousarray(rgb if channels == 3 else np.rint([_LUMINANCE] @ rgb), np.uint8)


@functools.cache
def _compute_overlaps(input_size: int, output_size: int) -> Uint16Array:
    """(2, output_size, K): the input indices that overlap each output pixel, and the overlaps.

    An input pixel has length `output_size` and an output pixel `input_size`, so all are integers.
    """
    starts = np.arange(output_size)[:, None] * input_size
    input_indices = starts // output_size + np.arange(-(-input_size // output_size) + 1)
    lengths = np.minimum(starts + input_size, (input_indices + 1) * output_size) - np.maximum(
        starts, input_indices * output_size
    )
    overlaps = np.stack([input_indices.clip(max=input_size - 1), lengths.clip(min=0)])
    return np.ascontiguousarray(overlaps[..., overlaps[1].any(axis=0)], np.uint16)


@jit_inline
def _max_pool_frames(frames: Uint8Array, palette: Uint8Array, pooled: Uint8Array) -> None:
    # Most of a frame repeats the row above, which is detected and copied 8 pixels at a time.
    first, second = frames[0].view(np.uint64), frames[1].view(np.uint64)
    pooled_words = pooled.view(np.uint64)
    for y in range(len(pooled)):
        for i in range(pooled_words.shape[1]):
            if y and first[y, i] == first[y - 1, i] and second[y, i] == second[y - 1, i]:
                pooled_words[y, i] = pooled_words[y - 1, i]
            else:
                for x in range(8 * i, 8 * i + 8):
                    pooled[y, x] = max(palette[frames[0, y, x]], palette[frames[1, y, x]])


@jit_inline
def _resize_by_area(
    pooled: Uint8Array, rows: Uint16Array, columns: Uint16Array, out: Uint8Array
) -> None:
    """A separable box filter. Both passes sum contiguous rows, so that they vectorize."""
    height, width = out.shape
    sums = np.zeros((height, pooled.shape[1]), np.uint16)  # at most 255 * H, which fits
    for y in range(height):
        for k in range(rows.shape[2]):
            row, length = rows[0, y, k], rows[1, y, k]
            for x in range(pooled.shape[1]):
                sums[y, x] += np.uint16(pooled[row, x]) * length
    transposed = np.empty((pooled.shape[1], height), np.uint16)
    for x in range(pooled.shape[1]):
        for y in range(height):
            transposed[x, y] = sums[y, x]
    totals, scale = np.empty(height, np.float32), np.float32(1 / pooled.size)
    for x in range(width):
        totals[:] = 0
        for k in range(columns.shape[2]):
            column, weight = columns[0, x, k], np.float32(columns[1, x, k])
            for y in range(height):
                totals[y] += np.float32(transposed[column, y]) * weight
        for y in range(height):
            out[y, x] = np.int32(totals[y] * scale + np.float32(0.5))


@jit_kernel(
    make_array_type(np.uint8, 3),
    make_array_type(np.uint8, 2),
    *[make_array_type(np.uint16, 3)] * 2,
    make_array_type(np.uint8, 3),
)
def _preprocess_frames(
    frames: Uint8Array,
    palette: Uint8Array,
    rows: Uint16Array,
    columns: Uint16Array,
    out: ImageArray,
) -> None:
    pooled = np.empty(frames.shape[1:], np.uint8)
    for channel in range(len(palette)):
        _max_pool_frames(frames, palette[channel], pooled)
        _resize_by_area(pooled, rows, columns, out[:, :, channel])
