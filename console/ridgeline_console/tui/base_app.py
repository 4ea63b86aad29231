"""The state and services that pages and widgets use. `app.ConsoleApp` adds the pages."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from textual.app import App
from textual.message import Message
from textual.notifications import SeverityLevel

from ridgeline.errors import RidgelineError
from ridgeline.runs.run import ACTIVE_STATES, Run
from ridgeline_console.rendering.runs import format_score, get_state_label
from ridgeline_console.rendering.style import RenderStyle
from ridgeline_console.rendering.text import sanitize_lines, sanitize_text, truncate_text
from ridgeline_console.tui.driver import TerminalDriver
from ridgeline_console.tui.poller import RunPoller
from ridgeline_console.tui.render_thread import RenderThread
from ridgeline_console.tui.run_list import RunListModel
from ridgeline_console.tui.themes import PALETTES, THEMES, load_theme_name, save_theme_name

T = TypeVar("T")

_NOTIFICATION_TIMEOUTS = {"information": 5, "warning": 10, "error": 15}
"""In seconds."""
_NOTIFIED_STATES = ("finished", "failed", "killed", "unreachable")
_MAX_SEPARATE_NOTIFICATIONS = 3
"""If more runs reach the same state in one poll, they share a notification."""


class BaseConsoleApp(App[None], inherit_bindings=False):
    class Polled(Message):
        def can_replace(self, message: Message) -> bool:
            return isinstance(message, type(self))

    def __init__(self, root: Path, selectors: Sequence[str], ascii: bool, page: str) -> None:
        """Raises `InputError` if `selectors` are invalid for the runs in `root`."""
        super().__init__(driver_class=TerminalDriver)
        self.root = root
        self.page_name = page
        self.run_to_clone: Run | None = None
        """The Launch page consumes it when it is next activated."""
        self.poller = RunPoller(root)
        self.render_thread = RenderThread()
        self.run_list = RunListModel(self.poller.latest.listing, self.poller.latest.labels)
        self.run_list.set_filter(selectors)
        self.run_list.move_cursor(1)  # from the study heading to the first run
        self.animation_level = "none"
        # Textual's workers are unordered, and a resume must follow the preceding pause.
        self._executor = ThreadPoolExecutor(max_workers=1)
        for theme in THEMES:
            self.register_theme(theme)
        self.theme = load_theme_name()
        self.render_style = RenderStyle(PALETTES[self.theme], ascii, has_color=not self.no_color)

    @property
    def terminal_driver(self) -> TerminalDriver | None:
        return self._driver if isinstance(self._driver, TerminalDriver) else None

    def redraw(self) -> None:
        """Update the header, the current page and the footer from the current state."""
        raise NotImplementedError

    async def show_page(self, name: str) -> None:
        raise NotImplementedError

    def on_ready(self) -> None:
        self.render_thread.start()
        self.run_worker(
            lambda: self.poller.poll_until_cancelled(lambda: self.post_message(self.Polled())),
            name="poller",
            thread=True,
        )

    def on_unmount(self) -> None:
        self.render_thread.stop()
        self._executor.shutdown(wait=False)  # tasks that were already submitted still complete

    def on_base_console_app_polled(self) -> None:
        self._apply_latest_poll()

    def run_in_background(self, task: Callable[[], T], on_result: Callable[[T], object]) -> None:
        """Run `task` after all earlier tasks, then call `on_result` on the UI thread."""

        def run_task() -> None:
            try:
                result = task()
            except (RidgelineError, OSError, ValueError) as error:
                self.call_later(self.show_notification, str(error), "The operation failed", "error")
            else:
                self.poller.poll()
                self.call_later(self._apply_latest_poll)
                self.call_later(on_result, result)

        # `future.result` raises any other exception on the UI thread.
        future = self._executor.submit(run_task)
        future.add_done_callback(lambda _: self.call_later(future.result))

    def show_notification(
        self, text: str, title: str = "", severity: SeverityLevel = "information"
    ) -> None:
        message, timeout = "\n".join(sanitize_lines(text)), _NOTIFICATION_TIMEOUTS[severity]
        if not message:
            message, title = title, ""
        self.notify(message, title=title, severity=severity, timeout=timeout, markup=False)

    def copy_to_clipboard(self, text: str) -> None:
        super().copy_to_clipboard(text)
        self.show_notification("Sent to the clipboard, if the terminal supports OSC 52.")

    def action_switch_theme(self) -> None:
        self.theme = "light" if self.theme == "dark" else "dark"
        self.render_style = self.render_style._replace(palette=PALETTES[self.theme])
        save_theme_name(self.theme)
        self.redraw()

    def _apply_latest_poll(self) -> None:
        previous_listing, latest = self.run_list.listing, self.poller.latest
        if latest.listing is not previous_listing:
            self.run_list.set_listing(latest.listing, latest.labels)
            self._notify_ended_runs(previous_listing.runs)
        self.redraw()

    def _notify_ended_runs(self, previous_runs: list[Run]) -> None:
        """Report the runs that were active in `previous_runs` and have ended without a request."""
        active_ids = {run.id for run in previous_runs if run.state in ACTIVE_STATES}
        runs_by_state: dict[str, list[Run]] = {}
        for run in self.run_list.listing.runs:
            if run.id in active_ids and run.state in _NOTIFIED_STATES:
                runs_by_state.setdefault(get_state_label(run), []).append(run)
        for state, runs in runs_by_state.items():
            is_error = state != "finished"
            severity: SeverityLevel = "error" if is_error else "information"
            if len(runs) > _MAX_SEPARATE_NOTIFICATIONS:
                text = _describe_outcome(runs[0]) if is_error else ""
                self.show_notification(text, f"{len(runs):,} runs {state}", severity)
            else:
                for run in runs:
                    title = f"{truncate_text(self.run_list.format_title(run), 60)} {state}"
                    self.show_notification(_describe_outcome(run), title, severity)
            if is_error:
                self.bell()


def _describe_outcome(run: Run) -> str:
    if run.state == "finished" and run.result:
        return f"Score {format_score(run)} over {run.result.episodes:,} evaluation episodes."
    return truncate_text(sanitize_text(run.message), 200)
