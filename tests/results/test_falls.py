import numpy as np
import pytest

from results.synthetic_runs import make_fall_episode, make_goal_episode, make_run
from ridgeline.common.course import DEFAULT_COURSE, parse_course
from ridgeline.results.curves import compute_pitch_curves, get_course_ticks
from ridgeline.results.falls import (
    FallStatistics,
    get_block_sections,
    open_training_outcomes,
    pool_evaluation_falls,
    read_evaluation_falls,
)
from ridgeline.results.text_tables import make_falls_table
from ridgeline.runs.jsonl import append_rows, encode_rows
from ridgeline_console.rendering.fall_map import AgentMarker, FallMap
from ridgeline_console.rendering.style import RenderStyle

ASCII = RenderStyle(ascii=True)


def render_map(falls, width=80, height=None, **options):
    lines = FallMap(falls, ASCII, **options).render_lines(width, height)
    return [text_row.plain.replace("·", ".").rstrip() for text_row in lines]


def make_empty_falls(course):
    return FallStatistics(parse_course(course))


def test_the_map_preserves_turn_direction_and_fall_side(root):
    # The agent's left is +x. Half of the episodes overshoot the corner; one in fifty falls left.
    episodes = (
        [make_fall_episode(0.5, 3.4)] * 25
        + [make_fall_episode(1.4, 1.5)]
        + [make_goal_episode()] * 24
    )
    falls = read_evaluation_falls(
        make_run(root, settings={"env.course": "3,R2"}, evaluation_episodes=episodes)
    )
    assert render_map(falls) == [
        "   @",
        "  1###G#",
        " :##",
        "  S#",
        "",
    ]


def test_a_rotated_map_is_not_mirrored():
    assert render_map(make_empty_falls("5,R2"), height=5, marker=AgentMarker(0.5, 1.5, yaw=0)) == [
        "",
        "  S#→→####1#",
        "          ##",
        "          G#",
        "",
    ]


@pytest.mark.parametrize(("width", "height"), [(80, 24), (36, 8), (20, 6), (200, 50), (3, 1)])
@pytest.mark.parametrize("course", [DEFAULT_COURSE, "300,R200,L100,L350", "2"])
def test_any_course_fits_any_size(course, width, height):
    lines = render_map(make_empty_falls(course), width, height)
    assert len(lines) <= height
    assert max(map(len, lines)) <= width
    assert height == 1 or {"S", "G"} <= set("".join(lines))


def test_the_fall_symbol_depends_on_the_fraction_not_the_count(root):
    few, many = (
        [make_fall_episode(1.4, 2.5)] * n + [make_goal_episode()] * 19 * n for n in (1, 30)
    )
    first, second = (
        render_map(read_evaluation_falls(make_run(root, evaluation_episodes=episodes)))
        for episodes in (few, many)
    )
    assert first == second
    assert "o" in "".join(first)


def test_a_corner_is_three_blocks():
    sections = list(map(str, get_block_sections(parse_course("4,R3"))))
    assert sections == ["straight 1"] * 2 + ["corner 1"] * 3 + ["straight 2"] * 2
    assert (
        sum(section.is_corner for section in get_block_sections(parse_course(DEFAULT_COURSE))) == 12
    )


def test_seeds_are_pooled_and_falls_are_assigned_to_the_nearest_section(root):
    timeout = make_goal_episode() | {"outcome": "timeout"}
    runs = [
        make_run(
            root,
            evaluation_episodes=[
                make_fall_episode(1.4, 0.5),
                make_fall_episode(0.5, 6.4),
                make_goal_episode(),
            ],
        ),
        make_run(
            root,
            evaluation_episodes=[
                make_fall_episode(-2.5, 4.6),
                make_fall_episode(0.5, 6.4),
                timeout,
            ],
            seed=1,
        ),
        make_run(root, evaluation_episodes=[make_fall_episode(1.4, 0.5)], seed=2, state="paused"),
    ]
    falls = pool_evaluation_falls(runs)
    assert (
        falls.episode_count,
        falls.goal_count,
        falls.timeout_count,
        falls.corner_fall_count,
    ) == (6, 1, 1, 2)
    counts = {str(section): count for section, count in falls.falls_by_section.items() if count}
    assert counts == {"straight 1": 1, "corner 1": 2, "straight 2": 1}


def test_the_table_has_the_corner_fraction_of_both_falls_and_blocks(root):
    episodes = (
        [make_fall_episode(0.5, 6.4)] * 6
        + [make_fall_episode(1.4, 0.5)]
        + [make_fall_episode(-2.5, 4.6)]
        + [make_goal_episode()] * 12
    )
    text_table = make_falls_table(
        {"ours": read_evaluation_falls(make_run(root, evaluation_episodes=episodes))},
        "evaluation episodes",
    )
    first_column = {text_row.label: text_row.cells[0].text for text_row in text_table.rows}
    assert (first_column["fall"], first_column["  straight 1"], first_column["  corner 1"]) == (
        "40.0%",
        "5.0%",
        "30.0%",
    )
    assert (first_column["on straight 1"], first_column["at corners"]) == ("12.5%", "75.0%")
    assert first_column["corners' share of blocks"] == "46.2%"  # 12 of 26


def test_falls_on_random_courses_use_each_episodes_course(root):
    episodes = [
        make_fall_episode(1.4, 2.5, course="3,R5"),
        make_fall_episode(1.4, 2.5, course="7,R5"),
    ]
    falls = read_evaluation_falls(
        make_run(root, settings={"env.course": "random"}, evaluation_episodes=episodes)
    )
    assert list(map(str, falls.falls_by_section)) == ["straight 1", "corner 1"]
    assert falls.corner_fraction == pytest.approx((3 / 8 + 3 / 12) / 2)
    assert "50%" in render_map(falls)[1]


def test_a_pitch_curve_averages_the_episodes_that_reached_each_bin(root):
    settings = {"env.gaze": True, "env.course": "3,R2"}
    episodes = [
        make_fall_episode(1.4, 1.5, pitches=[0, -20]),
        make_goal_episode() | {"pitches": [-10, -40, None, -60, -70]},
    ]
    runs = [
        make_run(root, None, settings, evaluation_episodes=episodes[: 2 - seed], seed=seed)
        for seed in (0, 1)
    ]
    falls_by_label = {
        "gaze": pool_evaluation_falls(runs),
        "fixed": read_evaluation_falls(make_run(root, evaluation_episodes=[make_goal_episode()])),
    }
    ((label, (complete, partial)),) = compute_pitch_curves(falls_by_label).items()
    assert label == "gaze"
    assert np.array(complete).tolist() == [[0, 25, 75, 100], [-5, -30, -60, -70]]
    assert np.array(partial).tolist() == [[0, 25], [0, -20]]
    assert get_course_ticks(falls_by_label) == {0: "S", 50: "1", 100: "G"}


@pytest.mark.parametrize(("course", "bin_count", "first"), [("random", 26, 0), ("64", 32, 50 / 63)])
def test_a_pitch_curve_spans_a_random_course_or_a_long_one(root, course, bin_count, first):
    run = make_run(
        root,
        None,
        {"env.course": course},
        evaluation_episodes=[make_goal_episode() | {"pitches": [-9] * bin_count}],
    )
    ((curve,),) = compute_pitch_curves({"": read_evaluation_falls(run)}).values()
    assert (len(curve.x), curve.x[0], curve.x[-1]) == pytest.approx((bin_count, first, 100 - first))


def test_episode_windows_track_appends_and_truncation(root):
    run = make_run(
        root,
        episodes=[
            make_fall_episode(1.4, 0.5, 100),
            make_fall_episode(1.4, 0.5, 200),
            make_goal_episode(300),
        ],
    )
    reader = open_training_outcomes(run)
    assert reader.refresh()
    assert not reader.refresh()
    windows = [{}, {"after": 100}, {"until": 200}, {"last": 1}, {"until": 200, "last": 1}]
    assert [reader.count_falls(**window).fall_count for window in windows] == [2, 1, 2, 0, 1]
    append_rows(run.directory.episodes_file, [make_goal_episode(400)])
    assert reader.refresh()
    assert (reader.count_falls().episode_count, reader.last_step) == (4, 400)
    # A resume truncates the file.
    run.directory.episodes_file.write_bytes(encode_rows([make_goal_episode(50)]))
    assert reader.refresh()
    assert reader.count_falls().episode_count == 1
