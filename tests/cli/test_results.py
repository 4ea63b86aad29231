import json
import os

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from results.synthetic_runs import make_fall_episode, make_goal_episode, make_run
from ridgeline.runs.jsonl import append_rows


@pytest.fixture
def study(root):
    return [
        make_run(
            root,
            settings={"env.pitch": pitch},
            seed=seed,
            evaluation_episodes=[make_goal_episode()] * goal_count
            + [make_fall_episode(0.5, 6.4)] * (10 - goal_count),
            episodes=[make_fall_episode(1.4, 0.5, 10), make_goal_episode(90_000)],
            metrics=[{"step": s, "time": 1000 + s, "score": s / 100 + seed} for s in (10, 20, 30)],
        )
        for pitch, goal_counts in ((0.0, (0, 1)), (-45.0, (9, 10)))
        for seed, goal_count in enumerate(goal_counts)
    ]


def test_compare_prints_results_and_reports_an_unreadable_run(ridgeline, root, study):
    make_run(root, 1, seed=7, name="broken").directory.status_file.write_text("{")
    process = ridgeline("compare", env=os.environ | {"LC_ALL": "C"})
    assert process.stdout.isascii()
    assert "0.950 +- 0.071 *" in process.stdout
    assert "broken" in process.stdout
    assert "Cannot read status.json of broken" in process.stderr
    (table,) = json.loads(ridgeline("compare", "pitch=0", "--format", "JSON").stdout)
    assert table["groups"][0]["goal_rate"]["values"] == [0, 0.1]


def test_compare_draws_curves_and_the_settings_that_differ(ridgeline, study):
    assert "pitch=-45 0.80 n=2" in ridgeline("compare", "--curve", "score").stdout
    differing = json.loads(ridgeline("compare", "--diff", "--json").stdout)
    assert differing == {"env.pitch": {"pitch=0": "0", "pitch=-45": "-45"}}


def test_falls_shows_evaluation_episodes_unless_training_is_requested(ridgeline, study):
    text = ridgeline("falls").stdout
    assert "19 of 20 fell" in text
    assert "100% at corners" in text
    zero_pitch, _ = json.loads(ridgeline("falls", "--until", "50k", "--json").stdout)
    assert (zero_pitch["episodes"], zero_pitch["stretches"]["straight 1"]) == (2, 2)


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["compare", "--curve", "scor"], "Did you mean 'score'?"),
        (["compare", "--measure", "goals"], "goal_rate"),
        (["compare", "--runs", "nowhere"], "ridgeline run demo"),
        (["falls", "--test", "--last", "5"], "Drop --test"),
        (["falls", "--last", "100.000"], "100000 or 100"),
        (["compare", "--smooth", "0k"], "at least 1"),
        (["export"], "--tensorboard DIR"),
    ],
)
def test_bad_input_names_its_fix(ridgeline, study, arguments, fix):
    assert fix in ridgeline(*arguments, status=2).stderr


def test_tensorboard_loads_what_export_writes(ridgeline, tmp_path, study):
    phase = {"phase": "cloning", "done": 4, "total": 9, "step": 0, "time": 1001, "loss": 2}
    append_rows(study[3].directory.phases_file, [phase])
    for selectors in (["pitch=-45"], []):  # the second replaces the first, under other labels
        ridgeline("export", *selectors, "--tensorboard", "events")
    assert len(list(tmp_path.glob("events/*/*/events.out.*"))) == 4
    (directory,) = tmp_path.glob("events/study/pitch=-45,seed=1,*")
    events = EventAccumulator(str(directory)).Reload()
    scalars = {
        tag: [(event.step, round(event.value, 5)) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }
    assert scalars["score"] == [(10, 1.1), (20, 1.2), (30, 1.3)]
    assert scalars["test/goal_rate"] == [(100_000, 1)]
    assert scalars["cloning/loss"] == [(4, 2)]


def test_a_report_imports_a_users_module_only_with_play(ridgeline, root, tmp_path):
    (tmp_path / "theirs.py").write_text("open('imported', 'w')\nraise SystemExit")
    run = make_run(root, 1, {"env.kind": "gym", "env.id": "theirs:Maze-v0"})
    (run.directory.checkpoints_directory / "000001").mkdir(parents=True)
    assert "ridgeline trust theirs" in ridgeline("watch", run.id, status=2).stderr
    ridgeline("trust", "theirs")
    assert "have no video" in ridgeline("report", "--out", "out").stderr
    assert not (tmp_path / "imported").exists()
    assert "No video of" in ridgeline("report", "--out", "out", "--play").stderr
    assert (tmp_path / "imported").exists()


def test_export_never_overwrites_the_runs_themselves(ridgeline, root, study):
    before = study[0].directory.status_file.read_bytes()
    assert "already exists" in ridgeline("export", "--results", root, status=2).stderr
    assert study[0].directory.status_file.read_bytes() == before
