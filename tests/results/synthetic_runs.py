"""Run directories with given results, written in the real format without training."""

import itertools

from benchmarks import synthetic_runs

from ridgeline.runs.jsonl import append_rows
from ridgeline.runs.records import Attempt
from ridgeline.runs.run import read_run

HOST = "secret-host"
_run_counter = itertools.count()


def make_run(
    root,
    score=None,
    settings=None,
    *,
    seed=0,
    state="finished",
    study="study",
    variant="",
    code="aaaa",
    dataset="",
    evaluation_episodes=None,
    episodes=(),
    metrics=(),
    message="",
    name=None,
):
    """Make a run evaluated on `evaluation_episodes`, or else on one episode of `score`."""
    all_settings = {"seed": seed, "steps": 100_000} | (settings or {})
    status = {"state": state, "host": HOST, "step": all_settings["steps"], "message": message}
    name = name or f"run-{next(_run_counter):05}"
    directory = synthetic_runs.make_run(
        root, name, all_settings, study=study, variant=variant, rows=metrics, result=score, **status
    )
    if state != "queued":
        append_rows(directory.attempts_file, [Attempt(1000.0, 0, HOST, "cpu", code, {}, dataset)])
    append_rows(directory.episodes_file, episodes)
    if evaluation_episodes:
        synthetic_runs.add_evaluation(directory, evaluation_episodes)
    return read_run(directory.path)


def make_atari_run(root, method, game, score, settings=None, **fields):
    atari = {"env.kind": "atari", "env.game": game, "agent.kind": "twm"}
    return make_run(root, score, atari | (settings or {}), variant=method, **fields)


def make_fall_episode(x, z, step=0, **fields):
    return synthetic_runs.make_fall_row(step, x, z) | fields


make_goal_episode = synthetic_runs.make_goal_row
