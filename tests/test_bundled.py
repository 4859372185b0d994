"""The bundled models."""

import subprocess
import sys
from importlib.resources import files

import numpy as np
import pytest

import multibox
from multibox.data.shapes import draw_shapes
from multibox.importing.labels import VOC_CLASSES
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.models.metadata import BUNDLED_MODELS, read_card
from multibox.models.storage import read_network

PHOTOS = files("skimage") / "data"
CAT = str(PHOTOS / "chelsea.png")


def test_detects_a_cat_without_pytorch():
    program = "import sys; sys.modules['torch'] = None; from multibox.cli.app import main; main()"
    command = [sys.executable, "-c", program, "predict", CAT]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout.endswith(": 1 cat\n"), result.stderr


def expect_failure(*values, reason):
    return pytest.param(*values, marks=pytest.mark.xfail(strict=True, reason=reason))


@pytest.mark.parametrize(
    "name",
    [
        expect_failure("cell.png", reason="false positive: sports ball"),
        expect_failure("coins.png", reason="false positive: cake"),
        "color.png",
        "hubble_deep_field.jpg",
        "page.png",
        "retina.jpg",
    ],
)
def test_no_false_positives_on_a_background_image(name):
    assert not multibox.load().predict(str(PHOTOS / name), score=0.35)


@pytest.mark.parametrize(
    "classes",
    [VOC_CLASSES, expect_failure(None, reason="4 of 19 images have a false positive")],
    ids=["voc", "all"],
)
def test_false_positive_rate_on_background_images(classes):
    with_objects = ("astronaut", "camera", "chelsea", "coffee", "horse", "motorcycle")
    images = [path for path in PHOTOS.iterdir() if path.name.endswith((".png", ".jpg"))]
    backgrounds = [str(path) for path in images if not path.name.startswith(with_objects)]
    assert len(backgrounds) >= 15
    results = multibox.load().predict(backgrounds, classes=classes)
    assert sum(map(bool, results)) <= 0.15 * len(backgrounds)


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_has_voc_classes_first_and_a_graph_that_matches_the_weights(name):
    compiled = multibox.load(name, device="cpu", precision="fp32")
    eager = multibox.Detector(TorchEngine(read_network(BUNDLED_MODELS[name]), "cpu"))
    assert compiled.card == eager.card
    assert len(compiled.card.classes) == 80
    assert compiled.card.classes[:20] == tuple(VOC_CLASSES)
    detections = compiled.predict(CAT)
    assert "cat" in detections.names
    np.testing.assert_allclose(detections.boxes, eager.predict(CAT).boxes, atol=2)


@pytest.mark.parametrize("arch", ["nano", "pico"])
def test_training_starts_from_bundled_weights_without_download(tmp_path, monkeypatch, arch):
    monkeypatch.delattr("multibox.models.backbones.pretrained.fetch_hub_file")
    shapes = draw_shapes(tmp_path / "shapes", count=20)
    run = multibox.train(shapes, arch=arch, epochs=1, size=64, out=tmp_path / "run")
    assert read_card(run.model).notes["start"].startswith("the bundled model")
