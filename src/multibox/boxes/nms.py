"""Batched non-maximum suppression on NumPy arrays and PyTorch tensors."""

from collections import defaultdict

import numpy as np

from multibox.boxes.ops import Array, box_iou, get_namespace

MAX_SCALAR_BOXES = 256  # up to this count, `scalar_nms` is faster than `greedy_nms`
MAX_CUDA_BOXES = 40_000  # the CUDA kernel's overlap mask takes 200 MB at this count
BLOCK_SIZE = 256  # boxes per iteration: larger blocks need fewer calls, but compare more pairs


def greedy_nms(
    boxes: Array, labels: Array, is_valid: Array, iou_threshold: float, max_kept: float
) -> Array:
    """Run class-aware greedy NMS on each row of a padded batch.

    Args:
        boxes: (N, M, 4), each row sorted by descending score.
        labels: (N, M) class indices.
        is_valid: (N, M), false for padding.
        iou_threshold: A box is suppressed if its IoU with a kept box of its class exceeds this.
        max_kept: Stop early once every row has kept at least this many boxes.

    Returns:
        An (N, M) mask of the kept boxes.
    """
    xp = get_namespace(boxes)

    def find_conflicts(higher: Array, lower: Array) -> Array:
        iou = box_iou(boxes[:, higher, None], boxes[:, None, lower])
        return (iou > iou_threshold) & (labels[:, higher, None] == labels[:, None, lower])

    keep_mask = xp.zeros_like(is_valid)
    for start in range(0, is_valid.shape[1], BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        is_candidate = is_valid[:, block]
        if start:
            if not (is_candidate[:, 0] & (keep_mask.sum(1) < max_kept)).any():
                break
            kept = xp.where(keep_mask.any(0))[0]
            is_suppressed = (find_conflicts(kept, block) & keep_mask[:, kept, None]).any(1)
            is_candidate = is_candidate & ~is_suppressed
        columns = xp.where(is_candidate.any(0))[0]
        is_candidate, columns = is_candidate[:, columns], columns + start
        # A box is kept unless an earlier kept box suppresses it. Iterating this rule on the whole
        # block converges to the greedy result in a few steps (Cluster-NMS, Zheng et al., 2020).
        suppresses = find_conflicts(columns, columns) & (columns[:, None] < columns)
        mask = is_candidate
        while ((updated := is_candidate & ~(suppresses & mask[:, :, None]).any(1)) != mask).any():
            mask = updated
        keep_mask[:, columns] = mask
    return keep_mask


def scalar_nms(boxes: np.ndarray, groups: np.ndarray, iou_threshold: float) -> np.ndarray:
    """Return the mask of the sorted (M, 4) `boxes` that greedy NMS keeps within each of `groups`.

    A typical image has a few dozen candidates. A loop over floats finishes those in a fraction of
    the time that `greedy_nms` spends on the overhead of its array operations.
    """
    keep_mask = np.zeros(len(boxes), bool)
    kept_by_group: dict[int, list[tuple[float, ...]]] = defaultdict(list)
    for index, (box, group) in enumerate(zip(boxes.tolist(), groups.tolist(), strict=True)):
        x0, y0, x1, y1 = box
        area = (x1 - x0) * (y1 - y0)
        for left, top, right, bottom, kept_area in kept_by_group[group]:
            if left < x1 and x0 < right and top < y1 and y0 < bottom:
                intersection = (min(x1, right) - max(x0, left)) * (min(y1, bottom) - max(y0, top))
                if intersection > iou_threshold * (area + kept_area - intersection):
                    break
        else:
            kept_by_group[group].append((*box, area))
            keep_mask[index] = True
    return keep_mask


def cuda_nms(boxes: Array, groups: Array, scores: Array, iou_threshold: float) -> Array:
    """Return the indices of the (M, 4) `boxes` that greedy NMS keeps within each of `groups`.

    One kernel compares all pairs, which avoids the device synchronizations of `greedy_nms`.
    torchvision's `batched_nms` is not used: it assumes non-negative coordinates, and loops over
    groups in Python above 25,000 boxes.
    """
    from torchvision.ops import nms

    boxes = boxes.double()  # the offsets that separate groups exceed float32's precision
    offsets = groups[:, None] * (boxes.max() - boxes.min() + 1)
    return nms(boxes + offsets, scores.double(), iou_threshold)


def soft_nms(
    boxes: Array, scores: Array, iou_threshold: float, score_threshold: float, max_kept: float
) -> Array:
    """Run linear soft-NMS (Bodla et al., 2017) on (N, M) rows that each contain one class.

    Returns:
        The decayed scores. They are zero for padding, for scores that fall to `score_threshold`,
        and beyond the best `max_kept` boxes of a row.
    """
    xp = get_namespace(boxes)
    rows = xp.arange(len(scores), device=scores.device)
    remaining, final_scores = scores * (scores > score_threshold), xp.zeros_like(scores)
    for _ in range(int(min(max_kept, scores.shape[1]))):
        if not remaining.any():
            break
        best = remaining.argmax(1)
        final_scores[rows, best] += remaining[rows, best]
        remaining[rows, best] = 0
        iou = box_iou(boxes[rows, best][:, None], boxes)
        remaining *= 1 - iou * (iou > iou_threshold)
        remaining *= remaining > score_threshold
    return final_scores
