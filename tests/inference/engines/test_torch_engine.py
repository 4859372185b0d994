import numpy as np
import pytest
import torch
from support.inference import assert_detections_close, build_test_network, save_test_model

import multibox
from multibox.images.inputs import generate_test_image
from multibox.inference.engines import torch_engine
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.models.storage import read_network

IMAGES = [generate_test_image((200 + 10 * seed, 150), seed) for seed in range(6)]
BATCH = np.stack([generate_test_image((128, 96), seed) for seed in range(3)])


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return save_test_model(tmp_path_factory.mktemp("run") / "model.safetensors")


def test_batched_prediction_matches_single_images():
    detector = multibox.Detector(TorchEngine(build_test_network(), "auto", "fp32"))
    options = {"score": 0.01, "max_detections": 10}
    for detections, image in zip(detector.predict(IMAGES, **options), IMAGES, strict=True):
        assert_detections_close(detections, detector.predict(image, **options))


def test_source_network_is_not_modified(model_path):
    network = read_network(model_path).train()
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    TorchEngine(network, "cpu", "bf16").run(BATCH)
    assert network.training
    torch.testing.assert_close(dict(network.state_dict()), before, rtol=0, atol=0)


def test_mps_calls_hold_the_lock_and_return_arrays(monkeypatch):
    engine = TorchEngine(build_test_network(), "cpu")
    run_on_cpu, engine.device = TorchEngine(build_test_network(), "cpu")._forward, "mps"

    def run_on_mps(pixels):
        assert torch_engine._MPS_LOCK.locked()
        return run_on_cpu(pixels)

    monkeypatch.setattr(engine, "_forward", run_on_mps)
    assert all(isinstance(output, np.ndarray) for output in engine.run(BATCH))
