import math
import re

import numpy as np
import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.style import Style

from ridgeline.results.curves import Curve
from ridgeline_console.rendering.axes import Y_AXIS_WIDTH, make_number_ticks
from ridgeline_console.rendering.charts import Chart, Series
from ridgeline_console.rendering.runs import format_sparkline
from ridgeline_console.rendering.segments import HalfBlockImage
from ridgeline_console.rendering.style import (
    DARK_PALETTE,
    LIGHT_PALETTE,
    NEUTRAL_PALETTE,
    RenderStyle,
    convert_to_ascii,
    is_ascii_locale,
)
from ridgeline_console.rendering.text import (
    format_count,
    format_duration,
    format_number,
    sanitize_lines,
    sanitize_text,
    truncate_text,
)
from ridgeline_console.tui.driver import MAX_PENDING_QUERIES, FlowControl
from ridgeline_console.tui.screen_buffer import ScreenBuffer
from ridgeline_console.tui.widgets.chart import ChartView


def render_chart(chart, width=60, height=14):
    return ["".join(segment.text for segment in line) for line in chart.render_lines(width, height)]


def make_curve(values):
    return Curve.from_points(np.arange(len(values), dtype=float), np.array(values, float))


@given(st.text())
def test_sanitized_text_is_one_printable_line_and_ascii_preserves_width(text):
    assert sanitize_text(text).isprintable()
    assert convert_to_ascii(text).isascii()
    assert len(convert_to_ascii("漢▇é")) == cell_len("漢▇é")


def test_control_codes_are_escaped_and_carriage_returns_overwrite():
    assert sanitize_text("\x1b[31mred\u202e") == r"\x1b[31mred\u202e"
    assert sanitize_lines("10%\r100%\r\ndone\n") == ["100%", "done"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LANG": "en_GB.UTF-8"}, False),
        ({"LANG": "ja_JP.utf8"}, False),
        ({"LANG": "en_GB.UTF-8", "LC_ALL": "C"}, True),
        ({"LANG": "de_DE.ISO-8859-1"}, True),
        ({}, True),
    ],
)
def test_locale_selects_ascii_output(monkeypatch, variables, expected):
    for name in ("LANG", "LC_ALL", "LC_CTYPE"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert is_ascii_locale() == expected


def test_compact_number_formats():
    assert [format_count(n) for n in (950, 999.7, 2345, 2e6, math.nan)] == [
        "950",
        "1k",
        "2.35k",
        "2M",
        "",
    ]
    assert [format_number(n) for n in (-0.41, 9.999, 1490, 2e-4)] == [
        "-0.41",
        "10.0",
        "1,490",
        "2.0e-04",
    ]
    assert [format_duration(s) for s in (45, 720, 3599, 187_200)] == [
        "45s",
        "12m",
        "1h00m",
        "2d04h",
    ]


def test_sparklines_can_share_a_scale():
    assert format_sparkline([0, 0, 1, 1], 2) == "▁▇"
    assert format_sparkline([0, math.nan, 1], 9, value_range=(0, 100)) == "▁▁"


@pytest.mark.parametrize("ascii", [False, True])
@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("value_range", [None, (50_000, 70_000), (61_200, 61_260)])
def test_single_spike_in_100_000_rows_reaches_the_top_row(value_range, seeds, ascii):
    values = np.zeros(100_000)
    flat_curve, values[61_234] = make_curve(values.copy()), 10
    series = Series("run", [make_curve(values), *[flat_curve] * (seeds - 1)])
    top_row = render_chart(Chart([series], RenderStyle(ascii=ascii), value_range))[0]
    start, stop = value_range or (0, 100_000)
    assert top_row[:Y_AXIS_WIDTH].strip() == "10┤"
    column = len(top_row[Y_AXIS_WIDTH:]) - len(top_row[Y_AXIS_WIDTH:].lstrip())
    assert column == pytest.approx((61_234 - start) / (stop - start) * (60 - Y_AXIS_WIDTH), abs=1.5)


def test_cursor_shows_mean_range_and_seed_count():
    seeds = Series("pitch=0", [make_curve([1] * 100), make_curve([3] * 60)])
    assert "2.00 (1.00 to 3.00) n=2" in render_chart(Chart([seeds], RenderStyle(), cursor=0.25))[-1]
    assert "1.00 n=1" in render_chart(Chart([seeds], RenderStyle(), cursor=0.9))[-1]


def test_overlapping_series_are_distinguishable_without_color():
    *plot, _, _, legend = render_chart(
        Chart([Series(n, [make_curve([0, 5, 5])]) for n in "abc"], RenderStyle())
    )
    assert sorted(re.findall("[0-9]", "".join(line[Y_AXIS_WIDTH:] for line in plot))) == [
        "1",
        "2",
        "3",
    ]
    assert re.search("1━ a.*2━ b.*3━ c", legend)


@given(
    st.lists(st.lists(st.floats(), max_size=8), max_size=4),
    st.integers(0, 90),
    st.integers(0, 30),
    st.none() | st.floats(0, 1),
    st.booleans(),
)
def test_chart_fits_any_size_for_any_values(values, width, height, cursor, seconds):
    series = [Series("漢" * 30, [make_curve(curve_values)]) for curve_values in values]
    lines = render_chart(
        Chart(series, RenderStyle(), x_is_time=seconds, cursor=cursor), width, height
    )
    assert len(lines) in (0, height)
    assert all(cell_len(line) <= width for line in lines)


def test_ticks_stay_distinct_at_high_zoom():
    labels = list(make_number_ticks((1_200_010, 1_200_050), 4).values())
    assert labels == ["1,200,010", "1,200,020", "1,200,030", "1,200,040", "1,200,050"]


def test_zoom_is_anchored_at_the_cursor_and_pan_is_clamped():
    full_range = (0, 1000)
    view = ChartView(cursor=0.8).zoom(4, full_range)
    assert view.zoom_range == pytest.approx((600, 850))
    assert view.pan(9, full_range).zoom_range == pytest.approx((750, 1000))
    assert view.move_cursor(0.4, full_range).zoom_range == pytest.approx((650, 900))
    assert view.zoom(0.25, full_range).zoom_range is None


def test_image_uses_half_blocks_or_a_character_ramp():
    red_over_blue = bytes([255, 0, 0, 255, 255, 255, 0, 0, 255, 255, 255, 255])
    ((first, _),) = HalfBlockImage(red_over_blue, 2, RenderStyle()).render_lines()
    assert (first.text, first.style) == ("▀", Style.parse("#ff0000 on #0000ff"))
    (line,) = HalfBlockImage(red_over_blue, 2, RenderStyle(has_color=False)).render_lines()
    assert [(segment.text, segment.style) for segment in line] == [(".", None), ("@", None)]


@pytest.mark.parametrize("palette", [DARK_PALETTE, LIGHT_PALETTE, NEUTRAL_PALETTE])
def test_each_series_has_a_distinct_color_and_a_band(palette):
    assert len(set(palette.series)) == len(palette.series) == len(palette.bands)


def test_flow_control_limits_pending_queries():
    flow_control = FlowControl()
    assert [flow_control.try_reserve_query() for _ in range(2)] == [True, False]
    assert not flow_control.has_replied
    flow_control.record_reply()
    assert sum(flow_control.try_reserve_query() for _ in range(10)) == MAX_PENDING_QUERIES
    flow_control.record_reply()
    assert [flow_control.try_reserve_query() for _ in range(2)] == [True, False]


_SGR_PARAMETERS = ["", "1", "7", "38;5;75", "1;38;2;1;7;4;48;5;234", "48;5;234", "4;31;44"]
_SGR_PARAMETERS += ["38;2;95;175;255;48;2;18;18;18", "38;5;2"]
_segments = st.tuples(st.sampled_from(_SGR_PARAMETERS), st.text("ab  ⣿─", min_size=1, max_size=9))
_line_updates = st.tuples(st.integers(1, 3), st.integers(1, 12), st.lists(_segments, max_size=3))


def encode_frame(line_updates):
    return "".join(
        f"\x1b[{y};{x}H" + "".join(f"\x1b[{style}m{text}\x1b[0m" for style, text in segments) + "\n"
        for y, x, segments in line_updates
    )


def emulate_terminal(output):
    screen = pyte.Screen(50, 6)
    pyte.Stream(screen).feed(output)
    cells = (screen.buffer[y][x] for y in range(6) for x in range(50))
    return [
        cell._replace(fg="") if cell.data == " " and not (cell.reverse or cell.underscore) else cell
        for cell in cells
    ]


@given(st.lists(st.lists(_line_updates, min_size=1, max_size=4), max_size=8))
def test_diff_output_produces_the_same_screen_as_full_output(frames):
    frames = [*map(encode_frame, frames)]
    output = "".join(map(ScreenBuffer().diff_output, frames))
    assert emulate_terminal(output) == emulate_terminal("".join(frames))


def test_screen_buffer_sends_only_changes_until_invalidated():
    buffer = ScreenBuffer()
    before, after = (encode_frame([(1, 1, [("1", f"{n} steps")])]) for n in (10, 11))
    buffer.diff_output(before)
    assert buffer.diff_output(before) == ""
    assert re.sub(r"\x1b\[[0-9;]*.", "", buffer.diff_output(after)) == "1"
    buffer.invalidate()
    assert "11 steps" in buffer.diff_output(after)


def test_screen_buffer_rewrites_cells_covered_by_a_wide_character():
    narrow, wide = (encode_frame([(1, 1, [("", text)])]) for text in ("abc", "漢c"))
    output = "".join(map(ScreenBuffer().diff_output, [narrow, wide, narrow]))
    assert emulate_terminal(output) == emulate_terminal(narrow)


def test_small_numbers_keep_significant_digits():
    assert list(map(format_number, (7.6e-05, 0.0014, -0.05))) == ["7.6e-05", "0.0014", "-0.050"]
    assert format_count(0.004) == "0.004"


@pytest.mark.parametrize("value_range", [(0, 8e-5), (7.6e-5, 7.7e-5), (0.99991, 0.99999)])
def test_narrow_axis_labels_equal_their_ticks(value_range):
    ticks = make_number_ticks(value_range, 5, Y_AXIS_WIDTH - 1)
    assert len(ticks) > 2 and max(map(len, ticks.values())) < Y_AXIS_WIDTH
    assert [float(label) for label in ticks.values()] == pytest.approx(list(ticks), rel=1e-9)


def test_truncation_never_splits_a_number():
    label = "lr=4.003e-05 discount=0.99"
    assert [truncate_text(label, width) for width in (9, 13, 18)] == [
        "lr=…",
        "lr=4.003e-05…",
        "lr=4.003e-05 disc…",
    ]
    assert truncate_text("a3c-123456", 8) == "a3c-123…"
