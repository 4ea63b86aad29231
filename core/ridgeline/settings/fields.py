"""Introspection of settings fields, for validation, the launch form and the reference page.

A user's agent class is imported in a subprocess, which describes its settings in JSON Schema. So
neither the console nor a notebook imports torch, and an edited module is never stale.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import GenericAlias
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import tomli_w
from msgspec import inspect

from ridgeline.common.numbers import SpellingError
from ridgeline.errors import InputError, RidgelineError
from ridgeline.settings.base import (
    BASE_KIND_KEY,
    USER_CLASS_FIELD,
    AgentSettings,
    UserAgentSettings,
    get_module_name,
)
from ridgeline.settings.coercion import coerce_value
from ridgeline.settings.keys import (
    KWARGS_PREFIX,
    FlatSettings,
    format_value,
    parse_items,
)
from ridgeline.settings.schema import Settings

_DEFAULT_ENV = str(Settings().env.__struct_config__.tag)
_KindSelection = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class SettingField:
    """The declaration of one setting."""

    key: str
    annotation: Any
    default: Any
    help: str
    defaults_by_env: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def with_env_default(self, env: str) -> "SettingField":
        return replace(self, default=self.defaults_by_env.get(env, self.default))

    @functools.cached_property
    def _type(self) -> inspect.Type:
        info = inspect.type_info(self.annotation)
        return info.type if isinstance(info, inspect.Metadata) else info

    @property
    def choices(self) -> tuple[Any, ...]:
        """The valid values of a boolean or literal setting; empty for other types."""
        if isinstance(self._type, inspect.BoolType):
            return (True, False)
        return self._type.values if isinstance(self._type, inspect.LiteralType) else ()

    @property
    def type_description(self) -> str:
        """The type and range as text: `a number from -90 to 90`."""
        return _describe_type(self._type) + ", or package.module:Class" * (self.key == "agent.kind")

    def validate_value(self, value: Any) -> Any:
        """Convert `value` to this setting's type, or raise `ValueError` with the valid values."""
        if self.key.startswith(KWARGS_PREFIX):
            return _parse_argument(self.key, value)
        try:
            return self._convert_value(value)
        except (ValueError, OverflowError) as error:
            fix = self._describe_fix(value, error)
            raise ValueError(f"{self.key} cannot be {format_value(value)[:60]}. {fix}") from None

    def _describe_fix(self, value: Any, error: Exception) -> str:
        spelling = str(error) if isinstance(error, SpellingError) else ""
        if sweep := self._format_sweep(value):
            return f"{spelling} For a run per value, write {sweep}.".lstrip()
        if spelling and isinstance(value, str):
            return spelling
        if isinstance(self._type, inspect.StrType):
            if isinstance(value, float | bool):
                return "Use text, in quotes if it looks like a number or a boolean."
            if self._type.pattern and self.help:
                return f"Use {self.help[0].lower()}{self.help[1:].rstrip('.')}."
        return f"Use {self.type_description}. {spelling}".rstrip()

    def _convert_value(self, value: Any) -> Any:
        if self.key.endswith("_gb") and isinstance(value, str) and value[-1:].isalpha():
            raise SpellingError("Write the number of gigabytes, without a unit.")
        return msgspec.convert(coerce_value(value, self._type), self.annotation)

    def _format_sweep(self, value: Any) -> str:
        """Return the `sweep.KEY=[...]` for `value`, if that is a list of valid values."""
        items = parse_items(value) if isinstance(value, str) else value
        if not isinstance(items, list) or len(items) < 2:
            return ""
        try:
            values = [format_value(self._convert_value(item)) for item in items]
        except (ValueError, OverflowError):
            return ""
        return f"sweep.{self.key}=[{','.join(values)}]"


class UserAgentSchema(NamedTuple):
    """The settings of a user's agent."""

    fields: tuple[SettingField, ...]
    has_post_init: bool
    """Whether `__post_init__` adds constraints, which only the class itself can check."""
    base_kind: str = ""
    """The built-in agent that the class derives from and inherits settings from."""


def get_fields(
    values: Mapping[str, Any], user_fields: Sequence[SettingField] = ()
) -> dict[str, SettingField]:
    """Return the fields that the `kind` keys in `values` select, by dotted key.

    `user_fields` are the fields of a user's agent, if `agent.kind` names one.
    """
    kinds = _get_kind_selection(values)
    fields, env = _get_built_in_fields(kinds), dict(kinds).get("env.kind", _DEFAULT_ENV)
    if env == "gym":
        fields = fields | _get_kwargs_fields(values)
    if not user_fields:
        return fields
    leading_fields = dict(itertools.islice(fields.items(), list(fields).index("agent.kind") + 1))
    return (
        leading_fields | {field.key: field.with_env_default(env) for field in user_fields} | fields
    )


def fill_defaults(values: FlatSettings) -> FlatSettings:
    """Return a stored run's `values` with the default of each missing setting."""
    defaults = _get_json_defaults(_get_kind_selection(values))
    return values | {key: value for key, value in defaults.items() if key not in values}


def find_kinds_with_key(key: str) -> list[str]:
    """Return the kinds whose table has `key`, such as `atari` for `env.game`."""
    kind_key = key.partition(".")[0] + ".kind"
    field = get_fields({}).get(kind_key)
    kinds = field.choices if field else ()
    return [kind for kind in kinds if key in get_fields({key: None, kind_key: kind})]


def iterate_fields(
    table: msgspec.Struct, prefix: str, kinds: Mapping[str, str]
) -> Iterator[SettingField]:
    """Yield the fields of `table`, recursively. A table of an unknown kind yields only `kind`."""
    for struct_field in msgspec.structs.fields(table):
        if isinstance(table, AgentSettings) and struct_field.name == USER_CLASS_FIELD:
            continue
        key, default = prefix + struct_field.encode_name, getattr(table, struct_field.name)
        if not isinstance(default, msgspec.Struct):
            metadata = getattr(struct_field.type, "__metadata__", ())
            meta = next(
                (item for item in metadata if isinstance(item, msgspec.Meta)), msgspec.Meta()
            )
            yield SettingField(
                key, struct_field.type, default, meta.description or "", meta.extra or {}
            )
        elif tables_by_tag := _get_tables_by_tag(struct_field.type):
            default_kind = default.__struct_config__.tag
            kind = kinds.get(f"{key}.kind", default_kind)
            user_kinds = [kind] if key == "agent" and get_module_name(kind) else []
            yield SettingField(
                f"{key}.kind",
                Literal[(*tables_by_tag, *user_kinds)],
                default_kind,
                f"Which {key} to use.",
            )
            if user_kinds and (base_kind := kinds.get(BASE_KIND_KEY)) in tables_by_tag:
                kind, help_text = base_kind, "The built-in agent that the class derives from."
                yield SettingField(BASE_KIND_KEY, Literal[(kind,)], kind, help_text)
            if kind in tables_by_tag:
                yield from iterate_fields(tables_by_tag[kind](), f"{key}.", kinds)
        else:
            yield from iterate_fields(default, f"{key}.", kinds)


def _get_kwargs_fields(values: Mapping[str, Any]) -> dict[str, SettingField]:
    """A field for each `env.kwargs.*` key in `values` that is not also a table."""
    keys = [key for key in values if key.startswith(KWARGS_PREFIX) and not key.endswith(".")]
    return {
        key: SettingField(key, Any, values[key], "An argument of `gymnasium.make`.")
        for key in keys
        if not any(other.startswith(f"{key}.") for other in keys)
    }


def _get_tables_by_tag(annotation: Any) -> dict[Any, Any]:
    tables = [table for table in typing.get_args(annotation) if table is not UserAgentSettings]
    return {table.__struct_config__.tag: table for table in tables}


def _get_kind_selection(values: Mapping[str, Any]) -> _KindSelection:
    keys = (key for key in values if key.endswith(".kind") or key == BASE_KIND_KEY)
    kinds = ((key, str(values[key])) for key in keys)
    return frozenset((key, kind if get_module_name(kind) else kind.lower()) for key, kind in kinds)


@functools.cache
def _get_built_in_fields(kinds: _KindSelection) -> dict[str, SettingField]:
    env = dict(kinds).get("env.kind", _DEFAULT_ENV)
    return {
        field.key: field.with_env_default(env)
        for field in iterate_fields(Settings(), "", dict(kinds))
        if f"{field.key}." != KWARGS_PREFIX
    }


@functools.cache
def _get_json_defaults(kinds: _KindSelection) -> FlatSettings:
    defaults = {key: field.default for key, field in _get_built_in_fields(kinds).items()}
    return msgspec.json.decode(msgspec.json.encode(defaults), type=FlatSettings)


def _parse_argument(key: str, value: Any) -> Any:
    """The value of a key in `env.kwargs`, in a form that survives JSON and TOML unchanged."""
    if value is None:
        return "None"  # TOML has no null
    with contextlib.suppress(TypeError, ValueError):
        decoded = json.loads(json.dumps(coerce_value(value, inspect.AnyType()), allow_nan=False))
        tomli_w.dumps({"value": decoded})  # raises for a nested None
        return decoded
    raise ValueError(
        f"{key} cannot be {value!r:.60}. Use a finite number, a boolean, text, or a list of those."
    )


def _describe_type(expected: inspect.Type) -> str:
    match expected:
        case inspect.Metadata(type=inner):
            return _describe_type(inner)
        case inspect.IntType() | inspect.FloatType():
            type_name = "an integer" if isinstance(expected, inspect.IntType) else "a number"
            if expected.ge is not None and expected.le is not None:
                return f"{type_name} from {expected.ge:,} to {expected.le:,}"
            limits = {
                "above": expected.gt, "at least": expected.ge,
                "below": expected.lt, "at most": expected.le,
            }  # fmt: skip
            bounds = [
                f"{relation} {limit:,}" for relation, limit in limits.items() if limit is not None
            ]
            return ", ".join([type_name, *bounds])
        case inspect.BoolType():
            return "true or false"
        case inspect.LiteralType():
            return "one of " + ", ".join(map(str, expected.values))
        case inspect.VarTupleType():
            return f"a list, each item {_describe_type(expected.item_type)}"
    return "text"


_TYPES_BY_SCHEMA_NAME = {"boolean": bool, "integer": int, "number": float, "string": str}
_CONSTRAINTS_BY_SCHEMA_NAME = {
    "minimum": "ge", "maximum": "le", "exclusiveMinimum": "gt", "exclusiveMaximum": "lt",
    "multipleOf": "multiple_of", "pattern": "pattern", "minLength": "min_length",
    "maxLength": "max_length", "minItems": "min_length", "maxItems": "max_length",
}  # fmt: skip


class FieldDescription(NamedTuple):
    """A `SettingField` as plain data."""

    key: str
    schema: dict[str, Any]
    default: Any
    help: str
    defaults_by_env: dict[str, Any]


class UserAgentSchemaCache:
    """Schemas by `agent.kind`. Errors are cached too, because each import takes seconds."""

    def __init__(self) -> None:
        self._results: dict[str, UserAgentSchema | str] = {}

    def get_schema(self, kind: str) -> UserAgentSchema:
        if kind not in self._results:
            try:
                self._results[kind] = _load_user_schema(kind)
            except RidgelineError as error:
                self._results[kind] = str(error)
        if isinstance(result := self._results[kind], str):
            raise InputError(result)
        return result


def _load_user_schema(kind: str) -> UserAgentSchema:
    from ridgeline.common.subprocess_rpc import call_in_subprocess

    descriptions, has_post_init, base_kind = call_in_subprocess(
        "ridgeline.agents.factory:describe_agent", kind=kind
    )
    fields = tuple(_make_user_field(kind, FieldDescription(*item)) for item in descriptions)
    return UserAgentSchema(fields, has_post_init, base_kind)


def _make_user_field(kind: str, description: FieldDescription) -> SettingField:
    key = description.key
    if key != key.lower() or key.endswith(".kind"):
        raise InputError(f"{kind}: rename {key}. Keys are lowercase, and `kind` is reserved.")
    try:
        annotation = _make_annotation(description.schema)
    except (KeyError, TypeError):
        raise InputError(
            f"{kind}: {key} has an unsupported type. "
            "Use bool, int, float, str, a Literal, a list of one of those, or a Table."
        ) from None
    validate = SettingField(key, annotation, None, description.help).validate_value
    try:
        defaults_by_env = {
            env: validate(value) for env, value in description.defaults_by_env.items()
        }
        return SettingField(
            key, annotation, validate(description.default), description.help, defaults_by_env
        )
    except ValueError as error:
        raise InputError(f"{kind}: the default of {error}") from None


def _make_annotation(schema: dict[str, Any]) -> Any:
    if "enum" in schema and None not in schema["enum"]:
        return Literal[tuple(schema["enum"])]
    limits = msgspec.Meta(
        **{
            _CONSTRAINTS_BY_SCHEMA_NAME[name]: schema[name]
            for name in _CONSTRAINTS_BY_SCHEMA_NAME.keys() & schema
        }
    )
    if schema["type"] == "array":
        return Annotated[GenericAlias(tuple, (_make_annotation(schema["items"]), ...)), limits]
    return Annotated[_TYPES_BY_SCHEMA_NAME[schema["type"]], limits]
