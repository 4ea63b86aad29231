"""`ridgeline.api`. The example in docs/python.md runs in tests/docs."""

import subprocess
import sys

import numpy as np
import pytest
from benchmarks.synthetic_runs import make_run

from ridgeline import api
from ridgeline.errors import InputError
from ridgeline.runs.jsonl import append_rows
from scheduler.conftest import clean_up_processes, fake_workers  # noqa: F401


def test_api_does_not_import_torch():
    script = "import sys, ridgeline.api; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.usefixtures("fake_workers")
@pytest.mark.parametrize("seeds", [np.arange(3, 4), range(3, 4), "3-3", 3])
def test_launch_accepts_numpy_values_and_nested_overrides(root, seeds):
    changes = {"sweep.env.pitch": np.linspace(-40, -30, 2), "agent": {"lr": np.float64(0.01)}}
    runs = api.launch("a3c", changes=changes | {"queue.spare_disk_gb": 1e9}, seeds=seeds)
    actual = [(run.flat["env.pitch"], run.flat["agent.lr"], run.seed) for run in runs]
    assert actual == [(-40, 0.01, 3), (-30, 0.01, 3)]
    assert repr(runs[0]) == f"<Run {runs[0].id}: queued, step 0 of 400,000>"


def test_results_reload_a_stale_run_snapshot(root):
    directory = make_run(root, "one", rows=[{"step": 1, "time": 1, "score": 2}], state="paused")
    (stale,) = api.find("one")
    with pytest.raises(InputError, match="not been evaluated"):
        api.episodes(stale, test=True)
    directory.path.rename(root / "earlier")
    make_run(root, "one", rows=[{"step": 1, "time": 1, "score": 2}], result=7.5)
    assert api.results(stale)[0]["score"] == 7.5
    assert api.wait(stale)[0].state == "finished"


def test_episode_columns_support_variable_length_lists(root):
    directory = make_run(root, "one")
    append_rows(
        directory.episodes_file, [{"score": 1, "pitches": [0]}, {"score": 2, "pitches": [0, -9]}]
    )
    episodes = api.episodes(*api.find())
    assert episodes["score"].mean() == 1.5
    assert episodes["pitches"].tolist() == [[0], [0, -9]]


def test_invalid_arguments_raise_input_error_with_a_hint(root):
    make_run(root, "one", rows=[{"step": 1, "time": 1, "score": 2}])
    with pytest.raises(InputError, match="'score'"):
        api.curves(api.find(), "scor")
    with pytest.raises(InputError, match='"step" or "time"'):
        api.curves(api.find(), axis="steps")
    with pytest.raises(InputError, match=r"'env\.pitch'"):
        api.launch("a3c", changes={"pitch": 0})
