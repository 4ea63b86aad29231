"""Expected values were derived from Minecraft's and Malmo's rules, independently of this code."""

import numpy as np
import pytest

from envs.path.scripted_policy import FIRST_ENV
from ridgeline.envs.path.physics import BOX_DTYPE, make_initial_bodies, simulate_ticks

LARGE_FLOOR = (-500, -500, 500, 500)


def approx_equal(expected):
    return pytest.approx(expected, abs=0.001)


class Body:
    def __init__(self, *floors):
        self.bodies = make_initial_bodies(1)
        self.lanes = np.array(
            [[(*floor, 0, 1, False) for floor in floors or [LARGE_FLOOR]]], dtype=BOX_DTYPE
        )

    def __getattr__(self, name):
        return self.bodies[name][0]

    def simulate(self, move, turn=0, ticks=2):
        simulate_ticks(
            self.bodies, self.lanes, FIRST_ENV, np.array([[move, turn, 0]], dtype=float), ticks
        )
        return self


def test_throttle_ramps_over_six_ticks():
    body = Body()
    throttles = [body.simulate(1, ticks=1).throttle for _ in range(6)]
    assert throttles == approx_equal([0.167, 0.444, 0.722, 0.907, 0.985, 1])


def test_distance_from_rest():
    body = Body()
    distances = [body.simulate(1).z - 0.5 for _ in range(10)]
    assert [*distances[:4], distances[9]] == approx_equal([0.069, 0.311, 0.680, 1.092, 3.675])


def test_top_speed_and_stopping_distance():
    body = Body()
    first, second = body.simulate(1, ticks=100).z, body.simulate(1, ticks=20).z
    assert second - first == approx_equal(4.317)
    assert body.simulate(0, ticks=100).z - second == approx_equal(0.638)


def test_distance_of_a_single_step():
    assert Body().simulate(1).simulate(0, ticks=100).z - 0.5 == approx_equal(0.295)


def test_a_right_turn_from_rest():
    body = Body().simulate(1, 1, ticks=10)
    assert (body.x - 0.5, body.z - 0.5, body.yaw) == approx_equal((-1.123, 0.856, 90))


def test_the_steady_turning_radius():
    # A yaw offset of half a tick keeps both velocity components above the zeroing threshold.
    body = Body().simulate(0, 0.5, ticks=1).simulate(1, 1, ticks=80)
    circle = np.array([(body.simulate(1, 1, ticks=1).x, body.z) for _ in range(40)])
    assert np.linalg.norm(circle - circle.mean(axis=0), axis=1).mean() == approx_equal(1.333)


def test_free_fall_distance():
    body = Body((5, 5, 6, 6))
    drops = [10 - body.simulate(0, ticks=1).y for _ in range(5)]
    assert drops == approx_equal([0.078, 0.234, 0.464, 0.768, 1.145])


@pytest.mark.parametrize(
    ("x", "supported"), [(-0.29, True), (1.29, True), (-0.31, False), (1.31, False)]
)
def test_any_overlap_supports_the_body(x, supported):
    body = Body((0, 0, 1, 1))
    body.bodies["x"] = x
    assert (body.simulate(0).y == 10) == supported


def test_a_falling_body_is_stopped_by_the_side_of_a_block():
    body = Body((0, 0, 1, 5), (0, 6, 1, 9))
    body.bodies["z"] = 5.31
    body.simulate(1, ticks=1).bodies["vz"] = 0.3
    body.simulate(1, ticks=4)
    assert body.y < 9
    assert body.z <= 5.7


def test_body_steps_up_on_the_tick_it_loses_support():
    body = Body((0, 0, 1, 1))
    body.bodies["z"], body.bodies["vz"] = 1.31, -0.05
    assert body.simulate(0).y == 10


def test_a_double_tap_starts_a_sprint_on_the_ninth_tick():
    body = Body()
    moves = [1, 1, 1, 1, 0, 0, 1, 1, 1, 1]
    assert [body.simulate(move, ticks=1).sprinting for move in moves] == [False] * 8 + [True] * 2
    start = body.simulate(1, ticks=100).z
    speed = body.simulate(1, ticks=20).z - start
    assert (speed, body.widening) == approx_equal((1.3 * 4.317, 0.15))
    assert not body.simulate(0).sprinting


@pytest.mark.parametrize("delay", [1, 4])
def test_a_delay_shifts_every_command(delay):
    immediate, delayed = Body(), Body()
    delayed.bodies["delay"] = delay
    for body in (immediate, delayed):
        body.simulate(1, 1).simulate(1, -1).simulate(0, 1)
    delayed.simulate(0, ticks=delay)
    assert (delayed.x, delayed.z, delayed.yaw) == (immediate.x, immediate.z, immediate.yaw)
