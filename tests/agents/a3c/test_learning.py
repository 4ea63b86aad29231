import contextlib
import json

import numpy as np
import pytest
import torch

from ridgeline.agents.a3c.worker import RolloutRequest
from ridgeline.agents.base import Context
from ridgeline.agents.common.normalizer import WEIGHTS_KEY
from ridgeline.agents.factory import make_agent, save_agent
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs
from ridgeline.training.worker_pool import WorkerPool


def make_a3c(changes, spawn=None):
    (run,) = expand_runs(PresetRegistry(), ["a3c"], changes)
    return contextlib.closing(make_agent(run.settings, Context(spawn=spawn)))


@pytest.fixture
def worker_pool():
    worker_pool = WorkerPool()
    yield worker_pool
    worker_pool.terminate()


def test_every_update_of_another_process_reaches_the_shared_weights(worker_pool):
    """The other process's updates must move the weights just as they would from within this one."""
    changes = {"agent.workers": 2, "agent.envs": 4, "agent.curiosity": 0.1, "env.gaze": True}
    with make_a3c(changes) as local, make_a3c(changes, worker_pool.spawn) as distributed:
        remote_worker, local_worker = (
            distributed.spawn_worker(1, None),
            local.create_worker(1, None),
        )
        first_workers = [agent.create_worker(0, None) for agent in (local, distributed)]
        expected, actual = (
            [agent.shared.optimizer, agent.shared.intrinsic_rewards[0].optimizer]
            for agent in (local, distributed)
        )
        request = RolloutRequest(20, lr=1e-3)
        for update in range(1, 6):
            for worker in first_workers:
                worker.run_rollout(request)
            before = actual[0].flat_weights.clone()
            while remote_worker.assign_steps(request.step_count, request.lr):
                continue
            remote_worker.receive_results(block=True)
            local_worker.run_rollout(request)
            assert (actual[0].flat_weights != before).float().mean() > 0.1
            for optimizer, reference in zip(actual, expected, strict=True):
                assert optimizer.update_counts.tolist() == [update, update]
                torch.testing.assert_close(optimizer.flat_weights, reference.flat_weights)
                torch.testing.assert_close(optimizer.save(), reference.save())


def test_workers_stop_exactly_on_budget_and_all_take_part(worker_pool):
    with make_a3c(
        {"agent.workers": 2, "env.kind": "gym", "steps": 10**9}, worker_pool.spawn
    ) as agent:
        while not agent.shared.optimizer.update_counts.all():
            step = agent.advance().step
        budget = step + 5003
        agent.settings = type(agent.settings)(steps=budget)
        while not (progress := agent.advance()).finished:
            continue
        assert progress.step == budget
        assert agent.flush_pending_work() is None
        # One observation per step and per reset, from both processes.
        assert save_agent(agent).weights[WEIGHTS_KEY][0, 0] > budget


def test_a_time_limit_is_bootstrapped_and_a_fall_is_not(monkeypatch):
    rollouts = []

    def record_call(rollout, rewards, discount):
        rollouts.append((rewards, rollout.dones, rollout.truncation_values))
        return np.zeros_like(rewards)

    monkeypatch.setattr("ridgeline.agents.a3c.worker.compute_returns", record_call)
    with make_a3c({"env.steps_per_block": 1, "agent.rollout": 30, "agent.envs": 16}) as agent:
        outcomes = [episode["outcome"] for episode in agent.advance().episodes]
    ((rewards, ended, truncation_values),) = rollouts
    assert {"fall", "timeout"} <= set(outcomes)
    assert np.array_equal(truncation_values != 0, ended & (rewards > -0.5))


def test_it_learns_the_path_from_pixels(ridgeline):
    sets = ["steps=80000", "eval.episodes=100", "agent.workers=1"]
    (run,) = json.loads(ridgeline("run", "a3c", "--json", *(f"--set={s}" for s in sets)).stdout)
    assert run["result"]["goal_rate"] > 0.5  # random play never gets there
    rows = json.loads(ridgeline("metrics", run["id"], "--format", "json").stdout)
    logged = {"score", "progress", "goal_rate", "advantage", "entropy", "policy_loss", "value_loss"}
    assert logged <= {name for row in rows for name in row}


def test_it_learns_a_gymnasium_task_from_vectors(ridgeline):
    sets = ["env.kind=gym", "steps=200000", "eval.episodes=20", "agent.workers=1"]
    (run,) = json.loads(ridgeline("run", "a3c", "--json", *(f"--set={s}" for s in sets)).stdout)
    assert run["result"]["score"] > 200  # random play scores 22


def test_it_plays_atari():
    with make_a3c({"env.kind": "atari", "agent.envs": 2, "steps": 25}) as agent:
        assert [agent.advance().step for _ in range(3)] == [10, 20, 25]
        assert agent.act(np.zeros((1, 4, 84, 84, 1), np.uint8)).probabilities.shape == (1, 9)
