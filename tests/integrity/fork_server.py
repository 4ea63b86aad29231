"""Executes workers and RPC functions in forks of one process, so that torch is imported once.

Each line of stdin is a request. Each gets one line on stdout after its child process has exited.
"""

import json
import os
import pkgutil
import sys
from pathlib import Path

import msgspec
import torch

from ridgeline import SNAPSHOT_VARIABLE
from ridgeline.common.snapshot_importer import mount_snapshot
from ridgeline.errors import InputError
from ridgeline.runs import lease
from ridgeline.runs.directory import RunDirectory
from ridgeline.training import supervisor


def execute_request(request):
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["working_directory"])
    if SNAPSHOT_VARIABLE in os.environ:
        mount_snapshot()
    arguments = request["arguments"]
    if request["function"] == "worker":
        supervisor.ensure_dispatcher = lambda: None
        supervisor.supervise_run(
            RunDirectory(Path(arguments["path"])), arguments["lease_token"], "cpu"
        )
    try:
        reply = {"items": list(pkgutil.resolve_name(request["function"])(**arguments))}
    except InputError as error:
        reply = {"error": str(error)}
    Path(request["reply_path"]).write_bytes(msgspec.json.encode(reply))
    os._exit(0)


def serve_requests():
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # the first optimizer imports for seconds
    # A pause during the first update would otherwise race with the exit that saves nothing.
    lease.REQUEST_POLL_SECONDS = 600
    for module in ("training.trainer", "inference.evaluation", "agents.a3c.agent", "envs.gym"):
        pkgutil.resolve_name(f"ridgeline.{module}")
    for line in sys.stdin:
        if not (pid := os.fork()):
            execute_request(json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    serve_requests()
