"""Action distributions, as NumPy arrays that the caller samples. N environments, A actions."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Distribution(Protocol):
    """A named tuple of parameter arrays (N, ...), with one row per environment."""

    def __iter__(self) -> Iterator[Any]: ...

    def sample(self, rng: np.random.Generator) -> NDArray[Any]:
        """Actions (N, ...) in the environment's action space."""


class Categorical(NamedTuple):
    probabilities: NDArray[Any]
    """(N, A) for `Discrete` actions.

    (N, K, A) for the K independent choices of `MultiDiscrete` or `MultiBinary` actions, where a
    choice with fewer than A alternatives is padded with zeros.
    """

    def sample(self, rng: np.random.Generator) -> NDArray[np.int64]:
        return draw_actions(self.probabilities, rng)


class DiagonalGaussian(NamedTuple):
    """For `Box` actions, which the environment clips to its bounds."""

    mean: NDArray[Any]
    """(N, ...)"""
    std: NDArray[Any]
    """Of the same shape; 0 for a deterministic policy."""

    def sample(self, rng: np.random.Generator) -> NDArray[Any]:
        actions: NDArray[Any] = self.mean + self.std * rng.standard_normal(self.mean.shape)
        return actions.astype(self.mean.dtype)


def draw_actions(probabilities: NDArray[Any], generator: np.random.Generator) -> NDArray[np.int64]:
    """Sample an index along the last axis of `probabilities` (..., A)."""
    cumulative = probabilities.cumsum(axis=-1)
    threshold = generator.random((*cumulative.shape[:-1], 1)) * cumulative[..., -1:]
    actions: NDArray[np.int64] = (cumulative <= threshold).sum(axis=-1)
    return actions
