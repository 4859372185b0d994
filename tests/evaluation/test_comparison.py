import numpy as np
import pytest
from support.evaluation import BOX, generate_scenes, make_detections, make_sample

from multibox.evaluation.comparison import compare_evaluations
from multibox.evaluation.metrics import compute_scores
from multibox.evaluation.summary import evaluate_detections


def compare_detected_images(image_count, **detected_indices):
    """Compare models that each detect the only object of the images at the given indices."""
    samples, evaluations = [make_sample([BOX])] * image_count, {}
    for name, indices in detected_indices.items():
        detections = [make_detections([BOX] * (index in indices)) for index in range(image_count)]
        evaluations[name] = evaluate_detections(samples, detections, ["cat"], "voc")
    return compare_evaluations(evaluations)


@pytest.mark.parametrize("metric", ["voc07", "voc", "coco"])
def test_resampled_ap_equals_ap_of_repeated_images(metric):
    samples, detections, classes = generate_scenes(0, 6, 8, 30, 3, difficult=0.1, crowd=0.1)
    indices = [0, 0, 0, 2, 5, 5]
    resample = [samples[i] for i in indices], [detections[i] for i in indices]
    matches = evaluate_detections(samples, detections, classes, metric).matches
    ap = matches.compute_ap(3, np.bincount(indices)).mean(0)
    assert ap == pytest.approx(list(compute_scores(*resample, classes, metric).ap.values()))


def test_difference_is_significant_only_if_it_is_consistent_across_images():
    comparison = compare_detected_images(
        100, subset=range(50), best=range(60), disjoint=range(50, 100), equal=range(60)
    )
    subset, best, disjoint, equal = comparison.models
    assert comparison.best_model is best
    assert subset.difference == disjoint.difference == pytest.approx(-0.1)
    assert [model.is_significant for model in comparison.models] == [True, False, False, False]
    assert equal.difference_interval == (0, 0)
    assert subset.interval == pytest.approx((0.4, 0.6), abs=0.015)  # binomial: 0.5 +- 1.96 * 0.05


def test_no_difference_is_significant_on_a_few_images():
    assert not compare_detected_images(2, best=[0, 1], worst=[]).models[1].is_significant
