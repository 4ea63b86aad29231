"""Loading the policies that record demonstrations, and exporting a run as a teacher file."""

import hashlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import msgspec
import safetensors.torch
import torch

from ridgeline.agents.base import Agent, Context
from ridgeline.agents.factory import load_agent_weights, make_agent
from ridgeline.common.atomic_io import write_atomically
from ridgeline.data.teachers import (
    METADATA_KEY,
    TEACHER_FORMAT_VERSION,
    TeacherMetadata,
    list_teacher_files,
    read_teacher_metadata,
)
from ridgeline.errors import InputError
from ridgeline.inference.evaluation import play_episodes
from ridgeline.results.redaction import redact_values
from ridgeline.runs.checkpoints import WEIGHTS_FILE, require_latest_weights
from ridgeline.runs.run import Run, read_run
from ridgeline.scheduler.references import find_teacher_run
from ridgeline.settings.environments import find_game_name
from ridgeline.settings.implied_values import flatten_stored_settings
from ridgeline.settings.keys import (
    NestedSettings,
    flatten_settings,
    format_value,
    is_execution_setting,
    nest_settings,
    to_flat_settings,
)
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.schema import EnvSettings, Settings, get_basic_preset
from ridgeline.settings.sweeps import expand_runs
from ridgeline.settings.validation import validate_nested_settings
from ridgeline.training.runtime import configure_torch_process


class Teacher(NamedTuple):
    source: str
    """`teacher` for a file, `run` for a run."""
    origin: str
    settings: Settings
    weights: bytes
    """Serialized as safetensors."""
    score: float | None

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.weights).hexdigest()[:16]

    def make_agent(self, env: EnvSettings) -> Agent:
        agent = make_agent(msgspec.structs.replace(self.settings, env=env), Context())
        try:
            load_agent_weights(agent, safetensors.torch.load(self.weights))
        except (KeyError, RuntimeError):
            raise InputError(
                f"{self.origin} does not fit this environment. Use a teacher trained with "
                "the same observations and actions."
            ) from None
        return agent


def find_teacher(name: str, root: Path) -> Teacher:
    """Load `name`: a teacher file, a teacher's name, or a finished run under `root`."""
    if run := find_teacher_run(name, root):
        return _load_run_teacher(run)
    return load_teacher_file(
        list_teacher_files().get(find_game_name(name) or name.lower()) or Path(name).expanduser()
    )


def load_teacher_file(file: Path) -> Teacher:
    metadata = read_teacher_metadata(file)
    settings = validate_nested_settings(flatten_stored_settings(metadata.settings), str(file))
    return Teacher("teacher", file.name, settings, file.read_bytes(), metadata.score)


def export_teacher(path: str, output_path: str, episodes: int) -> Iterator[tuple[int, int]]:
    """Subprocess entry point: export the run at `path` as a teacher file. Yields progress."""
    configure_torch_process()
    run = read_run(Path(path))
    weights, step = _read_latest_weights(run)
    settings = msgspec.structs.replace(run.parse_settings(), steps=step)
    # Statistics in float64 stay exact: half precision cannot hold a count, or a mean of 1000.5.
    half_weights = {
        name: tensor.half() if tensor.dtype in (torch.float32, torch.bfloat16) else tensor
        for name, tensor in safetensors.torch.load(weights).items()
    }
    # Evaluate again, so that the stored score is that of the half-precision weights.
    rounded = Teacher("run", run.id, settings, safetensors.torch.save(half_weights), None)
    scores: list[float] = []
    for transition in play_episodes(rounded.make_agent(settings.env), settings, episodes):
        if transition.outcome.episodes:
            scores += [episode["score"] for episode in transition.outcome.episodes.values()]
            yield len(scores), episodes
    teacher_metadata = TeacherMetadata(
        TEACHER_FORMAT_VERSION,
        _get_shareable_settings(settings),
        _make_training_command(settings),
        step,
        fmean(scores),
        episodes,
    )
    metadata = {METADATA_KEY: msgspec.json.encode(teacher_metadata).decode()}
    write_atomically(Path(output_path), safetensors.torch.save(half_weights, metadata))


def _load_run_teacher(run: Run) -> Teacher:
    settings = run.parse_settings()
    if run.state != "finished":
        raise InputError(f"{run.id} is {run.state}. Let it finish before recording it.")
    score = run.result.score if run.result else None
    return Teacher("run", run.id, settings, _read_latest_weights(run)[0], score)


def _read_latest_weights(run: Run) -> tuple[bytes, int]:
    checkpoint = require_latest_weights(run.directory)
    return (checkpoint.path / WEIGHTS_FILE).read_bytes(), checkpoint.manifest.step


def _get_shareable_settings(settings: Settings) -> NestedSettings:
    """`settings` without execution settings, credentials and absolute paths."""
    values = {k: v for k, v in to_flat_settings(settings).items() if not is_execution_setting(k)}
    return nest_settings(redact_values(values))


def _make_training_command(settings: Settings) -> str:
    values = flatten_settings(_get_shareable_settings(settings))
    base = get_basic_preset(values)
    preset = to_flat_settings(expand_runs(PresetRegistry(), [base])[0].settings)
    arguments = ["ridgeline", "run", base]
    for key, value in values.items():
        if preset.get(key) != value:
            arguments += ["--set", f"{key}={format_value(value)}"]
    return shlex.join(arguments)
