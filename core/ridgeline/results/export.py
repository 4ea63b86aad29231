"""Exporting runs as reduced copies or as TensorBoard event files.

A copy is a run directory in the standard format, so every read-only command can open it.
"""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
import tomli_w

from ridgeline.common.sanitize import sanitize_file_name
from ridgeline.errors import InputError
from ridgeline.results.curves import Curve
from ridgeline.results.labels import make_run_labels
from ridgeline.results.metric_history import (
    INDEX_COLUMNS,
    ColumnStore,
    choose_step_interval,
    read_history,
    read_interval_scores,
)
from ridgeline.results.output_directory import OutputDirectory
from ridgeline.results.redaction import redact_run
from ridgeline.results.tables import MEASURE_TITLES
from ridgeline.runs.jsonl import Row, encode_rows, read_rows
from ridgeline.runs.migrations import has_had_checkpoint
from ridgeline.runs.records import RUN_FORMAT_VERSION
from ridgeline.runs.run import Run

_SIGNIFICANT_DIGITS = 6


def export_results(runs: Sequence[Run], destination: OutputDirectory) -> None:
    """Copy each run without its weights, snapshots, training episodes, log and machine details."""
    for run in runs:
        destination.require_writable(f"{run.id}/{run.directory.metadata_file.name}")
    for run in runs:
        for name, data in _encode_run_files(redact_run(run)):
            destination.write_file(f"{run.id}/{name}", data)


def _encode_run_files(run: Run) -> Iterator[tuple[str, bytes]]:
    directory, status = run.directory, run.status
    if run.state in ("queued", "running", "unreachable"):  # the copy has no worker
        status = msgspec.structs.replace(status, state="paused")
    if has_had_checkpoint(directory, run.metadata, status):
        status = msgspec.structs.replace(status, checkpoint=max(status.checkpoint, 1))
    attempts = (msgspec.structs.replace(attempt, host="") for attempt in directory.read_attempts())
    yield (
        directory.metadata_file.name,
        msgspec.json.encode(msgspec.structs.replace(run.metadata, format=RUN_FORMAT_VERSION)),
    )
    yield directory.settings_file.name, tomli_w.dumps(run.settings).encode()
    yield directory.status_file.name, msgspec.json.encode(status)
    yield directory.attempts_file.name, encode_rows(attempts)
    yield directory.metrics_file.name, encode_rows(_downsample_metrics(run))
    for result in run.results:
        episodes = directory.get_evaluation_episodes_file(result)
        yield episodes.relative_to(directory.path).as_posix(), encode_rows(read_rows(episodes, Row))
    if run.results:
        yield directory.evaluations_file.name, encode_rows(run.results)


def _downsample_metrics(run: Run) -> list[Row]:
    """Return the measures averaged over step intervals, and `test_score` unchanged."""
    history, interval = read_history(run.directory), choose_step_interval(run.steps)
    curves = {
        "score": read_interval_scores(run.directory, interval),
        "test_score": history.get_curve("test_score"),
    }
    curves |= {
        name: history.get_curve(name).average_intervals(interval)
        for name in ("progress", "goal_rate", "success_rate")
    }
    rows: dict[int, Row] = defaultdict(dict)
    for name, curve in curves.items():
        for step, value in zip(*curve, strict=True):
            rows[min(int(step), run.step)][name] = float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
    time_curve = history.get_curve("time")
    return [
        {"step": step} | _get_time_field(time_curve, step) | rows[step] for step in sorted(rows)
    ]


def _get_time_field(time_curve: Curve, step: int) -> Row:
    if not len(time_curve.x):
        return {}
    row = min(int(time_curve.x.searchsorted(step)), len(time_curve.x) - 1)
    return {"time": round(float(time_curve.y[row]), 1)}


EVENT_FILE_NAME = "events.out.tfevents.ridgeline"

Scalars = tuple[float, int, dict[str, float]]
"""Unix time, step, and values by tag."""


def export_tensorboard_events(runs: Sequence[Run], destination: OutputDirectory) -> None:
    """Write one event directory per run, named like `demo/pitch=-30,seed=0,demo-3f9a01`."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise InputError("--tensorboard requires TensorBoard: pip install tensorboard.") from None
    labels = make_run_labels([redact_run(run) for run in runs])
    for run in runs:
        file = io.BytesIO()
        writer = RecordWriter(file)
        header = Event(wall_time=run.metadata.created, file_version="brain.Event:2")
        writer.write(header.SerializeToString())
        for time, step, values in _read_scalars(run):
            event = Event(wall_time=time, step=step)
            for tag, value in values.items():
                event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())
        name = ",".join([*labels[run.id].split(), f"seed={run.seed}"])
        destination.write_file(
            f"{sanitize_file_name(run.study)}/{sanitize_file_name(name)}{_get_event_path_suffix(run)}",
            file.getvalue(),
        )
    # A run's label changes as its study grows: delete its event file under any previous label.
    destination.remove_stale_files(tuple(map(_get_event_path_suffix, runs)))


def _get_event_path_suffix(run: Run) -> str:
    return f",{sanitize_file_name(run.id)}/{EVENT_FILE_NAME}"


def _read_scalars(run: Run) -> Iterator[Scalars]:
    history = read_history(run.directory)
    for phase, columns in history.phases.items():
        yield from _iterate_column_scalars(columns, "done", f"{phase}/")
    yield from _iterate_column_scalars(history.metrics, "step", "")
    for result in run.results:
        values_by_tag = {f"test/{name}": getattr(result, name) for name in MEASURE_TITLES}
        yield (
            result.time,
            result.step,
            {tag: v for tag, v in values_by_tag.items() if v is not None},
        )


def _iterate_column_scalars(
    columns: ColumnStore, step_column: str, prefix: str
) -> Iterator[Scalars]:
    names = [name for name in columns.names if name not in INDEX_COLUMNS]
    for time, step, *values in zip(
        *(columns[n] for n in ("time", step_column, *names)), strict=True
    ):
        if abs(step) < 2**63:
            named_values = zip(names, values, strict=True)
            yield time, int(step), {prefix + n: v for n, v in named_values if not math.isnan(v)}
