"""Inspecting the queue, and holding, releasing and reordering its runs."""

import time
from collections.abc import Sequence

from ridgeline.common.atomic_io import map_in_threads
from ridgeline.errors import InputError
from ridgeline.runs.lease import get_hostname
from ridgeline.runs.run import ACTIVE_STATES, Run, format_run_ids, list_runs, read_run
from ridgeline.scheduler import queue
from ridgeline.scheduler.daemon import notify_dispatcher
from ridgeline.scheduler.queue import QueueEntry, WaitReason, write_wait_reason
from ridgeline.scheduler.run_control import OperationResult
from ridgeline.scheduler.slurm import client as slurm

USER_HOLD = WaitReason("Held. `ridgeline queue release` lets it start.", hold="user")


def list_queue() -> list[Run]:
    """This user's active runs on this host, in all runs directories: running, then queued."""
    overrides = queue.read_overrides()
    pairs = ((entry, read_run(entry.directory.path)) for entry in queue.read_entries())
    active = [
        (e, run) for e, run in pairs if run.state in ACTIVE_STATES and e.is_current(run.status)
    ]
    active.sort(key=lambda pair: (pair[1].state == "queued", -overrides.get_priority(pair[0])))
    return [run for _, run in active]


def require_free_malmo_servers(addresses: Sequence[str]) -> None:
    """For commands that bypass the queue: a second mission on a Minecraft server ends the first."""
    for entry in queue.read_entries() if addresses else ():
        if used := [address for address in addresses if address in entry.resources.malmo_addresses]:
            run = read_run(entry.directory.path)
            if run.state == "running" and entry.is_current(run.status):
                raise InputError(
                    f"{run.id} is using the Minecraft server at {used[0]}. "
                    "Pause it, or set env.addresses to another server."
                )


def is_held(run: Run) -> bool:
    return run.state == "queued" and run.status.hold is not None


def hold_runs(runs: Sequence[Run]) -> OperationResult:
    """Prevent queued runs from starting. They keep their position in the queue."""
    result, entries = _select_queued_runs(runs)
    slurm.control_jobs("uhold", _list_job_ids(result.runs))
    with queue.edit_overrides() as overrides:
        overrides.user_holds |= {entry.lease_token: USER_HOLD.message for entry in entries}
    return _publish_wait_reason(result, entries, USER_HOLD)


def release_runs(runs: Sequence[Run] | None = None) -> OperationResult:
    """Remove the user's and the dispatcher's holds from `runs`, by default from all runs."""
    if runs is None:
        overrides = queue.read_overrides()
        held_paths = {entry.path for entry in queue.read_entries() if overrides.get_hold(entry)}
        queued_runs = (run for run in list_queue() if run.state == "queued")
        runs = [run for run in queued_runs if str(run.directory.path) in held_paths]
    result, entries = _select_queued_runs(runs)
    slurm.control_jobs("release", _list_job_ids(result.runs))
    with queue.edit_overrides() as overrides:
        held_entries = list(filter(overrides.get_hold, entries))
        for entry in held_entries:
            overrides.user_holds.pop(entry.lease_token, None)
            overrides.failure_holds.pop(entry.lease_token, None)
    return _publish_wait_reason(result, held_entries, WaitReason())


def move_to_front(runs: Sequence[Run]) -> OperationResult:
    """Make queued runs start next: on Slurm, next among the runs of their runs directory."""
    result, entries = _select_queued_runs(runs)
    if job_ids := set(_list_job_ids(result.runs)):
        siblings = list_runs(result.runs[0].directory.path.parent)
        if not slurm.prioritize_jobs(job_ids, set(_list_job_ids(siblings)) - job_ids):
            result.notes.append(
                "Slurm's order did not change: nice values have no effect on this cluster. "
                "Hold the other runs instead, with `ridgeline queue hold`."
            )
    with queue.edit_overrides() as overrides:
        overrides.priority_times |= dict.fromkeys((e.lease_token for e in entries), time.time())
    notify_dispatcher()
    return result


def _select_queued_runs(runs: Sequence[Run]) -> tuple[OperationResult, list[QueueEntry]]:
    """The queued runs among `runs`, with a note on the others, and their current entries."""
    result = OperationResult([run for run in runs if run.state == "queued"])
    if others := [run for run in runs if run.state != "queued"]:
        result.notes.append(f"Not queued: {format_run_ids(others)}.")
    for run in result.runs:
        if not run.status.job_id and run.status.host != get_hostname():
            raise InputError(f"{run.id} is queued on {run.status.host}. Run this command there.")
    statuses = {queue.get_entry_path(run.directory): run.status for run in result.runs}
    entries = (entry for entry in queue.read_entries() if entry.path in statuses)
    return result, [entry for entry in entries if entry.is_current(statuses[entry.path])]


def _list_job_ids(runs: Sequence[Run]) -> list[str]:
    return [run.status.job_id for run in runs if run.status.job_id]


def _publish_wait_reason(
    result: OperationResult, entries: Sequence[QueueEntry], reason: WaitReason
) -> OperationResult:
    """Write `reason` without waiting for the dispatcher, so that the next command shows it."""
    map_in_threads(lambda entry: write_wait_reason(entry, reason), entries)
    notify_dispatcher()
    return OperationResult([read_run(run.directory.path, run) for run in result.runs], result.notes)
