"""The interface of the importers, and a gzip reader that they share."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from zlib_ng import gzip_ng, zlib_ng

from ridgeline.common.images import ImageArray
from ridgeline.data.mismatches import get_dqn_replay_mismatches
from ridgeline.errors import InputError

DQN_FRAME_SIZE = 84

_READ_BYTES = 1 << 19


class ImportedEpisode(NamedTuple):
    frames: Iterator[ImageArray]
    """One per action, decoded lazily. Exhaust the iterator before reading the next episode."""
    actions: NDArray[Any]
    rewards: NDArray[Any]
    terminated: bool


class EpisodeReader(ABC):
    """Reads the complete episodes of a checkpoint, shard or dataset in chronological order.

    The attributes are final once `read_episode_lengths` has been called.
    """

    source: str
    preprocessing: str
    rewards_clipped: bool
    sticky_action_probability: float | None
    declared_game: str = ""
    """The environment id, if the format stores one."""
    declared_action_count: int | None = None

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def get_mismatches(self, game: str) -> tuple[str, ...]:
        """The value of `Provenance.mismatches`."""

    @abstractmethod
    def read_episode_lengths(self) -> list[int]:
        """The step count of each complete episode."""

    @abstractmethod
    def read_episodes(self, skip: int) -> Iterator[ImportedEpisode]:
        """The complete episodes after the first `skip`."""


class DQNEpisodeReader(EpisodeReader):
    """A reader of the DQN Replay Dataset's episodes, in either of their formats."""

    preprocessing = "skip 4, max of the last 2 frames, grey, 210x160 to 84x84 by area"
    rewards_clipped = True
    sticky_action_probability = 0.25

    def get_mismatches(self, game: str) -> tuple[str, ...]:
        return get_dqn_replay_mismatches(game)


class GzipReader:
    """Streams a gzip file. Corruption raises an `InputError` that names the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _translate_gzip_errors(path):
            self._stream = gzip_ng.GzipFile(path)  # several times as fast as the gzip module

    def __enter__(self) -> "GzipReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def read(self, size: int = 1) -> bytes:
        """Read exactly `size` bytes."""
        with _translate_gzip_errors(self.path):
            data = self._stream.read(size)
            if len(data) < size:
                raise EOFError
        return data

    def skip(self, size: int) -> None:
        for remaining in range(size, 0, -_READ_BYTES):
            self.read(min(remaining, _READ_BYTES))

    def is_at_end(self) -> bool:
        """Reaching the end also checks the file's checksum."""
        with _translate_gzip_errors(self.path):
            return not self._stream.peek(1)


@contextlib.contextmanager
def _translate_gzip_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Copy it to that directory.") from None
    except EOFError:
        raise InputError(f"{path} is truncated. Copy it again.") from None
    except (gzip_ng.BadGzipFile, zlib_ng.error) as error:  # type: ignore[misc]
        raise InputError(f"{path} is corrupt, or not gzip: {error}. Copy it again.") from None
