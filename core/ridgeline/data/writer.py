"""Writing a dataset atomically: a draft directory is renamed when it is complete."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from ridgeline.common.atomic_io import fsync_path, write_atomically
from ridgeline.common.file_locks import acquire_file_lock
from ridgeline.data.frame_storage import compress_arrays
from ridgeline.data.metadata import (
    DATASET_FORMAT_VERSION,
    DATASET_REVISION,
    FRAMES_FILE,
    METADATA_FILE,
    STEPS_FILE,
    DatasetMetadata,
    FrameDtype,
    Provenance,
    get_dataset_path,
)
from ridgeline.errors import InputError

BLOCK_SIZE = 16
"""Frames per compressed block. Larger blocks save disk space and slow down random access."""

_PROGRESS_FILE = "progress"


class CompressedEpisode(NamedTuple):
    blocks: list[bytes]
    actions: NDArray[np.int32]
    rewards: NDArray[np.float32]
    terminated: bool
    complete: bool
    shape: tuple[int, ...]
    dtype: FrameDtype


class EpisodeCompressor:
    """Compresses one episode's frames incrementally."""

    def __init__(self) -> None:
        self._compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self._blocks: list[bytes] = []
        self._pending_frames: list[NDArray[Any]] = []
        self._actions: list[int] = []
        self._rewards: list[float] = []

    def __len__(self) -> int:
        return len(self._actions)

    def add_step(self, frame: NDArray[Any], action: int, reward: float) -> None:
        """`frame` must be contiguous. It is not copied, so the caller must not modify it."""
        if len(self._pending_frames) == BLOCK_SIZE:
            self._flush_block()
        self._pending_frames.append(frame)
        self._actions.append(action)
        self._rewards.append(reward)

    def finish_episode(self, *, terminated: bool, complete: bool = True) -> CompressedEpisode:
        last_frame = self._pending_frames[-1]
        self._flush_block()
        actions, rewards = np.array(self._actions, np.int32), np.array(self._rewards, np.float32)
        dtype = cast(FrameDtype, last_frame.dtype.name)
        return CompressedEpisode(
            self._blocks, actions, rewards, terminated, complete, last_frame.shape, dtype
        )

    def _flush_block(self) -> None:
        self._blocks.append(self._compress(b"".join(frame.data for frame in self._pending_frames)))
        self._pending_frames = []


class DatasetExistsError(InputError):
    """A dataset of that name exists."""


class DatasetLockedError(InputError):
    """Another process is writing a dataset of that name."""


class DatasetWriter:
    """Appends episodes to the draft in `directory`, which `commit` renames to `final_path`."""

    def __init__(self, directory: Path, final_path: Path) -> None:
        self._directory = directory
        self._final_path = final_path
        self._digest = hashlib.sha256()
        self._episodes: list[CompressedEpisode] = []
        self._block_bytes: list[int] = []

    def add_episodes(self, episodes: Iterable[CompressedEpisode]) -> None:
        with (self._directory / FRAMES_FILE).open("ab") as file:
            for episode in episodes:
                for block in episode.blocks:
                    file.write(block)
                    self._digest.update(block)
                    self._block_bytes.append(len(block))
                self._episodes.append(episode._replace(blocks=[]))

    def report_progress(self, frame_count: int) -> None:
        """Publish `frame_count` to the processes that wait for this dataset."""
        temporary_path = self._directory / f"{_PROGRESS_FILE}.new"
        temporary_path.write_text(str(frame_count))
        temporary_path.replace(self._directory / _PROGRESS_FILE)

    def commit(self, provenance: Provenance) -> None:
        episodes = self._episodes
        lengths = np.array([len(episode.actions) for episode in episodes], np.int64)
        steps = compress_arrays(
            {
                "actions": np.concatenate([episode.actions for episode in episodes]),
                "rewards": np.concatenate([episode.rewards for episode in episodes]),
                "lengths": lengths,
                "terminated": np.array([episode.terminated for episode in episodes]),
                "whole": np.array([episode.complete for episode in episodes]),
                "block_bytes": np.array(self._block_bytes, np.int64),
            }
        )
        scores = [episode.rewards.sum(dtype=np.float64) for episode in episodes if episode.complete]
        metadata = DatasetMetadata(
            format=DATASET_FORMAT_VERSION,
            revision=DATASET_REVISION,
            created=time.time(),
            provenance=provenance,
            frame_count=int(lengths.sum()),
            episode_count=len(episodes),
            score=fmean(scores) if scores else None,
            shape=episodes[0].shape,
            dtype=episodes[0].dtype,
            block_size=BLOCK_SIZE,
            checksums={
                FRAMES_FILE: self._digest.hexdigest(),
                STEPS_FILE: hashlib.sha256(steps).hexdigest(),
            },
        )
        (self._directory / _PROGRESS_FILE).unlink(missing_ok=True)
        write_atomically(self._directory / STEPS_FILE, steps)
        write_atomically(
            self._directory / METADATA_FILE,
            msgspec.json.format(msgspec.json.encode(metadata)) + b"\n",
        )
        fsync_path(self._directory / FRAMES_FILE)
        fsync_path(self._directory)
        self._directory.rename(self._final_path)  # fails if a dataset exists there
        fsync_path(self._final_path.parent)


@contextlib.contextmanager
def open_dataset_writer(name: str) -> Iterator[DatasetWriter]:
    """Lock `name` and yield its writer. Exiting without `commit` deletes the draft."""
    final_path, directory = get_dataset_path(name), _get_draft_directory(name)
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(directory.parent)
        lock = _lock_draft(directory)
    except TimeoutError:
        raise DatasetLockedError(
            f"Another process is writing a dataset called {name}. Choose another name."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write in {final_path.parent}: {error.strerror}. Change RIDGELINE_DATA."
        ) from None
    with lock:
        if os.path.lexists(final_path):
            raise DatasetExistsError(
                f"There is already a dataset called {name}, and none is ever overwritten. "
                "Choose another name."
            )
        try:
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            yield DatasetWriter(directory, final_path)
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def read_written_frame_count(name: str) -> int:
    """The progress of the process that is writing the dataset `name`."""
    try:
        return int((_get_draft_directory(name) / _PROGRESS_FILE).read_text())
    except FileNotFoundError:
        return 0


def _get_draft_directory(name: str) -> Path:
    return get_dataset_path(name).parent / ".drafts" / f"{name}.part"


def _lock_draft(directory: Path) -> contextlib.AbstractContextManager[object]:
    return acquire_file_lock(directory.with_suffix(".lock"), timeout=0)


def _remove_abandoned_drafts(drafts_directory: Path) -> None:
    """Delete the drafts of killed processes, whose locks the operating system has released."""
    for directory in drafts_directory.glob("*.part"):
        with contextlib.suppress(OSError), _lock_draft(directory):
            shutil.rmtree(directory)
