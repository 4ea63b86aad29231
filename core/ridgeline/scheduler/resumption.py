"""Planning, describing and recording what a resume changes in a stored run."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ridgeline.common.atomic_io import write_atomically
from ridgeline.common.source_files import format_file_names, read_archive
from ridgeline.errors import InputError
from ridgeline.runs.checkpoints import find_latest_checkpoint
from ridgeline.runs.code_snapshot import get_engine_archive
from ridgeline.runs.identity import EXTENDED_FROM_KEY, SOURCE_KEY, WORKERS_KEY, get_identity
from ridgeline.runs.inputs import RunInputs
from ridgeline.runs.jsonl import encode_rows
from ridgeline.runs.records import RUN_FORMAT_VERSION, Revision, RunMetadata
from ridgeline.runs.run import Run, format_run_ids
from ridgeline.settings.keys import FlatSettings, can_change_on_resume, to_flat_settings
from ridgeline.settings.schema import Settings


class Resumption(NamedTuple):
    """A stored run, with the settings and the metadata that it resumes with."""

    run: Run
    settings: Settings
    metadata: RunMetadata

    @property
    def changes(self) -> FlatSettings:
        items = to_flat_settings(self.settings).items()
        return {k: v for k, v in items if can_change_on_resume(k) and v != self.run.flat.get(k)}

    def write_changes(self) -> None:
        """Requires the run's lock. A crash between two of the writes leaves a readable run."""
        run, directory = self.run, self.run.directory
        if run.metadata.format < RUN_FORMAT_VERSION and (evaluations := run.read_evaluations()):
            write_atomically(directory.evaluations_file, encode_rows(evaluations))
        if self.metadata != run.metadata:
            write_atomically(directory.metadata_file, msgspec.json.encode(self.metadata))
        directory.update_settings(self.changes)


def plan_resumption(
    run: Run, settings: Settings, inputs: RunInputs, *, latest_code: bool = False
) -> Resumption:
    """Without `latest_code`, the current code replaces only the snapshots that `run` lacks."""
    metadata = replace(run.metadata, format=RUN_FORMAT_VERSION)
    if latest_code or run.metadata.format < RUN_FORMAT_VERSION:
        metadata = inputs.use_latest_source(metadata, run.user_modules)
    if latest_code or not get_engine_archive(run):
        metadata = inputs.use_latest_engine(metadata)
    resumption = Resumption(run, settings, metadata)
    if not (checkpoint := find_latest_checkpoint(run.directory)):
        return resumption  # it restarts from step 0, so there is no revision to record
    number, step = int(checkpoint.path.name), checkpoint.manifest.step
    revisions, old_workers = list(metadata.revisions), run.flat.get(WORKERS_KEY)
    previous = Revision(number, step, run.steps, old_workers, run.metadata.source_hash)
    if revisions and revisions[-1].until_checkpoint == number:  # no training since that revision
        previous = revisions.pop()
    new_workers = resumption.changes.get(WORKERS_KEY, old_workers)
    if previous != Revision(number, step, settings.steps, new_workers, metadata.source_hash):
        revisions.append(previous)
    return resumption._replace(metadata=replace(metadata, revisions=tuple(revisions)))


def describe_resumptions(resumptions: Sequence[Resumption], inputs: RunInputs) -> list[str]:
    """Notes on runs whose identity changes, or whose code differs from the current code."""
    runs_by_note: dict[str, list[Run]] = {}
    edited_files_by_source: dict[str, list[str]] = {}
    for resumption in resumptions:
        run, metadata, notes = resumption.run, resumption.metadata, []
        identity = get_identity(metadata, run.flat | resumption.changes)
        if identity_changes := [
            f"{key}={identity[key]}"
            for key in (SOURCE_KEY, WORKERS_KEY, EXTENDED_FROM_KEY)
            if key in identity and identity[key] != run.identity.get(key)
        ]:
            notes.append(f"Now another experiment ({', '.join(identity_changes)})")
        if metadata.code_hash != run.metadata.code_hash:
            notes.append("ridgeline's code has changed since the launch, and the new code trains")
        if metadata.source_hash not in edited_files_by_source:
            edited_files_by_source[metadata.source_hash] = _list_unused_edits(run, metadata, inputs)
        edited_files = edited_files_by_source[metadata.source_hash]
        if metadata.code_hash != inputs.training_code_hash:
            edited_files = [*edited_files, "ridgeline"]
        if edited_files:
            notes.append(
                f"Edits to {format_file_names(edited_files)} need `resume --latest-code`. "
                "Keeping the code of the launch"
            )
        for note in notes:
            runs_by_note.setdefault(note, []).append(run)
    return [f"{note}: {format_run_ids(runs)}." for note, runs in runs_by_note.items()]


def _list_unused_edits(run: Run, metadata: RunMetadata, inputs: RunInputs) -> list[str]:
    """The user's files that differ from the snapshot that `run` will keep executing."""
    source_hash = metadata.source_hash
    if not metadata.user_snapshot or source_hash != run.metadata.source_hash:
        return []
    snapshot = read_archive(run.directory.get_archive_path(source_hash), source_hash)
    try:
        current = inputs.get_user_source(run.user_modules).archive
    except InputError:  # the modules have moved, and the run needs only its snapshot
        return []
    return snapshot.list_differences(current) if snapshot else []
