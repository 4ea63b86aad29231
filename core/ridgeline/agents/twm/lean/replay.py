"""Replay of interleaved environments, its collector, and epsilon-greedy exploration."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.common.distributions import draw_actions
from ridgeline.agents.common.frame_stack import Senses, Sight
from ridgeline.agents.common.replay_buffer import ColumnSpecs, ReplayBuffer
from ridgeline.agents.common.seeding import make_rng
from ridgeline.agents.twm.lean.model import LeanModel
from ridgeline.agents.twm.lean.settings import FRAME_SIZE, STACK_SIZE, VIEW_SHAPE
from ridgeline.agents.twm.replay import BehaviorPolicy
from ridgeline.agents.twm.settings import TWMSettings
from ridgeline.data.frame_storage import ArrayDict
from ridgeline.envs.base import Envs, Episode, Indices

_STEP_COLUMNS: ColumnSpecs = {
    "ages": ((), np.int64),  # the number of earlier steps in the episode
    "actions": ((), np.int64),
    "rewards": ((), np.float32),  # raw
    "terminated": ((), np.bool_),
}
_RECENCY_EXPONENT = 0.8
_INITIAL_EPSILON = 0.5
_EPSILON_DECAY_STEPS = 12_000
_MEAN_RANDOM_DURATION = 2
"""Steps for which an exploratory action lasts."""


class ViewReplay(ReplayBuffer):
    """Row n has the view before step n and that step's result. Its successor is row n + E."""

    def __init__(self, settings: TWMSettings, steps: int, device: torch.device) -> None:
        self.settings, self.env_count = settings.replay, settings.lean.envs
        specs: ColumnSpecs = {"views": (VIEW_SHAPE, np.int8), **_STEP_COLUMNS}
        super().__init__(max(settings.count_replay_rows(steps), 1), specs, device)
        self.released_row_count = settings.prefill - self.env_count
        """Later rows are not sampled until their fresh losses have been measured."""

    @property
    def first_training_row(self) -> int:
        return self.first_row

    def get_stacks(self, rows: Tensor) -> Tensor:
        """The networks' inputs at `rows`."""
        return self.gather("views", rows)

    def sample_sequence_rows(self, rng: np.random.Generator) -> Indices:
        """(T + 1, B): sequences of T transitions. Recent rows are more likely."""
        offsets = self.env_count * np.arange(self.settings.length + 1)
        start_count = self.released_row_count - offsets[-2] - self.first_row
        fractions = rng.random(self.settings.batch) ** _RECENCY_EXPONENT
        rows: Indices = offsets[:, None] + self.first_row + (fractions * start_count).astype(int)
        return rows


class PrefillBuffer(ReplayBuffer):
    """Holds frames in place of views, until the preprocessor has been fitted on them."""

    def __init__(self, settings: TWMSettings, device: torch.device) -> None:
        specs: ColumnSpecs = {"frames": ((FRAME_SIZE, FRAME_SIZE, 3), np.uint8), **_STEP_COLUMNS}
        super().__init__(settings.prefill, specs, device)
        self.env_count = settings.lean.envs

    def get_stacks(self, rows: Tensor) -> Tensor:
        lags = torch.arange(STACK_SIZE - 1, -1, -1, device=self.device)
        lags = torch.minimum(lags, self.gather("ages", rows)[:, None])
        return self.gather("frames", rows[:, None] - self.env_count * lags)


class LeanCollector:
    """Steps E environments. Step n is taken in environment n mod E."""

    def __init__(
        self, envs: Envs, sight: Sight, model: LeanModel, replay: ViewReplay, steps: int, seed: int
    ) -> None:
        self._envs, self._sight, self._model, self._replay = envs, sight, model, replay
        self._last_step, self._seed = steps, seed
        self.prefill_buffer = PrefillBuffer(model.settings, model.device)
        self.step = 0
        self._ages = np.zeros(envs.count, np.int64)
        self._beliefs = np.stack([model.initial_state] * envs.count)

    @property
    def next_env_indices(self) -> Indices:
        """All environments, unless the end of the prefill or of the budget splits a round."""
        prefill, first = self._model.settings.prefill, self.step % self._envs.count
        stop = min(prefill, self._last_step) if self.step < prefill else self._last_step
        return np.arange(first, min(self._envs.count, first + stop - self.step))

    def get_noise_index(self, duration: int) -> int:
        """A number that changes every `duration` steps of each environment."""
        return self.step // (self._envs.count * duration)

    def collect_step(self, policy: BehaviorPolicy) -> list[Episode]:
        """Step the next environments. `policy` takes views, so play is random until they exist."""
        senses, indices = self._senses, self.next_env_indices
        rng, stacks = make_rng(self._seed, "acting", self.step), senses.stacks[indices]
        buffer: ReplayBuffer
        if self._model.preprocessor.is_fitted:
            buffer, rows = (
                self._replay,
                {"views": self._observe(stacks, indices, self._ages[indices])},
            )
            actions = draw_actions(policy(rows["views"]), rng)
        else:
            buffer, rows = self.prefill_buffer, {"frames": stacks[:, -1]}
            actions = rng.integers(len(self._envs.action_names), size=len(indices))
        outcome = senses.step(actions, indices)
        rows |= {"ages": self._ages[indices], "actions": actions}
        buffer.append_rows(rows | {"rewards": outcome.rewards, "terminated": outcome.terminated})
        self.step += len(indices)
        self._ages[indices] = (self._ages[indices] + 1) * ~outcome.ended
        senses.restart(indices[outcome.ended])
        return list(outcome.episodes.values())

    def convert_prefill(self) -> None:
        """Move the prefill into replay, once the preprocessor is fitted."""
        buffer, env_count = self.prefill_buffer, self._envs.count
        for start in range(0, buffer.row_count, env_count):
            stop = min(start + env_count, buffer.row_count)
            stacks = buffer.get_stacks(torch.arange(start, stop, device=buffer.device))
            rows = buffer.read_rows(start, stop)
            views = self._observe(stacks.cpu().numpy(), np.arange(stop - start), rows["ages"])
            self._replay.append_rows(rows | {"views": views})
        self.prefill_buffer = PrefillBuffer(self._model.settings, buffer.device)

    def save(self) -> dict[str, Any] | None:
        if not self.step:
            return None
        return {
            "senses": self._senses.save(),
            "step": self.step,
            "ages": self._ages.copy(),
            "beliefs": self._beliefs.copy(),
            "prefill": self.prefill_buffer.read_rows(0, self.prefill_buffer.row_count),
            "released_row_count": self._replay.released_row_count,
        }

    def load(self, saved: dict[str, Any] | None, blocks: Iterable[tuple[int, ArrayDict]]) -> None:
        if saved:
            self._senses = Senses(self._envs, self._sight, saved["senses"])
            self.step, self._beliefs = saved["step"], saved["beliefs"].copy()
            self._ages = saved["ages"] * self._senses.resumed
            self.prefill_buffer.append_rows(saved["prefill"])
            self._replay.load_rows(blocks)
            self._replay.released_row_count = saved["released_row_count"]

    @functools.cached_property
    def _senses(self) -> Senses:
        return Senses(self._envs, self._sight)

    def _observe(self, stacks: NDArray[Any], env_indices: Indices, ages: Indices) -> NDArray[Any]:
        self._beliefs[env_indices[ages == 0]] = self._model.initial_state
        views, beliefs = self._model.observe_stacks(stacks, self._beliefs[env_indices])
        self._beliefs[env_indices] = beliefs
        return views


class RepeatedEpsilonGreedy:
    """An `ExplorationPolicy` whose random actions last for a geometric number of steps."""

    def __init__(
        self, model: LeanModel, collector: LeanCollector, is_pretrained: bool, steps: int, seed: int
    ) -> None:
        self._model, self._collector, self._last_step, self._seed = model, collector, steps, seed
        self._initial_epsilon = 0.0 if is_pretrained else _INITIAL_EPSILON
        self._random_actions = np.full(model.settings.lean.envs, -1)
        """By environment; -1 where the policy acts."""

    def __call__(self, views: NDArray[Any]) -> NDArray[Any]:
        probabilities = self._model.target.compute_probabilities(views)
        (count, action_count), indices = probabilities.shape, self._collector.next_env_indices
        rng = make_rng(self._seed, "exploration", self._collector.step)
        actions = self._random_actions[indices]
        starts = (actions < 0) & (rng.random(count) < self._epsilon / _MEAN_RANDOM_DURATION)
        actions = np.where(starts, rng.integers(action_count, size=count), actions)
        probabilities[actions >= 0] = np.eye(action_count)[actions[actions >= 0]]
        ends = rng.random(count) < 1 / _MEAN_RANDOM_DURATION
        self._random_actions[indices] = np.where(ends, -1, actions)
        return probabilities

    def get_metrics(self) -> dict[str, float]:
        return {"epsilon": self._epsilon}

    def save(self) -> dict[str, Any]:
        return {"random_actions": self._random_actions.copy()}

    def load(self, saved: dict[str, Any]) -> None:
        self._random_actions[:] = saved["random_actions"]

    @property
    def _epsilon(self) -> float:
        settings, step = self._model.settings, self._collector.step
        early = self._initial_epsilon * (1 - max(step - settings.prefill, 0) / _EPSILON_DECAY_STEPS)
        return max(early, settings.lean.epsilon * (1.3 - step / self._last_step))
