"""In-graph NMS of ONNX and LiteRT exports, compared with multibox's postprocessing."""

from dataclasses import replace

import numpy as np
import pytest
from support.exports import CARD, CLASS_THRESHOLDS, TINY_TFLITE, build_tiny_network

import multibox
from multibox.exporting.card import make_export_card
from multibox.exporting.litert_ssd import append_ssd_outputs, make_ssd_card, run_ssd_model
from multibox.exporting.onnx import export_onnx_model, run_onnx
from multibox.exporting.onnx_nms import append_nms
from multibox.exporting.verification import verify_nms
from multibox.images.inputs import generate_test_image
from multibox.inference.engines.layouts import PaddedDetections, decode_ssd_outputs
from multibox.inference.postprocess import override_nms_config, postprocess_batch
from multibox.models.config import Suppression

BATCH = np.stack([generate_test_image(CARD.size, seed) for seed in range(20, 24)])
PRIOR_COUNT = 96
GREEDY_CONFIGS = [
    Suppression(),
    Suppression(iou=1.0),
    Suppression(top_k=20, clip_first=True, iou=0.1),
    Suppression(top_k=None, max_detections=None, plus_one=True, iou=0.2),
    Suppression(max_per_class=3, iou=0.2),
    Suppression(agnostic=True, iou=0.2),
    Suppression(agnostic=True, iou=0.2, class_groups=(0, 1, 0)),
    Suppression(agnostic=True, iou=0.2, max_detections=8),
]
SOFT_CONFIGS = [
    Suppression(top_k=None, max_detections=None, max_per_class=40, soft=True, iou=0.05),
    Suppression(soft=True, agnostic=True, iou=0.2),
]
THRESHOLD_OPTIONS = [
    {"default_score": 0.01},
    {"class_thresholds": CLASS_THRESHOLDS},
    {"default_score": 1.0},
]


@pytest.fixture(scope="module")
def graph():
    return export_onnx_model(build_tiny_network())


@pytest.fixture(scope="module")
def raw_outputs(graph):
    return run_onnx(graph.SerializeToString(), BATCH)


def make_nms_card(config, layout, **options):
    card = replace(CARD, suppression=config, **options)
    return make_export_card(card, PRIOR_COUNT, "ONNX", layout=layout, nms=True)


def assert_matches_postprocessing(detections, raw_outputs, card):
    sizes = [card.size] * len(BATCH)
    results = postprocess_batch(*raw_outputs, sizes, card, override_nms_config(card))
    assert detections.counts.any() == (card.default_score < 1)
    assert detections.scores.shape == (len(BATCH), card.suppression.max_detections)
    for boxes, scores, labels, count, expected in zip(*detections, results, strict=True):
        assert labels[:count].tolist() == expected.labels.tolist()
        np.testing.assert_allclose(scores[:count], expected.scores, atol=1e-4)
        np.testing.assert_allclose(boxes[:count], expected.boxes, atol=0.01)
        assert not any(array[count:].any() for array in (boxes, scores, labels))


@pytest.mark.parametrize("options", THRESHOLD_OPTIONS)
@pytest.mark.parametrize("config", GREEDY_CONFIGS + SOFT_CONFIGS)
def test_onnx_nms_matches_postprocessing(graph, raw_outputs, config, options):
    card = make_nms_card(config, "native", **options)
    outputs = run_onnx(append_nms(graph, card).SerializeToString(), BATCH)
    assert_matches_postprocessing(PaddedDetections(*outputs), raw_outputs, card)


def test_onnx_ssd_layout_matches_postprocessing(graph, raw_outputs):
    card = make_nms_card(Suppression(), "ssd")
    outputs = run_onnx(append_nms(graph, card).SerializeToString(), BATCH)
    assert {output.dtype for output in outputs} == {np.dtype(np.float32)}
    assert_matches_postprocessing(decode_ssd_outputs(outputs, card), raw_outputs, card)


@pytest.mark.parametrize("options", THRESHOLD_OPTIONS)
@pytest.mark.parametrize("config", GREEDY_CONFIGS)
def test_litert_ssd_layout_matches_postprocessing(raw_outputs, config, options):
    card = make_ssd_card(make_nms_card(config, "ssd", **options))
    model = append_ssd_outputs(TINY_TFLITE.read_bytes(), card)
    assert_matches_postprocessing(run_ssd_model(model, card, BATCH), raw_outputs, card)


def test_verification_rejects_incorrect_nms(graph, raw_outputs):
    card = make_nms_card(Suppression(iou=0.1), "native")
    outputs = run_onnx(append_nms(graph, card).SerializeToString(), BATCH)
    verify_nms(outputs, raw_outputs, card)
    for changes in ({"suppression": Suppression(iou=0.95)}, {"class_thresholds": CLASS_THRESHOLDS}):
        with pytest.raises(multibox.MultiboxError, match="NMS differs"):
            verify_nms(outputs, raw_outputs, replace(card, **changes))


def test_max_detections_sets_the_row_count(graph):
    for row_count in (10, 250):
        card = make_export_card(CARD, PRIOR_COUNT, "ONNX", nms=True, max_detections=row_count)
        boxes, *_ = run_onnx(append_nms(graph, card).SerializeToString(), BATCH)
        assert boxes.shape == (len(BATCH), row_count, 4)
