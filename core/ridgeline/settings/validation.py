"""Conversion of raw values to typed settings, with errors that name each value's origin."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from ridgeline.errors import InputError, suggest_closest
from ridgeline.settings.base import (
    BASE_KIND_KEY,
    USER_CLASS_FIELD,
    UserAgentSettings,
    UserClass,
    get_module_name,
)
from ridgeline.settings.fields import SettingField, UserAgentSchema, find_kinds_with_key, get_fields
from ridgeline.settings.keys import (
    KWARGS_PREFIX,
    NestedSettings,
    flatten_settings,
    nest_settings,
    normalize_key,
)
from ridgeline.settings.schema import Settings
from ridgeline.settings.suggestions import find_standard_key, suggest_key

_ENV_CONDITION = re.compile(r"^on\.(\w+)\.")


class SourcedValue(NamedTuple):
    """A value and where it was written, such as `experiments.toml: [demo]` or `--set`."""

    value: Any
    origin: str
    replaced_kind: "SourcedValue | None" = None
    """The `agent.kind` that this value was written under, if a later layer has replaced that."""


def attach_origin(origin: str, values: Mapping[str, Any]) -> dict[str, SourcedValue]:
    return {
        normalize_key(key): SourcedValue(value, origin)
        for key, value in flatten_settings(values).items()
    }


def validate_settings(
    entries: Mapping[str, SourcedValue], user_schema: UserAgentSchema | None = None
) -> Settings:
    """Validate `entries`, by dotted key, and fill in the defaults.

    Without `user_schema`, the values of a user's agent are accepted unvalidated.
    """
    raw_values = {key: entry.value for key, entry in entries.items()}
    if user_schema:
        raw_values[BASE_KIND_KEY] = user_schema.base_kind
    user_fields = user_schema.fields if user_schema else _make_untyped_fields(raw_values)
    fields = get_fields(raw_values, user_fields)
    # Start from the defaults that converting to `Settings` would not fill in.
    user_keys = {field.key for field in user_fields}
    values = {
        key: field.default
        for key, field in fields.items()
        if key.endswith(".kind") or field.defaults_by_env or key in user_keys
    }
    # `kind` keys first: a misspelled kind makes the other keys of its table unknown.
    for key in sorted(entries, key=lambda key: not key.endswith(".kind")):
        value, origin, _ = entries[key]
        if key not in fields:
            raise InputError(f"{origin}: {_describe_unknown_key(key, fields, values)}")
        try:
            values[key] = fields[key].validate_value(value)
        except ValueError as error:
            raise InputError(f"{origin}: {error}") from None
    tree = nest_settings(values)
    if get_module_name(values["agent.kind"]):
        is_validated = bool(user_schema and not user_schema.has_post_init)
        base_kind = (
            fields[BASE_KIND_KEY].default if BASE_KIND_KEY in fields.keys() - user_keys else ""
        )
        tree["agent"] = _split_user_agent(values, user_keys, base_kind, is_validated)
    try:
        return msgspec.convert(tree, Settings)
    except msgspec.ValidationError as error:
        cause, _, location = str(error).partition(" - at `$.")
        table = location.rstrip("`")
        table_keys = [key for key in entries if key.startswith(table)]
        mentioned_keys = [
            key for key in table_keys if key.rpartition(".")[2] in cause
        ] or table_keys
        origins = dict.fromkeys(entries[key].origin for key in mentioned_keys)
        raise InputError(f"{', '.join(origins)}: {cause}") from None


def validate_nested_settings(
    tree: NestedSettings, origin: str, changes: Mapping[str, Any] | None = None
) -> Settings:
    """Validate a run's stored settings `tree`, with the `--set` overrides `changes`."""
    return validate_settings(
        merge_overrides(attach_origin(origin, tree), attach_origin("--set", changes or {}))
    )


def merge_overrides(
    base: Mapping[str, SourcedValue], overrides: Mapping[str, SourcedValue]
) -> dict[str, SourcedValue]:
    """Merge `overrides` into `base`. A table whose `kind` changes is reset.

    A user's class may derive from the agent that it replaces, which only importing it shows. So if
    either agent is a user's, the table's values are kept and marked with their `replaced_kind`.
    """
    reset_tables = tuple(
        key.removesuffix("kind")
        for key, entry in overrides.items()
        if key in ("env.kind", "agent.kind") and str(entry.value).lower() != _get_kind(base, key)
    )
    old_kind = base.get("agent.kind") or SourcedValue(_get_kind(base, "agent.kind"), "")
    may_inherit = "agent." in reset_tables and any(
        get_module_name(kind.value) for kind in (old_kind, overrides["agent.kind"])
    )
    merged = {}
    for key, entry in base.items():
        if (setting := _ENV_CONDITION.sub("", key)) in overrides:
            continue
        if not setting.startswith(reset_tables):
            merged[key] = entry
        elif may_inherit and setting.startswith("agent."):
            merged[key] = entry._replace(replaced_kind=entry.replaced_kind or old_kind)
    return merged | dict(overrides)


def apply_env_overrides(entries: Mapping[str, SourcedValue]) -> dict[str, SourcedValue]:
    """Replace each `on.KIND.KEY` with KEY if `env.kind` is KIND, and drop it otherwise."""
    unconditional, conditional = {}, {}
    for key, entry in entries.items():
        if not (match := _ENV_CONDITION.match(key)):
            unconditional[key] = entry
        elif match[1] == _get_kind(entries, "env.kind"):
            conditional[key[match.end() :]] = entry
        elif match[1] not in (kinds := get_fields({})["env.kind"].choices):
            raise InputError(
                f"{entry.origin}: {key} names no env.kind. {suggest_closest(match[1], kinds)}"
            )
    return unconditional | conditional


def _split_user_agent(
    values: Mapping[str, Any], declared_keys: set[str], base_kind: str, is_validated: bool
) -> NestedSettings:
    """The `agent` table of a user's class: its parent's settings, and its own as a `UserClass`."""
    declared = nest_settings({key: values[key] for key in values if key in declared_keys}).get(
        "agent", {}
    )
    inherited_keys = values.keys() - declared_keys - {BASE_KIND_KEY}
    inherited: NestedSettings = nest_settings({key: values[key] for key in inherited_keys})["agent"]
    user_class = UserClass(
        values["agent.kind"], msgspec.json.encode(declared).decode(), is_validated
    )
    kind = base_kind or UserAgentSettings.__struct_config__.tag
    return inherited | {"kind": kind, USER_CLASS_FIELD: user_class}


def _make_untyped_fields(values: Mapping[str, Any]) -> list[SettingField]:
    """Return a field of type `Any` for each value of a user's agent; none for a built-in agent."""
    if not get_module_name(values.get("agent.kind")):
        return []
    built_in = get_fields(values)  # `agent.kind`, and the settings of the agent that it extends
    keys = [key for key in values if key.startswith("agent.") and key not in built_in]
    tables = {key[:index] for key in keys for index, char in enumerate(key) if char == "."}
    return [SettingField(key, Any, values[key], "") for key in keys if key not in tables]


def _get_kind(entries: Mapping[str, SourcedValue], key: str) -> str | None:
    if key in entries:
        return str(entries[key].value).lower()
    field = get_fields({}).get(key)
    return field.default if field else None


def _describe_unknown_key(
    key: str, fields: dict[str, SettingField], values: Mapping[str, Any]
) -> str:
    if values["env.kind"] == "gym" and f"{key}.".startswith(KWARGS_PREFIX):
        return f"{key} is a table, not a setting. Set a key in it, such as {key}.size=5."
    if table_keys := [name for name in fields if name.startswith(f"{key}.")]:
        return f"{key} is a table, not a setting. Set a key in it, such as {table_keys[0]}."
    is_user_agent_key = key.startswith("agent.") and get_module_name(values["agent.kind"])
    owner = f"{values['agent.kind']} has" if is_user_agent_key else "there is"
    cause = f"{owner} no setting {key!r}."
    standard_key = find_standard_key(key, values)
    if standard_key in fields:
        return f"{cause} Did you mean {standard_key!r}? {fields[standard_key].help}".rstrip()
    if not is_user_agent_key:
        if other_kinds := _describe_other_kinds(key, values):
            return other_kinds
        if standard_key and (other_kinds := _describe_other_kinds(standard_key, values)):
            return f"{cause} Its equivalent {other_kinds}"
    hint = suggest_key(key, [*fields, "seeds"], values)
    return f"{cause} {hint or '`ridgeline presets NAME` lists the settings of a preset.'}"


def _describe_other_kinds(key: str, values: Mapping[str, Any]) -> str:
    """Name the other agents or environments that have `key`; empty if there are none."""
    if not (kinds := find_kinds_with_key(key)):
        return ""
    kind_key = key.partition(".")[0] + ".kind"
    return (
        f"{key} is a setting of {kind_key} = {' or '.join(map(repr, kinds))}, but this run has "
        f"{values[kind_key]!r}. Remove it, or change {kind_key}."
    )
