"""Measure how many cropped, rotated and mirrored copies are grouped with their originals.

    python benchmarks/augmented_copies.py DATA... [--images 40]

Each of the first training images gets two copies, under names that do not reveal their origin.
The unmodified dataset is searched too, for the cost and for the groups that keypoints add.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np

from multibox.data.loading import load_dataset
from multibox.data.repair.images import verify_images
from multibox.data.splits import near_duplicates
from multibox.data.splits.near_duplicates import group_near_duplicates
from multibox.images.decode import read_image


def write_copy(sample, directory, rng):
    """Crop by up to 30%, rotate by up to 20 degrees or a right angle, mirror, and change gain."""
    size = np.array(sample.size)
    angle, zoom = rng.uniform(-20, 20) + 90 * (rng.random() < 0.25), 1 / rng.uniform(0.7, 1)
    matrix = cv2.getRotationMatrix2D(size / 2, angle, zoom)
    matrix[:, 2] += rng.uniform(-0.5, 0.5, 2) * (zoom - 1) * size
    if rng.random() < 0.5:
        matrix[0] = (0, 0, size[0]) - matrix[0]
    pixels = cv2.warpAffine(read_image(sample.path).pixels, matrix, sample.size)
    path = directory / f"{rng.integers(1 << 60):x}.jpg"
    cv2.imwrite(path, cv2.convertScaleAbs(pixels[..., ::-1], alpha=rng.uniform(0.75, 1.25)))
    corners = sample.boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ matrix[:, :2].T + matrix[:, 2]
    boxes = np.hstack([corners.min(1), corners.max(1)]).clip(0, sample.size * 2)
    copy = replace(sample, path=path, boxes=boxes)
    return copy.select_objects((boxes[:, 2:] - boxes[:, :2] > 2).all(1))


def group_without_keypoints(dataset, samples):
    with patch.object(near_duplicates, "find_augmented_copies", return_value=[]):
        return group_near_duplicates(dataset, samples)


def measure_dataset(path, image_count):
    dataset = verify_images(load_dataset(path), ["train"])
    samples, rng = dataset.split("train"), np.random.default_rng(0)
    for group in (group_without_keypoints, group_near_duplicates):
        start = time.process_time()
        sizes = np.unique_counts(group(dataset, samples)).counts
        print(
            f"{path.name}, {group.__name__}: {len(samples):,} images in {len(sizes):,} groups of "
            f"up to {sizes.max()}, {time.process_time() - start:.2f} CPU seconds"
        )
    originals = samples[:: max(1, len(samples) // image_count)][:image_count]
    with tempfile.TemporaryDirectory() as directory:
        copies = [write_copy(s, Path(directory), rng) for _ in range(2) for s in originals]
        for group in (group_without_keypoints, group_near_duplicates):
            ids = np.reshape(group(dataset, originals + copies), (3, -1))
            print(f"  {group.__name__}: {(ids[1:] == ids[0]).sum()} of {len(copies)} copies")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--images", type=int, default=40)
    options = parser.parse_args()
    for path in options.data:
        measure_dataset(path, options.images)


if __name__ == "__main__":
    main()
