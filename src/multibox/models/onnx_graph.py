"""The inference graph that all engines run, as a PyTorch module and traced to ONNX."""

import warnings
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from multibox.models.metadata import encode_graph_metadata
from multibox.models.network import Network
from multibox.models.storage import save_tensors
from multibox.utils.files import Overwrite

OPSET = 17


class InferenceModel(nn.Module):
    """Maps uint8 images to decoded float32 boxes and scores, running the network in `dtype`."""

    def __init__(self, network: Network, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.network, self.dtype = network, dtype

    def forward(self, pixels: Tensor, priors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        images = self.network.normalise(pixels)
        use_amp = self.dtype != torch.float32
        with torch.autocast(pixels.device.type, self.dtype, enabled=use_amp, cache_enabled=False):
            stages = self.network(images)
        return self.network.decode(stages, priors)


class _DynamicInputModel(nn.Module):
    """Generates the priors inside the graph, so that the traced graph accepts any input shape."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        priors = self.network.make_priors((pixels.shape[2], pixels.shape[1]))
        return self.network.decode(self.network(self.network.normalise(pixels)), priors)


def export_weightless_graph(network: Network) -> bytes:
    """Return an ONNX graph that takes each state dict tensor as an input named `network.KEY`."""
    return trace_network(network, with_weights=False)


def save_with_graph(network: Network, path: Path, overwrite: Overwrite = False) -> None:
    """Save a model with its ONNX graph, so that it runs without PyTorch or its source code."""
    metadata = network.card.to_metadata() | encode_graph_metadata(export_weightless_graph(network))
    save_tensors(network.state_dict(), metadata, path, overwrite)


def trace_to_onnx(module: nn.Module, example: Tensor, **options: Any) -> bytes:
    """Trace `module` in eval mode. `options` are passed to `torch.onnx.export`."""
    buffer: Any = BytesIO()
    # The deprecated TorchScript exporter is deliberate. Every training run exports a graph within
    # its time budget. For nano that takes 0.7 CPU seconds, against 7.7 with `dynamo=True` (PyTorch
    # 2.16): 6% of a two-minute run, and a background export would compete for the same cores.
    # The ignored warnings report the deprecation, and that some sizes become constants.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(), (example,), buffer, opset_version=OPSET, dynamo=False, **options
        )
    return buffer.getvalue()


def trace_network(network: Network, with_weights: bool) -> bytes:
    """Return the ONNX graph of `InferenceModel`. H and W are dynamic if the card's input is."""
    width, height = network.card.size
    is_dynamic = network.card.resize_mode == "dynamic"
    axes = {name: {0: "batch"} for name in ("pixels", "boxes", "scores")}
    if is_dynamic:
        axes["pixels"] |= {1: "height", 2: "width"}
        axes["boxes"][1] = axes["scores"][1] = "priors"
    return trace_to_onnx(
        (_DynamicInputModel if is_dynamic else InferenceModel)(network.copy_to_cpu()),
        torch.zeros(1, height, width, 3, dtype=torch.uint8),
        export_params=with_weights,
        do_constant_folding=with_weights,
        input_names=["pixels"],
        output_names=["boxes", "scores"],
        dynamic_axes=axes,
    )
