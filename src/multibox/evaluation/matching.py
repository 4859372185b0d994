"""Vectorized matching of detections to ground truth, without a dense IoU matrix per image."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from multibox.boxes.ops import box_area, box_intersection, box_iou
from multibox.evaluation.tables import BoxTable, DetectionTable, GroundTruth, stable_argsort

MIN_IOU = 0.5  # the lowest threshold of any protocol
_CHUNK_SIZE = 1 << 15  # candidate pairs per chunk, sized to stay in the CPU cache


class Pairs(NamedTuple):
    """Overlapping (detection, ground truth) pairs."""

    detection_rows: np.ndarray  # (P,)
    truth_rows: np.ndarray  # (P,)
    overlaps: np.ndarray  # (P,) up to 1

    @property
    def offsets(self) -> np.ndarray:
        """Index of each detection's first pair. Requires pairs sorted by `detection_rows`."""
        return np.flatnonzero(np.diff(self.detection_rows, prepend=-1))

    def take(self, rows: np.ndarray) -> Pairs:
        return Pairs(self.detection_rows[rows], self.truth_rows[rows], self.overlaps[rows])

    def select_best_per_detection(self) -> Pairs:
        """Keep each detection's highest-overlap pair, breaking ties by lowest `truth_rows`."""
        offsets = self.offsets
        max_overlaps = np.maximum.reduceat(self.overlaps, offsets)
        pair_counts = np.diff(offsets, append=len(self.overlaps))
        best = self.take(self.overlaps == max_overlaps.repeat(pair_counts))
        truth_rows = np.minimum.reduceat(best.truth_rows, best.offsets)
        return Pairs(self.detection_rows[offsets], truth_rows, max_overlaps)

    def select_first_per_object(self) -> Pairs:
        """Keep the first pair of each ground-truth object."""
        order = stable_argsort(self.truth_rows)
        return self.take(order[np.diff(self.truth_rows[order], prepend=-1) > 0])


class VocMatches(NamedTuple):
    """One row per detection. Both masks are false on a difficult object or a crowd region."""

    true_positive: np.ndarray
    false_positive: np.ndarray
    truth_rows: np.ndarray  # the object with the highest IoU above MIN_IOU, or -1


def match_voc(detections: DetectionTable, truth: GroundTruth) -> VocMatches:
    """Match by the Pascal VOC protocol (Everingham et al., 2010, section 4.2).

    Each detection is assigned its highest-IoU object, and the highest-scoring detection of each
    object is the true positive. Assignments are independent, so no sequential loop is needed.
    """
    pairs = find_object_pairs(detections, truth)
    assigned = pairs.take(pairs.overlaps > MIN_IOU).select_best_per_detection()
    truth_rows = np.full(len(detections), -1)
    truth_rows[assigned.detection_rows] = assigned.truth_rows

    difficult = truth.difficult[assigned.truth_rows]
    true_positive = np.zeros(len(detections), bool)
    true_positive[assigned.take(~difficult).select_first_per_object().detection_rows] = True

    crowd_pairs = find_crowd_pairs(detections, truth)
    false_positive = ~true_positive
    false_positive[assigned.detection_rows[difficult]] = False
    false_positive[crowd_pairs.detection_rows[crowd_pairs.overlaps > MIN_IOU]] = False
    return VocMatches(true_positive, false_positive, truth_rows)


def find_object_pairs(
    detections: DetectionTable, truth: GroundTruth, min_iou: float = MIN_IOU
) -> Pairs:
    """Pair detections by IoU with non-crowd objects of their image and class, in row order."""
    object_rows = np.flatnonzero(~truth.crowd)
    detection_rows, indices, ious = _find_overlaps(
        detections, truth.take(object_rows), box_iou, min_iou
    )
    return Pairs(detection_rows, object_rows[indices], ious).take(detection_rows.argsort())


def find_crowd_pairs(detections: DetectionTable, truth: GroundTruth) -> Pairs:
    """Pair detections with crowd regions by intersection over the detection's area (IoA)."""
    crowd_rows = np.flatnonzero(truth.crowd)
    detection_rows = np.flatnonzero(np.isin(detections.group_ids, truth.group_ids[crowd_rows]))
    crowd_indices, detection_indices, ioas = _find_overlaps(
        truth.take(crowd_rows), detections.take(detection_rows), _compute_ioa, MIN_IOU
    )
    return Pairs(detection_rows[detection_indices], crowd_rows[crowd_indices], ioas)


def _compute_ioa(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    return box_intersection(outer, inner) / np.maximum(box_area(inner), 1e-12)


def _make_sort_keys(group_ids: np.ndarray, xs: np.ndarray) -> np.ndarray:
    """Return integers that sort by group, then by pixel column."""
    return group_ids << 16 | xs.clip(0, 0xFFFF).astype(np.int64)


def _find_overlaps(
    outer: BoxTable,
    inner: BoxTable,
    overlap_fn: Callable[[np.ndarray, np.ndarray], np.ndarray],
    min_overlap: float,
) -> tuple[np.ndarray, ...]:
    """Return (outer rows, inner rows, overlaps) of same-group pairs with at least `min_overlap`.

    A box that covers half of another box contains its center; a lower overlap adds a margin. With
    the inner boxes sorted by group and center x, the candidates of each outer box are therefore
    one contiguous range.
    """
    keys = _make_sort_keys(inner.group_ids, (inner.boxes[:, 0] + inner.boxes[:, 2]) / 2)
    inner_order, group_ids = keys.argsort(), outer.group_ids
    keys = keys[inner_order]
    margins = 0.5 + (outer.boxes[:, 2] - outer.boxes[:, 0]) * (0.5 / min_overlap - 1)
    left_keys = _make_sort_keys(group_ids, outer.boxes[:, 0] - margins)
    right_keys = _make_sort_keys(group_ids, outer.boxes[:, 2] + margins)
    outer_order = left_keys.argsort()  # searchsorted is several times faster on sorted queries
    starts = keys.searchsorted(left_keys[outer_order])
    counts = keys.searchsorted(right_keys[outer_order], "right") - starts

    ends = counts.cumsum()
    shifts = starts - (ends - counts)  # from a pair's index to its inner box's index in `keys`
    boundaries = ends.searchsorted(np.arange(0, counts.sum(), _CHUNK_SIZE), "right")
    chunks = [(outer_order[:0], outer_order[:0], np.empty(0))]
    for first, last in pairwise([*np.unique(boundaries), len(outer_order)]):
        pair_indices = np.arange(ends[first] - counts[first], ends[last - 1])
        outer_rows = outer_order[first:last].repeat(counts[first:last])
        inner_rows = inner_order[shifts[first:last].repeat(counts[first:last]) + pair_indices]
        overlaps = overlap_fn(outer.boxes.take(outer_rows, 0), inner.boxes.take(inner_rows, 0))
        keep_mask = overlaps >= min_overlap
        chunks.append((outer_rows[keep_mask], inner_rows[keep_mask], overlaps[keep_mask]))
    return tuple(np.concatenate(column) for column in zip(*chunks, strict=True))
