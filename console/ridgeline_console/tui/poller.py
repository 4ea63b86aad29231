"""Polling of the runs directory and of the machine's resource usage."""

import itertools
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from textual.worker import get_current_worker

from ridgeline.results.labels import make_run_labels
from ridgeline.runs.index import RunIndex, RunListing

if TYPE_CHECKING:
    from ridgeline.scheduler.resources import ResourceUsage

_POLL_INTERVAL_SECONDS = 0.7
_POLLS_PER_RESOURCE_SAMPLE = 4


class PollResult(NamedTuple):
    listing: RunListing
    labels: dict[str, str]
    resources: "ResourceUsage | None" = None


class RunPoller:
    def __init__(self, root: Path) -> None:
        self._index = RunIndex(root)
        self._lock = threading.Lock()
        self.latest = PollResult(RunListing([], frozenset(), -1), {})
        self.poll()

    def poll(self, resources: "ResourceUsage | None" = None) -> None:
        with self._lock:
            previous, listing = self.latest, self._index.poll()
            is_same_layout = listing.layout_version == previous.listing.layout_version
            labels = previous.labels if is_same_layout else make_run_labels(listing.runs)
            self.latest = PollResult(listing, labels, resources or previous.resources)

    def remove_runs(self, run_ids: Iterable[str]) -> None:
        """Drop runs that the user deleted, so that they are not listed as `deleted`."""
        with self._lock:
            for run_id in run_ids:
                self._index.remove_run(run_id)

    def poll_until_cancelled(self, on_poll: Callable[[], object]) -> None:
        """Run in a Textual thread worker. Calls `on_poll` even if `latest` is unchanged."""
        cancelled = get_current_worker().cancelled_event
        if cancelled.wait(_POLL_INTERVAL_SECONDS / 2):  # leave the GIL to the first chart
            return
        from ridgeline.scheduler.daemon import ensure_dispatcher
        from ridgeline.scheduler.resources import read_resource_usage

        read_resource_usage()  # CPU usage is measured between consecutive samples
        for poll_count in itertools.count():
            if cancelled.wait(_POLL_INTERVAL_SECONDS if poll_count else _POLL_INTERVAL_SECONDS / 2):
                return
            should_sample = poll_count % _POLLS_PER_RESOURCE_SAMPLE == 0
            self.poll(read_resource_usage() if should_sample else None)
            on_poll()
            if should_sample:
                ensure_dispatcher()
