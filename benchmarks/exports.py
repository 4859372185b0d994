"""Compare exports with their source model: test mAP50, detections, and speed from JPEG to boxes.

multibox export runs/cells --out cells.tflite
multibox export runs/cells --out cells.param
python benchmarks/exports.py BCCD runs/cells cells.tflite cells.param
"""

from functools import partial
from pathlib import Path

import cyclopts
from helpers.baselines import predict_sequentially
from helpers.timing import print_timings, time_cases

import multibox
from multibox.data.loading import load_dataset


def is_same_result(actual, expected):
    """Return whether the detections agree to 0.001 in score and 0.1 pixels, in any order."""
    is_match = (
        (actual.labels[:, None] == expected.labels)
        & (abs(actual.scores[:, None] - expected.scores) < 0.001)
        & (abs(actual.boxes[:, None] - expected.boxes).max(-1) < 0.1)
    )
    return len(actual) == len(expected) and is_match.any(0).all()


def main(data: Path, *models: Path, rounds: int = 3):
    """Compare each model with the first. `--rounds 0` skips the timing."""
    paths = [sample.path for sample in load_dataset(data).split("test")]
    maps = [multibox.evaluate(data, model, split="test").map for model in models]
    results = [multibox.load(model, precision="fp32").predict(paths) for model in models]
    for model, mean_ap, detections in zip(models, maps, results, strict=True):
        same_count = sum(map(is_same_result, detections, results[0], strict=True))
        print(
            f"{model.name:24} mAP50 {mean_ap:.4f} {mean_ap - maps[0]:+.4f}, "
            f"{sum(map(len, detections))} boxes, equal on {same_count} of {len(paths)} images"
        )
    if rounds:
        paths = paths[:48]
        latency_cases, throughput_cases = {}, {}
        for model in models:
            predict = multibox.load(model).predict
            latency_cases[model.name] = partial(predict_sequentially, predict, paths)
            throughput_cases[model.name] = partial(predict, paths)
        print_timings("Single images", time_cases(latency_cases, rounds), len(paths))
        print_timings("Directory", time_cases(throughput_cases, rounds), len(paths))


if __name__ == "__main__":
    cyclopts.run(main)
