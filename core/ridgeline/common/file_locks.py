"""Locks between processes, also on a file system that does not support flock."""

import errno
from contextlib import AbstractContextManager
from pathlib import Path

FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
"""As on NFS without lockd, or Lustre mounted without `flock`. 524 is Linux's ENOTSUPP."""
LEASE_SECONDS = 20
"""How long the lock of a process that died on another host lasts, without flock."""


def acquire_file_lock(path: Path, timeout: float = -1) -> AbstractContextManager[object]:
    """Lock `path` until the result exits, or raise `TimeoutError`. -1 means no timeout."""
    import filelock  # slow to import, and listing runs never locks

    try:
        # filelock's own fallback covers only ENOSYS, and never expires another host's lock.
        return filelock.FileLock(path, fallback_to_soft=False).acquire(timeout)
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
            raise
    return filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS).acquire(timeout)
