from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support.evaluation import make_detections, make_sample

from multibox.auditing.noise_model import compute_match_probabilities
from multibox.auditing.ranking import rank_label_errors

CLASSES = ("cat", "dog", "fox")
BOXES = np.array([[20, 20, 120, 120], [200, 40, 320, 140], [400, 300, 480, 400]], float)
EMPTY_REGION = [40, 300, 140, 400]


def make_scenes(count=60):
    """Return correct samples with one object per class, and an accurate model's detections."""
    rng = np.random.default_rng(0)
    samples = [make_sample(BOXES, [0, 1, 2], path=f"{index}.jpg") for index in range(count)]
    detections = [
        make_detections(
            [*BOXES + rng.normal(0, 2, BOXES.shape), EMPTY_REGION],
            [*rng.uniform(0.7, 0.9, 3), rng.uniform(0.02, 0.2)],
            [0, 1, 2, index % 3],
            CLASSES,
        )
        for index in range(count)
    ]
    return samples, detections


def add_detection(detections, box, score, label):
    return make_detections(
        [*detections.boxes, box], [*detections.scores, score], [*detections.labels, label], CLASSES
    )


def rank_errors(samples, detections, unknown_classes=()):
    by_sample = dict(zip(samples, detections, strict=True))
    return rank_label_errors(samples, by_sample, CLASSES, unknown_classes)


def summarize_findings(findings):
    return [(f.image.name, f.kind, f.label, f.suggested_label) for f in findings]


def test_correct_labels_have_no_findings():
    assert rank_errors(*make_scenes()) == []


@pytest.mark.parametrize(
    ("boxes", "labels", "expected"),
    [
        (BOXES[1:], [1, 2], ("missing", None, "cat")),
        (BOXES, [2, 1, 2], ("wrong_class", "fox", "cat")),
        ([BOXES[0] + 30, *BOXES[1:]], [0, 1, 2], ("misplaced", "cat", "cat")),
        ([[90, 20, 190, 120], *BOXES[1:]], [0, 1, 2], ("misplaced", "cat", "cat")),
        ([[0, 0, 160, 160], *BOXES[1:]], [0, 1, 2], ("misplaced", "cat", "cat")),
        ([*BOXES, BOXES[0]], [0, 1, 2, 0], ("duplicate", "cat", "cat")),
        ([BOXES[0] + 1, *BOXES], [1, 0, 1, 2], ("duplicate", "dog", "cat")),
    ],
    ids=["missing", "swapped", "shifted", "low-iou", "loose", "repeated", "two-classes"],
)
def test_one_error_gives_one_finding_with_its_correction(boxes, labels, expected):
    samples, detections = make_scenes()
    samples[7] = make_sample(boxes, labels, path="7.jpg")
    findings = rank_errors(samples, detections)
    assert summarize_findings(findings) == [("7.jpg", *expected)]
    assert findings[0].suggested_box == pytest.approx(BOXES[0], abs=6)
    assert findings[0].box == (None if expected[0] == "missing" else tuple(boxes[0]))


def test_error_outranks_the_habitual_false_positives_of_another_class():
    samples, detections = make_scenes()
    for index in range(20):
        detections[index] = add_detection(detections[index], [500, 20, 600, 120], 0.85, 2)
    samples[30] = make_sample(BOXES[1:], [1, 2], path="30.jpg")
    detections[30] = make_detections(BOXES, 0.8, [0, 1, 2], CLASSES)
    assert summarize_findings(rank_errors(samples, detections))[0] == (
        "30.jpg",
        "missing",
        None,
        "cat",
    )


def test_error_outranks_larger_deviations_of_a_loosely_labeled_class():
    samples, detections = make_scenes()
    rng = np.random.default_rng(1)
    for sample in samples:
        sample.boxes[2] += rng.normal(0, 14, 4)
    samples[30].boxes[0] += 18
    assert summarize_findings(rank_errors(samples, detections))[0] == (
        "30.jpg",
        "misplaced",
        "cat",
        "cat",
    )


def test_duplicate_is_not_moved_onto_an_unlabeled_neighbor():
    samples, detections = make_scenes()
    samples[7] = make_sample([*BOXES, BOXES[0]], [0, 1, 2, 0], path="7.jpg")
    detections[7] = add_detection(detections[7], BOXES[0] + [0, 90, 0, 90], 0.8, 0)
    findings = rank_errors(samples, detections)
    assert findings[0].kind == "duplicate"
    assert "misplaced" not in {finding.kind for finding in findings}


def test_missing_object_is_found_inside_an_object_of_another_class():
    samples, detections = make_scenes()
    detections[7] = add_detection(detections[7], [20, 53, 120, 120], 0.8, 1)
    expected = ("7.jpg", "missing", None, "dog")
    assert expected in summarize_findings(rank_errors(samples, detections))


def test_objects_in_crowd_regions_and_of_unannotated_classes_are_not_missing():
    samples, detections = make_scenes()
    samples[0] = make_sample([[0, 0, 180, 200], *BOXES[1:]], [0, 1, 2], crowd=[True, False, False])
    samples[1] = replace(make_sample(BOXES[1:], [1, 2]), labeled_classes=np.arange(3) > 0)
    assert rank_errors(samples, detections) == []


def test_classes_that_share_boxes_by_convention_are_not_duplicates():
    samples = [make_sample(BOXES[[0, 0]], [0, 1], path=f"{index}.jpg") for index in range(60)]
    detections = [make_detections(BOXES[[0, 0]], [0.9, 0.8], [0, 1], CLASSES)] * 60
    assert rank_errors(samples, detections) == []


def test_labels_of_a_class_that_the_model_lacks_are_not_judged():
    samples, _ = make_scenes()
    detections = [make_detections(BOXES[:2], 0.9, [0, 1], CLASSES[:2])] * len(samples)
    samples[0] = make_sample(BOXES, [2, 1, 2])
    assert [finding.kind for finding in rank_errors(samples, detections)] == ["wrong_class"]
    assert rank_errors(samples, detections, unknown_classes=["fox"]) == []


def test_sample_without_detections_is_checked_only_for_duplicates():
    samples, detections = make_scenes()
    seen = make_sample([BOXES[0]] * 3, 2, path="seen.jpg")
    findings = rank_label_errors(
        [seen, *samples], dict(zip(samples, detections, strict=True)), CLASSES
    )
    assert summarize_findings(findings) == [("seen.jpg", "duplicate", "fox", "fox")] * 2


@pytest.mark.parametrize(
    ("labeled", "detected", "expected"),
    [([], [], []), (BOXES, [], []), ([], [[5, 5, 5, 9]], []), (BOXES[1:], BOXES, ["missing"])],
)
def test_single_image_without_labels_or_detections(labeled, detected, expected):
    findings = rank_errors([make_sample(labeled)], [make_detections(detected, 0.99)])
    assert [finding.kind for finding in findings] == expected


def test_match_probabilities_equal_enumeration_on_a_tree():
    rows, columns = np.array([0, 0, 1, 1, 2]), np.array([0, 1, 1, 2, 2])
    weights = np.array([3.0, 40.0, 25.0, 0.5, 7.0])
    masks = [
        mask
        for mask in map(np.array, product([False, True], repeat=5))
        if len(set(rows[mask])) == len(set(columns[mask])) == mask.sum()
    ]
    expected = np.average(masks, 0, [weights[mask].prod() for mask in masks])
    assert compute_match_probabilities(weights, rows, columns) == pytest.approx(expected)
