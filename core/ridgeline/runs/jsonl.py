"""Append-only JSON Lines files."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from ridgeline.common.atomic_io import retry_if_stale

Row = dict[str, Any]
T = TypeVar("T")

_ENCODER = msgspec.json.Encoder()


def encode_rows(rows: Iterable[Any]) -> bytes:
    return _ENCODER.encode_lines(rows)


def append_rows(path: Path, rows: Iterable[Any]) -> None:
    with path.open("a+b") as file:
        is_torn = file.tell() > 0 and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(b"\n" * is_torn + encode_rows(rows))


def decode_rows(data: bytes, row_type: type[T]) -> list[T]:
    """The rows in `data`. A line that is incomplete or invalid, as after a crash, is skipped."""
    decoder = msgspec.json.Decoder(row_type)
    try:
        return decoder.decode_lines(data)
    except (ValueError, RecursionError):
        rows = []
        for line in data.splitlines():
            try:
                rows.append(decoder.decode(line))
            except (ValueError, RecursionError):
                continue
        return rows


def read_rows(path: Path, row_type: type[T]) -> list[T]:
    """Every complete row; none if the file is absent. `row_type` is `dict` or a record."""
    return RowTailer(path, row_type).read()[0]


class LineTailer:
    """Reads the complete lines that were appended to a file since the previous read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0
        self._last_bytes = b""

    def read(self, limit: int = -1) -> tuple[bytes, bool]:
        """New lines, up to about `limit` bytes, and whether reading restarted from the beginning.

        It restarts after a resume has truncated the rows that followed its checkpoint.
        """
        try:
            data, restarted = retry_if_stale(lambda: self._read_from_offset(limit))
        except FileNotFoundError:
            return b"", False
        if restarted:
            self._offset, self._last_bytes = 0, b""
        data = data[: data.rfind(b"\n") + 1]
        if data:
            self._offset += len(data)
            self._last_bytes = data[-256:]
        return data, restarted

    def _read_from_offset(self, limit: int) -> tuple[bytes, bool]:
        with self.path.open("rb") as file:
            file.seek(self._offset - len(self._last_bytes))
            if restarted := file.read(len(self._last_bytes)) != self._last_bytes:
                file.seek(0)
            return file.read(limit) + file.readline(), restarted


class RowTailer(Generic[T]):
    """A `LineTailer` of rows."""

    def __init__(self, path: Path, row_type: type[T]) -> None:
        self._line_tailer = LineTailer(path)
        self._row_type = row_type

    def read(self, limit: int = -1) -> tuple[list[T], bool]:
        data, restarted = self._line_tailer.read(limit)
        return decode_rows(data, self._row_type), restarted
