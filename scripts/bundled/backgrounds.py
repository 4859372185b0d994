"""Object-free training images: synthetic drawings, and crops from between labeled objects."""

from collections.abc import Iterator, Sequence
from string import ascii_letters, digits
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from shards import IMAGE_SIZE, decode_jpeg, encode_jpeg

from multibox.boxes.ops import box_intersection
from multibox.images.inputs import generate_test_image

DRAWING_FRACTION = 0.7
SIZE = IMAGE_SIZE, IMAGE_SIZE


class Shape(NamedTuple):
    center: np.ndarray  # (2,) pixels
    size: float  # pixels
    angle: float  # degrees
    color: list[float]

    def to_rotated_rect(self, aspect: float) -> tuple[list[float], tuple[float, float], float]:
        return self.center.tolist(), (self.size, self.size * aspect), float(self.angle)


def generate_backgrounds(jpegs: Sequence[np.ndarray], boxes: np.ndarray, seed: int) -> list[bytes]:
    """Return one background JPEG for each COCO image. `boxes` (N, MAX_BOXES, 4) are its labels."""
    rng = np.random.default_rng(seed)
    crops = sample_empty_crops(jpegs, boxes, rng)
    images = (
        draw_background(crops, rng) if rng.random() < DRAWING_FRACTION else next(crops)
        for _ in jpegs
    )
    return [encode_jpeg(distort_image(pixels, rng)) for pixels in images]


def sample_empty_crops(
    jpegs: Sequence[np.ndarray], boxes: np.ndarray, rng: Generator
) -> Iterator[np.ndarray]:
    """Yield windows, at any zoom, that intersect no labeled box."""
    while True:
        index = rng.integers(len(jpegs))
        sides = sample_log_uniform(rng, 0.15, 1) * rng.uniform(0.7, 1, 2)
        origin = rng.random(2) * (1 - sides)
        window = np.concatenate([origin, origin + sides])
        if not box_intersection(window, boxes[index]).any():
            pixels = decode_jpeg(jpegs[index])
            left, top, right, bottom = (window * (pixels.shape[1::-1] * 2)).astype(int)
            yield cv2.resize(pixels[top:bottom, left:right], SIZE, interpolation=cv2.INTER_CUBIC)


def distort_image(pixels: np.ndarray, rng: Generator) -> np.ndarray:
    """Randomly rotate, blur, desaturate, binarize, tint and add noise, as instruments do."""
    values = np.rot90(pixels, rng.integers(4) if rng.random() < 0.4 else 0).astype(np.float32)
    if rng.random() < 0.3:
        values = cv2.GaussianBlur(values, (0, 0), rng.uniform(0.5, 4))
    if rng.random() < 0.2:
        values[:] = values.mean(2, keepdims=True)
        if rng.random() < 0.4:
            values = 255.0 * (values > values.mean())
    if rng.random() < 0.3:
        values += rng.uniform(0, 0.7) * (rng.uniform(0, 255, 3) - values)
    if rng.random() < 0.3:
        values += rng.normal(0, rng.uniform(0, 8), (*SIZE, 1))
    return values.clip(0, 255).astype(np.uint8)


def draw_background(textures: Iterator[np.ndarray], rng: Generator) -> np.ndarray:
    """Return overlapping shapes (the dead leaves model) in RGB, possibly textured and shaded."""
    palette = rng.uniform(0, 255, (rng.choice([2, 2, 3, 4, 16]), 3))
    palette += rng.random() * (palette.mean(1, keepdims=True) - palette)  # desaturate
    if rng.random() < 0.3:
        palette[0] = rng.choice([0, 255])
    canvas = np.full((*SIZE, 3), palette[0], np.uint8)
    painters = [PAINTERS[index] for index in rng.choice(len(PAINTERS), rng.integers(1, 4))]
    median_size, size_spread = sample_log_uniform(rng, 4, 300), rng.uniform(0, 0.8)
    base_angle, angle_step = rng.choice([0, rng.uniform(0, 180)]), rng.choice([0, 1, 45, 90])
    centers = sample_centers(median_size, rng)
    for center in centers:
        size = min(median_size * rng.lognormal(0, size_spread), IMAGE_SIZE)
        angle, color = base_angle + angle_step * rng.integers(180), rng.choice(palette[1:])
        painter = painters[rng.integers(len(painters))]
        painter(canvas, Shape(center, size, angle, color.tolist()), rng)
    is_shape = (canvas != palette[0].astype(np.uint8)).any(2, keepdims=True)
    if rng.random() < 0.25:  # fill the shapes with a smooth color gradient
        grid = rng.integers(0, 256, (*rng.integers(2, 5, 2), 3), np.uint8)
        canvas = np.where(is_shape, cv2.resize(grid, SIZE, interpolation=cv2.INTER_CUBIC), canvas)
    for region in (is_shape, ~is_shape):
        if rng.random() < 0.35:
            weight = rng.uniform(0.2, 1)
            textured = cv2.addWeighted(canvas, 1 - weight, next(textures), weight, 0)
            canvas = np.where(region, textured, canvas)
    if rng.random() < 0.4:
        canvas = shade_shapes(canvas, is_shape, rng)
    if noise_weight := rng.choice([0, 0, 0, 0.1, 0.3, 1]):
        noise = generate_test_image(SIZE, int(rng.integers(2**31)))
        canvas = cv2.addWeighted(canvas, 1 - noise_weight, noise, noise_weight, 0)
    return canvas


def shade_shapes(canvas: np.ndarray, is_shape: np.ndarray, rng: Generator) -> np.ndarray:
    """Light the shapes as solids, from a beveled plate to a dome."""
    distance = cv2.distanceTransform(is_shape.astype(np.uint8), cv2.DIST_L2, 5)
    bevel = sample_log_uniform(rng, 2, 80)  # pixels
    height = bevel * np.sqrt(1 - (1 - distance / bevel).clip(min=0) ** 2)
    slopes = np.stack(np.gradient(cv2.GaussianBlur(height, (0, 0), 1.5)), -1)
    brightness = 1 + np.tanh(slopes @ rng.normal(0, 0.5, 2)) * rng.uniform(0.3, 0.9)
    return (canvas * brightness[..., None]).clip(0, 255).astype(np.uint8)


def sample_centers(shape_size: float, rng: Generator) -> np.ndarray:
    """Return (N, 2) shape centers: scattered at random, or on a regular grid."""
    if rng.random() < 0.2:
        cell_count = int(np.clip(IMAGE_SIZE / (shape_size * rng.uniform(1, 2.5)), 1, 24))
        steps = (np.arange(cell_count) + 0.5) * IMAGE_SIZE / cell_count
        return np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    count = int(sample_log_uniform(rng, 1, 3 * (IMAGE_SIZE / shape_size) ** 1.5))
    margin = shape_size / 3
    return rng.uniform(margin, IMAGE_SIZE - margin, (count, 2))


def draw_ellipse(canvas: np.ndarray, shape: Shape, rng: Generator) -> None:
    thickness = int(rng.choice([cv2.FILLED, cv2.FILLED, 1 + shape.size / 6]))
    rect = shape.to_rotated_rect(min(1, rng.uniform(0.5, 1.3)))
    cv2.ellipse(canvas, rect, shape.color, thickness, cv2.LINE_AA)


def draw_rectangle(canvas: np.ndarray, shape: Shape, rng: Generator) -> None:
    corners = cv2.boxPoints(shape.to_rotated_rect(rng.uniform(0.2, 1))).astype(np.int32)
    cv2.fillConvexPoly(canvas, corners, shape.color, cv2.LINE_AA)


def draw_line(canvas: np.ndarray, shape: Shape, rng: Generator) -> None:
    center, size, angle, color = shape
    half_vector = size * rng.uniform(1, 6) * np.cos(np.radians([angle, angle - 90]))
    start, end = np.rint([center - half_vector, center + half_vector]).astype(int).tolist()
    cv2.line(canvas, start, end, color, 1 + int(size / rng.uniform(2, 16)), cv2.LINE_AA)


def draw_text(canvas: np.ndarray, shape: Shape, rng: Generator) -> None:
    center, size, _, color = shape
    text = "".join(rng.choice(list(ascii_letters + digits), rng.integers(1, 10)))
    origin, font = center.astype(int).tolist(), int(rng.integers(5))
    cv2.putText(canvas, text, origin, font, size / 40, color, 1 + int(size / 16), cv2.LINE_AA)


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


PAINTERS = (draw_ellipse, draw_rectangle, draw_line, draw_text)
