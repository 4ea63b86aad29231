"""Behaviour cloning: the demonstrations, the objectives, the phase, and the later regularizer."""

import copy
import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.base import Progress
from ridgeline.agents.common.networks import scale_gradient
from ridgeline.agents.common.optimizer import Losses
from ridgeline.agents.common.returns import compute_discounted_returns
from ridgeline.agents.common.seeding import make_rng
from ridgeline.agents.twm.autoencoder import CALIBRATION_SAMPLES, LatentDistribution
from ridgeline.agents.twm.learner import Learner
from ridgeline.agents.twm.losses import (
    CloneDivergenceBatch,
    CloningBatch,
    DecoderBatch,
    EncoderBatch,
    OfflineCriticBatch,
)
from ridgeline.agents.twm.model import Model, Networks, PolicyNetworks
from ridgeline.agents.twm.phases import OfflinePhase, OfflineTask
from ridgeline.agents.twm.settings import TWMSettings
from ridgeline.data.frame_storage import ArrayDict
from ridgeline.data.store import Dataset
from ridgeline.envs.base import Indices

VALIDATION_COUNT = 20
"""Validations during the cloning phase."""
_VALIDATION_BATCH_SIZE = 1000


class Demonstrations:
    """A dataset with the agent's preprocessing, split by episode for training and validation."""

    def __init__(self, dataset: Dataset, settings: TWMSettings, seed: int) -> None:
        self._dataset, self._settings, self._seed = dataset, settings, seed
        self.training_rows, held_out = dataset.split(settings.cloning.fit_frames, seed)
        self.validation_rows = self._subsample(held_out, settings.cloning.held_out_frames)

    def shuffle_rows(self, rng: np.random.Generator) -> Indices:
        return self._dataset.shuffled(self.training_rows, rng)

    def get_fixed_sample(self, count: int) -> NDArray[Any]:
        """Up to `count` observations from the whole dataset, the same on every call."""
        return self.get_stacks(self._subsample(np.arange(len(self._dataset)), count))

    def get_stacks(self, rows: Indices) -> NDArray[Any]:
        """Observations (N, S, H, W, C)."""
        observation = self._settings.observation
        return self._dataset.stacks(rows, observation.stack, observation.size, observation.grey)

    def get_actions(self, rows: Indices) -> Indices:
        return self._dataset.actions[rows]

    def get_replay_rows(self) -> ArrayDict:
        """The first `agent.cloning.replayed` training rows, in the replay buffer's columns."""
        dataset, observation = self._dataset, self._settings.observation
        rows = self.training_rows[: self._settings.cloning.replayed]
        episodes = dataset.get_episode_indices(rows)
        return {
            "frames": dataset.stacks(rows, 1, observation.size, observation.grey)[:, 0],
            "ages": rows - dataset.starts[episodes],
            "actions": dataset.actions[rows],
            "rewards": np.tanh(dataset.rewards[rows]),
            "terminated": dataset.terminated[episodes] & (rows + 1 == dataset.starts[episodes + 1]),
        }

    @functools.cached_property
    def returns(self) -> NDArray[np.float32]:
        """Each row's discounted return of tanh(reward), which is the world model's reward."""
        rewards = np.tanh(self._dataset.rewards).tolist()
        discounts = np.full(len(rewards), self._settings.discount)
        discounts[self._dataset.starts[1:] - 1] = 0
        return np.array(compute_discounted_returns(rewards, discounts.tolist(), 0.0), np.float32)

    def calibrate_autoencoder(self, networks: Networks) -> None:
        rows = self.training_rows[:: len(self.training_rows) // CALIBRATION_SAMPLES + 1]
        stacks = torch.from_numpy(self.get_stacks(rows))
        networks.observation.calibrate(stacks.to(networks.observation.mean.device))

    def _subsample(self, rows: Indices, count: int) -> Indices:
        rng = make_rng(self._seed, "demonstrations")
        return np.sort(rng.choice(rows, min(count, len(rows)), replace=False))


class CloningObjective:
    """Plain behaviour cloning: the cross-entropy of the teacher's actions."""

    def __init__(self, learner: Learner, demonstrations: Demonstrations) -> None:
        self.learner, self.demonstrations = learner, demonstrations
        self.networks, self.settings = learner.networks, learner.settings.cloning

    def get_examples(self, rows: Indices) -> tuple[NDArray[Any], ...]:
        """The observations at `rows`, followed by their labels."""
        return self.demonstrations.get_stacks(rows), self.demonstrations.get_actions(rows)

    def encode(self, stacks: Tensor) -> tuple[Tensor, LatentDistribution, Tensor]:
        """The pixels of `stacks`, their posterior, and the z to clone on."""
        pixels = self.networks.observation.preprocess(stacks)
        posterior = self.networks.observation.encode(pixels)
        z = posterior.sample() if self.settings.latent == "sample" else posterior.mode()
        return pixels, posterior, z

    def compute_logits(self, z: Tensor, pixels: Tensor) -> Tensor:
        """Action logits, whose gradient into the encoder is scaled by `agent.cloning.shaping`."""
        return self.networks.compute_logits(scale_gradient(z, self.settings.shaping), pixels)

    def create_batch(self, z: Tensor, pixels: Tensor, *labels: Tensor) -> CloningBatch:
        return CloningBatch(self.compute_logits(z, pixels), labels[0], None)

    def compute_critic_losses(self, z: Tensor, *labels: Tensor) -> Losses:
        return {}

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The built-in cloning loss and the accuracy on held-out episodes, at the mode of z."""
        totals, rows = torch.zeros(2), self.demonstrations.validation_rows
        for chunk in torch.from_numpy(rows).split(_VALIDATION_BATCH_SIZE):
            stacks, *labels = self.get_examples(chunk.numpy())
            z, pixels = self.networks.encode_mode(stacks)
            batch = self.create_batch(z, pixels, *(torch.tensor(x).to(z.device) for x in labels))
            losses = batch.compute_losses(self.learner.model)
            scores = torch.stack([losses["cloning_loss"], losses["accuracy"]])
            totals += scores.cpu() * len(chunk) / len(rows)
        return dict(zip(("held_out_loss", "held_out_accuracy"), totals.tolist(), strict=True))


class AdvantageWeightedObjective(CloningObjective):
    """Offline RL by MARWIL (Wang et al. 2018): an action's weight is exp(beta * advantage).

    The advantage is the return minus the critic's value, divided by the batch's root mean square.
    """

    def get_examples(self, rows: Indices) -> tuple[NDArray[Any], ...]:
        return *super().get_examples(rows), self.demonstrations.returns[rows]

    def create_batch(self, z: Tensor, pixels: Tensor, *labels: Tensor) -> CloningBatch:
        actions, returns = labels
        with torch.no_grad():
            advantages = returns - self.networks.critic.forward(z)
            advantages = advantages / advantages.square().mean().sqrt().clamp(min=1e-6)
            weights = (self.settings.beta * advantages).exp().clamp(max=self.settings.most_weight)
        return CloningBatch(self.compute_logits(z, pixels), actions, weights)

    def compute_critic_losses(self, z: Tensor, *labels: Tensor) -> Losses:
        _, returns = labels
        values = self.networks.critic(scale_gradient(z, self.settings.shaping))
        return self.learner.compute_losses(OfflineCriticBatch(values, returns))


OBJECTIVES = {"imitation": CloningObjective, "advantage": AdvantageWeightedObjective}
"""By `agent.cloning.objective`."""


class FrozenClone(PolicyNetworks):
    """A frozen copy of the autoencoder and the actor."""

    def __init__(self, networks: Networks) -> None:
        super().__init__()
        self.observation, self.actor = copy.deepcopy((networks.observation, networks.actor))
        self.requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Log-probabilities (N, A) of the actions."""
        return self.compute_logits(self.observation.encode(pixels).mode(), pixels).log_softmax(-1)

    def copy_from(self, networks: Networks) -> None:
        self.observation.load_state_dict(networks.observation.state_dict())
        self.actor.load_state_dict(networks.actor.state_dict())


def create_autoencoder_task(learner: Learner, demonstrations: Demonstrations) -> OfflineTask:
    """Pretraining of the autoencoder on the demonstrations."""
    return OfflineTask(
        "pretraining on demonstrations",
        learner.settings.cloning.pretrain,
        demonstrations.shuffle_rows,
        learner.settings.cloning.batch,
        learner.update_autoencoder,
        get_inputs=lambda rows, _: (demonstrations.get_stacks(rows),),
        prepare=lambda: demonstrations.calibrate_autoencoder(learner.networks),
    )


class CloningPhase(OfflinePhase):
    """Behaviour cloning with early stopping. It ends with the weights that validated best."""

    model: Model

    def __init__(self, objective: CloningObjective, seed: int) -> None:
        self._objective, self._settings = objective, objective.settings
        self._learner, demonstrations = objective.learner, objective.demonstrations
        task = OfflineTask(
            "cloning",
            self._settings.samples,
            demonstrations.shuffle_rows,
            self._settings.batch,
            self._update,
            get_inputs=lambda rows, _: objective.get_examples(rows),
            prepare=lambda: demonstrations.calibrate_autoencoder(objective.networks),
        )
        super().__init__(task, self._learner.model, seed)
        self.clone = FrozenClone(objective.networks)
        self._best_loss, self._validation_count, self._validations_since_best = math.inf, 0, 0

    @property
    def is_complete(self) -> bool:
        return super().is_complete or self._validations_since_best >= self._settings.patience

    def advance(self) -> Progress:
        if self._settings.anneal:
            remaining = 1 - self.sample_count / self.task.sample_count
            self.model.set_lr_scale(remaining, "observation", "actor")
        progress = super().advance()
        due_count = VALIDATION_COUNT * self.sample_count // self.task.sample_count
        if due_count > self._validation_count:
            self._validation_count = due_count
            progress.means = {**progress.means, **self._validate()}
        if self.is_complete:
            for parameter in self.clone.actor.rest[-1].parameters():
                parameter.div_(self._settings.temperature)
            self.model.load_weights(self.model.copy_weights() | self.clone.state_dict())
            self.model.set_lr_scale(self._settings.later_lr_scale, "observation", "actor")
            self._apply_freeze_setting()
            # A logged row averages several validations, so the final clone gets its own metric.
            progress.totals = {"clone_accuracy": self._objective.validate()["held_out_accuracy"]}
        return progress

    def save(self) -> dict[str, Any]:
        clone = {name: w.to("cpu", copy=True) for name, w in self.clone.state_dict().items()}
        early_stopping = (self._best_loss, self._validation_count, self._validations_since_best)
        return super().save() | {"clone": clone, "tests": early_stopping}

    def load(self, saved: dict[str, Any]) -> None:
        super().load(saved)
        self.clone.load_state_dict(saved["clone"])
        self._best_loss, self._validation_count, self._validations_since_best = saved["tests"]
        if self.is_complete:
            self._apply_freeze_setting()

    def _apply_freeze_setting(self) -> None:
        self.model.networks.observation.requires_grad_(not self._settings.freeze)

    def _update(self, stacks: Tensor, *labels: Tensor) -> Losses:
        learner, objective = self._learner, self._objective
        pixels, posterior, z = objective.encode(stacks)
        losses = {
            **learner.compute_losses(objective.create_batch(z, pixels, *labels)),
            **objective.compute_critic_losses(z, *labels),
            **learner.compute_losses(EncoderBatch(posterior)),
        }
        if self._settings.pretrain:  # with 0, the decoder never trains on demonstrations
            count = math.ceil(len(z) * self._settings.reconstructed)
            losses |= learner.compute_losses(DecoderBatch(pixels[:count], z[:count]))
        network_names = ("observation", "actor", "critic")
        return learner.minimize(losses, *network_names, weights={"cloning_loss": 1.0})

    def _validate(self) -> dict[str, float]:
        self.model.check_finite()
        metrics = self._objective.validate()
        self._validations_since_best += 1
        if metrics["held_out_loss"] < self._best_loss:
            self._best_loss, self._validations_since_best = metrics["held_out_loss"], 0
            self.clone.copy_from(self.model.networks)
        return metrics


class CloningRegularizer:
    """An `AuxiliaryLoss` that preserves the cloned policy while the encoder keeps training.

    Its terms are the cloning loss on demonstrations, and the KL divergence from the clone on
    replay. The clone has its own frozen encoder, so drift in z does not change that target.
    """

    def __init__(self, objective: CloningObjective, clone: FrozenClone) -> None:
        self._objective, self._clone, self._settings = objective, clone, objective.settings

    def sample_inputs(self, rng: np.random.Generator) -> tuple[NDArray[Any], ...]:
        if not self._settings.rehearsal_weight:
            return ()
        training_rows = self._objective.demonstrations.training_rows
        rows = rng.choice(training_rows, self._settings.rehearsal_batch)
        return self._objective.get_examples(rows)

    def compute_losses(self, pixels: Tensor, z: Tensor, *inputs: Tensor) -> Losses:
        objective, compute_losses = self._objective, self._objective.learner.compute_losses
        losses: Losses = {}
        if inputs:
            stacks, *labels = inputs
            example_pixels, _, example_z = objective.encode(stacks)
            losses |= compute_losses(objective.create_batch(example_z, example_pixels, *labels))
        if self._settings.pull_weight:
            log_policy = objective.compute_logits(z, pixels).log_softmax(-1)
            losses |= compute_losses(CloneDivergenceBatch(log_policy, self._clone(pixels)))
        return losses

    def validate(self) -> dict[str, float]:
        return self._objective.validate()
