"""Launching run specs: creating the missing runs, and queueing them with the unfinished ones."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec
from humanize import naturalsize

from ridgeline.common.atomic_io import fsync_path, map_in_threads
from ridgeline.runs.checkpoints import require_resumable
from ridgeline.runs.directory import RunDirectory, encode_settings
from ridgeline.runs.inputs import RunInputs
from ridgeline.runs.lease import generate_lease_token, get_directory_inode, get_hostname
from ridgeline.runs.records import RunStatus
from ridgeline.runs.run import Run, format_run_ids, list_runs, read_run
from ridgeline.scheduler import resource_estimates
from ridgeline.scheduler.enqueue import (
    Enqueuer,
    find_active_run_ids,
    lock_runs_directory,
    require_schedulable,
)
from ridgeline.scheduler.gpu_selection import can_use_gpu, find_usable_gpus
from ridgeline.scheduler.matching import StoredExperiments
from ridgeline.scheduler.references import resolve_run_references
from ridgeline.scheduler.resources import get_free_disk_bytes
from ridgeline.scheduler.resumption import Resumption, describe_resumptions, plan_resumption
from ridgeline.scheduler.run_control import OperationResult
from ridgeline.scheduler.slurm.jobs import should_request_gpu
from ridgeline.scheduler.validation import (
    describe_environments,
    validate_demonstrations,
    validate_runs,
)
from ridgeline.settings.schema import Settings
from ridgeline.settings.sweeps import RunSpec

LaunchAction = Literal["start", "continue", "skip", "leave"]
"""The action for a run that is, in this order: missing, resumable, finished, already active."""

_NOTES_BY_ACTION: dict[LaunchAction, str] = {
    "skip": "Already finished: {}. Pass --again to create new runs.",
    "leave": "Already queued or running: {}.",
    "continue": "Resuming {}.",
}


@dataclass(frozen=True)
class LaunchDecision:
    spec: RunSpec
    action: LaunchAction
    run: Run | None = None
    """The stored run that matches `spec`; None for the action `start`."""

    @property
    def will_enqueue(self) -> bool:
        return self.action in ("start", "continue")


@dataclass
class LaunchPreview:
    decisions: list[LaunchDecision]
    disk_bytes: int
    """The estimated size of the runs to be queued."""
    notes: list[str] = field(default_factory=list)


def preview_launch(
    root: Path, specs: Sequence[RunSpec], *, again: bool = False, slurm: bool = False
) -> LaunchPreview:
    """A dry run of `launch_runs`, which writes nothing."""
    validate_runs([spec.settings for spec in specs])
    inputs = RunInputs(root)
    specs = resolve_run_references(root, specs, inputs)
    decisions, notes = _decide_actions(root, specs, inputs, again, slurm)
    notes += _describe_launch(root, decisions, slurm)
    notes += describe_resumptions(_plan_resumptions(decisions, inputs), inputs)
    return LaunchPreview(decisions, _estimate_total_disk_bytes(decisions), notes)


def launch_runs(
    root: Path, specs: Sequence[RunSpec], *, again: bool = False, slurm: bool = False
) -> OperationResult:
    """Queue the missing and unfinished runs, or with `again` a new run per spec. Does not block.

    The result has a run for every spec, finished runs included.
    """
    inputs = RunInputs(root)
    specs = resolve_run_references(root, specs, inputs)
    validate_runs([spec.settings for spec in specs])
    require_schedulable([spec.settings for spec in specs], slurm)
    with lock_runs_directory(root):
        decisions, notes = _decide_actions(root, specs, inputs, again, slurm)
        enqueuer = Enqueuer(_list_enqueued_settings(decisions), slurm)
        resumptions = _plan_resumptions(decisions, inputs)
        notes += _describe_launch(root, decisions, slurm)
        notes += describe_resumptions(resumptions, inputs)
        try:
            enqueuer.requeue_runs(resumptions, inputs)  # resumed runs start before new ones
            directories = _create_missing_runs(root, decisions, inputs, enqueuer)
        finally:  # even after Ctrl-C, a run in the state `queued` must have a queue entry
            enqueuer.submit("+".join(specs[0].presets))
    return OperationResult([read_run(directory.path) for directory in directories], notes)


def create_runs(
    root: Path, specs: Sequence[RunSpec], inputs: RunInputs | None = None
) -> list[RunDirectory]:
    """Create runs in the state `queued`. Each appears atomically, after all have been written."""
    inputs = inputs or RunInputs(root)
    staging_directory = root / f".new-{generate_lease_token()}"
    staging_directory.mkdir(parents=True)
    try:
        staged = [(RunDirectory(staging_directory / str(n)), spec) for n, spec in enumerate(specs)]
        files = [file for run, spec in staged for file in _write_run_files(run, spec, inputs)]
        map_in_threads(fsync_path, files)
        return [RunDirectory(run.path.rename(_choose_run_path(root, spec))) for run, spec in staged]
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _write_run_files(directory: RunDirectory, spec: RunSpec, inputs: RunInputs) -> list[Path]:
    directory.path.mkdir()
    metadata = inputs.make_metadata(spec)
    inputs.link_into(directory, metadata)
    status = RunStatus(
        lease_token=generate_lease_token(),
        time=metadata.created,
        host=get_hostname(),
        directory_inode=get_directory_inode(directory),
    )
    directory.metadata_file.write_bytes(msgspec.json.encode(metadata))
    directory.settings_file.write_bytes(encode_settings(spec.settings))
    directory.status_file.write_bytes(msgspec.json.encode(status))
    return [directory.metadata_file, directory.settings_file, directory.status_file]


def _choose_run_path(root: Path, spec: RunSpec) -> Path:
    prefix = re.sub(r"[^a-z0-9]+", "-", "-".join(spec.presets).lower())[:40].strip("-") or "run"
    while (path := root / f"{prefix}-{os.urandom(3).hex()}").exists():
        continue
    return path


def _create_missing_runs(
    root: Path, decisions: Sequence[LaunchDecision], inputs: RunInputs, enqueuer: Enqueuer
) -> list[RunDirectory]:
    """Return the run directory of every decision, whether new or stored."""
    missing_specs = [decision.spec for decision in decisions if not decision.run]
    created = create_runs(root, missing_specs, inputs)
    for directory, spec in zip(created, missing_specs, strict=True):
        enqueuer.add_run(directory, directory.read_status().lease_token, spec.settings)
    remaining = iter(created)
    return [decision.run.directory if decision.run else next(remaining) for decision in decisions]


def _decide_actions(
    root: Path, specs: Sequence[RunSpec], inputs: RunInputs, again: bool, slurm: bool
) -> tuple[list[LaunchDecision], list[str]]:
    """A decision per spec, and notes on stored runs that differ only in code or weights."""
    stored = StoredExperiments(list_runs(root), inputs)
    specs = stored.reuse_worker_counts(specs)
    matches = [None] * len(specs) if again else stored.match_runs(specs)
    active_ids = find_active_run_ids([match.run for match in matches if match])
    decisions = []
    for spec, match in zip(specs, matches, strict=True):
        if not match:
            decisions.append(LaunchDecision(spec, "start"))
        elif match.is_finished:
            decisions.append(LaunchDecision(spec, "skip", match.run))
        elif match.run.id in active_ids:
            decisions.append(LaunchDecision(spec, "leave", match.run))
        else:
            decisions.append(LaunchDecision(spec, "continue", match.run))
    new_specs = [decision.spec for decision in decisions if decision.action == "start"]
    for settings in dict.fromkeys(msgspec.structs.replace(s.settings, seed=0) for s in new_specs):
        validate_demonstrations(settings)
    notes = stored.describe_differences(new_specs)
    finished = _list_runs_with_action(decisions, "skip")
    if older := [run for run in finished if run.metadata.code_hash != inputs.training_code_hash]:
        notes.append(f"ridgeline's code has changed since the launch of {format_run_ids(older)}.")
    cores = resource_estimates.compute_cores_per_run(len(_list_enqueued_settings(decisions)))
    return [_resolve_workers(decision, cores, slurm) for decision in decisions], notes


def _resolve_workers(decision: LaunchDecision, cores: int, slurm: bool) -> LaunchDecision:
    settings = resource_estimates.resolve_worker_count(decision.spec.settings, cores, slurm)
    return replace(decision, spec=replace(decision.spec, settings=settings))


def _plan_resumptions(decisions: Sequence[LaunchDecision], inputs: RunInputs) -> list[Resumption]:
    resumptions = []
    for decision in decisions:
        if (run := decision.run) and decision.action == "continue":
            require_resumable(run)
            resumption = plan_resumption(run, decision.spec.settings, inputs)
            if resumption.metadata.source_hash:
                # A matched run's source equals the current one, which restores a lost snapshot.
                metadata = inputs.use_latest_source(resumption.metadata, run.user_modules)
                metadata = msgspec.structs.replace(metadata, git=run.metadata.git)
                resumption = resumption._replace(metadata=metadata)
            resumptions.append(resumption)
    return resumptions


def _describe_launch(root: Path, decisions: Sequence[LaunchDecision], slurm: bool) -> list[str]:
    notes = describe_environments(_list_enqueued_settings(decisions))
    notes += [
        template.format(format_run_ids(runs))
        for action, template in _NOTES_BY_ACTION.items()
        if (runs := _list_runs_with_action(decisions, action))
    ]
    required_bytes, free_bytes = _estimate_total_disk_bytes(decisions), get_free_disk_bytes(root)
    if required_bytes > free_bytes:
        notes.append(
            f"These runs need about {naturalsize(required_bytes)} of disk, and "
            f"{naturalsize(free_bytes)} is free. The queue will hold when space is low."
        )
    enqueued = _list_enqueued_settings(decisions)
    has_local_gpu = not slurm and bool(find_usable_gpus(enqueued))
    for settings in enqueued:
        if slurm:
            uses_gpu = should_request_gpu(settings)
        else:
            uses_gpu = has_local_gpu and can_use_gpu(settings)
        if not uses_gpu and (warning := resource_estimates.get_slow_cpu_warning(settings)):
            return [*notes, warning]
    return notes


def _list_runs_with_action(decisions: Sequence[LaunchDecision], action: LaunchAction) -> list[Run]:
    return [decision.run for decision in decisions if decision.run and decision.action == action]


def _list_enqueued_settings(decisions: Sequence[LaunchDecision]) -> list[Settings]:
    return [decision.spec.settings for decision in decisions if decision.will_enqueue]


def _estimate_total_disk_bytes(decisions: Sequence[LaunchDecision]) -> int:
    return sum(map(resource_estimates.estimate_disk_bytes, _list_enqueued_settings(decisions)))
