"""Aggregates over games, with stratified bootstrap intervals (Agarwal et al. 2021).

D bootstrap resamples, G games, R runs of one game.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ridgeline.results.curves import FloatArray
from ridgeline.results.statistics import CONFIDENCE_LEVEL, ConfidenceInterval

RESAMPLE_COUNT = 50_000

ScoresByGame = tuple[tuple[float, ...], ...]
"""For each game, the normalised score of each run. Games may have different numbers of runs."""

_MAX_BATCH_VALUES = 1_000_000


@functools.lru_cache(maxsize=1024)
def compute_aggregates(scores: ScoresByGame) -> dict[str, ConfidenceInterval]:
    """Return the `mean`, `median`, `iqm` and `optimality_gap` of `scores`."""
    intervals = _compute_bootstrap_intervals(scores, _aggregate_resamples)
    return dict(zip(("mean", "median", "iqm", "optimality_gap"), intervals, strict=True))


@functools.lru_cache(maxsize=1024)
def compute_probability_of_improvement(
    first: ScoresByGame, second: ScoresByGame
) -> ConfidenceInterval:
    """Return the probability that a run of `first` outscores one of `second` on a random game."""
    # Only the order matters, so scores are replaced by their ranks within the game.
    ranks = [np.unique(x + y, return_inverse=True)[1] for x, y in zip(first, second, strict=True)]
    rank_counts = [int(game.max()) + 1 for game in ranks]
    split = [np.split(game, [len(x)]) for game, x in zip(ranks, first, strict=True)]

    def compute_probability(resamples: Sequence[FloatArray]) -> FloatArray:
        first_ranks, second_ranks = resamples[: len(first)], resamples[len(first) :]
        win_rates = [
            _compute_win_rate(x, y, rank_count)
            for x, y, rank_count in zip(first_ranks, second_ranks, rank_counts, strict=True)
        ]
        return np.asarray(np.mean(win_rates, axis=0)[None])

    return _compute_bootstrap_intervals(
        [x for x, _ in split] + [y for _, y in split], compute_probability
    )[0]


def _compute_bootstrap_intervals(
    scores: Sequence[ArrayLike], statistics: Callable[[Sequence[FloatArray]], FloatArray]
) -> list[ConfidenceInterval]:
    """Resample within each stratum. `statistics` maps their (D, R) arrays to (statistics, D)."""
    strata = [np.sort(runs) for runs in scores]  # makes the result independent of run order
    rng = np.random.default_rng(0)
    batch_size = max(1, _MAX_BATCH_VALUES // sum(map(len, strata)))
    batches = []
    for start in range(0, RESAMPLE_COUNT, batch_size):
        count = min(batch_size, RESAMPLE_COUNT - start)
        batches.append(statistics([rng.choice(runs, (count, len(runs))) for runs in strata]))
    tail = (1 - CONFIDENCE_LEVEL) / 2
    low, high = np.quantile(np.concatenate(batches, axis=1), [tail, 1 - tail], axis=1)
    values = statistics([runs[None] for runs in strata])[:, 0]
    return [ConfidenceInterval(*map(float, row)) for row in zip(values, low, high, strict=True)]


def _aggregate_resamples(games: Sequence[FloatArray]) -> FloatArray:
    means = np.stack([game.mean(axis=1) for game in games], axis=1)  # (D, G)
    pooled = np.sort(np.concatenate(games, axis=1), axis=1)  # (D, all runs)
    quarter = pooled.shape[1] // 4
    middle = pooled[:, quarter : pooled.shape[1] - quarter]
    gap = 1 - np.minimum(pooled, 1).mean(axis=1)
    return np.stack([means.mean(axis=1), np.median(means, axis=1), middle.mean(axis=1), gap])


def _compute_win_rate(
    first_ranks: FloatArray, second_ranks: FloatArray, rank_count: int
) -> FloatArray:
    """Return the fraction (D,) of pairs in which the first rank (D, R) is higher; ties are 0.5."""
    offsets = np.arange(len(first_ranks))[:, None] * rank_count
    tie_counts = np.bincount(
        (second_ranks + offsets).astype(int).ravel(), minlength=len(first_ranks) * rank_count
    )
    win_counts = tie_counts.reshape(-1, rank_count).cumsum(axis=1).ravel() - tie_counts / 2
    return np.asarray(
        win_counts[(first_ranks + offsets).astype(int)].mean(axis=1) / second_ranks.shape[1]
    )
