"""Selection of the PyTorch device."""

import ctypes
import logging
import platform
import re
import sys
import warnings
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from multibox.utils.errors import MultiboxError, make_unknown_name_error

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)


def select_device(name: str | torch.device = "auto") -> torch.device:
    """Validate `cpu`, `cuda`, `cuda:N` or `mps`. For `auto`, return the fastest usable device."""
    import torch

    if name == "auto":
        return list_usable_devices()[0]
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available()), "cpu": 1}
    device_type, _, index = str(name).partition(":")
    if device_type not in counts or (index and not index.isdecimal()):
        raise make_unknown_name_error("device", str(name), ["auto", *counts, "cuda:N"])
    if int(index or 0) >= counts[device_type]:
        raise MultiboxError(f"No device {name}: PyTorch found {counts[device_type]} of that type.")
    if device_type == "cuda" and (problem := _find_cuda_problem(int(index or 0))):
        raise MultiboxError(f"Cannot use {name}: {problem}.")
    return torch.device(name)


def list_usable_devices() -> list[torch.device]:
    """Return the usable devices in order of preference: a CUDA GPU, MPS, then the CPU."""
    import torch

    fallbacks = [torch.device("mps")] if torch.mps.is_available() else []
    fallbacks.append(torch.device("cpu"))
    problems = [_find_cuda_problem(index) for index in range(torch.cuda.device_count())]
    if None in problems:
        index = problems.index(None)
        return [torch.device(f"cuda:{index}" if index else "cuda"), *fallbacks]
    if problems:
        _warn_once(f"Not using the GPU: {problems[0]}.")
    return fallbacks


def _find_cuda_problem(index: int) -> str | None:
    """Return why the GPU cannot run kernels, or None. This creates no CUDA context."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # PyTorch would warn about the same problems
        if not torch.cuda.is_available():
            return f"the driver is broken, or too old for PyTorch's CUDA {torch.version.cuda}"
        major, minor = torch.cuda.get_device_capability(index)
    # Binaries (sm) run on later GPUs of the same major version; PTX (compute) on all later GPUs.
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets or any(  # no targets match on ROCm, which uses other names
        (int(target_major), int(target_minor)) <= (major, minor)
        and (code_type == "compute" or int(target_major) == major)
        for code_type, target_major, target_minor in targets
    ):
        return None
    return f"this PyTorch build has no kernels for compute capability {major}.{minor}"


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def resolves_to_cpu(name: str) -> bool:
    """Return whether `name` selects the CPU. PyTorch is not imported without a GPU driver."""
    if name == "cpu" or (name == "auto" and not (_has_gpu_driver() and find_spec("torch"))):
        return True
    return select_device(name).type == "cpu"


def _has_gpu_driver() -> bool:
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
