"""The checkpoint writer and reader. Loading a checkpoint cannot execute code."""

import logging
import os
import pickle
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch
from zlib_ng import zlib_ng

from ridgeline.agents.base import Snapshot, Tape
from ridgeline.common.atomic_io import fsync_path, write_atomically
from ridgeline.data.frame_storage import ArrayDict, compress_arrays, decompress_arrays
from ridgeline.errors import RidgelineError
from ridgeline.runs.checkpoints import (
    MANIFEST_FILE,
    TRAINING_STATE_FILE,
    WEIGHTS_FILE,
    Checkpoint,
    CheckpointManifest,
    ReplayChunk,
    compute_checksum,
    delete_other_checkpoints,
    find_valid_checkpoint,
    get_chunk_path,
    get_next_checkpoint_path,
    list_checkpoint_paths,
    require_resumable,
)
from ridgeline.runs.lease import Lease
from ridgeline.runs.run import read_run

logger = logging.getLogger(__name__)

CHUNK_ROWS = 16_384


class CheckpointManager:
    """The checkpoints of the run that this worker holds the lease on."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._directory = directory = lease.directory
        self._logs = (directory.metrics_file, directory.phases_file, directory.episodes_file)
        require_resumable(read_run(self._directory.path))
        self.latest = find_valid_checkpoint(self._directory)
        if self.latest and self.latest.path != (
            newest := list_checkpoint_paths(self._directory)[0]
        ):
            logger.warning("Checkpoint %s is damaged; resuming from the previous one.", newest.name)

    def truncate_logs(self) -> None:
        """Truncate the logs to the latest checkpoint, so that every step appears once."""
        sizes = self.latest.manifest.log_sizes if self.latest else {}
        with self._lease.lock():
            for log in self._logs:
                log.touch()
                os.truncate(log, min(sizes.get(log.name, 0), log.stat().st_size))

    def read_replay(self, checkpoint: Checkpoint) -> Iterator[tuple[int, ArrayDict]]:
        for chunk in checkpoint.manifest.chunks:
            yield (
                chunk.start,
                decompress_arrays(get_chunk_path(self._directory, chunk).read_bytes()),
            )

    def write_checkpoint(
        self, step: int, snapshot: Snapshot, trainer_state: dict[str, Any], dataset_hash: str
    ) -> None:
        """Write a checkpoint to a staging directory, then commit it by a rename."""
        weights = {name: w.detach().cpu().contiguous() for name, w in snapshot.weights.items()}
        if any(weight.isnan().any() for weight in weights.values()):
            raise RidgelineError(
                "The weights have become NaN, so they were not saved. "
                "Check the environment's rewards, or lower agent.lr."
            )
        staging_path = self._directory.checkpoints_directory / f".draft-{os.urandom(4).hex()}"
        with self._lease.lock():
            staging_path.mkdir(parents=True)
        try:
            (staging_path / WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))
            with (staging_path / TRAINING_STATE_FILE).open("wb") as file:
                torch.save(_encode_state({"agent": snapshot.training, "loop": trainer_state}), file)
            files = [staging_path / WEIGHTS_FILE, staging_path / TRAINING_STATE_FILE]
            manifest = CheckpointManifest(
                step=step,
                time=time.time(),
                checksums={path.name: compute_checksum(path) for path in files},
                log_sizes={log.name: log.stat().st_size for log in self._logs},
                chunks=self._write_replay(snapshot.replay) if snapshot.replay else (),
                dataset_hash=dataset_hash,
            )
            write_atomically(staging_path / MANIFEST_FILE, msgspec.json.encode(manifest))
            for path in (*files, *self._logs, staging_path):
                fsync_path(path)
            self._commit_checkpoint(staging_path, manifest)
        finally:
            shutil.rmtree(staging_path, ignore_errors=True)

    def _commit_checkpoint(self, staging_path: Path, manifest: CheckpointManifest) -> None:
        with self._lease.lock() as status:
            new = Checkpoint(
                staging_path.rename(get_next_checkpoint_path(self._directory)), manifest
            )
            fsync_path(self._directory.checkpoints_directory)
            self._directory.write_status(status, checkpoint=int(new.path.name))
            # The previous checkpoint is kept as a fallback.
            delete_other_checkpoints(self._directory, [c for c in (new, self.latest) if c])
        self.latest = new

    def _write_replay(self, tape: Tape) -> tuple[ReplayChunk, ...]:
        """Store the rows that are new since the latest checkpoint, and list every chunk needed."""
        previous_chunks = self.latest.manifest.chunks if self.latest else ()
        chunks = [chunk for chunk in previous_chunks if chunk.stop > tape.start]
        self._directory.replay_directory.mkdir(exist_ok=True)
        for start in range(chunks[-1].stop if chunks else tape.start, tape.stop, CHUNK_ROWS):
            stop = min(start + CHUNK_ROWS, tape.stop)
            data = compress_arrays(tape.read(start, stop))
            crc = zlib_ng.crc32(data)
            chunks.append(ReplayChunk(f"{start:012}-{stop:012}-{crc:08x}.zst", start, stop, crc))
            write_atomically(get_chunk_path(self._directory, chunks[-1]), data)
        fsync_path(self._directory.replay_directory)
        return tuple(chunks)


def read_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    return safetensors.torch.load((checkpoint.path / WEIGHTS_FILE).read_bytes())


def read_training_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """The agent's state under `agent`, and the trainer's under `loop`."""
    try:
        stored = torch.load(
            checkpoint.path / TRAINING_STATE_FILE, map_location="cpu", weights_only=True
        )
    except pickle.UnpicklingError:
        raise RidgelineError(
            f"{checkpoint.path / TRAINING_STATE_FILE} holds more than tensors and numbers, so it "
            "was not loaded. ridgeline did not write it: restore the run from a copy."
        ) from None
    return dict(_decode_state(stored))


def _encode_state(value: Any) -> Any:
    """`value` with arrays and bytes as marked tensors, which `weights_only` loading allows."""
    match value:
        case torch.Tensor():
            return value.detach().cpu()
        case np.ndarray():
            return {"<array>": torch.from_numpy(value.copy())}
        case bytes():
            return {"<bytes>": torch.from_numpy(np.frombuffer(value, np.uint8).copy())}
        case np.generic():
            return value.item()
        case dict():
            return {key: _encode_state(item) for key, item in value.items()}
        case list():
            return [_encode_state(item) for item in value]
        case tuple():
            return tuple(_encode_state(item) for item in value)
        case None | int() | float() | str():
            return value
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")


def _decode_state(value: Any) -> Any:
    match value:
        case {"<array>": tensor}:
            return tensor.numpy()
        case {"<bytes>": tensor}:
            return tensor.numpy().tobytes()
        case dict():
            return {key: _decode_state(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(_decode_state, value))
    return value
