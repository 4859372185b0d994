"""Measure the cost of near-duplicate detection in `check`, and count the groups that it finds.

    python benchmarks/near_duplicates.py cost IMAGES WORK_DIRECTORY [--images 50000]
    python benchmarks/near_duplicates.py groups DATA...

`cost` generates a dataset from random crops of IMAGES, and reuses it on later runs. One image in
50 is a resized duplicate. It then times `check` alternately with and without the search.
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np

from multibox.api import check as check_api
from multibox.data import thumbnails
from multibox.data.splits.near_duplicates import group_near_duplicates
from multibox.images.decode import read_image

IMAGE_SIZE = (500, 375)  # the most common size in VOC
DUPLICATE_INTERVAL = 50


def write_dataset(source_directory, root, count):
    rng, paths = np.random.default_rng(0), sorted(source_directory.glob("*.jpg"))
    for split in ("train", "val"):
        (root / split).mkdir(parents=True)
    (root / "classes.txt").write_text("object\n")
    pixels, rows = None, ""
    for index in range(count):
        if index % DUPLICATE_INTERVAL == 1:
            pixels = cv2.resize(pixels, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)
        else:
            source = read_image(paths[index % len(paths)]).pixels
            source_shape = np.array(source.shape[:2])
            height, width = (source_shape * rng.uniform(0.5, 1, 2)).astype(int)
            top, left = rng.integers(source_shape - (height, width) + 1)
            pixels = cv2.resize(source[top : top + height, left : left + width], IMAGE_SIZE)
            rows = "".join(f"0 {x:f} {y:f} .2 .2\n" for x, y in rng.uniform(0.1, 0.9, (3, 2)))
        # Names are random, so a duplicate can be detected only from its pixels.
        stem = root / ("val" if index % 10 == 1 else "train") / f"{rng.integers(1 << 60):x}"
        cv2.imwrite(f"{stem}.jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])
        Path(f"{stem}.txt").write_text(rows)


def decode_without_thumbnail(path):
    read_image(path, min_size=(1, 1))
    return b""


def time_check(root):
    """Return the duration of `check` in seconds, and the number of issues that it reports."""
    start = time.perf_counter()
    findings = check_api.check(root)
    return time.perf_counter() - start, len(findings.dataset.problems)


def time_check_without_search(root):
    with (
        patch.object(thumbnails, "_make_thumbnail", decode_without_thumbnail),
        patch.object(check_api, "find_split_leakage", return_value=([], [])),
    ):
        return time_check(root)


def measure_cost(options):
    if not (root := options.work_directory / str(options.images)).exists():
        write_dataset(options.source_directory, root, options.images)
    time_check_without_search(root)  # warms the page cache
    for _ in range(options.repeats):
        baseline_seconds, _ = time_check_without_search(root)
        search_seconds, issue_count = time_check(root)
        print(
            f"{options.images:,} images: {baseline_seconds:.1f} s without the search, "
            f"{search_seconds:.1f} s with it ({search_seconds / baseline_seconds - 1:+.0%}); "
            f"{issue_count:,} near-duplicates across splits, "
            f"{options.images // DUPLICATE_INTERVAL:,} generated",
            flush=True,
        )


def count_groups(options):
    for data in options.data:
        findings = check_api.check(data)
        samples = findings.dataset.samples
        group_sizes = Counter(group_near_duplicates(findings.dataset, samples))
        sizes = [size for size in group_sizes.values() if size > 1]
        print(f"{data.name}: {sum(sizes)} of {len(samples):,} images in {len(sizes)} groups")
        for warning in findings.cautions:
            print(f"  {warning}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    cost_parser, groups_parser = commands.add_parser("cost"), commands.add_parser("groups")
    cost_parser.add_argument("source_directory", type=Path)
    cost_parser.add_argument("work_directory", type=Path)
    cost_parser.add_argument("--images", type=int, default=50_000)
    cost_parser.add_argument("--repeats", type=int, default=2)
    cost_parser.set_defaults(run=measure_cost)
    groups_parser.add_argument("data", type=Path, nargs="+")
    groups_parser.set_defaults(run=count_groups)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
