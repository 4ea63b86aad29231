"""The phases of a `lean` run before its training phase, and the order of all of them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ridgeline.agents.base import Progress, Work
from ridgeline.agents.common.acceleration import UpdateRunner
from ridgeline.agents.common.optimizer import Losses
from ridgeline.agents.common.seeding import make_rng, seed_torch
from ridgeline.agents.twm.exploration import NOISE_TYPES
from ridgeline.agents.twm.lean.cloning import CloningLoss, LeanCloningPhase, ViewDemonstrations
from ridgeline.agents.twm.lean.fresh_losses import LeanLossMonitor
from ridgeline.agents.twm.lean.learner import LeanLearner
from ridgeline.agents.twm.lean.replay import LeanCollector, RepeatedEpsilonGreedy
from ridgeline.agents.twm.lean.settings import LOCALIZER_BATCH_SIZE
from ridgeline.agents.twm.lean.view import Localizer, LocalizerBatch
from ridgeline.agents.twm.phases import ExplorationPolicy, Phase, TrainingPhase
from ridgeline.agents.twm.replay import BehaviorPolicy
from ridgeline.data.store import Dataset
from ridgeline.settings.schema import Settings

_LOCALIZER_LR = 0.005
_MAX_LOCALIZER_ATTEMPTS = 3
_VALIDATION_FRACTION = 1 / 8
_BACKGROUND_SAMPLES = 128
_MIN_ACTION_GAIN = 0.02
"""In nats over chance, on held-out transitions."""
_MIN_CONCENTRATION = 0.5
"""The position map's mass in its heaviest window."""


class LeanPrefillPhase(Phase):
    name = "prefill"

    def __init__(self, collector: LeanCollector, policy: BehaviorPolicy, last_step: int) -> None:
        self._collector, self._policy, self._last_step = collector, policy, last_step

    @property
    def is_complete(self) -> bool:
        return self._collector.step >= self._last_step

    def advance(self) -> Progress:
        episodes = self._collector.collect_step(self._policy)
        return Progress(0, self.name, episodes=episodes, totals={"updates": 0})


class LocalizerPhase(Phase):
    """Fits the preprocessor on the prefill, unless it was inherited through `start_from`.

    A localizer that does not identify held-out actions starts again from new weights. The view is
    egocentric only if one does, and its position map is concentrated.
    """

    name = "pretraining localizer"

    def __init__(self, learner: LeanLearner, collector: LeanCollector, seed: int) -> None:
        self._learner, self._collector, self._seed = learner, collector, seed
        self._model, self._preprocessor = learner.model, learner.model.preprocessor
        settings = learner.settings
        self._attempt_length = max(settings.pretrain // LOCALIZER_BATCH_SIZE, 1)
        rows = np.arange(settings.prefill - settings.lean.envs)  # those with a successor
        split = len(rows) - max(int(_VALIDATION_FRACTION * len(rows)), 1)
        self._training_rows, self._validation_rows = rows[:split], rows[split:]
        self._runner = UpdateRunner(self._update, self._model.acceleration)
        self._update_count = 0

    @property
    def is_complete(self) -> bool:
        return bool(self._preprocessor.is_fitted)

    def advance(self) -> Progress:
        attempt, index = divmod(self._update_count, self._attempt_length)
        rng = make_rng(self._seed, self.name, self._update_count)
        if not self._update_count:
            columns = self._collector.prefill_buffer.columns
            frames = columns["frames"][:: len(columns["frames"]) // _BACKGROUND_SAMPLES | 1]
            self._preprocessor.measure_statistics(frames, columns["rewards"])
        elif not index:
            self._reset_localizer(rng)
        lr = _LOCALIZER_LR * min(2 * (1 - index / self._attempt_length) + 0.02, 1)
        rows = rng.choice(self._training_rows, LOCALIZER_BATCH_SIZE)
        if means := self._runner(rows, np.array(lr, np.float32)):
            self._model.check_finite()
        self._update_count += 1
        work = Work(self._update_count, (attempt + 1) * self._attempt_length)
        totals = self._finish_attempt(attempt) if work.done == work.total else {}
        return Progress(0, self.name, work, means=means, totals=totals)

    def save(self) -> dict[str, Any]:
        return {"updates": self._update_count}

    def load(self, saved: dict[str, Any]) -> None:
        self._update_count = saved["updates"]

    def _create_batch(self, rows: Tensor) -> LocalizerBatch:
        buffer = self._collector.prefill_buffer
        previous = rows - buffer.env_count * (buffer.gather("ages", rows) > 0)
        following = rows + buffer.env_count * (buffer.gather("ages", rows + buffer.env_count) > 0)
        frames = buffer.gather("frames", torch.stack([previous, rows, following], 1))
        foregrounds = self._preprocessor.extract_foregrounds(frames)
        return self._preprocessor.localizer.create_batch(
            foregrounds, buffer.gather("actions", rows)
        )

    def _update(self, rows: Tensor, lr: Tensor) -> Losses:
        losses = self._learner.compute_losses(self._create_batch(rows))
        return self._learner.minimize(losses, "localizer", lr)

    def _reset_localizer(self, rng: np.random.Generator) -> None:
        seed_torch(rng, torch.device("cpu"))
        localizer = self._preprocessor.localizer
        localizer.load_state_dict(Localizer(localizer.action_count).state_dict())
        self._model.optimizers["localizer"].reset_state()

    @torch.no_grad()
    def _finish_attempt(self, attempt: int) -> dict[str, float]:
        gain = concentration = 0.0
        rows = torch.as_tensor(self._validation_rows, device=self._model.device)
        for chunk in rows.split(4 * LOCALIZER_BATCH_SIZE):
            losses = self._create_batch(chunk).compute_losses(self._model)
            gain -= losses["inverse_loss"].item() * len(chunk) / len(rows)
            concentration += losses["concentration"].item() * len(chunk) / len(rows)
        is_egocentric = gain >= _MIN_ACTION_GAIN and concentration >= _MIN_CONCENTRATION
        if gain >= _MIN_ACTION_GAIN or attempt + 1 == _MAX_LOCALIZER_ATTEMPTS:
            self._preprocessor.is_egocentric.fill_(is_egocentric)
            self._preprocessor.is_fitted.fill_(True)
            self._collector.convert_prefill()
        return {
            "localizer_gain": gain,
            "localizer_concentration": concentration,
            "egocentric": int(is_egocentric),
        }


def create_lean_phases(
    learner: LeanLearner, collector: LeanCollector, settings: Settings, dataset: Dataset | None
) -> list[Phase]:
    """The phases in order. Cloning follows the prefill, because it needs the preprocessor."""
    twm, steps, seed = learner.settings, settings.steps, settings.seed
    is_pretrained = twm.has_pretrained_actor(settings.start_from)
    exploration: ExplorationPolicy = RepeatedEpsilonGreedy(
        learner.model, collector, is_pretrained, steps, seed
    )
    policy = learner.model.target.compute_probabilities
    phases: list[Phase] = [LeanPrefillPhase(collector, policy, min(steps, twm.prefill))]
    if steps < twm.prefill:
        return phases
    phases.append(LocalizerPhase(learner, collector, seed))
    if twm.cloning.enabled:
        assert dataset is not None
        demonstrations = ViewDemonstrations(dataset, learner.model, seed)
        if twm.cloning.trains_actor:
            learner.auxiliary = loss = CloningLoss(learner, demonstrations)
            phases.append(LeanCloningPhase(loss, seed))
        if twm.noise.enabled:
            exploration = NOISE_TYPES[twm.noise.along](
                twm.noise, learner.model.target, learner.replay, collector, demonstrations, seed
            )
    monitor = LeanLossMonitor(learner)
    return [*phases, TrainingPhase(learner, collector, exploration, monitor, steps, seed)]
