"""Waiting for runs to exit or finish."""

import time
from collections.abc import Iterator, Sequence

from ridgeline.runs.lease import get_hostname
from ridgeline.runs.run import ACTIVE_STATES, Run, read_run
from ridgeline.scheduler import queue
from ridgeline.scheduler.daemon import ensure_dispatcher

EXIT_TIMEOUT_SECONDS = 120
STALL_CHECK_INTERVAL_SECONDS = 3
MAX_POLL_CPU_FRACTION = 0.02
"""With thousands of runs, the poll interval grows so as to use at most this fraction of a core."""
ENQUEUE_TIMEOUT_SECONDS = 60
"""A queued run with no queue entry after this long will never get one."""


def poll_runs(runs: Sequence[Run], interval: float = 0.25) -> Iterator[list[Run]]:
    """Yield `runs`, reloaded, until none is running or can start without a user's command."""
    runs, check_time = list(runs), time.monotonic()
    while True:
        start_cpu_time = time.thread_time()
        runs = [_reload_run(run) if run.state in ACTIVE_STATES else run for run in runs]
        yield runs
        active_runs = [run for run in runs if run.state in ACTIVE_STATES]
        if not active_runs:
            return
        if time.monotonic() - check_time > STALL_CHECK_INTERVAL_SECONDS:
            check_time = time.monotonic()
            ensure_dispatcher()
            if _are_stalled(active_runs):
                return
        cpu_seconds = time.thread_time() - start_cpu_time
        time.sleep(min(max(interval, cpu_seconds / MAX_POLL_CPU_FRACTION), 5))


def wait_for_exit(runs: Sequence[Run], timeout: float = EXIT_TIMEOUT_SECONDS) -> list[Run]:
    """Return `runs`, reloaded, once none is running or after `timeout` seconds."""
    runs, deadline = list(runs), time.monotonic() + timeout
    while any(run.state == "running" for run in runs) and time.monotonic() < deadline:
        time.sleep(0.05)
        runs = [_reload_run(run) if run.state == "running" else run for run in runs]
    return runs


def _reload_run(run: Run) -> Run:
    run = read_run(run.directory.path, run)
    if run.state == "killed" and run.status.state == "running":
        time.sleep(0.5)  # the worker's parent process is about to record the cause of its exit
        return read_run(run.directory.path, run)
    return run


def _are_stalled(runs: Sequence[Run]) -> bool:
    """Whether every run is queued on this host, and is held after failures or has no entry."""
    if any(r.state != "queued" or r.status.job_id or r.status.host != get_hostname() for r in runs):
        return False
    lease_tokens = {entry.lease_token for entry in queue.read_entries()}
    cutoff_time = time.time() - ENQUEUE_TIMEOUT_SECONDS
    return all(
        run.status.hold == "failures"
        or (run.status.lease_token not in lease_tokens and run.status.time < cutoff_time)
        for run in runs
    )
