"""A project whose reward is a constant in a second module, so a score identifies the code."""

import itertools
from pathlib import Path

from ridgeline import api

ENVIRONMENT_SOURCE = """
import os
import gymnasium
import numpy as np
from prices import PRICE

class Shop(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)
    step_count = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == int(os.environ.get("SIGNAL_STEP", 0)):
            os.kill(os.getpid(), int(os.environ["SIGNAL_NUMBER"]))
        return np.zeros(2, np.float32), float(PRICE), True, False, {}

gymnasium.register("Shop-v0", Shop)
"""
SETTINGS = {
    "env.kind": "gym",
    "env.id": "shop:Shop-v0",
    "steps": 32,
    "eval.episodes": 10,
    "agent.workers": 1,
    "agent.envs": 2,
    "agent.rollout": 4,
}


def write_project(directory, price):
    Path(directory).mkdir(exist_ok=True)
    Path(directory, "shop.py").write_text(ENVIRONMENT_SOURCE)
    Path(directory, "prices.py").write_text(f"PRICE = {price}\n")


def format_set_options(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def launch_run(seed=0, changes=None, **options):
    """Queue one run of the project. Under the `forks` fixture it stays queued."""
    (run,) = api.launch("a3c", changes=SETTINGS | (changes or {}), seeds=[seed], **options)
    return run


def read_scores(run):
    """The scores of the training episodes, without consecutive repeats."""
    return [score for score, _ in itertools.groupby(api.episodes(run)["score"].tolist())]
