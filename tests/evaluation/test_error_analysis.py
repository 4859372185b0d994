from collections import Counter
from dataclasses import astuple
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.evaluation import (
    BOX,
    DISJOINT_BOX,
    generate_scenes,
    make_box_grid,
    make_detections,
    make_sample,
)

from multibox.evaluation.error_analysis import BACKGROUND, analyze_errors
from multibox.evaluation.matching import match_voc
from multibox.evaluation.summary import evaluate_detections
from multibox.evaluation.threshold import THRESHOLDS, select_score_threshold


def test_each_error_is_counted_once():
    classes = ["cat", "dog"]
    a, b, c, d = make_box_grid(4)
    sample = make_sample([a, b, c], [0, 0, 1])
    result = make_detections([a, b, d, c, d], [0.9, 0.9, 0.9, 0.8, 0.2], [0, 1, 0, 1, 1], classes)
    analysis = analyze_errors([sample], [result], classes, np.full(2, 0.5))
    assert analysis.count_confusions() == {(0, 0): 1, (1, 1): 1, (0, 1): 1, (BACKGROUND, 0): 1}
    assert analysis.false_negatives.rows.tolist() == [1]


@pytest.mark.parametrize(
    ("boxes", "scores", "labels", "expected"),
    [
        ([], [], [], ["not_detected"]),
        ([BOX], 0.2, 0, ["below_threshold"]),
        ([BOX, BOX], [0.9, 0.2], [1, 0], ["misclassified", "misclassified"]),
        ([BOX, BOX], [0.9, 0.8], [1, 0], ["other_class"]),
        ([BOX, BOX], [0.9, 0.8], 0, ["duplicate"]),
        ([[10, 10, 20, 50]], 0.9, 0, ["localization", "localization"]),
        ([DISJOINT_BOX], 0.9, 0, ["not_detected", "background"]),
    ],
)
def test_cause_of_each_error(boxes, scores, labels, expected):
    classes = ["cat", "dog"]
    result = make_detections(boxes, scores, labels, classes)
    errors = evaluate_detections([make_sample([BOX])], [result], classes, "voc").scores.errors
    assert [error.cause for error in errors] == expected


def test_error_names_its_image_box_and_the_other_class():
    classes = ["cat", "dog"]
    result = make_detections([[10, 10, 50, 40]], 0.9, 1, classes)
    errors = evaluate_detections([make_sample([BOX])], [result], classes, "voc").scores.errors
    assert list(map(astuple, errors)) == [
        ("a.jpg", "false_negative", "misclassified", "cat", (10, 10, 50, 50), 0.9, "dog", 0.75),
        ("a.jpg", "false_positive", "misclassified", "dog", (10, 10, 50, 40), 0.9, "cat", 0.75),
    ]


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_threshold_maximizes_f1_and_confusion_matrix_matches_counts_and_causes(seed):
    samples, detections, classes = generate_scenes(
        seed, 4, 8, 30, 3, difficult=0.1, crowd=0.1, step=16
    )
    scores, analysis, _ = evaluate_detections(samples, detections, classes, "voc")
    truth, table = analysis.truth, analysis.detections
    object_counts = truth.count_objects(3)

    def compute_f1(threshold):
        filtered = table.take(np.flatnonzero(table.scores > threshold))
        masks = match_voc(filtered, truth)[:2]
        tp, fp = (np.bincount(filtered.labels[mask], minlength=3) for mask in masks)
        present = object_counts > 0
        f1 = 2 * tp[present] / (tp + fp + object_counts)[present]
        return f1.sum() / max(present.sum(), 1)

    if threshold := select_score_threshold(samples, detections, classes):
        assert compute_f1(threshold) >= 0.98 * max(map(compute_f1, THRESHOLDS[5::10]))
    assert analysis.sweep.macro_f1[::10] == pytest.approx(list(map(compute_f1, THRESHOLDS[::10])))
    matrix = np.zeros((4, 4), int)
    for cell, count in analysis.count_confusions().items():
        matrix[cell] = count
    assert matrix.sum(1)[:3].tolist() == object_counts.tolist()
    assert matrix.sum(0)[:3].tolist() == analysis.counts.detections.tolist()
    confusions = Counter(
        (classes.index(error.label), classes.index(error.other_label))
        for error in scores.errors
        if (error.kind, error.cause) == ("false_negative", "misclassified")
    )
    assert all(matrix[cell] == confusions[cell] for cell in permutations(range(3), 2))
