"""Selection of a score threshold for each class, for a required recall or precision, or for F1.

A threshold that just meets a target on a validation set misses it on half of all new sets. So the
target applies to a lower confidence bound: the Wilson score bound, with the sample size divided by
the design effect (Kish, 1965), because the errors within one image are correlated.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from multibox.data.dataset import Sample
from multibox.detections import Detections
from multibox.evaluation.matching import match_voc
from multibox.evaluation.tables import DetectionTable, GroundTruth
from multibox.evaluation.threshold import MIN_OBJECT_COUNT, ThresholdSweep
from multibox.utils.errors import MultiboxError

logger = logging.getLogger(__name__)

DEFAULT_CONFIDENCE = 0.99  # per class, so that five classes all hold with a probability of 95%

_MAX_MARGIN_COST = 0.5  # the fraction of the measure other than the target that a margin may cost
_THRESHOLDS = np.arange(1000) / 1000


class Target(NamedTuple):
    measure: Literal["recall", "precision"]
    value: float
    # One-sided; 0.5 adds no margin. None is `DEFAULT_CONFIDENCE`, but limits the margin's cost.
    confidence: float | None

    @property
    def other_measure(self) -> str:
        return "precision" if self.measure == "recall" else "recall"


@dataclass(frozen=True)
class ClassCalibration:
    """The threshold of one class, and its results on the calibration images."""

    threshold: float
    objects: int
    precision: float | None  # None if no detection passes the threshold
    recall: float
    lower_bound: float | None  # of the required recall or precision on new images; None for F1


class Calibrator:
    """Chooses thresholds from one `Detections` per sample, made with the threshold `min_score`."""

    def __init__(
        self,
        samples: Sequence[Sample],
        detections: Sequence[Detections],
        classes: Sequence[str],
        min_score: float,
    ) -> None:
        self._classes, self._image_count = classes, len(samples)
        self._truth = GroundTruth.from_samples(samples)
        self._table = DetectionTable.from_detections(detections, classes, samples)
        self._matches = match_voc(self._table, self._truth)
        self._sweep = ThresholdSweep.from_matches(
            self._table,
            self._matches,
            self._truth.count_objects(len(classes)),
            _THRESHOLDS[min_score <= _THRESHOLDS],
        )
        sweep = self._sweep
        self._measures = {"recall": sweep.recall, "precision": sweep.precision, "f1": sweep.f1}
        self._shared_index = sweep.find_best_index(sweep.macro_f1)

    def calibrate_classes(
        self, labels: Sequence[int], target: Target | None
    ) -> dict[int, ClassCalibration]:
        """Calibrate each of `labels` that has objects. No `target` means the best F1."""
        sweep, results = self._sweep, {}
        labels = [label for label in labels if sweep.objects[label]]
        if target:
            self._check_reachable(labels, target)
        has_detections = sweep.detections > 0
        for label in labels:
            index, bound = (
                self._select_for_target(label, target)
                if target
                else (self._select_for_f1(label), None)
            )
            precision = float(self._measures["precision"][index, label])
            results[label] = ClassCalibration(
                threshold=float(sweep.thresholds[index]),
                objects=int(sweep.objects[label]),
                precision=precision if has_detections[index, label] else None,
                recall=float(self._measures["recall"][index, label]),
                lower_bound=bound,
            )
            if target and target.confidence is not None:
                self._warn_if_margin_is_costly(label, index, target)
        return results

    def _check_reachable(self, labels: Sequence[int], target: Target) -> None:
        best_values = self._measures[target.measure].max(0)
        lines = [
            # Rounded down, so that the value is reachable if it is passed as the target.
            f"  {self._classes[label]}: {np.floor(1000 * best_values[label] + 1e-9) / 1000:.3f} "
            f"({self._sweep.objects[label]:,} objects)"
            for label in labels
            if best_values[label] < target.value
        ]
        if lines:
            problem = (
                f"--min-{target.measure} {target.value:g} cannot be met by any threshold. "
                f"The best reachable {target.measure} is:"
            )
            hint = "Lower the target, train a better model, or select other classes with --classes."
            raise MultiboxError("\n".join([problem, *lines, hint]))

    def _warn_if_margin_is_costly(self, label: int, index: int, target: Target) -> None:
        """Warn if the threshold at `index` more than halves the measure that is not the target."""
        values = self._measures[target.other_measure][:, label]
        no_margin_index, _ = self._select_for_target(label, target._replace(confidence=0.5))
        if values[index] < (1 - _MAX_MARGIN_COST) * values[no_margin_index]:
            logger.warning(
                "The margin for sampling error lowers the %s of %r from %.3f to %.3f. "
                "Add validation images, or lower --confidence or the target.",
                target.other_measure,
                self._classes[label],
                values[no_margin_index],
                values[index],
            )

    def _select_for_f1(self, label: int) -> int:
        f1, object_count = self._measures["f1"][:, label], self._sweep.objects[label]
        if object_count >= MIN_OBJECT_COUNT and f1.any():
            return self._sweep.find_best_index(f1)
        # The optimum of few objects is mostly noise. Move from the best threshold for all classes
        # only until the F1 is within about one standard error of that optimum.
        indices = np.flatnonzero(f1 >= f1.max() * (1 - 0.5 / np.sqrt(object_count)))
        return int(indices[abs(indices - self._shared_index).argmin()])

    def _select_for_target(self, label: int, target: Target) -> tuple[int, float]:
        """Return the index of the threshold, and the lower confidence bound at it."""
        sweep, is_recall = self._sweep, target.measure == "recall"
        values, tp_counts = self._measures[target.measure][:, label], sweep.true_positives[:, label]
        counts = sweep.objects[label] if is_recall else tp_counts + sweep.false_positives[:, label]
        indices = np.flatnonzero(values >= target.value)
        marginal_threshold = sweep.thresholds[indices[-1 if is_recall else 0]]
        design_effect = self._compute_design_effect(label, marginal_threshold, is_recall)
        confidence = target.confidence or DEFAULT_CONFIDENCE
        bounds = compute_wilson_bound(values, counts / design_effect, confidence)
        if target.confidence is None:
            others = self._measures[target.other_measure][:, label]
            no_margin_index, _ = self._select_for_target(label, target._replace(confidence=0.5))
            indices = indices[others[indices] >= (1 - _MAX_MARGIN_COST) * others[no_margin_index]]
        # If there are too few objects for any bound to reach the target, take the highest bound.
        indices = indices[bounds[indices] >= min(target.value, bounds[indices].max())]
        # The most precise of these thresholds for a recall, and the most sensitive for a precision.
        # A range of thresholds gives the same true positives, and its middle has the widest margin.
        indices = indices[tp_counts[indices] == tp_counts[indices[-1 if is_recall else 0]]]
        index = int(indices[len(indices) // 2])
        return index, float(bounds[index])

    def _compute_design_effect(self, label: int, threshold: float, is_recall: bool) -> float:
        """Return the variance of the measure over images, relative to independent trials."""
        table, truth, (tp, fp, _) = self._table, self._truth, self._matches
        is_kept = (table.labels == label) & (table.scores > threshold)
        trial_images = (
            truth.image_indices[(truth.labels == label) & ~truth.ignored]
            if is_recall
            else table.image_indices[is_kept & (tp | fp)]
        )
        trials = np.bincount(trial_images, minlength=self._image_count)
        successes = np.bincount(table.image_indices[is_kept & tp], minlength=self._image_count)
        rate, cluster_count = successes.sum() / trials.sum(), np.count_nonzero(trials)
        if cluster_count == 1:  # the variance over images is unknown, so assume the worst
            return float(trials.sum())
        if rate == 1:
            return 1.0
        variance = ((successes - rate * trials) ** 2).sum() * cluster_count / (cluster_count - 1)
        return max(1.0, float(variance / (trials.sum() * rate * (1 - rate))))


def compute_wilson_bound(rates: np.ndarray, counts: np.ndarray, confidence: float) -> np.ndarray:
    """Return the one-sided lower confidence bound of `rates` that were measured on `counts`."""
    z, counts = NormalDist().inv_cdf(confidence), np.maximum(counts, 1)
    margin = z * np.sqrt(rates * (1 - rates) / counts + (z / (2 * counts)) ** 2)
    return np.asarray((rates + z**2 / (2 * counts) - margin) / (1 + z**2 / counts))
