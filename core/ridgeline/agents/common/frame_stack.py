"""Frame stacking and action repeat on a batch of environments.

N environments, S stacked observations.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ridgeline.agents.common.distributions import Categorical, Distribution
from ridgeline.agents.common.normalizer import Normalizer
from ridgeline.envs.base import Envs, Indices, Normalize, Outcome, View


class Sight(NamedTuple):
    """An agent's observation preprocessing."""

    view: View
    stack: int = 1
    """Size of the frame stack."""
    hold: int = 1
    """Action repeat, which is also the number of steps between stacked frames."""
    normalizer: Normalizer | None = None
    """Of vector observations. `make_agent` adds one if the agent has none."""


class Senses:
    """A frame stack wrapper: keeps the last S observations of each environment, oldest first.

    At the start of an episode, its first observation fills the stack.
    """

    def __init__(self, envs: Envs, sight: Sight, saved: dict[str, Any] | None = None) -> None:
        """Reset every environment, or resume from `saved` if the environments support that."""
        self.envs = envs
        self.sight = sight
        self._normalize: Normalize | None = None
        if normalizer := sight.normalizer:
            normalizer.configure_features(envs.min_feature_stds)
            is_updated = envs.is_training
            self._normalize = (
                normalizer.update_and_normalize if is_updated else normalizer.normalize
            )
        self.everyone: Indices = np.arange(envs.count)
        """The indices of all environments."""
        self.resumed = saved is not None and saved["envs"] is not None
        """Whether the episodes that were in progress at `save` were restored."""
        self.stacks: NDArray[Any]  # (N, S, ...)
        space = envs.action_space
        self._last_actions = np.zeros((envs.count, *(space.shape or ())), space.dtype)
        self._repeat_counts: Indices = np.zeros(envs.count, np.int64)
        if saved and self.resumed:
            envs.load(saved["envs"])
            self.stacks = saved["stacks"].copy()
            self._last_actions[:], self._repeat_counts[:] = saved["held"], saved["held_for"]
        else:
            self.stacks = self._reset_envs(self.everyone).repeat(sight.stack, axis=1)

    @property
    def deciding(self) -> NDArray[np.bool_]:
        """(N,): whether each environment takes a new action next, rather than repeating one."""
        needs_action: NDArray[np.bool_] = self._repeat_counts == 0
        return needs_action

    def choose(
        self, policy: Distribution | NDArray[Any], generator: np.random.Generator, which: Indices
    ) -> NDArray[Any]:
        """The next actions in environments `which`: repeated, or else sampled from `policy`.

        `policy` is an action distribution, or the probabilities of discrete actions.
        """
        distribution = Categorical(policy) if isinstance(policy, np.ndarray) else policy
        actions, is_repeating = distribution.sample(generator), ~self.deciding[which]
        actions[is_repeating] = self._last_actions[which[is_repeating]]
        return actions

    def step(self, actions: NDArray[Any], which: Indices | None = None) -> Outcome:
        """Step environments `which`, or all. A finished episode's stack stays until `restart`."""
        indices = self.everyone if which is None else which
        outcome = self.envs.step(actions, indices)
        stacks = self._observe(indices)
        if self.sight.stack > 1:
            previous = self.stacks if which is None else self.stacks[which]
            stacks = np.concatenate([previous[:, 1:], stacks], axis=1)
            is_repeating = ~self.deciding[indices]  # these replace only their newest frame
            stacks[is_repeating, :-1] = previous[is_repeating, :-1]
        self._last_actions[indices] = actions
        repeat_counts = (self._repeat_counts[indices] + 1) % self.sight.hold
        self._repeat_counts[indices] = repeat_counts * ~outcome.ended
        if which is None:
            self.stacks = stacks
        else:
            self.stacks[which] = stacks
        return outcome

    def restart(self, which: Indices) -> None:
        """Reset environments `which` and their stacks."""
        if len(which):
            self.stacks[which] = self._reset_envs(which)

    def save(self) -> dict[str, Any]:
        return {
            "envs": self.envs.save(),
            "stacks": self.stacks.copy(),
            "held": self._last_actions.copy(),
            "held_for": self._repeat_counts.copy(),
        }

    def _reset_envs(self, indices: Indices) -> NDArray[Any]:
        self.envs.reset(indices)
        return self._observe(indices)

    def _observe(self, indices: Indices) -> NDArray[Any]:
        return self.envs.observe_normalized(self.sight.view, indices, self._normalize)[:, None]
