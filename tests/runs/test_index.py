import shutil
import subprocess

from benchmarks.synthetic_runs import make_run

from ridgeline.runs import index as index_module
from ridgeline.runs.index import DELETED_MESSAGE, RunIndex
from ridgeline.runs.run import list_runs


def get_states(listing):
    return {run.id: run.read_error or run.state for run in listing.runs}


def test_poll_rereads_only_changed_runs(root):
    runs = [make_run(root, f"run-{n}", {"seed": n}) for n in range(3)]
    (root / "notes.txt").touch()
    index = RunIndex(root)
    first = index.poll()
    assert [run.id for run in first.runs] == [run.id for run in list_runs(root)]
    assert index.poll() is first
    runs[1].write_status(runs[1].read_status(), state="paused")
    second = index.poll()
    assert [new is old for new, old in zip(second.runs, first.runs, strict=True)] == [1, 0, 1]
    assert (second.runs[1].state, second.layout_version) == ("paused", first.layout_version)
    make_run(root, "new")
    assert index.poll().layout_version > first.layout_version


def test_killed_worker_is_detected_without_a_file_change(root):
    with subprocess.Popen(["sleep", "600"]) as worker:
        make_run(root, "run", pid=worker.pid)
        index = RunIndex(root)
        alive = get_states(index.poll())
        worker.kill()
    assert (alive, get_states(index.poll())) == ({"run": "running"}, {"run": "killed"})


def test_round_robin_checks_detect_corruption_and_repair(root, monkeypatch):
    monkeypatch.setattr(index_module, "CHECKS_PER_POLL", 2)
    runs = [make_run(root, f"run-{n}") for n in range(7)]
    index, valid_content = RunIndex(root), runs[3].status_file.read_bytes()
    index.poll()
    for content, expected in ((b"{", "Cannot read status.json"), (valid_content, "finished")):
        runs[3].status_file.write_bytes(content)
        *_, listing = (index.poll() for _ in range(4))
        assert get_states(listing)["run-3"].startswith(expected)


def test_deleted_run_is_listed_until_the_timeout_and_can_reappear(root, tmp_path, monkeypatch):
    run, index = make_run(root, "run"), RunIndex(root)
    index.poll()
    run.path.rename(tmp_path / "moved")
    assert get_states(index.poll()) == {"run": DELETED_MESSAGE}
    (tmp_path / "moved").rename(run.path)
    assert get_states(index.poll()) == {"run": "finished"}
    shutil.rmtree(root)
    index.poll()
    monkeypatch.setattr(index_module, "DELETED_RETENTION_SECONDS", -1)
    assert index.poll().runs == []
