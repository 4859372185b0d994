"""Preprocessing and postprocessing for an export, as its sidecar JSON specifies them."""

import json
from pathlib import Path

import cv2
import numpy as np


def read_sidecar(model_path: str) -> dict:
    return json.loads(Path(f"{model_path}.json").read_text("utf-8"))


def fit_size(image_size: np.ndarray, input_size: list[int], config: dict) -> np.ndarray:
    """Return the size of the image inside an input of `input_size`."""
    ratios = input_size / image_size
    if config["resize"] == "stretch" or ratios.max() <= config["max_stretch"] * ratios.min():
        return np.array(input_size)
    return (image_size * ratios.min()).round().clip(min=1).astype(int)


def preprocess_image(image: np.ndarray, sidecar: dict) -> tuple[np.ndarray, np.ndarray]:
    """Return the (H, W, 3) input for an RGB `image`, and the scale from input to image boxes."""
    config, image_size = sidecar["preprocessing"], np.array(image.shape[1::-1])
    # Use the input with the most image pixels, and then the least padding.
    input_size = max(
        config["sizes"],
        key=lambda size: (fit_size(image_size, size, config).prod(), -np.prod(size)),
    )
    size = fit_size(image_size, input_size, config)
    # Bilinear sampling skips pixels from a factor of 3, so halve such a side first.
    while (factors := np.where(image.shape[1::-1] >= 3 * size, 0.5, 1.0)).min() < 1:
        image = cv2.resize(image, None, fx=factors[0], fy=factors[1])
    interpolation = cv2.INTER_AREA if config["antialias"] else cv2.INTER_LINEAR
    pixels = np.full((*input_size[::-1], 3), config["pad_value"], np.uint8)
    pixels[: size[1], : size[0]] = cv2.resize(image, size, interpolation=interpolation)
    return pixels, np.tile(image_size / size, 2)


def select_detections(
    boxes: np.ndarray, scores: np.ndarray, sidecar: dict
) -> list[tuple[str, float, np.ndarray]]:
    """Apply NMS and the class thresholds to (P, 4) `boxes` and (P, classes) `scores`."""
    thresholds, nms = sidecar["thresholds"], sidecar["nms"]
    prior_indices, labels = np.nonzero(scores > min(thresholds))
    boxes, scores = boxes[prior_indices], scores[prior_indices, labels]
    xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    kept = np.arange(len(scores))
    for groups in (labels, np.take(nms["class_groups"], labels)):  # per class, then per group
        indices = cv2.dnn.NMSBoxesBatched(xywh[kept], scores[kept], groups[kept], 0, nms["iou"])
        kept = kept[np.array(indices, int)]
    kept = kept[scores[kept] > np.take(thresholds, labels[kept])][: nms.get("max_detections")]
    return [(sidecar["classes"][labels[index]], scores[index], boxes[index]) for index in kept]
