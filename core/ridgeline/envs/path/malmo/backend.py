"""The path task in Minecraft: mission XML, real-time stepping and error recovery."""

import contextlib
import logging
import math
import random
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from lxml import etree
from lxml.builder import ElementMaker
from numpy.typing import NDArray

from ridgeline.common.course import Bounds, Course
from ridgeline.common.images import ImageArray, preprocess_image
from ridgeline.envs.base import EnvUnavailableError, Indices, Outcome, View, notify_waiting
from ridgeline.envs.path.malmo.client import SEE_LOG_HINT, MalmoClient, MalmoError, Pose, Reply
from ridgeline.envs.path.physics import (
    FRAME_SIZE,
    LANE_TOP,
    TICK_SECONDS,
    TICKS_PER_STEP,
    TURN_DEGREES_PER_SECOND,
    VIEW_DISTANCE,
    get_frame_shape,
)
from ridgeline.envs.path.task import PathEnvs
from ridgeline.settings.environments import PathSettings

log = logging.getLogger(__name__)

NAMESPACE = "http://ProjectMalmo.microsoft.com"
FLAT_WORLD = "3;7,2*3,2;1;"
"""Bedrock, two layers of dirt and one of grass, in the plains."""
NOON = 6000
MISSION_TIME_LIMIT_MS = 24 * 3600 * 1000
"""Only ends an abandoned mission. An episode's time limit is counted in steps."""

_E = ElementMaker(namespace=NAMESPACE, nsmap={None: NAMESPACE})


def build_mission_xml(course: Course, pitch: float) -> str:
    """`pitch` is negative to look down. Malmo's schema fixes the order of the elements."""
    mission = _E.Mission(
        _E.About(_E.Summary(f"ridgeline {course.text}")),
        _E.ServerSection(
            _E.ServerInitialConditions(
                _E.Time(_E.StartTime(str(NOON)), _E.AllowPassageOfTime("false")),
                _E.Weather("clear"),
                _E.AllowSpawning("false"),
            ),
            _E.ServerHandlers(
                _E.FlatWorldGenerator(generatorString=FLAT_WORLD),
                _make_drawing_decorator(course),
                _E.ServerQuitFromTimeUp(timeLimitMs=str(MISSION_TIME_LIMIT_MS)),
                _E.ServerQuitWhenAnyAgentFinishes(),
            ),
        ),
        _E.AgentSection(
            _E.Name("walker"),  # A different name would make Minecraft reload the world.
            _E.AgentStart(
                _E.Placement(
                    _format_attributes(x=course.start.x + 0.5, y=LANE_TOP, z=course.start.z + 0.5),
                    yaw="0",
                    pitch=f"{0.0 - pitch:.3f}",  # Minecraft's is positive to look down.
                )
            ),
            _E.AgentHandlers(
                _E.ObservationFromFullStats(),
                _E.VideoProducer(
                    _E.Width(str(FRAME_SIZE)), _E.Height(str(FRAME_SIZE)), want_depth="false"
                ),
                _E.ContinuousMovementCommands(turnSpeedDegs=str(TURN_DEGREES_PER_SECOND)),
            ),
            mode="Adventure",  # This mode draws no outline on the targeted block.
        ),
    )
    return str(etree.tostring(mission, encoding="unicode"))


def _make_drawing_decorator(course: Course) -> Any:
    # The world persists between missions, so first erase earlier lanes within the view distance.
    min_x, min_z, max_x, max_z = course.bounds
    margin = VIEW_DISTANCE
    visible_bounds = Bounds(min_x - margin, min_z - margin, max_x + margin, max_z + margin)
    return _E.DrawingDecorator(
        _make_cuboid("air", visible_bounds),
        *(_make_cuboid("stone", Bounds.from_blocks(*segment)) for segment in course.segments),
        _E.DrawBlock(
            _format_attributes(x=course.goal.x, y=LANE_TOP - 1, z=course.goal.z), type="gold_block"
        ),
    )


def _make_cuboid(material: str, bounds: Bounds) -> Any:
    x1, z1, x2, z2 = bounds
    y = LANE_TOP - 1
    return _E.DrawCuboid(_format_attributes(x1=x1, y1=y, z1=z1, x2=x2, y2=y, z2=z2), type=material)


def _format_attributes(**numbers: float) -> dict[str, str]:
    return {name: str(number) for name, number in numbers.items()}


STEP_SECONDS = TICK_SECONDS * TICKS_PER_STEP
INFERENCE_BUDGET_SECONDS = 0.015
"""Inference time allowed within a step. A later action restarts the step's period."""
ACTION_TIMEOUT_SECONDS = 0.1
"""If the next action takes longer than this, `STOP_COMMANDS` are sent."""
CLOSE_TIMEOUT_SECONDS = 2.0

STOP_COMMANDS = "move 0\nturn 0\npitch 0"


class MalmoObservation(NamedTuple):
    frame: ImageArray
    pose: Pose


class MalmoSession:
    """Runs missions on one connection. After a `MalmoError`, `disconnect` and create another."""

    def __init__(self, address: str, settings: PathSettings) -> None:
        self._address, self._settings = address, settings
        self._client = MalmoClient(address, settings.reply_seconds)
        self._stop_timer: threading.Timer | None = None
        self._stop_error: MalmoError | None = None
        self._observation_time = 0.0
        self._frame_latency = 0.0
        """Seconds that the last observation waited for its frame."""

    def start_mission(self, course: Course, deadline: float) -> MalmoObservation:
        """Start a mission, and wait until the agent is at the start position."""
        self._cancel_stop_timer()
        client = self._client
        for _ in self._poll_with_backoff(deadline, "has not ended the last mission"):
            if client.quit_mission():
                break
        client.prepare_mission(build_mission_xml(course, self._settings.pitch))
        busy_fix = "Stop any other client that is using it. If there is none, see Minecraft's log."
        for _ in self._poll_with_backoff(deadline, "is busy, or refuses the mission", busy_fix):
            if client.request_mission():
                break
        start = (course.start.x + 0.5, LANE_TOP, course.start.z + 0.5)
        for _ in self._poll_with_backoff(deadline, "has not reported the start position"):
            pose = self._require_running(client.send_commands(STOP_COMMANDS, with_pose=True)).pose
            if pose and math.dist((pose.x, pose.y, pose.z), start) < 0.1:
                break
        observation = self._read_observation(STOP_COMMANDS)
        # Observing midway between frames keeps the interval between observed frames constant.
        self._observation_time = time.monotonic() - self._frame_latency / 2
        return observation

    def step(self, move: float, turn: float, look: float) -> MalmoObservation:
        """Apply the controls for one step, and return the resulting observation."""
        self._cancel_stop_timer()
        commands = f"move {move:g}\nturn {turn:g}\npitch {0.0 - look:g}"  # positive is down
        self._send_commands(commands)
        send_time = time.monotonic()
        latency = send_time - self._observation_time
        on_time = latency <= self._frame_latency + INFERENCE_BUDGET_SECONDS
        self._observation_time = (self._observation_time if on_time else send_time) + STEP_SECONDS
        time.sleep(max(self._observation_time - time.monotonic(), 0))
        observation = self._read_observation(commands)
        if commands != STOP_COMMANDS:
            self._stop_timer = threading.Timer(ACTION_TIMEOUT_SECONDS, self._stop_movement)
            self._stop_timer.daemon = True
            self._stop_timer.start()
        return observation

    def close(self) -> None:
        """Stop movement, end the mission and disconnect, with short timeouts."""
        connection = self._client.connection
        connection.reply_timeout = min(connection.reply_timeout, CLOSE_TIMEOUT_SECONDS)
        with contextlib.suppress(MalmoError), contextlib.closing(self._client):
            self._cancel_stop_timer()
            if not self._client.done:
                self._client.send_commands(STOP_COMMANDS, with_pose=False)
            deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
            while not self._client.quit_mission() and time.monotonic() < deadline:
                time.sleep(TICK_SECONDS)

    def disconnect(self) -> None:
        self._client.close()

    def _read_observation(self, commands: str) -> MalmoObservation:
        # A pose request must carry commands. Repeating the current ones has no effect.
        stop_time = time.monotonic() + ACTION_TIMEOUT_SECONDS
        for _ in self._poll_until_timeout("has stopped reporting the agent's position"):
            current_commands = commands if time.monotonic() < stop_time else STOP_COMMANDS
            reply = self._client.send_commands(current_commands, with_pose=True)
            if pose := self._require_running(reply).pose:
                break
        # That request consumed a frame, and the server accepts the next action only once it has
        # another. Wait for that frame here, so that the agent observes it.
        request_time = time.monotonic()
        for _ in self._poll_until_timeout("has stopped sending frames"):
            if (frame := self._require_running(self._client.peek_frame()).frame) is not None:
                break
        self._frame_latency = min(time.monotonic() - request_time, TICK_SECONDS)
        assert pose and frame is not None
        return MalmoObservation(frame, pose)

    def _send_commands(self, commands: str) -> None:
        for _ in self._poll_until_timeout("has stopped sending frames"):
            reply = self._client.send_commands(commands, with_pose=False)
            if self._require_running(reply).command_accepted:
                return

    def _stop_movement(self) -> None:
        try:
            self._send_commands(STOP_COMMANDS)
        except MalmoError as error:
            self._stop_error = error
            self.disconnect()

    def _cancel_stop_timer(self) -> None:
        """Cancel and join the timer thread, so that only this thread uses the connection."""
        if self._stop_timer:
            self._stop_timer.cancel()
            self._stop_timer.join()
        if self._stop_error:
            raise self._stop_error

    def _require_running(self, reply: Reply) -> Reply:
        if reply.done:
            fix = "Check that no other program or run is using it, and see Minecraft's log."
            raise MalmoError(self._address, "ended the mission early", fix)
        return reply

    def _poll_until_timeout(self, cause: str) -> Iterator[None]:
        """Yield every 2 ms, and raise `MalmoError` with `cause` after `env.reply_seconds`."""
        deadline = time.monotonic() + self._settings.reply_seconds
        while time.monotonic() < deadline:
            yield
            time.sleep(0.002)
        raise MalmoError(self._address, cause)

    def _poll_with_backoff(
        self, deadline: float, cause: str, fix: str = SEE_LOG_HINT
    ) -> Iterator[None]:
        """Yield at growing intervals until `deadline`. A wait callback can interrupt the wait."""
        start_time = time.monotonic()
        yield
        while (now := time.monotonic()) < deadline:
            if now - start_time > 2:
                notify_waiting(f"Waiting: Minecraft at {self._address} {cause}.")
            time.sleep(min(max((now - start_time) / 5, TICK_SECONDS), 1.0))
            yield
        raise MalmoError(self._address, cause, fix)


FIRST_CONNECTION_TIMEOUT_SECONDS = 3.0
"""Shorter than `env.restart_seconds`: a server that never responded is probably not running."""
RETRY_SECONDS = 0.5
MAX_CONSECUTIVE_TRUNCATIONS = 10

_connected_addresses: set[str] = set()
"""Addresses that this process has connected to, in training or evaluation."""


class MalmoEnvs(PathEnvs):
    """A `MalmoError` during a step truncates the episode, which is not recorded."""

    def __init__(self, settings: PathSettings, seed: int, address: str, training: bool) -> None:
        super().__init__(settings, 1, training)
        self._address = address
        self._rng = random.Random(seed)
        self._frame = np.zeros(get_frame_shape(View()), dtype=np.uint8)
        self._session: MalmoSession | None = None
        self._truncation_errors: list[MalmoError] = []

    def reset(self, env_indices: Indices) -> None:
        if not len(env_indices):
            return
        if len(self._truncation_errors) >= MAX_CONSECUTIVE_TRUNCATIONS:
            raise EnvUnavailableError(
                f"{MAX_CONSECUTIVE_TRUNCATIONS} consecutive episodes were truncated by errors. "
                f"{self._truncation_errors[-1]}"
            )
        self.task.reset(env_indices)
        self.task.sample_course(0, self._rng)
        self._store_observation(self._start_mission())

    def step(self, actions: Indices, env_indices: Indices) -> Outcome:
        assert self._session, "Call reset before step."
        try:
            self._store_observation(self._session.step(*self.action_set.controls[actions[0]]))
        except MalmoError as error:
            log.warning("An episode was dropped. %s", error)
            self._disconnect()
            self._truncation_errors.append(error)
            return Outcome(np.zeros(1, np.float32), np.array([False]), np.array([True]), {})
        outcome = self.task.compute_outcome(self.bodies, env_indices)
        if outcome.episodes:
            self._truncation_errors.clear()
        return outcome

    def observe(self, view: View, env_indices: Indices) -> NDArray[np.uint8]:
        return preprocess_image(self._frame, view.size, view.grey)[None][env_indices]

    def close(self) -> None:
        if self._session:
            self._session.close()
            self._session = None

    def _start_mission(self) -> MalmoObservation:
        """Start a mission, reconnecting for up to `env.restart_seconds`."""
        start_time, restart_timeout = time.monotonic(), self.settings.restart_seconds
        logged = False
        while True:
            try:
                self._session = self._session or MalmoSession(self._address, self.settings)
                _connected_addresses.add(self._address)
                return self._session.start_mission(
                    self.task.courses[0], start_time + restart_timeout
                )
            except MalmoError as error:
                self._disconnect()
                timeout = restart_timeout
                if self._address not in _connected_addresses:
                    timeout = min(timeout, FIRST_CONNECTION_TIMEOUT_SECONDS)
                if error.permanent or time.monotonic() - start_time >= timeout:
                    raise EnvUnavailableError(str(error)) from None
                if not logged:  # Only the log shows which server a secondary worker waits for.
                    log.warning("Waiting: %s", error)
                    logged = True
                notify_waiting(f"Waiting: {error}")
                time.sleep(RETRY_SECONDS)

    def _store_observation(self, observation: MalmoObservation) -> None:
        self._frame, pose = observation
        self.bodies[["x", "y", "z", "yaw"]] = pose.x, pose.y, pose.z, pose.yaw
        self.bodies["pitch"] = 0.0 - pose.pitch

    def _disconnect(self) -> None:
        if self._session:
            self._session.disconnect()
            self._session = None
