"""False positives, false negatives, their causes, and class confusion at given thresholds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from multibox.data.dataset import Sample
from multibox.detections import Detections
from multibox.evaluation.curves import PrecisionRecallCurves
from multibox.evaluation.matching import MIN_IOU, Pairs, find_object_pairs, match_voc
from multibox.evaluation.records import Cause
from multibox.evaluation.tables import DetectionTable, GroundTruth
from multibox.evaluation.threshold import DetectionCounts, ThresholdSweep

BACKGROUND = -1
_MIN_LOCALIZATION_IOU = 0.1  # above this, an error is one of localization (Hoiem et al., 2012)

Confusion = Counter[tuple[int, int]]  # by (true, predicted) label; either may be BACKGROUND


class Errors(NamedTuple):
    """The E false positives or false negatives, worst first."""

    rows: np.ndarray  # (E,) rows of the detections, or of the ground truth
    causes: np.ndarray  # (E,) values of `Cause`
    other_rows: np.ndarray  # (E,) the row of the other table that the cause refers to, or -1


@dataclass(frozen=True, eq=False)
class ErrorAnalysis:
    """A detector's errors under VOC matching."""

    samples: Sequence[Sample]
    classes: Sequence[str]
    truth: GroundTruth
    detections: DetectionTable
    curves: PrecisionRecallCurves
    sweep: ThresholdSweep
    thresholds: np.ndarray  # (C,) score thresholds, at which the following fields are computed
    counts: DetectionCounts  # (C,)
    false_positives: Errors  # by descending score
    false_negatives: Errors  # by ascending score of their best match, then descending area

    def count_confusions(self) -> Confusion:
        """Count the cells of the confusion matrix, in which a misclassification occurs once."""
        (fp_rows, fp_causes, object_rows), fn = self.false_positives, self.false_negatives
        true_labels = np.full(len(fp_rows), BACKGROUND)
        is_confused = fp_causes == "misclassified"
        true_labels[is_confused] = self.truth.labels[object_rows[is_confused]]
        predicted_labels = self.detections.labels[fp_rows]
        confusion = Counter(zip(true_labels.tolist(), predicted_labels.tolist(), strict=True))
        missed_labels = self.truth.labels[fn.rows[fn.causes != "misclassified"]]
        confusion.update((label, BACKGROUND) for label in missed_labels.tolist())
        tp_counts = enumerate(self.counts.true_positives.tolist())
        confusion.update({(label, label): count for label, count in tp_counts if count})
        return confusion


def analyze_errors(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    classes: Sequence[str],
    thresholds: np.ndarray,
) -> ErrorAnalysis:
    """Match one `Detections` per sample, and collect the errors at the (C,) `thresholds`."""
    truth = GroundTruth.from_samples(samples)
    table = DetectionTable.from_detections(detections, classes, samples)
    tp, fp, truth_rows = matches = match_voc(table, truth)
    object_counts, is_kept = (
        truth.count_objects(len(classes)),
        table.scores > thresholds[table.labels],
    )

    fp_rows = np.flatnonzero(fp & is_kept)
    fp_rows = fp_rows[np.argsort(-table.scores[fp_rows], kind="stable")]
    match_scores = np.zeros(len(truth))
    match_scores[truth_rows[tp]] = table.scores[tp]
    fn_rows = np.flatnonzero(~truth.ignored & (match_scores <= thresholds[truth.labels]))
    fn_rows = fn_rows[np.lexsort((-truth.areas[fn_rows], match_scores[fn_rows]))]

    # Both kinds of error and the confusion matrix derive from these pairs, so they always agree.
    pairs = _find_pairs(table, np.flatnonzero(is_kept), truth)
    is_same_class = table.labels[pairs.detection_rows] == truth.labels[pairs.truth_rows]
    is_on_object, is_fp = pairs.overlaps > MIN_IOU, fp[pairs.detection_rows]
    is_confusable = ~is_same_class & is_on_object & is_fp & np.isin(pairs.truth_rows, fn_rows)
    misclassified = pairs.take(is_confusable).select_best_per_detection().select_first_per_object()
    poorly_localized = pairs.take(is_same_class & ~is_on_object & is_fp)
    same_class = pairs.take(is_same_class & is_on_object)
    low_rows = np.flatnonzero(tp & ~is_kept)
    fp_causes: dict[Cause, Pairs] = {
        "misclassified": misclassified,
        "duplicate": same_class,
        "other_class": pairs.take(~is_same_class & is_on_object),
        "localization": poorly_localized,
    }
    fn_causes: dict[Cause, Pairs] = {
        "misclassified": misclassified,
        "below_threshold": Pairs(low_rows, truth_rows[low_rows], np.ones(len(low_rows))),
        "neighbor": same_class,
        "localization": poorly_localized,
    }
    tp_counts, fp_counts = (
        np.bincount(table.labels[mask & is_kept], minlength=len(classes)) for mask in (tp, fp)
    )
    return ErrorAnalysis(
        samples=samples,
        classes=classes,
        truth=truth,
        detections=table,
        curves=PrecisionRecallCurves.from_matches(table.labels, tp, fp, object_counts),
        sweep=ThresholdSweep.from_matches(table, matches, object_counts),
        thresholds=thresholds,
        counts=DetectionCounts(tp_counts, fp_counts, object_counts),
        false_positives=_assign_causes(fp_rows, fp_causes, "background"),
        false_negatives=_assign_causes(fn_rows, fn_causes, "not_detected", are_objects=True),
    )


def _find_pairs(table: DetectionTable, rows: np.ndarray, truth: GroundTruth) -> Pairs:
    """Pair the detections at `rows` with each overlapping object of any class, in row order."""
    pairs = find_object_pairs(
        replace(table, labels=np.zeros_like(table.labels)).take(rows),
        replace(truth, labels=np.zeros_like(truth.labels)),
        _MIN_LOCALIZATION_IOU,
    )
    return pairs._replace(detection_rows=rows[pairs.detection_rows])


def _assign_causes(
    rows: np.ndarray, evidence: dict[Cause, Pairs], default: Cause, *, are_objects: bool = False
) -> Errors:
    """Give each of `rows` the first cause in whose pairs it occurs, with its highest overlap."""
    causes, other_rows = np.full(len(rows), default, object), np.full(len(rows), -1)
    for cause, (detection_rows, truth_rows, overlaps) in evidence.items():
        own, other = (truth_rows, detection_rows) if are_objects else (detection_rows, truth_rows)
        order = np.lexsort((-overlaps, own))
        is_new = (other_rows < 0) & np.isin(rows, own)
        causes[is_new] = cause
        other_rows[is_new] = other[order[own[order].searchsorted(rows[is_new])]]
    return Errors(rows, causes, other_rows)
