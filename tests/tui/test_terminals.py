import json
import os
import re
import signal

import psutil
import pytest
from benchmarks.synthetic_runs import make_run

from scheduler.harness import wait_until
from tui.screens import (
    ESCAPE,
    find_position,
    make_metric_rows,
    make_pitch_study,
    match_absent,
    match_in_order,
    press_and_wait,
)

UNSAFE_TEXT = "[red]x[/] \x1b]0;title\x07\x1b[2J 漢é"


def visit_all_screens(terminal):
    steps = [
        ("\r", "log is empty"),
        ("c", "score by steps"),
        ("f", "falls, last"),
        ("t", "results of"),
    ]
    steps += [("n", "will start"), ("\r\r", "enter accept"), (ESCAPE, match_absent("enter accept"))]
    steps += [("1p", "Already finished"), ("?", "On this page"), ("q:", "Search for commands")]
    for keys, expected in steps:
        press_and_wait(terminal, keys, expected)


@pytest.mark.parametrize(("options", "locale"), [(["--ascii"], "C.UTF-8"), ([], "C")])
def test_ascii_mode_writes_only_ascii_bytes(root, open_console, options, locale):
    make_run(
        root, "é漢", study="é漢", rows=make_metric_rows([1, 5, 2]), result=2, score_curve=(1, 5, 2)
    )
    terminal = open_console(*options, LC_ALL=locale)
    terminal.press_keys(b"\xe9\xe9")  # input from a Latin-1 terminal
    terminal.wait_for("CPU")
    visit_all_screens(terminal)
    assert terminal.output.isascii()


def test_no_color_emits_no_colors_and_keeps_the_cursor_visible(root, open_console):
    make_pitch_study(root)
    terminal = open_console(NO_COLOR="1")
    terminal.wait_for("pitch=-45")
    assert [terminal.screen.buffer[y][9].reverse for y in (3, 4)] == [True, False]
    press_and_wait(terminal, "o", "enter select")
    x, y = find_position(terminal, "launch")
    assert [terminal.screen.buffer[row][x].underscore for row in (y, y + 1)] == [True, False]
    press_and_wait(terminal, ESCAPE, match_absent("Sort by"))
    visit_all_screens(terminal)
    sgr_codes = set(b";".join(re.findall(rb"\x1b\[([0-9;]*)m", terminal.output)).split(b";"))
    assert sgr_codes <= {b"0", b"1", b"2", b"3", b"4", b"7", b"22", b"23", b"24", b"27"}


def test_names_and_logs_are_escaped(root, open_console):
    name = UNSAFE_TEXT.replace("/", "")
    run = make_run(
        root,
        name,
        study=UNSAFE_TEXT,
        rows=make_metric_rows([1], **{UNSAFE_TEXT: 2}),
        state="failed",
        message=UNSAFE_TEXT,
    )
    run.log_file.write_bytes(UNSAFE_TEXT.encode() + b"\xff\n")
    terminal = open_console(size=(160, 40))
    escaped_text = r"[red]x[/] \x1b]0;title\x07\x1b[2J"
    terminal.wait_for(escaped_text)
    press_and_wait(
        terminal,
        "\r",
        match_in_order(escaped_text, "score by steps", "metrics", "log", escaped_text),
    )
    press_and_wait(terminal, "j", re.compile(f"╭ {re.escape(escaped_text)}.* by steps"))
    press_and_wait(terminal, "d", "cannot be undone")
    press_and_wait(terminal, "ne", "Extend")
    press_and_wait(terminal, f"\x1b[200~{UNSAFE_TEXT}\x1b[201~", "steps cannot be")
    assert b"\x1b]0;title" not in terminal.output
    assert b"\x1b[2J" not in terminal.output


def test_theme_persists_across_sessions(root, open_console):
    def get_background(terminal):
        return terminal.screen.buffer[2][0].bg

    first_terminal = open_console()
    assert get_background(first_terminal) == "121212"
    press_and_wait(first_terminal, "T", lambda _: get_background(first_terminal) == "ffffff")
    assert get_background(open_console()) == "ffffff"


def test_pages_render_at_any_size_and_repaint_after_a_resize(root, open_console):
    make_pitch_study(root)
    terminal = open_console()
    for page, expected in {
        "1": "STATE",
        "\r": "log",
        "f": "falls, last",
        "n": "will start",
    }.items():
        terminal.press_keys(page)
        for columns, lines in ((9, 4), (30, 11), (200, 50), (80, 24)):
            terminal.screen.resize(lines, columns)
            terminal.screen.reset()
            terminal.child.setwinsize(lines, columns)
            terminal.wait_for(lambda text: "ridge" in text and "help" in text.split("\n")[-1])
        terminal.wait_for(expected)


def test_idle_console_updates_only_the_header_with_every_gpu(
    root, open_console, fake_workers, tmp_path
):
    def set_gpu_memory(gigabytes):
        (tmp_path / "new").write_text(json.dumps([{"used": 0}] * 7 + [{"used": gigabytes << 30}]))
        (tmp_path / "new").replace(tmp_path / "gpus")
        return re.compile(rf"GPU7 .* {gigabytes}/80G").search

    make_pitch_study(root)
    expected = set_gpu_memory(11)
    terminal = open_console(FAKE_GPUS=str(tmp_path / "gpus"))
    terminal.wait_for(expected)
    terminal.wait_for(match_in_order("CPU", "mem", "GPU0", "no episodes yet"))
    terminal.wait_for(set_gpu_memory(22))
    terminal.screen.dirty.clear()
    terminal.wait_for(set_gpu_memory(33))
    assert terminal.screen.dirty <= {0, 1, 2}


@pytest.mark.parametrize("ignore_sighup", [False, True])
def test_console_exits_on_hang_up(root, open_console, ignore_sighup):
    make_pitch_study(root)
    terminal = open_console(command_prefix=["sh", "-c", 'trap "" HUP; exec "$0"'] * ignore_sighup)
    process = psutil.Process(terminal.child.pid)
    terminal.child.ptyproc.fileobj.close()
    wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE)


def test_quit_and_sigterm_restore_the_terminal(open_console):
    for request_exit in (
        lambda terminal: terminal.press_keys("\x03"),
        lambda terminal: os.kill(terminal.child.pid, signal.SIGTERM),
    ):
        terminal = open_console()
        request_exit(terminal)
        terminal.read_for(60)
        assert b"\x1b[?1049l" in terminal.output[-200:]


def test_invalid_arguments_are_rejected_before_the_console_opens(root, ridgeline):
    make_pitch_study(root)
    assert "needs a terminal" in ridgeline(status=2).stderr
    assert "`ridgeline run`" in ridgeline("rnu", "demo", "--set", "steps=1", status=2).stderr
    assert "Did you mean 'pitches'" in ridgeline("pitchs", status=2).stderr
    assert "no option --asci" in ridgeline("--asci", status=2).stderr


def test_selectors_filter_the_runs_and_torch_is_not_loaded(root, open_console):
    make_pitch_study(root)
    terminal = open_console("pitch=-30")
    terminal.wait_for(match_in_order("/pitch=-30: 1 of 3", "pitch30-0 3.00"))
    visit_all_screens(terminal)
    mapped_paths = [mapping.path for mapping in psutil.Process(terminal.child.pid).memory_maps()]
    assert any("numpy" in path for path in mapped_paths)
    assert not any("libtorch" in path for path in mapped_paths)
