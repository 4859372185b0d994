"""Synthetic images that contain no class of any dataset, as negatives.

They follow the dead leaves model (Lee et al., 2001): opaque shapes of all sizes occlude each other,
which gives the edges, closed contours and scale invariance of photographs.
"""

import cv2
import numpy as np
from numpy.random import Generator

from multibox.boxes.ops import Size

_SHAPE_COUNT_RANGE = (5, 100)
_MIN_RADIUS_RANGE, _MAX_RADIUS = (4, 20), 160  # in pixels
_VERTEX_COUNT = 24
_HARMONICS = np.arange(2, 6)[:, None]  # of a shape's radius as a function of the angle
_NOISE_CELL_SIZES = (96, 24, 6, 2)  # in pixels


def render_synthetic_scene(size: Size, rng: Generator) -> np.ndarray:
    """Return an (H, W, 3) uint8 image of shaded, textured shapes."""
    width, height = size
    palette = rng.uniform(0, 255, (rng.choice([3, 6, 32]), 3))
    palette += rng.random((len(palette), 1)) * (palette.mean(1, keepdims=True) - palette)
    palette += rng.normal(0, 50, (len(palette), 1))  # desaturation alone would leave only gray
    canvas = np.empty((height, width, 3), np.uint8)
    cv2.rectangle(canvas, (0, 0), size, palette[0].tolist(), cv2.FILLED)
    contours = _sample_contours(size, rng)
    for contour, color in zip(contours, rng.choice(palette, len(contours)).tolist(), strict=True):
        cv2.fillPoly(canvas, [contour], color)
    shading = _render_relief(canvas, rng) + rng.uniform(0.1, 1) * _render_noise(size, rng)
    tints = rng.uniform(0, 35) * rng.standard_normal((*rng.integers(3, 12, 2), 3), np.float32)
    shaded = cv2.add(canvas, cv2.merge([shading] * 3) + cv2.resize(tints, size), dtype=cv2.CV_8U)
    return cv2.GaussianBlur(shaded, (5, 5), rng.uniform(0.4, 1.2))


def _sample_contours(size: Size, rng: Generator) -> np.ndarray:
    """Return (shapes, vertices, 2) polygons, from round blobs to thin bars, the largest first."""
    count = int(np.exp(rng.uniform(*np.log(_SHAPE_COUNT_RANGE))))
    radii = 1 / np.sort(rng.uniform(1 / _MAX_RADIUS, 1 / rng.uniform(*_MIN_RADIUS_RANGE), count))
    angles = np.linspace(0, 2 * np.pi, _VERTEX_COUNT, endpoint=False)
    amplitudes = rng.normal(0, rng.uniform(0.1, 0.5), (count, *_HARMONICS.shape)) / _HARMONICS
    waves = np.cos(_HARMONICS * angles + rng.uniform(0, 2 * np.pi, amplitudes.shape))
    points = np.exp((amplitudes * waves).sum(1) + 1j * angles)  # complex: x + iy
    elongation = np.exp(rng.exponential(rng.choice([0.1, 0.2, 0.8]), (count, 1)).clip(max=2))
    points = points.real * elongation + 1j * points.imag / elongation
    points *= (radii * np.exp(2j * np.pi * rng.random(count)))[:, None]
    centers = rng.random((count, 1, 2)) * size
    return (np.stack([points.real, points.imag], -1) + centers).astype(np.int32)


def _render_relief(canvas: np.ndarray, rng: Generator) -> np.ndarray:
    """Return (H, W) highlights and shadows along the edges of `canvas`, from a random direction."""
    side = int(rng.integers(3, 16))
    heights = cv2.blur(canvas[..., 0].astype(np.float32), (side, side))
    slope_x, slope_y = cv2.Sobel(heights, -1, 1, 0), cv2.Sobel(heights, -1, 0, 1)
    light_x, light_y = rng.normal(0, side / 20, 2).tolist()
    return light_x * slope_x + light_y * slope_y


def _render_noise(size: Size, rng: Generator) -> np.ndarray:
    """Return (H, W) noise with a random amplitude at each scale."""
    noise = np.zeros(size[::-1], np.float32)
    for cell_size in _NOISE_CELL_SIZES:
        grid = rng.standard_normal([2 + side // cell_size for side in noise.shape], np.float32)
        noise += cv2.resize(grid * rng.exponential(8 * cell_size**0.25), size)
    return noise
