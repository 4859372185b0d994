"""Every architecture works with the same trainer, file format and exporter."""

import inspect
import json
import shutil
from math import gcd

import numpy as np
import pytest
import torch

import multibox
from multibox.data.shapes import draw_shapes
from multibox.models.backbones import resnet
from multibox.models.initialization import initialize_network
from multibox.models.onnx_graph import InferenceModel
from multibox.models.registry import BUILTIN_ARCHITECTURES
from multibox.models.storage import read_network

REDUCED_OPTIONS = {
    "dssd321": {"backbone": "resnet50", "variant": {"width": 32}},
    "m2det320": {"variant": {"modules": 2}},
}
WIDTH, HEIGHT = 72, 52  # not square, and not divisible by any stride of 16 or more


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A dataset with one training image, so an epoch is one step with batch size 1."""
    return draw_shapes(tmp_path_factory.mktemp("lifecycle") / "shapes", count=3)


@pytest.fixture
def shallow_resnet(monkeypatch):
    """Omit most of the repeated blocks, each of which must be traced and compiled."""
    monkeypatch.setitem(resnet.DEPTHS, "resnet50", (2, 1, 1, 2))


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    """Deleted after each test, because the files of all architectures total a gigabyte."""
    monkeypatch.setenv("MULTIBOX_CACHE", str(tmp_path / "cache"))
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture
def grouped_convolutions(monkeypatch):
    """Group the widest convolutions, which keeps every layer and feature map but few weights."""
    initialize = torch.nn.Conv2d.__init__

    def initialize_grouped(layer, *arguments, **options):
        call = inspect.signature(initialize).bind(layer, *arguments, **options)
        widths = call.arguments["in_channels"], call.arguments["out_channels"]
        if min(widths) >= 256 and gcd(*widths, 32) == 32 and call.arguments.get("groups", 1) == 1:
            call.arguments["groups"] = 32
        initialize(*call.args, **call.kwargs)

    monkeypatch.setattr(torch.nn.Conv2d, "__init__", initialize_grouped)


@pytest.mark.slow
@pytest.mark.usefixtures("grouped_convolutions", "shallow_resnet")
@pytest.mark.parametrize("arch", BUILTIN_ARCHITECTURES)
def test_architecture_trains_saves_loads_and_exports(arch, dataset, output_directory):
    run = multibox.train(
        dataset,
        arch=arch,
        size=f"{WIDTH}x{HEIGHT}",
        weights="none",
        epochs=1,
        batch=1,
        device="cpu",
        precision="fp32",
        out=output_directory / "run",
        **REDUCED_OPTIONS.get(arch, {}),
    )
    history = map(json.loads, run.history.read_text().splitlines())
    [loss] = [record["loss"] for record in history if "loss" in record]
    assert 0 < loss < np.inf

    network = read_network(run.model)
    torch.manual_seed(0)
    initial = dict(initialize_network(network.card, "none").network.named_parameters())
    updates = {name: (p - initial[name]).abs().max() for name, p in network.named_parameters()}
    assert {name.split(".")[0] for name in updates if updates[name]} == {"backbone", "neck", "head"}
    assert all(update < 0.01 for update in updates.values())

    pixels = np.random.default_rng(0).integers(0, 256, (2, HEIGHT, WIDTH, 3), np.uint8)
    with torch.no_grad():
        expected_boxes, expected_scores = InferenceModel(network)(torch.from_numpy(pixels))
    multibox.export(run, out=output_directory / "model.onnx")
    exported = multibox.load(output_directory / "model.onnx", precision="fp32")
    boxes, scores = exported.engine.run(pixels)
    assert exported.card == network.card
    np.testing.assert_allclose(boxes, expected_boxes, rtol=1e-4, atol=0.01)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)
