"""The subprocess behind `watch`, which plays a run's latest checkpoint at the lowest priority.

It only reads the run directory, and imports torch after setting its environment variables.
"""

import os
import time
from collections.abc import Generator
from pathlib import Path
from types import EllipsisType
from typing import Any

import msgspec

from ridgeline.common.playback_messages import PlaybackFrame, PlaybackRequest
from ridgeline.runs.checkpoints import list_checkpoint_paths
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.run import ACTIVE_STATES, read_run

_LOWEST_PRIORITY = 19
_POLL_SECONDS = 0.5


def serve_playback(run: str) -> Generator[PlaybackFrame | str | EllipsisType, Any, None]:
    """Yields a frame for each `PlaybackRequest`, and a status text while it is loading."""
    os.nice(_LOWEST_PRIORITY)
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    directory = RunDirectory(Path(run))
    while not list_checkpoint_paths(directory) and read_run(directory.path).state in ACTIVE_STATES:
        yield "Waiting for the run's first checkpoint…"
        time.sleep(_POLL_SECONDS)
    yield "Loading the newest checkpoint…"
    from ridgeline.inference.playback import PlaybackSession  # torch reads the variables on import

    session, request = PlaybackSession(directory), PlaybackRequest()
    while True:
        if request.steps:
            session.reload_weights()
        if request.steering and session.needs_components:
            yield "Finding the principal components…"
        yield session.handle_request(request)
        request = msgspec.convert((yield ...), PlaybackRequest)
