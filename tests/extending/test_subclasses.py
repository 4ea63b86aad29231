"""Subclasses of the built-in agents."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
from msgspec import structs

from docs.pages import REPOSITORY, write_example_files
from ridgeline import api
from ridgeline.agents.base import Context
from ridgeline.agents.factory import make_agent
from ridgeline.common.playback_messages import PlaybackRequest, Steering
from ridgeline.errors import InputError, RidgelineError
from ridgeline.inference.playback import PlaybackSession
from ridgeline.runs.run import read_run
from ridgeline.scheduler import resource_estimates
from ridgeline.scheduler.submission import create_runs
from ridgeline.settings.keys import to_flat_settings
from ridgeline.settings.launch_config import clone_launch_config
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.schema import get_agent_settings_type
from ridgeline.settings.sweeps import expand_runs
from ridgeline.training.worker_pool import WorkerPool

pytestmark = pytest.mark.usefixtures("in_process_rpc")

MODULE = """
import os

import torch

from ridgeline import extending as rl

class SameA3C(rl.A3C): pass
class SameDQN(rl.DQN): pass
class SameTWM(rl.TWM): pass

class Options(rl.Table, frozen=True):
    scale: float = 1.0

class ScaledTWM(rl.TWM):
    options: Options

class ClashingOptions(rl.Table, frozen=True):
    lr: float = 1.0

class Clashing(rl.TWM):
    options: ClashingOptions

class FirstActionA3C(rl.A3C):
    options: Options

    def compute_losses(self, batch):
        loss = -self.options.scale * batch.logits.log_softmax(-1)[..., 0].mean()
        return {"first_loss": loss, "pid": torch.tensor(os.getpid())}

class FirstActionDQN(rl.DQN):
    def compute_losses(self, batch):
        return {"first_loss": -batch.q_values.log_softmax(-1)[:, 0].mean()}

class NoDecoderTWM(rl.TWM):
    def compute_losses(self, batch):
        losses = super().compute_losses(batch)
        return {name: x.detach() if name == "decoder_loss" else x for name, x in losses.items()}

class Unreduced(rl.A3C):
    def compute_losses(self, batch):
        return {"value_loss": batch.values}

class Unrelated(rl.Agent):
    advance = act = save = load = load_weights = print
"""

SHORT_RUNS = {
    "A3C": ("a3c", {"steps": 400, "agent.envs": 4, "agent.workers": 1}),
    "DQN": (
        "dqn path",
        {"steps": 200, "agent.envs": 2, "agent.width": 16, "agent.prefill": 100, "agent.batch": 4}
        | {"agent.update_every": 10, "agent.target_every": 2},
    ),
    "TWM": ("twm tiny path", {"steps": 140}),
}


@pytest.fixture(autouse=True)
def user_module():
    Path("mine.py").write_text(MODULE)


def plan_runs(presets, changes, file=None):
    return expand_runs(PresetRegistry(file), presets.split(), changes, trust_modules=True)


def make_settings(presets, changes, file=None):
    (spec,) = plan_runs(presets, changes, file)
    return spec.settings


def train_agent(presets, changes):
    """The trained agent, its initial weights, and every `Progress`."""
    with contextlib.closing(make_agent(make_settings(presets, changes), Context())) as agent:
        initial_weights = {name: w.clone() for name, w in agent.save().weights.items()}
        reports = [agent.advance()]
        while not reports[-1].finished:
            reports.append(agent.advance())
        return agent, initial_weights, reports


@pytest.mark.parametrize("parent", SHORT_RUNS)
def test_an_empty_subclass_trains_exactly_as_its_parent(parent):
    presets, changes = SHORT_RUNS[parent]
    expected, _, expected_reports = train_agent(presets, changes)
    agent, _, reports = train_agent(presets, changes | {"agent.kind": f"mine:Same{parent}"})
    assert type(agent).__name__ == f"Same{parent}"
    assert reports == expected_reports and any(report.episodes for report in reports)
    torch.testing.assert_close(agent.save().weights, expected.save().weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("presets", "name"),
    [("twm-bc small", "TWM"), ("bc small path", "TWM"), ("curiosity", "A3C"), ("dqn", "DQN")],
)
def test_a_subclass_keeps_its_parents_presets_defaults_and_estimates(root, presets, name):
    parents, children = (plan_runs(presets, x) for x in ({}, {"agent.kind": f"mine:Same{name}"}))
    for parent, child in zip(parents, children, strict=True):
        expected, actual = parent.settings, child.settings
        assert (
            structs.replace(actual, agent=structs.replace(actual.agent, user_class=None))
            == expected
        )
        assert resource_estimates.estimate_disk_bytes(
            actual
        ) == resource_estimates.estimate_disk_bytes(expected)
        assert (
            resource_estimates.resolve_worker_count(actual, 3, False).agent.user_class
            == actual.agent.user_class
        )
        run = read_run(create_runs(root, [child])[0].path)
        assert to_flat_settings(run.parse_settings()) == to_flat_settings(actual)
        assert get_agent_settings_type(run.flat) is type(expected.agent)
        assert (
            clone_launch_config(PresetRegistry(), ["deleted"], run.flat).run_specs[0].settings
            == actual
        )
        assert make_settings("", {}, run.directory.settings_file) == actual
        assert (
            make_settings("", {"agent.kind": name.lower()}, run.directory.settings_file) == expected
        )


def test_values_carry_over_between_related_agents_only():
    Path("experiments.toml").write_text(
        '[scaled]\nextends = ["twm"]\nagent = { kind = "mine:ScaledTWM", scale = 2, hold = 3 }'
    )

    def get_agent_values(kind):
        flat = to_flat_settings(make_settings("scaled tiny", {"agent.kind": kind}))
        return [flat.get(f"agent.{key}") for key in ("scale", "hold", "prefill", "base_kind")]

    assert get_agent_values("mine:ScaledTWM") == [2, 3, 100, "twm"]
    assert get_agent_values("mine:SameTWM") == [None, 3, 100, "twm"]
    assert get_agent_values("twm") == [None, 3, 100, None]
    assert get_agent_values("mine:SameDQN") == [None, None, 20_000, "dqn"]
    assert get_agent_values("mine:Unrelated") == [None] * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent.kind": "mine:Clashing"}, "agent.lr already exists"),
        ({"agent.kind": "mine:ScaledTWM", "agent.scal": 1}, "Did you mean 'agent.scale'"),
        ({"agent.kind": "mine:ScaledTWM", "agent.prefill": 3}, "Set agent.prefill to 16 or more"),
        ({"agent.kind": "mine:SameA3C", "device": "cuda"}, "A3C runs on the CPU"),
    ],
)
def test_invalid_settings_of_a_subclass_are_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        make_settings("twm", changes)


def test_a_changed_base_class_is_rejected():
    settings = make_settings("twm tiny", {"agent.kind": "mine:SameTWM"})
    user_class = structs.replace(settings.agent.user_class, name="mine:SameDQN")
    agent = structs.replace(settings.agent, user_class=user_class)
    with pytest.raises(InputError, match="derives from dqn, and this run's settings are for twm"):
        make_agent(structs.replace(settings, agent=agent), Context())


def test_non_scalar_loss_raises_a_descriptive_error():
    with pytest.raises(RidgelineError, match="'value_loss', which is not a scalar"):
        train_agent("a3c", {"agent.kind": "mine:Unreduced", "agent.envs": 2})


def test_a3c_worker_processes_minimize_the_overridden_loss():
    changes = {"agent.kind": "mine:FirstActionA3C", "env.kind": "gym", "agent.workers": 2}
    worker_pool = WorkerPool()
    agent = make_agent(make_settings("a3c", changes), Context(spawn=worker_pool.spawn))
    try:
        worker, results = agent.spawn_worker(1, None), []
        while len(results) < 20:
            worker.assign_steps(160, lr=1e-2)
            results += worker.receive_results(block=True)
    finally:
        worker_pool.terminate()
    assert results[0].metrics["pid"] != os.getpid()
    assert agent.act(torch.zeros(1, 1, 4).numpy()).probabilities[0, 0] > 0.95


def test_dqn_minimizes_and_logs_the_overridden_loss():
    presets, changes = SHORT_RUNS["DQN"]
    *_, reports = train_agent(
        presets, changes | {"agent.kind": "mine:FirstActionDQN", "agent.lr": 0.01}
    )
    losses = [report.means["first_loss"] for report in reports if report.means]
    assert losses[-1] < losses[0] / 2


def test_a_detached_twm_term_is_logged_and_trains_nothing():
    changes = {"steps": 110, "agent.kind": "mine:NoDecoderTWM", "agent.weight_decay": 0}
    agent, initial_weights, reports = train_agent("twm tiny path", changes)
    weights = agent.save().weights
    changed = {name for name in weights if not torch.equal(weights[name], initial_weights[name])}
    assert any(".encoder." in name for name in changed)
    assert not any(".decoder." in name for name in changed)
    assert any("decoder_loss" in report.means for report in reports)


def test_the_manuals_subclass_clones_trains_and_can_be_watched(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write_example_files(REPOSITORY / "docs/extending.md")
    assert len(list(filter(None, Path("penalty.py").read_text().splitlines()))) < 15
    changes = {"agent.kind": "penalty:PenalizedTWM", "agent.logit_penalty": 0.5}
    (run,) = api.wait(api.launch("twm-bc-pca", "tiny", "path", changes=changes))
    assert (run.state, run.message) == ("finished", "")
    assert api.metrics(run).keys() >= {"logit_loss", "actor_loss", "clone_kl", "noise_scale"}
    frame = PlaybackSession(run.directory).handle_request(
        PlaybackRequest(steps=3, steering=Steering())
    )
    assert frame.imagined_image and frame.steering_effect.noise_scale is not None
