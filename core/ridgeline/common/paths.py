"""The locations of bundled files, runs, datasets, caches and state."""

import os
from pathlib import Path

import platformdirs

PACKAGE_DIRECTORY = Path(__file__).parents[1]

ENGINE_VARIABLE = "RIDGELINE_FROZEN_ENGINE"
"""In a process that executes a frozen ridgeline: the directory that is first on PYTHONPATH."""
ASSETS_VARIABLE = "RIDGELINE_FROZEN_ASSETS"
"""In such a process: the installation's shipped files, which are data and not in the snapshot."""


def get_bundled_path(name: str) -> Path:
    """A file that ships with ridgeline, by its path in the checkout (`assets/...`)."""
    if ASSETS_VARIABLE in os.environ:
        return Path(os.environ[ASSETS_VARIABLE], name)
    wheel_directory = PACKAGE_DIRECTORY / "shipped"
    return (wheel_directory if wheel_directory.is_dir() else PACKAGE_DIRECTORY.parents[1]) / name


def get_runs_directory(override: Path | None = None) -> Path:
    return (
        override.expanduser() if override else _get_configured_path("RUNS", Path("runs"))
    ).absolute()


def get_data_directory() -> Path:
    return _get_configured_path("DATA", platformdirs.user_data_path("ridgeline") / "datasets")


def get_cache_directory() -> Path:
    return _get_configured_path("CACHE", platformdirs.user_cache_path("ridgeline"))


def get_state_directory() -> Path:
    """The per-user directory of the queues and the list of trusted code."""
    return platformdirs.user_state_path("ridgeline").absolute()


def _get_configured_path(name: str, default: Path) -> Path:
    return Path(os.environ.get(f"RIDGELINE_{name}") or default).expanduser().absolute()
