"""The actor, the critic, and the model that joins the four networks with their optimizers.

F is the size of the actor's first layer. The attribute names of modules are checkpoint keys.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ridgeline.agents.base import Decision
from ridgeline.agents.common.acceleration import select_acceleration
from ridgeline.agents.common.networks import ScalarHead, build_mlp, init_orthogonal
from ridgeline.agents.common.optimizer import MixedPrecisionAdam, Muon
from ridgeline.agents.twm.autoencoder import CPU_CHUNK_SIZE, Autoencoder
from ridgeline.agents.twm.dynamics import DynamicsModel
from ridgeline.agents.twm.settings import TWMSettings
from ridgeline.errors import RidgelineError

Stacks = NDArray[Any] | Tensor
"""uint8 observations (N, S, H, W, C)."""


class Actor(nn.Module):
    def __init__(self, settings: TWMSettings, input_size: int, action_count: int) -> None:
        super().__init__()
        self.settings, sizes = settings.actor, settings.actor.hidden
        self.first = nn.Sequential(*build_mlp((input_size, sizes[0]), settings.norm))
        output_layer = nn.Linear(sizes[-1], action_count)
        self.rest = nn.Sequential(*build_mlp(sizes, settings.norm), output_layer)
        init_orthogonal(self, output_layer, self.settings.output_gain)

    def forward(self, inputs: Tensor) -> Tensor:
        """Logits (..., A), in float32."""
        logits: Tensor = self.rest(self.first(inputs)).float()
        return logits


class Critic(nn.Module):
    def __init__(self, settings: TWMSettings) -> None:
        super().__init__()
        sizes = (settings.latent.size, *settings.critic.hidden)
        output_layer = ScalarHead(sizes[-1])
        self.layers = nn.Sequential(*build_mlp(sizes, settings.norm), output_layer)
        init_orthogonal(self, output_layer, settings.critic.output_gain)

    def forward(self, z: Tensor) -> Tensor:
        values: Tensor = self.layers(z)
        return values


class PolicyNetworks(nn.Module):
    """The two networks that select actions."""

    observation: Autoencoder
    actor: Actor

    def get_actor_input(self, z: Tensor, pixels: Tensor | None = None) -> Tensor:
        """`z` (..., Z), or `pixels` if the actor reads those. Missing pixels are decoded."""
        if self.actor.settings.reads == "latent":
            return z
        if pixels is None:
            with torch.no_grad():
                pixels = self.observation.decode(z.flatten(0, -2))
        return pixels.reshape(*z.shape[:-1], -1)

    def compute_logits(self, z: Tensor, pixels: Tensor | None = None) -> Tensor:
        """Action logits (..., A)."""
        return self.actor.forward(self.get_actor_input(z, pixels))


class Networks(PolicyNetworks):
    def __init__(self, settings: TWMSettings, color_count: int, action_count: int) -> None:
        super().__init__()
        self.observation = Autoencoder(settings, color_count)
        self.dynamics = DynamicsModel(settings, action_count)
        input_sizes = {"latent": settings.latent.size, "pixels": self.observation.mean.numel()}
        self.actor = Actor(settings, input_sizes[settings.actor.reads], action_count)
        self.critic = Critic(settings)
        # Exploration noise is added after the first layer's SiLU, or before it.
        split = len(self.actor.first) - (settings.noise.where == "before")
        layers = [*self.actor.first, *self.actor.rest]
        self._actor_halves = nn.Sequential(*layers[:split]), nn.Sequential(*layers[split:])
        """A tuple, so that their parameters are not registered twice."""

    @torch.no_grad()
    def encode_mode(self, stacks: Stacks) -> tuple[Tensor, Tensor]:
        """The posterior's mode (N, Z) for `stacks`, and their pixels."""
        on_device = torch.as_tensor(stacks, device=self.observation.mean.device)
        pixels = self.observation.preprocess(on_device)
        return self.observation.encode(pixels).mode(), pixels

    @torch.no_grad()
    def compute_probabilities(self, stacks: NDArray[Any]) -> NDArray[Any]:
        """Action probabilities (N, A)."""
        return self.compute_logits(*self.encode_mode(stacks)).softmax(-1).cpu().numpy()

    @torch.no_grad()
    def compute_actor_features(self, stacks: Stacks) -> Tensor:
        """The output (N, F) of the actor's first layer."""
        first_half, _ = self._actor_halves
        chunks = torch.as_tensor(stacks).split(CPU_CHUNK_SIZE)
        return torch.cat([first_half(self.get_actor_input(*self.encode_mode(c))) for c in chunks])

    @torch.no_grad()
    def compute_logits_from_features(self, features: Tensor) -> Tensor:
        """Apply the actor's remaining layers to `features` (N, F)."""
        _, second_half = self._actor_halves
        logits: Tensor = second_half(features.to(next(second_half.parameters()).dtype)).float()
        return logits


class BaseModel(ABC):
    """The networks and optimizers of either design."""

    optimizers: Mapping[str, MixedPrecisionAdam | Muon]
    initial_state: NDArray[Any] | None = None

    def __init__(self, settings: TWMSettings, device: torch.device, precision: str) -> None:
        self.settings, self.device = settings, device
        self.acceleration = select_acceleration(
            device, precision, settings.compile, settings.cuda_graph
        )
        self._diverged = torch.zeros((), device=device)

    @abstractmethod
    def act(self, stacks: NDArray[Any], state: NDArray[Any] | None = None) -> Decision: ...

    @abstractmethod
    def copy_weights(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def load_weights(self, weights: Mapping[str, Tensor]) -> None: ...

    def check_finite(self) -> None:
        """Raise if any loss or gradient so far was not finite. It synchronizes a GPU."""
        if self._diverged:
            raise RidgelineError(
                "Training diverged: a loss or its gradient was not finite. No checkpoint holds "
                "that update. Start again with a lower agent.lr."
            )

    def save_optimizers(self) -> dict[str, Any]:
        return {name: optimizer.save() for name, optimizer in self.optimizers.items()}

    def load_optimizers(self, saved: Mapping[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load(saved[name])


class Model(BaseModel):
    """The networks on their device, with one optimizer each."""

    def __init__(self, networks: Networks, settings: TWMSettings, device: torch.device) -> None:
        super().__init__(settings, device, settings.precision)
        self.networks = networks.to(device).eval()
        self.compute_squared_error: Callable[[Tensor, Tensor], Tensor] = (
            self.acceleration.compile_function(networks.observation.compute_squared_error)
        )
        self.optimizers: dict[str, MixedPrecisionAdam] = {
            name: MixedPrecisionAdam(
                network,
                self.acceleration.dtype,
                lr=settings.lr * getattr(settings, name).lr_scale,
                max_grad_norm=getattr(settings, name).clip,
                epsilon=settings.epsilon,
                weight_decay=settings.weight_decay,
                diverged=self._diverged,
            )
            for name, network in networks.named_children()
        }

    @torch.no_grad()
    def act(self, stacks: NDArray[Any], state: NDArray[Any] | None = None) -> Decision:
        networks = self.networks
        z, pixels = networks.encode_mode(stacks)
        probabilities, values = networks.compute_logits(z, pixels).softmax(-1), networks.critic(z)
        return Decision(probabilities.cpu().numpy(), values.cpu().numpy())

    def set_lr_scale(self, scale: float, *network_names: str) -> None:
        for name in network_names:
            self.optimizers[name].lr_scale.fill_(scale)

    def copy_weights(self) -> dict[str, Tensor]:
        """A float32 copy on the CPU, for any device and precision."""
        weights = self._get_master_weights()
        return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.networks.load_state_dict(weights)  # validates every name and shape
        for name, tensor in self._get_master_weights().items():
            tensor.copy_(weights[name])

    def _get_master_weights(self) -> dict[str, Tensor]:
        return self.networks.state_dict() | {
            f"{network_name}.{name}": tensor
            for network_name, optimizer in self.optimizers.items()
            for name, tensor in optimizer.master_weights.items()
        }
