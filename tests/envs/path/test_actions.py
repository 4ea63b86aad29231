"""Gaze actions, fractional speeds and fractional turn rates."""

import numpy as np
import pytest

from envs.path.scripted_policy import (
    FIRST_ENV,
    FORWARD,
    choose_scripted_action,
    get_frame,
    make_simulator,
    play_episode,
    take_action,
)

MOVEMENT_NAMES = ("left", "wait", "right", "forward-left", "forward", "forward-right")
UP, DOWN = 6, 12  # Offsets added to a movement action.


def repeat_action(envs, name, count=1):
    for _ in range(count):
        take_action(envs, envs.action_names.index(name))
    return envs.get_info(0)


def test_gaze_adds_an_action_head_and_preserves_movement_indices():
    assert make_simulator().action_heads == (MOVEMENT_NAMES,)
    envs = make_simulator(gaze=True)
    assert envs.action_heads == (("hold", "up", "down"), MOVEMENT_NAMES)
    expected = [name + suffix for suffix in ("", "+up", "+down") for name in MOVEMENT_NAMES]
    assert list(envs.action_names) == expected


def test_gaze_actions_render_like_the_same_fixed_pitch():
    envs, fixed = make_simulator(gaze=True, pitch=0), make_simulator(pitch=-45)
    assert repeat_action(envs, "forward-left+down", 5) == repeat_action(fixed, "forward-left", 5)
    assert np.array_equal(get_frame(envs), get_frame(fixed))


def test_pitch_is_clamped_and_restored_on_reset():
    envs = make_simulator(gaze=True, pitch=-10, gaze_rate=1)
    assert repeat_action(envs, "wait+down", 8)["pitch"] == -90
    assert repeat_action(envs, "wait+up")["pitch"] == -72
    assert repeat_action(envs, "wait+up", 12)["pitch"] == 90
    envs.reset(FIRST_ENV)
    assert envs.get_info(0)["pitch"] == -10


def test_gaze_actions_do_not_change_rewards():
    rewards, _ = play_episode(
        make_simulator(gaze=True), lambda info: choose_scripted_action(info) + DOWN
    )
    assert rewards == play_episode(make_simulator())[0]


@pytest.mark.parametrize(("block_count", "bin_count"), [(20, 20), (96, 32)])
def test_an_episode_records_its_pitch_along_the_course(block_count, bin_count):
    def look_down_from_halfway(info):
        return choose_scripted_action(info) + DOWN * (info["progress"] > 50)

    envs = make_simulator(gaze=True, pitch=0, gaze_rate=1, course=str(block_count))
    play_episode(envs, lambda info: choose_scripted_action(info) + UP)  # Must be cleared by reset.
    episode = play_episode(envs, look_down_from_halfway)[1].episodes[0]
    pitches, half = episode["pitches"], bin_count // 2
    assert len(pitches) == bin_count
    assert (set(pitches[:half]), set(pitches[half + 3 :])) == ({0}, {-90})
    assert -50 < episode["pitch"] < -30


def test_pitch_bins_end_at_the_fall():
    episode = play_episode(make_simulator(gaze=True), lambda _: FORWARD)[1].episodes[0]
    assert (episode["pitches"], episode["pitch"]) == ([-45] * 6, -45)


def test_speeds_and_turn_rates_are_fractions_of_the_maximum():
    settings = {"course": "50", "speeds": (1, 0.5, 0.5), "turn_rates": (1, 0.25)}
    envs = make_simulator(**settings)
    assert envs.action_names[:6] == ("left", "left25", "wait", "right25", "right", "forward50-left")
    assert len(envs.action_names) == 15
    assert repeat_action(envs, "right25", 2)["yaw"] == 9
    for name, expected_speed in (("forward", 4.317), ("forward50", 4.317 / 2)):
        envs = make_simulator(**settings)
        start = repeat_action(envs, name, 10)["z"]
        distance = repeat_action(envs, name, 10)["z"] - start
        assert distance == pytest.approx(expected_speed, abs=0.002)
