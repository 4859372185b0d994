"""Network outputs reduced to the priors that score above a threshold, which are usually a few.

The dense scores of 80 classes take 600 kB per image. Reduced outputs are cheap to copy, and those
of different input shapes can share one NMS call.
"""

from collections.abc import Sequence

import numpy as np

Outputs = tuple[np.ndarray, np.ndarray]  # boxes and scores


def select_priors(boxes: np.ndarray, scores: np.ndarray, threshold: float) -> Outputs:
    """Copy the rows of (P, 4) `boxes` and (P, C) `scores` that have a score above `threshold`."""
    keep_mask = np.zeros(len(scores), bool)
    # NumPy's `any` is several times slower along an axis as short as C.
    keep_mask[np.flatnonzero(scores > threshold) // scores.shape[1]] = True
    return boxes[keep_mask], scores[keep_mask]


def stack_outputs(outputs: Sequence[Outputs]) -> Outputs:
    """Stack results of `select_priors` as (N, K, 4) and (N, K, C), padded with zero scores."""
    row_count = max(1, *(len(boxes) for boxes, _ in outputs))
    boxes = np.zeros((len(outputs), row_count, 4), np.float32)
    scores = np.zeros((len(outputs), row_count, outputs[0][1].shape[1]), np.float32)
    for index, (image_boxes, image_scores) in enumerate(outputs):
        boxes[index, : len(image_boxes)] = image_boxes
        scores[index, : len(image_scores)] = image_scores
    return boxes, scores
