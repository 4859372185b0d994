"""Animated PNG, WebP, AVIF and GIF files."""

from collections.abc import Generator

import numpy as np
from PIL import Image

from multibox.images.bands import render_bands
from multibox.images.bit_depth import DeepPixels
from multibox.images.pillow_decoder import decode_with_pillow

ANIMATION_SUFFIXES = frozenset({".png", ".apng", ".webp", ".avif", ".gif"})

_DEFAULT_FRAME_MILLISECONDS = 100  # what browsers use for a frame without a duration


def is_animated(image: Image.Image) -> bool:
    """Return whether `image` is an animation. A JPEG's extra frames are previews or gain maps."""
    return image.format in ("PNG", "WEBP", "AVIF", "GIF") and getattr(image, "is_animated", False)


def count_frames(image: Image.Image) -> int:
    return getattr(image, "n_frames", 1) if is_animated(image) else 1


def decode_frames(
    image: Image.Image, stride: int, deep_pixels: DeepPixels
) -> Generator[tuple[np.ndarray, float]]:
    """Yield one in every `stride` frames as (H, W, 3) upright RGB uint8, and its seconds."""
    milliseconds = 0.0
    for index in range(count_frames(image)):
        image.seek(index)
        bands = decode_with_pillow(image)  # also for a skipped frame, to load its duration
        if index % stride == 0:
            yield render_bands(bands, deep_pixels), milliseconds / 1000
        milliseconds += image.info.get("duration") or _DEFAULT_FRAME_MILLISECONDS
