"""LiteRT (`.tflite`) export through its converter, litert-torch."""

import json
import logging
import warnings
from contextlib import ExitStack
from dataclasses import replace
from io import BytesIO
from zipfile import ZipFile, ZipInfo

import numpy as np
import torch
from torch import Tensor

from multibox.exporting.int8 import Int8Data, Int8Report, make_int8_card, quantize_model
from multibox.exporting.litert_resizing import make_resizable
from multibox.exporting.litert_ssd import append_ssd_outputs, make_ssd_card, run_ssd_model
from multibox.exporting.planar import PlanarModel, get_trace_size
from multibox.exporting.verification import make_unsupported_error, verify_graph, verify_nms
from multibox.exporting.yolo import YoloModel, make_yolo_metadata
from multibox.inference.engines.layouts import YOLO_OUTPUT
from multibox.inference.engines.mobile_engines import LiteRtEngine, make_litert_feed
from multibox.models.config import ModelCard
from multibox.models.metadata import append_litert_metadata, embed_checksum
from multibox.models.network import Network
from multibox.utils.errors import MultiboxError, summarize_error
from multibox.utils.system import override_environ


class _LiteRtModel(PlanarModel):
    """Returns a dictionary, whose keys become the output names in the model's signature."""

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        images = pixels.float().permute(0, 3, 1, 2)
        return dict(zip(("boxes", "scores"), super().forward(images), strict=True))


class _LiteRtYoloModel(YoloModel):
    """YOLOv8's LiteRT convention: channels-last input, and boxes as fractions of its size."""

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        boxes, scores = self.detector(images.permute(0, 3, 1, 2) * 255)
        relative_boxes = boxes / torch.tensor([*self.card.size, *self.card.size])
        return {YOLO_OUTPUT: self.encode_output(relative_boxes, scores)}


def export_litert(
    network: Network, images: np.ndarray, int8_data: Int8Data | None
) -> tuple[bytes, Int8Report | None]:
    """Return the file content, verified on (N, H, W, 3) `images`."""
    card, report = network.card, None
    if card.layout == "ssd" and card.suppression.soft:
        raise make_unsupported_error("LiteRT", card, "--layout ssd has no soft-NMS")
    # The `ssd` outputs are appended last, so that quantization sees the scores of all priors.
    converted_card = replace(card, layout="native") if card.layout == "ssd" else card
    try:
        model = _convert_network(network)
        if card.resize_mode == "dynamic":
            model = make_resizable(model, card.size)
        verify_graph("LiteRT", LiteRtEngine(converted_card, model).run, network, images)
    except ImportError, MemoryError, OSError, MultiboxError:
        raise
    except Exception as error:  # the converter's stages share no exception base class
        raise make_unsupported_error("LiteRT", card, summarize_error(error)) from error
    if int8_data:
        from multibox.exporting.litert_int8 import LiteRtQuantizer

        model, report = quantize_model(LiteRtQuantizer(model, converted_card), int8_data)
        card = make_int8_card(card)
    if card.layout == "ssd":
        raw_outputs = LiteRtEngine(converted_card, model).run(images)
        model, card = append_ssd_outputs(model, card), make_ssd_card(card)
        verify_nms(run_ssd_model(model, card, images), raw_outputs, card)
    if card.layout == "yolo":
        model = _append_yolo_metadata(model, card)
    return embed_checksum(append_litert_metadata(model, card.to_metadata())), report


def _append_yolo_metadata(model: bytes, card: ModelCard) -> bytes:
    with ZipFile(buffer := BytesIO(model), "a") as archive:
        archive.writestr(ZipInfo("metadata.json"), json.dumps(make_yolo_metadata(card)))
    return buffer.getvalue()


def _convert_network(network: Network) -> bytes:
    card = network.card
    module = _LiteRtYoloModel(network) if card.layout == "yolo" else _LiteRtModel(network)
    feed = make_litert_feed(np.zeros((*get_trace_size(card)[::-1], 3), np.uint8), card)
    inputs = {name: torch.from_numpy(array) for name, array in feed.items()}
    # `override_environ` also reverts the variables that the converter sets on import.
    environ = override_environ(LITERT_TORCH_SHOW_PROGRESS="0", TF_CPP_MIN_LOG_LEVEL="2")
    with environ, warnings.catch_warnings(action="ignore"), ExitStack() as cleanup:
        cleanup.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        import litert_torch

        converted = litert_torch.convert(module.eval(), sample_kwargs=inputs)
        return converted.model_content()
