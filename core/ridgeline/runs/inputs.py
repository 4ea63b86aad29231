"""Pinning what a run starts from: its code and its initial weights.

Each input is stored once, by its hash, in `.inputs/` beside the runs. A run has hard links to its
own, so that a copy of its directory is complete and deleting another run takes nothing from it.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ridgeline.common import user_code
from ridgeline.common.atomic_io import write_atomically
from ridgeline.common.source_files import DiscoveredSource, SourceArchive
from ridgeline.errors import InputError
from ridgeline.runs import code_snapshot
from ridgeline.runs.checkpoints import WEIGHTS_FILE, list_checkpoint_paths, require_latest_weights
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.records import (
    RUN_FORMAT_VERSION,
    EngineSnapshot,
    GitState,
    InitialWeights,
    RunMetadata,
    UserSnapshot,
)
from ridgeline.runs.run import ACTIVE_STATES, Run, is_run_directory, list_runs, read_run
from ridgeline.runs.selectors import find_run
from ridgeline.settings.env_descriptions import ENV_DESCRIPTIONS
from ridgeline.settings.schema import get_user_modules
from ridgeline.settings.sweeps import RunSpec

STORE_NAME = ".inputs"


class RunInputs:
    """The inputs of one command. Each is read once, so all of its runs get the same."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._encoders: dict[str, Callable[[], bytes]] = {}
        """By file name."""
        self._stored_names: set[str] = set()
        self._private_names: set[str] = set()
        self._trusted: list[UserSnapshot | EngineSnapshot] = []
        self._weights: dict[str, InitialWeights] = {}
        """By resolved `start_from`."""
        self.get_user_source = functools.cache(code_snapshot.read_user_source)
        self.resolve_start_from = functools.cache(self._pin_weights)
        self._get_user_code = functools.cache(self._pin_user_code)

    @functools.cached_property
    def engine(self) -> SourceArchive:
        return code_snapshot.read_engine_source()

    @functools.cached_property
    def training_code_hash(self) -> str:
        return code_snapshot.hash_training_code(self.engine)

    def make_metadata(self, spec: RunSpec) -> RunMetadata:
        metadata = RunMetadata(RUN_FORMAT_VERSION, time.time(), spec.presets, spec.variant)
        if description := ENV_DESCRIPTIONS.get(spec.settings.env):
            metadata = replace(metadata, observation=description.observation)
        if start_from := spec.settings.start_from:
            weights = (
                self._weights.get(start_from) or self._weights[self.resolve_start_from(start_from)]
            )
            metadata = replace(metadata, initial_weights=weights)
        return self.use_latest_engine(
            self.use_latest_source(metadata, get_user_modules(spec.settings))
        )

    def use_latest_source(self, metadata: RunMetadata, modules: tuple[str, ...]) -> RunMetadata:
        """`metadata` with the current source of the user's `modules`."""
        snapshot, git = self._get_user_code(modules)
        previous = metadata.user_snapshot
        if snapshot and previous and previous in user_code.read_trust_records(UserSnapshot):
            # Relative data paths keep their meaning, wherever the command was typed.
            snapshot = replace(snapshot, working_directory=previous.working_directory)
            if snapshot not in self._trusted:
                self._trusted.append(snapshot)
        return replace(
            metadata, user_snapshot=snapshot, source_hash=snapshot.hash if snapshot else "", git=git
        )

    def use_latest_engine(self, metadata: RunMetadata) -> RunMetadata:
        return replace(
            metadata, code_hash=self.training_code_hash, engine_snapshot=self._engine_snapshot
        )

    def link_into(self, directory: RunDirectory, metadata: RunMetadata) -> None:
        """Link the inputs of `metadata` that this command read. Hold the runs directory's lock."""
        for snapshot in (metadata.user_snapshot, metadata.engine_snapshot):
            if snapshot and snapshot in self._trusted:
                user_code.add_trust_record(snapshot)
                self._trusted.remove(snapshot)
        for path in directory.list_input_paths(metadata):
            if path.name in self._encoders:
                stored_path = self._store_input(path.name)
                path.parent.mkdir(exist_ok=True)
                path.unlink(missing_ok=True)
                try:
                    os.link(stored_path, path)
                except OSError:  # a file system without hard links, or a run on another one
                    shutil.copy(stored_path, path)

    @functools.cached_property
    def _engine_snapshot(self) -> EngineSnapshot | None:
        if not code_snapshot.is_engine_editable():
            return None
        self._encoders[f"{self.engine.hash}.zip"] = self.engine.encode
        self._trusted.append(EngineSnapshot(self.engine.hash, code_snapshot.ENGINE_PROTOCOL))
        return EngineSnapshot(self.engine.hash, code_snapshot.ENGINE_PROTOCOL)

    def _pin_user_code(
        self, modules: tuple[str, ...]
    ) -> tuple[UserSnapshot | None, GitState | None]:
        source = self.get_user_source(modules)
        git = code_snapshot.read_git_state(source)
        if not source.archive.files:
            return None, git
        name = f"{source.archive.hash}.zip"
        self._encoders[name] = source.archive.encode
        if _is_private(source):
            self._private_names.add(name)
        self._trusted.append(snapshot := code_snapshot.describe_user_source(source))
        return snapshot, git

    def _pin_weights(self, name: str) -> str:
        """Read the weights that `start_from = name` means, and return the path to store for it."""
        try:
            run = find_source_run(self._root, "start_from", name)
        except InputError:
            if not (pinned := self._find_pinned_weights(name)):
                raise
            path, weights, data = pinned
        else:
            if run.state in ACTIVE_STATES and not list_checkpoint_paths(run.directory):
                raise InputError(
                    f"start_from: {run.id} has no checkpoint yet. "
                    f"Launch after `ridgeline wait {run.id}`."
                )
            checkpoint = require_latest_weights(run.directory)
            path = str(run.directory.path.resolve())
            data = (checkpoint.path / WEIGHTS_FILE).read_bytes()
            weights = InitialWeights(hash_weights(data), run.id, checkpoint.manifest.step)
        self._encoders[f"{weights.hash}.safetensors"] = lambda: data
        self._weights[path] = weights
        return path

    def _find_pinned_weights(self, name: str) -> tuple[str, InitialWeights, bytes] | None:
        """Those of the newest run that started from `name`, which has since been deleted."""
        for run in reversed(list_runs(self._root)):
            weights, path = run.metadata.initial_weights, run.settings.get("start_from", "")
            if weights and weights.hash and name in (weights.run, path):
                with contextlib.suppress(InputError):
                    return path, weights, read_initial_weights(run.directory, weights)
        return None

    def _store_input(self, name: str) -> Path:
        path = self._root / STORE_NAME / name
        if name not in self._stored_names:
            data = self._encoders[name]()
            if not (path.exists() and path.read_bytes() == data):
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, data, mode=0o600 if name in self._private_names else 0o666)
            self._stored_names.add(name)
        return path


def find_source_run(root: Path, key: str, name: str) -> Run:
    """The run that the setting `key` names by selector or by path."""
    path = Path(name).expanduser()
    try:
        run = read_run(path) if is_run_directory(path) else find_run(root, name)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if run.state not in ACTIVE_STATES and not list_checkpoint_paths(run.directory):
        raise InputError(f"{key}: {run.id} has no checkpoint. Name a run that has trained.")
    return run


def hash_weights(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def read_initial_weights(directory: RunDirectory, weights: InitialWeights) -> bytes:
    path = directory.get_weights_path(weights.hash)
    if path.is_file() and hash_weights(data := path.read_bytes()) == weights.hash:
        return data
    raise InputError(
        f"The initial weights of {directory.id} are missing or corrupt. Restore {path}."
    )


def delete_unused_inputs(root: Path) -> None:
    """Delete the stored inputs that no run links to. Hold the lock of the runs directory."""
    store = root / STORE_NAME
    for path in () if store.is_symlink() else store.glob("*"):
        if path.suffix in (".zip", ".safetensors") and path.lstat().st_nlink == 1:
            path.unlink()


def _is_private(source: DiscoveredSource) -> bool:
    """Whether other users cannot read some of the source, so must not read its snapshot."""
    paths = {Path(source.import_roots[n.partition("/")[0]], n) for n in source.archive.files}
    directories = {parent for path in paths for parent in path.parents}
    return any(not path.stat().st_mode & 0o004 for path in paths) or any(
        not directory.stat().st_mode & 0o001 for directory in directories
    )
