"""Intrinsic rewards: their interface, and the curiosity module (ICM) of Pathak et al. 2017.

T steps, N environments, B transitions, F features, A actions.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ridgeline.agents.a3c.network import Dense, ParameterLayout
from ridgeline.agents.a3c.settings import A3CSettings
from ridgeline.agents.common.frame_stack import Sight
from ridgeline.agents.common.optimizer import SharedAdam
from ridgeline.envs.base import Envs, ImageSpace, Indices

IMAGE_SIZE = 20
HIDDEN_SIZE, FEATURE_COUNT = 128, 32


class IntrinsicReward(Protocol):
    """A reward that is used in training, and is not part of any score.

    Each worker has a copy, and the copies share `optimizer`. No other state may outlive a
    rollout, because a checkpoint stores only `optimizer` and its weights.
    """

    name: str
    """The metric name of its mean reward, and its checkpoint key."""
    optimizer: SharedAdam

    def before_step(self, envs: Envs) -> None: ...

    def after_step(self, envs: Envs) -> None:
        """Called before finished episodes are reset."""

    def update(
        self, actions: Indices, worker_index: int, lr: float
    ) -> tuple[NDArray[np.float32], dict[str, float]]:
        """Train on the rollout of `actions` (T, N). Return its rewards (T, N), and metrics."""


class CuriosityOutputs(NamedTuple):
    action_logits: Tensor
    """(B, A): the inverse model's prediction of the action between two observations."""
    forward_errors: Tensor
    """(B,): half the mean squared error of the forward model's prediction of the next features."""


class CuriosityModel(ParameterLayout):
    """The encoder, the inverse model and the forward model, each with one hidden layer."""

    def __init__(self, observation_shape: tuple[int, ...], action_count: int) -> None:
        self._action_count = action_count
        super().__init__(
            [
                *_build_layers("encoder", observation_shape, FEATURE_COUNT),
                *_build_layers("inverse", (2 * FEATURE_COUNT,), action_count),
                *_build_layers("forward", (FEATURE_COUNT + action_count,), FEATURE_COUNT),
            ]
        )

    def forward(self, flat: Tensor, observations: Tensor, actions: Tensor) -> CuriosityOutputs:
        """`observations` (2 B, ...) are those before `actions` (B,), followed by those after."""
        weights = self.split_by_name(flat)

        def apply_mlp(name: str, inputs: Tensor) -> Tensor:
            first = (weights[f"{name}1.{part}"].to(inputs.dtype) for part in ("weight", "bias"))
            hidden = functional.elu(functional.linear(inputs, *first).float())
            return functional.linear(hidden, weights[f"{name}2.weight"], weights[f"{name}2.bias"])

        # Normalized, so that the encoder cannot change the scale of the reward.
        encoded = apply_mlp("encoder", observations.flatten(1))
        features, next_features = functional.layer_norm(encoded, (FEATURE_COUNT,)).chunk(2)
        logits = apply_mlp("inverse", torch.cat([features, next_features], dim=1))
        # Only the inverse model trains the encoder: the forward model would collapse the features.
        one_hot = functional.one_hot(actions, self._action_count)
        predicted = apply_mlp("forward", torch.cat([features.detach(), one_hot], dim=1))
        errors = (predicted - next_features.detach()).square().mean(dim=1) / 2
        return CuriosityOutputs(logits, errors)


class Curiosity:
    """An `IntrinsicReward` proportional to the forward model's prediction error."""

    name = "curiosity"

    def __init__(
        self, settings: A3CSettings, envs: Envs, sight: Sight, dtype: torch.dtype, seed: int
    ) -> None:
        """`dtype` is that of the first layer, if it reads images."""
        self._reward_scale, self._dtype = settings.curiosity, dtype
        self._view = sight.view._replace(size=IMAGE_SIZE)
        self._normalize = sight.normalizer.normalize if sight.normalizer else None
        space = envs.get_observation_space(self._view)
        self._has_image_input = isinstance(space, ImageSpace)
        self._model = CuriosityModel(space.shape, len(envs.action_names))
        weights = self._model.create_weights(seed)
        self.optimizer = SharedAdam(weights, settings.clip, settings.process_count)
        self._observations: list[NDArray[Any]] = []
        self._next_observations: list[NDArray[Any]] = []

    def before_step(self, envs: Envs) -> None:
        self._observations.append(self._observe(envs))

    def after_step(self, envs: Envs) -> None:
        self._next_observations.append(self._observe(envs))

    def update(
        self, actions: Indices, worker_index: int, lr: float
    ) -> tuple[NDArray[np.float32], dict[str, float]]:
        both = np.concatenate(self._observations + self._next_observations)  # (2 T N, ...)
        self._observations, self._next_observations = [], []
        observations, targets = torch.from_numpy(both), torch.from_numpy(actions).flatten()
        if self._has_image_input:
            observations = observations.to(self._dtype).sub_(128).div_(64)
        weights = self.optimizer.flat_weights.clone().requires_grad_()
        logits, errors = self._model.forward(weights, observations, targets)
        inverse_loss, forward_loss = functional.cross_entropy(logits, targets), errors.mean()
        (gradient,) = torch.autograd.grad(inverse_loss + forward_loss, weights)
        self.optimizer.apply_gradient(gradient, worker_index, lr)
        rewards = self._reward_scale * errors.detach().numpy().reshape(actions.shape)
        return rewards, {
            "inverse_loss": inverse_loss.item(),
            "inverse_accuracy": (logits.argmax(dim=1) == targets).float().mean().item(),
            "forward_loss": forward_loss.item(),
        }

    def _observe(self, envs: Envs) -> NDArray[Any]:
        return envs.observe_normalized(self._view, np.arange(envs.count), self._normalize)


def _build_layers(name: str, input_shape: tuple[int, ...], output_size: int) -> list[Dense]:
    hidden = Dense(f"{name}1", input_shape, HIDDEN_SIZE)
    return [hidden, Dense(f"{name}2", hidden.output_shape, output_size)]
