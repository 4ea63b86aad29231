"""Freeing disk space: deleting runs, and pruning their checkpoints."""

import contextlib
import os
import shutil
from collections.abc import Sequence

from humanize import naturalsize

from ridgeline.common.atomic_io import map_in_threads
from ridgeline.errors import InputError, RidgelineError
from ridgeline.runs.checkpoints import prune_checkpoints
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.inputs import delete_unused_inputs
from ridgeline.runs.lease import resolve_state
from ridgeline.runs.run import ACTIVE_STATES, Run, format_run_ids, read_run
from ridgeline.scheduler.enqueue import (
    lock_runs_directory,
)
from ridgeline.scheduler.run_control import OperationResult


def measure_disk_usage(directory: RunDirectory) -> int:
    """The size in bytes, without the targets of symbolic links or inputs that other runs share."""
    total_bytes = 0
    for parent, _, names in os.walk(directory.path):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                stat = os.lstat(f"{parent}/{name}")
                if stat.st_nlink <= 2:  # an input has a second hard link in the shared store
                    total_bytes += stat.st_size
    return total_bytes


def require_inactive(runs: Sequence[Run]) -> None:
    """Raise unless every one of `runs` is safe to delete."""
    for run in runs:
        directory = run.directory
        if not (directory.metadata_file.exists() or directory.status_file.exists()):
            raise InputError(
                f"{directory.path} has no run.json or status.json. "
                "If it is a run, delete it by hand."
            )
        try:
            state = resolve_state(directory, directory.read_status())
        except (FileNotFoundError, ValueError):  # a worker exits when its status file is gone
            continue
        except OSError as error:
            raise RidgelineError(
                f"Cannot read the status of {run.id}, which may be running: {error.strerror}. "
                "Check its file system, then try again."
            ) from None
        if state in (*ACTIVE_STATES, "unreachable"):
            raise InputError(f"{run.id} is {state}. Stop it first: ridgeline stop {run.id}")


def exclude_unnamed_results(runs: Sequence[Run], selectors: Sequence[str]) -> OperationResult:
    """The subset of `runs` that `selectors` may delete.

    `state=failed` describes an extension, not the result that the run had before the extension.
    """
    if not any(selector.lower().partition("=")[0].strip() == "state" for selector in selectors):
        return OperationResult(list(runs))
    kept = [r for r in runs if r.results and r.state != "finished" and r.id not in selectors]
    result = OperationResult([run for run in runs if run not in kept])
    if kept:
        result.notes.append(
            f"Kept, for the result before its extension: {format_run_ids(kept)}. Delete it by id."
        )
    return result


def delete_runs(runs: Sequence[Run]) -> OperationResult:
    """Delete all of `runs`, or none if any is active. A symbolic link's target is kept."""
    require_inactive(runs)
    map_in_threads(_delete_run, runs)
    for root in {run.directory.path.parent for run in runs}:
        with lock_runs_directory(root):
            delete_unused_inputs(root)
    return OperationResult(list(runs))


def _delete_run(run: Run) -> None:
    path = run.directory.path
    try:
        if path.is_symlink():
            path.unlink()
            return
        with run.directory.lock():
            require_inactive([run])
            if read_run(path).results != run.results:
                raise InputError(f"{run.id} has changed since it was listed, so it was kept.")
            # The rename is atomic, so a partly deleted run is never listed.
            hidden_path = path.rename(path.with_name(f".deleted-{os.urandom(4).hex()}"))
        shutil.rmtree(hidden_path)
    except OSError as error:
        raise RidgelineError(f"Cannot delete {path}: {error.strerror}.") from None


def prune_runs(runs: Sequence[Run]) -> OperationResult:
    """Delete the replay buffer and optimizer state of finished runs. Weights and results stay."""
    result, unfinished, freed_bytes = OperationResult(), [], 0
    for run in runs:
        if run.state != "finished":
            unfinished.append(run)
            continue
        initial_bytes = measure_disk_usage(run.directory)
        with run.directory.lock():
            if run.directory.read_status().state == "finished":
                prune_checkpoints(run.directory)
                result.runs.append(run)
        freed_bytes += initial_bytes - measure_disk_usage(run.directory)
    if unfinished:
        result.notes.append(f"Not finished, so not pruned: {format_run_ids(unfinished)}.")
    result.notes.append(f"Freed {naturalsize(freed_bytes)}.")
    return result
