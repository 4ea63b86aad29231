"""Curves: smoothing, binning and merging seeds, and pitch curves along the course. B bins."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ridgeline.common.course import RANDOM_COURSE_BLOCKS, Course
from ridgeline.results.falls import FallStatistics

FloatArray = NDArray[np.float64]


class Trace(NamedTuple):
    """One or more binned curves. All arrays are (B,); the values are NaN where `n` is 0."""

    x: FloatArray
    """The centre of each bin."""
    mean: FloatArray
    low: FloatArray
    """The minimum in the bin, over rows and seeds."""
    high: FloatArray
    n: NDArray[np.int64]
    """The number of curves that cover the bin."""


class Curve(NamedTuple):
    """Finite values `y` at non-decreasing coordinates `x`."""

    x: FloatArray
    y: FloatArray

    @classmethod
    def from_points(cls, x: FloatArray, y: FloatArray) -> "Curve":
        """Build a curve from the points where both `x` and `y` are finite, sorted by `x`."""
        if not (is_finite := np.isfinite(x) & np.isfinite(y)).all():
            x, y = x[is_finite], y[is_finite]
        if (x[1:] < x[:-1]).any():
            order = x.argsort(kind="stable")
            x, y = x[order], y[order]
        return cls(x, y)

    def smooth(self, window: int) -> "Curve":
        """Return the trailing moving average over at most `window` rows."""
        if window <= 1 or not len(self.y):
            return self
        sums = self.y.cumsum()
        means = np.empty_like(sums)
        head = min(window, len(sums))
        means[:head] = sums[:head] / np.arange(1, head + 1)
        np.subtract(sums[head:], sums[:-head], out=means[head:])
        means[head:] /= window
        return Curve(self.x, means)

    def to_bins(self, start: float, stop: float, bins: int) -> Trace:
        """Divide the closed range from `start` to `stop` into `bins` equal bins.

        Each bin keeps its minimum and maximum, so spikes survive downsampling. An empty bin between
        two rows is linearly interpolated.
        """
        edges = np.linspace(start, stop, bins + 1)
        centers = (edges[:-1] + edges[1:]) / 2
        if not len(self.x):
            nans = np.full(bins, np.nan)
            return Trace(centers, nans, nans, nans, np.zeros(bins, np.int64))
        boundaries = self.x.searchsorted(edges)
        boundaries[-1] = self.x.searchsorted(stop, side="right")
        counts = np.diff(boundaries)
        is_filled = counts > 0
        mean = np.interp(centers, self.x, self.y, left=np.nan, right=np.nan)
        low, high = mean.copy(), mean.copy()
        values, start_indices = self.y[: boundaries[-1]], boundaries[:-1][is_filled]
        mean[is_filled] = np.add.reduceat(values, start_indices) / counts[is_filled]
        low[is_filled] = np.minimum.reduceat(values, start_indices)
        high[is_filled] = np.maximum.reduceat(values, start_indices)
        return Trace(centers, mean, low, high, np.isfinite(mean).astype(np.int64))

    def average_intervals(self, interval: int) -> "Curve":
        """Return the mean of each non-empty `interval` of x, located at the interval's end."""
        intervals, index = np.unique(np.maximum(np.ceil(self.x / interval), 1), return_inverse=True)
        return Curve(intervals * interval, np.bincount(index, self.y) / np.bincount(index))


def compute_x_range(curves: Iterable[Curve]) -> tuple[float, float]:
    """Return a non-empty range of x that starts at 0 and contains every curve."""
    return 0.0, max((float(curve.x[-1]) for curve in curves if len(curve.x)), default=0.0) or 1.0


def merge_curves(curves: Sequence[Curve], start: float, stop: float, bins: int) -> Trace:
    """Merge seeds into one trace: the mean of their means, and their minimum and maximum."""
    traces = [curve.to_bins(start, stop, bins) for curve in curves]
    n = np.sum([trace.n for trace in traces], axis=0)
    total = np.nansum([trace.mean for trace in traces], axis=0)
    return Trace(
        traces[0].x,
        np.where(n > 0, total / np.maximum(n, 1), np.nan),
        np.fmin.reduce([trace.low for trace in traces]),
        np.fmax.reduce([trace.high for trace in traces]),
        n,
    )


PROGRESS_RANGE = (0.0, 100.0)
"""The range of an episode's `progress`, in percent."""


def compute_pitch_curves(falls_by_label: Mapping[str, FallStatistics]) -> dict[str, list[Curve]]:
    """Return each run's mean pitch by progress, for the labels that recorded pitches."""
    return {
        label: [_make_pitch_curve(pitches, falls.course) for pitches in falls.mean_pitches]
        for label, falls in falls_by_label.items()
        if falls.mean_pitches
    }


def get_course_ticks(falls_by_label: Mapping[str, FallStatistics]) -> dict[float, str]:
    """Return start, corner and goal labels by progress; empty unless all curves share a course."""
    course, *others = {falls.course for falls in falls_by_label.values() if falls.mean_pitches}
    if others or not course:
        return {}
    corners = {block: str(number) for number, block in enumerate(course.corners, start=1)}
    names = corners | {course.start: "S", course.goal: "G"}
    last = len(course.blocks) - 1
    return {100 * i / last: names[block] for i, block in enumerate(course.blocks) if block in names}


def make_pitch_rows(falls_by_label: Mapping[str, FallStatistics]) -> Iterator[dict[str, object]]:
    for label, curves in compute_pitch_curves(falls_by_label).items():
        for number, curve in enumerate(curves, start=1):
            for progress, pitch in zip(curve.x.tolist(), curve.y.tolist(), strict=True):
                yield {"group": label, "curve": number, "progress": progress, "pitch": pitch}


def _make_pitch_curve(pitches: tuple[float | None, ...], course: Course | None) -> Curve:
    """Locate each mean pitch at the centre of the blocks in its pitch bin."""
    block_count = len(course.blocks) if course else RANDOM_COURSE_BLOCKS
    bin_indices = [course.get_pitch_bin(index) if course else index for index in range(block_count)]
    centers = np.bincount(bin_indices, np.linspace(*PROGRESS_RANGE, block_count)) / np.bincount(
        bin_indices
    )
    return Curve.from_points(centers[: len(pitches)], np.array(pitches[: len(centers)], np.float64))
