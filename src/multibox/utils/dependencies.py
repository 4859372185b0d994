"""Checks for optional dependencies, and imports of runtimes with their telemetry disabled."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from multibox.utils.errors import MultiboxError
from multibox.utils.system import override_environ

_EXTRA_MODULES = {
    "hub": ("transformers", "torch", "torchvision", "timm"),
    "litert": ("ai_edge_litert",),
    "litert-export": ("litert_torch",),
    "ncnn": ("ncnn",),
    "ncnn-export": ("pnnx", "ncnn"),
    "parquet": ("pyarrow",),
    "serve": ("fastapi", "uvicorn", "python_multipart"),
    "train": ("torch", "onnx", "onnxruntime"),
}
_OPENVINO_CONVERTER = "openvino.tools.ovc"  # sends telemetry on import


def require_extra(extra: str, purpose: str) -> None:
    """Raise if a module of `extra` is not installed. No module is imported."""
    for module in _EXTRA_MODULES[extra]:
        if find_spec(module) is None:
            raise MultiboxError(
                f'{purpose} needs {module}, which comes with `pip install ".[{extra}]"`.'
            )


def import_openvino() -> Any:
    """Import OpenVINO. Its converter is deferred until user code accesses `convert_model`."""
    if "openvino" not in sys.modules:
        sys.modules[_OPENVINO_CONVERTER] = None  # type: ignore[assignment]
        try:
            vars(import_module("openvino")).setdefault("__getattr__", _get_lazy_attribute)
        finally:
            sys.modules.pop(_OPENVINO_CONVERTER, None)
    return import_module("openvino")


def _get_lazy_attribute(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_OPENVINO_CONVERTER).convert_model


@cache
def import_onnxruntime() -> Any:
    """Import ONNX Runtime, which reads `ORT_DISABLE_TELEMETRY` once, during initialization."""
    with override_environ(ORT_DISABLE_TELEMETRY="1"):
        runtime = import_module("onnxruntime")
        runtime.disable_telemetry_events()
    return runtime
