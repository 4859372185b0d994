"""Measure how prediction scales with image count, image size, class count and object count.

python benchmarks/input_scaling.py IMAGES [--model M]
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import cyclopts
import numpy as np
from helpers.baselines import list_images
from helpers.timing import get_peak_memory_gb, measure_seconds, print_timings, time_cases

import multibox
from multibox.inference.postprocess import override_nms_config, postprocess_batch
from multibox.models.config import ModelCard

CLASS_AND_OBJECT_COUNTS = [(20, 5), (20, 0), (1, 5), (1000, 5), (1, 1000), (1000, 1000)]


def time_image_sizes(detector: multibox.Detector, image_path: Path):
    cases = {}
    with TemporaryDirectory() as work_directory:
        for size in [(500, 375), (32, 24), (4000, 3000), (8688, 5792)]:
            path = f"{work_directory}/{size[0]}.jpg"
            cv2.imwrite(path, cv2.resize(cv2.imread(str(image_path)), size))
            cases[f"{size[0]} x {size[1]}"] = partial(detector.predict, path)
        cases["cv2.imread of the largest"] = partial(cv2.imread, path)
        print_timings("One image, from JPEG to boxes", time_cases(cases, 3))


def make_postprocess_case(
    card: ModelCard, class_count: int, object_count: int, prior_count: int = 8732
):
    """Simulate outputs with eight positive priors per object, and 2,000 scores just above 0.01."""
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 290, (prior_count, 2))
    positives = np.arange(8 * object_count)
    grid_cells = np.stack(np.divmod(positives // 8, 32), 1)
    corners[positives] = 9 * grid_cells + rng.random(grid_cells.shape)
    scores = rng.random((prior_count, class_count), np.float32) * 0.005
    scores[rng.integers(prior_count, size=2000), rng.integers(class_count, size=2000)] += 0.01
    scores[positives, positives // 8 % class_count] = rng.uniform(0.4, 1, len(positives))
    boxes = np.hstack([corners, corners + 8]).astype(np.float32)
    case_card = replace(card, classes=tuple(map(str, range(class_count))))
    return partial(postprocess_batch, boxes[None], scores[None], [(640, 480)], case_card)


def time_postprocessing(card: ModelCard):
    for score in (0.3, 0.01):
        cases = {}
        for class_count, object_count in CLASS_AND_OBJECT_COUNTS:
            max_detections = 2 * object_count if object_count > 100 else None
            nms_config = override_nms_config(card, score, None, max_detections)
            cases[f"{class_count} classes, {object_count} objects"] = partial(
                make_postprocess_case(card, class_count, object_count), nms_config
            )
        print_timings(f"Postprocessing 8,732 priors at score threshold {score}", time_cases(cases))


def main(images: Path, *, model: Path | None = None, count: int = 5000):
    detector, paths = multibox.load(model), list_images(images, count)
    for subset in (paths[: count // 10], paths):
        duration = measure_seconds(partial(multibox.predict, subset, model=model))
        speed = len(subset) / duration
        print(f"{len(subset)} images: {speed:.0f} images/s, {get_peak_memory_gb():.2f} GB")
    time_image_sizes(detector, paths[0])
    time_postprocessing(detector.card)


if __name__ == "__main__":
    cyclopts.run(main)
