"""Compare a model's test mAP50 with that of its `--layout` exports in Ultralytics and in Frigate.

    python benchmarks/layouts.py DATA MODEL --ultralytics PYTHON --frigate PYTHON

Each PYTHON is an interpreter that can import that program. Frigate's `ssd` case needs LiteRT's
converter in this environment. The source runs with each program's limits and NMS, on the pixels
that the program gives the export. For Ultralytics, it also runs with its own preprocessing.
"""

import subprocess
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import cyclopts
import numpy as np

import multibox
from multibox.boxes.ops import clip_boxes
from multibox.data.loading import load_dataset
from multibox.exporting.resizing import resize_network
from multibox.images.transforms import PAD_VALUE
from multibox.inference.records import format_record
from multibox.loading import load_card, load_network

CONSUMER_SCRIPT = Path(__file__).parent / "helpers" / "run_consumer.py"
MAX_MAP_DIFFERENCE = 0.01
FRIGATE_LIMITS = {"score": 0.4, "max_detections": 20}
FRIGATE_NMS_IOU = 0.4
# Program, layout, file extension, and the `predict` options that match the program's decoder.
CASES = [
    ("ultralytics", "yolo", "onnx", {"score": 0.01, "max_detections": 300, "agnostic_nms": False}),
    ("frigate", "yolo", "onnx", {"score": 0.4, "iou": 1, "max_detections": 10_000}),
    ("frigate", "ssd", "tflite", FRIGATE_LIMITS),
]


def predict_on_program_input(detector, path, program, options):
    """Predict on the image as Ultralytics pads it, around its center, or stretched for Frigate."""
    image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
    size, input_size = image.shape[1::-1], np.array(detector.card.size)
    resized_size = input_size
    if program == "ultralytics":
        resized_size = (min(input_size / size) * np.array(size)).round().astype(int)
    left, top = offset = (input_size - resized_size) // 2
    pixels = np.full((*input_size[::-1], 3), PAD_VALUE, np.uint8)
    pixels[top:, left:][: resized_size[1], : resized_size[0]] = cv2.resize(image, resized_size)
    result = detector.predict(pixels, **options)
    boxes = (result.boxes - np.tile(offset, 2)) * np.tile(size / resized_size, 2)
    return replace(result, boxes=clip_boxes(boxes, size), size=size)


def apply_frigate_nms(result):
    """Suppress across classes in one stage. `agnostic_nms` has two, which keep fewer boxes."""
    xywh = np.hstack([result.boxes[:, :2], result.boxes[:, 2:] - result.boxes[:, :2]])
    indices = cv2.dnn.NMSBoxes(xywh, result.scores, 0, FRIGATE_NMS_IOU)
    return result[np.array(indices, int)[: FRIGATE_LIMITS["max_detections"]]]


def main(
    data: Path,
    model: str,
    *,
    split: str = "test",
    ultralytics: Path | None = None,
    frigate: Path | None = None,
):
    paths = [sample.path for sample in load_dataset(data).split(split)]
    interpreters, differences = {"ultralytics": ultralytics, "frigate": frigate}, []
    eval_options = {"split": split, "metric": "voc"}

    def compute_map(results):
        with TemporaryDirectory() as directory:
            records_path = Path(directory, "source.jsonl")
            records_path.write_bytes(b"".join(map(format_record, paths, results, strict=True)))
            return multibox.evaluate(data, detections=records_path, **eval_options).map

    for program, layout, extension, options in CASES:
        if not interpreters[program]:
            continue
        if layout == "ssd":  # its graph applies the model's threshold
            options = options | {"score": max(options["score"], load_card(model).default_score)}
        with TemporaryDirectory() as directory:
            export = multibox.export(model, out=Path(directory, f"m.{extension}"), layout=layout)
            records_path = Path(directory, "program.jsonl")
            command = [interpreters[program], CONSUMER_SCRIPT, program, export.path, records_path]
            subprocess.run([*command, *paths], check=True)
            program_map = multibox.evaluate(data, detections=records_path, **eval_options).map
            network = resize_network(load_network(model), load_card(export.path).size)
        detector = multibox.load(network, precision="fp32")
        results = [predict_on_program_input(detector, path, program, options) for path in paths]
        if (program, layout) == ("frigate", "yolo"):
            results = list(map(apply_frigate_nms, results))
        source_maps = {"on the same pixels": compute_map(results)}
        if program == "ultralytics":
            results = multibox.load(model, precision="fp32").predict(paths, **options)
            source_maps["with its own preprocessing"] = compute_map(results)
        differences += [abs(program_map - value) for value in source_maps.values()]
        text = ", ".join(f"{value:.4f} {name}" for name, value in source_maps.items())
        print(f"{program:12} {layout:5} export {program_map:.4f}; source {text}")
    raise SystemExit(int(max(differences) > MAX_MAP_DIFFERENCE))


if __name__ == "__main__":
    cyclopts.run(main)
