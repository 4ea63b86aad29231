"""The Python API: launch runs, find them, and load their metrics and results.

Runs train in their own processes, which outlive the caller, so this module imports no torch.
Invalid input raises `ridgeline.errors.InputError` with the message that the command would print.
"""

import collections
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from ridgeline.common.paths import get_runs_directory
from ridgeline.errors import InputError
from ridgeline.results.curves import FloatArray, Trace, compute_x_range, merge_curves
from ridgeline.results.groups import group_runs_by_label
from ridgeline.results.metric_history import Axis, read_curves, read_history
from ridgeline.results.records import make_result_rows
from ridgeline.results.tables import make_result_tables
from ridgeline.runs.jsonl import Row, read_rows
from ridgeline.runs.run import Run, read_run
from ridgeline.runs.selectors import find_runs
from ridgeline.scheduler import polling, submission
from ridgeline.settings.keys import flatten_settings
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs

__all__ = ["Run", "Trace", "curves", "episodes", "find", "launch", "metrics", "results", "wait"]

_logger = logging.getLogger(__name__)


def launch(
    *presets: str,
    changes: Mapping[str, Any] | None = None,
    seeds: Iterable[int] | int | str | None = None,
    again: bool = False,
    file: Path | str | None = None,
    runs: Path | str | None = None,
) -> list[Run]:
    """Like `ridgeline run --detach`. `changes` holds `--set` overrides, including `sweep.KEY`."""
    overrides = flatten_settings(changes or {}) | ({} if seeds is None else {"seeds": seeds})
    overrides = {key: _to_builtin(value) for key, value in overrides.items()}
    registry = PresetRegistry(Path(file).expanduser() if file else None)
    specs = expand_runs(registry, presets, overrides, trust_modules=True)
    outcome = submission.launch_runs(_resolve_runs_directory(runs), specs, again=again)
    for note in outcome.notes:
        _logger.warning(note)
    return outcome.runs


def find(*selectors: str, runs: Path | str | None = None) -> list[Run]:
    """Like `ridgeline ls`. A `Run` is a snapshot: call this again for its current state."""
    return find_runs(_resolve_runs_directory(runs), selectors)


def wait(runs: Run | Iterable[Run]) -> list[Run]:
    """Block until the runs exit, in any state, and return their final snapshots."""
    return collections.deque(polling.poll_runs(_reload_runs(runs)), maxlen=1).pop()


def metrics(run: Run) -> dict[str, FloatArray]:
    """An array for each column of the run's metrics, with NaN where a row has no value."""
    columns = read_history(run.directory).metrics
    return {name: columns[name] for name in columns.names}


def episodes(run: Run, *, test: bool = False) -> dict[str, NDArray[Any]]:
    """An array per column of the training episodes, or with `test` of the final evaluation."""
    path = run.directory.episodes_file
    if test:
        if not (result := read_run(run.directory.path).result):
            raise InputError(f"{run.id} has not been evaluated yet. Wait for it to finish.")
        path = run.directory.get_evaluation_episodes_file(result)
    rows = read_rows(path, Row)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _make_column([row.get(name) for row in rows]) for name in names}


def curves(
    runs: Run | Iterable[Run], metric: str = "score", *, axis: Axis = "step", bins: int = 200
) -> dict[str, Trace]:
    """The learning curve of `metric` for each group of seeds, by label, in shared bins."""
    if axis not in get_args(Axis) or bins < 1:
        raise InputError('Give axis as "step" or "time", and bins as 1 or more.')
    curves_by_label = read_curves(
        group_runs_by_label(_reload_runs(runs), merge_seeds=True), metric, axis
    )
    x_range = compute_x_range(curve for seeds in curves_by_label.values() for curve in seeds)
    return {label: merge_curves(seeds, *x_range, bins) for label, seeds in curves_by_label.items()}


def results(runs: Run | Iterable[Run]) -> list[dict[str, Any]]:
    """The rows of `ridgeline compare --format csv`, ready for `pandas.DataFrame`."""
    return [
        row
        for table in make_result_tables(_reload_runs(runs))
        for row in make_result_rows(table, all_published=False)
    ]


def _reload_runs(runs: Run | Iterable[Run]) -> list[Run]:
    """Reread `runs` from disk, because the caller's snapshots may be stale."""
    return [read_run(run.directory.path) for run in ([runs] if isinstance(runs, Run) else runs)]


def _to_builtin(value: Any) -> Any:
    """Convert NumPy values, iterables and paths to the types that TOML parses to."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [_to_builtin(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _make_column(values: list[Any]) -> NDArray[Any]:
    """Return `values` as an array, with dtype object if they are variable-length lists."""
    if any(isinstance(value, list) for value in values):
        return np.fromiter(values, object, len(values))
    return np.array(values)


def _resolve_runs_directory(runs: Path | str | None) -> Path:
    return get_runs_directory(Path(runs) if runs else None)
