import contextlib

import pytest
from benchmarks.terminal import RIDGELINE, Terminal

from scheduler.conftest import clean_up_processes, fake_workers  # noqa: F401


@pytest.fixture
def open_console():
    """Start the installed console in a pseudo-terminal. A crash or render error fails the test."""
    terminals = []

    def start_console(*arguments, size=(80, 24), command_prefix=(), **environment):
        terminal = stack.enter_context(
            Terminal([*command_prefix, RIDGELINE, *arguments], size, environment)
        )
        terminals.append(terminal)
        terminal.wait_for("? help")
        return terminal

    with contextlib.ExitStack() as stack:
        yield start_console
    for terminal in terminals:
        assert b"Traceback" not in terminal.output
        assert b"Cannot render" not in terminal.output
