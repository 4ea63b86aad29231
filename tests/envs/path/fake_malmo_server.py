"""A fake Malmo server on a free loopback port, modeled on Malmo's `MalmoEnvServer`."""

import contextlib
import socket
import struct
import threading
import time
from collections import Counter

from envs.path.fake_malmo_world import FakeMalmoWorld

WAIT_SECONDS = 3

FAULTS = (
    "no reply", "disconnect", "empty frame", "empty info", "wrong size", "huge length", "malformed",
    "busy",
)  # fmt: skip


class VirtualClock:
    """A deterministic replacement for the `time` module, in which `sleep` returns immediately."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class FakeMalmoServer:
    """A context manager. `faults[name] = n` injects that fault into the next n eligible replies."""

    def __init__(self, clock=time, *, version="0.37.0", frames_per_second=60):
        self.clock, self.version, self.frames_per_second = clock, version, frames_per_second
        self.faults = Counter()
        self.steps = 0
        self._lock = threading.Lock()
        self._connections, self._threads = [], []
        # Reserve the port while the server is stopped, so that no other process can bind it.
        self._reservation = self._bind_socket(0)
        self.port = self._reservation.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._reservation.close()

    def start(self):
        self._world = FakeMalmoWorld(self.clock, self.frames_per_second)
        self._listener = self._bind_socket(self.port)
        self._listener.listen()
        self._accept_thread = threading.Thread(target=self._accept_connections, daemon=True)
        self._accept_thread.start()

    def stop(self):
        """Simulate a crash: close all connections and refuse new ones."""
        _shutdown_socket(self._listener)
        self._accept_thread.join()
        self._listener.close()
        for connection in self._connections:
            _shutdown_socket(connection)
        for thread in self._threads:
            thread.join()
        self._connections, self._threads = [], []

    @property
    def world(self):
        with self._lock:
            self._world.advance_to_now()
        return self._world

    def _bind_socket(self, port):
        bound_socket = socket.socket()
        bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        bound_socket.bind(("127.0.0.1", port))
        return bound_socket

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self._connections.append(connection)
                self._threads.append(
                    threading.Thread(target=self._serve_connection, args=[connection])
                )
                self._threads[-1].start()

    def _serve_connection(self, connection):
        owns_mission = False
        with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError):

            def read_message():
                if len(header := stream.read(4)) < 4:
                    raise ConnectionResetError
                return stream.read(int.from_bytes(header)).decode()

            if not read_message().startswith(f"<MalmoEnv{self.version}"):
                return
            try:
                while True:
                    request = read_message()
                    with self._lock:
                        self._world.advance_to_now()
                        replies = self._handle_request(request, read_message)
                    if request.startswith("<MissionInit") and replies[0] == _pack_uint32(1):
                        owns_mission = True
                    self._send_replies(connection, replies, request.startswith(("<Step", "<Peek")))
            finally:
                self.world.quitting |= owns_mission

    def _handle_request(self, request, read_message):
        world = self._world
        if request.startswith("<Step"):
            return self._handle_step(request, read_message)
        if request.startswith("<Peek"):
            if not world.has_frame:
                self._wait_for_event()
            return [world.read_frame(consume=False), struct.pack("!b", world.done)]
        if request.startswith("<MissionInit"):
            token = read_message()
            return [
                _pack_uint32(
                    not self._consume_fault("busy")
                    and world.request_mission(request.encode(), token)
                ),
                b"",
            ]
        if request.startswith("<Quit"):
            world.quitting |= not world.done
            return [_pack_uint32(world.done)]
        if request.startswith(("<Close", "<Init")):
            return [_pack_uint32(1)]
        if request.startswith("<Status"):
            return [b"{}"]
        raise ConnectionAbortedError

    def _handle_step(self, request, read_message):
        world, options = self._world, int(request[5])
        with_key, with_info = options < 2, options in (0, 2)
        if with_key:
            read_message()
        self.steps += 1
        done, info = world.done, b""
        if not done and not world.has_frame:
            self._wait_for_event()
        sent = not done and world.has_frame and not self._consume_fault("empty frame")
        if sent:
            world.queue += filter(None, request[len("<StepN>") : -len("</StepN >")].split("\n"))
        frame = b""
        if sent or done:
            if with_info and not world.info and not done:
                self._wait_for_event()
            if with_info:
                info, world.info = b"" if self._consume_fault("empty info") else world.info, b""
            frame = world.read_frame(consume=True)
        return [frame, struct.pack("!dbb", 0, done, sent), *[info] * with_info, *[b""] * with_key]

    def _wait_for_event(self):
        """Block until a frame, an info or the mission's end, for at most `WAIT_SECONDS`."""
        world, deadline = self._world, self.clock.monotonic() + WAIT_SECONDS
        initial_count = world.event_count
        while world.event_count == initial_count and self.clock.monotonic() < deadline:
            self._lock.release()
            self.clock.sleep(world.get_seconds_to_next_event())
            self._lock.acquire()
            world.advance_to_now()

    def _send_replies(self, connection, replies, has_frame):
        if self._consume_fault("no reply"):
            return
        if has_frame and replies[0]:
            if self._consume_fault("disconnect"):
                connection.sendall(_pack_uint32(len(replies[0])) + replies[0][:1000])
                raise ConnectionAbortedError
            if self._consume_fault("huge length"):
                connection.sendall(_pack_uint32(4_000_000_000))
                return
            if self._consume_fault("wrong size"):
                replies[0] = replies[0][:-252]
            if self._consume_fault("malformed"):
                replies[1] = b"what"
        # Two writes with Nagle's algorithm, as in Malmo: this stalls a client that delays ACKs.
        for reply in replies:
            connection.sendall(_pack_uint32(len(reply)))
            connection.sendall(reply)

    def _consume_fault(self, fault):
        assert set(self.faults) <= set(FAULTS)
        if is_pending := self.faults[fault] > 0:
            self.faults[fault] -= 1
        return is_pending


def _pack_uint32(value):
    return struct.pack("!I", value)


def _shutdown_socket(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
