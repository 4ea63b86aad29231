"""Loading a run's agent, playing evaluation episodes and storing their results."""

import contextlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from ridgeline.agents.base import Agent, Context, Decision, Policy, Work
from ridgeline.agents.common.frame_stack import Senses
from ridgeline.agents.common.policy_runner import PolicyRunner
from ridgeline.agents.factory import load_agent_weights, make_agent
from ridgeline.common.atomic_io import write_atomically
from ridgeline.common.published_scores import compute_human_normalized_score
from ridgeline.envs.base import Envs, Episode, Indices, Outcome
from ridgeline.envs.factory import make_envs
from ridgeline.envs.gym import close_training_instances
from ridgeline.errors import InputError
from ridgeline.runs.checkpoints import WEIGHTS_FILE, require_latest_weights
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.jsonl import append_rows, encode_rows
from ridgeline.runs.records import Evaluation
from ridgeline.runs.run import read_run
from ridgeline.settings.environments import AtariSettings, GymSettings, PathSettings
from ridgeline.settings.keys import (
    FlatSettings,
    is_execution_setting,
    to_flat_settings,
    to_nested_settings,
)
from ridgeline.settings.schema import Settings
from ridgeline.training.metric_logger import extract_episode_metrics
from ridgeline.training.runtime import configure_torch_process, select_device


class LoadedAgent(NamedTuple):
    settings: Settings
    agent: Agent
    step: int


def load_agent(
    directory: RunDirectory, changes: FlatSettings | None = None, device: str = "cpu"
) -> LoadedAgent:
    """The agent of the newest checkpoint, with `changes` to the run's settings."""
    settings = read_run(directory.path).parse_settings(changes)
    agent = make_agent(settings, Context(device=torch.device(device)))
    return LoadedAgent(settings, agent, load_latest_weights(agent, directory))


def load_latest_weights(agent: Agent, directory: RunDirectory) -> int:
    """Load a run's latest weights into `agent`, and return their step."""
    checkpoint = require_latest_weights(directory)
    load_weights(agent, (checkpoint.path / WEIGHTS_FILE).read_bytes(), directory.id)
    return checkpoint.manifest.step


def load_weights(agent: Agent, data: bytes, run_id: str) -> None:
    """`data` is the safetensors file of the run `run_id`."""
    try:
        load_agent_weights(agent, safetensors.torch.load(data))
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"The weights of {run_id} do not fit this agent and environment. "
            "Use the same kind and size of agent, with the same observations and actions."
        ) from error


_EVALUATION_SEED_STREAM = 0x7E57
"""Separates the random streams of evaluation from those of training, which share the seed."""
_WORK_UNITS = 1_000_000


class EvaluationStep(NamedTuple):
    """One step of evaluation. Episodes that it ended still have their final observation."""

    senses: Senses
    env_indices: Indices
    decision: Decision
    """During action repeat, the decision that the action came from."""
    actions: NDArray[Any]
    outcome: Outcome
    work: Work
    """The completed fraction of the evaluation, by episodes or by steps, whichever is larger."""


def play_episodes(
    agent: Policy,
    settings: Settings,
    episode_count: int,
    *,
    env_count: int | None = None,
    max_steps: int = 0,
) -> Generator[EvaluationStep, None, None]:
    """Play `episode_count` episodes under the evaluation protocol, sampling from the policy.

    Each environment plays a fixed number of them, so short episodes are not favoured. With a
    positive `max_steps`, no episode starts once another round of episodes of the mean length would
    exceed it. An episode that has started is always completed.
    """
    rng = np.random.default_rng([settings.seed, _EVALUATION_SEED_STREAM])
    count = min(episode_count, env_count or _get_default_env_count(settings))
    envs = _make_evaluation_envs(settings, count, int(rng.integers(2**31)), max_steps)
    step_limits = (max_steps, episode_count * (envs.time_limit or 0))
    step_bound = min(filter(None, step_limits), default=math.inf)
    step_count = completed_count = completed_steps = 0
    with contextlib.closing(envs):
        senses = Senses(envs, agent.sight)
        remaining_episodes = np.bincount(np.arange(episode_count) % envs.count)
        runner = PolicyRunner(agent, senses, rng)
        while len(env_indices := np.flatnonzero(remaining_episodes)):
            decision, actions, outcome = runner.step(env_indices)
            step_count += len(env_indices)
            completed_count += len(outcome.episodes)
            completed_steps += sum(episode["length"] for episode in outcome.episodes.values())
            fraction = min(1, max(completed_count / episode_count, step_count / step_bound))
            work = Work(round(fraction * _WORK_UNITS), _WORK_UNITS)
            yield EvaluationStep(senses, env_indices, decision, actions, outcome, work)
            for index in outcome.episodes:
                round_steps = envs.count * completed_steps / completed_count
                is_over_limit = 0 < max_steps < step_count + round_steps
                remaining_episodes[index] = 0 if is_over_limit else remaining_episodes[index] - 1
            senses.restart(env_indices[outcome.ended & (remaining_episodes[env_indices] > 0)])


def _get_default_env_count(settings: Settings) -> int:
    if isinstance(settings.env, GymSettings):
        return min(10, settings.agent.env_count)
    # An emulator is slow to create, unlike an environment on the path.
    return 64 if isinstance(settings.env, PathSettings) else 10


def _make_evaluation_envs(settings: Settings, count: int, seed: int, max_steps: int) -> Envs:
    """Gymnasium instances replace training instances, since each may hold a port or a licence."""
    if not isinstance(settings.env, GymSettings):
        return make_envs(settings.env, count, seed, training=False, eval_noops=settings.eval.noops)
    close_training_instances(1)
    envs = make_envs(settings.env, count, seed, training=False)  # it opens only one instance
    if max_steps and envs.time_limit:  # the first episodes start unconditionally
        envs.count = min(count, max(1, max_steps // envs.time_limit))
    close_training_instances(envs.count - 1)
    return envs


class EpisodeCollector:
    """Collects the episodes that end during `play_episodes`, and counts the distinct ones."""

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self._checksums: dict[int, int] = defaultdict(int)
        """Of each environment's observations and actions in its current episode."""
        self._fingerprints: set[tuple[int, float, int]] = set()

    @property
    def distinct_count(self) -> int:
        return len(self._fingerprints)

    def compute_means(self) -> dict[str, float]:
        """By metric name. An episode that did not report `is_success` counts as a failure."""
        rows = [extract_episode_metrics(episode) for episode in self.episodes]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: fmean(row.get(name, 0) for row in rows) for name in names}

    def add_step(self, evaluation_step: EvaluationStep) -> None:
        observations = evaluation_step.senses.stacks
        for row, index in enumerate(evaluation_step.env_indices.tolist()):
            data = observations[index, -1].tobytes() + evaluation_step.actions[row].tobytes()
            self._checksums[index] = zlib_ng.crc32(data, self._checksums[index])
        for index, episode in evaluation_step.outcome.episodes.items():
            score = extract_episode_metrics(episode)["score"]
            self._fingerprints.add((self._checksums.pop(index), score, episode["length"]))
            self.episodes.append(episode)


def store_evaluation(
    directory: RunDirectory,
    settings: Settings,
    step: int,
    collector: EpisodeCollector,
    **fields: Any,
) -> Evaluation:
    """Add an evaluation with further `fields` to a run. Hold the run's lock to call it."""
    episodes, means = collector.episodes, collector.compute_means()
    nested_settings, env = to_nested_settings(settings), settings.env
    evaluation = Evaluation(
        step=step,
        time=time.time(),
        episodes=len(episodes),
        score=means["score"],
        file=f"{step}-{os.urandom(4).hex()}.jsonl",
        settings={key: nested_settings[key] for key in ("seed", "env", "eval")},
        distinct_episodes=collector.distinct_count,
        progress=means.get("progress"),
        goal_rate=means.get("goal_rate"),
        success_rate=means.get("success_rate"),
        normalised=compute_human_normalized_score(env.game, means["score"])
        if isinstance(env, AtariSettings)
        else None,
        **fields,
    )
    directory.evaluations_directory.mkdir(exist_ok=True)
    write_atomically(
        directory.get_evaluation_episodes_file(evaluation),
        encode_rows({"step": step} | e for e in episodes),
    )
    append_rows(directory.evaluations_file, [evaluation])
    return evaluation


def evaluate_run(path: str, changes: FlatSettings, name: str, source: str) -> Iterator[Any]:
    """In a subprocess: yields the completed percentage, then None, then the evaluation.

    An empty `name` takes the next free `eval-N`. `source` is the hash of the user's source.
    """
    configure_torch_process()
    directory = RunDirectory(Path(path))
    device = changes.get("device", "auto").replace("auto", "cpu")
    settings, agent, step = load_agent(directory, changes, str(select_device(device)))
    collector, percentage, limits = EpisodeCollector(), 0, settings.eval
    for evaluation_step in play_episodes(
        agent, settings, limits.episodes, max_steps=limits.max_steps
    ):
        collector.add_step(evaluation_step)
        if (current := 100 * evaluation_step.work.done // _WORK_UNITS) > percentage:
            yield (percentage := current)
    yield None
    run_values = to_flat_settings(read_run(directory.path).parse_settings())
    differences = {
        key: value
        for key, value in to_flat_settings(settings).items()
        if key.startswith(("env.", "eval.noops"))
        and run_values.get(key) != value
        and not is_execution_setting(key)
    }
    with directory.lock():
        name = read_run(directory.path).choose_evaluation_name(name)
        evaluation = store_evaluation(
            directory, settings, step, collector, changes=differences, name=name, source=source
        )
    yield evaluation
