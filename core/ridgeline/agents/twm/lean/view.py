"""Preprocessing: the localizer of the controlled object, and the view that is centered on it.

A map has one value for each of 32 x 32 cells, which are 2 pixels wide.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ridgeline.agents.common.optimizer import Losses
from ridgeline.agents.twm.lean.layers import Conv
from ridgeline.agents.twm.lean.settings import FRAME_SIZE

MAP_SIZE = FRAME_SIZE // 2
VIEW_SCALE = 40.0
"""A view stores values from -3 to 3, times this, as int8."""

_WINDOW = 5
"""Side in cells of the belief's blur, and of the window in which the position is averaged."""
_FOVEA_WIDTHS = (1,) * 8 + (2, 2, 3, 4, 6, 8, 10, 13)
"""Frame pixels per view pixel, from the center outward."""
_LOCALIZER_CHANNELS = 16
_MIN_DEVIATION = 8.0


def _squash(values: Tensor) -> Tensor:
    """Bounds values by 3, so that flashes do not dominate."""
    return 3 * values / (values.abs() + 2)


def _blur_maps(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, _WINDOW, stride=1, padding=_WINDOW // 2)


class LocalizerBatch(NamedTuple):
    attention_logits: Tensor  # (N, cells)
    position_logits: Tensor  # (N, cells)
    action_log_ratios: Tensor
    """(N, cells): log(A * p(action)) of the action that was taken, as each cell predicts it."""
    change: Tensor
    """(N, 1, 64, 64): the magnitude of the change to the next frame."""

    def compute_losses(self, model: object) -> Losses:
        """Inverse dynamics through attention, and the position map's cross-entropy.

        Attention can settle beside an object, so the position map learns where pixels change
        near the cells that predict the action better than chance.
        """
        attention_logits, position_logits, log_ratios, change = self
        has_changed = F.avg_pool2d(change, 4, 2, 1).flatten(1) > 0.01
        log_attention = (attention_logits + (has_changed + 1e-3).log()).log_softmax(1)
        with torch.no_grad():
            evidence = log_attention.exp() * log_ratios.expm1()
            nearby = _blur_maps(evidence.relu().view(-1, 1, MAP_SIZE, MAP_SIZE))
            target = (F.max_pool2d(nearby, 3, 1, 1) * F.avg_pool2d(change, 2).square()).flatten(1)
            target *= evidence.sum(1, True).clamp(0, 2) / (target.sum(1, True) + 1e-9)
            maps = position_logits.softmax(1).view_as(nearby)
        return {
            "inverse_loss": -(log_attention + log_ratios).logsumexp(1).mean(),
            "position_loss": -(target * position_logits.log_softmax(1)).sum(1).mean(),
            "concentration": _WINDOW**2 * _blur_maps(maps).amax((1, 2, 3)).mean(),
        }


class Localizer(nn.Module):
    """Finds the cells whose change identifies the action. It reads squashed foregrounds."""

    def __init__(self, action_count: int) -> None:
        super().__init__()
        self.action_count = action_count
        self.maps, self.inverse = self._build_network(2), self._build_network(action_count)

    def compute_maps(self, previous: Tensor, current: Tensor) -> tuple[Tensor, ...]:
        """The logits (N, cells) of the attention map and of the position map."""
        logits: Tensor = 4 * self.maps(torch.cat([current, previous], -1))
        return logits.flatten(1, 2).unbind(-1)

    def create_batch(self, foregrounds: Tensor, actions: Tensor) -> LocalizerBatch:
        """`foregrounds` (N, 3, 64, 64, 3) are of steps t - 1, t and t + 1, `actions` of step t."""
        previous, current, following = foregrounds.unbind(1)
        change = following - current
        logits = self.inverse(torch.cat([current, 2 * change], -1)).flatten(1, 2)
        indices = actions[:, None, None].expand(-1, logits.shape[1], 1)
        log_ratios = logits.log_softmax(-1).gather(2, indices)[..., 0] + math.log(self.action_count)
        attention_logits, position_logits = self.compute_maps(previous, current)
        magnitude = change.abs().amax(-1)[:, None]
        return LocalizerBatch(attention_logits, position_logits, log_ratios, magnitude)

    @staticmethod
    def _build_network(output_count: int) -> nn.Module:
        channels = _LOCALIZER_CHANNELS
        return nn.Sequential(
            Conv(6, channels, 4, 2, 1),
            nn.ReLU(),
            Conv(channels, channels, 3, 1, 1),
            nn.ReLU(),
            nn.Linear(channels, output_count),
        )


class Preprocessor(nn.Module):
    """Maps stacks to views. It is fitted once, on the prefill."""

    background: Tensor
    deviation: Tensor
    reward_unit: Tensor
    is_fitted: Tensor
    is_egocentric: Tensor
    """Otherwise a view is the whole frame at half its resolution."""
    cell_centers: Tensor
    foveation: Tensor
    halving: Tensor
    area_gain: Tensor

    def __init__(self, action_count: int) -> None:
        super().__init__()
        self.localizer = Localizer(action_count)
        self.register_buffer("background", torch.zeros(FRAME_SIZE, FRAME_SIZE, 3))
        self.register_buffer("deviation", torch.tensor(255.0))
        self.register_buffer("reward_unit", torch.tensor(1.0))
        self.register_buffer("is_fitted", torch.tensor(False))
        self.register_buffer("is_egocentric", torch.tensor(False))

        centers = torch.arange(1.0, FRAME_SIZE, 2)
        widths = torch.tensor(_FOVEA_WIDTHS[::-1] + _FOVEA_WIDTHS, dtype=torch.float32)
        # Averaging dims a small object in the periphery, so the sparse channels are amplified.
        area_gain = (widths[:, None] * widths)[..., None] ** torch.tensor([0.0] * 3 + [0.3] * 5)
        constants = {
            "cell_centers": torch.stack(torch.meshgrid(centers, centers, indexing="ij")),
            "foveation": _build_resampling(widths),
            "halving": _build_resampling(torch.full_like(widths, 2))[FRAME_SIZE // 2],
            "area_gain": area_gain,
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def measure_statistics(self, frames: Tensor, rewards: Tensor) -> None:
        """Set the background from `frames` (N, 64, 64, 3), and the unit from raw `rewards`."""
        self.background.copy_(frames.sort(0).values[len(frames) // 2])
        self.deviation.copy_(self.background.std().clamp(min=_MIN_DEVIATION))
        if len(magnitudes := rewards[rewards != 0].abs()):
            self.reward_unit.copy_(magnitudes.median())

    def scale_rewards(self, rewards: Tensor) -> Tensor:
        return (rewards.sign() * (rewards.abs() / self.reward_unit).sqrt()).clamp(-8, 8)

    def extract_foregrounds(self, frames: Tensor) -> Tensor:
        return _squash((frames - self.background) / self.deviation)

    @torch.no_grad()
    def observe_stacks(
        self, stacks: NDArray[Any], beliefs: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """The views of `stacks`, and the next `beliefs` (N, 32, 32), which start as zeros."""
        device = self.background.device
        frames = torch.as_tensor(stacks, device=device)
        positions, next_beliefs = self.track_positions(frames, torch.tensor(beliefs, device=device))
        return self.compute_views(frames, positions).cpu().numpy(), next_beliefs.cpu().numpy()

    @torch.no_grad()
    def track_positions(self, stacks: Tensor, beliefs: Tensor) -> tuple[Tensor, Tensor]:
        """One step of a Bayes filter: the pixel coordinates (N, 2), and the next `beliefs`."""
        if not self.is_egocentric:
            return beliefs.new_zeros((len(stacks), 2), dtype=torch.long), beliefs
        _, logits = self.localizer.compute_maps(*self.extract_foregrounds(stacks[:, -2:]).unbind(1))
        prior = _blur_maps(beliefs[:, None]).flatten(1) + 1e-5
        posterior = (prior.log() + logits).softmax(1).view(-1, 1, MAP_SIZE, MAP_SIZE)
        moments = _blur_maps(torch.cat([posterior, posterior * self.cell_centers], 1)).flatten(2)
        best = moments.gather(2, moments[:, :1].argmax(2, True).expand(-1, 3, -1))[..., 0]
        positions = (best[:, 1:] / best[:, :1]).round().long().clamp(0, FRAME_SIZE - 1)
        return positions, posterior[:, 0]

    @torch.no_grad()
    def compute_views(self, stacks: Tensor, positions: Tensor) -> Tensor:
        """Channels: the color, the foreground, and the change in grey over 1 and over 3 steps."""
        frames = stacks[:, -1].float()
        changes = [(frames - stacks[:, -1 - lag]).mean(-1, True) for lag in (1, 3)]
        color, foreground = frames - self.background.mean((0, 1)), frames - self.background
        images = torch.cat([color, foreground, *changes], -1)  # (N, 64, 64, 8)
        rows = columns = self.halving
        gain = 1 / self.deviation
        if self.is_egocentric:
            (rows, columns), gain = self.foveation[positions].unbind(1), gain * self.area_gain
        for matrix in (rows, columns):  # each pass resamples axis 1, then swaps the image axes
            images = (matrix @ images.flatten(2)).unflatten(2, images.shape[2:]).transpose(1, 2)
        return (_squash(images * gain) * VIEW_SCALE).round().to(torch.int8).contiguous()


def _build_resampling(widths: Tensor) -> Tensor:
    """Area weights (64 centers, 32, 64) for intervals of `widths`. Outside the frame is zero."""
    pixels = torch.arange(FRAME_SIZE)
    edges = pixels[:, None, None] + (F.pad(widths.cumsum(0), (1, 0)) - widths.sum() / 2)[:, None]
    overlaps = torch.minimum(edges[:, 1:], pixels + 1) - torch.maximum(edges[:, :-1], pixels)
    return overlaps.relu() / widths[:, None]
