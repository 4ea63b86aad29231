"""The dispatcher and the order of the queue, with real processes that skip the training."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ridgeline.runs.run import list_runs
from ridgeline.scheduler import queue_control, run_control
from ridgeline.scheduler.daemon import ensure_dispatcher, get_queue_directory, list_batch_files
from ridgeline.scheduler.resources import GB, get_free_disk_bytes
from scheduler.harness import (
    EXCLUSIVE_SETTINGS,
    RIDGELINE,
    find_dispatchers,
    find_test_processes,
    get_states,
    kill_processes,
    launch_presets,
    read_worker_starts,
    reload_run,
    signal_fake_worker,
    wait_for_states,
    wait_until,
    wait_until_started,
)

pytestmark = pytest.mark.usefixtures("fake_workers")


def test_runs_start_in_order_and_the_dispatcher_exits_after_the_last(root):
    runs = launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=3)
    for index, run in enumerate(runs):
        wait_until_started(run)
        assert get_states(runs) == ["finished"] * index + ["running"] + ["queued"] * (2 - index)
        signal_fake_worker(run, "finish")
    wait_for_states(runs, "finished")
    wait_until(lambda: not find_test_processes())
    assert not list_batch_files()


def test_at_once_does_not_wait_for_cores(root):
    wait_for_states(
        launch_presets(root, changes=EXCLUSIVE_SETTINGS | {"queue.at_once": True}, count=3),
        "running",
    )


def test_concurrent_identical_launches_start_each_run_once(root):
    command = [RIDGELINE, "run", "a3c", "--seeds", "0-2"]
    command += ["--set", "agent.workers=256", "--detach"]
    launches = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert len({launch.communicate()[0] for launch in launches}) == 1
    runs = list_runs(root)
    wait_until_started(runs[0])
    assert get_states(runs) == ["running", "queued", "queued"]
    assert len(find_dispatchers()) == 1
    Path("finish").touch()
    assert [len(read_worker_starts(run)) for run in wait_for_states(runs, "finished")] == [1, 1, 1]


def test_a_run_inherits_from_its_own_launch_and_secrets_stay_private(root, monkeypatch, tmp_path):
    monkeypatch.setenv("TEST_VARIABLE", "first")
    (first,) = launch_presets(root, changes=EXCLUSIVE_SETTINGS)
    wait_until_started(first)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("TEST_VARIABLE", "hunter2")
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cpus)])
    try:
        (second,) = launch_presets(root, changes=EXCLUSIVE_SETTINGS, again=True)
    finally:
        os.sched_setaffinity(0, cpus)

    assert stat.S_IMODE(get_queue_directory().stat().st_mode) == 0o700
    assert not any(b"hunter2" in file.read_bytes() for file in root.rglob("*.*") if file.is_file())
    (tmp_path / "finish").touch()
    wait_for_states([first, second], "finished")
    (start,) = read_worker_starts(second)
    assert start["variables"]["TEST_VARIABLE"] == "hunter2"
    assert (start["working_directory"], start["cpus"]) == (str(tmp_path / "elsewhere"), [max(cpus)])
    wait_until(lambda: not find_dispatchers())
    assert not any(b"hunter2" in file.read_bytes() for file in get_queue_directory().iterdir())


def test_killing_workers_or_the_dispatcher_does_not_stall_the_queue(root, ridgeline):
    runs = launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=6)
    for run in runs[:3]:
        os.kill(wait_until_started(run).status.pid, signal.SIGKILL)
    wait_until_started(runs[3])
    assert get_states(runs[:3]) == ["killed"] * 3

    kill_processes(find_dispatchers())
    signal_fake_worker(runs[3], "finish")
    wait_until_started(runs[4])

    kill_processes(find_dispatchers())
    ridgeline("ls")
    wait_until(find_dispatchers)
    assert get_states(runs[4:]) == ["running", "queued"]
    assert len(read_worker_starts(runs[4])) == 1


def test_after_a_reboot_one_command_restarts_the_killed_runs_first(root, ridgeline):
    paused, killed, waiting = runs = launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=3)
    run_control.pause_runs([wait_until_started(paused)])
    status = wait_until_started(killed).status
    kill_processes(find_dispatchers())
    kill_processes(find_test_processes())
    with subprocess.Popen(["sleep", "600"]) as unrelated_process:
        killed.directory.write_status(status, pid=unrelated_process.pid)  # simulates pid reuse
        assert get_states(runs) == ["paused", "killed", "queued"]
        run_control.resume_runs([reload_run(killed)])
        wait_until_started(killed)
        assert get_states(runs) == ["paused", "running", "queued"]
        assert unrelated_process.poll() is None
        unrelated_process.kill()
    os.kill(reload_run(killed).status.pid, signal.SIGKILL)
    wait_until_started(waiting)
    ridgeline("resume", "state=killed")
    Path("finish").touch()
    wait_for_states(runs, "paused", "finished", "finished")


def test_hold_and_front_change_the_start_order(root, ridgeline):
    first, held, third, prioritized = runs = launch_presets(
        root, changes=EXCLUSIVE_SETTINGS, count=4
    )
    wait_until_started(first)
    ridgeline("queue", "hold", held.id)
    ridgeline("queue", "front", prioritized.id)
    assert reload_run(held).status.hold == "user"
    listed = [line.split()[0] for line in ridgeline("queue").stdout.splitlines() if line[0] != " "]
    assert listed == [first.id, prioritized.id, held.id, third.id]

    Path("finish").touch()
    wait_for_states(runs, "finished", "queued", "finished", "finished")
    assert read_worker_starts(prioritized)[0]["time"] < read_worker_starts(third)[0]["time"]
    ridgeline("queue", "release")
    wait_for_states(runs, "finished")


def test_three_early_failures_hold_the_queue_until_it_is_released(root, ridgeline):
    Path("fail").touch()
    process = ridgeline("run", "a3c", "--seeds", "0-4", "--set", "agent.workers=256", status=1)
    runs = list_runs(root)
    assert get_states(runs) == ["failed"] * 3 + ["queued"] * 2
    assert "3 runs in a row failed" in process.stdout
    assert "injected failure" in runs[4].message

    Path("fail").rename("finish")
    ridgeline("queue", "release")
    wait_for_states(runs[3:], "finished")


def test_early_failures_hold_only_their_own_launch(root):
    failing = launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=4)
    (healthy,) = launch_presets(root, changes=EXCLUSIVE_SETTINGS | {"steps": 5})
    signal_fake_worker(healthy, "finish")
    for run in failing:
        signal_fake_worker(run, "fail")
    wait_for_states([*failing, healthy], "failed", "failed", "failed", "queued", "finished")
    wait_until(lambda: reload_run(failing[3]).status.hold == "failures")


def test_a_success_resets_the_early_failure_count(root):
    runs = launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=6)
    commands = ["fail", "fail", "finish", "fail", "fail", "finish"]
    for run, command in zip(runs, commands, strict=True):
        signal_fake_worker(run, command)
    wait_for_states(runs, *(f"{command}ed" for command in commands))


def test_a_run_waits_while_the_disk_is_low(root):
    (run,) = launch_presets(
        root, changes={"queue.spare_disk_gb": 2 * get_free_disk_bytes(root) / GB}
    )
    wait_until(lambda: "of disk is free" in reload_run(run).message)
    assert queue_control.is_held(reload_run(run))
    assert not read_worker_starts(run)
    run_control.resume_runs([reload_run(run)], {"queue.spare_disk_gb": 0})
    wait_until_started(run)


def test_a_worker_that_cannot_start_or_crashes_fails_with_the_cause(root, monkeypatch, tmp_path):
    (crashing,) = launch_presets(root, changes=EXCLUSIVE_SETTINGS)
    wait_until_started(crashing)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(tmp_path / "deleted-python"))
        (no_interpreter,) = launch_presets(root, changes=EXCLUSIVE_SETTINGS, again=True)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "msgspec.py").write_text("raise ImportError('a bad install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    (broken,) = launch_presets(root, changes=EXCLUSIVE_SETTINGS, again=True)
    signal_fake_worker(crashing, "crash")
    messages = [
        run.message for run in wait_for_states([crashing, no_interpreter, broken], "failed")
    ]
    assert "Segmentation fault" in messages[0]
    assert "deleted-python" in messages[1]
    assert "a bad install" in messages[2]


def test_deleted_runs_leave_the_queue(root):
    runs = launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=2)
    wait_until_started(runs[0])
    root.rename("moved")
    wait_until(lambda: not find_test_processes())
    assert not root.exists()


def test_ensure_dispatcher_does_nothing_for_an_empty_queue():
    children = psutil.Process().children()
    ensure_dispatcher()
    assert psutil.Process().children() == children
    assert not get_queue_directory().exists()
