"""Editing of a serialized LiteRT graph, for operators that the converter cannot emit."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import ArrayLike

FLOAT, INT, BOOL = schema.TensorType.FLOAT32, schema.TensorType.INT32, schema.TensorType.BOOL


class GraphEditor:
    """Appends and replaces operators in a LiteRT model. Tensors are identified by their index."""

    def __init__(self, content: bytes) -> None:
        # The schema types every field as optional, but a converted model has them all.
        model = cast(Any, flatbuffer_utils.convert_bytearray_to_object(bytearray(content)))
        self._model = model
        self._graph, self._signature = model.subgraphs[0], model.signatureDefs[0]

    def get_input(self) -> int:
        return self._graph.inputs[0]

    def get_output(self, name: str) -> int:
        return {item.name.decode(): item.tensorIndex for item in self._signature.outputs}[name]

    def get_shape(self, tensor: int) -> tuple[int, ...]:
        return tuple(map(int, self._graph.tensors[tensor].shape))

    def set_shape(self, tensor: int, shape: Sequence[int]) -> None:
        self._graph.tensors[tensor].shape = list(shape)

    def set_shape_signature(self, tensor: int, signature: Sequence[int]) -> None:
        """Declare the dimensions that may vary, as -1."""
        self._graph.tensors[tensor].shapeSignature = list(signature)

    def get_indices(self, tensor: int) -> list[int]:
        """Return the values of a constant int32 tensor."""
        data = self._model.buffers[self._graph.tensors[tensor].buffer].data
        return np.frombuffer(bytes(data), np.int32).tolist()

    def rewrite_operators(self, rewrite: Callable[[str, list[int], int], bool]) -> None:
        """Call `rewrite(name, inputs, output)` for each operator, in order.

        It may change `inputs` in place, or append a replacement and return True.
        """
        operators, self._graph.operators = self._graph.operators, []
        for operator in operators:
            name = flatbuffer_utils.opcode_to_name(self._model, operator.opcodeIndex) or ""
            operator.inputs = list(operator.inputs)
            if not rewrite(name, operator.inputs, operator.outputs[0]):
                self._graph.operators.append(operator)

    def add_tensor(self, shape: Sequence[int], dtype: int, buffer: int = 0) -> int:
        tensor = schema.TensorT()
        tensor.name = f"appended_{len(self._graph.tensors)}"
        tensor.shape, tensor.type, tensor.buffer = list(shape), dtype, buffer
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def add_constant(self, values: ArrayLike, dtype: int = FLOAT) -> int:
        array, buffer = np.array(values, np.int32 if dtype == INT else np.float32), schema.BufferT()
        buffer.data = list(array.tobytes())
        self._model.buffers.append(buffer)
        return self.add_tensor(array.shape, dtype, len(self._model.buffers) - 1)

    def add_operator(
        self, name: str, inputs: list[int], outputs: list[int], options: Any = None
    ) -> None:
        """Append the built-in operator `name`. `options` is a schema object, if not the default."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        # Older runtimes read the deprecated 7-bit field, which all operators in use here fit.
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
        operator.opcodeIndex = len(self._model.operatorCodes)
        operator.inputs, operator.outputs = inputs, outputs
        if options:
            options_name = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options_name)
            operator.builtinOptions = options
        self._model.operatorCodes.append(code)
        self._graph.operators.append(operator)

    def apply_elementwise(self, name: str, *inputs: int, dtype: int = FLOAT) -> int:
        output = self.add_tensor(np.broadcast_shapes(*map(self.get_shape, inputs)), dtype)
        self.add_operator(name, list(inputs), [output])
        return output

    def apply_mask(self, tensor: int, mask: int) -> int:
        """Return the float `tensor` where the boolean `mask` is true, and zero elsewhere."""
        return self.apply_elementwise("SELECT_V2", mask, tensor, self.add_constant([0]))

    def clip_to_unit_range(self, tensor: int) -> int:
        tensor = self.apply_elementwise("MAXIMUM", tensor, self.add_constant([0]))
        return self.apply_elementwise("MINIMUM", tensor, self.add_constant([1]))

    def reshape(self, tensor: int, *shape: int) -> int:
        output = self.add_tensor(shape, self._graph.tensors[tensor].type)
        self.add_operator("RESHAPE", [tensor, self.add_constant(shape, INT)], [output])
        return output

    def gather(self, tensor: int, indices: int, axis: int = 0) -> int:
        shape = list(self.get_shape(tensor))
        shape[axis : axis + 1] = self.get_shape(indices)
        output = self.add_tensor(shape, self._graph.tensors[tensor].type)
        self.add_operator("GATHER", [tensor, indices], [output], schema.GatherOptionsT(axis=axis))
        return output

    def select_top(self, vector: int, count: int) -> tuple[int, int]:
        """Return the `count` largest values in descending order, and their indices."""
        values, indices = self.add_tensor([count], FLOAT), self.add_tensor([count], INT)
        self.add_operator("TOPK_V2", [vector, self.add_constant(count, INT)], [values, indices])
        return values, indices

    def set_outputs(self, outputs: dict[str, int]) -> None:
        self._graph.outputs, self._signature.outputs = list(outputs.values()), []
        for name, tensor in outputs.items():
            entry = schema.TensorMapT()
            entry.name, entry.tensorIndex = name, tensor
            self._signature.outputs.append(entry)
            self._graph.tensors[tensor].name = name

    def serialize(self) -> bytes:
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self._model))
