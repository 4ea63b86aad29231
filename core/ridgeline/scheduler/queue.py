"""The queue's files: one batch of entries per launch, and the holds and priorities.

A batch contains its launch's environment variables, secrets included. It is therefore stored in a
directory with mode 0700, never with the runs, and is deleted when its last run ends.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from ridgeline.common.atomic_io import write_atomically
from ridgeline.common.file_locks import acquire_file_lock
from ridgeline.errors import RidgelineError
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.records import HoldCause, RunState, RunStatus
from ridgeline.scheduler.daemon import get_queue_directory, list_batch_files, notify_dispatcher
from ridgeline.scheduler.resources import count_usable_cores, get_usable_cpus

_OVERRIDES_FILE_NAME = "marks.json"


class ResourceRequest(msgspec.Struct, frozen=True):
    cores: int = 1
    memory_bytes: int = msgspec.field(default=0, name="memory")
    disk_bytes: int = msgspec.field(default=0, name="disk")
    """Free disk space required to start."""
    gpus: tuple[str, ...] = ()
    """UUIDs of the eligible GPUs; empty for a run on the CPU."""
    runs_per_gpu: int = 1
    share_gpu: bool = False
    start_immediately: bool = msgspec.field(default=False, name="at_once")
    malmo_addresses: tuple[str, ...] = msgspec.field(default=(), name="games")
    """Addresses of Minecraft servers, each of which serves one run at a time."""


class LaunchContext(msgspec.Struct, frozen=True):
    """The process attributes that a worker inherits from the command that launched it."""

    python: str
    working_directory: bytes = msgspec.field(name="folder")
    environment: dict[bytes, bytes]
    umask: int
    cpus: frozenset[int]
    """The CPU affinity."""
    cores: int
    """The size of `cpus`, or the cgroup's CPU quota if that is lower."""
    gpus: tuple[str, ...] = ()
    """UUIDs of the visible GPUs, in `cuda:N` order."""

    @classmethod
    def capture(cls, gpus: Iterable[str] = ()) -> Self:
        os.umask(umask := os.umask(0o077))
        return cls(
            sys.executable, bytes(Path.cwd()), dict(os.environb), umask,
            get_usable_cpus(), count_usable_cores(), tuple(gpus),
        )  # fmt: skip


class QueueEntry(msgspec.Struct, frozen=True):
    path: str
    lease_token: str = msgspec.field(name="ticket")
    resources: ResourceRequest = msgspec.field(name="needs")
    job_id: str = msgspec.field(default="", name="job")
    """Set for a run on Slurm, which the dispatcher monitors but does not start."""

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(Path(self.path))

    def is_current(self, status: RunStatus) -> bool:
        """False once the run has been dequeued or queued again."""
        return status.lease_token.startswith(self.lease_token)


class QueueBatch(msgspec.Struct, frozen=True):
    context: LaunchContext = msgspec.field(name="origin")
    entries: list[QueueEntry]


class WaitReason(NamedTuple):
    """Why a queued run does not start. The default means that it waits for cores."""

    message: str = ""
    hold: HoldCause | None = None


class QueueOverrides(msgspec.Struct):
    """Holds and priorities. They are keyed by lease token, so queueing a run again clears them."""

    user_holds: dict[str, str] = msgspec.field(default_factory=dict, name="held")
    failure_holds: dict[str, str] = msgspec.field(default_factory=dict)
    """The values of both kinds of hold are status messages."""
    priority_times: dict[str, float] = msgspec.field(default_factory=dict, name="front")
    """When each run was moved to the front. The latest starts first."""

    def get_hold(self, entry: QueueEntry) -> WaitReason | None:
        if message := self.user_holds.get(entry.lease_token):
            return WaitReason(message, hold="user")
        if message := self.failure_holds.get(entry.lease_token):
            return WaitReason(message, hold="failures")
        return None

    def get_priority(self, entry: QueueEntry) -> float:
        return self.priority_times.get(entry.lease_token, 0)


def get_entry_path(directory: RunDirectory) -> str:
    """The absolute path of a run. A run directory that is a symbolic link keeps its own name."""
    return f"{os.path.realpath(directory.path.parent)}/{directory.id}"


def ensure_queue_directory() -> Path:
    directory = get_queue_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        directory.chmod(0o700)
    except OSError as error:
        raise RidgelineError(
            f"Cannot store the queue in {directory}: {error.strerror}. "
            "Set XDG_STATE_HOME to a writable directory."
        ) from None
    return directory


def add_batch(batch: QueueBatch) -> None:
    name = f"{time.time_ns():020}-{os.getpid()}.batch"
    write_atomically(ensure_queue_directory() / name, msgspec.msgpack.encode(batch))
    notify_dispatcher()


def read_batch(file: Path) -> QueueBatch | None:
    """None if `file` has just been deleted, or is corrupt."""
    try:
        return msgspec.msgpack.decode(file.read_bytes(), type=QueueBatch)
    except (FileNotFoundError, ValueError):
        return None


def read_entries() -> list[QueueEntry]:
    """All entries in launch order, including those that are no longer current."""
    batches = filter(None, map(read_batch, list_batch_files()))
    return [entry for batch in batches for entry in batch.entries]


def read_overrides() -> QueueOverrides:
    try:
        data = (get_queue_directory() / _OVERRIDES_FILE_NAME).read_bytes()
        return msgspec.json.decode(data, type=QueueOverrides)
    except (OSError, ValueError):
        return QueueOverrides()


@contextlib.contextmanager
def edit_overrides() -> Iterator[QueueOverrides]:
    """Read, modify and write the overrides under a lock, dropping those of deleted batches."""
    file = ensure_queue_directory() / _OVERRIDES_FILE_NAME
    with acquire_file_lock(file.with_suffix(".lock")):
        lease_tokens, overrides = {entry.lease_token for entry in read_entries()}, read_overrides()
        for values_by_token in msgspec.structs.astuple(overrides):
            for stale_token in values_by_token.keys() - lease_tokens:
                del values_by_token[stale_token]
        yield overrides
        write_atomically(file, msgspec.json.encode(overrides))


def update_entry_status(
    entry: QueueEntry, expected_states: tuple[RunState, ...], **changes: object
) -> None:
    """Write `changes` if `entry` is current and its run is in one of `expected_states`."""
    directory = entry.directory
    with directory.lock():
        status = directory.read_status()
        if entry.is_current(status) and status.state in expected_states:
            directory.write_status(status, **changes)


def write_wait_reason(entry: QueueEntry, reason: WaitReason) -> None:
    update_entry_status(entry, ("queued",), message=reason.message, hold=reason.hold)
