"""A batch of environments from Gymnasium's registry."""

import functools
import math
import random
import weakref
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ridgeline.common.user_code import import_user_module
from ridgeline.envs.base import Envs, Episode, Indices, Normalize, Outcome, View
from ridgeline.envs.observations import ObservationAdapter, ObservationParts
from ridgeline.errors import InputError, RidgelineError, suggest_closest
from ridgeline.settings.environments import (
    DEFAULT_TIME_LIMIT,
    GymSettings,
    WrapperCall,
    parse_wrapper,
)

GymEnv = gymnasium.Env[Any, Any]

SUCCESS_KEY = "is_success"

_ACTION_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)
_RESERVED_COLUMNS = ("step", "score", "length", "outcome", "progress", "pitch")
"""Episode columns that ridgeline interprets. An `info` key with such a name gets a prefix."""

_training_batches: "weakref.WeakKeyDictionary[GymEnvs, None]" = weakref.WeakKeyDictionary()


class GymEnvs(Envs):
    """Instances are created by their first `reset`, except the one that declares the spaces.

    A batch seeds the global generators of `random` and NumPy, which many environments use. One
    that is not for training restores their previous states when it is closed.
    """

    def __init__(
        self, settings: GymSettings, count: int, seed: int, training: bool = False
    ) -> None:
        self.count, self.is_training, self._settings = count, training, settings
        self._saved_rng_states = None if training else (random.getstate(), np.random.get_state())
        *self._seeds, global_seed = np.random.SeedSequence(seed).generate_state(count + 1).tolist()
        random.seed(global_seed)
        np.random.seed(global_seed)
        self._envs = {0: (env := make_env(settings))}
        self._seeded_indices: set[int] = set()
        self._action_space = env.action_space
        self._observations: dict[int, ObservationParts] = {}
        self._episodes: dict[int, Episode] = {}
        self._reports_success = False
        self.time_limit = settings.time_limit or _find_time_limit(env) or DEFAULT_TIME_LIMIT
        try:
            self.adapter = create_adapter(env, settings)
        except InputError:
            self.close()
            raise
        if self.adapter.min_stds.any():
            self.min_feature_stds = self.adapter.min_stds
        if training:
            _training_batches[self] = None

    @property
    def action_space(self) -> spaces.Space[Any]:
        match space := self._action_space:
            case spaces.Discrete():
                return spaces.Discrete(space.n)
            case spaces.MultiDiscrete():
                return spaces.MultiDiscrete(space.nvec)
        return space

    @functools.cached_property
    def action_names(self) -> tuple[str, ...]:  # type: ignore[override]
        if not isinstance(space := self._action_space, spaces.Discrete):
            raise InputError(
                f"{self._settings.id} has {type(space).__name__} actions, and this needs Discrete "
                "actions. Set env.id to an environment with Discrete actions."
            )
        return tuple(str(space.start + index) for index in range(space.n))

    def get_observation_space(self, view: View) -> spaces.Box:
        return self.adapter.get_space(view)

    def shape(self, view: View) -> tuple[int, ...]:
        return self.adapter.get_shape(view)

    def reset(self, env_indices: Indices) -> None:
        for index in env_indices.tolist():
            if index not in self._envs:
                self._envs[index] = make_env(self._settings)
            env, seed = self._envs[index], None
            if index not in self._seeded_indices:
                self._seeded_indices.add(index)
                seed = self._seeds[index]
                env.action_space.seed(seed + 1)
                env.observation_space.seed(seed + 2)
            observation, _ = env.reset(seed=seed)
            self._observations[index] = self.adapter.split_observation(observation)
            self._episodes[index] = {"score": 0.0, "length": 0}

    def step(self, actions: NDArray[Any], env_indices: Indices) -> Outcome:
        rewards = np.zeros(len(env_indices), np.float32)
        terminated, truncated = np.zeros((2, len(env_indices)), np.bool_)
        episodes: dict[int, Episode] = {}
        env_actions = self._convert_actions(actions)
        for row, (index, action) in enumerate(zip(env_indices.tolist(), env_actions, strict=True)):
            if index not in self._envs:  # closed by `close_training_instances`
                truncated[row] = True
                continue
            observation, raw_reward, is_terminal, is_truncated, info = self._envs[index].step(
                action
            )
            self._observations[index] = self.adapter.split_observation(observation)
            episode = self._episodes[index]
            episode["length"] += 1
            rewards[row] = reward = convert_reward(raw_reward)
            if not math.isfinite(reward):
                raise RidgelineError(
                    f"{self._settings.id} returned a reward of {reward} at step "
                    f"{episode['length']} of an episode, which is NaN or otherwise not finite. "
                    "Fix the environment's step(), then resume with --latest-code."
                )
            episode["score"] += reward
            if is_terminal or is_truncated or episode["length"] >= self.time_limit:
                terminated[row], truncated[row] = bool(is_terminal), not is_terminal
                episodes[index] = episode | self._extract_columns(info)
        return Outcome(rewards, terminated, truncated, episodes)

    def observe(self, view: View, env_indices: Indices) -> NDArray[Any]:
        return self.observe_normalized(view, env_indices, None)

    def observe_normalized(
        self, view: View, env_indices: Indices, normalize: Normalize | None
    ) -> NDArray[Any]:
        rows = [self._observations[index] for index in env_indices.tolist()]
        return self.adapter.build_batch(rows, view, normalize)

    def close(self) -> None:
        self.close_instances(len(self._envs))
        if self._saved_rng_states:
            random.setstate(self._saved_rng_states[0])
            np.random.set_state(self._saved_rng_states[1])
            self._saved_rng_states = None

    def close_instances(self, max_count: int) -> int:
        """Close up to `max_count` instances, and return how many. `reset` creates them again."""
        indices = list(self._envs)[:max_count]
        for index in indices:
            self._envs.pop(index).close()
            if index in self._seeded_indices:  # its successor must not repeat its episodes
                self._seeded_indices.remove(index)
                self._seeds[index] = int(np.random.default_rng(self._seeds[index]).integers(2**32))
        return len(indices)

    def _convert_actions(self, actions: NDArray[Any]) -> Any:
        """Map actions (N, ...) into the environment's own space. `Box` actions are clipped."""
        match space := self._action_space:
            case spaces.Discrete():
                return (actions + space.start).tolist()
            case spaces.MultiDiscrete():
                actions = actions + space.start
            case spaces.Box():
                actions = actions.clip(space.low, space.high)
        return actions.astype(space.dtype)

    def _extract_columns(self, info: Any) -> Episode:
        """The finite numbers in an episode's final `info`."""
        columns: Episode = {}
        for key, value in info.items() if isinstance(info, Mapping) else ():
            if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                value = value.item()
            if isinstance(value, int | float) and abs(value) < 2**63:  # false for NaN
                columns[f"info_{key}" if key in _RESERVED_COLUMNS else str(key)] = +value
        # Some environments set the key only on success.
        self._reports_success |= SUCCESS_KEY in columns
        return {SUCCESS_KEY: 0} | columns if self._reports_success else columns


def close_training_instances(count: int) -> None:
    """Close up to `count` of this process's training instances, for evaluation to replace.

    Each one's next step is a truncation without a reward, and its episode is not reported.
    """
    for batch in list(_training_batches):
        count -= batch.close_instances(count)


def convert_reward(reward: Any) -> float:
    """A number, or an array or list of one element, as a float."""
    try:
        return float(reward if isinstance(reward, float | int) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise InputError(
            f"step() returned the reward {reward!r:.60}. Return a single number."
        ) from None


def create_adapter(env: GymEnv, settings: GymSettings) -> ObservationAdapter:
    """Raises `InputError` if no agent can use the spaces of `env`."""
    if not isinstance(env.action_space, _ACTION_SPACES):
        raise InputError(
            f"{settings.id} has {type(env.action_space).__name__} actions. Set env.id to an "
            "environment with Discrete, MultiDiscrete, MultiBinary or Box actions."
        )
    return ObservationAdapter(env.observation_space, settings.observation)


def make_env(settings: GymSettings, *, use_checker: bool = False) -> GymEnv:
    """One instance in its wrappers. `use_checker` adds Gymnasium's checker inside all of them."""
    # The module is not passed to Gymnasium, which would import it without a trust check.
    module, colon, name = settings.id.rpartition(":")
    if colon:
        import_user_module(module)
    if name not in gymnasium.registry:
        import ale_py  # noqa: F401 - registers the ALE/ games
    if name not in gymnasium.registry and not _has_versions(name):
        raise InputError(
            f"env.id: Gymnasium has no environment {name!r}. "
            f"{suggest_closest(name, gymnasium.registry)}"
            + " Your own is named like module:Name-v0."
            * (not colon)
        )
    calls = [parse_wrapper(text) for text in settings.wrappers]
    wrapper_classes = [_load_wrapper_class(call) for call in calls]
    # TOML has no null.
    kwargs = {key: None if value == "None" else value for key, value in settings.kwargs.items()}
    try:
        env = gymnasium.make(name, **kwargs | {"disable_env_checker": not use_checker})
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise InputError(f"{name} needs a package that is not installed: {error}") from None
    for wrapper_class, call in zip(wrapper_classes, calls, strict=True):
        env = wrapper_class(env, *call.args, **call.kwargs)
    return env


def _load_wrapper_class(call: WrapperCall) -> Any:
    module = import_user_module(call.module)
    found = getattr(module, call.class_name, None)
    if not (isinstance(found, type) and issubclass(found, gymnasium.Wrapper)):
        classes = [name for name, value in vars(module).items() if isinstance(value, type)]
        fix = "Derive it from one." if found else suggest_closest(call.class_name, classes)
        raise InputError(
            f"env.wrappers: {call.module} has no gymnasium.Wrapper class {call.class_name!r}. {fix}"
        )
    return found


def _has_versions(name: str) -> bool:
    """Gymnasium resolves `CartPole` to the latest `CartPole-vN`."""
    return any(known.rpartition("-v")[0] == name for known in gymnasium.registry)


def _find_time_limit(env: GymEnv) -> int | None:
    """The step limit that the registration, `env.kwargs` or a `TimeLimit` wrapper declares."""
    return env.spec.max_episode_steps if env.spec else None
