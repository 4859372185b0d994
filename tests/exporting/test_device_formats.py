"""Behavior common to LiteRT and NCNN exports. The LiteRT model is a committed fixture."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from support.exports import (
    CARD,
    IMAGE,
    TINY_TFLITE,
    assert_example_matches_predict,
    build_tiny_network,
    make_torch_detector,
)
from support.inference import assert_detections_close

import multibox
from multibox.exporting.sidecar import encode_sidecars
from multibox.models.metadata import read_card


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    multibox.export(build_tiny_network(), out=directory / "tiny.param")
    shutil.copy(TINY_TFLITE, directory)
    for path, content in encode_sidecars(directory / "tiny.tflite", CARD, "LiteRT").items():
        path.write_bytes(content)
    return directory


@pytest.fixture(params=["tiny.tflite", "tiny.param"])
def model(request, export_directory):
    return export_directory / request.param


@pytest.fixture(scope="module")
def expected():
    detections = make_torch_detector(build_tiny_network()).predict(IMAGE, score=0.5)
    assert len(detections) > 5
    return detections


def test_export_preserves_card_and_detections(model, expected):
    detector = multibox.load(model)
    assert detector.card == read_card(model) == CARD
    with ThreadPoolExecutor(3) as pool:
        threaded_results = list(pool.map(lambda _: detector.predict(IMAGE, score=0.5), range(6)))
    for detections in [*threaded_results, *detector.predict([IMAGE] * 9, score=0.5)]:
        assert_detections_close(detections, expected)


def test_runtime_example_matches_predict(model, tmp_path, monkeypatch):
    example = {".tflite": "plain_litert.py", ".param": "plain_ncnn.py"}[model.suffix]
    assert_example_matches_predict(example, model, tmp_path, monkeypatch)


def test_prediction_needs_no_pytorch_or_network_access(export_directory, expected, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "photo.png")
    program = """
import os, sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and os._exit(99))
sys.modules.update(torch=None, onnx=None, onnxruntime=None, pnnx=None, litert_torch=None)
import multibox
print(*(len(multibox.load(model).predict("photo.png", score=0.5)) for model in sys.argv[1:]))
"""
    command = [
        sys.executable,
        "-c",
        program,
        export_directory / "tiny.tflite",
        export_directory / "tiny.param",
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, timeout=100)
    assert process.stdout.split() == [b"%d" % len(expected)] * 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_used_detector_survives_pickling_and_forking(model, expected):
    detector = multibox.load(model)
    detector.predict(IMAGE)
    assert_detections_close(
        pickle.loads(pickle.dumps(detector)).predict(IMAGE, score=0.5), expected
    )
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_detections_close(detector.predict(IMAGE, score=0.5), expected),
        daemon=True,
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_corrupt_and_truncated_files_are_rejected(model, export_directory, tmp_path):
    copy = shutil.copytree(export_directory, tmp_path / "copy") / model.name
    weights = copy.with_suffix(".bin") if copy.suffix == ".param" else copy
    content = weights.read_bytes()
    weights.write_bytes(content[:20_000] + bytes(500) + content[20_500:])
    with pytest.raises(multibox.MultiboxError, match="checksum mismatch"):
        multibox.load(copy)
    copy.write_bytes(copy.read_bytes()[:1000])
    with pytest.raises(multibox.MultiboxError, match=r"not written by .* or truncated"):
        multibox.load(copy)


def test_unsupported_options_and_missing_extras_are_reported(model, tmp_path, monkeypatch):
    with pytest.raises(multibox.MultiboxError, match="runs on the CPU"):
        multibox.load(model, device="cuda")
    with pytest.raises(multibox.MultiboxError, match="cannot run in bf16"):
        multibox.load(model, precision="bf16")
    for module in ("ai_edge_litert", "litert_torch", "ncnn", "pnnx"):
        monkeypatch.setitem(sys.modules, module, None)
    extra = {".tflite": "litert", ".param": "ncnn"}[model.suffix]
    with pytest.raises(multibox.MultiboxError, match=rf"\.\[{extra}\]"):
        multibox.load(model)
    with pytest.raises(multibox.MultiboxError, match=rf"\.\[{extra}-export\]"):
        multibox.export(out=tmp_path / model.name)
