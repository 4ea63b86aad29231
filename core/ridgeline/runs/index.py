"""An incrementally updated index of a runs directory: a poll reads only what changed."""

import dataclasses
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ridgeline.runs.lease import resolve_state
from ridgeline.runs.run import Run, is_run_directory, read_run

DELETED_MESSAGE = "Its directory was deleted or moved."
"""The `read_error` of a run that disappeared between two polls."""

DELETED_RETENTION_SECONDS = 30
"""How long such a run stays listed."""

CHECKS_PER_POLL = 40
"""Idle runs checked per poll, round-robin: an in-place write leaves the directory's ctime alone."""


class _Stat(NamedTuple):
    inode: int
    size: int
    ctime_ns: int
    mode: int


_OptionalStat = _Stat | None


class _RunFileStats(NamedTuple):
    metadata: _OptionalStat
    settings: _OptionalStat
    status: _OptionalStat
    evaluations: _OptionalStat


@dataclass
class _Entry:
    run: Run
    files: _RunFileStats
    directory_stat: _OptionalStat = None
    read_only: bool = False
    deleted_at: float | None = None


class RunListing(NamedTuple):
    runs: list[Run]
    """Oldest first. A run that did not change is the same object as before."""
    read_only_ids: frozenset[str]
    """Ids of the runs that this user cannot write to."""
    layout_version: int
    """Incremented when runs are added or removed or their settings change, not as they train."""


class RunIndex:
    """Not thread-safe."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._entries: dict[str, _Entry] = {}
        self._scan_offset = 0
        self._layout_version = 0
        self._has_changed = False
        self._listing = RunListing([], frozenset(), 0)

    def poll(self) -> RunListing:
        """The current runs. Returns the previous object if nothing changed."""
        directories = self._stat_directories()
        for index, (name, directory) in enumerate(directories.items()):
            entry = self._entries.get(name)
            if (
                entry is None
                or entry.directory_stat != directory
                or entry.run.status.state == "running"
                or (index - self._scan_offset) % len(directories) < CHECKS_PER_POLL
            ):
                self._refresh_entry(name, directory)
        self._scan_offset += CHECKS_PER_POLL
        for name in self._entries.keys() - directories.keys():
            self._mark_deleted(name)
        if self._has_changed:
            self._has_changed = False
            entries = self._entries.values()
            self._listing = RunListing(
                sorted((e.run for e in entries), key=lambda run: (run.metadata.created, run.id)),
                frozenset(entry.run.id for entry in entries if entry.read_only),
                self._layout_version,
            )
        return self._listing

    def remove_run(self, name: str) -> None:
        """Drop a run at once, rather than list it as deleted."""
        if self._entries.pop(name, None):
            self._layout_version += 1
            self._has_changed = True

    def _stat_directories(self) -> dict[str, _OptionalStat]:
        try:
            names = os.listdir(self.root)  # noqa: PTH208 - a Path for each would double the cost
        except OSError:
            return {}
        return {
            name: _stat_path(f"{self.root}/{name}") for name in names if not name.startswith(".")
        }

    def _refresh_entry(self, name: str, directory: _OptionalStat) -> None:
        entry = self._entries.get(name)
        path = entry.run.directory.path if entry else self.root / name
        if not entry and not is_run_directory(path):
            return
        names = ("run.json", "settings.toml", "status.json", "evaluations.jsonl")
        files = _RunFileStats(*(_stat_path(f"{path}/{file}") for file in names))
        read_only = not (directory and directory.mode & 0o222 and os.access(path, os.W_OK))
        if (
            entry
            and (entry.files, entry.read_only) == (files, read_only)
            and _is_state_current(entry.run)
        ):
            entry.directory_stat = directory
            return
        is_config_unchanged = entry and not entry.run.read_error and entry.files[:2] == files[:2]
        run = read_run(path, entry.run if entry and is_config_unchanged else None)
        self._entries[name] = _Entry(run, files, directory, read_only)
        if not entry or (run.metadata, run.settings) != (entry.run.metadata, entry.run.settings):
            self._layout_version += 1
        self._has_changed = True

    def _mark_deleted(self, name: str) -> None:
        entry = self._entries[name]
        if entry.deleted_at is None:
            run = dataclasses.replace(entry.run, state="unreadable", read_error=DELETED_MESSAGE)
            no_files = _RunFileStats(None, None, None, None)
            self._entries[name] = _Entry(run, no_files, deleted_at=time.monotonic())
            self._has_changed = True
        elif time.monotonic() - entry.deleted_at > DELETED_RETENTION_SECONDS:
            self.remove_run(name)


def _is_state_current(run: Run) -> bool:
    """Whether `run.state` is still correct, given that the run's files are unchanged."""
    try:
        return bool(run.read_error) or resolve_state(run.directory, run.status) == run.state
    except OSError:
        return False


def _stat_path(path: str) -> _OptionalStat:
    try:
        result = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return _Stat(result.st_ino, result.st_size, result.st_ctime_ns, result.st_mode)
