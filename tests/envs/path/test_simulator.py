import os
import random
import subprocess
import sys

import numpy as np
import pytest

from envs.path.scripted_policy import (
    FIRST_ENV,
    FORWARD,
    FORWARD_LEFT,
    WAIT,
    make_simulator,
    play_episode,
    take_action,
)
from ridgeline.common.course import DEFAULT_COURSE, generate_random_course, parse_course
from ridgeline.envs.base import View
from ridgeline.envs.factory import make_path_envs
from ridgeline.envs.path.physics import find_block_index, make_lane_boxes
from ridgeline.settings.environments import PathSettings

RANDOMIZED_SETTINGS = PathSettings(
    course="random",
    textures=("classic", "random"),
    brightness=(0.7, 1.3),
    bobbing=(False, True),
    action_delay=(0, 1, 3),
    gaze=True,
)


def play_randomly(envs, steps, seed, env_indices=None):
    """Return each step's (frame, reward, episode) by environment, under a uniform policy."""
    rng, transitions = np.random.default_rng(seed), []
    env_indices = np.arange(envs.count) if env_indices is None else env_indices
    for _ in range(steps):
        outcome = envs.step(
            rng.integers(len(envs.action_names), size=envs.count)[env_indices], env_indices
        )
        frames = envs.observe(View(16), env_indices)
        transitions.append(
            {
                index: (frames[i].tobytes(), outcome.rewards[i], outcome.episodes.get(index))
                for i, index in enumerate(env_indices.tolist())
            }
        )
        envs.reset(env_indices[outcome.ended])
    return transitions


def make_batch(settings, seed=0):
    envs = make_path_envs(settings, 4, seed)
    envs.reset(np.arange(4))
    return envs


@pytest.mark.parametrize("course", [DEFAULT_COURSE, "2", "1,R1", "3,L2,L5,L4,L7", "2,L1,R1,L1,R1"])
def test_goal_return_is_block_rewards_plus_goal_reward(course):
    blocks = len(parse_course(course).blocks)
    rewards, outcome = play_episode(make_simulator(course=course))
    episode = outcome.episodes[0]
    assert (outcome.terminated[0], outcome.truncated[0]) == (True, False)
    assert (episode["outcome"], episode["progress"]) == ("goal", 100)
    assert episode["length"] == len(rewards)
    assert episode["score"] == pytest.approx(0.1 * (blocks - 1) + 1) == sum(rewards)
    assert "course" not in episode


def test_fall_is_penalized_and_recorded_at_the_edge():
    rewards, outcome = play_episode(make_simulator(), lambda _: FORWARD)
    episode = outcome.episodes[0]
    assert (outcome.terminated[0], rewards[-1]) == (True, -1)
    assert (episode["outcome"], episode["score"], episode["progress"]) == ("fall", -0.5, 20)
    assert episode["x"] == 0.5
    assert 6.3 < episode["z"] < 7


def test_the_time_limit_truncates():
    rewards, outcome = play_episode(make_simulator(), lambda _: WAIT)
    assert (outcome.terminated[0], outcome.truncated[0]) == (False, True)
    assert (rewards, outcome.episodes[0]["outcome"]) == ([0] * 12 * 26, "timeout")


def test_zero_block_reward_leaves_only_terminal_rewards():
    rewards, outcome = play_episode(make_simulator(block_reward=0))
    assert (set(rewards[:-1]), rewards[-1], outcome.episodes[0]["progress"]) == ({0}, 1, 100)
    _, outcome = play_episode(make_simulator(block_reward=0), lambda _: FORWARD)
    assert outcome.episodes[0]["score"] == -1


def test_block_is_rewarded_once():
    envs = make_simulator(course="20")
    first = [take_action(envs, FORWARD).rewards[0] for _ in range(10)]
    envs.bodies["z"] = 0.5
    repeated = [take_action(envs, FORWARD).rewards[0] for _ in range(8)]
    assert (sum(first), sum(repeated)) == (pytest.approx(0.4), 0)


@pytest.mark.parametrize("seed", range(4))
def test_find_block_index_returns_highest_overlapped_index(seed):
    rng = random.Random(seed)
    course = generate_random_course(rng)
    lane = make_lane_boxes(course).view(np.recarray)
    for block in course.blocks * 20:
        x, z = (coordinate + rng.uniform(-0.5, 1.5) for coordinate in block)
        overlapped = [
            index
            for index, other in enumerate(course.blocks)
            if abs(other.x + 0.5 - x) < 0.8 and abs(other.z + 0.5 - z) < 0.8
        ]
        assert find_block_index.py_func(lane, x, z) == max(overlapped, default=-1)


def test_random_courses_change_each_episode_and_are_solvable():
    envs = make_simulator(course="random")
    episodes = [play_episode(envs)[1].episodes[0] for _ in range(5)]
    assert len({episode["course"] for episode in episodes}) == 5
    assert {(episode["outcome"], episode["score"]) for episode in episodes} == {("goal", 3.5)}


def test_info_reports_pose_and_progress():
    envs = make_simulator(pitch=-30)
    for _ in range(3):
        take_action(envs, FORWARD_LEFT)
    info = envs.get_info(0)
    assert info.pop("x") > 0.5 < info.pop("z")
    assert info == {"yaw": -54, "pitch": -30, "progress": 4, "course": DEFAULT_COURSE}


def test_domain_randomization_is_sampled_per_episode():
    envs = make_path_envs(RANDOMIZED_SETTINGS, 100, seed=0)
    envs.reset(np.arange(100))
    assert set(envs.bodies["delay"]) == {0, 1, 3}
    assert set(envs.scenes["brightness"]) == {0.7, 1.3}
    assert set(envs.scenes["bobbing"]) == {False, True}
    assert 30 < (envs.scenes["lane"] == 0).sum() < 70


def test_trajectories_depend_on_seed_and_not_on_other_envs():
    full_batch = play_randomly(make_batch(RANDOMIZED_SETTINGS), 100, seed=1)
    subset = play_randomly(
        make_batch(RANDOMIZED_SETTINGS), 100, seed=1, env_indices=np.array([3, 1])
    )
    assert subset == [{index: step[index] for index in (3, 1)} for step in full_batch]
    assert play_randomly(make_batch(RANDOMIZED_SETTINGS, seed=5), 100, seed=1) != full_batch


@pytest.mark.parametrize("settings", [PathSettings(), RANDOMIZED_SETTINGS])
def test_loaded_state_resumes_exactly(settings):
    envs = make_batch(settings, seed=2**70)
    play_randomly(envs, 57, seed=1)
    state = envs.save()
    expected = play_randomly(envs, 150, seed=2)
    resumed = make_path_envs(settings, 4, seed=99)
    resumed.load(state)
    assert play_randomly(resumed, 150, seed=2) == expected


def test_state_without_gaze_fields_resumes_exactly():
    settings = PathSettings(pitch=-30, action_delay=(1, 2))
    envs, resumed = make_batch(settings), make_path_envs(settings, 4, seed=99)
    play_randomly(envs, 20, seed=1)
    state = envs.save()
    state["scenes"]["pitch"] = state["bodies"].pop("pitch")
    del state["bodies"]["looks"], state["referee"]["gaze"]
    resumed.load(state)
    assert play_randomly(resumed, 50, seed=2) == play_randomly(envs, 50, seed=2)


def test_an_index_out_of_range_raises():
    envs = make_batch(PathSettings())
    with pytest.raises(IndexError):
        envs.step(np.array([0]), np.array([4]))
    with pytest.raises(IndexError):
        envs.step(np.array([6]), FIRST_ENV)
    with pytest.raises(IndexError):
        envs.observe(View(), np.array([4]))


def test_three_processes_share_one_compilation(tmp_path):
    code = (
        "from ridgeline.envs.path.rendering import _render_batch; "
        "print(sum(_render_batch.stats.cache_misses.values()))"
    )
    environment = os.environ | {"RIDGELINE_CACHE": str(tmp_path / "cache")}
    processes = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=environment)
        for _ in range(3)
    ]
    assert sorted(int(process.communicate()[0]) for process in processes) == [0, 0, 1]
    assert list((tmp_path / "cache").rglob("*.nbc"))
