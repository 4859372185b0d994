"""Geometric transforms: resizing to a network's input size, and EXIF orientation."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from multibox.boxes.ops import Size

# From about this downscale factor, bilinear sampling skips source pixels and fine detail aliases.
_ALIASING_FACTOR = 3
SIZE_DIVISOR = 32  # input sides are multiples of the backbone's largest stride
# An image is stretched by up to this factor rather than padded. That absorbs the rounding of input
# sides, and is within the range of augmentation.
MAX_STRETCH = 1.1
PAD_VALUE = 114  # the gray with which YOLO runtimes pad
STRIP_PIXELS = 2**19  # large images are converted in strips of this size, to bound memory use


class OrientationTransform(NamedTuple):
    """The operations that turn a stored image upright, in order."""

    transpose: bool
    flip_horizontal: bool
    flip_vertical: bool


ORIENTATION_TRANSFORMS = {  # by EXIF orientation
    1: OrientationTransform(False, False, False),
    2: OrientationTransform(False, True, False),
    3: OrientationTransform(False, True, True),
    4: OrientationTransform(False, False, True),
    5: OrientationTransform(True, False, False),
    6: OrientationTransform(True, True, False),
    7: OrientationTransform(True, True, True),
    8: OrientationTransform(True, False, True),
}


def iter_strips(shape: tuple[int, ...]) -> Iterator[slice]:
    """Split the rows of an (H, W, ...) `shape` into slices of about `STRIP_PIXELS` pixels."""
    row_count = max(1, STRIP_PIXELS // max(shape[1], 1))
    return (slice(top, min(top + row_count, shape[0])) for top in range(0, shape[0], row_count))


def orient_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF `orientation` to (H, W, C) pixels."""
    transpose, horizontal, vertical = ORIENTATION_TRANSFORMS[orientation]
    if transpose:
        pixels = cv2.transpose(pixels)
    if horizontal or vertical:
        pixels = cv2.flip(pixels, -1 if horizontal and vertical else int(horizontal))
    return pixels


def orient_boxes(boxes: np.ndarray, sizes: np.ndarray, orientations: np.ndarray) -> None:
    """Apply (N,) EXIF `orientations` in place to (N, 4) `boxes` and their (N, 2) image `sizes`."""
    corners = boxes.reshape(-1, 2, 2)
    transposed, *flips = np.array(list(ORIENTATION_TRANSFORMS.values()))[orientations - 1].T
    corners[transposed] = corners[transposed][..., ::-1]
    sizes[transposed] = sizes[transposed][:, ::-1]
    for axis, flipped in enumerate(flips):
        corners[flipped, :, axis] = sizes[flipped, axis, None] - corners[flipped, ::-1, axis]


def get_min_decode_size(size: Size) -> Size:
    """Return the smallest size that `resize_image` halves to. A decoder may downscale this far."""
    return ceil(_ALIASING_FACTOR * size[0] / 2), ceil(_ALIASING_FACTOR * size[1] / 2)


def fit_size(image_size: Size, input_size: Size) -> Size:
    """Return the largest size within `input_size` with about the aspect ratio of `image_size`."""
    scales = input_size[0] / image_size[0], input_size[1] / image_size[1]
    if max(scales) <= MAX_STRETCH * min(scales):
        return input_size
    width, height = (max(1, round(side * min(scales))) for side in image_size)
    return width, height


def pad_image(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Pad (H, W, 3) `pixels` at the right and bottom to `size`."""
    bottom, right = size[1] - pixels.shape[0], size[0] - pixels.shape[1]
    if not bottom and not right:
        return pixels
    return cv2.copyMakeBorder(
        pixels, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=[PAD_VALUE] * 3
    )


def resize_image(pixels: np.ndarray, size: Size, antialias: bool = False) -> np.ndarray:
    """Resize (H, W, 3) uint8 `pixels` to `size`, without preserving the aspect ratio.

    The default is OpenCV's bilinear sampling, which most SSDs were trained with, after repeatedly
    halving any side that would alias. `antialias` selects Pillow's bilinear filter instead.
    """
    if antialias:
        return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
    while True:
        height, width = pixels.shape[:2]
        fx = 0.5 if width >= _ALIASING_FACTOR * size[0] else 1.0
        fy = 0.5 if height >= _ALIASING_FACTOR * size[1] else 1.0
        if fx == fy == 1.0:
            return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
        # At a scale of exactly 0.5, bilinear sampling averages two adjacent pixels.
        pixels = cv2.resize(pixels, None, fx=fx, fy=fy, interpolation=cv2.INTER_LINEAR)
