"""Conversion of a value as it was typed to a setting's type, where that is unambiguous."""

import itertools
import math
import re
from types import GenericAlias
from typing import Any

from msgspec import inspect

from ridgeline.common.numbers import SpellingError, parse_number
from ridgeline.settings.keys import DOT_GROUPED, parse_items, parse_value

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def coerce_value(value: Any, expected: inspect.Type) -> Any:
    """Convert `2M` or 2e6 to an integer, `yes` to a boolean, `0,1` or a scalar to a list, etc.

    A value with no conversion is returned unchanged or raises `ValueError`. An ambiguous one
    raises `SpellingError`.
    """
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("not finite")
    match expected, value:
        case inspect.Metadata(type=inner), _:
            return coerce_value(value, inner)
        case inspect.IntType() | inspect.FloatType(), str():
            return _parse_numeric_text(value, integer=isinstance(expected, inspect.IntType))
        case inspect.IntType(), float():
            return parse_number(_restore_digit_group(value), integer=True)
        case inspect.StrType(), int() if not isinstance(value, bool):
            return str(value)
        case inspect.BoolType(), str() | int():
            return _BOOLEANS.get(str(value).strip().lower(), value)
        case inspect.LiteralType(values=choices), str() if value not in choices:
            return {str(choice).lower(): choice for choice in choices}.get(value.lower(), value)
        case inspect.VarTupleType(item_type=item_type), _:
            return [coerce_value(item, item_type) for item in _list_items(value, item_type)]
        case inspect.AnyType(), str() if DOT_GROUPED.fullmatch(value):
            return float(value)
        case inspect.AnyType(), list():
            return [coerce_value(item, expected) for item in value]
        case inspect.AnyType(), dict():
            return {name: coerce_value(item, expected) for name, item in value.items()}
    return value


def coerce_like(value: Any, example: Any) -> Any:
    """Like `coerce_value`, with the type of the stored value `example`."""
    annotation: Any = type(example)
    if isinstance(example, list):
        annotation = GenericAlias(tuple, (type(example[0]) if example else str, ...))
    return coerce_value(value, inspect.type_info(annotation))


def _parse_numeric_text(text: str, *, integer: bool) -> int | float:
    if re.fullmatch(r"0[0-9]{2}", text):
        raise SpellingError("Remove the leading zero, or in a list the thousands separators.")
    if integer and re.fullmatch(r"[1-9][0-9]{1,2}(,[1-9][0-9]{2})+", text):
        # `100,200` and `64,128` look like a sweep; `12,500` does not.
        groups = map(int, text.split(","))
        if all(first < second <= 10 * first for first, second in itertools.pairwise(groups)):
            raise SpellingError(f"For one number, write {text.replace(',', '')}.")
    return parse_number(text, integer=integer)


def _restore_digit_group(value: float) -> str:
    """TOML parses `27.500` as 27.5. As text with three decimals, it gets the error for `1.000`."""
    text = f"{value:.3f}"
    return text if not value.is_integer() and float(text) == value else repr(value)


def _list_items(value: Any, item_type: inspect.Type) -> list[Any]:
    if isinstance(value, str):
        if isinstance(items := parse_value(value), list):
            return items
        if not isinstance(getattr(item_type, "type", item_type), inspect.StrType):
            return parse_items(value) or [value]
    return list(value) if isinstance(value, list | tuple) else [value]
