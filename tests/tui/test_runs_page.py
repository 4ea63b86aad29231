import os
import re
import shutil
import subprocess

from benchmarks.synthetic_runs import make_run

from ridgeline.runs.jsonl import append_rows
from ridgeline.runs.run import list_runs
from ridgeline_console.rendering.runs import render_run_list
from ridgeline_console.rendering.style import RenderStyle
from scheduler.harness import (
    EXCLUSIVE_SETTINGS,
    get_states,
    launch_presets,
    signal_fake_worker,
    wait_for_states,
)
from tui.screens import (
    DOWN,
    ESCAPE,
    UP,
    encode_click,
    find_position,
    make_metric_rows,
    make_pitch_study,
    match_absent,
    match_cursor_row,
    match_in_order,
    press_and_wait,
)


def test_runs_are_grouped_labeled_and_navigable(root, open_console):
    make_run(root, "older", study="first", rows=make_metric_rows([1, 2]))
    make_pitch_study(root)
    terminal = open_console()
    terminal.wait_for(
        match_in_order("pitches  3 finished", "pitch=0 seed 0", "pitch=-45", "4.50", "first")
    )
    terminal.wait_for(re.compile("[⠁-⣿]").search)
    press_and_wait(terminal, "j" + DOWN, match_cursor_row("pitch=-45"))
    terminal.wait_for("pitch45-0 4.50")
    press_and_wait(terminal, UP, match_cursor_row("pitch=-30"))
    press_and_wait(terminal, "m", "entropy by steps")
    press_and_wait(terminal, "h", match_absent("pitch=-30 seed 0"))
    press_and_wait(terminal, "lG", "━━ older")
    press_and_wait(terminal, "g", match_cursor_row("pitches"))


def test_run_name_has_priority_over_rate_and_device_at_80_columns(root, open_console):
    games = ("Alien", "DemonAttack")
    for method in ("twm-bc", "twm-bc-pca"):
        for game in games:
            settings = {"env.kind": "atari", "env.game": game, "seed": 21}
            name = f"semantic-exploration-small-{method}-{game}".lower()
            make_run(root, name, settings, variant=method, pid=os.getpid(), steps_per_second=50.0)
    labels = [f"twm-bc-pca {game}" for game in games]
    terminal = open_console()
    terminal.wait_for(match_in_order(*(f"{label} seed 21" for label in labels), "● running"))
    assert "DEVICE" not in terminal.text
    open_console(size=(120, 24)).wait_for(match_in_order("STEP/S", "DEVICE", *labels))
    listing = render_run_list(list_runs(root), 80, RenderStyle()).plain
    assert all(label in listing for label in labels)


def test_filter_sort_and_marks(root, open_console):
    make_pitch_study(root, seeds=(0, 1))
    terminal = open_console()
    press_and_wait(terminal, "/pich=0", "Did you mean")  # the p and c must not trigger bindings
    press_and_wait(terminal, ESCAPE, match_absent("Filter"))
    press_and_wait(terminal, "/pitch=-30 pitch=-45 seed=1\r", "seed=1: 2 of 6")
    terminal.wait_for(match_absent("pitch=0 "))
    press_and_wait(terminal, "o", "Sort by")
    press_and_wait(
        terminal, "jjj\r", match_in_order("pitch=-45 seed 1", "pitch=-30 seed 1", "by score")
    )
    press_and_wait(
        terminal, "O", match_in_order("pitch=-30 seed 1", "pitch=-45 seed 1", "reversed")
    )
    press_and_wait(terminal, "a", "2 marked")
    press_and_wait(terminal, ESCAPE, match_absent("marked"))
    press_and_wait(terminal, ESCAPE, "pitch=0 seed 0")


def test_mouse_moves_the_cursor_marks_sorts_and_switches_tabs(root, open_console):
    make_pitch_study(root)
    terminal = open_console()
    terminal.wait_for("pitch=-45")
    press_and_wait(
        terminal, encode_click(*find_position(terminal, "pitch=-45")), match_cursor_row("pitch=-45")
    )
    press_and_wait(terminal, encode_click(1, find_position(terminal, "pitch=-30")[1]), "1 marked")
    press_and_wait(
        terminal,
        encode_click(*find_position(terminal, "SCORE")),
        match_in_order("pitch=-45", "pitch=0", "by score"),
    )
    press_and_wait(terminal, "o", "Sort by")
    press_and_wait(terminal, encode_click(*find_position(terminal, "device")), "by device")
    press_and_wait(
        terminal, encode_click(*find_position(terminal, "Results")), "results of pitches"
    )
    press_and_wait(terminal, encode_click(*find_position(terminal, "esc back")), "STATE")


def test_two_consoles_stay_consistent_while_runs_are_controlled(root, open_console, fake_workers):
    runs = launch_presets(root, "demo")
    wait_for_states(runs, "running")
    terminal, second_terminal = open_console(), open_console()
    press_and_wait(terminal, "gj  p", "Pausing 2 runs")
    wait_for_states(runs, "paused", "paused", "running")
    second_terminal.wait_for("1 running, 2 paused")
    press_and_wait(second_terminal, "gjr", "Resuming pitch=0")
    wait_for_states(runs, "running", "paused", "running")
    terminal.wait_for("2 running, 1 paused")
    press_and_wait(terminal, "s", "Stopping 2 runs")
    wait_for_states(runs, "stopped", "stopped", "running")
    press_and_wait(second_terminal, "Gd", "Stop it first")
    for client in (terminal, second_terminal):
        client.press_keys("q")
        client.read_for(60)
        assert client.child.wait() == 0
    assert get_states(runs) == ["stopped", "stopped", "running"]
    assert not runs[2].directory.read_request()


def test_queued_runs_are_held_and_released(root, open_console, fake_workers):
    runs = launch_presets(root, changes=EXCLUSIVE_SETTINGS, count=2)
    wait_for_states(runs, "running", "queued")
    terminal = open_console()
    press_and_wait(terminal, "Gb", "u release")
    press_and_wait(terminal, "u", match_absent("u release"))
    signal_fake_worker(runs[0], "finish")
    terminal.wait_for("seed 0 finished")
    wait_for_states(runs, "finished", "running")


def test_extend_requires_more_steps(root, open_console, fake_workers):
    make_run(root, "done", {"steps": 1000}, step=1000)
    terminal = open_console()
    press_and_wait(terminal, "e", "Extend seed 0 to")
    press_and_wait(terminal, "900\r", "more than the current 1,000")
    press_and_wait(terminal, "\x155e3\r", "1k/5k")
    assert list_runs(root)[0].steps == 5000


def test_delete_requires_confirmation(root, open_console):
    first, *others = make_pitch_study(root)
    terminal = open_console()
    press_and_wait(terminal, "gjd", "cannot be undone")
    press_and_wait(terminal, "\rn", match_absent("cannot be undone"))
    assert first.path.exists()
    press_and_wait(terminal, "d", "cannot be undone")
    press_and_wait(terminal, "y", "pitches  2 finished ")
    assert sorted(path for path in root.iterdir() if path.is_dir()) == [run.path for run in others]


def test_new_rows_and_a_killed_worker_appear_without_input(root, open_console):
    with subprocess.Popen(["sleep", "600"]) as worker:
        try:
            run = make_run(root, "live", pid=worker.pid, phase="pretraining", phase_progress=0.4)
            terminal = open_console()
            terminal.wait_for(match_in_order("pretraining", "40%", "Waiting for the first row"))
            append_rows(run.metrics_file, make_metric_rows([1, 7.77]))
            terminal.wait_for("live 7.77")
        finally:
            worker.kill()
    terminal.wait_for(match_in_order("✗ killed", "study seed 0 killed", "Its worker died"))


def test_each_damaged_run_directory_is_one_flagged_row(root, open_console):
    corrupt_run, deleted_run, valid_run = make_pitch_study(root)
    (root / "half-copied").mkdir()
    shutil.copy(valid_run.metadata_file, root / "half-copied")
    valid_run.metrics_file.write_bytes(
        b'\x00\xff\n{"step": 5, "score": 1e308}\n{"step": 9, "score": "x"}\n{"s'
    )
    valid_run.episodes_file.mkdir()
    terminal = open_console(size=(130, 40))
    terminal.wait_for(re.compile("half-copied .*✗ unreadable").search)
    corrupt_run.status_file.write_text("[")
    terminal.wait_for(re.compile("pitch0-0 .*✗ unreadable").search)
    press_and_wait(terminal, "ga", "4 marked")
    expected_by_key = {"f": "cannot read episodes.jsonl", "c": "score by steps", "t": "results of"}
    for key, expected in expected_by_key.items():
        press_and_wait(terminal, key, expected)
    press_and_wait(terminal, "1p", "Skipped 2 runs")
    shutil.rmtree(deleted_run.path)
    terminal.wait_for(re.compile("pitch30-0 .*✗ deleted").search)
    shutil.rmtree(root)
    terminal.wait_for(lambda text: not re.search("✗ unreadable|✓ finished", text))
    press_and_wait(terminal, "d", "There are no runs")


def test_read_only_run_is_flagged_and_skipped(root, open_console):
    run = make_run(root, "protected", state="paused")
    run.path.chmod(0o555)
    terminal = open_console()
    terminal.wait_for("read-only")
    press_and_wait(terminal, "r", "The run directory is read-only")
    assert list_runs(root)[0].state == "paused"
