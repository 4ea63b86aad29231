"""The Minecraft backend against `FakeMalmoServer`, mostly on a virtual clock."""

import contextlib
import math
import subprocess
import sys

import numpy as np
import pytest

from envs.path.fake_malmo_server import FakeMalmoServer, VirtualClock
from envs.path.scripted_policy import (
    FIRST_ENV,
    FORWARD,
    LEFT,
    RIGHT,
    WAIT,
    get_frame,
    make_simulator,
    play_episode,
    take_action,
)
from ridgeline.common.course import parse_course
from ridgeline.envs.base import EnvUnavailableError, View, register_wait_callback
from ridgeline.envs.factory import make_path_envs
from ridgeline.envs.path.malmo import backend
from ridgeline.envs.path.malmo.backend import build_mission_xml
from ridgeline.envs.path.malmo.client import MalmoError, check_malmo_server, malmoenv
from ridgeline.errors import InputError
from ridgeline.settings.environments import PathSettings
from scheduler.harness import wait_until


@pytest.fixture
def clock(monkeypatch):
    clock = VirtualClock()
    monkeypatch.setattr(backend, "time", clock)
    monkeypatch.setattr(backend, "ACTION_TIMEOUT_SECONDS", 600)  # Its timer runs on the real clock.
    return clock


@pytest.fixture
def server(clock):
    with FakeMalmoServer(clock) as server:
        yield server


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setattr(backend, "_connected_addresses", set())
    with contextlib.ExitStack() as stack:

        def make_envs(server, **settings):
            settings = PathSettings(backend="malmo", addresses=(server.address,), **settings)
            return stack.enter_context(contextlib.closing(make_path_envs(settings, 16, seed=0)))

        yield make_envs


def test_unmodified_malmoenv_client_works_with_fake_server():
    with FakeMalmoServer() as server:
        env = malmoenv.make()
        xml = build_mission_xml(parse_course("30"), -30)
        env.init(xml, server.port, "127.0.0.1", action_space=malmoenv.StringActionSpace())
        assert env.reset().size == 84 * 84 * 3
        infos = [env.step("move 1\nturn 0")[3] for _ in range(8)]
        assert any("ZPos" in info for info in infos)
        wait_until(lambda: server.world.bodies["z"][0] > 1)
        env.reset()
        assert server.world.missions_started == 2
        env.close()
        wait_until(lambda: server.world.done)


@pytest.mark.parametrize("pitch", [0, -30, -45, 20])
def test_first_frame_matches_simulator(server, connect, pitch):
    envs = connect(server, pitch=pitch)
    envs.reset(FIRST_ENV)
    assert server.world.mission.start["pitch"] == -pitch
    assert np.array_equal(get_frame(envs), get_frame(make_simulator(pitch=pitch)))
    view = View(64, grey=True)
    assert envs.observe(view, FIRST_ENV).shape == (1, *envs.shape(view))


@pytest.mark.parametrize("frames_per_second", [20, 60])
def test_frames_match_simulator_with_one_tick_delay(clock, connect, frames_per_second):
    """The server's command queue delays each action by one tick."""
    with FakeMalmoServer(clock, frames_per_second=frames_per_second) as server:
        envs, reference = connect(server), make_simulator(action_delay=(1,))
        envs.reset(FIRST_ENV)
        for action in [LEFT, RIGHT, RIGHT, LEFT, FORWARD, FORWARD, WAIT, FORWARD, LEFT]:
            take_action(envs, action), take_action(reference, action)
            assert np.array_equal(get_frame(envs), get_frame(reference))


def test_gaze_and_fractional_controls_match_simulator(server, connect):
    settings = {"gaze": True, "pitch": 0, "speeds": (0.5, 1), "turn_rates": (0.25, 1)}
    envs, reference = connect(server, **settings), make_simulator(action_delay=(1,), **settings)
    envs.reset(FIRST_ENV)
    for name in ["wait+down", "forward50-left25+down", "right+down", "forward+up", "wait", "wait"]:
        action = envs.action_names.index(name)
        take_action(envs, action), take_action(reference, action)
        assert np.array_equal(get_frame(envs), get_frame(reference))
    assert envs.get_info(0)["pitch"] == -18
    take_action(envs, envs.action_names.index("wait+down"))
    assert server.world.controls["pitch"] == 0.5


def test_step_lasts_two_ticks_despite_inference_latency(server, clock, connect):
    envs = connect(server)
    envs.reset(FIRST_ENV)
    take_action(envs, WAIT)
    initial_ticks = server.world.ticks
    for _ in range(50):
        clock.sleep(0.005)
        take_action(envs, WAIT)
    assert server.world.ticks - initial_ticks == 100
    clock.sleep(3)
    previous_frame = get_frame(envs)
    take_action(envs, LEFT)
    assert not np.array_equal(get_frame(envs), previous_frame)


def test_episode_metrics_match_simulator(server, connect):
    envs = connect(server, course="4,L3", steps_per_block=20)
    for policy in (lambda _: FORWARD, lambda _: WAIT):
        actual = play_episode(envs, policy)[1].episodes[0]
        expected = play_episode(make_simulator(course="4,L3", steps_per_block=20), policy)[
            1
        ].episodes[0]
        assert actual == expected | {
            "length": pytest.approx(expected["length"], abs=1),
            "z": pytest.approx(expected["z"], abs=0.5),
        }
    rewards, outcome = play_episode(envs)
    assert (outcome.episodes[0]["outcome"], sum(rewards)) == ("goal", pytest.approx(1.6))


def test_each_random_course_replaces_the_last(server, connect):
    envs, courses = connect(server, course="random"), set()
    for _ in range(3):
        envs.reset(FIRST_ENV)
        course = parse_course(envs.get_info(0)["course"])
        courses.add(course)
        lane_blocks = {(x, 9, z): "stone" for x, z in course.blocks}
        assert server.world.blocks == lane_blocks | {
            (course.goal.x, 9, course.goal.z): "gold_block"
        }
    assert len(courses) == 3


@pytest.mark.parametrize("fault", ["empty frame", "empty info"])
def test_empty_replies_are_retried(server, connect, fault):
    envs = connect(server, course="5")
    envs.reset(FIRST_ENV)
    server.faults[fault] = 2
    assert not take_action(envs, FORWARD).ended[0]
    assert not server.faults[fault]
    assert get_frame(envs).mean() > 50
    assert server.world.controls["move"] == 1


@pytest.mark.parametrize(
    ("fault", "count", "cause"),
    [
        ("no reply", 1, "did not answer within"),
        ("disconnect", 1, "closed the connection"),
        ("wrong size", 1, "not 84x84"),
        ("huge length", 1, "4,000,000,000 bytes"),
        ("malformed", 1, "wrong length"),
        ("empty frame", math.inf, "stopped sending frames"),
        ("empty info", math.inf, "stopped reporting"),
    ],
)
def test_fault_truncates_episode_and_next_episode_succeeds(
    server, connect, caplog, fault, count, cause
):
    envs = connect(server, course="3", reply_seconds=1.5)
    envs.reset(FIRST_ENV)
    server.faults[fault] = count
    outcome = take_action(envs, FORWARD)
    assert outcome == ([0], [False], [True], {})
    assert f"Minecraft at {server.address}" in caplog.text
    assert cause in caplog.text
    server.faults.clear()
    assert play_episode(envs)[1].episodes[0]["outcome"] == "goal"


def test_externally_ended_mission_truncates_episode(server, connect):
    envs = connect(server)
    envs.reset(FIRST_ENV)
    server.world.quitting = True
    server.clock.sleep(1)
    assert take_action(envs, FORWARD) == ([0], [False], [True], {})


def test_consecutive_truncations_raise(server, connect):
    envs = connect(server)
    with pytest.raises(
        EnvUnavailableError, match=f"consecutive.*{server.address} closed the connection"
    ):
        for _ in range(20):
            envs.reset(FIRST_ENV)
            server.faults["disconnect"] = 1
            take_action(envs, FORWARD)


def test_reconnects_after_server_restart(server, clock, connect):
    envs = connect(server, course="3")
    envs.reset(FIRST_ENV)
    server.stop()
    assert not take_action(envs, FORWARD).episodes
    restart_time, reasons = clock.now + 120, []

    def restart_server(reason):
        reasons.append(reason)
        if restart_time <= clock.now < restart_time + backend.RETRY_SECONDS:
            server.start()

    with register_wait_callback(restart_server):
        assert play_episode(envs)[1].episodes[0]["outcome"] == "goal"
    assert f"{server.address} cannot be reached" in reasons[0]


def test_reset_raises_after_restart_timeout(server, clock, connect):
    envs = connect(server, restart_seconds=30)
    envs.reset(FIRST_ENV)
    server.stop()
    start_time = clock.now
    with pytest.raises(EnvUnavailableError, match=f"{server.address} cannot be reached"):
        envs.reset(FIRST_ENV)
    assert clock.now - start_time == pytest.approx(30, abs=1)


def test_first_connection_has_short_timeout(server, clock, connect):
    server.stop()
    with pytest.raises(EnvUnavailableError, match=f"launchClient.sh -port {server.port} -env"):
        connect(server).reset(FIRST_ENV)
    assert clock.now < 5


def test_busy_server_is_retried_until_timeout(server, connect):
    envs = connect(server, restart_seconds=20)
    server.faults["busy"] = 10
    envs.reset(FIRST_ENV)
    server.faults["busy"] = math.inf
    with pytest.raises(EnvUnavailableError, match=f"{server.address} is busy.*log"):
        envs.reset(FIRST_ENV)


@pytest.mark.parametrize("fault", ["wrong size", "huge length", "malformed"])
def test_protocol_error_is_not_retried(server, clock, connect, fault):
    server.faults[fault] = math.inf
    with pytest.raises(EnvUnavailableError, match=f"{server.address} sent"):
        connect(server).reset(FIRST_ENV)
    assert clock.now < 2


def test_wait_callback_can_abort_wait(server, clock, connect):
    def abort_wait(reason):
        raise EnvUnavailableError(reason)

    server.faults["busy"] = math.inf
    with register_wait_callback(abort_wait), pytest.raises(EnvUnavailableError, match="busy"):
        connect(server).reset(FIRST_ENV)
    assert clock.now < 5


def test_close_stops_movement_and_ends_mission(server, connect):
    envs = connect(server)
    envs.reset(FIRST_ENV)
    take_action(envs, FORWARD)
    envs.close()
    assert server.world.controls == {"move": 0, "turn": 0, "pitch": 0}
    assert server.world.mission is None


def test_movement_stops_after_action_timeout(server, clock, connect, monkeypatch):
    envs = connect(server)
    envs.reset(FIRST_ENV)
    monkeypatch.setattr(backend, "ACTION_TIMEOUT_SECONDS", 0.1)
    take_action(envs, FORWARD)
    wait_until(lambda: "move 0" in server.world.queue or not server.world.controls["move"])
    clock.sleep(60)
    assert not take_action(envs, WAIT).ended[0]
    assert 0.5 < envs.get_info(0)["z"] < 2


def test_each_worker_requires_its_own_server(server):
    settings = PathSettings(backend="malmo", addresses=(server.address,))
    with pytest.raises(InputError, match="own Minecraft instance"):
        make_path_envs(settings, 1, seed=0, worker=1)


def test_server_check_does_not_affect_running_mission(server, connect):
    envs = connect(server)
    envs.reset(FIRST_ENV)
    check_malmo_server(server.address, timeout=30)
    assert not any(take_action(envs, WAIT).ended[0] for _ in range(5))


def test_server_check_reports_each_fault(clock):
    with FakeMalmoServer(clock, version="0.36.0") as server:
        with pytest.raises(
            MalmoError, match=f"{server.address} closed the connection.*version=0.37.0"
        ):
            check_malmo_server(server.address, timeout=30)
        server.version, server.faults["no reply"] = "0.37.0", 1
        with pytest.raises(MalmoError, match="did not answer"):
            check_malmo_server(server.address, timeout=0.2)
        server.stop()
        with pytest.raises(MalmoError, match="Connection refused"):
            check_malmo_server(server.address)


def test_client_import_is_silent_and_loads_neither_numba_nor_torch():
    code = (
        "import sys, ridgeline.envs.path.malmo.client; print({'numba', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")
