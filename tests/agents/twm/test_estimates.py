"""The estimates that a launch makes without torch, against the real networks."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from agents.twm.builders import make_agent, make_settings, run_to_end
from ridgeline.agents.twm.estimates import ModelSize
from ridgeline.scheduler import resource_estimates


@pytest.mark.parametrize("presets", ["twm", "twm small path"])
def test_size_estimates_match_the_networks(presets):
    few = {"agent.replay.batch": 1, "agent.imagination.batch": 4, "agent.imagination.restarts": 1}
    agent = make_agent(few | {"steps": 40, "agent.pretrain": 0}, presets)
    run_to_end(agent)
    size, learner = ModelSize(agent.settings.agent), agent.training_state.learner
    with FlopCounterMode(display=False) as counter:
        learner.update(*map(torch.from_numpy, learner.sample_inputs(np.random.default_rng(0))))
    assert size.update_flops == pytest.approx(counter.get_total_flops(), rel=0.2)
    weights = sum(weight.numel() for weight in learner.networks.parameters())
    assert size.parameter_count == pytest.approx(weights, rel=0.05)
    assert size.frame_bytes == learner.replay.columns["frames"][0].numel()


@pytest.mark.parametrize(
    ("presets", "expected"),
    [("twm", "days"), ("bc", "hours"), ("twm small", None), ("twm tiny", None), ("a3c", None)],
)
def test_a_big_model_on_a_cpu_is_warned_of(presets, expected, monkeypatch):
    monkeypatch.setattr(resource_estimates, "count_usable_cores", lambda: 2)
    advice = resource_estimates.get_slow_cpu_warning(make_settings(presets))
    assert (expected in advice and "`small`" in advice) if expected else advice is None


def test_disk_and_memory_follow_the_agent():
    a3c, small, full = (make_settings(presets) for presets in ("a3c", "twm small", "twm"))
    assert (
        resource_estimates.estimate_disk_bytes(a3c)
        < resource_estimates.estimate_disk_bytes(small)
        < 10**8
    )
    assert 2 * 250e6 < resource_estimates.estimate_disk_bytes(full) < 10**9
    assert (
        resource_estimates.estimate_working_memory_bytes(small)
        < 10**9
        < resource_estimates.estimate_working_memory_bytes(full)
        < 4 * 10**9
    )
    pixels = make_settings("dqn", {"agent.sees": "pixels"})
    assert resource_estimates.estimate_working_memory_bytes(
        pixels
    ) == 32 * resource_estimates.estimate_working_memory_bytes(make_settings("dqn"))
