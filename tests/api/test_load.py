import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support.inference import assert_detections_close, build_test_network, save_test_model

import multibox
from multibox.images.inputs import generate_test_image
from multibox.inference.engines.torch_engine import TorchEngine

IMAGES = [generate_test_image((200 + 10 * seed, 150), seed) for seed in range(6)]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return save_test_model(tmp_path_factory.mktemp("run") / "model.safetensors")


@pytest.fixture(scope="module")
def reference_detector():
    return multibox.Detector(TorchEngine(build_test_network(), "cpu"))


def run_without_pytorch(program, directory):
    preamble = "import sys; sys.modules.update(torch=None, onnx=None, onnxruntime=None)\n"
    command = [sys.executable, "-c", preamble + program]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_saved_model_predicts_without_pytorch(reference_detector, tmp_path):
    multibox.save(build_test_network(), tmp_path / "model.safetensors")
    Image.fromarray(IMAGES[0]).save(tmp_path / "a.png")
    program = """
import os, multibox
os.environ["MULTIBOX_CACHE"] = "empty"
print(*multibox.load(".", precision="fp32").predict("a.png", score=0.01).scores[:5])
"""
    scores = np.float32(run_without_pytorch(program, tmp_path).split())
    expected = reference_detector.predict(IMAGES[0], score=0.01).scores[:5]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_model_without_a_graph_needs_pytorch_only_once(model_path):
    multibox.load(model_path, device="cpu")
    program = "import multibox; print(*multibox.load('.').classes)"
    assert run_without_pytorch(program, model_path.parent) == "circle square triangle\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_detector_works_after_a_fork(tmp_path):
    program = """
import multiprocessing, os, signal, multibox
from multibox.images.inputs import generate_test_image

def get_top_score(count):
    results = detector.predict([generate_test_image((90, 60))] * count, score=0)
    return round(float(results[-1].scores[0]), 3)

for _ in range(2):  # the first detector leaves idle threads that OpenVINO would reuse
    detector = multibox.load(device="cpu")
    expected = [get_top_score(1), get_top_score(9)]
signal.alarm(40)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(get_top_score, [1, 9]) == expected
    [detections] = pool.map(detector.predict, [generate_test_image((90, 60))])
    assert detections.size == (90, 60)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
else:
    signal.alarm(20)
    assert get_top_score(1) == expected[0]  # the child must also exit without hanging
"""
    run_without_pytorch(program, tmp_path)


def test_pickled_detector_needs_neither_file_nor_cache(reference_detector, tmp_path, monkeypatch):
    path = multibox.save(build_test_network(), tmp_path / "model.safetensors")
    for detector in (multibox.load(path, device="cpu"), reference_detector):
        expected = detector.predict(IMAGES[0], score=0.01)
        pickled = pickle.dumps(detector)
        path.unlink(missing_ok=True)
        monkeypatch.setenv("MULTIBOX_CACHE", str(tmp_path / "other_cache"))
        assert_detections_close(pickle.loads(pickled).predict(IMAGES[0], score=0.01), expected)


def test_loading_does_not_change_process_state(tmp_path):
    program = """
import os, PIL.Image, multibox
before = dict(os.environ), PIL.Image.MAX_IMAGE_PIXELS
multibox.load().predict(PIL.Image.new("RGB", (9, 9)))
assert (dict(os.environ), PIL.Image.MAX_IMAGE_PIXELS) == before
assert not any("telemetry" in name for name in sys.modules)

# A stub, because importing the real converter sends telemetry.
sys.modules["openvino.tools.ovc"] = converter = type(sys)("stub_converter")
converter.convert_model = print
from openvino import convert_model
assert convert_model is print
"""
    run_without_pytorch(program, tmp_path)


@pytest.mark.parametrize("name", ["text.onnx", "text.safetensors", "text.pth"])
@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_invalid_model_file_is_named_in_the_error(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(multibox.MultiboxError, match=name):
        multibox.load(tmp_path / name)


@pytest.mark.parametrize(
    "option", [{"device": "gpu"}, {"device": "cuda:99"}, {"device": "cuda:x"}, {"precision": "fp8"}]
)
def test_invalid_device_or_precision_is_named_in_the_error(model_path, option):
    with pytest.raises(multibox.MultiboxError, match=next(iter(option.values()))):
        multibox.load(model_path, **option)
