"""Settings as plain data: nested tables, dotted keys, and parsing and formatting of values."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import tomli

from ridgeline.common.numbers import normalize_text
from ridgeline.settings.base import AgentSettings

NestedSettings = dict[str, Any]
"""Nested tables, as in a TOML file."""

FlatSettings = dict[str, Any]
"""Values by dotted key, such as `env.pitch`."""

_MALMO_CONNECTION_KEYS = ("env.addresses", "env.reply_seconds", "env.restart_seconds")
_EXECUTION_KEYS = (
    "device",
    "checkpoint",
    "queue",
    "slurm",
    "agent.cloning.allow_mismatch",
    *_MALMO_CONNECTION_KEYS,
)


DOT_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}\.000")
"""`100.000` is 100 to TOML and 100,000 to many users. It stays text until its type is known."""

_BARE_DOT_FLOAT = re.compile(r"[+-]?([0-9]+\.|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LIST = re.compile(r"\[.*]|\([^,]*,.*\)")
_MAX_BRACKETS = 100
"""Limits the recursion of `parse_value`."""
_LIST_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|[][(),]""")
_GROUPED_LIST_ITEM = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+")


KWARGS_PREFIX = "env.kwargs."
"""Keys with this prefix are the user's: they have any name, any letter case and any type."""


def normalize_key(key: str) -> str:
    """`key` in lower case, except for the name of an argument in `env.kwargs`."""
    table, separator, name = key.partition("kwargs.")
    is_argument = not table or table.lower().endswith("env.")  # labels omit `env.`
    return table.lower() + separator + (name if is_argument else name.lower())


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> FlatSettings:
    flat: FlatSettings = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten_settings(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def nest_settings(flat: Mapping[str, Any]) -> NestedSettings:
    tree: NestedSettings = {}
    for key, value in flat.items():
        *tables, name = key.split(".")
        node = tree
        for table in tables:
            node = node.setdefault(table, {})
        node[name] = value
    return tree


def to_nested_settings(settings: msgspec.Struct) -> NestedSettings:
    """Convert typed settings to the tables that `settings.toml` stores."""
    tree = msgspec.json.decode(msgspec.json.encode(settings), type=NestedSettings)
    if isinstance(agent := getattr(settings, "agent", None), AgentSettings):
        tree["agent"] = agent.to_nested_settings()
    return tree


def to_flat_settings(settings: msgspec.Struct) -> FlatSettings:
    return flatten_settings(to_nested_settings(settings))


def is_execution_setting(key: str) -> bool:
    """Whether `key` affects only where or how a run executes, and not its identity."""
    return key in _EXECUTION_KEYS or key.partition(".")[0] in _EXECUTION_KEYS


def can_change_on_resume(key: str) -> bool:
    return is_execution_setting(key) or key in ("steps", "agent.workers") or key.startswith("eval.")


def can_change_on_eval(key: str) -> bool:
    return key.startswith("env.") or key in (
        "eval.episodes",
        "eval.max_steps",
        "eval.noops",
        "seed",
        "device",
    )


def parse_toml(text: str) -> NestedSettings:
    return tomli.loads(text, parse_float=lambda s: s if DOT_GROUPED.fullmatch(s) else float(s))


def parse_value(text: str) -> Any:
    """Parse a TOML value, or the Python spelling of one: `.9`, `True`, `[.5, 1.]`, `(1, 2)`.

    Other text is returned as a string. That includes `2M` and `100,000`, whose meaning depends on
    the setting's type: see `coerce_value`.
    """
    try:
        (value,) = parse_toml(f"value = {text}").values()
        return value
    except RecursionError:
        return text
    except ValueError:
        literal = normalize_text(text)
    if literal.lower() in ("true", "false"):
        return literal.lower() == "true"
    if _BARE_DOT_FLOAT.fullmatch(literal):
        return float(literal)
    is_list = _LIST.fullmatch(literal) and len(_split_items(literal)) == 1
    if is_list and literal.count("[") + literal.count("(") < _MAX_BRACKETS:
        return parse_items(text.strip()[1:-1])
    return text


def parse_items(text: str) -> list[Any]:
    """Parse comma-separated values. In `50,000, 100,000`, commas without a space group digits."""
    if re.search(r",0[0-9]{2}\b", text):
        items = re.split(r",\s+", text.strip())
        is_grouped = all("," not in item or _GROUPED_LIST_ITEM.fullmatch(item) for item in items)
        # Without any space, `50,000,100,000` may be one item or two.
        if is_grouped and (len(items) > 1 or not re.search(",[1-9]", text)):
            return list(map(parse_value, items))
    return [parse_value(item) for item in _split_items(text) if item]


def _split_items(text: str) -> list[str]:
    """Split `text` at the commas that are outside quotes and brackets."""
    items, start, depth = [], 0, 0
    for token in _LIST_TOKEN.finditer(text):
        depth += (token[0] in "[(") - (token[0] in "])")
        if token[0] == "," and not depth:
            items.append(text[start : token.start()].strip())
            start = token.end()
    return [*items, text[start:].strip()]


def format_value(value: Any) -> str:
    """Return the shortest text that `parse_value` parses to `value`."""
    if isinstance(value, str) and value and parse_value(value) == value:
        return value
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return msgspec.json.encode(value, enc_hook=str).decode()
