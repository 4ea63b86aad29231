import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from results.synthetic_runs import make_run
from ridgeline.results.curves import Curve, merge_curves
from ridgeline.results.metric_history import (
    MAX_COLUMNS,
    ColumnStore,
    MetricHistory,
    choose_step_interval,
    read_history,
    read_interval_scores,
)
from ridgeline.runs.jsonl import append_rows, encode_rows
from ridgeline.runs.records import Attempt


def make_curve(x, y):
    return Curve.from_points(np.array(x, float), np.array(y, float))


def test_one_spike_in_100_000_rows_survives_any_zoom():
    y = np.zeros(100_000)
    y[61_234], y[61_240] = 9, -7
    for x_range in ((0, 99_999), (50_000, 70_000), (61_234, 61_240)):
        trace = make_curve(np.arange(100_000), y).to_bins(*x_range, 80)
        assert (trace.high.max(), trace.low.min()) == (9, -7)


@given(
    st.dictionaries(st.integers(0, 99), st.integers(-50, 50), min_size=1),
    st.sampled_from([1, 2, 4, 5, 25]),
)
def test_bins_match_a_reference_loop(rows, bins):
    trace = make_curve(list(rows), list(rows.values())).to_bins(0, 100, bins)
    for index in range(bins):
        if bin_values := [y for x, y in rows.items() if x // (100 // bins) == index]:
            actual = trace.low[index], trace.mean[index], trace.high[index]
            assert actual == pytest.approx((min(bin_values), np.mean(bin_values), max(bin_values)))


def test_empty_bins_are_interpolated_but_not_extrapolated():
    trace = make_curve([10, 30], [0, 20]).to_bins(0, 50, 10)
    assert_array_equal(trace.n, [0, 0, 1, 1, 1, 1, 1, 0, 0, 0])
    assert_allclose(trace.mean[3:6], [7.5, 12.5, 17.5])


def test_smoothing_is_a_trailing_moving_average():
    unsmoothed = make_curve(range(4), [4, 0, 2, 10])
    assert_allclose(unsmoothed.smooth(2).y, [4, 2, 1, 6])
    assert_allclose(unsmoothed.smooth(50).y, [4, 2, 2, 4])


def test_seeds_have_equal_weight_regardless_of_row_count():
    dense, short = make_curve(np.arange(0, 20, 0.5), np.ones(40)), make_curve([5], [4])
    trace = merge_curves([dense, short, make_curve([], [])], 0, 20, 2)
    assert_allclose(
        [trace.mean, trace.low, trace.high, trace.n], [[2.5, 1], [1, 1], [4, 1], [2, 1]]
    )


def test_refresh_reads_new_rows_skips_a_partial_row_and_restarts_after_truncation(root):
    directory = make_run(root, metrics=[{"step": 1, "loss": 5}]).directory
    history = read_history(directory)
    assert not history.refresh()
    with directory.metrics_file.open("a") as file:
        file.write('{"step": 2, "loss": null, "score": 1, "note": "x"}\n{"step": 3, "lo')
    assert history.refresh()
    assert history.names == ["score", "loss"]
    assert_array_equal(history.get_curve("loss"), [[1], [5]])
    assert_array_equal(history.get_curve("score"), [[2], [1]])
    directory.metrics_file.write_bytes(
        encode_rows([{"step": 1, "loss": 5}, {"step": 4, "loss": 6}])
    )
    assert history.refresh()
    assert_array_equal(history.get_curve("loss"), [[1, 4], [5, 6]])


def test_a_long_file_can_be_read_in_chunks(root):
    rows = [{"step": step, "score": step / 2} for step in range(30_000)]
    history = MetricHistory(make_run(root, metrics=rows).directory)
    assert history.refresh(max_chunks=1)
    assert 0 < len(history.metrics) < 30_000
    history.refresh()
    assert_array_equal(history.get_curve("score").y, np.arange(30_000) / 2)


def test_columns_are_limited_in_number():
    columns = ColumnStore()
    columns.extend([{f"name{index}": index} for index in range(2 * MAX_COLUMNS)])
    assert len(columns.names) == MAX_COLUMNS


def test_wall_time_includes_pretraining_and_excludes_a_pause(root):
    times = [1030, 1040, 9005, 9015]
    directory = make_run(
        root, metrics=[{"step": t, "time": t, "score": 0} for t in times]
    ).directory
    phase = {"phase": "cloning", "done": 3, "total": 9, "step": 0, "time": 1020, "loss": 2}
    append_rows(directory.phases_file, [phase])
    append_rows(directory.attempts_file, [Attempt(9000.0, 1040, "", "cpu", "aaaa", {})])
    history = read_history(directory)
    assert_allclose(history.get_curve("score", "time").x, [30, 40, 45, 55])
    assert history.names == ["score", "cloning/loss"]
    assert_allclose(history.get_curve("cloning/loss"), [[3], [2]])
    assert_allclose(history.get_curve("cloning/loss", "time"), [[20], [2]])


def test_scores_are_averaged_over_the_episodes_of_each_10_000_steps(root):
    scores = {10: 1, 9_000: 2, 10_000: 6, 10_001: 7, 35_000: -1}
    run = make_run(root, episodes=[{"step": step, "score": s} for step, s in scores.items()])
    assert_allclose(
        read_interval_scores(run.directory, 10_000), [[10_000, 20_000, 40_000], [3, 7, -1]]
    )
    intervals = [choose_step_interval(steps) for steps in (0, 3000, 100_000, 2_000_000, 10**9)]
    assert intervals == [1, 100, 10_000, 10_000, 1_000_000]
