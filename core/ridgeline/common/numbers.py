"""Parsing numbers as users type them, and formatting them without losing significant digits."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

MIN_SHORTENED_DIGITS = 4

_SCALES = {"k": 10**3, "K": 10**3, "m": 10**6, "M": 10**6, "B": 10**9, "G": 10**9}
_DECIMAL = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?"
_SCALED = re.compile(rf"({_DECIMAL}) ?([{''.join(_SCALES)}]?)", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.' ])\d{3}(?:\1\d{3})*", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(?:[eE][+-]?\d+)?", re.ASCII)
_TYPOGRAPHIC_CHARACTERS = str.maketrans("−–’", "--'")


class SpellingError(ValueError):
    """An ambiguous or misspelled value. The message gives the cause and the spelling to use."""


def normalize_text(text: str) -> str:
    """Replace full-width digits, non-breaking spaces and typographic minus signs with ASCII."""
    return unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHIC_CHARACTERS).strip()


def parse_number(text: str, *, integer: bool) -> int | float:
    """Parse `.9`, `-15.`, `2e6`, `2M`, `1.5k`, `100_000` or `100,000` as an int or a float.

    A single separator before three digits is a thousands separator in some locales and a decimal
    mark in others. So `100.000` as an integer and `1,500` as a float raise `SpellingError`. Text
    that is not a number of the requested type raises `ValueError`.
    """
    text = re.sub(r"(?<=\d)_(?=\d)", "", normalize_text(text))
    if grouped := _GROUPED.fullmatch(text):
        separator = grouped[1]
        digits, is_single = text.replace(separator, ""), text.count(separator) == 1
        if is_single and separator == ("." if integer else ","):
            fraction = int(digits) / 1000
            if integer and not fraction.is_integer():
                raise SpellingError(f"If the dot is a thousands separator, write {digits}.")
            raise SpellingError(
                f"The {'dot' if integer else 'comma'} may be a thousands separator or a decimal "
                f"mark. Write {digits} or {fraction:g}."
            )
        if not (is_single and separator == "."):
            text = digits
    if not integer and _DECIMAL_COMMA.fullmatch(text):
        raise SpellingError(f"The decimal mark is a dot: write {text.replace(',', '.')}.")
    match = _SCALED.fullmatch(text)
    if not match or (match[2] == "m" and not integer):  # in a float, `m` may be milli or minutes
        raise ValueError(f"{text!r} is not a number")
    number = Decimal(match[1]) * _SCALES.get(match[2], 1)
    if not math.isfinite(number) or (integer and number != number.to_integral_value()):
        raise ValueError(f"{text!r} is not {'an integer' if integer else 'finite'}")
    return int(number) if integer else float(number)


def shorten_floats(values: Iterable[float]) -> dict[float, float]:
    """Map each value to a rounded one for display: 4.003444477940388e-05 to 4.003e-05.

    Values of up to 6 significant digits are exact. Longer ones keep 4 digits, or as many as keep
    them distinct from each other and from 1.
    """
    exact = {value: value for value in values}
    long_values = [value for value in exact if float(f"{value:.6g}") != value]
    for digits in range(MIN_SHORTENED_DIGITS, 17):
        rounded = exact | {value: float(f"{value:.{digits}g}") for value in long_values}
        if len({1, *rounded.values()}) == len({1, *exact}):
            return rounded
    return exact


def format_decimals(
    values: Sequence[float], decimals: int, min_digits: int = 2, *, grouping: bool = False
) -> list[str]:
    """Format related `values`, such as a mean and its deviation, with one precision.

    That is `decimals` places, or more if the largest would have under `min_digits` significant
    digits. If all are below 0.001, the notation is scientific: `7.6e-05`.
    """
    magnitude = max(filter(math.isfinite, map(abs, values)), default=0)
    if 0 < magnitude < 0.001:
        # Below 1e-9 of the largest, a value is rounding error.
        return [f"{value:.1e}" if abs(value) > magnitude * 1e-9 else "0" for value in values]
    if magnitude:
        decimals = max(decimals, min_digits - 1 - Decimal(f"{magnitude:.1e}").adjusted())
    return [f"{value:z{',' * grouping}.{decimals}f}" for value in values]


def format_percentage(fraction: float, decimals: int = 0) -> str:
    """Format `fraction` as a percentage that is `0%` only if it is zero."""
    return f"{format_decimals([100 * fraction], decimals, min_digits=1)[0]}%"
