"""The complete result of an evaluation, which the terminal, the JSON and the report all show."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

import numpy as np

from multibox.boxes.ops import box_iou
from multibox.data.dataset import Sample
from multibox.detections import Detections
from multibox.evaluation.curves import nanmean
from multibox.evaluation.error_analysis import ErrorAnalysis, analyze_errors
from multibox.evaluation.metrics import MetricMatches, Scores, compute_scores, replace_nan
from multibox.evaluation.records import ClassCurve, ClassScores, DetectionError, OperatingPoint
from multibox.evaluation.tables import DetectionTable, GroundTruth
from multibox.evaluation.threshold import DetectionCounts
from multibox.inference.postprocess import suppress_across_classes
from multibox.models.config import ModelCard
from multibox.utils.class_names import match_classes
from multibox.utils.options import DEFAULT_SCORE, Metric
from multibox.utils.paths import format_path

_AGNOSTIC_NOTE = "Precision, recall and errors use the model's class-agnostic NMS; AP does not."


class Evaluation(NamedTuple):
    scores: Scores
    analysis: ErrorAnalysis  # `scores.errors` lists its false negatives, then its false positives
    matches: MetricMatches  # those from which `scores.map` is computed


def evaluate_detections(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    classes: Sequence[str],
    metric: Metric,
    card: ModelCard | None = None,
    score: float | None = None,
) -> Evaluation:
    """Compute every field of `Scores` for one `Detections` per sample.

    Args:
        samples: The evaluated images.
        detections: The results of `predict_samples`, or of another detector.
        classes: The dataset's classes, to which the detections are mapped by name.
        metric: The protocol of `Scores.map`.
        card: The model, whose thresholds and class-agnostic NMS determine the operating point.
        score: One threshold for all classes, instead of the model's.
    """
    scores = compute_scores(samples, detections, classes, metric)
    truth = GroundTruth.from_samples(samples)
    table = DetectionTable.from_detections(detections, classes, samples)
    matches = {name: MetricMatches.from_tables(table, truth, name) for name in {metric, "coco"}}
    ap50 = matches[metric].compute_ap(len(classes))[0]
    ap50_95 = matches["coco"].compute_ap(len(classes)).mean(0)

    if card and card.suppression.agnostic:
        detections = [suppress_across_classes(result, card.suppression) for result in detections]
        scores = replace(scores, notes=(*scores.notes, _AGNOSTIC_NOTE))
    thresholds = get_class_thresholds(card, classes) if score is None else [score] * len(classes)
    analysis = analyze_errors(samples, detections, classes, np.array(thresholds, float))
    scores = replace(
        scores,
        map50=nanmean(ap50),
        map50_95=nanmean(ap50_95),
        at_threshold=_get_operating_point(analysis),
        per_class=_get_class_scores(analysis, ap50, ap50_95),
        curves=_get_curves(analysis),
        errors=list(_iter_errors(analysis)),
    )
    return Evaluation(scores, analysis, matches[metric])


def get_class_thresholds(card: ModelCard | None, classes: Sequence[str]) -> list[float]:
    """Return the model's score threshold for each of the dataset's `classes`."""
    if card is None:
        return [DEFAULT_SCORE] * len(classes)
    labels = match_classes(card.classes, classes)
    thresholds = dict(zip(labels, card.get_thresholds(), strict=True))
    return [thresholds.get(label, card.default_score) for label in range(len(classes))]


def _get_operating_point(analysis: ErrorAnalysis) -> OperatingPoint:
    counts, thresholds = analysis.counts, set(analysis.thresholds.tolist())
    tp_count, detection_count = int(counts.true_positives.sum()), int(counts.detections.sum())
    return OperatingPoint(
        threshold=thresholds.pop() if len(thresholds) == 1 else None,
        precision=tp_count / detection_count if detection_count else None,
        recall=tp_count / max(int(counts.objects.sum()), 1),
    )


def _get_class_scores(
    analysis: ErrorAnalysis, ap50: np.ndarray, ap50_95: np.ndarray
) -> dict[str, ClassScores]:
    counts = analysis.counts
    rows = map(
        ClassScores,
        counts.objects.tolist(),
        replace_nan(ap50),
        replace_nan(ap50_95),
        analysis.thresholds.tolist(),
        replace_nan(_get_defined_precision(counts)),
        replace_nan(np.where(counts.objects > 0, counts.recall, np.nan)),
        counts.true_positives.tolist(),
        counts.false_positives.tolist(),
        (counts.objects - counts.true_positives).tolist(),
        strict=True,
    )
    return dict(zip(analysis.classes, rows, strict=True))


def _get_curves(analysis: ErrorAnalysis) -> dict[str, ClassCurve]:
    sweep = analysis.sweep
    precision, recall = _get_defined_precision(sweep).T.round(6), sweep.recall.T.round(6)
    return {
        name: ClassCurve(
            sweep.thresholds.tolist(), replace_nan(precision[label]), recall[label].tolist()
        )
        for label, name in enumerate(analysis.classes)
        if sweep.objects[label]
    }


def _get_defined_precision(counts: DetectionCounts) -> np.ndarray:
    return np.where(counts.detections > 0, counts.precision, np.nan)


def _iter_errors(analysis: ErrorAnalysis) -> Iterator[DetectionError]:
    truth, detections, classes = analysis.truth, analysis.detections, analysis.classes
    paths = [format_path(sample.path) for sample in analysis.samples]
    for (rows, causes, other_rows), table, other_table in (
        (analysis.false_negatives, truth, detections),
        (analysis.false_positives, detections, truth),
    ):
        has_other, is_detection = other_rows >= 0, table is detections
        others = other_table.take(other_rows[has_other])
        ious, scores = np.full((2, len(rows)), np.nan)
        ious[has_other] = box_iou(table.boxes[rows[has_other]], others.boxes)
        if is_detection:
            scores = detections.scores[rows]
        else:
            scores[has_other] = detections.scores[other_rows[has_other]]
        other_names = np.full(len(rows), None)
        other_names[has_other] = [classes[label] for label in others.labels.tolist()]
        yield from map(
            DetectionError,
            [paths[index] for index in table.image_indices[rows].tolist()],
            repeat("false_positive" if is_detection else "false_negative"),
            causes,
            [classes[label] for label in table.labels[rows].tolist()],
            map(tuple, table.boxes[rows].round(3).tolist()),
            replace_nan(scores.round(6)),
            other_names,
            replace_nan(ious.round(4)),
        )
