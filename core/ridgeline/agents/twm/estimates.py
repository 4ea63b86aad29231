"""The size and cost of a TWM model, computed from its settings without importing torch."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ridgeline.agents.twm.settings import TWMSettings

_TRAINING_COST = 3
"""A forward and a backward pass, in forward passes."""


class LayerSize(NamedTuple):
    weight_count: int
    output_count: int
    applications: int = 1
    """How often the weights are applied per input, as in a convolution."""


class ModelSize:
    """Counts only matrix products, and omits those that depend on the number of actions."""

    def __init__(self, twm: "TWMSettings") -> None:
        self._twm, observation, dynamics = twm, twm.observation, twm.dynamics
        latent_size, width = twm.latent.size, dynamics.width
        self.frame_bytes = observation.size**2 * (1 if observation.grey else 3)
        self._autoencoder = (_size_patches if observation.patches else _size_convolutions)(twm)
        token_count = 3 if dynamics.tokens == "separate" else 1
        block = _size_mlp(width, 2 * width, width, dynamics.feedforward, width)
        self._dynamics = [
            *(layer._replace(applications=token_count) for layer in block * dynamics.layers),
            *_size_mlp(latent_size, width, *dynamics.latent_hidden, latent_size),
            *_size_mlp(width, *dynamics.scalar_hidden) * 2,
        ]
        pixel_count = observation.stack * self.frame_bytes
        actor_input_size = latent_size if twm.actor.reads == "latent" else pixel_count
        self._actor_critic = _size_mlp(actor_input_size, *twm.actor.hidden)
        self._actor_critic += _size_mlp(latent_size, *twm.critic.hidden)

    @property
    def parameter_count(self) -> int:
        layers = self._autoencoder + self._dynamics + self._actor_critic
        return sum(layer.weight_count for layer in layers)

    @property
    def activation_count(self) -> int:
        """Values stored for the dynamics' backward pass, including after SiLU and dropout."""
        per_step = sum(layer.output_count * layer.applications for layer in self._dynamics)
        return 4 * per_step * self._twm.replay.batch * self._twm.replay.length

    @property
    def update_flops(self) -> float:
        replay, imagination = self._twm.replay, self._twm.imagination
        real = _count_flops(self._autoencoder + self._dynamics) * _TRAINING_COST
        imagined = _count_flops(self._dynamics) + _count_flops(self._actor_critic) * _TRAINING_COST
        return (
            replay.batch * replay.length * real
            + imagination.batch * (imagination.horizon + 1) * imagined
        )

    def count_run_flops(self, steps: int) -> float:
        twm, shares, cloning = self._twm, self._twm.shares, self._twm.cloning
        pretrain = twm.pretrain if steps >= twm.prefill else 0
        demonstrations = cloning.pretrain + cloning.samples if cloning.enabled else 0
        return twm.count_updates(steps) * self.update_flops + _TRAINING_COST * (
            (pretrain * shares.observation + demonstrations) * _count_flops(self._autoencoder)
            + pretrain * shares.dynamics * _count_flops(self._dynamics)
            + pretrain * shares.behaviour * _count_flops(self._actor_critic)
        )


def _count_flops(layers: list[LayerSize]) -> int:
    return 2 * sum(layer.weight_count * layer.applications for layer in layers)


def _size_mlp(*sizes: int) -> list[LayerSize]:
    return [LayerSize(inputs * outputs, outputs) for inputs, outputs in itertools.pairwise(sizes)]


def _size_cnn(channels: list[int], kernels: list[int], map_sizes: list[int]) -> list[LayerSize]:
    shapes = zip(itertools.pairwise(channels), kernels, map_sizes, strict=True)
    return [
        LayerSize(inputs * outputs * kernel**2, outputs, map_size**2)
        for (inputs, outputs), kernel, map_size in shapes
    ]


def _get_channels(twm: "TWMSettings") -> list[int]:
    observation = twm.observation
    return [observation.stack * (1 if observation.grey else 3), *observation.channels]


def _size_convolutions(twm: "TWMSettings") -> list[LayerSize]:
    channels, latent_size = _get_channels(twm), twm.latent.size
    decoder_input_size = 2 * channels[-1]
    return [
        *_size_cnn(channels, [4, 4, 4, 4], [31, 14, 6, 2]),
        *_size_mlp(4 * channels[-1], *twm.observation.hidden, latent_size, decoder_input_size),
        *_size_cnn([decoder_input_size, *channels[-2::-1]], [5, 5, 6, 6], [1, 5, 13, 30]),
    ]


def _size_patches(twm: "TWMSettings") -> list[LayerSize]:
    observation, patches = twm.observation, list(twm.observation.patches)
    _, *map_sizes = itertools.accumulate(patches, int.__floordiv__, initial=observation.size)
    feature_count = map_sizes[-1] ** 2 * observation.channels[-1]
    encoder = _size_cnn(_get_channels(twm), patches, map_sizes)
    encoder += _size_mlp(feature_count, *observation.hidden, twm.latent.size)
    return 2 * encoder  # the decoder mirrors the encoder
