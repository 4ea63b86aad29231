"""The worker process of a run: `python -m ridgeline.training.supervisor RUN LEASE_TOKEN`."""

import argparse
import contextlib
import logging
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from ridgeline.errors import RidgelineError
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.lease import Heartbeat, Lease, LeaseLostError
from ridgeline.runs.records import STATE_AFTER_REQUEST, ControlRequest
from ridgeline.runs.run import read_run
from ridgeline.scheduler.daemon import ensure_dispatcher
from ridgeline.training.runtime import describe_error, suspend_gc_for_imports

log = logging.getLogger(__name__)


def supervise_run(directory: RunDirectory, lease_token: str, device: str) -> NoReturn:
    """Acquire the run's lease, train it, record its final state, and exit."""
    lease = Lease(directory, lease_token)
    heartbeat: Heartbeat = Heartbeat(
        lease, exit_early=lambda: _record_exit(lease, heartbeat, False)
    )
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: heartbeat.request_pause())
    lease.acquire(phase="starting")
    heartbeat.start()
    try:
        _record_exit(lease, heartbeat, _train(lease, heartbeat, device))
    except Exception as error:
        _record_exit(lease, heartbeat, error)


def _train(lease: Lease, heartbeat: Heartbeat, device: str) -> bool:
    """Whether the run finished."""
    run = read_run(lease.directory.path)
    run.parse_settings()  # invalid settings fail before the slow import

    # torch takes seconds to import, and by now the run shows as running and can be paused.
    with suspend_gc_for_imports():
        from ridgeline.training.runtime import configure_torch_process, select_device
        from ridgeline.training.trainer import Trainer

    configure_torch_process()
    return Trainer(lease, heartbeat, run, select_device(device)).run()


def _record_exit(lease: Lease, heartbeat: Heartbeat, outcome: bool | Exception) -> NoReturn:
    """Write the final status and exit. `outcome` is the error, or whether the run finished."""
    fields, exit_status = heartbeat.stop(), 1
    try:
        with lease.lock() as status:
            fields |= _get_final_state(
                outcome, lease.directory.read_request(), in_job=bool(status.job_id)
            )
            lease.directory.write_status(status, **fields)
            lease.directory.clear_requests()
        if not status.job_id:
            # The dispatcher may have been killed, and queued runs wait for these resources.
            ensure_dispatcher()
        exit_status = int(isinstance(outcome, Exception))
        sys.stdout.flush()
    except LeaseLostError:
        exit_status = 0
    except Exception as error:
        log.error("Cannot record the final state: %s", describe_error(error))
    finally:
        os._exit(exit_status)  # unloading torch takes half a second, with the GPU not yet free


def _get_final_state(
    outcome: bool | Exception, request: ControlRequest | None, in_job: bool
) -> dict[str, str]:
    if isinstance(outcome, Exception):
        cause = describe_error(outcome)
        log.error(
            "Failed: %s", cause, exc_info=None if isinstance(outcome, RidgelineError) else outcome
        )
        return {"state": "failed", "message": cause}
    if in_job and not outcome and not request:
        log.info("Interrupted by Slurm.")
        return {"state": "queued", "message": "Slurm interrupted its job."}
    state = "finished" if outcome else STATE_AFTER_REQUEST[request or "pause"]
    log.info("%s.", state.capitalize())
    return {"state": state}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("lease_token")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for name in ("ridgeline", __name__):
        logging.getLogger(name).setLevel(logging.INFO)
    with contextlib.suppress(LeaseLostError):
        supervise_run(RunDirectory(arguments.run), arguments.lease_token, arguments.device)


if __name__ == "__main__":
    main()
