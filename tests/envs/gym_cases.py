"""Small Gymnasium environments with configurable spaces and faults."""

import random
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Signal(gymnasium.Env):
    """Rewards the action that equals a bit, which the observation shows as `offset + bit`."""

    action_space = spaces.Discrete(2)
    open_count: ClassVar[int] = 0
    max_open_count: ClassVar[int] = 0

    def __init__(self, offset=0.0, length=4, fault="", final_info=None, **Extra):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.offset, self.length, self.fault, self.extra = offset, length, fault, Extra
        self.final_info, self.is_open = final_info or {}, True
        Signal.open_count += 1
        Signal.max_open_count = max(Signal.max_open_count, Signal.open_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return (
            self.sample_observation() if self.fault == "reset" else (self.sample_observation(), {})
        )

    def step(self, action):
        self.step_count += 1
        is_correct, is_last = action == self.bit, self.step_count == self.length
        reward = {"array": np.array([[0.5]]), "pair": [1, 2], "nan": np.nan}.get(self.fault, 1)
        info = self.final_info | {"is_success": is_correct}
        if self.fault == "step":
            return self.sample_observation(), reward, is_last, info
        return self.sample_observation(), reward * int(is_correct), is_last, False, info

    def close(self):
        Signal.open_count -= self.is_open
        self.is_open = False

    def sample_observation(self):
        self.bit = int(self.np_random.integers(2))
        if self.fault == "global":
            self.bit = (random.getrandbits(1) + np.random.randint(2)) % 2
        return np.array([self.offset + self.bit], np.float32)


class Constant(gymnasium.Env):
    """Always returns `observation`, whatever `space` declares."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, observation):
        self.observation_space, self.observation = space, observation

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, True, False, {}


class AddBlankImage(gymnasium.ObservationWrapper):
    def __init__(self, env, size=32):
        super().__init__(env)
        self.image = np.zeros((2, size, size), np.float32)
        image_space = spaces.Box(0, 1, self.image.shape, np.float32)
        self.observation_space = spaces.Dict(camera=image_space, state=env.observation_space)

    def observation(self, observation):
        return {"camera": self.image.copy(), "state": observation}


gymnasium.register("Signal-v0", Signal)
