"""Test models and synthetic images for the prediction and export tests."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from multibox.images.inputs import generate_test_image
from multibox.models.config import ModelCard, Priors, Suppression

CHANNELS = ("red", "green", "blue")


def make_card(size=(100, 100), classes=CHANNELS, **nms_options) -> ModelCard:
    suppression = Suppression(**nms_options)
    return ModelCard("blobs", tuple(classes), size, Priors(()), suppression=suppression)


class BlobEngine:
    """A fake engine that exactly detects red, green and blue regions of at least 4x4 pixels."""

    device, precision, batch_size, workers = "cpu", "fp32", 3, 2

    def __init__(self, card=None):
        self.card = card or make_card()

    def optimize_for_throughput(self):
        return self

    def run(self, pixels):
        boxes = np.zeros((len(pixels), 100, 4), np.float32)
        scores = np.zeros((len(pixels), 100, 3), np.float32)
        for index, image in enumerate(pixels):
            blobs = [
                (label, (x, y, x + width, y + height))
                for label in range(3)
                for x, y, width, height, _ in _find_components(image[..., label] > 127)
                if min(width, height) >= 4
            ]
            for row, (label, box) in enumerate(blobs):
                boxes[index, row], scores[index, row, label] = box, 0.9 - 0.1 * label
        return boxes, scores


def _find_components(mask):
    return cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:]


def draw_blobs(size, *boxes, label=0):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1, label] = 255
    return pixels


@cache
def build_test_network(size=(128, 96)):
    """Build a small nano whose random weights produce varied boxes and mostly low scores."""
    import torch

    import multibox

    torch.manual_seed(0)
    network = multibox.build("nano", ["circle", "square", "triangle"], size=size)
    pixels = torch.from_numpy(np.stack([generate_test_image(size, seed) for seed in range(8)]))
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.bias.fill_(1.5)  # near-linear activations limit rounding error
        network(network.normalise(pixels))
        offsets, logits = network.eval()(network.normalise(pixels))[-1]
        for layer in network.head.get_box_layers():
            layer.weight /= offsets.std()
        for layer in network.head.get_class_layers():
            layer.weight /= (logits - logits.mean(0)).std() * 2
            layer.bias.zero_().view(-1, 4)[:, 0] = 3
    return network


def save_test_model(path: Path, **nms_options) -> Path:
    """Save `build_test_network()` without a graph, with `nms_options` applied to its card."""
    from multibox.models.storage import save_tensors

    network = build_test_network()
    card = replace(network.card, suppression=network.card.suppression.replace(**nms_options))
    save_tensors(network.state_dict(), card.to_metadata(), path, overwrite=True)
    return path


def assert_detections_close(actual, expected, box_tolerance=0.01, score_tolerance=1e-4):
    assert actual.size == expected.size
    assert actual.names == expected.names
    np.testing.assert_allclose(actual.scores, expected.scores, atol=score_tolerance)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=box_tolerance)
