"""NCNN export through its converter, pnnx."""

import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import ncnn
import numpy as np
import pnnx
import torch

from multibox.exporting.ncnn_resizing import make_resizable
from multibox.exporting.planar import PlanarModel, get_trace_size
from multibox.exporting.verification import make_unsupported_error, verify_float16, verify_graph
from multibox.exporting.yolo import YoloModel
from multibox.inference.engines.mobile_engines import NcnnEngine, NcnnFiles
from multibox.models.metadata import append_ncnn_metadata, embed_checksum
from multibox.models.network import Network
from multibox.models.onnx_graph import trace_to_onnx

_BLOB_NAMES = {b"in0": b"pixels", b"out0": b"boxes", b"out1": b"scores"}


def export_ncnn(network: Network, images: np.ndarray, *, float16: bool) -> NcnnFiles:
    """Return the content of the `.param` and `.bin` files, verified on (N, H, W, 3) `images`."""
    files = _convert_network(network, float16=False)
    outputs = verify_graph("NCNN", NcnnEngine(network.card, files).run, network, images)
    if float16:
        files = _convert_network(network, float16=True)
        verify_float16("NCNN", NcnnEngine(network.card, files).run(images), outputs)
    param = append_ncnn_metadata(files.param, network.card.to_metadata())
    return NcnnFiles(embed_checksum(param, files.weights), files.weights)


def _convert_network(network: Network, float16: bool) -> NcnnFiles:
    card = network.card
    width, height = get_trace_size(card)
    # `PlanarModel` takes the output of NCNN's `Mat.from_pixels`.
    module = YoloModel(network) if card.layout == "yolo" else PlanarModel(network)
    with TemporaryDirectory() as directory:
        model = trace_to_onnx(module, torch.zeros(1, 3, height, width))
        Path(directory, "model.onnx").write_bytes(model)
        options = [f"inputshape=[1,3,{height},{width}]", f"fp16={float16:d}"]
        command = [pnnx.EXEC_PATH, "model.onnx", *options]
        if status := subprocess.run(command, cwd=directory, capture_output=True).returncode:
            raise make_unsupported_error("NCNN", card, f"pnnx exited with status {status}")
        lines = Path(directory, "model.ncnn.param").read_bytes().splitlines()
        weights = Path(directory, "model.ncnn.bin").read_bytes()
    if card.resize_mode == "dynamic":
        lines = make_resizable(lines)
    # After two header lines, each line starts with a layer type. pnnx emits unsupported ones too.
    layer_types = {line.split()[0].decode() for line in lines[2:]}
    if unsupported := sorted(name for name in layer_types if ncnn.layer_to_index(name) < 0):
        raise make_unsupported_error("NCNN", card, f"no layer for {', '.join(unsupported)}")
    param = b"".join(line + b"\n" for line in lines)
    if card.layout == "native":  # YOLO programs use pnnx's own blob names
        param = re.sub(rb"\b(in0|out[01])\b", lambda match: _BLOB_NAMES[match[0]], param)
    return NcnnFiles(param, weights)
