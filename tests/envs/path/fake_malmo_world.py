"""The world of `FakeMalmoServer`, built from mission XML and driven by a clock.

`advance_to_now` simulates the ticks and frames since its last call, so requests cannot change their
timing. Physics and rendering are the simulator's: this tests the protocol, not fidelity.
"""

import itertools
import json
import math

import numpy as np
from lxml import etree

from envs.path.scripted_policy import FIRST_ENV
from ridgeline.envs.base import View
from ridgeline.envs.path.physics import (
    BOX_DTYPE,
    LANE_TOP,
    TICK_SECONDS,
    make_initial_bodies,
    simulate_ticks,
)
from ridgeline.envs.path.rendering import SCENE_DTYPE, render_frames
from ridgeline.envs.path.textures import build_texture_atlas, sample_texture_indices

LOADING_TICKS = 6
ENDING_TICKS = 2
COOLDOWN_TICKS = 3
"""Ticks for which the server stays busy after a mission."""

NAMESPACES = {None: "http://ProjectMalmo.microsoft.com"}
ELEMENT_ORDER = {
    ".": ["About", "ServerSection", "AgentSection"],
    "AgentSection": ["Name", "AgentStart", "AgentHandlers"],
}
COMMAND_NAMES = ("move", "turn", "pitch")


class Mission:
    """A parsed `MissionInit`. Raises if Malmo would reject the XML."""

    def __init__(self, xml):
        init = etree.fromstring(xml)
        mission = init.find("Mission", NAMESPACES)
        for path, names in ELEMENT_ORDER.items():
            if [etree.QName(child).localname for child in mission.find(path, NAMESPACES)] != names:
                raise ValueError(f"The children of {path} must be {names}.")

        def find_element(name):
            return mission.find(f".//{name}", NAMESPACES)

        self.generator = find_element("FlatWorldGenerator").attrib["generatorString"]
        self.drawing = [
            (shape.attrib["type"], _parse_extent(shape))
            for shape in find_element("DrawingDecorator")
        ]
        self.start = {name: float(value) for name, value in find_element("Placement").items()}
        self.frame_size = int(find_element("Width").text)
        self.turn_speed = float(
            find_element("ContinuousMovementCommands").get("turnSpeedDegs", 180)
        )
        self.reports_pose = find_element("ObservationFromFullStats") is not None
        self.max_ticks = (
            float(find_element("ServerQuitFromTimeUp").attrib["timeLimitMs"]) / 1000 / TICK_SECONDS
        )


def _parse_extent(shape):
    """The ranges of x, y and z that a `DrawBlock` or a `DrawCuboid` fills."""
    ends = [[int(shape.get(axis) or shape.attrib[axis + n]) for n in "12"] for axis in "xyz"]
    return [range(min(pair), max(pair) + 1) for pair in ends]


class FakeMalmoWorld:
    def __init__(self, clock, frames_per_second):
        self.clock, self.start_time, self.frame_seconds = (
            clock,
            clock.monotonic(),
            1 / frames_per_second,
        )
        self.ticks = self.frames = 0
        self.event_count = 0
        """Counts frames, infos and mission ends, each of which wakes a blocked request."""
        self.blocks, self.generator = {}, None
        self.mission, self.token = None, None
        self.missions_started, self.idle_tick = 0, 0
        self.bodies, self.controls = make_initial_bodies(1), dict.fromkeys(COMMAND_NAMES, 0.0)
        self._clear_state()

    def request_mission(self, xml, token):
        """As in Malmo, even a rejected request clears the state and ends the running mission."""
        if token == self.token:
            return True
        self._clear_state()
        try:
            mission = Mission(xml)
        except (etree.XMLSyntaxError, AttributeError, KeyError, TypeError, ValueError):
            return False
        if self.mission or self.ticks < self.idle_tick:
            self.quitting = True
            return False
        self.mission, self.token, self.mission_ticks, self.ending_ticks = (
            mission,
            token,
            -LOADING_TICKS,
            0,
        )
        self.missions_started += 1
        self._build_world(mission)
        return True

    def advance_to_now(self):
        now = self.clock.monotonic()
        while min(self._next_tick, self._next_frame) <= now:
            if self._next_tick <= self._next_frame:
                self._simulate_tick()
            else:
                self.frames += 1
                if self._running:
                    self._frame_bodies = self.bodies.copy()
                    self.event_count += 1

    def get_seconds_to_next_event(self):
        return max(min(self._next_tick, self._next_frame) - self.clock.monotonic(), 0) + 1e-6

    @property
    def has_frame(self):
        return self._frame_bodies is not None

    def read_frame(self, *, consume):
        """Render the latest frame on demand, bottom row first."""
        if not self.has_frame:
            return b""
        view = View(self.frame_size)
        image = render_frames(
            self._frame_bodies, self.scenes, self.lanes, build_texture_atlas(False), view, FIRST_ENV
        )[0]
        if consume:
            self._frame_bodies = None
        return image[::-1].tobytes()

    @property
    def _running(self):
        return self.mission is not None and self.mission_ticks >= 0

    @property
    def _next_tick(self):
        return self.start_time + (self.ticks + 1) * TICK_SECONDS

    @property
    def _next_frame(self):
        return self.start_time + (self.frames + 1.2) * self.frame_seconds

    def _clear_state(self):
        self._frame_bodies, self.info, self.queue = None, b"", []
        self.done = self.quitting = False

    def _build_world(self, mission):
        # Blocks persist between missions unless the generator string changes.
        if mission.generator != self.generator:
            self.blocks, self.generator = {}, mission.generator
        for material, ranges in mission.drawing:
            if material == "air":
                for position in list(self.blocks):
                    if all(
                        coordinate in span
                        for coordinate, span in zip(position, ranges, strict=True)
                    ):
                        del self.blocks[position]
            else:
                self.blocks.update(dict.fromkeys(itertools.product(*ranges), material))
        boxes = [
            (x, z, x + 1, z + 1, 0, 0, material == "gold_block")
            for (x, y, z), material in self.blocks.items()
            if y == LANE_TOP - 1
        ]
        self.lanes = np.array([sorted(boxes, key=lambda box: box[-1])], dtype=BOX_DTYPE)
        self.frame_size = mission.frame_size
        self.scenes = np.array(
            [(1.0, False, *sample_texture_indices("classic", None))], dtype=SCENE_DTYPE
        )
        # A mission's first info still holds the previous mission's final pose.
        self._pending_info = self._encode_pose()
        self.bodies = make_initial_bodies(1, -mission.start["pitch"])
        self.controls = dict.fromkeys(COMMAND_NAMES, 0.0)
        for name in ("x", "y", "z", "yaw"):
            self.bodies[name] = mission.start[name]

    def _simulate_tick(self):
        self.ticks += 1
        if not self.mission:
            return
        self.mission_ticks += 1
        if not self._running:
            return
        self.event_count += 1
        move, turn, down = self.controls.values()
        rate = self.mission.turn_speed / 180
        simulate_ticks(
            self.bodies, self.lanes, FIRST_ENV, np.array([[move, turn * rate, -down * rate]]), 1
        )
        if self.mission.reports_pose:
            self.info, self._pending_info = self._pending_info, self._encode_pose()
        while self.queue:
            name, value = self.queue.pop(0).split()
            self.controls[name] = float(value)
        self.ending_ticks += self.quitting or self.mission_ticks >= self.mission.max_ticks
        if self.ending_ticks >= ENDING_TICKS:
            self.mission = self.token = None
            self.done, self.quitting, self.idle_tick = True, False, self.ticks + COOLDOWN_TICKS

    def _encode_pose(self):
        x, y, z, yaw, up = self.bodies[["x", "y", "z", "yaw", "pitch"]].item()
        pitch, yaw = -up, math.remainder(yaw, 360)
        report = {"XPos": x, "YPos": y, "ZPos": z, "Yaw": yaw, "Pitch": pitch}
        return json.dumps(report | {"TotalTime": self.ticks}).encode()
