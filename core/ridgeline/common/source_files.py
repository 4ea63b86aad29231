"""Finding the source files that a user's modules import, and archiving them by content hash.

Those are the files in the working directory, on PYTHONPATH and in editable installs. Imports are
found by scanning the text, so nothing is executed unless a module changes `sys.path`.
"""

import functools
import hashlib
import importlib
import importlib.util
import io
import itertools
import os
import re
import sysconfig
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from ridgeline.errors import InputError

MAX_SOURCE_BYTES = 32 * 10**6
MAX_SOURCE_FILES = 10_000
MAX_DIRECTORIES = 20_000
DATA_DIRECTORY_ENTRIES = 200
"""A directory that is not a package is data if this many entries include no Python file."""


@dataclass(frozen=True)
class SourceArchive:
    files: dict[str, bytes]
    """Contents by path relative to the import root, such as `package/module.py`."""

    @functools.cached_property
    def hash(self) -> str:
        digest = hashlib.sha256()
        for name, content in sorted(self.files.items()):
            digest.update(f"{name}\0{len(content)}\0".encode() + content)
        return digest.hexdigest()[:32]

    def encode(self) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in sorted(self.files.items()):
                # A bare ZipInfo has a fixed date, so equal files give equal bytes.
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
        return buffer.getvalue()

    def list_differences(self, other: "SourceArchive") -> list[str]:
        """The names of the files that were added, removed or changed."""
        names = self.files.keys() | other.files.keys()
        return sorted(name for name in names if self.files.get(name) != other.files.get(name))


def read_archive(path: Path, expected_hash: str) -> SourceArchive | None:
    """None if the file is missing, corrupt, over the size limit or has another hash."""
    try:
        with zipfile.ZipFile(path) as file:
            if sum(member.file_size for member in file.infolist()) > MAX_SOURCE_BYTES:
                return None
            archive = SourceArchive({name: file.read(name) for name in file.namelist()})
    except Exception:  # zipfile reports corruption through its decompressors' many error types
        return None
    return archive if archive.hash == expected_hash else None


_IMPORTED_NAMES = re.compile(
    r"""\bfrom\s+([\w.]+)\s+import\b
    | \bimport[ \t]+((?:[\w., \t]|\\\r?\n)+)
    | ["'](\w[\w.]*):[A-Za-z_]                       # an entry point
    | (?:import_module|__import__)\(\s*["']([\w.]+)["']""",
    re.VERBOSE,
)
_COMPUTED_IMPORT = re.compile(r"""(?:import_module|__import__)\((?!\s*["'][\w.]+["']\s*[,)])""")
_PATH_CHANGE = re.compile(r"\bpath\.(?:append|insert|extend)\(|\bsys\.path\b|\baddsitedir\(")
_EXCLUDED_MODULES = {"ridgeline", "ridgeline_console", "__main__"}
_NON_SOURCE_MARKERS = {"pyvenv.cfg", "conda-meta", "run.json"}


class DiscoveredSource(NamedTuple):
    archive: SourceArchive
    import_roots: dict[str, str]
    """The directory of each top-level file or package in the archive."""


def find_top_level(name: str, directories: Iterable[Path]) -> Path | None:
    """The file or directory of the module `name`, on `sys.path` or else in `directories`.

    Finding a top-level name executes no code, unlike finding a dotted one.
    """
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # already imported, without a spec
        return None
    spec = spec or PathFinder.find_spec(name, list(map(str, directories)))
    if spec and spec.submodule_search_locations:
        path = Path(next(iter(spec.submodule_search_locations)))
    elif spec and spec.origin and spec.has_location:
        path = Path(spec.origin)
    else:
        return None
    return path.parent.resolve() / path.name


def is_installed(import_root: Path) -> bool:
    """Whether pip or the interpreter manages the directory, so that nobody edits it."""
    return (
        import_root.name in ("site-packages", "dist-packages")
        or import_root.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
        or any(import_root.glob("*.dist-info"))
    )


def discover_source(
    paths: Sequence[Path], get_import_path: Callable[[], Iterable[str]] = tuple
) -> DiscoveredSource:
    """The editable source of the top-level modules at `paths`, and of all that they import.

    `get_import_path` gives `sys.path` after importing them. It is called only if they change it.
    """
    importlib.invalidate_caches()
    paths = [path for path in paths if not is_installed(path.parent)]
    directories = [path.parent for path in paths]
    scanner = _ImportScanner(paths, directories)
    if scanner.contains(_PATH_CHANGE):
        directories += [Path(entry).resolve() for entry in get_import_path()]
        scanner = _ImportScanner(paths, directories)
    if scanner.contains(_COMPUTED_IMPORT):  # any module beside them may be imported
        siblings = (
            path
            for root in dict.fromkeys(path.parent for path in paths)
            for path in sorted(root.iterdir())
            if path.suffix == ".py" or path.is_dir()
        )
        scanner = _ImportScanner([*paths, *siblings], directories)
    return DiscoveredSource(SourceArchive(scanner.files), scanner.import_roots)


class _ImportScanner:
    """The transitive closure of imports, in whole top-level packages."""

    def __init__(self, paths: Sequence[Path], directories: Sequence[Path]) -> None:
        self.files: dict[str, bytes] = {}
        self.import_roots: dict[str, str] = {}
        self._byte_count = 0
        visited = _EXCLUDED_MODULES | {path.stem for path in paths}
        pending = [path for path in dict.fromkeys(paths) if path.stem not in _EXCLUDED_MODULES]
        installed_roots: dict[Path, bool] = {}
        while pending:
            for name in sorted(self._add_module(pending.pop()) - visited):
                visited.add(name)
                if path := find_top_level(name, directories):
                    if path.parent not in installed_roots:
                        installed_roots[path.parent] = is_installed(path.parent)
                    if not installed_roots[path.parent]:
                        pending.append(path)

    def contains(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.search(_decode(content)) for content in self.files.values())

    def _add_module(self, module_path: Path) -> set[str]:
        """Returns the top-level names that it imports."""
        names = set()
        for path in _list_source_files(module_path):
            self._byte_count += path.stat().st_size
            if self._byte_count > MAX_SOURCE_BYTES or len(self.files) >= MAX_SOURCE_FILES:
                raise InputError(
                    f"With {module_path}, the run's source exceeds the snapshot limit of "
                    f"{MAX_SOURCE_BYTES // 10**6} MB in {MAX_SOURCE_FILES:,} Python files. "
                    "Install large libraries with pip, without -e."
                )
            content = path.read_bytes()
            self.files[path.relative_to(module_path.parent).as_posix()] = content
            self.import_roots[module_path.name] = str(module_path.parent)
            for match in _IMPORTED_NAMES.finditer(_decode(content)):
                clauses = match[match.lastindex or 0].split(",")
                names |= {re.split(r"[. \t]", clause.strip(" \t\r\n\\"))[0] for clause in clauses}
        return set(filter(str.isidentifier, names))


def _decode(content: bytes) -> str:
    return content.decode(errors="replace")


def _list_source_files(module_path: Path) -> Iterator[Path]:
    """Leaves out data, virtual environments, runs, and directories that cannot be imported."""
    if not module_path.is_dir():
        yield from [module_path] * (module_path.suffix == ".py" and module_path.is_file())
        return
    pending, visited = [module_path], set()
    while pending:
        directory = pending.pop()
        if (resolved := directory.resolve()) in visited or not _may_hold_source(directory):
            continue
        visited.add(resolved)
        if len(visited) > MAX_DIRECTORIES:
            raise InputError(
                f"{module_path} has over {MAX_DIRECTORIES:,} directories to search for source. "
                "Move its data out of the package."
            )
        for entry in list(os.scandir(directory)):
            if entry.is_dir():
                pending.append(Path(entry.path))
            elif entry.name.endswith(".py") and entry.is_file():
                yield Path(entry.path)


def _may_hold_source(directory: Path) -> bool:
    if not re.fullmatch(r"[\w-]+", directory.name) or not os.access(directory, os.R_OK | os.X_OK):
        return False
    if (directory / "__init__.py").exists():
        return True
    if any((directory / marker).exists() for marker in _NON_SOURCE_MARKERS):
        return False
    with os.scandir(directory) as entries:
        names = [entry.name for entry in itertools.islice(entries, DATA_DIRECTORY_ENTRIES)]
    return len(names) < DATA_DIRECTORY_ENTRIES or any(name.endswith(".py") for name in names)


def format_file_names(names: list[str]) -> str:
    """Up to five of `names`, and the count of the rest."""
    return ", ".join(names[:5]) + f" and {len(names) - 5:,} more" * (len(names) > 5)
