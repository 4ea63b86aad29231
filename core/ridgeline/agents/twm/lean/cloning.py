"""Behavior cloning for `lean`. The clone has its own output layer: Q-values make a poor softmax."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.base import Progress
from ridgeline.agents.common.optimizer import Losses
from ridgeline.agents.twm.cloning import VALIDATION_COUNT, Demonstrations
from ridgeline.agents.twm.lean.learner import LeanLearner, compute_lr_scale
from ridgeline.agents.twm.lean.model import LeanModel
from ridgeline.agents.twm.lean.settings import VIEW_SHAPE
from ridgeline.agents.twm.losses import CloningBatch
from ridgeline.agents.twm.phases import OfflinePhase, OfflineTask
from ridgeline.data.store import Dataset
from ridgeline.envs.base import Indices

_SEGMENT_LENGTH = 64
"""Consecutive rows through which the localizer's belief is carried."""
_SEGMENT_BATCH_SIZE = 16
_CHUNK_SIZE = 64


class ViewDemonstrations(Demonstrations):
    """Demonstrations whose observations are views. The preprocessor must be fitted before use."""

    def __init__(self, dataset: Dataset, model: LeanModel, seed: int) -> None:
        super().__init__(dataset, model.settings, seed)
        self._model = model

    def get_stacks(self, rows: Indices) -> NDArray[Any]:
        views = np.empty((len(rows), *VIEW_SHAPE), np.int8)
        for start in range(0, len(rows), _CHUNK_SIZE):
            chunk = rows[start : start + _CHUNK_SIZE]
            stacks, positions = self._read_frames(chunk), self._positions[torch.as_tensor(chunk)]
            computed = self._model.preprocessor.compute_views(stacks, positions)
            views[start : start + _CHUNK_SIZE] = computed.cpu().numpy()
        return views

    def _read_frames(self, rows: Indices) -> Tensor:
        return torch.as_tensor(super().get_stacks(rows), device=self._model.device)

    @functools.cached_property
    def _positions(self) -> Tensor:
        """(rows, 2): the localizer's output for the whole dataset."""
        model, row_count = self._model, len(self._dataset)
        positions = torch.zeros((row_count, 2), dtype=torch.long, device=model.device)
        if not model.preprocessor.is_egocentric:
            return positions
        initial_belief = torch.as_tensor(model.initial_state, device=model.device)
        for starts in torch.arange(0, row_count, _SEGMENT_LENGTH).split(_SEGMENT_BATCH_SIZE):
            beliefs = initial_belief.expand(len(starts), -1, -1)
            for offset in range(min(_SEGMENT_LENGTH, row_count - int(starts[0]))):
                rows = (starts + offset)[starts + offset < row_count]
                positions[rows], beliefs = model.preprocessor.track_positions(
                    self._read_frames(rows.numpy()), beliefs[: len(rows)]
                )
        return positions


class CloningLoss:
    """The cross-entropy of the teacher's actions. As an `AuxiliaryLoss`, it preserves the clone."""

    def __init__(self, learner: LeanLearner, demonstrations: ViewDemonstrations) -> None:
        self.learner, self.demonstrations = learner, demonstrations
        self._model, self._settings = learner.model, learner.settings.cloning

    def get_examples(self, rows: Indices) -> tuple[NDArray[Any], ...]:
        return self.demonstrations.get_stacks(rows), self.demonstrations.get_actions(rows)

    def sample_inputs(self, rng: np.random.Generator) -> tuple[NDArray[Any], ...]:
        if not self._settings.rehearsal_weight:
            return ()
        rows = rng.choice(self.demonstrations.training_rows, self._settings.rehearsal_batch)
        return self.get_examples(rows)

    def compute_losses(self, *inputs: Tensor) -> Losses:
        networks, (views, actions) = self._model.networks, inputs
        logits = networks.clone_output(networks.trunk(networks.encoder(views)[0]))
        return self.learner.compute_losses(CloningBatch(logits, actions, None))

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The target network's loss and accuracy on held-out episodes."""
        target, (views, actions) = self._model.target, self._validation_examples
        logits = target.clone_output(target.compute_actor_features(views))
        batch = CloningBatch(logits, torch.as_tensor(actions, device=logits.device), None)
        losses = batch.compute_losses(self._model)
        loss, accuracy = losses["cloning_loss"].item(), losses["accuracy"].item()
        return {"held_out_loss": loss, "held_out_accuracy": accuracy}

    @functools.cached_property
    def _validation_examples(self) -> tuple[NDArray[Any], ...]:
        return self.get_examples(self.demonstrations.validation_rows)


class LeanCloningPhase(OfflinePhase):
    """Trains the encoder, the trunk and the clone's output layer. Afterwards the clone acts."""

    def __init__(self, loss: CloningLoss, seed: int) -> None:
        self._loss, self._learner, self._settings = loss, loss.learner, loss.learner.settings
        task = OfflineTask(
            "cloning",
            self._settings.cloning.samples,
            loss.demonstrations.shuffle_rows,
            self._settings.cloning.batch,
            self._update,
            get_inputs=lambda rows, _: (self._compute_lr(), *loss.get_examples(rows)),
        )
        super().__init__(task, self._learner.model, seed)

    def advance(self) -> Progress:
        previous_count = VALIDATION_COUNT * self.sample_count // self.task.sample_count
        self._learner.model.set_score_weights(0.0, 1.0)
        progress = super().advance()
        if VALIDATION_COUNT * self.sample_count // self.task.sample_count > previous_count:
            progress.means = {**progress.means, **self._loss.validate()}
        if self.is_complete:
            progress.totals = {"clone_accuracy": progress.means["held_out_accuracy"]}
        return progress

    def _compute_lr(self) -> NDArray[Any]:
        update_count = self.sample_count // self.task.batch_size + 1
        scale = compute_lr_scale(update_count, self.sample_count / self.task.sample_count)
        return np.array(self._settings.lr * scale, np.float32)

    def _update(self, lr: Tensor, *examples: Tensor) -> Losses:
        losses = self._loss.compute_losses(*examples)
        return self._learner.minimize(losses, "networks", lr, {"cloning_loss": 1.0})
