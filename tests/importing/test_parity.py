"""Imported checkpoints reproduce the outputs of their source projects."""

import json
from runpy import run_path

import numpy as np
import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from support.checkpoints import save_as_jittor
from torchvision.models import detection

import multibox
from multibox.importing.labels import COCO_CLASSES_BY_ID, UNUSED, VOC_CLASSES
from multibox.inference.detector import Detector
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.models.storage import read_network

CASES = [
    "amdegroot-ssd300",
    "lufficc-ssd512",
    "m2det320",
    "refinedet320",
    "rfbnet300",
    "torchvision-ssd300",
    "torchvision-ssdlite320",
    "tutorial-ssd300",
]


@pytest.fixture(autouse=True)
def skip_tracing(monkeypatch):
    """These tests run PyTorch, and tracing a graph would repeat each slow forward pass."""
    monkeypatch.setattr("multibox.models.onnx_graph.export_weightless_graph", lambda _: b"")


def import_detector(checkpoint):
    out = checkpoint.with_name("model.safetensors")
    multibox.import_checkpoint(checkpoint, out=out)
    detector = Detector(TorchEngine(read_network(out), "cpu", "fp32"))
    for path in (checkpoint, out):  # these files are large
        path.unlink()
    return detector


def contains_detection(detections, name, score, box, score_tolerance, box_tolerance):
    is_close = np.abs(detections.boxes - box).max(1) < box_tolerance
    is_close &= np.abs(detections.scores - score) < score_tolerance
    return name in detections[is_close].names


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_recorded_outputs_are_reproduced(name, shared, tmp_path):
    case = json.loads((shared / "parity" / f"{name}.json").read_text())
    fixtures = run_path(shared / "parity" / "fixtures.py")
    arrays, checkpoint = fixtures["tensors"](case), tmp_path / "checkpoint"
    if name.startswith("tutorial"):
        save_as_jittor(arrays, checkpoint)
    else:
        torch.save({key: torch.from_numpy(array) for key, array in arrays.items()}, checkpoint)
    del arrays  # importing reuses their memory
    names = COCO_CLASSES_BY_ID if case["classes_with_background"] == 91 else VOC_CLASSES
    top, rows = (
        [row for row in case[part] if names[row["class"] - 1] != UNUSED and row["score"] > 0]
        for part in ("top", "rows")
    )

    min_score = min(row["score"] for row in rows) - 1e-3
    image = fixtures["picture"](case)
    detections = import_detector(checkpoint).predict(
        image, score=min_score, iou=1, max_detections=10**6
    )

    assert detections.scores[: len(top)] == pytest.approx([row["score"] for row in top], abs=1e-4)
    for row in top + rows:
        assert contains_detection(
            detections, names[row["class"] - 1], row["score"], row["box"], 1e-4, 0.05
        ), row


@pytest.mark.slow
@pytest.mark.parametrize("build", [detection.ssd300_vgg16, detection.ssdlite320_mobilenet_v3_large])
def test_detections_match_torchvision(build, tmp_path):
    """End to end from a JPEG file, so resizing and NMS are compared too."""
    torch.manual_seed(0)
    image_path = get_sample_data("grace_hopper.jpg", asfileobj=False)
    image = torch.tensor(np.array(Image.open(image_path))).permute(2, 0, 1) / 255
    reference = build(weights=None, weights_backbone=None).eval()
    with torch.no_grad():
        rescale_convolutions(reference, image)
        (expected,) = reference([image])
    torch.save(reference.state_dict(), tmp_path / "checkpoint.pth")

    detections = import_detector(tmp_path / "checkpoint.pth").predict(image_path, score=0.01)

    top_rows = zip(*(expected[column][:40].tolist() for column in expected), strict=True)
    expected_rows = [(COCO_CLASSES_BY_ID[label - 1], score, box) for box, score, label in top_rows]
    expected_rows = [row for row in expected_rows if row[0] != UNUSED]
    assert len(expected_rows) >= 20
    # torchvision resizes in float and multibox in uint8, which can change borderline NMS results.
    assert sum(
        contains_detection(detections, *row, 0.01, 1.0) for row in expected_rows
    ) >= 0.9 * len(expected_rows)
    assert sum(detections.scores > expected_rows[-1][1]) <= 1.2 * len(expected_rows)


def rescale_convolutions(model, image):
    """Scale each convolution to unit output variance. Otherwise `image` has little effect."""

    def rescale(layer, _, output):
        layer.weight /= output.std()
        return output / output.std()

    convolutions = [layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]
    hooks = [layer.register_forward_hook(rescale) for layer in convolutions]
    model([image])
    for hook in hooks:
        hook.remove()
