"""INT8 quantization of a LiteRT graph, from its first convolution to its last ones.

Normalization and box decoding stay in float: 8 bits cannot represent a pixel coordinate.
"""

import re
from collections.abc import Sequence
from contextlib import redirect_stderr
from copy import deepcopy
from io import StringIO
from typing import Any

import numpy as np
from ai_edge_quantizer import qtyping, quantizer
from ai_edge_quantizer.utils import tfl_flatbuffer_utils as flatbuffer

from multibox.inference.engines.mobile_engines import LiteRtEngine, make_litert_feed
from multibox.models.config import ModelCard
from multibox.utils.system import get_cpu_count

_OPERATORS = qtyping.TFLOperationName
_CONVOLUTIONS = {_OPERATORS.CONV_2D, _OPERATORS.DEPTHWISE_CONV_2D, _OPERATORS.CONV_2D_TRANSPOSE}


class LiteRtQuantizer:
    """Quantizes with AI Edge Quantizer, to int8 activations and per-channel int8 weights."""

    def __init__(self, model: bytes, card: ModelCard) -> None:
        self.model, self._card = model, card
        self.layers = _list_quantizable_layers(model)
        self._range_cache: dict[bytes, Any] = {}  # activation ranges of all layers, by image batch

    def quantize(self, layers: Sequence[str], images: np.ndarray) -> bytes:
        feeds = {"serving_default": [make_litert_feed(image, self._card) for image in images]}
        with redirect_stderr(StringIO()):  # the library has no option to hide its progress bars
            if (key := images.tobytes()) not in self._range_cache:
                calibrator = self._create_backend(self.layers)
                self._range_cache[key] = calibrator.calibrate(feeds, num_threads=get_cpu_count())
            ranges = deepcopy(self._range_cache[key])
            result = self._create_backend(layers).quantize(ranges, enable_progress_report=False)
        return bytes(result.quantized_model)

    def run(self, model: bytes, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.create_engine(model).run(images)

    def create_engine(self, model: bytes) -> LiteRtEngine:
        return LiteRtEngine(self._card, model)

    def _create_backend(self, layers: Sequence[str]) -> quantizer.Quantizer:
        backend = quantizer.Quantizer(self.model)
        pattern = f"^(?:{'|'.join(map(re.escape, layers))})$"
        backend.add_static_config(
            pattern, _OPERATORS.ALL_SUPPORTED, activation_num_bits=8, weight_num_bits=8
        )
        return backend


def _list_quantizable_layers(model: bytes) -> list[str]:
    """Return the scope names of the convolutions, and of the operators between convolutions.

    The latter include addition, padding and pooling. In float, each would need a dequantize and
    a quantize operator.
    """
    parsed = flatbuffer.read_model(model)
    graph = parsed.subgraphs[0]
    types = [flatbuffer.TFL_OP_CODE_TO_NAME.get(code.builtinCode) for code in parsed.operatorCodes]

    def find_reachable(operators: Sequence[Any], incoming: str, outgoing: str) -> set[int]:
        """Return the IDs of the convolutions and of the `operators` reachable from them."""
        tensors: set[int] = set()
        reachable = set()
        for operator in operators:
            is_convolution = types[operator.opcodeIndex] in _CONVOLUTIONS
            if is_convolution or not tensors.isdisjoint(getattr(operator, incoming)):
                tensors.update(getattr(operator, outgoing))
                reachable.add(id(operator))
        return reachable

    downstream = find_reachable(graph.operators, "inputs", "outputs")
    upstream = find_reachable(graph.operators[::-1], "outputs", "inputs")
    operators = [operator for operator in graph.operators if id(operator) in downstream & upstream]
    return [flatbuffer.get_op_scope(operator, graph.tensors) for operator in operators]
