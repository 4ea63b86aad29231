"""Locating, trusting and importing users' modules.

Settings can name a module, and anyone may have written a run's or a teacher file's settings. So a
module is imported only after the user has named it, and only from its location at that time.
"""

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import msgspec

from ridgeline import SNAPSHOT_VARIABLE
from ridgeline.common import snapshot_importer
from ridgeline.common.paths import get_state_directory
from ridgeline.common.source_files import discover_source, find_top_level
from ridgeline.errors import InputError, RidgelineError

Record = TypeVar("Record", bound=msgspec.Struct)


class ModuleLocation(msgspec.Struct, frozen=True):
    """A trust record of a module."""

    module: str
    path: str
    """The file or directory of its top-level package."""


def trust_module(module: str) -> ModuleLocation:
    """Allow importing `module` from its current location."""
    add_trust_record(location := _locate_module(module))
    return location


def add_trust_record(record: msgspec.Struct) -> None:
    """Append a module's location or a code snapshot to the user's list of trusted code."""
    if record in read_trust_records(type(record)):
        return
    try:
        get_state_directory().mkdir(parents=True, exist_ok=True)
        with _get_trust_file().open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")
    except OSError as error:
        raise RidgelineError(
            f"Cannot write {_get_trust_file()}: {error.strerror}. "
            "Set XDG_STATE_HOME to a directory that you can write to."
        ) from None


def read_trust_records(record_type: type[Record]) -> list[Record]:
    """The records of one type, oldest first."""
    records = []
    with contextlib.suppress(FileNotFoundError):
        for line in _get_trust_file().read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # another type, or a manual edit
                records.append(msgspec.json.decode(line, type=record_type))
    return records


def is_name_trusted(module: str) -> bool:
    """Whether `module` is trusted in any location. A snapshot of it needs trust as well."""
    return any(location.module == module for location in read_trust_records(ModuleLocation))


def require_trust(module: str) -> ModuleLocation:
    location = _locate_module(module)
    if location not in read_trust_records(ModuleLocation):
        raise InputError(
            f"This needs the module {module}, which you have not launched before, so it was not "
            f"imported. If you trust the code in {location.path}, run: ridgeline trust {module}"
        )
    return location


def import_user_module(module: str) -> ModuleType:
    """Import a trusted module, from the run's snapshot if that has it."""
    top_level = module.partition(".")[0]
    if snapshot_importer.is_frozen(module) and is_name_trusted(module):
        path = find_top_level(top_level, ()) or Path()
    else:
        path = Path(require_trust(module).path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # last, so that no file there shadows a library
        if SNAPSHOT_VARIABLE in os.environ:  # a teacher's module, or one that `eval --set` names
            imported = discover_source([path]).import_roots
            snapshot_importer.allow_live_modules({Path(name).stem for name in imported})
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        cause = _format_import_error(
            error, path.resolve()
        ) + snapshot_importer.explain_import_error(error)
        raise InputError(f"Cannot import {module}: {cause}") from error


def list_import_path(modules: list[str]) -> Iterator[list[str]]:
    """In a subprocess: yields the absolute entries of `sys.path` after importing `modules`."""
    for module in modules:
        import_user_module(module)
    yield [str(Path(entry).absolute()) for entry in sys.path]


def _locate_module(module: str) -> ModuleLocation:
    """Searches the installed packages, the working directory, then its trusted location."""
    if module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        raise InputError(
            f"{module[:60]!r} is not a module's name. Write it as `import` takes it: "
            "agents.mine for agents/mine.py."
        )
    if module == "__main__":
        raise InputError(
            "A run cannot import from a script or a notebook. Move the code to a module."
        )
    importlib.invalidate_caches()  # a notebook may have written it a moment ago
    if path := find_top_level(module.partition(".")[0], [Path.cwd()]):
        return ModuleLocation(module, str(path))
    trusted = read_trust_records(ModuleLocation)
    candidates = {
        record for record in trusted if record.module == module and Path(record.path).exists()
    }
    if len(candidates) != 1:
        raise InputError(
            f"There is no module {module} among the installed packages or in {Path.cwd()}. "
            "Install it, or change to the directory that contains it."
        )
    return candidates.pop()


def _get_trust_file() -> Path:
    return get_state_directory() / "trusted.jsonl"


def _format_import_error(error: BaseException, path: Path) -> str:
    """`error`, with the innermost traceback line under `path`."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if Path(frame.filename).resolve().is_relative_to(path)]
    position = (
        f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
    )
    return f"{type(error).__name__}: {error}{position}"
