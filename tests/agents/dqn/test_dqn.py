import copy

import numpy as np
import pytest
import torch

from ridgeline.agents.base import Context
from ridgeline.agents.common.networks import VectorEncoder
from ridgeline.agents.dqn.agent import DQN, transform_rewards
from ridgeline.agents.dqn.learner import Learner
from ridgeline.agents.dqn.network import QNetwork
from ridgeline.agents.dqn.replay import TransitionReplay, Transitions
from ridgeline.inference.evaluation import play_episodes
from ridgeline.settings.validation import validate_nested_settings

SMALL = {"kind": "dqn", "width": 32, "envs": 3, "prefill": 60, "batch": 16, "update_every": 6}


def make_dqn(steps, env, **agent):
    return DQN(
        validate_nested_settings({"steps": steps, "env": env, "agent": SMALL | agent}, ""),
        Context(),
    )


def train(agent):
    episodes = []
    while True:
        progress = agent.advance()
        episodes += progress.episodes
        if progress.finished:
            assert progress.step == agent.settings.steps
            return episodes


def make_replay(capacity=100):
    """Environment 0 observes 0 to 8, terminates at 2 and is truncated at 5. The other continues."""
    replay = TransitionReplay(capacity, 2, np.zeros((2, 1)))
    for t in range(9):
        replay.append_rows(
            {
                "seen": np.array([[t], [100 + t]]),
                "first": np.array([t in (0, 3, 6), t == 0]),
                "action": np.array([t, 0]),
                "reward": np.array([t + 1, 0]),
                "terminated": np.array([t == 2, False]),
            }
        )
    return replay


def test_n_step_returns_stop_at_an_episodes_end():
    batch = make_replay().get_transitions(np.arange(0, 14, 2), n_step=2, discount=0.5)
    assert batch.actions.tolist() == [0, 1, 2, 3, 4, 6]  # what followed step 5 is unknown
    assert batch.stacks[..., 0].tolist() == [[0, 0], [0, 1], [1, 2], [3, 3], [3, 4], [6, 6]]
    assert batch.returns.tolist() == [1 + 2 / 2, 2 + 3 / 2, 3, 4 + 5 / 2, 5, 7 + 8 / 2]
    assert batch.discounts.tolist() == [0.25, 0, 0, 0.25, 0.5, 0.25]
    assert batch.next_stacks[batch.discounts > 0, :, 0].tolist() == [[1, 2], [4, 5], [4, 5], [7, 8]]


def test_a_full_ring_never_mixes_old_rows_with_new():
    batch = make_replay(capacity=9).sample_transitions(200, 1, 1, np.random.default_rng(0))
    assert set(map(tuple, batch.stacks[..., 0].tolist())) == {
        (6, 6), (6, 7), (104, 105), (105, 106), (106, 107),
    }  # fmt: skip


def test_the_loss_is_double_q_with_a_widened_gap():
    def make_network(value, advantages):
        network = QNetwork(VectorEncoder(1), 16, 2, torch.float32)
        network.head.load_state_dict(
            {"weight": torch.zeros(3, 8), "bias": torch.tensor([value, *advantages])}
        )
        return network

    agent = make_dqn(0, {"kind": "gym"}, batch=1, gap=0.5)
    target_network = make_network(20.0, [10, -10])  # Q-values 30, 10
    learner = Learner(agent.settings.agent, target_network, agent.compute_losses, {})
    learner.online.load_state_dict(make_network(2.0, [-1, 1]).state_dict())  # online: 1, 3
    stacks = np.zeros((1, 1, 1), np.float32)
    batch = Transitions(stacks, np.array([0]), np.float32([4]), np.float32([0.5]), stacks)
    target = 4 + 0.5 * 10 - 0.5 * (3 - 1)
    assert learner.update(batch, 0.1)["loss"] == pytest.approx((target - 1) ** 2 / 2)


def test_each_reward_transform():
    rewards = np.float32([-100, 0, 0.25, 9])
    assert transform_rewards(rewards, "root").tolist() == [-10, 0, 0.25, 3]
    assert transform_rewards(rewards, "clipped").tolist() == [-1, 0, 0.25, 1]
    assert transform_rewards(rewards, "raw").tolist() == rewards.tolist()


@pytest.mark.parametrize(
    ("env", "agent", "steps"),
    [
        ({"kind": "atari", "sticky": 0.25, "time_limit": 150}, {"replay": 1000}, 1300),
        ({"kind": "atari", "game": "Breakout"}, {"sees": "pixels"}, 200),
        ({"kind": "path"}, {}, 200),
    ],
)
def test_a_run_stopped_in_mid_round_and_extended_equals_an_uninterrupted_one(env, agent, steps):
    agent |= {"target_every": 4}
    uninterrupted, first = make_dqn(steps, env, **agent), make_dqn(steps - 100, env, **agent)
    episodes = train(first)
    snapshot, second = first.save(), make_dqn(steps, env, **agent)
    tape = snapshot.replay
    second.load_weights(snapshot.weights)
    second.load(copy.deepcopy(snapshot.training), [(tape.start, tape.read(tape.start, tape.stop))])
    assert episodes + train(second) == train(uninterrupted)
    actual, reference = second.save(), uninterrupted.save()
    assert not torch.equal(actual.weights["head.weight"], snapshot.weights["head.weight"])
    torch.testing.assert_close(actual.weights, reference.weights, rtol=0, atol=0)


def test_it_learns_cartpole():
    fast = {"width": 64, "envs": 8, "batch": 64, "update_every": 8, "explore_steps": 2000}
    fast |= {"lr": 2e-3, "target_every": 25, "prefill": 500, "precision": "float32"}
    agent = make_dqn(8000, {"kind": "gym", "id": "CartPole-v1"}, **fast)

    def evaluate():
        moments = play_episodes(agent, agent.settings, 5)
        return np.mean([e["score"] for moment in moments for e in moment.outcome.episodes.values()])

    untrained = evaluate()
    train(agent)
    assert untrained < 60 and evaluate() > 120
