"""Layers on channels-last images (N, H, W, C), for which CPU kernels are fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Conv(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.movedim(-1, 1)).movedim(1, -1)


class AxialBlock(nn.Module):
    """A residual 3 x 3 convolution, in which each cell also sees its row's and column's maxima."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = Conv(channels, channels, 3, padding=1, bias=False)
        self.mix = nn.Linear(channels, channels)

    def forward(self, cells: Tensor) -> Tensor:
        features, side = self.conv(cells), cells.shape[1]
        planes = features.movedim(-1, 1)
        maxima = F.max_pool2d(planes, (1, side)) + F.max_pool2d(planes, (side, 1))
        mixed: Tensor = self.mix(torch.add(features, maxima.movedim(1, -1), alpha=0.5).relu())
        return cells + mixed


class TwoHotBins(nn.Module):
    """Represents a scalar as weights on the two nearest of K increasing `centers`."""

    centers: Tensor
    gaps: Tensor

    def __init__(self, centers: Tensor) -> None:
        super().__init__()
        gaps = centers.diff()
        self.register_buffer("centers", centers, persistent=False)
        self.register_buffer("gaps", torch.cat([gaps[:1], gaps, gaps[-1:]]), persistent=False)

    def encode(self, values: Tensor) -> Tensor:
        """Probabilities (..., K) whose mean is `values`, clamped to the bins' range."""
        offsets = values.clamp(self.centers[0], self.centers[-1])[..., None] - self.centers
        return (1 - torch.maximum(-offsets / self.gaps[:-1], offsets / self.gaps[1:])).relu()

    def decode(self, logits: Tensor) -> Tensor:
        """The mean (...) of the distribution with `logits` (..., K)."""
        return logits.softmax(-1) @ self.centers


def normalize_features(features: Tensor) -> Tensor:
    return F.rms_norm(features, features.shape[-1:], eps=1e-5)


def encode_one_hot(indices: Tensor, count: int) -> Tensor:
    """Unlike `F.one_hot`, it never synchronizes a GPU."""
    return (indices[..., None] == torch.arange(count, device=indices.device)).float()
