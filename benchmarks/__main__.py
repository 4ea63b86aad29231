"""Run the benchmarks and print one table. The exit status is 1 if one fails or misses a target.

Each runs in its own subprocess and directory, so a failure or a timeout loses only its remaining
rows. The machine should be otherwise idle.
"""

import argparse
import contextlib
import math
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import baselines
from harness import BenchmarkContext
from measurements import Measurement, MissingMeasurement, ResultRow, print_report
from registry import BENCHMARKS
from ridgeline.common.paths import get_cache_directory
from ridgeline.runs.jsonl import append_rows, read_rows

TIMEOUT_FACTOR = 4
"""A benchmark's timeout is this multiple of its `seconds`, plus 60 s."""

_RESULTS_FILE = "rows.jsonl"
_SUBDIRECTORIES = {"RIDGELINE_RUNS": "runs", "RIDGELINE_DATA": "data", "XDG_STATE_HOME": "state"}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python benchmarks",
        description=__doc__,
        epilog="\n".join(
            f"  {name:<19}{benchmark.description}" for name, benchmark in BENCHMARKS.items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="name prefixes to run")
    parser.add_argument("--toy", action="store_true", help="use small sizes, and ignore targets")
    parser.add_argument(
        "--baselines", type=Path, default=get_cache_directory() / "peers", metavar="DIR"
    )
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scratch:
        run_benchmark(
            options.names[0], BenchmarkContext(options.scratch, options.baselines, options.toy)
        )
        return
    for prefix in options.names:
        if not any(name.startswith(prefix) for name in BENCHMARKS):
            parser.error(f"No benchmark name starts with {prefix!r}. --help lists them.")
    names = [name for name in BENCHMARKS if name.startswith(tuple(options.names) or "")]
    directory = options.baselines.absolute()
    packages = (package for name in names for package in BENCHMARKS[name].baselines)
    baselines.install_packages(directory, dict.fromkeys(packages))
    print_report(run_benchmarks(names, directory, options.toy), check_targets=not options.toy)


def run_benchmarks(
    names: list[str], baselines_directory: Path, toy: bool
) -> dict[str, list[ResultRow]]:
    rows: dict[str, list[ResultRow]] = {}
    start_time = time.monotonic()
    for number, name in enumerate(names, start=1):
        elapsed = time.monotonic() - start_time
        print(f"{elapsed:4.0f} s  {number}/{len(names)} {name}", file=sys.stderr)
        try:
            rows[name] = run_in_subprocess(name, baselines_directory, toy)
        except KeyboardInterrupt:
            rows[name] = [MissingMeasurement("remaining benchmarks", "interrupted", failed=True)]
            break
    print(f"{time.monotonic() - start_time:4.0f} s  total", file=sys.stderr)
    return rows


def run_in_subprocess(name: str, baselines_directory: Path, toy: bool) -> list[ResultRow]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        environment = os.environ | {key: f"{scratch}/{sub}" for key, sub in _SUBDIRECTORIES.items()}
        command = [sys.executable, Path(__file__).absolute(), name, "--scratch", scratch]
        command += ["--baselines", baselines_directory, *["--toy"] * toy]
        timeout = TIMEOUT_FACTOR * BENCHMARKS[name].seconds + 60
        try:
            process = subprocess.run(
                command, env=environment, cwd=scratch, stdout=sys.stderr, timeout=timeout
            )
            error = process.returncode and f"exit status {process.returncode}; see above"
        except subprocess.TimeoutExpired:
            error = f"timed out after {timeout} s"
        finally:
            kill_leftover_processes(environment["XDG_STATE_HOME"])
        rows = read_rows(Path(scratch, _RESULTS_FILE), ResultRow)
    return [*rows, MissingMeasurement("remaining rows", error, failed=True)] if error else rows


def run_benchmark(name: str, context: BenchmarkContext) -> None:
    for row in pkgutil.resolve_name(BENCHMARKS[name].function)(context):
        if isinstance(row, Measurement) and not math.isfinite(row.value):  # JSON has no NaN
            row = MissingMeasurement(row.name, "not finite", failed=True)
        append_rows(context.scratch_directory / _RESULTS_FILE, [row])


def kill_leftover_processes(state_directory: str) -> None:
    """Kill detached workers and dispatchers whose XDG_STATE_HOME is `state_directory`."""
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("XDG_STATE_HOME") == state_directory:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


if __name__ == "__main__":
    main()
