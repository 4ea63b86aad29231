"""World constants, lane collision boxes and Minecraft's movement physics.

Units are blocks, ticks and degrees. N environments, B boxes.
"""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ridgeline.common.course import (
    RANDOM_COURSE,
    RANDOM_COURSE_BLOCKS,
    RANDOM_SEGMENT_LENGTHS,
    Bounds,
    Course,
    parse_course,
)
from ridgeline.envs.base import View
from ridgeline.envs.jit import jit_inline, jit_kernel, make_array_type
from ridgeline.settings.environments import MAX_ACTION_DELAY

LANE_TOP = 10
"""Height of the lane's surface. The lane is one block thick."""
GROUND_TOP = 4
"""Height of the ground below the lane."""

TICK_SECONDS = 0.05
TICKS_PER_STEP = 2
TURN_DEGREES_PER_SECOND = 180
"""Maximum angular speed of both yaw and pitch."""
FRAME_SIZE = 84
VIEW_DISTANCE = 96

BODY_HALF_WIDTH = 0.3
"""Any overlap with a block supports the body, so it can be 0.8 from the lane's center line."""
BODY_HEIGHT = 1.8
THROTTLE_TICKS = 6
SPRINT_THROTTLE = 0.8
SPRINT_WINDOW = 7
"""Crossing `SPRINT_THROTTLE` upwards twice within this many ticks starts a sprint."""

BOX_DTYPE = np.dtype(
    [
        *[(edge, np.float64) for edge in ("min_x", "min_z", "max_x", "max_z")],
        ("low_index", np.int64),  # Course index of the block at the minimum coordinates.
        ("high_index", np.int64),  # Course index of the block at the maximum coordinates.
        ("goal", np.bool_),
    ],
    align=True,
)
"""A straight segment's collision box. The goal block has its own box, which terminates a lane."""

BODY_DTYPE = np.dtype(
    [
        *[(name, np.float64) for name in ("x", "y", "z", "yaw", "pitch", "vx", "vy", "vz")],
        ("throttle", np.float64),
        ("move", np.float64),  # Target value of `throttle`.
        ("move_ticks", np.int64),  # Ticks since `move` last changed.
        ("tap_ticks", np.int64),  # Remaining ticks of `SPRINT_WINDOW`.
        ("widening", np.float64),  # Relative increase of the field of view during a sprint.
        ("stride", np.float64),  # Phase of view bobbing, in multiples of pi.
        ("sway", np.float64),  # Amplitude of view bobbing.
        ("delay", np.int64),  # Action delay in ticks.
        ("commands", np.float64, (MAX_ACTION_DELAY + 1, 2)),  # `move` and `turn`, newest first.
        ("looks", np.float64, (MAX_ACTION_DELAY + 1,)),  # `look`, newest first.
        ("grounded", np.bool_),
        ("sprinting", np.bool_),
    ],
    align=True,
)
"""The agent's physical state. The field names are checkpoint keys.

`y` is the height of the feet. Yaw 0 faces +z and yaw 90 faces -x. A negative pitch looks down.
"""


def get_frame_shape(view: View) -> tuple[int, int, int]:
    size = view.size or FRAME_SIZE
    return size, size, 1 if view.grey else 3


def make_lane_boxes(course: Course) -> NDArray[np.void]:
    boxes, block_index = [], 0
    for segment in filter(None, (*course.segments[:-1], course.segments[-1][:-1], (course.goal,))):
        first, last = segment[0], segment[-1]
        min_x, min_z, max_x, max_z = Bounds.from_blocks(first, last)
        indices = sorted((block_index, block_index + len(segment) - 1), reverse=first > last)
        boxes.append((min_x, min_z, max_x + 1, max_z + 1, *indices, last == course.goal))
        block_index += len(segment)
    return np.array(boxes, dtype=BOX_DTYPE)


def allocate_lanes(env_count: int, course: str) -> NDArray[np.void]:
    """Allocate (N, B) boxes, enough for any course that `env.course = course` can produce."""
    if course == RANDOM_COURSE:
        max_segments = RANDOM_COURSE_BLOCKS // RANDOM_SEGMENT_LENGTHS[0]
    else:
        max_segments = len(parse_course(course).segments)
    return np.zeros((env_count, max_segments + 1), dtype=BOX_DTYPE)


@jit_inline
def find_block_index(lane: Any, x: float, z: float) -> int:
    """Return the highest course index among the blocks that a body at (x, z) overlaps, or -1."""
    furthest = -1
    for index in range(len(lane)):
        box = lane[index]
        near_x, far_x = x - BODY_HALF_WIDTH - box.min_x, x + BODY_HALF_WIDTH - box.min_x
        near_z, far_z = z - BODY_HALF_WIDTH - box.min_z, z + BODY_HALF_WIDTH - box.min_z
        width, depth = box.max_x - box.min_x, box.max_z - box.min_z
        if far_x > 0 and near_x < width and far_z > 0 and near_z < depth:
            near, far = (near_x, far_x) if width > depth else (near_z, far_z)
            if box.low_index < box.high_index:
                furthest = min(box.low_index + math.ceil(far) - 1, box.high_index)
            else:
                furthest = box.low_index - max(math.floor(near), 0)
        if box.goal:
            break
    return furthest


def make_initial_bodies(env_count: int, pitch: float = 0.0) -> NDArray[np.void]:
    """Return bodies at rest in the center of the first block."""
    bodies = np.zeros(env_count, dtype=BODY_DTYPE)
    bodies["x"], bodies["y"], bodies["z"] = 0.5, LANE_TOP, 0.5
    bodies["pitch"] = pitch
    bodies["vy"], bodies["grounded"] = -0.08 * 0.98, True
    return bodies


@jit_inline
def _update_throttle(body: Any, move: float) -> None:
    """Interpolate `throttle` towards `move`. As in Malmo, this can trigger a sprint."""
    if move != body.move:
        body.move, body.move_ticks = move, 0
    body.move_ticks = min(body.move_ticks + 1, THROTTLE_TICKS)
    was_above_threshold = body.throttle >= SPRINT_THROTTLE
    body.throttle += (move - body.throttle) * body.move_ticks / THROTTLE_TICKS

    body.tap_ticks = max(body.tap_ticks - 1, 0)
    if body.throttle < SPRINT_THROTTLE:
        body.sprinting = False
    elif body.grounded and not was_above_threshold:
        if body.tap_ticks:
            body.sprinting = True
        else:
            body.tap_ticks = SPRINT_WINDOW


@jit_inline
def _update_position(body: Any, lane: Any) -> None:
    """Apply the velocity along y, then x, then z, resolving collisions on each axis."""
    was_grounded = body.grounded
    supported = body.y >= LANE_TOP and find_block_index(lane, body.x, body.z) >= 0
    floor = LANE_TOP if supported else GROUND_TOP
    body.y += body.vy
    body.grounded = body.y < floor
    if body.grounded:
        body.y, body.vy = floor, 0.0

    if LANE_TOP - 1 - BODY_HEIGHT < body.y < LANE_TOP:
        if was_grounded and find_block_index(lane, body.x + body.vx, body.z + body.vz) >= 0:
            body.y, body.vy, body.grounded = LANE_TOP, 0.0, True  # Step up onto the block.
        else:
            if find_block_index(lane, body.x + body.vx, body.z) >= 0:
                body.vx = 0.0
            if find_block_index(lane, body.x + body.vx, body.z + body.vz) >= 0:
                body.vz = 0.0
    body.x += body.vx
    body.z += body.vz


@jit_inline
def _simulate_tick(body: Any, lane: Any, move: float, turn: float, look: float) -> None:
    _update_throttle(body, move)
    body.yaw += turn * TURN_DEGREES_PER_SECOND * TICK_SECONDS
    body.pitch = min(max(body.pitch + look * TURN_DEGREES_PER_SECOND * TICK_SECONDS, -90.0), 90.0)
    if abs(body.vx) < 0.003:
        body.vx = 0.0
    if abs(body.vz) < 0.003:
        body.vz = 0.0

    acceleration = 0.98 * body.throttle
    if abs(acceleration) >= 0.01:
        acceleration *= (0.1 if body.grounded else 0.02) * (1.3 if body.sprinting else 1.0)
        body.vx -= acceleration * math.sin(math.radians(body.yaw))
        body.vz += acceleration * math.cos(math.radians(body.yaw))

    friction = 0.546 if body.grounded else 0.91
    _update_position(body, lane)
    speed = math.sqrt(body.vx * body.vx + body.vz * body.vz)
    body.vx *= friction
    body.vz *= friction
    body.vy = (body.vy - 0.08) * 0.98

    body.widening += ((0.15 if body.sprinting else 0.0) - body.widening) * 0.5
    body.stride += 0.6 * speed
    body.sway += ((min(speed * friction, 0.1) if body.grounded else 0.0) - body.sway) * 0.4


@jit_kernel(
    make_array_type(BODY_DTYPE),
    make_array_type(BOX_DTYPE, 2),
    make_array_type(np.int64),
    make_array_type(np.float64, 2),
    numba.int64,
)
def simulate_ticks(
    bodies: Any, lanes: Any, env_indices: Any, controls: Any, tick_count: int
) -> None:
    """Apply `controls[i]` (move, turn, look) to environment `env_indices[i]` at each tick."""
    for i in range(len(env_indices)):
        body, lane = bodies[env_indices[i]], lanes[env_indices[i]]
        commands, looks, delay = body.commands, body.looks, body.delay
        for _ in range(tick_count):
            for age in range(delay, 0, -1):
                commands[age, 0], commands[age, 1] = commands[age - 1, 0], commands[age - 1, 1]
                looks[age] = looks[age - 1]
            commands[0, 0], commands[0, 1] = controls[i, 0], controls[i, 1]
            looks[0] = controls[i, 2]
            _simulate_tick(body, lane, commands[delay, 0], commands[delay, 1], looks[delay])
