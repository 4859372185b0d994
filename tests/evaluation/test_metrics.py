from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.evaluation import (
    BOX,
    DISJOINT_BOX,
    compute_reference_coco_metrics,
    compute_reference_voc_ap,
    convert_to_coco,
    generate_scenes,
    make_box_grid,
    make_detections,
    make_sample,
)

from multibox.evaluation.metrics import compute_scores
from multibox.utils.errors import MultiboxError

parametrize_metric = pytest.mark.parametrize("metric", ["voc07", "voc", "coco"])
SCENE_STRATEGIES = {
    "seed": st.integers(0, 2**32),
    "images": st.integers(1, 5),
    "objects": st.sampled_from([1, 5, 40]),
    "detections": st.integers(1, 60),
    "classes": st.integers(1, 3),
    "crowd": st.sampled_from([0, 0.2]),
    "step": st.sampled_from([0.25, 16, 64]),
}


def evaluate_image(sample, detections, metric, classes=("cat",)):
    return compute_scores([sample], [detections], classes, metric)


def assert_matches_voc_reference(scenes, metric):
    expected = compute_reference_voc_ap(*scenes, metric)
    assert compute_scores(*scenes, metric).ap == pytest.approx(expected, abs=1e-9)


def assert_matches_pycocotools(scenes):
    scores = compute_scores(*scenes, "coco")
    mean_ap, *others = compute_reference_coco_metrics(*convert_to_coco(*scenes), COCO, COCOeval)
    expected = [mean_ap or 0, *others]
    assert [scores.map, *scores.figures.values()] == pytest.approx(expected, abs=1e-9)


@given(difficult=st.sampled_from([0, 0.3]), **SCENE_STRATEGIES)
def test_voc_matches_reference(**options):
    scenes = generate_scenes(**options)
    for metric in ("voc07", "voc"):
        assert_matches_voc_reference(scenes, metric)


def test_voc_matches_reference_across_several_pair_chunks():
    scenes = generate_scenes(0, images=2, objects=600, detections=900, classes=1, crowd=0.002)
    assert_matches_voc_reference(scenes, "voc")


@settings(max_examples=40)
@given(**SCENE_STRATEGIES)
def test_coco_matches_pycocotools(**options):
    assert_matches_pycocotools(generate_scenes(**options))


def test_coco_matches_pycocotools_above_detection_limit():
    assert_matches_pycocotools(generate_scenes(0, images=2, objects=60, detections=400, classes=1))


@parametrize_metric
def test_difficult_objects_are_ignored(metric):
    sample = make_sample([BOX, DISJOINT_BOX], difficult=[False, True])
    with_difficult = make_detections([DISJOINT_BOX, DISJOINT_BOX, BOX], [0.9, 0.8, 0.7])
    for detections in (make_detections([BOX]), with_difficult):
        assert evaluate_image(sample, detections, metric).map == pytest.approx(1)


@parametrize_metric
def test_crowd_region_ignores_only_unmatched_detections_of_its_class(metric):
    classes = ["cat", "dog"]
    sample = make_sample([[0, 0, 300, 300], BOX, BOX], [0, 0, 1], crowd=[True, False, False])
    detections = make_detections([DISJOINT_BOX, BOX] * 2, [0.9, 0.8] * 2, [0, 0, 1, 1], classes)
    scores = evaluate_image(sample, detections, metric, classes)
    assert scores.ap == pytest.approx({"cat": 1, "dog": 0.5})


@pytest.mark.parametrize(("metric", "expected"), [("voc", 0), ("coco", 0.1)])
def test_iou_of_exactly_half_matches_only_for_coco(metric, expected):
    scores = evaluate_image(make_sample([0, 0, 10, 10]), make_detections([0, 0, 5, 10]), metric)
    assert scores.map == pytest.approx(expected)


def test_voc07_recall_of_three_tenths_reaches_fourth_point():
    sample, detections = make_sample(make_box_grid(10)), make_detections(make_box_grid(3))
    assert evaluate_image(sample, detections, "voc07").map == pytest.approx(4 / 11)


@parametrize_metric
def test_ap_is_zero_without_detections_and_none_without_objects(metric):
    scores = evaluate_image(make_sample([BOX]), make_detections([]), metric, ["cat", "dog"])
    assert (scores.map, scores.ap) == (0, {"cat": 0, "dog": None})
    assert evaluate_image(make_sample([]), make_detections([BOX]), metric).ap == {"cat": None}
    assert compute_scores([], [], ["cat"], metric).ap == {"cat": None}


@parametrize_metric
def test_classes_are_matched_by_name(metric):
    detections = make_detections([BOX, BOX], [0.9, 0.8], [0, 2], classes=["bus", "dog", "cat"])
    scores = evaluate_image(make_sample([BOX]), detections, metric, ["cat", "dog"])
    assert (scores.map, scores.ap) == (1, {"cat": 1, "dog": None})


def test_coco_detection_limit_is_raised_for_dense_images():
    boxes = make_box_grid(200)
    scores = evaluate_image(make_sample(boxes), make_detections(boxes), "coco")
    assert scores.map == scores.figures["ar400"] == pytest.approx(1)
    assert "raised from 100" in scores.notes[0]


def test_annotated_area_determines_area_range():
    sample, detections = make_sample([BOX]), make_detections([BOX])
    assert evaluate_image(sample, detections, "coco").figures["ap_small"] is None
    small_sample = replace(sample, areas=np.array([100.0]))
    assert evaluate_image(small_sample, detections, "coco").figures["ap_small"] == 1


@pytest.mark.parametrize(
    ("metric", "name"), [("voc07", "mAP50"), ("voc", "mAP50"), ("coco", "mAP50-95")]
)
def test_repr_names_iou_range(metric, name):
    scores = evaluate_image(make_sample([BOX]), make_detections([BOX]), metric)
    assert repr(scores).startswith(f"<Scores: {name} 1.000 ({metric})")


def test_unknown_metric_error_suggests_closest_name():
    with pytest.raises(MultiboxError, match="Did you mean 'voc07'"):
        compute_scores([], [], [], "voc2007")
