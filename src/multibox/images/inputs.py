"""The image types that the API accepts, and a synthetic input for benchmarks and checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

import cv2
import numpy as np
from PIL import Image

from multibox.boxes.ops import Size
from multibox.images.bit_depth import FEWEST_BITS, DeepPixels
from multibox.images.decode import DecodedImage, from_array, from_pillow, read_image
from multibox.images.jpeg import MinSize
from multibox.utils.errors import MultiboxError
from multibox.utils.paths import StrPath

PictureLike = StrPath | bytes | bytearray | memoryview | Image.Image | np.ndarray | DecodedImage


def is_single_image(value: object) -> bool:
    """Distinguish one image from a collection of images. Several image types are iterable too."""
    encoded_types = str | PathLike | bytes | bytearray | memoryview
    return isinstance(value, encoded_types | Image.Image | np.ndarray | DecodedImage)


def load_image(
    source: object, min_size: MinSize = None, deep_pixels: DeepPixels = FEWEST_BITS
) -> DecodedImage:
    """Convert any supported `source` to a `DecodedImage`. See `read_image` for the options."""
    match source:
        case str() | PathLike():
            return read_image(source, min_size, deep_pixels)
        case bytes() | bytearray() | memoryview():
            return read_image(bytes(source), min_size, deep_pixels)
        case Image.Image():
            return from_pillow(source, deep_pixels)
        case np.ndarray():
            return from_array(source)
        case DecodedImage():
            return source
        case MultiboxError():  # returned by `snapshot_image`
            raise source
    raise MultiboxError(
        "An image must be a path, a file's bytes, a PIL image or a NumPy array, "
        f"not {type(source).__name__}."
    )


def snapshot_image(source: object, deep_pixels: DeepPixels) -> object:
    """Copy a mutable `source` for deferred processing. A read error is returned, not raised.

    Cameras reuse one buffer for all frames, and Pillow reuses one image for an animation.
    """
    try:
        with wrap_memory_errors(source):
            match source:
                case np.ndarray():
                    return source.copy(order="K")
                case DecodedImage(pixels, size):
                    return DecodedImage(pixels.copy(), size)
                case bytearray() | memoryview():
                    return bytes(source)
                case Image.Image():
                    return from_pillow(source, deep_pixels)
    except MultiboxError as error:
        return error
    return source


@contextmanager
def wrap_memory_errors(source: object) -> Iterator[None]:
    """Convert out-of-memory errors to a `MultiboxError` for `source`, so a batch can continue."""
    try:
        yield
    except (MemoryError, cv2.error) as error:
        if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
            raise
        name = source if isinstance(source, str | PathLike) else "The image"
        raise MultiboxError(f"{name}: there is not enough memory to process it.") from error


def generate_test_image(size: Size, seed: int = 0) -> np.ndarray:
    """Generate multi-scale RGB noise. Like a photo, it compresses poorly and excites all layers."""
    rng = np.random.default_rng(seed)
    octaves = [
        cv2.resize(rng.standard_normal((cells, cells, 3), np.float32), size) * 90 / cells**0.4
        for cells in (3, 9, 27, 81, 243)
    ]
    return (128 + np.sum(octaves, 0)).clip(0, 255).astype(np.uint8)
