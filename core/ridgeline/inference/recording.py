"""Recording a teacher's episodes as a dataset, on request or for a run that clones from them."""

import contextlib
import hashlib
import re
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from ridgeline.agents.base import Work, WorkerConnection
from ridgeline.agents.common.frame_stack import Senses
from ridgeline.agents.common.policy_runner import PolicyRunner
from ridgeline.common import atari_roms
from ridgeline.common.paths import get_runs_directory
from ridgeline.data.metadata import (
    Provenance,
    get_dataset_path,
    get_task_name,
    list_dataset_names,
    read_dataset_metadata,
)
from ridgeline.data.store import Dataset
from ridgeline.data.teachers import find_default_teacher
from ridgeline.data.writer import (
    CompressedEpisode,
    DatasetExistsError,
    DatasetLockedError,
    EpisodeCompressor,
    open_dataset_writer,
    read_written_frame_count,
)
from ridgeline.envs.base import ImageSpace, Indices, Outcome, View
from ridgeline.envs.factory import make_envs
from ridgeline.errors import InputError
from ridgeline.inference.teachers import Teacher, find_teacher, load_teacher_file
from ridgeline.scheduler.queue_control import require_free_malmo_servers
from ridgeline.scheduler.resource_estimates import get_malmo_addresses
from ridgeline.scheduler.resources import count_usable_cores
from ridgeline.scheduler.validation import validate_dataset, validate_source_env
from ridgeline.settings.base import DatasetRequest
from ridgeline.settings.environments import AtariSettings, GymSettings, PathSettings
from ridgeline.settings.implied_values import IMPLIED_VALUES
from ridgeline.settings.keys import (
    FlatSettings,
    NestedSettings,
    is_execution_setting,
    to_nested_settings,
)
from ridgeline.settings.schema import EnvSettings, Settings
from ridgeline.settings.validation import validate_nested_settings
from ridgeline.training.runtime import configure_torch_process
from ridgeline.training.worker_pool import WorkerPool

MAX_ENVS = 32
"""Parallel environments per process. With fewer, the overhead per forward pass dominates."""
MIN_FRAMES_PER_PROCESS = 25_000
"""Fewer frames do not amortize the start-up time of a process."""
POLL_SECONDS = 0.02

_VECTOR_STEPS_PER_CHUNK = 32
_RECORDING_SEED_KEY = 0xDA7A
"""Separates the random streams of recording from those of training and evaluation."""


class RecordingSpec(NamedTuple):
    teacher: Teacher
    env: EnvSettings
    view: View
    frame_count: int
    seed: int = 0

    @property
    def default_name(self) -> str:
        """A function of the spec alone, so that runs with equal specs share one dataset."""
        env = _get_env_identity(self.env)
        identity = [self.teacher.hash, env, self.view, self.frame_count, self.seed]
        digest = hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:8]
        task = re.sub(r"[^a-z0-9]+", "-", get_task_name(env).lower()).strip("-")[:60]
        return f"{task}-{self.frame_count}-{digest}"


class _Chunk(NamedTuple):
    """Consecutive steps of one process."""

    frame_count: int
    episodes: list[CompressedEpisode]
    """The episodes that ended in these steps."""


def record_dataset(spec: RecordingSpec, name: str) -> Generator[Work, None, None]:
    """Record the dataset `name`. Closing the generator early leaves no process and no file.

    The same `spec` gives the same dataset on the same machine and number of cores.
    """
    provenance = _make_provenance(spec)  # raises for actions that a dataset cannot store
    with open_dataset_writer(name) as writer, contextlib.closing(_collect_chunks(spec)) as chunks:
        done = 0
        yield Work(done, spec.frame_count)
        for chunk in chunks:
            if chunk:
                writer.add_episodes(chunk.episodes)
                done += chunk.frame_count
                writer.report_progress(done)
            yield Work(done, spec.frame_count)
        writer.commit(provenance)


def serve_recording(
    teacher: str,
    root: str,
    name: str,
    frames: int,
    view: list[Any],
    seed: int,
    changes: FlatSettings,
) -> Iterator[Any]:
    """Subprocess entry point. Yields the dataset name, and then (frames done, total)."""
    configure_torch_process()
    torch.set_num_threads(1)
    loaded_teacher = find_teacher(teacher, Path(root))
    settings = validate_nested_settings(
        to_nested_settings(loaded_teacher.settings), loaded_teacher.origin, changes
    )
    require_free_malmo_servers(get_malmo_addresses(settings))
    spec = RecordingSpec(loaded_teacher, settings.env, View(*view), frames, seed)
    yield (name := name or spec.default_name)
    yield from record_dataset(spec, name)


def _collect_chunks(spec: RecordingSpec) -> Generator[_Chunk | None, None, None]:
    """The chunks of all processes in round-robin order, and None while waiting for one."""
    process_count = _choose_process_count(spec)
    if process_count == 1:
        yield from _generate_chunks(spec, 0, spec.frame_count)
        return
    worker_pool = WorkerPool()
    try:
        remaining_frames = [
            len(range(index, spec.frame_count, process_count)) for index in range(process_count)
        ]
        connections = [
            worker_pool.spawn(_run_worker, spec, index, frame_count)
            for index, frame_count in enumerate(remaining_frames)
        ]
        while any(remaining_frames):
            for index in np.flatnonzero(remaining_frames):
                while not connections[index].poll():
                    yield None
                    time.sleep(POLL_SECONDS)
                chunk = connections[index].recv()
                remaining_frames[index] -= chunk.frame_count
                yield chunk
    finally:
        worker_pool.terminate()


def _choose_process_count(spec: RecordingSpec) -> int:
    if isinstance(spec.env, PathSettings) and spec.env.malmo_addresses:
        return 1
    if isinstance(spec.env, GymSettings):  # more would exceed the teacher's number of instances
        return 1
    return max(1, min(count_usable_cores(), spec.frame_count // MIN_FRAMES_PER_PROCESS))


def _run_worker(
    connection: WorkerConnection, spec: RecordingSpec, index: int, frame_count: int
) -> None:
    torch.set_num_threads(1)
    for chunk in _generate_chunks(spec, index, frame_count):
        connection.send(chunk)


def _generate_chunks(spec: RecordingSpec, index: int, frame_count: int) -> Iterator[_Chunk]:
    """Play `frame_count` evaluation steps. Episodes running at the end are marked incomplete."""
    rng = np.random.default_rng([spec.seed, _RECORDING_SEED_KEY, index])
    # Each environment gets steps for several episodes, so that most episodes are complete.
    min_frames_per_env = 10_000 if isinstance(spec.env, AtariSettings) else 1_000
    env_count = min(MAX_ENVS, max(2, frame_count // min_frames_per_env))
    if isinstance(spec.env, GymSettings):
        env_count = min(env_count, spec.teacher.settings.agent.env_count)
    agent = spec.teacher.make_agent(spec.env)
    # On the path, evaluation differs only in its courses, which must not leak into the dataset.
    training = isinstance(spec.env, PathSettings)
    envs = make_envs(spec.env, env_count, int(rng.integers(2**31)), training=training)
    with contextlib.closing(envs):
        senses = Senses(envs, agent.sight)
        runner = PolicyRunner(agent, senses, rng)
        compressors = [EpisodeCompressor() for _ in range(envs.count)]
        chunk_size = _VECTOR_STEPS_PER_CHUNK * envs.count
        for remaining in range(frame_count, 0, -chunk_size):
            ended: list[CompressedEpisode] = []
            for chunk_remaining in range(min(remaining, chunk_size), 0, -envs.count):
                env_indices = senses.everyone[:chunk_remaining]
                observations = envs.observe(spec.view, env_indices)
                _, actions, outcome = runner.step(env_indices)
                ended += _add_vector_step(compressors, observations, actions, outcome)
                senses.restart(env_indices[outcome.ended])
            if remaining <= chunk_size:
                ended += [
                    compressor.finish_episode(terminated=False, complete=False)
                    for compressor in compressors
                    if len(compressor)
                ]
            yield _Chunk(min(remaining, chunk_size), ended)


def _add_vector_step(
    compressors: list[EpisodeCompressor],
    observations: NDArray[Any],
    actions: Indices,
    outcome: Outcome,
) -> Iterator[CompressedEpisode]:
    """Add a step to the first len(`actions`) compressors, and yield the episodes that end."""
    steps = zip(observations, actions.tolist(), outcome.rewards.tolist(), strict=True)
    for env, step in enumerate(steps):
        compressors[env].add_step(*step)
    for env in np.flatnonzero(outcome.ended).tolist():
        terminated, complete = bool(outcome.terminated[env]), env in outcome.episodes
        yield compressors[env].finish_episode(terminated=terminated, complete=complete)
        compressors[env] = EpisodeCompressor()


def _make_provenance(spec: RecordingSpec) -> Provenance:
    with contextlib.closing(make_envs(spec.env, 1, 0, training=False)) as envs:
        native, stored = envs.shape(View()), envs.shape(spec.view)
        action_names = envs.action_names
        has_images = isinstance(envs.get_observation_space(View()), ImageSpace)
        has_normalized_features = envs.min_feature_stds is not None
    if has_images and has_normalized_features and getattr(spec.env, "normalize", False):
        raise InputError(
            "This observation has images and normalized vectors, and a dataset cannot store their "
            "statistics. Train the teacher and the student with env.normalize=false."
        )
    atari = spec.env if isinstance(spec.env, AtariSettings) else None
    steps = ["skip 4", "max of the last 2 frames"] if atari else []
    if has_images:
        steps.append("grey" if stored[2] == 1 else "RGB")
        steps.append(f"{native[0]}x{native[1]} to {stored[0]}x{stored[1]} by area")
    return Provenance(
        source=spec.teacher.source,
        origin=f"{spec.teacher.origin}, weights {spec.teacher.hash}",
        env=_get_env_identity(spec.env),
        action_names=action_names,
        preprocessing=", ".join(steps) or "none",
        player_score=spec.teacher.score,
        rom=atari_roms.compute_rom_hash(atari.game) if atari else "",
        seed=spec.seed,
    )


def _get_env_identity(env: EnvSettings) -> NestedSettings:
    """Gymnasium settings are omitted at their implied values, so that older names still match."""
    implied = IMPLIED_VALUES["env.kind", "gym"] if isinstance(env, GymSettings) else {}
    return {
        key: value
        for key, value in to_nested_settings(env).items()
        if not is_execution_setting(f"env.{key}") and value != implied.get(f"env.{key}", {})
    }


LOCK_RETRY_SECONDS = 0.2


def prepare_demonstrations(
    settings: Settings, root: Path | None = None, dataset_hash: str = ""
) -> Generator[Work, None, Dataset | None]:
    """Return the dataset to clone, yielding progress while this or another run records it.

    `root` is the runs directory that is searched for the teacher. `dataset_hash` identifies the
    dataset of a resumed run, so that it is found even if its teacher has been deleted.
    """
    if not (request := settings.agent.get_dataset_request()):
        return None
    if not (name := request.dataset or _find_dataset_by_hash(dataset_hash)):
        spec = _make_recording_spec(settings, request, root or get_runs_directory())
        name = spec.default_name
        while not get_dataset_path(name).exists():
            try:
                yield from record_dataset(spec, name)
            except (DatasetLockedError, DatasetExistsError):
                # Retry, so that this run records the dataset if the other run stops.
                yield Work(read_written_frame_count(name), spec.frame_count)
                time.sleep(LOCK_RETRY_SECONDS)
    validate_dataset(name, settings)
    return Dataset(name, resumed_hash=dataset_hash)


def _find_dataset_by_hash(dataset_hash: str) -> str:
    for name in list_dataset_names() if dataset_hash else ():
        with contextlib.suppress(InputError):
            metadata = read_dataset_metadata(name)
            if dataset_hash in (metadata.hash, metadata.stored_hash):
                return name
    return ""


def _make_recording_spec(settings: Settings, request: DatasetRequest, root: Path) -> RecordingSpec:
    if request.teacher:
        teacher = find_teacher(request.teacher, root)
    else:
        teacher = load_teacher_file(find_default_teacher(to_nested_settings(settings.env)))
    validate_source_env(
        f"The teacher {teacher.origin}", to_nested_settings(teacher.settings.env), settings
    )
    # On Atari the teacher keeps its sticky actions, which diversify its episodes. On the path it
    # uses the student's course and textures.
    env = teacher.settings.env
    if isinstance(settings.env, PathSettings):
        env = msgspec.structs.replace(settings.env, backend="simulator")
    view = View(request.image_size, request.grey)
    return RecordingSpec(teacher, env, view, request.frame_count)
