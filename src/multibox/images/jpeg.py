"""JPEG decoding, at a reduced scale if the caller needs fewer pixels."""

from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import simplejpeg

from multibox.boxes.ops import Size
from multibox.images.pillow_decoder import MAX_PIXELS, decode_with_pillow, open_image

MinSize = Size | Callable[[Size], Size] | None  # a size, or a function of the upright image size


def read_plain_jpeg_size(file: BinaryIO) -> Size | None:
    """Return the size of a JPEG with a short header and no orientation. This bypasses Pillow."""
    header = file.read(4096)
    if b"Exif" not in header and b"Orientation" not in header:
        with suppress(ValueError, KeyError):
            height, width, color_space, _ = simplejpeg.decode_jpeg_header(header)
            if color_space in ("YCbCr", "Gray") and 0 < width * height <= MAX_PIXELS:
                return width, height
    return None


def get_jpeg_factor(size: Size, min_size: MinSize) -> int:
    """Return the largest DCT downscale factor that keeps `size` at or above `min_size`."""
    min_size = min_size(size) if callable(min_size) else min_size or size
    max_factor = min(size[0] / max(min_size[0], 1), size[1] / max(min_size[1], 1))
    return next((factor for factor in (8, 4, 2) if factor <= max_factor), 1)


def decode_jpeg(file: BinaryIO, size: Size, factor: int) -> np.ndarray:
    """Decode with simplejpeg, which gives Pillow's pixels in 75% of the time but is stricter."""
    width, height = (-(-side // factor) for side in size)
    file.seek(0)
    try:
        return simplejpeg.decode_jpeg(
            file.read(), min_width=width, min_height=height, min_factor=factor
        )
    except ValueError as error:  # often harmless padding between markers, which Pillow accepts
        if "premature end" in str(error).lower():
            raise ValueError("it is truncated") from error
    image = open_image(file)
    image.draft(None, (width, height))
    return decode_with_pillow(image).color
