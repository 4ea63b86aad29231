"""Listing, validating and deleting a run's checkpoints.

A checkpoint is a numbered directory in `checkpoints/`. `training/checkpoints.py` writes and reads
the contents of its files.
"""

import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec
from zlib_ng import zlib_ng

from ridgeline.common.atomic_io import retry_if_stale, write_atomically
from ridgeline.errors import InputError
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.migrations import has_had_checkpoint
from ridgeline.runs.run import Run

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.safetensors"
TRAINING_STATE_FILE = "training.pt"


class ReplayChunk(msgspec.Struct, frozen=True):
    """A file in `replay/` with the rows from `start` up to `stop`. Checkpoints share them."""

    name: str
    start: int
    stop: int
    checksum: int


class CheckpointManifest(msgspec.Struct, frozen=True):
    step: int
    time: float
    checksums: dict[str, int]
    """CRC-32 of each file beside the manifest. A pruned checkpoint has the weights alone."""
    log_sizes: dict[str, int] = msgspec.field(name="logs")
    """The size in bytes of each JSONL log when the checkpoint was taken."""
    chunks: tuple[ReplayChunk, ...] = ()
    dataset_hash: str = msgspec.field(default="", name="dataset")
    """Hash of the demonstrations that the agent learned from."""


class Checkpoint(NamedTuple):
    path: Path
    manifest: CheckpointManifest

    @property
    def is_pruned(self) -> bool:
        return TRAINING_STATE_FILE not in self.manifest.checksums


def compute_checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib_ng.crc32(block, crc)
    return crc


def get_chunk_path(directory: RunDirectory, chunk: ReplayChunk) -> Path:
    return directory.replay_directory / Path(chunk.name).name


def list_checkpoint_paths(directory: RunDirectory) -> list[Path]:
    """Newest first."""
    numbered = [path for path in directory.checkpoints_directory.glob("*") if path.name.isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name), reverse=True)


def get_next_checkpoint_path(directory: RunDirectory) -> Path:
    newest = max((int(path.name) for path in list_checkpoint_paths(directory)), default=0)
    return directory.checkpoints_directory / f"{newest + 1:06}"


def find_valid_checkpoint(
    directory: RunDirectory, *, weights_only: bool = False
) -> Checkpoint | None:
    """The newest checkpoint whose checksums match; None if the run has no checkpoint."""
    paths = list_checkpoint_paths(directory)
    for path in paths:
        if (checkpoint := _read_checkpoint(path)) and _is_valid(
            directory, checkpoint, weights_only
        ):
            return checkpoint
    if paths:
        raise InputError(
            f"Every checkpoint of {directory.id} is damaged. Restore them from a copy, "
            "or launch it again with --again."
        )
    return None


def find_latest_checkpoint(directory: RunDirectory) -> Checkpoint | None:
    """The newest checkpoint with a readable manifest. Its files are not checked."""
    return next(filter(None, map(_read_checkpoint, list_checkpoint_paths(directory))), None)


def require_latest_weights(directory: RunDirectory) -> Checkpoint:
    """The latest checkpoint that the run took. An older one never substitutes for it."""
    latest_number = directory.read_status().checkpoint  # read first: a worker may be adding one
    paths = list_checkpoint_paths(directory)
    if not paths:
        raise InputError(f"{directory.id} has no checkpoint yet. Pausing a run takes one.")
    checkpoint = _read_checkpoint(paths[0])
    evaluated_step = max((row.step for row in directory.read_evaluations()), default=0)
    if (
        not (checkpoint and _is_valid(directory, checkpoint, weights_only=True))
        or checkpoint.manifest.step < evaluated_step
        or int(paths[0].name) < latest_number
    ):
        raise InputError(
            f"The latest checkpoint of {directory.id} is damaged or missing. "
            "Restore it from a copy."
        )
    return checkpoint


def require_resumable(run: Run) -> None:
    """Raise if resuming `run` would erase rows or results whose checkpoint has been lost."""
    directory = run.directory
    is_empty = not list_checkpoint_paths(directory)
    if is_empty and has_had_checkpoint(directory, run.metadata, run.status):
        raise InputError(
            f"The checkpoints of {directory.id} are missing, so it cannot resume. "
            "Restore them from a copy, or launch it again with --again."
        )
    # Checksums are slow, and only an extension can have a result to protect.
    if (
        run.result
        and (valid := find_valid_checkpoint(directory))
        and valid.manifest.step < run.result.step
    ):
        raise InputError(
            f"The checkpoint of {directory.id} at step {run.result.step:,} is damaged or missing, "
            "and an older one would replace the history of its result. Restore it from a copy."
        )
    if (checkpoint := find_latest_checkpoint(directory)) and checkpoint.is_pruned:
        raise InputError(
            f"{directory.id} was pruned, so it cannot resume. "
            f"Start a new run from its weights with --set start_from={directory.id}."
        )


def delete_other_checkpoints(directory: RunDirectory, kept: list[Checkpoint]) -> None:
    """Delete all checkpoints but `kept`, incomplete ones, and unreferenced replay chunks."""
    paths = {checkpoint.path for checkpoint in kept}
    chunks = {
        get_chunk_path(directory, c) for checkpoint in kept for c in checkpoint.manifest.chunks
    }
    for path in set(_list_deletable_paths(directory.checkpoints_directory)) - paths:
        shutil.rmtree(path, ignore_errors=True)
    for path in set(_list_deletable_paths(directory.replay_directory)) - chunks:
        path.unlink(missing_ok=True)


def prune_checkpoints(directory: RunDirectory) -> None:
    """Keep only the latest weights. The run can then be evaluated, but not resumed."""
    if not list_checkpoint_paths(directory) or directory.checkpoints_directory.is_symlink():
        return
    if (newest := require_latest_weights(directory)).path.is_symlink():
        return
    weights = {WEIGHTS_FILE: newest.manifest.checksums[WEIGHTS_FILE]}
    manifest = msgspec.structs.replace(newest.manifest, checksums=weights, chunks=())
    write_atomically(newest.path / MANIFEST_FILE, msgspec.json.encode(manifest))
    (newest.path / TRAINING_STATE_FILE).unlink(missing_ok=True)
    delete_other_checkpoints(directory, [Checkpoint(newest.path, manifest)])


def _list_deletable_paths(directory: Path) -> list[Path]:
    """The entries of `directory`; none if it is a symbolic link."""
    return [] if directory.is_symlink() else list(directory.glob("*"))


def _read_checkpoint(path: Path) -> Checkpoint | None:
    try:
        data = retry_if_stale((path / MANIFEST_FILE).read_bytes)
        return Checkpoint(path, msgspec.json.decode(data, type=CheckpointManifest))
    except (OSError, ValueError):
        return None


def _is_valid(directory: RunDirectory, checkpoint: Checkpoint, weights_only: bool) -> bool:
    manifest = checkpoint.manifest
    files = {checkpoint.path / WEIGHTS_FILE: manifest.checksums.get(WEIGHTS_FILE)}
    if not weights_only and not checkpoint.is_pruned:
        files[checkpoint.path / TRAINING_STATE_FILE] = manifest.checksums[TRAINING_STATE_FILE]
        files |= {get_chunk_path(directory, chunk): chunk.checksum for chunk in manifest.chunks}
    try:
        return all(compute_checksum(path) == expected for path, expected in files.items())
    except FileNotFoundError:
        return False
