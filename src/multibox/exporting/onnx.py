"""ONNX export, with optional INT8 quantization, float16 weights and in-graph NMS."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from multibox.exporting.int8 import Int8Data, Int8Report, make_int8_card, quantize_model
from multibox.exporting.onnx_nms import append_nms
from multibox.exporting.verification import verify_float16, verify_graph, verify_nms
from multibox.exporting.yolo import YoloModel, make_yolo_metadata
from multibox.inference.engines.layouts import (
    YOLO_INPUT,
    YOLO_OUTPUT,
    PaddedDetections,
    decode_ssd_outputs,
    decode_yolo_output,
    encode_yolo_input,
)
from multibox.inference.engines.openvino_engine import OpenVinoEngine
from multibox.models.metadata import embed_checksum
from multibox.models.network import Network
from multibox.models.onnx_graph import trace_network, trace_to_onnx
from multibox.utils.dependencies import import_onnxruntime

_QUANTIZATION_OPTIONS = {
    # Average the per-image minima and maxima, so that one outlier does not widen a range.
    "CalibMovingAverage": True,
    # Quantize only the inputs of convolutions. Outputs and biases, the head's too, stay in float.
    "OpTypesToExcludeOutputQuantization": ["Conv"],
    "QuantizeBias": False,
    "ForceQuantizeNoInputCheck": True,  # lets a MaxPool take uint8 from the preceding layer
}


class _OnnxYoloModel(YoloModel):
    """Also returns the boxes and scores, so that the tracer gives those tensors names."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        boxes, scores = self.detector(images * 255)
        return self.encode_output(boxes, scores), boxes, scores


def export_onnx(
    network: Network, images: np.ndarray, int8_data: Int8Data | None, *, float16: bool
) -> tuple[bytes, Int8Report | None]:
    """Return the file content, verifying each transformation on (N, H, W, 3) `images`."""
    card, report = network.card, None
    is_yolo = card.layout == "yolo"
    runtime = run_yolo_onnx if is_yolo else run_onnx

    def run_model(model: onnx.ModelProto) -> Sequence[np.ndarray]:
        return runtime(model.SerializeToString(), images)

    model = _export_yolo_model(network) if is_yolo else export_onnx_model(network)
    verify_graph("ONNX", partial(runtime, model.SerializeToString()), network, images)
    if int8_data:
        quantized, report = quantize_model(OnnxQuantizer(model), int8_data)
        model, card = onnx.load_from_string(quantized), make_int8_card(card)
    if float16:
        expected = run_model(model)
        _convert_weights_to_float16(model.graph)
        verify_float16("ONNX", run_model(model), expected)
    if card.nms_in_graph:
        raw_outputs, model = run_model(model), append_nms(model, card)
        outputs = run_model(model)
        is_ssd = card.layout == "ssd"
        detections = decode_ssd_outputs(outputs, card) if is_ssd else PaddedDetections(*outputs)
        verify_nms(detections, raw_outputs, card)
    yolo_metadata = make_yolo_metadata(card) if is_yolo else {}
    properties = card.to_metadata() | {key: str(value) for key, value in yolo_metadata.items()}
    helper.set_model_props(model, properties)
    onnx.checker.check_model(model)
    return embed_checksum(model.SerializeToString()), report


def export_onnx_model(network: Network) -> onnx.ModelProto:
    """Export `pixels` (N, H, W, 3) -> `boxes` (N, P, 4), `scores` (N, P, C), with metadata."""
    card = network.card
    model = onnx.load_from_string(trace_network(network, with_weights=True))
    prior_count = "priors" if card.resize_mode == "dynamic" else len(network.priors)
    for output, last_dim in zip(model.graph.output, (4, len(card.classes)), strict=True):
        shape: list[int | str] = ["batch", prior_count, last_dim]
        output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, shape))
    helper.set_model_props(model, card.to_metadata())
    return model


def run_onnx(model: bytes, images: np.ndarray) -> Sequence[np.ndarray]:
    """Run `model` in ONNX Runtime, the most common consumer of exported files."""
    return _open_session(model).run(None, {"pixels": images})


def run_yolo_onnx(model: bytes, images: np.ndarray) -> Sequence[np.ndarray]:
    """Run a `model` with the `yolo` layout, and return its boxes and scores."""
    session = _open_session(model)
    outputs = [session.run(None, _make_yolo_feed(image))[0] for image in images]
    return decode_yolo_output(np.concatenate(outputs))


def _open_session(model: bytes) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _make_yolo_feed(image: np.ndarray) -> dict[str, np.ndarray]:
    return {YOLO_INPUT: encode_yolo_input(image[None], channels_first=True)}


def _export_yolo_model(network: Network) -> onnx.ModelProto:
    """Trace a graph with static shapes. `boxes` and `scores` remain as intermediate tensors."""
    card = network.card
    width, height = card.size
    content = trace_to_onnx(
        _OnnxYoloModel(network),
        torch.zeros(1, 3, height, width),
        input_names=[YOLO_INPUT],
        output_names=[YOLO_OUTPUT, "boxes", "scores"],
    )
    model = onnx.load_from_string(content)
    _replace_upper_clips(model.graph)
    shape = [1, 4 + len(card.classes), min(len(card.classes), 2) * len(network.priors)]
    del model.graph.output[:]
    model.graph.output.append(helper.make_tensor_value_info(YOLO_OUTPUT, TensorProto.FLOAT, shape))
    helper.set_model_props(model, card.to_metadata())
    return model


def _replace_upper_clips(graph: onnx.GraphProto) -> None:
    """Rewrite min(x, c) as x - relu(x - c). OpenCV 4.6, as in Ubuntu 24.04, cannot parse Clip."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Clip" and not node.input[1]:
            (values, _, bound), [output] = node.input, node.output
            margin, excess = f"{output}.margin", f"{output}.excess"
            node.CopyFrom(helper.make_node("Sub", [values, excess], [output]))
            graph.node.insert(index, helper.make_node("Relu", [margin], [excess]))
            graph.node.insert(index, helper.make_node("Sub", [values, bound], [margin]))


class OnnxQuantizer:
    """Quantizes convolutions to QDQ pairs, with uint8 activations and per-channel int8 weights.

    Runtimes fuse the pairs into integer kernels. Box decoding stays in float.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model: bytes = model.SerializeToString()
        self._is_yolo = model.graph.input[0].name == YOLO_INPUT
        self.layers = [node.name for node in model.graph.node if node.op_type == "Conv"]
        self._pools = [node for node in model.graph.node if node.op_type == "MaxPool"]
        self._inputs = {node.name: node.input[:1] for node in model.graph.node}

    def quantize(self, layers: Sequence[str], images: np.ndarray) -> bytes:
        import_onnxruntime()  # disables its telemetry
        from onnxruntime.quantization import QuantType, quantize_static

        quantized_inputs = {name for layer in layers for name in self._inputs[layer]}
        pools = [pool.name for pool in self._pools if pool.output[0] in quantized_inputs]
        feeds = (
            _make_yolo_feed(image) if self._is_yolo else {"pixels": image[None]} for image in images
        )
        with TemporaryDirectory() as directory, ExitStack() as cleanup:
            # Without a root handler, the quantizer's `logging.warning` would install one.
            logging.root.addHandler(handler := logging.NullHandler())
            cleanup.callback(logging.root.removeHandler, handler)
            input_path, output_path = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
            input_path.write_bytes(self.model)
            quantize_static(
                input_path,
                output_path,
                SimpleNamespace(get_next=partial(next, feeds, None)),
                op_types_to_quantize=["Conv", "MaxPool"],
                nodes_to_quantize=[*layers, *pools],
                activation_type=QuantType.QUInt8,
                per_channel=True,
                # Limit weights to [-64, 64]. Without VNNI, x86 accumulates pairs of products in
                # 16 bits, where 2 * 255 * 127 would saturate.
                reduce_range=True,
                extra_options=dict(_QUANTIZATION_OPTIONS),
            )
            return output_path.read_bytes()

    def run(self, model: bytes, images: np.ndarray) -> Sequence[np.ndarray]:
        return (run_yolo_onnx if self._is_yolo else run_onnx)(model, images)

    def create_engine(self, model: bytes) -> OpenVinoEngine:
        return OpenVinoEngine.from_onnx(model, Path("The quantized graph"), use_cache=False)


def _convert_weights_to_float16(graph: onnx.GraphProto) -> None:
    """Store convolution weights as float16, each followed by a Cast that runtimes fold on load."""
    weights = {node.input[1] for node in graph.node if node.op_type in ("Conv", "ConvTranspose")}
    for tensor in graph.initializer:
        values = numpy_helper.to_array(tensor)
        if tensor.name in weights and np.abs(values).max() <= np.finfo(np.float16).max:
            name, fp16_name = tensor.name, f"{tensor.name}.float16"
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), fp16_name))
            cast = helper.make_node("Cast", [fp16_name], [name], to=TensorProto.FLOAT)
            graph.node.insert(0, cast)
