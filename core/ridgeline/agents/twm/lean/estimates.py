"""The size and cost of a `lean` run, computed from its settings without importing torch."""

import math
from typing import TYPE_CHECKING

from ridgeline.agents.twm.lean.settings import FRAME_SIZE, VIEW_SHAPE
from ridgeline.settings.base import ResourceEstimate

if TYPE_CHECKING:
    from ridgeline.agents.twm.settings import TWMSettings

_Q_OUTPUTS = 41 * 10
"""With a typical number of actions."""
_LOCALIZER_SAMPLE_FLOPS = 4e7


def estimate_lean_resources(twm: "TWMSettings", steps: int) -> ResourceEstimate:
    channels, width, cloning = twm.lean.channels, twm.lean.width, twm.cloning
    # The weights of each encoder layer, and the number of cells that they are applied to.
    encoder = (
        (64 * channels, 256),
        (19 * channels**2, 64),
        (8 * channels**2, 16),
        (32 * channels * width, 1),
    )
    dynamics_weights, q_weights = 5 * width**2, 2 * width * (width + _Q_OUTPUTS)
    weight_count = sum(weights for weights, _ in encoder) + dynamics_weights + q_weights
    encoder_flops = 2 * sum(weights * cell_count for weights, cell_count in encoder)
    row_count = twm.replay.batch * twm.replay.length
    # A forward and a backward pass cost three forward passes, and the target network adds one.
    update_flops = row_count * (4 * encoder_flops + 2 * (8 * dynamics_weights + 7 * q_weights))
    update_flops += 220 * width**3  # Muon
    cloning_flops = 3 * encoder_flops * cloning.samples if cloning.trains_actor else 0
    prefill_bytes = twm.prefill * 3 * FRAME_SIZE**2
    return ResourceEstimate(
        # Two checkpoints are kept while a third is written. Each has about three float32 numbers
        # per weight: its value, its moving average and its momentum.
        checkpoint_bytes=3 * (3 * 4 * weight_count + prefill_bytes),
        replay_bytes=twm.count_replay_rows(steps) * math.prod(VIEW_SHAPE),
        model_bytes=prefill_bytes + 4 * (5 * weight_count + row_count * 4096 * channels),
        update_flops=update_flops,
        total_flops=twm.count_updates(steps) * update_flops
        + twm.pretrain * _LOCALIZER_SAMPLE_FLOPS
        + cloning_flops,
    )
