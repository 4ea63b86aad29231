import math

import numpy as np
import pytest
import torch

from agents.twm.builders import make_agent, make_settings, run_to_end
from ridgeline.agents.twm.replay import SequenceReplay, sample_balanced
from ridgeline.agents.twm.settings import TWMSettings


def test_balanced_sampling_is_a_softmax_of_the_visits_without_replacement():
    rng, visits = np.random.default_rng(0), np.array([1000, 1020, 1040])
    a, b, c = np.exp([0, -1, -2]) / np.exp([0, -1, -2]).sum()
    draws = np.array([sample_balanced(visits, 2, 20, rng) for _ in range(4000)])
    assert (draws[:, 0] != draws[:, 1]).all()
    assert np.bincount(draws[:, 0]) / 4000 == pytest.approx([a, b, c], abs=0.025)
    assert (draws == 2).sum() / 4000 == pytest.approx(
        c + a * c / (1 - a) + b * c / (1 - b), abs=0.025
    )


def test_sampling_survives_extremes():
    rng = np.random.default_rng(0)
    assert sorted(sample_balanced(np.array([0, 10**6, 10**6]), 3, 0.01, rng)) == [0, 1, 2]
    assert len(sample_balanced(np.zeros(2, int), 5, 20, rng)) == 5


def test_only_a_sequences_start_counts_as_visited():
    twm = make_settings("twm tiny", {"agent.replay.temperature": 0.01}).agent
    replay, rng = SequenceReplay(twm, 100, (1, 1, 1), torch.device("cpu")), np.random.default_rng(0)
    for _ in range(16):
        replay.complete_row(0, 0, False)
    assert sorted(np.concatenate([replay.sample_start_rows(rng) for _ in range(3)])) == list(
        range(1, 13)
    )
    assert replay.save()["visits"].tolist() == [0] + [1] * 12 + [0] * 3


@pytest.mark.parametrize("capacity", [1000, 60])
def test_replay_returns_the_collected_transitions(capacity):
    agent = make_agent({"steps": 200, "agent.replay.capacity": capacity})
    learner, collector, _, _ = agent.training_state
    replay, observations, episodes = learner.replay, [], {}

    def policy(stacks):
        observations.append(stacks[0].copy())
        return np.eye(6)[[len(observations) % 6]]

    for row in range(1, 201):
        episodes[row] = collector.collect_step(policy)
    rows = torch.arange(replay.first_training_row, 201)
    steps = replay.get_steps(rows)
    assert len(rows) == min(capacity, 200) and steps.dones.any()
    with_context = np.array([observations[0], *observations])[replay.first_training_row - 1 :]
    assert np.array_equal(
        replay.get_stacks(torch.arange(replay.first_training_row - 1, 201)), with_context
    )
    assert steps.actions.tolist() == (rows % 6).tolist()
    assert steps.dones.tolist() == [bool(episodes[row]) for row in rows.tolist()]
    assert steps.discounts.tolist() == pytest.approx((0.99 * ~steps.dones).tolist())
    assert steps.rewards.min().item() == pytest.approx(math.tanh(-1))


def test_a_time_limit_ends_an_episode_without_zeroing_its_discount():
    changes = {"env.kind": "gym", "env.id": "ALE/Pong-v5", "env.time_limit": 7, "steps": 20}
    agent = make_agent(changes)
    run_to_end(agent)
    steps = agent.training_state.learner.replay.get_steps(torch.arange(21))
    assert steps.dones.nonzero().flatten().tolist() == [7, 14] and steps.discounts.min() > 0.98


def test_the_published_schedule():
    twm = TWMSettings()
    assert [twm.count_updates(step) for step in (0, 5000, 5001, 5019, 100_000)] == [
        0,
        0,
        1,
        25,
        125_000,
    ]
