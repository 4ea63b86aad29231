"""Adding new and resumed runs to the local queue or to Slurm."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ridgeline.common.atomic_io import map_in_threads
from ridgeline.common.file_locks import acquire_file_lock
from ridgeline.errors import InputError, RidgelineError
from ridgeline.runs.checkpoints import list_checkpoint_paths
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.inputs import RunInputs
from ridgeline.runs.lease import (
    generate_lease_token,
    get_directory_inode,
    get_hostname,
    resolve_state,
)
from ridgeline.runs.run import Run
from ridgeline.scheduler import queue, resource_estimates
from ridgeline.scheduler.gpu_selection import find_usable_gpus, select_eligible_gpus
from ridgeline.scheduler.queue import (
    LaunchContext,
    QueueBatch,
    QueueEntry,
    ResourceRequest,
    get_entry_path,
)
from ridgeline.scheduler.resources import count_usable_cores
from ridgeline.scheduler.resumption import Resumption
from ridgeline.scheduler.slurm import client as slurm
from ridgeline.scheduler.slurm.jobs import require_slurm, should_request_gpu, submit_jobs
from ridgeline.scheduler.slurm.monitor import has_job_ended
from ridgeline.settings.schema import Settings


def require_schedulable(settings_list: Sequence[Settings], to_slurm: bool) -> None:
    """Raise, before any run is created or changed, if one of the runs could never start."""
    queue.ensure_queue_directory()
    if to_slurm:
        require_slurm()
        for settings in settings_list:
            should_request_gpu(settings)  # raises if it must query Slurm and Slurm is down
        return
    gpus = find_usable_gpus(settings_list)
    for settings in settings_list:
        select_eligible_gpus(settings, gpus)


class Enqueuer:
    """Builds and submits one batch, whose runs divide the cores among them."""

    def __init__(self, settings_list: Sequence[Settings], to_slurm: bool) -> None:
        self._to_slurm = to_slurm
        self._cores_per_run = resource_estimates.compute_cores_per_run(len(settings_list))
        self._gpus = [] if to_slurm else find_usable_gpus(settings_list)
        self._runs: list[tuple[QueueEntry, Settings]] = []

    def resolve_workers(self, settings: Settings) -> Settings:
        return resource_estimates.resolve_worker_count(
            settings, self._cores_per_run, self._to_slurm
        )

    def add_run(
        self, directory: RunDirectory, lease_token: str, settings: Settings, thread_count: int = 0
    ) -> None:
        """Add a run in the state `queued`. A nonzero `thread_count` replaces its share of cores."""
        cores = thread_count or self._cores_per_run
        request = (
            ResourceRequest()
            if self._to_slurm
            else resource_estimates.make_resource_request(settings, cores, self._gpus)
        )
        self._runs.append((QueueEntry(get_entry_path(directory), lease_token, request), settings))

    def requeue_runs(self, resumptions: Sequence[Resumption], inputs: RunInputs) -> None:
        """Add stored runs and mark them as queued, except any that another command has changed."""
        pairs = [(resumption, generate_lease_token()) for resumption in resumptions]
        cores = count_usable_cores()
        # Entries come first in case of Ctrl-C: the dispatcher drops one that is not current.
        for (run, settings, metadata), lease_token in pairs:
            inputs.link_into(run.directory, metadata)
            # Floating-point sums depend on the thread count, so a run keeps its own.
            thread_count = min(run.status.cores, cores) if run.status.device == "cpu" else 0
            self.add_run(run.directory, lease_token, settings, thread_count)
        marked = itertools.compress(pairs, map_in_threads(lambda pair: _mark_queued(*pair), pairs))
        queued = [(resumption.run, lease_token) for resumption, lease_token in marked]
        cancel_slurm_jobs([run for run, _ in queued if run.state in ("queued", "unreachable")])
        # Killed runs had already reached the front of the queue, and return to it.
        if killed_tokens := [lease_token for run, lease_token in queued if run.state == "killed"]:
            with queue.edit_overrides() as overrides:
                overrides.priority_times |= dict.fromkeys(killed_tokens, time.time())

    def submit(self, job_name: str) -> None:
        if self._to_slurm:
            entries = list(submit_jobs(self._runs, job_name))
        else:
            entries = [entry for entry, _ in self._runs]
        if entries:
            context = LaunchContext.capture(gpu.uuid for gpu in self._gpus)
            queue.add_batch(QueueBatch(context, entries))


def _mark_queued(resumption: Resumption, lease_token: str) -> bool:
    """Return False, and write nothing, if the run has changed since `resumption` was planned."""
    run, directory = resumption.run, resumption.run.directory
    with directory.lock():
        status = directory.read_status()
        state = resolve_state(directory, status)
        if status.lease_token != run.status.lease_token or state != run.state:
            return False
        resumption.write_changes()
        directory.clear_requests()
        checkpoint_numbers = [int(path.name) for path in list_checkpoint_paths(directory)]
        directory.write_status(
            status, state="queued", lease_token=lease_token, host=get_hostname(),
            directory_inode=get_directory_inode(directory),
            pid=None, process_fingerprint="", job_id="", phase="", phase_progress=None,
            steps_per_second=None, remaining_seconds=None, message="", hold=None,
            checkpoint=max([status.checkpoint, *checkpoint_numbers]),
        )  # fmt: skip
    return True


@contextlib.contextmanager
def lock_runs_directory(root: Path) -> Iterator[None]:
    """Serialize the commands that queue runs in `root`, so that no run is created twice."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        with acquire_file_lock(root / ".lock"):
            yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {error.filename or root}: {error.strerror}. "
            "Free some space there, or choose another directory with --runs."
        ) from None


def cancel_slurm_jobs(runs: Sequence[Run]) -> None:
    """Best effort: a job that is not cancelled starts, finds its lease token stale and exits."""
    with contextlib.suppress(RidgelineError):
        slurm.cancel_jobs([run.status.job_id for run in runs if run.status.job_id])


def find_active_run_ids(runs: Sequence[Run]) -> set[str]:
    """The ids of the runs that are running, or will start without a further command."""
    overrides = queue.read_overrides()
    startable = {(e.path, e.lease_token) for e in queue.read_entries() if not overrides.get_hold(e)}
    jobs = None
    if any(run.state == "queued" and run.status.job_id for run in runs):
        with contextlib.suppress(RidgelineError):
            jobs = slurm.read_jobs()

    def will_start(run: Run) -> bool:
        if run.status.job_id:
            return jobs is None or not has_job_ended(jobs.get(run.status.job_id))
        entry_key = (get_entry_path(run.directory), run.status.lease_token)
        return run.status.host != get_hostname() or entry_key in startable

    return {r.id for r in runs if r.state == "running" or (r.state == "queued" and will_start(r))}
