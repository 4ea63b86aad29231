"""Runs, a dataset and a teacher file in format 1, which every later release must open.

Never regenerate or edit them. Release 0.1.0 wrote `a3c-5661b9` (pruned), `a3c-whole` and
`twm-tiny-path-5c9f0b`. Release 0.2.1 wrote the others:

- `*-finished` and `*-paused` are seeds 0 and 1 of one experiment. `a3c-finished` is pruned.
- `a3c-extended` finished at step 400, was evaluated again with `eval --episodes 1`, and was then
  extended to step 800.
- `a3c-start-from` started from the weights of `a3c-extended`, at a path that no longer exists.
- `datasets/` holds what the `twm-bc-pca` runs recorded, under the name that they look up.
- `teacher.safetensors` is the output of `data teacher dqn-finished`.
- `expected/STUDY.md` is the output of `compare --runs results/STUDY --format md`.

Host names, process identities, inode numbers and absolute paths were replaced by placeholders.
"""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

from ridgeline.results.groups import group_runs
from ridgeline.runs.run import read_run
from ridgeline.runs.selectors import find_run
from ridgeline.scheduler.submission import create_runs, preview_launch
from ridgeline.settings.keys import flatten_settings
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs

FIXTURE_DIRECTORY = Path(__file__).with_name("format-1")
RESULTS_DIRECTORY = Path(__file__).parents[2] / "results"
DATASET_NAME = "path-600-ffe94fb3"
DATASET_HASH = "d2a24f14381fc92a"
TWM_RUN = "twm-tiny-path-5c9f0b"


@pytest.fixture(autouse=True)
def copy_fixtures(root):
    for metadata_file in FIXTURE_DIRECTORY.glob("*/run.json"):
        shutil.copytree(metadata_file.parent, root / metadata_file.parent.name)
    shutil.copytree(FIXTURE_DIRECTORY / "datasets", os.environ["RIDGELINE_DATA"])


def read_files(*directories):
    paths = [path for directory in directories for path in Path(directory).rglob("*")]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def list_runs(ridgeline, *selectors):
    return {run["id"]: run for run in json.loads(ridgeline("ls", *selectors, "--json").stdout)}


def assert_continued(run, resumed_step, final_step):
    """Check that `run` finished at `final_step`, and only appended to the fixture's history."""
    run_directory, stored_directory = Path(run["path"]), FIXTURE_DIRECTORY / run["id"]
    assert (run["state"], run["step"]) == ("finished", final_step)
    assert run["result"]["step"] == final_step
    assert read_rows(run_directory / "attempts.jsonl")[-1]["step"] == resumed_step

    for stored_file in stored_directory.rglob("*.jsonl"):
        stored_rows = read_rows(stored_file)
        rows = read_rows(run_directory / stored_file.relative_to(stored_directory))
        assert len(rows) >= len(stored_rows), stored_file
        for stored_row, row in zip(stored_rows, rows, strict=False):
            assert stored_row.items() <= row.items(), stored_file

    stored_metrics = read_rows(stored_directory / "metrics.jsonl")
    metrics = read_rows(run_directory / "metrics.jsonl")
    metric_steps = [row["step"] for row in metrics]
    assert metric_steps == sorted(set(metric_steps))
    assert metric_steps[-1] == final_step
    assert metrics[-1]["updates"] > stored_metrics[-1]["updates"]
    episode_steps = [row["step"] for row in read_rows(run_directory / "episodes.jsonl")]
    assert episode_steps == sorted(episode_steps)
    assert len(episode_steps) == metrics[-1]["episodes"]
    # Pretraining and cloning are not repeated.
    assert read_rows(run_directory / "phases.jsonl") == read_rows(stored_directory / "phases.jsonl")


def test_viewing_reports_the_stored_values_and_changes_no_file(root, ridgeline):
    files_before = read_files(root, os.environ["RIDGELINE_DATA"])

    runs = list_runs(ridgeline)
    assert {run_id: (run["study"], run["state"], run["step"]) for run_id, run in runs.items()} == {
        "a3c-5661b9": ("a3c", "finished", 640),
        "a3c-whole": ("a3c", "finished", 640),
        TWM_RUN: ("twm+tiny+path", "finished", 120),
        "a3c-finished": ("a3c", "finished", 1200),
        "a3c-paused": ("a3c", "paused", 960),
        "a3c-extended": ("a3c", "finished", 800),
        "a3c-start-from": ("a3c", "finished", 400),
        "dqn-finished": ("dqn", "finished", 900),
        "dqn-paused": ("dqn", "paused", 544),
        "twm-bc-pca-finished": ("twm-bc-pca+tiny+path", "finished", 200),
        "twm-bc-pca-paused": ("twm-bc-pca+tiny+path", "paused", 148),
    }
    results = {run_id: run["result"] for run_id, run in runs.items() if run["result"]}
    assert {
        run_id: (item["episodes"], round(item["score"], 2)) for run_id, item in results.items()
    } == {
        "a3c-5661b9": (2, 20.5),
        "a3c-whole": (2, 20.5),
        TWM_RUN: (2, -0.9),
        "a3c-finished": (3, 38.33),
        "a3c-extended": (3, 33),
        "a3c-start-from": (3, 37.67),
        "dqn-finished": (3, 60),
        "twm-bc-pca-finished": (3, -0.67),
    }
    for run_id in (TWM_RUN, "a3c-extended", "a3c-start-from", "twm-bc-pca-paused"):
        assert "Attempts" in ridgeline("show", run_id).stdout
    assert ridgeline("compare", "--format", "md").stdout.count("1/2, 1 paused") == 3
    assert ridgeline("falls", TWM_RUN).stdout
    metrics = json.loads(ridgeline("metrics", "a3c-5661b9", "--format", "json").stdout)
    assert metrics[-1]["step"] == 640
    dataset = json.loads(ridgeline("data", "info", DATASET_NAME, "--json").stdout)
    assert (dataset["frames"], dataset["episodes"], dataset["hash"]) == (600, 12, DATASET_HASH)

    assert read_files(root, os.environ["RIDGELINE_DATA"]) == files_before


def test_a_pruned_run_evaluates(ridgeline):
    assert json.loads(ridgeline("eval", "a3c-5661b9", "--json").stdout)["step"] == 640


def test_paused_runs_resume_finish_and_join_their_groups(ridgeline):
    ridgeline("resume", "state=paused")
    ridgeline("wait")

    runs = list_runs(ridgeline)
    assert_continued(runs["a3c-paused"], 960, 1200)
    assert_continued(runs["dqn-paused"], 544, 900)
    assert_continued(runs["twm-bc-pca-paused"], 148, 200)
    datasets = json.loads(ridgeline("data", "ls", "--json").stdout)
    assert [dataset["name"] for dataset in datasets] == [DATASET_NAME]
    table = ridgeline("compare", "*-paused", "*-finished", "--format", "csv").stdout
    assert [row["n"] for row in csv.DictReader(table.splitlines()) if row["n"]] == ["2"] * 3


def test_finished_runs_extend_from_their_checkpoints(ridgeline):
    stored_steps = {"a3c-whole": 640, "a3c-extended": 800, "a3c-start-from": 400}
    ridgeline("resume", *stored_steps, "--set", "steps=960")
    ridgeline("resume", TWM_RUN, "--set", "steps=140")
    ridgeline("wait")

    runs = list_runs(ridgeline)
    for run_id, stored_step in stored_steps.items():
        assert_continued(runs[run_id], stored_step, 960)
    assert_continued(runs[TWM_RUN], 120, 140)
    evaluations = read_rows(Path(runs["a3c-extended"]["path"]) / "evaluations.jsonl")
    assert [row["step"] for row in evaluations] == [400, 400, 800, 960]


def test_a_teacher_file_records_a_dataset(ridgeline):
    teacher_file = FIXTURE_DIRECTORY / "teacher.safetensors"
    output = ridgeline("data", "record", teacher_file, "--frames", 50, "--name", "new", "--json")
    dataset = json.loads(output.stdout)
    assert dataset["frames"] == 50
    metadata_file = Path(os.environ["RIDGELINE_DATA"], "new", "dataset.json")
    provenance = json.loads(metadata_file.read_text())["provenance"]
    assert (provenance["env"]["game"], provenance["player_score"]) == ("MsPacman", 66.1)


@pytest.mark.parametrize("study", ["semantic-exploration", "viewing-direction"])
def test_committed_results_give_the_released_tables(ridgeline, study):
    tables = ridgeline("compare", "--runs", RESULTS_DIRECTORY / study, "--format", "md").stdout
    assert tables == (FIXTURE_DIRECTORY / "expected" / f"{study}.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", [TWM_RUN, "a3c-whole"])
def test_newer_settings_do_not_change_experiment_identity(root, name):
    old = find_run(root, name)
    (same,) = expand_runs(PresetRegistry(old.directory.settings_file), [])
    assert [(item.action, item.run.id) for item in preview_launch(root, [same]).decisions] == [
        ("skip", old.id)
    ]

    (other_seed,) = expand_runs(PresetRegistry(old.directory.settings_file), [], {"seed": 1})
    new = read_run(create_runs(root, [other_seed])[0].path)
    assert flatten_settings(new.settings).keys() > flatten_settings(old.settings).keys()
    assert [group.runs for group in group_runs([old, new])] == [(old, new)]
