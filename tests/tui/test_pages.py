import re
from pathlib import Path

import pytest
from benchmarks.synthetic_runs import add_evaluation, make_fall_row, make_run

from ridgeline.runs.jsonl import append_rows
from ridgeline.runs.run import list_runs
from tui.screens import (
    ESCAPE,
    HOME,
    PAGE_UP,
    RIGHT,
    encode_click,
    encode_wheel_up,
    find_position,
    make_metric_rows,
    make_pitch_study,
    match_absent,
    match_cursor_row,
    match_in_order,
    press_and_wait,
)


def test_run_page_shows_failure_metrics_log_settings_and_provenance(root, open_console):
    run = make_run(
        root, "bad", rows=make_metric_rows([1, 2], loss=0.5), state="failed", message="It diverged."
    )
    append_rows(
        run.phases_file, [{"phase": "cloning", "done": n, "time": n, "error": 9} for n in (1, 2)]
    )
    run.log_file.write_text("".join(f"line {n}.\n" for n in range(100)))
    terminal = open_console()
    press_and_wait(terminal, "\r", match_in_order("score by steps", "line 99."))
    assert "It diverged." in terminal.text.split("\n")[1]
    press_and_wait(terminal, "j", "loss by steps")
    press_and_wait(terminal, "j", "cloning/error by updates")
    with run.log_file.open("a") as log:
        log.write("a new line\n")
    terminal.wait_for("a new line")
    press_and_wait(terminal, PAGE_UP, lambda text: "a new line" not in text and "line 94." in text)
    press_and_wait(terminal, "v", re.compile(r"steps +400000"))
    press_and_wait(terminal, "v", "from study")
    press_and_wait(terminal, ESCAPE, "STATE")


def test_compare_page_merges_seeds_reads_values_zooms_smooths_and_diffs(root, open_console):
    make_pitch_study(root, seeds=(0, 1))
    terminal = open_console(size=(100, 30))
    press_and_wait(
        terminal,
        "c",
        match_in_order("pitch=0 0.50 n=2", "pitch=-30 3.50 n=2", "pitch=-45 5.00 n=2"),
    )
    press_and_wait(terminal, RIGHT * 25, "5.00 (4.50 to 5.50) n=2")
    press_and_wait(terminal, "++", "zoom 4×")
    press_and_wait(terminal, "0g", "pitch=-45 seed 1 5.50")
    press_and_wait(terminal, ">", "pitch=-45 seed 1 3.33")  # (-1 + 5.5 + 5.5) / 3
    press_and_wait(terminal, "x", "score by wall time")
    press_and_wait(terminal, "gd", re.compile(r"env.pitch +0 +-30 +-45"))
    press_and_wait(terminal, "x", "score by steps")
    press_and_wait(terminal, encode_wheel_up(50, 8), "zoom 1.3×")
    press_and_wait(terminal, encode_click(50, 8), re.compile(r" at 1,\d\d\d"))
    press_and_wait(
        terminal, "1gj jj c", lambda text: "pitch=-30" in text and "pitch=-45" not in text
    )


def test_falls_page_steps_through_training_and_switches_to_evaluation(root, open_console):
    run = make_pitch_study(root)[0]
    append_rows(run.episodes_file, [make_fall_row(n, 1.5, 1.5) for n in range(1, 11)])
    append_rows(run.episodes_file, [make_fall_row(n, 0.5, 6.5) for n in range(1991, 2001)])
    add_evaluation(run, [make_fall_row(2000, 1.5, 1.5)] * 7)
    terminal = open_console(size=(120, 30))
    press_and_wait(
        terminal,
        "f",
        match_in_order("pitch=0", "pitch=-45", "20 of 20 fell, 50% at corners", "S start"),
    )
    press_and_wait(
        terminal, "h", match_in_order("steps 1.9k to 2k", "10 of 10 fell, 100% at corners")
    )
    press_and_wait(
        terminal, HOME, match_in_order("steps 0 to 100 ", "10 of 10 fell, 0% at corners")
    )
    press_and_wait(terminal, " ", match_absent("steps 0 to 100 "))
    press_and_wait(terminal, "e", match_in_order("evaluation episodes", "7 of 7 fell"))
    press_and_wait(terminal, "v", re.compile(r"straight 1 +100.0%"))


def test_gaze_pitch_is_charted_for_each_training_interval(root, open_console):
    run = make_run(root, "gaze", {"env.gaze": True}, rows=make_metric_rows([1, 2]))
    pitches_by_step = {1: [0, 5], 2000: [0, -30, -62]}
    append_rows(
        run.episodes_file,
        [make_fall_row(n, 1.5, 1.5) | {"pitches": pitches_by_step[n]} for n in pitches_by_step],
    )
    terminal = open_console()
    press_and_wait(terminal, "f", match_in_order("2 of 2 fell", "p pitch"))
    press_and_wait(
        terminal, "p", match_in_order("pitch along the course", "S", "1", "4", "G", "study -62.0")
    )
    press_and_wait(terminal, HOME, match_in_order("steps 0 to 100 ", "study 5.00"))
    press_and_wait(terminal, "p", "1 of 1 fell")


@pytest.mark.parametrize(
    ("menu_keys", "output_format", "suffix"), [("", "md", "md"), ("jjj", "latex", "tex")]
)
def test_results_page_pivots_and_exports_like_the_compare_command(
    root, open_console, ridgeline, menu_keys, output_format, suffix
):
    make_pitch_study(root, seeds=(0, 1))
    terminal = open_console()
    press_and_wait(terminal, "t", re.compile(r"-45 +5.00 ± 0.71"))
    press_and_wait(terminal, "r", "env.pitch to the columns")
    press_and_wait(terminal, "\r", re.compile(r"0.50 ± 0.71 .*3.50 ± 0.71 .*5.00 ± 0.71"))
    press_and_wait(terminal, f"e{menu_keys}\r", f"results.{suffix}")
    press_and_wait(terminal, "\r", "Wrote")
    expected_table = ridgeline("compare", "--columns", "pitch", "--format", output_format).stdout
    assert Path(f"results.{suffix}").read_text() == expected_table
    press_and_wait(terminal, f"e{menu_keys}\r", "exists. Choose another name")


def test_launch_form_stacks_validates_sweeps_saves_and_launches(root, open_console, fake_workers):
    Path("experiments.toml").write_text("# my notes\n[short]\nsteps = 500  # quick\n")
    terminal = open_console(size=(120, 30))
    press_and_wait(
        terminal, "nj k\r", match_in_order("settings of a3c + short", "1 run will start")
    )
    press_and_wait(terminal, "\r", "Total environment steps")
    press_and_wait(terminal, "many\r", "✗ steps cannot be many")
    press_and_wait(terminal, "\x152e3\r", "--set steps=2000")
    press_and_wait(terminal, "j\r", "One run per seed")
    press_and_wait(terminal, "0-1\r", "2 runs will start")
    press_and_wait(
        terminal, encode_click(*find_position(terminal, "env.pitch")), match_cursor_row("env.pitch")
    )
    press_and_wait(terminal, "/entro\r", match_cursor_row("agent.entropy"))
    press_and_wait(terminal, "/pitch\rs", "sweep env.pitch")
    press_and_wait(terminal, "0, -20, -99", "✗ env.pitch cannot be -99")
    press_and_wait(terminal, "\x7f\r", "6 runs will start")
    terminal.wait_for(
        "$ ridgeline run a3c short --set steps=2000 --seeds 0-1 --set 'sweep.env.pitch=[0,-20,-9]'"
    )
    press_and_wait(terminal, "S", "Save as preset")
    press_and_wait(terminal, "wide\r", match_in_order("settings of wide", "$ ridgeline run wide"))
    assert Path("experiments.toml").read_text().startswith("# my notes\n[short]\nsteps = 500  # q")
    press_and_wait(terminal, "g", "pitch=-9 seed 1")
    launched_runs = {
        (run.study, run.steps, run.seed, run.flat["env.pitch"]) for run in list_runs(root)
    }
    assert launched_runs == {
        ("wide", 2000, seed, pitch) for seed in (0, 1) for pitch in (0, -20, -9)
    }


def test_clone_differs_only_in_the_overridden_setting(root, open_console, fake_workers):
    make_run(root, "source", {"agent.lr": 0.002, "agent.workers": 1}, study="a3c")
    terminal = open_console()
    press_and_wait(terminal, "y", "0 runs will start, 1 already finished")
    press_and_wait(terminal, "j\r", "One run per seed")
    press_and_wait(terminal, "7\r", "1 run will start")
    press_and_wait(terminal, "g", match_cursor_row("seed 7"))
    source, clone = list_runs(root)
    assert (clone.study, clone.flat) == ("a3c", source.flat | {"seed": 7})


def test_invalid_preset_file_is_reported_and_reloaded(open_console):
    Path("experiments.toml").write_text("[mine\n")
    terminal = open_console()
    press_and_wait(terminal, "n", "not valid TOML")
    Path("experiments.toml").write_text("[mine]\nstpes = 1")
    press_and_wait(terminal, "1n", "Did you mean 'steps'?")
    press_and_wait(terminal, "g", "Nothing was launched")


def test_empty_state_launches_the_demo(root, open_console, fake_workers):
    terminal = open_console()
    terminal.wait_for("Run the demo")
    for key, expected in {
        "c": "no runs to compare",
        "f": "Only the path",
        "t": "no results",
        "w": "no run to watch",
    }.items():
        press_and_wait(terminal, key, expected)
    press_and_wait(terminal, "1\r", match_in_order("demo", "pitch=0", "pitch=-30", "pitch=-45"))
    assert [run.study for run in list_runs(root)] == ["demo"] * 3


def test_help_lists_the_page_bindings_and_the_palette_runs_them(root, open_console):
    make_pitch_study(root)
    terminal = open_console(size=(130, 40))
    press_and_wait(terminal, "?", re.compile(r"p +Pause: checkpoint and exit"))
    press_and_wait(terminal, ESCAPE, match_absent("On this page"))
    press_and_wait(terminal, "c?", re.compile(r"\+ = +Zoom in"))
    assert "Pause:" not in terminal.text
    press_and_wait(terminal, ESCAPE, match_absent("On this page"))
    press_and_wait(terminal, ":", "Next metric")
    press_and_wait(terminal, "wall time", match_absent("Next metric"))
    terminal.wait_for("Switch between steps")
    press_and_wait(terminal, "\r", "score by wall time")
    press_and_wait(terminal, ":", "Next metric")
    press_and_wait(terminal, "pitch45", "Open pitch45-0")
    press_and_wait(terminal, "\r", "pitches pitch=-45 seed 0")
