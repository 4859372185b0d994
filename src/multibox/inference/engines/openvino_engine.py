"""The OpenVINO engine for CPUs. It runs an ONNX graph, and does not require PyTorch."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from multibox.boxes.ops import Size
from multibox.inference.engines.base import MAX_INPUT_SHAPES
from multibox.inference.engines.cache import get_or_create_entry, hash_source_files
from multibox.inference.engines.compiled_graph import (
    CompiledGraph,
    compile_graph,
    get_core,
    get_cpu_precisions,
    has_int8_saturation,
    runtime_state,
)
from multibox.inference.engines.shape_policy import ShapePolicy
from multibox.inference.engines.sparse_outputs import Outputs, select_priors, stack_outputs
from multibox.models import migrations
from multibox.models.config import ModelCard
from multibox.models.metadata import parse_onnx_metadata
from multibox.utils.dependencies import import_openvino
from multibox.utils.errors import MultiboxError
from multibox.utils.options import select_precision
from multibox.utils.system import get_cpu_count

_NORMALIZATION_OPS = ["Parameter", "Convert", "Transpose", "Subtract", "Divide"]


@dataclass(frozen=True)
class OnnxModel:
    """A serialized model that is independent of the CPU."""

    path: Path  # for error messages
    card: ModelCard = field(compare=False)
    graph: bytes = field(repr=False)
    weights: bytes = field(default=b"", repr=False)  # a `.safetensors` file, if `graph` has none

    @property
    def is_quantized(self) -> bool:
        """Unlike `card.int8`, this also holds for the quantizer's candidates."""
        return b"DequantizeLinear" in self.graph


class _Graphs(NamedTuple):
    """Two configurations of one graph. Both load lazily, because most programs need only one."""

    latency: CompiledGraph
    throughput: CompiledGraph


class OpenVinoEngine:
    """Runs in bf16 by default if the CPU supports it. Box decoding always runs in float32.

    A common input shape has its own static graph, to which `optimize_graph` can apply its rewrites.
    The other shapes share one dynamic graph.
    """

    device = "cpu"
    batch_size = 8  # enough that images of one shape run consecutively, in a warm CPU cache

    def __init__(self, model: OnnxModel, precision: str = "auto", use_cache: bool = True) -> None:
        self._init_args = model, precision, use_cache
        self.card = model.card
        self.precision: str = select_precision(precision, get_cpu_precisions(), "This CPU")
        cpu_count = get_cpu_count()
        self.workers = cpu_count + (cpu_count + 1) // 2  # extra threads hide the wake-up latency

        cache_key = _compute_cache_key(model, self.precision) if use_cache else None
        load_graphs = partial(_load_graphs, model, self.precision, cache_key)
        self._get_graphs = lru_cache(MAX_INPUT_SHAPES)(load_graphs)
        # OpenVINO 2026.5 computes wrong scores and boxes for INT8 graphs with dynamic shapes.
        allows_dynamic_graph = self.card.resize_mode == "dynamic" and not model.is_quantized
        self._shape_policy = ShapePolicy() if allows_dynamic_graph else None
        self._is_for_throughput = False
        if self.card.resize_mode != "dynamic":  # otherwise the images determine the shapes
            self._get_graphs(self.card.size)

    @classmethod
    def from_onnx(
        cls, onnx: bytes, path: Path, precision: str = "auto", use_cache: bool = True
    ) -> Self:
        card = ModelCard.from_metadata(parse_onnx_metadata(onnx, path), path)
        return cls(OnnxModel(path, card, onnx), precision, use_cache)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the uncompiled model, so that the receiving process compiles it for its CPU."""
        return _unpickle_engine, self._init_args

    def optimize_for_throughput(self) -> Self:
        if runtime_state.is_forked:
            return self
        engine = object.__new__(type(self))  # `copy` would recompile, through `__reduce__`
        vars(engine).update(vars(self), _is_for_throughput=True)
        return engine

    def run(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        boxes, scores = self._select_graph((pixels.shape[2], pixels.shape[1]), len(pixels))(pixels)
        return boxes, scores

    def run_sparse(self, images: Sequence[np.ndarray], threshold: float) -> Outputs:
        read_outputs = partial(select_priors, threshold=threshold)
        outputs = {}
        for index, image in sorted(enumerate(images), key=lambda item: item[1].shape):
            graph = self._select_graph((image.shape[1], image.shape[0]))
            outputs[index] = graph.run_sample(image, read_outputs)
        return stack_outputs([outputs[index] for index in range(len(images))])

    def _select_graph(self, size: Size, run_count: int = 1) -> CompiledGraph:
        policy = self._shape_policy
        with runtime_state.compile_lock:
            graphs = self._get_graphs(policy.select_graph_size(size, run_count) if policy else size)
        return graphs.throughput if self._is_for_throughput else graphs.latency


# Cached, because a process pool pickles the same detector with every task.
@lru_cache(maxsize=2)
def _unpickle_engine(model: OnnxModel, precision: str, use_cache: bool) -> OpenVinoEngine:
    return OpenVinoEngine(model, precision, use_cache)


def _load_graphs(
    model: OnnxModel, precision: str, cache_key: tuple[str, ...] | None, size: Size | None
) -> _Graphs:
    """Compile `model` for `size`, or `None` for any size. A `cache_key` enables the disk cache."""

    def compile_model() -> bytes:
        with runtime_state.init_lock:
            graph = _read_graph(model, size)
            graph = optimize_graph(graph, precision) if size else graph
        if model.card.int8:
            migrations.migrate_int8_graph(graph, has_int8_saturation)
        return compile_graph(graph, precision)

    key = cache_key and (*cache_key, str(size))
    blob = get_or_create_entry(key, compile_model) if key else compile_model()
    latency, cpu_count = CompiledGraph(blob, precision, streams=1), get_cpu_count()
    return _Graphs(latency, CompiledGraph(blob, precision, cpu_count) if cpu_count > 1 else latency)


def _read_graph(model: OnnxModel, size: Size | None) -> Any:
    """Return an `openvino.Model` for one image of `size`, with constant weights and no NMS."""
    openvino = import_openvino()
    try:
        graph = get_core().read_model(model.graph)
    except RuntimeError as error:
        raise MultiboxError(f"{model.path}: OpenVINO cannot read the model's graph.") from error
    pixels, *weight_inputs = graph.get_parameters()
    if weight_inputs:
        from safetensors.numpy import load

        tensors = load(model.weights)
        for node in weight_inputs:
            tensor = tensors[node.get_friendly_name().removeprefix("network.")]
            tensor = tensor.astype(node.get_element_type().to_dtype(), copy=False)
            node.output(0).replace(openvino.opset13.constant(tensor).output(0))
    if model.card.layout == "yolo":
        pixels = _replace_yolo_input(pixels)
    graph = openvino.Model(graph.add_outputs(["boxes", "scores"]), [pixels])
    width, height = size or (-1, -1)
    graph.reshape([1, height, width, 3])
    # Folding would also dequantize INT8 weights, and their convolutions would then run in float.
    if model.card.resize_mode == "dynamic" and not model.is_quantized:
        from openvino.passes import ConstantFolding, Manager

        # The ops that derive the priors from the input's shape would block `optimize_graph`.
        passes = Manager()
        passes.register_pass(ConstantFolding())
        passes.run_passes(graph)
    return graph


def _replace_yolo_input(images: Any) -> Any:
    """Return an NHWC uint8 parameter that replaces NCHW float `images` and its scaling by 255."""
    ops = import_openvino().opset13
    [scaling_input] = images.output(0).get_target_inputs()
    pixels = ops.parameter([1, -1, -1, 3], np.uint8)
    planes = ops.transpose(ops.convert(pixels, np.float32), [0, 3, 1, 2])
    scaling_input.get_node().output(0).replace(planes.output(0))
    return pixels


def optimize_graph(graph: Any, precision: str) -> Any:
    """Return an equivalent of the static-shape `graph` that runs faster on this CPU."""
    from multibox.inference.engines import winograd

    if platform.machine().lower() not in ("x86_64", "amd64"):  # the rewrites target x86 kernels
        return graph
    vectorize_normalization(graph)
    if precision == "fp32":
        return winograd.rewrite_convolutions(graph, winograd.FP32_ALGORITHM)
    # Intel's AMX multiplies so fast that Winograd's extra additions cost more than they save.
    if "AMD" in get_core().get_property("CPU", "FULL_DEVICE_NAME"):
        return winograd.rewrite_convolutions(graph, winograd.BF16_ALGORITHM)
    return graph


def vectorize_normalization(graph: Any) -> None:
    """Rewrite the ops of `Network.normalise` in place to run on NHWC, if `graph` starts with them.

    This removes two transposes. Each image row is treated as W * 3 values, because a loop over
    three channels does not vectorize.
    """
    ops = import_openvino().opset13
    nodes = graph.get_parameters()
    while (
        len(nodes) < len(_NORMALIZATION_OPS)
        and len(consumers := nodes[-1].output(0).get_target_inputs()) == 1
    ):
        nodes.append(consumers.pop().get_node())
    if [node.get_type_name() for node in nodes] != _NORMALIZATION_OPS:
        return
    _, convert, _, subtract, divide = nodes
    _, height, width, _ = shape = list(convert.shape)
    mean, std = (
        ops.tile(ops.reshape(node.input_value(1), [3], False), np.array([width]))
        for node in (subtract, divide)
    )
    rows = ops.divide(ops.subtract(ops.reshape(convert, [height, -1], False), mean), std)
    divide.output(0).replace(ops.transpose(ops.reshape(rows, shape, False), [0, 3, 1, 2]).output(0))


def _compute_cache_key(model: OnnxModel, precision: str) -> tuple[str, ...]:
    """Return everything that a compiled graph depends on: model, CPU, runtime and rewrite code."""
    digests = [sha256(content).hexdigest() for content in (model.graph, model.weights)]
    properties = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    cpu = [str(get_core().get_property("CPU", name)) for name in properties]
    code = hash_source_files([*Path(__file__).parent.glob("*.py"), Path(migrations.__file__)])
    return *digests, precision, *cpu, import_openvino().__version__, code
