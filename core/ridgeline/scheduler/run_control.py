"""Pausing, stopping and resuming runs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from ridgeline.common.atomic_io import map_in_threads
from ridgeline.common.subprocess_rpc import ProcessOptions
from ridgeline.errors import InputError
from ridgeline.runs.checkpoints import find_latest_checkpoint, require_resumable
from ridgeline.runs.code_snapshot import get_process_options
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.inputs import RunInputs
from ridgeline.runs.lease import generate_lease_token, resolve_state
from ridgeline.runs.records import STATE_AFTER_REQUEST, ControlRequest, RunState
from ridgeline.runs.run import Run, format_run_ids, read_run
from ridgeline.scheduler.daemon import notify_dispatcher
from ridgeline.scheduler.enqueue import (
    Enqueuer,
    cancel_slurm_jobs,
    find_active_run_ids,
    lock_runs_directory,
    require_schedulable,
)
from ridgeline.scheduler.polling import wait_for_exit
from ridgeline.scheduler.resumption import Resumption, describe_resumptions, plan_resumption
from ridgeline.scheduler.slurm.jobs import require_confirmed_slurm_options
from ridgeline.scheduler.validation import validate_runs
from ridgeline.settings.keys import FlatSettings, can_change_on_resume, to_flat_settings
from ridgeline.settings.schema import Settings

_STATES_BY_REQUEST: dict[ControlRequest, tuple[RunState, ...]] = {
    "pause": ("queued", "running", "unreachable"),
    "stop": ("queued", "running", "unreachable", "paused", "killed"),
}
"""The states in which each request has an effect."""


@dataclass
class OperationResult:
    runs: list[Run] = field(default_factory=list)
    """The affected runs, as read after the operation."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user, such as which runs were skipped and why."""


def pause_runs(runs: Sequence[Run]) -> OperationResult:
    """Request that each run checkpoint and exit. Does not block: see `wait_for_exit`."""
    return _send_requests(runs, "pause")


def stop_runs(runs: Sequence[Run]) -> OperationResult:
    """Like `pause_runs`, but the final state is `stopped`."""
    return _send_requests(runs, "stop")


def _send_requests(runs: Sequence[Run], request: ControlRequest) -> OperationResult:
    skipped = [run for run in runs if run.state not in _STATES_BY_REQUEST[request]]
    selected = [run for run in runs if run.state in _STATES_BY_REQUEST[request]]
    # Queued runs come first, or they would start on the resources that the running ones release.
    for is_queued in (True, False):
        group = [run for run in selected if (run.state == "queued") == is_queued]
        dequeued = map_in_threads(lambda run: _send_request(run.directory, request), group)
        cancel_slurm_jobs(list(itertools.compress(group, dequeued)))
    notify_dispatcher()
    reloaded = [read_run(run.directory.path, run) for run in selected]
    return OperationResult(reloaded, _describe_skipped_runs(skipped))


def _send_request(directory: RunDirectory, request: ControlRequest) -> bool:
    """Return whether the run was dequeued, in which case its Slurm job must be cancelled."""
    with directory.lock():
        status = directory.read_status()
        state = resolve_state(directory, status)
        if state == "running" or (state, request) == ("unreachable", "pause"):
            directory.write_request(request)
        elif state in _STATES_BY_REQUEST[request]:
            directory.write_status(
                status,
                state=STATE_AFTER_REQUEST[request],
                lease_token=generate_lease_token(),
                message="",
                hold=None,
            )
            return state in ("queued", "unreachable")
    return False


def _describe_skipped_runs(runs: Sequence[Run]) -> list[str]:
    runs_by_state: dict[str, list[Run]] = {}
    for run in runs:
        runs_by_state.setdefault(run.state, []).append(run)
    return [f"Already {state}: {format_run_ids(group)}." for state, group in runs_by_state.items()]


def resume_runs(
    runs: Sequence[Run],
    changes: FlatSettings | None = None,
    *,
    to_slurm: bool | None = None,
    latest_code: bool = False,
) -> OperationResult:
    """Queue `runs` again with `changes`, or queue none if `changes` are invalid for any.

    With `to_slurm=None`, each run returns to where it last ran, and a copy runs locally.
    """
    if not runs:
        return OperationResult()
    wait_for_exit([run for run in runs if run.state == "running" and run.directory.read_request()])
    changes, root = changes or {}, runs[0].directory.path.parent
    inputs = RunInputs(root)
    with lock_runs_directory(root):
        runs = [read_run(run.directory.path) for run in runs]
        selected, notes = _select_resumable_runs(runs, changes, latest_code)
        groups: dict[bool, list[tuple[Run, Settings]]] = {}
        for run, settings in selected:
            on_slurm = bool(run.status.job_id) and run.is_original if to_slurm is None else to_slurm
            if on_slurm:
                require_confirmed_slurm_options(run, settings, changes)
            groups.setdefault(on_slurm, []).append((run, settings))
        batches = []
        for on_slurm, group in groups.items():
            settings_list = [settings for _, settings in group]
            require_schedulable(settings_list, on_slurm)
            enqueuer = Enqueuer(settings_list, on_slurm)
            resumptions = [
                plan_resumption(
                    run, enqueuer.resolve_workers(settings), inputs, latest_code=latest_code
                )
                for run, settings in group
            ]
            _validate_resumptions(resumptions, latest_code)
            notes += describe_resumptions(resumptions, inputs)
            batches.append((enqueuer, resumptions))
        for enqueuer, resumptions in batches:
            try:
                enqueuer.requeue_runs(resumptions, inputs)
            finally:
                enqueuer.submit(resumptions[0].run.study)
    return OperationResult([read_run(run.directory.path) for run, _ in selected], notes)


def _select_resumable_runs(
    runs: Sequence[Run], changes: FlatSettings, latest_code: bool
) -> tuple[list[tuple[Run, Settings]], list[str]]:
    """The runs to queue with their new settings, and notes on the other runs."""
    selected, active, finished, notes = [], [], [], []
    active_ids = find_active_run_ids(runs)
    for run in runs:
        if run.read_error and len(runs) > 1:
            notes.append(run.read_error)
            continue
        settings = _apply_changes(run, changes)
        if run.state == "running" and (changes or latest_code):
            raise InputError(f"{run.id} is running. Pause it before changing its settings or code.")
        if run.id in active_ids and not (changes or latest_code):
            active.append(run)
        elif run.state == "finished" and settings.steps <= run.steps:
            finished.append(run)
        else:
            require_resumable(run)
            selected.append((run, settings))
    notes += _describe_skipped_runs(active)
    if finished:
        notes.append(
            f"Already finished: {format_run_ids(finished)}. To train longer, pass --set steps=N."
        )
    return selected, notes


def _apply_changes(run: Run, changes: FlatSettings) -> Settings:
    settings = run.parse_settings(changes)
    if not changes:
        return settings
    old_values = to_flat_settings(run.parse_settings())
    for key, value in to_flat_settings(settings).items():
        if not can_change_on_resume(key) and value != old_values.get(key):
            raise InputError(
                f"Changing {key} would make {run.id} another experiment. Launch a new run; "
                f"with --set start_from={run.id} it begins from these weights."
            )
    checkpoint = find_latest_checkpoint(run.directory)  # may be ahead of a killed run's status
    if settings.steps < (step := max(run.step, checkpoint.manifest.step if checkpoint else 0)):
        raise InputError(f"{run.id} has taken {step:,} steps already. Set steps above that.")
    return settings


def _validate_resumptions(resumptions: Sequence[Resumption], latest_code: bool) -> None:
    """Validate each run against the code that it will execute, in one call per snapshot."""
    groups_by_source: dict[str, tuple[ProcessOptions | None, list[Settings]]] = {}
    for run, settings, metadata in resumptions:
        options = None if latest_code else get_process_options(run, frozen_engine=False)
        groups_by_source.setdefault(metadata.source_hash, (options, []))[1].append(settings)
    for options, settings_list in groups_by_source.values():
        validate_runs(settings_list, options)
