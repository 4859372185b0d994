"""Candidate objects, which merge the detections at one location, and their nearby annotations."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from multibox.boxes.ops import box_area, box_intersection, box_iou
from multibox.data.dataset import Sample
from multibox.evaluation.tables import BoxTable, DetectionTable

# Detections that overlap more are alternative classes of one object. Nested objects, such as a
# person and their vest, mostly stay below it.
_MERGE_IOU = 0.75
_MIN_CROWD_COVERAGE = 0.5  # the fraction of a box inside a crowd region that makes it a member
_MAX_RESIDUAL = 1.5  # an annotation with a more distant edge cannot belong to the candidate
_MIN_SIDE = 1.0  # pixels


@dataclass(frozen=True, eq=False)
class Candidates(BoxTable):
    """Possible objects. Each has the box, class and score of its best detection."""

    scores: np.ndarray  # (J,)
    other_class_scores: np.ndarray  # (J,) the sum over the other classes that were detected there
    # (J,) the largest intersection over the smaller area with a better candidate of the same class.
    # Parts and groups of objects have high values.
    overlaps: np.ndarray
    in_crowd: np.ndarray  # (J,) bool


@dataclass(frozen=True, eq=False)
class CandidatePairs:
    """The (annotation, candidate) pairs that may describe the same object."""

    annotation_rows: np.ndarray  # (P,) indices into the concatenated boxes of the samples
    candidate_rows: np.ndarray  # (P,)
    residuals: np.ndarray  # (P, 4) annotated minus detected edges, in mean box sizes
    class_scores: np.ndarray  # (P,) the candidate's score for the annotated class


def find_candidates(
    samples: Sequence[Sample], detections: DetectionTable
) -> tuple[Candidates, CandidatePairs]:
    """Merge the `detections` of each sample, and pair the results with its annotations."""
    sides = detections.boxes[:, 2:] - detections.boxes[:, :2]
    order = np.lexsort((-detections.scores, detections.image_indices))
    detections = detections.take(order[sides[order].min(1) >= _MIN_SIDE])
    bounds = detections.image_indices.searchsorted(np.arange(len(samples) + 1))

    candidate_columns, pair_columns, annotation_offset, candidate_offset = [], [], 0, 0
    for sample, (start, end) in zip(samples, pairwise(bounds), strict=True):
        table = detections.take(np.arange(start, end))
        rows, class_scores = _merge_detections(table, sample.labels.max(initial=0) + 1)
        table = table.take(rows)
        candidate_columns.append((
            *(table.image_indices, table.labels, table.boxes, table.scores),
            class_scores.sum(1) - table.scores,
            _measure_overlaps(table),
            _is_in_crowd(table.boxes, sample),
        ))  # fmt: skip
        residuals = compute_residuals(sample.boxes[:, None], table.boxes)
        i, j = np.nonzero((abs(residuals).max(2) < _MAX_RESIDUAL) & ~sample.crowd[:, None])
        scores = class_scores[j, sample.labels[i]]
        pair_columns.append((annotation_offset + i, candidate_offset + j, residuals[i, j], scores))
        annotation_offset += len(sample.labels)
        candidate_offset += len(table)
    return (
        Candidates(*map(np.concatenate, zip(*candidate_columns, strict=True))),
        CandidatePairs(*map(np.concatenate, zip(*pair_columns, strict=True))),
    )


def compute_residuals(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the edge differences of (..., 4) boxes, relative to their geometric mean size."""
    sides = np.sqrt((a[..., 2:] - a[..., :2]) * (b[..., 2:] - b[..., :2]))
    return (a - b) / np.tile(sides, 2)


def _merge_detections(table: DetectionTable, min_class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Apply class-agnostic NMS to one image's detections, which are sorted by descending score.

    Returns the (J,) kept rows, and (J, C) the best score of each class in what they suppress.
    """
    is_close = box_iou(table.boxes[:, None], table.boxes) > _MERGE_IOU
    owners = np.full(len(table), -1)
    for row in range(len(table)):
        if owners[row] < 0:
            owners[is_close[row] & (owners < 0)] = row
    rows, indices = np.unique(owners, return_inverse=True)
    class_scores = np.zeros((len(rows), max(min_class_count, table.labels.max(initial=0) + 1)))
    np.maximum.at(class_scores, (indices, table.labels), table.scores)
    return rows, class_scores


def _measure_overlaps(table: BoxTable) -> np.ndarray:
    areas = box_area(table.boxes)
    overlaps = box_intersection(table.boxes[:, None], table.boxes) / np.minimum.outer(areas, areas)
    return np.tril(overlaps * np.equal.outer(table.labels, table.labels), -1).max(1, initial=0)


def _is_in_crowd(boxes: np.ndarray, sample: Sample) -> np.ndarray:
    intersections = box_intersection(boxes[:, None], sample.get_unannotated_boxes())
    return intersections.max(1, initial=0) > _MIN_CROWD_COVERAGE * box_area(boxes)
