"""The code that a run executes: taking its snapshot, trusting it, and starting a process in it.

The user's source and an editable install of ridgeline are separate archives. The first is mounted
by `snapshot_importer`. The second is extracted into the cache and put first on PYTHONPATH.
"""

import contextlib
import hashlib
import subprocess
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ridgeline import SNAPSHOT_VARIABLE
from ridgeline.common import user_code
from ridgeline.common.atomic_io import map_in_threads, write_atomically
from ridgeline.common.paths import (
    ASSETS_VARIABLE,
    ENGINE_VARIABLE,
    PACKAGE_DIRECTORY,
    get_bundled_path,
    get_cache_directory,
)
from ridgeline.common.snapshot_importer import SnapshotMount
from ridgeline.common.source_files import (
    DiscoveredSource,
    SourceArchive,
    discover_source,
    is_installed,
    read_archive,
)
from ridgeline.common.subprocess_rpc import ProcessOptions, call_in_subprocess
from ridgeline.errors import InputError, RidgelineError
from ridgeline.runs.records import EngineSnapshot, GitState, UserSnapshot
from ridgeline.runs.run import Run

ENGINE_PROTOCOL = 1
"""The version of what the installed ridgeline expects of a frozen one: the run format, the worker's
command line, and the names, arguments and items of the functions that it calls in a run's code.
A run whose snapshot has another version executes the installed ridgeline, as after an upgrade.
"""

_GIT_TIMEOUT_SECONDS = 2
_NON_TRAINING_MODULES = ("api.py", "scheduler", "results", "runs")


def read_engine_source() -> SourceArchive:
    paths = PACKAGE_DIRECTORY.rglob("*.py")
    return SourceArchive(
        {p.relative_to(PACKAGE_DIRECTORY.parent).as_posix(): p.read_bytes() for p in paths}
    )


def hash_training_code(engine: SourceArchive) -> str:
    """The hash behind the `[c]` mark. Scheduling and reporting cannot change a result."""
    digest = hashlib.sha256()
    for name, content in sorted(engine.files.items()):
        if name.split("/")[1] not in _NON_TRAINING_MODULES:
            digest.update(name.encode() + b"\0" + content)
    return digest.hexdigest()[:12]


def is_engine_editable() -> bool:
    return not is_installed(PACKAGE_DIRECTORY.parent.resolve())


def read_user_source(modules: Sequence[str]) -> DiscoveredSource:
    """The current source of trusted `modules`. It is empty if pip installed all of them."""
    paths = [Path(user_code.require_trust(module).path) for module in modules]
    return discover_source(
        paths,
        lambda: call_in_subprocess(
            "ridgeline.common.user_code:list_import_path", modules=list(modules)
        ),
    )


def describe_user_source(source: DiscoveredSource) -> UserSnapshot:
    return UserSnapshot(source.archive.hash, source.import_roots, str(Path.cwd()))


def read_git_state(source: DiscoveredSource) -> GitState | None:
    """Of the repository with the user's source, or else of the working directory's."""
    directory = next(iter(source.import_roots.values()), ".")

    def run_git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
        return subprocess.check_output(
            command, cwd=directory, stderr=subprocess.DEVNULL, timeout=_GIT_TIMEOUT_SECONDS
        ).decode(errors="replace")

    with contextlib.suppress(OSError, subprocess.SubprocessError):
        commit = run_git("rev-parse", "HEAD").strip()
        names = [name for name, root in source.import_roots.items() if root == directory]
        untracked = run_git("ls-files", "--others", "--", *names).split() if names else []
        modified = run_git("status", "--porcelain", "--untracked-files=no")
        return GitState(commit, bool(modified) or any(name.endswith(".py") for name in untracked))
    return None


def trust_run(run: Run) -> list[Path]:
    """Let the snapshots in `run` execute, with the working directory for relative paths."""
    metadata, paths = run.metadata, []
    for path in run.directory.list_input_paths(metadata):
        # The user has read the file, and what gets trusted is the hash in its name.
        if path.suffix == ".zip" and not read_archive(path, path.stem):
            raise InputError(f"{path} is missing or corrupt. Restore it from a copy.")
    if snapshot := metadata.user_snapshot:
        directory = str(Path.cwd())
        roots = dict.fromkeys(snapshot.import_roots, directory)
        user_code.add_trust_record(UserSnapshot(snapshot.hash, roots, directory))
        for module in run.user_modules:
            user_code.add_trust_record(
                user_code.ModuleLocation(module, f"snapshot:{snapshot.hash}")
            )
        paths.append(run.directory.get_archive_path(snapshot.hash))
    if metadata.engine_snapshot:
        user_code.add_trust_record(metadata.engine_snapshot)
        paths.append(run.directory.get_archive_path(metadata.engine_snapshot.engine_hash))
    return paths


def get_engine_archive(run: Run) -> SourceArchive | None:
    """The frozen ridgeline of `run`; None if the run executes the installed one."""
    snapshot = run.metadata.engine_snapshot
    if not snapshot or snapshot.protocol != ENGINE_PROTOCOL:
        return None
    if snapshot not in user_code.read_trust_records(EngineSnapshot):
        return None
    return read_archive(run.directory.get_archive_path(snapshot.engine_hash), snapshot.engine_hash)


def get_process_options(run: Run, *, frozen_engine: bool = True) -> ProcessOptions:
    """What makes a process execute the code of `run`. Raises if that is missing or untrusted."""
    variables, working_directory = {}, None
    if run.metadata.user_snapshot:
        snapshot = _require_trusted_snapshot(run, run.metadata.user_snapshot)
        path = run.directory.get_archive_path(snapshot.hash).absolute()
        mount = SnapshotMount(str(path), snapshot.hash, snapshot.import_roots)
        variables[SNAPSHOT_VARIABLE] = msgspec.json.encode(mount).decode()
        # Numba validates its cache by the current file, which is not the source being compiled.
        variables["NUMBA_CACHE_DIR"] = str(get_cache_directory() / "numba" / snapshot.hash)
        if Path(snapshot.working_directory).is_dir():
            working_directory = snapshot.working_directory
    if frozen_engine and (engine := get_engine_archive(run)):
        variables[ENGINE_VARIABLE] = str(_extract_engine(engine))
        variables[ASSETS_VARIABLE] = str(get_bundled_path(""))
    return ProcessOptions(variables, working_directory)


def _require_trusted_snapshot(run: Run, snapshot: UserSnapshot) -> UserSnapshot:
    """The user's own record of `snapshot`: the directories in a copied run are not trusted."""
    path = run.directory.get_archive_path(snapshot.hash)
    if not read_archive(path, snapshot.hash):
        raise InputError(
            f"The code snapshot of {run.id} is missing or corrupt. Restore {path} from a copy, "
            "or pass --latest-code to use the current source."
        )
    trusted = [r for r in user_code.read_trust_records(UserSnapshot) if r.hash == snapshot.hash]
    if trusted and all(map(user_code.is_name_trusted, run.user_modules)):
        return snapshot if snapshot in trusted else trusted[-1]
    with contextlib.suppress(InputError):
        if (current := read_user_source(run.user_modules)).archive.hash == snapshot.hash:
            user_code.add_trust_record(record := describe_user_source(current))
            return record
    raise InputError(
        f"{run.id} has code that you have not launched before, so it was not executed. "
        f"If you trust the source in {path}, run: ridgeline trust {run.id}"
    )


def _extract_engine(engine: SourceArchive) -> Path:
    """Every file is checked, since a traceback invites edits to the extracted copy."""
    directory = get_cache_directory() / "engine" / engine.hash

    def is_current(name: str) -> bool:
        path = directory / name
        return path.is_file() and path.read_bytes() == engine.files[name]

    def extract_file(name: str) -> None:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(directory / name, engine.files[name])

    try:
        map_in_threads(extract_file, [name for name in engine.files if not is_current(name)])
    except OSError as error:
        raise RidgelineError(
            f"Cannot extract the run's code to {directory}: {error.strerror}. "
            "Set RIDGELINE_CACHE to a directory that you can write to."
        ) from None
    return directory
