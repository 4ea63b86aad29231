"""The networks, their moving average that acts, and their optimizers.

F is the size of the policy's hidden layer. The attribute names of modules are checkpoint keys.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ridgeline.agents.base import Decision
from ridgeline.agents.common.optimizer import Muon
from ridgeline.agents.twm.lean.layers import (
    AxialBlock,
    Conv,
    TwoHotBins,
    encode_one_hot,
    normalize_features,
)
from ridgeline.agents.twm.lean.settings import VIEW_SHAPE, LeanSettings
from ridgeline.agents.twm.lean.view import MAP_SIZE, VIEW_SCALE, Preprocessor
from ridgeline.agents.twm.model import BaseModel
from ridgeline.agents.twm.settings import TWMSettings

REWARD_BINS = 17
_VALUE_BINS = 41
_GRID_SIZE = 8
_CHUNK_SIZE = 256
_EVALUATION_EPSILON = 0.01
_TARGET_RATE = 0.02


class Encoder(nn.Module):
    def __init__(self, settings: LeanSettings) -> None:
        super().__init__()
        channels = settings.channels
        self.first = Conv(VIEW_SHAPE[-1], channels // 2, 4, 2, 1)
        self.second = Conv(channels // 2, channels, 4, 2, 1, bias=False)
        self.positions = nn.Parameter(0.1 * torch.randn(_GRID_SIZE, _GRID_SIZE, channels))
        self.block = AxialBlock(channels)
        self.third = Conv(channels, 2 * channels, 2, 2)
        self.linear = nn.Linear(2 * channels * (_GRID_SIZE // 2) ** 2, settings.width)
        for conv in (self.first, self.second, self.block.conv, self.third):
            conv.weight.data.mul_(1.7)

    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """The latents z (N, D), and the cells (N, 8, 8, C) that they summarize."""
        cells = self.second(self.first(views.float().mul_(1 / VIEW_SCALE)).relu())
        cells = normalize_features(self.block((cells + self.positions).relu()))
        return normalize_features(self.linear(self.third(cells).relu().flatten(1))), cells


class Dynamics(nn.Module):
    def __init__(self, width: int, action_count: int) -> None:
        super().__init__()
        self.action_embedding = nn.Parameter(0.5 * torch.randn(action_count, 2 * width))
        self.first, self.second = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.residual = nn.Linear(width, width)
        self.output = _build_output_layer(width, REWARD_BINS + 1)

    def forward(self, z: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next z, reward logits (N, K) and termination logits (N,), for one-hot `actions`."""
        hidden = self.second((self.first(z) + actions @ self.action_embedding).relu()).relu()
        outcomes = self.output(hidden)
        return normalize_features(z + self.residual(hidden)), outcomes[:, :-1], outcomes[:, -1]


class CellRewardHead(nn.Module):
    """Predicts the reward from maxima over cells, which leave little room to memorize a state."""

    def __init__(self, channels: int, action_count: int) -> None:
        super().__init__()
        self.action_embedding = nn.Parameter(0.1 * torch.randn(action_count, channels))
        self.hidden = nn.Linear(channels, channels)
        self.output = _build_output_layer(channels, REWARD_BINS)

    def forward(self, cells: Tensor, actions: Tensor) -> Tensor:
        """Reward logits (N, K), for one-hot `actions`."""
        maxima = F.max_pool2d(self.hidden(cells).movedim(-1, 1), _GRID_SIZE).flatten(1)
        logits: Tensor = self.output((maxima + actions @ self.action_embedding).relu())
        return logits


class LeanNetworks(nn.Module):
    """An action's score is `score_weights` times its Q-value and the clone's log-probability."""

    score_weights: Tensor

    def __init__(self, settings: LeanSettings, action_count: int) -> None:
        super().__init__()
        self.action_count, feature_count = action_count, 2 * settings.width
        self.encoder = Encoder(settings)
        self.dynamics = Dynamics(settings.width, action_count)
        self.cell_reward = CellRewardHead(settings.channels, action_count)
        self.trunk = nn.Sequential(nn.Linear(settings.width, feature_count), nn.ReLU())
        self.q_output = _build_output_layer(feature_count, (action_count + 1) * _VALUE_BINS)
        self.clone_output = _build_output_layer(feature_count, action_count)
        self.register_buffer("score_weights", torch.tensor([1.0, 0.0]))
        unit = torch.linspace(-1, 1, _VALUE_BINS)
        self.value_bins = TwoHotBins(8 * unit + 56 * unit * unit.abs())
        self.reward_bins = TwoHotBins(torch.linspace(-8, 8, REWARD_BINS))

    def compute_q_logits(self, features: Tensor) -> Tensor:
        """Dueling logits (N, A, K) from the trunk's `features` (N, F)."""
        logits: Tensor = self.q_output(features).unflatten(1, (-1, _VALUE_BINS))
        value, advantages = logits.split([1, self.action_count], 1)
        return torch.add(advantages, value - advantages.mean(1, True))

    def compute_q_values(self, features: Tensor) -> Tensor:
        return self.value_bins.decode(self.compute_q_logits(features))

    def select_actions(self, features: Tensor, q_values: Tensor) -> Tensor:
        """The actions (N,) with the highest scores."""
        q_weight, clone_weight = self.score_weights
        # The clone's logits differ from its log-probabilities by the same amount for all actions.
        scores: Tensor = q_weight * q_values + clone_weight * self.clone_output(features)
        return scores.argmax(1)

    @torch.no_grad()
    def compute_actor_features(self, views: NDArray[Any] | Tensor) -> Tensor:
        """The trunk's output (N, F)."""
        chunks = torch.as_tensor(views, device=self.score_weights.device).split(_CHUNK_SIZE)
        return torch.cat([self.trunk(self.encoder(chunk)[0]) for chunk in chunks])

    @torch.no_grad()
    def compute_logits_from_features(self, features: Tensor) -> Tensor:
        """Log-probabilities (N, A) of the evaluation policy."""
        return self.compute_policy(features, self.compute_q_values(features)).log()

    def compute_policy(
        self, features: Tensor, q_values: Tensor, epsilon: float = _EVALUATION_EPSILON
    ) -> Tensor:
        """Epsilon-greedy probabilities (N, A)."""
        greedy = encode_one_hot(self.select_actions(features, q_values), self.action_count)
        return greedy * (1 - epsilon) + epsilon / self.action_count

    @torch.no_grad()
    def compute_probabilities(self, views: NDArray[Any]) -> NDArray[Any]:
        """Greedy probabilities (N, A)."""
        features = self.compute_actor_features(views)
        return self.compute_policy(features, self.compute_q_values(features), 0).cpu().numpy()

    def get_hidden_weights(self) -> list[Tensor]:
        """The matrices and kernels that are neither embeddings nor output layers."""
        named = self.named_parameters()
        return [p for name, p in named if name.endswith("weight") and "output" not in name]


class LeanModel(BaseModel):
    """`networks` learn. `target` is their moving average, which acts and gives the targets."""

    initial_state: NDArray[Any]

    def __init__(self, settings: TWMSettings, action_count: int, device: torch.device) -> None:
        super().__init__(settings, device, "float32")
        self.networks = LeanNetworks(settings.lean, action_count)
        self.target = copy.deepcopy(self.networks).requires_grad_(False)
        self.preprocessor = Preprocessor(action_count)
        self._modules = nn.ModuleDict(
            {"networks": self.networks, "target": self.target, "preprocessor": self.preprocessor}
        ).to(device)
        self.initial_state = np.zeros((MAP_SIZE, MAP_SIZE), np.float32)
        hidden_weights, localizer = self.networks.get_hidden_weights(), self.preprocessor.localizer
        self.optimizers: dict[str, Muon] = {
            "networks": Muon(self.networks, hidden_weights, settings.weight_decay, self._diverged),
            "localizer": Muon(localizer, [], 0.0, self._diverged),
        }

    @torch.no_grad()
    def act(self, stacks: NDArray[Any], state: NDArray[Any] | None = None) -> Decision:
        """`state` is the localizer's belief."""
        views, state = self.observe_stacks(stacks, state)
        features = self.target.compute_actor_features(views)
        q_values = self.target.compute_q_values(features)
        policy, values = self.target.compute_policy(features, q_values), q_values.amax(1)
        return Decision(policy.cpu().numpy(), values.cpu().numpy(), state=state)

    def observe_stacks(
        self, stacks: NDArray[Any], state: NDArray[Any] | None
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """The views of `stacks`, and the next state. Without a `state`, they have no history."""
        beliefs = np.stack([self.initial_state] * len(stacks)) if state is None else state
        return self.preprocessor.observe_stacks(stacks, beliefs)

    @torch.no_grad()
    def update_target(self) -> None:
        targets: list[Tensor] = list(self.target.parameters())
        torch._foreach_lerp_(targets, list(self.networks.parameters()), _TARGET_RATE)

    def set_score_weights(self, q_weight: float, clone_weight: float) -> None:
        for networks in (self.networks, self.target):
            networks.score_weights[0].fill_(q_weight)
            networks.score_weights[1].fill_(clone_weight)

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: w.to("cpu", copy=True) for name, w in self._modules.state_dict().items()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._modules.load_state_dict(weights)


def _build_output_layer(input_size: int, output_size: int) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    layer.weight.data.mul_(0.1)
    layer.bias.data.zero_()
    return layer
