"""The messages between the console and the playback subprocess of `watch`."""

from typing import Any

import msgspec


class Steering(msgspec.Struct, frozen=True):
    """An offset along a principal component of the actor's first hidden layer."""

    component: int = 0
    """Zero-based, modulo the component count."""
    strength: float = 5
    """In standard deviations."""


class PlaybackRequest(msgspec.Struct, frozen=True):
    steps: int = 1
    """Steps until the next frame, unless the episode ends. 0 renders the same step again."""
    steering: Steering | None = None


class SteeringEffect(msgspec.Struct, frozen=True):
    """The effect of `steering` on the policy at the current observation."""

    steering: Steering
    component_count: int
    explained_variance_ratio: float
    """Of the selected component."""
    changed_action_fraction: float
    """The total variation distance between the steered and the unsteered policy."""
    noise_scale: float | None
    """The training noise's maximum scale; None if the components were fitted on rollouts."""


class ActionProbability(msgspec.Struct, frozen=True):
    name: str
    taken: bool
    """Whether this action was the last one taken."""
    probability: float
    unsteered_probability: float


class RgbImage(msgspec.Struct, frozen=True):
    rgb: bytes
    """Row-major, three bytes per pixel."""
    width: int
    height: int


class PlaybackFrame(msgspec.Struct, frozen=True):
    checkpoint_step: int
    episode: int
    """One-based."""
    length: int
    score: float
    """The return of the current episode so far."""
    outcome: str
    """`goal`, `fall`, `timeout` or `over` on an episode's last step; otherwise empty."""
    action_heads: list[list[ActionProbability]]
    """The last step's policy for each of `Envs.action_heads`; empty unless discrete."""
    value: float
    info: dict[str, Any]
    """From `Envs.get_info`."""
    image: RgbImage | None = None
    vector: tuple[float, ...] = ()
    """The observation, if it is not an image."""
    imagined_image: RgbImage | None = None
    imagined_steps: int = 0
    """Open-loop steps since the world model's last real observation."""
    steering_effect: SteeringEffect | None = None
    notice: str = ""
