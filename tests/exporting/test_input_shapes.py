"""Exports of a model with a dynamic input. LiteRT's are in `test_litert.py`."""

from dataclasses import replace

import numpy as np
import pytest
from support.exports import (
    CARD,
    assert_example_matches_predict,
    assert_export_keeps_input_shapes,
    build_dynamic_network,
    make_torch_detector,
)

import multibox
from multibox.exporting import planar
from multibox.exporting.onnx import run_onnx
from multibox.exporting.resizing import choose_fixed_size
from multibox.images.inputs import generate_test_image
from multibox.inference.postprocess import override_nms_config, postprocess_batch
from multibox.models.config import Suppression, TrainingScale

ONE_SIZE = TrainingScale((640, 480), (640, 480), (640, 480))
MIXED_SIZES = TrainingScale((900, 670), (250, 200), (4500, 3000))


def test_ncnn_export_keeps_input_shapes(tmp_path, monkeypatch):
    network = build_dynamic_network()
    path = multibox.export(network, out=tmp_path / "a.param").path
    assert_export_keeps_input_shapes(network, path)
    assert_example_matches_predict("plain_ncnn.py", path, tmp_path, monkeypatch)


def test_onnx_export_keeps_input_shapes_with_nms(tmp_path):
    network = build_dynamic_network(suppression=Suppression(agnostic=True, class_groups=(0, 1, 0)))
    path = multibox.export(network, out=tmp_path / "a.onnx", nms=True).path
    assert_export_keeps_input_shapes(network, path)
    card, engine = multibox.load(path).card, make_torch_detector(network).engine
    for size in [(64, 64), (640, 64)]:  # fewer priors than `top_k`; longer than the group offsets
        pixels = generate_test_image(size)[None]
        [boxes], _, [labels], [count] = run_onnx(path.read_bytes(), pixels)
        [expected] = postprocess_batch(
            *engine.run(pixels), [size], card, override_nms_config(card), [size]
        )
        boxes, labels = boxes[:count], labels[:count]
        is_in_image = (boxes[:, :2] < size).all(1)
        assert labels[is_in_image].tolist() == expected.labels.tolist()
        np.testing.assert_allclose(boxes[is_in_image], expected.boxes, atol=0.01)


def test_size_option_fixes_the_input(tmp_path):
    path = multibox.export(build_dynamic_network(), out=tmp_path / "a.onnx", size="128x96").path
    assert multibox.load(path).card.resize_mode == "letterbox"
    with pytest.raises(Exception, match="invalid dimensions"):
        run_onnx(path.read_bytes(), generate_test_image((96, 128))[None])


def test_graph_that_cannot_be_resized_gets_a_fixed_input(tmp_path, monkeypatch, caplog):
    network = build_dynamic_network(size=(96, 96), training_scale=ONE_SIZE)
    derive_priors = planar._derive_priors
    monkeypatch.setattr(planar, "_derive_priors", lambda *args: derive_priors(*args) + 1)
    path = multibox.export(network, out=tmp_path / "a.param").path
    assert multibox.load(path).card.resize_mode == "letterbox"
    assert "fixed input of 96 x 96" in caplog.text


@pytest.mark.parametrize(
    ("size", "training_scale", "expected"),
    [
        ((320, 320), None, (384, 384)),
        ((384, 288), MIXED_SIZES, (416, 416)),
        ((448, 256), MIXED_SIZES, (448, 448)),
        ((320, 256), ONE_SIZE, (320, 256)),
        ((640, 160), MIXED_SIZES, (640, 160)),
        ((640, 384), replace(MIXED_SIZES, object_sides={"circle": 0.02}), (640, 384)),
    ],
)
def test_fixed_size_keeps_the_scale_of_objects(size, training_scale, expected):
    card = replace(CARD, size=size, resize_mode="dynamic", training_scale=training_scale)
    assert choose_fixed_size(card) == expected
    assert choose_fixed_size(replace(card, resize_mode="stretch")) == size
