import shutil

import pytest

from ridgeline.scheduler.daemon import get_queue_directory
from scheduler.harness import FAKES_DIRECTORY, find_test_processes, kill_processes


@pytest.fixture(autouse=True)
def clean_up_processes(root):
    yield
    log_file = get_queue_directory() / "dispatcher.log"
    log_text = log_file.read_text() if log_file.exists() else ""
    shutil.rmtree(get_queue_directory(), ignore_errors=True)
    while processes := find_test_processes():
        kill_processes(processes)
    assert "Traceback" not in log_text, log_text


@pytest.fixture
def fake_workers(monkeypatch):
    """Replace training with a torch-free fake, and NVML with one that reads a file."""
    monkeypatch.setenv("PYTHONPATH", str(FAKES_DIRECTORY))
