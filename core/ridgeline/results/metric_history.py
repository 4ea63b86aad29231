"""A run's logged metrics, read incrementally into NumPy columns and returned as curves."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from ridgeline.errors import InputError, suggest_closest
from ridgeline.results.curves import Curve, FloatArray
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.jsonl import Row, RowTailer
from ridgeline.runs.run import Run

MAX_COLUMNS = 256
"""Further names are ignored, so that memory cannot grow quadratically with the row count."""


class ColumnStore:
    """A growable float column for each numeric field. Missing values are NaN."""

    def __init__(self) -> None:
        self._columns: dict[str, FloatArray] = {}
        self._length = 0
        self._capacity = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, name: str) -> FloatArray:
        if name not in self._columns:
            return np.full(self._length, np.nan)
        return self._columns[name][: self._length]

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def extend(self, rows: Sequence[Row]) -> None:
        start, stop = self._length, self._length + len(rows)
        if stop > self._capacity:
            self._capacity = max(stop, self._capacity * 3 // 2)
            for name in self._columns:
                self._columns[name] = self._pad_to_capacity(self[name])
        names: Row = {}
        for row in rows:
            names |= row
        for name in names:
            if name not in self._columns and len(self._columns) >= MAX_COLUMNS:
                continue
            values = _to_float_array([row.get(name) for row in rows])
            if name not in self._columns:
                if np.isnan(values).all():
                    continue
                self._columns[name] = self._pad_to_capacity(self[name])
            self._columns[name][start:stop] = values
        self._length = stop

    def _pad_to_capacity(self, column: FloatArray) -> FloatArray:
        padded = np.full(self._capacity, np.nan)
        padded[: len(column)] = column
        return padded


def _to_float_array(values: list[Any]) -> FloatArray:
    try:
        return np.fromiter(values, np.float64, len(values))
    except (TypeError, ValueError, OverflowError):
        return np.array([value if _is_number(value) else np.nan for value in values], np.float64)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


Axis = Literal["step", "time"]

CHUNK_BYTES = 1 << 18
"""Bytes per read. Decoding holds the GIL, for a few milliseconds at this size."""

INDEX_COLUMNS = ("step", "time", "done", "total")
"""Columns that index a row and are not metrics."""
_REPEATED_COLUMNS = ("score", "episodes")
"""Columns that a phase's rows only repeat from the last agent step."""


class MetricHistory:
    """A run's metrics and phases. `refresh` reads only what was added since the last call.

    A number logged in a phase that takes no steps is named `phase/name`, as in `cloning/loss`.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.metrics = ColumnStore()
        self.phases: dict[str, ColumnStore] = {}
        self._metric_tailer = RowTailer(directory.metrics_file, Row)
        self._phase_tailer = RowTailer(directory.phases_file, Row)
        self._curve_cache: dict[tuple[str, Axis], tuple[int, Curve]] = {}

    def refresh(self, max_chunks: int = sys.maxsize) -> bool:
        """Read at most `max_chunks` x `CHUNK_BYTES` of rows. Return whether anything changed."""
        changed = False
        for _ in range(max_chunks):
            if not self._read_metrics() | self._read_phases():
                break
            changed = True
        if changed:
            self._curve_cache = {}
        return changed

    @property
    def names(self) -> list[str]:
        """Every metric, `score` first."""
        names = sorted(self.metrics.names, key=lambda name: name != "score")
        return [name for name in names if name not in ("step", "time")] + [
            f"{phase}/{name}"
            for phase, columns in self.phases.items()
            for name in columns.names
            if name not in (*INDEX_COLUMNS, *_REPEATED_COLUMNS)
        ]

    def is_phase_metric(self, name: str) -> bool:
        """Return whether the metric's `step` axis counts phase progress instead of agent steps."""
        return name not in self.metrics.names and name.partition("/")[0] in self.phases

    def get_curve(self, name: str, axis: Axis = "step", smoothing: int = 1) -> Curve:
        """Return a metric by agent steps or by active seconds; empty if it was never logged.

        `smoothing` is a window in rows. The latest curve of each metric and axis is cached.
        """
        cached = self._curve_cache.get((name, axis))
        if cached is None or cached[0] != smoothing:
            cached = self._curve_cache[name, axis] = (
                smoothing,
                self._make_curve(name, axis).smooth(smoothing),
            )
        return cached[1]

    def _make_curve(self, name: str, axis: Axis) -> Curve:
        columns, step_column = self.metrics, "step"
        if self.is_phase_metric(name):
            phase, _, name = name.partition("/")
            columns, step_column = self.phases[phase], "done"
        x = columns[step_column] if axis == "step" else self._to_active_seconds(columns["time"])
        return Curve.from_points(x, columns[name])

    def _to_active_seconds(self, times: FloatArray) -> FloatArray:
        """Convert Unix times to seconds since the start, excluding the gaps between attempts."""
        if not np.isfinite(times).any():
            return times
        logs = [rows["time"] for rows in (self.metrics, *self.phases.values())]
        logs = [log for log in logs if len(log)]
        attempts = [attempt.time for attempt in self.directory.read_attempts()]
        starts = np.sort(attempts or [np.nanmin([np.fmin.reduce(log) for log in logs])])
        ends = starts  # the time of each attempt's last retained row
        for log in logs:
            bounds = _find_attempt_bounds(log, starts)
            ends = np.fmax(ends, np.where(np.diff(bounds) > 0, log[bounds[1:] - 1], starts))
        elapsed_before = (ends - starts).cumsum() - (ends - starts)
        seconds: FloatArray = np.repeat(
            elapsed_before - starts, np.diff(_find_attempt_bounds(times, starts))
        )
        seconds += times
        return np.maximum(seconds, 0, out=seconds)

    def _read_metrics(self) -> bool:
        rows, restarted = self._metric_tailer.read(CHUNK_BYTES)
        if restarted:
            self.metrics = ColumnStore()
        self.metrics.extend(rows)
        return bool(rows) or restarted

    def _read_phases(self) -> bool:
        rows, restarted = self._phase_tailer.read(CHUNK_BYTES)
        phases = {} if restarted else dict(self.phases)
        by_phase: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            by_phase[str(row.get("phase"))].append(row)
        for phase, members in by_phase.items():
            phases.setdefault(phase, ColumnStore()).extend(members)
        self.phases = phases
        return bool(rows) or restarted


def _find_attempt_bounds(times: FloatArray, starts: FloatArray) -> NDArray[np.intp]:
    """Return each attempt's first row index, then the row count; monotonic despite clock skew."""
    return np.maximum.accumulate(
        np.concatenate([[0], times.searchsorted(starts[1:]), [len(times)]])
    )


def read_history(directory: RunDirectory) -> MetricHistory:
    history = MetricHistory(directory)
    history.refresh()
    return history


def read_curves(
    runs_by_label: Mapping[str, Sequence[Run]], name: str, axis: Axis = "step", smoothing: int = 1
) -> dict[str, list[Curve]]:
    """Read metric `name` of each run, by label. Raise `InputError` if no run logged it."""
    curves: dict[str, list[Curve]] = {label: [] for label in runs_by_label}
    known_names: dict[str, None] = {}
    for label, runs in runs_by_label.items():
        for history in (read_history(run.directory) for run in runs):
            known_names |= dict.fromkeys(history.names)
            curves[label].append(history.get_curve(name, axis, smoothing))
    if name not in known_names:
        fix = suggest_closest(name, known_names) if known_names else "They have logged nothing yet."
        raise InputError(f"These runs have no metric {name!r}. {fix}")
    return curves


class _ScoreRow(msgspec.Struct, gc=False):
    step: float
    score: float


def choose_step_interval(steps: int) -> int:
    """Return the averaging interval: 10,000 steps, or a power of ten giving 10 to 2,000 points."""
    interval = 10_000
    while interval > 1 and steps < 10 * interval:
        interval //= 10
    while steps > 2000 * interval:
        interval *= 10
    return interval


def read_interval_scores(directory: RunDirectory, interval: int) -> Curve:
    """Return the mean score of the training episodes that ended in each `interval` of steps.

    A copy made by `export --results` has no episodes; its metrics contain the same means.
    """
    tailer, steps, scores = RowTailer(directory.episodes_file, _ScoreRow), [], []
    while episodes := tailer.read(CHUNK_BYTES)[0]:
        steps.append(np.array([episode.step for episode in episodes]))
        scores.append(np.array([episode.score for episode in episodes]))
    if not steps:
        return read_history(directory).get_curve("score").average_intervals(interval)
    curve = Curve.from_points(np.concatenate(steps), np.concatenate(scores))
    return curve.average_intervals(interval)
