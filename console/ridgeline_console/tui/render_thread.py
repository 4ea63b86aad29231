"""The thread that reads run files and renders pane content, so that neither delays key handling.

Render functions import NumPy, Pillow and the table modules locally. Those imports then happen on
this thread, after the first frame.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar, cast

from ridgeline_console.rendering.segments import (
    Line,
    center_lines,
    make_line,
    render_to_lines,
    wrap_text,
)
from ridgeline_console.rendering.style import Palette, RenderStyle

if TYPE_CHECKING:
    from ridgeline.results.text_tables import TextTable

MAX_RENDERED_RUNS = 100
"""The maximum number of runs whose rows one render function reads."""
_READ_TIMEOUT_SECONDS = 0.4
"""After reading for this long, a job renders partial content and yields to the other jobs."""
_CACHE_TTL_SECONDS = 120
"""A reader is evicted this long after its last use."""
_KEY_PRIORITY_SECONDS = 0.04
"""Reading is suspended for this long after a key press, to leave the GIL to the UI thread."""


class PaneContent(NamedTuple):
    lines: list[Line]
    title: str = ""
    subtitle: str = ""
    """Right-aligned in the top border."""
    footer: Line | None = None
    cursor_row: int | None = None
    """The index of a line to scroll into view."""
    metadata: Any = None
    """Results of rendering that the page needs, such as the available metric names."""


class IncrementalReader(Protocol):
    def refresh(self, chunk_count: int, /) -> bool:
        """Read up to `chunk_count` more chunks, and return whether the data changed."""


T = TypeVar("T")
R = TypeVar("R", bound=IncrementalReader)


@dataclass
class _ConstantReader(Generic[T]):
    value: T

    def refresh(self, chunk_count: int) -> bool:
        return False


@dataclass
class _CacheEntry:
    reader: IncrementalReader
    version: int = 0
    last_used_time: float = 0.0


class RenderThread:
    """Runs jobs in order. A new job replaces a pending job that has the same key.

    Unlike a Textual worker it is a daemon thread, so quitting does not wait for a slow job.
    """

    def __init__(self) -> None:
        self.cache: dict[Hashable, _CacheEntry] = {}
        self._jobs: dict[Hashable, Callable[[], object]] = {}
        self._condition = threading.Condition()
        self._suspended_until = 0.0
        self._is_stopped = False

    def start(self) -> None:
        threading.Thread(target=self._run_jobs, name="render", daemon=True).start()

    def submit(self, key: Hashable, job: Callable[[], object]) -> None:
        with self._condition:
            self._jobs[key] = job
            self._condition.notify()

    def stop(self) -> None:
        with self._condition:
            self._is_stopped = True
            self._condition.notify()

    def record_key_press(self) -> None:
        self._suspended_until = time.monotonic() + _KEY_PRIORITY_SECONDS

    def yield_to_input(self) -> bool:
        """Sleep if a key was pressed recently, and return whether one was."""
        delay = self._suspended_until - time.monotonic()
        if delay > 0:
            time.sleep(delay)
        return delay > 0

    def _run_jobs(self) -> None:
        while job := self._wait_for_job():
            job()
            cutoff = time.monotonic() - _CACHE_TTL_SECONDS
            self.cache = {
                key: entry for key, entry in self.cache.items() if entry.last_used_time > cutoff
            }

    def _wait_for_job(self) -> Callable[[], object] | None:
        with self._condition:
            self._condition.wait_for(lambda: self._jobs or self._is_stopped)
            return None if self._is_stopped else self._jobs.pop(next(iter(self._jobs)))


@dataclass
class RenderContext:
    """The size, style and readers of one render. It tracks reader versions to detect staleness."""

    thread: RenderThread
    width: int
    height: int
    style: RenderStyle
    is_partial: bool = False
    """Whether reading stopped before the end of the data."""
    read_error: str = ""
    _versions: dict[Hashable, int] = field(default_factory=dict)
    _deadline: float = 0.0

    @property
    def palette(self) -> Palette:
        return self.style.palette

    def get_reader(self, key: Hashable, create_reader: Callable[[], R]) -> R:
        """Return the reader cached under `key`, after reading its new data."""
        if key not in self.thread.cache:
            self.thread.cache[key] = _CacheEntry(create_reader())
        entry = self.thread.cache[key]
        if key not in self._versions:
            self._read_until_deadline(entry)
            self._versions[key] = entry.version
        return cast(R, entry.reader)

    def get_cached(self, key: Hashable, compute_value: Callable[[], T]) -> T:
        """Return the value cached under `key`, calling `compute_value` on a cache miss."""
        return self.get_reader(key, lambda: _ConstantReader(compute_value())).value

    def is_stale(self) -> bool:
        cache = self.thread.cache
        return self.is_partial or any(
            key not in cache or cache[key].version != version or self._read_chunk(cache[key])
            for key, version in self._versions.items()
        )

    def render_placeholder(self, text: str, title: str = "") -> PaneContent:
        """One centered message, such as the reason for an empty pane."""
        lines = wrap_text(text, min(self.width - 2, 60), self.palette.muted)
        return PaneContent(center_lines(lines, self.width, self.height), title)

    def render_table(self, table: "TextTable") -> list[Line]:
        from ridgeline_console.rendering.tables import ResultsTable

        return indent_lines(render_to_lines(ResultsTable(table, self.style), self.width - 2))

    def _read_chunk(self, entry: _CacheEntry) -> bool:
        entry.last_used_time = time.monotonic()
        try:
            has_changed = entry.reader.refresh(1)
        except OSError as error:  # the other runs in the pane are still rendered
            file_name = Path(error.filename or "a file").name
            self.read_error = f"cannot read {file_name}: {error.strerror}"
            return False
        entry.version += has_changed
        return has_changed

    def _read_until_deadline(self, entry: _CacheEntry) -> None:
        self._deadline = self._deadline or time.monotonic() + _READ_TIMEOUT_SECONDS
        chunk_count = 0
        while self._read_chunk(entry):
            chunk_count += 1
            is_late = time.monotonic() > self._deadline
            if is_late or (chunk_count > 2 and self.thread.yield_to_input()):
                self.is_partial = True
                break


def indent_lines(lines: Iterable[Line], width: int = 1) -> list[Line]:
    indent = make_line(" " * width)
    return [indent + row for row in lines]
