"""The terminal driver: output diffing, flow control for playback, and hang-up detection."""

import contextlib
import os
import select
import signal
import threading
from typing import Any

from textual import events
from textual.app import App
from textual.drivers.linux_driver import LinuxDriver
from textual.message import Message

from ridgeline_console.tui.screen_buffer import ScreenBuffer

MAX_PENDING_QUERIES = 3
_REPLY_TIMEOUT_SECONDS = 2.0
_CURSOR_POSITION_QUERY = "\x1b[6n"


class FlowControl:
    """Limits the frames in transit by counting unanswered cursor position queries.

    SSH buffers megabytes without blocking. On a slow connection, playback would fill that buffer
    and delay the response to every key by many seconds.
    """

    def __init__(self) -> None:
        self.has_replied = False
        """A terminal that has never replied is queried only once."""
        self._pending_count = 0
        self._condition = threading.Condition()

    def try_reserve_query(self) -> bool:
        """Count one more pending query, or return False if the limit is reached."""
        with self._condition:
            is_allowed = self._pending_count < (MAX_PENDING_QUERIES if self.has_replied else 1)
            self._pending_count += is_allowed
            return is_allowed

    def record_reply(self) -> None:
        with self._condition:
            self.has_replied, self._pending_count = True, max(self._pending_count - 1, 0)
            self._condition.notify()

    def wait_for_replies(self) -> None:
        """Queries that are still pending after the timeout are discarded."""
        with self._condition:
            self._condition.wait_for(
                lambda: not (self.has_replied and self._pending_count), _REPLY_TIMEOUT_SECONDS
            )
            self._pending_count = 0


class TerminalDriver(LinuxDriver):
    def __init__(self, app: App[Any], **options: Any) -> None:
        super().__init__(app, **options)
        self.screen_buffer = ScreenBuffer(use_color=not app.no_color)
        self._flow_control = FlowControl()
        threading.Thread(target=self._exit_on_hang_up, name="hang-up", daemon=True).start()

    def start_application_mode(self) -> None:
        self.screen_buffer.invalidate()
        super().start_application_mode()  # type: ignore[no-untyped-call]

    def stop_application_mode(self) -> None:
        self._flow_control.wait_for_replies()  # the shell would read late replies as input
        super().stop_application_mode()

    def try_reserve_frame(self) -> bool:
        """Call before each playback frame. False means that the frame must be dropped."""
        if self._flow_control.try_reserve_query():
            self.write(_CURSOR_POSITION_QUERY)
            return True
        return not self._flow_control.has_replied

    def process_message(self, message: Message) -> None:
        if isinstance(message, events.CursorPosition):
            self._flow_control.record_reply()
        else:
            super().process_message(message)

    def write(self, data: str) -> None:
        if diff := self.screen_buffer.diff_output(data):
            super().write(diff)

    def run_input_thread(self) -> None:
        while not self.exit_event.is_set():
            with contextlib.suppress(UnicodeDecodeError):  # input from a Latin-1 terminal
                super().run_input_thread()

    def _exit_on_hang_up(self) -> None:
        """SIGHUP is not always delivered, and Textual would read a closed terminal indefinitely."""
        poller = select.poll()
        poller.register(self.fileno, select.POLLHUP)
        if any(event_mask & select.POLLHUP for _, event_mask in poller.poll()):
            os._exit(128 + signal.SIGHUP)  # a normal exit would block while restoring the terminal
