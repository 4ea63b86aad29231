import contextlib

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from ridgeline.agents.a3c.curiosity import Curiosity, CuriosityModel
from ridgeline.agents.a3c.settings import A3CSettings
from ridgeline.agents.base import Context
from ridgeline.agents.common.frame_stack import Sight
from ridgeline.agents.factory import make_agent
from ridgeline.envs.base import View
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs

CURIOUS = {"agent.curiosity": 0.1, "agent.envs": 4, "agent.workers": 1}
SPARSE_GAZE = {"env.gaze": True, "env.block_reward": 0, "env.steps_per_block": 1}


def make_a3c(changes):
    (run,) = expand_runs(PresetRegistry(), ["a3c"], changes)
    return contextlib.closing(make_agent(run.settings, Context()))


class RingEnvs:
    """Environments that move left or right among six one-hot states."""

    count, action_names = 16, ("left", "right")

    def __init__(self):
        self.states = np.arange(self.count) % 6

    def get_observation_space(self, view):
        return Box(0, 1, (6,))

    def observe_normalized(self, view, env_indices, normalize):
        return np.eye(6, dtype=np.float32)[self.states[env_indices] % 6]


def test_the_learned_stops_paying_and_a_surprise_pays():
    ring, rng = RingEnvs(), np.random.default_rng(0)
    curiosity = Curiosity(A3CSettings(curiosity=2), ring, Sight(View()), torch.float32, seed=0)

    def step(stride):
        actions = rng.integers(2, size=(1, ring.count))
        curiosity.before_step(ring)
        ring.states += stride * (2 * actions[0] - 1)
        curiosity.after_step(ring)
        rewards, means = curiosity.update(actions, 0, lr=1e-2)
        assert rewards.mean() == pytest.approx(2 * means["forward_loss"], rel=1e-4)
        return rewards, means["inverse_accuracy"]

    first, _ = step(1)
    learned, accuracy = [step(1) for _ in range(200)][-1]
    assert accuracy == 1
    assert learned.max() < first.min() / 20
    assert step(3)[0].mean() > 10 * learned.mean()


def test_only_the_inverse_model_trains_the_encoder():
    models = CuriosityModel((6,), action_count=3)
    weights = models.create_weights(0).requires_grad_()
    logits, errors = models.forward(weights, torch.eye(6), torch.arange(3))

    def find_trained_models(loss):
        (gradient,) = torch.autograd.grad(loss, weights, retain_graph=True)
        return {name[:7] for name, part in models.split_by_name(gradient).items() if part.any()}

    assert find_trained_models(logits.sum()) == {"encoder", "inverse"}
    assert find_trained_models(errors.sum()) == {"forward"}


def test_the_intrinsic_reward_is_trained_on_and_logged_but_not_scored():
    changes = CURIOUS | SPARSE_GAZE | {"agent.rollout": 30}
    with make_a3c(changes) as curious, make_a3c(changes | {"agent.curiosity": 0}) as plain:
        actual, reference = curious.advance(), plain.advance()
    assert actual.episodes == reference.episodes
    assert {episode["score"] for episode in actual.episodes} == {0, -1}
    assert actual.means["advantage"] > reference.means["advantage"] + actual.means["curiosity"] > -1
    assert actual.means["curiosity"] > 0
    assert "curiosity" not in reference.means


@pytest.mark.parametrize("env", [SPARSE_GAZE, {"env.course": "random", "env.training_courses": 3}])
def test_a_resumed_agent_equals_an_uninterrupted_one(env):
    with make_a3c(CURIOUS | env) as uninterrupted, make_a3c(CURIOUS | env) as resumed:
        for _ in range(3):
            uninterrupted.advance()
        snapshot = uninterrupted.save()
        resumed.load_weights(snapshot.weights)
        resumed.load(snapshot.training, [])
        actual, reference = (
            [agent.advance() for _ in range(6)] for agent in (resumed, uninterrupted)
        )
    assert actual == reference
    assert any(progress.episodes for progress in actual)


@pytest.mark.parametrize("kind", ["gym", "atari"])
def test_it_runs_on_other_environments(kind):
    with make_a3c(CURIOUS | {"env.kind": kind, "agent.envs": 1}) as agent:
        assert 0 < agent.advance().means["curiosity"] < 0.1
