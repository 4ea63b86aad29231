"""Logging an agent's progress as metric and episode rows, and measuring throughput."""

import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from ridgeline.agents.base import Progress
from ridgeline.envs.base import Episode
from ridgeline.errors import RidgelineError
from ridgeline.runs.jsonl import Row, append_rows
from ridgeline.runs.lease import Lease

LOG_INTERVAL_SECONDS = 1.0
CURVE_POINTS = 64
RECENT_EPISODES = 100
THROUGHPUT_WINDOW_SECONDS = 30.0


def extract_episode_metrics(episode: Episode) -> dict[str, float]:
    """The values of `episode` that are averaged, by metric name."""
    if not math.isfinite(episode["score"]):
        raise RidgelineError(
            f"An episode's score is {episode['score']}, so a reward was NaN or otherwise not "
            "finite. Fix the environment's step(), then resume with --latest-code."
        )
    metrics = {"score": episode["score"], "length": episode["length"]}
    if "outcome" in episode:
        metrics |= {"progress": episode["progress"], "goal_rate": episode["outcome"] == "goal"}
    if "pitch" in episode:
        metrics["pitch"] = episode["pitch"]
    if "is_success" in episode:
        metrics["success_rate"] = bool(episode["is_success"])
    return metrics


@dataclass
class _LoggerState:
    """Stored in checkpoints, so the field names are part of the run format."""

    step: int = 0
    row_step: int = -1
    """Step of the last row of metrics."""
    sums: dict[str, list[float]] = field(default_factory=dict)
    """Sum and count of each metric since that row."""
    latest: dict[str, float] = field(default_factory=lambda: {"episodes": 0})
    """Metrics that are repeated until they change: the totals and the score."""
    recent: list[float] = field(default_factory=list)
    span: int = 1
    """Steps per point of the curve. It doubles whenever the points run out."""
    curve: list[list[float]] = field(default_factory=list)
    """Sum and count of the scores in each span."""


class MetricLogger:
    def __init__(self, lease: Lease, saved: dict[str, Any] | None = None) -> None:
        self._lease = lease
        self._state = _LoggerState(**saved or {})
        self._episodes: list[Row] = []
        self._progress: Progress | None = None
        self._last_write_time = time.monotonic()

    @property
    def step(self) -> int:
        return self._state.step

    @property
    def is_row_due(self) -> bool:
        return time.monotonic() - self._last_write_time >= LOG_INTERVAL_SECONDS

    def add_progress(self, progress: Progress) -> None:
        state, previous = self._state, self._progress
        if previous and previous.phase != progress.phase:
            self.write_row()
        self._progress, state.step = progress, progress.step
        self.add_means(progress.means)
        state.latest |= progress.totals
        for episode in progress.episodes:
            self.add_means(extract_episode_metrics(episode))
            self._episodes.append({"step": progress.step} | episode)
            self._add_score(float(episode["score"]))

    def add_means(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            total = self._state.sums.setdefault(name, [0.0, 0])
            total[0] += float(value)
            total[1] += 1

    def write_row(self) -> None:
        """Write the accumulated metrics; to `phases.jsonl` while the agent takes no steps."""
        state, progress, directory = self._state, self._progress, self._lease.directory
        self._last_write_time = time.monotonic()
        self.write_episodes()
        if progress and progress.work:
            path, phase_fields = (
                directory.phases_file,
                {"phase": progress.phase, **progress.work._asdict()},
            )
        elif state.step > state.row_step:
            path, phase_fields, state.row_step = directory.metrics_file, {}, state.step
        else:
            return
        means = {name: total / count for name, (total, count) in state.sums.items()}
        state.sums = {}
        if "score" in means:
            state.latest["score"] = means["score"]
        metrics = {name: _round_metric(value) for name, value in (state.latest | means).items()}
        with self._lease.lock():
            append_rows(
                path, [{"step": state.step, "time": round(time.time(), 3)} | phase_fields | metrics]
            )

    def write_episodes(self) -> None:
        if self._episodes:
            with self._lease.lock():
                append_rows(self._lease.directory.episodes_file, self._episodes)
            self._episodes = []

    def get_score_fields(self) -> dict[str, Any]:
        """The `score` and `score_curve` of the run's status."""
        state = self._state
        return {
            "score": _round_metric(fmean(state.recent)) if state.recent else None,
            "score_curve": tuple(
                _round_metric(total / count) for total, count in state.curve if count
            ),
        }

    def save(self) -> dict[str, Any]:
        self.write_episodes()
        return asdict(self._state)

    def _add_score(self, score: float) -> None:
        state = self._state
        state.latest["episodes"] += 1
        state.recent.append(score)
        del state.recent[:-RECENT_EPISODES]
        while state.step >= state.span * CURVE_POINTS:
            pairs = (state.curve[i : i + 2] for i in range(0, len(state.curve), 2))
            state.curve = [[sum(column) for column in zip(*pair, strict=True)] for pair in pairs]
            state.span *= 2
        point = state.step // state.span
        state.curve += [[0.0, 0] for _ in range(point + 1 - len(state.curve))]
        state.curve[point][0] += score
        state.curve[point][1] += 1


def _round_metric(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.7g}")


class ThroughputMeter:
    """The rate over the last 30 seconds, or over the last 20 samples if those span more."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def record_progress(self, done: int) -> None:
        now, samples = time.monotonic(), self._samples
        if samples and (now - samples[-1][0] < 0.25 or done == samples[-1][1]):
            return
        samples.append((now, done))
        while len(samples) > 20 and now - samples[0][0] > THROUGHPUT_WINDOW_SECONDS:
            samples.popleft()

    @property
    def rate(self) -> float | None:
        if len(self._samples) < 2:
            return None
        (start_time, first), (now, last) = self._samples[0], self._samples[-1]
        return (last - first) / (now - start_time)

    def estimate_remaining_seconds(self, remaining: int) -> float | None:
        rate = self.rate
        return remaining / rate if rate else None
