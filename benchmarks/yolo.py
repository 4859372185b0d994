"""Time the bundled models from JPEG files to boxes, against YOLO11n and YOLO26n on OpenVINO.

Export the baselines in a separate environment, because Ultralytics is licensed under the AGPL.

    yolo export model=yolo11n.pt format=onnx imgsz=320 dynamic=True
    yolo export model=yolo26n.pt format=onnx imgsz=320 dynamic=True end2end=False
    python benchmarks/yolo.py IMAGES yolo11n.onnx yolo26n.onnx --rewritten
    python benchmarks/yolo.py IMAGES yolo26n.onnx --models bundled --equal-pixels
    python benchmarks/yolo.py VOCdevkit yolo11n.onnx --accuracy
"""

from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from statistics import fmean

import cyclopts
from helpers.baselines import YoloDetector, list_images, predict_sequentially
from helpers.timing import WARMUP_IMAGE_COUNT, print_timings, time_cases

import multibox
from multibox.data.loading import load_dataset
from multibox.evaluation.metrics import compute_scores
from multibox.images.decode import read_header
from multibox.inference.engines.compiled_graph import get_cpu_precisions
from multibox.inference.input_layout import choose_layout
from multibox.utils.parallel import map_ordered
from multibox.utils.system import get_cpu_count


def predict_in_parallel(predict, paths, workers):
    return list(map_ordered(predict, paths, workers))


def compare_cases(title, cases, models, count, rounds):
    """Time `cases`, and print the speedup of each of `models` over the fastest other case."""
    durations = time_cases(cases, rounds)
    print_timings(title, durations, count)
    baseline = min(durations.keys() - models, key=durations.get)
    for model in models:
        print(f"  {model} is {durations[baseline] / durations[model]:.2f}x {baseline}")


def print_accuracy(voc: Path, baseline: Path):
    """Print the baseline's mAP50 on VOC2007 test, using only the VOC classes."""
    dataset, yolo = load_dataset(voc), YoloDetector(baseline, "fp32", get_cpu_count())
    samples, classes = dataset.split("test"), tuple(sorted(dataset.classes))

    def predict_sample(sample):
        boxes, scores, labels = yolo.predict(sample.path, 0.001, YoloDetector.VOC_INDICES)
        clipped = boxes.clip(0, sample.size * 2)
        return multibox.Detections(clipped, scores, labels, classes, sample.size)

    detections = predict_in_parallel(predict_sample, samples, get_cpu_count())
    scores = compute_scores(samples, detections, dataset.classes, "voc07")
    print(f"{baseline.stem}: mAP50 {scores.map:.4f}")


def print_input_pixels(name, choose_image_layout, paths):
    sizes = [choose_image_layout(read_header(path).size)[0] for path in paths]
    print(f"{name}: {fmean(map(prod, sizes)):,.0f} input pixels per image")


def main(
    images: Path,
    *baselines: Path,
    models: tuple[str, ...] = ("bundled", "pico"),
    precisions: tuple[str, ...] = (),
    count: int = 60,
    rounds: int = 7,
    score: float = 0.3,
    equal_pixels: bool = False,
    rewritten: bool = False,
    accuracy: bool = False,
):
    """Run the comparison.

    Args:
        precisions: Defaults to all that the CPU supports.
        equal_pixels: Give the baselines the input shapes of the first of `models`.
        rewritten: Add the baselines with multibox's graph optimizations.
    """
    if accuracy:
        print_accuracy(images, *baselines)
        return
    paths = list_images(images, count)
    for precision in precisions or get_cpu_precisions():
        latency_cases, throughput_cases = {}, {}
        detectors = [multibox.load(model, device="cpu", precision=precision) for model in models]
        for model, detector in zip(models, detectors, strict=True):
            print_input_pixels(model, partial(choose_layout, detector.card), paths)
            predict = partial(detector.predict, score=score)
            predict(paths * (WARMUP_IMAGE_COUNT // len(paths)))
            latency_cases[model] = partial(predict_sequentially, predict, paths)
            throughput_cases[model] = partial(predict, paths)
        card, workers = detectors[0].card if equal_pixels else None, detectors[0].engine.workers
        for baseline, is_rewritten in product(baselines, {False, rewritten}):
            name = baseline.stem + ", rewritten" * is_rewritten
            single_stream = YoloDetector(baseline, precision, 1, card, is_rewritten)
            print_input_pixels(name, single_stream.choose_layout, paths)
            predict = partial(single_stream.predict, score=score)
            latency_cases[name] = partial(predict_sequentially, predict, paths)
            multi_stream = YoloDetector(baseline, precision, get_cpu_count(), card, is_rewritten)
            predict = partial(multi_stream.predict, score=score)
            throughput_cases[name] = partial(predict_in_parallel, predict, paths, workers)
        compare_cases(f"Single images, {precision}", latency_cases, models, count, rounds)
        compare_cases(f"Directory, {precision}", throughput_cases, models, count, rounds)


if __name__ == "__main__":
    cyclopts.run(main)
