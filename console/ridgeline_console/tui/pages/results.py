"""The Results page: the table of evaluation results, its layout and its export."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from ridgeline.errors import InputError
from ridgeline.runs.run import Run
from ridgeline_console.rendering.segments import make_line
from ridgeline_console.tui.bindings import SCROLL_BINDINGS, bind_key
from ridgeline_console.tui.pages.base import Page
from ridgeline_console.tui.render_thread import PaneContent, RenderContext
from ridgeline_console.tui.widgets.chart import ChartView, render_comparison
from ridgeline_console.tui.widgets.pane import AsyncPane

if TYPE_CHECKING:
    from ridgeline.results.formats import ExportFormat
    from ridgeline.results.tables import ResultTable

_FORMATS: tuple["ExportFormat", ...] = ("md", "csv", "json", "latex")
_FORMAT_LABELS = ("Markdown", "CSV", "JSON", "LaTeX")


@dataclass(frozen=True)
class TableView:
    """The equivalent of the options of `ridgeline compare`."""

    row_keys: tuple[str, ...] = ()
    column_keys: tuple[str, ...] = ()
    measures: tuple[str, ...] = ()
    show_all_published: bool = False

    def build_tables(self, runs: Sequence[Run]) -> list["ResultTable"]:
        """Row and column keys in which `runs` do not differ are ignored."""
        from ridgeline.results.tables import make_result_tables

        default_tables = make_result_tables(runs, measures=self.measures)
        if not self.row_keys and not self.column_keys:
            return default_tables
        varying_keys = {key for table in default_tables for key in table.keys}
        row_keys = [key for key in self.row_keys if key in varying_keys]
        column_keys = [key for key in self.column_keys if key in varying_keys]
        return make_result_tables(runs, row_keys, column_keys, self.measures)


class ResultsPage(Page):
    TAB = "results"
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("r", "pivot_key", "rows/columns", "Move a setting between rows and columns", True),
        bind_key("m", "select_measure", "measure", "Select the measure", show=True),
        bind_key("e", "export_table", "export", "Export to a file", show=True),
        bind_key("y", "copy_table", "copy", "Copy to the terminal's clipboard", show=True),
        bind_key("p", "toggle_published", "published", "On Atari, list every published system"),
        *SCROLL_BINDINGS,
    ]

    def __init__(self) -> None:
        super().__init__()
        self._view = TableView()
        self._table_pane = self.scroll_pane = AsyncPane("table", "fit-content", throttle_seconds=10)
        self._chart_pane = AsyncPane(throttle_seconds=3)

    def compose(self) -> ComposeResult:
        yield from (self._table_pane, self._chart_pane)

    def redraw(self) -> None:
        runs = self.run_list.compared_runs
        self._table_pane.request_render(_render_results, runs, self._view)
        self._chart_pane.request_render(render_comparison, runs, ChartView())

    async def action_pivot_key(self) -> None:
        tables: list[ResultTable] = self._table_pane.content.metadata or []
        row_keys = [key for table in tables for key in table.rows]
        column_keys = [key for table in tables for key in table.columns]
        if not (keys := list(dict.fromkeys(row_keys + column_keys))):
            self.console_app.show_notification("These runs differ only in their seeds.")
            return

        def move_key(index: int) -> None:
            new_column_keys = set(column_keys) ^ {keys[index]}
            self._view = replace(
                self._view,
                row_keys=tuple(key for key in keys if key not in new_column_keys),
                column_keys=tuple(key for key in keys if key in new_column_keys),
            )

        options = [f"{key} to the {'rows' if key in column_keys else 'columns'}" for key in keys]
        await self.show_menu("Move", options, move_key)

    async def action_select_measure(self) -> None:
        from ridgeline.results.tables import MEASURE_TITLES

        options: list[tuple[str, ...]] = [(), *((name,) for name in MEASURE_TITLES)]

        def set_measure(index: int) -> None:
            self._view = replace(self._view, measures=options[index])

        labels = ["default measures", *MEASURE_TITLES.values()]
        await self.show_menu("Measure", labels, set_measure, options.index(self._view.measures))

    async def action_export_table(self) -> None:
        await self.show_menu("Export as", _FORMAT_LABELS, lambda i: self._export_file(_FORMATS[i]))

    async def action_copy_table(self) -> None:
        def copy_table(index: int) -> None:
            format_table = self._create_formatter(_FORMATS[index])
            self.console_app.run_in_background(format_table, self.app.copy_to_clipboard)

        await self.show_menu("Copy as", _FORMAT_LABELS, copy_table)

    def action_toggle_published(self) -> None:
        self._view = replace(self._view, show_all_published=not self._view.show_all_published)
        self.redraw()

    def _create_formatter(self, output_format: "ExportFormat") -> Callable[[], str]:
        """Capture the current runs and view for formatting on another thread."""
        from ridgeline.results.formats import format_result_tables

        runs, view = self.run_list.compared_runs, self._view
        return lambda: format_result_tables(
            view.build_tables(runs), output_format, all_published=view.show_all_published
        )

    async def _export_file(self, output_format: "ExportFormat") -> None:
        from ridgeline.results.formats import FORMAT_SUFFIXES

        app, format_table = self.console_app, self._create_formatter(output_format)

        def write_file(file_name: str) -> str:
            data, path = format_table().encode(), _resolve_output_path(file_name)
            with path.open("xb") as file:
                file.write(data)
            return f"Wrote {path}"

        await self.show_prompt(
            "Export to",
            f"results{FORMAT_SUFFIXES[output_format]}",
            f"`ridgeline compare --format {output_format}` prints the same table.",
            lambda name: str(_resolve_output_path(name)),
            lambda name: app.run_in_background(lambda: write_file(name), app.show_notification),
        )


def _resolve_output_path(file_name: str) -> Path:
    """Raises `InputError` unless `file_name` is a new file in a writable directory."""
    # `Path.expanduser` raises for an unknown user, as in `~nobody`.
    path = Path(os.path.expanduser(file_name)).absolute()  # noqa: PTH111
    if os.path.lexists(path):
        raise InputError(f"{path} exists. Choose another name.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write to {path.parent}. Choose another directory.")
    return path


def _render_results(context: RenderContext, runs: Sequence[Run], view: TableView) -> PaneContent:
    from ridgeline.results.text_tables import make_text_tables

    if not (tables := view.build_tables(runs)):
        message = "There are no results yet. Press n to launch some runs."
        return context.render_placeholder(message, "results")
    lines = [make_line()]
    for table in make_text_tables(tables, all_published=view.show_all_published):
        lines += [*context.render_table(table), make_line()]
    study_names = ", ".join(dict.fromkeys(run.study for run in runs if run.study))
    title = f"results of {study_names}" if study_names else "results"
    subtitle = f"{len(runs):,} runs" if len(runs) > 1 else runs[0].id
    return PaneContent(lines, title, subtitle, metadata=tables)
