"""A synthetic dataset of colored shapes on a textured background, for demos and tests."""

from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from multibox.boxes.ops import box_intersection
from multibox.data.dataset import Dataset, Sample
from multibox.data.formats import write_dataset

CLASSES = ("circle", "square", "triangle")
_IMAGE_SIZE = (320, 240)


def draw_shapes(out: Path, count: int = 60, seed: int = 0) -> Path:
    """Write a VOC dataset of `count` images (70% train, 15% val, 15% test), and return `out`."""
    rng = np.random.default_rng(seed)
    with TemporaryDirectory() as directory:
        samples = []
        for index in range(count):
            pixels, boxes, labels = _draw_image(rng)
            path, flags = Path(directory, f"{index:05}.jpg"), np.zeros(len(labels), bool)
            cv2.imencode(".jpg", pixels)[1].tofile(path)
            samples.append(Sample(path, _IMAGE_SIZE, boxes, np.array(labels), flags, flags))
        test_count = max(1, round(0.15 * count))
        splits = {
            "train": samples[: -2 * test_count],
            "val": samples[-2 * test_count : -test_count],
            "test": samples[-test_count:],
        }
        write_dataset(Dataset(Path(directory), "voc", CLASSES, splits), "voc", out)
    return out


def _draw_image(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return the pixels, boxes and labels of an image with one to four disjoint shapes."""
    background = rng.integers(20, 110, (6, 8, 3), dtype=np.uint8)
    pixels = cv2.resize(background, _IMAGE_SIZE, interpolation=cv2.INTER_CUBIC)
    boxes, labels = np.empty((0, 4)), []
    for _ in range(rng.integers(2, 5)):
        radius = int(rng.integers(18, 55))
        x, y = (int(rng.integers(radius, side - radius)) for side in _IMAGE_SIZE)
        left, top, right, bottom = x - radius, y - radius, x + radius, y + radius  # inclusive
        box = np.array([left, top, right + 1, bottom + 1], float)
        if box_intersection(boxes, box).any():
            continue
        label = int(rng.integers(len(CLASSES)))
        color = rng.permutation([255, *rng.integers(60, 256, 2)]).tolist()
        if CLASSES[label] == "circle":
            cv2.circle(pixels, (x, y), radius, color, cv2.FILLED)
        elif CLASSES[label] == "square":
            cv2.rectangle(pixels, (left, top), (right, bottom), color, cv2.FILLED)
        else:
            cv2.fillConvexPoly(pixels, np.array([(x, top), (right, bottom), (left, bottom)]), color)
        boxes = np.vstack([boxes, box])
        labels.append(label)
    return pixels, boxes, labels
