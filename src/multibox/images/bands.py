"""Decoded samples of any bit depth, and their conversion to upright 8-bit RGB."""

from typing import NamedTuple

import cv2
import numpy as np

from multibox.images.bit_depth import DeepPixels, create_scaler
from multibox.images.transforms import iter_strips, orient_pixels


class Bands(NamedTuple):
    """Pixels before scaling and compositing."""

    color: np.ndarray  # (H, W, 1) gray or (H, W, 3) RGB, of any type
    alpha: np.ndarray | None = None  # (H, W, 1) uint8
    orientation: int = 1  # not yet applied


def split_alpha(pixels: np.ndarray, orientation: int = 1) -> Bands:
    return Bands(pixels[..., :3], pixels[..., 3:] if pixels.shape[2] == 4 else None, orientation)


def render_bands(bands: Bands, deep_pixels: DeepPixels) -> np.ndarray:
    """Convert `bands` to (H, W, 3) upright RGB uint8, composited over white."""
    color, alpha, orientation = bands
    if alpha is None and color.dtype == np.uint8 and color.shape[2] == 3:
        return orient_pixels(np.ascontiguousarray(color), orientation)
    scale, pixels = create_scaler(color, deep_pixels), np.empty((*color.shape[:2], 3), np.uint8)
    for rows in iter_strips(pixels.shape):
        strip = np.ascontiguousarray(scale(color[rows]))
        if strip.shape[2] == 1:
            strip = cv2.cvtColor(strip, cv2.COLOR_GRAY2RGB)
        if alpha is not None:  # 255 - (255 - color) * alpha / 255
            opacity = cv2.cvtColor(alpha[rows], cv2.COLOR_GRAY2RGB)
            strip = np.invert(cv2.multiply(~strip, opacity, scale=1 / 255))
        pixels[rows] = strip
    return orient_pixels(pixels, orientation)
