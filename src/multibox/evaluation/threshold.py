"""Selection of a model's default score threshold on held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from multibox.data.dataset import Sample
from multibox.detections import Detections
from multibox.evaluation.matching import VocMatches, match_voc
from multibox.evaluation.tables import DetectionTable, GroundTruth

THRESHOLDS = np.arange(100) / 100  # two decimals, so that users can pass one as `--score`

MIN_OBJECT_COUNT = 20  # with fewer objects, noise dominates the selection
MIN_THRESHOLD = 0.05  # an optimum below this indicates an undertrained model
_PLATEAU_FRACTION = 0.98  # of the maximum F1


@dataclass(frozen=True, eq=False)
class DetectionCounts:
    """Count arrays that broadcast together. A ratio with a zero denominator is 0."""

    true_positives: np.ndarray
    false_positives: np.ndarray
    objects: np.ndarray

    @property
    def detections(self) -> np.ndarray:
        return self.true_positives + self.false_positives

    @property
    def precision(self) -> np.ndarray:
        return self.true_positives / np.maximum(self.detections, 1)

    @property
    def recall(self) -> np.ndarray:
        return self.true_positives / np.maximum(self.objects, 1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.true_positives / np.maximum(self.detections + self.objects, 1)


@dataclass(frozen=True, eq=False)
class ThresholdSweep(DetectionCounts):
    """(T, C) counts per class at each of T ascending score thresholds."""

    thresholds: np.ndarray

    @classmethod
    def from_matches(
        cls,
        detections: DetectionTable,
        matches: VocMatches,
        object_counts: np.ndarray,
        thresholds: np.ndarray = THRESHOLDS,
    ) -> Self:
        bins = thresholds.searchsorted(detections.scores)  # number of thresholds below each score

        def count_above(mask: np.ndarray) -> np.ndarray:
            counts = np.zeros((len(thresholds) + 1, len(object_counts)), np.int64)
            np.add.at(counts, (bins[mask], detections.labels[mask]), 1)
            return counts[:0:-1].cumsum(0)[::-1]

        tp, fp, _ = matches
        return cls(count_above(tp), count_above(fp), object_counts, thresholds)

    @classmethod
    def from_detections(
        cls, samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]
    ) -> Self:
        """Match one `Detections` per sample by the VOC protocol, and count at `THRESHOLDS`."""
        truth = GroundTruth.from_samples(samples)
        table = DetectionTable.from_detections(detections, classes, samples)
        return cls.from_matches(table, match_voc(table, truth), truth.count_objects(len(classes)))

    @property
    def totals(self) -> DetectionCounts:
        """(T,) counts summed over the classes."""
        return DetectionCounts(
            self.true_positives.sum(1), self.false_positives.sum(1), self.objects.sum()
        )

    @property
    def macro_f1(self) -> np.ndarray:
        """(T,) mean F1 over the classes that have objects.

        Micro-averaged F1 would filter out a rare class, whose scores are lower, in exchange for
        a small gain on a frequent class.
        """
        return self.f1.sum(1) / max(np.count_nonzero(self.objects), 1)

    def find_best_index(self, f1: np.ndarray, preferred_min: float = 0.0) -> int:
        """Return the middle index of the plateau of the (T,) `f1`, which has the widest margin.

        A threshold below `preferred_min` is raised toward it, as far as the plateau extends.
        """
        f1 = np.where(self.thresholds >= MIN_THRESHOLD, f1, -1)
        plateau = np.flatnonzero(f1 >= _PLATEAU_FRACTION * f1.max())
        upper_half = plateau[len(plateau) // 2 :]
        return int(upper_half[np.abs(self.thresholds[upper_half] - preferred_min).argmin()])


def select_score_threshold(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    classes: Sequence[str],
    preferred_min: float = 0.0,
) -> float | None:
    """Return the best-F1 threshold, or None if there are too few objects or no true positives."""
    sweep = ThresholdSweep.from_detections(samples, detections, classes)
    best_index = sweep.find_best_index(sweep.macro_f1, preferred_min)
    if sweep.objects.sum() < MIN_OBJECT_COUNT or not sweep.macro_f1[best_index]:
        return None
    return float(THRESHOLDS[best_index])
