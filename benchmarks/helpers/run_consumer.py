"""Run an export in Ultralytics or in Frigate's decoders, and write `predict --json` records.

`layouts.py` runs this in those programs' own environments, so it does not import multibox.
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np


def create_ultralytics_detector(model, sidecar):
    from ultralytics import YOLO

    yolo = YOLO(model)

    def detect(image):
        [result] = yolo.predict(image, conf=0.01, iou=sidecar["nms"]["iou"], verbose=False)
        return [(result.names[row[5]], row[4], row[:4]) for row in result.boxes.data.tolist()]

    return detect


def create_frigate_detector(model, sidecar):
    sys.modules["openvino"] = None  # Frigate imports it for a plug-in, which would send telemetry
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter
    from frigate.detectors.detector_config import ModelConfig
    from frigate.detectors.detector_utils import TFLiteDetectionModel
    from frigate.util.builtin import load_labels
    from frigate.util.model import post_process_yolo

    width, height = sidecar["preprocessing"]["size"]
    labels_path = f"{model}.labels.txt"
    labels = load_labels(labels_path)
    if sidecar["layout"] == "ssd":
        config = ModelConfig(width=width, height=height, labelmap_path=labels_path)
        detect_raw = TFLiteDetectionModel(
            Interpreter(model, num_threads=3), config, "cpu"
        ).detect_raw
    else:
        session = onnxruntime.InferenceSession(model)

        def detect_raw(pixels):
            feed = {session.get_inputs()[0].name: pixels.transpose(0, 3, 1, 2) / np.float32(255)}
            return post_process_yolo(session.run(None, feed), width, height)

    def detect(image):
        rows = detect_raw(cv2.resize(image[..., ::-1], (width, height))[None])
        return [
            (labels[int(row[0])], row[1], row[[3, 2, 5, 4]].clip(0, 1) * (image.shape[1::-1] * 2))
            for row in rows[rows[:, 1] > 0]
        ]

    return detect


if __name__ == "__main__":
    program, model, output_path, *image_paths = sys.argv[1:]
    factories = {"ultralytics": create_ultralytics_detector, "frigate": create_frigate_detector}
    detect = factories[program](model, json.loads(Path(f"{model}.json").read_bytes()))
    with Path(output_path).open("w", encoding="utf-8") as output:
        for path in image_paths:
            image = cv2.imread(path)
            detections = [
                {"label": label, "score": float(score), "box": list(map(float, box))}
                for label, score, box in detect(image)
            ]
            size = {"width": image.shape[1], "height": image.shape[0]}
            print(json.dumps({"image": path, **size, "detections": detections}), file=output)
