"""The model of the run list: filter, sort order, grouping by study, cursor and marks."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ridgeline.errors import InputError
from ridgeline.runs.index import RunListing
from ridgeline.runs.run import Run
from ridgeline.runs.selectors import select_runs
from ridgeline_console.rendering.axes import ValueRange
from ridgeline_console.rendering.runs import (
    compute_shared_score_range,
    format_task,
    get_display_score,
)
from ridgeline_console.rendering.style import DARK_PALETTE
from ridgeline_console.rendering.text import sanitize_text, truncate_text

_STATES = (
    "running",
    "queued",
    "failed",
    "killed",
    "unreachable",
    "unreadable",
    "paused",
    "stopped",
    "finished",
)
"""In order of priority."""


def _rank_descending(value: float | None) -> float:
    return math.inf if value is None else -value


SORT_KEYS: dict[str, Callable[[Run], Any]] = {
    "launch": lambda run: run.metadata.created,
    "state": lambda run: _STATES.index(run.state),
    "step": lambda run: -run.step,
    "score": lambda run: _rank_descending(get_display_score(run)),
    "step/s": lambda run: _rank_descending(
        run.status.steps_per_second if run.state == "running" else None
    ),
    "left": lambda run: _rank_descending(
        run.status.remaining_seconds if run.state == "running" else None
    ),
    "device": lambda run: run.status.device,
}


def count_states(runs: Sequence[Run]) -> dict[str, int]:
    """The number of `runs` in each state that occurs, in order of priority."""
    counts = Counter[str](run.state for run in runs)
    return {state: counts[state] for state in _STATES if state in counts}


def format_state_counts(state_counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in state_counts.items())


@dataclass(eq=False)
class Study:
    name: str
    runs: list[Run]
    _score_ranges: dict[str, ValueRange | None] = field(default_factory=dict)

    @property
    def id(self) -> str:
        """Distinct from every run id, which is a directory name."""
        return f"/{self.name}"

    @property
    def fits_palette(self) -> bool:
        """Whether each run can have its own color in one chart."""
        return len(self.runs) <= len(DARK_PALETTE.series)

    @functools.cached_property
    def runs_in_launch_order(self) -> list[Run]:
        return sorted(self.runs, key=SORT_KEYS["launch"])

    @functools.cached_property
    def state_counts(self) -> dict[str, int]:
        return count_states(self.runs)

    def get_score_range(self, run: Run) -> ValueRange | None:
        """The sparkline range that `run` shares with the study's other runs on the same task."""
        if (task := format_task(run)) not in self._score_ranges:
            task_runs = (other for other in self.runs if format_task(other) == task)
            self._score_ranges[task] = compute_shared_score_range(task_runs)
        return self._score_ranges[task]


Row = Study | Run


class RunListModel:
    def __init__(self, listing: RunListing, labels: dict[str, str]) -> None:
        """It has no rows until `set_filter` is called."""
        self.listing = listing
        self.labels = labels
        self.selectors: tuple[str, ...] = ()
        self.sort_key = "launch"
        self.is_reversed = False
        self.marked_ids: set[str] = set()
        self.collapsed_studies: set[str] = set()
        self.filtered_runs: list[Run] = []
        """Oldest first."""
        self.studies: dict[str, Study] = {}
        self.rows: list[Row] = []
        self.cursor_index = 0
        self._matching_ids: set[str] = set()

    def set_listing(self, listing: RunListing, labels: dict[str, str]) -> None:
        previous, self.listing, self.labels = self.listing, listing, labels
        if self.selectors and _get_filter_inputs(previous) != _get_filter_inputs(listing):
            with contextlib.suppress(InputError):  # a selector names a run that has been deleted
                self._matching_ids = {run.id for run in select_runs(listing.runs, self.selectors)}
        self._rebuild_rows()

    def set_filter(self, selectors: Sequence[str]) -> None:
        """Raises `InputError`, and keeps the current filter, if `selectors` are invalid."""
        self._matching_ids = {run.id for run in select_runs(self.listing.runs, selectors)}
        self.selectors = tuple(selectors)
        self._rebuild_rows()

    def set_sort_order(self, sort_key: str, reverse: bool = False) -> None:
        self.sort_key, self.is_reversed = sort_key, reverse
        self._rebuild_rows()

    def set_collapsed(self, is_collapsed: bool) -> None:
        """Collapse or expand the study under the cursor."""
        if study := self.cursor_study:
            if is_collapsed:
                self.collapsed_studies.add(study.name)
                self._move_cursor_to(study.id)
            else:
                self.collapsed_studies.discard(study.name)
            self._rebuild_rows()

    def toggle_marks(self, runs: Sequence[Run]) -> None:
        run_ids, marked_ids = {run.id for run in runs}, self.marked_ids
        self.marked_ids = marked_ids - run_ids if run_ids <= marked_ids else marked_ids | run_ids

    def move_cursor(self, offset: int) -> None:
        self.cursor_index = max(0, min(self.cursor_index + offset, len(self.rows) - 1))

    def reveal_run(self, run: Run) -> None:
        """Move the cursor to `run`, expanding its study and clearing a filter that excludes it."""
        self.collapsed_studies.discard(run.study)
        self.set_filter(self.selectors if run.id in self._matching_ids else ())
        self._move_cursor_to(run.id)

    def cycle_run(self, offset: int) -> None:
        """Move the cursor by `offset` runs, skipping study headings and wrapping around."""
        runs = [run for study in self.studies.values() for run in study.runs]
        if current := self.cursor_run:
            self.reveal_run(runs[(runs.index(current) + offset) % len(runs)])

    @property
    def cursor_row(self) -> Row | None:
        return self.rows[self.cursor_index] if self.rows else None

    @property
    def cursor_study(self) -> Study | None:
        row = self.cursor_row
        return self.studies[row.study] if isinstance(row, Run) else row

    @property
    def cursor_runs(self) -> list[Run]:
        """The run under the cursor, or all runs of the study whose heading is under it."""
        row = self.cursor_row
        return row.runs if isinstance(row, Study) else [row] if row else []

    @property
    def cursor_run(self) -> Run | None:
        return next(iter(self.cursor_runs), None)

    @property
    def marked_runs(self) -> list[Run]:
        """Marked runs that the filter excludes are omitted."""
        marked_ids = self.marked_ids
        return [run for run in self.filtered_runs if run.id in marked_ids] if marked_ids else []

    @property
    def compared_runs(self) -> list[Run]:
        """The marked runs, else the runs that match the filter, else the cursor's study."""
        study_name = self.cursor_study.name if self.cursor_study else None
        runs = (run for run in self.filtered_runs if self.selectors or run.study == study_name)
        return self.marked_runs or list(runs)

    def format_name(self, run: Run, width: int = 200) -> str:
        """Plain text such as `pitch=-30 seed 1`, or the run id if the settings are unreadable."""
        if not run.settings:
            return truncate_text(sanitize_text(run.id), width)
        suffix = f" seed {run.seed}"
        return (
            truncate_text(sanitize_text(self.labels.get(run.id, "")), width - len(suffix)) + suffix
        ).strip()

    def format_title(self, run: Run) -> str:
        """The study name followed by the run name, for use outside the run table."""
        return f"{sanitize_text(run.study)} {self.format_name(run)}".strip()

    def _move_cursor_to(self, row_id: str) -> None:
        indices = (index for index, row in enumerate(self.rows) if row.id == row_id)
        self.cursor_index = next(indices, self.cursor_index)

    def _rebuild_rows(self) -> None:
        cursor_row, runs = self.cursor_row, self.listing.runs
        if self.selectors:
            runs = [run for run in runs if run.id in self._matching_ids]
        self.filtered_runs, self.studies, self.rows = runs, {}, []
        sorted_runs = sorted(runs, key=SORT_KEYS[self.sort_key], reverse=self.is_reversed)
        # In launch order the newest study comes first, while its runs keep their sweep order.
        for run in reversed(sorted_runs) if self.sort_key == "launch" else sorted_runs:
            if run.study not in self.studies:
                self.studies[run.study] = Study(run.study, [])
        for run in sorted_runs:
            self.studies[run.study].runs.append(run)
        for study in self.studies.values():
            self.rows += [study] if study.name in self.collapsed_studies else [study, *study.runs]
        self.move_cursor(0)
        if cursor_row:
            self._move_cursor_to(cursor_row.id)


def _get_filter_inputs(listing: RunListing) -> tuple[int, list[str]]:
    """The parts of `listing` on which the result of a selector depends."""
    return listing.layout_version, [run.state for run in listing.runs]
