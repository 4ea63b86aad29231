"""Reading runs of earlier formats as the current one. Reading never writes to a run.

Format 1 has no snapshots, revisions or evaluation names. What it implies is recovered from its
other files, and is written to the run only when the run is resumed.
"""

import contextlib
import re
from collections.abc import Sequence
from pathlib import PurePath

from msgspec.structs import replace

from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.records import (
    FINAL_EVALUATION,
    RUN_FORMAT_VERSION,
    Evaluation,
    InitialWeights,
    Revision,
    RunMetadata,
    RunStatus,
)
from ridgeline.settings.base import find_referenced_modules
from ridgeline.settings.keys import NestedSettings


def upgrade_run(
    directory: RunDirectory,
    metadata: RunMetadata,
    settings: NestedSettings,
    status: RunStatus,
    evaluations: list[Evaluation],
) -> tuple[RunMetadata, list[Evaluation]]:
    """`metadata` and `evaluations` in the current format. `metadata.format` is unchanged."""
    if metadata.format == RUN_FORMAT_VERSION:
        return metadata, evaluations
    evaluations = _name_evaluations(directory, settings, status, evaluations)
    results = [row for row in evaluations if row.name == FINAL_EVALUATION]
    source = _get_source_hash(directory, metadata, settings)
    workers = settings["agent"].get("workers")
    revisions = tuple(
        Revision(0, result.step, result.step, workers, source)
        for result in results
        if result.step < settings["steps"]
    )
    weights = _get_initial_weights(directory, settings)
    metadata = replace(metadata, source_hash=source, initial_weights=weights, revisions=revisions)
    return metadata, evaluations


def has_had_checkpoint(directory: RunDirectory, metadata: RunMetadata, status: RunStatus) -> bool:
    """Whether the run's rows once belonged to a checkpoint, whether or not that still exists."""
    if metadata.format == RUN_FORMAT_VERSION:
        return status.checkpoint > 0 or directory.evaluations_file.exists()
    if log := _read_log(directory):
        return "checkpoint taken" in log or directory.evaluations_file.exists()
    return any(
        path.exists() and path.stat().st_size
        for path in (directory.metrics_file, directory.phases_file)
    )


def _name_evaluations(
    directory: RunDirectory,
    settings: NestedSettings,
    status: RunStatus,
    evaluations: Sequence[Evaluation],
) -> list[Evaluation]:
    """A budget's final evaluation is its first with the run's own seed and environment."""
    candidates = [
        row
        for row in evaluations
        if not row.name and not row.changes and row.settings.get("seed") == settings["seed"]
    ]
    is_finished = status.state == "finished"
    finals = {row.step: row for row in evaluations if row.name == FINAL_EVALUATION}
    if len(candidates) > 1 or (candidates and not is_finished):
        log = _read_log(directory)  # only the worker's own evaluations are logged
        for row in candidates:
            if f"Mean score {row.score:.4g} over {row.episodes} test episodes." in log:
                finals.setdefault(row.step, row)
    if is_finished:
        # An export holds a single evaluation, which may have replaced the final one.
        at_budget = [row for row in evaluations if row.step == status.step and not row.changes]
        at_budget.sort(
            key=lambda row: (row not in candidates, not _has_same_eval_settings(row, settings))
        )
        for row in at_budget[:1]:
            finals.setdefault(row.step, row)
    indices = {finals[step].file: index for index, step in enumerate(sorted(finals))}
    return [
        replace(row, name=FINAL_EVALUATION, revision=indices[row.file])
        if row.file in indices
        else replace(row, name=row.name or f"eval-{number}")
        for number, row in enumerate(evaluations, start=1)
    ]


def _has_same_eval_settings(evaluation: Evaluation, settings: NestedSettings) -> bool:
    return bool(evaluation.settings.get("eval") == settings.get("eval"))


def _get_source_hash(
    directory: RunDirectory, metadata: RunMetadata, settings: NestedSettings
) -> str:
    """Format 1 has one hash for the engine and the user's modules, so either separates runs."""
    names = {"agent.kind": settings["agent"].get("kind"), "env.id": settings["env"].get("id")}
    if not find_referenced_modules(names):
        return ""
    hashes = dict.fromkeys(attempt.code_hash for attempt in directory.read_attempts())
    return ">".join(hashes) or metadata.code_hash


def _get_initial_weights(
    directory: RunDirectory, settings: NestedSettings
) -> InitialWeights | None:
    if not (start_from := settings.get("start_from")):
        return None
    steps = re.findall(r"Starting from the weights of .* at its step (\d+)", _read_log(directory))
    return InitialWeights("", PurePath(str(start_from)).name, int(steps[-1])) if steps else None


def _read_log(directory: RunDirectory) -> str:
    with contextlib.suppress(FileNotFoundError):
        return directory.log_file.read_text(encoding="utf-8", errors="replace")
    return ""
