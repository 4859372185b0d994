"""The PyTorch engine: for GPUs, for validation during training, and as the reference in tests."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import lru_cache, partial
from threading import Lock
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.boxes.ops import Array, Size
from multibox.inference.engines.base import CPU_BATCH_SIZE, MAX_INPUT_SHAPES
from multibox.models.network import Network
from multibox.models.onnx_graph import InferenceModel
from multibox.utils.devices import select_device
from multibox.utils.options import Precision, select_precision
from multibox.utils.system import get_cpu_count

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_GPU_PRECISIONS: list[Precision] = ["fp16", "bf16", "fp32"]  # the first is the default
_CPU_PRECISIONS: list[Precision] = ["fp32", "bf16", "fp16"]
_CUDA_GRAPH_BATCH_SIZES = (1, 8, 32)
_MPS_LOCK = Lock()  # MPS has one command queue per process, which is not thread-safe

Outputs = tuple[Tensor, Tensor]


class TorchEngine:
    """Runs a snapshot of `network`, by default in fp16 on a GPU and in fp32 on a CPU."""

    def __init__(
        self, network: Network, device: str | torch.device = "auto", precision: str = "auto"
    ) -> None:
        self._init_options = str(device), precision
        device = select_device(device)
        is_gpu = device.type != "cpu"
        self.card, self.device = network.card, str(device)
        supported = _GPU_PRECISIONS if is_gpu else _CPU_PRECISIONS
        self.precision: str = select_precision(precision, supported, self.device)
        self.batch_size = max(_CUDA_GRAPH_BATCH_SIZES) if is_gpu else CPU_BATCH_SIZE
        self.workers = min(get_cpu_count(), 12) if is_gpu else 2
        self._lock = Lock()
        dtype = DTYPES[self.precision]
        with self._lock_device():
            self._model = InferenceModel(_copy_for_inference(network, device, dtype), dtype)
        self._graph_batch_sizes = _CUDA_GRAPH_BATCH_SIZES if device.type == "cuda" else ()
        # The graphs replay one at a time and their outputs are cloned, so they can share memory.
        memory_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._get_runner = lru_cache(MAX_INPUT_SHAPES * len(_CUDA_GRAPH_BATCH_SIZES))(
            partial(_create_runner, self._model, memory_pool)
        )
        for batch_size in self._graph_batch_sizes:
            self._get_runner(self.card.size, batch_size)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a CPU copy of the network, so that the receiving process selects its device."""
        with self._lock_device():
            return type(self), (self._model.network.copy_to_cpu(), *self._init_options)

    def optimize_for_throughput(self) -> Self:
        return self

    def run(self, pixels: np.ndarray) -> tuple[Array, Array]:
        with self._lock_device():
            boxes, scores = self._forward(pixels)
            # On CUDA, NMS runs on the device. For one image on a CPU, NumPy has less overhead.
            if self.device.startswith("mps") or (len(pixels) == 1 and not boxes.is_cuda):
                return boxes.cpu().numpy(), scores.cpu().numpy()
        return boxes, scores

    def _lock_device(self) -> AbstractContextManager[object]:
        return _MPS_LOCK if self.device.startswith("mps") else nullcontext()

    @torch.inference_mode()
    def _forward(self, pixels: np.ndarray) -> Outputs:
        count, height, width, _ = pixels.shape
        graph_size = min((size for size in self._graph_batch_sizes if size >= count), default=None)
        padded = torch.from_numpy(pixels).to(self.device)
        if graph_size and graph_size > count:
            padded = F.pad(padded, (0, 0) * 3 + (0, graph_size - count))
        with self._lock:
            boxes, scores = self._get_runner((width, height), graph_size)(padded)
        return boxes[:count], scores[:count]


@torch.inference_mode()
def _create_runner(
    model: InferenceModel, memory_pool: Any, size: Size, graph_batch_size: int | None
) -> Callable[[Tensor], Outputs]:
    """Return a function that runs `model` on inputs of `size`.

    With `graph_batch_size`, it replays a CUDA graph, which replaces hundreds of kernel launches.
    """
    network, (width, height) = model.network, size
    priors = network.priors if size == network.card.size else network.make_priors(size)
    run_model = partial(model, priors=priors)
    if graph_batch_size is None:
        return run_model
    inputs = priors.new_zeros(graph_batch_size, height, width, 3, dtype=torch.uint8)
    graph = torch.cuda.CUDAGraph()
    # Disable TF32, with which cuDNN computes fp32 convolutions with a 10-bit mantissa.
    with torch.cuda.device(priors.device), torch.backends.cudnn.flags(True, allow_tf32=False):
        run_model(inputs)  # warm-up: cuDNN cannot select its kernels during capture
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, memory_pool, stream, capture_error_mode="thread_local"):
            boxes, scores = run_model(inputs)

    # The graph reads `priors` by address, so the function must keep that tensor alive.
    def replay(pixels: Tensor, _priors: Tensor = priors) -> Outputs:
        inputs.copy_(pixels)
        graph.replay()
        return boxes.clone(), scores.clone()

    return replay


def _copy_for_inference(network: Network, device: torch.device, dtype: torch.dtype) -> Network:
    """Copy `network` and cast its convolutions. Normalization layers and priors stay float32."""
    copy = deepcopy(network).eval().requires_grad_(False).to(device)
    for layer in copy.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return copy
