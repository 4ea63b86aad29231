"""The DQN Replay Dataset (Agarwal et al. 2020): Dopamine's replay buffer as gzipped arrays."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ridgeline.common.images import ImageArray
from ridgeline.data.importers.base import (
    DQN_FRAME_SIZE,
    DQNEpisodeReader,
    EpisodeReader,
    GzipReader,
    ImportedEpisode,
)
from ridgeline.errors import InputError

FILE_NAME_PATTERN = re.compile(
    r"(\$store\$_\w+|add_count|invalid_range)_ckpt\.(?P<number>[0-9]{1,9})\.gz"
)
MAX_ROWS = 10_000_000

_PADDING_ROWS = 3
"""Rows of zeros before each episode, from which Dopamine builds its first stacks."""
_FRAME_BYTES = DQN_FRAME_SIZE * DQN_FRAME_SIZE
_FRAMES_PER_READ = 64


def open_checkpoints(files: Sequence[Path]) -> list[EpisodeReader]:
    """The checkpoints that `files` belong to, oldest first.

    A partial final checkpoint is omitted, because it mostly duplicates the last full one.
    """
    numbers = {
        int(match["number"]) for file in files if (match := FILE_NAME_PATTERN.match(file.name))
    }
    checkpoints = [ReplayCheckpointReader(files[0].parent, number) for number in sorted(numbers)]
    if len(checkpoints) > 1 and not checkpoints[-1].is_full:
        checkpoints.pop()
    return list(checkpoints)


class ReplayCheckpointReader(DQNEpisodeReader):
    source = "dqn-replay"

    def __init__(self, directory: Path, number: int) -> None:
        self._directory, self._number = directory, number
        super().__init__(self._get_path("$store$_observation"))

    @property
    def is_full(self) -> bool:
        capacity = len(self._read_array("$store$_terminal", dimensions=1))
        return self._count_ordered_rows(capacity) >= capacity - 1

    def read_episode_lengths(self) -> list[int]:
        return [stop - start for start, stop in self._read_episode_spans()]

    def read_episodes(self, skip: int) -> Iterator[ImportedEpisode]:
        spans = self._read_episode_spans()[skip:]
        actions, rewards, _ = self._read_columns()
        with GzipReader(self.path) as stream:
            self._skip_header(stream, len(actions))
            stream.skip((spans[0][0] - _PADDING_ROWS) * _FRAME_BYTES)
            for start, stop in spans:
                if not _read_is_padding(stream):
                    raise self._make_mismatch_error(
                        f"no padding frames precede the episode at row {start}"
                    )
                frames = _read_frames(stream, stop - start)
                # The dataset also marks an episode that reached the time limit as terminal.
                yield ImportedEpisode(
                    frames, actions[start:stop], rewards[start:stop], terminated=True
                )
            stream.skip((len(actions) - spans[-1][1]) * _FRAME_BYTES)
            self._require_end(stream)

    def _read_episode_spans(self) -> list[tuple[int, int]]:
        """Each complete episode's first row, and the row after its last."""
        *_, terminals = self._read_columns()
        ends = (np.flatnonzero(terminals[: self._count_ordered_rows(len(terminals))]) + 1).tolist()
        with GzipReader(self.path) as stream:
            self._skip_header(stream, len(terminals))
            if _read_is_padding(
                stream
            ):  # otherwise the first episode began in the checkpoint before
                ends.insert(0, 0)
        spans = [
            (previous_end + _PADDING_ROWS, end) for previous_end, end in itertools.pairwise(ends)
        ]
        if any(stop <= start for start, stop in spans):
            raise self._make_mismatch_error("episodes end inside the padding between episodes")
        return spans

    def _count_ordered_rows(self, capacity: int) -> int:
        """The rows before the ring buffer's write cursor. Later rows predate the wraparound."""
        add_count = int(self._read_array("add_count", dimensions=0))
        return (add_count - 1) % capacity + 1 if add_count > 0 and capacity else 0

    def _read_columns(self) -> list[NDArray[Any]]:
        names = ("action", "reward", "terminal")
        columns = [self._read_array(f"$store$_{name}", dimensions=1) for name in names]
        if len({len(column) for column in columns}) > 1:
            counts = (f"{len(c):,} {name}s" for name, c in zip(names, columns, strict=True))
            raise self._make_mismatch_error(f"there are {', '.join(counts)}")
        return columns

    def _read_array(self, name: str, dimensions: int) -> NDArray[Any]:
        with GzipReader(path := self._get_path(name)) as stream:
            shape, dtype = _read_header(stream)
            if len(shape) != dimensions or not 0 <= math.prod(shape) <= MAX_ROWS:
                raise InputError(
                    f"{path} has shape {shape}, not one number for each of up to {MAX_ROWS:,} "
                    "steps. Import a checkpoint of the DQN Replay Dataset."
                )
            data = stream.read(math.prod(shape) * dtype.itemsize)
            self._require_end(stream)
        return np.frombuffer(data, dtype).reshape(shape)

    def _skip_header(self, stream: GzipReader, rows: int) -> None:
        shape, dtype = _read_header(stream)
        if shape != (rows, DQN_FRAME_SIZE, DQN_FRAME_SIZE) or dtype != np.uint8:
            raise self._make_mismatch_error(f"it holds {dtype} {shape}, not uint8 ({rows}, 84, 84)")

    def _require_end(self, stream: GzipReader) -> None:
        if not stream.is_at_end():
            raise self._make_mismatch_error(f"{stream.path.name} is longer than its header says")

    def _get_path(self, name: str) -> Path:
        return self._directory / f"{name}_ckpt.{self._number}.gz"

    def _make_mismatch_error(self, cause: str) -> InputError:
        return InputError(
            f"{self.path} and the other files of its checkpoint do not match: {cause}. "
            "Copy them all again from the same run."
        )


def _read_header(stream: GzipReader) -> tuple[tuple[int, ...], np.dtype[Any]]:
    try:
        npy.read_magic(stream)
        shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
    except ValueError:
        raise InputError(f"{stream.path} does not hold a NumPy array. Copy it again.") from None
    if fortran_order or dtype.kind not in "biuf":
        raise InputError(f"{stream.path} is not a numeric C-order array. Copy it again.")
    return shape, dtype


def _read_is_padding(stream: GzipReader) -> bool:
    return stream.read(_PADDING_ROWS * _FRAME_BYTES) == bytes(_PADDING_ROWS * _FRAME_BYTES)


def _read_frames(stream: GzipReader, count: int) -> Iterator[ImageArray]:
    for remaining in range(count, 0, -_FRAMES_PER_READ):
        data = stream.read(min(remaining, _FRAMES_PER_READ) * _FRAME_BYTES)
        yield from np.frombuffer(data, np.uint8).reshape(-1, DQN_FRAME_SIZE, DQN_FRAME_SIZE, 1)
