"""Run directories with synthetic data in the real format, for benchmarks and tests."""

import math
import random
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import tomli_w

from ridgeline.common import published_scores
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.jsonl import append_rows, encode_rows
from ridgeline.runs.lease import get_owner_fields
from ridgeline.runs.records import (
    FINAL_EVALUATION,
    RUN_FORMAT_VERSION,
    Evaluation,
    RunMetadata,
    RunStatus,
)
from ridgeline.settings.keys import FlatSettings, to_nested_settings
from ridgeline.settings.validation import validate_nested_settings

STEPS_PER_ROW = 2000
OTHER_METRICS = ("advantage", "entropy", "policy_loss", "value_loss", "length", "goal_rate")


def make_metric_row(number: int, rng: random.Random, **overrides: float) -> dict[str, float]:
    """Row `number` of A3C's metrics. The score rises over the first few hundred rows."""
    score = 3 - 4 * math.exp(-number / 100) + rng.gauss(0, 0.1)
    row = {"step": number * STEPS_PER_ROW, "time": 1.7e9 + number, "score": round(score, 5)}
    return row | {name: round(rng.random(), 5) for name in OTHER_METRICS} | overrides


def make_goal_row(step: int = 0) -> dict[str, Any]:
    row = {"step": step, "score": 3.5, "length": 70}
    return row | {"outcome": "goal", "progress": 100, "x": 0.5, "z": 15.0}


def make_fall_row(step: int, x: float, z: float) -> dict[str, Any]:
    return make_goal_row(step) | {"score": -0.5, "outcome": "fall", "progress": 20, "x": x, "z": z}


def make_run(
    root: Path,
    name: str,
    settings: FlatSettings | None = None,
    *,
    study: str = "study",
    variant: str = "",
    rows: Iterable[dict[str, float]] = (),
    result: float | None = None,
    pid: int | None = None,
    **status: Any,
) -> RunDirectory:
    """A finished run, or a running one whose worker is the process `pid`."""
    directory = RunDirectory(root / name)
    directory.path.mkdir(parents=True)
    stored_settings = to_nested_settings(validate_nested_settings({}, name, settings))
    directory.settings_file.write_text(tomli_w.dumps(stored_settings), encoding="utf-8")
    append_rows(directory.metrics_file, rows)
    if result is not None:
        add_evaluation(
            directory, [{"step": stored_settings["steps"], "score": result, "length": 9}]
        )
    default_status = (
        {"state": "running", **get_owner_fields(directory, pid)} if pid else {"state": "finished"}
    )
    directory.status_file.write_bytes(msgspec.json.encode(RunStatus(**default_status | status)))
    directory.metadata_file.write_bytes(
        msgspec.json.encode(RunMetadata(RUN_FORMAT_VERSION, time.time(), (study,), variant))
    )
    return directory


def add_evaluation(directory: RunDirectory, episodes: Sequence[dict[str, Any]]) -> None:
    stored_settings, score, measures = (
        directory.read_settings(),
        fmean(e["score"] for e in episodes),
        {},
    )
    if "outcome" in episodes[0]:
        measures["progress"] = fmean(episode["progress"] for episode in episodes)
        measures["goal_rate"] = fmean(episode["outcome"] == "goal" for episode in episodes)
    if game := stored_settings["env"].get("game"):
        measures["normalised"] = published_scores.compute_human_normalized_score(game, score)
    evaluation_settings = {key: stored_settings[key] for key in ("seed", "env", "eval")}
    evaluation = Evaluation(
        stored_settings["steps"],
        time.time(),
        len(episodes),
        score,
        "1.jsonl",
        evaluation_settings,
        name=FINAL_EVALUATION,
        **measures,
    )
    directory.evaluations_directory.mkdir(exist_ok=True)
    directory.get_evaluation_episodes_file(evaluation).write_bytes(encode_rows(episodes))
    append_rows(directory.evaluations_file, [evaluation])
