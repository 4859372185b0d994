"""A four-convolution network that exports quickly, and assertions on exported models.

`tiny.tflite` is its export, for tests that run without the LiteRT converter. Regenerate it with:

    PYTHONPATH=tests python -m support.exports
"""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from support.inference import assert_detections_close
from torch import nn

import multibox
from multibox.images.inputs import generate_test_image
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.models.backbones.pretrained import Backbone
from multibox.models.config import ModelCard, PriorLevel, Priors
from multibox.models.network import Network

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY_TFLITE = Path(__file__).with_name("tiny.tflite")
IMAGE = generate_test_image((120, 90), 11)
CARD = ModelCard(
    arch="tiny",
    classes=("circle", "square", 'три "# \u2028угольник'),
    size=(64, 48),
    priors=Priors((PriorLevel(((12, 12), (24, 16))),)),
    default_score=0.5,
    terms=("For research only",),
    seen=bytes(range(252)),
)
# Class thresholds that each remove some of the tiny network's detections in `IMAGE`.
CLASS_THRESHOLDS = dict(zip(CARD.classes, (0.7, 0.4, 0.55), strict=True))


class TinyBackbone(Backbone):
    channels = (32,)

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 32, 3, 2, 1), nn.Conv2d(32, 32, 3, 2, 1)

    def forward(self, images):
        return [self.second(nn.functional.max_pool2d(self.first(images).relu(), 2)).relu()]


def build_tiny_network(neck=None, **card_overrides):
    """Build the network, with weights that do not depend on the PyTorch or NumPy version."""
    network = Network(replace(CARD, **card_overrides), TinyBackbone(), neck or nn.Identity())
    rng = np.random.RandomState(0)
    with torch.no_grad():
        for tensor in network.parameters():
            std = 1.5 / np.sqrt(tensor[0].numel()) if tensor.dim() > 1 else 0.1
            tensor.copy_(torch.from_numpy(rng.normal(0, std, tensor.shape)))
    return network.eval()


class TopDownNeck(nn.Module):
    """Has each kind of layer in which a converter stores the input size."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(32, 32, 3, 2, 1)

    def forward(self, maps):
        coarse = self.down(maps[0]) * maps[0].mean((2, 3), keepdim=True).sigmoid()
        fine = maps[0] * nn.functional.adaptive_avg_pool2d(coarse, 1).sigmoid()
        return [fine + nn.functional.interpolate(coarse, fine.shape[2:])]


def build_dynamic_network(**card_overrides):
    return build_tiny_network(
        TopDownNeck(), **{"size": (128, 96), "resize_mode": "dynamic"} | card_overrides
    )


def assert_export_keeps_input_shapes(network, path):
    """Compare an export with its source on images of several aspect ratios."""
    source, detector = make_torch_detector(network), multibox.load(path, precision="fp32")
    assert detector.card.resize_mode == "dynamic"
    for size in [(120, 90), (90, 120), (400, 90)]:
        image = generate_test_image(size, 11)
        expected = source.predict(image, max_detections=20)
        assert len(expected) > 5
        assert_detections_close(detector.predict(image, max_detections=20), expected)


def make_torch_detector(network):
    return multibox.Detector(TorchEngine(network, "cpu"))


def assert_example_matches_predict(example, model, directory, monkeypatch):
    """Run a script of `examples/` on an export, and compare its output with `predict`."""
    Image.fromarray(IMAGE).save(image_path := directory / "photo.png")
    monkeypatch.setattr(sys, "argv", [example, str(model), str(image_path)])
    printed_rows = []
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / example), {"print": lambda *values: printed_rows.append(values)})
    expected = multibox.load(model).predict(image_path)
    assert len(expected) > 5
    assert [name for name, *_ in printed_rows] == list(expected.names)
    values = np.array([values for _, *values in printed_rows])
    # On Arm, NCNN computes in float16 by default.
    np.testing.assert_allclose(values[:, 0], expected.scores, atol=0.005)
    np.testing.assert_allclose(values[:, 1:].clip(0, expected.size * 2), expected.boxes, atol=0.5)


if __name__ == "__main__":
    TINY_TFLITE.unlink(missing_ok=True)
    multibox.export(build_tiny_network(), out=TINY_TFLITE).sidecars[0].unlink()
