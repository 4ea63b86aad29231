"""Course geometry, in Minecraft's coordinates.

The agent starts on block (0, 0) and faces +z, with +x on its left. Block (x, z) covers x to x + 1
and z to z + 1. A map with +z up must therefore draw +x to the left.
"""

import functools
import itertools
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

DEFAULT_COURSE = "6,R5,L5,L5,R5"
RANDOM_COURSE = "random"
"""The value of `env.course` that generates a new course for each episode."""

MAX_BLOCKS = 1000
MAX_CHARACTERS = 10_000
RANDOM_COURSE_BLOCKS = 26
"""The length of `DEFAULT_COURSE`, so that returns on the two are comparable."""
RANDOM_SEGMENT_LENGTHS = range(3, 8)
MAX_PITCH_BINS = 32


class Block(NamedTuple):
    x: int
    z: int


class Bounds(NamedTuple):
    """A rectangle of blocks with inclusive bounds."""

    min_x: int
    min_z: int
    max_x: int
    max_z: int

    @classmethod
    def from_blocks(cls, *blocks: Block) -> "Bounds":
        xs, zs = zip(*blocks, strict=True)
        return cls(min(xs), min(zs), max(xs), max(zs))


@dataclass(frozen=True)
class Course:
    """A lane one block wide. Make one with `parse_course` or `generate_random_course`."""

    text: str
    """The canonical form, such as `6,R5,L5`."""
    segments: tuple[tuple[Block, ...], ...]
    """Straight segments. A corner block belongs to the segment that it ends."""

    @functools.cached_property
    def blocks(self) -> tuple[Block, ...]:
        """In walking order, start and goal included."""
        return tuple(block for segment in self.segments for block in segment)

    @property
    def start(self) -> Block:
        return self.blocks[0]

    @property
    def goal(self) -> Block:
        return self.blocks[-1]

    @property
    def corners(self) -> tuple[Block, ...]:
        return tuple(segment[-1] for segment in self.segments[:-1])

    @property
    def bounds(self) -> Bounds:
        return Bounds.from_blocks(*self.blocks)

    @property
    def pitch_bin_count(self) -> int:
        """The number of equal bins in which pitch is recorded; one per block on a short course."""
        return min(len(self.blocks), MAX_PITCH_BINS)

    def get_pitch_bin(self, block_index: int) -> int:
        return block_index * self.pitch_bin_count // len(self.blocks)


def normalize_course_text(text: str) -> str:
    """Return the canonical form of a course or of `random`. Raises as `parse_course` does."""
    return RANDOM_COURSE if text.strip().lower() == RANDOM_COURSE else parse_course(text).text


def parse_course(text: str) -> Course:
    """Raises `ValueError` with the cause and the fix if `text` is invalid."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the course has over {MAX_CHARACTERS:,} characters. Shorten it.")
    return _build_course(list(_parse_segments(text)))


def generate_random_course(rng: random.Random) -> Course:
    """Rejection-sample a course of `RANDOM_COURSE_BLOCKS` blocks."""
    while True:
        lengths: list[int] = []
        while (remaining := RANDOM_COURSE_BLOCKS - sum(lengths)) > RANDOM_SEGMENT_LENGTHS[-1]:
            max_length = remaining - RANDOM_SEGMENT_LENGTHS[0]
            lengths.append(rng.choice([n for n in RANDOM_SEGMENT_LENGTHS if n <= max_length]))
        turns = ["", *rng.choices("LR", k=len(lengths))]
        try:
            return _build_course(list(zip(turns, [*lengths, remaining], strict=True)))
        except ValueError:
            continue  # The course intersects itself.


def _parse_segments(text: str) -> Iterator[tuple[str, int]]:
    """Yield each segment's turn (empty for the first) and length."""
    for number, token in enumerate(text.split(","), start=1):
        match = re.fullmatch(r"([LR]?)\s*0*([1-9][0-9]*)", token.strip().upper())
        if not match or bool(match[1]) != (number > 1):
            expected = "L or R and a length" if number > 1 else "a number of blocks ahead"
            raise ValueError(
                f"course segment {number} ({token.strip()[:20]!r}) must be {expected}, at least 1. "
                f"Write a course like {DEFAULT_COURSE!r}, or {RANDOM_COURSE!r}."
            )
        yield match[1], int(match[2][:9])  # Nine digits already exceed `MAX_BLOCKS`.


def _build_course(segment_specs: list[tuple[str, int]]) -> Course:
    if not 2 <= sum(length for _, length in segment_specs) <= MAX_BLOCKS:
        raise ValueError(
            f"a course has from 2 to {MAX_BLOCKS:,} blocks, start and goal included. "
            "Change its lengths."
        )
    tokens = [f"{turn}{length}" for turn, length in segment_specs]
    occupied: dict[tuple[int, int], tuple[int, int]] = {}  # (x, z) -> (block index, segment)
    segments = []
    x, z, dx, dz = 0, -1, 0, 1
    for number, (turn, length) in enumerate(segment_specs):
        dx, dz = {"": (dx, dz), "L": (dz, -dx), "R": (-dz, dx)}[turn]
        segment = tuple(Block(x + dx * n, z + dz * n) for n in range(1, length + 1))
        for x, z in segment:
            for neighbor in itertools.product((x - 1, x, x + 1), (z - 1, z, z + 1)):
                # Only the two preceding blocks may be adjacent (one diagonally, at a corner).
                if neighbor in occupied and occupied[neighbor][0] < len(occupied) - 2:
                    other_segment = occupied[neighbor][1]
                    raise ValueError(
                        f"course segment {number + 1} ({tokens[number]}) touches or crosses "
                        f"segment {other_segment + 1} ({tokens[other_segment]}). "
                        "Leave a gap of one block between them."
                    )
            occupied[x, z] = len(occupied), number
        segments.append(segment)
    return Course(",".join(tokens), tuple(segments))
