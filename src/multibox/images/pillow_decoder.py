"""Decoding with Pillow, under this package's format allowlist and pixel limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image

from multibox.boxes.ops import Size
from multibox.images.bands import Bands, split_alpha
from multibox.images.transforms import ORIENTATION_TRANSFORMS, iter_strips

MAX_PIXELS = 250_000_000  # more than any camera produces; 750 MB when decoded
# An allowlist: Pillow supports many more formats, and runs external programs for some of them.
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
_pixel_limit_lock = RLock()


def open_image(file: BinaryIO, page_index: int = 0) -> Image.Image:
    """Open `file` lazily, enforcing `MAX_PIXELS` instead of Pillow's lower limit."""
    try:
        image = Image.open(file, formats=PILLOW_FORMATS)
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        with _override_pixel_limit():
            image = Image.open(file, formats=PILLOW_FORMATS)
    if page_index:
        with _override_pixel_limit():
            image.seek(page_index)
    check_pixel_limit(image.size)
    return image


def check_pixel_limit(size: Size) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


def get_orientation(image: Image.Image) -> int:
    # Call the base class method: the PNG override decodes the whole image to search for EXIF.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in ORIENTATION_TRANSFORMS else 1


def is_16_bit_color(image: Image.Image) -> bool:
    """Detect images of which Pillow keeps only the high byte, making 12-bit data nearly black."""
    raw_modes = str([tile.args for tile in getattr(image, "tile", ())])
    return image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA") and ";16" in raw_modes


def is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def decode_16_bit_png(file: BinaryIO, image: Image.Image) -> Bands | None:
    """Decode `file` with OpenCV if `image`, its header, is that of a 16-bit color PNG."""
    if not is_16_bit_color(image):
        return None
    orientation = get_orientation(image)
    file.seek(0)
    bgra = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if bgra is None:
        raise ValueError("it is truncated or damaged")
    # Alpha is the high byte of the fourth little-endian sample.
    alpha = bgra.view(np.uint8)[..., 7:] if bgra.shape[2] == 4 else None
    return Bands(bgra[..., 2::-1], alpha, orientation)


def decode_with_pillow(image: Image.Image) -> Bands:
    # Pillow applies the orientation of a TIFF on loading, and then removes the tag.
    orientation = 1 if image.format == "TIFF" else get_orientation(image)
    _load_pixels(image)
    if is_high_bit_depth(image):
        return Bands(np.asarray(image)[..., None], None, orientation)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
    for rows in iter_strips(pixels.shape):
        strip = image.crop((0, rows.start, image.width, rows.stop))
        pixels[rows] = np.asarray(strip if strip.mode == mode else strip.convert(mode))
    return split_alpha(pixels, orientation)


def _load_pixels(image: Image.Image) -> None:
    """Call `image.load`, in which some plugins check Pillow's pixel limit, or half of it, again."""
    if 2 * image.width * image.height <= (Image.MAX_IMAGE_PIXELS or 2 * MAX_PIXELS):
        image.load()
    else:
        with _override_pixel_limit():
            image.load()


@contextmanager
def _override_pixel_limit() -> Iterator[None]:
    """Raise Pillow's process-wide pixel limit, for one oversized image at a time."""
    with _pixel_limit_lock:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, 2 * MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit
