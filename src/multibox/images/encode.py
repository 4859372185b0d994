"""Image encoding, in the format that a file suffix names."""

from io import BytesIO

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from multibox.images.decode import JPEG_SUFFIXES

JPEG_QUALITY = 90
MAX_JPEG_SIDE = 65_500

_OPENCV_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".webp")
_PILLOW_FORMATS = {".gif": "GIF", ".ppm": "PPM", ".avif": "AVIF"}
_MAX_SIDES = {
    **dict.fromkeys(JPEG_SUFFIXES, MAX_JPEG_SIDE),
    ".webp": 16_383,
    ".avif": 16_384,
    ".gif": 65_535,
    ".png": 1_000_000,
}


def get_writable_suffix(suffix: str) -> str:
    """Return `suffix` if its format can be encoded, or else `.jpg`."""
    is_supported = suffix.lower() in (*JPEG_SUFFIXES, *_OPENCV_SUFFIXES, *_PILLOW_FORMATS)
    return suffix if is_supported else ".jpg"


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    """Encode RGB uint8 `pixels` in the format of `get_writable_suffix(suffix)`.

    An image with a side that exceeds the format's limit is encoded as TIFF, which has none.
    """
    suffix = get_writable_suffix(suffix).lower()
    if suffix in _MAX_SIDES and max(pixels.shape) > _MAX_SIDES[suffix]:
        return _encode_with_pillow(pixels, "TIFF", compression="tiff_deflate")
    if suffix in JPEG_SUFFIXES:
        pixels = np.ascontiguousarray(pixels)
        return simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, colorsubsampling="420")
    if suffix in _PILLOW_FORMATS:  # AVIF takes seconds at its default speed
        return _encode_with_pillow(pixels, _PILLOW_FORMATS[suffix], speed=10)
    return cv2.imencode(suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()


def _encode_with_pillow(pixels: np.ndarray, format: str, **options: object) -> bytes:
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, format, **options)
    return buffer.getvalue()
