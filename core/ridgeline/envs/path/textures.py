"""Procedural block textures. None is taken from Minecraft.

A tile is 16x16 texels. Before packing it is a (16, 16, 3) float array with values from 0 to 255.
"""

import functools
import random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TILE_SIZE = 16
MIPMAP_LEVELS = 5
"""Mipmaps of size 16, 8, 4, 2 and 1, each upsampled to 16 so that all levels index alike."""
RANDOM_TILE_COUNT = 512

Color = tuple[float, float, float]
Shades = NDArray[np.float64]
Tile = NDArray[np.float64]


class TextureIndices(NamedTuple):
    """The atlas index of each surface's tile."""

    lane: int
    goal: int
    ground: int
    sky: int


NAMED_TEXTURE_SETS = ("classic", "desert", "tundra", "cavern")
"""`classic` resembles the mission in Minecraft. The others are held out to evaluate transfer:
`random` has neither their tiles nor their patterns of bricks, planks and cobbles."""
_NAMED_TILE_COUNT = len(NAMED_TEXTURE_SETS) * len(TextureIndices._fields)


def sample_texture_indices(name: str, rng: random.Random) -> TextureIndices:
    surface_count = len(TextureIndices._fields)
    if name == "random":
        random_tiles = range(_NAMED_TILE_COUNT, _NAMED_TILE_COUNT + RANDOM_TILE_COUNT)
        return TextureIndices(*rng.sample(random_tiles, surface_count))
    start = NAMED_TEXTURE_SETS.index(name) * surface_count
    return TextureIndices(*range(start, start + surface_count))


@functools.cache
def build_texture_atlas(with_random: bool) -> NDArray[np.uint32]:
    """Return (tiles, MIPMAP_LEVELS, 256) packed texels, with red in the low byte."""
    generator = _TileGenerator()
    tiles = [
        # classic
        _apply_color((126, 126, 126), generator.make_stone()),
        _apply_color((246, 214, 62), generator.make_ingot()),
        _apply_color((98, 146, 60), generator.make_speckle()),
        generator.make_sky((126, 170, 255), (244, 247, 255)),
        # desert
        _apply_color((160, 84, 64), generator.make_bricks()),
        _apply_color((72, 214, 116), generator.make_ingot()),
        _apply_color((219, 207, 160), generator.make_speckle()),
        generator.make_sky((150, 190, 240), (255, 248, 230)),
        # tundra
        _apply_color((168, 134, 82), generator.make_planks()),
        _apply_color((44, 78, 178), generator.make_ingot()),
        _apply_color((226, 236, 242), generator.make_stone()),
        generator.make_sky((158, 168, 188), (214, 218, 226)),
        # cavern
        _apply_color((196, 200, 160), generator.make_cobbles()),
        _apply_color((100, 220, 214), generator.make_ingot()),
        _apply_color((112, 48, 46), generator.make_cobbles()),
        generator.make_sky((46, 18, 22), (84, 34, 30)),
    ]
    if with_random:
        tiles += [generator.make_random_tile() for _ in range(RANDOM_TILE_COUNT)]
    return _build_mipmaps(np.stack(tiles).clip(0, 255).astype(np.float32))


class _TileGenerator:
    """Generates seamless patterns. `Shades` are brightness factors near 1."""

    def __init__(self) -> None:
        # Unlike NumPy's generators, `random.random` guarantees the same sequence in every version.
        self.random = random.Random(1).random

    def make_noise(self, height: int = 1, width: int = 1) -> Shades:
        """Return uniform noise in [-1, 1), constant on patches of `height` x `width` texels."""
        patches = [
            [self.random() for _ in range(TILE_SIZE // width)] for _ in range(TILE_SIZE // height)
        ]
        shades: Shades = 2 * np.array(patches) - 1
        return shades.repeat(height, axis=0).repeat(width, axis=1)

    def make_speckle(self) -> Shades:
        fine, medium, coarse = self.make_noise(), self.make_noise(2, 2), self.make_noise(4, 4)
        return 1 + 0.13 * fine + 0.08 * medium + 0.07 * coarse

    def make_stone(self) -> Shades:
        streaks = self.make_noise(1, 4) + np.roll(self.make_noise(1, 4), 2, axis=1)
        streaks += 0.6 * self.make_noise()
        return 1 + 0.085 * np.round(streaks * 1.1)

    def make_ingot(self) -> Shades:
        rows, columns = np.indices((TILE_SIZE, TILE_SIZE))
        highlights = np.isin(rows + columns, (7, 8, 11, 22))
        shades: Shades = 1 + 0.03 * self.make_noise() + 0.2 * highlights
        shades[1, :] = shades[:, 1] = 1.25
        shades[-2, :] = shades[:, -2] = 0.9
        shades[[0, -1], :] = shades[:, [0, -1]] = 0.78
        return shades

    def make_bricks(self) -> Shades:
        rows, columns = np.indices((TILE_SIZE, TILE_SIZE))
        mortar = (rows % 4 == 3) | ((columns + 4 * (rows // 4)) % 8 == 7)
        return np.where(mortar, 1.35, 0.95 + 0.08 * self.make_noise(1, 2))

    def make_planks(self) -> Shades:
        rows, columns = np.indices((TILE_SIZE, TILE_SIZE))
        seams = (rows % 4 == 3) | (columns == 7 * (rows // 4) % TILE_SIZE)
        return np.where(seams, 0.66, 1.04 + 0.08 * self.make_noise(1, 4))

    def make_cobbles(self) -> Shades:
        centers = TILE_SIZE * np.array([[self.random(), self.random()] for _ in range(10)])
        coordinates = np.indices((TILE_SIZE, TILE_SIZE))
        offsets = coordinates[None] - centers[:, :, None, None]  # (10, 2, 16, 16)
        wrapped = (offsets + TILE_SIZE / 2) % TILE_SIZE - TILE_SIZE / 2
        nearest, second = np.sort(np.linalg.norm(wrapped, axis=1), axis=0)[:2]
        shades = 1.14 - 0.04 * nearest + 0.05 * self.make_noise()
        return np.where(second - nearest < 0.9, 0.68, shades)

    def make_sky(self, clear: Color, cloud: Color) -> Tile:
        density = self.make_noise(2, 2) + np.roll(self.make_noise(2, 4), 1, axis=0)
        cloud_mask = density + 0.4 * self.make_noise() > 0.6
        return np.where(cloud_mask[:, :, None], cloud, clear).astype(np.float64)

    def make_random_tile(self) -> Tile:
        """Return a tile with a random color, noise scale and contrast."""
        color = (255 * self.random(), 255 * self.random(), 255 * self.random())
        patch_shape = [2 ** int(3.5 * self.random()) for _ in range(2)]
        shades = 1 + 0.35 * self.random() * self.make_noise(*patch_shape)
        shades += 0.2 * self.random() * self.make_noise()
        # Desaturate: real materials are closer to gray than a uniformly sampled color.
        tile = _apply_color(color, shades)
        mixed: Tile = tile + (tile.mean(axis=2, keepdims=True) - tile) * self.random() ** 2
        return mixed


def _apply_color(color: Color, shades: Shades) -> Tile:
    return np.multiply.outer(shades, color)


def _build_mipmaps(tiles: NDArray[np.float32]) -> NDArray[np.uint32]:
    texels = np.empty((len(tiles), MIPMAP_LEVELS, TILE_SIZE, TILE_SIZE), dtype=np.uint32)
    for level in range(MIPMAP_LEVELS):
        patch_size = 2**level
        size = TILE_SIZE // patch_size
        means = tiles.reshape(-1, size, patch_size, size, patch_size, 3).mean(axis=(2, 4))
        packed = means.round().astype(np.uint32) @ np.array([1, 1 << 8, 1 << 16], dtype=np.uint32)
        texels[:, level] = packed.repeat(patch_size, axis=1).repeat(patch_size, axis=2)
    return texels.reshape(len(tiles), MIPMAP_LEVELS, TILE_SIZE * TILE_SIZE)
