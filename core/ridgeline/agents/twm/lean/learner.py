"""The update. It takes tensors of static shapes and never synchronizes, as CUDA graphs need."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.common.optimizer import Losses, sum_losses
from ridgeline.agents.common.returns import compute_discounted_returns
from ridgeline.agents.twm.lean.layers import encode_one_hot
from ridgeline.agents.twm.lean.losses import QBatch, UnrollBatch
from ridgeline.agents.twm.lean.model import LeanModel
from ridgeline.agents.twm.lean.replay import ViewReplay
from ridgeline.agents.twm.losses import Batch

_UNROLL_STEPS = 3
_LR_WARMUP_UPDATES = 200
_DISCOUNT_ANNEALING_FRACTION = 0.4
_INITIAL_LAMBDA, _FINAL_LAMBDA = 0.9, 0.75


class AuxiliaryLoss(Protocol):
    """Additional terms in every update, on their own data."""

    def sample_inputs(self, rng: np.random.Generator) -> tuple[NDArray[Any], ...]: ...

    def compute_losses(self, *inputs: Tensor) -> Losses: ...

    def validate(self) -> dict[str, float]: ...


class Transitions(NamedTuple):
    """Every field begins with the shape of the rows."""

    actions: Tensor
    """One-hot."""
    rewards: Tensor
    """Scaled."""
    terminated: Tensor
    continues: Tensor
    """0 where the next row belongs to another episode."""


def compute_lr_scale(update_count: int, progress: float) -> float:
    """A warm-up, a plateau, and a linear decay over the last 77% of `progress` from 0 to 1."""
    return min(update_count / _LR_WARMUP_UPDATES, 1) * min(max(1.3 * (1 - progress), 0.02), 1)


class LeanLearner:
    def __init__(
        self,
        model: LeanModel,
        replay: ViewReplay,
        compute_losses: Callable[[Batch], Losses],
        loss_weights: dict[str, float],
        steps: int,
    ) -> None:
        self.model, self.networks, self.settings = model, model.networks, model.settings
        self.replay = replay
        self.compute_losses, self._loss_weights = compute_losses, loss_weights
        self.auxiliary: AuxiliaryLoss | None = None
        self._last_step = steps

    def sample_inputs(self, rng: np.random.Generator) -> tuple[NDArray[Any], ...]:
        """The arguments of `update`, sampled on the host."""
        settings, step = self.settings, self.replay.row_count
        progress = (step - settings.prefill) / max(self._last_step - settings.prefill, 1)
        lr = settings.lr * compute_lr_scale(settings.count_updates(step), progress)
        # The horizon 1 / (1 - discount) starts at half of its final value.
        remaining = max(1 - progress / _DISCOUNT_ANNEALING_FRACTION, 0)
        discount = max(1 - (1 - settings.discount) * 2**remaining, 0)
        trace_decay = _INITIAL_LAMBDA + (_FINAL_LAMBDA - _INITIAL_LAMBDA) * progress
        schedule = np.array([lr, discount, trace_decay], np.float32)
        auxiliary_inputs = self.auxiliary.sample_inputs(rng) if self.auxiliary else ()
        return self.replay.sample_sequence_rows(rng), schedule, *auxiliary_inputs

    def update(self, *inputs: Tensor, is_warmup: bool = False) -> Losses:
        """One step on the Q loss and the model's losses. During warm-up, only the clone acts."""
        rows, (lr, discount, trace_decay), *auxiliary_inputs = inputs
        networks, target, cloning = self.networks, self.model.target, self.settings.cloning
        clone_weight = cloning.pull_weight if cloning.trains_actor else 0.0
        self.model.set_score_weights(float(not is_warmup), 1.0 if is_warmup else clone_weight)
        views, steps = self.replay.gather("views", rows), self.get_transitions(rows[:-1])
        length, batch_size = steps.rewards.shape

        def restore_shape(flat: Tensor) -> Tensor:
            return torch.unflatten(flat, 0, (-1, batch_size))

        target_z, _ = target.encoder(views[1:].flatten(0, 1))
        z, cells = networks.encoder(views[:-1].flatten(0, 1))
        unroll = self._unroll_model(z, cells, target_z, steps)
        # The T real latents, then the one-step predictions of the last T - 1 of them.
        features = networks.trunk(torch.cat([z, unroll.z[: len(z) - batch_size]]))
        logits = networks.compute_q_logits(features)

        with torch.no_grad():
            target_features = target.trunk(target_z)
            target_values = target.compute_q_values(target_features)
            values = networks.value_bins.decode(logits[: len(z)])
            # Double Q-learning, except at the last state, which only the target network encodes.
            greedy = networks.select_actions(features.detach()[: len(z)], values)[batch_size:]
            last = target.select_actions(target_features[-batch_size:], target_values[-batch_size:])
            next_values = target_values.gather(1, torch.cat([greedy, last])[:, None])[:, 0]
            returns = compute_q_lambda_returns(
                steps.rewards, discount * steps.continues, restore_shape(next_values), trace_decay
            )
        actions = torch.cat([steps.actions, steps.actions[1:]])
        chosen = (restore_shape(logits) * actions[..., None]).sum(2)
        targets = networks.value_bins.encode(returns)
        q_batch = QBatch(chosen[:length], chosen[length:], targets, steps.continues)
        losses = self.compute_losses(q_batch) | self.compute_losses(unroll)
        if self.auxiliary and auxiliary_inputs:
            losses |= self.auxiliary.compute_losses(*auxiliary_inputs)
        return self.minimize(losses | {"value": values.amax(1).mean()}, "networks", lr)

    def minimize(
        self, losses: Losses, name: str, lr: Tensor, weights: Mapping[str, float] | None = None
    ) -> Losses:
        """Step the optimizer `name`, and return the detached terms. `weights` are overrides."""
        total = sum_losses(losses, {**self._loss_weights, **(weights or {})})
        self.model.optimizers[name].minimize(total, lr)
        if name == "networks":
            self.model.update_target()
        return {term: loss.detach() for term, loss in losses.items()}

    def get_transitions(self, rows: Tensor) -> Transitions:
        replay = self.replay
        return Transitions(
            encode_one_hot(replay.gather("actions", rows), self.networks.action_count),
            self.model.preprocessor.scale_rewards(replay.gather("rewards", rows)),
            replay.gather("terminated", rows).float(),
            (replay.gather("ages", rows + replay.env_count) > 0).float(),
        )

    def _unroll_model(
        self, z: Tensor, cells: Tensor, target_z: Tensor, steps: Transitions
    ) -> UnrollBatch:
        """Every real z (T * B, D) starts an unroll, which stops at the end of its sequence."""
        networks, (length, batch_size) = self.networks, steps.rewards.shape
        actions, rewards, terminated, continues = (field.flatten(0, 1) for field in steps)
        targets = (target_z, networks.reward_bins.encode(rewards), terminated, continues)
        by_depth, mask = [], torch.ones_like(continues)
        for start in range(0, min(_UNROLL_STEPS, length) * batch_size, batch_size):
            z, *outcome_logits = networks.dynamics(z[: len(mask)], actions[start:])
            by_depth.append((z, *outcome_logits, *(field[start:] for field in targets), mask))
            mask = (mask * continues[start:])[:-batch_size]
        z, reward_logits, termination_logits, *rest = map(torch.cat, zip(*by_depth, strict=True))
        cell_logits = networks.cell_reward(cells, actions)
        return UnrollBatch(z, reward_logits, termination_logits, cell_logits, *rest)


def compute_q_lambda_returns(
    rewards: Tensor, discounts: Tensor, next_values: Tensor, trace_decay: Tensor
) -> Tensor:
    """Peng's Q(lambda): G[t] = r[t] + discounts[t] * ((1 - lambda) V[t + 1] + lambda G[t + 1]).

    All but `trace_decay` (lambda) are (T, B), and G[T] = V[T].
    """
    partial_returns = rewards + discounts * (1 - trace_decay) * next_values
    carried = (discounts * trace_decay).unbind()
    return torch.stack(
        compute_discounted_returns(partial_returns.unbind(), carried, next_values[-1])
    )
