"""Uniform sampling of n-step transitions from interleaved environments.

B batch, N environments, S stacked observations. Step t of the run is row t and belongs to
environment t mod N, so an environment's consecutive steps are N rows apart.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ridgeline.agents.common.replay_buffer import ColumnSpecs, ReplayBuffer
from ridgeline.agents.common.returns import compute_n_step_returns
from ridgeline.data.frame_storage import get_stack_rows
from ridgeline.envs.base import Indices


class Transitions(NamedTuple):
    stacks: NDArray[Any]  # (B, S, ...)
    actions: NDArray[np.int64]
    returns: NDArray[np.float32]
    """The discounted sum of up to n rewards."""
    discounts: NDArray[np.float32]
    """The weight of the value of `next_stacks`; 0 if the episode terminated."""
    next_stacks: NDArray[Any]
    """(B, S, ...): the observations after those rewards."""


class TransitionReplay(ReplayBuffer):
    """Each row has one frame, the action taken on it, and the result."""

    def __init__(self, capacity: int, env_count: int, example_stack: NDArray[Any]) -> None:
        """`example_stack` (S, ...) gives the shape and dtype of observations."""
        specs: ColumnSpecs = {
            "seen": (example_stack.shape[1:], example_stack.dtype),  # the newest frame
            "first": ((), np.bool_),  # whether it starts an episode
            "action": ((), np.int64),
            "reward": ((), np.float32),
            "terminated": ((), np.bool_),
        }
        super().__init__(capacity, specs, torch.device("cpu"))
        self._env_count, self._stack_size = env_count, len(example_stack)

    def sample_transitions(
        self, batch_size: int, n_step: int, discount: float, rng: np.random.Generator
    ) -> Transitions:
        """Up to `batch_size` transitions, sampled uniformly."""
        return self.get_transitions(self._sample_rows(batch_size, n_step, rng), n_step, discount)

    def sample_stacks(self, batch_size: int, rng: np.random.Generator) -> NDArray[Any]:
        return self._get_stacks(self._sample_rows(batch_size, 0, rng))

    def compute_reward_scale(self) -> float:
        """The mean magnitude of the nonzero rewards; 1 if there are none."""
        magnitudes = np.abs(self.gather_array("reward", np.arange(self.first_row, self.row_count)))
        return float(magnitudes[magnitudes > 0].mean()) if magnitudes.any() else 1.0

    def get_transitions(self, starts: Indices, n_step: int, discount: float) -> Transitions:
        """The transitions from rows `starts`, except those that end a truncated episode.

        The observation after such a step is not stored, so earlier steps bootstrap from its own.
        """
        rows = starts[:, None] + self._env_count * np.arange(n_step)  # (B, n)
        terminated = self.gather_array("terminated", rows)
        truncated = self.gather_array("first", rows + self._env_count) & ~terminated
        returns, discounts, step_counts = compute_n_step_returns(
            self.gather_array("reward", rows), terminated, truncated, discount
        )
        is_valid = step_counts > 0
        return Transitions(
            self._get_stacks(starts[is_valid]),
            self.gather_array("action", starts[is_valid]),
            returns[is_valid],
            discounts[is_valid],
            self._get_stacks((starts + step_counts * self._env_count)[is_valid]),
        )

    def _sample_rows(self, count: int, n_step: int, rng: np.random.Generator) -> Indices:
        """Rows whose frame stack is still stored, and whose next `n_step` steps exist."""
        stack_span = (self._stack_size - 1) * self._env_count
        oldest = max(0, self.row_count - self.capacity + stack_span)
        return rng.integers(oldest, self.row_count - n_step * self._env_count, count)

    def _get_stacks(self, rows: Indices) -> NDArray[Any]:
        lags = np.arange(self._stack_size)
        is_first = self.gather_array("first", rows[:, None] - self._env_count * lags[:-1])
        episode_steps = (is_first.cumsum(axis=1) == 0).sum(axis=1)  # at most S - 1
        stack_rows = get_stack_rows(rows, episode_steps, lags[::-1], self._env_count)
        return self.gather_array("seen", stack_rows)
