"""The engines for LiteRT (`.tflite`) and NCNN (`.param`) exports. Neither requires PyTorch."""

import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

import numpy as np

from multibox.inference.engines.base import Session, SessionPool
from multibox.inference.engines.layouts import (
    NCNN_YOLO_INPUT,
    NCNN_YOLO_OUTPUT,
    SSD_OUTPUTS,
    YOLO_INPUT,
    YOLO_OUTPUT,
    decode_ssd_outputs,
    decode_yolo_output,
    encode_yolo_input,
    get_input_extent,
)
from multibox.models.config import ModelCard
from multibox.models.metadata import (
    get_ncnn_weights_path,
    parse_litert_metadata,
    parse_ncnn_metadata,
    read_verified_bytes,
    verify_checksum,
)
from multibox.utils.dependencies import require_extra
from multibox.utils.errors import MultiboxError

# NCNN enables these by default on Arm.
_NCNN_HALF_PRECISION_OPTIONS = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage")
_IMPORT_PID = os.getpid()


class LiteRtEngine(SessionPool[bytes]):
    @classmethod
    def from_file(cls, path: Path) -> Self:
        require_extra("litert", f"Running {path}")
        content = read_verified_bytes(path)
        card = ModelCard.from_metadata(parse_litert_metadata(content, path), path)
        if card.layout == "ssd":  # a second NMS, on the clipped boxes, could remove detections
            card = replace(card, suppression=card.suppression.replace(iou=1.0))
        return cls(card, content)

    def _open_session(self, content: bytes, threads: int) -> Session:
        from ai_edge_litert.interpreter import Interpreter

        card = self.card
        runner = Interpreter(model_content=content, num_threads=threads).get_signature_runner()

        def run_session(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            outputs = runner(**make_litert_feed(image, card))
            if card.layout == "yolo":
                return decode_yolo_output(outputs[YOLO_OUTPUT][0], get_input_extent(card))
            if card.layout == "ssd":
                detections = decode_ssd_outputs([outputs[name][0] for name in SSD_OUTPUTS], card)
                is_label = detections.labels[:, None] == np.arange(len(card.classes))
                return detections.boxes, detections.scores[:, None] * is_label
            return outputs["boxes"][0], outputs["scores"][0]

        return run_session


def make_litert_feed(image: np.ndarray, card: ModelCard) -> dict[str, np.ndarray]:
    """Return the named input of a LiteRT export for an (H, W, 3) uint8 `image`."""
    if card.layout == "yolo":
        return {YOLO_INPUT: encode_yolo_input(image[None], channels_first=False)}
    return {"pixels": image[None]}


class NcnnFiles(NamedTuple):
    param: bytes  # the graph, as text
    weights: bytes


class NcnnEngine(SessionPool[NcnnFiles]):
    @classmethod
    def from_file(cls, path: Path) -> Self:
        require_extra("ncnn", f"Running {path}")
        param = path.read_bytes().replace(b"\r\n", b"\n")  # Git may convert line endings on Windows
        card = ModelCard.from_metadata(parse_ncnn_metadata(param, path), path)
        if not (weights_path := get_ncnn_weights_path(path)).is_file():
            raise MultiboxError(
                f"{path}: needs its weights, {weights_path.name}, in its directory."
            )
        weights = weights_path.read_bytes()
        verify_checksum(path, param, weights)
        return cls(card, NcnnFiles(param, weights))

    def _open_session(self, content: NcnnFiles, threads: int) -> Session:
        import ncnn

        net = ncnn.Net()
        # OpenMP's threads do not survive a fork, so a child with several threads would hang.
        net.opt.num_threads = threads if os.getpid() == _IMPORT_PID else 1
        for option in _NCNN_HALF_PRECISION_OPTIONS:
            setattr(net.opt, f"use_{option}", False)
        with TemporaryDirectory() as directory:  # NCNN copies weights only if they are in a file
            (weights := Path(directory, "model.bin")).write_bytes(content.weights)
            if net.load_param_mem(content.param.decode()) or net.load_model(str(weights)):
                raise MultiboxError(f"NCNN {ncnn.__version__} cannot load this {self.card.arch}.")

        def run_net(input_name: str, planes: np.ndarray, *output_names: str) -> list[np.ndarray]:
            with net.create_extractor() as extractor:
                extractor.input(input_name, ncnn.Mat(planes).clone())
                statuses, blobs = zip(*map(extractor.extract, output_names), strict=True)
                if any(statuses):
                    raise MultiboxError(f"NCNN cannot run this {self.card.arch}.")
                return list(map(np.array, blobs))

        def run_session(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if self.card.layout == "yolo":
                [planes] = encode_yolo_input(image[None], channels_first=True)
                [output] = run_net(NCNN_YOLO_INPUT, planes, NCNN_YOLO_OUTPUT)
                return decode_yolo_output(output)
            planes = np.ascontiguousarray(image.transpose(2, 0, 1), np.float32)
            boxes, scores = run_net("pixels", planes, "boxes", "scores")
            return boxes, scores

        return run_session
