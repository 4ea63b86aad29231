"""The table of runs. Only the visible rows are rendered."""

from collections.abc import Iterable

from rich.cells import cell_len
from textual import events

from ridgeline.runs.run import Run
from ridgeline_console.rendering.runs import (
    format_device,
    format_rate,
    format_remaining_time,
    format_score,
    format_score_sparkline,
    format_step,
    get_state_color,
    get_state_label,
    render_run_progress,
    render_state,
)
from ridgeline_console.rendering.segments import Line, highlight_line, make_line
from ridgeline_console.rendering.text import pad_text, sanitize_text
from ridgeline_console.tui.run_list import SORT_KEYS, Study, format_state_counts
from ridgeline_console.tui.widgets.pane import ROWS_PER_WHEEL_STEP, Canvas

_GUTTER_WIDTH = 3
"""The cursor arrow, the mark and a space."""
_NUMERIC_COLUMNS = ("step", "score", "step/s", "left")
_COLUMN_TITLES = {"progress": "", "sparkline": "", "message": "", "device": " DEVICE"}


class RunTable(Canvas):
    def __init__(self) -> None:
        super().__init__()
        self._top_row = 0
        self._column_widths: dict[str, int] = {}

    @property
    def visible_row_count(self) -> int:
        return max(self.size.height - 1, 1)

    def is_name_truncated(self, run: Run) -> bool:
        return "…" in self._format_name(run, self._column_widths.get("run", 0))

    def redraw(self) -> None:
        width, row_count = self.size.width, self.visible_row_count
        cursor, rows = self.run_list.cursor_index, self.run_list.rows
        max_top_row = min(cursor - 1, len(rows) - row_count)
        self._top_row = max(min(self._top_row, max_top_row), cursor + 1 - row_count, 0)
        visible_rows = rows[self._top_row : self._top_row + row_count]
        visible_runs = [row for row in visible_rows if isinstance(row, Run)]
        self._column_widths = self._allocate_widths(visible_runs, width)
        lines = [self._render_headings()]
        for index, row in enumerate(visible_rows, self._top_row):
            cells = make_line(("▸" if index == cursor else " ", f"bold {self.palette.accent}"))
            cells += self._render_study(row) if isinstance(row, Study) else self._render_run(row)
            lines.append(
                highlight_line(cells, width, self.render_style) if index == cursor else cells
            )
        self.set_lines(lines)

    def on_click(self, event: events.Click) -> None:
        run_list, index = self.run_list, self._top_row + event.y - 1
        if event.y == 0:
            sort_key = self._get_sort_key_at(event.x)
            reverse = sort_key == run_list.sort_key and not run_list.is_reversed
            run_list.set_sort_order(sort_key, reverse)
        elif index < len(run_list.rows):
            run_list.cursor_index = index
            if event.x < _GUTTER_WIDTH or event.ctrl:
                run_list.toggle_marks(run_list.cursor_runs)
            elif event.chain > 1:
                self.app.simulate_key("enter")
        self.console_app.redraw()

    def on_mouse_scroll_down(self) -> None:
        self._move_cursor(ROWS_PER_WHEEL_STEP)

    def on_mouse_scroll_up(self) -> None:
        self._move_cursor(-ROWS_PER_WHEEL_STEP)

    def _move_cursor(self, offset: int) -> None:
        self.run_list.move_cursor(offset)
        self.console_app.redraw()

    def _allocate_widths(self, runs: list[Run], width: int) -> dict[str, int]:
        """Size the required columns, then grant the remaining width in order of priority."""

        def measure_width(texts: Iterable[str], minimum: int) -> int:
            return max([minimum, *map(cell_len, texts)])

        padding = int(width >= 120)
        is_running = any(
            "running" in study.state_counts for study in self.run_list.studies.values()
        )
        widths = {
            "run": 10,
            "id": 0,
            "state": min(measure_width(map(get_state_label, runs), 8), 12) + 2,
            "progress": 0,
            "step": measure_width(map(format_step, runs), 9),
            "sparkline": 0,
            "score": measure_width(map(format_score, runs), 6) + padding,
            "step/s": 0,
            "left": (5 + padding) * is_running,
            "device": 0,
            "message": 0,
        }
        name_width = measure_width((self._format_name(run, width // 2) for run in runs), 16)
        id_width = min(measure_width((sanitize_text(run.id) for run in runs), 2), 32) + 1
        rate_width = (6 + padding) * is_running
        requests = [("run", 16), ("sparkline", 8), ("run", name_width + padding)]
        requests += [("step/s", rate_width), ("device", 7), ("progress", 6), ("sparkline", 16)]
        requests += [("progress", 10), ("id", id_width), ("sparkline", 32), ("progress", 20)]
        requests += [("message", width)]
        min_widths = {"id": id_width, "step/s": rate_width, "device": 7, "message": 12}
        for column, requested in requests:
            remaining = width - _GUTTER_WIDTH - sum(size + 1 for size in widths.values() if size)
            granted = min(requested, widths[column] + remaining - (not widths[column]))
            if granted >= min_widths.get(column, 4):
                widths[column] = max(widths[column], granted)
        return {column: size for column, size in widths.items() if size}

    def _render_headings(self) -> Line:
        headings = make_line(" " * _GUTTER_WIDTH)
        for column, width in self._column_widths.items():
            title = _COLUMN_TITLES.get(column, column.upper())
            style = "bold underline" if column == self.run_list.sort_key else self.palette.muted
            padding = " " * (width - len(title))
            before, after = (padding, "") if column in _NUMERIC_COLUMNS else ("", padding)
            headings += make_line(before, (title, style), after + " ")
        return headings

    def _render_study(self, study: Study) -> Line:
        return make_line(
            ("+ " if study.name in self.run_list.collapsed_studies else "", self.palette.accent),
            (sanitize_text(study.name) or "other runs", "bold"),
            (f"  {format_state_counts(study.state_counts)}", self.palette.muted),
        )

    def _render_run(self, run: Run) -> Line:
        style, palette, widths = self.render_style, self.palette, self._column_widths
        study = self.run_list.studies[run.study]
        color = palette.series[study.runs_in_launch_order.index(run) if study.fits_palette else 0]
        trend = format_score_sparkline(run, widths.get("sparkline", 0), study.get_score_range(run))
        cells = {
            "run": (self._format_name(run, widths["run"]), ""),
            "id": (sanitize_text(run.id), palette.muted),
            "state": (
                render_state(run, style).plain,
                get_state_color(run, style),
            ),
            "step": (format_step(run), ""),
            "sparkline": (trend, color),
            "score": (format_score(run), "bold"),
            "step/s": (format_rate(run), ""),
            "left": (format_remaining_time(run), ""),
            "device": (f" {format_device(run)}", palette.muted),
            "message": (
                sanitize_text(run.message),
                palette.error if run.state == "failed" else palette.muted,
            ),
        }
        mark = "*" if run.id in self.run_list.marked_ids else " "
        row = make_line((mark, f"bold {palette.warning}"), " ")
        for column, width in widths.items():
            if column == "progress":
                row += make_line(
                    " " * width if run.read_error else render_run_progress(run, width, style),
                    " ",
                )
            else:
                text, cell_style = cells[column]
                cell = pad_text(text, width, "right" if column in _NUMERIC_COLUMNS else "left")
                row += make_line((f"{cell} ", cell_style))
        return row

    def _format_name(self, run: Run, width: int) -> str:
        prefix = "read-only " if run.id in self.run_list.listing.read_only_ids else ""
        return prefix + self.run_list.format_name(run, width - len(prefix))

    def _get_sort_key_at(self, x: int) -> str:
        end = _GUTTER_WIDTH
        for column, width in self._column_widths.items():
            if x < (end := end + width + 1):
                sort_key = {"progress": "step", "sparkline": "score"}.get(column, column)
                return sort_key if sort_key in SORT_KEYS else "launch"
        return "launch"
