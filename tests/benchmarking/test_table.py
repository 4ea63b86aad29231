"""The targets and the exit status of `make bench`. No timing is asserted."""

import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.measurements import (
    Baseline,
    MissingMeasurement,
    make_cost,
    make_rate,
    make_scaling_rows,
    print_report,
)

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize(
    ("rows", "status"),
    [
        (
            [
                make_rate("fast", 30, "/s", Baseline("other", 10), min_ratio=3),
                MissingMeasurement("absent", "skipped"),
            ],
            0,
        ),
        ([make_rate("slow", 29, "/s", Baseline("other", 10), min_ratio=3)], 1),
        ([make_rate("alone", 1, "/s", None, min_ratio=3), make_cost("quick", 1, maximum=1)], 0),
        (
            [make_cost("beats its baseline", 2, "s", Baseline("other", 9), min_ratio=3, maximum=1)],
            1,
        ),
        (list(make_scaling_rows("linear {}", {1: 1.0, 10: 10.0, 100: 100.0})), 0),
        (list(make_scaling_rows("quadratic {}", {1: 1.0, 10: 100.0})), 1),
        ([MissingMeasurement("broken", "it raised", failed=True)], 1),
    ],
)
def test_exit_status_reports_failures_and_missed_targets(rows, status):
    with pytest.raises(SystemExit) as exit_info:
        print_report({"benchmark": rows})
    assert exit_info.value.code == status


def test_failed_benchmark_does_not_stop_the_next(tmp_path, monkeypatch):
    (tmp_path / "gymnasium.py").write_text("raise ImportError('broken for this test')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, BENCHMARKS, "--toy", "simulator", "results-curves"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "broken for this test" in result.stderr
    assert result.stdout.index("FAILED") < result.stdout.index("reading 20,000 rows")
