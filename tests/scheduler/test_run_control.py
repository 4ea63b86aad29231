"""Launching and controlling runs, with real processes that skip the training."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import msgspec
import pexpect
import pytest

from ridgeline.errors import InputError
from ridgeline.runs.run import list_runs, read_run
from ridgeline.scheduler import deletion, run_control
from ridgeline.scheduler.daemon import list_batch_files
from scheduler.harness import (
    EXCLUSIVE_SETTINGS,
    find_test_processes,
    get_states,
    launch_presets,
    read_worker_starts,
    reload_run,
    signal_fake_worker,
    spawn_in_terminal,
    wait_for_states,
    wait_until,
    wait_until_started,
)

pytestmark = pytest.mark.usefixtures("fake_workers")


def create_finished_runs(root, **options):
    Path("finish").touch()
    runs = wait_for_states(launch_presets(root, **options), "finished")
    Path("finish").unlink()
    return runs


def test_repeating_a_launch_does_only_what_is_missing(root, ridgeline):
    finished, paused, running = runs = launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=3)
    signal_fake_worker(finished, "finish")
    run_control.pause_runs([wait_until_started(paused)])
    wait_until_started(running)
    repeat = ("run", "a3c", "--seeds", "0-3", "--set", "device=cpu")

    dry_run = ridgeline(*repeat, "--dry-run", "--json")
    assert [run["action"] for run in json.loads(dry_run.stdout)] == [
        "skip", "continue", "leave", "start",
    ]  # fmt: skip
    assert "of disk" in dry_run.stderr
    assert get_states(list_runs(root)) == ["finished", "paused", "running"]

    ids = ridgeline(*repeat, "--detach").stdout.split()
    assert ids[:3] == [run.id for run in runs]
    Path("finish").touch()
    printed = json.loads(ridgeline("wait", "--json").stdout)
    assert [(run["id"], run["state"]) for run in printed] == [(id, "finished") for id in ids]
    assert [len(read_worker_starts(run)) for run in list_runs(root)] == [1, 2, 1, 1]
    assert reload_run(paused).settings["device"] == "cpu"
    assert [run.flat["agent.workers"] for run in list_runs(root)] == [256] * 4


@pytest.mark.parametrize("options", [{"again": True}, {"changes": {"steps": 5}}])
def test_again_or_other_settings_create_a_new_run(root, options):
    assert launch_presets(root)[0].id != launch_presets(root, **options)[0].id


def test_a_run_without_a_queue_entry_is_queued_again(root):
    _, lost = launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=2)
    list_batch_files()[0].unlink()
    assert (
        launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=2)[1].status.lease_token
        != lost.status.lease_token
    )
    Path("finish").touch()
    assert len(read_worker_starts(*wait_for_states([lost], "finished"))) == 1


def test_a_run_without_an_engine_snapshot_uses_the_installed_code_with_a_note(root, ridgeline):
    (run,) = launch_presets(root)
    ridgeline("pause", wait_until_started(run).id)
    assert "code" not in ridgeline("run", "a3c", "--dry-run").stderr
    older = msgspec.structs.replace(run.metadata, code_hash="0ld", engine_snapshot=None)
    run.directory.metadata_file.write_bytes(msgspec.json.encode(older))
    assert "code has changed" in ridgeline("resume", run.id).stderr
    assert reload_run(run).metadata == run.metadata
    signal_fake_worker(run, "finish")
    wait_for_states([run], "finished")
    run.directory.metadata_file.write_bytes(msgspec.json.encode(older))
    assert "code has changed" in ridgeline("run", "a3c").stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--seeds", "0-10000"], "limit is 10,000"),
        (["--set", "start_from=nobody"], "start_from"),
        (["twm", "--set=agent.cloning.enabled=true", "--set=agent.cloning.teacher=x"], "teacher"),
        (["--detach", "--console"], "cannot be combined"),
        (["--set", "slurm.partition=main\ntouch x"], "slurm.partition"),
    ],
)
def test_an_invalid_launch_creates_nothing(root, ridgeline, arguments, cause):
    assert cause in ridgeline("run", "a3c", *arguments, status=2).stderr
    assert not root.exists()


def test_start_from_resolves_to_the_directory_of_a_run_with_a_checkpoint(root):
    (source,) = create_finished_runs(root)
    with pytest.raises(InputError, match="no checkpoint"):
        launch_presets(root, changes={"start_from": "a3c"})
    fixture = Path(__file__).parents[1] / "runs/format-1" / "a3c-whole"
    shutil.copytree(fixture / "checkpoints", source.directory.checkpoints_directory)
    (run,) = launch_presets(root, changes={"start_from": source.id[:-1]})
    assert run.settings["start_from"] == str(source.directory.path)


def test_slurm_launch_requires_sbatch(root, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(InputError, match="sbatch"):
        launch_presets(root, slurm=True)
    assert not root.exists()


def test_ctrl_c_pauses_and_closing_the_terminal_does_not(root):
    command = ("run", "a3c", "--seeds", "0-1", "--set", "agent.workers=256")
    terminal = spawn_in_terminal(*command)
    terminal.expect(r"seed=0 .*running.*0/400k")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 130
    runs = list_runs(root)
    assert get_states(runs) == ["paused", "paused"]
    assert not read_worker_starts(runs[1])

    terminal = spawn_in_terminal(*command)
    terminal.expect(r"seed=0 .*running")
    os.killpg(terminal.pid, signal.SIGHUP)
    terminal.close()
    assert terminal.signalstatus == signal.SIGHUP
    Path("finish").touch()
    wait_for_states(runs, "finished")


def test_pause_stop_and_resume(root, ridgeline):
    runs = launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=2)
    wait_until_started(runs[0])
    ridgeline("stop", "a3c")
    assert get_states(runs) == ["stopped", "stopped"]
    assert "Already stopped" in ridgeline("pause", "a3c").stderr
    ridgeline("resume", "a3c", "seed=1", "--set", "steps=1e6")
    assert wait_until_started(runs[1]).steps == 1_000_000
    assert "Pause it" in ridgeline("resume", runs[1].id, "--set", "steps=2e6", status=2).stderr


def test_a_resume_immediately_after_a_pause_is_not_lost(root):
    (run,) = launch_presets(root)
    run_control.resume_runs(run_control.pause_runs([wait_until_started(run)]).runs)
    wait_until(lambda: len(read_worker_starts(run)) == 2)
    assert reload_run(run).state == "running"


@pytest.mark.parametrize(
    "changes", [{"agent.lr": 0.1}, {"seed": 5}, {"env.kind": "gym"}, {"steps": 10}]
)
def test_resuming_rejects_changes_to_the_identity(root, changes):
    (run,) = create_finished_runs(root)
    run.directory.write_status(run.status, step=400_000)
    with pytest.raises(InputError, match=r"another experiment|steps already"):
        run_control.resume_runs([reload_run(run)], changes)
    assert (reload_run(run).state, reload_run(run).settings) == ("finished", run.settings)


def test_a_run_on_another_host_is_never_checked_or_signalled_by_pid(root):
    (run,) = create_finished_runs(root)
    remote_fields = {
        "state": "running",
        "host": "elsewhere",
        "pid": os.getpid(),
        "lease_token": "theirs",
    }
    status = run.directory.write_status(run.status, **remote_fields)
    assert reload_run(run).state == "running"
    run_control.pause_runs([reload_run(run)])
    assert run.directory.read_request() == "pause"
    with pytest.raises(InputError, match="is running"):
        deletion.delete_runs([reload_run(run)])

    stale_status = msgspec.structs.replace(status, time=time.time() - 3600)
    run.directory.status_file.write_bytes(msgspec.json.encode(stale_status))
    assert reload_run(run).state == "unreachable"
    with pytest.raises(InputError, match="is unreachable"):
        deletion.delete_runs([reload_run(run)])
    run_control.resume_runs([reload_run(run)])
    wait_until_started(run)


def test_a_copy_of_a_running_run_is_controlled_independently(root, tmp_path):
    run = wait_until_started(*launch_presets(root, changes={"queue.at_once": True}))
    ignored = shutil.ignore_patterns("*.part")
    copy = read_run(
        shutil.copytree(run.directory.path, tmp_path / "copies" / run.id, ignore=ignored)
    )
    assert copy.state == "killed"
    run_control.resume_runs([copy])
    run_control.stop_runs([wait_until_started(copy)])
    wait_for_states([copy], "stopped")
    assert reload_run(run).state == "running"


def test_rm_confirms_rejects_active_runs_and_does_not_follow_symlinks(root, ridgeline, tmp_path):
    first, second = create_finished_runs(root, count=2)
    (active,) = launch_presets(root, again=True)
    assert "Stop it first" in ridgeline("rm", "a3c", "--yes", status=2).stderr
    assert "--yes" in ridgeline("rm", first.id, status=2).stderr

    outside = second.directory.path.rename(tmp_path / "outside")
    second.directory.path.symlink_to(outside)
    first.directory.checkpoints_directory.symlink_to(outside)
    for answer, remaining_count in (("n", 3), ("y", 1)):
        terminal = spawn_in_terminal("rm", "state=finished")
        terminal.expect(f"(?s){first.id}.*{second.id}.*Delete 2 runs")
        terminal.sendline(answer)
        terminal.expect(pexpect.EOF)
        assert len(list_runs(root)) == remaining_count
    assert read_run(outside).state == "finished"
    ridgeline("rm", "../outside", "--yes", status=2)
    assert outside.exists()

    (root / "project").mkdir()
    (root / "project" / "settings.toml").touch()
    assert "by hand" in ridgeline("rm", "project", "--yes", status=2).stderr
    assert reload_run(active).state != "stopped"


def test_a_run_in_a_newer_format_is_rejected_with_its_id_and_format(root, ridgeline):
    (run,) = create_finished_runs(root)
    run.directory.metadata_file.write_text('{"format": 99}')
    stderr = ridgeline("resume", run.id, status=2).stderr
    assert run.id in stderr
    assert "format 99" in stderr


def test_a_pause_does_not_wait_for_a_worker_that_is_still_starting(root, ridgeline):
    Path("block").touch()
    (run,) = launch_presets(root)
    wait_until(lambda: read_worker_starts(run))
    ridgeline("pause", run.id)
    assert reload_run(run).state == "paused"


def test_stop_kills_an_unresponsive_worker(root, ridgeline, monkeypatch):
    monkeypatch.setenv("SHORT_REQUEST_TIMEOUT", "1")
    run = wait_until_started(*launch_presets(root))
    with run.directory.lock():
        os.kill(run.status.pid, signal.SIGSTOP)
    ridgeline("stop", run.id)
    assert "no heartbeat" in wait_for_states([run], "stopped")[0].message
    wait_until(lambda: not find_test_processes())


def test_eval_rejects_a_minecraft_server_that_a_run_is_using(root, ridgeline):
    (run,) = launch_presets(root, "a3c malmo")
    wait_until_started(run)
    assert f"{run.id} is using the Minecraft server" in ridgeline("eval", run.id, status=2).stderr


def test_a_table_given_to_set_is_saved_as_its_keys(ridgeline):
    ridgeline("run", "twm", "--set", "agent.replay={batch=4, Length=8}", "--save", "mine")
    (run,) = json.loads(ridgeline("run", "mine", "--dry-run", "--json").stdout)
    replay = run["settings"]["agent"]["replay"]
    assert (replay["batch"], replay["length"]) == (4, 8)
