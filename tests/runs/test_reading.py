import shutil

import pytest

from ridgeline.errors import InputError
from ridgeline.runs.jsonl import RowTailer, append_rows, read_rows
from ridgeline.runs.run import list_runs, read_run
from ridgeline.runs.selectors import find_run, find_runs
from ridgeline.scheduler.submission import create_runs
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs


@pytest.fixture
def run_directories(root):
    planned = expand_runs(PresetRegistry(), ["demo"], {"seeds": [0, 1]})
    planned += expand_runs(PresetRegistry(), ["a3c", "atari"])
    return [create_runs(root, [run])[0] for run in planned]


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ([], [0, 1, 2, 3, 4, 5, 6]),
        (["demo"], [0, 1, 2, 3, 4, 5]),
        (["a3c"], [6]),
        (["a3c+atari"], [6]),
        (["*-atari-*"], [6]),
        (["a3"], [6]),
        (["env.pitch=-30"], [2, 3]),
        (["pitch=-30", "pitch=0", "seed=1"], [1, 3]),
        (["DEMO", "seed=0"], [0, 2, 4]),
        (["game=mspacman"], [6]),
    ],
)
def test_selectors_match_expected_runs(root, run_directories, selectors, expected):
    assert [run.id for run in find_runs(root, selectors)] == [
        run_directories[i].id for i in expected
    ]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("dem", "fits 6 runs"),
        ("demo", "fits 6 runs"),
        ("demmo", "Did you mean 'demo'"),
        ("", "No run or study"),
        ("..", "No run or study"),
        ("env.pich=0", "env.pitch"),
        ("seed=9", "No run matches"),
    ],
)
def test_ambiguous_or_unmatched_selector_is_rejected(root, run_directories, selector, message):
    with pytest.raises(InputError, match=message):
        find_run(root, selector)


@pytest.mark.parametrize("name", ["run.json", "settings.toml", "status.json"])
@pytest.mark.parametrize("content", [None, b"", b"\xff\x00{"])
def test_corrupt_file_marks_only_its_run(root, run_directories, name, content):
    path = run_directories[0].path / name
    path.unlink() if content is None else path.write_bytes(content)
    corrupt = [run for run in list_runs(root) if run.read_error]
    assert [run.id for run in corrupt] == [run_directories[0].id]
    assert name in corrupt[0].message


def test_copy_of_queued_run_reads_as_paused(root, run_directories):
    assert read_run(shutil.copytree(run_directories[0].path, root / "copy")).state == "paused"


def test_partial_line_is_skipped_and_later_rows_are_read(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(b'{"step":1}\n{"step":2')
    assert read_rows(path, dict) == [{"step": 1}]
    append_rows(path, [{"step": 3}])
    assert read_rows(path, dict) == [{"step": 1}, {"step": 3}]


def test_tailer_detects_rows_truncated_by_resume(tmp_path):
    path = tmp_path / "rows.jsonl"
    tailer = RowTailer(path, dict)
    append_rows(path, [{"step": 1}, {"step": 2}])
    assert tailer.read() == ([{"step": 1}, {"step": 2}], False)
    assert tailer.read() == ([], False)
    path.write_bytes(b'{"step":1}\n{"step":3}\n{"step":4}\n')
    assert tailer.read() == ([{"step": 1}, {"step": 3}, {"step": 4}], True)
