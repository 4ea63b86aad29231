"""The bindings that control runs. Each calls the same function as the equivalent command.

The scheduler's modules are imported on first use, because they would delay startup.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from humanize import naturalsize
from textual.binding import Binding

from ridgeline.errors import InputError
from ridgeline.runs.index import DELETED_MESSAGE
from ridgeline.runs.run import ACTIVE_STATES, Run
from ridgeline.settings.keys import parse_value
from ridgeline_console.rendering.runs import get_state_label
from ridgeline_console.rendering.text import format_count
from ridgeline_console.tui.bindings import bind_key
from ridgeline_console.tui.dialogs import ConfirmDialog
from ridgeline_console.tui.pages.base import Page

if TYPE_CHECKING:
    from ridgeline.scheduler.run_control import OperationResult

RUN_CONTROL_BINDINGS = [
    bind_key("p", "control_runs('pause')", "pause", "Pause: checkpoint and exit", show=True),
    bind_key("r", "control_runs('resume')", "resume", "Resume from the last checkpoint", show=True),
    bind_key("u", "control_runs('release')", "release", "Release a held run", show=True),
    bind_key("s", "control_runs('stop')", "stop", "Stop; the run can still be resumed", show=True),
    bind_key("e", "extend_runs", "extend", "Extend to more steps", show=True),
    bind_key("y", "clone_run", "clone", "Clone with changes", show=True),
    bind_key("d,delete", "delete_runs", "delete", "Delete, after confirmation", show=True),
    bind_key("b", "control_runs('hold')", "hold", "Hold a queued run"),
    bind_key("F", "control_runs('front')", "front", "Move to the front of the queue"),
]

_MAX_LISTED_RUNS = 8


def _is_held(run: Run) -> bool:
    from ridgeline.scheduler.queue_control import is_held

    return is_held(run)


_HINT_CONDITIONS: dict[str, Callable[[Run], bool]] = {
    "pause": lambda run: run.state in ACTIVE_STATES,
    "resume": lambda run: run.state not in (*ACTIVE_STATES, "finished") and not run.read_error,
    "release": lambda run: run.state == "queued" and _is_held(run),
    "stop": lambda run: run.state in ACTIVE_STATES,
    "extend": lambda run: run.state == "finished",
    "delete": lambda run: run.state not in ACTIVE_STATES,
}
"""The footer shows the binding with this label only if a target run satisfies the condition."""


def _apply_operation(name: str, runs: list[Run]) -> tuple[str, "OperationResult"]:
    """Return the template of the notification title, and the outcome."""
    from ridgeline.scheduler.queue_control import hold_runs, move_to_front, release_runs
    from ridgeline.scheduler.run_control import pause_runs, resume_runs, stop_runs

    operations: dict[str, tuple[str, Callable[[list[Run]], OperationResult]]] = {
        "pause": ("Pausing {}", pause_runs),
        "resume": ("Resuming {}", resume_runs),
        "stop": ("Stopping {}", stop_runs),
        "hold": ("Holding {}", hold_runs),
        "release": ("Released {}", release_runs),
        "front": ("Moved {} to the front", move_to_front),
    }
    title_template, operation = operations[name]
    return title_template, operation(runs)


class RunControlPage(Page):
    """Implements `RUN_CONTROL_BINDINGS` for `target_runs`."""

    @property
    def target_runs(self) -> list[Run]:
        raise NotImplementedError

    def should_show_hint(self, binding: Binding) -> bool:
        condition = _HINT_CONDITIONS.get(binding.description)
        return binding.show and (not condition or any(map(condition, self.target_runs)))

    def action_control_runs(self, operation_name: str) -> None:
        if runs := self._select_controllable_runs():
            self.console_app.run_in_background(
                lambda: _apply_operation(operation_name, runs),
                lambda result: self._report_outcome(*result),
            )

    async def action_extend_runs(self) -> None:
        if not (runs := self._select_controllable_runs()):
            return
        current_steps = max(run.steps for run in runs)

        def validate_steps(text: str) -> str:
            if any(run.state == "running" for run in runs):
                raise InputError("Pause the run first: settings cannot change while it is running.")
            try:
                steps = runs[0].parse_settings({"steps": parse_value(text)}).steps
            except InputError as error:
                raise InputError(str(error).removeprefix("--set: ")) from None
            if steps <= current_steps:
                raise InputError(f"Enter more than the current {current_steps:,} steps.")
            return f"{format_count(steps - current_steps)} additional steps"

        def resume_runs(text: str) -> "OperationResult":
            from ridgeline.scheduler.run_control import resume_runs

            return resume_runs(runs, {"steps": parse_value(text)})

        await self.show_prompt(
            f"Extend {self._describe_runs(runs)} to",
            str(current_steps * 2),
            "Total steps, such as 2e6. The run resumes from its last checkpoint.",
            validate_steps,
            lambda text: self.console_app.run_in_background(
                lambda: resume_runs(text),
                lambda outcome: self._report_outcome("Extending {}", outcome),
            ),
        )

    async def action_clone_run(self) -> None:
        if run := self.run_list.cursor_run:
            self.console_app.run_to_clone = run
            await self.console_app.show_page("launch")

    def action_delete_runs(self) -> None:
        app = self.console_app
        deleted_ids = [run.id for run in self.target_runs if run.read_error == DELETED_MESSAGE]
        runs = [run for run in self.target_runs if run.read_error != DELETED_MESSAGE]

        def measure_size() -> int:
            from ridgeline.scheduler.deletion import measure_disk_usage, require_inactive

            app.poller.remove_runs(deleted_ids)
            require_inactive(runs)
            return sum(measure_disk_usage(run.directory) for run in runs)

        app.run_in_background(measure_size, lambda size: self._confirm_deletion(runs, size))

    def _confirm_deletion(self, runs: list[Run], size_bytes: int) -> None:
        if not runs:
            return
        app, description = self.console_app, self._describe_runs(runs)

        def delete_runs() -> str:
            from ridgeline.scheduler.deletion import delete_runs

            delete_runs(runs)
            app.poller.remove_runs(run.id for run in runs)
            return f"Deleted {description}"

        def handle_result(is_confirmed: bool | None) -> None:
            if is_confirmed:
                app.run_in_background(delete_runs, app.show_notification)

        paragraphs = [
            f"{run.id}  {self.run_list.format_name(run, 30)}  {get_state_label(run)}"
            for run in runs[:_MAX_LISTED_RUNS]
        ]
        if len(runs) > _MAX_LISTED_RUNS:
            paragraphs.append(f"and {len(runs) - _MAX_LISTED_RUNS:,} more")
        paragraphs += [" ", f"This frees {naturalsize(size_bytes)}, and cannot be undone."]
        app.push_screen(
            ConfirmDialog(f"Delete {description}?", paragraphs, "delete"), handle_result
        )

    def _select_controllable_runs(self) -> list[Run]:
        """The target runs that are neither damaged nor read-only. Warns about the others."""
        runs, read_only_ids = self.target_runs, self.run_list.listing.read_only_ids
        if skipped := [run for run in runs if run.read_error or run.id in read_only_ids]:
            reason = skipped[0].read_error or "The run directory is read-only. Use a writable copy."
            title = f"Skipped {self._describe_runs(skipped)}"
            self.console_app.show_notification(reason, title, "warning")
        return [run for run in runs if not run.read_error and run.id not in read_only_ids]

    def _report_outcome(self, title_template: str, outcome: "OperationResult") -> None:
        title = title_template.format(self._describe_runs(outcome.runs)) if outcome.runs else ""
        if title or outcome.notes:
            self.console_app.show_notification(
                "\n".join(outcome.notes), title, "information" if title else "warning"
            )

    def _describe_runs(self, runs: list[Run]) -> str:
        return self.run_list.format_name(runs[0], 50) if len(runs) == 1 else f"{len(runs):,} runs"
