"""Images for a report: the view at each pitch, and a video of each trained agent.

The path is always rendered in the simulator, so a report never connects to Minecraft.
"""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ridgeline.common.images import convert_to_rgb
from ridgeline.envs.base import ImageSpace, View
from ridgeline.envs.factory import make_envs
from ridgeline.inference.evaluation import load_agent, play_episodes
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.run import read_run
from ridgeline.settings.environments import AtariSettings, PathSettings
from ridgeline.training.runtime import configure_torch_process, describe_error

MAX_VIDEO_FRAMES = 450
_FINAL_FRAME_MILLISECONDS = 1000


def render_pitch_views(course: str, pitches: list[float]) -> Iterator[bytes]:
    """In a subprocess: yields a PNG of the first observation at each pitch."""
    env_indices = np.array([0])
    for pitch in pitches:
        envs = make_envs(PathSettings(course=course, pitch=pitch), 1, 0, training=False)
        envs.reset(env_indices)
        file = io.BytesIO()
        _to_pil_image(envs.observe(View(), env_indices)[0]).save(file, "PNG")
        yield file.getvalue()


def render_videos(paths: list[str]) -> Iterator[dict[str, Any]]:
    """In a subprocess: yields for each run the fields of a video, or else an `error`."""
    configure_torch_process()
    for path in paths:
        try:
            yield _render_video(RunDirectory(Path(path)))
        except Exception as error:  # a user's agent may raise anything; other videos continue
            yield {"error": describe_error(error)}


def _render_video(directory: RunDirectory) -> dict[str, Any]:
    """The first evaluation episode, whatever its outcome, up to `MAX_VIDEO_FRAMES` steps."""
    on_path = read_run(directory.path).flat.get("env.kind") == "path"
    settings, agent, step = load_agent(directory, {"env.backend": "simulator"} if on_path else None)
    frames: list[Image.Image] = []
    episode = None
    for current in itertools.islice(play_episodes(agent, settings, 1), MAX_VIDEO_FRAMES):
        envs = current.senses.envs
        if not frames and not isinstance(envs.get_observation_space(View()), ImageSpace):
            return {}
        frames.append(_to_pil_image(envs.observe(View(), current.env_indices)[0]))
        episode = current.outcome.episodes.get(0)
    milliseconds = 70 if isinstance(settings.env, AtariSettings) else 100  # about real time
    durations = [milliseconds] * (len(frames) - 1) + [_FINAL_FRAME_MILLISECONDS]
    first, *rest = frames
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return {"gif": file.getvalue(), "step": step, "frames": len(frames), "episode": episode}


def _to_pil_image(pixels: NDArray[np.uint8]) -> Image.Image:
    """From an observation (H, W, C)."""
    return Image.fromarray(convert_to_rgb(pixels))
