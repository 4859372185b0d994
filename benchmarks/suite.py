"""Accuracy per minute of training: train with defaults on several datasets, and evaluate.

    python benchmarks/suite.py DATASETS/* --minutes 2
    python benchmarks/suite.py DATASETS/* --minutes 0.5 --train-images 20 --baseline OLD/src
    python benchmarks/suite.py DATASETS/* --yolo yolo11n.pt yolo26n.pt --yolo-python PYTHON

On each dataset the trainers alternate: this code, another checkout of it, and each YOLO model from
its own environment. This code evaluates them all. Results are appended to `--record`, so a
comparison can be spread over several invocations.
"""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from cyclopts import run
from helpers.timing import measure_seconds

import multibox
from multibox.data.formats import write_dataset
from multibox.data.loading import load_dataset
from multibox.utils.system import get_cpu_count, measure_median_seconds

TIMED_IMAGE_COUNT = 48
WARMUP_PASSES = 4  # a short job, in which only the most common input shapes are compiled


def write_subset(data, image_count, seed, directory):
    """Write `image_count` random images of `train` as a new dataset, with no other split.

    A user with so few labeled images has no separate validation set, so the trainer gets none.
    """
    dataset = load_dataset(data)
    samples = random.Random(seed).sample(dataset.split("train"), image_count)
    write_dataset(replace(dataset, splits={"train": samples}), "coco", directory)
    return directory


def train_multibox(data, minutes, seed, output_directory, arch, source_directory):
    """Run `multibox train`, from another checkout if `source_directory` is given."""
    command = [sys.executable, "-m", "multibox", "train", data, f"--out={output_directory}"]
    command += [f"--minutes={minutes}", f"--seed={seed}", f"--arch={arch}"]
    environment = os.environ | ({"PYTHONPATH": str(source_directory)} if source_directory else {})
    subprocess.run(command, check=True, env=environment)


def train_yolo(data, minutes, seed, output_directory, image_paths, python, weights, side):
    """Train the YOLO model `weights`, and return the path of its detections on `image_paths`."""
    multibox.convert(data, to="yolo", out=output_directory / "data")
    job = {
        "data": str(output_directory / "data" / "data.yaml"),
        "weights": str(weights.resolve()),
        "classes": load_dataset(data).classes,
        "images": [str(path.resolve()) for path in image_paths],
        "side": side,
        "minutes": minutes,
        "seed": seed,
        "threads": get_cpu_count(),
        "out": str(output_directory),
    }
    job_path = output_directory / "job.json"
    job_path.write_text(json.dumps(job))
    subprocess.run([python, Path(__file__).with_name("yolo_training.py"), job_path], check=True)
    return output_directory / "detections.jsonl"


def measure_accuracy(data, split, **source):
    return {
        name: multibox.evaluate(data, split=split, metric=metric, **source).map
        for name, metric in (("ap50", "voc"), ("ap", "coco"))
    }


def measure_throughput(image_paths, model):
    """Return images per second, from files to boxes."""
    detector = multibox.load(model)
    paths = list(islice(cycle(image_paths), TIMED_IMAGE_COUNT))
    detector.predict(paths * WARMUP_PASSES)
    return len(paths) / measure_median_seconds(lambda: detector.predict(paths), min_seconds=2)


def print_table(rows):
    """Print each trainer's mean over the runs on a dataset, and then over the datasets."""
    for trainer in dict.fromkeys(row["trainer"] for row in rows):
        print(f"\n{trainer:24} mAP50 mAP50-95    images/s")
        trainer_rows, means = [row for row in rows if row["trainer"] == trainer], []
        for name in dict.fromkeys(row["dataset"] for row in trainer_rows):
            runs = [row for row in trainer_rows if row["dataset"] == name]
            means.append([mean(row[key] for row in runs) for key in ("ap50", "ap")])
            speed = f"{runs[-1]['speed']:.0f}" if "speed" in runs[-1] else ""
            print(f"  {name:22} {means[-1][0]:.3f}    {means[-1][1]:.3f}  {speed:>10}")
        ap50, ap = map(mean, zip(*means, strict=True))
        print(f"  {'Mean':22} {ap50:.3f}    {ap:.3f}")


def main(
    *datasets: Path,
    minutes: float = 2,
    train_images: int | None = None,
    split: str = "val",
    seed: int = 0,
    archs: tuple[str, ...] = ("nano",),
    baseline: Path | None = None,
    yolo: tuple[Path, ...] = (),
    yolo_python: Path = Path("python"),
    yolo_side: int = 320,
    record: Path = Path("runs/suite.jsonl"),
):
    """Train on each dataset, and print every recorded result that has these settings.

    Args:
        datasets: Dataset directories.
        minutes: The duration of each run.
        train_images: Train on this many random training images, without the validation split.
        split: The split to evaluate. Tune on `val`, and keep `test` for the docs.
        seed: The random seed of every trainer.
        archs: The architectures that this checkout trains. `--empty-archs` skips it.
        baseline: The `src` directory of another checkout.
        yolo: The weights of each YOLO model.
        yolo_python: The Python executable of an environment with Ultralytics.
        yolo_side: The YOLO models' input size.
        record: A JSON Lines file, to which each result is appended.
    """
    record.parent.mkdir(parents=True, exist_ok=True)
    settings = {"minutes": minutes, "train_images": train_images, "split": split}

    def record_result(trainer, data, **results):
        row = {"trainer": trainer, "dataset": data.name, "seed": seed}
        with record.open("a") as file:
            print(json.dumps(row | settings | results), file=file)

    trainers = {arch: (arch, None) for arch in archs}
    if baseline:
        trainers["baseline"] = "nano", baseline
    for data in datasets:
        image_paths = [sample.path for sample in load_dataset(data).split(split)]
        with TemporaryDirectory() as name:
            directory, training_data = Path(name), data
            if train_images:
                training_data = write_subset(data, train_images, seed, directory / "subset")
            arguments = training_data, minutes, seed
            for trainer, options in trainers.items():
                model = directory / trainer
                seconds = measure_seconds(partial(train_multibox, *arguments, model, *options))
                speed = measure_throughput(image_paths, model)
                accuracy = measure_accuracy(data, split, model=model)
                record_result(trainer, data, **accuracy, speed=speed, seconds=seconds)
            for weights in yolo:
                options = image_paths, yolo_python, weights, yolo_side
                path = train_yolo(*arguments, directory / weights.stem, *options)
                accuracy = measure_accuracy(data, split, detections=path)
                record_result(weights.stem, data, **accuracy, side=yolo_side)
    rows = map(json.loads, record.read_text().splitlines())
    print_table([row for row in rows if settings.items() <= row.items()])


if __name__ == "__main__":
    run(main)
