"""Loading the agent class that settings name, and describing a user's class to a launch."""

import contextlib
import dataclasses
import inspect
import pkgutil
from collections.abc import Iterator

import msgspec
import torch

from ridgeline.agents.base import Agent, Context, Snapshot
from ridgeline.agents.common.normalizer import WEIGHTS_KEY, Normalizer
from ridgeline.agents.registry import AGENTS
from ridgeline.common.user_code import import_user_module
from ridgeline.errors import InputError, suggest_closest
from ridgeline.settings.base import BASE_KIND_KEY, Table, UserClass
from ridgeline.settings.fields import FieldDescription, SettingField, iterate_fields
from ridgeline.settings.schema import Settings


def make_agent(settings: Settings, context: Context) -> Agent:
    agent = _load_agent_class(settings)(settings, context)
    with contextlib.suppress(AttributeError):  # a user's `sight` may be a read-only property
        if not agent.sight.normalizer:
            agent.sight = agent.sight._replace(normalizer=Normalizer(settings.env))
    return agent


def save_agent(agent: Agent) -> Snapshot:
    """`agent.save()`, with the statistics of its observations among the weights."""
    snapshot, normalizer = agent.save(), agent.sight.normalizer
    if statistics := normalizer and normalizer.save():
        return dataclasses.replace(snapshot, weights={**snapshot.weights, **statistics})
    return snapshot


def load_agent_weights(agent: Agent, weights: dict[str, torch.Tensor]) -> None:
    """Load the weights from `save_agent`."""
    agent.load_weights({name: tensor for name, tensor in weights.items() if name != WEIGHTS_KEY})
    if normalizer := agent.sight.normalizer:
        normalizer.load(weights.get(WEIGHTS_KEY))


def _load_agent_class(settings: Settings) -> type[Agent]:
    user_class, base_kind = settings.agent.user_class, settings.agent.base_kind
    if not user_class:
        return load_built_in_class(base_kind)
    agent_class = load_user_class(user_class.name)
    if (found := _find_base_kind(agent_class)) != base_kind:
        raise InputError(
            f"{user_class.name} derives from {found or 'no built-in agent'}, and this run's "
            f"settings are for {base_kind or 'none'}. Restore its base class, or launch a new run."
        )
    return agent_class


def load_built_in_class(kind: str) -> type[Agent]:
    agent_class: type[Agent] = pkgutil.resolve_name(AGENTS[kind].class_path)
    return agent_class


def load_user_class(kind: str) -> type[Agent]:
    """Import the class that `kind`, of the form `package.module:Class`, names."""
    module_name, _, name = kind.rpartition(":")
    module = import_user_module(module_name)
    classes = {
        class_name: value
        for class_name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, Agent) and value is not Agent
    }
    if name not in classes:
        fix = (
            suggest_closest(name, classes)
            if classes
            else "Derive one from ridgeline.extending.Agent."
        )
        raise InputError(f"{module.__file__ or module_name} has no agent {name!r}. {fix}")
    if missing := sorted(classes[name].__abstractmethods__):
        raise InputError(f"{kind} has abstract methods. Implement {', '.join(missing)}.")
    return classes[name]


def describe_agent(kind: str) -> Iterator[tuple[list[FieldDescription], bool, str]]:
    """Run in a subprocess: yields the fields of the `Declaration` of a user's class."""
    agent_class = load_user_class(kind)
    options_type, base_kind = agent_class.get_options_type(), _find_base_kind(agent_class)
    if not (inspect.isclass(options_type) and issubclass(options_type, Table)):
        raise InputError(f"{kind}: derive the type of `options` from ridgeline.extending.Table.")
    try:
        defaults = options_type()
    except (TypeError, ValueError) as error:
        raise InputError(f"{kind}: {error}. Give every setting a valid default.") from None
    inherited = AGENTS[base_kind].settings_type.__struct_encode_fields__ if base_kind else ()
    for name in options_type.__struct_encode_fields__:
        if name in inherited or f"agent.{name}" == BASE_KIND_KEY:
            raise InputError(
                f"{kind}: agent.{name} already exists. Rename your setting; to change the "
                "existing one, set it in a preset."
            )
    fields = [_describe_field(field) for field in iterate_fields(defaults, "agent.", {})]
    yield fields, _has_validation(defaults), base_kind


def check_options(agents: list[tuple[str, str]]) -> Iterator[None]:
    """Run in a subprocess: raises unless each `UserClass` (name, encoded) accepts its values."""
    for kind, encoded in agents:
        UserClass(kind, encoded).decode_options(load_user_class(kind).get_options_type())
    yield None


def _find_base_kind(agent_class: type[Agent]) -> str:
    """The built-in agent among the ancestors of `agent_class`; empty if there is none."""
    kinds = {entry.class_path: kind for kind, entry in AGENTS.items()}
    paths = (f"{base.__module__}:{base.__qualname__}" for base in agent_class.__mro__)
    return next((kinds[path] for path in paths if path in kinds), "")


def _describe_field(field: SettingField) -> FieldDescription:
    try:
        schema, default = msgspec.json.schema(field.annotation), msgspec.to_builtins(field.default)
    except TypeError:  # the launch reports the supported types
        schema, default = {}, None
    return FieldDescription(field.key, schema, default, field.help, dict(field.defaults_by_env))


def _has_validation(table: Table) -> bool:
    nested = (value for value in msgspec.structs.astuple(table) if isinstance(value, Table))
    return hasattr(table, "__post_init__") or any(map(_has_validation, nested))
