"""Sample statistics over seeds, and Welch's confidence interval for a difference of means."""

import functools
import itertools
import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

CONFIDENCE_LEVEL = 0.95


class ConfidenceInterval(NamedTuple):
    """An estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


class SampleSummary(NamedTuple):
    """Summary statistics of a sample with one value per seed."""

    mean: float
    sd: float | None
    """The sample standard deviation; None if `n` is 1."""
    n: int


def summarize_sample(values: Sequence[float]) -> SampleSummary | None:
    if not (n := len(values)):
        return None
    mean = sum(value / n for value in values)
    sd = math.hypot(*(value - mean for value in values)) / math.sqrt(n - 1) if n > 1 else None
    return SampleSummary(mean, sd, n)


def compute_welch_interval(
    first: SampleSummary, second: SampleSummary
) -> ConfidenceInterval | None:
    """Return Welch's interval for `first.mean - second.mean`; None if either has one seed.

    A bootstrap interval would be far too narrow with the two or three seeds of a typical study.
    """
    if first.sd is None or second.sd is None:
        return None
    difference = first.mean - second.mean
    first_error, second_error = first.sd / math.sqrt(first.n), second.sd / math.sqrt(second.n)
    if not 0 < (error := math.hypot(first_error, second_error)) < math.inf:
        return ConfidenceInterval(difference, difference - error, difference + error)
    degrees_of_freedom = 1 / (
        (first_error / error) ** 4 / (first.n - 1) + (second_error / error) ** 4 / (second.n - 1)
    )
    margin = compute_critical_t(round(degrees_of_freedom, 2)) * error
    return ConfidenceInterval(difference, difference - margin, difference + margin)


@functools.cache
def compute_critical_t(degrees_of_freedom: float) -> float:
    """Return the two-sided critical value of Student's t at `CONFIDENCE_LEVEL`.

    With t = sqrt(df) tan(angle), the density is proportional to cos(angle)^(df - 1), which the
    midpoint rule integrates. Importing scipy.special instead would double the time of `compare`.
    """
    interval_count = 1000
    max_angle = min(math.pi / 2, 10 / math.sqrt(degrees_of_freedom))  # the density is < e^-48 there
    width = max_angle / interval_count
    midpoints = ((index + 0.5) * width for index in range(interval_count))
    densities = (math.cos(angle) ** (degrees_of_freedom - 1) for angle in midpoints)
    areas = [0.0, *itertools.accumulate(densities)]
    target_area = CONFIDENCE_LEVEL * areas[-1]
    index = bisect_left(areas, target_area)
    angle = (index - (areas[index] - target_area) / (areas[index] - areas[index - 1])) * width
    return math.sqrt(degrees_of_freedom) * math.tan(angle)
