"""Print the steady-state steps per second of Stable-Baselines3's A2C, with A3C's network and batch.

Usage: a2c_baseline.py path|atari batched|processes SECONDS

`batched` uses ridgeline's vector environments, so that both sides have the same environment cost.
`processes` uses SB3's own Atari wrappers in a `SubprocVecEnv`.
"""

import sys
import time

import ale_py
import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack
from torch import nn

from harness import COURSE, GAME
from ridgeline.envs.base import View
from ridgeline.envs.factory import make_envs
from ridgeline.settings.schema import Settings
from ridgeline.settings.validation import validate_nested_settings

ENVS = {"path": {"course": COURSE}, "atari": {"game": GAME}}
WARMUP_UPDATES = 3


class FeatureExtractor(BaseFeaturesExtractor):
    def __init__(self, space: Box) -> None:
        super().__init__(space, 256)
        self.layers = nn.Sequential(
            nn.Conv2d(space.shape[0], 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(),
            nn.Flatten(), nn.Linear(2592, 256), nn.ReLU(),
        )  # fmt: skip

    def forward(self, image_space: torch.Tensor) -> torch.Tensor:
        return self.layers(image_space)


class BatchedEnvs(VecEnv):
    def __init__(self, settings: Settings, view: View) -> None:
        self.envs, self.view = make_envs(settings.env, settings.agent.envs, 0, training=True), view
        self.all_indices = np.arange(self.envs.count)
        image_space = Box(0, 255, self.envs.shape(view), np.uint8)
        super().__init__(self.envs.count, image_space, Discrete(len(self.envs.action_names)))

    def reset(self) -> np.ndarray:
        self.envs.reset(self.all_indices)
        return self.envs.observe(self.view, self.all_indices)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple:
        outcome = self.envs.step(self.actions, self.all_indices)
        infos = [{} for _ in self.all_indices]
        for index in np.flatnonzero(outcome.ended):
            final_observation = self.envs.observe(self.view, self.all_indices[[index]])[0]
            is_truncated = bool(outcome.truncated[index])
            infos[index] = {
                "terminal_observation": final_observation,
                "TimeLimit.truncated": is_truncated,
            }
        self.envs.reset(self.all_indices[outcome.ended])
        return self.envs.observe(self.view, self.all_indices), outcome.rewards, outcome.ended, infos

    def get_attr(self, *_: object) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


def make_vector_env(settings: Settings, kind: str, layout: str) -> VecEnv:
    if layout == "batched":
        envs = BatchedEnvs(settings, View(84, grey=kind == "atari"))
    else:
        gymnasium.register_envs(ale_py)
        subprocess_options = {
            "vec_env_cls": SubprocVecEnv,
            "vec_env_kwargs": {"start_method": "fork"},
        }
        envs = make_atari_env(
            f"{GAME}NoFrameskip-v4", settings.agent.envs, seed=0, **subprocess_options
        )
    return VecFrameStack(envs, settings.agent.stack) if settings.agent.stack > 1 else envs


def measure_throughput(kind: str, layout: str, seconds: float) -> float:
    torch.set_flush_denormal(True)
    settings = validate_nested_settings(
        {"agent": {"kind": "a3c"}, "env": {"kind": kind} | ENVS[kind]}, __file__
    )
    model = A2C(
        "CnnPolicy",
        make_vector_env(settings, kind, layout),
        n_steps=settings.agent.rollout,
        ent_coef=settings.agent.entropy,
        policy_kwargs={"features_extractor_class": FeatureExtractor, "net_arch": []},
        device="cpu",
        seed=0,
    )
    model.learn(WARMUP_UPDATES * settings.agent.envs * settings.agent.rollout)
    start_time, start_step = time.perf_counter(), model.num_timesteps
    model.learn(
        10**9, lambda *_: time.perf_counter() < start_time + seconds, reset_num_timesteps=False
    )
    return (model.num_timesteps - start_step) / (time.perf_counter() - start_time)


if __name__ == "__main__":
    print(measure_throughput(sys.argv[1], sys.argv[2], float(sys.argv[3])))
