"""Measure test mAP50 against training time, for nano and for torchvision's SSDLite.

    python benchmarks/minutes.py BCCD 0.5 1 5 --peer-minutes 20

Each nano result is one complete `multibox train` command. SSDLite is trained once from timm's
ImageNet backbone, using SGD with a cosine schedule; its evaluation time is excluded. Results are
appended to `--record`, so the runs can be split over several invocations.
"""

import json
import subprocess
import sys
import time
from math import cos, pi
from pathlib import Path
from tempfile import TemporaryDirectory

from cyclopts import run

import multibox
from multibox.data.loading import load_dataset
from multibox.evaluation.metrics import compute_scores

BASELINE_NAME = "torchvision SSDLite, from ImageNet"
BASELINE_LEARNING_RATE = 0.02


def train_multibox(data, minutes, seed, weights):
    with TemporaryDirectory() as out:
        options = [f"--minutes={minutes}", f"--seed={seed}", f"--out={out}"]
        options += [f"--weights={weights}"] if weights else []
        start = time.monotonic()
        subprocess.run([sys.executable, "-m", "multibox", "train", data, *options], check=True)
        print(f"The command took {time.monotonic() - start:.1f} s")
        return multibox.evaluate(data, out, split="test").map


def train_baseline(data, minutes):
    """Yield (elapsed minutes, mAP50) after each 10% of the run."""
    from helpers.reference_training import (
        build_pretrained_ssdlite,
        iter_training_steps,
        predict_with_model,
    )

    dataset = load_dataset(data)
    model, test_samples = build_pretrained_ssdlite(dataset.classes), dataset.split("test")
    steps = iter_training_steps(
        dataset, "ssdlite320", "cpu", 16, 0, False, model, BASELINE_LEARNING_RATE
    )
    progress = 0
    for decile in range(1, 11):
        while progress < decile / 10:
            start = time.monotonic()
            optimizer = next(steps)
            progress += (time.monotonic() - start) / (60 * minutes)
            optimizer.param_groups[0]["lr"] = BASELINE_LEARNING_RATE * (1 + cos(pi * progress)) / 2
        detections = predict_with_model(model, test_samples, dataset.classes)
        scores = compute_scores(test_samples, detections, dataset.classes, "voc")
        yield minutes * decile / 10, scores.map


def main(
    data: Path,
    *minutes: float,
    seed: int = 0,
    weights: str | None = None,
    peer_minutes: float = 0,
    record: Path = Path("runs/minutes.jsonl"),
):
    def record_result(name, elapsed_minutes, mean_ap):
        line = json.dumps({"name": name, "minutes": elapsed_minutes, "map": mean_ap})
        with record.open("a") as file:
            print(line, file=file)
        print(line, flush=True)

    record.parent.mkdir(exist_ok=True)
    for duration in minutes:
        name = f"nano, from {weights or 'the bundled model'}"
        record_result(name, duration, train_multibox(data, duration, seed, weights))
    for point in train_baseline(data, peer_minutes) if peer_minutes else ():
        record_result(BASELINE_NAME, *point)


if __name__ == "__main__":
    run(main)
