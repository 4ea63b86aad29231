"""Compact storage for datasets and replay buffers: compressed arrays and frame stack indexing."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
import zstandard
from numpy.typing import NDArray

ArrayDict = dict[str, NDArray[Any]]


def compress_arrays(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    serialized = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(serialized)


def decompress_arrays(data: bytes) -> ArrayDict:
    """Invert `compress_arrays`. Corrupt `data` raises `zstandard.ZstdError`."""
    return safetensors.numpy.load(zstandard.decompress(data))


Array = TypeVar("Array", bound=Any)
"""An integer NumPy array or tensor."""


def get_stack_rows(rows: Array, episode_steps: Array, lags: Array, stride: int = 1) -> Array:
    """The rows (B, S) of the frames that are `lags` (S,) steps older than those at `rows` (B,).

    `episode_steps` (B,) count the earlier frames of each row's episode. The first frame replaces
    those before the episode's start. An environment's consecutive frames are `stride` rows apart.
    """
    stack_rows: Array = rows[:, None] - stride * lags.clip(max=episode_steps[:, None])
    return stack_rows
