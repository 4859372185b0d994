"""Check that calibrated thresholds hold on the test split, and that `serve` applies them.

    python benchmarks/calibration.py DATA MODEL [--min-recall 0.8] [--classes NAME ...]

The model is calibrated on the validation images twice: with the default margin for sampling error,
and with none. The exit status is 1 if, with the margin, a class with 50 test objects or more is
over 0.05 below the target, or if `serve` and `predict` differ on a test image.
"""

import json
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts
import numpy as np
from serving import start_server

import multibox
from multibox.cli.options import StringList
from multibox.data.loading import load_dataset
from multibox.evaluation.metrics import format_metric
from multibox.inference.records import format_record

MIN_TEST_OBJECTS, RECALL_TOLERANCE = 50, 0.05


def measure_recall(data, model, out, **options):
    """Print each class's results, and return the lowest test recall of the frequent classes."""
    calibration = multibox.calibrate(data, model=model, out=out, **options)
    scores, recalls = multibox.evaluate(data, out, split="test"), []
    print(f"{calibration.images} calibration images, {scores.images} test images")
    for name, result in calibration.per_class.items():
        row = scores.per_class[name]
        print(
            f"  {name:16} threshold {result.threshold:.3f}  "
            f"val: {result.objects:5} objects, recall {result.recall:.3f}  "
            f"test: {row.objects:5} objects, recall {format_metric(row.recall)}, "
            f"precision {format_metric(row.precision)}"
        )
        if row.objects >= MIN_TEST_OBJECTS:
            recalls.append(row.recall)
    return min(recalls)


def is_same_record(actual, expected):
    """Return whether two detections agree. A static and a dynamic graph round differently."""
    values = ([row["score"], *row["box"]] for row in (actual, expected))
    return actual["label"] == expected["label"] and np.allclose(*values, rtol=0, atol=0.002)


def count_serving_mismatches(model, paths):
    """Return the number of images for which `serve` does not return the result of `predict`."""
    detector, mismatch_count = multibox.load(model), 0
    with start_server(model) as (_, port), closing(HTTPConnection("127.0.0.1", port)) as connection:
        for path in paths:
            connection.request("POST", "/predict", path.read_bytes())
            expected = json.loads(format_record(path, detector.predict(path)))["detections"]
            actual = json.load(connection.getresponse())["detections"]
            matches = map(is_same_record, actual, expected, strict=True)
            mismatch_count += len(actual) != len(expected) or not all(matches)
    return mismatch_count


def main(data: Path, model: Path, *, min_recall: float = 0.8, classes: StringList = None):
    options = {"min_recall": min_recall, "classes": classes}
    with TemporaryDirectory() as directory:
        out = Path(directory, "calibrated.safetensors")
        print("No margin:", end=" ")
        measure_recall(data, model, out, confidence=0.5, **options)
        print("Default:", end=" ")
        lowest_recall = measure_recall(data, model, out, **options)
        paths = [sample.path for sample in load_dataset(data).split("test")]
        mismatch_count = count_serving_mismatches(out, paths)
    print(f"Lowest recall of a class with {MIN_TEST_OBJECTS} test objects: {lowest_recall:.3f}")
    print(f"serve differs from predict on {mismatch_count} of {len(paths)} images")
    raise SystemExit(int(lowest_recall < min_recall - RECALL_TOLERANCE or mismatch_count > 0))


if __name__ == "__main__":
    cyclopts.run(main)
