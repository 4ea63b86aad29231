"""The process that starts queued runs as resources become free. `ensure_dispatcher` spawns it.

It can be killed at any time: the next one rebuilds its state from the batch and status files.
"""

import contextlib
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ridgeline.errors import RidgelineError
from ridgeline.runs.lease import resolve_state
from ridgeline.runs.records import RunStatus
from ridgeline.runs.run import ACTIVE_STATES
from ridgeline.scheduler import queue
from ridgeline.scheduler.allocation import Allocation, ResourcePool
from ridgeline.scheduler.daemon import ensure_dispatcher, get_queue_directory, list_batch_files
from ridgeline.scheduler.queue import LaunchContext, QueueEntry, WaitReason, write_wait_reason
from ridgeline.scheduler.slurm.monitor import JobMonitor
from ridgeline.scheduler.worker_process import Watchdog, WorkerProcess, start_worker

POLL_SECONDS = 0.1
"""Interval between checks for a notification or a worker's exit."""
SCHEDULING_INTERVAL_SECONDS = 2.0
"""Longest interval between scheduling passes, which detect a free GPU or free disk space."""
RESCAN_INTERVAL_SECONDS = 15.0
"""Longest interval between reads of queued runs, which another host may change or delete."""
EARLY_FAILURE_SECONDS = 120
MAX_EARLY_FAILURES = 3
"""After this many consecutive early failures, the rest of their batch is held."""
MAX_STATUS_WRITES_PER_PASS = 100


@dataclass
class _TrackedRun:
    """A queue entry and the dispatcher's state for it."""

    batch_file: Path
    context: LaunchContext
    entry: QueueEntry
    status: RunStatus = field(default_factory=RunStatus)
    allocation: Allocation | None = None
    worker: WorkerProcess | None = None
    start_time: float | None = None
    watchdog: Watchdog = field(default_factory=Watchdog)

    @property
    def is_waiting(self) -> bool:
        return self.status.state == "queued" and not self.entry.job_id and not self.worker


class Dispatcher:
    def __init__(self) -> None:
        self._runs: list[_TrackedRun] = []
        self._batch_files: set[Path] = set()
        self._early_failure_counts: Counter[Path] = Counter()
        """By batch file."""
        self._job_monitor = JobMonitor()

    def dispatch_until_empty(self) -> None:
        scan_time, scanned_mtime = 0.0, None
        while list_batch_files():
            mtime = _read_queue_mtime()
            is_overdue = time.monotonic() - scan_time > RESCAN_INTERVAL_SECONDS
            if rescan := mtime != scanned_mtime or is_overdue:
                scan_time, scanned_mtime = time.monotonic(), mtime
                self._read_new_batches()
            self._job_monitor.poll_jobs([run.entry for run in self._runs if run.entry.job_id])
            self._runs = [run for run in self._runs if self._refresh_run(run, rescan)]
            self._schedule_runs()
            for batch_file in self._batch_files - {run.batch_file for run in self._runs}:
                batch_file.unlink(missing_ok=True)
                self._batch_files.remove(batch_file)
            self._wait_for_event(scanned_mtime)

    def _wait_for_event(self, scanned_mtime: int | None) -> None:
        processes = [run.worker.process for run in self._runs if run.worker]
        for _ in range(round(SCHEDULING_INTERVAL_SECONDS / POLL_SECONDS)):
            has_exited = any(process.poll() is not None for process in processes)
            if has_exited or not self._runs or _read_queue_mtime() != scanned_mtime:
                return
            time.sleep(POLL_SECONDS)

    def _read_new_batches(self) -> None:
        for file in list_batch_files():
            if file not in self._batch_files:
                self._batch_files.add(file)
                if batch := queue.read_batch(file):
                    self._runs += [_TrackedRun(file, batch.context, e) for e in batch.entries]

    def _refresh_run(self, run: _TrackedRun, rescan: bool) -> bool:
        """Update `run` from its status and its worker. Return whether it is still active."""
        if run.status.state == "queued" and run.start_time is None and not rescan:
            return True
        self._reap_worker(run)
        directory = run.entry.directory
        try:
            run.status = status = directory.read_status()
            state = resolve_state(directory, status) if run.entry.is_current(status) else None
        except (FileNotFoundError, NotADirectoryError, ValueError):
            state = None
        except OSError:  # a transient error of a network file system
            return True
        if run.entry.job_id:
            return state is not None and status.state in ACTIVE_STATES
        if state == "running":
            with _log_errors(run):
                run.watchdog.check_heartbeat(run.entry, status)
        if run.worker:
            return True
        if run.start_time is not None and state in ("failed", "finished"):
            self._count_early_failures(run, time.monotonic() - run.start_time)
        return state in ACTIVE_STATES

    def _reap_worker(self, run: _TrackedRun) -> None:
        if run.worker and run.worker.process.poll() is not None:
            with contextlib.suppress(OSError):  # its subprocesses may have outlived it
                os.killpg(run.worker.process.pid, signal.SIGKILL)
            with _log_errors(run):
                run.worker.record_exit()
            run.worker = None

    def _count_early_failures(self, run: _TrackedRun, elapsed_seconds: float) -> None:
        """Count a run that has ended, and hold its batch at `MAX_EARLY_FAILURES`."""
        counts = self._early_failure_counts
        failed_early = run.status.state == "failed" and elapsed_seconds < EARLY_FAILURE_SECONDS
        counts[run.batch_file] = counts[run.batch_file] + 1 if failed_early else 0
        if counts[run.batch_file] < MAX_EARLY_FAILURES:
            return
        del counts[run.batch_file]
        message = (
            f"Held: {MAX_EARLY_FAILURES} runs in a row failed quickly. `ridgeline queue release` "
            f"starts the rest. The last was {run.entry.directory.id}: {run.status.message}"
        )
        with _log_errors(run), queue.edit_overrides() as overrides:
            for other in self._runs:
                if other.is_waiting and other.batch_file == run.batch_file:
                    overrides.failure_holds[other.entry.lease_token] = message

    def _schedule_runs(self) -> None:
        overrides = queue.read_overrides()
        pool = ResourcePool(
            run.allocation
            or Allocation.from_device(run.context, run.entry.resources, run.status.device)
            for run in self._runs
            if not run.is_waiting and not run.entry.job_id
        )
        waiting_runs = [run for run in self._runs if run.is_waiting]
        # A run whose start failed, as in a read-only directory, is retried after the others.
        waiting_runs.sort(
            key=lambda run: (run.start_time is not None, -overrides.get_priority(run.entry))
        )
        changed_reasons = []
        for run in waiting_runs:
            with _log_errors(run):
                result = overrides.get_hold(run.entry) or pool.allocate(run.context, run.entry)
                if isinstance(result, Allocation):
                    self._start_run(run, result)
                elif result != WaitReason(run.status.message, run.status.hold):
                    changed_reasons.append((run, result))
        for run, reason in changed_reasons[:MAX_STATUS_WRITES_PER_PASS]:
            with _log_errors(run):
                write_wait_reason(run.entry, reason)
                run.status = run.entry.directory.read_status()

    def _start_run(self, run: _TrackedRun, allocation: Allocation) -> None:
        directory = run.entry.directory
        run.allocation, run.start_time = allocation, time.monotonic()
        with directory.lock():
            status = directory.read_status()
            if run.entry.is_current(status) and resolve_state(directory, status) == "queued":
                run.worker = start_worker(run.entry, status, run.context, allocation.device)
                run.status = directory.read_status()


@contextlib.contextmanager
def _log_errors(run: _TrackedRun) -> Iterator[None]:
    """Log and suppress an error in one run's directory, so that the other runs continue."""
    try:
        yield
    except (OSError, ValueError, RidgelineError) as error:
        print(time.ctime(), run.entry.path, error, file=sys.stderr)


def _read_queue_mtime() -> int | None:
    try:
        return get_queue_directory().stat().st_mtime_ns
    except OSError:
        return None


def main(lock_descriptor: int) -> None:
    os.chdir("/")
    Dispatcher().dispatch_until_empty()
    os.close(lock_descriptor)
    ensure_dispatcher()  # a launch just before the close found the lock taken, and spawned none


if __name__ == "__main__":
    main(int(sys.argv[1]))
