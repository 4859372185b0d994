import numpy as np
import pytest
from support.evaluation import BOX, DISJOINT_BOX, make_box_grid, make_detections, make_sample

from multibox.evaluation.calibration import Calibrator, Target, compute_wilson_bound
from multibox.utils.errors import MultiboxError


def calibrate_scores(tp_scores, target, fp_scores=(), objects_per_image=1):
    """Calibrate one class, given the score of each object's detection and of false positives."""
    boxes = make_box_grid(objects_per_image)
    detections = [make_detections(boxes, score) for score in tp_scores]
    samples = [make_sample(boxes)] * len(detections) + [make_sample([])] * len(fp_scores)
    detections += [make_detections([DISJOINT_BOX], score) for score in fp_scores]
    return Calibrator(samples, detections, ["cat"], 0.01).calibrate_classes([0], target)[0]


def test_wilson_bound_matches_published_value():
    # Newcombe (1998), table II: the two-sided 95% interval of 81 / 263 starts at 0.2553.
    assert compute_wilson_bound(81 / 263, 263, 0.975) == pytest.approx(0.2553, abs=1e-4)


@pytest.mark.parametrize("objects_per_image", [1, 10])
def test_recall_holds_on_new_images_even_if_errors_are_correlated(objects_per_image):
    rng, target = np.random.default_rng(0), Target("recall", 0.8, 0.95)
    results = [calibrate_scores(rng.random(50), target, (), objects_per_image) for _ in range(60)]
    true_recalls = 1 - np.array([result.threshold for result in results])  # scores are uniform
    assert (true_recalls >= 0.8).mean() >= 0.9
    assert true_recalls.mean() < 0.92


def test_confidence_of_one_half_adds_no_margin():
    result = calibrate_scores(np.arange(1, 11) / 10, Target("recall", 0.8, 0.5))
    assert (result.recall, result.threshold) == (0.8, 0.25)


def test_precision_target_keeps_the_most_detections_that_its_bound_allows():
    scores = np.linspace(0.2, 0.9, 200)
    result = calibrate_scores(scores, Target("precision", 0.9, 0.95), np.linspace(0.1, 0.5, 200))
    assert 0.9 <= result.lower_bound < 0.91 < result.precision
    assert 0.45 < result.threshold < 0.5


@pytest.mark.parametrize("fp_count", [1, 20])
def test_margin_that_halves_the_precision_is_reported(caplog, fp_count):
    calibrate_scores([0.9] * 9 + [0.1], Target("recall", 0.8, 0.95), [0.2] * fp_count)
    assert ("precision of 'cat' from 1.000 to 0.333" in caplog.text) == (fp_count == 20)


@pytest.mark.parametrize(("fp_count", "recall", "precision"), [(1, 1, 10 / 11), (20, 0.9, 1)])
def test_default_margin_never_halves_the_precision(fp_count, recall, precision):
    result = calibrate_scores([0.9] * 9 + [0.1], Target("recall", 0.8, None), [0.2] * fp_count)
    assert (result.recall, result.precision) == (recall, precision)


def test_few_objects_give_the_highest_bound():
    result = calibrate_scores([0.9, 0.9, 0.9, 0.9, 0.41], Target("recall", 0.8, 0.95))
    assert (result.recall, result.threshold) == (1, 0.21)
    assert result.lower_bound < 0.8


@pytest.mark.parametrize(("measure", "expected"), [("recall", "0.666"), ("precision", "0.500")])
def test_unreachable_target_gives_the_best_reachable_value(measure, expected):
    with pytest.raises(MultiboxError, match=f"(?s)--min-{measure} 0.8 cannot.*cat: {expected}"):
        calibrate_scores([0.9, 0.8, 0.001], Target(measure, 0.8, 0.95), [0.95, 0.95])


def test_best_f1_is_per_class_but_shared_by_a_rare_class():
    classes = ["high", "low", "rare"]
    samples, detections = [], []
    for label, count, scores in [(0, 30, [0.9, 0.7]), (1, 30, [0.3, 0.1]), (2, 2, [0.99, 0.02])]:
        samples += [make_sample([BOX], label)] * count
        detections += [make_detections([BOX, DISJOINT_BOX], scores, label, classes)] * count
    results = Calibrator(samples, detections, classes, 0.01).calibrate_classes([0, 1, 2], None)
    assert [result.threshold for result in results.values()] == [0.8, 0.2, 0.2]
