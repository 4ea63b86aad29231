"""Teacher files: an agent's weights in safetensors, with `TeacherMetadata` in the header."""

from pathlib import Path
from typing import Any

import msgspec
import safetensors

from ridgeline.common.paths import get_bundled_path, get_data_directory
from ridgeline.data.metadata import get_task_name
from ridgeline.errors import InputError
from ridgeline.settings.environments import find_game_name
from ridgeline.settings.keys import NestedSettings

TEACHER_FORMAT_VERSION = 1
TEACHER_SUFFIX = ".safetensors"
METADATA_KEY = "ridgeline"

_TRAINED_DIRECTORY = ".teachers"


class TeacherMetadata(msgspec.Struct, frozen=True):
    format: int
    settings: dict[str, Any]
    command: str
    """The command that reproduces the training."""
    step: int
    score: float
    """Mean return of these weights over `episodes` evaluation episodes in the settings' `env`."""
    episodes: int


def get_trained_teacher_path(game: str) -> Path:
    """The path of the locally trained teacher of a `game` that has no bundled one."""
    return get_data_directory() / _TRAINED_DIRECTORY / f"{game}{TEACHER_SUFFIX}"


def list_teacher_files() -> dict[str, Path]:
    """The bundled and the locally trained teachers, by name: usually a game or `path`."""
    directories = (get_bundled_path("assets/teachers"), get_data_directory() / _TRAINED_DIRECTORY)
    return {
        file.stem: file
        for directory in directories
        for file in sorted(directory.glob(f"*{TEACHER_SUFFIX}"))
    }


def find_game_without_teacher(name: str) -> str | None:
    """The canonical name of the game `name`, if it exists and has no teacher."""
    game = find_game_name(name)
    return None if game in list_teacher_files() else game


def find_default_teacher(env: NestedSettings) -> Path:
    if file := list_teacher_files().get(task := get_task_name(env)):
        return file
    hint = (
        f"`ridgeline data record {task}` trains one. Or"
        if env["kind"] == "atari"
        else "Train one and name its run in agent.cloning.teacher, or"
    )
    raise InputError(
        f"No teacher ships for {task}. {hint} name a dataset in agent.cloning.dataset."
    )


def read_teacher_metadata(path: Path) -> TeacherMetadata:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = msgspec.json.decode(
                (file.metadata() or {})[METADATA_KEY], type=TeacherMetadata
            )
    except (OSError, KeyError, ValueError, RecursionError, safetensors.SafetensorError):
        raise InputError(
            f"{path} is missing, corrupt or not a teacher. `ridgeline data teacher` creates one."
        ) from None
    if metadata.format > TEACHER_FORMAT_VERSION:
        raise InputError(f"{path} has a newer format version. Upgrade ridgeline.")
    return metadata
