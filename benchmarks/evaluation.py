"""Time mAP computation against a per-detection loop or, with --coco, against faster-coco-eval.

    python benchmarks/evaluation.py [--coco] [--command]

The detections are synthetic, and half of them are near an object. Both implementations start from
in-memory data in their own format, and their results must agree. --command also times
`multibox eval --detections`, which includes reading the files.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import perf_counter

import cyclopts
from faster_coco_eval import COCO, COCOeval_faster
from helpers.timing import time_cases

from multibox.evaluation.metrics import compute_scores

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import evaluation as reference

CASES = {
    "5,000 images, 20 classes": {
        "images": 5000,
        "objects": 3,
        "detections": 100,
        "classes": 20,
    },
    "5,000 images, 1,000 classes": {
        "images": 5000,
        "objects": 3,
        "detections": 100,
        "classes": 1000,
    },
    "250 images of 1,000 objects": {
        "images": 250,
        "objects": 1000,
        "detections": 2000,
        "classes": 1,
        "side": 24,
    },
}


def time_metric(scene, metric, baseline_name, baseline):
    """Time `metric` on `scene`. `baseline` returns the expected mAP, and is timed once."""
    duration = time_cases({metric: partial(compute_scores, *scene, metric)})[metric]
    line = f"  {metric:5} {duration:6.3f} s"
    if baseline:
        start = perf_counter()
        expected = baseline()
        baseline_duration = perf_counter() - start
        assert abs(compute_scores(*scene, metric).map - expected) < 1e-4
        speedup = baseline_duration / duration
        line += f"   {baseline_name} {baseline_duration:6.2f} s   {speedup:5.1f}x"
    print(line)


def compute_map_with_loop(scene):
    ap_by_class = reference.compute_reference_voc_ap(*scene, "voc")
    return mean(ap for ap in ap_by_class.values() if ap is not None)


def compute_map_with_library(labels, results):
    return reference.compute_reference_coco_metrics(labels, results, COCO, COCOeval_faster)[0]


def time_command(samples, detections, classes):
    with TemporaryDirectory() as work_directory:
        data = reference.write_voc(Path(work_directory, "data"), samples, classes)
        images = [sample.path for sample in samples]
        detections_path = Path(work_directory, "detections.jsonl")
        reference.write_records(detections_path, images, detections)
        command = [sys.executable, "-m", "multibox", "eval", data, "--detections", detections_path]
        run = partial(subprocess.run, check=True, capture_output=True)
        durations = time_cases(
            {
                "multibox eval": partial(run, command),
                "with --out": partial(run, [*command, "--out", work_directory]),
            },
            rounds=1,
        )
    print("".join(f"  {name} {duration:.2f} s " for name, duration in durations.items()))


def main(*, coco: bool = False, command: bool = False):
    for index, (name, scene_options) in enumerate(CASES.items()):
        print(f"500,000 detections on {name}")
        scene = reference.generate_scenes(0, **scene_options)
        if coco:
            # The library scales as images x classes, and is limited to 100 detections per image.
            baseline = None
            if index == 0:
                baseline = partial(compute_map_with_library, *reference.convert_to_coco(*scene))
            time_metric(scene, "coco", "faster-coco-eval", baseline)
        else:
            time_metric(scene, "voc", "reference loop", partial(compute_map_with_loop, scene))
        if command:
            time_command(*scene)


if __name__ == "__main__":
    cyclopts.run(main)
