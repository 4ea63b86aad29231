"""Which runs are pooled, which evaluation is the result, and which commands refuse."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from integrity.project import SETTINGS, launch_run, read_scores, write_project
from ridgeline import api
from ridgeline.errors import InputError
from ridgeline.runs.checkpoints import WEIGHTS_FILE, list_checkpoint_paths, require_latest_weights
from ridgeline.runs.run import read_run
from ridgeline.scheduler import deletion, run_control

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "runs" / "format-1"
DQN_SETTINGS = {key: value for key, value in SETTINGS.items() if not key.startswith("agent.")} | {
    "agent.envs": 2,
    "agent.width": 16,
    "agent.replay": 1000,
    "agent.prefill": 1000,
}


@pytest.fixture(autouse=True)
def create_project(root):
    write_project(".", 1)


@pytest.fixture
def train(forks):
    return lambda run, *arguments: forks.execute_worker(run.directory.path, *arguments)


def extend_run(run, steps):
    return run_control.resume_runs([read_run(run.directory.path)], {"steps": steps}).runs[0]


def list_counts(runs):
    return [row["n"] for row in api.results(runs)]


def test_seeds_added_later_get_the_same_worker_count(forks, monkeypatch):
    monkeypatch.setattr("ridgeline.scheduler.resource_estimates.count_usable_cores", lambda: 2)
    api.launch("a3c")
    assert [run.flat["agent.workers"] for run in api.launch("a3c", seeds="0-2")] == [2, 2, 2]


def test_worker_counts_are_different_rows(forks):
    runs = api.launch("a3c", changes={"sweep.agent.workers": [1, 2]})
    assert [row["agent.workers"] for row in api.results(runs)] == [1, 2]


def test_initial_weights_are_pinned_and_survive_rm(train):
    source = train(launch_run(9))
    changes = {"start_from": source.id}
    early = launch_run(0, changes)
    train(extend_run(source, 64))
    late = launch_run(1, changes)
    deletion.delete_runs([read_run(source.directory.path)])
    runs = [train(run) for run in (early, late, launch_run(2, changes))]
    assert [run.metadata.initial_weights.step for run in runs] == [32, 64, 64]
    assert list_counts(runs) == [1, 2]


def test_an_extended_a3c_run_is_not_pooled_with_a_straight_one(train):
    extended = train(extend_run(train(launch_run(0)), 64))
    rows = api.results([extended, train(launch_run(1, {"steps": 64}))])
    actual = [(row["steps"], row["extended_from"] or None, row["n"]) for row in rows]
    assert actual == [(32, None, 1), (64, "32", 1), (64, None, 1)]


def test_an_extended_dqn_run_is_pooled_with_a_straight_one(train):
    (short,) = api.launch("dqn", changes=DQN_SETTINGS)
    (straight,) = api.launch("dqn", changes=DQN_SETTINGS | {"steps": 64}, seeds=[1])
    assert list_counts([train(extend_run(train(short), 64)), train(straight)]) == [1, 2]


def test_a_stopped_or_failed_extension_keeps_its_result_everywhere(ridgeline, train):
    runs = [train(launch_run(seed)) for seed in range(3)]
    run_control.stop_runs([extend_run(runs[0], 10**7)])
    write_project(".", "float('nan')")
    run_control.resume_runs([runs[1]], {"steps": 64}, latest_code=True)
    assert train(runs[1]).state == "failed"
    assert "Kept" in ridgeline("rm", "state=failed", "--yes").stderr
    ridgeline("export", "--results", "exported")
    for directory in ("runs", "exported"):
        rows = api.results(api.find(runs=directory))
        assert [(row["n"], row["score"]) for row in rows if row["steps"] == 32] == [(3, 1)]
    table = ridgeline("compare", "--format", "md").stdout
    assert "| 1.00 ± 0.00 | 3 |" in table and "Distinct: 2 of 10" in table


def test_a_cancelled_extension_restores_the_settings_of_the_result(train):
    runs = [train(launch_run(seed)) for seed in (0, 1)]
    run_control.stop_runs(run_control.resume_runs(runs[:1], {"steps": 64, "eval.episodes": 1}).runs)
    assert train(extend_run(runs[0], 32)).results == runs[0].results
    assert list_counts(runs) == [2]


@pytest.mark.parametrize("damage", ["truncate", "delete"])
def test_an_older_checkpoint_is_never_evaluated_instead(train, damage):
    run = train(launch_run(), signal.SIGTERM)
    run = train(extend_run(run, 32), signal.SIGTERM)
    newest, _ = list_checkpoint_paths(run.directory)
    shutil.rmtree(newest) if damage == "delete" else (newest / WEIGHTS_FILE).write_bytes(b"")
    with pytest.raises(InputError, match="damaged or missing"):
        require_latest_weights(run.directory)
    run = train(extend_run(run, 32))
    assert require_latest_weights(run.directory).manifest.step == 32


def test_a_paused_run_without_its_checkpoints_is_refused(ridgeline, root, train):
    shutil.copytree(FIXTURE_DIRECTORY / "a3c-paused", root / "format-1")
    for path in (train(launch_run(), signal.SIGTERM).directory.path, root / "format-1"):
        shutil.rmtree(path / "checkpoints")
        metrics = (path / "metrics.jsonl").read_bytes()
        assert "are missing" in ridgeline("resume", path.name, status=2).stderr
        assert (path / "metrics.jsonl").read_bytes() == metrics


def test_unreadable_runs_are_not_failed_runs(ridgeline, root):
    for name, file, text in (("stray", "settings.toml", "?"), ("new", "run.json", '{"format":99}')):
        shutil.copytree(FIXTURE_DIRECTORY / "a3c-finished", root / name)
        (root / name / file).write_text(text)
    ridgeline("rm", "state=failed", "--yes", status=2)
    listed = json.loads(ridgeline("ls", "state=unreadable", "--json").stdout)
    assert sorted(run["id"] for run in listed) == ["new", "stray"]


def test_a_nan_reward_fails_a_dqn_run_that_a_fix_resumes(train):
    write_project(".", "float('nan')")
    run = train(*api.launch("dqn", changes=DQN_SETTINGS))
    assert run.state == "failed" and "NaN" in run.message
    write_project(".", 1)
    run_control.resume_runs([run], latest_code=True)
    assert (train(run).result.score, read_scores(run)) == (1, [1])


def test_a_format_1_run_with_nan_scores_is_readable(ridgeline, root):
    path = shutil.copytree(FIXTURE_DIRECTORY / "dqn-finished", root / "dqn")
    status = json.loads((path / "status.json").read_text())
    (path / "status.json").write_text(json.dumps(status | {"score": None, "curve": [1.0, None]}))
    evaluation = json.loads((path / "evaluations.jsonl").read_text())
    (path / "evaluations.jsonl").write_text(json.dumps(evaluation | {"score": None}) + "\n")
    assert "finished" in ridgeline("show", "dqn").stdout
    assert [(run.state, run.result) for run in api.find()] == [("finished", None)]
