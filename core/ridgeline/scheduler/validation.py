"""Validating runs and their demonstrations before they are queued."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from ridgeline.common.subprocess_rpc import ProcessOptions, call_in_subprocess
from ridgeline.data.metadata import get_task_name, read_dataset_metadata
from ridgeline.data.teachers import (
    TEACHER_SUFFIX,
    find_default_teacher,
    read_teacher_metadata,
)
from ridgeline.errors import InputError
from ridgeline.settings.env_descriptions import ENV_DESCRIPTIONS, EnvDescription
from ridgeline.settings.environments import GymSettings, PathSettings
from ridgeline.settings.keys import (
    NestedSettings,
    format_value,
    to_nested_settings,
)
from ridgeline.settings.schema import Settings


def validate_runs(settings_list: Sequence[Settings], options: ProcessOptions | None = None) -> None:
    """Raise if one of the runs could not train on any machine. `options` select their code."""
    for settings in settings_list:
        if isinstance(settings.env, PathSettings) and settings.agent.worker_count:
            settings.env.validate_worker_count(settings.agent.worker_count)
    _validate_environments(settings_list, options)
    _validate_user_agents(settings_list, options)


def _validate_environments(
    settings_list: Sequence[Settings], options: ProcessOptions | None
) -> None:
    if not (envs := _list_gym_envs(settings_list)):
        return
    tables = [to_nested_settings(env) for env in envs]
    results = call_in_subprocess("ridgeline.envs.gym_check:check_envs", options, tables=tables)
    descriptions = msgspec.convert(results, list[EnvDescription | None])
    ENV_DESCRIPTIONS.update(zip(envs, descriptions, strict=True))
    for settings in settings_list:
        agent, env = settings.agent, settings.env
        if isinstance(env, GymSettings) and (description := ENV_DESCRIPTIONS[env]):
            agent.check_action_space(description.action_space, env.id)
            if agent.requires_images and not description.grey_channel_count:
                raise InputError(
                    f"The agent {agent.base_kind} needs image observations, and {env.id} "
                    f"has none ({description.observation}). Use another environment or agent."
                )


def describe_environments(settings_list: Sequence[Settings]) -> list[str]:
    """Notes on what `validate_runs` found: how observations are read, and any warnings."""
    notes = []
    for env in _list_gym_envs(settings_list):
        if description := ENV_DESCRIPTIONS[env]:
            notes.append(f"Observation of {env.id}: {description.observation}.")
            notes += [f"Warning for {env.id}: {text}" for text in description.warnings]
        else:
            notes.append(f"{env.id} does not start on this machine, so it was not checked.")
    return list(dict.fromkeys(notes))


def _list_gym_envs(settings_list: Sequence[Settings]) -> list[GymSettings]:
    return list(dict.fromkeys(s.env for s in settings_list if isinstance(s.env, GymSettings)))


def _validate_user_agents(
    settings_list: Sequence[Settings], options: ProcessOptions | None
) -> None:
    agents = dict.fromkeys(
        (user_class.name, user_class.encoded)
        for settings in settings_list
        if (user_class := settings.agent.user_class) and not user_class.checked
    )
    if agents:
        call_in_subprocess("ridgeline.agents.factory:check_options", options, agents=list(agents))


_OBSERVATION_AND_ACTION_KEYS = ("pitch", "gaze", "gaze_rate", "speeds", "turn_rates")
_RECORDING_KEYS = ("block_reward", "training_courses")
"""A teacher records with the student's values of these; a dataset's values are fixed."""


def validate_demonstrations(settings: Settings) -> None:
    """Raise if the dataset or teacher file is missing or incompatible. Ignores teacher runs."""
    if not (request := settings.agent.get_dataset_request()):
        return
    if request.dataset:
        validate_dataset(request.dataset, settings)
    elif not request.teacher or request.teacher.lower().endswith(TEACHER_SUFFIX):
        env = to_nested_settings(settings.env)
        file = Path(request.teacher).expanduser() if request.teacher else find_default_teacher(env)
        teacher_env = read_teacher_metadata(file).settings["env"]
        validate_source_env(f"The teacher {file.name}", teacher_env, settings)


def validate_dataset(name: str, settings: Settings) -> None:
    metadata, request = read_dataset_metadata(name), settings.agent.get_dataset_request()
    validate_source_env(
        f"Dataset {name}", metadata.provenance.env, settings, extra_keys=_RECORDING_KEYS
    )
    if (mismatches := metadata.provenance.mismatches) and request and not request.allow_mismatch:
        raise InputError(
            f"Dataset {name} does not match the environment: {'; '.join(mismatches)}. Record one "
            "with `ridgeline data record`, or set agent.cloning.allow_mismatch=true."
        )
    if settings.agent.requires_images and not metadata.has_images:
        raise InputError(
            f"Dataset {name} has vectors, and this agent needs images. If the observations are "
            "small images, train the teacher with env.observation=image."
        )
    if metadata.has_images and metadata.shape[-1] == 1 and request and not request.grey:
        raise InputError(
            f"Dataset {name} is grey, and this agent sees colour. "
            "Set agent.observation.grey=true, or record with --colour."
        )


def validate_source_env(
    subject: str, source_env: NestedSettings, settings: Settings, extra_keys: tuple[str, ...] = ()
) -> None:
    """Raise unless demonstrations from `source_env` have the task and spaces of `settings.env`."""
    env = to_nested_settings(settings.env)
    if get_task_name(source_env) != get_task_name(env):
        raise InputError(
            f"{subject} is of {get_task_name(source_env)}, and this run plays "
            f"{get_task_name(env)}. Change the environment, or name another in agent.cloning."
        )
    if not isinstance(settings.env, PathSettings):
        return
    source_env = to_nested_settings(PathSettings()) | source_env  # older data lacks newer keys
    for key in _OBSERVATION_AND_ACTION_KEYS + extra_keys:
        if format_value(source_env[key]) != format_value(env[key]):
            raise InputError(
                f"{subject} has env.{key} = {format_value(source_env[key])}, and this run has "
                f"{format_value(env[key])}. Train a teacher with the same, and name its run in "
                "agent.cloning.teacher."
            )
