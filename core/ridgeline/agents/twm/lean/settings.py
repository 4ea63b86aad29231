"""The settings that only the `lean` design reads, and its fixed dimensions."""

from operator import attrgetter
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from ridgeline.settings.base import Table
from ridgeline.settings.keys import format_value

if TYPE_CHECKING:
    from ridgeline.agents.twm.settings import TWMSettings

FRAME_SIZE = 64
STACK_SIZE = 4
VIEW_SHAPE = (32, 32, 8)
LOCALIZER_BATCH_SIZE = 16
FRESH_BATCH_SIZE = 64
"""Transitions that are withheld from training until their losses are measured together."""


class LeanSettings(Table, frozen=True):
    """Our own design, in place of the published networks and learning in imagination."""

    enabled: Annotated[bool, Meta(description="Use it. The preset `lean` also sets its rates.")] = (
        False
    )
    envs: Annotated[int, Meta(ge=1, le=64, description="Environments stepped together.")] = 4
    channels: Annotated[int, Meta(ge=2, le=512, description="Channels of the encoder.")] = 32
    width: Annotated[int, Meta(ge=2, le=4096, description="Size of the latent vector.")] = 128
    predicted_q_weight: Annotated[
        float, Meta(ge=0, description="Weight of the Q loss on one-step predicted latents.")
    ] = 0.5
    epsilon: Annotated[
        float, Meta(ge=0, le=0.5, description="Scale of the late exploration rate.")
    ] = 0.03


_UNSUPPORTED_KEYS = (
    "hold", "compile", "actor.reads", "cloning.objective", "cloning.anneal", "cloning.temperature",
    "cloning.replayed", "cloning.freeze", "noise.where", "noise.prefill",
)  # fmt: skip
"""Features of the published design that `lean` lacks. Each must keep its default."""


def check_lean_settings(settings: "TWMSettings") -> None:
    """Raise `ValueError` for a value that `lean` cannot honor."""
    defaults = type(settings)()
    for key in _UNSUPPORTED_KEYS:
        if (value := attrgetter(key)(settings)) != (default := attrgetter(key)(defaults)):
            raise ValueError(
                f"`lean` does not support agent.{key} = {format_value(value)}. "
                f"Set it to {format_value(default)}, or remove the preset `lean`."
            )
    if settings.precision == "bfloat16":
        raise ValueError("`lean` computes in float32. Set agent.precision to float32.")
    sequence_rows = settings.lean.envs * (settings.replay.length + 1)
    if settings.prefill < sequence_rows:
        raise ValueError(
            "Learning needs a whole sequence from each of agent.lean.envs. "
            f"Set agent.prefill to {sequence_rows} or more."
        )
    if settings.replay.capacity < (minimum := sequence_rows + 2 * FRESH_BATCH_SIZE):
        raise ValueError(f"Replay is too small. Set agent.replay.capacity to {minimum} or more.")
