"""Box geometry and array helpers that accept both NumPy arrays and PyTorch tensors."""

import sys
from typing import Any

import numpy as np

Array = Any  # a NumPy array or a PyTorch tensor; only operations common to both may be used
Size = tuple[int, int]  # width and height, in pixels

_EPSILON = 1e-12  # minimum area in a denominator


def get_namespace(array: Array) -> Any:
    """Return `numpy` or `torch`, whichever `array` belongs to, without importing PyTorch."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def is_on_cuda(array: Array) -> bool:
    return not isinstance(array, np.ndarray) and array.is_cuda


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def find_kth_largest(rows: Array, k: int) -> Array:
    """Return the `k`-th largest value of each row: (N, M) -> (N, 1)."""
    if isinstance(rows, np.ndarray):
        return np.partition(rows, -k)[:, -k, None]
    return rows.topk(k).values[:, -1:]


def rank_within_groups(groups: Array) -> Array:
    """For each of (M,) group ids, count the preceding elements that have the same id."""
    xp = get_namespace(groups)
    order = xp.argsort(groups, stable=True)
    sorted_groups = groups[order]
    group_starts = xp.searchsorted(sorted_groups, sorted_groups)
    ranks = xp.empty_like(order)
    ranks[order] = xp.arange(len(order), device=order.device) - group_starts
    return ranks


def box_area(boxes: Array) -> Array:
    """Compute the area of each box: (..., 4) -> (...)."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def box_intersection(a: Array, b: Array) -> Array:
    """Compute the elementwise intersection area of (..., 4) boxes, with broadcasting."""
    xp = get_namespace(a)
    width = xp.minimum(a[..., 2], b[..., 2]) - xp.maximum(a[..., 0], b[..., 0])
    height = xp.minimum(a[..., 3], b[..., 3]) - xp.maximum(a[..., 1], b[..., 1])
    return width.clip(min=0) * height.clip(min=0)


def box_iou(a: Array, b: Array) -> Array:
    """Compute the elementwise IoU. Use `box_iou(a[:, None], b)` for the pairwise matrix."""
    intersection = box_intersection(a, b)
    return intersection / (box_area(a) + box_area(b) - intersection).clip(min=_EPSILON)


def generalized_box_iou(a: Array, b: Array) -> Array:
    """Compute the elementwise GIoU (Rezatofighi et al., 2019).

    This is the IoU minus the fraction of the enclosing box that neither box covers.
    """
    xp = get_namespace(a)
    intersection = box_intersection(a, b)
    union = (box_area(a) + box_area(b) - intersection).clip(min=_EPSILON)
    sides = xp.maximum(a[..., 2:], b[..., 2:]) - xp.minimum(a[..., :2], b[..., :2])
    return intersection / union + union / (sides[..., 0] * sides[..., 1]).clip(min=_EPSILON) - 1


def clip_boxes(boxes: np.ndarray, size: Size) -> np.ndarray:
    """Clip (..., 4) boxes to an image of `size`."""
    return np.clip(boxes, 0, np.array([*size, *size], boxes.dtype))
