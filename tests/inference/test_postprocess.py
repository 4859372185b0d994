from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.inference import make_card

from multibox.inference.postprocess import override_nms_config, postprocess_batch
from multibox.models.config import Suppression
from multibox.utils.errors import MultiboxError

nms_configs = st.builds(
    Suppression,
    score_threshold=st.sampled_from([0.0, 0.01, 0.5]),
    top_k=st.sampled_from([None, 5, 100]),
    iou=st.sampled_from([0.0, 0.1, 0.45, 1.0]),
    max_per_class=st.sampled_from([None, 2, 50]),
    max_detections=st.sampled_from([None, 1, 4, 200]),
    soft=st.booleans(),
    clip_first=st.booleans(),
    plus_one=st.booleans(),
    agnostic=st.booleans(),
    class_groups=st.sampled_from([(), (0, 1, 0)]),
    class_thresholds=st.sampled_from([(), (0.5, 0.9, 0.7), (1.0, 0.5, 1.0)]),
)


def compute_iou(a, b, offset):
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]) + offset, 0)
    intersection *= max(min(a[3], b[3]) - max(a[1], b[1]) + offset, 0)
    areas = sum((box[2] - box[0] + offset) * (box[3] - box[1] + offset) for box in (a, b))
    return intersection / (areas - intersection) if intersection else 0


def run_reference_nms(boxes, scores, size, config):
    """Run naive NMS on one image. Return (score, label, box) by descending score."""
    boxes = boxes * np.tile(size, 2) / 100
    clipped = boxes.clip(0, np.tile(size, 2))
    nms_boxes = (clipped if config.clip_first else boxes).tolist()
    detections = []
    for label, column in enumerate(scores.T.tolist()):
        remaining = sorted(
            ((s, i) for i, s in enumerate(column) if s > config.score_threshold), reverse=True
        )
        remaining, selected = remaining[: config.top_k], []
        while remaining:
            (top_score, top_index), *rest = sorted(remaining, reverse=True)
            selected.append((top_score, label, top_index))
            remaining = []
            for score, index in rest:
                iou = compute_iou(nms_boxes[top_index], nms_boxes[index], config.plus_one)
                if iou > config.iou:
                    score *= 1 - iou if config.soft else 0
                if score > config.score_threshold:
                    remaining.append((score, index))
        detections += selected[: config.max_per_class]
    kept, groups = [], config.class_groups or (0, 0, 0)
    for score, label, index in sorted(detections, reverse=True):
        same_group = [i for _, other, i in kept if groups[other] == groups[label]]
        overlaps = (
            compute_iou(nms_boxes[index], nms_boxes[i], config.plus_one) for i in same_group
        )
        if not config.agnostic or config.iou == 1 or all(iou <= config.iou for iou in overlaps):
            kept.append((score, label, index))
    thresholds = config.get_thresholds(scores.shape[1])
    rows = [(s, label, clipped[i].tolist()) for s, label, i in kept if s > thresholds[label]]
    return rows[: config.max_detections]


@settings(max_examples=120)
@given(st.integers(0, 10**6), st.sampled_from([1, 9, 80]), nms_configs)
def test_matches_reference_nms_on_arrays_and_tensors(seed, prior_count, config):
    rng = np.random.default_rng(seed)
    sizes = [(100, 100), (30, 400), (640, 480)][: rng.integers(1, 4)]
    corners = rng.uniform(-10, 80, (len(sizes), prior_count, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(5, 60, corners.shape)], -1)
    scores = rng.random((len(sizes), prior_count, 3)) * rng.choice(
        [1, 1, 0.005], (len(sizes), 1, 1)
    )
    expected = [
        run_reference_nms(*image, config) for image in zip(boxes, scores, sizes, strict=True)
    ]
    for convert in (np.array, torch.tensor):
        results = postprocess_batch(convert(boxes), convert(scores), sizes, make_card(), config)
        for detections, expected_rows in zip(results, expected, strict=True):
            assert detections.labels.tolist() == [label for _, label, _ in expected_rows]
            assert detections.scores.tolist() == pytest.approx(
                [score for score, _, _ in expected_rows]
            )
            assert detections.boxes.ravel().tolist() == pytest.approx(
                [v for *_, b in expected_rows for v in b]
            )


def make_dense_outputs(object_count, boxes_per_object):
    """Build a grid of objects of one class with duplicate boxes, by descending score."""
    cells = np.stack(np.divmod(np.arange(object_count), 40), 1).repeat(boxes_per_object, 0) * 2.5
    scores = np.zeros((1, len(cells), 3), np.float32)
    scores[0, :, 1] = np.linspace(0.99, 0.5, len(cells))
    return np.hstack([cells, cells + 2]).astype(np.float32)[None], scores


def count_detections(outputs, score=0.3, iou=None, max_detections=None, **fields):
    config = override_nms_config(
        replace(make_card(), suppression=Suppression(**fields)), score, iou, max_detections
    )
    return len(postprocess_batch(*outputs, [(100, 100)], make_card(), config)[0])


def test_higher_max_detections_lifts_per_class_limits():
    assert count_detections(make_dense_outputs(1000, 3), max_detections=2000) == 1000
    assert (
        count_detections(make_dense_outputs(1000, 3), max_detections=2000, max_per_class=50) == 1000
    )


def test_max_detections_is_reached_when_top_candidates_are_duplicates():
    assert count_detections(make_dense_outputs(8, 200), max_detections=5, top_k=None) == 5


def test_iou_of_one_leaves_only_max_detections():
    assert count_detections(make_dense_outputs(2, 90), iou=1, top_k=10, max_per_class=5) == 180
    assert (
        count_detections(make_dense_outputs(2, 90), iou=1, max_detections=30, top_k=10, soft=True)
        == 30
    )


def test_score_below_the_model_threshold_is_applied():
    boxes, scores = make_dense_outputs(3, 1)
    assert count_detections((boxes, scores / 1000), score=0.0001, score_threshold=0.01) == 3


def test_boxes_of_padded_input_are_rescaled_and_those_in_the_padding_dropped():
    boxes = np.array([[[10, 10, 30, 60], [10, 55, 30, 70]]], np.float32)
    scores = np.array([[[0.9, 0, 0], [0.8, 0, 0]]], np.float32)
    [result] = postprocess_batch(
        boxes, scores, [(400, 200)], make_card(), Suppression(), [(100, 50)]
    )
    assert result.boxes.tolist() == [[40, 40, 120, 200]]


def test_omitted_options_keep_the_model_config():
    config = Suppression(top_k=7, iou=0.6, max_detections=9)
    card = replace(make_card(), suppression=config)
    assert override_nms_config(card, 0.2) == config.replace(score_threshold=0.2)


def test_class_thresholds_apply_unless_a_score_is_given():
    card = make_card()
    card = replace(card, default_score=0.4, class_thresholds={card.classes[1]: 0.1})
    assert override_nms_config(card).get_thresholds(3) == (0.4, 0.1, 0.4)
    assert override_nms_config(card, 0.2).get_thresholds(3) == (0.2, 0.2, 0.2)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ((30, None, None), "score"),
        ((float("nan"), None, None), "score"),
        ((0.3, -1, None), "iou"),
        ((0.3, None, 0), "max_detections"),
    ],
)
def test_invalid_option_is_named_in_the_error(options, name):
    with pytest.raises(MultiboxError, match=name):
        override_nms_config(make_card(), *options)
