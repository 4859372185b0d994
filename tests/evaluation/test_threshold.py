from itertools import chain

from support.evaluation import BOX, DISJOINT_BOX, make_detections, make_sample

from multibox.evaluation.threshold import select_score_threshold

CLASSES = ["cat", "dog"]


def make_scenes(count, label, tp_score, fp_score):
    """Return `count` images, each with a true positive, and a false positive of class 0."""
    result = make_detections([BOX, DISJOINT_BOX], [tp_score, fp_score], [label, 0], CLASSES)
    return [make_sample([BOX], [label])] * count, [result] * count


def test_threshold_is_midway_between_true_and_false_positive_scores():
    assert select_score_threshold(*make_scenes(30, 0, 0.805, 0.405), CLASSES) == 0.61
    for preferred_min, expected in ((0.5, 0.61), (0.7, 0.7), (0.9, 0.8)):
        scenes = make_scenes(30, 0, 0.805, 0.405)
        assert select_score_threshold(*scenes, CLASSES, preferred_min) == expected


def test_threshold_keeps_rare_class_with_low_scores():
    groups = [
        make_scenes(90, 0, 0.9, 0.01),
        make_scenes(10, 0, 0.9, 0.5),
        make_scenes(2, 1, 0.2, 0.01),
    ]
    samples, detections = (list(chain(*parts)) for parts in zip(*groups, strict=True))
    assert select_score_threshold(samples, detections, CLASSES) < 0.2


def test_threshold_is_none_with_few_objects_or_no_true_positives():
    assert select_score_threshold(*make_scenes(5, 0, 0.8, 0.4), CLASSES) is None
    assert select_score_threshold(*make_scenes(30, 0, 0.02, 0.4), CLASSES) is None
