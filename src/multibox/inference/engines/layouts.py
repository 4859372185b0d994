"""Conversion between an engine's arrays and the tensors of the `yolo` and `ssd` export layouts.

`yolo` is YOLOv8's: float RGB from 0 to 1 in, and (N, 4 + C, 2P) out, with the rows cx, cy, w, h
and one score per class. Coordinates are input pixels, but fractions of the input size in LiteRT.
Column p has the best score of prior p, and column P + p its other scores, unless C is 1.

`ssd` is TensorFlow's: uint8 RGB in, and four float32 outputs, in the order of `SSD_OUTPUTS`. Boxes
are y0, x0, y1, x1 as fractions of the input size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from multibox.models.config import ModelCard

YOLO_INPUT, YOLO_OUTPUT = "images", "output0"
NCNN_YOLO_INPUT, NCNN_YOLO_OUTPUT = "in0", "out0"
SSD_OUTPUTS = ("detection_boxes", "detection_classes", "detection_scores", "num_detections")


class PaddedDetections(NamedTuple):
    """The output of in-graph NMS for N images, by descending score and padded with zeros."""

    boxes: np.ndarray  # (N, K, 4) x0, y0, x1, y1 in input pixels
    scores: np.ndarray  # (N, K)
    labels: np.ndarray  # (N, K)
    counts: np.ndarray  # (N,)


def get_input_extent(card: ModelCard) -> np.ndarray:
    """Return the input's width, height, width and height, which scale a box."""
    return np.array([*card.size, *card.size], np.float32)


def encode_yolo_input(pixels: np.ndarray, *, channels_first: bool) -> np.ndarray:
    """Convert (N, H, W, 3) uint8 `pixels` to float32 from 0 to 1."""
    images = pixels.transpose(0, 3, 1, 2) if channels_first else pixels
    return np.ascontiguousarray(images, np.float32) / 255


def decode_yolo_output(
    output: np.ndarray, scale: np.ndarray | float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Split (..., 4 + C, 2P) into corner boxes (..., P, 4), times `scale`, and scores."""
    centers, sizes, scores = np.split(output.mT, [2, 4], -1)
    if scores.shape[-1] > 1:
        best_scores, other_scores = np.split(scores, 2, -2)
        scores = best_scores + other_scores
        centers, sizes = (array[..., : scores.shape[-2], :] for array in (centers, sizes))
    return np.concatenate([centers - sizes / 2, centers + sizes / 2], -1) * scale, scores


def decode_ssd_outputs(outputs: Sequence[np.ndarray], card: ModelCard) -> PaddedDetections:
    boxes, labels, scores, counts = outputs
    corners = boxes[..., [1, 0, 3, 2]] * get_input_extent(card)
    return PaddedDetections(corners, scores, labels.astype(np.int64), counts.astype(np.int64))
