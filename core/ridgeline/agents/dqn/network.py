"""The Q-network. B batch, S stacked observations, A actions."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ridgeline.agents.common.networks import Encoder, VectorEncoder, build_mlp


class QNetwork(nn.Module):
    """Two hidden layers with LayerNorm, and a dueling head."""

    def __init__(self, encoder: Encoder, width: int, action_count: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.reader = encoder  # the attribute names are checkpoint keys
        sizes = (encoder.feature_count, width, width // 2)
        relu = functools.partial(nn.ReLU, inplace=True)
        self.hidden = nn.Sequential(*build_mlp(sizes, layer_norm=True, activation=relu, init=None))
        self.head = nn.Linear(width // 2, 1 + action_count)
        self.reward_scale = 1.0
        """The reward that a Q-value of 1 stands for."""

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def forward(self, stacks: Tensor) -> Tensor:
        """Map observations (B, S, ...) to Q-values (B, A)."""
        with torch.autocast(stacks.device.type, self.dtype, enabled=self.dtype != torch.float32):
            hidden = self.hidden(self.reader(stacks, self.dtype))
        # In float32: the differences between actions are far below bfloat16's resolution.
        value, advantages = self.head(hidden.float()).tensor_split([1], dim=1)
        q_values: Tensor = value + advantages - advantages.mean(dim=1, keepdim=True)
        return q_values

    def copy_for_inference(self) -> "QNetwork":
        """A copy with its weights in `dtype`, which avoids converting them on every call."""
        network = copy.deepcopy(self)
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer is not network.head:
                layer.to(self.dtype)
        return network


class RamEncoder(VectorEncoder):
    """Expands each byte of Atari RAM to 10 features: its value, a screen column and 8 bits."""

    byte_features: Tensor
    variance_floor = 0.1

    def __init__(self, byte_count: int) -> None:
        super().__init__(byte_count * 10)
        byte = torch.arange(256)[:, None]
        bits = (byte >> torch.arange(8)) & 1
        # The console positions a sprite by a coarse step of 15 pixels and a signed fine offset,
        # and many games store these as the two nibbles of one byte.
        column = 15 * (byte & 15) - (((byte >> 4) ^ 8) - 8)
        # Scaled so that a position outweighs a single bit, which is often noise.
        features = torch.cat([byte / 128, column / 128, bits / 4], dim=1)  # (256, 10)
        self.register_buffer("byte_features", features, persistent=False)

    def extract_features(self, stacks: Tensor, dtype: torch.dtype) -> Tensor:
        return F.embedding(stacks.int(), self.byte_features.to(dtype)).flatten(1)
