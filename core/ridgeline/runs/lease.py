"""A worker's exclusive lease on a run: liveness checks, the lease token and the heartbeat."""

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from ridgeline.common.atomic_io import retry_if_stale
from ridgeline.errors import RidgelineError
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.records import ControlRequest, RunState, RunStatus

HEARTBEAT_INTERVAL_SECONDS = 1.0
REQUEST_POLL_SECONDS = 0.1
UNREACHABLE_TIMEOUT_SECONDS = 60
"""A worker on another host is unreachable once its heartbeat is this old."""

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@functools.cache
def get_hostname() -> str:
    return socket.gethostname()


def get_process_fingerprint(pid: int) -> str | None:
    """The boot id and start time, which identify a process despite pid reuse; None if it exited."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if not psutil.LINUX:
            return f"{process.create_time():.2f}"
        # Counted from the boot, because setting the clock shifts the absolute start time.
        return f"{_BOOT_ID.read_text().strip()}+{process.create_time() - psutil.boot_time():.2f}"
    except (psutil.Error, ValueError, OverflowError):
        return None


def get_directory_inode(directory: RunDirectory) -> str:
    return str(directory.path.stat().st_ino)


def get_owner_fields(directory: RunDirectory, pid: int | None = None) -> dict[str, object]:
    """The fields of a status that name a process on this host as the run's worker."""
    pid = pid or os.getpid()
    process = get_process_fingerprint(pid) or ""
    return {
        "host": get_hostname(),
        "pid": pid,
        "process_fingerprint": process,
        "directory_inode": get_directory_inode(directory),
    }


def resolve_state(directory: RunDirectory, status: RunStatus) -> RunState:
    if status.state not in ("queued", "running"):
        return status.state
    inode = status.directory_inode
    if inode and inode != get_directory_inode(directory):  # a copy: the worker has the original
        return "killed" if status.state == "running" else "paused"
    if status.state == "queued":
        return "queued"
    if status.host != get_hostname():
        is_recent = time.time() - status.time < UNREACHABLE_TIMEOUT_SECONDS
        return "running" if is_recent else "unreachable"
    is_alive = status.pid and get_process_fingerprint(status.pid) == status.process_fingerprint
    return "running" if is_alive else "killed"


class LeaseLostError(Exception):
    """The run was deleted or has another worker. This one must exit without writing."""


class Lease:
    """Valid while the run's status has the `lease_token` that this worker was started with."""

    def __init__(self, directory: RunDirectory, lease_token: str) -> None:
        self.directory = directory
        self._lease_token = lease_token

    def acquire(self, **changes: Any) -> None:
        """Mark the run as running in this process. Raises unless it is waiting for a worker."""
        owner_fields = get_owner_fields(self.directory)
        with self.lock() as status:
            is_owner = all(getattr(status, name) == value for name, value in owner_fields.items())
            if not is_owner and resolve_state(self.directory, status) not in ("queued", "killed"):
                raise LeaseLostError
            for temporary_path in self.directory.path.glob(
                ".*.part"
            ):  # left by a worker that was killed
                temporary_path.unlink(missing_ok=True)
            self.directory.write_status(
                status, state="running", message="", **owner_fields, **changes
            )

    @contextlib.contextmanager
    def lock(self) -> Iterator[RunStatus]:
        """Guards each write to the run against a takeover by another worker. Hold it briefly."""
        if not retry_if_stale(self.directory.status_file.exists):
            raise LeaseLostError
        with self.directory.lock():
            status = self.directory.read_status()
            if status.lease_token != self._lease_token:
                raise LeaseLostError
            yield status

    def update_status(self, **changes: Any) -> None:
        with self.lock() as status:
            self.directory.write_status(status, **changes)


def generate_lease_token() -> str:
    return os.urandom(8).hex()


class Heartbeat:
    """A thread that writes the status each second and polls for requests, even during long updates.

    A request that arrives before any `phase` is set calls `exit_early`, which ends the process:
    there is nothing to save yet, and importing torch cannot be interrupted otherwise.
    """

    def __init__(self, lease: Lease, exit_early: Callable[[], None]) -> None:
        self.request: ControlRequest | None = lease.directory.read_request()
        self._lease = lease
        self._exit_early = exit_early
        self._fields: dict[str, Any] = {}
        self._write_lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._run_loop, daemon=True).start()

    def request_pause(self) -> None:
        self.request = self.request or "pause"

    def set_fields(self, **fields: Any) -> None:
        """Set fields of the status, from the next heartbeat on."""
        self._fields = self._fields | fields

    def stop(self) -> dict[str, Any]:
        """Stop permanently, and return the fields of the final status. A second caller blocks."""
        self._write_lock.acquire()
        idle_fields = {
            "phase": "",
            "phase_progress": None,
            "steps_per_second": None,
            "remaining_seconds": None,
            "pid": None,
        }
        return self._fields | idle_fields

    def _run_loop(self) -> None:
        last_write_time, written_fields = time.monotonic(), self._fields
        while True:
            time.sleep(REQUEST_POLL_SECONDS)
            try:
                self.request = self._lease.directory.read_request() or self.request
                if self.request and "phase" not in self._fields:
                    self._exit_early()
                is_new_phase = self._fields.get("phase") != written_fields.get("phase")
                if is_new_phase or time.monotonic() - last_write_time >= HEARTBEAT_INTERVAL_SECONDS:
                    last_write_time, written_fields = time.monotonic(), self._fields
                    with self._write_lock:
                        self._lease.update_status(**written_fields)
            except LeaseLostError:
                os._exit(0)
            except (OSError, ValueError, RidgelineError):
                continue  # transient; a persistent I/O error fails the trainer's own writes
