"""One A3C worker: copy the shared weights, collect a rollout, apply its gradient.

T steps, N environments, A actions.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.a3c.curiosity import IntrinsicReward
from ridgeline.agents.a3c.network import Architecture, Network
from ridgeline.agents.a3c.settings import A3CSettings
from ridgeline.agents.base import WorkerConnection
from ridgeline.agents.common.distributions import draw_actions
from ridgeline.agents.common.frame_stack import Senses, Sight
from ridgeline.agents.common.optimizer import Losses, SharedAdam, sum_losses
from ridgeline.agents.common.returns import compute_discounted_returns
from ridgeline.envs.base import Episode, Indices
from ridgeline.envs.factory import make_envs
from ridgeline.settings.schema import EnvSettings

Floats = NDArray[np.float32]

MAX_PENDING_REQUESTS = 3
"""Requests queued for a remote worker, so that it never idles."""

_TARGET_RETURN = 10.0
_SAVE_MESSAGE = "save"


class RewardScaler:
    """The running mean absolute reward of all workers."""

    def __init__(self, discount: float, worker_count: int) -> None:
        self.totals = torch.zeros(worker_count, 2, dtype=torch.float64)
        """Each worker's sum and count of absolute rewards."""
        self._horizon = 1 / max(1 - discount, 1e-3)

    def add_rewards(self, rewards: Floats, worker_index: int) -> None:
        self.totals.numpy()[worker_index] += np.abs(rewards).sum(), rewards.size

    @property
    def divisor(self) -> float:
        """max(1, mean |r| / (10 (1 - discount))): keeps the value loss from dominating."""
        total, count = self.totals.numpy().sum(axis=0)
        return max(1.0, float(total / max(count, 1)) * self._horizon / _TARGET_RETURN)


class SharedState(NamedTuple):
    """The configuration and the tensors that all workers of a run share."""

    settings: A3CSettings
    env: EnvSettings
    seed: int
    sight: Sight
    architecture: Architecture
    dtype: torch.dtype
    optimizer: SharedAdam
    reward_scaler: RewardScaler
    reward_clip: float
    intrinsic_rewards: tuple[IntrinsicReward, ...]

    def share_memory(self) -> None:
        self.optimizer.share_memory()
        self.reward_scaler.totals.share_memory_()
        if self.sight.normalizer:
            self.sight.normalizer.share_memory()
        for intrinsic in self.intrinsic_rewards:
            intrinsic.optimizer.share_memory()


class RolloutRequest(NamedTuple):
    step_count: int
    """At most the worker's `rollout_size`."""
    lr: float


class RolloutResult(NamedTuple):
    step_count: int
    episodes: list[Episode]
    metrics: dict[str, float]


class Rollout(NamedTuple):
    actions: Indices  # (T, N)
    rewards: Floats  # (T, N)
    dones: NDArray[np.bool_]  # (T, N)
    truncation_values: Floats
    """(T, N): the value of the final observation where an episode was truncated, else 0."""
    outputs: Tensor
    """(T, N, A + 1): logits and values."""
    last_values: Floats
    """(N,): the values of the observations after the last step."""


class RolloutBatch(NamedTuple):
    """The input of `A3C.compute_losses`. Gradients flow through `logits` and `values`."""

    logits: Tensor  # (T, N, A)
    values: Tensor  # (T, N)
    actions: Tensor  # (T, N)
    returns: Tensor
    """(T, N): n-step returns of the scaled rewards."""


def compute_returns(rollout: Rollout, rewards: Floats, discount: float) -> Floats:
    """The n-step returns (T, N) of `rewards`, bootstrapped at truncations and the rollout's end."""
    rewards = rewards + discount * rollout.truncation_values
    discounts = np.float32(discount) * ~rollout.dones
    return np.array(compute_discounted_returns([*rewards], [*discounts], rollout.last_values))


class Worker:
    def __init__(
        self,
        shared: SharedState,
        index: int,
        saved: dict[str, Any] | None,
        compute_losses: Callable[[RolloutBatch], Losses],
        loss_weights: dict[str, float],
    ) -> None:
        self._shared, self._index, settings = shared, index, shared.settings
        self._compute_losses, self._loss_weights = compute_losses, loss_weights
        bit_generator = np.random.PCG64([shared.seed, index])
        self._rng = np.random.Generator(bit_generator)
        if saved:
            bit_generator.state = saved["generator"]
        # From a jumped copy, so that a resumed generator continues exactly.
        env_seed = int(np.random.default_rng(bit_generator.jumped()).integers(2**31))
        self._envs = make_envs(shared.env, settings.envs, env_seed, training=True, worker=index)
        if shared.sight.normalizer:
            shared.sight.normalizer.worker_index = index
        self._senses = Senses(self._envs, shared.sight, saved["senses"] if saved else None)
        env_count = self._envs.count
        self._network = Network(shared.architecture, shared.dtype, settings.rollout, env_count)
        self.rollout_size = settings.rollout * env_count
        """Environment steps in a full rollout."""

    def run_rollout(self, request: RolloutRequest) -> RolloutResult:
        self._network.copy_weights(self._shared.optimizer.flat_weights)
        length, remainder = divmod(request.step_count, self._envs.count)
        episodes: list[Episode] = []
        metrics = {}
        if length:
            metrics = self._update(self._collect_rollout(length, episodes), request.lr)
        if remainder:
            self._step_first_envs(remainder, episodes)
        return RolloutResult(request.step_count, episodes, metrics)

    def serve_requests(self, connection: WorkerConnection) -> None:
        """Answer a `RemoteWorker` until the process is terminated."""
        connection.send(self.rollout_size)
        while True:
            message = connection.recv()
            connection.send(self.save() if message == _SAVE_MESSAGE else self.run_rollout(message))

    def save(self) -> dict[str, Any]:
        return {"generator": self._rng.bit_generator.state, "senses": self._senses.save()}

    def close(self) -> None:
        self._envs.close()

    def _collect_rollout(self, length: int, episodes: list[Episode]) -> Rollout:
        """Take `length` steps in each environment, and append finished episodes to `episodes`."""
        senses, network = self._senses, self._network
        shape = (length, self._envs.count)
        outputs, actions, dones = [], np.empty(shape, np.int64), np.empty(shape, np.bool_)
        rewards, truncation_values = np.empty(shape, np.float32), np.zeros(shape, np.float32)
        for t in range(length):
            outputs.append(network.forward(senses.stacks, t))  # (N, A + 1)
            actions[t] = self._sample_actions(outputs[t])
            for intrinsic in self._shared.intrinsic_rewards:
                intrinsic.before_step(self._envs)
            outcome = senses.step(actions[t])
            for intrinsic in self._shared.intrinsic_rewards:
                intrinsic.after_step(self._envs)
            rewards[t], dones[t] = outcome.rewards, outcome.ended
            if (truncated := outcome.truncated & ~outcome.terminated).any():
                final_outputs = network.forward(senses.stacks[truncated])
                truncation_values[t, truncated] = final_outputs[:, -1].numpy()
            episodes += outcome.episodes.values()
            senses.restart(np.flatnonzero(dones[t]))
        values = network.forward(senses.stacks)[:, -1].numpy()
        return Rollout(actions, rewards, dones, truncation_values, torch.stack(outputs), values)

    def _update(self, rollout: Rollout, lr: float) -> dict[str, float]:
        shared, metrics = self._shared, dict[str, float]()
        rewards = rollout.rewards.clip(-shared.reward_clip, shared.reward_clip)
        for intrinsic in shared.intrinsic_rewards:
            bonuses, intrinsic_metrics = intrinsic.update(rollout.actions, self._index, lr)
            rewards += bonuses
            metrics |= intrinsic_metrics | {intrinsic.name: float(bonuses.mean())}
        shared.reward_scaler.add_rewards(rewards, self._index)
        divisor = shared.reward_scaler.divisor
        returns = compute_returns(rollout, rewards / divisor, shared.settings.discount)

        # Autograd differentiates the losses with respect to the outputs, and `backward` continues.
        outputs = rollout.outputs.requires_grad_()
        actions, targets = torch.from_numpy(rollout.actions), torch.from_numpy(returns)
        batch = RolloutBatch(outputs[..., :-1], outputs[..., -1], actions, targets)
        losses = self._compute_losses(batch)
        (output_grad,) = torch.autograd.grad(sum_losses(losses, self._loss_weights), outputs)
        norm = shared.optimizer.apply_gradient(self._network.backward(output_grad), self._index, lr)

        metrics["advantage"] = (targets - batch.values.detach()).mean().item() * divisor
        metrics |= {name: loss.item() for name, loss in losses.items()}
        return metrics | {"gradient_norm": norm}

    def _step_first_envs(self, env_count: int, episodes: list[Episode]) -> None:
        """Take the budget's last steps, which are fewer than the environments. No update."""
        indices = np.arange(env_count)
        actions = self._sample_actions(self._network.forward(self._senses.stacks[indices]))
        outcome = self._senses.step(actions, indices)
        episodes += outcome.episodes.values()
        self._senses.restart(indices[outcome.ended])

    def _sample_actions(self, outputs: Tensor) -> Indices:
        return draw_actions(outputs[:, :-1].softmax(-1).numpy(), self._rng)


class RemoteWorker:
    """A proxy of a worker in another process. Steps are assigned, so the budget is met exactly."""

    def __init__(self, connection: WorkerConnection, saved: dict[str, Any] | None) -> None:
        self._connection, self._saved = connection, saved
        self._rollout_size = 0
        """0 until the process has started."""
        self._pending_step_counts: deque[int] = deque()

    @property
    def pending_step_count(self) -> int:
        return sum(self._pending_step_counts)

    def assign_steps(self, unassigned: int, lr: float) -> int:
        """Request rollouts out of `unassigned` steps, and return the number that remain."""
        if not self._rollout_size and self._connection.poll():
            self._rollout_size = self._connection.recv()
        while len(self._pending_step_counts) < MAX_PENDING_REQUESTS and (
            step_count := min(unassigned, self._rollout_size)
        ):
            self._connection.send(RolloutRequest(step_count, lr))
            self._pending_step_counts.append(step_count)
            unassigned -= step_count
        return unassigned

    def receive_results(self, *, block: bool) -> list[RolloutResult]:
        results = []
        while self._pending_step_counts and (block or self._connection.poll()):
            results.append(self._connection.recv())
            self._pending_step_counts.popleft()
        return results

    def save(self) -> dict[str, Any] | None:
        """The worker's state, or its last saved state if requests are pending."""
        if self._rollout_size and not self._pending_step_counts:
            self._connection.send(_SAVE_MESSAGE)
            self._saved = self._connection.recv()
        return self._saved
