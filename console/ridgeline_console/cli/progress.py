"""Displaying run progress: bars on a terminal, and plain lines otherwise."""

import collections
import time
from collections.abc import Iterable, Sequence

from rich.live import Live
from rich.text import Text

from ridgeline.results.labels import make_run_labels
from ridgeline.runs.run import ACTIVE_STATES, Run
from ridgeline.scheduler.polling import poll_runs
from ridgeline.scheduler.queue_control import is_held
from ridgeline_console.cli.output import get_render_style, get_stderr, get_stdout
from ridgeline_console.rendering.details import format_evaluation
from ridgeline_console.rendering.runs import (
    format_device,
    format_rate,
    format_remaining_time,
    format_score,
    format_step,
    get_state_color,
    get_state_label,
    render_run_progress,
    render_state,
)
from ridgeline_console.rendering.text import sanitize_text, truncate_text

_LINE_INTERVAL_SECONDS = 30
"""The interval between progress lines of a run whose phase is unchanged."""
_FIXED_ROW_WIDTH = 50
"""The width of a row without its name and its bar."""


def show_progress(runs: Sequence[Run]) -> list[Run]:
    """Display progress until `runs` end, and return their final state."""
    is_interactive = get_stderr().is_terminal and not get_stderr().is_dumb_terminal
    show = _draw_bars if is_interactive else _print_lines
    return show(poll_runs(runs), make_display_names(runs))


def show_results(runs: Sequence[Run]) -> None:
    names = make_display_names(runs)
    for run in runs:
        if run.state == "finished" and run.result:
            detail = format_evaluation(run.result)
        else:
            detail = f"at step {run.step:,}. {sanitize_text(run.message)}".strip()
        _print_run(run, names, run.state, detail)


def show_queue_order(runs: Sequence[Run]) -> None:
    """Print the queue in order. Each wait reason appears once, under the first run that has it."""
    names, printed_messages = make_display_names(runs), {""}
    for run in runs:
        detail = f"{format_step(run)} {format_device(run)}" * (run.state == "running")
        _print_run(run, names, "held" if is_held(run) else run.state, detail)
        if run.message not in printed_messages:
            printed_messages.add(run.message)
            get_stdout().print(
                Text(f"  {sanitize_text(run.message)}", get_render_style().palette.muted),
                soft_wrap=True,
            )


def _print_run(run: Run, names: dict[str, str], state: str, detail: str) -> None:
    title = "  ".join(dict.fromkeys([sanitize_text(run.id), names[run.id]]))
    line = Text.assemble(
        title, "  ", (state, get_state_color(run, get_render_style())), "  ", detail
    )
    line.rstrip()
    get_stdout().print(line, soft_wrap=True)


def make_display_names(runs: Sequence[Run]) -> dict[str, str]:
    """Map each run id to a unique label, falling back to the id itself."""
    labels, show_seeds = make_run_labels(runs), len({run.seed for run in runs}) > 1
    names = {run.id: (labels[run.id] + f" seed={run.seed}" * show_seeds).strip() for run in runs}
    counts = collections.Counter(names.values())
    return {
        run_id: sanitize_text(name if name and counts[name] == 1 else run_id)
        for run_id, name in names.items()
    }


def _draw_bars(updates: Iterable[list[Run]], names: dict[str, str]) -> list[Run]:
    console, previous = get_stderr(), None
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for runs in updates:
            text = _render_bars(runs, names, console.width, console.height)
            if text != previous:
                live.update(previous := text, refresh=True)
    return runs


def _render_bars(runs: Sequence[Run], names: dict[str, str], width: int, height: int) -> Text:
    muted, max_rows = get_render_style().palette.muted, max(1, height - 8)
    visible_runs = list(runs)
    if len(runs) > max_rows:
        visible_runs = sorted(
            runs, key=lambda run: (run.state != "running", run.state != "queued")
        )[:max_rows]
    name_width = min(
        max(len(names[run.id]) for run in visible_runs), max(8, width - _FIXED_ROW_WIDTH)
    )
    bar_width = max(0, min(40, width - _FIXED_ROW_WIDTH - name_width))
    lines = [_render_row(run, names[run.id], name_width, bar_width) for run in visible_runs]
    for line in lines:
        line.truncate(width)
    messages = dict.fromkeys(run.message for run in visible_runs if run.message)
    lines += [
        Text(truncate_text(sanitize_text(message), width), muted) for message in list(messages)[:4]
    ]
    if len(runs) > 1:
        states = collections.Counter(run.state for run in runs)
        lines.append(Text(" · ".join(f"{n:,} {state}" for state, n in states.items()), muted))
    return Text("\n").join(lines)


def _render_row(run: Run, name: str, name_width: int, bar_width: int) -> Text:
    rate, remaining = format_rate(run), format_remaining_time(run)
    state = render_state(run, get_render_style())
    state.truncate(13, overflow="ellipsis", pad=True)
    return Text.assemble(
        f"{truncate_text(name, name_width):<{name_width}} ",
        state,
        render_run_progress(run, bar_width, get_render_style()),
        f"{format_step(run):>10}{format_score(run):>7}",
        (f"{rate and f'{rate}/s':>8}", get_render_style().palette.muted),
        f"{remaining and f'{remaining} left':>11}",
    )


def _print_lines(updates: Iterable[list[Run]], names: dict[str, str]) -> list[Run]:
    last_printed: dict[str, tuple[str, float]] = {}
    messages: set[str] = set()
    for runs in updates:
        for run in runs:
            label, (last_label, last_time) = (
                get_state_label(run),
                last_printed.get(run.id, ("", 0.0)),
            )
            is_due = (
                run.state == "running" and time.monotonic() - last_time > _LINE_INTERVAL_SECONDS
            )
            if (label != last_label or is_due) and (last_label or run.state == "running"):
                get_stderr().print(f"{names[run.id]}: {_format_progress_line(run)}")
                last_printed[run.id] = label, time.monotonic()
            if run.message and run.state in ACTIVE_STATES and run.message not in messages:
                get_stderr().print(f"{names[run.id]}: {sanitize_text(run.message)}")
                messages.add(run.message)
    return runs


def _format_progress_line(run: Run) -> str:
    score, rate, remaining = format_score(run), format_rate(run), format_remaining_time(run)
    parts = [
        f"{get_state_label(run)} {format_step(run)}",
        score and f"score {score}",
        rate and f"{rate} steps/s",
        remaining and f"{remaining} left",
    ]
    return ", ".join(filter(None, parts))
