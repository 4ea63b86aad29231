"""Runs as rows: sparklines, the cells shared with the console, and the table of `ls`.

The table is laid out manually, because Rich takes seconds for 1,000 rows.
"""

import functools
import math
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.text import Text

from ridgeline.results.labels import make_run_labels
from ridgeline.runs.index import DELETED_MESSAGE
from ridgeline.runs.run import ACTIVE_STATES, Run
from ridgeline_console.rendering.axes import ValueRange
from ridgeline_console.rendering.style import RenderStyle
from ridgeline_console.rendering.text import (
    format_count,
    format_duration,
    format_number,
    pad_text,
    sanitize_text,
)

_SPARKLINE_LEVELS = "▁▂▃▄▅▆▇"
"""Without the full block, which would touch the line above."""


def format_sparkline(
    values: Sequence[float], width: int, value_range: ValueRange | None = None
) -> str:
    """Return up to `width` bars, each the mean of one bin of `values`.

    `value_range` fixes the lowest and the highest bar, so that several sparklines share a scale.
    """
    values = [value for value in values if math.isfinite(value)]
    bar_count = min(width, len(values))
    if bar_count <= 0:
        return ""
    bins = (
        values[i * len(values) // bar_count : (i + 1) * len(values) // bar_count]
        for i in range(bar_count)
    )
    means = [sum(value / len(items) for value in items) for items in bins]
    low, high = value_range or (min(means), max(means))
    if not 0 < high - low < math.inf:
        return _SPARKLINE_LEVELS[0] * bar_count
    max_level = len(_SPARKLINE_LEVELS) - 1
    return "".join(
        _SPARKLINE_LEVELS[round(max_level * _clamp_to_unit((mean - low) / (high - low)))]
        for mean in means
    )


def render_progress_bar(fraction: float, width: int, color: str, render_style: RenderStyle) -> Text:
    filled = int(_clamp_to_unit(fraction) * width + 0.5)
    full, empty = "=." if render_style.ascii else "━─"
    return Text.assemble(
        (full * filled, color), (empty * (width - filled), render_style.palette.faint)
    )


def _clamp_to_unit(value: float) -> float:
    return min(1.0, max(0.0, value))


_format_cached_sparkline = functools.lru_cache(256)(format_sparkline)
_STATE_SYMBOLS = {"running": "●", "finished": "✓", "paused": "‖", "queued": "○", "stopped": "■"}


def get_state_label(run: Run) -> str:
    """The state, or for a running run any phase other than plain training."""
    if run.read_error:
        return "deleted" if run.read_error == DELETED_MESSAGE else run.state
    if run.state == "running" and run.status.phase not in ("", "training"):
        return sanitize_text(run.status.phase)
    return run.state


def get_state_color(run: Run, render_style: RenderStyle) -> str:
    palette = render_style.palette
    return {
        "running": palette.accent,
        "finished": palette.success,
        "paused": palette.warning,
        "queued": palette.muted,
        "stopped": palette.muted,
    }.get(run.state, palette.error)


def get_message_color(run: Run, render_style: RenderStyle) -> str:
    """An active run's message is a warning; any other run's is an error."""
    return (
        render_style.palette.warning if run.state in ACTIVE_STATES else render_style.palette.error
    )


def render_state(run: Run, render_style: RenderStyle) -> Text:
    """`● running`, `✗ failed`: a symbol and a label, so that color is never the only cue."""
    return Text(
        f"{get_state_symbol(run.state)} {get_state_label(run)}", get_state_color(run, render_style)
    )


def get_state_symbol(state: str) -> str:
    return _STATE_SYMBOLS.get(state, "✗")


def format_step(run: Run) -> str:
    """`412k/2M`, or the percentage done during a phase without environment steps."""
    if run.read_error:
        return ""
    return (
        f"{get_progress_fraction(run):.0%}"
        if _has_phase_progress(run)
        else f"{format_count(run.step)}/{format_count(run.steps)}"
    )


def get_progress_fraction(run: Run) -> float:
    """The fraction done of the step budget, or of a phase without environment steps."""
    if _has_phase_progress(run):
        return run.status.phase_progress or 0.0
    return min(1.0, run.step / run.steps) if run.steps else float(run.state == "finished")


def render_run_progress(run: Run, width: int, render_style: RenderStyle) -> Text:
    return render_progress_bar(
        get_progress_fraction(run), width, get_state_color(run, render_style), render_style
    )


def get_display_score(run: Run) -> float | None:
    """A finished run's evaluation score; otherwise the mean of recent training episodes."""
    return run.result.score if run.result and run.state == "finished" else run.status.score


def format_score(run: Run) -> str:
    return format_number(get_display_score(run))


def format_score_sparkline(run: Run, width: int, value_range: ValueRange | None = None) -> str:
    return _format_cached_sparkline(run.status.score_curve, width, value_range)


def compute_shared_score_range(runs: Iterable[Run]) -> ValueRange | None:
    """A sparkline range that covers all `runs`, so that a flat curve looks flat."""
    curves = [run.status.score_curve for run in runs if run.status.score_curve]
    return (min(map(min, curves)), max(map(max, curves))) if curves else None


def format_rate(run: Run) -> str:
    """Steps per second."""
    return (
        format_count(run.status.steps_per_second)
        if run.state == "running" and run.status.steps_per_second
        else ""
    )


def format_remaining_time(run: Run) -> str:
    return format_duration(run.status.remaining_seconds) if run.state == "running" else ""


def format_task(run: Run) -> str:
    """The game, Gymnasium id or course."""
    env = run.settings.get("env", {})
    return sanitize_text(env.get("game") or env.get("id") or env.get("course") or "")


def format_device(run: Run) -> str:
    return sanitize_text(run.status.device)


def _has_phase_progress(run: Run) -> bool:
    return run.state == "running" and run.status.phase_progress is not None


_HEADINGS = ("RUN", "DIFFERS IN", "SEED", "STATE", "STEP", "CURVE", "SCORE", "STEP/S", "LEFT")
_RIGHT_ALIGNED = ("SEED", "STEP", "SCORE", "STEP/S", "LEFT")
_GAP = "  "
_MIN_LABEL_WIDTH = 12


def render_run_list(runs: Sequence[Run], width: int, render_style: RenderStyle) -> Text:
    labels = make_run_labels(runs)
    studies: dict[str, list[Run]] = {}
    for run in runs:
        studies.setdefault(run.study, []).append(run)
    rows: list[tuple[Run, dict[str, str]]] = []
    for study_runs in studies.values():
        value_range = compute_shared_score_range(study_runs)
        rows += [
            (run, _format_cells(run, labels[run.id], value_range, render_style))
            for run in study_runs
        ]
    widths = _compute_column_widths([cells for _, cells in rows], width)

    text = Text(_GAP.join(_pad_cell(name, name, widths) for name in widths).rstrip())
    text.stylize("bold")
    shown_messages: set[str] = set()  # queued runs often share one message
    for run, cells in rows:
        padded_cells = [_pad_cell(name, cells[name], widths) for name in widths]
        index = list(widths).index("STATE")
        text.append("\n" + _GAP.join(padded_cells[:index]) + _GAP)
        text.append(padded_cells[index], get_state_color(run, render_style))
        text.append((_GAP + _GAP.join(padded_cells[index + 1 :])).rstrip())
        if run.message and not (run.state == "queued" and run.message in shown_messages):
            shown_messages.add(run.message)
            text.append("\n" + _GAP + sanitize_text(run.message), render_style.palette.muted)
    return text


def _format_cells(
    run: Run, label: str, value_range: ValueRange | None, render_style: RenderStyle
) -> dict[str, str]:
    cells = (
        sanitize_text(run.id),
        sanitize_text(label),
        "" if run.read_error else str(run.seed),
        render_state(run, render_style).plain,
        format_step(run),
        format_score_sparkline(run, 10, value_range),
        format_score(run),
        format_rate(run),
        format_remaining_time(run),
    )
    return dict(zip(_HEADINGS, cells, strict=True))


def _compute_column_widths(rows: list[dict[str, str]], max_width: int) -> dict[str, int]:
    """Widths of the non-empty columns that fit. Ids are never truncated: users copy them."""
    widths = {
        name: max(len(name), content_width)
        for name in _HEADINGS
        if (content_width := max(cell_len(row[name]) for row in rows))
    }

    def compute_overflow() -> int:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) - max_width

    for name in ("STEP/S", "CURVE"):
        if compute_overflow() > 0:
            widths.pop(name, None)
    # Truncate the labels only if that prevents wrapping.
    if 0 < compute_overflow() <= widths.get("DIFFERS IN", 0) - _MIN_LABEL_WIDTH:
        widths["DIFFERS IN"] -= compute_overflow()
    return widths


def _pad_cell(column: str, cell: str, widths: dict[str, int]) -> str:
    return pad_text(cell, widths[column], "right" if column in _RIGHT_ALIGNED else "left")
