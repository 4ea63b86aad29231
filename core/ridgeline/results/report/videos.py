"""A report's videos and first-person views, rendered in subprocesses that import torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ridgeline.common.subprocess_rpc import SubprocessCall
from ridgeline.errors import InputError
from ridgeline.results.groups import (
    RunGroup,
)
from ridgeline.runs.checkpoints import list_checkpoint_paths
from ridgeline.runs.code_snapshot import get_process_options
from ridgeline.runs.run import Run, read_run

MAX_VIEWS = 6

MAX_VIDEOS = 48

_VIDEO_MODULE = "ridgeline.inference.video"


class Video(NamedTuple):
    run: Run
    label: str
    gif: bytes
    step: int
    """The step of the checkpoint that was recorded."""
    frames: int
    episode: dict[str, Any] | None
    """None if the episode outlasted the video."""

    @property
    def caption(self) -> str:
        if not self.episode:
            return f"the first {self.frames} steps"
        outcome = f"{self.episode['outcome']}, " if "outcome" in self.episode else ""
        return f"{outcome}score {self.episode['score']:,.4g} in {self.frames} steps"


def fetch_pitch_views(groups: Sequence[RunGroup]) -> dict[float, bytes]:
    """Render the first observation at each pitch of the path `groups` as a PNG, in a subprocess."""
    pitches = list(dict.fromkeys(group.settings["env.pitch"] for group in groups))[:MAX_VIEWS]
    course = groups[0].settings["env.course"]
    with SubprocessCall(
        f"{_VIDEO_MODULE}:render_pitch_views", course=course, pitches=pitches
    ) as images:
        return dict(zip(pitches, images, strict=True))


def fetch_videos(groups: Sequence[RunGroup], report_progress: Callable[[str], None]) -> list[Video]:
    """Record each run that has a checkpoint. Beyond `MAX_VIDEOS`, lower seeds take precedence."""
    candidates = [
        (rank, group.label, run)
        for group in groups
        for rank, run in enumerate(
            run for run in group.runs if list_checkpoint_paths(run.directory)
        )
    ]
    selected_ids = {
        run.id for _, _, run in sorted(candidates, key=lambda entry: entry[0])[:MAX_VIDEOS]
    }
    if len(candidates) > MAX_VIDEOS:
        report_progress(
            f"Recording only {MAX_VIDEOS} of {len(candidates):,} videos. "
            "Select fewer runs for the rest."
        )
    selected = [(label, run) for _, label, run in candidates if run.id in selected_ids]
    batches: dict[tuple[str, object], list[tuple[str, Run]]] = {}
    for label, run in selected:  # one subprocess per code snapshot
        stored = read_run(run.directory.path)
        if stored.step > run.step and run.state == "finished":
            report_progress(
                f"No video of {run.id} at step {run.step:,}: its extension replaced those weights."
            )
        else:
            code = stored.metadata.source_hash, stored.metadata.engine_snapshot
            batches.setdefault(code, []).append((label, run))
    videos = []
    for batch in batches.values():
        for (label, run), recording in zip(
            batch, _record_batch([r for _, r in batch]), strict=True
        ):
            if "error" in recording:
                report_progress(f"No video of {run.id}: {recording['error']}")
            elif recording:
                videos.append(Video(run, label, **recording))
                report_progress(f"Recorded {run.id} ({len(videos)} of {len(selected)})")
    return videos


def _record_batch(runs: Sequence[Run]) -> Iterator[dict[str, Any]]:
    """Yield the fields of a `Video`, or an `error`, for each of `runs`, which share a snapshot."""
    try:
        options = get_process_options(read_run(runs[0].directory.path))
    except InputError as error:
        yield from [{"error": str(error)}] * len(runs)
        return
    with SubprocessCall(
        f"{_VIDEO_MODULE}:render_videos", options, paths=[str(r.directory.path) for r in runs]
    ) as recordings:
        yield from recordings
