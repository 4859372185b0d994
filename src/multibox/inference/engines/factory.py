"""Selection of the fastest engine for a model and a device."""

from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from multibox import models
from multibox.inference.engines.base import Engine
from multibox.inference.engines.cache import get_or_create_entry, hash_source_files
from multibox.inference.engines.openvino_engine import OnnxModel, OpenVinoEngine
from multibox.models.config import ModelCard
from multibox.models.metadata import (
    decode_graph_metadata,
    get_export_format,
    read_metadata,
    read_verified_bytes,
)
from multibox.models.registry import BUILTIN_ARCHITECTURES
from multibox.utils.devices import resolves_to_cpu
from multibox.utils.errors import MultiboxError
from multibox.utils.options import Precision, select_precision

if TYPE_CHECKING:
    from multibox.models.network import Network


def open_engine(model: Path | Network, device: str, precision: Precision) -> Engine:
    """Return an export's own runtime, or else OpenVINO on a CPU and PyTorch on a GPU."""
    if isinstance(model, Path) and (export_format := get_export_format(model)):
        return _open_export(model, export_format, device, precision)
    if not resolves_to_cpu(device):
        from multibox.inference.engines.torch_engine import TorchEngine
        from multibox.models.storage import read_network

        network = read_network(model) if isinstance(model, Path) else model
        return TorchEngine(network, device, precision)
    if isinstance(model, Path):
        return OpenVinoEngine(_read_safetensors(model), precision)
    from multibox.models.onnx_graph import trace_network

    onnx = OnnxModel(Path(model.card.arch), model.card, trace_network(model, with_weights=True))
    return OpenVinoEngine(onnx, precision, use_cache=False)


def _open_export(path: Path, export_format: str, device: str, precision: Precision) -> Engine:
    if device not in ("auto", "cpu"):
        raise MultiboxError(
            f"{path}: {export_format} runs on the CPU. Use the .safetensors model for {device}."
        )
    if export_format == "ONNX":
        return OpenVinoEngine.from_onnx(read_verified_bytes(path), path, precision)
    from multibox.inference.engines.mobile_engines import LiteRtEngine, NcnnEngine

    select_precision(precision, ["fp32"], f"{path}: {export_format}")
    return (LiteRtEngine if export_format == "LiteRT" else NcnnEngine).from_file(path)


def _read_safetensors(path: Path) -> OnnxModel:
    metadata = read_metadata(path)
    card = ModelCard.from_metadata(metadata, path)
    weights = read_verified_bytes(path)
    graph = decode_graph_metadata(metadata) or _trace_missing_graph(path, card, weights)
    return OnnxModel(path, card, graph, weights)


def _trace_missing_graph(path: Path, card: ModelCard, content: bytes) -> bytes:
    """Trace a model that stores no graph, such as an unfinished run's. Tracing needs PyTorch."""

    def trace_graph() -> bytes:
        from multibox.models.onnx_graph import export_weightless_graph
        from multibox.models.storage import read_network

        return export_weightless_graph(read_network(path))

    if card.arch not in BUILTIN_ARCHITECTURES:  # the cache key does not cover a plug-in's code
        return trace_graph()
    source_digest = hash_source_files(Path(models.__file__).parent.rglob("*.py"))
    return bytes(get_or_create_entry((sha256(content).hexdigest(), source_digest), trace_graph))
