"""The batches of a `lean` update, which all pass through `TWM.compute_losses`."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ridgeline.agents.common.optimizer import Losses


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """(...), from `logits` and target probabilities (..., K)."""
    return -(targets * logits.log_softmax(-1)).sum(-1)


class QBatch(NamedTuple):
    logits: Tensor
    """(T, B, K): of the actions that were taken."""
    predicted_logits: Tensor
    """(T - 1, B, K): the same for steps 1 to T - 1, from z predicted one step earlier."""
    targets: Tensor
    """(T, B, K): two-hot lambda-returns."""
    continues: Tensor
    """(T, B): 0 where the next step belongs to another episode."""

    def compute_losses(self, model: object) -> Losses:
        logits, predicted_logits, targets, continues = self
        predicted = compute_cross_entropy(predicted_logits, targets[1:]) * continues[:-1]
        return {
            "q_loss": compute_cross_entropy(logits, targets).mean(),
            "predicted_q_loss": predicted.sum() / continues.numel(),
        }


class UnrollBatch(NamedTuple):
    """M predictions: those one step after every real z, then two steps after, and so on."""

    z: Tensor  # (M, D)
    reward_logits: Tensor  # (M, K)
    termination_logits: Tensor  # (M,)
    cell_reward_logits: Tensor
    """(T * B, K): for the one-step predictions only."""
    target_z: Tensor  # (M, D)
    target_rewards: Tensor  # (M, K) two-hot
    terminated: Tensor  # (M,)
    continues: Tensor
    """(M,): 0 where `target_z` belongs to another episode."""
    mask: Tensor
    """(M,): 0 where the unroll had already left its episode."""

    def compute_losses(self, model: object) -> Losses:
        latent_errors = F.mse_loss(self.z, self.target_z, reduction="none").mean(1)
        reward_errors = compute_cross_entropy(self.reward_logits, self.target_rewards)
        cell_targets = self.target_rewards[: len(self.cell_reward_logits)]
        return {
            "latent_loss": (latent_errors * self.continues * self.mask).mean(),
            "reward_loss": (reward_errors * self.mask).mean(),
            "cell_reward_loss": compute_cross_entropy(self.cell_reward_logits, cell_targets).mean(),
            "discount_loss": F.binary_cross_entropy_with_logits(
                self.termination_logits, self.terminated, self.mask
            ),
        }
