"""Action spaces, action distributions and recurrent state."""

import contextlib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from ridgeline import api
from ridgeline import extending as rl
from ridgeline.common.playback_messages import PlaybackRequest
from ridgeline.errors import InputError, RidgelineError
from ridgeline.inference.evaluation import play_episodes
from ridgeline.inference.playback import PlaybackSession
from ridgeline.settings.validation import validate_nested_settings

MODULE = """
import gymnasium
import numpy as np
import torch

from ridgeline import extending as rl

class Target(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        return action, -float(np.abs(action - [0.5, -0.5]).sum()), True, False, {}

gymnasium.register("Target-v0", Target)

class CrossEntropyMethod(rl.Agent):
    sight = rl.Sight(rl.View())

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.senses = rl.Senses(rl.make_envs(settings.env, 20, 0, training=True), self.sight)
        self.mean = np.zeros(self.senses.envs.action_space.shape, np.float32)
        self.rng, self.step = np.random.default_rng(0), 0

    def act(self, stacks):
        mean = np.tile(self.mean, (len(stacks), 1))
        return rl.Decision(distribution=rl.DiagonalGaussian(mean, np.full_like(mean, 0.1)))

    def advance(self):
        actions = self.act(self.senses.stacks).distribution.sample(self.rng)
        outcome = self.senses.step(actions)
        self.senses.restart(self.senses.everyone)
        self.mean, self.step = actions[outcome.rewards.argsort()[-5:]].mean(0), self.step + 20
        episodes = list(outcome.episodes.values())
        return rl.Progress(self.step, episodes=episodes, finished=self.step >= self.settings.steps)

    def save(self):
        return rl.Snapshot({"mean": torch.tensor(self.mean)}, self.senses.save())

    def load_weights(self, weights):
        self.mean = weights["mean"].numpy()

    def load(self, training, replay):
        raise NotImplementedError
"""


def make_settings(**env):
    return validate_nested_settings({"env": env}, "")


@pytest.fixture
def make_echo_settings():
    """Settings of an environment with a given action space, which observes its last action."""

    class Echo(gymnasium.Env):
        observation_space = spaces.Box(-9, 9, (2,))

        def reset(self, *, seed=None, options=None):
            return np.zeros(2, np.float32), {}

        def step(self, action):
            assert action in self.action_space
            return np.broadcast_to(action, 2).astype(np.float32), 0.0, False, False, {}

    def register(action_space):
        Echo.action_space = action_space
        gymnasium.register("Echo-v0", Echo, max_episode_steps=3)
        return make_settings(kind="gym", id="Echo-v0")

    yield register
    del gymnasium.registry["Echo-v0"]


def test_a_user_agent_with_box_actions_trains_evaluates_and_can_be_watched(in_process_rpc):
    Path("continuous.py").write_text(MODULE)
    changes = {"agent.kind": "continuous:CrossEntropyMethod", "steps": 400, "eval.episodes": 30}
    changes |= {"env.kind": "gym", "env.id": "continuous:Target-v0"}
    (run,) = api.wait(api.launch("a3c", changes=changes))
    assert (run.state, run.message) == ("finished", "")
    assert run.result.score > -0.3  # the initial policy scores -1
    assert len(set(api.episodes(run, test=True)["score"])) == 30
    frame = PlaybackSession(run.directory).handle_request(PlaybackRequest())
    assert frame.action_heads == [] and frame.vector == pytest.approx((0.5, -0.5), abs=0.4)
    del gymnasium.registry["Target-v0"]


@pytest.mark.parametrize("preset", ["a3c", "dqn", "twm"])
def test_built_in_agents_reject_box_actions_at_launch(root, preset, in_process_rpc):
    with pytest.raises(InputError, match=f"Pendulum-v1 has Box actions, and the agent {preset}"):
        api.launch(preset, changes={"env.kind": "gym", "env.id": "Pendulum-v1"})
    assert not api.find()


@pytest.mark.parametrize(
    ("space", "distribution", "expected"),
    [
        (spaces.Discrete(2, start=5), rl.Categorical(np.eye(2)[[1]]), [6, 6]),
        (
            spaces.MultiDiscrete([3, 2], start=[1, 0]),
            rl.Categorical(np.eye(3)[None, [2, 0]]),
            [3, 0],
        ),
        (spaces.MultiBinary(2), rl.Categorical(np.eye(2)[None]), [0, 1]),
        (
            spaces.Box(-1, 1, (2,)),
            rl.DiagonalGaussian(np.array([[7, 0.5]]), np.zeros((1, 2))),
            [1, 0.5],
        ),
    ],
)
def test_sampled_and_repeated_actions_reach_the_environment(
    make_echo_settings, space, distribution, expected
):
    class Constant:
        sight, initial_state = rl.Sight(rl.View(), hold=2), None

        def act(self, stacks):
            return rl.Decision(distribution=distribution)

    steps = play_episodes(Constant(), make_echo_settings(space), 1)
    assert [step.senses.stacks[0, 0].tolist() for step in steps] == [expected] * 3


def test_recurrent_state_is_carried_per_environment_and_reset_with_the_episode():
    class StepCounter:
        sight, initial_state = rl.Sight(rl.View()), np.zeros(1)

        def act(self, stacks, state):
            return rl.Decision(np.full((len(stacks), 2), 0.5), values=state[:, 0], state=state + 1)

    episode_steps = np.zeros(3)
    for step in play_episodes(StepCounter(), make_settings(kind="gym"), 9, env_count=3):
        assert step.decision.values.tolist() == episode_steps[step.env_indices].tolist()
        episode_steps[step.env_indices] = (
            episode_steps[step.env_indices] + 1
        ) * ~step.outcome.ended


def test_unbatched_distribution_raises_a_descriptive_error():
    class Unbatched:
        sight, initial_state = rl.Sight(rl.View()), None

        def act(self, stacks):
            return rl.Decision(distribution=rl.DiagonalGaussian(np.zeros((len(stacks), 1)), 0.1))

    with pytest.raises(RidgelineError, match="one row per observation"):
        next(play_episodes(Unbatched(), make_settings(kind="gym", id="Pendulum-v1"), 2))


@pytest.mark.parametrize(
    ("env", "view", "is_image"),
    [
        ({"kind": "path"}, rl.View(32), True),
        ({"kind": "atari"}, rl.View(32, grey=True), True),
        ({"kind": "atari"}, rl.View(memory=True), False),
        ({"kind": "gym", "id": "ALE/Pong-v5"}, rl.View(32), True),
        ({"kind": "gym", "id": "CartPole-v1"}, rl.View(32), False),
        ({"kind": "gym", "id": "Blackjack-v1"}, rl.View(), False),
    ],
)
def test_observations_and_actions_match_their_spaces(env, view, is_image):
    with contextlib.closing(rl.make_envs(make_settings(**env).env, 1, 0, training=False)) as envs:
        space = envs.get_observation_space(view)
        assert rl.Senses(envs, rl.Sight(view)).stacks[0, 0] in space
        assert isinstance(space, rl.ImageSpace) == is_image
        assert envs.action_space == spaces.Discrete(len(envs.action_names))
