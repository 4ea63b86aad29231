"""On PYTHONPATH, this replaces each worker's training with a torch-free fake.

The fake records how it was started, then waits for a request or a command file: `finish`, `fail` or
`crash`, in its run directory or beside the runs directory. While the file `block` exists, it stays
in the phase `starting`.
"""

import fcntl
import json
import os
import signal
import sys
import time

RECORDED_VARIABLES = ("TEST_VARIABLE", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


def fake_train(lease, heartbeat, device):
    path = lease.directory.path
    start = {
        "time": time.time(),
        "device": device,
        "working_directory": os.path.realpath("."),
        "cpus": sorted(os.sched_getaffinity(0)),
        "variables": {name: os.environ.get(name) for name in RECORDED_VARIABLES},
    }
    with (path / "starts.jsonl").open("a") as file:
        print(json.dumps(start), file=file)

    def has_command(command):
        return (path / command).exists() or (path.parents[1] / command).exists()

    while has_command("block"):
        time.sleep(0.03)
    heartbeat.set_fields(phase="training")
    while not heartbeat.request:
        if has_command("fail"):
            raise ZeroDivisionError("injected failure")
        if has_command("crash"):
            os.kill(os.getpid(), signal.SIGSEGV)
        if has_command("finish"):
            return True
        time.sleep(0.03)
    return False


def fail_flock(*arguments):
    number = int(os.environ["FLOCK_ERRNO"])
    raise OSError(number, os.strerror(number))


if "FLOCK_ERRNO" in os.environ:
    fcntl.flock = fail_flock

if "ridgeline.scheduler.dispatcher" in sys.orig_argv and "SHORT_REQUEST_TIMEOUT" in os.environ:
    from ridgeline.scheduler import worker_process

    worker_process.REQUEST_TIMEOUT_SECONDS = 1

if "ridgeline.training.supervisor" in sys.orig_argv:
    from ridgeline.training import supervisor

    sys.argv = sys.orig_argv[sys.orig_argv.index("ridgeline.training.supervisor") :]
    supervisor._train = fake_train
    supervisor.main()
