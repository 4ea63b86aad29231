"""Image resizing and greyscale conversion. H, W, C image height, width and channels."""

from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

ImageArray = NDArray[np.uint8]
"""(H, W, C), where C is 1 for grey and 3 for RGB."""

MIN_IMAGE_SIZE = 16
"""A uint8 array with a smaller height or width is a symbolic grid, and is read as a vector."""


def preprocess_image(
    image: ImageArray, size: int | tuple[int, int] | None, grey: bool
) -> ImageArray:
    """Convert to greyscale if `grey`, then resize by area to `size`. It may return `image`."""
    if grey and image.shape[2] == 3:
        image = cast(ImageArray, cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
    sides = (size, size) if isinstance(size, int) else size
    if size and sides and image.shape[:2] != sides:
        if image.ndim == 3 and image.shape[2] > 4:  # OpenCV's limit for this interpolation
            channels = np.split(image, image.shape[2], axis=2)
            return np.dstack([preprocess_image(channel, size, grey) for channel in channels])
        image = cast(ImageArray, cv2.resize(image, sides[::-1], interpolation=cv2.INTER_AREA))
    return np.atleast_3d(image)


def convert_to_rgb(image: ImageArray) -> ImageArray:
    """For display: the first 3 channels if there are 3 or a multiple of 3, else the first one."""
    return image[..., :3] if image.shape[2] % 3 == 0 else image[..., :1].repeat(3, axis=2)


def get_preprocessed_shape(shape: tuple[int, ...], size: int | None, grey: bool) -> tuple[int, ...]:
    """The shape that `preprocess_image` returns for an image of `shape`."""
    return (size or shape[0], size or shape[1], 1 if grey and shape[2] == 3 else shape[2])


def get_image_shape(space: Any) -> tuple[int, ...] | None:
    """(H, W, C), if a Gymnasium space holds greyscale or RGB images."""
    if space.dtype != np.uint8 or len(space.shape or ()) < 2:
        return None
    sides, channels = space.shape[:2], space.shape[2:] or (1,)
    return sides + channels if min(sides) >= MIN_IMAGE_SIZE and channels in [(1,), (3,)] else None
