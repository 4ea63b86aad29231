"""The Watch page: playback of a run's latest checkpoint, with optional activation steering."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import msgspec
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.message import Message

from ridgeline.common.course import parse_course
from ridgeline.common.playback_messages import (
    ActionProbability,
    PlaybackFrame,
    PlaybackRequest,
    RgbImage,
    Steering,
    SteeringEffect,
)
from ridgeline.common.subprocess_rpc import SubprocessCall
from ridgeline.errors import RidgelineError
from ridgeline.results.falls import FallStatistics
from ridgeline.runs.code_snapshot import get_process_options
from ridgeline.runs.run import Run
from ridgeline.settings.schema import get_agent_settings_type
from ridgeline_console.rendering.fall_map import AgentMarker, FallMap
from ridgeline_console.rendering.runs import render_progress_bar
from ridgeline_console.rendering.segments import (
    HalfBlockImage,
    Line,
    center_lines,
    join_horizontally,
    make_line,
)
from ridgeline_console.rendering.text import format_count, format_number, pad_text, sanitize_text
from ridgeline_console.tui.bindings import bind_key, step_value
from ridgeline_console.tui.pages.base import Page, create_row
from ridgeline_console.tui.render_thread import PaneContent, RenderContext
from ridgeline_console.tui.widgets.pane import AsyncPane

_SPEEDS = (0.25, 0.5, 1, 2, 4, 8)
_FRAME_SECONDS = 0.1
"""The duration of one step on the path. Speeds above 1 skip steps to keep this frame rate."""
_FINAL_FRAME_SECONDS = 0.8
"""The display time of the last frame of an episode, at speed 1."""
_MAGNITUDES = (1, 2, 5, 10, 20, 50, 100, 200)
_STEERING_STRENGTHS = (*(-magnitude for magnitude in reversed(_MAGNITUDES)), 0, *_MAGNITUDES)
"""In standard deviations, up to the default limit of the training noise."""
_MAX_IMAGE_WIDTH = 96
"""In pixels. A wider image costs bandwidth and exceeds the resolution of the observation."""
_MIN_MAP_HEIGHT = 7


class PlaybackController:
    """Requests frames from the playback subprocess at the selected speed.

    The subprocess advances only on request, so steering applies to the displayed observation.
    """

    def __init__(
        self, run: Run, on_update: Callable[[], object], steering: Steering | None
    ) -> None:
        """The thread of `run_playback` calls `on_update` whenever `latest` changes."""
        self.latest: PlaybackFrame | str = "Starting…"
        """A frame or a status message."""
        self.speed: float = 1
        self.is_paused = False
        self.steering = steering
        self._subprocess = SubprocessCall(
            "ridgeline.inference.playback_server:serve_playback",
            get_process_options(run),
            run=str(run.directory.path),
        )
        self._on_update = on_update
        self._condition = threading.Condition()
        self._pending_step_count = 0
        self._is_closed = False

    def toggle_pause(self) -> None:
        with self._update_state():
            self.is_paused, self._pending_step_count = not self.is_paused, 0

    def request_step(self) -> None:
        """Pause, or advance by one step if already paused."""
        with self._update_state():
            self._pending_step_count += self.is_paused
            self.is_paused = True

    def set_steering(self, steering: Steering | None) -> None:
        with self._update_state():
            self.steering = steering

    def close(self) -> None:
        with self._update_state():
            self._is_closed = True
        self._subprocess.process.kill()  # it has no state to save

    def run_playback(self) -> None:
        """Block until the subprocess exits."""
        with self._subprocess:
            try:
                self._exchange_messages()
            except RidgelineError as error:
                self._publish_update(str(error))

    @contextlib.contextmanager
    def _update_state(self) -> Iterator[None]:
        with self._condition:
            yield
            self._condition.notify()

    def _exchange_messages(self) -> None:
        request, request_time = PlaybackRequest(), time.monotonic()
        for message in self._subprocess:
            if isinstance(message, str):
                self._publish_update(message)
                continue
            self._publish_update(frame := msgspec.convert(message, PlaybackFrame))
            delay = _FRAME_SECONDS / min(self.speed, 1)
            if frame.outcome:
                delay = _FINAL_FRAME_SECONDS / self.speed
            request = self._wait_for_request(request.steering, request_time + delay)
            request_time = time.monotonic()
            with contextlib.suppress(OSError):  # the subprocess exited; the next read reports it
                self._subprocess.send(request)

    def _wait_for_request(
        self, displayed_steering: Steering | None, deadline: float
    ) -> PlaybackRequest:
        with self._condition:
            while not self._is_closed:
                if self._pending_step_count:
                    self._pending_step_count -= 1
                    return PlaybackRequest(1, self.steering)
                if self.is_paused and self.steering != displayed_steering:
                    break
                if not self.is_paused and time.monotonic() >= deadline:
                    return PlaybackRequest(max(int(self.speed), 1), self.steering)
                self._condition.wait(None if self.is_paused else deadline - time.monotonic())
            return PlaybackRequest(0, self.steering)

    def _publish_update(self, latest: PlaybackFrame | str) -> None:
        self.latest = latest
        if not self._is_closed:
            self._on_update()


class WatchPage(Page):
    TAB = "watch"
    BINDINGS: ClassVar[list[BindingType]] = [
        bind_key("space", "toggle_pause", "halt/play", "Halt or continue playback", show=True),
        bind_key(
            "p", "cycle_component(1)", "steer", "Steer along the next principal component", True
        ),
        bind_key("P", "cycle_component(-1)", "steer", "Steer along the previous component"),
        bind_key(
            "greater_than_sign,full_stop", "change_strength(1)", "strength", "Steer more", "<>"
        ),
        bind_key(
            "less_than_sign,comma", "change_strength(-1)", "strength", "Steer less, or negatively"
        ),
        bind_key("0", "clear_steering", "clear", "Stop steering", show=True),
        bind_key("right,l", "request_step", "step", "Halt, then advance one step", show=True),
        bind_key("plus,equals_sign", "change_speed(1)", "speed", "Play faster", show="+-"),
        bind_key("minus", "change_speed(-1)", "speed", "Play slower"),
        bind_key("down,j,right_square_bracket", "cycle_run(1)", "run", "Next run", show="↑↓"),
        bind_key("up,k,left_square_bracket", "cycle_run(-1)", "run", "Previous run"),
        bind_key("r", "cycle_run(0)", "restart", "Restart playback", show=True),
    ]

    class Updated(Message):
        def can_replace(self, message: Message) -> bool:
            return isinstance(message, type(self))

    def __init__(self) -> None:
        super().__init__()
        self._controller: PlaybackController | None = None
        self._title, self._supports_steering = "", False
        self._displayed: PlaybackFrame | str = ""
        """Older than the controller's `latest` while frames are dropped for a slow terminal."""
        self._observation_pane, self._agent_pane = AsyncPane("observation"), AsyncPane("agent")

    @property
    def controller(self) -> PlaybackController:
        assert self._controller  # without a controller, `check_action` disables every action
        return self._controller

    def compose(self) -> ComposeResult:
        yield create_row(self._observation_pane, self._agent_pane)

    def activate(self, steering: Steering | None = None) -> None:
        if not (run := self.run_list.cursor_run):
            self._displayed = "There is no run to watch. Press n to launch one."
            return
        self._title = self.run_list.format_title(run)
        self._supports_steering = get_agent_settings_type(run.flat).supports_steering
        try:
            playback = PlaybackController(run, lambda: self.post_message(self.Updated()), steering)
        except RidgelineError as error:  # the run's code snapshot is missing or untrusted
            self._displayed = str(error)
            return
        self._controller, self._displayed = playback, playback.latest
        self.run_worker(playback.run_playback, name="playback", thread=True)

    def deactivate(self) -> None:
        if self._controller:
            self._controller.close()
        self._controller = None

    def on_unmount(self) -> None:
        self.deactivate()

    def on_watch_page_updated(self) -> None:
        if not (controller := self._controller):
            return
        driver = self.console_app.terminal_driver
        is_playing = isinstance(controller.latest, PlaybackFrame) and not controller.is_paused
        if not (is_playing and driver) or driver.try_reserve_frame():
            self._displayed = controller.latest
            self.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if not self._controller:
            return False
        if action in ("change_strength", "clear_steering"):
            return self._controller.steering is not None
        return self._supports_steering or action != "cycle_component"

    def redraw(self) -> None:
        frame, status = self._displayed, ""
        if controller := self._controller:
            status = "halted" if controller.is_paused else f"{controller.speed:g}×"
        self.set_class(bool(controller and controller.steering), "-steering")
        self._observation_pane.request_render(_render_observation, (), frame, self._title, status)
        self._agent_pane.request_render(_render_agent_state, (), frame)

    def action_toggle_pause(self) -> None:
        self.controller.toggle_pause()
        self.redraw()

    def action_request_step(self) -> None:
        self.controller.request_step()
        self.redraw()

    def action_change_speed(self, offset: int) -> None:
        self.controller.speed = step_value(_SPEEDS, self.controller.speed, offset)
        self.redraw()

    def action_cycle_run(self, offset: int) -> None:
        steering = None if offset else self.controller.steering  # components are specific to a run
        self.deactivate()
        self.run_list.cycle_run(offset)
        self.activate(steering)
        self.redraw_screen()

    def action_cycle_component(self, offset: int) -> None:
        current = self.controller.steering
        self._set_steering(
            Steering(current.component + offset, current.strength) if current else Steering()
        )

    def action_change_strength(self, offset: int) -> None:
        if current := self.controller.steering:
            strength = step_value(_STEERING_STRENGTHS, current.strength, offset)
            self._set_steering(Steering(current.component, strength))

    def action_clear_steering(self) -> None:
        self._set_steering(None)

    def _set_steering(self, steering: Steering | None) -> None:
        self.controller.set_steering(steering)
        self.redraw_screen()


def _render_observation(
    context: RenderContext, _: Sequence[Run], frame: PlaybackFrame | str, title: str, status: str
) -> PaneContent:
    """The observation and, for a world model, its open-loop prediction."""
    if isinstance(frame, str):
        return context.render_placeholder(sanitize_text(frame), title)
    muted, observation, height = context.palette.muted, frame.image, context.height
    if not observation:
        rows = [
            make_line((f"{i:>3} ", muted), f"{value:>10.3f}")
            for i, value in enumerate(frame.vector)
        ]
        lines = [make_line(("observation", muted)), *rows]
    elif not frame.imagined_image:
        lines = _render_image(context, observation, observation, context.width, height)
    else:
        width = min(context.width // 2, _MAX_IMAGE_WIDTH + 2)
        images = {
            "reality": observation,
            f"imagination +{frame.imagined_steps:<2}": frame.imagined_image,
        }
        columns = (
            center_lines([make_line((label, muted))], width)
            + center_lines(_render_image(context, image, observation, width - 1, height - 1), width)
            for label, image in images.items()
        )
        lines = join_horizontally(columns, width)
    footer = make_line((sanitize_text(frame.notice), muted)) if frame.notice else None
    return PaneContent(center_lines(lines, context.width, height), title, status, footer)


def _render_image(
    context: RenderContext, image: RgbImage, reference: RgbImage, width: int, height: int
) -> list[Line]:
    """Scale `image` to fit `width` by `height` cells, with the aspect ratio of `reference`."""
    import PIL.Image
    import PIL.ImageOps

    scale = min(min(width, _MAX_IMAGE_WIDTH) / reference.width, 2 * height / reference.height)
    size = max(int(reference.width * scale), 1), max(int(reference.height * scale) // 2 * 2, 2)
    source = PIL.Image.frombytes("RGB", (image.width, image.height), image.rgb)
    resized = source.resize(size, PIL.Image.Resampling.BOX)
    if not context.style.has_color:  # the character ramp has only ten levels
        resized = PIL.ImageOps.autocontrast(resized, cutoff=1, preserve_tone=True)
    return list(HalfBlockImage(resized.tobytes(), resized.width, context.style).render_lines())


def _render_agent_state(
    context: RenderContext, _: Sequence[Run], frame: PlaybackFrame | str
) -> PaneContent:
    """Episode statistics, the value, the action probabilities and the position on the course."""
    if isinstance(frame, str):
        return PaneContent([], "agent")
    muted, info = context.palette.muted, frame.info
    outcome_color = context.palette.success if frame.outcome == "goal" else context.palette.warning
    lines = [
        make_line(
            (" episode ", muted), f"{frame.episode:<4}", (" step ", muted), f"{frame.length:<5}"
        )
        + make_line((sanitize_text(frame.outcome), f"bold {outcome_color}")),
        make_line((" score ", muted), f"{format_number(frame.score):<6}", (" value ", muted))
        + make_line(format_number(frame.value)),
    ]
    if len(frame.action_heads) > 1 and "pitch" in info:
        lines.append(make_line((" pitch ", muted), f"{info['pitch']:z.0f}°"))
    spacer = [make_line()] if context.height >= 30 else []
    lines += spacer
    if frame.steering_effect:
        lines += _render_steering_effect(context, frame.steering_effect) + spacer
    if frame.action_heads:
        lines += _render_policy(context, frame, context.height - len(lines))
    map_height = context.height - len(lines) - len(spacer)
    if "course" in info and map_height >= _MIN_MAP_HEIGHT:
        marker = AgentMarker(info["x"], info["z"], info["yaw"])
        course_map = FallMap(FallStatistics(parse_course(info["course"])), context.style, marker)
        rows = [make_line(row) for row in course_map.render_lines(context.width, map_height)]
        lines += center_lines(rows, context.width, map_height + len(spacer))
    return PaneContent(lines, "agent", f"at step {format_count(frame.checkpoint_step)}")


def _render_steering_effect(context: RenderContext, effect: SteeringEffect) -> list[Line]:
    muted, steering = context.palette.muted, effect.steering
    component = f" component {steering.component + 1} of {effect.component_count}"
    source = "fitted on its own rollouts"
    if effect.noise_scale is not None:
        source = f"as fitted for its noise of ±{effect.noise_scale:.3g}σ"
    return [
        make_line(
            (component, "bold"), (f"  {steering.strength:+g}σ", f"bold {context.palette.warning}")
        ),
        make_line(f" {effect.explained_variance_ratio:.1%}", (" of the variance,", muted)),
        make_line((f" {source}", muted)),
        make_line(
            (" changes ", muted),
            f"{effect.changed_action_fraction:.0%}",
            (" of actions here", muted),
        ),
    ]


def _render_policy(context: RenderContext, frame: PlaybackFrame, max_height: int) -> list[Line]:
    """A probability bar for each action that fits in `max_height`, and a second when steering."""
    palette, is_steered = context.palette, frame.steering_effect is not None
    name_width = max(
        len(sanitize_text(action.name)) for head in frame.action_heads for action in head
    )
    name_width = min(name_width, context.width - (22 if is_steered else 12))
    column_width = (context.width - name_width - 3) // (1 + is_steered)

    def render_bar(probability: float, color: str) -> Line:
        meter = render_progress_bar(probability, column_width - 6, color, context.style)
        return make_line(" ", meter, f"{probability:5.0%}")

    headings = f"{'':{name_width + 2}}{'clean':<{column_width}}steered"
    lines = [make_line((headings, palette.muted))] if is_steered else []
    for index, head in enumerate(frame.action_heads):
        if index:
            lines.append(make_line())
        for action in _select_top_actions(head, max_height - len(lines)):
            name = pad_text(sanitize_text(action.name), name_width)
            row = make_line((f"▸{name}", "bold") if action.taken else f" {name}")
            row += render_bar(action.unsteered_probability, palette.accent)
            lines.append(
                row + render_bar(action.probability, palette.warning) if is_steered else row
            )
    return lines


def _select_top_actions(head: list[ActionProbability], max_count: int) -> list[ActionProbability]:
    """The sampled action and the most probable others, in their original order."""
    ranked = sorted(
        head,
        key=lambda action: (
            not action.taken,
            -max(action.probability, action.unsteered_probability),
        ),
    )
    return [action for action in head if action in ranked[: max(max_count, 1)]]
