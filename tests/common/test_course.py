import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ridgeline.common.course import DEFAULT_COURSE, MAX_BLOCKS, generate_random_course, parse_course
from ridgeline.errors import InputError
from ridgeline.settings.validation import attach_origin, validate_settings


def parse_env_settings(**values):
    return validate_settings(attach_origin("mine.toml", {"env": values})).env


def test_left_turn_heads_to_positive_x_and_last_block_is_goal():
    course = parse_course("6,L5")
    assert course.blocks == (*((0, z) for z in range(6)), *((x, 5) for x in range(1, 6)))
    assert (course.start, course.corners, course.goal) == ((0, 0), ((0, 5),), (5, 5))


def test_default_course_geometry():
    course = parse_course(DEFAULT_COURSE)
    assert course.corners == ((0, 5), (-5, 5), (-5, 10), (0, 10))
    assert (len(course.blocks), course.bounds) == (26, (-5, 0, 0, 15))


@pytest.mark.parametrize(
    ("text", "expected"), [(" 6 , r 5,l05 ", "6,R5,L5"), ("Random ", "random"), (8, "8")]
)
def test_settings_normalize_course_text(text, expected):
    assert parse_env_settings(course=text).course == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("6,R3,R3,R6", r"segment 4 \(R6\) touches or crosses segment 1 \(6\)"),
        ("6,R1,R4", r"segment 3 \(R4\) touches or crosses segment 1"),
        ("3,R3,R3,R2", r"segment 4 \(R2\) touches or crosses segment 1"),  # Diagonal contact only.
        ("", "segment 1"),
        ("R5", "segment 1"),
        ("6,5", "segment 2"),
        ("6,R0", "segment 2"),
        ("6,R5,X2", r"segment 3 \('X2'\)"),
        ("6,\x1b[2J", r"\\x1b"),
        ("1", "from 2 to 1,000 blocks"),
        ("9" * 5000, "from 2 to 1,000 blocks"),
        ("2" + ",L1,R1" * 10_000, "characters"),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_invalid_course_error_names_file_and_segment(text, cause):
    with pytest.raises(InputError, match=f"^mine.toml: .*{cause}"):
        parse_env_settings(course=text)


def test_maximum_length_and_minimum_gap_are_accepted():
    assert len(parse_course("2" + ",L1,R1" * 499).blocks) == MAX_BLOCKS
    assert parse_course("6,R2,R6").goal == (-2, -1)


@settings(max_examples=200)
@given(st.integers(2, 4), st.lists(st.tuples(st.sampled_from("LR"), st.integers(1, 4)), max_size=7))
def test_course_is_rejected_iff_it_touches_itself(first_length, turns):
    positions, heading = [1j * n for n in range(first_length)], 1j
    for turn, length in turns:
        heading *= 1j if turn == "R" else -1j
        positions += [positions[-1] + heading * n for n in range(1, length + 1)]
    text = ",".join([str(first_length), *(f"{turn}{length}" for turn, length in turns)])
    pairs = itertools.combinations(enumerate(positions), 2)
    if any(j - i > 2 and abs(a - b) < 1.5 for (i, a), (j, b) in pairs):
        with pytest.raises(ValueError, match="touches or crosses"):
            parse_course(text)
    else:
        assert [complex(*block) for block in parse_course(text).blocks] == positions


def test_random_courses_are_valid_varied_and_as_long_as_the_default():
    courses = [generate_random_course(random.Random(seed)) for seed in range(100)]
    assert all(parse_course(c.text) == c and len(c.blocks) == 26 for c in courses)
    assert len(set(courses)) > 90


@pytest.mark.parametrize("address", ["localhost", "host:0", "host:70000", "a b:9000", "a..b:1"])
def test_invalid_address_is_rejected(address):
    with pytest.raises(InputError, match="host:port"):
        parse_env_settings(addresses=[address])


def test_duplicate_address_is_rejected():
    with pytest.raises(InputError, match="twice"):
        parse_env_settings(addresses=["box:9000", "BOX:9000"])
