"""An environment that fails while a file `nan` or `oom` exists in the working directory."""

import math
from pathlib import Path

import gymnasium
import numpy as np


class Faulty(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_image(), {}

    def step(self, action):
        if Path("oom").exists():
            np.empty(2**60, np.uint8)
        reward = math.nan if Path("nan").exists() else float(action)
        return self._sample_image(), reward, False, False, {}

    def _sample_image(self):
        return self.np_random.integers(256, size=(16, 16, 3), dtype=np.uint8)


gymnasium.register("Faulty-v0", Faulty, max_episode_steps=10)
