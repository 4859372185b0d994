import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array, to_array
from support.exports import CARD, build_tiny_network
from support.inference import save_test_model

import multibox
from multibox.cli.app import main
from multibox.data.loading import load_dataset
from multibox.data.shapes import draw_shapes
from multibox.exporting import int8
from multibox.exporting.onnx import OnnxQuantizer, export_onnx_model, run_onnx
from multibox.images.inputs import generate_test_image
from multibox.inference.engines.openvino_engine import OnnxModel, _read_graph

IMAGES = np.stack([generate_test_image(CARD.size, seed) for seed in range(6)])


@pytest.fixture(scope="module")
def quantizer():
    return OnnxQuantizer(export_onnx_model(build_tiny_network()))


def test_only_convolutions_and_their_pools_are_quantized(quantizer, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    quantized = quantizer.quantize(quantizer.layers, IMAGES)
    assert logging.root.handlers == []
    model = onnx.load_from_string(quantized)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]
    nodes = model.graph.node
    dequantized_names = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    consumer_types = sorted(node.op_type for node in nodes if dequantized_names & set(node.input))
    assert consumer_types == ["Conv"] * 4 + ["MaxPool"]
    expected, actual = (
        run_onnx(content, IMAGES)[1].ravel() for content in (quantizer.model, quantized)
    )
    assert 0.99 < np.corrcoef(expected, actual)[0, 1] < 1


@pytest.mark.parametrize("size", [CARD.size, None])
def test_engine_keeps_the_int8_weights_of_a_dynamic_graph(size):
    network = build_tiny_network(resize_mode="dynamic")
    quantizer = OnnxQuantizer(export_onnx_model(network))
    content = quantizer.quantize(quantizer.layers, IMAGES[:1])
    graph = _read_graph(OnnxModel(Path("a.onnx"), network.card, content), size)
    constants = [node.get_data() for node in graph.get_ops() if node.get_type_name() == "Constant"]
    assert sum(array.dtype == np.int8 and array.size > 100 for array in constants) == 4


def test_int8_does_not_saturate_on_x86_without_vnni(shapes, tmp_path):
    network = build_tiny_network()
    # Worst case: large activations, and weights that all have the maximum magnitude.
    network.backbone.first.bias.data += 8
    network.backbone.second.weight.data.sign_().mul_(0.004)
    path = multibox.export(network, out=tmp_path / "a.onnx", int8=shapes).path
    tensors = map(to_array, onnx.load(path).graph.initializer)
    kernels = [tensor for tensor in tensors if tensor.dtype == np.int8 and tensor.ndim == 4]
    assert 2 * 255 * max(abs(kernel.astype(int)).max() for kernel in kernels) < 2**15

    onnx.save(convert_to_version_1(onnx.load(path)), tmp_path / "version1.onnx")
    np.save(tmp_path / "pixels.npy", IMAGES)
    program = """
import multibox, numpy as np
engines = [multibox.load(name, precision="fp32").engine for name in ("a.onnx", "version1.onnx")]
np.save("scores.npy", [engine.run(np.load("pixels.npy"))[1] for engine in engines])
"""
    avx2_environ = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "MULTIBOX_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=avx2_environ, check=True)
    expected = run_onnx(export_onnx_model(network).SerializeToString(), IMAGES)[1]
    assert abs(np.load(tmp_path / "scores.npy") - expected).max() < 0.01


def convert_to_version_1(model):
    """Convert an INT8 `model` to format version 1: weights in [-127, 127], and no checksum."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in tensors:
            kernel, scale = (tensors[name] for name in node.input[:2])
            kernel.raw_data = (to_array(kernel) * (127 / 64)).round().astype(np.int8).tobytes()
            scale.CopyFrom(from_array(to_array(scale) * np.float32(64 / 127), scale.name))
    card = replace(CARD, notes={"weights": "int8"}).to_metadata()["multibox"]
    onnx.helper.set_model_props(model, {"format_version": "1", "multibox": card})
    return model


def test_most_sensitive_layer_ranks_first():
    network = build_tiny_network()
    # An unused channel has so large a range that the other channels are quantized to zero.
    network.backbone.first.bias.data[0] = 1e4
    network.backbone.second.weight.data[:, 0] = 0
    ranked = int8.rank_layers(OnnxQuantizer(export_onnx_model(network)), IMAGES[:1])
    assert "second" in ranked[0]


def test_layers_stay_in_float_until_map_drop_is_acceptable(quantizer, shapes, monkeypatch):
    data = int8.load_int8_data(load_dataset(shapes), replace(CARD, classes=("Circle", "cat")))
    assert data.evaluated_classes == ["circle"]

    def quantize_with_maps(*maps):
        results = (SimpleNamespace(ap={"circle": value, "other": 0.0}) for value in maps)
        monkeypatch.setattr(int8, "compute_scores", lambda *_: next(results))
        return int8.quantize_model(quantizer, replace(data, calibration_images=IMAGES[:1]))

    monkeypatch.setattr(int8, "FLOAT_FRACTIONS", (0, 0.5))
    model, report = quantize_with_maps(0.8, 0.7, 0.799)
    assert (report.after.map, report.float_layers, report.layers) == (0.799, 2, 4)
    tensors = onnx.load_from_string(model).graph.initializer
    assert (
        sum(
            len(tensor.dims) == 4 and tensor.data_type == onnx.TensorProto.INT8
            for tensor in tensors
        )
        == 2
    )
    with pytest.raises(multibox.MultiboxError, match=r"mAP50 from 0\.800 to 0\.780 at best"):
        quantize_with_maps(0.8, 0.78, 0.7)


def test_int8_applies_class_renames(shapes, tmp_path):
    network = build_tiny_network()
    network.card = replace(CARD, classes=tuple(f"big {name}" for name in CARD.classes))
    with pytest.raises(multibox.MultiboxError, match="--rename"):
        multibox.export(network, out=tmp_path / "a.onnx", int8=shapes)
    multibox.export(network, out=tmp_path / "a.onnx", int8=shapes, rename="circle=big circle")
    assert multibox.info(tmp_path / "a.onnx").card.int8


def test_int8_requires_objects_of_model_classes(shapes):
    dataset = load_dataset(shapes)
    dataset = replace(dataset, classes=(*dataset.classes, "cat"))
    with pytest.raises(multibox.MultiboxError, match="no objects of the model's classes"):
        int8.load_int8_data(dataset, replace(CARD, classes=("cat",)))


@pytest.mark.parametrize(("other_split", "expected"), [("unused", "train"), ("test", "trainval")])
def test_int8_calibrates_on_default_training_split(shapes, other_split, expected):
    dataset = load_dataset(shapes)
    samples = dataset.samples
    splits = {"train": samples[:2], "trainval": samples[:3], other_split: samples[3:]}
    data = int8.load_int8_data(
        replace(dataset, splits=splits), replace(CARD, classes=dataset.classes)
    )
    assert (data.split, len(data.calibration_images)) == (expected, len(splits[expected]))


@pytest.mark.slow
def test_int8_command_reports_map_and_reads_no_test_images(tmp_path, capsys):
    data = draw_shapes(tmp_path / "shapes", count=14)
    for sample in load_dataset(data).split("test"):
        sample.path.write_bytes(sample.path.read_bytes()[:1500])  # only the header stays readable
    model, out = save_test_model(tmp_path / "model.safetensors"), tmp_path / "int8.onnx"
    main(["export", str(model), "--out", str(out), "--int8", str(data), "--nms"])
    output = capsys.readouterr().out
    assert "images of val" in output
    assert output.count("mAP50 0.") == 2
    assert out.stat().st_size < 0.35 * model.stat().st_size
    assert len(multibox.load(out).predict(IMAGES[0], score=0.01)) > 0
