"""Selection between the detections of one image at two scales, for a small-object model.

Scores alone do not identify the right scale, because enlarged objects also score high. At the
right scale, the detections also have the sizes that their classes had in training.
"""

from collections.abc import Iterable
from math import prod, sqrt

import numpy as np

from multibox.boxes.ops import box_area
from multibox.detections import Detections
from multibox.inference.input_layout import InputLayout
from multibox.models.config import ModelCard

MIN_EVIDENCE_SCORE = 0.2
_MIN_LOG_SIZE_STD = 0.25  # covers the error of the predicted sizes
_PRIOR_WEIGHT = 0.3  # about one weak detection, so that a single detection counts for less

Candidate = tuple[Detections, InputLayout]


def select_scale(candidates: Iterable[Candidate], card: ModelCard) -> Candidate:
    """Return the candidate with the most evidence. `candidates` are in order of increasing scale.

    They are consumed lazily, so a finer and slower scale runs only if it may be the right one.
    """
    spread = card.training_scale.object_size_spread if card.training_scale else 0.0
    evidence = []
    for candidate in candidates:
        scores, log_ratios = _compare_sizes(*candidate, card)
        weights = scores**2
        likelihoods = np.exp(-0.5 * (log_ratios / max(spread, _MIN_LOG_SIZE_STD)) ** 2)
        # Between a sum and a mean, because a finer scale also has more false positives.
        normalizer = sqrt(weights.sum() + _PRIOR_WEIGHT)
        evidence.append((float(weights**2 @ likelihoods) / normalizer, candidate))
        # At too coarse a scale, the detections are too small. If sizes vary widely, the largest
        # objects then resemble typical ones, so the required ratio grows with `spread`.
        is_confident = scores.max(initial=0) > card.default_score
        if is_confident and np.average(log_ratios, weights=weights) > spread - _MIN_LOG_SIZE_STD:
            break
    return max(evidence, key=lambda item: item[0])[1]


def _compare_sizes(
    detections: Detections, layout: InputLayout, card: ModelCard
) -> tuple[np.ndarray, np.ndarray]:
    """Return (N,) scores, and the (N,) log of each size in the input over its class's median."""
    medians = card.training_scale.object_sides if card.training_scale else {}
    expected = np.array([medians.get(name, 0.0) for name in card.classes])[detections.labels]
    expected *= sqrt(prod(card.size))
    sides = np.sqrt(box_area(detections.boxes) * prod(layout.resized_size) / prod(detections.size))
    mask = (detections.scores > MIN_EVIDENCE_SCORE) & (expected > 0) & (sides > 0)
    return detections.scores[mask], np.log(sides[mask] / expected[mask])
