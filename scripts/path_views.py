"""Render the image in docs/path.md: three pitches, then the texture sets."""

from pathlib import Path

import numpy as np
from PIL import Image

from ridgeline.envs.base import View
from ridgeline.envs.path.simulator import Simulator
from ridgeline.settings.environments import PathSettings

ZOOM, BORDER = 2, 3
ROWS = (
    [PathSettings(pitch=pitch) for pitch in (0, -30, -45)] + [PathSettings(textures=("random",))],
    [
        PathSettings(pitch=-30, textures=(name,))
        for name in ("desert", "tundra", "cavern", "random")
    ],
)


def render_tile(settings: PathSettings, seed: int) -> np.ndarray:
    envs, env_indices = Simulator(settings, 1, seed), np.arange(1)
    envs.reset(env_indices)
    envs.bodies[["z", "yaw"]] = 2.5, 18
    frame = envs.observe(View(), env_indices)[0].repeat(ZOOM, axis=0).repeat(ZOOM, axis=1)
    return np.pad(frame, [(BORDER, BORDER), (BORDER, BORDER), (0, 0)], constant_values=255)


if __name__ == "__main__":
    image = np.vstack(
        [
            np.hstack([render_tile(settings, seed) for settings in row])
            for seed, row in enumerate(ROWS)
        ]
    )
    Image.fromarray(image).save(Path(__file__).parents[1] / "docs/images/path.png", optimize=True)
