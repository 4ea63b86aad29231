"""The pool of subprocesses that an agent can spawn, with heartbeat monitoring."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from ridgeline.envs.base import EnvUnavailableError, notify_waiting, register_wait_callback
from ridgeline.errors import RidgelineError
from ridgeline.training.runtime import describe_error, suspend_gc_for_imports

HEARTBEAT_TIMEOUT_SECONDS = 20.0
STARTUP_TIMEOUT_SECONDS = 300.0
"""Importing torch from a busy network disk can take minutes."""

_SPAWN = multiprocessing.get_context("spawn")


class WorkerPool:
    def __init__(self) -> None:
        self._workers: list[WorkerHandle] = []

    def spawn(self, target: Callable[..., None], *args: Any) -> "WorkerHandle":
        self._workers.append(WorkerHandle(len(self._workers) + 1, target, args))
        return self._workers[-1]

    def terminate(self) -> None:
        for worker in self._workers:
            worker.terminate()


class _Failure(NamedTuple):
    cause: str
    error_type: type[RidgelineError] = RidgelineError


class _DeferredPickle:
    """Arrives in the child as bytes: unpickling imports torch, which must not block the parent."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        # Pickled only now, while the process is being spawned, so that it inherits shared memory.
        return bytes, (bytes(ForkingPickler.dumps(self._contents)),)


class WorkerHandle:
    """The connection to one worker. Its methods raise if the worker failed, died or timed out."""

    def __init__(self, number: int, target: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._name = f"Worker process {number}"
        self._connection, child_connection = _SPAWN.Pipe()
        self._heartbeat_count = _SPAWN.RawValue("q", 0)
        self._wait_count = _SPAWN.RawValue("q", 0)
        """Incremented while the worker waits for its environment."""
        task = _DeferredPickle(target, args)
        self._process = _SPAWN.Process(
            target=_run_worker,
            args=(task, child_connection, self._heartbeat_count, self._wait_count),
        )
        self._process.start()
        child_connection.close()
        self._last_heartbeat_count, self._silent_seconds, self._last_check_time = (
            0,
            0.0,
            time.monotonic(),
        )

    def send(self, message: Any) -> None:
        try:
            self._connection.send(message)
        except OSError:
            while True:  # it has exited, and its last message has the cause
                self.recv()

    def poll(self) -> bool:
        self._check_heartbeat()
        return self._connection.poll()

    def recv(self) -> Any:
        wait_count = self._wait_count.value
        try:
            while not self._connection.poll(0.5):
                self._check_heartbeat()
                if self._wait_count.value > wait_count:
                    notify_waiting(f"{self._name} is waiting for its environment. See the log.")
            message = self._connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            killed = self._process.exitcode == -signal.SIGKILL
            cause = "was killed, perhaps for lack of memory" if killed else "died"
            raise RidgelineError(f"{self._name} {cause}. Resume the run.") from None
        if isinstance(message, _Failure):
            raise message.error_type(message.cause)
        return message

    def terminate(self) -> None:
        self._process.kill()
        self._process.join()

    def _check_heartbeat(self) -> None:
        now, heartbeat_count = time.monotonic(), self._heartbeat_count.value
        # A long gap counts as one second: the whole run may have been suspended.
        gap = min(now - self._last_check_time, 1.0)
        self._silent_seconds = (
            self._silent_seconds + gap if heartbeat_count == self._last_heartbeat_count else 0.0
        )
        self._last_heartbeat_count, self._last_check_time = heartbeat_count, now
        if self._silent_seconds > (
            HEARTBEAT_TIMEOUT_SECONDS if heartbeat_count else STARTUP_TIMEOUT_SECONDS
        ):
            raise RidgelineError(f"{self._name} froze. Resume the run.")


def _run_worker(task: bytes, connection: Connection, heartbeat_count: Any, wait_count: Any) -> None:
    # The parent handles signals to the process group: its checkpoint needs this worker alive.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    loaded = threading.Event()
    threading.Thread(target=_send_heartbeats, args=(heartbeat_count, loaded), daemon=True).start()
    try:
        with suspend_gc_for_imports():
            from ridgeline.training.runtime import configure_torch_process

            configure_torch_process()
            target, args = ForkingPickler.loads(task)
        loaded.set()
        with register_wait_callback(lambda _: setattr(wait_count, "value", wait_count.value + 1)):
            target(connection, *args)
    except (EOFError, BrokenPipeError):
        return
    except EnvUnavailableError as error:
        connection.send(_Failure(str(error), EnvUnavailableError))
    except RidgelineError as error:
        connection.send(_Failure(str(error)))
    except Exception as error:
        traceback.print_exc()
        connection.send(_Failure(describe_error(error)))


def _send_heartbeats(heartbeat_count: Any, loaded: threading.Event) -> None:
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive():
        heartbeat_count.value += loaded.is_set()
        parent.join(0.5)
    os._exit(1)
