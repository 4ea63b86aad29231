"""The TWM agent, the order of its phases, and its comparison with random play."""

import functools
import math
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from ridgeline.agents.base import Agent, Context, Decision, Progress, Snapshot
from ridgeline.agents.common.frame_stack import Sight
from ridgeline.agents.common.optimizer import Losses
from ridgeline.agents.common.seeding import make_rng, seed_torch
from ridgeline.agents.twm.cloning import (
    OBJECTIVES,
    CloningPhase,
    CloningRegularizer,
    Demonstrations,
    create_autoencoder_task,
)
from ridgeline.agents.twm.exploration import NOISE_TYPES, ActivationSteering
from ridgeline.agents.twm.fresh_losses import TransformerLossMonitor
from ridgeline.agents.twm.imagination import OpenLoopPredictor
from ridgeline.agents.twm.lean.learner import LeanLearner
from ridgeline.agents.twm.lean.model import LeanModel
from ridgeline.agents.twm.lean.phases import create_lean_phases
from ridgeline.agents.twm.lean.replay import LeanCollector, ViewReplay
from ridgeline.agents.twm.learner import Learner
from ridgeline.agents.twm.losses import Batch, get_loss_weights
from ridgeline.agents.twm.model import Model, Networks
from ridgeline.agents.twm.phases import (
    OfflinePhase,
    Phase,
    PrefillPhase,
    Pretraining,
    StepCollector,
    TrainingPhase,
)
from ridgeline.agents.twm.replay import BehaviorPolicy, Collector, SequenceReplay
from ridgeline.agents.twm.settings import TWMSettings
from ridgeline.common.published_scores import load_atari100k_scores
from ridgeline.data.frame_storage import ArrayDict
from ridgeline.envs.base import Episode, ImageSpace, View
from ridgeline.envs.factory import make_envs
from ridgeline.errors import InputError
from ridgeline.settings.environments import AtariSettings
from ridgeline.settings.schema import Settings

_MIN_EPISODES = 10
_RECENT_EPISODES = 30
# The fraction of the steps after the prefill during which no comparison is reported.
_GRACE_FRACTION = 0.2


class TrainingState(NamedTuple):
    """The components that training needs and evaluation does not."""

    learner: Learner | LeanLearner
    collector: StepCollector
    phases: list[Phase]
    baseline: "RandomBaseline"


class TWM(Agent):
    def __init__(self, settings: Settings, context: Context) -> None:
        super().__init__(settings, context)
        assert isinstance(settings.agent, TWMSettings)
        self._twm, observation = settings.agent, settings.agent.observation
        view = View(observation.size, observation.grey)
        self.sight = Sight(view, observation.stack, self._twm.hold)
        self._envs = make_envs(settings.env, self._twm.env_count, settings.seed, training=True)
        self.check_action_space(self._envs)
        self._space = self._envs.get_observation_space(view)
        if not isinstance(self._space, ImageSpace):
            raise InputError(
                "TWM needs image observations, and this environment has vectors. "
                "Choose an environment with images, or the `a3c` preset."
            )
        if self._twm.lean.enabled and self._space.shape[-1] != 3:
            raise InputError(
                f"`lean` needs RGB images, and this environment's have {self._space.shape[-1]} "
                "channels. Remove the preset `lean`, or use `small`."
            )
        # Built on the CPU, so that a seed gives the same initial weights on every device.
        seed_torch(make_rng(settings.seed, "weights"), torch.device("cpu"))
        action_count = len(self._envs.action_names)
        self.model: Model | LeanModel
        if self._twm.lean.enabled:
            self.model = LeanModel(self._twm, action_count, context.device)
        else:
            networks = Networks(self._twm, self._space.shape[-1], action_count)
            self.model = Model(networks, self._twm, context.device)
        self.initial_state = self.model.initial_state
        self.loss_weights = get_loss_weights(self._twm)
        """Coefficients of the terms of `compute_losses`. The default is 1."""

    def compute_losses(self, batch: Batch) -> Losses:
        """The loss terms of one of the batches in `losses.py`. An update has several batches."""
        return batch.compute_losses(self.model)

    @functools.cached_property
    def training_state(self) -> TrainingState:
        baseline = RandomBaseline(self.settings, self._twm)
        if isinstance(self.model, LeanModel):
            return TrainingState(*self._create_lean_components(self.model), baseline)
        return TrainingState(*self._create_components(self.model), baseline)

    def advance(self) -> Progress:
        _, collector, phases, baseline = self.training_state
        phase = next((phase for phase in phases if not phase.is_complete), None)
        progress = phase.advance() if phase else Progress(0)
        progress.step = collector.step
        progress.finished = all(phase.is_complete for phase in reversed(phases))
        baseline.add_episodes(progress.step, progress.episodes)
        progress.notice = f"{baseline.notice} {progress.notice}".strip()
        return progress

    def act(self, stacks: NDArray[Any], state: NDArray[Any] | None = None) -> Decision:
        return self.model.act(stacks, state)

    def create_frame_predictor(self, stack: NDArray[Any]) -> OpenLoopPredictor | None:
        # `lean` has no decoder, and a clone's dynamics model is untrained.
        if isinstance(self.model, LeanModel) or self._twm.cloning.only:
            return None
        return OpenLoopPredictor(self.model.networks, stack)

    def create_steered_policy(self) -> ActivationSteering:
        model, noise = self.model, self._twm.noise
        if isinstance(model, LeanModel):
            return ActivationSteering(self, model.target, noise, model.observe_stacks)
        return ActivationSteering(self, model.networks, noise)

    def save(self) -> Snapshot:
        self.model.check_finite()
        learner, collector, phases, baseline = self.training_state
        training = {
            "optimisers": self.model.save_optimizers(),
            "player": collector.save(),
            "phases": {phase.name: phase.save() for phase in phases},
            "yardstick": baseline.save(),
        }
        return Snapshot(self.model.copy_weights(), training, learner.replay.get_tape())

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        self.model.load_weights(weights)

    def load(self, training: dict[str, Any], replay: Iterable[tuple[int, ArrayDict]]) -> None:
        _, collector, phases, baseline = self.training_state
        self.model.load_optimizers(training["optimisers"])
        collector.load(training["player"], replay)
        baseline.load(training["yardstick"])
        for phase in phases:
            if phase.name in training["phases"]:  # a larger step budget may add phases
                phase.load(training["phases"][phase.name])

    def close(self) -> None:
        self._envs.close()

    def _create_components(self, model: Model) -> tuple[Learner, Collector, list[Phase]]:
        replay = SequenceReplay(self._twm, self.settings.steps, self._space.shape, model.device)
        collector = Collector(self._envs, self.sight, replay, self.settings.seed)
        learner = Learner(model, replay, self.compute_losses, self.loss_weights)
        return learner, collector, self._create_phases(learner, collector)

    def _create_lean_components(
        self, model: LeanModel
    ) -> tuple[LeanLearner, LeanCollector, list[Phase]]:
        settings, steps = self.settings, self.settings.steps
        if self._envs.count < self._twm.env_count:
            raise InputError(
                f"agent.lean.envs is {self._twm.env_count}, and this backend provides "
                f"{self._envs.count}. Set agent.lean.envs to {self._envs.count}."
            )
        replay = ViewReplay(self._twm, steps, model.device)
        collector = LeanCollector(self._envs, self.sight, model, replay, steps, settings.seed)
        learner = LeanLearner(model, replay, self.compute_losses, self.loss_weights, steps)
        phases = create_lean_phases(learner, collector, settings, self.context.dataset)
        return learner, collector, phases

    def _create_phases(self, learner: Learner, collector: Collector) -> list[Phase]:
        """The phases in order. Cloning and exploration noise are attached only here."""
        twm, model, steps, seed = self._twm, learner.model, self.settings.steps, self.settings.seed
        has_pretrained_actor = twm.has_pretrained_actor(self.settings.start_from)
        prefill_policy: BehaviorPolicy = collector.get_uniform_policy
        if has_pretrained_actor:
            prefill_policy = model.networks.compute_probabilities
        phases: list[Phase] = []
        noise = None

        if twm.cloning.enabled:
            assert self.context.dataset is not None
            demonstrations = Demonstrations(self.context.dataset, twm, seed)
            task = create_autoencoder_task(learner, demonstrations)
            phases.append(OfflinePhase(task, model, seed))
            if twm.cloning.replayed:
                collector.get_initial_rows = demonstrations.get_replay_rows
            if twm.cloning.trains_actor:
                objective = OBJECTIVES[twm.cloning.objective](learner, demonstrations)
                phases.append(cloning := CloningPhase(objective, seed))
                learner.auxiliary = CloningRegularizer(objective, cloning.clone)
            if twm.noise.enabled:
                noise = NOISE_TYPES[twm.noise.along](
                    twm.noise, model.networks, learner.replay, collector, demonstrations, seed
                )
                prefill_policy = noise if twm.noise.prefill else prefill_policy

        phases.append(PrefillPhase(learner, collector, prefill_policy, steps))
        if steps >= twm.prefill:
            tasks = Pretraining(learner, has_pretrained_actor).create_tasks()
            phases += [OfflinePhase(task, model, seed) for task in tasks]
            monitor = TransformerLossMonitor(model, learner.replay, seed)
            phases.append(TrainingPhase(learner, collector, noise, monitor, steps, seed))
        return phases


class RandomBaseline:
    """Reports when recent scores are within one standard error of random play, or below it.

    The baseline is the mean score of a random prefill, or else the published random score.
    """

    def __init__(self, settings: Settings, twm: TWMSettings) -> None:
        self._prefill = twm.prefill
        self._is_prefill_random = not twm.has_pretrained_actor(settings.start_from)
        self._first_report_step = twm.prefill + _GRACE_FRACTION * (settings.steps - twm.prefill)
        env = settings.env
        self._published_score = (
            load_atari100k_scores()[env.game]["random"] if isinstance(env, AtariSettings) else None
        )
        self._random_scores: list[float] = []
        self._recent_scores: list[float] = []
        self.notice = ""

    def add_episodes(self, step: int, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            if step > self._prefill:
                self._recent_scores = [*self._recent_scores, episode["score"]][-_RECENT_EPISODES:]
                self.notice = self._format_notice() if step >= self._first_report_step else ""
            elif self._is_prefill_random:
                self._random_scores.append(episode["score"])

    def save(self) -> dict[str, Any]:
        random, recent = list(self._random_scores), list(self._recent_scores)
        return {"random": random, "recent": recent, "notice": self.notice}

    def load(self, saved: dict[str, Any]) -> None:
        self._random_scores, self._recent_scores = list(saved["random"]), list(saved["recent"])
        self.notice = saved["notice"]

    def _format_notice(self) -> str:
        scores, baseline = self._recent_scores, self._published_score
        if len(self._random_scores) >= _MIN_EPISODES:
            baseline = statistics.fmean(self._random_scores)
        if baseline is None or len(scores) < _MIN_EPISODES:
            return ""
        mean = statistics.fmean(scores)
        if mean - statistics.stdev(scores) / math.sqrt(len(scores)) > baseline:
            return ""
        return (
            f"Not beating random play: {mean:.4g} over the last {len(scores)} episodes, "
            f"against {baseline:.4g}."
        )
