"""The ring buffer behind every agent's replay."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from ridgeline.agents.base import Tape
from ridgeline.data.frame_storage import ArrayDict

ColumnSpecs = Mapping[str, tuple[tuple[int, ...], DTypeLike]]
"""The shape and dtype of one row, by column name. Checkpoints store the names."""


class ReplayBuffer:
    """Named columns on a device. Row indices keep increasing when the ring wraps."""

    def __init__(self, capacity: int, specs: ColumnSpecs, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.row_count = 0
        """Rows completed so far, including those that have been overwritten."""
        # Unlike `torch.zeros`, NumPy commits a page of memory only when it is written.
        self.columns = {
            name: torch.from_numpy(np.zeros((capacity, *shape), dtype)).to(device)
            for name, (shape, dtype) in specs.items()
        }

    @property
    def first_row(self) -> int:
        """The oldest row that has not been overwritten."""
        return max(0, self.row_count - self.capacity)

    def append_rows(self, block: ArrayDict) -> None:
        start = self.row_count
        self.row_count += len(next(iter(block.values())))
        first_kept = max(start, self.row_count - self.capacity)
        slots = torch.arange(first_kept, self.row_count, device=self.device) % self.capacity
        for name, column in self.columns.items():
            values = block[name][first_kept - start :]
            column.index_copy_(0, slots, column.new_tensor(values))

    def gather(self, name: str, rows: Tensor) -> Tensor:
        """Column `name` at `rows`, of any shape, on the device."""
        column = self.columns[name]
        values = column.index_select(0, rows.flatten() % self.capacity)
        return values.view(*rows.shape, *column.shape[1:])

    def gather_array(self, name: str, rows: NDArray[np.int64]) -> NDArray[Any]:
        """As `gather`, for a buffer on the CPU. NumPy is faster at small batches."""
        return self.columns[name].numpy().take(rows % self.capacity, axis=0)

    def read_rows(self, start: int, stop: int) -> ArrayDict:
        rows = torch.arange(start, stop, device=self.device)
        return {name: self.gather(name, rows).cpu().numpy() for name in self.columns}

    def get_tape(self) -> Tape:
        return Tape(self.first_row, self.row_count, self.read_rows)

    def load_rows(self, blocks: Iterable[tuple[int, ArrayDict]]) -> None:
        """Restore consecutive `blocks`, each given with the index of its first row."""
        for self.row_count, block in blocks:
            self.append_rows(block)
