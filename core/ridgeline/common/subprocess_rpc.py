"""Calling a generator in a subprocess, and choosing which code a subprocess executes.

This is how the console reaches code that needs torch.
"""

import contextlib
import os
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Generator, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec

from ridgeline import SNAPSHOT_VARIABLE
from ridgeline.common.paths import ASSETS_VARIABLE, ENGINE_VARIABLE
from ridgeline.errors import InputError, RidgelineError


class ProcessOptions(NamedTuple):
    """The defaults select the installed code, even in a process that executes a snapshot."""

    variables: Mapping[str, str] = MappingProxyType({})
    working_directory: str | None = None

    def make_environment(
        self, inherited: Mapping[str, str] = os.environ, base_directory: str = "."
    ) -> dict[str, str]:
        """`base_directory` is the one that ridgeline's paths in `inherited` are relative to."""
        environment = dict(inherited)
        for name in ("RIDGELINE_RUNS", "RIDGELINE_DATA", "RIDGELINE_CACHE"):
            if self.working_directory and (value := environment.get(name)):
                environment[name] = str(Path(base_directory, Path(value).expanduser()).absolute())
        path = environment["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in environment else []
        if (engine := environment.get(ENGINE_VARIABLE)) in path:
            path.remove(engine)
        for name in (SNAPSHOT_VARIABLE, ENGINE_VARIABLE, ASSETS_VARIABLE, "PYTHONPATH"):
            environment.pop(name, None)
        if ENGINE_VARIABLE in self.variables:
            path.insert(0, self.variables[ENGINE_VARIABLE])
        if search_path := os.pathsep.join(path):
            environment["PYTHONPATH"] = search_path
        return environment | dict(self.variables)


class SubprocessCall:
    """Runs the generator `function(**arguments)` in a subprocess and iterates over its items.

    `function` is `package.module:name`. Arguments and items must be MessagePack-encodable. The
    generator blocks until its items are read, and its `RidgelineError` is raised here. With
    `message = yield ...` it waits for `send`. Leaving the context terminates the process.
    """

    def __init__(
        self, function: str, options: ProcessOptions | None = None, /, **arguments: Any
    ) -> None:
        """Without `options`, the process executes the same code as this one."""
        self._connection, child_connection = Pipe()
        with child_connection:
            # -P: a file in the working directory must not shadow a library.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, function, str(child_connection.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[child_connection.fileno()],
                start_new_session=True,
                env=options.make_environment() if options else None,
                cwd=options.working_directory if options else None,
            )
        self.send(arguments)

    def __enter__(self) -> "SubprocessCall":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Generator[Any, None, None]:
        while True:
            try:
                kind, content = msgspec.msgpack.decode(self._connection.recv_bytes())
            except (EOFError, OSError):
                raise RidgelineError("The subprocess was killed. Try again.") from None
            if kind == "done":
                return
            if kind != "item":
                raise (InputError if kind == "input" else RidgelineError)(content)
            yield content

    def send(self, message: Any) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(message))

    def close(self) -> None:
        """Terminate the process, with 5 seconds for its `finally` blocks before SIGKILL."""
        self.process.terminate()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._connection.close()


def call_in_subprocess(
    function: str, options: ProcessOptions | None = None, /, **arguments: Any
) -> Any:
    """The first item that the generator `function` yields in a subprocess."""
    with SubprocessCall(function, options, **arguments) as items:
        return next(iter(items))


def _serve_call(function: str, connection: Connection) -> None:
    def send_reply(kind: str, content: Any = None) -> None:
        connection.send_bytes(msgspec.msgpack.encode((kind, content)))

    def receive_message() -> Any:
        return msgspec.msgpack.decode(connection.recv_bytes())

    arguments = receive_message()
    try:
        with contextlib.closing(pkgutil.resolve_name(function)(**arguments)) as items:
            for item in items:
                while item is ...:
                    item = items.send(receive_message())
                send_reply("item", item)
    except RidgelineError as error:
        send_reply("input" if isinstance(error, InputError) else "error", str(error))
    except Exception as error:
        send_reply("error", f"{type(error).__name__}: {error}")
    else:
        send_reply("done")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        _serve_call(sys.argv[1], Connection(int(sys.argv[2])))
    finally:
        os._exit(0)  # unloading torch would take half a second
