"""The interface of a vectorized environment, and callbacks for its blocking waits.

N environments; H, W, C image height, width and channels; F vector features.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ridgeline.errors import RidgelineError

Indices = NDArray[np.int64]

Normalize = Callable[[NDArray[np.float32]], NDArray[np.float32]]
"""Maps a batch of vector features (N, F) to their normalized values."""

Episode = dict[str, Any]
"""A row of `episodes.jsonl`: the raw `score`, the `length`, and the task's own columns."""


class View(NamedTuple):
    """The image preprocessing that an agent requests. Environments without images ignore it."""

    size: int | None = None
    """Height and width in pixels; None for the environment's own shape."""
    grey: bool = False
    memory: bool = False
    """Observe the Atari console's 128 bytes of RAM instead of its screen."""


class ImageSpace(spaces.Box):
    """The space of uint8 images (H, W, C). An observation is an image only if its space is this."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(0, 255, shape, np.uint8)


def get_space_name(space: spaces.Space[Any]) -> str:
    """The name of the Gymnasium class of `space`, also for a user's subclass of it."""
    classes = type(space).__mro__
    return next(base.__name__ for base in classes if base.__module__.startswith("gymnasium."))


class Outcome(NamedTuple):
    """The result of one step, with one element per stepped environment."""

    rewards: NDArray[np.float32]
    """Raw: any clipping or scaling is the agent's."""
    terminated: NDArray[np.bool_]
    """A terminal state: game over, goal, fall, or in Atari training a lost life."""
    truncated: NDArray[np.bool_]
    """Ended in a non-terminal state, so returns bootstrap from the last observation."""
    episodes: dict[int, Episode]
    """Completed episodes by environment index. A lost life or a discarded episode adds none."""

    @property
    def ended(self) -> NDArray[np.bool_]:
        return self.terminated | self.truncated


class Envs(ABC):
    """A batch of environments, of which `env_indices` selects some.

    There is no autoreset: after an episode's last step, `observe` returns its final observation
    until `reset` is called. Construction is cheap and connects to no other process.
    """

    count: int
    """N. A backend may provide fewer environments than requested."""
    action_names: tuple[str, ...]
    """Of `Discrete` actions. With another action space, reading it raises `InputError`."""
    time_limit: int | None = None
    """The maximum length of an episode, if the backend enforces one itself."""
    min_feature_stds: NDArray[np.float64] | None = None
    """(F,): the least divisor in each feature's normalization, or 0 to leave that feature as it
    is. None if no feature is normalized."""
    is_training = False
    """Whether its observations update the statistics of normalization."""

    @property
    def action_space(self) -> spaces.Space[Any]:
        """The space of one environment's action. Discrete actions start at 0."""
        return spaces.Discrete(len(self.action_names))

    @property
    def action_heads(self) -> tuple[tuple[str, ...], ...]:
        """The factors of an action. The actions are their Cartesian product, in row-major order."""
        return (self.action_names,)

    @abstractmethod
    def get_observation_space(self, view: View) -> spaces.Box:
        """The space of one observation that `observe` returns."""

    @abstractmethod
    def shape(self, view: View) -> tuple[int, ...]:
        """The shape of one observation: (H, W, C) for an image, (F,) for a vector."""

    @abstractmethod
    def reset(self, env_indices: Indices) -> None:
        """Start the next episode. It must precede an environment's first step."""

    @abstractmethod
    def step(self, actions: NDArray[Any], env_indices: Indices) -> Outcome:
        """Take `actions[i]`, an element of `action_space`, in environment `env_indices[i]`."""

    @abstractmethod
    def observe(self, view: View, env_indices: Indices) -> NDArray[Any]:
        """A new array of observations: uint8 for images and RAM, float32 for other vectors."""

    def observe_normalized(
        self, view: View, env_indices: Indices, normalize: Normalize | None
    ) -> NDArray[Any]:
        """As `observe`, with `normalize` applied to the features of `min_feature_stds`."""
        return self.observe(view, env_indices)

    def save(self) -> dict[str, Any] | None:
        """The state for an exact resume (arrays, numbers, strings, bytes); None if unsupported."""
        return None

    def load(self, state: dict[str, Any]) -> None:
        """Restore the `state` from `save`, instead of the first `reset`."""
        raise NotImplementedError

    def get_info(self, index: int) -> dict[str, Any]:
        """Values that playback displays with the observation, such as the position on the path."""
        return {}

    def close(self) -> None:  # noqa: B027 - most backends hold no resources
        """Release resources outside this process."""


class EnvUnavailableError(RidgelineError):
    """A wait was aborted. Only `Envs.reset` raises it, so the agent's state is safe to save."""


_wait_callbacks: list[Callable[[str], None]] = []


@contextlib.contextmanager
def register_wait_callback(callback: Callable[[str], None]) -> Iterator[None]:
    """Call `callback(reason)` periodically while an environment blocks, which can take minutes.

    The callback can report the reason, or abort the wait by raising `EnvUnavailableError`.
    """
    _wait_callbacks.append(callback)
    try:
        yield
    finally:
        _wait_callbacks.remove(callback)


def notify_waiting(reason: str) -> None:
    for callback in _wait_callbacks:
        callback(reason)
