import contextlib
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import ridgeline.envs  # noqa: F401 - registers the id
from envs.path.scripted_policy import FORWARD, WAIT, choose_scripted_action

ENV_ID = "ridgeline/Path-v0"
VECTORIZATION_MODES = [None, "vector_entry_point", "sync", "async"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{}, {"course": "random", "gaze": True, "textures": "random"}])
def test_env_checker_passes_without_warnings(settings):
    check_env(gymnasium.make(ENV_ID, **settings).unwrapped)


def test_scripted_policy_reaches_goal_from_info():
    env = gymnasium.make(ENV_ID, course="3, l2", pitch=np.float32(-30), render_mode="rgb_array")
    (frame, info), terminated = env.reset(), False
    while not terminated:
        frame, _, terminated, _, info = env.step(choose_scripted_action(info))
    assert (info["outcome"], info["score"], info["pitch"]) == ("goal", 1.4, -30)
    assert np.array_equal(env.render(), frame)


@pytest.mark.parametrize("max_episode_steps", [None, -1, 20, 1000])
def test_native_vector_env_matches_sync_vector_env(max_episode_steps):
    keywords = {"steps_per_block": 1, "max_episode_steps": max_episode_steps}
    native = gymnasium.make_vec(ENV_ID, 5, **keywords)
    sync = gymnasium.make_vec(ENV_ID, 5, vectorization_mode="sync", **keywords)
    assert type(native).__name__ == "PathVectorEnv"
    assert np.array_equal(native.reset(seed=0)[0], sync.reset(seed=0)[0])
    outcomes = set()
    for actions in np.random.default_rng(0).integers(6, size=(200, 5)):
        *transition, info = native.step(actions)
        assert all(map(np.array_equal, transition, sync.step(actions)[:4]))
        outcomes.update(info["outcome"][info["_outcome"]] if info else ())
    assert outcomes == {"fall", "timeout"}


@pytest.mark.parametrize("mode", VECTORIZATION_MODES)
@pytest.mark.parametrize("render_mode", ["rgb_array", "rgb_array_list"])
def test_make_vec_accepts_the_keywords_of_make(mode, render_mode):
    keywords = {"max_episode_steps": 2, "disable_env_checker": True, "render_mode": render_mode}
    with contextlib.closing(gymnasium.make_vec(ENV_ID, 2, mode, **keywords)) as original:
        spec = original.spec
    with contextlib.closing(gymnasium.make_vec(spec)) as envs:
        envs.reset(seed=0)
        truncations = [envs.step([WAIT, FORWARD])[3].tolist() for _ in range(5)]
        assert truncations == [[flag] * 2 for flag in (False, True, False, False, True)]
        frame_axis = (3,) if render_mode == "rgb_array_list" else ()  # The reset and two steps.
        assert np.shape(envs.render()) == (2, *frame_axis, 84, 84, 3)


@pytest.mark.parametrize("mode", [None, "sync"])
def test_goal_on_the_last_allowed_step_both_terminates_and_truncates(mode):
    envs = gymnasium.make_vec(ENV_ID, 1, mode, course="2", max_episode_steps=2)
    envs.reset()
    envs.step([FORWARD])
    _, _, terminated, truncated, info = envs.step([FORWARD])
    assert (terminated[0], truncated[0], info["outcome"][0]) == (True, True, "goal")


@pytest.mark.parametrize("max_episode_steps", [0, -2, 2.5, "5"])
def test_invalid_max_episode_steps_is_rejected(max_episode_steps):
    with pytest.raises(ValueError, match=r"max_episode_steps.*positive integer"):
        gymnasium.make_vec(ENV_ID, max_episode_steps=max_episode_steps)


def test_vector_env_flattens_gaze_into_one_discrete_space():
    envs = gymnasium.make_vec(ENV_ID, 2, gaze=True, pitch=0, course="2", steps_per_block=1)
    envs.reset()
    assert envs.single_action_space.n == 18
    info = [envs.step([7, 13])[4] for _ in range(2)][-1]  # wait+up, wait+down
    assert info["pitch"].tolist() == [13.5, -13.5]


def test_vector_env_seed_reproduces_courses():
    envs = gymnasium.make_vec(ENV_ID, 3, course="random")
    first = envs.reset(seed=1)[0]
    assert not np.array_equal(envs.reset()[0], first)
    assert np.array_equal(envs.reset(seed=1)[0], first)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pich": 0}, "env.pitch"),
        ({"pitch": 100}, "-90 to 90"),
        ({"speeds": [0.1, 0.2, 0.3, 0.4, 0.5]}, "env.speeds has 5 values. Give 1 to 4"),
        ({"turn_rates": []}, "env.turn_rates has 0 values"),
        ({"course": "5,R1,R3"}, "segment 3"),
    ],
)
def test_invalid_setting_error_names_the_cause(settings, cause):
    with pytest.raises(ValueError, match=cause):
        gymnasium.make(ENV_ID, **settings)


@pytest.mark.parametrize("action", [-1, 6, 0.5])
def test_invalid_action_is_rejected(action):
    env = gymnasium.make(ENV_ID).unwrapped
    env.reset()
    with pytest.raises(ValueError, match="0 to 5"):
        env.step(action)


def test_registering_loads_neither_numba_nor_torch():
    code = "import sys, ridgeline.envs; sys.exit(bool({'numba', 'torch'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
