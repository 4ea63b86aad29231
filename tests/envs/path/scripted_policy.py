"""A scripted policy and shared functions for the path tests."""

import math

import numpy as np

from ridgeline.common.course import parse_course
from ridgeline.envs.base import View
from ridgeline.envs.factory import make_path_envs
from ridgeline.settings.environments import PathSettings

LEFT, WAIT, RIGHT, FORWARD_LEFT, FORWARD, FORWARD_RIGHT = range(6)
FIRST_ENV = np.arange(1)


def make_simulator(**settings):
    """Return a simulator of one environment, already reset."""
    envs = make_path_envs(PathSettings(**settings), 1, seed=0)
    envs.reset(FIRST_ENV)
    return envs


def get_frame(envs, size=None, grey=False):
    return envs.observe(View(size, grey), FIRST_ENV)[0].astype(int)


def take_action(envs, action):
    return envs.step(np.array([action]), FIRST_ENV)


def choose_scripted_action(info):
    """Move towards the next block, turning without moving if the yaw error is large."""
    blocks = parse_course(info["course"]).blocks
    x, z = blocks[round(info["progress"] / 100 * (len(blocks) - 1)) + 1]
    target_yaw = math.degrees(math.atan2(info["x"] - x - 0.5, z + 0.5 - info["z"]))
    yaw_error = math.remainder(target_yaw - info["yaw"], 360)
    return FORWARD if abs(yaw_error) < 20 else RIGHT if yaw_error > 0 else LEFT


def play_episode(envs, policy=choose_scripted_action):
    """Reset, play one episode, and return its rewards and its last `Outcome`."""
    envs.reset(FIRST_ENV)
    rewards = []
    while True:
        outcome = take_action(envs, policy(envs.get_info(0)))
        rewards.append(float(outcome.rewards[0]))
        if outcome.ended[0]:
            return rewards, outcome
