"""Posterior probabilities of label errors, given the detections of an independent model.

Each candidate is a real object with some probability, and has a distribution over its class and
its box. Objects without a candidate form a Poisson process. An annotator omits, misclassifies or
misplaces each object with probability `ERROR_RATE`. Belief propagation then gives the probability
that an annotation and a candidate are the same object (Williams and Lau, 2014), so that a shifted
box is one error, and not also a missing object.

How far to trust the detector is fitted to the audited dataset by expectation-maximization (EM).
Where it is often wrong, such as for a rare class or a loosely defined edge, its disagreement is
weak evidence. Shapes use I for annotations, J for candidates and P for their pairs.
"""

from collections.abc import Sequence
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from multibox.auditing.candidates import CandidatePairs, Candidates
from multibox.auditing.regression import LinearModel, compute_sigmoid, compute_t_density
from multibox.boxes.ops import box_area
from multibox.data.dataset import Sample
from multibox.evaluation.tables import GroundTruth

ERROR_RATE = 0.01  # the prior probability of each kind of error, per object

_EM_ITERATIONS, _PROPAGATION_ITERATIONS = 6, 12
_EDGE_SCALE = 0.06  # the prior scale of a correct box's edge residuals, in box sizes
_MISPLACEMENT_SCALE = 0.3
_SHAPE_DENSITY = 0.5  # the typical density of a class's boxes over log width and log height
_INITIAL_MISS_RATE = 0.1  # the fraction of objects without a candidate
_MIN_SCORE = 0.01  # detectors do not report lower scores
_CONFUSION_WEIGHT = 0.05  # of the dataset's confusion rates, relative to a candidate's own scores


class Posterior(NamedTuple):
    """Probabilities. Each of the (P,) arrays includes that the pair is one object."""

    correct: np.ndarray  # (P,)
    wrong_class: np.ndarray  # (P,)
    misplaced: np.ndarray  # (P,)
    missing: np.ndarray  # (J,) the candidate is an object without an annotation
    undetected: np.ndarray  # (I,) the annotation is an object without a candidate


class NoiseModel:
    """The joint model of the annotations `truth` of `samples`, and of a detector's `candidates`."""

    def __init__(
        self,
        samples: Sequence[Sample],
        truth: GroundTruth,
        candidates: Candidates,
        pairs: CandidatePairs,
    ) -> None:
        self._truth, self._candidates, self._pairs = truth, candidates, pairs
        self._class_count = max(truth.labels.max(initial=0), candidates.labels.max(initial=0)) + 1
        self._annotated_labels = truth.labels[pairs.annotation_rows]
        self._detected_labels = candidates.labels[pairs.candidate_rows]
        self._is_same_class = self._annotated_labels == self._detected_labels
        image_areas = np.prod([sample.size for sample in samples], 1)
        # The density of one undetected object in the whole dataset, in units of the residuals.
        area_fractions = box_area(truth.boxes) / image_areas[truth.image_indices]
        self._unit_densities = _SHAPE_DENSITY * area_fractions / len(samples)

        scores = candidates.scores.clip(_MIN_SCORE, 1 - _MIN_SCORE)
        logits = np.log(scores / (1 - scores))
        margins = np.log(scores / (candidates.other_class_scores + _MIN_SCORE))
        log_sides = np.log(box_area(candidates.boxes) / image_areas[candidates.image_indices]) / 2
        log_sides -= np.average(log_sides, weights=scores) if len(scores) else 0
        labels, rows = candidates.labels, pairs.candidate_rows
        # The prior coefficients trust the scores as they are, and expect better boxes at high ones.
        features = [(logits, 1.0), (candidates.overlaps, -1.0), (log_sides, 0.0)]
        self._existence = LinearModel(features, 0, labels)
        self._class_accuracy = LinearModel([(margins, 1), (logits, 0)], 0, labels)
        features = [(logits[rows], -0.2), (log_sides[rows], 0)]
        self._edge_scale = LinearModel(features, log(_EDGE_SCALE), self._detected_labels)
        self._undetected_counts = self._count_by_class(np.full(len(truth), _INITIAL_MISS_RATE))
        self._confusion_rates = np.full(len(rows), 1 / max(self._class_count - 1, 1))

    def fit_posterior(self) -> Posterior:
        for _ in range(_EM_ITERATIONS):
            self._update_parameters(self._compute_posterior())
        return self._compute_posterior()

    def _compute_posterior(self) -> Posterior:
        """The expectation step. Weights are relative to that of a false candidate."""
        pairs, odds = self._pairs, np.exp(self._existence.predict())
        rows, columns = pairs.annotation_rows, pairs.candidate_rows
        class_probabilities = self._compute_class_probabilities()
        edge_scales = np.exp(self._edge_scale.predict())[:, None]
        box_densities = compute_t_density(pairs.residuals, edge_scales)
        misplaced_densities = _compute_misplaced_densities(pairs.residuals, edge_scales)
        swap_rate = ERROR_RATE / max(self._class_count - 1, 1)
        weights = odds[columns] * np.stack([
            class_probabilities * box_densities,
            swap_rate * (1 - class_probabilities) * box_densities,
            ERROR_RATE * class_probabilities * misplaced_densities,
        ])  # fmt: skip
        missing_odds = ERROR_RATE * odds
        undetected_densities = self._undetected_counts[self._truth.labels] * self._unit_densities
        unpaired_weights = undetected_densities[rows] * (1 + missing_odds[columns])
        totals = weights.sum(0)
        paired = compute_match_probabilities(totals / unpaired_weights, rows, columns)
        correct, wrong_class, misplaced = weights * paired / totals
        unpaired = (1 - self._sum_by_candidate(paired)).clip(min=0) * ~self._candidates.in_crowd
        undetected = 1 - np.bincount(rows, paired, len(self._truth))
        missing = unpaired * missing_odds / (1 + missing_odds)
        return Posterior(correct, wrong_class, misplaced, missing, undetected * ~self._truth.crowd)

    def _compute_class_probabilities(self) -> np.ndarray:
        """Return the (P,) probability that the candidate's true class is the annotated one."""
        rows = self._pairs.candidate_rows
        logits = self._class_accuracy.predict()[rows]
        class_fractions = self._pairs.class_scores + _CONFUSION_WEIGHT * self._confusion_rates
        class_fractions /= self._candidates.other_class_scores[rows] + _CONFUSION_WEIGHT
        return np.where(
            self._is_same_class, compute_sigmoid(logits), compute_sigmoid(-logits) * class_fractions
        )

    def _update_parameters(self, posterior: Posterior) -> None:
        """The maximization step."""
        well_placed = posterior.correct + posterior.wrong_class
        paired = self._sum_by_candidate(well_placed + posterior.misplaced)
        # An unpaired candidate in a crowd region is neither true nor false.
        totals = np.where(self._candidates.in_crowd, paired, 1)
        self._existence.fit_logits(paired + posterior.missing, totals)
        self._edge_scale.fit_log_scales(self._pairs.residuals, well_placed)

        well_classified = posterior.correct + posterior.misplaced
        is_right = np.where(self._is_same_class, well_classified, posterior.wrong_class)
        self._class_accuracy.fit_logits(self._sum_by_candidate(is_right), paired)
        self._confusion_rates = self._estimate_confusion(well_classified * ~self._is_same_class)
        self._undetected_counts = self._count_by_class(posterior.undetected)

    def _estimate_confusion(self, weights: np.ndarray) -> np.ndarray:
        """Return the (P,) fraction of the detected class's mistakes that have the annotated class.

        `weights` is each pair's probability of being a mistake. A pair is excluded from its own
        estimate, or a wrong label would explain itself.
        """
        keys = self._detected_labels * self._class_count + self._annotated_labels
        cells = np.unique(keys, return_inverse=True)[1]
        cell_counts = np.bincount(cells, weights)[cells] - weights
        class_counts = np.bincount(self._detected_labels, weights)[self._detected_labels] - weights
        return (cell_counts + 1) / (class_counts + max(self._class_count - 1, 1))

    def _sum_by_candidate(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._pairs.candidate_rows, values, len(self._candidates))

    def _count_by_class(self, weights: np.ndarray) -> np.ndarray:
        """Sum the annotations' `weights` by class, with add-one smoothing."""
        return np.bincount(self._truth.labels, weights, self._class_count) + 1


def _compute_misplaced_densities(residuals: np.ndarray, edge_scales: np.ndarray) -> np.ndarray:
    """Return the (P,) density of `residuals` if the box was either drawn loosely or translated."""
    starts, ends = residuals[:, :2], residuals[:, 2:]
    translated = compute_t_density((starts + ends) / 2, _MISPLACEMENT_SCALE)
    translated *= compute_t_density(ends - starts, sqrt(2) * edge_scales)
    return (compute_t_density(residuals, _MISPLACEMENT_SCALE) + translated) / 2


def compute_match_probabilities(
    weights: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the approximate probability of each edge of a random bipartite matching.

    Edge p joins `rows[p]` and `columns[p]`. A matching's probability is proportional to the product
    of its edges' `weights`. The result is exact if the graph has no cycles.
    """

    def sum_other_edges(values: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        return (np.bincount(nodes, values)[nodes] - values).clip(min=0)

    availability = np.ones_like(weights)  # of each edge's column, given its other edges
    for _ in range(_PROPAGATION_ITERATIONS):
        demand = weights / (1 + sum_other_edges(weights * availability, rows))
        availability = 1 / (1 + sum_other_edges(demand, columns))
    beliefs = weights * availability
    return beliefs / (1 + np.bincount(rows, beliefs)[rows])
