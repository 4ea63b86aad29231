"""A run, its resumes and its evaluations execute the code of its launch."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from integrity.project import SETTINGS, format_set_options, launch_run, read_scores, write_project
from ridgeline import api
from ridgeline.common.paths import PACKAGE_DIRECTORY, get_state_directory
from ridgeline.errors import InputError
from ridgeline.runs.code_snapshot import get_process_options
from ridgeline.runs.run import read_run
from ridgeline.scheduler import run_control

READ_DATA = 'PRICE = int(open("price.txt").read()) * {factor}\n'


def test_every_process_of_a_queued_run_executes_the_launched_code(ridgeline, forks, monkeypatch):
    """`forks` keeps the launch queued. The first real command starts the real dispatcher."""
    write_project(".", 1)
    run = launch_run(changes={"agent.workers": 2, "steps": 640})
    # Any process that imports the current file fails.
    Path("prices.py").write_text("open(__file__ + '.imported', 'w')\nraise SystemExit('edited')\n")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    (finished,) = json.loads(ridgeline("wait", run.id, "--json").stdout)
    assert (finished["result"]["score"], read_scores(run)) == (1, [1])

    evaluation = json.loads(ridgeline("eval", run.id, "--episodes", 1, "--json").stdout)
    assert (evaluation["score"], evaluation["name"]) == (1, "eval-2")
    assert "edited" not in ridgeline("report", run.id, "--out", "report", "--play").stderr
    assert not Path("../prices.py.imported").exists()

    write_project("..", 100)
    options = ("--latest-code", "--name", "fixed", "--set", "seed=9", "--json")
    assert json.loads(ridgeline("eval", run.id, *options).stdout)["score"] == 100
    assert json.loads(ridgeline("show", run.id, "--json").stdout)["result"] == finished["result"]
    assert "2 distinct" in ridgeline("show", run.id).stdout


def test_an_edit_starts_a_new_experiment_and_names_the_files(ridgeline, forks):
    write_project(".", 1)
    first = forks.execute_worker(launch_run().directory.path)
    write_project(".", 100)
    arguments = ("run", "a3c", *format_set_options(SETTINGS), "--seeds", "0-1", "--dry-run")
    assert f"prices.py differs from {first.id}" in ridgeline(*arguments).stderr
    runs = [first, *(forks.execute_worker(launch_run(seed).directory.path) for seed in (0, 1))]
    assert [(row["n"], row["score"]) for row in api.results(runs)] == [(1, 1), (2, 100)]


def test_an_edit_is_shown_even_if_a_setting_differs_too(forks):
    write_project(".", 1)
    first = launch_run()
    write_project(".", 100)
    rows = api.results([first, launch_run(changes={"agent.lr": 0.1})])
    assert len({row["source"] for row in rows}) == 2


def test_resuming_keeps_the_code_and_the_data_paths_until_latest_code(forks, monkeypatch):
    write_project(".", 1)
    Path("price.txt").write_text("3")
    Path("prices.py").write_text(READ_DATA.format(factor=1))
    run = forks.execute_worker(launch_run().directory.path, signal.SIGTERM)
    Path("prices.py").write_text(READ_DATA.format(factor=100))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("price.txt").write_text("5")

    assert (
        "Edits to prices.py need `resume --latest-code`" in run_control.resume_runs([run]).notes[0]
    )
    run = forks.execute_worker(run.directory.path, signal.SIGTERM)
    assert (run.step, read_scores(run)) == (16, [3])
    assert "Now another experiment" in run_control.resume_runs([run], latest_code=True).notes[0]
    run = forks.execute_worker(run.directory.path)
    assert read_scores(run) == [3, 300]
    old, _, new = (attempt.source_hash[:8] for attempt in run.directory.read_attempts())
    assert run.identity["source"] == f"{old}>{new}"


def test_relative_ridgeline_variables_survive_the_change_of_directory(forks, monkeypatch):
    write_project(".", 1)
    run = launch_run()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("RIDGELINE_DATA", "data")
    environment = get_process_options(run).make_environment()
    assert environment["RIDGELINE_DATA"] == str(Path.cwd() / "data")


def test_a_sweep_stores_its_snapshot_once_and_rm_frees_it(ridgeline, forks, root):
    write_project(".", 1)
    runs = [launch_run(seed) for seed in (0, 1)]
    assert (
        len({r.directory.get_archive_path(r.metadata.source_hash).stat().st_ino for r in runs}) == 1
    )
    run_control.stop_runs(runs)
    ridgeline("rm", "a3c", "--yes")
    assert not list(root.rglob("*.zip"))


def test_show_gives_the_git_commit_and_whether_the_tree_was_dirty(ridgeline, forks):
    def run_git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    write_project(".", 1)
    run_git("init", "-q")
    run_git("add", "shop.py")
    run_git("commit", "-qm", "Add the environment")
    untracked = launch_run(0)
    run_git("add", "prices.py")
    run_git("commit", "-qm", "Add the price")
    clean = launch_run(1)
    write_project(".", 100)
    runs = run_control.stop_runs([untracked, clean, launch_run(2)]).runs
    assert [run.metadata.git.dirty for run in runs] == [True, False, True]
    assert f"{run_git('rev-parse', 'HEAD')} (clean)" in ridgeline("show", clean.id).stdout


def test_an_edit_to_an_editable_ridgeline_does_not_reach_a_resumed_run(ridgeline, monkeypatch):
    for name in ("assets", "experiments.toml"):
        Path(name).symlink_to(PACKAGE_DIRECTORY.parents[1] / name)
    shutil.copytree(PACKAGE_DIRECTORY, "core/ridgeline")
    monkeypatch.setenv("PYTHONPATH", str(Path("core").absolute()))
    settings = SETTINGS | {"env.id": "CartPole-v1", "queue.spare_disk_gb": 1e9}
    name = ridgeline("run", "a3c", *format_set_options(settings), "--detach").stdout.strip()
    ridgeline("pause", name)
    Path("core/ridgeline/training/supervisor.py").write_text("raise SystemExit('edited engine')\n")
    stderr = ridgeline("resume", name, "--set", "queue.spare_disk_gb=0").stderr
    assert "Edits to ridgeline need `resume --latest-code`" in stderr
    ridgeline("wait", name)
    ridgeline("resume", name, "--set", "steps=64", "--latest-code")
    assert "edited engine" in ridgeline("wait", name, status=1).stdout


@pytest.fixture
def copied_run(forks, tmp_path, monkeypatch):
    """A paused run of another user, whose source this user does not have."""
    write_project("author", 1)
    monkeypatch.chdir("author")
    run = forks.execute_worker(launch_run(runs="runs").directory.path, signal.SIGTERM)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run.directory.path, tmp_path / "runs" / run.id)
    shutil.rmtree("author")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "reader"))
    return read_run(tmp_path / "runs" / run.id)


def test_a_copied_run_executes_only_while_it_is_trusted(ridgeline, forks, copied_run):
    for command in ("resume", "eval", "watch"):
        assert f"trust {copied_run.id}" in ridgeline(command, copied_run.id, status=2).stderr
    ridgeline("trust", copied_run.id)
    run_control.resume_runs([copied_run])
    assert forks.execute_worker(copied_run.directory.path).result.score == 1
    (get_state_directory() / "trusted.jsonl").write_text("")
    with pytest.raises(InputError, match="not launched before"):
        get_process_options(copied_run)


def test_trusting_a_module_trusts_only_a_snapshot_with_equal_source(ridgeline, copied_run):
    write_project(".", 100)
    ridgeline("trust", "shop")
    with pytest.raises(InputError, match="not launched before"):
        get_process_options(copied_run)
    write_project(".", 1)
    assert get_process_options(copied_run).working_directory == str(Path.cwd())


def test_a_modified_archive_is_neither_trusted_nor_executed(ridgeline, copied_run):
    write_project("modified", 100)
    path = copied_run.directory.get_archive_path(copied_run.metadata.source_hash)
    command = [sys.executable, "-m", "zipfile", "-c", path, "shop.py", "prices.py"]
    subprocess.run(command, cwd="modified", check=True)
    assert "missing or corrupt" in ridgeline("trust", copied_run.id, status=2).stderr
    assert "missing or corrupt" in ridgeline("eval", copied_run.id, status=2).stderr
