"""The `yolo` and `ssd` layouts, decoded here as the programs that consume them do."""

from ast import literal_eval
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from support.exports import (
    CARD,
    CLASS_THRESHOLDS,
    IMAGE,
    TINY_TFLITE,
    build_tiny_network,
    make_torch_detector,
)
from support.inference import assert_detections_close

import multibox
from multibox.exporting import litert
from multibox.exporting.yolo import apply_class_thresholds
from multibox.models.config import Normalisation, Suppression

PIXELS = cv2.resize(IMAGE, CARD.size)


def run_yolo_in_opencv(path):
    net = cv2.dnn.readNetFromONNX(str(path))
    net.setInput(cv2.dnn.blobFromImage(PIXELS, 1 / 255))
    return net.forward()


def get_yolo_scores(path):
    """Return the (P, C) sum of each prior's two columns."""
    return sum(np.split(run_yolo_in_opencv(path)[0, 4:].T, 2))


@pytest.fixture
def converted_fixture(monkeypatch):
    """Replace LiteRT's converter with the graph of `TINY_TFLITE`, without its zip archive."""
    content = TINY_TFLITE.read_bytes()
    monkeypatch.setattr(litert, "_convert_network", lambda _: content[: content.rindex(b"PK\3\4")])
    monkeypatch.setattr("multibox.utils.dependencies.require_extra", lambda *_: None)


@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_yolo_layout_has_yolov8_tensors_and_metadata(order, tmp_path):
    network = build_tiny_network(normalisation=Normalisation((104, 117, 123), (60,) * 3, order))
    path = multibox.export(network, out=tmp_path / "a.onnx", layout="yolo").path
    model = onnx.load(path)
    tensors = [*model.graph.input, *model.graph.output]
    shapes = {t.name: [dim.dim_value for dim in t.type.tensor_type.shape.dim] for t in tensors}
    assert shapes == {"images": [1, 3, 48, 64], "output0": [1, 4 + 3, 2 * 96]}
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert literal_eval(metadata["names"]) == dict(enumerate(CARD.classes))
    assert (metadata["imgsz"], metadata["stride"]) == ("[48, 64]", "16")

    [boxes], [scores] = map(np.asarray, make_torch_detector(network).engine.run(PIXELS[None]))
    x0, y0, x1, y1 = boxes.T
    box_rows = [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
    is_best = scores == scores.max(1, keepdims=True)
    expected = np.hstack([[*box_rows, *(scores * mask).T] for mask in (is_best, ~is_best)])
    np.testing.assert_allclose(run_yolo_in_opencv(path)[0], expected, atol=1e-3)


def test_yolo_layout_of_one_class_has_one_column_per_prior(tmp_path):
    network = build_tiny_network(classes=("circle",))
    path = multibox.export(network, out=tmp_path / "a.onnx", layout="yolo").path
    assert run_yolo_in_opencv(path).shape == (1, 4 + 1, 96)


def test_yolo_graph_zeroes_scores_below_their_threshold(tmp_path):
    network = build_tiny_network(class_thresholds=CLASS_THRESHOLDS)
    [scores] = np.asarray(make_torch_detector(network).engine.run(PIXELS[None])[1])
    for score, thresholds in [(None, list(CLASS_THRESHOLDS.values())), (0.2, 0.2)]:
        out = tmp_path / f"{score}.onnx"
        multibox.export(network, out=out, layout="yolo", score=score)
        expected = np.where(scores > thresholds, scores, 0)
        np.testing.assert_allclose(get_yolo_scores(out), expected, atol=1e-4)


def test_threshold_does_not_relabel_an_object_within_a_class_group():
    suppression = Suppression(agnostic=True, class_groups=(0, 0, 1))
    card = replace(CARD, class_thresholds=CLASS_THRESHOLDS, suppression=suppression)
    scores = torch.tensor([[[0.6, 0.45, 0.0], [0.3, 0.45, 1.0]]])
    assert apply_class_thresholds(scores.mT, card).mT.equal(
        torch.tensor([[[0, 0, 0], [0, 0.45, 1]]])
    )


@pytest.mark.usefixtures("converted_fixture")
@pytest.mark.parametrize(
    ("name", "layout"),
    [("a.onnx", "yolo"), ("a.param", "yolo"), ("a.onnx", "ssd"), ("a.tflite", "ssd")],
)
def test_export_with_layout_predicts_as_its_source(name, layout, tmp_path):
    network = build_tiny_network(class_thresholds=CLASS_THRESHOLDS)
    path = multibox.export(network, out=tmp_path / name, layout=layout).path
    expected = make_torch_detector(network).predict(IMAGE)
    assert len(set(expected.names)) > 1
    assert_detections_close(multibox.load(path, precision="fp32").predict(IMAGE), expected)


@pytest.mark.usefixtures("converted_fixture")
@pytest.mark.parametrize("score", [None, 0.01])
def test_eval_warns_if_the_graph_omits_low_scores(score, shapes, tmp_path):
    out = tmp_path / "a.tflite"
    multibox.export(build_tiny_network(), out=out, layout="ssd", score=score)
    warnings = multibox.evaluate(shapes, out, split="val").cautions
    assert sum("outputs no score below" in text for text in warnings) == (score is None)


def test_ncnn_and_onnx_agree_on_yolo_scores_of_class_groups(tmp_path):
    suppression = Suppression(agnostic=True, class_groups=(0, 1, 0))
    network = build_tiny_network(class_thresholds=CLASS_THRESHOLDS, suppression=suppression)
    onnx_path, ncnn_path = (
        multibox.export(network, out=tmp_path / name, layout="yolo").path
        for name in ("a.onnx", "a.param")
    )
    [scores] = multibox.load(ncnn_path).engine.run(PIXELS[None])[1]
    assert scores.any(0).all()
    assert not (scores[:, 0] * scores[:, 2]).any()
    np.testing.assert_allclose(get_yolo_scores(onnx_path), scores, atol=1e-4)


@pytest.mark.parametrize("option", ["float16", "int8"])
def test_yolo_layout_supports_smaller_weights(option, shapes, tmp_path):
    network, options = build_tiny_network(), {option: shapes if option == "int8" else True}
    path = multibox.export(network, out=tmp_path / "a.onnx", layout="yolo", **options).path
    scores = multibox.load(path, precision="fp32").engine.run(PIXELS[None])[1]
    expected = np.asarray(make_torch_detector(network).engine.run(PIXELS[None])[1])
    assert 0 < abs(scores - expected).mean() < 0.02


@pytest.mark.usefixtures("converted_fixture")
@pytest.mark.parametrize("thread_count", [1, 2])
def test_ssd_layout_has_tensorflow_outputs_in_order(thread_count, tmp_path):
    network = build_tiny_network()
    out = multibox.export(network, out=tmp_path / "a.tflite", layout="ssd", max_detections=10).path
    interpreter = Interpreter(str(out), num_threads=thread_count)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], PIXELS[None])
    interpreter.invoke()
    outputs = [interpreter.get_tensor(item["index"]) for item in interpreter.get_output_details()]
    assert [output.shape for output in outputs] == [(1, 10, 4), (1, 10), (1, 10), (1,)]
    assert {output.dtype for output in outputs} == {np.dtype(np.float32)}

    expected = make_torch_detector(network).predict(PIXELS)[:10]
    assert thread_count in expected.labels  # the class that the SSD operator of LiteRT 2.3 drops
    [boxes], [labels], [scores], [count] = outputs
    x0, y0, x1, y1 = expected.boxes.T
    np.testing.assert_allclose(boxes.T, [y0 / 48, x0 / 64, y1 / 48, x1 / 64], atol=1e-4)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
    assert (labels.tolist(), count) == (expected.labels.tolist(), 10)


@pytest.mark.usefixtures("converted_fixture")
def test_litert_ssd_layout_rejects_soft_nms(tmp_path):
    network = build_tiny_network(suppression=Suppression(soft=True))
    with pytest.raises(multibox.MultiboxError, match="--layout ssd has no soft-NMS"):
        multibox.export(network, out=tmp_path / "a.tflite", layout="ssd")
