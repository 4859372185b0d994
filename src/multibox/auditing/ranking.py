"""Conversion of error probabilities to one ranked list of findings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from multibox.auditing.candidates import find_candidates
from multibox.auditing.duplicates import DuplicatePairs, find_duplicate_pairs
from multibox.auditing.findings import AuditFinding, Box, ErrorKind
from multibox.auditing.noise_model import ERROR_RATE, NoiseModel
from multibox.data.dataset import Sample
from multibox.detections import Detections
from multibox.evaluation.tables import DetectionTable, GroundTruth

_MIN_SCORE = 2 * ERROR_RATE  # the evidence must at least double the prior probability


class _Hypothesis(NamedTuple):
    kind: ErrorKind
    score: float
    image_index: int
    row: int | None  # of the annotation, or None for a missing object
    suggested_label: int
    suggested_box: np.ndarray


def rank_label_errors(
    samples: Sequence[Sample],
    detections: Mapping[Sample, Detections],
    classes: Sequence[str],
    unknown_classes: Sequence[str] = (),
) -> list[AuditFinding]:
    """Return the suspected errors in `samples` by descending score, at most one per annotation.

    `detections` must not be empty. Samples without an entry, and the `unknown_classes`, which the
    model lacks, are checked only for duplicates.
    """
    # With the predicted samples first, their rows are the same in both ground-truth tables.
    samples = sorted(samples, key=lambda sample: sample not in detections)
    truth, predicted = GroundTruth.from_samples(samples), samples[: len(detections)]
    hypotheses, support = _compare_with_detections(
        predicted, [detections[sample] for sample in predicted], classes, unknown_classes
    )
    # A duplicate has no candidate of its own, so it would appear to be a misplaced neighbor.
    duplicates, duplicate_probabilities = find_duplicate_pairs(samples), np.zeros(len(truth))
    np.maximum.at(duplicate_probabilities, duplicates.rows, duplicates.probabilities[:, None])
    hypotheses = [
        h if h.row is None else h._replace(score=h.score * (1 - duplicate_probabilities[h.row]))
        for h in hypotheses
    ]
    support = np.pad(support, (0, len(truth) - len(support)))
    hypotheses += _list_duplicates(duplicates, truth, support)

    findings, reported_rows = [], set[int]()
    for kind, score, image_index, row, label, box in sorted(hypotheses, key=lambda h: -h.score):
        if score < _MIN_SCORE or row in reported_rows:
            continue
        annotation: tuple[str | None, Box | None] = None, None
        if row is not None:
            reported_rows.add(row)
            annotation = classes[truth.labels[row]], tuple(truth.boxes[row].tolist())
        path, suggestion = samples[image_index].path, (classes[label], tuple(box.tolist()))
        findings.append(AuditFinding(path, kind, float(score), *annotation, *suggestion))
    return findings


def _compare_with_detections(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    classes: Sequence[str],
    unknown_classes: Sequence[str],
) -> tuple[list[_Hypothesis], np.ndarray]:
    """Return the likely errors, and the probability that a detection confirms each annotation."""
    truth = GroundTruth.from_samples(samples)
    table = DetectionTable.from_detections(detections, classes, samples)
    candidates, pairs = find_candidates(samples, table)
    posterior = NoiseModel(samples, truth, candidates, pairs).fit_posterior()
    images, labels, boxes = candidates.image_indices, candidates.labels, candidates.boxes
    hypotheses = [
        _Hypothesis("missing", posterior.missing[j], images[j], None, labels[j], boxes[j])
        for j in np.flatnonzero(posterior.missing >= _MIN_SCORE)
    ]

    is_known = ~np.isin(truth.labels, [classes.index(name) for name in unknown_classes])
    rows = pairs.annotation_rows
    is_other_class = truth.labels[rows] != labels[pairs.candidate_rows]
    probabilities: dict[ErrorKind, np.ndarray] = {
        "wrong_class": posterior.wrong_class * is_other_class,
        "misplaced": posterior.misplaced,
    }
    for kind, values in probabilities.items():
        # An annotation's score sums over its candidates, and the likeliest one is the suggestion.
        scores = np.bincount(rows, values, len(truth)) * is_known
        order = np.argsort(-values, kind="stable")
        best_pairs = order[np.unique(rows[order], return_index=True)[1]]
        for pair in best_pairs[scores[rows[best_pairs]] >= _MIN_SCORE]:
            i, j = rows[pair], pairs.candidate_rows[pair]
            if kind == "misplaced":
                suggestion = truth.labels[i], boxes[j]
            else:
                suggestion = labels[j], truth.boxes[i]
            hypotheses.append(_Hypothesis(kind, scores[i], images[j], i, *suggestion))
    return hypotheses, np.bincount(rows, posterior.correct, len(truth))


def _list_duplicates(
    duplicates: DuplicatePairs, truth: GroundTruth, support: np.ndarray
) -> Iterator[_Hypothesis]:
    """Suggest deleting the annotation of each pair that has less `support`, or else the later."""
    for (first, second), score in zip(*duplicates, strict=True):
        kept, deleted = (second, first) if support[second] > support[first] else (first, second)
        suggestion = truth.labels[kept], truth.boxes[kept]
        yield _Hypothesis("duplicate", score, truth.image_indices[kept], deleted, *suggestion)
