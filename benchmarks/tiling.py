"""Measure the mAP50 that `--tile` recovers on large mosaics of real images.

python benchmarks/tiling.py DATA [--model M]
"""

from pathlib import Path

import cyclopts
from helpers.scenes import join_scenes, read_scene

import multibox
from multibox.data.loading import load_dataset
from multibox.evaluation.metrics import compute_scores
from multibox.evaluation.predictions import predict_samples
from multibox.utils.parallel import batched


def main(
    data: Path, *, model: Path | None = None, split: str = "test", across: int = 4, count: int = 320
):
    dataset, detector = load_dataset(data), multibox.load(model)
    samples = dataset.split(split)[:count]
    groups = batched(map(read_scene, samples), across**2)
    images, mosaic_samples = zip(*(join_scenes(group, across) for group in groups), strict=True)
    options = {"score": detector.card.suppression.score_threshold}
    cases = {
        "separate images": (samples, predict_samples(detector, samples)),
        "mosaics": (mosaic_samples, detector.predict(images, **options)),
        "mosaics, with --tile": (mosaic_samples, detector.predict(images, tile=True, **options)),
    }
    map_by_case = {
        name: compute_scores(*case, dataset.classes, "voc").map for name, case in cases.items()
    }
    print(f"{len(samples)} images, in mosaics of {across} x {across}")
    for name, mean_ap in map_by_case.items():
        print(f"  {name:20} mAP50 {mean_ap:.4f} {mean_ap / map_by_case['separate images']:7.1%}")


if __name__ == "__main__":
    cyclopts.run(main)
