"""Normalization of vector observations by running statistics. F features, W worker processes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ridgeline.errors import InputError, RidgelineError
from ridgeline.settings.environments import GymSettings
from ridgeline.settings.schema import EnvSettings

WEIGHTS_KEY = "observation_statistics"
"""The statistics' name among an agent's weights. They must stay in float64."""
MAX_STANDARD_SCORE = 10.0

Vectors = NDArray[np.float32]


class Normalizer:
    """Maps x to clip((x - mean) / max(std, min_std), -10, 10). Without data it is the identity.

    Each process updates its own row of the statistics and reads the combination of all rows, so
    no update is lost and no lock is needed.
    """

    def __init__(self, env: EnvSettings, worker_count: int = 1) -> None:
        self.is_enabled = isinstance(env, GymSettings) and env.normalize
        self.worker_index = 0
        self._moments = torch.zeros(worker_count, 3, 0, dtype=torch.float64)
        """(W, 3, F): the count, the mean and the sum of squared deviations from it."""
        self._min_stds = np.zeros(0)

    def configure_features(self, min_stds: NDArray[np.float64] | None) -> None:
        """Take `Envs.min_feature_stds`. It must precede any use, and `share_memory`."""
        if min_stds is None or not self.is_enabled:
            self.is_enabled = False
            return
        worker_count, _, feature_count = self._moments.shape
        if not feature_count:
            self._moments = self._moments.new_zeros(worker_count, 3, len(min_stds))
        elif feature_count != len(min_stds):
            raise InputError(
                f"The weights are for {feature_count} observation features, and this environment "
                f"has {len(min_stds)}. Use an environment with the same observations."
            )
        self._min_stds = min_stds

    def share_memory(self) -> None:
        self._moments.share_memory_()

    def update(self, vectors: Vectors) -> None:
        """Add `vectors` (N, F) by the parallel algorithm of Chan et al."""
        if not self.is_enabled or not len(vectors):
            return
        count, mean, squares = self._moments.numpy()[self.worker_index]
        deviations = vectors - (mean if count[0] else vectors[0].astype(np.float64))
        total, new_count = deviations.sum(axis=0), count[0] + len(vectors)
        if not np.isfinite(total).all():
            raise RidgelineError(
                f"Feature {np.isfinite(total).argmin()} of an observation is NaN or infinite. "
                "Fix the environment, then resume with --latest-code."
            )
        shift = total / new_count
        squares += np.einsum("nf,nf->f", deviations, deviations) - total * shift
        mean += shift if count[0] else vectors[0] + shift
        count[:] = new_count

    def normalize(self, vectors: Vectors) -> Vectors:
        """`vectors` (..., F), normalized. The statistics do not change."""
        if not self.is_enabled:
            return vectors
        count, mean, squares = self._combine_rows()
        if not count[0]:
            return vectors
        is_scaled = self._min_stds > 0
        stds = np.maximum(np.sqrt(np.abs(squares) / count), self._min_stds + ~is_scaled)
        scores = (vectors - mean.astype(np.float32)) / stds.astype(np.float32)
        return np.where(is_scaled, scores.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE), vectors)

    def update_and_normalize(self, vectors: Vectors) -> Vectors:
        self.update(vectors)
        return self.normalize(vectors)

    def save(self) -> dict[str, Tensor]:
        """The entry to add to an agent's weights, if there are statistics."""
        if not self.is_enabled or not self._moments.any():
            return {}
        return {WEIGHTS_KEY: torch.tensor(self._combine_rows())}

    def load(self, moments: Tensor | None) -> None:
        """Weights without `moments` were trained on raw observations, and keep receiving them."""
        self.is_enabled = moments is not None
        if moments is not None:
            self._moments = self._moments.new_zeros(len(self._moments), *moments.shape)
            self._moments[0] = moments

    def _combine_rows(self) -> NDArray[np.float64]:
        rows: NDArray[np.float64] = self._moments.numpy()
        if len(rows) == 1:
            return np.asarray(rows[0])
        counts, means, squares = rows.copy().swapaxes(0, 1)  # other processes keep writing
        count = counts.sum(axis=0)
        mean = (counts * means).sum(axis=0) / np.maximum(count, 1)
        return np.stack([count, mean, (squares + counts * (means - mean) ** 2).sum(axis=0)])
