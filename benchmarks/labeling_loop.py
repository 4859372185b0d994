"""Edits and accuracy of the labeling loop, with the true labels simulating the person.

    python benchmarks/labeling_loop.py DATASET... --work WORK

The person draws every box in the first 20 images of a random pool. Each round then trains on the
reviewed images, redrafts the others, and corrects some in the order of `review.csv` or in a random
order. Training is limited by image count, so that machine load does not affect the result: 1,000
images take about half a minute on two cores. Results already in WORK are reused.
"""

import json
import logging
import random
import shutil
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import mean

import numpy as np
from cyclopts import run

import multibox
from multibox.boxes.ops import box_iou
from multibox.data.formats import write_dataset
from multibox.data.loading import load_dataset

ORDERS = ("ranked", "random")
ACCEPTED_IOUS = (0.5, 0.75)  # the person leaves a box in place at this IoU with the true box
MIN_MOVED_IOU = 0.1  # below this IoU, the person deletes the box and draws another


def count_edits(draft, truth, accepted_iou):
    """Count the boxes that must be drawn, moved, relabeled or deleted to correct `draft`."""
    iou = box_iou(draft.boxes[:, None], truth.boxes)
    costs = (iou < accepted_iou).astype(int) + (draft.labels[:, None] != truth.labels)
    pairs = sorted(map(tuple, np.argwhere(iou >= MIN_MOVED_IOU)), key=lambda p: (costs[p], -iou[p]))
    unmatched_drafts, unmatched_truths = set(range(len(draft.boxes))), set(range(len(truth.boxes)))
    edit_count = 0
    for row, column in pairs:
        if row in unmatched_drafts and column in unmatched_truths:
            unmatched_drafts.remove(row)
            unmatched_truths.remove(column)
            edit_count += int(costs[row, column])
    return edit_count + len(unmatched_drafts) + len(unmatched_truths)


@dataclass
class Simulation:
    """The loop on one dataset with one seed. Its orders share the pool and the first model."""

    data: Path
    directory: Path
    seed: int
    training_images: int

    def write_subsets(self, pool_size, test_size):
        """Write a random pool of non-test images, and a test subset that no seed changes."""
        dataset = load_dataset(self.data)
        test = dataset.split("test")
        candidates = dataset.drop_samples(set(test)).samples
        subsets = {
            "pool": random.Random(self.seed).sample(candidates, min(pool_size, len(candidates))),
            "test": random.Random(0).sample(test, min(test_size, len(test))),
        }
        for name, samples in subsets.items():
            if not (self.directory / name / "data.yaml").exists():
                shutil.rmtree(self.directory / name, ignore_errors=True)
                subset = replace(dataset, splits={"all": samples})
                write_dataset(subset, "yolo", self.directory / name)

    def run_loop(self, order, round_sizes):
        """Yield the cumulative counts and the test mAP50 after each round."""
        pool, out = load_dataset(self.directory / "pool"), self.directory / order
        truths = {sample.path.name: sample for sample in pool.samples}
        shutil.rmtree(out, ignore_errors=True)
        paths = [sample.path for sample in pool.samples]
        drafts = multibox.label(paths, to="yolo", out=out, model="none", classes=pool.classes)
        shuffled = random.Random(self.seed).sample(sorted(truths), len(truths))
        model, box_count, edit_counts = None, 0, np.zeros(len(ACCEPTED_IOUS), int)
        for size in round_sizes:
            if model:
                drafts = multibox.label(out=out, model=model, redraft=True)
            queue = [path.name for path, _ in drafts.review]
            if order == "random" or not model:
                queue.sort(key=shuffled.index)
            names = queue[: size - drafts.reviewed]
            samples = {s.path.name: s for s in load_dataset(out).samples} if model else {}
            for name in names:
                truth, label_name = truths[name], Path(name).with_suffix(".txt")
                box_count += len(truth.boxes)
                for index, iou in enumerate(ACCEPTED_IOUS):
                    edits = count_edits(samples[name], truth, iou) if model else len(truth.boxes)
                    edit_counts[index] += edits
                shutil.copyfile(pool.root / "labels" / label_name, out / "labels" / label_name)
            multibox.label(out=out, accept=names)
            model = self.train_model(out, f"{order}-{size}" if model else "first", size, model)
            ap50 = multibox.evaluate(self.directory / "test", model, metric="voc").map
            yield {"images": size, "boxes": box_count, "edits": edit_counts.tolist(), "ap50": ap50}

    def train_model(self, data, name, image_count, previous_model):
        training_run = multibox.Run(self.directory / "runs" / name)
        if not training_run.finished:
            shutil.rmtree(training_run.folder, ignore_errors=True)
            multibox.train(
                data,
                split="reviewed",
                weights=previous_model,
                epochs=round(self.training_images / image_count),
                seed=self.seed,
                out=training_run,
            )
        return training_run


def print_table(results):
    """Print the edits per true box at each of `ACCEPTED_IOUS`, and the mAP50 after each round."""
    print(f"{'':30}seeds  edits per box at IoU {ACCEPTED_IOUS}  mAP50 by round")
    for name, order in product(dict.fromkeys(key[0] for key in results), ORDERS):
        if runs := [rounds for key, rounds in results.items() if key[::2] == (name, order)]:
            ratios = np.mean([np.divide(r[-1]["edits"], r[-1]["boxes"]) for r in runs], axis=0)
            scores = [mean(row["ap50"] for row in rows) for rows in zip(*runs, strict=True)]
            columns = "  ".join(f"{value:.3f}" for value in ratios), np.round(scores, 3)
            print(f"{name:22}{order:8}{len(runs):5}  {columns[0]:34}{columns[1]}")


def main(
    *datasets: Path,
    work: Path,
    seeds: int = 3,
    rounds: list[int] = [20, 50, 100, 200],  # noqa: B006
    pool_size: int = 400,
    test_size: int = 200,
    training_images: int = 1000,
):
    logging.basicConfig(level=logging.ERROR)
    results = {}
    for seed, data, order in product(range(seeds), datasets, ORDERS):
        simulation = Simulation(data, work / data.name / str(seed), seed, training_images)
        if not (path := simulation.directory / f"{order}.json").exists():
            simulation.write_subsets(pool_size, test_size)
            path.write_text(json.dumps(list(simulation.run_loop(order, rounds))))
        results[data.name, seed, order] = json.loads(path.read_text())
        print(data.name, seed, order, path.read_text(), flush=True)
    print_table(results)


if __name__ == "__main__":
    run(main)
