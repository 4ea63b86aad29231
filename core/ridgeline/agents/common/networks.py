"""Layers, encoders and weight initialization. B batch, S stacked observations, F features."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WeightedLayer = TypeVar("WeightedLayer", nn.Linear, nn.Conv2d)


def init_he(layer: WeightedLayer, *, is_output: bool = False, bias: float = 0.0) -> WeightedLayer:
    """He uniform initialization, with the gain of a rectifier unless the layer `is_output`."""
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear" if is_output else "relu")
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def init_orthogonal(network: nn.Module, output_layer: nn.Linear, output_gain: float) -> None:
    """Orthogonal initialization of every linear layer, with a gain of sqrt(2) if it is hidden."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            gain = output_gain if layer is output_layer else math.sqrt(2)
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)


def build_mlp(
    sizes: Sequence[int],
    layer_norm: bool,
    dropout: float = 0.0,
    activation: Callable[[], nn.Module] = nn.SiLU,
    init: Callable[[nn.Linear], nn.Linear] | None = init_he,
) -> list[nn.Module]:
    """Hidden layers between consecutive `sizes`. With `init` None they keep torch's weights."""
    layers: list[nn.Module] = []
    for input_size, output_size in itertools.pairwise(sizes):
        linear = nn.Linear(input_size, output_size)
        layers.append(init(linear) if init else linear)
        layers += [nn.LayerNorm(output_size)] if layer_norm else []
        layers.append(activation())
        layers += [nn.Dropout(dropout)] if dropout else []
    return layers


def scale_gradient(value: Tensor, factor: float) -> Tensor:
    """The identity, whose gradient is multiplied by `factor`."""
    constant = value.detach()
    return constant + factor * (value - constant) if factor else constant


def concatenate_frames(stacks: Tensor) -> Tensor:
    """Image stacks (B, S, H, W, C) as (B, H, W, S * C), in half the time of `contiguous`."""
    return torch.cat(stacks.unbind(1), dim=-1)


class ScalarHead(nn.Linear):
    """An output layer of one number, in float32: bfloat16 would round a value of 10 by 0.03."""

    def __init__(self, input_size: int) -> None:
        super().__init__(input_size, 1)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features.float(), self.weight.float(), self.bias.float()).squeeze(-1)


class Encoder(nn.Module):
    """Maps observations (B, S, ...) and a compute dtype to features (B, F)."""

    feature_count: int

    def calibrate(self, stacks: Tensor) -> None:
        """Fit the input normalization to `stacks`, once, before training."""


class NatureCNN(Encoder):
    """The convolutions of Mnih et al. 2015, for images of 64 x 64 pixels."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.feature_count = 64 * 4 * 4
        self.convolutions = nn.Sequential(
            nn.Conv2d(channel_count, 32, 8, stride=4), nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, 3), nn.ReLU(inplace=True),
        )  # fmt: skip

    def forward(self, stacks: Tensor, dtype: torch.dtype) -> Tensor:
        pixels = concatenate_frames(stacks).permute(0, 3, 1, 2)  # (B, S * C, H, W)
        features: Tensor = self.convolutions(pixels.to(dtype).sub_(128).mul_(1 / 64)).flatten(1)
        return features


class VectorEncoder(Encoder):
    """Standardizes each feature."""

    mean: Tensor
    scale: Tensor
    variance_floor = 0.01
    """Limits the gain of a feature that was almost constant during calibration."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.feature_count = feature_count
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))

    def calibrate(self, stacks: Tensor) -> None:
        features = self.extract_features(stacks, torch.float32)
        variance, mean = torch.var_mean(features, dim=0, correction=0)
        self.mean.copy_(mean)
        self.scale.copy_((variance + self.variance_floor).rsqrt())

    def forward(self, stacks: Tensor, dtype: torch.dtype) -> Tensor:
        features = self.extract_features(stacks, dtype)
        return (features - self.mean.to(features.dtype)).mul_(self.scale.to(features.dtype))

    def extract_features(self, stacks: Tensor, dtype: torch.dtype) -> Tensor:
        return stacks.flatten(1)
