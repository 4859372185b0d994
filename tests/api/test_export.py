import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support.exports import CARD, EXAMPLES, build_tiny_network, make_torch_detector
from support.inference import assert_detections_close, build_test_network, save_test_model

import multibox
from multibox.cli.app import main
from multibox.data.loading import load_dataset
from multibox.data.reading import Reading
from multibox.data.shapes import draw_shapes
from multibox.evaluation.predictions import predict_samples
from multibox.exporting.onnx import export_onnx_model, run_onnx
from multibox.exporting.resizing import resize_network
from multibox.exporting.verification import verify_float16
from multibox.images.inputs import generate_test_image
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.models.config import Score
from multibox.models.metadata import read_card
from multibox.models.training_hashes import TrainingImageHashes

IMAGE = generate_test_image((200, 150), 11)
BATCH = np.stack([generate_test_image((128, 96), seed) for seed in range(20, 25)])


def run_graph(graph, pixels):
    return run_onnx(graph.SerializeToString(), pixels)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_test_model(tmp_path_factory.mktemp("run") / "model.safetensors")


@pytest.fixture(scope="module")
def graph():
    return export_onnx_model(build_test_network())


@pytest.fixture(scope="module")
def nms_file(model):
    main(["export", str(model), "--out", str(path := model.with_suffix(".onnx")), "--nms"])
    return path


def test_graph_has_dynamic_batch_and_standard_operators(graph):
    assert [(opset.domain, opset.version) for opset in graph.opset_import] == [("", 17)]
    expected = TorchEngine(build_test_network(), "cpu").run(BATCH)
    for output, expected_output in zip(run_graph(graph, BATCH), expected, strict=True):
        np.testing.assert_allclose(output, expected_output, atol=1e-3, rtol=1e-3)


def test_nms_export_accepts_prediction_options(nms_file):
    detector = multibox.load(nms_file, precision="fp32")
    source = multibox.Detector(TorchEngine(build_test_network(), "cpu"))
    assert detector.card.nms_in_graph
    options = {"score": 0.01, "iou": 0.8, "max_detections": 10}
    assert_detections_close(detector.predict(IMAGE, **options), source.predict(IMAGE, **options))


def test_nms_export_outputs_only_the_detections_of_predict(nms_file):
    *_, counts = run_onnx(nms_file.read_bytes(), BATCH)
    results = make_torch_detector(build_test_network()).predict(list(BATCH))
    assert counts.tolist() == [len(detections) for detections in results]
    assert 0 < counts.max() < build_test_network().card.suppression.max_detections


@pytest.mark.slow
def test_float16_weights_halve_file_size(model, nms_file, tmp_path):
    float16_file = multibox.export(model, out=tmp_path / "a.onnx", float16=True).path
    assert float16_file.stat().st_size < 0.55 * nms_file.stat().st_size
    float32_engine, float16_engine = (
        multibox.load(path, precision="fp32").engine for path in (nms_file, float16_file)
    )
    np.testing.assert_allclose(
        float16_engine.run(BATCH)[1], float32_engine.run(BATCH)[1], atol=0.01
    )


def test_float16_verification_ignores_only_background_boxes():
    boxes, scores = np.tile([0.0, 0, 50, 50], (1, 10, 1)), np.zeros((1, 10, 2))
    verify_float16("ONNX", (boxes + 20, scores), (boxes, scores))
    scores[0, 3, 1] = 0.5
    with pytest.raises(multibox.MultiboxError, match=r"10\.0% of priors"):
        verify_float16("ONNX", (boxes + 20, scores), (boxes, scores))


def test_output_mismatch_raises_and_writes_no_file(model, graph, tmp_path, monkeypatch):
    altered_graph = onnx.load_from_string(graph.SerializeToString())
    kernel = next(tensor for tensor in altered_graph.graph.initializer if len(tensor.dims) == 4)
    kernel.raw_data = bytes(len(kernel.raw_data))
    monkeypatch.setattr("multibox.exporting.onnx.export_onnx_model", lambda _: altered_graph)
    with pytest.raises(multibox.MultiboxError, match="differs from the source model"):
        multibox.export(model, out=tmp_path / "a.onnx")
    assert not any(tmp_path.iterdir())


def test_predict_and_eval_use_in_graph_score_threshold(shapes, tmp_path, caplog):
    network = build_tiny_network(default_score=0.3, score=Score("voc", 0.9, "val", 10))
    path = multibox.export(network, out=tmp_path / "a.onnx", nms=True, score=0.45).path
    image = generate_test_image(network.card.size, 3)
    _, scores, _, counts = run_onnx(path.read_bytes(), image[None])
    assert 0 < counts[0] < len(make_torch_detector(network).predict(image, score=0.3))

    detector = multibox.load(path, precision="fp32")
    np.testing.assert_allclose(detector.predict(image).scores, scores[0, : counts[0]], atol=1e-4)
    results = predict_samples(detector, load_dataset(shapes).split("val"))
    assert np.concatenate([detections.scores for detections in results]).min() > 0.45
    assert detector.card.score is None
    assert "nothing below" not in caplog.text
    assert len(detector.predict(image, score=0.3)) > counts[0]
    assert "nothing below 0.45" in caplog.text


@pytest.mark.parametrize("option", ["nms", "float16", "int8"])
def test_export_preserves_license_and_hashes_and_has_checksum(option, shapes, tmp_path):
    options = {option: shapes if option == "int8" else True}
    path = multibox.export(build_tiny_network(), out=tmp_path / "a.onnx", **options).path
    card = read_card(path)
    assert (card.terms, card.seen) == (CARD.terms, CARD.seen)
    content = path.read_bytes()
    path.write_bytes(content[:15_000] + bytes(100) + content[15_100:])
    with pytest.raises(multibox.MultiboxError, match="checksum"):
        multibox.load(path)


def test_export_of_version_1_run_has_training_hashes(tmp_path):
    release = Path(__file__).parents[1] / "releases" / "version1"
    path = multibox.export(release / "run", out=tmp_path / "a.onnx").path
    samples = load_dataset(release / "data").samples
    in_training_set = TrainingImageHashes.from_card(read_card(path)).contains_each(samples)
    assert 0 < sum(in_training_set) < len(in_training_set)


def test_export_does_not_modify_network(tmp_path):
    network = build_tiny_network().double().train()
    multibox.export(network, out=tmp_path / "a.onnx")
    assert network.training
    assert network.priors.element_size() == 8


def test_file_created_during_export_is_not_overwritten(tmp_path, monkeypatch):
    out = tmp_path / "a.onnx"
    monkeypatch.setattr(onnx.checker, "check_model", lambda _: out.write_text("user content"))
    with pytest.raises(multibox.MultiboxError, match="already exists"):
        multibox.export(build_tiny_network(), out=out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.tflite", {"nms": True}, "--nms supports ONNX, not LiteRT. Use --layout ssd"),
        ("a.param", {"layout": "ssd"}, "--layout ssd supports ONNX and LiteRT, not NCNN"),
        ("a.onnx", {"layout": "yolov8"}, "Did you mean 'yolo'"),
        ("a.onnx", {"layout": "yolo", "nms": True}, "--layout yolo excludes --nms"),
        ("a.onnx", {"max_detections": 5}, "--max-detections requires --nms"),
        ("a.onnx", {"size": "wide"}, "--size is from 32"),
        ("y.onnx", {"reading": Reading(format="tflite")}, r"conflicts .* use --out \S*y\.tflite"),
        ("a.onnx", {"reading": Reading(format="yolo")}, "Did you mean --layout yolo"),
        ("a.onnx", {"reading": Reading(format="engine")}, "extension of --out selects"),
        ("a.onnx", {"reading": Reading(voc_base=0)}, "--voc-base applies to the dataset of --int8"),
        ("a.onnx", {"rename": ["a=b"]}, "--rename applies to the dataset of --int8"),
        ("a.tflite", {"float16": True}, "--float16 supports ONNX and NCNN"),
        ("a.param", {"int8": "data"}, "--int8 supports ONNX and LiteRT, not NCNN"),
        ("a.onnx", {"score": 0.5}, "--score requires --nms"),
        ("a.onnx", {"score": 30, "nms": True}, "--score must be from 0 to 1"),
    ],
)
def test_invalid_options_are_rejected(name, options, message, tmp_path):
    with pytest.raises(multibox.MultiboxError, match=message):
        multibox.export(out=tmp_path / name, **options)
    assert not any(tmp_path.iterdir())


def test_format_that_agrees_with_the_extension_is_accepted(tmp_path):
    reading = Reading(format="ONNX")
    assert multibox.export(build_tiny_network(), out=tmp_path / "a.onnx", reading=reading).files


def test_size_changes_the_input_but_not_the_prior_sizes():
    network = build_test_network()
    resized = resize_network(network, (128, 160))
    assert resized.card.size == (128, 160)
    assert len(resized.priors) > len(network.priors)
    assert resized.priors[0].equal(network.priors[0])
    for name, tensor in network.state_dict().items():
        assert resized.state_dict()[name].equal(tensor)
    with pytest.raises(multibox.MultiboxError, match="ssd300 has a fixed input size, 64 x 48"):
        resize_network(build_tiny_network(arch="ssd300"), (128, 160))


def test_invalid_paths_and_third_party_models_are_rejected(model, nms_file, graph, tmp_path):
    for source, out, message in [
        (model, nms_file, "already exists"),
        (model, tmp_path / "a.pt", "must end in .onnx"),
        (nms_file, tmp_path / "a.onnx", "already ONNX"),
    ]:
        with pytest.raises(multibox.MultiboxError, match=message):
            multibox.export(source, out=out)
    third_party = onnx.helper.make_model(
        graph.graph, opset_imports=graph.opset_import, ir_version=8
    )
    onnx.save(third_party, tmp_path / "third_party.onnx")
    with pytest.raises(multibox.MultiboxError, match="not written by `multibox export`"):
        multibox.load(tmp_path / "third_party.onnx")


def test_documented_onnxruntime_snippet_matches_predict(nms_file, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    [snippet] = [
        block
        for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        if "onnxruntime" in block
    ]
    assert len([line for line in snippet.splitlines() if line]) <= 10
    monkeypatch.chdir(nms_file.parent)
    monkeypatch.syspath_prepend(EXAMPLES)
    Image.fromarray(IMAGE).save("photo.jpg")
    printed_rows = []
    exec(snippet, {"print": lambda *values: printed_rows.append(values)})
    expected = multibox.load(nms_file, precision="fp32").predict("photo.jpg")
    names, scores, boxes = zip(*printed_rows, strict=True)
    assert sorted(names) == sorted(expected.names)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(np.minimum(boxes, expected.size * 2), expected.boxes, atol=0.01)


@pytest.mark.slow
def test_export_makes_no_network_access_or_telemetry_files(model, tmp_path):
    (home := tmp_path / "home").mkdir()
    (temp_directory := tmp_path / "temp").mkdir()
    draw_shapes(tmp_path / "data", count=8)
    program = f"""
import gc, os, sys
gc.disable()  # each collection scans the objects of PyTorch
def exit_on_network_access(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        os._exit(99)
sys.addaudithook(exit_on_network_access)
import multibox
multibox.export({str(model)!r}, out="a.onnx")
multibox.predict("data", model="a.onnx")
multibox.evaluate("data", model="a.onnx")
assert "openvino_telemetry" not in sys.modules
"""
    inherited_names = os.environ.keys() & {"OMP_NUM_THREADS", "PATH", "PYTHONPATH", "SYSTEMROOT"}
    base_environ = {name: os.environ[name] for name in inherited_names}
    directories = {"HOME": home, "TMPDIR": temp_directory, "MULTIBOX_CACHE": tmp_path / "cache"}
    command = [sys.executable, "-c", program]
    subprocess.run(command, cwd=tmp_path, env=base_environ | directories, check=True, timeout=100)
    for directory in (home, temp_directory):
        assert [path for path in directory.rglob("*") if path.is_file()] == []
