import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

RIDGELINE = str(Path(sys.executable).with_name("ridgeline"))

# The JIT cache persists between tests, separately from the user's. Test collection fills it.
os.environ["RIDGELINE_CACHE"] = str(Path(__file__).parents[1] / ".ridgeline_cache")
# Without a bytecode cache, each of the tests' many processes would compile ridgeline again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Parallel tests oversubscribe the cores, where OpenMP's spinning threads are many times slower.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty runs directory. Each test has its own, with its own datasets and queue."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RIDGELINE_RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("RIDGELINE_DATA", str(tmp_path / "datasets"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "runs"


@pytest.fixture(autouse=True)
def restore_subnormals():
    """A worker's setup flushes subnormal floats to zero, which Hypothesis refuses to run under."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)


@pytest.fixture
def ridgeline():
    """Run the installed command and check its exit status."""

    def run_command(*args, status=0, **options):
        process = subprocess.run(
            [RIDGELINE, *map(str, args)],
            capture_output=True,
            text=True,
            **({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options,
        )
        assert "Traceback" not in process.stderr, process.stderr
        assert process.returncode == status, process.stdout + process.stderr
        return process

    return run_command
