"""The Q-learning update. B batch, S stacked observations, A actions."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.common.optimizer import Adam, Losses, sum_losses
from ridgeline.agents.dqn.network import QNetwork
from ridgeline.agents.dqn.replay import Transitions
from ridgeline.agents.dqn.settings import DQNSettings

MAX_GRAD_NORM = 10.0


class QBatch(NamedTuple):
    """The input of `DQN.compute_losses`. Gradients flow through `q_values`."""

    q_values: Tensor  # (B, A)
    actions: Tensor  # (B,)
    targets: Tensor
    """(B,): the n-step double-Q targets of `actions`, with advantage learning."""
    stacks: Tensor  # (B, S, ...)


class Learner:
    """Trains the online network, and updates the target network and the moving average."""

    def __init__(
        self,
        settings: DQNSettings,
        average: QNetwork,
        compute_losses: Callable[[QBatch], Losses],
        loss_weights: dict[str, float],
    ) -> None:
        self.update_count = 0
        self.online, self._target = copy.deepcopy(average), copy.deepcopy(average)
        self.average, self._settings = average, settings
        self._compute_losses, self._loss_weights = compute_losses, loss_weights
        self._optimizer = Adam(self.online.parameters(), MAX_GRAD_NORM)

    def calibrate_encoders(self, stacks: NDArray[Any]) -> None:
        for network in (self.online, self._target, self.average):
            network.reader.calibrate(self._to_tensor(stacks))

    def update(self, transitions: Transitions, lr: float) -> dict[str, float]:
        stacks, actions, returns, discounts, next_stacks = map(self._to_tensor, transitions)
        q_values = self.online(stacks)  # (B, A)
        with torch.no_grad():
            # Double Q-learning: the online network selects the action that the target evaluates.
            next_actions = self.online(next_stacks).argmax(dim=1, keepdim=True)
            next_values = self._target(next_stacks).gather(1, next_actions).squeeze(1)
            targets = returns / self.average.reward_scale + discounts * next_values
            # Advantage learning (Bellemare et al. 2016) widens the action gap and preserves the
            # greedy action, which makes the policy more consistent and easier to clone.
            gaps = q_values.amax(dim=1) - q_values.gather(1, actions[:, None]).squeeze(1)
            targets -= self._settings.gap * gaps
        losses = self._compute_losses(QBatch(q_values, actions, targets, stacks))
        self._optimizer.minimize(sum_losses(losses, self._loss_weights), lr)
        self.update_count += 1
        if self.update_count % self._settings.target_every == 0:
            self._update_target_and_average()
        return {name: loss.item() for name, loss in losses.items()} if len(actions) else {}

    def save(self) -> dict[str, Any]:
        return {
            "updates": self.update_count,
            "online": dict(self.online.state_dict()),
            "target": dict(self._target.state_dict()),
            "adam": self._optimizer.save(),
        }

    def load(self, saved: dict[str, Any]) -> None:
        self.update_count = saved["updates"]
        self.online.load_state_dict(saved["online"])
        self._target.load_state_dict(saved["target"])
        self._optimizer.load(saved["adam"])

    @torch.no_grad()
    def _update_target_and_average(self) -> None:
        self._target.load_state_dict(self.online.state_dict())
        copy_count = self.update_count // self._settings.target_every
        # Early in training, the average spans only the last tenth of the updates.
        decay = min(self._settings.averaging, max(0.0, 1 - 10 / copy_count))
        for mean, weight in zip(self.average.parameters(), self.online.parameters(), strict=True):
            mean.lerp_(weight, 1 - decay)

    def _to_tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.online.device)
