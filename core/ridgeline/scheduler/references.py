"""Resolving the settings that refer to another run or to a teacher."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from ridgeline.common.user_code import require_trust
from ridgeline.data.teachers import (
    TEACHER_SUFFIX,
    list_teacher_files,
    read_teacher_metadata,
)
from ridgeline.errors import InputError
from ridgeline.runs.inputs import RunInputs, find_source_run
from ridgeline.runs.run import Run, is_run_directory, read_run
from ridgeline.runs.selectors import find_run
from ridgeline.settings.base import find_referenced_modules
from ridgeline.settings.environments import find_game_name
from ridgeline.settings.keys import (
    flatten_settings,
)
from ridgeline.settings.schema import Settings
from ridgeline.settings.sweeps import RunSpec


def resolve_run_references(
    root: Path, specs: Sequence[RunSpec], inputs: RunInputs
) -> list[RunSpec]:
    """Replace the selectors in `start_from` and `agent.cloning.teacher` with absolute paths."""

    @functools.cache
    def resolve_teacher(name: str) -> str:
        if name in list_teacher_files():
            return name
        path = Path(name).expanduser()
        if path.suffix.lower() == TEACHER_SUFFIX:
            modules = find_referenced_modules(
                flatten_settings(read_teacher_metadata(path).settings)
            )
        else:
            run = find_source_run(root, "agent.cloning.teacher", name)
            path, modules = run.directory.path, run.user_modules
        for module in modules:  # a teacher's code executes, unlike that of `start_from`
            require_trust(module)
        return str(path.resolve())

    def resolve_settings(settings: Settings) -> Settings:
        if settings.start_from:
            settings = structs.replace(
                settings, start_from=inputs.resolve_start_from(settings.start_from)
            )
        if (request := settings.agent.get_dataset_request()) and request.teacher:
            agent = settings.agent.with_teacher(resolve_teacher(request.teacher))
            settings = structs.replace(settings, agent=agent)
        return settings

    return [replace(spec, settings=resolve_settings(spec.settings)) for spec in specs]


def find_teacher_run(name: str, root: Path) -> Run | None:
    """The run that `name` selects; None if `name` is a teacher file or a built-in teacher."""
    path, teacher_names = Path(name).expanduser(), list_teacher_files()
    if name.lower().endswith(TEACHER_SUFFIX):
        return None
    if is_run_directory(path):
        return read_run(path.absolute())
    if (find_game_name(name) or name.lower()) in teacher_names:
        return None
    try:
        return find_run(root, name)
    except InputError as error:
        hint = f"There are teachers for: {', '.join(teacher_names)}."
        raise InputError(f"Cannot find the teacher {name!r}. {error} {hint}") from None
