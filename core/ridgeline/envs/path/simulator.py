"""The built-in simulator of the path, and its Gymnasium interface `ridgeline/Path-v0`.

N environments.
"""

import random
import secrets
from typing import Any

import gymnasium
import msgspec
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from ridgeline.envs.base import Indices, Outcome, View
from ridgeline.envs.path.physics import (
    TICK_SECONDS,
    TICKS_PER_STEP,
    get_frame_shape,
    make_initial_bodies,
    simulate_ticks,
)
from ridgeline.envs.path.rendering import SCENE_DTYPE, render_frames
from ridgeline.envs.path.task import PathEnvs, restore_record_fields, split_record_fields
from ridgeline.envs.path.textures import build_texture_atlas, sample_texture_indices
from ridgeline.errors import InputError
from ridgeline.settings.environments import PathSettings
from ridgeline.settings.validation import attach_origin, validate_settings


class Simulator(PathEnvs):
    """Steps and renders a batch of environments in compiled code."""

    def __init__(
        self, settings: PathSettings, count: int, seed: int, training: bool = True
    ) -> None:
        super().__init__(settings, count, training)
        self.seed = seed
        self.atlas = build_texture_atlas("random" in settings.textures)
        self.scenes = np.zeros(count, dtype=SCENE_DTYPE)
        self.episode_counts = np.zeros(count, dtype=np.int64)
        """Episodes started per environment. With `seed`, it seeds the next episode's sampling."""

        choices = (settings.textures, settings.brightness, settings.bobbing, settings.action_delay)
        self._is_randomized = (
            self.task.has_random_courses
            or "random" in settings.textures
            or max(map(len, choices)) > 1
        )
        self._initial_body = make_initial_bodies(1, settings.pitch)
        self._initial_body["delay"] = settings.action_delay[0]
        self.scenes[:] = self._sample_scene(random.Random(seed))

    def reseed(self, seed: int) -> None:
        """Make subsequent episodes equal those of a new simulator with `seed`."""
        self.seed = seed
        self.episode_counts[:] = 0

    def reset(self, env_indices: Indices) -> None:
        self.bodies[env_indices] = self._initial_body
        self.task.reset(env_indices)
        if self._is_randomized:
            for index in env_indices.tolist():
                rng = random.Random(f"{self.seed} {index} {self.episode_counts[index]}")
                self.episode_counts[index] += 1
                self.task.sample_course(index, rng)
                self.scenes[index] = self._sample_scene(rng)
                self.bodies["delay"][index] = rng.choice(self.settings.action_delay)

    def step(self, actions: Indices, env_indices: Indices) -> Outcome:
        env_indices = np.ascontiguousarray(env_indices, dtype=np.int64)
        controls = self.action_set.controls.take(actions, axis=0)
        simulate_ticks(self.bodies, self.task.lanes, env_indices, controls, TICKS_PER_STEP)
        return self.task.compute_outcome(self.bodies, env_indices)

    def observe(self, view: View, env_indices: Indices) -> NDArray[np.uint8]:
        env_indices = np.ascontiguousarray(env_indices, dtype=np.int64)
        return render_frames(
            self.bodies, self.scenes, self.task.lanes, self.atlas, view, env_indices
        )

    def save(self) -> dict[str, Any]:
        return {
            "seed": str(self.seed),  # It can exceed 64 bits.
            "begun": self.episode_counts.copy(),
            "bodies": split_record_fields(self.bodies),
            "scenes": split_record_fields(self.scenes),
            "referee": self.task.save(),
        }

    def load(self, state: dict[str, Any]) -> None:
        self.seed = int(state["seed"])
        self.episode_counts[:] = state["begun"]
        restore_record_fields(self.bodies, state["bodies"])
        self.task.load(state["referee"])
        restore_record_fields(self.scenes, state["scenes"])

    def _sample_scene(self, rng: random.Random) -> tuple[Any, ...]:
        settings = self.settings
        return (
            rng.choice(settings.brightness),
            rng.choice(settings.bobbing),
            *sample_texture_indices(rng.choice(settings.textures), rng),
        )


Frames = NDArray[np.uint8]
Info = dict[str, Any]

_METADATA = {"render_modes": ["rgb_array"], "render_fps": round(1 / TICK_SECONDS / TICKS_PER_STEP)}
_VIEW = View()


class PathEnv(gymnasium.Env[Frames, np.int64]):
    """Keyword arguments are the `env.*` settings, such as `pitch` and `course`.

    With `training=False`, random courses are sampled from the held-out split.
    """

    metadata = _METADATA

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self.render_mode = render_mode
        self.observation_space = Box(0, 255, get_frame_shape(_VIEW), np.uint8)
        self._simulator = _make_simulator(1, **settings)
        self.action_space = Discrete(len(self._simulator.action_names))
        self._env_indices: Indices = np.arange(1)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Frames, Info]:
        super().reset(seed=seed)
        if seed is not None:
            self._simulator.reseed(seed)
        self._simulator.reset(self._env_indices)
        return self._render_frame(), self._simulator.get_info(0)

    def step(self, action: np.int64) -> tuple[Frames, float, bool, bool, Info]:
        """The last step's info also holds the episode's `outcome`, `score` and `length`."""
        outcome = self._simulator.step(
            _validate_actions([action], self._simulator), self._env_indices
        )
        return (
            self._render_frame(),
            float(outcome.rewards[0]),
            bool(outcome.terminated[0]),
            bool(outcome.truncated[0]),
            outcome.episodes.get(0, {}) | self._simulator.get_info(0),
        )

    def render(self) -> Any:
        return self._render_frame() if self.render_mode else None

    def _render_frame(self) -> Frames:
        frame: Frames = self._simulator.observe(_VIEW, self._env_indices)[0]
        return frame


class PathVectorEnv(VectorEnv[Frames, Indices, NDArray[Any]]):
    """Steps all N environments in one call, with Gymnasium's next-step autoreset."""

    metadata = _METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        **settings: Any,
    ) -> None:
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_observation_space = Box(0, 255, get_frame_shape(_VIEW), np.uint8)
        self._simulator = _make_simulator(num_envs, **settings)
        self.single_action_space = Discrete(len(self._simulator.action_names))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._env_indices: Indices = np.arange(num_envs)
        self._ended = np.zeros(num_envs, dtype=np.bool_)
        self._max_episode_steps = None if max_episode_steps == -1 else max_episode_steps
        if self._max_episode_steps is not None:
            if not isinstance(self._max_episode_steps, int) or self._max_episode_steps < 1:
                raise ValueError(
                    f"max_episode_steps is {max_episode_steps!r}. Use a positive integer, or None."
                )
            task = self._simulator.task
            task.time_limit = min(task.time_limit, self._max_episode_steps)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Frames, Info]:
        super().reset(seed=seed)
        if seed is not None:
            self._simulator.reseed(seed)
        env_indices = self._env_indices[(options or {}).get("reset_mask", slice(None))]
        self._simulator.reset(env_indices)
        self._ended[env_indices] = False
        return self._simulator.observe(_VIEW, self._env_indices), {}

    def step(
        self, actions: Indices
    ) -> tuple[Frames, NDArray[Any], NDArray[Any], NDArray[Any], Info]:
        """`info` holds the metrics of the episodes that ended, as Gymnasium's masked arrays."""
        active = self._env_indices[~self._ended]
        outcome = self._simulator.step(_validate_actions(actions, self._simulator)[active], active)
        self._simulator.reset(self._env_indices[self._ended])
        rewards = np.zeros(self.num_envs, dtype=np.float32)
        terminated, truncated = np.zeros((2, self.num_envs), dtype=np.bool_)
        rewards[active], terminated[active], truncated[active], _ = outcome
        if self._max_episode_steps:  # Like `TimeLimit`, truncate even a step that terminates.
            truncated |= self._simulator.task.episode_stats["length"] >= self._max_episode_steps
        self._ended = terminated | truncated
        info: Info = {}
        for index, episode in outcome.episodes.items():
            info = self._add_info(info, episode, index)
        return (
            self._simulator.observe(_VIEW, self._env_indices),
            rewards,
            terminated,
            truncated,
            info,
        )

    def render(self) -> Any:
        return (
            tuple(self._simulator.observe(_VIEW, self._env_indices)) if self.render_mode else None
        )


def make_vector_env(
    num_envs: int = 1,
    render_mode: str | None = None,
    disable_env_checker: bool | None = None,
    **keywords: Any,
) -> VectorEnv[Any, Any, Any]:
    """The vector entry point. `gymnasium.make_vec` passes it the keywords of `gymnasium.make`."""
    if render_mode in (None, "rgb_array"):
        return PathVectorEnv(num_envs, render_mode, **keywords)  # It has no checker to disable.
    # Gymnasium implements "human" and "rgb_array_list" as wrappers of single environments.
    keywords |= {"render_mode": render_mode, "disable_env_checker": disable_env_checker}
    return gymnasium.make_vec("ridgeline/Path-v0", num_envs, "sync", **keywords)


def _make_simulator(count: int, /, training: bool = True, **keywords: Any) -> Simulator:
    values = msgspec.to_builtins(keywords, enc_hook=lambda numpy_value: numpy_value.tolist())
    try:
        settings = validate_settings(attach_origin("ridgeline/Path-v0", {"env": values})).env
    except InputError as error:
        raise ValueError(str(error)) from None
    if not isinstance(settings, PathSettings) or settings.malmo_addresses:
        raise ValueError("ridgeline/Path-v0 is the simulator. Leave out `kind` and `backend`.")
    return Simulator(settings, count, secrets.randbits(63), training)


def _validate_actions(actions: Any, simulator: Simulator) -> Indices:
    batch, valid = np.asarray(actions).reshape(simulator.count), range(len(simulator.action_names))
    if not set(batch.tolist()).issubset(valid):
        raise ValueError(f"An action must be an integer from 0 to {valid[-1]}.")
    return batch.astype(np.int64)
