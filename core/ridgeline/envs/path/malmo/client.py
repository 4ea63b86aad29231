"""The Malmo protocol client: malmoenv with timeouts, size limits and single exchanges."""

import contextlib
import io
import socket
import struct
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from lxml import etree

from ridgeline.common.images import ImageArray
from ridgeline.errors import RidgelineError
from ridgeline.settings.environments import split_address

with contextlib.redirect_stderr(io.StringIO()):  # malmoenv imports gym, which prints a notice.
    import malmoenv
    from malmoenv import comms
    from malmoenv.version import malmo_version

__all__ = ["MalmoConnection", "MalmoError", "check_malmo_server", "malmoenv"]

MAX_MESSAGE_BYTES = 1 << 20
"""About 50 frames. A frame is the largest message that the server sends."""

SEE_LOG_HINT = "See Minecraft's log, and restart it if it is unresponsive."


class MalmoError(RidgelineError):
    """A server or connection failure. The message names the address, the cause and the fix."""

    def __init__(
        self, address: str, cause: str, fix: str = SEE_LOG_HINT, *, permanent: bool = False
    ):
        super().__init__(f"Minecraft at {address} {cause}. {fix}")
        self.permanent = permanent
        """Whether a retry would fail in the same way."""


class MalmoConnection:
    """A connection whose handshake succeeded. Every failure on it raises `MalmoError`.

    It implements `sendall` and `recv`, so malmoenv's functions accept it as a socket.
    """

    def __init__(self, address: str, reply_timeout: float) -> None:
        self.address, self.reply_timeout = address, reply_timeout
        self._handshake_done = False
        self._deadline = time.monotonic() + reply_timeout
        with self._translate_errors():
            self._socket = socket.create_connection(split_address(address), reply_timeout)
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            malmoenv.Env._hello(self)
            if not self.send_request("<Status/>", replies=1)[0].startswith(b"{"):
                raise self.make_protocol_error("an unknown reply")
        except MalmoError:
            self.close()
            raise
        self._handshake_done = True

    def send_request(self, *messages: str | bytes, replies: int) -> list[bytes]:
        for message in messages:
            comms.send_message(self, message.encode() if isinstance(message, str) else message)
        return [comms.recv_message(self) for _ in range(replies)]

    def sendall(self, data: bytes) -> None:
        # One deadline covers the entire reply, so partial reads cannot extend the timeout.
        self._deadline = time.monotonic() + self.reply_timeout
        with self._translate_errors():
            self._socket.settimeout(self.reply_timeout)
            self._socket.sendall(data)

    def recv(self, count: int) -> bytes:
        """Receive up to `count` bytes. malmoenv passes the message's entire length prefix."""
        if count > MAX_MESSAGE_BYTES:
            raise self.make_protocol_error(f"a length prefix of {count:,} bytes")
        with self._translate_errors():
            if hasattr(socket, "TCP_QUICKACK"):
                # The server withholds a payload until its length prefix is acknowledged, which
                # Linux delays by 40 ms. TCP_QUICKACK is not persistent, so set it for every read.
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, True)
            # With a timeout of 0, bytes that are already buffered are still read.
            self._socket.settimeout(max(self._deadline - time.monotonic(), 0))
            if data := self._socket.recv(count):
                return data
            raise ConnectionResetError

    def close(self) -> None:
        self._socket.close()

    def make_protocol_error(self, description: str) -> MalmoError:
        fix = f"Check that this port belongs to Malmo {malmo_version}, started with -env."
        return MalmoError(self.address, f"sent {description}", fix, permanent=True)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, BlockingIOError):
            raise MalmoError(
                self.address,
                f"did not answer within {self.reply_timeout:g} s",
                SEE_LOG_HINT
                if self._handshake_done
                else "Check that it was started with -env and is responsive.",
            ) from None
        except (ConnectionResetError, ConnectionAbortedError, BrokenPipeError):
            if self._handshake_done:
                raise MalmoError(self.address, "closed the connection") from None
            raise MalmoError(
                self.address,
                "closed the connection during the handshake, which indicates a version mismatch",
                f"Run Malmo {malmo_version}, with malmomod.version={malmo_version} in "
                "src/main/resources/version.properties.",
            ) from None
        except OSError as error:
            raise MalmoError(
                self.address,
                f"cannot be reached ({error.strerror})",
                f"Start it with `./launchClient.sh -port {split_address(self.address)[1]} -env`, "
                "or correct env.addresses.",
            ) from None


def check_malmo_server(address: str, timeout: float = 3.0) -> None:
    """Raise `MalmoError` unless the expected Malmo version responds at `address` (host:port).

    A running mission is not affected.
    """
    MalmoConnection(address, timeout).close()


class Pose(msgspec.Struct):
    """The agent's pose as the server reports it. It lags the frame by one or two ticks."""

    x: float = msgspec.field(name="XPos")
    y: float = msgspec.field(name="YPos")
    z: float = msgspec.field(name="ZPos")
    yaw: float = msgspec.field(name="Yaw")
    pitch: float = msgspec.field(name="Pitch")
    """In Minecraft's convention: positive looks down."""


class Reply(NamedTuple):
    """The state before this request's commands. The frame and the pose can each be missing."""

    frame: ImageArray | None
    pose: Pose | None
    done: bool
    command_accepted: bool
    """The server discards commands that arrive while it has no new frame."""


class MalmoClient(malmoenv.Env):  # type: ignore[misc]
    """One connection to one server. Closing it ends its mission."""

    def __init__(self, address: str, reply_timeout: float) -> None:
        super().__init__()
        self.connection = self.client_socket = MalmoConnection(address, reply_timeout)

    def prepare_mission(self, mission: str) -> None:
        """Build the `MissionInit` for `request_mission`, with a new token."""
        self.init(mission, self.port, action_space=malmoenv.StringActionSpace())

    def request_mission(self) -> bool:
        """Return whether the server accepts the mission. A busy server starts ending its own."""
        token = f"{self._get_token()}:{self.agent_count}"
        started, _ = self.connection.send_request(etree.tostring(self.xml), token, replies=2)
        self.done = self._unpack("!I", started) != (1,)
        return not self.done

    def quit_mission(self) -> bool:
        """Request the end of the mission, and return whether it has ended."""
        if not self.done:
            (reply,) = self.connection.send_request("<Quit/>", replies=1)
            self.done = self._unpack("!I", reply) != (0,)
        return self.done

    def send_commands(self, commands: str, *, with_pose: bool) -> Reply:
        """Send `commands`, which persist until replaced. This consumes the server's frame."""
        tag = "Step2" if with_pose else "Step3"
        frame, flags, *info = self.connection.send_request(
            f"<{tag}>{commands}</{tag} >", replies=2 + with_pose
        )
        _, done, accepted = self._unpack("!dbb", flags)
        return Reply(
            self._decode_frame(frame),
            _decode_pose(*info) if info else None,
            bool(done),
            bool(accepted),
        )

    def peek_frame(self) -> Reply:
        """Return the latest frame without consuming it."""
        frame, flag = self.connection.send_request("<Peek/>", replies=2)
        done = self._unpack("!b", flag) != (0,)
        return Reply(self._decode_frame(frame), None, done, command_accepted=False)

    def close(self) -> None:
        self.connection.close()

    def _decode_frame(self, frame: bytes) -> ImageArray | None:
        if not frame:
            return None
        if len(frame) != self.height * self.width * self.depth:
            raise MalmoError(
                self.connection.address,
                f"sent a frame of {len(frame):,} bytes, not {self.width}x{self.height} RGB",
                "Restart it, and do not resize its window.",
                permanent=True,
            )
        bottom_up = np.frombuffer(frame, np.uint8).reshape(self.height, self.width, self.depth)
        return bottom_up[::-1].copy()

    def _unpack(self, struct_format: str, message: bytes) -> tuple[Any, ...]:
        try:
            return struct.unpack(struct_format, message)
        except struct.error:
            raise self.connection.make_protocol_error("a reply of the wrong length") from None


def _decode_pose(info: bytes) -> Pose | None:
    try:
        return msgspec.json.decode(info, type=Pose)
    except (ValueError, RecursionError):
        return None  # `info` is empty between ticks, and lacks a position early in a mission.
