"""The state of a run at one moment, and the listing of a runs directory."""

import dataclasses
import functools
import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ridgeline.errors import InputError
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.identity import get_identity
from ridgeline.runs.lease import get_directory_inode, resolve_state
from ridgeline.runs.migrations import upgrade_run
from ridgeline.runs.records import (
    FINAL_EVALUATION,
    RUN_FORMAT_VERSION,
    Evaluation,
    RunMetadata,
    RunState,
    RunStatus,
)
from ridgeline.settings.base import find_referenced_modules
from ridgeline.settings.fields import fill_defaults
from ridgeline.settings.implied_values import flatten_stored_settings
from ridgeline.settings.keys import FlatSettings, NestedSettings
from ridgeline.settings.schema import Settings
from ridgeline.settings.validation import validate_nested_settings

ACTIVE_STATES: tuple[RunState, ...] = ("queued", "running")


@dataclass(frozen=True)
class Run:
    directory: RunDirectory
    state: RunState
    metadata: RunMetadata = field(default_factory=lambda: RunMetadata(RUN_FORMAT_VERSION))
    settings: NestedSettings = field(default_factory=dict)
    status: RunStatus = field(default_factory=RunStatus)
    results: tuple[Evaluation, ...] = ()
    """The final evaluation of each budget that it has finished, oldest first."""
    read_error: str = ""
    """Why the directory cannot be read. Such a run is `unreadable`, and has only its id."""

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.state}, step {self.step:,} of {self.steps:,}>"

    @property
    def id(self) -> str:
        return self.directory.id

    @property
    def result(self) -> Evaluation | None:
        """The final evaluation of the latest budget that it has finished."""
        return self.results[-1] if self.results else None

    @property
    def study(self) -> str:
        return "+".join(self.metadata.presets)

    @property
    def step(self) -> int:
        return self.status.step

    @property
    def steps(self) -> int:
        return int(self.settings.get("steps", 0))

    @property
    def seed(self) -> int:
        return int(self.settings.get("seed", 0))

    @property
    def message(self) -> str:
        """The cause of a failure, the reason for waiting, or the agent's notice."""
        if self.state == "killed":
            cause = self.status.message if self.status.state == "killed" else ""
            return f"{cause or 'Its worker died.'} Resuming continues from the last checkpoint."
        if self.state == "unreachable":
            return f"No heartbeat from {self.status.host}. If its worker is gone, resume it."
        return self.read_error or self.status.message

    @property
    def is_original(self) -> bool:
        """Whether this is the directory that was last queued, and not a copy of it."""
        return self.status.directory_inode == get_directory_inode(self.directory)

    @functools.cached_property
    def flat(self) -> FlatSettings:
        """Its settings by dotted key, with the implied value of any that is newer than the run."""
        return fill_defaults(flatten_stored_settings(self.settings)) if self.settings else {}

    @functools.cached_property
    def identity(self) -> FlatSettings:
        """`flat`, with all else that tells experiments apart as further keys."""
        return get_identity(self.metadata, self.flat)

    def split_by_budget(self) -> list["Run"]:
        """The run as it was at each result, then as it is if its current budget has none.

        So an extension, finished or not, leaves an earlier result with its own experiment.
        """
        if self.state == "finished" and len(self.results) <= 1 and not self.metadata.revisions:
            # A cancelled extension may have changed the `eval` table since the result.
            is_changed = any(
                r.settings.get("eval") != self.settings.get("eval") for r in self.results
            )
            if self.metadata.format == 1 or not is_changed:
                return [self]
        stages = [self._rewind_to(result) for result in self.results]
        if self.result and self.result.step == self.steps:
            return stages
        return [*stages, dataclasses.replace(self, results=())]

    def read_evaluations(self) -> list[Evaluation]:
        """Every evaluation, final or not, oldest first."""
        stored = self.directory.read_evaluations()
        return upgrade_run(self.directory, self.metadata, self.settings, self.status, stored)[1]

    def choose_evaluation_name(self, requested: str) -> str:
        """`requested` if it is free, or the next `eval-N` if it is empty."""
        used = [row.name for row in self.read_evaluations()]
        if requested in (FINAL_EVALUATION, *used):
            raise InputError(
                f"The evaluation name {requested!r} is taken in {self.id}. Choose another --name."
            )
        candidates = (f"eval-{number}" for number in itertools.count(len(used) + 1))
        return requested or next(name for name in candidates if name not in used)

    def _rewind_to(self, result: Evaluation) -> "Run":
        metadata = self.metadata
        settings: NestedSettings = self.settings | {"steps": result.step}
        if "eval" in result.settings:
            settings["eval"] = result.settings["eval"]
        for revision in metadata.revisions[result.revision :][:1]:
            earlier = metadata.revisions[: result.revision]
            metadata = msgspec.structs.replace(
                metadata, revisions=earlier, source_hash=revision.source
            )
            if revision.workers is not None:
                settings["agent"] = settings["agent"] | {"workers": revision.workers}
        status = msgspec.structs.replace(self.status, step=result.step, message="")
        return Run(self.directory, "finished", metadata, settings, status, (result,))

    @property
    def user_modules(self) -> tuple[str, ...]:
        """The user modules that training or evaluating it would import."""
        return find_referenced_modules(self.flat)

    def parse_settings(self, changes: FlatSettings | None = None) -> Settings:
        if self.read_error:
            raise InputError(self.read_error)
        return validate_nested_settings(
            flatten_stored_settings(self.settings), str(self.directory.settings_file), changes
        )

    def to_json(self) -> dict[str, Any]:
        """The form that `--json` prints."""
        return {
            "id": self.id,
            "path": str(self.directory.path),
            "study": self.study,
            "state": self.state,
            "phase": self.status.phase,
            "message": self.message,
            "step": self.step,
            "steps": self.steps,
            "seed": self.seed,
            "host": self.status.host or None,
            "pid": self.status.pid,
            "settings": self.settings,
            "result": msgspec.to_builtins(self.result),
            "git": msgspec.to_builtins(self.metadata.git),
        }


class _RequiredSettings(msgspec.Struct):
    """The settings that every reader relies on."""

    steps: int
    seed: int
    env: dict[str, Any]
    agent: dict[str, Any]


def read_run(path: Path, previous: Run | None = None) -> Run:
    """Never raises: an unreadable directory gives a run with `read_error`.

    The metadata and settings of `previous` are reused, if the caller knows them to be unchanged.
    """
    directory = previous.directory if previous else RunDirectory(path)
    previous = None if previous and previous.read_error else previous
    current_file = directory.metadata_file
    try:
        metadata = previous.metadata if previous else directory.read_metadata()
        current_file = directory.settings_file
        settings = previous.settings if previous else directory.read_settings()
        msgspec.convert(settings, _RequiredSettings)
        current_file = directory.status_file
        status = directory.read_status()
        state = resolve_state(directory, status)
        if state == "killed":  # it may have exited normally after its status was read
            status = directory.read_status()
            state = resolve_state(directory, status)
        current_file = directory.evaluations_file
        metadata, evaluations = upgrade_run(
            directory, metadata, settings, status, directory.read_evaluations()
        )
    except InputError as error:
        return Run(directory, "unreadable", read_error=str(error))
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        message = (
            f"Cannot read {current_file.name} of {directory.id}: {cause}. Restore it from a copy."
        )
        return Run(directory, "unreadable", read_error=message)
    results = tuple(row for row in evaluations if row.name == FINAL_EVALUATION)
    return Run(directory, state, metadata, settings, status, results)


def list_run_paths(root: Path) -> list[Path]:
    """The run directories in `root`, readable or not."""
    try:
        names = [entry.name for entry in os.scandir(root) if not entry.name.startswith(".")]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot list {root}: {error.strerror}. Check --runs.") from None
    return [root / name for name in names if is_run_directory(root / name)]


def is_run_directory(path: Path) -> bool:
    return any(os.access(f"{path}/{name}", os.F_OK) for name in ("run.json", "settings.toml"))


def list_runs(root: Path) -> list[Run]:
    """Every run in `root`, oldest first."""
    return sorted(
        map(read_run, list_run_paths(root)), key=lambda run: (run.metadata.created, run.id)
    )


def format_run_ids(runs: list[Run]) -> str:
    """`a3c-1f2e3d`, or `a3c-1f2e3d and 2 more`."""
    return runs[0].id + f" and {len(runs) - 1:,} more" * (len(runs) > 1)
