"""Submitting runs as Slurm job arrays through submitit, and the function that each job executes."""

import contextlib
import itertools
import math
import os
import re
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ridgeline.common.atomic_io import map_in_threads
from ridgeline.errors import InputError, RidgelineError
from ridgeline.runs.run import ACTIVE_STATES, Run
from ridgeline.scheduler.gpu_selection import can_use_gpu, describe_incompatibility
from ridgeline.scheduler.gpus import read_visible_gpus
from ridgeline.scheduler.queue import (
    LaunchContext,
    QueueEntry,
    ResourceRequest,
    update_entry_status,
)
from ridgeline.scheduler.resource_estimates import estimate_memory_bytes
from ridgeline.scheduler.slurm import client as slurm
from ridgeline.scheduler.worker_process import WorkerProcess, start_worker
from ridgeline.settings.keys import FlatSettings, format_value
from ridgeline.settings.schema import Settings, SlurmSettings

MAX_ARRAY_SIZE = 1000
"""Slurm's default MaxArraySize allows no more."""
CUDA_HOST_BYTES = 4 * 10**9
"""Host memory that CUDA's libraries use."""
TIME_LIMIT_SIGNAL = signal.SIGUSR2
"""The signal that submitit has Slurm send shortly before the time limit."""
SIGNAL_LEAD_SECONDS = 120
"""Time for the last checkpoint. Slurm may send the signal up to a minute earlier."""

_CONNECTION_VARIABLE_PREFIXES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_")
"""The variables that select the cluster and authenticate to it."""
_INHERITED_OPTIONS = ("partition", "account", "qos", "reservation", "constraint", "wckey")
"""The options whose SBATCH_* variable applies where no setting gives a value."""
_GPU_OPTIONS = {"gpus", "gpus_per_node", "gpus_per_socket", "gpus_per_task"}
_EXCLUSIVE_OPTIONS = {
    "mem": {"mem_per_cpu", "mem_per_gpu"},
    "cpus_per_task": {"cpus_per_gpu"},
    "requeue": {"no_requeue"},
}
"""ridgeline's options, and the options that conflict with each."""


class _JobRequest(NamedTuple):
    """The resources of one job. Runs with equal requests share a job array."""

    slurm: SlurmSettings
    cores: int
    memory_mib: int
    use_gpu: bool


def require_slurm() -> None:
    if not slurm.is_installed():
        raise InputError(
            "Slurm's sbatch is not on this machine's PATH. Use a login node, or run here: "
            "leave out --slurm, or resume with --local."
        )


def require_confirmed_slurm_options(run: Run, settings: Settings, changes: FlatSettings) -> None:
    """sbatch options can execute commands, so those of a copied run must be given again."""
    if settings.slurm.options and "slurm.options" not in changes and not run.is_original:
        raise InputError(
            f"{run.id} was not created here, and would pass sbatch "
            f"{format_value(settings.slurm.options)}. Choose them with --set slurm.options=[...]."
        )


def should_request_gpu(settings: Settings) -> bool:
    """`device = auto` requests one if the partition has GPUs, and in a dry run without Slurm."""
    if not can_use_gpu(settings):
        return False
    options = _get_user_options(settings.slurm)
    if settings.device != "auto" or settings.slurm.gpu or _has_gpu_option(options):
        return True
    return not slurm.is_installed() or slurm.has_gpus(str(options.get("partition", "")))


def submit_jobs(runs: Sequence[tuple[QueueEntry, Settings]], job_name: str) -> Iterator[QueueEntry]:
    """Yield the entries with their job ids. A run that Slurm rejects fails with Slurm's message."""
    arrays: dict[_JobRequest, list[QueueEntry]] = {}
    for entry, settings in runs:
        arrays.setdefault(_make_job_request(settings), []).append(entry)
    for request, group in arrays.items():
        for start in range(0, len(group), MAX_ARRAY_SIZE):
            entries = group[start : start + MAX_ARRAY_SIZE]
            try:
                entries = _submit_array(entries, request, job_name)
            except RidgelineError as error:
                _mark_failed(entries, str(error))
                continue
            map_in_threads(
                lambda e: update_entry_status(e, ACTIVE_STATES, job_id=e.job_id), entries
            )
            yield from entries


def _mark_failed(entries: Sequence[QueueEntry], message: str) -> None:
    map_in_threads(
        lambda entry: update_entry_status(entry, ACTIVE_STATES, state="failed", message=message),
        entries,
    )


def _make_job_request(settings: Settings) -> _JobRequest:
    cores = settings.agent.worker_count or settings.slurm.cpus
    use_gpu, memory_bytes = should_request_gpu(settings), estimate_memory_bytes(settings)
    if not settings.queue.memory_gb:  # Slurm kills a job that exceeds its limit, so add a margin
        memory_bytes = 2 * memory_bytes + CUDA_HOST_BYTES * use_gpu
    return _JobRequest(settings.slurm, cores, math.ceil(memory_bytes / 2**20), use_gpu)


def _submit_array(
    entries: Sequence[QueueEntry], request: _JobRequest, job_name: str
) -> list[QueueEntry]:
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    executor = submitit.SlurmExecutor(slurm.get_jobs_directory(Path(entries[0].path).parent))
    executor.update_parameters(
        job_name=re.sub(r"[^\w+-]", "-", job_name), **_make_sbatch_parameters(request)
    )
    try:
        with _hide_slurm_variables():
            jobs = executor.map_array(
                run_job,
                [entry.path for entry in entries],
                [entry.lease_token for entry in entries],
                itertools.repeat(request.cores),
                itertools.repeat("cuda:0" if request.use_gpu else "cpu"),
            )
    except (FailedJobError, FailedSubmissionError, subprocess.SubprocessError) as error:
        reason = " ".join(str(error).replace("sbatch: error:", "").split())
        raise RidgelineError(f"Slurm rejected it: {reason}") from None
    return [replace(entry, job_id=job.job_id) for entry, job in zip(entries, jobs, strict=True)]


@contextlib.contextmanager
def _hide_slurm_variables() -> Iterator[None]:
    """SBATCH_* would override the script's options, and an enclosing job's SLURM_* srun's."""
    from submitit.helpers import clean_env

    kept = {k: v for k, v in os.environ.items() if k.startswith(_CONNECTION_VARIABLE_PREFIXES)}
    with clean_env():
        os.environ.update(kept)
        yield


def _get_user_options(settings: SlurmSettings) -> dict[str, str | bool]:
    """The user's sbatch options, with `_` for `-` in their names, as submitit spells them."""
    options: dict[str, str | bool] = {}
    for name in _INHERITED_OPTIONS:
        if value := getattr(settings, name, "") or os.environ.get(f"SBATCH_{name.upper()}"):
            options[name] = value
    for option in settings.options:
        name, _, value = option.removeprefix("--").partition("=")
        options[name.replace("-", "_")] = value or True
    return options


def _has_gpu_option(options: dict[str, str | bool]) -> bool:
    return bool(options.keys() & _GPU_OPTIONS) or slurm.includes_gpu(str(options.get("gres", "")))


def _make_sbatch_parameters(request: _JobRequest) -> dict[str, Any]:
    """The arguments of submitit's `update_parameters`. The user's options replace ridgeline's."""
    settings, user_options = request.slurm, _get_user_options(request.slurm)
    options: dict[str, str | int] = {
        "ntasks": 1,  # --gpus-per-task requires it
        "cpus_per_task": request.cores,
        "mem": f"{request.memory_mib}M",
        "requeue": True,
    }
    for name, alternatives in _EXCLUSIVE_OPTIONS.items():
        if user_options.keys() & alternatives:
            del options[name]
    options |= user_options
    if request.use_gpu and not _has_gpu_option(user_options):
        gpu = f"gpu:{settings.gpu}:1" if settings.gpu else "gpu:1"
        options["gres"] = f"{options['gres']},{gpu}" if "gres" in options else gpu
    cpu_count = options.get("cpus_per_task")
    return {
        "time": settings.minutes,
        "array_parallelism": settings.parallel,
        "signal_delay_s": min(SIGNAL_LEAD_SECONDS, settings.minutes * 10),
        "stderr_to_stdout": True,
        "wckey": None,
        "srun_args": [f"--cpus-per-task={cpu_count}"] if cpu_count else [],  # not always inherited
        "additional_parameters": options,
    }


def run_job(path: str, lease_token: str, cores: int, device: str) -> None:
    """The body of a job. After a requeue it is called again, and resumes from the checkpoint."""
    import submitit

    entry = QueueEntry(path, lease_token, ResourceRequest(cores), submitit.JobEnvironment().job_id)
    directory = entry.directory
    worker: WorkerProcess | None = None
    received_signals: list[int] = []

    def handle_signal(number: int, _: object) -> None:
        received_signals.append(number)
        if worker:
            worker.process.terminate()

    # A login node cannot see this node's GPU, so the launch could not check it.
    gpus = read_visible_gpus() if device != "cpu" else []
    if gpus and (message := describe_incompatibility(gpus[0])):
        _mark_failed([entry], message)
        return
    for number in (TIME_LIMIT_SIGNAL, signal.SIGTERM):
        signal.signal(number, handle_signal)
    with directory.lock():
        status = directory.read_status()
        if not entry.is_current(status) or status.state not in ACTIVE_STATES:
            return
        # Slurm may signal every process of the job. The worker inherits this mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, [TIME_LIMIT_SIGNAL])
        worker = start_worker(entry, status, LaunchContext.capture(), device)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [TIME_LIMIT_SIGNAL])
    if not worker:
        return
    if received_signals:
        worker.process.terminate()
    worker.process.wait()
    worker.record_exit()
    status = directory.read_status()
    if entry.is_current(status) and status.state == "queued":
        _requeue_if_running(entry)


def _requeue_if_running(entry: QueueEntry) -> None:
    # A job that Slurm is already ending was cancelled or preempted: `JobMonitor` handles it.
    job = slurm.read_jobs().get(entry.job_id)
    if job and job.state == "RUNNING":
        slurm.control_jobs("requeue", [entry.job_id])
