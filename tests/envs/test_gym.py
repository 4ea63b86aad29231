import numpy as np
import pytest

from ridgeline.envs.base import View
from ridgeline.envs.gym import GymEnvs
from ridgeline.errors import InputError
from ridgeline.settings.environments import GymSettings

ENV_INDICES = np.arange(2)


def start_envs(name, seed=0):
    envs = GymEnvs(GymSettings(id=name), 2, seed)
    envs.reset(ENV_INDICES)
    return envs


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("CartPole-v1", (4,), np.float32),
        ("FrozenLake-v1", (16,), np.float32),
        ("Blackjack-v1", (45,), np.float32),
        ("ALE/Pong-v5", (48, 48, 1), np.uint8),
    ],
)
def test_observations_are_images_or_flat_vectors(name, shape, dtype):
    envs, view = start_envs(name), View(48, grey=True)
    observations = envs.observe(view, ENV_INDICES)
    assert (envs.shape(view), observations.shape[1:], observations.dtype) == (shape, shape, dtype)


def test_each_environment_has_its_own_seed():
    first, repeated = (start_envs("CartPole-v1").observe(View(), ENV_INDICES) for _ in range(2))
    assert np.array_equal(first, repeated) and not np.array_equal(*first)


def test_an_episode_is_reported_when_the_time_limit_truncates_it():
    envs, indices = start_envs("MountainCar-v0"), np.array([1])
    outcomes = [envs.step(np.array([1]), indices) for _ in range(200)]
    assert [o.episodes for o in outcomes if o.ended[0]] == [{1: {"score": -200, "length": 200}}]
    assert outcomes[-1].truncated[0] and not outcomes[-1].terminated[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cartpol-v1", "Did you mean 'CartPole-v1'"),
        ("no such thing!", "has no environment"),
    ],
)
def test_an_unknown_id_raises_an_input_error(name, message):
    with pytest.raises(InputError, match=message):
        start_envs(name)


def test_box_actions_have_no_names():
    with pytest.raises(InputError, match="Pendulum-v1 has Box actions, and this needs Discrete"):
        _ = start_envs("Pendulum-v1").action_names
