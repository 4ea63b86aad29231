"""Copying the state of Slurm jobs into their runs' statuses, and requeueing interrupted jobs."""

import contextlib
import time
from collections.abc import Sequence

from ridgeline.errors import RidgelineError
from ridgeline.runs.run import ACTIVE_STATES
from ridgeline.scheduler.queue import QueueEntry, WaitReason, update_entry_status, write_wait_reason
from ridgeline.scheduler.slurm import client as slurm
from ridgeline.scheduler.worker_process import read_last_line

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 1.0, 30.0
"""Bounds of the interval between calls of squeue, which backs off while no job changes."""

_PURGED_JOB = slurm.JobStatus("PURGED", "None")
"""The status of a job that squeue no longer lists."""
_INTERRUPTED_STATES = ("PREEMPTED", "TIMEOUT", "NODE_FAIL")
_FINAL_STATES = ("CANCELLED", "COMPLETED", "FAILED", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE")
_HOLD_REASONS = ("JobHeldUser", "JobHeldAdmin")


class JobMonitor:
    def __init__(self) -> None:
        self._last_statuses: dict[str, slurm.JobStatus] = {}
        self._poll_time = 0.0
        self._poll_interval = MIN_POLL_SECONDS

    def poll_jobs(self, entries: Sequence[QueueEntry]) -> None:
        has_new_jobs = any(entry.job_id not in self._last_statuses for entry in entries)
        interval = MIN_POLL_SECONDS if has_new_jobs else self._poll_interval
        if not entries or time.monotonic() - self._poll_time < interval:
            return
        self._poll_time = time.monotonic()
        self._poll_interval = min(self._poll_interval * 1.3, MAX_POLL_SECONDS)
        try:
            jobs = slurm.read_jobs()
        except RidgelineError:  # the jobs may well be running while the controller is down
            self._last_statuses = {e.job_id: slurm.JobStatus("UNKNOWN", "") for e in entries}
            return
        for entry in entries:
            job = jobs.get(entry.job_id, _PURGED_JOB)
            if job != self._last_statuses.get(entry.job_id):
                self._poll_interval = MIN_POLL_SECONDS
                with contextlib.suppress(OSError, ValueError, RidgelineError):
                    _apply_job_status(entry, job)
                    self._last_statuses[entry.job_id] = job


def has_job_ended(job: slurm.JobStatus | None) -> bool:
    return job is None or job == _PURGED_JOB or job.state in _FINAL_STATES + _INTERRUPTED_STATES


def _apply_job_status(entry: QueueEntry, job: slurm.JobStatus) -> None:
    directory = entry.directory
    status = directory.read_status()
    if not entry.is_current(status) or status.state not in ACTIVE_STATES:
        return
    reason = "" if job.reason == "None" else f" ({job.reason})"
    if job.state == "PENDING":
        detail = f"in Slurm as job {entry.job_id}{reason}."
        if job.reason in _HOLD_REASONS:
            write_wait_reason(entry, WaitReason(f"Held {detail}", hold="slurm"))
        else:
            write_wait_reason(entry, WaitReason(f"Waiting {detail}"))
    elif job.state in _INTERRUPTED_STATES and not directory.read_request() and _try_requeue(entry):
        message = f"Requeued after {job.state}."
        update_entry_status(entry, ACTIVE_STATES, state="queued", message=message, hold=None)
    elif has_job_ended(job):
        log = slurm.get_jobs_directory(directory.path.parent) / f"{entry.job_id}_0_log.out"
        message = f"Slurm's job {entry.job_id} ended: {job.state}{reason}. {read_last_line(log)}"
        state = "stopped" if job.state == "CANCELLED" else "failed"
        update_entry_status(entry, ACTIVE_STATES, state=state, message=message.strip())


def _try_requeue(entry: QueueEntry) -> bool:
    try:
        slurm.control_jobs("requeue", [entry.job_id])
    except RidgelineError:
        return False
    return True
