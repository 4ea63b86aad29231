"""The launch check of a Gymnasium environment: one reset and one step under Gymnasium's checker."""

import contextlib
import re
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import msgspec
from gymnasium.utils.passive_env_checker import env_reset_passive_checker, env_step_passive_checker

from ridgeline.envs.base import get_space_name
from ridgeline.envs.gym import GymEnv, convert_reward, create_adapter, make_env
from ridgeline.errors import InputError
from ridgeline.settings.env_descriptions import EnvDescription
from ridgeline.settings.environments import GymSettings

_API_ERRORS = {
    "result returned by `env.reset()`": "reset() must return (observation, info)",
    "reset() got an unexpected keyword": "reset() must accept the arguments seed and options",
    "old step API": "step() must return (observation, reward, terminated, truncated, info)",
}
"""By a fragment of the checker's warning or of the exception."""
_REPORTED_WARNINGS = ("not within the observation space", "default seed argument")
_WARNING_DECORATION = re.compile(r"\x1b\[\d+m|WARN: ")


def check_envs(tables: list[dict[str, Any]]) -> Iterator[list[EnvDescription | None]]:
    """Run in a subprocess: yields the result of `check_env` for each `env` table."""
    yield [check_env(msgspec.convert(table, GymSettings)) for table in tables]


def check_env(settings: GymSettings) -> EnvDescription | None:
    """Describe the environment, or raise `InputError` with the reason why it cannot train.

    The result is None after an `OSError`, `MemoryError` or `RuntimeError`: the environment may need
    a resource that only a cluster's node has.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with contextlib.closing(make_env(settings, use_checker=_is_checked(settings))) as env:
                description = _describe_env(env, settings)
        except Exception as error:
            _raise_api_error(settings, [*(str(item.message) for item in caught), str(error)])
            if isinstance(error, InputError):
                prefix = "" if settings.id.rpartition(":")[2] in str(error) else f"{settings.id}: "
                raise InputError(f"{prefix}{error}") from None
            if isinstance(error, OSError | MemoryError) or type(error) is RuntimeError:
                return None
            raise InputError(_describe_failure(settings, error)) from None
    messages = dict.fromkeys(_WARNING_DECORATION.sub("", str(item.message)) for item in caught)
    reported = [text for text in messages if any(part in text for part in _REPORTED_WARNINGS)]
    return msgspec.structs.replace(description, warnings=(*reported, *description.warnings))


def _is_checked(settings: GymSettings) -> bool:
    """A run that was launched before this check existed must still resume."""
    return settings.observation != "legacy"


def _describe_env(env: GymEnv, settings: GymSettings) -> EnvDescription:
    adapter, range_warnings = create_adapter(env, settings), []
    if _is_checked(settings):
        observation, _ = env_reset_passive_checker(env, seed=0)
        adapter.validate_observation(observation)
        env.action_space.seed(0)
        action = env.action_space.sample()
        if isinstance(env.action_space, gymnasium.spaces.Discrete):
            action = int(action)  # as in training
        observation, reward, _, _, _ = env_step_passive_checker(env, action)
        adapter.validate_observation(observation)
        convert_reward(reward)
        range_warnings = adapter.list_range_warnings(observation)
    return EnvDescription(
        action_space=get_space_name(env.action_space),
        observation=adapter.describe(settings.normalize),
        grey_channel_count=sum(reader.count_channels(grey=True) for reader in adapter.images),
        feature_count=adapter.feature_count,
        warnings=tuple(range_warnings),
    )


def _raise_api_error(settings: GymSettings, messages: list[str]) -> None:
    for message in messages:
        for fragment, requirement in _API_ERRORS.items():
            if fragment in message:
                raise InputError(
                    f"{settings.id} does not follow Gymnasium's API: {requirement}. "
                    "Update it from the old Gym API."
                ) from None


def _describe_failure(settings: GymSettings, error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    keys = [f"env.{name}" for name in ("kwargs", "wrappers") if getattr(settings, name)]
    return (
        f"{settings.id} failed its launch check. {type(error).__name__}: {str(error)[:400]} "
        f"({Path(frame.filename).name}, line {frame.lineno}). "
        f"Fix {' or '.join([*keys, 'the environment'])}."
    )
