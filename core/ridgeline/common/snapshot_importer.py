"""Importing a user's modules from a run's code snapshot, in the processes that execute the run.

A module keeps its original `__file__`, so data files and compiled extensions beside it are still
found. Only its source comes from the snapshot.
"""

import linecache
import os
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder, PathEntryFinder
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    SOURCE_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    ModuleSpec,
    PathFinder,
    SourceFileLoader,
)
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

import msgspec

from ridgeline import SNAPSHOT_VARIABLE
from ridgeline.common.source_files import read_archive
from ridgeline.errors import RidgelineError


class SnapshotMount(msgspec.Struct, frozen=True):
    """The value of `SNAPSHOT_VARIABLE`."""

    archive_path: str
    hash: str
    import_roots: dict[str, str]
    """The directory of each top-level file or package in the archive."""


_sources: dict[str, bytes] = {}
"""By original absolute path."""
_directories: set[str] = set()
"""Every directory from an import root down to a source file."""
_frozen_modules: set[str] = set()
_live_modules: set[str] = set()
_hidden_modules: set[str] = set()
_startup_path: list[str] = []


def mount_snapshot() -> None:
    """Serve imports from the snapshot that the environment names."""
    mount = msgspec.json.decode(os.environ[SNAPSHOT_VARIABLE], type=SnapshotMount)
    if not (archive := read_archive(Path(mount.archive_path), mount.hash)):
        raise RidgelineError(f"{mount.archive_path} is missing or corrupt. Restore it from a copy.")
    for name, content in archive.files.items():
        top_level = name.partition("/")[0]
        root = Path(mount.import_roots[top_level])
        _frozen_modules.add(top_level.removesuffix(".py"))
        _sources[str(root / name)] = content
        _directories.update(str(root / parent) for parent in Path(name).parents)
    _startup_path.extend(map(os.path.realpath, sys.path))
    # Appended, so that no module there shadows a library.
    sys.path.extend(
        root for root in dict.fromkeys(mount.import_roots.values()) if root not in _startup_path
    )
    sys.path_hooks.insert(0, _SnapshotFinder)
    sys.path_importer_cache.clear()
    sys.meta_path.insert(sys.meta_path.index(PathFinder) + 1, _EditableInstallFinder())


def is_frozen(module: str) -> bool:
    """Whether this process imports `module` from a snapshot."""
    return module.partition(".")[0] in _frozen_modules


def allow_live_modules(modules: set[str]) -> None:
    """Let top-level `modules` outside the snapshot be imported from their current files."""
    _live_modules.update(modules - _frozen_modules)


def explain_import_error(error: BaseException) -> str:
    """A sentence to append if `error` is about a module that the snapshot hides; else empty."""
    if not (isinstance(error, ModuleNotFoundError) and error.name in _hidden_modules):
        return ""
    return (
        f" It is not in the run's code snapshot. Add `import {error.name}` to your module, then "
        "launch again or resume with --latest-code."
    )


class _SnapshotLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Bypasses the bytecode cache, which belongs to the current file."""
        source = self.get_source(fullname)
        # Without a modification time, tracebacks and `inspect` never reread the current file.
        linecache.cache[self.path] = (len(source), None, source.splitlines(True), self.path)
        return compile(_sources[self.path], self.path, "exec", dont_inherit=True)

    def get_source(self, fullname: str) -> str:
        return decode_source(_sources[self.path])


class _EditableInstallFinder(MetaPathFinder):
    """Wraps the finders of editable installs, which can map a package to any directory name."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(fullname, path, target)):
                if spec.origin and (origin := os.path.realpath(spec.origin)) in _sources:
                    spec.loader = _SnapshotLoader(fullname, origin)
                return spec
        return None


class _SnapshotFinder(PathEntryFinder):
    """A path hook for the directories that the snapshot has files in."""

    def __init__(self, entry: str) -> None:
        self._directory = entry if entry in _directories else os.path.realpath(entry)
        if self._directory not in _directories:
            raise ImportError(f"{entry} is not in the snapshot.")
        self._file_finder = FileFinder(
            self._directory,
            (ExtensionFileLoader, EXTENSION_SUFFIXES),
            (SourceFileLoader, SOURCE_SUFFIXES),
        )

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        stem = f"{self._directory}/{fullname.rpartition('.')[2]}"
        live_spec = self._file_finder.find_spec(fullname, target)
        if live_spec and live_spec.loader and not isinstance(live_spec.loader, SourceFileLoader):
            return live_spec  # a compiled extension, which takes precedence over source
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if path in _sources:
                return spec_from_file_location(
                    fullname, path, loader=_SnapshotLoader(fullname, path)
                )
        if stem in _directories or (live_spec and not live_spec.loader and "." in fullname):
            namespace_spec = ModuleSpec(fullname, None)
            namespace_spec.submodule_search_locations = [stem]
            return namespace_spec
        # Libraries may share a directory on PYTHONPATH with the user's modules.
        if self._directory in _startup_path or fullname in _live_modules:
            return live_spec
        if live_spec:
            _hidden_modules.add(fullname)
        return None

    def invalidate_caches(self) -> None:
        self._file_finder.invalidate_caches()
