"""Losses on transitions that the world model has not trained on."""

import math

import pytest
import torch

from agents.twm.builders import advance_until, make_agent, run_to_end
from ridgeline.agents.twm.fresh_losses import FreshLossMonitor

TARGETS = ("reward", "termination", "latent")


class FixedLossMonitor(FreshLossMonitor):
    """Reports 100 transitions per call, on which the constant's losses are 1."""

    def __init__(self, **losses):
        super().__init__()
        self.losses = losses

    def _measure_losses(self):
        constant = {f"constant_{target}_loss": torch.ones(100) for target in self.losses}
        fresh = {f"fresh_{name}_loss": torch.full((100,), x) for name, x in self.losses.items()}
        return constant | fresh


def test_the_newest_transition_is_measured_before_any_update_on_it():
    agent = advance_until(make_agent({"agent.updates_per_step": 5, "steps": 42}), "training")
    while agent.advance().totals["updates"] < 5:
        pass
    weights = agent.model.copy_weights()
    head = [name for name in weights if name.startswith("dynamics.reward_head")][-2:]
    weights[head[0]].zero_(), weights[head[1]].fill_(3)
    agent.load_weights(weights)
    means = agent.advance().means

    rewards = agent.training_state.learner.replay.get_tape().read(1, 43)["rewards"]
    assert means["fresh_reward_loss"] == pytest.approx((3 - rewards[-1]) ** 2 / 2)
    expected = (rewards[:-1].mean() - rewards[-1]) ** 2 / 2
    assert means["constant_reward_loss"] == pytest.approx(expected, rel=1e-4)
    assert means["constant_latent_loss"] == pytest.approx(4 * math.log(4))
    assert all(means[f"fresh_{target}_loss"] > 0 for target in TARGETS)


def test_the_notice_names_the_losses_that_do_not_beat_the_constant():
    monitor = FixedLossMonitor(reward=1.5, termination=0.5, latent=0.9)
    assert monitor.record_losses(100)["fresh_reward_loss"] == 1.5
    assert monitor.notice == ""  # too few transitions
    for step in (200, 300, 400):
        monitor.record_losses(step)
    assert monitor.notice == (
        "The world model is no better than a constant on fresh play: fresh_reward_loss."
    )
    monitor.losses["reward"] = 0.5
    for step in range(50_000, 50_400, 100):
        monitor.record_losses(step)
    assert monitor.notice == ""


def test_the_notice_reaches_the_progress_reports(monkeypatch):
    monkeypatch.setattr("ridgeline.agents.twm.fresh_losses._MIN_NOTICE_TRANSITIONS", 1)
    agent = make_agent({"agent.updates_per_step": 5, "steps": 42, "agent.pretrain": 0})
    weights = agent.model.copy_weights()
    weights[[name for name in weights if name.startswith("dynamics.reward_head")][-1]].fill_(9)
    agent.load_weights(weights)
    assert (
        "no better than a constant on fresh play: fresh_reward_loss" in run_to_end(agent)[-1].notice
    )
