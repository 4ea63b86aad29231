"""Evaluation of agents on the path task."""

import contextlib

import numpy as np
import pytest

from ridgeline.agents.base import Context, Decision
from ridgeline.agents.common.frame_stack import Sight
from ridgeline.agents.factory import make_agent
from ridgeline.common.course import parse_course
from ridgeline.envs.base import View
from ridgeline.envs.path.task import is_held_out
from ridgeline.inference.evaluation import play_episodes
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs


def resolve_settings(presets, changes):
    (run,) = expand_runs(PresetRegistry(), presets, changes)
    return run.settings


@pytest.mark.parametrize("presets", [["a3c"], ["dqn", "path"], ["twm", "tiny", "path"]], ids=str)
def test_every_agent_controls_gaze_and_is_evaluated_on_held_out_courses(presets):
    env = {"gaze": True, "speeds": [0.5, 1], "course": "random", "training_courses": 2}
    settings = resolve_settings(
        presets, {f"env.{k}": v for k, v in (env | {"steps_per_block": 1}).items()}
    )
    with contextlib.closing(make_agent(settings, Context())) as agent:
        assert agent.advance().step > 0
        steps = list(play_episodes(agent, settings, 4))
    assert steps[0].decision.probabilities.shape == (4, 27)
    episodes = [episode for step in steps for episode in step.outcome.episodes.values()]
    assert [is_held_out(parse_course(episode["course"])) for episode in episodes] == [True] * 4
    assert all(episode["pitches"] for episode in episodes)


def test_policy_is_not_called_during_action_repeat():
    class UniformPolicy:
        sight, initial_state, observation_count = Sight(View(16), hold=4), None, 0

        def act(self, stacks):
            self.observation_count += len(stacks)
            return Decision(np.full((len(stacks), 6), 1 / 6), np.zeros(len(stacks)))

    policy = UniformPolicy()
    steps = play_episodes(policy, resolve_settings(["a3c"], {}), 10, env_count=3)
    lengths = [e["length"] for step in steps for e in step.outcome.episodes.values()]
    assert policy.observation_count == sum(-(-length // 4) for length in lengths)
