"""The files of one run directory."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import tomli
import tomli_w

from ridgeline.common.atomic_io import DISK_FULL_ERRNOS, retry_if_stale, write_atomically
from ridgeline.common.file_locks import acquire_file_lock
from ridgeline.errors import InputError, RidgelineError
from ridgeline.runs.jsonl import read_rows
from ridgeline.runs.records import (
    RUN_FORMAT_VERSION,
    Attempt,
    ControlRequest,
    Evaluation,
    RunMetadata,
    RunStatus,
)
from ridgeline.settings.keys import (
    FlatSettings,
    NestedSettings,
    flatten_settings,
    nest_settings,
    to_nested_settings,
)
from ridgeline.settings.schema import Settings

LOCK_TIMEOUT_SECONDS = 30
_REQUESTS: tuple[ControlRequest, ...] = ("stop", "pause")


class _Version(msgspec.Struct):
    """The one field of `run.json` that every format has."""

    format: int


def encode_settings(settings: Settings) -> bytes:
    return tomli_w.dumps(to_nested_settings(settings)).encode()


class RunDirectory:
    """Names, reads and writes a run's files. The run id is the directory's name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self.metadata_file = path / "run.json"
        self.settings_file = path / "settings.toml"
        self.status_file = path / "status.json"
        self.metrics_file = path / "metrics.jsonl"
        self.phases_file = path / "phases.jsonl"
        self.episodes_file = path / "episodes.jsonl"
        self.attempts_file = path / "attempts.jsonl"
        self.evaluations_file = path / "evaluations.jsonl"
        self.evaluations_directory = path / "evaluations"
        self.checkpoints_directory = path / "checkpoints"
        self.replay_directory = path / "replay"
        self.inputs_directory = path / "inputs"
        self.log_file = path / "log.txt"

    def read_metadata(self) -> RunMetadata:
        data = retry_if_stale(self.metadata_file.read_bytes)
        if (version := msgspec.json.decode(data, type=_Version).format) > RUN_FORMAT_VERSION:
            raise InputError(
                f"{self.id} is in run format {version}, and this ridgeline reads up to "
                f"{RUN_FORMAT_VERSION}. Upgrade ridgeline."
            )
        return msgspec.json.decode(data, type=RunMetadata)

    def read_settings(self) -> NestedSettings:
        """As stored. Nothing is validated or imported, so any run can be viewed."""
        return tomli.loads(retry_if_stale(self.settings_file.read_bytes).decode("utf-8-sig"))

    def update_settings(self, changes: FlatSettings) -> None:
        """Adds no other key, since the run's frozen ridgeline may be older than this one."""
        if changes:
            stored = nest_settings(flatten_settings(self.read_settings()) | changes)
            write_atomically(self.settings_file, tomli_w.dumps(stored).encode())

    def get_archive_path(self, archive_hash: str) -> Path:
        return self.inputs_directory / Path(f"{archive_hash}.zip").name

    def get_weights_path(self, weights_hash: str) -> Path:
        return self.inputs_directory / Path(f"{weights_hash}.safetensors").name

    def list_input_paths(self, metadata: RunMetadata) -> Iterator[Path]:
        if metadata.user_snapshot:
            yield self.get_archive_path(metadata.user_snapshot.hash)
        if metadata.engine_snapshot:
            yield self.get_archive_path(metadata.engine_snapshot.engine_hash)
        if metadata.initial_weights:
            yield self.get_weights_path(metadata.initial_weights.hash)

    def read_status(self) -> RunStatus:
        data = retry_if_stale(self.status_file.read_bytes)
        try:
            return msgspec.json.decode(data, type=RunStatus)
        except msgspec.ValidationError as error:
            if "$.curve[" not in str(error):
                raise
            # Format 1 stored a NaN score as null. The curve is only a sparkline.
            return msgspec.convert(msgspec.json.decode(data) | {"curve": ()}, RunStatus)

    def write_status(self, status: RunStatus, **changes: Any) -> RunStatus:
        """Write `status` with `changes` and the current time. Hold the lock to call it."""
        status = msgspec.structs.replace(status, time=time.time(), **changes)
        data = msgspec.json.encode(status)
        try:
            write_atomically(self.status_file, data)
        except OSError as error:
            if error.errno not in DISK_FULL_ERRNOS or not self.status_file.exists():
                raise
            # On a full disk, only the old file's block is left to record that failure in.
            with self.status_file.open("r+b") as file:
                file.write(data.ljust(self.status_file.stat().st_size))
        return status

    def read_attempts(self) -> list[Attempt]:
        return read_rows(self.attempts_file, Attempt)

    def read_evaluations(self) -> list[Evaluation]:
        return read_rows(self.evaluations_file, Evaluation)

    def get_evaluation_episodes_file(self, evaluation: Evaluation) -> Path:
        return self.evaluations_directory / Path(evaluation.file).name

    def write_request(self, request: ControlRequest) -> None:
        """Request that the worker, on any host, checkpoint and exit."""
        self._get_request_path(request).touch()

    def read_request(self) -> ControlRequest | None:
        return next(
            (request for request in _REQUESTS if self._get_request_path(request).exists()), None
        )

    def clear_requests(self) -> None:
        for request in _REQUESTS:
            self._get_request_path(request).unlink(missing_ok=True)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other writers. Readers need no lock."""
        if not self.path.is_dir():  # the lock would create the directory again
            raise InputError(f"{self.id} no longer exists.")
        try:
            lock = acquire_file_lock(self.path / ".lock", LOCK_TIMEOUT_SECONDS)
        except TimeoutError:
            raise RidgelineError(
                f"An unresponsive process holds the lock of {self.id}. Kill it, then try again."
            ) from None
        with lock:
            yield

    def _get_request_path(self, request: ControlRequest) -> Path:
        return self.path / f"{request}.request"
