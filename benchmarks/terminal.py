"""A program in a real pseudo-terminal, with its screen emulated by pyte."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pexpect
import pyte

RIDGELINE = str(Path(sys.executable).with_name("ridgeline"))

_UNKNOWN_TO_PYTE = re.compile(rb"\x1b\[(?:[<>=][0-9;]*[a-z]|\?[0-9]+\$p)")


class Terminal:
    def __init__(
        self,
        command: Sequence[object],
        size: tuple[int, int] = (80, 24),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.screen = pyte.Screen(*size)
        self.output = bytearray()
        self.start_time = self.last_output_time = time.perf_counter()
        """`last_output_time` is taken on reading, so it excludes pyte's parsing time."""
        self._stream = pyte.ByteStream(self.screen)
        program, *arguments = map(str, command)
        variables = {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", **(environment or {})}
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")
        }
        self.child = pexpect.spawn(
            program, arguments, env=inherited | variables, dimensions=size[::-1]
        )
        self.child.delaybeforesend = self.child.delayafterread = None

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_: object) -> None:
        self.child.close(force=True)

    @property
    def text(self) -> str:
        rows, columns = self.screen.buffer, range(self.screen.columns)
        return "\n".join(
            "".join(rows[y][x].data for x in columns) for y in range(self.screen.lines)
        )

    def press_keys(self, keys: str | bytes) -> float:
        """Send `keys`, and return the `perf_counter` time of sending."""
        now = time.perf_counter()
        self.child.send(keys)
        return now

    def read_output(self, seconds: float) -> bool:
        """Parse the next output, waiting up to `seconds`. Return whether there was any."""
        chunk = b""
        with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
            while len(chunk) < 1 << 18:
                chunk += self.child.read_nonblocking(1 << 16, 0.002 if chunk else seconds)
                self.last_output_time = time.perf_counter()
        self.output += chunk
        self._stream.feed(_UNKNOWN_TO_PYTE.sub(b"", chunk))
        return bool(chunk)

    def read_for(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        while (remaining := deadline - time.perf_counter()) > 0 and not self.child.flag_eof:
            self.read_output(remaining)

    def wait_for(self, expected: str | Callable[[str], object], timeout: float = 120) -> float:
        """Wait until the screen contains or satisfies `expected`. Return `last_output_time`."""
        is_visible = expected if callable(expected) else lambda text: expected in text
        deadline = time.perf_counter() + timeout
        while not is_visible(self.text):
            if self.child.flag_eof or time.perf_counter() > deadline:
                raise TimeoutError(f"Timed out waiting for {expected!r}:\n{self.text}")
            self.read_output(0.2)
        return self.last_output_time
