import json
import subprocess
import sys
from pathlib import Path

import pytest

from ridgeline.common.subprocess_rpc import ProcessOptions
from ridgeline.errors import InputError
from ridgeline.runs.code_snapshot import get_process_options
from ridgeline.runs.run import read_run


class ForkClient:
    """Replaces the dispatcher and the RPC subprocesses with the children of `fork_server`."""

    def __init__(self, server, reply_path):
        self._server = server
        self._reply_path = reply_path

    def call_function(self, function, options=None, /, **arguments):
        """Returns the last item that `function` yields."""
        assert self._send_request(function, options or ProcessOptions(), arguments) == 0
        reply = json.loads(self._reply_path.read_text())
        if "error" in reply:
            raise InputError(reply["error"])
        return reply["items"][-1]

    def execute_worker(self, path, signal_number=0, signal_step=2):
        """Train the queued run at `path`. Its environment sends `signal_number` to the worker."""
        run = read_run(path)
        assert run.state == "queued"
        options = get_process_options(run, frozen_engine=False)
        variables = {"SIGNAL_NUMBER": str(int(signal_number)), "SIGNAL_STEP": str(signal_step)}
        options = options._replace(variables=options.variables | variables)
        self._send_request(
            "worker", options, {"path": str(path), "lease_token": run.status.lease_token}
        )
        return read_run(path)

    def _send_request(self, function, options, arguments):
        request = {
            "function": function,
            "arguments": arguments,
            "environment": options.make_environment(),
            "working_directory": options.working_directory or str(Path.cwd()),
            "reply_path": str(self._reply_path),
        }
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return int(self._server.stdout.readline())


@pytest.fixture(scope="session")
def fork_server():
    command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:
        yield server


@pytest.fixture
def forks(fork_server, monkeypatch, tmp_path):
    """Launches from this process stay queued until the test calls `execute_worker`."""
    client = ForkClient(fork_server, tmp_path / "reply.json")
    monkeypatch.setattr("ridgeline.scheduler.daemon._spawn", lambda *arguments: None)
    monkeypatch.setattr("ridgeline.scheduler.validation.call_in_subprocess", client.call_function)
    return client
