"""Reading a dataset. T frames, E episodes, B batch, S stacked frames.

Row t holds observation t, the action taken on it, and the reward for that action.
"""

import functools
import hashlib
import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from ridgeline.common.images import get_preprocessed_shape, preprocess_image
from ridgeline.data.frame_storage import decompress_arrays, get_stack_rows
from ridgeline.data.metadata import (
    FRAMES_FILE,
    STEPS_FILE,
    DatasetSummary,
    get_dataset_path,
    make_corrupt_file_error,
    read_dataset_metadata,
    summarize_metadata,
)
from ridgeline.errors import InputError

RowIndices = NDArray[np.int64]

_CACHE_BYTES = 128 << 20
"""Capacity of the LRU cache of decompressed blocks."""
_SHUFFLE_CHUNK_ROWS = 128
"""Consecutive rows that `shuffled` assigns to the same pool."""


class Dataset:
    """A dataset whose checksums are verified on opening. Frames are decompressed on demand.

    Rewards that are stored one row early are corrected, unless `resumed_hash`, the dataset hash in
    a checkpoint, shows that the resumed run has trained on them as stored.
    """

    def __init__(self, name: str, *, resumed_hash: str = "") -> None:
        self.name = name
        self.path = get_dataset_path(name)
        self.metadata = read_dataset_metadata(name)
        self.hash = self.metadata.hash
        for file in (STEPS_FILE, FRAMES_FILE):
            _verify_checksum(self.path / file, self.metadata.checksums.get(file))
        steps = decompress_arrays((self.path / STEPS_FILE).read_bytes())
        self.actions: RowIndices = steps["actions"].astype(np.int64)
        """(T,), as indices into `metadata.provenance.action_names`."""
        self.rewards: NDArray[np.float32] = steps["rewards"]
        """(T,)"""
        self.lengths: RowIndices = steps["lengths"]
        """(E,)"""
        self.terminated: NDArray[np.bool_] = steps["terminated"]
        """(E,): True where the episode terminated, False where it was truncated."""
        self.complete: NDArray[np.bool_] = steps["whole"]
        """(E,): False where the frame limit removed the episode's beginning or end."""
        self.starts: RowIndices = _compute_offsets(self.lengths)
        """(E + 1,): each episode's first row, and T."""
        if resumed_hash == self.metadata.stored_hash:
            self.hash = resumed_hash
        elif self.metadata.has_early_rewards:
            self.rewards = _delay_rewards(self.rewards, self.starts)
        self._first_blocks = _compute_offsets(-(-self.lengths // self.metadata.block_size))
        self._block_offsets = _compute_offsets(steps["block_bytes"])
        with (self.path / FRAMES_FILE).open("rb") as frames:
            self._frames = mmap.mmap(frames.fileno(), 0, access=mmap.ACCESS_READ)
        self._decompress = zstandard.ZstdDecompressor().decompress
        frame_bytes = math.prod(self.metadata.shape) * np.dtype(self.metadata.dtype).itemsize
        self._cache_rows = min(_CACHE_BYTES // frame_bytes, 100_000)
        cache_blocks = self._cache_rows // self.metadata.block_size + 1
        self._get_block = functools.lru_cache(cache_blocks)(self._decompress_block)

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def scores(self) -> NDArray[np.float64]:
        """The returns of the complete episodes."""
        return np.add.reduceat(self.rewards, self.starts[:-1], dtype=np.float64)[self.complete]

    def get_episode_indices(self, rows: RowIndices) -> RowIndices:
        return self.starts.searchsorted(rows, side="right") - 1

    def split(
        self, frames: int, seed: int, min_held_out_fraction: float = 0.1
    ) -> tuple[RowIndices, RowIndices]:
        """Return up to `frames` training rows, and held-out rows from disjoint episodes.

        Episodes are assigned at random. About `min_held_out_fraction` or more is held out.
        """
        if len(self.lengths) < 2:
            raise InputError(
                f"Dataset {self.name} has one episode, so none can be held out. Use a larger one."
            )
        order = np.random.default_rng(seed).permutation(len(self.lengths))
        ends = self.lengths[order].cumsum()
        rows = np.concatenate([np.arange(self.starts[e], self.starts[e + 1]) for e in order])
        frames = min(frames, round(len(self) * (1 - min_held_out_fraction)))
        boundary = min(ends[ends.searchsorted(frames)], ends[-2])
        return rows[: min(frames, boundary)], rows[boundary:]

    def shuffled(self, rows: RowIndices, rng: np.random.Generator) -> RowIndices:
        """Permute `rows` so that reading them decompresses few blocks more than once.

        Chunks of rows are assigned at random to pools that fit the cache; each pool is shuffled.
        """
        chunks = np.array_split(rows, -(-len(rows) // _SHUFFLE_CHUNK_ROWS))
        permuted = np.concatenate([chunks[i] for i in rng.permutation(len(chunks))])
        # Half of the cache, because a chunk's frame stacks also use the adjacent blocks.
        pools = np.array_split(permuted, -(-len(rows) // (self._cache_rows // 2)))
        return np.concatenate([rng.permutation(pool) for pool in pools])

    def stacks(
        self, rows: RowIndices, stack: int, size: int | None = None, grey: bool = False
    ) -> NDArray[Any]:
        """The frame stacks at `rows`: (B, S, H, W, C), or (B, S, F) for vectors.

        Frames are oldest first, and an episode begins with its first frame repeated.
        """
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"{self.name} has rows 0 to {len(self) - 1}.")
        episodes = self.get_episode_indices(rows)[:, None]
        episode_steps = rows - self.starts[episodes[:, 0]]
        offsets = get_stack_rows(episode_steps, episode_steps, np.arange(stack)[::-1])
        blocks, offsets = np.divmod(offsets, self.metadata.block_size)  # (B, S) each
        frames = self._read_frames((self._first_blocks[episodes] + blocks).ravel(), offsets.ravel())
        shape = self.metadata.shape
        if self.metadata.has_images and get_preprocessed_shape(shape, size, grey) != shape:
            frames = np.array([preprocess_image(frame, size, grey) for frame in frames])
            shape = get_preprocessed_shape(shape, size, grey)
        return frames.reshape(len(rows), stack, *shape)

    def _read_frames(self, blocks: RowIndices, offsets: RowIndices) -> NDArray[Any]:
        frames = np.empty((len(blocks), *self.metadata.shape), self.metadata.dtype)
        for row, (block, offset) in enumerate(zip(blocks.tolist(), offsets.tolist(), strict=True)):
            frames[row] = self._get_block(block)[offset]
        return frames

    def _decompress_block(self, block: int) -> NDArray[Any]:
        compressed = self._frames[self._block_offsets[block] : self._block_offsets[block + 1]]
        values = np.frombuffer(self._decompress(compressed), self.metadata.dtype)
        return values.reshape(-1, *self.metadata.shape)


def _delay_rewards(rewards: NDArray[np.float32], starts: RowIndices) -> NDArray[np.float32]:
    """Move each reward to the next row. An episode's last row also keeps its own reward.

    That reward belongs to the final action, which is not stored. Keeping it preserves the return.
    """
    delayed = np.roll(rewards, 1)
    delayed[starts[:-1]] = 0
    last_rows = starts[1:] - 1
    delayed[last_rows] += rewards[last_rows]
    return delayed


def _compute_offsets(sizes: NDArray[Any]) -> RowIndices:
    return np.concatenate([[0], sizes.cumsum(dtype=np.int64)])


def _verify_checksum(path: Path, checksum: str | None) -> None:
    try:
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        raise make_corrupt_file_error(path) from None
    if actual != checksum:
        raise make_corrupt_file_error(path)


def describe_dataset(name: str) -> DatasetSummary:
    """The metadata, statistics of the complete episodes' returns, and the action histogram."""
    dataset = Dataset(name)
    names, scores = dataset.metadata.provenance.action_names, dataset.scores
    counts = np.bincount(dataset.actions, minlength=len(names)).tolist()
    return summarize_metadata(name, dataset.metadata) | {
        "whole_episodes": len(scores),
        "scores": {
            statistic: float(getattr(np, statistic)(scores)) if len(scores) else None
            for statistic in ("mean", "std", "min", "median", "max")
        },
        "actions": dict(zip(names, counts, strict=True)),
    }
