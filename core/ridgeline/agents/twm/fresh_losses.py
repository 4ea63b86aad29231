"""A world model's losses on transitions that it has not trained on, beside a constant predictor's.

Losses on replay cannot show whether the model generalizes or only memorizes.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ridgeline.agents.common.seeding import make_rng, seed_torch
from ridgeline.agents.twm.autoencoder import LatentDistribution
from ridgeline.agents.twm.model import Model
from ridgeline.agents.twm.replay import SequenceReplay

CONSTANT_PREDICTOR_ROWS = 5000
"""The constant predictor of rewards and terminations is their mean over this many earlier rows."""

_TARGET_NAMES = ("reward", "termination", "latent")
_AVERAGING_STEPS = 10_000
"""Time constant of the moving averages."""
_MIN_NOTICE_TRANSITIONS = 300
_UPDATES_PER_MEASUREMENT = 5
"""Keeps the cost of `TransformerLossMonitor` at a small fraction of the updates'."""
_MIN_LATENT_MEAN_RATE = 0.01


class FreshLossMonitor(ABC):
    """Moving averages of the metrics `fresh_X_loss` and `constant_X_loss`, for each target X."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, float]] = {}
        """The decayed sum and count of each metric."""
        self._last_step = 0

    @abstractmethod
    def _measure_losses(self) -> dict[str, Tensor]:
        """Each metric's values (N,) on new transitions; empty if no measurement is due."""

    def record_losses(self, step: int) -> dict[str, float]:
        """Call after collecting and before updating. Return the averages, if they changed."""
        with torch.no_grad():
            if not (losses := self._measure_losses()):
                return {}
        decay, self._last_step = math.exp((self._last_step - step) / _AVERAGING_STEPS), step
        for name, values in losses.items():
            total, count = self._totals.get(name, (0.0, 0.0))
            self._totals[name] = (decay * total + values.sum().item(), decay * count + len(values))
        return {name: total / count for name, (total, count) in self._totals.items() if count}

    @property
    def notice(self) -> str:
        """Names the losses that are not below the constant's.

        It omits their values, because `run` prints a notice whenever its text changes.
        """
        failures = []
        for target in _TARGET_NAMES:
            total, count = self._totals.get(f"fresh_{target}_loss", (0.0, 0.0))
            constant, _ = self._totals.get(f"constant_{target}_loss", (0.0, 0.0))
            if count >= _MIN_NOTICE_TRANSITIONS and total >= constant:
                failures.append(f"fresh_{target}_loss")
        if not failures:
            return ""
        return f"The world model is no better than a constant on fresh play: {', '.join(failures)}."

    def save(self) -> dict[str, Any]:
        return {"totals": dict(self._totals), "step": self._last_step}

    def load(self, saved: dict[str, Any]) -> None:
        self._totals, self._last_step = dict(saved["totals"]), saved["step"]


class TransformerLossMonitor(FreshLossMonitor):
    """Measures a random subset of the transitions, each as soon as its replay row is complete."""

    def __init__(self, model: Model, replay: SequenceReplay, seed: int) -> None:
        super().__init__()
        self._model, self._replay, self._seed = model, replay, seed
        settings, latent = model.settings, model.settings.latent
        self._probability = settings.updates_per_step * settings.hold / _UPDATES_PER_MEASUREMENT
        self._row_count = self._latent_count = 0
        shape = (latent.variables, latent.classes)
        self._latent_mean = torch.full(shape, 1 / latent.classes, device=model.device)

    def save(self) -> dict[str, Any]:
        latent_mean = (self._latent_mean.cpu(), self._latent_count)
        return super().save() | {"row_count": self._row_count, "latent_mean": latent_mean}

    def load(self, saved: dict[str, Any]) -> None:
        super().load(saved)
        self._row_count, (latent_mean, self._latent_count) = (
            saved["row_count"],
            saved["latent_mean"],
        )
        self._latent_mean = latent_mean.to(self._model.device)

    def _measure_losses(self) -> dict[str, Tensor]:
        replay, networks, settings = self._replay, self._model.networks, self._model.settings
        previous_count, self._row_count = self._row_count, replay.row_count
        if replay.row_count != previous_count + 1:  # an action repeat, or the first call
            return {}
        rng = make_rng(self._seed, "fresh losses", replay.row_count)
        if rng.random() >= self._probability:
            return {}
        seed_torch(rng, replay.device)  # every update seeds again, so training is unaffected
        start = max(replay.first_training_row, replay.row_count - CONSTANT_PREDICTOR_ROWS)
        rows = torch.arange(start, replay.row_count + 1, device=replay.device)
        earlier = replay.get_steps(rows[:-2])
        rows = rows[None, -settings.replay.length - 2 :]  # the context of a training sequence
        steps = replay.get_steps(rows[:, :-1])
        logits = networks.observation.encode_stacks(replay.get_stacks(rows)).logits
        posterior = LatentDistribution(logits[None], settings.latent)
        prediction = networks.dynamics.forward(posterior[:, :-1].sample(), steps)

        reward, discount = steps.rewards[:, -1], steps.discounts[:, -1]
        target = posterior[:, -1:].compute_probabilities()[0]  # (1, V, K)
        log_prior = prediction.prior[:, -1:].compute_log_probabilities()[0]
        continues = ~steps.dones[:, -1]
        mean_discount = earlier.discounts.mean()[None]
        losses = {
            "fresh_reward_loss": (prediction.rewards[:, -1] - reward).square() / 2,
            "constant_reward_loss": (earlier.rewards.mean() - reward).square() / 2,
            "fresh_termination_loss": F.binary_cross_entropy_with_logits(
                prediction.discount_logits[:, -1], discount, reduction="none"
            ),
            "constant_termination_loss": F.binary_cross_entropy(
                mean_discount, discount, reduction="none"
            ),
            "fresh_latent_loss": -(target * log_prior).sum((1, 2))[continues],
            "constant_latent_loss": -(target * self._latent_mean.log()).sum((1, 2))[continues],
        }
        self._latent_count += 1
        rate = max(1 / (self._latent_count + 1), _MIN_LATENT_MEAN_RATE)
        # The floor keeps the logarithm finite for a class that the encoder no longer uses.
        self._latent_mean = self._latent_mean.lerp(target[0], rate).clamp(min=1e-6)
        return losses
