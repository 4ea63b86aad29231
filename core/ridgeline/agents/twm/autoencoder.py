"""The observation model: an autoencoder between frame stacks and the categorical latent z."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ridgeline.agents.common.networks import build_mlp, concatenate_frames, init_he
from ridgeline.agents.twm.settings import LatentSettings, TWMSettings

CALIBRATION_SAMPLES = 1000
"""Observations that suffice for `Autoencoder.calibrate`."""

CPU_CHUNK_SIZE = 256
"""Observations that a CPU processes at once, which bounds the memory for activations."""

_WORD_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sample_categorical(probabilities: Tensor) -> Tensor:
    """Sample an index along the last axis. Unlike `multinomial`, it never synchronizes a GPU."""
    cumulative = probabilities.detach().cumsum(-1)
    threshold = torch.rand_like(cumulative[..., -1:]) * cumulative[..., -1:]
    return (cumulative < threshold).sum(-1)


class LatentDistribution:
    """V categorical variables, from `logits` (..., Z). It computes in float32."""

    def __init__(self, logits: Tensor, settings: LatentSettings) -> None:
        self.logits, self.settings = logits, settings
        self._logits = torch.unflatten(logits.float(), -1, (settings.variables, settings.classes))

    def __getitem__(self, index: tuple[slice, ...]) -> "LatentDistribution":
        return LatentDistribution(self.logits[index], self.settings)

    def detach(self) -> "LatentDistribution":
        return LatentDistribution(self.logits.detach(), self.settings)

    def compute_probabilities(self) -> Tensor:
        """(..., V, K)"""
        softmax, mix = self._logits.softmax(-1), self.settings.mix
        return softmax * (1 - mix) + mix / self.settings.classes if mix else softmax

    def compute_log_probabilities(self) -> Tensor:
        """(..., V, K)"""
        if not (mix := self.settings.mix):
            return self._logits.log_softmax(-1)
        floor = mix / self.settings.classes
        # The logarithm of the mixture. torch's `log1p` is several times faster than its `log`.
        return (self._logits.softmax(-1) * ((1 - mix) / floor)).log1p() + math.log(floor)

    def sample(self) -> Tensor:
        """One-hot variables (..., Z), with a straight-through gradient."""
        probabilities = self.compute_probabilities()
        z = self._to_one_hot(sample_categorical(probabilities))
        return _attach_straight_through(z, probabilities)

    def mode(self) -> Tensor:
        z = self._to_one_hot(self._logits.max(-1).indices)
        if not self.logits.requires_grad:
            return z
        return _attach_straight_through(z, self.compute_probabilities())

    def compute_cross_entropy(self, target: "LatentDistribution") -> Tensor:
        """-sum(target * log self) over all variables and classes, (...)."""
        return -(target.compute_probabilities() * self.compute_log_probabilities()).sum((-2, -1))

    def compute_normalized_entropy(self) -> Tensor:
        """The entropy divided by its maximum, (...)."""
        maximum = self.settings.variables * math.log(self.settings.classes)
        return self.compute_cross_entropy(self) / maximum

    def _to_one_hot(self, classes: Tensor) -> Tensor:
        z = torch.zeros_like(self._logits, dtype=self.logits.dtype)
        return z.scatter_(-1, classes[..., None], 1.0).flatten(-2)


def _attach_straight_through(z: Tensor, probabilities: Tensor) -> Tensor:
    if not probabilities.requires_grad:
        return z
    return z + (probabilities - probabilities.detach()).flatten(-2).to(z.dtype)


class ConvolutionalNetwork(nn.Module):
    """The published encoder and decoder: strided convolutions on frames of 64 x 64 pixels.

    Its pixel layout is (N, H, W, S * C), because the kernels are fastest with channels last.
    """

    def __init__(self, settings: TWMSettings, color_count: int, output_bias: float) -> None:
        super().__init__()
        observation, latent_size = settings.observation, settings.latent.size
        self.color_count = color_count
        input_channels, channels = observation.stack * color_count, observation.channels

        self.encoder = nn.Sequential()
        for inputs, outputs in itertools.pairwise((input_channels, *channels)):  # 31, 14, 6, 2 wide
            self.encoder.extend([init_he(nn.Conv2d(inputs, outputs, 4, stride=2)), nn.SiLU()])
        sizes = (channels[-1] * 2 * 2, *observation.hidden)
        self.encoder.extend([nn.Flatten(), *build_mlp(sizes, settings.norm)])
        self.encoder.append(init_he(nn.Linear(sizes[-1], latent_size), is_output=True))

        projection_size = 2 * channels[3]
        self.seed = nn.Sequential(*build_mlp((latent_size, projection_size), settings.norm))
        """The decoder's input projection."""
        self.first = nn.ConvTranspose2d(projection_size, channels[2], 5, stride=2)  # 5 wide
        output_layer = nn.ConvTranspose2d(channels[0], input_channels, 6, stride=2)  # 64 wide
        assert output_layer.bias is not None
        nn.init.constant_(output_layer.bias, output_bias)
        self.decoder = nn.Sequential(
            nn.SiLU(),
            nn.ConvTranspose2d(channels[2], channels[1], 5, stride=2),  # 13 wide
            nn.SiLU(),
            nn.ConvTranspose2d(channels[1], channels[0], 6, stride=2),  # 30 wide
            nn.SiLU(),
            output_layer,
        )

    def to_layout(self, stacks: Tensor) -> Tensor:
        """Convert `stacks` (N, S, H, W, C) to this network's pixel layout."""
        return concatenate_frames(stacks)

    def from_layout(self, pixels: Tensor) -> Tensor:
        return torch.unflatten(pixels, -1, (-1, self.color_count)).movedim(3, 1)

    def encode(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.encoder(pixels.movedim(-1, 1))
        return logits

    def decode(self, z: Tensor) -> Tensor:
        # On a 1 x 1 input, a transposed convolution is a matrix product, which is 10 times faster.
        first = self.first
        assert first.bias is not None
        image = (self.seed(z) @ first.weight.flatten(1)).unflatten(1, first.weight.shape[1:])
        image = (image + first.bias[:, None, None]).contiguous(memory_format=torch.channels_last)
        pixels: Tensor = self.decoder(image).movedim(1, -1)
        return pixels


class _Reshape(nn.Module):
    def __init__(self, row_size: int) -> None:
        super().__init__()
        self.row_size = row_size

    def forward(self, features: Tensor) -> Tensor:
        return features.reshape(-1, self.row_size)


class PatchNetwork(nn.Module):
    """A cheap encoder and decoder: convolutions whose stride equals their kernel size.

    Such a layer is a linear layer on each patch. The pixel layout is (N, S * H * W * C) with
    nested patches contiguous, so every layer is one reshape and one matrix product.
    """

    def __init__(self, settings: TWMSettings, color_count: int, output_bias: float) -> None:
        super().__init__()
        observation, latent_size = settings.observation, settings.latent.size
        patches, channels = observation.patches, observation.channels
        grid_size = observation.size // math.prod(patches)
        factors = (grid_size, *reversed(patches))  # of an image axis, coarsest first
        self._stack_shape = (observation.stack, observation.size, observation.size, color_count)
        self._split_shape = (observation.stack, *factors, *factors[:-1], patches[0] * color_count)
        row_axes = range(2, 2 + len(factors))
        column_axes = range(2 + len(factors), 2 + 2 * len(factors))
        *outer_axes, inner_axes = zip(row_axes, column_axes, strict=True)
        self._axis_order = (0, *itertools.chain(*outer_axes), 1, *inner_axes)

        input_channels = (observation.stack * color_count, *channels[:-1])
        layer_sizes = [
            (patch * patch * inputs, outputs)
            for patch, inputs, outputs in zip(patches, input_channels, channels, strict=True)
        ]
        sizes = (grid_size * grid_size * channels[-1], *observation.hidden)

        self.encoder = nn.Sequential()
        for inputs, outputs in layer_sizes:
            self.encoder.extend([_Reshape(inputs), init_he(nn.Linear(inputs, outputs)), nn.SiLU()])
        self.encoder.extend([_Reshape(sizes[0]), *build_mlp(sizes, settings.norm)])
        self.encoder.append(init_he(nn.Linear(sizes[-1], latent_size), is_output=True))

        self.decoder = nn.Sequential(*build_mlp((latent_size, *reversed(sizes)), settings.norm))
        for outputs, inputs in reversed(layer_sizes[1:]):
            self.decoder.extend([_Reshape(inputs), init_he(nn.Linear(inputs, outputs)), nn.SiLU()])
        output_layer = nn.Linear(channels[0], layer_sizes[0][0])
        nn.init.constant_(output_layer.bias, output_bias)
        pixel_count = math.prod(self._stack_shape)
        self.decoder.extend([_Reshape(channels[0]), output_layer, _Reshape(pixel_count)])

    def to_layout(self, stacks: Tensor) -> Tensor:
        """Convert uint8 `stacks` (N, S, H, W, C) to this network's pixel layout."""
        # Copying up to eight bytes as one word is six times faster.
        word_dtype = _WORD_DTYPES[math.gcd(self._split_shape[-1], 8)]
        words = stacks.reshape(-1, *self._split_shape).view(word_dtype)
        return words.permute(self._axis_order).flatten(1).view(torch.uint8)

    def from_layout(self, pixels: Tensor) -> Tensor:
        permuted = pixels.reshape([(-1, *self._split_shape)[axis] for axis in self._axis_order])
        split = permuted.movedim(tuple(range(permuted.ndim)), self._axis_order)
        return split.reshape(-1, *self._stack_shape)

    def encode(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.encoder(pixels)
        return logits

    def decode(self, z: Tensor) -> Tensor:
        pixels: Tensor = self.decoder(z)
        return pixels


class Autoencoder(nn.Module):
    """Its inputs and outputs are `pixels`: (bytes - mean) / deviation, in the network's layout."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: TWMSettings, color_count: int) -> None:
        super().__init__()
        self.settings, self.latent = settings.observation, settings.latent
        network_type = PatchNetwork if self.settings.patches else ConvolutionalNetwork
        output_bias = 0.0 if self.settings.standardise else 0.5
        self.network = network_type(settings, color_count, output_bias)
        shape = (1, self.settings.stack, self.settings.size, self.settings.size, color_count)
        zeros = self.network.to_layout(torch.zeros(shape, dtype=torch.uint8))
        self.register_buffer("mean", zeros.float())
        self.register_buffer("deviation", torch.tensor(255.0))

    def calibrate(self, stacks: Tensor) -> None:
        """Measure the mean and the standard deviation, if `standardise` is on. Only once."""
        if self.settings.standardise and self.deviation == 255:
            pixels = self.network.to_layout(stacks).float()
            self.mean.copy_(pixels.mean(0).round())  # integers subtract exactly in bfloat16
            self.deviation.copy_((pixels - self.mean).std().clamp(min=1))

    def preprocess(self, stacks: Tensor) -> Tensor:
        """Convert uint8 `stacks` (N, S, H, W, C) to pixels."""
        pixels = self.network.to_layout(stacks).to(next(self.parameters()).dtype)
        return pixels.sub_(self.mean.to(pixels.dtype)).mul_(1 / self.deviation)

    def encode(self, pixels: Tensor) -> LatentDistribution:
        """The posterior q(z | o), (N, Z)."""
        is_large = pixels.device.type == "cpu" and len(pixels) > CPU_CHUNK_SIZE
        if not (is_large and torch.is_grad_enabled()):
            return LatentDistribution(self.network.encode(pixels), self.latent)
        # Gradient checkpointing by chunk saves a gigabyte, and the time to map it.
        chunks = pixels.split(CPU_CHUNK_SIZE)
        logits = [checkpoint(self.network.encode, chunk, use_reentrant=False) for chunk in chunks]
        return LatentDistribution(torch.cat(logits), self.latent)

    def encode_stacks(self, stacks: Tensor) -> LatentDistribution:
        return self.encode(self.preprocess(stacks))

    def decode(self, z: Tensor) -> Tensor:
        """The pixels that `z` (N, Z) reconstructs."""
        return self.network.decode(z)

    def decode_stacks(self, z: Tensor) -> Tensor:
        """The uint8 stacks (N, S, H, W, C) that `z` (N, Z) reconstructs."""
        pixels = self.decode(z) * self.deviation + self.mean
        return self.network.from_layout(pixels.round().clamp(0, 255).to(torch.uint8))

    def compute_squared_error(self, z: Tensor, pixels: Tensor) -> Tensor:
        """Half the summed squared reconstruction error, with intensities from 0 to 1."""
        error = self.decode(z) - pixels
        # This equals e²/2 in value and gradient, with half the memory passes of `square`.
        product = (error * error.detach()).sum().float()
        return (product - product.detach() / 2) * (self.deviation / 255) ** 2
