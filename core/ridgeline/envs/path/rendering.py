"""The simulator's scanline renderer: span filling, camera and scene drawing.

Lengths are in blocks, and row 0 is the top row of pixels. A pixel is a uint32 with red in the low
byte. Sky and ground are drawn first, then the lane's side faces, then its top faces.

The camera never rolls, so along a row a ray's x and z are linear in the column (a `LinearRamp`) and
its y is constant. A horizontal surface therefore has one depth per row, and each face of a box
covers one span of columns, which is computed without per-pixel tests.

Indices are cast to unsigned to skip Numba's check for negative indices.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ridgeline.envs.base import Indices, View
from ridgeline.envs.jit import jit_inline, jit_inner_loop, jit_kernel, make_array_type
from ridgeline.envs.path.physics import (
    BODY_DTYPE,
    BOX_DTYPE,
    GROUND_TOP,
    LANE_TOP,
    VIEW_DISTANCE,
    get_frame_shape,
)
from ridgeline.envs.path.textures import MIPMAP_LEVELS, TILE_SIZE, TextureIndices

LinearRamp = tuple[float, float]
"""The value at column 0, and the increment per column."""
ColumnSpan = tuple[float, float]
"""The first and last column, before rounding."""

FIXED_POINT_ONE = 1 << 24
"""One tile width in fixed-point texture coordinates."""


@jit_inline
def clip_span_to_positive(span: ColumnSpan, start: float, step: float) -> ColumnSpan:
    """Return the part of `span` in which `start + column * step >= 0`."""
    first, last = span
    if step > 0:
        return max(first, -start / step), last
    if step < 0:
        return first, min(last, -start / step)
    return (first, last) if start >= 0 else (first, -1.0)


@jit_inline
def clip_span_to_range(span: ColumnSpan, ramp: LinearRamp, low: float, high: float) -> ColumnSpan:
    start, step = ramp
    return clip_span_to_positive(
        clip_span_to_positive(span, start - low, step), high - start, -step
    )


@jit_inline
def blend_colors(color: int, other: int, weight: int) -> int:
    """Interpolate from `color` to `other` by `weight` / 256. Red and blue share one multiply."""
    red_blue = (color & 0xFF00FF) * (256 - weight) + (other & 0xFF00FF) * weight
    green = (color & 0xFF00) * (256 - weight) + (other & 0xFF00) * weight
    return (red_blue >> 8) & 0xFF00FF | (green >> 8) & 0xFF00


@jit_inner_loop
def fill_horizontal_span(
    row: Any, span: ColumnSpan, tile: Any, x: LinearRamp, z: LinearRamp
) -> None:
    """Texture a horizontal surface. `x` and `z` are texture coordinates in tiles."""
    if span[0] > span[1]:
        return
    first, stop = math.ceil(span[0]), math.floor(span[1]) + 1
    u, du = int((x[0] + first * x[1]) * FIXED_POINT_ONE), int(x[1] * FIXED_POINT_ONE)
    v, dv = int((z[0] + first * z[1]) * FIXED_POINT_ONE), int(z[1] * FIXED_POINT_ONE)
    segment = row[first:stop]
    for i in range(len(segment)):  # Separate from the texel lookups, so that it vectorizes.
        segment[i] = np.uint32(v + i * dv) >> 16 & 0xF0 | np.uint32(u + i * du) >> 20 & 0x0F
    for i in range(len(segment)):
        segment[i] = tile[segment[i]]


@jit_inner_loop
def fill_side_span(
    row: Any,
    depths: Any,
    tile: Any,
    light: int,
    distances: tuple[float, float],
    normal_axis: tuple[float, LinearRamp, float, float],
    tangent_axis: tuple[float, LinearRamp, float, float],
) -> None:
    """Texture the box face that is visible along one axis, with a depth test against `depths`.

    `normal_axis` and `tangent_axis` each hold the eye coordinate, the ray component and the box's
    two bounds. `distances` holds the depths at which the rays reach the box's top and bottom.
    """
    eye, (start, step), low, high = normal_axis
    if low <= eye <= high:
        return
    gap, start, step = (low - eye, start, step) if eye < low else (eye - high, -start, -step)
    eye, (tangent_start, tangent_step), low, high = tangent_axis
    top, bottom = distances

    span = clip_span_to_range((0.0, len(row) - 1.0), (start, step), gap / bottom, gap / top)
    low, high = (low - eye) / gap, (high - eye) / gap
    span = clip_span_to_positive(span, tangent_start - low * start, tangent_step - low * step)
    span = clip_span_to_positive(span, high * start - tangent_start, high * step - tangent_step)
    if span[0] > span[1]:
        return
    rows_per_length = 16 / (bottom - top)
    for column in range(math.ceil(span[0]), math.floor(span[1]) + 1):
        depth = gap / (start + column * step)
        if depth < depths[np.uint64(column)]:
            depths[np.uint64(column)] = depth
            u = math.floor(16 * (eye + depth * (tangent_start + column * tangent_step)))
            v = int((depth - top) * rows_per_length)
            row[np.uint64(column)] = blend_colors(0, tile[np.uint64((v & 15) << 4 | u & 15)], light)


@jit_inner_loop
def apply_fog(row: Any, fog_color: int, weight: float) -> None:
    amount = int(256 * min(weight, 1.0))
    if amount > 0:
        for column in range(len(row)):
            row[column] = blend_colors(row[column], fog_color, amount)


@jit_inline
def write_frame(pixels: Any, brightness: float, frame: Any) -> None:
    """Unpack `pixels` (P,) into the bytes of `frame`: (P,) for grayscale or (3 P,) for RGB."""
    gain = np.uint16(128 * brightness + 0.5)
    if len(frame) == len(pixels):
        for i in range(len(pixels)):
            pixel = pixels[i]
            luma = 77 * (pixel & 255) + 150 * (pixel >> 8 & 255) + 29 * (pixel >> 16 & 255) + 128
            frame[i] = _apply_gain(np.uint16(luma) >> 8, gain)
    else:
        for i in range(len(pixels)):
            pixel = pixels[i]
            frame[3 * i] = _apply_gain(pixel & 255, gain)
            frame[3 * i + 1] = _apply_gain(pixel >> 8 & 255, gain)
            frame[3 * i + 2] = _apply_gain(pixel >> 16 & 255, gain)


@jit_inline
def _apply_gain(value: Any, gain: Any) -> Any:
    # 16 bits suffice, and let the compiler vectorize over 32 pixels.
    return min(np.uint16(np.uint16(value * gain) >> 7), np.uint16(255))


EYE_HEIGHT = 1.62
EYE_FORWARD_OFFSET = 0.05
"""Minecraft's camera is offset from the eye by this distance along the view direction."""
FIELD_OF_VIEW = 70.0


class Camera(NamedTuple):
    x: float
    y: float
    z: float
    facing_x: float
    facing_z: float
    sin_pitch: float
    cos_pitch: float
    pixel_width: float
    """The width of a pixel at depth 1."""
    size: int


class Rays(NamedTuple):
    """The rays through one row of pixels, scaled to depth 1."""

    x: LinearRamp
    y: float
    z: LinearRamp


@jit_inline
def make_camera(body: Any, bobbing: bool, size: int) -> Camera:
    pitch, right, up = body.pitch, 0.0, 0.0
    if bobbing:
        phase = -math.pi * body.stride
        right, up = -0.5 * math.sin(phase) * body.sway, abs(math.cos(phase)) * body.sway
        pitch -= 5 * abs(math.cos(phase - 0.2)) * body.sway
    sin_pitch, cos_pitch = math.sin(math.radians(pitch)), math.cos(math.radians(pitch))
    facing_x, facing_z = -math.sin(math.radians(body.yaw)), math.cos(math.radians(body.yaw))
    forward = EYE_FORWARD_OFFSET * cos_pitch - up * sin_pitch
    return Camera(
        body.x + forward * facing_x - right * facing_z,
        body.y + EYE_HEIGHT + EYE_FORWARD_OFFSET * sin_pitch + up * cos_pitch,
        body.z + forward * facing_z + right * facing_x,
        facing_x,
        facing_z,
        sin_pitch,
        cos_pitch,
        2 * math.tan(math.radians(FIELD_OF_VIEW * (1 + body.widening)) / 2) / size,
        size,
    )


@jit_inline
def compute_row_rays(camera: Camera, row_index: int) -> Rays:
    edge = (camera.size - 1) / 2 * camera.pixel_width
    upward = edge - row_index * camera.pixel_width
    forward = camera.cos_pitch - upward * camera.sin_pitch
    return Rays(
        (forward * camera.facing_x + edge * camera.facing_z, -camera.facing_z * camera.pixel_width),
        camera.sin_pitch + upward * camera.cos_pitch,
        (forward * camera.facing_z - edge * camera.facing_x, camera.facing_x * camera.pixel_width),
    )


@jit_inline
def compute_box_rows(camera: Camera, box: Any, top: float, bottom: float) -> tuple[int, int]:
    """Return the (start, stop) rows that can show `box`, between heights below the camera."""
    center = camera.facing_x * ((box.min_x + box.max_x) / 2 - camera.x)
    center += camera.facing_z * ((box.min_z + box.max_z) / 2 - camera.z)
    extent = abs(camera.facing_x) * (box.max_x - box.min_x)
    extent += abs(camera.facing_z) * (box.max_z - box.min_z)
    near, far = center - extent / 2, center + extent / 2
    first = min(_project_to_row(camera, far, top), _project_to_row(camera, far, bottom))
    last = max(_project_to_row(camera, near, top), _project_to_row(camera, near, bottom))
    return max(math.ceil(first), 0), min(math.floor(last) + 1, camera.size)


@jit_inline
def _project_to_row(camera: Camera, forward: float, height: float) -> float:
    """Return a point's row, clamped to -1 (above the image) and `size` (below it or behind)."""
    rise = height - camera.y
    depth = max(forward * camera.cos_pitch + rise * camera.sin_pitch, 1e-9)
    upward = (rise * camera.cos_pitch - forward * camera.sin_pitch) / depth
    return min(max((camera.size - 1) / 2 - upward / camera.pixel_width, -1.0), float(camera.size))


LIGHT_FACING_X, LIGHT_FACING_Z = round(0.6 * 256), round(0.8 * 256)
FOG_START = 0.75 * VIEW_DISTANCE
CLOUD_HEIGHT, CLOUD_TILE = 128.0, 12.0 * TILE_SIZE
HORIZONTAL_RAY_TOLERANCE = 1e-6
"""A ray whose y exceeds the negative of this value is drawn as sky."""

SCENE_DTYPE = np.dtype(
    [
        ("brightness", np.float64),
        ("bobbing", np.bool_),
        *[(surface, np.int64) for surface in TextureIndices._fields],
    ],
    align=True,
)
"""An episode's visual parameters. The field names are checkpoint keys."""


def render_frames(
    bodies: NDArray[np.void],
    scenes: NDArray[np.void],
    lanes: NDArray[np.void],
    atlas: NDArray[np.uint32],
    view: View,
    env_indices: Indices,
) -> NDArray[np.uint8]:
    """Render the first-person views of `env_indices`, as (len(env_indices), H, W, C)."""
    size, _, channels = get_frame_shape(view)
    frames = np.empty((len(env_indices), size * size * channels), dtype=np.uint8)
    pixels, depths = np.empty((size, size), np.uint32), np.empty((size, size), np.float32)
    _render_batch(bodies, scenes, lanes, atlas, env_indices, pixels, depths, frames)
    return frames.reshape(len(env_indices), size, size, channels)


@jit_inline
def _select_mipmap_level(camera: Camera, rays: Rays, distance: float) -> int:
    """Select the level for a surface at depth `distance`, by the texels that a pixel covers."""
    texels = TILE_SIZE * distance * camera.pixel_width / abs(rays.y)
    return (texels >= 2) + (texels >= 4) + (texels >= 8) + (texels >= 16)


@jit_inline
def _compute_texture_coordinates(
    camera: Camera, rays: Rays, distance: float, tile_width: float
) -> tuple[LinearRamp, LinearRamp]:
    """Return the x and z of `rays` at depth `distance`, in units of `tile_width` blocks."""
    return (
        ((camera.x + distance * rays.x[0]) / tile_width, distance * rays.x[1] / tile_width),
        ((camera.z + distance * rays.z[0]) / tile_width, distance * rays.z[1] / tile_width),
    )


@jit_inner_loop
def _draw_background(camera: Camera, sky: Any, ground: Any, pixels: Any) -> None:
    fog_color = blend_colors(sky[MIPMAP_LEVELS - 1, 0], 0xFFFFFF, 80)
    for row_index in range(camera.size):
        row, rays = pixels[row_index], compute_row_rays(camera, row_index)
        if rays.y > -HORIZONTAL_RAY_TOLERANCE:
            distance = (CLOUD_HEIGHT - camera.y) / max(rays.y, HORIZONTAL_RAY_TOLERANCE)
            tile, width, fog = sky[0], CLOUD_TILE, 1.25 - 2.5 * rays.y
        else:
            distance = (GROUND_TOP - camera.y) / rays.y
            tile, width = ground[_select_mipmap_level(camera, rays, distance)], 1.0
            fog = (distance - FOG_START) / (VIEW_DISTANCE - FOG_START)
        x, z = _compute_texture_coordinates(camera, rays, distance, width)
        fill_horizontal_span(row, (0.0, camera.size - 1.0), tile, x, z)
        apply_fog(row, fog_color, fog)


@jit_inner_loop
def _draw_box(camera: Camera, box: Any, tiles: Any, pixels: Any, depths: Any, top: bool) -> None:
    """Draw the top face if `top`, otherwise the side faces."""
    first, stop = compute_box_rows(camera, box, LANE_TOP, LANE_TOP if top else LANE_TOP - 1)
    for row_index in range(first, stop):
        row, rays = pixels[row_index], compute_row_rays(camera, row_index)
        distance = (LANE_TOP - camera.y) / rays.y
        if not 0 < distance < VIEW_DISTANCE:
            continue
        tile = tiles[_select_mipmap_level(camera, rays, distance)]
        if top:
            x, z = _compute_texture_coordinates(camera, rays, distance, 1.0)
            span = clip_span_to_range((0.0, camera.size - 1.0), x, box.min_x, box.max_x)
            fill_horizontal_span(row, clip_span_to_range(span, z, box.min_z, box.max_z), tile, x, z)
        else:
            distances = distance, distance - 1 / rays.y
            on_x = camera.x, rays.x, box.min_x, box.max_x
            on_z = camera.z, rays.z, box.min_z, box.max_z
            fill_side_span(row, depths[row_index], tile, LIGHT_FACING_X, distances, on_x, on_z)
            fill_side_span(row, depths[row_index], tile, LIGHT_FACING_Z, distances, on_z, on_x)


@jit_inner_loop
def _draw_lane(
    camera: Camera, lane: Any, lane_tiles: Any, goal: Any, pixels: Any, depths: Any
) -> None:
    for row_index in range(camera.size):
        for column in range(camera.size):
            depths[row_index, column] = math.inf
    for top in (False, True):  # From above, top faces occlude all side faces.
        for index in range(len(lane)):
            box = lane[index]
            _draw_box(camera, box, goal if box.goal else lane_tiles, pixels, depths, top)
            if box.goal:
                break


@jit_kernel(
    make_array_type(BODY_DTYPE), make_array_type(SCENE_DTYPE), make_array_type(BOX_DTYPE, 2),
    make_array_type(np.uint32, 3), make_array_type(np.int64),
    make_array_type(np.uint32, 2), make_array_type(np.float32, 2), make_array_type(np.uint8, 2),
)  # fmt: skip
def _render_batch(
    bodies: Any, scenes: Any, lanes: Any, atlas: Any, env_indices: Any,
    pixels: Any, depths: Any, frames: Any,
) -> None:  # fmt: skip
    for i in range(len(env_indices)):
        scene, lane = scenes[env_indices[i]], lanes[env_indices[i]]
        camera = make_camera(bodies[env_indices[i]], scene.bobbing, len(pixels))
        _draw_background(camera, atlas[scene.sky], atlas[scene.ground], pixels)
        _draw_lane(camera, lane, atlas[scene.lane], atlas[scene.goal], pixels, depths)
        write_frame(pixels.reshape(-1), scene.brightness, frames[i])
