"""Mean average precision under the VOC 2007, VOC 2010 and COCO protocols."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import isnan
from typing import Any, Self

import msgspec
import numpy as np

from multibox.data.dataset import Sample
from multibox.detections import Detections
from multibox.evaluation import coco
from multibox.evaluation.curves import PrecisionRecallCurves, nanmean
from multibox.evaluation.matching import match_voc
from multibox.evaluation.records import ClassCurve, ClassScores, DetectionError, OperatingPoint
from multibox.evaluation.tables import DetectionTable, GroundTruth
from multibox.utils.errors import make_unknown_name_error
from multibox.utils.options import Metric

PROTOCOLS = {
    "voc07": "VOC 11-point AP at IoU 0.5",
    "voc": "VOC area under the curve at IoU 0.5",
    "coco": "COCO AP at IoU 0.5:0.95",
}
MAP_NAMES = {"voc07": "mAP50", "voc": "mAP50", "coco": "mAP50-95"}

_VOC07_RECALLS = np.arange(11) / 10  # not multiples of 0.1, because 3 * 0.1 > 0.3


@dataclass(frozen=True)
class Scores:
    """Evaluation results. Metrics are in [0, 1], or `None` if there is no ground truth.

    `evaluate` sets every field. Validation during training computes only the AP of `metric`.
    """

    metric: Metric
    images: int  # number of evaluated images
    map: float  # mean AP over the classes that have objects; 0 if none has
    ap: dict[str, float | None]  # per class
    objects: dict[str, int]  # count per class, excluding difficult objects and crowd regions
    figures: dict[str, float | None] = field(default_factory=dict)  # COCO's ap50, ar100, ...
    at_threshold: OperatingPoint | None = None
    split: str | None = None
    notes: tuple[str, ...] = ()  # evaluation settings that affect comparisons with other results
    cautions: tuple[str, ...] = ()  # warnings, such as overlap with the training images
    map50: float | None = None  # by the protocol of `metric`
    map50_95: float | None = None  # by COCO's protocol
    # By class name: objects, ap50, ap50_95, threshold, precision, recall, and the counts
    # true_positives, false_positives and false_negatives.
    per_class: dict[str, ClassScores] = field(default_factory=dict)
    # By class name: the lists thresholds, precision and recall.
    curves: dict[str, ClassCurve] = field(default_factory=dict)
    # Every error: image, kind, cause, label, box, score, other_label and iou.
    errors: list[DetectionError] = field(default_factory=list)

    @property
    def protocol(self) -> str:
        """Description of `metric`."""
        return PROTOCOLS[self.metric]

    @property
    def map_name(self) -> str:
        """Conventional name of `map`: `mAP50` or `mAP50-95`."""
        return MAP_NAMES[self.metric]

    def __repr__(self) -> str:
        aps = ", ".join(f"{name} {format_metric(ap)}" for name, ap in islice(self.ap.items(), 8))
        more = f" and {len(self.ap) - 8:,} more" if len(self.ap) > 8 else ""
        images = f"{self.images:,} images" + (f" of {self.split}" if self.split else "")
        return f"<Scores: {self.map_name} {self.map:.3f} ({self.metric}) on {images}; {aps}{more}>"

    def to_json(self) -> dict[str, Any]:
        """Return the document that `eval --json` writes."""
        return {
            "metric": self.metric,
            "split": self.split,
            "images": self.images,
            "map": self.map,
            "map50": self.map50,
            "map50_95": self.map50_95,
            **self.figures,
            **(self.at_threshold._asdict() if self.at_threshold else {}),
            "ap": self.ap,
            "objects": self.objects,
            "notes": [*self.cautions, *self.notes],
            "per_class": msgspec.to_builtins(self.per_class),
            "curves": msgspec.to_builtins(self.curves),
            "errors": msgspec.to_builtins(self.errors),
        }


def format_metric(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def check_metric(metric: str) -> None:
    if metric not in PROTOCOLS:
        raise make_unknown_name_error("metric", metric, PROTOCOLS)


@dataclass(frozen=True, eq=False)
class MetricMatches:
    """Detections matched to the ground truth at each of the L IoU thresholds of `metric`."""

    metric: Metric
    truth: GroundTruth
    detections: DetectionTable
    true_positive: np.ndarray  # (L, N)
    false_positive: np.ndarray  # (L, N)

    @classmethod
    def from_tables(cls, detections: DetectionTable, truth: GroundTruth, metric: Metric) -> Self:
        if metric == "coco":
            matcher = coco.CocoMatcher(detections, truth, coco.choose_max_detections(truth))
            tp, fp, _ = matcher.match_area_range()
            return cls(metric, truth, matcher.detections, tp, fp)
        tp, fp, _ = match_voc(detections, truth)
        return cls(metric, truth, detections, tp[None], fp[None])

    def compute_ap(self, class_count: int, image_repeats: np.ndarray | None = None) -> np.ndarray:
        """Return the (L, C) AP, NaN for classes without objects.

        `image_repeats` is the number of times that each image occurs in a bootstrap resample.
        """
        truth, labels, repeats = self.truth, self.detections.labels, None
        weights = ~truth.ignored
        if image_repeats is not None:
            repeats = image_repeats[self.detections.image_indices]
            weights = weights * image_repeats[truth.image_indices]
        object_counts = np.bincount(truth.labels, weights, class_count)
        curves = (
            PrecisionRecallCurves.from_matches(labels, tp, fp, object_counts, repeats)
            for tp, fp in zip(self.true_positive, self.false_positive, strict=True)
        )
        if self.metric == "voc":
            return np.array([curve.compute_area() for curve in curves])
        recalls = _VOC07_RECALLS if self.metric == "voc07" else coco.RECALL_THRESHOLDS
        return np.array([curve.compute_mean_precision(recalls) for curve in curves])


def compute_scores(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    classes: Sequence[str],
    metric: Metric,
) -> Scores:
    """Compute the AP of one `Detections` per sample, mapping its classes to `classes` by name."""
    check_metric(metric)
    if len(samples) != len(detections):
        raise ValueError(f"Got {len(samples)} samples, but detections for {len(detections)}.")
    truth = GroundTruth.from_samples(samples)
    table = DetectionTable.from_detections(detections, classes, samples)
    coco_metrics: dict[str, float | None] = {}
    notes = []
    if metric == "coco":
        limit, default = coco.choose_max_detections(truth), coco.DEFAULT_MAX_DETECTIONS
        ap, coco_metrics = coco.compute_metrics(table, truth, len(classes), limit)
        suffix = f" (raised from {default} to fit the data)" if limit > default else ""
        notes.append(f"The top {limit:,} detections per class and image are evaluated{suffix}.")
    else:
        [ap] = MetricMatches.from_tables(table, truth, metric).compute_ap(len(classes))
    if ignored_count := np.count_nonzero(truth.ignored):
        notes.append(f"Difficult objects and crowd regions ({ignored_count:,}) are ignored.")
    return Scores(
        metric=metric,
        images=len(samples),
        map=nanmean(ap) or 0.0,
        ap=dict(zip(classes, replace_nan(ap), strict=True)),
        objects=dict(zip(classes, truth.count_objects(len(classes)).tolist(), strict=True)),
        figures=coco_metrics,
        notes=tuple(notes),
    )


def replace_nan(values: np.ndarray) -> list[float | None]:
    """Convert (N,) `values` to a list, with None for NaN."""
    return [None if isnan(value) else value for value in values.tolist()]
