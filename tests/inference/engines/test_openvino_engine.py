import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor, wait
from copy import deepcopy
from dataclasses import replace
from threading import Event
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from support.inference import assert_detections_close, build_test_network, save_test_model

import multibox
from multibox.images.inputs import generate_test_image
from multibox.inference.engines import openvino_engine
from multibox.inference.engines.base import MAX_INPUT_SHAPES
from multibox.inference.engines.compiled_graph import (
    CompiledGraph,
    compile_graph,
    get_cpu_precisions,
    runtime_state,
)
from multibox.inference.engines.openvino_engine import (
    OnnxModel,
    _load_graphs,
    _read_graph,
    vectorize_normalization,
)
from multibox.inference.engines.shape_policy import MIN_STATIC_RUNS, ShapePolicy
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.models.metadata import BUNDLED_MODELS, decode_graph_metadata, read_card, read_metadata
from multibox.models.onnx_graph import save_with_graph
from multibox.models.storage import read_network, save_network
from multibox.utils.dependencies import import_openvino

IMAGES = [generate_test_image((200 + 10 * seed, 150), seed) for seed in range(6)]
BATCH = np.stack([generate_test_image((128, 96), seed) for seed in range(3)])


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return save_test_model(tmp_path_factory.mktemp("run") / "model.safetensors")


@pytest.fixture(scope="module")
def reference_detector():
    return multibox.Detector(TorchEngine(build_test_network(), "cpu"))


def test_fp32_matches_pytorch(model_path, reference_detector):
    detector = multibox.load(model_path.parent, device="cpu", precision="fp32")
    options = {"score": 0.01, "max_detections": 10}
    for detections, image in zip(detector.predict(IMAGES, **options), IMAGES, strict=True):
        assert len(detections) == 10
        assert_detections_close(detections, reference_detector.predict(image, **options))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_dynamic_input_matches_pytorch_at_each_shape_and_after_a_fork(tmp_path):
    network = deepcopy(build_test_network())
    network.card = replace(network.card, resize_mode="dynamic")
    save_with_graph(network, tmp_path / "model.safetensors")
    engine = multibox.load(tmp_path, device="cpu", precision="fp32").engine
    reference = TorchEngine(network, "cpu")
    batches = [generate_test_image(size)[None] for size in [(64, 160), (224, 96)]]
    expected = [reference.run(batch) for batch in batches]

    def assert_matches(index):
        boxes, scores = engine.run(batches[index])
        np.testing.assert_allclose(boxes, expected[index][0], rtol=1e-3, atol=0.05)
        np.testing.assert_allclose(scores, expected[index][1], atol=1e-4)

    assert_matches(0)
    if hasattr(os, "fork"):  # the child is the first to compile the dynamic graph
        child = multiprocessing.get_context("fork").Process(target=assert_matches, args=[1])
        child.daemon = True
        child.start()
        child.join(timeout=120)
        assert child.exitcode == 0
    assert_matches(1)


def test_shapes_share_a_dynamic_graph_with_the_results_of_static_graphs(monkeypatch):
    compiled_sizes = []

    def record_load(model, precision, cache_key, size):
        compiled_sizes.append(size)
        return _load_graphs(model, precision, cache_key, size)

    monkeypatch.setattr(openvino_engine, "_load_graphs", record_load)
    engine = multibox.load("pico", device="cpu", precision="fp32").engine
    engine.run(BATCH)
    batches = [generate_test_image(size)[None] for size in [(64, 96), (160, 64), (64, 96)]]
    dynamic_outputs = [engine.run(batch) for batch in batches]
    assert compiled_sizes == [(128, 96), None]

    _, mixed_scores = engine.run_sparse([batch[0] for batch in batches], threshold=-1)
    for padded_scores, (_, [expected_scores]) in zip(mixed_scores, dynamic_outputs, strict=True):
        np.testing.assert_array_equal(padded_scores[: len(expected_scores)], expected_scores)

    boxes, scores = engine.run(batches[0].repeat(MIN_STATIC_RUNS, 0))
    assert compiled_sizes == [(128, 96), None, (64, 96)]
    for dynamic_boxes, dynamic_scores in dynamic_outputs[::2]:
        np.testing.assert_allclose(dynamic_boxes[0], boxes[0], atol=1e-2)
        np.testing.assert_allclose(dynamic_scores[0], scores[0], atol=1e-5)


def test_quantized_model_has_a_static_graph_for_each_shape(monkeypatch):
    load_graphs, path = Mock(), BUNDLED_MODELS["pico"]
    monkeypatch.setattr(openvino_engine, "_load_graphs", load_graphs)
    graph = onnx.parser.parse_graph(
        "g (uint8[1] x, float scale) => (float[1] y) { y = DequantizeLinear(x, scale) }"
    )
    model = OnnxModel(path, read_card(path), onnx.helper.make_model(graph).SerializeToString())
    engine, sizes = openvino_engine.OpenVinoEngine(model), [(64, 96), (96, 64)]
    for size in sizes:
        engine._select_graph(size)
    assert [call.args[-1] for call in load_graphs.call_args_list] == sizes


def test_a_shape_that_is_rare_among_many_runs_stays_dynamic():
    policy = ShapePolicy()
    assert policy.select_graph_size((64, 64), run_count=100_000) == (64, 64)
    assert policy.select_graph_size((96, 64), run_count=1000) is None
    assert policy.select_graph_size((96, 64), run_count=4000) == (96, 64)
    policy.select_graph_size((64, 64), run_count=1_000_000)
    assert policy.select_graph_size((96, 64)) == (96, 64)


def test_a_short_job_with_many_shapes_compiles_only_the_first():
    policy, sizes = ShapePolicy(), [(32 * index, 64) for index in range(2, 8)]
    assert {policy.select_graph_size(size) for size in sizes * 50} == {sizes[0], None}


def test_static_shapes_and_the_dynamic_graph_fit_in_the_cache():
    policy = ShapePolicy()
    sizes = {policy.select_graph_size((32 * index, 64), 2**index) for index in range(8, 40)}
    assert None in sizes
    assert len(sizes) == MAX_INPUT_SHAPES


@pytest.mark.parametrize("threshold_quantile", [0, 0.99, 1])
def test_sparse_outputs_are_the_dense_rows_above_the_threshold(model_path, threshold_quantile):
    engine = multibox.load(model_path, device="cpu", precision="fp32").engine
    boxes, scores = engine.run(BATCH)
    threshold = float(np.quantile(scores, threshold_quantile))
    sparse_boxes, sparse_scores = engine.run_sparse(list(BATCH), threshold)
    for index, mask in enumerate((scores > threshold).any(-1)):
        row_count = mask.sum()
        np.testing.assert_array_equal(sparse_boxes[index, :row_count], boxes[index, mask])
        np.testing.assert_array_equal(sparse_scores[index, :row_count], scores[index, mask])
        assert not sparse_scores[index, row_count:].any()


@pytest.mark.parametrize("engine", ["openvino", "pytorch"])
def test_boxes_are_decoded_in_float32_under_bf16(model_path, tmp_path, engine):
    """With zero offsets the boxes equal the priors, which bf16 would round by 0.25 pixels."""
    network = read_network(model_path)
    for layer in network.head.get_box_layers():
        layer.weight.data *= 1e-6
        layer.bias.data.zero_()
    expected, expected_scores = TorchEngine(network, "cpu").run(BATCH)
    if engine == "pytorch":
        boxes, scores = TorchEngine(network, "cpu", "bf16").run(BATCH)
    elif "bf16" in get_cpu_precisions():
        save_network(network, tmp_path / "model.safetensors")
        boxes, scores = multibox.load(tmp_path, device="cpu").engine.run(BATCH)
    else:
        pytest.skip("this CPU does not support bf16")
    np.testing.assert_allclose(boxes, expected, atol=1e-3)
    assert 1e-6 < np.abs(np.asarray(scores) - expected_scores.numpy()).mean() < 0.02


def test_vectorized_normalization_matches_and_transposes_last():
    openvino = import_openvino()
    ops, pixels = openvino.opset13, generate_test_image((20, 12))[None]
    mean, std = np.float32([120, 110, 100]), np.float32([58, 57, 56])
    parameter = ops.parameter(pixels.shape, np.uint8)
    nchw = ops.transpose(ops.convert(parameter, "f32"), [0, 3, 1, 2])
    images = ops.divide(ops.subtract(nchw, mean[:, None, None]), std[:, None, None])
    graph = openvino.Model([images], [parameter])
    vectorize_normalization(graph)
    assert graph.get_result().input_value(0).get_node().get_type_name() == "Transpose"
    output = openvino.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(pixels)[0]
    np.testing.assert_allclose(output, ((pixels - mean) / std).transpose(0, 3, 1, 2), atol=1e-5)


def test_normalization_of_a_dynamic_graph_is_vectorized():
    path = BUNDLED_MODELS["pico"]
    model = OnnxModel(
        path, read_card(path), decode_graph_metadata(read_metadata(path)), path.read_bytes()
    )
    vectorize_normalization(graph := _read_graph(model, (96, 64)))
    stem = next(op for op in graph.get_ordered_ops() if op.get_type_name() == "Convolution")
    assert stem.input_value(0).get_node().get_type_name() == "Transpose"


def test_detector_is_thread_safe(model_path):
    detector = multibox.load(model_path)
    expected = [detector.predict(image, score=0.01) for image in IMAGES]
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda image: detector.predict(image, score=0.01), IMAGES * 8)
    for detections, expected_detections in zip(results, expected * 8, strict=True):
        assert_detections_close(detections, expected_detections)


@pytest.mark.parametrize(("max_replicated_bytes", "max_model_count"), [(2**20, 2), (0, 1)])
def test_concurrent_callers_load_at_most_one_model_per_stream(
    max_replicated_bytes, max_model_count
):
    openvino = import_openvino()
    parameter = openvino.opset13.parameter([1, 256, 256], np.float32)
    model = openvino.Model([openvino.opset13.negative(parameter)], [parameter])
    graph = CompiledGraph(compile_graph(model, "fp32"), "fp32", 2, max_replicated_bytes)
    batches = [np.full((1, 256, 256), value, np.float32) for value in range(40)]
    with ThreadPoolExecutor(8) as pool:
        results = [output.mean() for [output] in pool.map(graph, batches)]
    assert results == [-value for value in range(40)]
    assert len(graph._models) <= max_model_count


def test_calls_are_serialized_until_the_first_returns(model_path, monkeypatch):
    """Concurrent first calls can deadlock in OpenVINO's bindings, too rarely to reproduce."""
    engine = multibox.load(model_path, device="cpu").engine
    engine.run(BATCH)
    monkeypatch.setattr(runtime_state, "initialized", Event())
    with ThreadPoolExecutor(1) as pool:
        with runtime_state.init_lock:
            first_call = pool.submit(engine.run, BATCH)
            assert not wait([first_call], timeout=0.3).done
        first_call.result(timeout=20)
        with runtime_state.init_lock:
            pool.submit(engine.run, BATCH).result(timeout=20)


@pytest.mark.parametrize("has_graph", [True, False])
def test_changed_weights_invalidate_the_cache(tmp_path, has_graph):
    """The two files differ only in their weights: path, size, card and mtime are the same."""
    path, network = tmp_path / "model.safetensors", deepcopy(build_test_network())
    for _ in range(2):
        (save_with_graph if has_graph else save_network)(network, path, overwrite=True)
        os.utime(path, (0, 0))
        _, scores = multibox.load(path, device="cpu", precision="fp32").engine.run(BATCH[:1])
        _, expected = TorchEngine(network, "cpu").run(BATCH[:1])
        np.testing.assert_allclose(scores, expected, atol=1e-4)
        for layer in network.head.get_class_layers():
            layer.bias.data.view(-1, 4)[:, 0] -= 2  # lower the background logit
