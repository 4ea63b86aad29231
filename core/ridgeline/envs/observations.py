"""Converting the observations of any Gymnasium space to one uint8 image or one float32 vector.

The declared space alone decides the conversion. N environments, F vector features, S stacked
frames; H, W, C image height, width and channels.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ridgeline.common.images import MIN_IMAGE_SIZE, ImageArray, get_image_shape, preprocess_image
from ridgeline.envs.base import ImageSpace, Normalize, View, get_space_name
from ridgeline.errors import InputError
from ridgeline.settings.environments import ObservationMode

MAX_GRID_SIZE = 31
"""In mode `auto`, an array whose height and width are at most this is a symbolic grid."""
LEVELS_PER_UNIT = 32
"""Grey levels per unit of a vector feature that is drawn in an image. 0 is level 128."""

_MAX_IMAGE_RANGE = 1e9
"""Wider bounds are a dtype's limits, and give no scale."""
_MIN_FLOAT_STD = 1e-8
_LAYOUTS = {2: ("HW",), 3: ("HWC", "CHW"), 4: ("SHWC", "SCHW")}


class Component(NamedTuple):
    """A leaf of a tree of `Dict` and `Tuple` spaces."""

    path: tuple[Any, ...]
    space: Any

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def select_value(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def describe(self, reading: str) -> str:
        """`reading`, after the component's key and its declared type."""
        space, prefix = self.space, ".".join(map(str, self.path)) + ": " * bool(self.path)
        if isinstance(space, spaces.Box):
            return f"{prefix}{space.dtype} {space.shape} as {reading}"
        return f"{prefix}{get_space_name(space)} as {reading}"


class ImageReader:
    """Converts one component to uint8 frames (H, W, C), scaled from its bounds to 0-255."""

    def __init__(self, component: Component, layout: str, *, rescale: bool = True) -> None:
        """`layout` names the component's axes, such as `CHW`."""
        self.component, self._layout = component, layout
        space, axes = component.space, layout + "".join(a for a in "SC" if a not in layout)
        self._expanded_shape = space.shape + (1,) * (4 - len(layout))
        self._axis_order = [axes.index(axis) for axis in "SHWC"]
        self.frame_count, *self.frame_shape = (self._expanded_shape[i] for i in self._axis_order)
        low, high = self._arrange(space.low).astype(float), self._arrange(space.high).astype(float)
        self._is_scaled = rescale and bool(low.any() or (high != 255).any())
        self._low = low.astype(np.float32)
        self._gain = (255 / np.where(high > low, high - low, np.inf)).astype(np.float32)

    def count_channels(self, grey: bool) -> int:
        channels = self.frame_shape[2]
        return int(self.frame_count * (1 if grey and channels == 3 else channels))

    def read_frames(self, observation: Any) -> ImageArray:
        """A new array (S, H, W, C): an environment may reuse its buffer."""
        frames = self._arrange(self.component.select_value(observation))
        if self._is_scaled:
            frames = (frames - self._low) * self._gain
        if frames.dtype != np.uint8:
            frames = (frames + np.float32(0.5)).clip(0, 255)
        return frames.astype(np.uint8, order="C")

    def describe(self) -> str:
        space = self.component.space
        scaling = f", scaled from [{space.low.min():g}, {space.high.max():g}]" * self._is_scaled
        return self.component.describe(f"an image ({', '.join(self._layout)}){scaling}")

    def _arrange(self, array: Any) -> NDArray[Any]:
        return np.asarray(array).reshape(self._expanded_shape).transpose(self._axis_order)


class ObservationParts(NamedTuple):
    """One observation, independent of any `View`."""

    images: list[ImageArray]
    """(S, H, W, C) for each image component."""
    vector: NDArray[np.float32]
    """(F,): the other components, flattened and concatenated."""


class ObservationAdapter:
    """Reads each component of a space as an image or a vector, and skips text.

    Several images are resized alike and concatenated as channels. If there are both images and
    vectors, the vector is drawn in further channels, so that any image encoder can read it.
    """

    def __init__(self, space: spaces.Space[Any], mode: ObservationMode) -> None:
        self.images: list[ImageReader] = []
        self.vectors: list[Component] = []
        self._texts: list[Component] = []
        for component in _iterate_components(space, ()):
            if isinstance(component.space, spaces.Text) or _has_string_dtype(component.space):
                self._texts.append(component)
            elif not _is_flattenable(component.space):
                raise InputError(
                    f"{component.name} is a {type(component.space).__name__} space, which has no "
                    "fixed size. Convert or remove it with a wrapper in env.wrappers."
                )
            elif layout := _find_image_layout(component, mode):
                self.images.append(ImageReader(component, layout, rescale=mode != "legacy"))
            else:
                self.vectors.append(component)
        if not self.images and not self.vectors:
            raise InputError(
                "The observation has only text, which no agent reads. Encode it as numbers with "
                "a wrapper in env.wrappers."
            )
        sizes = [spaces.flatdim(component.space) for component in self.vectors]
        self.feature_count = sum(sizes)
        self._slices = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *sizes]))]
        self.min_stds = np.repeat([_get_min_std(c.space) for c in self.vectors], sizes)
        """(F,): as `Envs.min_feature_stds`."""

    def get_shape(self, view: View) -> tuple[int, ...]:
        if not self.images:
            return (self.feature_count,)
        height, width = (view.size, view.size) if view.size else self.images[0].frame_shape[:2]
        channels = sum(reader.count_channels(view.grey) for reader in self.images)
        return height, width, channels + _count_planes(self.feature_count, height, width)

    def get_space(self, view: View) -> spaces.Box:
        if self.images:
            return ImageSpace(self.get_shape(view))
        flat = spaces.flatten_space(spaces.Tuple(component.space for component in self.vectors))
        assert isinstance(flat, spaces.Box)
        with np.errstate(over="ignore"):  # float64 bounds beyond float32's range become infinite
            return spaces.Box(flat.low.astype(np.float32), flat.high.astype(np.float32))

    def split_observation(self, observation: Any) -> ObservationParts:
        vector = np.empty(self.feature_count, np.float32)
        for component, columns in zip(self.vectors, self._slices, strict=True):
            value = component.select_value(observation)
            if type(value) is np.ndarray and type(component.space) is spaces.Box:
                vector[columns] = value.ravel()  # `spaces.flatten` is several times slower
            else:
                vector[columns] = np.asarray(spaces.flatten(component.space, value))
        return ObservationParts([reader.read_frames(observation) for reader in self.images], vector)

    def build_batch(
        self, rows: Sequence[ObservationParts], view: View, normalize: Normalize | None = None
    ) -> NDArray[Any]:
        """Images (N, H, W, C) or vectors (N, F). `normalize` is applied to the vector features."""
        vectors = np.array([row.vector for row in rows], np.float32)
        vectors = vectors.reshape(len(rows), self.feature_count)
        if normalize:
            vectors = normalize(vectors)
        if not self.images:
            return vectors
        height, width, _ = shape = self.get_shape(view)
        batch, channel = np.empty((len(rows), *shape), np.uint8), 0
        for output, row in zip(batch, rows, strict=True):
            channel = 0
            for frame in itertools.chain(*row.images):
                image = preprocess_image(frame, (height, width), view.grey)
                output[..., channel : channel + image.shape[2]] = image
                channel += image.shape[2]
        if self.feature_count and rows:
            levels = (vectors * LEVELS_PER_UNIT + 128.5).clip(0, 255).astype(np.uint8)
            batch[..., channel:] = levels[:, _map_pixels(self.feature_count, height, width)]
        return batch

    def describe(self, is_normalized: bool) -> str:
        """How each component is read, for the user."""
        readings = [reader.describe() for reader in self.images]
        for component in self.vectors:
            count = spaces.flatdim(component.space)
            is_scaled = is_normalized and _get_min_std(component.space)
            kind = "one-hot " if isinstance(component.space, _CATEGORICAL_SPACES) else ""
            reading = f"{count} {'normalized ' if is_scaled else kind}feature{'s' * (count != 1)}"
            readings.append(component.describe(reading + " in image channels" * bool(self.images)))
        readings += [f"{'.'.join(map(str, text.path))}: text, skipped" for text in self._texts]
        return "; ".join(readings)

    def list_range_warnings(self, observation: Any) -> list[str]:
        """One for each image whose values differ, but by too little of its range to learn from."""
        return [
            f"{reader.component.name} uses under 5% of its declared range, so the image has almost "
            "no contrast. Declare its true bounds, or set env.observation=vector."
            for reader in self.images
            if 0 < np.ptp(reader.read_frames(observation)) < 0.05 * 255
        ]

    def validate_observation(self, observation: Any) -> None:
        """Raise `InputError` if reading `observation` by its declared space would corrupt it."""
        image_components = [reader.component for reader in self.images]
        for component in (*image_components, *self.vectors):
            space, value = component.space, component.select_value(observation)
            if space.shape is None:  # OneOf
                continue
            array = np.asarray(value)
            if array.size != math.prod(space.shape) or (
                len(space.shape) > 1
                and array.squeeze().shape != np.empty(space.shape).squeeze().shape
            ):
                problem = f"has shape {array.shape}, and its space declares {space.shape}"
            elif array.dtype.kind not in ("biuf" if space.dtype.kind == "f" else "biu"):
                problem = f"has dtype {array.dtype}, and its space declares {space.dtype}"
            elif component in image_components and not _is_within_bounds(array, space):
                problem = (
                    f"has {array.dtype} values from {array.min():g} to {array.max():g}, and its "
                    f"space declares {space.dtype} from {space.low.min():g} to {space.high.max():g}"
                )
            else:
                continue
            raise InputError(f"{component.name} {problem}. Make observation_space match it.")


_CATEGORICAL_SPACES = (spaces.Discrete, spaces.MultiDiscrete)


def _iterate_components(space: spaces.Space[Any], path: tuple[Any, ...]) -> Iterator[Component]:
    """The leaves of `space`, in the order of `spaces.flatten`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from _iterate_components(child, (*path, key))
    else:
        yield Component(path, space)


def _has_string_dtype(space: spaces.Space[Any]) -> bool:
    """True for custom text spaces, such as MiniGrid's `MissionSpace`."""
    return space.dtype is not None and space.dtype.kind in "US"


def _is_flattenable(space: spaces.Space[Any]) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # a custom space
        return False


def _find_image_layout(component: Component, mode: ObservationMode) -> str | None:
    """The names of the component's axes, if it is an image."""
    space = component.space
    if mode == "legacy":
        return "HWC"[: len(space.shape)] if not component.path and get_image_shape(space) else None
    if mode == "vector" or not isinstance(space, spaces.Box) or len(space.shape) not in _LAYOUTS:
        return None

    def count_pixels(layout: str) -> int:
        return int(space.shape[layout.index("H")] * space.shape[layout.index("W")])

    layout = max(_LAYOUTS[len(space.shape)], key=count_pixels)
    spatial_axes = (layout.index("H"), layout.index("W"))
    sides = [space.shape[axis] for axis in spatial_axes]
    if min(sides) < MIN_IMAGE_SIZE or (mode == "auto" and max(sides) <= MAX_GRID_SIZE):
        return None
    low, high = space.low.astype(float), space.high.astype(float)
    is_bounded = (high / 2 - low / 2 < _MAX_IMAGE_RANGE / 2).all()
    # Bounds that vary along the height or width are those of a table of features.
    if not is_bounded or np.ptp(low, spatial_axes).any() or np.ptp(high, spatial_axes).any():
        return None
    return layout


def _is_within_bounds(array: NDArray[Any], space: spaces.Box) -> bool:
    """With a tolerance for rounding, and for noise that clipping removes."""
    low, high = float(space.low.min()), float(space.high.max())
    tolerance = (high - low) / 2
    return bool(array.min() >= low - tolerance and array.max() <= high + tolerance)


def _get_min_std(space: Any) -> float:
    """Integers are never scaled up, so that clipping does not merge a grid's rare symbols."""
    if not isinstance(space, spaces.Box):
        return 0.0
    return _MIN_FLOAT_STD if space.dtype.kind == "f" else 1.0


def _count_planes(feature_count: int, height: int, width: int) -> int:
    return math.ceil(feature_count / min(height, width) ** 2)


@functools.cache
def _map_pixels(feature_count: int, height: int, width: int) -> NDArray[np.int64]:
    """The feature index of each pixel (H, W, planes): a grid of equal cells in each plane."""
    plane_count = _count_planes(feature_count, height, width)
    side = math.ceil(math.sqrt(feature_count / plane_count))
    rows, columns, planes = np.indices((height, width, plane_count))
    cells = (planes * side + rows * side // height) * side + columns * side // width
    return np.asarray(cells % feature_count)
