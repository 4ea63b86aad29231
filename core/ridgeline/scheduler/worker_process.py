"""Starting a run's worker process, recording its exit, and killing it on a heartbeat timeout."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

from ridgeline.errors import RidgelineError
from ridgeline.runs.code_snapshot import get_process_options
from ridgeline.runs.lease import get_owner_fields, get_process_fingerprint
from ridgeline.runs.records import STATE_AFTER_REQUEST, RunState, RunStatus
from ridgeline.runs.run import read_run
from ridgeline.scheduler.queue import LaunchContext, QueueEntry, update_entry_status

HEARTBEAT_TIMEOUT_SECONDS = 600
"""Importing torch from a busy network file system can block a healthy worker for minutes."""
REQUEST_TIMEOUT_SECONDS = 30
"""The heartbeat timeout while a pause or stop request is pending."""
MAX_CHECK_GAP_SECONDS = 5
"""The most that one check adds to a timeout, so that time in system suspend does not count."""

_VMSTAT_FILE = Path("/proc/vmstat")


class WorkerProcess:
    """A child process that trains one run."""

    def __init__(
        self, entry: QueueEntry, status: RunStatus, context: LaunchContext, device: str
    ) -> None:
        """Start the process and mark the run as running. Requires the run's lock.

        `device` numbers the GPUs as the launch saw them, and is recorded in the status.
        """
        self._directory = directory = entry.directory
        self._is_slurm_job = bool(entry.job_id)
        # The token is unique to this start, so of two workers only the recorded one can write.
        self._lease_token = f"{entry.lease_token}-{os.urandom(4).hex()}"
        self._initial_oom_kill_count = _count_oom_kills()
        options = get_process_options(read_run(directory.path))
        inherited = {os.fsdecode(k): os.fsdecode(v) for k, v in context.environment.items()}
        environment = options.make_environment(
            {"OMP_NUM_THREADS": str(entry.resources.cores)} | inherited,
            os.fsdecode(context.working_directory),
        )
        worker_device = device
        if entry.resources.gpus:
            # With one visible GPU it cannot touch another, and CUDA can address a MIG slice.
            environment["CUDA_VISIBLE_DEVICES"] = context.gpus[int(device.removeprefix("cuda:"))]
            worker_device = "cuda:0"
        command = [context.python, "-P", "-m", "ridgeline.training.supervisor"]
        with directory.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [*command, entry.path, self._lease_token, "--device", worker_device],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=options.working_directory or context.working_directory,
                env=environment,
                umask=context.umask,
                start_new_session=not self._is_slurm_job,  # Slurm must be able to track it
            )
        if psutil.LINUX:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self.process.pid, context.cpus)
        directory.write_status(
            status, state="running", lease_token=self._lease_token, job_id=entry.job_id,
            device=device, cores=entry.resources.cores, phase="starting", phase_progress=None,
            steps_per_second=None, remaining_seconds=None, message="", hold=None,
            **get_owner_fields(directory, self.process.pid),
        )  # fmt: skip

    def record_exit(self) -> None:
        """After the process has exited, write the final state if the worker did not."""
        with self._directory.lock():
            status = self._directory.read_status()
            if status.lease_token == self._lease_token and status.state == "running":
                state, message = self._describe_exit()
                self._directory.write_status(status, state=state, message=message)

    def _describe_exit(self) -> tuple[RunState, str]:
        code = self.process.returncode
        if code == -signal.SIGKILL:
            if _count_oom_kills() > self._initial_oom_kill_count:
                return "killed", "The kernel killed it, probably for lack of memory."
            return "killed", ""
        if code == -signal.SIGTERM:  # before it installed its handler, and so before any training
            return "queued" if self._is_slurm_job else "paused", ""
        if code < 0:
            return "failed", f"Its worker crashed: {signal.strsignal(-code)}. See `ridgeline logs`."
        last_line = read_last_line(self._directory.log_file)
        return "failed", f"Its worker exited with status {code}: {last_line}"


def start_worker(
    entry: QueueEntry, status: RunStatus, context: LaunchContext, device: str
) -> WorkerProcess | None:
    """Start the run's worker, or mark the run as failed with the cause. Requires the run's lock."""
    try:
        return WorkerProcess(entry, status, context, device)
    except OSError as error:
        message = f"Its worker could not start: {error}. Resume it to try again."
    except RidgelineError as error:
        message = str(error)
    entry.directory.write_status(status, state="failed", message=message)
    return None


def read_last_line(log_file: Path) -> str:
    with contextlib.suppress(OSError), log_file.open("rb") as file:
        file.seek(max(0, log_file.stat().st_size - 400))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2]
    return ""


def _count_oom_kills() -> int:
    """The number of processes that the kernel's out-of-memory killer has killed since boot."""
    lines = _VMSTAT_FILE.read_text().splitlines() if _VMSTAT_FILE.exists() else ()
    return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))


class Watchdog:
    """Kills a worker whose heartbeat has timed out."""

    def __init__(self) -> None:
        self._heartbeat_time = self._check_time = self._stale_seconds = 0.0

    def check_heartbeat(self, entry: QueueEntry, status: RunStatus) -> None:
        """`status` must be that of a worker running on this host."""
        now = time.monotonic()
        if status.time == self._heartbeat_time:
            self._stale_seconds += min(now - self._check_time, MAX_CHECK_GAP_SECONDS)
        else:
            self._stale_seconds = 0.0
        self._heartbeat_time, self._check_time = status.time, now
        request = entry.directory.read_request()
        timeout = REQUEST_TIMEOUT_SECONDS if request else HEARTBEAT_TIMEOUT_SECONDS
        if self._stale_seconds < timeout:
            return
        if status.pid and get_process_fingerprint(status.pid) == status.process_fingerprint:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(status.pid, signal.SIGKILL)
        message = (
            f"Its worker sent no heartbeat for {timeout} s and was killed. "
            "It resumes from the last checkpoint."
        )
        state = STATE_AFTER_REQUEST[request] if request else "failed"
        update_entry_status(entry, ("running",), state=state, message=message)
