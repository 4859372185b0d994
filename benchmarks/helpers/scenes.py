"""Labeled images of other shapes and scales, derived from a dataset's images."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from multibox.boxes.ops import box_area
from multibox.data.dataset import Sample
from multibox.images.decode import read_image
from multibox.images.transforms import pad_image, resize_image
from multibox.utils.parallel import batched

MIN_VISIBLE_FRACTION = 0.8  # a more truncated object is marked difficult, so it is not scored


class Scene(NamedTuple):
    pixels: np.ndarray
    sample: Sample


def read_scene(sample):
    return Scene(read_image(sample.path).pixels, replace(sample, areas=None))


def resize_scene(scene, factor):
    size = tuple(round(side * factor) for side in scene.sample.size)
    boxes = scene.sample.boxes * np.tile(np.divide(size, scene.sample.size), 2)
    return Scene(resize_image(scene.pixels, size), replace(scene.sample, size=size, boxes=boxes))


def crop_scene(scene, x, y, width, height):
    sample = scene.sample
    shifted = sample.boxes - (x, y, x, y)
    boxes = shifted.clip(0, (width, height) * 2)
    visible = box_area(boxes) / box_area(shifted)
    columns = {
        "boxes": boxes,
        "labels": sample.labels,
        "difficult": sample.difficult | (visible < MIN_VISIBLE_FRACTION),
        "crowd": sample.crowd,
    }
    columns = {name: column[visible > 0] for name, column in columns.items()}
    pixels = scene.pixels[y : y + height, x : x + width]
    return Scene(pixels, replace(sample, size=(width, height), **columns))


def split_scene(scene, column_count, row_count):
    width, height = scene.sample.size[0] // column_count, scene.sample.size[1] // row_count
    return [
        crop_scene(scene, column * width, row * height, width, height)
        for row in range(row_count)
        for column in range(column_count)
    ]


def zoom_scene(scene, factor):
    """Scale the objects by `factor` in an image of the same size, by cropping or padding."""
    zoomed, (width, height) = resize_scene(scene, factor), scene.sample.size
    if factor < 1:
        pixels = pad_image(zoomed.pixels, (width, height))
        return Scene(pixels, replace(zoomed.sample, size=(width, height)))
    x, y = np.subtract(zoomed.sample.size, (width, height)) // 2
    return crop_scene(zoomed, x, y, width, height)


def join_scenes(scenes, column_count):
    """Arrange `scenes` in rows of `column_count`, on a gray background."""
    rows = list(batched(scenes, column_count))
    heights = [max(scene.sample.size[1] for scene in row) for row in rows]
    size = (max(sum(scene.sample.size[0] for scene in row) for row in rows), sum(heights))
    pixels, boxes, y = np.full((size[1], size[0], 3), 114, np.uint8), [], 0
    for row, row_height in zip(rows, heights, strict=True):
        x = 0
        for scene in row:
            width, height = scene.sample.size
            pixels[y : y + height, x : x + width] = scene.pixels
            boxes.append(scene.sample.boxes + np.array([x, y, x, y]))
            x += width
        y += row_height
    columns = {
        name: np.concatenate([getattr(scene.sample, name) for scene in scenes])
        for name in ("labels", "difficult", "crowd")
    }
    return Scene(pixels, replace(scenes[0].sample, size=size, boxes=np.vstack(boxes), **columns))
