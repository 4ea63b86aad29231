"""The example agent and environment of docs/extending.md.

`released/extending.md` is that page in release 0.2.1, whose examples must run. Never edit it.
"""

import json
import runpy
from pathlib import Path

import pytest
import torch

from docs.pages import REPOSITORY, write_example_files
from ridgeline import api
from ridgeline.agents.base import Context
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs
from scheduler.harness import assert_steps_logged_once, reload_run, wait_until

CURRENT_PAGE = REPOSITORY / "docs/extending.md"
RELEASED_PAGE = Path(__file__).with_name("released") / "extending.md"


@pytest.fixture(autouse=True)
def single_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_example_agent_is_under_100_lines():
    write_example_files(CURRENT_PAGE)
    assert len(Path("reinforce.py").read_text().splitlines()) < 100


def test_released_agent_pauses_resumes_from_another_directory_and_learns(ridgeline, tmp_path):
    write_example_files(RELEASED_PAGE)
    (run,) = api.launch("reinforce", changes={"agent.width": 24, "steps": 10**9})
    wait_until(
        lambda: reload_run(run).state != "queued" and reload_run(run).status.phase != "starting"
    )
    ridgeline("pause", run.id)
    paused = reload_run(run)
    assert (paused.state, paused.message) == ("paused", "")
    assert paused.step > 0

    with Path("reinforce.py").open("a") as file:
        file.write("# edited\n")
    (tmp_path / "elsewhere").mkdir()
    steps = f"steps={paused.step + 30_000}"
    resumed = ridgeline("resume", run.id, "--set", steps, cwd=tmp_path / "elsewhere")
    assert "Edits to reinforce.py need `resume --latest-code`" in resumed.stderr
    (finished,) = json.loads(ridgeline("wait", "--json").stdout)
    assert finished["settings"]["agent"] == {
        "kind": "reinforce:Reinforce", "lr": 0.01, "discount": 0.98, "width": 24, "rollout": 100,
    }  # fmt: skip
    assert finished["result"]["score"] > 60  # random play scores about 22
    assert [attempt.step for attempt in run.directory.read_attempts()] == [0, paused.step]
    assert "loss" in api.metrics(run)
    assert_steps_logged_once(reload_run(run))


def test_example_agent_trains_and_resumes_like_the_released_one(in_process_rpc):
    write_example_files(RELEASED_PAGE)
    (spec,) = expand_runs(PresetRegistry(), ["reinforce"], {"steps": 2403}, trust_modules=True)
    released_class = runpy.run_path("reinforce.py")["Reinforce"]
    for name in ("reinforce.py", "experiments.toml"):
        Path(name).unlink()
    write_example_files(CURRENT_PAGE)
    current_class = runpy.run_path("reinforce.py")["Reinforce"]

    def train_with_resume(agent_class):
        agent, episodes = agent_class(spec.settings, Context()), []
        agent.advance()
        snapshot = agent.save()
        agent = agent_class(spec.settings, Context())
        agent.load_weights(snapshot.weights)
        agent.load(snapshot.training, ())
        while not (progress := agent.advance()).finished:
            episodes += progress.episodes
        assert progress.step == 2403 and episodes
        return episodes, agent.save().weights

    expected_episodes, expected_weights = train_with_resume(released_class)
    episodes, weights = train_with_resume(current_class)
    assert episodes == expected_episodes
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


def test_example_environment_runs_in_every_a3c_worker():
    write_example_files(CURRENT_PAGE)
    changes = {"env.kind": "gym", "env.id": "corridor:Corridor-v0", "agent.workers": 2}
    (run,) = api.wait(api.launch("a3c", changes=changes | {"steps": 4000, "eval.episodes": 5}))
    assert (run.state, run.message) == ("finished", "")
    assert set(api.episodes(run)["score"]) <= {0, 1}
    assert api.episodes(run)["length"].max() <= 30
