"""Measure the time and memory of loading labels at several scales, against pycocotools.

    python benchmarks/loading.py WORK_DIRECTORY [--images 10000 100000] [--formats coco kitti]

The datasets have two splits and `--boxes` boxes per image. They are generated once and reused.
Each load runs in a new process, and the fastest of `--repeats` is reported, because the first one
warms the page cache. pycocotools only parses and indexes the JSON. multibox also lists the
directory, reads every image header, validates every box and looks for duplicates across splits.
The times of `parquet` and `zip` (of COCO) include extraction into an empty cache.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.label_formats import WRITERS, write_parquet

CLASS_COUNT, WIDTH, HEIGHT = 80, 640, 480
FORMATS = ("coco", "yolo", "voc", *WRITERS, "headerless-csv", "parquet", "zip")


def write_datasets(root, count, boxes_per_image):
    """Write `count` images under `root`, with their labels in every format."""
    class_names = [f"class{label}" for label in range(CLASS_COUNT)]
    rng = np.random.default_rng(0)
    Image.new("RGB", (WIDTH, HEIGHT)).save(jpeg := io.BytesIO(), "JPEG", optimize=True)
    for split, indices in (("train", range(count // 10, count)), ("val", range(count // 10))):
        for subdirectory in ("images", "voc", "yolo"):
            (root / subdirectory / split).mkdir(parents=True)
        images, annotations, records = [], [], []
        for index in indices:
            stem = f"{index:012}"
            # Trailing bytes make each file unique. Many files have the same length, so the
            # duplicate search has to read them all.
            padding = rng.bytes(8 + index % 2000)
            (root / "images" / split / f"{stem}.jpg").write_bytes(jpeg.getvalue() + padding)
            boxes = rng.uniform((1, 1, 8, 8), (400, 300, 200, 150), (boxes_per_image, 4)).round(2)
            labels = rng.integers(CLASS_COUNT, size=boxes_per_image)
            objects = list(zip(labels.tolist(), boxes.tolist(), strict=True))
            (root / "voc" / split / f"{stem}.xml").write_text(format_voc(objects))
            (root / "yolo" / split / f"{stem}.txt").write_text(format_yolo(objects))
            image = {"id": index, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT}
            images.append(image)
            annotations += make_coco_annotations(objects, index)
            corners = [
                (class_names[label], x, y, round(x + w, 2), round(y + h, 2))
                for label, (x, y, w, h) in objects
            ]
            records.append((f"{stem}.jpg", (WIDTH, HEIGHT), corners))
        for label_format, writer in WRITERS.items():
            for name, text in writer(records, class_names).items():
                (path := root / label_format / split / name).parent.mkdir(
                    parents=True, exist_ok=True
                )
                path.write_text(text)
        rows = (",".join(map(str, [name, *box, c])) for name, _, o in records for c, *box in o)
        (root / "headerless-csv").mkdir(exist_ok=True)
        (root / "headerless-csv" / f"{split}.csv").write_text("\n".join(rows))
        write_parquet(
            root / "parquet" / f"{split}.parquet",
            records,
            class_names,
            lambda name, split=split: (root / "images" / split / name).read_bytes(),
        )
        categories = [{"id": label, "name": name} for label, name in enumerate(class_names)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (root / "coco").mkdir(exist_ok=True)
        (root / "coco" / f"instances_{split}.json").write_text(json.dumps(document))
    (root / "yolo" / "classes.txt").write_text("\n".join(class_names))
    shutil.make_archive(root / "zip" / "images", "zip", root / "images")
    shutil.make_archive(root / "zip" / "labels", "zip", root / "coco")
    for label_format in FORMATS[:-2]:
        (root / label_format / "images").symlink_to("../images")


def format_voc(objects):
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    elements = "".join(
        f"<object><name>class{label}</name><difficult>0</difficult><bndbox>"
        f"<xmin>{x:.0f}</xmin><ymin>{y:.0f}</ymin><xmax>{x + w:.0f}</xmax><ymax>{y + h:.0f}</ymax>"
        "</bndbox></object>"
        for label, (x, y, w, h) in objects
    )
    return f"<annotation>{size}{elements}</annotation>"


def format_yolo(objects):
    return "".join(
        f"{label} {(x + w / 2) / WIDTH:f} {(y + h / 2) / HEIGHT:f} {w / WIDTH:f} {h / HEIGHT:f}\n"
        for label, (x, y, w, h) in objects
    )


def make_coco_annotations(objects, image_id):
    return [
        {
            "id": image_id * len(objects) + row + 1,
            "image_id": image_id,
            "category_id": label,
            "bbox": box,
            "area": round(box[2] * box[3], 2),
            "iscrowd": 0,
        }
        for row, (label, box) in enumerate(objects)
    ]


def measure_loader(root, loader):
    """Return the box count, the duration in seconds, and the growth of peak memory in MB."""
    from pycocotools.coco import COCO

    from multibox.data.loading import load_dataset

    cache = tempfile.TemporaryDirectory(dir=root)
    os.environ["MULTIBOX_CACHE"] = cache.name
    initial_peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if loader == "pycocotools":
        with contextlib.redirect_stdout(None):
            loaded = [COCO(file) for file in (root / "coco").glob("*.json")]
        boxes = sum(len(split.anns) for split in loaded)
    else:
        loaded = load_dataset(root / loader)
        boxes = loaded.count_objects().sum()
    seconds = time.perf_counter() - start
    cache.cleanup()
    return (
        boxes,
        seconds,
        (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak) / 1024,
    )


def run_in_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 30_000, 100_000])
    parser.add_argument("--formats", nargs="*", default=FORMATS)
    parser.add_argument("--boxes", type=int, default=10, help="boxes per image")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    print(f"{'loader':20}{'images':>9}{'boxes':>11}{'s':>7}{'MB':>6}   relative to pycocotools")
    for count in options.images:
        if not (root := options.work_directory / f"{count}x{options.boxes}").exists():
            run_in_new_process(write_datasets, root, count, options.boxes)
        baseline = None
        for loader in ("pycocotools", *options.formats):
            runs = (
                run_in_new_process(measure_loader, root, loader) for _ in range(options.repeats)
            )
            boxes, seconds, memory = min(runs)
            baseline = baseline or (seconds, memory)
            print(
                f"{loader:20}{count:9,}{boxes:11,}{seconds:7.2f}{memory:6.0f}   "
                f"time {seconds / baseline[0]:.2f}, memory {memory / max(baseline[1], 1):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
