"""The errors of network file systems, injected: ESTALE, and flock being unsupported."""

import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ridgeline.common import atomic_io, file_locks
from ridgeline.errors import RidgelineError
from ridgeline.runs.checkpoints import find_latest_checkpoint
from ridgeline.runs.run import list_runs, read_run
from ridgeline.scheduler.deletion import delete_runs
from scheduler.harness import (
    find_dispatchers,
    find_test_processes,
    get_states,
    kill_processes,
    launch_presets,
    read_worker_starts,
    wait_for_states,
    wait_until,
    wait_until_started,
)

STORED_RUN = Path(__file__).parents[1] / "runs" / "format-1" / "a3c-whole"


def inject_estale(monkeypatch, file_name, count):
    """Make the next `count` opens of `file_name` fail. Return the errors not yet raised."""
    errors, real_open = [OSError(errno.ESTALE, os.strerror(errno.ESTALE))] * count, Path.open

    def open_or_fail(path, *arguments, **options):
        if path.name == file_name and errors:
            raise errors.pop()
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_or_fail)
    return errors


@pytest.mark.parametrize(
    "file_name", ["status.json", "run.json", "settings.toml", "evaluations.jsonl", "manifest.json"]
)
def test_a_read_is_retried_after_estale(monkeypatch, file_name):
    def read_stored_run():
        run = read_run(STORED_RUN)
        return run.to_json(), find_latest_checkpoint(run.directory)

    expected = read_stored_run()
    remaining_errors = inject_estale(monkeypatch, file_name, count=2)
    assert read_stored_run() == expected
    assert not remaining_errors


def test_a_run_whose_status_stays_stale_is_not_deleted(root, fake_workers, monkeypatch):
    run = wait_until_started(*launch_presets(root))
    monkeypatch.setattr(atomic_io, "_STALE_RETRY_DELAYS_SECONDS", (0,))
    inject_estale(monkeypatch, "status.json", count=100)
    with pytest.raises(RidgelineError, match="may be running"):
        delete_runs([run])
    assert run.directory.path.exists()


def test_the_queue_works_without_flock(root, ridgeline, fake_workers, monkeypatch):
    monkeypatch.setenv("FLOCK_ERRNO", str(errno.ENOLCK))
    ridgeline("run", "a3c", "--seeds", "0-2", "--set", "agent.workers=256", "--detach")
    killed, held, last = runs = list_runs(root)
    pid = wait_until_started(killed).status.pid
    assert "Warning" not in ridgeline("queue", "hold", held.id).stderr
    assert len(find_dispatchers()) == 1

    kill_processes(find_dispatchers())
    os.kill(pid, signal.SIGKILL)
    ridgeline("ls")
    wait_until_started(last)
    assert get_states(runs) == ["killed", "queued", "running"]

    Path("finish").touch()
    ridgeline("resume", killed.id, held.id)
    assert [len(read_worker_starts(run)) for run in wait_for_states(runs, "finished")] == [2, 1, 1]
    wait_until(lambda: not find_test_processes())


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_lock_is_exclusive_without_flock(tmp_path, monkeypatch, error_number):
    def fail_flock(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    with file_locks.acquire_file_lock(tmp_path / "lock"), pytest.raises(TimeoutError):
        file_locks.acquire_file_lock(tmp_path / "lock", timeout=0)
    with file_locks.acquire_file_lock(tmp_path / "lock", timeout=0):
        assert (tmp_path / "lock.lease").exists()


def test_the_lock_of_a_process_that_died_on_another_host_expires(fake_workers, monkeypatch):
    monkeypatch.setenv("FLOCK_ERRNO", str(errno.ENOLCK))
    script = (
        "import os; from ridgeline.common import file_locks; file_locks.LEASE_SECONDS = 0.3\n"
        "with file_locks.acquire_file_lock('lock', timeout=30): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    lease = Path("lock.lease")
    lease.write_text(lease.read_text().replace(f"={socket.gethostname()}\n", "=other-host\n"))
    assert "other-host" in lease.read_text()
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "other-host" not in lease.read_text()
