"""Test helpers that launch runs, wait for their states and find their processes."""

import contextlib
import os
import sys
import time
from pathlib import Path

import pexpect
import psutil

from ridgeline.runs.jsonl import read_rows
from ridgeline.runs.run import read_run
from ridgeline.scheduler.submission import launch_runs
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs

RIDGELINE = str(Path(sys.executable).with_name("ridgeline"))
FAKES_DIRECTORY = Path(__file__).with_name("fakes")
EXCLUSIVE_SETTINGS = {"agent.workers": 256}
"""Runs with these settings need every core, so they run one at a time."""


def launch_presets(root, presets="a3c", changes=None, *, count=1, **options):
    changes = {"seeds": list(range(count))} | (changes or {})
    specs = expand_runs(PresetRegistry(), presets.split(), changes, trust_modules=True)
    return launch_runs(root, specs, **options).runs


def spawn_in_terminal(*arguments):
    environment = os.environ | {"TERM": "xterm-256color"}
    return pexpect.spawn(RIDGELINE, list(arguments), env=environment, timeout=120, encoding="utf-8")


def reload_run(run):
    return read_run(run.directory.path)


def get_states(runs):
    return [reload_run(run).state for run in runs]


def read_worker_starts(run):
    """The record that the fake worker wrote at each start of `run`."""
    return read_rows(run.directory.path / "starts.jsonl", dict)


def signal_fake_worker(run, command):
    (run.directory.path / command).touch()


def wait_until(condition, describe_state=lambda: "", timeout=150):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout} s. {describe_state()}"
        time.sleep(0.03)
    return result


def wait_for_states(runs, *expected):
    """Wait for one `expected` state per run, or one for all, and return the reloaded runs."""
    expected = list(expected) * (len(runs) if len(expected) == 1 else 1)
    wait_until(
        lambda: get_states(runs) == expected,
        lambda: [(r.state, r.message) for r in map(reload_run, runs)],
    )
    return [reload_run(run) for run in runs]


def wait_until_started(run):
    """Wait until the run's worker has left the phase `starting`."""

    def get_started_run():
        current = reload_run(run)
        assert current.state in ("queued", "running"), current.message
        return current.status.phase not in ("", "starting") and current

    return wait_until(get_started_run)


def find_test_processes(substring=""):
    """This test's direct and indirect subprocesses whose command line contains `substring`."""
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_from_test = process.environ().get("XDG_STATE_HOME") == os.environ["XDG_STATE_HOME"]
            if (
                is_from_test
                and process.pid != os.getpid()
                and substring in " ".join(process.cmdline())
            ):
                processes.append(process)
    return processes


def find_dispatchers():
    return find_test_processes("ridgeline.scheduler.dispatcher")


def kill_processes(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not {p.pid for p in processes} & {p.pid for p in find_test_processes()})


def assert_steps_logged_once(run):
    """Assert that an inactive run logged each step once, in order, up to its last step."""
    rows = read_rows(run.directory.metrics_file, dict)
    steps = [row["step"] for row in rows]
    assert len(rows) == run.directory.metrics_file.read_bytes().count(b"\n")
    assert steps == sorted(set(steps))
    assert steps[-1] == run.step
    episodes = [row["step"] for row in read_rows(run.directory.episodes_file, dict)]
    assert episodes == sorted(episodes)
    assert len(episodes) == rows[-1]["episodes"]
