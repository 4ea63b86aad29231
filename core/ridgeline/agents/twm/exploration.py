"""Noise along the principal components of the actor's first layer, its controls, and steering.

F is the size of that layer, and P the number of components.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.agents.base import Decision, Policy
from ridgeline.agents.common.seeding import make_rng
from ridgeline.agents.twm.cloning import Demonstrations
from ridgeline.agents.twm.lean.replay import ViewReplay
from ridgeline.agents.twm.model import Stacks
from ridgeline.agents.twm.phases import StepCollector, TrainingPhase
from ridgeline.agents.twm.replay import SequenceReplay
from ridgeline.agents.twm.settings import NoiseSettings
from ridgeline.common.playback_messages import Steering, SteeringEffect

_CALIBRATION_ROWS = 2000
"""The noise scale is calibrated on this many of the latest steps."""
_BISECTION_STEPS = 16


class SplitActor(Protocol):
    """A policy that is split at the layer where noise is added."""

    def compute_actor_features(self, stacks: Stacks, /) -> Tensor: ...

    def compute_logits_from_features(self, features: Tensor, /) -> Tensor: ...


class PrincipalComponents(NamedTuple):
    axes: Tensor
    """(P, F): unit vectors times the standard deviation along them, the largest first."""
    explained_variance: float
    """Their fraction of the total variance."""


def compute_pca(features: Tensor, count: int) -> PrincipalComponents:
    """The first min(`count`, F) principal components of `features` (N, F)."""
    centered = features.double() - features.double().mean(0)
    variances, vectors = torch.linalg.eigh(centered.T @ centered / max(len(features) - 1, 1))
    variances, vectors = variances.flip(0).clamp(min=0), vectors.flip(1).T
    axes = variances[:count, None].sqrt() * vectors[:count]
    explained_variance = (variances[:count].sum() / variances.sum()).nan_to_num().item()
    return PrincipalComponents(axes.float(), explained_variance)


def compute_total_variation(clean: Tensor, noisy: Tensor) -> float:
    """The mean total variation distance of two policies (..., A).

    It is the minimum fraction of actions that differ between them.
    """
    return (clean - noisy).abs().sum(-1).mean().item() / 2


class ExplorationNoise(ABC):
    """An `ExplorationPolicy` whose scale is calibrated to match `agent.noise.change`."""

    def __init__(
        self,
        settings: NoiseSettings,
        networks: SplitActor,
        replay: SequenceReplay | ViewReplay,
        collector: StepCollector,
        demonstrations: Demonstrations,
        seed: int,
    ) -> None:
        self._settings, self._networks, self._replay = settings, networks, replay
        self._collector, self._demonstrations, self._seed = collector, demonstrations, seed
        self.scale = 0.0
        self._next_fit_step = 0
        self._metrics: dict[str, float] = {}

    def __call__(self, stacks: NDArray[Any]) -> NDArray[Any]:
        if self._collector.step >= self._next_fit_step:
            self._fit_directions()
            self._next_fit_step = self._collector.step + self._settings.refit
        features = self._networks.compute_actor_features(stacks)
        clean_logits = self._networks.compute_logits_from_features(features)
        noisy = self._compute_noisy_logits(features, self.scale, self.make_step_rng()).softmax(-1)
        self._metrics = {
            "noise_changed": compute_total_variation(clean_logits.softmax(-1), noisy),
            "noise_kl": F.kl_div(clean_logits.log_softmax(-1), noisy, reduction="batchmean").item(),
        }
        return noisy.cpu().numpy()

    def make_step_rng(self) -> np.random.Generator:
        """A generator that repeats for `agent.noise.hold` steps."""
        return make_rng(self._seed, "noise", self._collector.get_noise_index(self._settings.hold))

    def get_metrics(self) -> dict[str, float]:
        return self._metrics | {"noise_scale": self.scale}

    def save(self) -> dict[str, Any]:
        return {"scale": self.scale, "next_fit": self._next_fit_step}

    def load(self, saved: dict[str, Any]) -> None:
        self.scale, self._next_fit_step = saved["scale"], saved["next_fit"]

    @abstractmethod
    def _compute_noisy_logits(
        self, features: Tensor, scale: float, rng: np.random.Generator
    ) -> Tensor:
        """Logits (N, A) from the actor's first layer's output `features` (N, F)."""

    def _fit_directions(self) -> None:
        """Bisect for the scale, up to `agent.noise.scale`, on recent observations."""
        features = self._networks.compute_actor_features(self._get_recent_stacks())
        clean = self._networks.compute_logits_from_features(features).softmax(-1)
        target = self._settings.change
        low, high = 0.0, self._settings.scale if target else 0.0
        for _ in range(_BISECTION_STEPS):
            middle, rng = (low + high) / 2, make_rng(self._seed, "noise scale")
            noisy = self._compute_noisy_logits(features, middle, rng).softmax(-1)
            is_too_weak = compute_total_variation(clean, noisy) < target
            low, high = (middle, high) if is_too_weak else (low, middle)
        self.scale = high

    def _get_recent_stacks(self) -> Stacks:
        if not self._collector.step:
            return self._demonstrations.get_fixed_sample(_CALIBRATION_ROWS)
        replay = self._replay
        start = max(replay.first_training_row, replay.row_count - _CALIBRATION_ROWS)
        return replay.get_stacks(torch.arange(start, replay.row_count, device=replay.device))


class PCANoise(ExplorationNoise):
    """Replaces the first layer's output h with h + s * axis, where |s| <= `scale`."""

    components = PrincipalComponents(torch.empty(0), 0.0)

    def sample_offsets(self, count: int, rng: np.random.Generator) -> Tensor:
        """(count, F), at a scale of 1."""
        axes = self.components.axes[self._settings.first - 1 :]
        strengths = axes.new_tensor(rng.uniform(-1, 1, (count, 1)))
        return strengths * axes[torch.from_numpy(rng.integers(len(axes), size=count))]

    def get_metrics(self) -> dict[str, float]:
        return super().get_metrics() | {"explained_variance": self.components.explained_variance}

    def save(self) -> dict[str, Any]:
        axes, explained_variance = self.components
        return super().save() | {"axes": axes.cpu(), "explained": explained_variance}

    def load(self, saved: dict[str, Any]) -> None:
        super().load(saved)
        axes = saved["axes"].to(self._replay.device)
        self.components = PrincipalComponents(axes, saved["explained"])

    def _fit_directions(self) -> None:
        features = self._networks.compute_actor_features(self._pca_stacks)
        self.components = compute_pca(features, self._settings.components)
        super()._fit_directions()

    def _compute_noisy_logits(
        self, features: Tensor, scale: float, rng: np.random.Generator
    ) -> Tensor:
        offsets = self.sample_offsets(len(features), rng)
        return self._networks.compute_logits_from_features(features + scale * offsets)

    @functools.cached_property
    def _pca_stacks(self) -> NDArray[Any]:
        return self._demonstrations.get_fixed_sample(self._settings.frames)


class RandomDirectionNoise(PCANoise):
    """A control: offsets with the norms of PCA noise, in uniformly random directions."""

    def sample_offsets(self, count: int, rng: np.random.Generator) -> Tensor:
        offsets = super().sample_offsets(count, rng)
        directions = F.normalize(offsets.new_tensor(rng.normal(size=offsets.shape)))
        return directions * offsets.square().sum(1, keepdim=True).sqrt()


class EpsilonGreedyNoise(ExplorationNoise):
    """A control: a uniformly random action with probability `scale`."""

    def _compute_noisy_logits(
        self, features: Tensor, scale: float, rng: np.random.Generator
    ) -> Tensor:
        policy = self._networks.compute_logits_from_features(features).softmax(-1)
        return policy.lerp(policy.new_tensor(1 / policy.shape[-1]), min(scale, 1)).log()


NOISE_TYPES: dict[str, type[ExplorationNoise]] = {
    "principal": PCANoise,
    "random": RandomDirectionNoise,
    "epsilon": EpsilonGreedyNoise,
}
"""By `agent.noise.along`."""


class ActivationSteering:
    """A `SteeredPolicy`: the agent's policy, with an offset added to its first layer's output."""

    def __init__(
        self,
        agent: Policy,
        networks: SplitActor,
        settings: NoiseSettings,
        observe_stacks: Callable[[NDArray[Any], Any], tuple[NDArray[Any], Any]] = lambda *inputs: (
            inputs
        ),
    ) -> None:
        """`observe_stacks` maps stacks and a state to the networks' inputs and the next state."""
        self._observe_stacks = observe_stacks
        self.sight, self.initial_state, self.is_fitted = agent.sight, agent.initial_state, False
        self._agent, self._networks, self._settings = agent, networks, settings
        self._components: PrincipalComponents
        self._noise_scale: float | None = None
        """The scale of the run's exploration noise, if the components are that noise's."""
        self._steering: Steering | None = None
        self._last_stacks: NDArray[Any]
        self._last_probabilities: NDArray[Any]

    def fit_components(
        self,
        read_training_state: Callable[[], dict[str, Any] | None],
        stack_batches: Iterable[NDArray[Any]],
    ) -> None:
        state = read_training_state() if self._settings.enabled else None
        phase = state["phases"].get(TrainingPhase.name, {}) if state else {}
        noise = phase.get("explorer") or {}
        if len(noise.get("axes", ())):
            self._components = PrincipalComponents(noise["axes"], noise["explained"])
            self._noise_scale = noise["scale"]
        else:
            features, policy_state = [], None
            for stacks in stack_batches:
                inputs, policy_state = self._observe_stacks(stacks, policy_state)
                features.append(self._networks.compute_actor_features(inputs))
            self._components = compute_pca(torch.cat(features), self._settings.components)
            self._noise_scale = None
        self.is_fitted = True

    def set_steering(self, steering: Steering | None) -> None:
        self._steering = steering and Steering(
            steering.component % len(self._components.axes), steering.strength
        )

    def act(self, stacks: NDArray[Any], state: NDArray[Any] | None = None) -> Decision:
        decision = self._agent.act(stacks) if state is None else self._agent.act(stacks, state)
        self._last_stacks, _ = self._observe_stacks(stacks, state)
        self._last_probabilities = decision.probabilities
        if self._steering is None:
            return decision
        return Decision(
            self._compute_policies(self._steering)[1].numpy(), decision.values, state=decision.state
        )

    def compare_policies(self) -> tuple[NDArray[Any], NDArray[Any], SteeringEffect | None]:
        if self._steering is None:
            return self._last_probabilities[0], self._last_probabilities[0], None
        clean, steered = (policy[0] for policy in self._compute_policies(self._steering))
        axes, explained_variance = self._components
        variances = axes.square().sum(1)
        fraction = (variances[self._steering.component] / variances.sum()).nan_to_num().item()
        distance = compute_total_variation(clean, steered)
        variance = explained_variance * fraction
        effect = SteeringEffect(self._steering, len(axes), variance, distance, self._noise_scale)
        return clean.numpy(), steered.numpy(), effect

    def _compute_policies(self, steering: Steering) -> list[Tensor]:
        """The probabilities (N, A) on the last observations, without and with `steering`."""
        features = self._networks.compute_actor_features(self._last_stacks)
        shifted = features + steering.strength * self._components.axes[steering.component]
        compute_logits = self._networks.compute_logits_from_features
        return [compute_logits(inputs).softmax(-1) for inputs in (features, shifted)]
