"""Fall statistics on the path: course sections, fall positions, and reading episode outcomes."""

import bisect
import functools
import itertools
import math
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

import msgspec

from ridgeline.common.course import Course, parse_course
from ridgeline.results.groups import get_final_result
from ridgeline.runs.jsonl import RowTailer
from ridgeline.runs.run import Run

CORNER_RADIUS = 1
"""Blocks before and after a corner block that belong to the corner."""


class CourseSection(NamedTuple):
    """A straight or a corner. Straight 1 leads to corner 1, and so on; they sort in that order."""

    number: int
    is_corner: bool

    def __str__(self) -> str:
        return f"{'corner' if self.is_corner else 'straight'} {self.number}"


def is_path_run(run: Run) -> bool:
    return run.flat.get("env.kind") == "path"


def has_gaze_control(run: Run) -> bool:
    return run.flat.get("env.gaze") is True


def get_run_course(run: Run) -> Course | None:
    """Return the run's course, or None if its courses are random."""
    return try_parse_course(str(run.flat.get("env.course")))


@functools.lru_cache(maxsize=4096)
def try_parse_course(text: str) -> Course | None:
    try:
        return parse_course(text)
    except ValueError:
        return None


def get_block_sections(course: Course) -> list[CourseSection]:
    """Return the section of each block. A block adjacent to two corners belongs to the earlier."""
    sections = []
    for number, segment in enumerate(course.segments, start=1):
        for index in range(len(segment)):
            blocks_ahead = len(segment) - 1 - index if number < len(course.segments) else math.inf
            if number > 1 and index < CORNER_RADIUS and blocks_ahead > 0:
                sections.append(CourseSection(number - 1, is_corner=True))
            else:
                sections.append(CourseSection(number, is_corner=blocks_ahead <= CORNER_RADIUS))
    return sections


def compute_corner_fraction(course: Course) -> float:
    """Return the fraction of the course's blocks that belong to a corner."""
    _, sections = _get_course_layout(course.text)
    return sum(section.is_corner for section in sections) / len(sections)


def find_nearest_section(course: Course, x: float, z: float) -> CourseSection:
    """Return the section of the block nearest to (`x`, `z`)."""
    return _find_nearest_section(course.text, x, z)  # text is a much faster cache key


@functools.lru_cache(maxsize=1 << 16)
def _find_nearest_section(course_text: str, x: float, z: float) -> CourseSection:
    centers, sections = _get_course_layout(course_text)
    distances = [math.dist(center, (x, z)) for center in centers]
    return sections[distances.index(min(distances))]


@functools.lru_cache(maxsize=256)
def _get_course_layout(course_text: str) -> tuple[list[tuple[float, float]], list[CourseSection]]:
    """Return the centre and the section of each block."""
    course = parse_course(course_text)
    return [(x + 0.5, z + 0.5) for x, z in course.blocks], get_block_sections(course)


class FallPosition(NamedTuple):
    """The centre of the half-block grid cell in which a fall ended."""

    x: float
    z: float
    course: str = ""
    """The episode's course, if courses are random."""


@dataclass(frozen=True)
class FallStatistics:
    """Outcome counts of a set of episodes on one course."""

    course: Course | None
    """None if courses are random."""
    episode_count: int = 0
    goal_count: int = 0
    positions: Counter[FallPosition] = field(default_factory=Counter)
    mean_pitches: tuple[tuple[float | None, ...], ...] = ()
    """For each run with gaze control, the mean of the episodes' `pitches`."""

    @property
    def fall_count(self) -> int:
        return self.positions.total()

    @property
    def timeout_count(self) -> int:
        return self.episode_count - self.goal_count - self.fall_count

    @functools.cached_property
    def falls_by_section(self) -> dict[CourseSection, int]:
        """Fall counts by the section of the nearest block, in course order."""
        counts = Counter(dict.fromkeys(get_block_sections(self.course), 0) if self.course else {})
        for course, position, count in self._iterate_falls():
            counts[find_nearest_section(course, position.x, position.z)] += count
        return dict(sorted(counts.items()))

    @property
    def corner_fall_count(self) -> int:
        return sum(count for section, count in self.falls_by_section.items() if section.is_corner)

    @property
    def first_straight_fall_count(self) -> int:
        return self.falls_by_section.get(CourseSection(1, is_corner=False), 0)

    @property
    def corner_fraction(self) -> float | None:
        """The expected fraction of falls at corners if falls were uniform over blocks.

        On random courses it is the mean over the falls' courses, or None without falls.
        """
        if self.course:
            return compute_corner_fraction(self.course)
        expected = sum(
            compute_corner_fraction(course) * count for course, _, count in self._iterate_falls()
        )
        return expected / self.fall_count if self.fall_count else None

    def _iterate_falls(self) -> Iterator[tuple[Course, FallPosition, int]]:
        for position, count in self.positions.items():
            if course := self.course or try_parse_course(position.course):
                yield course, position, count


def pool_falls(parts: Iterable[FallStatistics]) -> FallStatistics:
    """Sum the statistics of several seeds."""
    first, *others = parts = list(parts)
    return FallStatistics(
        first.course,
        sum(part.episode_count for part in parts),
        sum(part.goal_count for part in parts),
        sum((part.positions for part in others), first.positions),
        tuple(pitches for part in parts for pitches in part.mean_pitches),
    )


DEFAULT_WINDOW_EPISODES = 1000

_CHUNK_BYTES = 1 << 18
_Coordinate = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class EpisodeWindow(NamedTuple):
    """The `last` training episodes that ended at a step in the range (`after`, `until`]."""

    after: float | None = None
    until: float | None = None
    last: int | None = None

    def __str__(self) -> str:
        words = [f"each run's last {self.last:,}"] if self.last else []
        words += ["training episodes"]
        words += [f"after step {self.after:,.0f}"] if self.after is not None else []
        words += [f"up to step {self.until:,.0f}"] if self.until is not None else []
        return " ".join(words)


class _OutcomeRow(msgspec.Struct, gc=False):
    outcome: str
    x: _Coordinate
    z: _Coordinate
    step: float = 0
    course: str = ""
    pitches: tuple[Annotated[float, msgspec.Meta(ge=-90, le=90)] | None, ...] = ()


class OutcomeReader:
    """Reads episode outcomes from a JSONL file incrementally."""

    def __init__(self, path: Path, course: Course | None) -> None:
        self._tailer = RowTailer(path, _OutcomeRow)
        self._course = course
        self._steps = array("d")
        self._outcomes: list[FallPosition | str] = []  # the position of a fall, else the outcome
        self._pitches: list[Sequence[float]] = []
        # Equal outcomes are interned, so that a row costs one pointer.
        self._interned: dict[FallPosition | str, FallPosition | str] = {}

    @property
    def last_step(self) -> int:
        return int(self._steps[-1]) if self._steps else 0

    def refresh(self, max_chunks: int = sys.maxsize) -> bool:
        """Read at most `max_chunks` x 256 kB of new rows. Return whether anything changed."""
        changed = False
        for _ in range(max_chunks):
            rows, restarted = self._tailer.read(_CHUNK_BYTES)
            if restarted:
                self._steps, self._outcomes, self._pitches = array("d"), [], []
            elif not rows:
                break
            changed, step = True, self._steps[-1] if self._steps else 0
            for row in rows:
                outcome = _quantize_position(row) if row.outcome == "fall" else row.outcome
                self._outcomes.append(self._interned.setdefault(outcome, outcome))
                self._pitches.append(_pack_pitches(row.pitches) if row.pitches else ())
                self._steps.append(step := max(step, row.step))
        return changed

    def count_falls(
        self, after: float | None = None, until: float | None = None, last: int | None = None
    ) -> FallStatistics:
        """Count the episodes in an `EpisodeWindow`; by default, all of them."""
        stop = len(self._steps) if until is None else bisect.bisect_right(self._steps, until)
        start = 0 if after is None else bisect.bisect_right(self._steps, after)
        start = start if last is None else max(start, stop - last)
        counts = Counter(self._outcomes[start:stop])
        positions = Counter(
            {
                outcome: count
                for outcome, count in counts.items()
                if isinstance(outcome, FallPosition)
            }
        )
        pitches = _compute_mean_pitches(self._pitches[start:stop])
        return FallStatistics(
            self._course, counts.total(), counts["goal"], positions, (pitches,) if pitches else ()
        )


def open_training_outcomes(run: Run) -> OutcomeReader:
    """Return a reader of the training episodes, which is empty until `refresh` is called."""
    return OutcomeReader(run.directory.episodes_file, get_run_course(run))


def read_evaluation_falls(run: Run) -> FallStatistics:
    """Return the statistics of the run's final evaluation; empty if it has none."""
    if not run.result:
        return FallStatistics(get_run_course(run))
    reader = OutcomeReader(
        run.directory.get_evaluation_episodes_file(run.result), get_run_course(run)
    )
    reader.refresh()
    return reader.count_falls()


def pool_evaluation_falls(runs: Sequence[Run]) -> FallStatistics:
    """Pool the finished runs or, if none has finished, every run's evaluation so far."""
    return pool_falls(
        map(read_evaluation_falls, [run for run in runs if get_final_result(run)] or runs)
    )


def pool_training_falls(runs: Sequence[Run], window: EpisodeWindow) -> FallStatistics:
    parts = []
    for reader in map(open_training_outcomes, runs):
        reader.refresh()
        parts.append(reader.count_falls(*window))
    return pool_falls(parts)


def _quantize_position(row: _OutcomeRow) -> FallPosition:
    return FallPosition(row.x // 0.5 / 2 + 0.25, row.z // 0.5 / 2 + 0.25, row.course)


def _pack_pitches(pitches: Sequence[float | None]) -> Sequence[float]:
    """Pack as float32, in an eighth of the memory, with NaN for None."""
    return array("f", [math.nan if pitch is None else pitch for pitch in pitches])


def _compute_mean_pitches(episodes: Sequence[Sequence[float]]) -> tuple[float | None, ...]:
    """Return the mean of each pitch bin, over the episodes that reached it."""
    columns = itertools.zip_longest(*filter(None, episodes), fillvalue=math.nan)
    pitches_by_bin = (list(itertools.filterfalse(math.isnan, column)) for column in columns)
    return tuple(fmean(pitches) if pitches else None for pitches in pitches_by_bin)
