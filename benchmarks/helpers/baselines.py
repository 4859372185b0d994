"""Baseline detectors for the prediction benchmarks, and their input images."""

from functools import cache
from itertools import cycle, islice
from math import inf
from pathlib import Path

import cv2
import numpy as np

from multibox.images.decode import IMAGE_SUFFIXES, read_image
from multibox.images.transforms import pad_image
from multibox.inference.engines.cache import get_or_create_entry, hash_source_files
from multibox.inference.engines.compiled_graph import CompiledGraph, compile_graph, get_core
from multibox.inference.engines.openvino_engine import optimize_graph
from multibox.inference.input_layout import choose_layout
from multibox.utils.dependencies import import_openvino


def list_images(directory: Path, count: int) -> list[Path]:
    """Return the first `count` images under `directory`, repeating them if there are fewer."""
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if not paths:
        raise SystemExit(f"No images found under {directory}.")
    return list(islice(cycle(paths), count))


def predict_sequentially(predict, paths):
    """Call `predict` on one path at a time, to measure latency."""
    return [predict(path) for path in paths]


def build_torchvision_ssd300(network, score_threshold: float):
    """Build torchvision's SSD300 with the weights, priors and normalization of `network`."""
    import torch
    from torchvision.models.detection import ssd300_vgg16

    from multibox.models.box_coder import cxcywh_to_xyxy
    from multibox.models.layers import L2Norm

    def list_convolutions(module):
        return [layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d)]

    card = network.card
    model = ssd300_vgg16(
        weights=None,
        weights_backbone=None,
        num_classes=1 + len(card.classes),
        image_mean=[mean / 255 for mean in card.normalisation.mean],
        image_std=[std / 255 for std in card.normalisation.std],
        score_thresh=score_threshold,
    )
    source_layers = list_convolutions(network.backbone) + list_convolutions(network.neck)
    source_layers += network.head.get_class_layers() + network.head.get_box_layers()
    for source, target in zip(source_layers, list_convolutions(model), strict=True):
        target.load_state_dict(source.state_dict())
    [norm] = [layer for layer in network.modules() if isinstance(layer, L2Norm)]
    model.backbone.scale_weight.data.copy_(norm.weight)
    # The hook replaces only the output, so the anchor generator's cost is still measured.
    model.register_buffer("priors", cxcywh_to_xyxy(network.priors))
    model.anchor_generator.register_forward_hook(
        lambda _module, _inputs, anchors: [model.priors] * len(anchors)
    )
    return model.eval()


def read_tensor(path: Path, device="cpu"):
    """Read an image as a (3, H, W) float tensor in the range 0 to 1."""
    import torch

    pixels = torch.from_numpy(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))
    return pixels.to(device).permute(2, 0, 1).float() / 255


class YoloDetector:
    """An Ultralytics export with a dynamic input, on OpenVINO with multibox's JPEG decoder.

    As in Ultralytics' own predictor, the longer side is 320, and the shorter is padded to a
    multiple of 32. With a `card`, the input is instead that of the multibox model. Each shape is
    compiled separately, which is faster than a dynamic graph, and replicated for each stream.
    """

    INPUT_SIDE, STRIDE = 320, 32
    NMS_IOU = 0.7
    # The COCO class index of each VOC class, in VOC's alphabetical order.
    VOC_INDICES = (4, 1, 14, 8, 39, 5, 2, 15, 56, 19, 60, 16, 17, 3, 0, 58, 18, 57, 6, 62)

    def __init__(self, path: Path, precision: str, streams: int, card=None, rewritten=False):
        def compile_model(width, height):
            openvino, model = import_openvino(), get_core().read_model(path)
            model.reshape([1, 3, height, width])
            processor = openvino.preprocess.PrePostProcessor(model)
            processor.input().tensor().set_element_type(openvino.Type.u8)
            processor.input().tensor().set_layout(openvino.Layout("NHWC"))
            processor.input().model().set_layout(openvino.Layout("NCHW"))
            processor.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
            model = processor.build()
            return compile_graph(
                optimize_graph(model, precision) if rewritten else model, precision
            )

        @cache
        def get_graph(size):
            cpu = get_core().get_property("CPU", "FULL_DEVICE_NAME")
            key = hash_source_files([path, Path(__file__)]), cpu, import_openvino().__version__
            options = str((precision, size, rewritten))
            compiled = get_or_create_entry((*key, options), lambda: compile_model(*size))
            return CompiledGraph(compiled, precision, streams, max_replicated_bytes=inf)

        self.get_graph, self.card = get_graph, card

    def choose_layout(self, size):
        """Return the input size, and the size of the image within it."""
        if self.card:
            return choose_layout(self.card, size)
        resized_size = tuple(round(length * self.INPUT_SIDE / max(size)) for length in size)
        return tuple(length + -length % self.STRIDE for length in resized_size), resized_size

    def predict(self, path: Path, score: float, classes=slice(None)):
        """Return xyxy boxes, scores and labels. Labels index `classes`."""
        pixels, size = read_image(path, min_size=(self.INPUT_SIDE, self.INPUT_SIDE // 2))
        input_size, resized_size = self.choose_layout(size)
        padded = pad_image(cv2.resize(pixels, resized_size), input_size)
        rows = self.get_graph(input_size).run_sample(
            padded, lambda output: output[:, output[4:].max(0) > score].T
        )
        class_scores, scales = rows[:, 4:][:, classes], np.divide(size, resized_size)
        indices, labels = np.nonzero(class_scores > score)
        scores, sizes = class_scores[indices, labels], rows[indices, 2:4] * scales
        top_left = rows[indices, :2] * scales - sizes / 2
        xywh = np.hstack([top_left, sizes])
        keep = np.array(cv2.dnn.NMSBoxesBatched(xywh, scores, labels, score, self.NMS_IOU), int)
        return np.hstack([top_left, top_left + sizes])[keep], scores[keep], labels[keep]
