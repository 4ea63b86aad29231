"""The rows that a benchmark yields, and the results table."""

import contextlib
import math
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import msgspec
from rich.console import Console
from rich.table import Column, Table

MIN_SCALING_EFFICIENCY = 0.7
"""Ten times the work may take up to 10 / 0.7 times as long, which leaves room for noise."""

_MAX_TABLE_WIDTH = 200
"""Fixed, because fitting the table to a narrow terminal would truncate numbers."""


class Baseline(NamedTuple):
    """Another program or a physical limit, measured in the same run."""

    name: str
    value: float


class Measurement(msgspec.Struct, frozen=True, tag=True):
    """Created by `make_rate`, `make_cost` or `make_scaling_rows`."""

    name: str
    value: float
    unit: str
    lower_is_better: bool
    bound: float | None
    """The target for `value`."""
    baseline: Baseline | None
    min_ratio: float | None
    """The target for `ratio`. It is ignored without a `baseline`."""

    @property
    def ratio(self) -> float | None:
        """Above 1 if `value` is better than the baseline."""
        if self.baseline is None:
            return None
        values = self.value, self.baseline.value
        numerator, denominator = reversed(values) if self.lower_is_better else values
        return numerator / denominator if denominator else math.inf

    @property
    def failed(self) -> bool:
        if self.min_ratio and self.ratio is not None and self.ratio < self.min_ratio:
            return True
        if self.bound is None:
            return False
        return self.value > self.bound if self.lower_is_better else self.value < self.bound

    @property
    def cells(self) -> list[str]:
        targets = [f"ratio >= {self.min_ratio:g}"] if self.min_ratio and self.baseline else []
        if self.bound is not None:
            targets.append(f"{'<=' if self.lower_is_better else '>='} {_format_number(self.bound)}")
        return [
            self.name,
            f"{_format_number(self.value)} {self.unit}",
            f"{_format_number(self.baseline.value)} {self.baseline.name}" if self.baseline else "",
            f"{self.ratio:.2f}" if self.baseline else "",
            ", ".join(targets),
            "MISSED" * self.failed,
        ]


class MissingMeasurement(msgspec.Struct, frozen=True, tag=True):
    """A measurement that was skipped, or that `failed`."""

    name: str
    reason: str
    failed: bool = False

    @property
    def cells(self) -> list[str]:
        return [f"{self.name}: {self.reason}", *[""] * 4, "FAILED" if self.failed else "skipped"]


ResultRow = Measurement | MissingMeasurement


def make_rate(
    name: str,
    value: float,
    unit: str,
    baseline: Baseline | None = None,
    *,
    min_ratio: float | None = None,
    minimum: float | None = None,
) -> Measurement:
    """A measurement for which higher is better."""
    return Measurement(name, float(value), unit, False, minimum, baseline, min_ratio)


def make_cost(
    name: str,
    value: float,
    unit: str = "s",
    baseline: Baseline | None = None,
    *,
    min_ratio: float | None = None,
    maximum: float | None = None,
) -> Measurement:
    """A measurement for which lower is better."""
    return Measurement(name, float(value), unit, True, maximum, baseline, min_ratio)


def make_scaling_rows(
    name: str, costs: Mapping[int, float], unit: str = "s"
) -> Iterable[Measurement]:
    """The cost at each size, against linear scaling from the previous. `name` has `{}` for size."""
    unit_cost = None
    for size, cost in costs.items():
        baseline = Baseline("if linear", unit_cost * size) if unit_cost else None
        yield make_cost(
            name.format(f"{size:,}"), cost, unit, baseline, min_ratio=MIN_SCALING_EFFICIENCY
        )
        unit_cost = cost / size


@contextlib.contextmanager
def capture_failure(name: str) -> Iterator[list[MissingMeasurement]]:
    """Print any exception instead of raising it, and add a failed row to the yielded list."""
    failures: list[MissingMeasurement] = []
    try:
        yield failures
    except Exception:
        traceback.print_exc()
        failures.append(MissingMeasurement(name, "see the traceback above", failed=True))


def print_report(
    rows: Mapping[str, Sequence[ResultRow]], *, check_targets: bool = True
) -> NoReturn:
    """Print `rows`. Exit with 1 on a failure, or with `check_targets` on a missed target."""
    number_columns = [
        Column(name, no_wrap=True) for name in ("value", "baseline", "ratio", "target")
    ]
    table = Table(Column(no_wrap=True), "", *number_columns, Column(no_wrap=True), box=None)
    for benchmark, benchmark_rows in rows.items():
        for index, row in enumerate(benchmark_rows):
            table.add_row("" if index else benchmark, *row.cells)
    Console(markup=False, width=_MAX_TABLE_WIDTH).print(table)
    checked_rows = (
        row
        for benchmark_rows in rows.values()
        for row in benchmark_rows
        if check_targets or isinstance(row, MissingMeasurement)
    )
    sys.exit(int(any(row.failed for row in checked_rows)))


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
