"""Measure a model's accuracy on images of other shapes, sizes and object scales.

    python benchmarks/geometry.py DATA --model M [--cases plain strips]

Recall and precision are at the model's own score threshold. Objects that a cut truncates by more
than 20% are not scored.
"""

from pathlib import Path
from time import process_time

import cyclopts
from helpers.scenes import join_scenes, read_scene, resize_scene, split_scene, zoom_scene

import multibox
from multibox.data.loading import load_dataset
from multibox.evaluation.summary import evaluate_detections
from multibox.utils.parallel import batched


def join_side_by_side(scenes):
    height = scenes[0].sample.size[1]
    scenes = [resize_scene(scene, height / scene.sample.size[1]) for scene in scenes]
    return join_scenes(scenes, len(scenes))


COLUMNS = "mAP50", "mAP50-95", "recall", "precision", "CPU ms"
# name -> (source images per group, a function from a group to the images to evaluate)
CASES = {
    "plain": (1, lambda group: group),
    "side-by-side": (3, lambda group: [join_side_by_side(group)]),
    "strips": (1, lambda group: split_scene(*group, 3, 1)),
    "quarters": (1, lambda group: split_scene(*group, 2, 2)),
    "collage": (9, lambda group: [join_scenes(group, 3)]),
    "resolution-0.5": (1, lambda group: [resize_scene(*group, 0.5)]),
    "resolution-2": (1, lambda group: [resize_scene(*group, 2)]),
    "objects-0.67": (1, lambda group: [zoom_scene(*group, 2 / 3)]),
    "objects-1.5": (1, lambda group: [zoom_scene(*group, 1.5)]),
    "objects-2": (1, lambda group: [zoom_scene(*group, 2)]),
}


def measure_case(detector, samples, classes, case):
    """Return the scores of `case`, and the CPU seconds of prediction per source image."""
    group_size, transform = CASES[case]
    card, truth, detections, seconds = detector.card, [], [], 0.0
    for group in batched(samples, group_size):
        for pixels, sample in transform([read_scene(sample) for sample in group]):
            start = process_time()
            detections.append(detector.predict(pixels, score=card.suppression.score_threshold))
            seconds += process_time() - start
            truth.append(sample)
    scores = evaluate_detections(truth, detections, classes, "voc", card).scores
    return scores, seconds / len(samples)


def main(
    data: Path,
    *,
    model: Path | None = None,
    split: str = "test",
    count: int = 90,
    cases: tuple[str, ...] = tuple(CASES),
):
    """Print one row per case, for `count` evenly spaced images of `split`."""
    dataset, detector = load_dataset(data), multibox.load(model)
    samples = dataset.split(split)
    samples = samples[:: max(1, len(samples) // count)][:count]
    print(f"{data.name}, {len(samples)} images")
    print(" " * 16, *(f"{name:>9}" for name in COLUMNS))
    for case in cases:
        scores, seconds = measure_case(detector, samples, dataset.classes, case)
        _, precision, recall = scores.at_threshold
        values = scores.map, scores.map50_95, recall, precision or 0
        print(f"{case:16}", *(f"{value:9.3f}" for value in values), f"{1e3 * seconds:9.0f}")


if __name__ == "__main__":
    cyclopts.run(main)
