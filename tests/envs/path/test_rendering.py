import math

import numpy as np
import pytest

from envs.path.scripted_policy import FORWARD, get_frame, make_simulator, take_action
from ridgeline.envs.base import View
from ridgeline.envs.path.rendering import EYE_FORWARD_OFFSET
from ridgeline.envs.path.simulator import Simulator
from ridgeline.envs.path.textures import NAMED_TEXTURE_SETS, build_texture_atlas
from ridgeline.settings.environments import PathSettings

LANE, GOAL, GROUND, SKY = (200, 0, 0), (0, 0, 200), (0, 200, 0), (200, 200, 200)


def render_flat_colors(x, z, yaw, size, **settings):
    """Render untextured surfaces, with the camera exactly at eye height above (x, z)."""
    envs = make_simulator(**settings)
    colors = np.array([LANE, GOAL, GROUND, SKY]) @ [1, 1 << 8, 1 << 16]
    envs.atlas = np.broadcast_to(colors[:, None, None], (4, 5, 256)).astype(np.uint32, order="C")
    pitch, heading = math.radians(envs.settings.pitch), math.radians(yaw)
    envs.bodies["x"] = x + EYE_FORWARD_OFFSET * math.cos(pitch) * math.sin(heading)
    envs.bodies["z"] = z - EYE_FORWARD_OFFSET * math.cos(pitch) * math.cos(heading)
    envs.bodies["y"] -= EYE_FORWARD_OFFSET * math.sin(pitch)
    envs.bodies["yaw"] = yaw
    return get_frame(envs, size), envs.task.courses[0]


@pytest.mark.parametrize(("pitch", "nearest"), [(0, 2.314), (-30, 0.755), (-45, 0.286)])
def test_nearest_visible_floor_distance(pitch, nearest):
    def get_bottom_pixel(goal_distance):
        frame, _ = render_flat_colors(0.5, 10 - goal_distance, 0, 1000, course="11", pitch=pitch)
        return tuple(frame[-1, 500])

    assert (get_bottom_pixel(nearest + 0.004), get_bottom_pixel(nearest - 0.001)) == (LANE, GOAL)


def test_at_45_degrees_the_floor_ends_at_the_top_of_the_frame():
    def get_top_pixel(goal_distance):
        frame, _ = render_flat_colors(0.5, 10 - goal_distance, 0, 1000, course="11", pitch=-45)
        return tuple(frame[0, 500])

    assert (get_top_pixel(9.19), get_top_pixel(9.15)) == (LANE, GOAL)


@pytest.mark.parametrize(("pitch", "horizon"), [(0, 42), (-30, 7.4)])
def test_lane_ends_at_view_distance_below_horizon(pitch, horizon):
    """The view distance is 96 blocks."""
    frame, _ = render_flat_colors(0.5, 0.5, 0, 840, course="1000", pitch=pitch)
    row_offset = 599.8 * 1.62 / 96 / math.cos(math.radians(pitch))
    first = np.flatnonzero((frame[:, 420] == LANE).all(axis=1))[0]
    assert first == pytest.approx(10 * horizon + row_offset, abs=1.5)


def cast_rays(course, x, z, yaw, pitch, size):
    """Reference renderer: intersect every pixel's ray with every block. Misses are 0."""
    yaw, pitch = math.radians(yaw), math.radians(pitch)
    ahead = np.array([-math.sin(yaw), 0, math.cos(yaw)])
    forward = ahead * math.cos(pitch) + np.array([0, math.sin(pitch), 0])
    right = np.array([-math.cos(yaw), 0, -math.sin(yaw)])
    offsets = (np.arange(size) + 0.5 - size / 2) / (size / 2) * math.tan(math.radians(35))
    rays = (
        forward + offsets[None, :, None] * right - offsets[:, None, None] * np.cross(right, forward)
    )
    frame, nearest = np.zeros((size, size, 3)), np.full((size, size), np.inf)
    for block in course.blocks:
        corner = np.array([block.x - x, -2.62, block.z - z])
        entry, exit_distance = np.sort([corner / rays, (corner + 1) / rays], axis=0)
        distance = entry.max(axis=2)
        hit = (distance > 0) & (distance < exit_distance.min(axis=2)) & (distance < nearest)
        light = np.array([0.6, 1, 0.8])[entry.argmax(axis=2)]
        frame[hit] = light[hit, None] * np.array(GOAL if block == course.goal else LANE)
        nearest[hit] = distance[hit]
    return frame


@pytest.mark.parametrize("seed", range(12))
def test_lane_matches_reference_ray_caster(seed):
    low, high = (-4, 3, -100, -70), (0, 9, 100, 0)
    x, z, yaw, pitch = np.random.default_rng(seed).uniform(low, high)
    frame, course = render_flat_colors(x, z, yaw, 84, pitch=pitch)
    expected = cast_rays(course, x, z, yaw, pitch, 84)
    frame[frame[..., 1] > 0] = 0  # Only ground, sky and fog have a green component.
    assert expected.any()
    assert np.abs(frame - expected).max() <= 1


def test_textures_are_fixed_in_world_coordinates():
    envs = make_simulator(course="40", pitch=-90)
    initial_frame = get_frame(envs)
    envs.bodies["z"] += 10
    shifted_frame = get_frame(envs)
    envs.bodies["z"] += 1
    assert np.array_equal(get_frame(envs), shifted_frame)
    assert np.array_equal(initial_frame[:40], shifted_frame[:40])
    envs.bodies["z"] += 0.25
    assert not np.array_equal(get_frame(envs)[:, 30:54], shifted_frame[:, 30:54])


@pytest.mark.parametrize("size", [1, 33, 64, 84])
def test_grayscale_equals_rgb_luma(size):
    envs = make_simulator(pitch=0)
    rgb, grey = get_frame(envs, size), get_frame(envs, size, grey=True)
    assert grey.shape == envs.shape(View(size, grey=True)) == (size, size, 1)
    assert np.abs(rgb @ [0.299, 0.587, 0.114] - grey[..., 0]).max() <= 1


@pytest.mark.parametrize("factor", [0.5, 2.0])
def test_brightness_scales_every_channel(factor):
    expected = (get_frame(make_simulator(pitch=0)) * factor).clip(max=255)
    assert np.abs(get_frame(make_simulator(pitch=0, brightness=(factor,))) - expected).max() <= 1


def test_view_bobbing_requires_movement():
    steady, bobbing = make_simulator(), make_simulator(bobbing=(True,))
    assert np.array_equal(get_frame(steady), get_frame(bobbing))
    for _ in range(4):
        take_action(steady, FORWARD), take_action(bobbing, FORWARD)
    assert steady.get_info(0) == bobbing.get_info(0)
    assert not np.array_equal(get_frame(steady), get_frame(bobbing))


def test_random_textures_never_use_a_named_sets_tiles():
    named = {tile.tobytes() for tile in build_texture_atlas(False)}
    frames = {get_frame(make_simulator(textures=(name,))).tobytes() for name in NAMED_TEXTURE_SETS}
    assert len(frames) == len(NAMED_TEXTURE_SETS)
    envs = Simulator(PathSettings(textures=("random",)), 500, seed=0)
    envs.reset(np.arange(500))
    used = np.unique([envs.scenes[surface] for surface in ("lane", "goal", "ground", "sky")])
    assert len(used) > 400
    assert not named & {tile.tobytes() for tile in envs.atlas[used]}
