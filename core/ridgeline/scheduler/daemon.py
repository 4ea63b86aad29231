"""Starting and notifying the dispatcher. Every command imports this, so its imports are minimal."""

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ridgeline.common.file_locks import FLOCK_UNSUPPORTED_ERRNOS
from ridgeline.common.paths import get_state_directory


def get_queue_directory() -> Path:
    """This user's queue on this host. It is per host because hosts often share a home directory."""
    return get_state_directory() / os.uname().nodename


def list_batch_files() -> list[Path]:
    """One file per launch that still has queued or running runs, oldest first."""
    return sorted(get_queue_directory().glob("*.batch"))


def ensure_dispatcher() -> None:
    """Start the dispatcher if the queue is not empty and none is running."""
    if not list_batch_files():
        return
    directory = get_queue_directory()
    # The lock is taken, or the directory is read-only, which must not break listing runs.
    with contextlib.suppress(OSError), _acquire_dispatcher_lock(directory) as lock_descriptor:
        _spawn(directory, lock_descriptor)


@contextlib.contextmanager
def _acquire_dispatcher_lock(directory: Path) -> Iterator[int]:
    """Yield a descriptor that holds the lock until all its copies close, or raise `OSError`."""
    with (directory / "dispatcher.lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
                raise
        else:
            yield file.fileno()
            return
    import hashlib
    import socket

    # The queue is per host, so a name in Linux's abstract socket namespace can replace flock.
    with socket.socket(socket.AF_UNIX) as lock:
        lock.bind(f"\0ridgeline-{hashlib.sha256(bytes(directory.resolve())).hexdigest()}")
        yield lock.fileno()


def notify_dispatcher() -> None:
    """Make the dispatcher rescan the queue now."""
    with contextlib.suppress(OSError):
        # An explicit timestamp has a finer resolution than the file system's clock.
        os.utime(get_queue_directory(), ns=(time.time_ns(),) * 2)
    ensure_dispatcher()


def _spawn(directory: Path, lock_descriptor: int) -> None:
    import subprocess
    import threading

    from ridgeline.common.subprocess_rpc import ProcessOptions

    with (directory / "dispatcher.log").open("ab") as log:
        dispatcher = subprocess.Popen(
            [sys.executable, "-P", "-m", "ridgeline.scheduler.dispatcher", str(lock_descriptor)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock_descriptor],  # it inherits the lock, so no second dispatcher can start
            start_new_session=True,
            env=ProcessOptions().make_environment(),  # the caller may execute a code snapshot
        )
    threading.Thread(target=dispatcher.wait, daemon=True).start()
