"""The path task for both backends: actions, course sampling, rewards, termination and metrics.

N environments, A actions.
"""

import functools
import hashlib
import itertools
import random
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from ridgeline.common.course import RANDOM_COURSE, Course, generate_random_course, parse_course
from ridgeline.envs.base import Envs, Episode, ImageSpace, Indices, Outcome, View
from ridgeline.envs.jit import jit_kernel, make_array_type
from ridgeline.envs.path.physics import (
    BODY_DTYPE,
    BOX_DTYPE,
    LANE_TOP,
    allocate_lanes,
    find_block_index,
    get_frame_shape,
    make_initial_bodies,
    make_lane_boxes,
)
from ridgeline.settings.environments import PathSettings

GOAL_REWARD, FALL_REWARD = 1.0, -1.0
FALL_HEIGHT_THRESHOLD = LANE_TOP - 0.01
"""A body that ends a tick below this height can no longer step up onto the lane."""

OUTCOMES = ("", "goal", "fall", "timeout")
RUNNING, GOAL, FALL, TIMEOUT = range(4)
_TERMINATES = np.isin(range(len(OUTCOMES)), (GOAL, FALL))

EPISODE_STATS_DTYPE = np.dtype(
    [("score", np.float64), ("length", np.int64), ("furthest", np.int64), ("outcome", np.int64)]
)
"""`furthest` is the highest block index reached. The field names are checkpoint keys."""
_INITIAL_STATS = np.zeros(1, dtype=EPISODE_STATS_DTYPE)

HELD_OUT_MODULUS = 5
_MIRROR = str.maketrans("LR", "RL")


class ActionSet(NamedTuple):
    names: tuple[str, ...]
    heads: tuple[tuple[str, ...], ...]
    """Factors of the action space: gaze actions (with `env.gaze`), then movement actions."""
    controls: NDArray[np.float64]
    """(A, 3): `move`, `turn` and `look`, as fractions of full speed forward, right and up."""


def make_action_set(settings: PathSettings) -> ActionSet:
    """Return the product of gaze and movement actions. Those with a constant pitch come first."""
    turns = (*(-rate for rate in reversed(settings.turn_rates)), 0, *settings.turn_rates)
    movements = {
        _format_movement_name(move, turn): (move, turn)
        for move in (0, *settings.speeds)
        for turn in turns
    }
    looks = {"hold": 0.0}
    if settings.gaze:
        looks |= {"up": settings.gaze_rate, "down": -settings.gaze_rate}
    pairs = list(itertools.product(looks, movements))
    return ActionSet(
        names=tuple(f"{movement}+{look}" if looks[look] else movement for look, movement in pairs),
        heads=(tuple(looks), tuple(movements)) if settings.gaze else (tuple(movements),),
        controls=np.array([(*movements[movement], looks[look]) for look, movement in pairs]),
    )


def _format_movement_name(move: float, turn: float) -> str:
    """Return a name such as `forward-left`, or `forward50-left25` below full speed."""
    fractions = {"forward": move, "left": -turn, "right": turn}
    words = (
        word if fraction == 1 else f"{word}{round(100 * fraction)}"
        for word, fraction in fractions.items()
        if fraction > 0
    )
    return "-".join(words) or "wait"


def is_held_out(course: Course) -> bool:
    """Return whether `course`, and with it its mirror image, is reserved for evaluation.

    The split depends on `course.text` alone, so it is the same for every seed, worker and resume.
    """
    key = min(course.text, course.text.translate(_MIRROR))
    return int.from_bytes(hashlib.sha256(key.encode()).digest()) % HELD_OUT_MODULUS == 0


@functools.cache
def get_training_courses(count: int) -> tuple[Course, ...]:
    """Return `count` distinct training courses: a prefix of one sequence that all runs share."""
    rng = random.Random(0)
    courses: dict[str, Course] = {}
    while len(courses) < count:
        if not is_held_out(course := generate_random_course(rng)):
            courses[course.text] = course
    return tuple(courses.values())


def sample_course(settings: PathSettings, rng: random.Random, *, training: bool) -> Course:
    if not settings.training_courses:
        return generate_random_course(rng)
    if training or settings.test_courses == "training":
        return rng.choice(get_training_courses(settings.training_courses))
    while True:
        if is_held_out(course := generate_random_course(rng)):
            return course


class PitchTracker:
    """Accumulates the pitch after each step, in bins along the course."""

    def __init__(self, course: Course, count: int) -> None:
        """`course` must have as many blocks as every course that will be played."""
        self._bin_by_block = np.array([course.get_pitch_bin(i) for i in range(len(course.blocks))])
        self._sums = np.zeros((count, course.pitch_bin_count))
        self._counts = np.zeros((count, course.pitch_bin_count), dtype=np.int64)

    def reset(self, env_indices: Indices) -> None:
        self._sums[env_indices] = self._counts[env_indices] = 0

    def add_step(
        self, env_indices: Indices, block_indices: Indices, pitches: NDArray[np.float64]
    ) -> None:
        bin_indices = env_indices, self._bin_by_block[block_indices]
        self._sums[bin_indices] += pitches
        self._counts[bin_indices] += 1

    def compute_metrics(self, index: int) -> dict[str, Any]:
        """Return the mean `pitch` of the episode, and `pitches`, the mean in each bin reached."""
        steps = np.trim_zeros(self._counts[index], "b").tolist()
        sums = self._sums[index, : len(steps)].tolist()
        return {
            "pitch": round(sum(sums) / sum(steps), 1),
            "pitches": [round(s / n) if n else None for s, n in zip(sums, steps, strict=True)],
        }

    def save(self) -> dict[str, Any]:
        return {"sums": self._sums.copy(), "steps": self._counts.copy()}

    def load(self, state: dict[str, Any]) -> None:
        self._sums[:], self._counts[:] = state["sums"], state["steps"]


def split_record_fields(records: NDArray[np.void]) -> dict[str, NDArray[Any]]:
    """Convert a structured array to one plain array per field, for a checkpoint."""
    return {name: records[name].copy() for name in records.dtype.names or ()}


def restore_record_fields(records: NDArray[np.void], columns: dict[str, NDArray[Any]]) -> None:
    """Invert `split_record_fields`. Fields that an older checkpoint lacks keep their values."""
    for name in columns.keys() & set(records.dtype.names or ()):
        records[name] = columns[name]


class PathTask:
    """Holds each environment's course, and computes rewards and termination from body positions."""

    def __init__(self, settings: PathSettings, count: int, training: bool) -> None:
        self.settings, self.training = settings, training
        self.has_random_courses = settings.course == RANDOM_COURSE
        self.lanes = allocate_lanes(count, settings.course)
        self.episode_stats = np.zeros(count, dtype=EPISODE_STATS_DTYPE)
        initial_course = (
            generate_random_course(random.Random(0))
            if self.has_random_courses
            else parse_course(settings.course)
        )
        self.courses = [initial_course] * count
        self._set_lane(slice(None), initial_course)
        self.goal_index = len(initial_course.blocks) - 1
        self.time_limit = settings.steps_per_block * len(initial_course.blocks)
        self.pitch_tracker = PitchTracker(initial_course, count) if settings.gaze else None

    def reset(self, env_indices: Indices) -> None:
        self.episode_stats[env_indices] = _INITIAL_STATS
        if self.pitch_tracker:
            self.pitch_tracker.reset(env_indices)

    def sample_course(self, index: int, rng: random.Random) -> None:
        """Sample the next course of environment `index`, if courses are random."""
        if self.has_random_courses:
            self.courses[index] = sample_course(self.settings, rng, training=self.training)
            self._set_lane(index, self.courses[index])

    def compute_outcome(self, bodies: NDArray[np.void], env_indices: Indices) -> Outcome:
        """Record one step of `env_indices`, given all N `bodies` after that step."""
        rewards = np.empty(len(env_indices), dtype=np.float32)
        outcomes = np.empty(len(env_indices), dtype=np.int64)
        parameters = self.goal_index, self.time_limit, self.settings.block_reward
        ended_count = _compute_rewards(
            self.episode_stats, bodies, self.lanes, env_indices, *parameters, rewards, outcomes
        )
        if self.pitch_tracker:
            self.pitch_tracker.add_step(
                env_indices,
                self.episode_stats["furthest"][env_indices],
                bodies["pitch"][env_indices],
            )
        ended = env_indices[outcomes != RUNNING].tolist() if ended_count else ()
        return Outcome(
            rewards,
            terminated=_TERMINATES[outcomes],
            truncated=outcomes == TIMEOUT,
            episodes={index: self._make_episode(index, bodies[index]) for index in ended},
        )

    def get_info(self, index: int, body: np.void) -> dict[str, Any]:
        return {
            "x": float(body["x"]),
            "z": float(body["z"]),
            "yaw": (float(body["yaw"]) + 180) % 360 - 180,
            "pitch": float(body["pitch"]),
            "progress": self._compute_progress(int(self.episode_stats[index]["furthest"])),
            "course": self.courses[index].text,
        }

    def save(self) -> dict[str, Any]:
        return {
            "tallies": split_record_fields(self.episode_stats),
            "courses": [course.text for course in self.courses],
            "gaze": self.pitch_tracker.save() if self.pitch_tracker else None,
        }

    def load(self, state: dict[str, Any]) -> None:
        restore_record_fields(self.episode_stats, state["tallies"])
        if self.pitch_tracker:
            self.pitch_tracker.load(state["gaze"])
        if self.has_random_courses:
            self.courses = [parse_course(text) for text in state["courses"]]
            for index, course in enumerate(self.courses):
                self._set_lane(index, course)

    def _set_lane(self, index: int | slice, course: Course) -> None:
        boxes = make_lane_boxes(course)
        self.lanes[index, : len(boxes)] = boxes

    def _make_episode(self, index: int, body: np.void) -> Episode:
        score, length, furthest, outcome = self.episode_stats[index].item()
        episode = {
            "score": round(score, 6),
            "length": length,
            "outcome": OUTCOMES[outcome],
            "progress": self._compute_progress(furthest),
            "x": round(float(body["x"]), 3),
            "z": round(float(body["z"]), 3),
        }
        if self.has_random_courses:
            episode["course"] = self.courses[index].text
        if self.pitch_tracker:
            episode |= self.pitch_tracker.compute_metrics(index)
        return episode

    def _compute_progress(self, furthest: int) -> float:
        return round(100 * furthest / self.goal_index, 2)


@jit_kernel(
    make_array_type(EPISODE_STATS_DTYPE), make_array_type(BODY_DTYPE),
    make_array_type(BOX_DTYPE, 2), make_array_type(np.int64),
    numba.int64, numba.int64, numba.float64, make_array_type(np.float32), make_array_type(np.int64),
)  # fmt: skip
def _compute_rewards(
    episode_stats: Any, bodies: Any, lanes: Any, env_indices: Any,
    goal_index: int, time_limit: int, block_reward: float, rewards: Any, outcomes: Any,
) -> int:  # fmt: skip
    """Fill `rewards` and `outcomes`, and return how many episodes ended."""
    ended_count = 0
    for i in range(len(env_indices)):
        index = env_indices[i]
        stats, body, lane = episode_stats[index], bodies[index], lanes[index]
        stats.length += 1
        if body.y < FALL_HEIGHT_THRESHOLD:
            reward, stats.outcome = FALL_REWARD, FALL
        else:
            # Reaching a block also credits all earlier blocks, including a skipped corner.
            block_index = max(find_block_index(lane, body.x, body.z), stats.furthest)
            reward, stats.furthest = block_reward * (block_index - stats.furthest), block_index
            if block_index == goal_index:
                reward, stats.outcome = reward + GOAL_REWARD, GOAL
            elif stats.length >= time_limit:
                stats.outcome = TIMEOUT
        stats.score += reward
        rewards[i], outcomes[i] = reward, stats.outcome
        ended_count += stats.outcome != RUNNING
    return ended_count


class PathEnvs(Envs):
    """Base of the backends, which update `bodies` and pass them to `task.compute_outcome`."""

    def __init__(self, settings: PathSettings, count: int, training: bool) -> None:
        self.settings, self.count = settings, count
        self.action_set = make_action_set(settings)
        self.action_names = self.action_set.names
        self.task = PathTask(settings, count, training)
        self.bodies = make_initial_bodies(count, settings.pitch)

    @property
    def action_heads(self) -> tuple[tuple[str, ...], ...]:
        return self.action_set.heads

    def get_observation_space(self, view: View) -> ImageSpace:
        return ImageSpace(self.shape(view))

    def shape(self, view: View) -> tuple[int, ...]:
        return get_frame_shape(view)

    def get_info(self, index: int) -> dict[str, Any]:
        return self.task.get_info(index, self.bodies[index])
