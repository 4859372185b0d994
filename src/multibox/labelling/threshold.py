"""Selection of the score threshold at which drafts need the fewest corrections.

A model's own threshold maximizes F1 on its validation images, of which an early round has too few.
The reviewed images are a larger sample, and from the right domain. The model may have been trained
on them, which lowers its error there but barely moves the best threshold.
"""

import logging
import random
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from multibox.data.dataset import Dataset
from multibox.data.loading import load_dataset
from multibox.evaluation.threshold import (
    MIN_OBJECT_COUNT,
    MIN_THRESHOLD,
    THRESHOLDS,
    ThresholdSweep,
)
from multibox.inference.predictor import Predictor, raise_if_error
from multibox.labelling.drafting import Labeler
from multibox.utils.errors import MultiboxError

logger = logging.getLogger(__name__)

_MAX_IMAGE_COUNT = 50  # a hub model takes seconds per image
_PLATEAU_TOLERANCE = 0.02  # edits per object, above the minimum


def tune_threshold(labeler: Labeler, root: Path, reviewed_paths: Collection[Path]) -> Labeler:
    """Return `labeler` with the best threshold for the dataset's images at `reviewed_paths`.

    It is unchanged if they have too few objects, or if no threshold saves any edits.
    """
    with suppress(MultiboxError):  # there are no boxes yet, or a person's label is invalid
        if labeler.predictor and reviewed_paths:
            dataset = load_dataset(root)
            if threshold := _select_threshold(labeler, dataset, reviewed_paths):
                logger.info("Using --score %g, which best fits the reviewed labels.", threshold)
                return replace(labeler, predictor=labeler.predictor.with_score_threshold(threshold))
    return labeler


def _select_threshold(
    labeler: Labeler, dataset: Dataset, reviewed_paths: Collection[Path]
) -> float | None:
    assert labeler.predictor
    test_samples = set(dataset.splits.get("test", ()))
    samples = [s for s in dataset.samples if s.path in reviewed_paths and s not in test_samples]
    samples = random.Random(0).sample(samples, min(len(samples), _MAX_IMAGE_COUNT))
    if sum(len(sample.boxes) for sample in samples) < MIN_OBJECT_COUNT:
        return None
    predictor = labeler.predictor.with_score_threshold(MIN_THRESHOLD)
    results = predictor.map(Predictor.detect, [sample.path for sample in samples])
    detections = [labeler.map_classes(raise_if_error(result)) for result in results]

    counts = ThresholdSweep.from_detections(samples, detections, dataset.classes).totals
    # Each correct box saves drawing one, and each wrong box must be deleted.
    savings = (counts.true_positives - counts.false_positives) * (THRESHOLDS >= MIN_THRESHOLD)
    tolerance = _PLATEAU_TOLERANCE * counts.objects
    if savings.max() <= tolerance:
        return None
    plateau = np.flatnonzero(savings >= savings.max() - tolerance)
    return float(THRESHOLDS[plateau[len(plateau) // 2]])
