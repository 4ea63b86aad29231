"""Writing a report: the HTML page, and a file for each figure, table and video."""

import base64
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ridgeline.common.numbers import format_decimals
from ridgeline.common.sanitize import escape_control_characters, sanitize_file_name
from ridgeline.results import formats
from ridgeline.results.bootstrap import RESAMPLE_COUNT
from ridgeline.results.groups import (
    RunGroup,
    get_final_result,
)
from ridgeline.results.labels import diff_settings
from ridgeline.results.output_directory import OutputDirectory
from ridgeline.results.records import (
    Record,
)
from ridgeline.results.redaction import redact_run
from ridgeline.results.report.sections import ReportSection, make_section
from ridgeline.results.tables import (
    MEASURE_TITLES,
    ResultTable,
    make_result_tables,
)
from ridgeline.runs.jsonl import Row, read_rows
from ridgeline.runs.run import Run
from ridgeline.settings.keys import format_value

INDEX_FILE = "index.html"

_EPISODE_KEYS = (
    "run", "group", "seed", "episode", "score", "length", "outcome", "progress", "x", "z", "course",
    "pitch",
)  # fmt: skip


class _RunEntry(NamedTuple):
    """A run in the report's appendix."""

    run: Run
    group: RunGroup
    is_counted: bool

    def read_episodes(self) -> list[Row]:
        """Read the final evaluation's episodes. Not cached, as a study can have millions."""
        if not (self.is_counted and self.run.result):
            return []
        return read_rows(self.run.directory.get_evaluation_episodes_file(self.run.result), Row)

    def format_scores(self) -> str:
        scores = (episode.get("score") for episode in self.read_episodes())
        return " ".join(str(score).removesuffix(".0") for score in scores)


def write_report(
    runs: Sequence[Run],
    destination: OutputDirectory,
    report_progress: Callable[[str], None],
    *,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    play: bool | None = None,
) -> Path:
    """Write the report and return the page's path. `play` is passed to `make_section`."""
    destination.require_writable(INDEX_FILE)
    tables = make_result_tables([redact_run(run) for run in runs], rows, columns)
    sections = [make_section(table, report_progress, play=play) for table in tables]
    run_entries = [
        entry for table in tables for group in table.groups for entry in _list_run_entries(group)
    ]
    for section in sections:
        for name, data in _encode_section_files(section):
            destination.write_file(name, data)
    destination.write_file("tables/runs.csv", formats.format_csv(map(_make_run_row, run_entries)))
    destination.write_file(
        "tables/episodes.csv", formats.format_csv(_make_episode_rows(run_entries), _EPISODE_KEYS)
    )
    destination.write_file(
        "tables/results.json", formats.format_result_tables(tables, "json", all_published=True)
    )
    destination.write_file(INDEX_FILE, _render_page(tables, sections, run_entries))
    destination.remove_stale_files()
    return destination.path / INDEX_FILE


def _list_run_entries(group: RunGroup) -> Iterator[_RunEntry]:
    yield from (_RunEntry(run, group, bool(get_final_result(run))) for run in group.runs)
    yield from (_RunEntry(run, group, False) for run in group.duplicate_runs)


def _encode_section_files(section: ReportSection) -> Iterator[tuple[str, bytes | str]]:
    for text_table in section.tables:
        yield f"tables/{text_table.name}.md", formats.format_markdown(text_table)
        yield f"tables/{text_table.name}.tex", formats.format_latex(text_table)
    for name, rows in section.csv_rows.items():
        if rows:
            yield f"tables/{name}.csv", formats.format_csv(rows)
    for figure in section.figures:
        yield f"figures/{figure.name}.png", figure.png
        yield f"figures/{figure.name}.svg", figure.svg
    for video in section.videos:
        name = f"{video.label},seed={video.run.seed}".replace(" ", ",")
        yield f"films/{sanitize_file_name(name)},{sanitize_file_name(video.run.id)}.gif", video.gif


def _make_run_row(entry: _RunEntry) -> Record:
    run, result = entry.run, get_final_result(entry.run)
    row = {"run": run.id, "group": entry.group.label, "seed": run.seed, "state": run.state}
    row |= {"step": run.step, "counted": entry.is_counted, "episodes": result and result.episodes}
    return row | {measure: result and getattr(result, measure) for measure in MEASURE_TITLES}


def _make_episode_rows(run_entries: Sequence[_RunEntry]) -> Iterator[Record]:
    for entry in run_entries:
        run_fields = {"run": entry.run.id, "group": entry.group.label, "seed": entry.run.seed}
        for number, episode in enumerate(entry.read_episodes(), start=1):
            yield episode | run_fields | {"episode": number}


def _render_page(
    tables: Sequence[ResultTable],
    sections: Sequence[ReportSection],
    run_entries: Sequence[_RunEntry],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["score"] = lambda score: format_decimals([score], 2, grouping=True)[0]
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    attempts = [attempt for entry in run_entries for attempt in entry.run.directory.read_attempts()]
    versions = {f"{name} {number}" for a in attempts for name, number in a.versions.items()}
    return environment.get_template("page.html").render(
        studies=list(dict.fromkeys(entry.run.study for entry in run_entries)),
        sections=list(zip(sections, map(_summarize_settings, tables), strict=True)),
        kinds=[table.env_kind for table in tables],
        run_entries=run_entries,
        code_hashes=sorted({attempt.code_hash for attempt in attempts}),
        devices=sorted({attempt.device for attempt in attempts}),
        versions=sorted(versions),
        version=importlib.metadata.version("ridgeline"),
        resample_count=RESAMPLE_COUNT,
    )


def _summarize_settings(table: ResultTable) -> dict[str, Any]:
    """Map each key to its values, and each value to its groups' labels if the groups differ."""
    differing = diff_settings([group.settings for group in table.groups])
    settings: dict[str, dict[str, list[str]]] = {
        key: {format_value(value): []} for key, value in table.groups[0].settings.items()
    }
    for key, texts in differing.items():
        settings[key] = {}
        for group, text in zip(table.groups, texts, strict=True):
            settings[key].setdefault(text or "not set", []).append(group.label)
    return {key: values for key, values in sorted(settings.items()) if key != "seed"}
