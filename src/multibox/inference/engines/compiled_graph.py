"""Compilation of OpenVINO models for this CPU, and thread-safe, fork-safe execution."""

import ctypes
import os
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from threading import Event, Lock, Semaphore
from typing import Any
from weakref import WeakSet

import numpy as np

from multibox.utils.dependencies import import_openvino
from multibox.utils.options import Precision
from multibox.utils.system import get_cpu_count

# Of all replicas of one graph: pico on up to four cores. Larger ones compete for the CPU's cache.
MAX_REPLICATED_BYTES = 16 * 2**20
_PRECISION_HINTS = {"fp32": "f32", "bf16": "bf16"}


class _RuntimeState:
    """Process-wide state of OpenVINO.

    Pre-fork servers such as gunicorn load a model and then fork. The child inherits OpenVINO's
    thread pool without its threads, and would hang on first use unless it is reset.
    """

    def __init__(self) -> None:
        # OpenVINO's bindings initialize their NumPy tables on first use, and deadlock on the GIL if
        # a second thread enters meanwhile. Calls are serialized until the first has returned.
        self.init_lock, self.initialized = Lock(), Event()
        self.compile_lock = Lock()  # prevents concurrent callers from compiling the same graph
        self.is_forked = False  # OpenVINO was already in use in the parent process
        self.graphs: WeakSet[CompiledGraph] = WeakSet()

    def reset_after_fork(self) -> None:
        self.init_lock, self.initialized = Lock(), Event()
        self.compile_lock = Lock()
        self.is_forked = get_core.cache_info().currsize > 0
        for graph in self.graphs:
            graph.reset_after_fork()


runtime_state = _RuntimeState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=runtime_state.reset_after_fork)


class _Request:
    """An infer request. It keeps a view of its input, which is faster than wrapping each sample."""

    def __init__(self, request: Any) -> None:
        self._request = request
        self._input: np.ndarray | None = None

    def run(self, sample: np.ndarray) -> list[np.ndarray]:
        """Return views of the outputs for one sample, which are valid until the next call."""
        if self._input is None or self._input.shape[1:] != sample.shape:
            tensor = self._request.get_input_tensor()
            tensor.shape = [1, *sample.shape]  # which may reallocate the input of a dynamic graph
            self._input = tensor.data
        self._input[0] = sample
        return [output[0] for output in self._request.infer(share_outputs=True).values()]


class CompiledGraph:
    """A compiled model with batch size 1. Up to `streams` calls run in parallel.

    It is loaded on first use. A forked process reloads it, and runs it in the calling thread.

    OpenVINO's streams share the weights, but hand each call to another thread, which costs a small
    model a tenth of its throughput. Such a model has a single-threaded replica per stream instead.
    """

    def __init__(
        self,
        compiled: bytes | memoryview,
        precision: str,
        streams: int,
        max_replicated_bytes: float = MAX_REPLICATED_BYTES,
    ) -> None:
        self._compiled, self._precision, self._streams = compiled, precision, streams
        self._is_replicated = streams > 1 and streams * len(compiled) <= max_replicated_bytes
        self._initialize_state()
        runtime_state.graphs.add(self)

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        """Run the samples of `inputs` sequentially, and return each output as a batch."""
        results = [self.run_sample(sample, _copy_outputs) for sample in inputs]
        return list(map(np.stack, zip(*results, strict=True)))

    def run_sample[T](self, sample: np.ndarray, read_outputs: Callable[..., T]) -> T:
        """Return `read_outputs(*outputs)`. It must copy what it keeps: the buffers are reused."""
        init_lock = nullcontext() if runtime_state.initialized.is_set() else runtime_state.init_lock
        with init_lock, self._replica_limit:
            try:
                request = self._idle_requests.pop()
            except IndexError:
                request = _Request(self._load_model().create_infer_request())
            result = read_outputs(*request.run(sample))
            self._idle_requests.append(request)
            runtime_state.initialized.set()
        return result

    def reset_after_fork(self) -> None:
        # Leak the parent's models deliberately: destructors would join threads that do not exist.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._models, self._idle_requests)))
        self._initialize_state()

    def _initialize_state(self) -> None:
        self._models: list[Any] = []
        self._idle_requests: deque[_Request] = deque()
        self._lock = Lock()
        self._replica_limit = Semaphore(self._streams) if self._is_replicated else nullcontext()

    def _load_model(self) -> Any:
        """Return a new replica, or else the one `openvino.CompiledModel` of all requests."""
        with self._lock:
            if self._is_replicated or not self._models:
                # OpenVINO copies a `bytes` argument, but shares the memory of a tensor.
                blob = np.require(np.frombuffer(self._compiled, np.uint8), requirements="W")
                self._compiled = blob.data
                tensor = import_openvino().Tensor(blob, shared_memory=True)
                streams, threads = (1, 1) if self._is_replicated else (self._streams, None)
                config = _build_config(self._precision, streams, threads)
                self._models.append(get_core().import_model(tensor, "CPU", config))
            return self._models[-1]


def _copy_outputs(*outputs: np.ndarray) -> list[np.ndarray]:
    return [output.copy() for output in outputs]


def compile_graph(model: Any, precision: str) -> bytes:
    """Compile an `openvino.Model` for this CPU, and return it serialized."""
    compiled = get_core().compile_model(model, "CPU", _build_config(precision, streams=1))
    return compiled.export_model().getvalue()


def get_cpu_precisions() -> list[Precision]:
    """Return the precisions that this CPU supports natively, fastest first."""
    has_bf16 = "BF16" in get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ["bf16", "fp32"] if has_bf16 else ["fp32"]


@cache
def has_int8_saturation() -> bool:
    """Test whether a worst-case INT8 convolution overflows. CPU flags do not reveal this."""
    openvino = import_openvino()
    ops, channels = openvino.opset13, 32
    max_input = np.full((1, channels, 4, 4), 255, np.float32)
    parameter = ops.parameter(max_input.shape, np.float32)
    activations = ops.fake_quantize(parameter, *np.array([0, 255, 0, 255], np.float32), levels=256)
    int8_kernel = ops.constant(np.full((channels, channels, 1, 1), 127, np.int8))
    kernel = ops.multiply(ops.convert(int8_kernel, np.float32), np.float32(1 / 127))
    sums = ops.convolution(activations, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    compiled = compile_graph(openvino.Model([sums], [parameter]), "fp32")
    return not np.allclose(CompiledGraph(compiled, "fp32", streams=1)(max_input), 255 * channels)


@cache
def get_core() -> Any:
    return import_openvino().Core()


def _build_config(precision: str, streams: int, threads: int | None = None) -> dict[str, Any]:
    return {
        "INFERENCE_PRECISION_HINT": _PRECISION_HINTS[precision],
        "INFERENCE_NUM_THREADS": 1 if runtime_state.is_forked else threads or get_cpu_count(),
        "NUM_STREAMS": 0 if runtime_state.is_forked else streams,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # with pinning, two processes contend for the same cores
    }
