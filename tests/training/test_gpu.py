"""Training on CUDA. `make gpu` runs these, and then the benchmarks."""

from importlib.resources import files

import numpy as np
import pytest
import torch

import multibox
from multibox.data.loading import load_dataset
from multibox.images.decode import read_image
from multibox.inference.detector import Detector
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.models.metadata import BUNDLED_MODELS
from multibox.models.storage import read_network
from multibox.training.step import TrainStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GPU_OPTIONS = {"size": 128, "weights": "none", "batch": 8, "workers": 2}


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    return multibox.train(shapes, epochs=150, out=tmp_path_factory.mktemp("run"), **GPU_OPTIONS)


def test_training_converges(shapes, run):
    assert multibox.evaluate(shapes, run, split="train", device="cuda").map > 0.85


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.05), ("fp16", 1.0)])
def test_gpu_detections_match_the_cpu(shapes, run, precision, tolerance):
    paths = [sample.path for sample in load_dataset(shapes).split("train")]
    on_cpu = Detector(TorchEngine(read_network(run.model), "cpu")).predict(paths)
    on_gpu = multibox.load(run, device="cuda", precision=precision).predict(paths)
    errors = [
        np.abs(actual.boxes - box).max(1).min()
        for expected, actual in zip(on_cpu, on_gpu, strict=True)
        for box in expected[expected.scores > 0.5].boxes
    ]
    assert len(errors) > 20
    assert np.quantile(errors, 0.9) < tolerance  # pixels; NMS may break a near tie differently


def test_graphs_of_several_input_shapes_match_the_cpu():
    cat = read_image(files("skimage") / "data" / "chelsea.png").pixels
    images = [cat, cat[:, 75:375], cat[:, 120:340]] * 2  # each graph replays after the others
    on_cpu = Detector(TorchEngine(read_network(BUNDLED_MODELS["bundled"]), "cpu")).predict(images)
    detector = multibox.load(device="cuda", precision="fp32")
    assert all(on_cpu)
    for on_gpu in (detector.predict(images), map(detector.predict, images)):
        for expected, actual in zip(on_cpu, on_gpu, strict=True):
            np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.1)


@pytest.mark.parametrize(
    ("arch", "recipe", "precision"),
    [("nano", "fast", "auto"), ("nano", "fast", "fp16"), ("refinedet320", "paper", "auto")],
)
def test_step_does_not_synchronize(shapes, tmp_path, monkeypatch, arch, recipe, precision):
    step, checked_steps = TrainStep.step, []

    def run_checked_step(train_step, *arguments):
        checked_steps.append(train_step.step_count > 0)  # the first step captures the graphs
        torch.cuda.set_sync_debug_mode("error" if checked_steps[-1] else "default")
        try:
            return step(train_step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainStep, "step", run_checked_step)
    options = {"arch": arch, "recipe": recipe, "precision": precision, "rate": 1e-4}
    options["device"] = "cuda"  # `auto` would add a probe step, and may fall back to the CPU
    multibox.train(shapes, epochs=1, out=tmp_path, **options, **GPU_OPTIONS)
    assert sum(checked_steps) == 3
