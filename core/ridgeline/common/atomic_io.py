"""Atomic and durable file writes: a crash leaves either the old contents or the new."""

import errno
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_STALE_RETRY_DELAYS_SECONDS = (0, 0.01, 0.05, 0.2, 0.5)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o666) -> None:
    """Replace `path` with `data` by fsync and rename. The umask applies to `mode`."""
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")
    try:
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def retry_if_stale(read: Callable[[], Result]) -> Result:
    """Call `read`, which opens and reads a file, again after ESTALE.

    NFS raises ESTALE when another host replaces the file between the open and the read.
    """
    for delay in _STALE_RETRY_DELAYS_SECONDS:
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(delay)
    return read()


def fsync_path(path: Path) -> None:
    """Flush the contents of a file, or the entries of a directory, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `function` to `items` concurrently, so that their fsync calls overlap."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(function, items))
