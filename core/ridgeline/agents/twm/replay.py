"""Sequence replay with balanced sampling, and the collector that fills it."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.common.distributions import draw_actions
from ridgeline.agents.common.frame_stack import Senses, Sight
from ridgeline.agents.common.replay_buffer import ColumnSpecs, ReplayBuffer
from ridgeline.agents.common.seeding import make_rng
from ridgeline.agents.twm.dynamics import Steps
from ridgeline.agents.twm.settings import TWMSettings
from ridgeline.data.frame_storage import ArrayDict, get_stack_rows
from ridgeline.envs.base import Envs, Episode, Indices

BehaviorPolicy = Callable[[NDArray[Any]], NDArray[Any]]
"""Maps observations (N, S, H, W, C) to action probabilities (N, A)."""


def sample_balanced(
    visit_counts: NDArray[Any], count: int, temperature: float, rng: np.random.Generator
) -> Indices:
    """`count` indices from softmax(-visit_counts / temperature), distinct if there are enough."""
    exponents = (visit_counts.min() - visit_counts).astype(np.float32) / np.float32(temperature)
    weights = np.exp(exponents.clip(min=-60)).astype(np.float64)  # none may underflow to zero
    return rng.choice(len(weights), count, count > len(weights), weights / weights.sum())


class SequenceReplay(ReplayBuffer):
    """Row n has the newest frame of the observation before step n, and the result of that step.

    Row 0 repeats the first observation, as context for row 1. Row `row_count` is the current row:
    it has only a frame, which `set_current_frame` must write whenever `row_count` changes.
    """

    def __init__(
        self, settings: TWMSettings, steps: int, frame_shape: tuple[int, ...], device: torch.device
    ) -> None:
        self.settings, self._discount = settings.replay, settings.discount
        self._stack_size = settings.observation.stack
        specs: ColumnSpecs = {
            "frames": (frame_shape, np.uint8),
            "ages": ((), np.int64),  # the number of earlier rows in the episode
            "actions": ((), np.int64),
            "rewards": ((), np.float32),
            "terminated": ((), np.bool_),
        }
        super().__init__(settings.count_replay_rows(steps) + self._stack_size + 1, specs, device)
        self._visit_counts = np.zeros(self.capacity, np.int32)

    @property
    def first_row(self) -> int:
        """The current row also occupies a slot."""
        return max(0, self.row_count + 1 - self.capacity)

    @property
    def first_training_row(self) -> int:
        """Earlier rows only supply this row's frame stack and context."""
        return max(1, self.row_count - self.settings.capacity)

    def set_current_frame(self, frame: NDArray[Any], episode_step: int) -> None:
        """`episode_step` is the number of earlier rows in the frame's episode."""
        slot = self.row_count % self.capacity
        self.columns["frames"][slot] = torch.from_numpy(frame)
        self.columns["ages"][slot] = episode_step
        self._visit_counts[slot] = 0

    def get_current_frame(self) -> NDArray[Any]:
        return self.columns["frames"][self.row_count % self.capacity].cpu().numpy().copy()

    def complete_row(self, action: int, reward: float, terminated: bool) -> None:
        slot, columns = self.row_count % self.capacity, self.columns
        columns["actions"][slot], columns["rewards"][slot] = action, math.tanh(reward)
        columns["terminated"][slot] = terminated
        self.row_count += 1

    def get_start_rows(self, length: int) -> range:
        """The rows at which a sequence of `length` steps can start."""
        return range(self.first_training_row, self.row_count - length + 1)

    def sample_start_rows(self, rng: np.random.Generator) -> Indices:
        """The start rows of one batch of sequences. Rows sampled less often are more likely."""
        starts = self.get_start_rows(self.settings.length)
        visit_counts = np.roll(self._visit_counts, -starts.start)[: len(starts)]
        batch_size, temperature = self.settings.batch, self.settings.temperature
        rows = starts.start + sample_balanced(visit_counts, batch_size, temperature, rng)
        np.add.at(self._visit_counts, rows % self.capacity, 1)
        return rows

    def get_sequence_rows(self, starts: Tensor, length: int) -> Tensor:
        """(B, T + 2): a context row, the T = `length` rows of each sequence, and the next row."""
        return starts[:, None] + torch.arange(-1, length + 1, device=starts.device)

    def get_stacks(self, rows: Tensor) -> Tensor:
        """The observations (N, S, H, W, C) at the N `rows`, of any shape."""
        rows = rows.flatten()
        lags = torch.arange(self._stack_size - 1, -1, -1, device=rows.device)
        return self.gather("frames", get_stack_rows(rows, self.gather("ages", rows), lags))

    def get_steps(self, rows: Tensor) -> Steps:
        slots, columns = rows % self.capacity, self.columns
        return Steps(
            columns["actions"][slots],
            columns["rewards"][slots],
            discounts=self._discount * ~columns["terminated"][slots],
            dones=columns["ages"][(rows + 1) % self.capacity] == 0,
        )

    def save(self) -> dict[str, Any]:
        slots = np.arange(self.first_row, self.row_count) % self.capacity
        return {"newest": self.row_count, "visits": self._visit_counts[slots]}

    def load(self, saved: dict[str, Any], blocks: Iterable[tuple[int, ArrayDict]]) -> None:
        self.load_rows(blocks)
        self.row_count, visit_counts = saved["newest"], saved["visits"]
        rows = np.arange(self.row_count - len(visit_counts), self.row_count)
        self._visit_counts[rows % self.capacity] = visit_counts


class Collector:
    """Steps one environment, and stores its transitions in replay."""

    def __init__(self, envs: Envs, sight: Sight, replay: SequenceReplay, seed: int) -> None:
        self._envs, self._sight, self._replay, self._seed = envs, sight, replay, seed
        self.step = 0
        self.episode_step = 0
        """The number of replay rows before the current one in its episode."""
        self.get_initial_rows: Callable[[], ArrayDict] | None = None
        """Returns demonstrations with which replay starts."""
        self._action, self._reward = 0, 0.0
        """Of the current row, which covers all repeats of its action."""

    def get_uniform_policy(self, stacks: NDArray[Any]) -> NDArray[Any]:
        action_count = len(self._envs.action_names)
        return np.full((len(stacks), action_count), 1 / action_count)

    def get_noise_index(self, duration: int) -> int:
        """A number that changes every `duration` rows, and with the episode."""
        return self._replay.row_count - self.episode_step % duration

    def collect_step(self, policy: BehaviorPolicy) -> list[Episode]:
        """Take one step, and return the episode if it finished."""
        senses = self._senses
        if senses.deciding[0]:
            rng = make_rng(self._seed, "acting", self.step)
            self._action, self._reward = int(draw_actions(policy(senses.stacks), rng)[0]), 0.0
        outcome = senses.step(np.array([self._action]))
        self.step += 1
        self._reward += float(outcome.rewards[0])
        if senses.deciding[0]:
            self._replay.complete_row(self._action, self._reward, bool(outcome.terminated[0]))
            self.episode_step += 1
            if outcome.ended[0]:
                senses.restart(senses.everyone)
                self.episode_step = 0
            self._replay.set_current_frame(senses.stacks[0, -1], self.episode_step)
        return list(outcome.episodes.values())

    def save(self) -> dict[str, Any] | None:
        if not self.step:
            return None
        frame = self._replay.get_current_frame()
        return {
            "senses": self._senses.save(),
            "replay": self._replay.save(),
            "step": self.step,
            "newest": (frame, self.episode_step, self._action, self._reward),
        }

    def load(self, saved: dict[str, Any] | None, blocks: Iterable[tuple[int, ArrayDict]]) -> None:
        if saved:
            self._senses = Senses(self._envs, self._sight, saved["senses"])
            self.step, frame = saved["step"], self._senses.stacks[0, -1]
            if self._senses.resumed:
                frame, self.episode_step, self._action, self._reward = saved["newest"]
            self._replay.load(saved["replay"], blocks)
            self._replay.set_current_frame(frame, self.episode_step)

    @functools.cached_property
    def _senses(self) -> Senses:
        """Created at the first step, because a run that only clones never starts an episode."""
        senses = Senses(self._envs, self._sight)
        if self.get_initial_rows:
            self._replay.append_rows(self.get_initial_rows())
        self._replay.set_current_frame(senses.stacks[0, -1], episode_step=0)
        self._replay.complete_row(action=0, reward=0.0, terminated=False)
        self.episode_step = 1
        self._replay.set_current_frame(senses.stacks[0, -1], self.episode_step)
        return senses
