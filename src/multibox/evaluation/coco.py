"""The COCO bounding-box protocol, extended to ignore difficult objects."""

from collections.abc import Iterator
from math import ceil, inf

import numpy as np

from multibox.boxes.ops import box_area, rank_within_groups
from multibox.evaluation.curves import PrecisionRecallCurves, nanmean
from multibox.evaluation.matching import Pairs, find_crowd_pairs, find_object_pairs
from multibox.evaluation.tables import DetectionTable, GroundTruth

DEFAULT_MAX_DETECTIONS = 100  # per class and image
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, inf)}


def choose_max_detections(truth: GroundTruth) -> int:
    """Return COCO's limit, or about twice the largest (image, class) group if that exceeds it."""
    max_objects = np.unique(truth.group_ids[~truth.crowd], return_counts=True)[1].max(initial=0)
    if max_objects <= DEFAULT_MAX_DETECTIONS:
        return DEFAULT_MAX_DETECTIONS
    return ceil(2 * max_objects / 100) * 100


class CocoMatcher:
    """Matches the top `max_detections` per class and image at each of `IOU_THRESHOLDS`."""

    def __init__(self, detections: DetectionTable, truth: GroundTruth, max_detections: int) -> None:
        ranks = rank_within_groups(detections.group_ids)
        rows = np.flatnonzero(ranks < max_detections)
        self.detections, self.ranks, self._truth = detections.take(rows), ranks[rows], truth
        object_pairs = find_object_pairs(self.detections, truth)
        crowd_pairs = find_crowd_pairs(self.detections, truth)
        pairs = Pairs(*map(np.concatenate, zip(object_pairs, crowd_pairs, strict=True)))
        pairs = pairs.take(np.lexsort((pairs.truth_rows, pairs.overlaps, pairs.detection_rows)))
        self._exclusive = ~truth.ignored  # an ignored object can match any number of detections
        self._rounds = list(_split_into_rounds(pairs, self._exclusive))

    def match_area_range(self, low: float = 0, high: float = inf) -> tuple[np.ndarray, ...]:
        """Return the (10, N) true and false positive masks, and the mask of the target objects."""
        truth, areas = self._truth, box_area(self.detections.boxes)
        is_target = self._exclusive & (truth.areas >= low) & (truth.areas <= high)
        true_positive, matched = _match_rounds(self._rounds, len(areas), is_target, self._exclusive)
        return true_positive, ~matched & (areas >= low) & (areas <= high), is_target


def compute_metrics(
    detections: DetectionTable, truth: GroundTruth, class_count: int, max_detections: int
) -> tuple[np.ndarray, dict[str, float | None]]:
    """Return the (C,) AP50-95 per class, and the other eleven standard COCO metrics."""
    matcher = CocoMatcher(detections, truth, max_detections)
    detections, ranks = matcher.detections, matcher.ranks
    ap, recall, true_positives = {}, {}, {}  # by area range: (10, C), (10, C) and (10, N)
    for name, area_range in {"all": (0, inf), **AREA_RANGES}.items():
        true_positives[name], false_positives, is_target = matcher.match_area_range(*area_range)
        object_counts = np.bincount(truth.labels[is_target], minlength=class_count)
        curves = [
            PrecisionRecallCurves.from_matches(detections.labels, tp, fp, object_counts)
            for tp, fp in zip(true_positives[name], false_positives, strict=True)
        ]
        ap[name] = np.array([curve.compute_mean_precision(RECALL_THRESHOLDS) for curve in curves])
        recall[name] = np.array([curve.compute_max_recall() for curve in curves])

    def compute_recall_at(limit: int) -> float | None:
        object_counts, in_limit = truth.count_objects(class_count), ranks < limit
        tp_counts = np.bincount(
            detections.labels[in_limit], true_positives["all"][:, in_limit].mean(0), class_count
        )
        return nanmean(tp_counts / np.where(object_counts > 0, object_counts, np.nan))

    return ap["all"].mean(0), {
        "ap50": nanmean(ap["all"][0]),
        "ap75": nanmean(ap["all"][5]),
        **{f"ap_{name}": nanmean(ap[name]) for name in AREA_RANGES},
        **{f"ar{limit}": compute_recall_at(limit) for limit in (1, 10, max_detections)},
        **{f"ar_{name}": nanmean(recall[name]) for name in AREA_RANGES},
    }


def _split_into_rounds(pairs: Pairs, exclusive: np.ndarray) -> Iterator[Pairs]:
    """Split `pairs` into rounds in which no two detections share an `exclusive` object.

    Greedy matching runs in score order, but a detection depends only on the higher-scoring
    detections that overlap the same objects, so each round can be vectorized.
    """
    first_detection = np.empty(len(exclusive), np.int64)
    while len(pairs.overlaps):
        detection_rows, truth_rows, _ = pairs
        first_detection[truth_rows] = detection_rows[-1]
        np.minimum.at(first_detection, truth_rows, detection_rows)
        blocked = exclusive[truth_rows] & (first_detection[truth_rows] < detection_rows)
        deferred = np.isin(detection_rows, detection_rows[blocked], kind="table")
        yield pairs.take(~deferred)
        pairs = pairs.take(deferred)


def _match_rounds(
    rounds: list[Pairs], detection_count: int, is_target: np.ndarray, exclusive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (10, N) masks, per IoU threshold, of detections matching a target and any object.

    Each detection matches the available object with the highest overlap, preferring targets.
    """
    true_positive, matched = np.zeros((2, len(IOU_THRESHOLDS), detection_count), bool)
    consumed = np.zeros((len(IOU_THRESHOLDS), len(is_target)), bool)
    for pairs in rounds:
        # A detection's pairs are sorted by ascending overlap, so the highest priority wins.
        pair_count = len(pairs.overlaps)
        priority = np.arange(pair_count) + pair_count * is_target[pairs.truth_rows]
        available = (pairs.overlaps >= IOU_THRESHOLDS[:, None]) & ~consumed[:, pairs.truth_rows]
        best = np.maximum.reduceat(np.where(available, priority, -1), pairs.offsets, axis=1)
        iou_indices = np.nonzero(best >= 0)[0]
        detection_rows, truth_rows, _ = pairs.take(best[best >= 0] % pair_count)
        matched[iou_indices, detection_rows] = True
        true_positive[iou_indices, detection_rows] = is_target[truth_rows]
        consumed[iou_indices, truth_rows] = exclusive[truth_rows]
    return true_positive, matched
