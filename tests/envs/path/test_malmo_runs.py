"""End-to-end commands against `FakeMalmoServer` in real time."""

import json
from pathlib import Path

import pytest

from envs.path.fake_malmo_server import FakeMalmoServer
from ridgeline.runs.jsonl import read_rows
from ridgeline.runs.run import read_run
from scheduler.conftest import clean_up_processes  # noqa: F401
from scheduler.harness import assert_steps_logged_once, reload_run, wait_for_states, wait_until


@pytest.fixture
def servers():
    with FakeMalmoServer() as first, FakeMalmoServer() as second:
        yield first, second


def launch_run(ridgeline, servers, *settings):
    addresses = json.dumps([server.address for server in servers])
    changes = [f"--set={s}" for s in (f"env.addresses={addresses}", "env.course=3", *settings)]
    process = ridgeline("run", "a3c", "malmo", *changes, "--detach", "--json")
    return read_run(Path(json.loads(process.stdout)[0]["path"]))


def wait_for_steps(server):
    target = server.steps + 30
    wait_until(lambda: server.steps > target and server.world.mission)


def test_training_on_two_servers_survives_restart_pause_and_resume(ridgeline, servers):
    first, second = servers
    run = launch_run(ridgeline, servers, "steps=100000", "eval.episodes=1", "env.steps_per_block=4")
    wait_for_steps(second), wait_for_steps(first)

    first.stop()
    wait_until(lambda: f"{first.address} cannot be reached" in reload_run(run).message)
    first.start()
    wait_for_steps(first)

    # The pause must interrupt the 180 s restart timeout, which exceeds this test's timeouts.
    second.stop()
    wait_until(lambda: f"Minecraft at {second.address}" in run.directory.log_file.read_text())
    ridgeline("pause", run.id)
    (paused,) = wait_for_states([run], "paused")
    assert paused.step > 0
    assert_steps_logged_once(paused)
    wait_until(lambda: first.world.mission is None)

    second.start()
    ridgeline("resume", run.id, f"--set=steps={paused.step + 8}")
    (finished,) = wait_for_states([run], "finished")
    assert_steps_logged_once(finished)
    assert finished.step == paused.step + 8
    episodes = read_rows(run.directory.episodes_file, dict)
    assert episodes
    assert all(abs(e["x"] - 0.5) > 0.8 for e in episodes if e["outcome"] == "fall")
    assert json.loads(ridgeline("show", run.id, "--json").stdout)["result"]["episodes"] == 1


def test_restart_timeout_fails_run_after_a_checkpoint(ridgeline, servers):
    server = servers[0]
    run = launch_run(ridgeline, [server], "steps=100000", "env.restart_seconds=4")
    wait_until(lambda: reload_run(run).step > 0)
    server.stop()
    (failed,) = wait_for_states([run], "failed")
    assert f"Minecraft at {server.address} cannot be reached" in failed.message
    assert f"Step {failed.step}: checkpoint taken" in run.directory.log_file.read_text()
    assert "Traceback" not in run.directory.log_file.read_text()


def test_simulator_agent_is_evaluated_and_fine_tuned_in_minecraft(ridgeline, servers):
    settings = ["env.course=3", "env.steps_per_block=2", "eval.episodes=1", "agent.workers=2"]
    options = [f"--set={setting}" for setting in settings]
    (trained,) = json.loads(ridgeline("run", "a3c", *options, "--set=steps=500", "--json").stdout)
    malmo_options = ["--set=env.backend=malmo", f"--set=env.addresses={servers[0].address}"]
    evaluation = json.loads(ridgeline("eval", trained["id"], *malmo_options, "--json").stdout)
    assert (evaluation["changes"], evaluation["episodes"]) == ({"env.backend": "malmo"}, 1)
    assert servers[0].steps > 0

    options += [*malmo_options, "--set=steps=10", f"--set=start_from={trained['id']}"]
    assert "own Minecraft instance" in ridgeline("run", "a3c", *options, status=2).stderr
    (run,) = json.loads(ridgeline("run", "a3c", *options, "--set=agent.workers=1", "--json").stdout)
    assert (run["state"], run["step"]) == ("finished", 10)
