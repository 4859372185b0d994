"""Count the planted label errors that `multibox audit` ranks first, against cleanlab's ObjectLab.

    python benchmarks/label_errors.py DATASET WORK_DIRECTORY [--cleanlab PEER/bin/python]

Of 300 random images outside the test split, 30 get one error each in a random object: a third are
deleted, a third get another class, and a third are shifted by 30% to 50% of their size. The result
is the number of those images among the first 45. The dataset's own errors count as false alarms.

Trial 0 runs the command. An image's out-of-fold detections do not depend on its labels, so the
other trials plant new errors and reuse them. Results already in WORK_DIRECTORY are reused too.
"""

import csv
import json
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from cyclopts import run
from helpers.timing import measure_seconds

from multibox.auditing.ranking import rank_label_errors
from multibox.boxes.ops import clip_boxes
from multibox.data.formats import write_dataset
from multibox.data.loading import load_dataset
from multibox.evaluation.metrics import compute_scores
from multibox.evaluation.predictions import read_detections

IMAGE_COUNT, ERROR_COUNT, REVIEW_COUNT = 300, 30, 45
KINDS = ("missing", "swapped", "shifted")
SHIFT_RANGE = (0.3, 0.5)  # in box sizes, along the dominant axis of a random direction
# ObjectLab trusts only scores above 0.95, which IoU-aware scores rarely reach. The second run maps
# its scores through these points, which keeps their order.
SCORE_MAPS = {"ObjectLab": ([0, 1], [0, 1]), "rescaled": ([0, 0.25, 0.5, 1], [0, 0.5, 0.95, 1])}


def select_subset(dataset):
    test_samples = set(dataset.splits.get("test", ()))
    samples = [sample for sample in dataset.samples if sample not in test_samples]
    samples = random.Random(0).sample(samples, min(IMAGE_COUNT, len(samples)))
    return replace(dataset, splits={"all": samples})


def plant_error(sample, kind, class_count, rng):
    boxes, labels, row = sample.boxes.copy(), sample.labels.copy(), rng.integers(len(sample.labels))
    if kind == "swapped":
        labels[row] = (labels[row] + rng.integers(1, class_count)) % class_count
    elif kind == "shifted":
        direction = rng.normal(size=2)
        shift = direction / abs(direction).max() * rng.uniform(*SHIFT_RANGE)
        boxes[row] += np.tile(shift * (boxes[row, 2:] - boxes[row, :2]), 2)
    mask = (np.arange(len(labels)) != row) | (kind != "missing")
    return replace(
        sample,
        boxes=clip_boxes(boxes, sample.size)[mask],
        labels=labels[mask],
        difficult=sample.difficult[mask],
        crowd=sample.crowd[mask],
        areas=None,
    )


def plant_errors(dataset, seed):
    """Return the samples with errors, and the kind of error by file name."""
    rng, samples, kinds = np.random.default_rng(seed), dataset.samples, {}
    indices = rng.permutation([index for index, s in enumerate(samples) if len(s.labels)])
    for index, kind in zip(indices, KINDS * (ERROR_COUNT // len(KINDS)), strict=False):
        samples[index] = plant_error(samples[index], kind, len(dataset.classes), rng)
        kinds[samples[index].path.name] = kind
    return samples, kinds


def rank_with_command(dataset, samples, work_directory, length_option):
    """Run `multibox audit`, and return the file names in the order of its CSV file."""
    data, csv_path = work_directory / "data", work_directory / "audit.csv"
    if not data.exists():
        write_dataset(replace(dataset, splits={"all": samples}), "coco", data)
    if not csv_path.exists():
        command = [sys.executable, "-m", "multibox", "audit", data, length_option]
        command += [f"--csv={csv_path}", f"--out={work_directory}"]
        command += [f"--save-detections={work_directory / 'detections.jsonl'}"]
        seconds = measure_seconds(lambda: subprocess.run(command, check=True))
        print(f"The command took {seconds:.0f} s.")
    with csv_path.open(newline="") as file:
        return [Path(row["image"]).name for row in csv.DictReader(file)]


def rank_with_objectlab(python, trials, detections, classes, score_map):
    """Return the file names of each trial's samples, from the lowest label quality score."""
    job = {
        "class_count": len(classes),
        "detections": [
            [
                [classes.index(row.name), *row.box, np.interp(row.score, *score_map)]
                for row in result
            ]
            for result in detections
        ],
        "trials": [
            [{"bboxes": s.boxes.tolist(), "labels": s.labels.tolist()} for s in samples]
            for samples in trials
        ],
    }
    command = [python, Path(__file__).with_name("objectlab.py")]
    output = subprocess.check_output(command, input=json.dumps(job), text=True)
    return [
        [trials[0][index].path.name for index in np.argsort(scores, kind="stable")]
        for scores in json.loads(output)
    ]


def print_hits(name, rankings, planted_kinds):
    hits = []
    for ranking, kinds in zip(rankings, planted_kinds, strict=True):
        found = [kinds.get(image) for image in list(dict.fromkeys(ranking))[:REVIEW_COUNT]]
        hits.append([found.count(kind) for kind in KINDS])
    totals = np.sum(hits, 1)
    means = ", ".join(map("{} {:.1f}".format, KINDS, np.mean(hits, 0), strict=True))
    print(f"{name:10} trial 0: {totals[0]}; mean {totals.mean():.1f} ({means}); {totals.tolist()}")


def main(
    data: Path,
    work_directory: Path,
    *,
    minutes: float = 3,
    epochs: int | None = None,
    trials: int = 10,
    cleanlab: Path | None = None,
):
    """Plant errors in a subset of `data`, and print how many each method finds.

    Args:
        data: A dataset directory with unique file names and at least two classes.
        work_directory: Receives the subset and the command's outputs.
        minutes: The command's time limit.
        epochs: The command's total epochs, instead of `minutes`.
        trials: The number of random sets of errors.
        cleanlab: The Python executable of an environment with cleanlab and matplotlib.
    """
    dataset = select_subset(load_dataset(data))
    planted, kinds = zip(*(plant_errors(dataset, seed) for seed in range(trials)), strict=True)
    length_option = f"--epochs={epochs}" if epochs else f"--minutes={minutes}"
    rankings = [rank_with_command(dataset, planted[0], work_directory, length_option)]

    classes, samples = dataset.classes, dataset.samples
    detections, _ = read_detections(work_directory / "detections.jsonl", dataset, samples)
    print(f"Out-of-fold mAP50: {compute_scores(samples, detections, classes, 'voc').map:.3f}")
    for trial in planted[1:]:
        findings = rank_label_errors(trial, dict(zip(trial, detections, strict=True)), classes)
        rankings.append([finding.image.name for finding in findings])
    print(f"Of {ERROR_COUNT} errors in {len(samples)} images, among the first {REVIEW_COUNT}:")
    print_hits("multibox", rankings, kinds)
    for name, score_map in SCORE_MAPS.items() if cleanlab else ():
        rankings = rank_with_objectlab(cleanlab, planted, detections, classes, score_map)
        print_hits(name, rankings, kinds)


if __name__ == "__main__":
    run(main)
