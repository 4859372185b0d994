"""Compare training speed on 24-megapixel JPEGs with that on small versions of the same images.

    python benchmarks/large_images.py BCCD

Part of the dataset is resized to 6000 x 4000. The image cache is set too small to hold it, as it
would be for a large dataset. Speeds are medians that exclude the first two epochs.
"""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from cyclopts import run

import multibox
from multibox.data.loading import load_dataset

SIZES = {"small": (480, 320), "24 megapixels": (6000, 4000)}
BATCH_SIZE = 8


def write_resized_dataset(dataset, count, size, root):
    for subdirectory in ("images", "labels"):
        (root / subdirectory).mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(dataset.classes))
    for index, sample in enumerate(dataset.split("train")[:count]):
        cv2.imwrite(root / "images" / f"{index}.jpg", cv2.resize(cv2.imread(sample.path), size))
        top_left, bottom_right = np.hsplit(sample.boxes / (sample.size * 2), 2)
        rows = np.column_stack(
            [sample.labels, (top_left + bottom_right) / 2, bottom_right - top_left]
        )
        np.savetxt(root / "labels" / f"{index}.txt", rows, "%g")


def main(data: Path, images: int = 48, epochs: int = 8):
    dataset, speeds = load_dataset(data), {}
    for name, size in SIZES.items():
        with TemporaryDirectory() as work_directory:
            write_resized_dataset(dataset, images, size, root := Path(work_directory, "data"))
            options = {"epochs": epochs, "batch": BATCH_SIZE, "size": "320x224", "split": "all"}
            cache_gb = 2.0 if name == "small" else 1e-3
            training_run = multibox.train(
                root, out=Path(work_directory, "run"), cache=cache_gb, **options
            )
            history = [
                row for row in training_run.read_history() if row["step"] > 2 * images / BATCH_SIZE
            ]
            speeds[name] = median(row["speed"] for row in history)
    for name, speed in speeds.items():
        print(f"{name:14} {speed:6.1f} images/s  {speed / speeds['small']:.0%}")


if __name__ == "__main__":
    run(main)
