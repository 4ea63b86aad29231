"""The `lean` model's losses on transitions that replay has not yet released for training."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ridgeline.agents.twm.fresh_losses import CONSTANT_PREDICTOR_ROWS, FreshLossMonitor
from ridgeline.agents.twm.lean.learner import LeanLearner
from ridgeline.agents.twm.lean.losses import compute_cross_entropy
from ridgeline.agents.twm.lean.settings import FRESH_BATCH_SIZE

_CALIBRATION_DECAY = 0.99
"""Per measurement."""


class LeanLossMonitor(FreshLossMonitor):
    """Measures every transition, and calibrates the reward prediction on earlier measurements.

    Both reward heads are overconfident on new states. The prediction is proportional to
    c * (p / c)^a * (q / c)^b, where c is the constant's distribution and p and q are the heads'.
    """

    def __init__(self, learner: LeanLearner) -> None:
        super().__init__()
        self._learner, self._replay = learner, learner.replay
        exponents = torch.linspace(0, 1, 11, device=learner.model.device)
        self._candidates = torch.cartesian_prod(exponents, exponents)
        """The pairs (a, b)."""
        self._candidate_losses = torch.zeros_like(self._candidates[:, 0])

    def save(self) -> dict[str, Any]:
        return super().save() | {"candidate_losses": self._candidate_losses.cpu()}

    def load(self, saved: dict[str, Any]) -> None:
        super().load(saved)
        self._candidate_losses = saved["candidate_losses"].to(self._replay.device)

    def _measure_losses(self) -> dict[str, Tensor]:
        replay, networks = self._replay, self._learner.model.target
        start, stop = replay.released_row_count, replay.row_count - replay.env_count
        if stop - start < FRESH_BATCH_SIZE:
            return {}
        replay.released_row_count = stop
        first_row = max(replay.first_row, start - CONSTANT_PREDICTOR_ROWS)
        earlier = self._learner.get_transitions(
            torch.arange(first_row, start, device=replay.device)
        )
        rows = torch.arange(start, replay.row_count, device=replay.device)
        steps = self._learner.get_transitions(rows[: stop - start])
        z, cells = networks.encoder(replay.gather("views", rows))
        next_z, continues = z[replay.env_count :], steps.continues > 0
        predicted_z, reward_logits, termination_logits = networks.dynamics(
            z[: stop - start], steps.actions
        )
        cell_logits = networks.cell_reward(cells[: stop - start], steps.actions)

        rewards = networks.reward_bins.encode(steps.rewards)
        constant_logits = (networks.reward_bins.encode(earlier.rewards).mean(0) + 1e-5).log()
        evidence = torch.stack([reward_logits, cell_logits]) - constant_logits  # (2, N, K)
        calibrated = constant_logits + torch.tensordot(self._candidates, evidence, 1)
        reward_losses = compute_cross_entropy(calibrated, rewards)  # (candidates, N)
        best = self._candidate_losses.argmin()  # chosen without these transitions
        self._candidate_losses = _CALIBRATION_DECAY * self._candidate_losses + reward_losses.sum(1)
        constant_termination = earlier.terminated.mean().logit(1e-5).expand_as(steps.terminated)

        def compute_termination_losses(logits: Tensor) -> Tensor:
            return F.binary_cross_entropy_with_logits(logits, steps.terminated, reduction="none")

        return {
            "fresh_reward_loss": reward_losses[best],
            "uncalibrated_reward_loss": compute_cross_entropy(reward_logits, rewards),
            "constant_reward_loss": compute_cross_entropy(constant_logits, rewards),
            "fresh_termination_loss": compute_termination_losses(termination_logits),
            "constant_termination_loss": compute_termination_losses(constant_termination),
            "fresh_latent_loss": (predicted_z - next_z).square().mean(1)[continues],
            "constant_latent_loss": (next_z.mean(0) - next_z).square().mean(1)[continues],
        }
