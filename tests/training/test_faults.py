"""Fault injection into real workers: the run must reach the expected state and be resumable.

Starting a worker takes seconds, so each test injects several faults into one run.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import msgspec
import psutil
import pytest
import safetensors.numpy

from ridgeline.runs.checkpoints import (
    TRAINING_STATE_FILE,
    WEIGHTS_FILE,
    find_valid_checkpoint,
    list_checkpoint_paths,
)
from ridgeline.runs.jsonl import read_rows
from ridgeline.runs.run import ACTIVE_STATES, list_runs, read_run
from ridgeline.scheduler import run_control
from scheduler.conftest import clean_up_processes  # noqa: F401
from scheduler.harness import (
    RIDGELINE,
    assert_steps_logged_once,
    find_dispatchers,
    find_test_processes,
    kill_processes,
    launch_presets,
    reload_run,
    spawn_in_terminal,
    wait_for_states,
    wait_until,
    wait_until_started,
)

KILL_COUNT = int(os.environ.get("RIDGELINE_TEST_KILLS", 3))
STEPS_BY_PRESET = {"a3c": 10**9, "twm tiny": 100_000}
BASE_SETTINGS = {"checkpoint.seconds": 0.3, "eval.episodes": 2, "queue.at_once": True}
FAULTY_ENV_SETTINGS = {"env.kind": "gym", "env.id": "faulty:Faulty-v0"}

parametrize_presets = pytest.mark.parametrize("preset", STEPS_BY_PRESET)


@pytest.fixture(autouse=True)
def faulty_environment(monkeypatch):
    directory = str(Path(__file__).with_name("faulty"))
    monkeypatch.setenv("PYTHONPATH", directory)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def make_settings(preset, workers=1):
    agent_settings = {"agent.workers": workers} if preset == "a3c" else {}
    return BASE_SETTINGS | {"steps": STEPS_BY_PRESET[preset]} | agent_settings


def read_checkpoint_step(run):
    """Return the step of the latest valid checkpoint, and assert that its weights are finite."""
    if not (checkpoint := find_valid_checkpoint(run.directory)):
        return 0
    weights = safetensors.numpy.load_file(checkpoint.path / WEIGHTS_FILE)
    assert all((abs(weight) < float("inf")).all() for weight in weights.values())
    return checkpoint.manifest.step


def read_latest_step(run):
    return max(reload_run(run).step, read_checkpoint_step(run))


def wait_for_training(run):
    """Wait until the worker has taken steps and written two more checkpoints."""
    wait_until_started(run)
    first = max((int(path.name) for path in list_checkpoint_paths(run.directory)), default=0)
    wait_until(
        lambda: (
            wait_until_started(run)
            and (run.directory.checkpoints_directory / f"{first + 2:06}").exists()
        )
    )
    return wait_until(lambda: wait_until_started(run).step and reload_run(run))


def resume_run(run, changes=None):
    """Resume `run`, and assert that it starts from its latest valid checkpoint."""
    step, attempts = read_checkpoint_step(run), len(run.directory.read_attempts())
    run_control.resume_runs([reload_run(run)], changes)
    wait_until(
        lambda: (
            run.directory.read_attempts()[attempts:] or reload_run(run).state not in ACTIVE_STATES
        )
    )
    assert run.directory.read_attempts()[attempts].step == step
    return run


def pause_run(run):
    run_control.pause_runs([reload_run(run)])
    (run,) = wait_for_states([run], "paused")
    assert_steps_logged_once(run)
    assert read_checkpoint_step(run) == run.step
    return run


def assert_run_fails(run, cause):
    wait_until(lambda: reload_run(run).state != "running")
    run = reload_run(run)
    assert run.state == "failed", run.message
    assert cause in run.message
    assert read_checkpoint_step(run) > 0
    wait_until(lambda: not find_test_processes())


def read_run_files(run):
    return {path: path.read_bytes() for path in run.directory.path.rglob("*") if path.is_file()}


def find_shared_memory_files(processes):
    files = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            files |= {m.path for m in process.memory_maps() if m.path.startswith("/dev/shm")}
    return files


@parametrize_presets
@pytest.mark.timeout(200 + 40 * KILL_COUNT)
def test_run_resumes_after_sigkill_in_any_phase(root, preset):
    rng = random.Random(0)
    (run,) = launch_presets(root, preset, make_settings(preset, workers=2))
    for kill_index in range(KILL_COUNT):
        phase = ("checkpoint", "evaluation", "any", "any")[kill_index % 4]
        if kill_index:
            evaluating = {"steps": read_latest_step(run) + 1, "eval.episodes": 10**6}
            changes = evaluating if phase == "evaluation" else make_settings(preset, workers=2)
            run_control.resume_runs([reload_run(run)], changes)
        pid = wait_until(lambda: reload_run(run).status.pid)
        if phase == "any":
            time.sleep(rng.uniform(0, 6))
        elif phase == "evaluation":
            wait_until(lambda: wait_until_started(run).status.phase == "evaluating")
        else:
            wait_for_training(run)
        shared = find_shared_memory_files(find_test_processes())
        while phase == "checkpoint" and not any(
            run.directory.checkpoints_directory.glob(".draft-*")
        ):
            time.sleep(0.001)
        os.kill(pid, signal.SIGKILL)

        wait_for_states([run], "killed")
        wait_until(lambda: not find_test_processes())
        assert not any(Path(file).exists() for file in shared)
        # A row is logged every second or with a checkpoint, and checkpoints are more frequent.
        lost = [
            row
            for row in read_rows(run.directory.metrics_file, dict)
            if row["step"] > read_checkpoint_step(run)
        ]
        assert len(lost) <= 2

    run_control.resume_runs(
        [reload_run(run)], {"steps": read_latest_step(run) + 10, "eval.episodes": 2}
    )
    (run,) = wait_for_states([run], "finished")
    assert_steps_logged_once(run)
    assert (run.result.step, run.result.episodes) == (run.steps, 2)
    assert not [*run.directory.path.rglob(".draft-*"), *run.directory.path.rglob("*.part")]


@parametrize_presets
def test_run_survives_sighup_sigterm_corruption_nan_oom_and_reboot(root, preset):
    changes = make_settings(preset) | FAULTY_ENV_SETTINGS
    terminal = spawn_in_terminal(
        "run", *preset.split(), *(f"--set={k}={v}" for k, v in changes.items())
    )
    terminal.expect("starting|running")
    os.killpg(terminal.pid, signal.SIGHUP)
    terminal.close()
    run = wait_for_training(*list_runs(root))

    os.killpg(run.status.pid, signal.SIGTERM)
    (run,) = wait_for_states([run], "paused")
    assert_steps_logged_once(run)
    assert read_checkpoint_step(run) == run.step

    newest, before = list_checkpoint_paths(run.directory)
    os.truncate(newest / TRAINING_STATE_FILE, 1000)
    assert find_valid_checkpoint(run.directory).path == before
    wait_for_training(resume_run(run))
    assert f"Checkpoint {newest.name} is damaged" in run.directory.log_file.read_text()

    Path("nan").touch()
    assert_run_fails(run, "reward of nan")
    Path("nan").rename("oom")
    assert_run_fails(resume_run(run), "Out of memory")
    Path("oom").unlink()

    wait_for_training(resume_run(run))
    kill_processes(find_dispatchers())
    kill_processes(find_test_processes())
    run.directory.write_status(reload_run(run).status, pid=os.getpid())  # Simulate PID reuse.
    assert reload_run(run).state == "killed"
    pause_run(wait_for_training(resume_run(run)))


@parametrize_presets
def test_replaced_worker_never_writes_and_moved_run_resumes(root, preset, ridgeline, tmp_path):
    run = wait_for_training(
        *launch_presets(root, preset, make_settings(preset) | FAULTY_ENV_SETTINGS)
    )
    suspended_worker = psutil.Process(run.status.pid)
    with run.directory.lock():
        suspended_worker.suspend()
        wait_until(lambda: suspended_worker.status() == psutil.STATUS_STOPPED)
        stale_status = msgspec.structs.replace(reload_run(run).status, host="elsewhere", time=0.0)
        run.directory.status_file.write_bytes(msgspec.json.encode(stale_status))
    assert reload_run(run).state == "unreachable"
    run = pause_run(wait_for_training(resume_run(run)))
    before = read_run_files(run)
    suspended_worker.resume()
    wait_until(lambda: not find_test_processes())
    assert read_run_files(run) == before

    copy = read_run(shutil.copytree(run.directory.path, tmp_path / "laptop" / run.id))
    shutil.rmtree(root)
    run_arguments = (run.id, "--runs", tmp_path / "laptop")
    if preset != "a3c":  # Simulate a run that was trained on a GPU.
        settings = copy.directory.settings_file.read_text()
        copy.directory.settings_file.write_text(
            settings.replace('device = "auto"', 'device = "cuda:63"')
        )
        assert "device=cpu" in ridgeline("resume", *run_arguments, status=2).stderr
    assert json.loads(ridgeline("eval", *run_arguments, "--json").stdout)["step"] == run.step
    ridgeline("resume", *run_arguments, "--set", "device=cpu", "--set", f"steps={run.step + 10}")
    (finished,) = json.loads(ridgeline("wait", *run_arguments, "--json").stdout)
    assert finished["result"]["step"] == run.step + 10
    assert_steps_logged_once(reload_run(copy))

    ridgeline("prune", *run_arguments)
    assert (read_checkpoint_step(copy), reload_run(copy).result.step) == (
        run.step + 10,
        run.step + 10,
    )
    assert not [
        *copy.directory.path.rglob(TRAINING_STATE_FILE),
        *copy.directory.replay_directory.glob("*"),
    ]
    assert (
        "was pruned" in ridgeline("resume", *run_arguments, "--set", "steps=1e7", status=2).stderr
    )
    shutil.rmtree(copy.directory.checkpoints_directory)
    assert (
        "are missing" in ridgeline("resume", *run_arguments, "--set", "steps=1e7", status=2).stderr
    )


@pytest.fixture
def small_disk(root):
    """Mount a 200 MB tmpfs at `root` in a new mount namespace.

    Yields the command prefix that enters the namespace, and the mount's path from this process.
    """
    root.mkdir()
    script = 'mount -t tmpfs -o size=200m small "$0" && echo mounted && cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, root]
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as namespace_process:
        if not namespace_process.stdout.readline():
            pytest.skip("this user cannot mount a tmpfs in a user namespace")
        command_prefix = [
            "nsenter",
            f"--target={namespace_process.pid}",
            "--user",
            "--mount",
            "--wd",
        ]
        yield (
            [*command_prefix, "--preserve-credentials"],
            Path(f"/proc/{namespace_process.pid}/root{root}"),
        )


@parametrize_presets
def test_run_fails_on_full_disk_and_resumes(small_disk, preset):
    command_prefix, mount_path = small_disk
    changes = (
        make_settings(preset) | FAULTY_ENV_SETTINGS | {"queue.spare_disk_gb": 0, "steps": 50_000}
    )
    options = [f"--set={key}={value}" for key, value in changes.items()]
    subprocess.run(
        [*command_prefix, RIDGELINE, "run", *preset.split(), *options, "--detach"], check=True
    )
    run = wait_for_training(*list_runs(mount_path))
    with (mount_path / "filler").open("wb", buffering=0) as filler:
        while reload_run(run).state == "running":
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(1 << 20))
            time.sleep(0.01)
    assert (reload_run(run).state, reload_run(run).message[:17]) == ("failed", "The disk is full.")
    step = read_checkpoint_step(run)

    (mount_path / "filler").unlink()
    subprocess.run([*command_prefix, RIDGELINE, "resume", run.id], check=True)
    pause_run(wait_for_training(run))
    assert run.directory.read_attempts()[-1].step == step > 0


def test_killed_or_suspended_a3c_worker_fails_the_run(root):
    def wait_for_secondary_worker():
        (process,) = wait_until(lambda: find_test_processes("multiprocessing.spawn"))
        wait_until(
            lambda: (
                wait_until_started(run)
                and any("torch" in f for f in find_shared_memory_files([process]))
            )
        )
        wait_for_training(run)
        return process

    (run,) = launch_presets(root, "a3c", make_settings("a3c", workers=2) | FAULTY_ENV_SETTINGS)
    wait_for_secondary_worker().kill()
    assert_run_fails(run, "Worker process 1 was killed")
    resume_run(run)
    wait_for_secondary_worker().suspend()
    assert_run_fails(run, "Worker process 1 froze")
