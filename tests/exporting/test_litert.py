"""LiteRT export. The converter needs a separate environment: run `make test-litert`."""

import os
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.exports import (
    CARD,
    CLASS_THRESHOLDS,
    IMAGE,
    assert_example_matches_predict,
    assert_export_keeps_input_shapes,
    build_dynamic_network,
    build_tiny_network,
    make_torch_detector,
)
from support.inference import assert_detections_close, build_test_network
from torch import nn

import multibox
from multibox.exporting import litert
from multibox.images.inputs import generate_test_image

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not find_spec("litert_torch"), reason="needs LiteRT's converter: run `make test-litert`"
    ),
]


def test_export_stores_card_without_side_effects(tmp_path, monkeypatch, capsys):
    environment, recorded_events = dict(os.environ), []
    network_events = ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request")
    sys.addaudithook(lambda event, _: event in network_events and recorded_events.append(event))
    path = multibox.export(build_tiny_network(), out=tmp_path / "a.tflite").path
    assert (dict(os.environ), recorded_events, capsys.readouterr().out) == (environment, [], "")
    assert multibox.load(path).card == CARD
    assert_example_matches_predict("plain_litert.py", path, tmp_path, monkeypatch)


def test_nano_export_matches_pytorch(tmp_path):
    path = multibox.export(build_test_network(), out=tmp_path / "nano.tflite").path
    options = {"score": 0, "max_detections": 10}
    expected = make_torch_detector(build_test_network()).predict(IMAGE, **options)
    assert_detections_close(multibox.load(path).predict(IMAGE, **options), expected)


def test_export_keeps_input_shapes_and_defaults_to_the_model_size(shapes, tmp_path, monkeypatch):
    network = build_dynamic_network()
    path = multibox.export(network, out=tmp_path / "a.tflite").path
    assert_export_keeps_input_shapes(network, path)
    assert_example_matches_predict("plain_litert.py", path, tmp_path, monkeypatch)
    interpreter = Interpreter(str(path))
    tensors = interpreter.get_input_details() + interpreter.get_output_details()
    expected_shapes = [(1, 96, 128, 3), (1, 384, 3), (1, 384, 4)]
    assert sorted(tuple(tensor["shape"]) for tensor in tensors) == expected_shapes

    int8_path = multibox.export(network, out=tmp_path / "b.tflite", int8=shapes).path
    pixels = generate_test_image((64, 160))[None]
    scores, expected = (multibox.load(file).engine.run(pixels)[1] for file in (int8_path, path))
    assert 0 < abs(scores - expected).mean() < 0.02


def test_int8_is_smaller_and_decodes_boxes_in_float(shapes, tmp_path):
    network = build_tiny_network()
    exported = multibox.export(network, out=tmp_path / "a.tflite", int8=shapes)
    assert exported.int8.layers >= 5  # four convolutions and the pool, plus any padding
    assert exported.path.stat().st_size < 2.5 * sum(
        tensor.numel() for tensor in network.parameters()
    )
    detector, pixels = multibox.load(exported.path), IMAGE[None, :48, :64].copy()
    assert detector.card == replace(CARD, int8=True)
    (boxes, scores), expected = (
        detector.engine.run(pixels),
        make_torch_detector(network).engine.run(pixels),
    )
    assert len(np.unique(boxes)) > 256
    assert 0 < abs(scores - np.asarray(expected[1])).mean() < 0.02


@pytest.mark.parametrize("layout", ["yolo", "ssd"])
def test_layout_gives_the_detections_of_a_calibrated_model(layout, shapes, tmp_path):
    network = build_tiny_network(class_thresholds=CLASS_THRESHOLDS)
    path = multibox.export(network, out=tmp_path / "a.tflite", layout=layout).path
    expected = make_torch_detector(network).predict(IMAGE)
    assert_detections_close(multibox.load(path).predict(IMAGE), expected)
    int8_path = multibox.export(network, out=tmp_path / "b.tflite", layout=layout, int8=shapes).path
    assert len(multibox.load(int8_path).predict(IMAGE)) == pytest.approx(len(expected), rel=0.2)


def test_unsupported_network_is_reported(tmp_path):
    class DataDependentBranch(nn.Module):
        def forward(self, features):
            return features if features[0].sum() > 0 else [-features[0]]

    network = build_tiny_network()
    network.neck = DataDependentBranch()
    with pytest.raises(multibox.MultiboxError, match="LiteRT does not support this tiny"):
        multibox.export(network, out=tmp_path / "a.tflite")
    assert not any(tmp_path.iterdir())


def test_incorrect_conversion_is_not_written(tmp_path, monkeypatch):
    convert, altered_network = litert._convert_network, build_tiny_network()
    altered_network.backbone.first.weight.data[0] = 0
    monkeypatch.setattr(litert, "_convert_network", lambda _: convert(altered_network))
    with pytest.raises(multibox.MultiboxError, match="differs from the source model"):
        multibox.export(build_tiny_network(), out=tmp_path / "a.tflite")
    assert not any(tmp_path.iterdir())
