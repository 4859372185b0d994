"""Precision-recall curves and average precision, computed for all classes at once."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class PrecisionRecallCurves:
    """The curves of all C classes, concatenated, with one point for each of T true positives.

    The (C,) results of the `compute_*` methods are NaN for classes without objects.
    """

    object_counts: np.ndarray  # (C,)
    labels: np.ndarray  # (T,) ascending
    true_positives: np.ndarray  # (T,) cumulative count within the class: 1, 2, 3, ...
    precision: np.ndarray  # (T,) interpolated: the maximum at this or any higher recall

    @classmethod
    def from_matches(
        cls,
        labels: np.ndarray,
        true_positive: np.ndarray,
        false_positive: np.ndarray,
        object_counts: np.ndarray,
        repeats: np.ndarray | None = None,
    ) -> Self:
        """Build the curves from per-detection labels and masks, in `DetectionTable` order.

        `repeats` is the number of times that each detection occurs in a bootstrap resample.
        """
        tp_rows, fp_rows = np.flatnonzero(true_positive), np.flatnonzero(false_positive)
        if repeats is not None:
            tp_rows, fp_rows = tp_rows.repeat(repeats[tp_rows]), fp_rows.repeat(repeats[fp_rows])
        class_starts = labels.searchsorted(np.arange(len(object_counts)))
        tp_labels = labels[tp_rows]
        tp_counts = np.arange(1, len(tp_rows) + 1) - tp_rows.searchsorted(class_starts)[tp_labels]
        fp_counts = fp_rows.searchsorted(tp_rows) - fp_rows.searchsorted(class_starts)[tp_labels]
        # Subtracting the label separates the classes, so one cumulative maximum interpolates all.
        shifted = tp_counts / (tp_counts + fp_counts) - tp_labels
        precision = np.maximum.accumulate(shifted[::-1])[::-1] + tp_labels
        return cls(object_counts, tp_labels, tp_counts, precision)

    @property
    def recall(self) -> np.ndarray:
        return self.true_positives / self.object_counts[self.labels]

    def compute_area(self) -> np.ndarray:
        """Return the (C,) area under each curve."""
        return self._average_per_class(self.precision, self.object_counts)

    def compute_mean_precision(self, recalls: np.ndarray) -> np.ndarray:
        """Return the (C,) mean precision at the ascending recall thresholds `recalls`."""
        reached = recalls.searchsorted(self.recall, "right")
        weights = np.where(self.true_positives == 1, reached, np.diff(reached, prepend=0))
        return self._average_per_class(self.precision * weights, len(recalls))

    def compute_max_recall(self) -> np.ndarray:
        """Return the (C,) recall over all detections."""
        return self._average_per_class(None, self.object_counts)

    def sample_precision(self, recalls: np.ndarray) -> np.ndarray:
        """Return the (C, R) precision at `recalls` for plotting; 0 beyond the maximum recall."""
        values = np.zeros((len(self.object_counts), len(recalls)))
        indices = recalls.searchsorted(self.recall, "right") - 1
        np.maximum.at(values, (self.labels, indices), self.precision)
        return np.maximum.accumulate(values[:, ::-1], axis=1)[:, ::-1]

    def _average_per_class(self, values: np.ndarray | None, count: np.ndarray | int) -> np.ndarray:
        totals = np.bincount(self.labels, values, len(self.object_counts))
        return totals / np.where(self.object_counts > 0, count, np.nan)


def nanmean(values: np.ndarray) -> float | None:
    """Return the mean of the non-NaN `values`, or None if there are none."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None
