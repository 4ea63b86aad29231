"""Ranges and ticks of chart axes."""

import math
import re

from ridgeline_console.rendering.text import format_duration

ValueRange = tuple[float, float]

Y_AXIS_WIDTH = 7
"""Columns left of the plot area: the tick labels and the axis line."""

_UNITS = ((1e9, "G", 1e7), (1e6, "M", 1e4), (1e3, "k", 1e3))
"""(scale, suffix, minimum tick step at which the suffix is used)."""
_TIME_STEPS = (
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 3, 6, 12, 24, 48, 120, 240)),
)


def round_up_to_nice_number(value: float) -> float:
    """Return the smallest 1, 2 or 5 times a power of ten that is at least `value`."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(
        mantissa * power for mantissa in (1, 2, 5, 10) if mantissa * power >= value * (1 - 1e-9)
    )


def pad_range(low: float, high: float) -> ValueRange:
    """Widen the range to round numbers, so that the scale is stable as a curve grows."""
    if high - low <= max(abs(high), abs(low)) * 1e-9 + 1e-300:
        margin = abs(high) / 2 if abs(high) > 1e-300 else 1.0
        return low - margin, high + margin
    step = round_up_to_nice_number((high - low) / 16)
    return math.floor(low / step) * step, math.ceil(high / step) * step


def make_number_ticks(
    value_range: ValueRange, max_count: int, max_label_width: int = 12
) -> dict[float, str]:
    """Return up to about `max_count` round ticks, with distinct labels if those fit."""
    step = round_up_to_nice_number((value_range[1] - value_range[0]) / max(max_count, 1))
    values = _list_multiples(value_range, step)
    magnitude = max(map(abs, value_range))
    units = (item for item in _UNITS if magnitude >= item[0] and step >= item[2])
    unit, suffix, _ = next(units, (1, "", 0))
    decimals = max(0, -math.floor(math.log10(step / unit) + 1e-9))
    labels = {value: f"{value / unit:,.{decimals}f}{suffix}" if value else "0" for value in values}
    if any(len(label) > max_label_width for label in labels.values()):
        return _make_compact_ticks(values, step, max_label_width)
    return labels


def make_time_ticks(value_range: ValueRange, max_count: int) -> dict[float, str]:
    """Like `make_number_ticks`, for a range in seconds."""
    min_step = (value_range[1] - value_range[0]) / max(max_count, 1)
    steps = (step for step in _TIME_STEPS if step >= min_step)
    step = next(steps, None) or round_up_to_nice_number(min_step)
    return {value: format_exact_duration(value) for value in _list_multiples(value_range, step)}


def format_exact_duration(seconds: float) -> str:
    """Exact to the second: `0`, `45s`, `2m30s`, `3h`."""
    if seconds >= 100 * 86400:
        return format_duration(seconds)
    remainder, parts = round(seconds), []
    for suffix, unit_seconds in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, remainder = divmod(remainder, unit_seconds)
        parts += [f"{count}{suffix}"] * bool(count)
    return "".join(parts) or "0"


def _list_multiples(value_range: ValueRange, step: float) -> list[float]:
    first, last = math.ceil(value_range[0] / step - 1e-9), math.floor(value_range[1] / step + 1e-9)
    return [index * step for index in range(first, last + 1)]


def _make_compact_ticks(values: list[float], step: float, max_width: int) -> dict[float, str]:
    """Label the `values` that fit `max_width` exactly. If none does, label one approximately."""
    labels = {value: _list_compact_labels(value, max_width) for value in values}
    ticks = {
        value: label
        for value in values
        for label in reversed(labels[value])
        if abs(float(label) - value) < step / 100
    }
    return ticks or {value: label for value in values[:1] for label in labels[value][:1]}


def _list_compact_labels(value: float, max_width: int) -> list[str]:
    """Return the spellings that fit, in order of preference: `7.6e-5`, `.99992`, `762e-7`."""
    labels = []
    for digits in range(max_width, 0, -1):
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        label = re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.{digits}g}")
        labels += [label, re.sub(r"^(-?)0\.", r"\1.", label)]
        if mantissa[-1] != "0":
            labels.append(f"{mantissa.replace('.', '')}e{int(exponent) - digits + 1}")
    return [label for label in labels if len(label) <= max_width]
