"""Removal of the traced input size from a LiteRT graph, so that its input can be resized.

No operator reads a shape at run time, because delegates such as XNNPACK reject dynamic tensors. To
a program that does not resize the input, the result is an ordinary static graph.
"""

from functools import partial
from math import prod

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from multibox.boxes.ops import Size
from multibox.exporting.litert_graph import FLOAT, INT, GraphEditor
from multibox.exporting.verification import DynamicInputError

_SPATIAL_AXES = [1, 2]  # of (N, H, W, C)


def make_resizable(model: bytes, default_size: Size) -> bytes:
    """Rewrite `model` for any input whose sides are multiples of 32, by default `default_size`."""
    editor = GraphEditor(model)
    editor.rewrite_operators(partial(_rewrite_operator, editor))
    # Let the runtime infer every tensor's shape, which programs may read from the file.
    interpreter = Interpreter(
        model_content=editor.serialize(),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    tensors = interpreter.get_tensor_details()  # allocation adds temporary ones
    interpreter.resize_tensor_input(editor.get_input(), [1, *default_size[::-1], 3])
    try:
        interpreter.allocate_tensors()
    except RuntimeError as error:
        raise DynamicInputError from error
    for tensor in interpreter.get_tensor_details()[: len(tensors)]:
        editor.set_shape(tensor["index"], tensor["shape"])
    return editor.serialize()


def _rewrite_operator(editor: GraphEditor, name: str, inputs: list[int], output: int) -> bool:
    input_shape, output_shape = editor.get_shape(inputs[0]), list(editor.get_shape(output))
    match name:
        case "RESHAPE":  # the longest axis is that of the priors, or else its length is fixed
            output_shape[output_shape.index(max(output_shape))] = -1
            inputs[1] = editor.add_constant(output_shape, INT)
        case "SLICE":
            lengths = zip(input_shape, output_shape, strict=True)
            sizes = [-1 if full == length else length for full, length in lengths]
            inputs[2] = editor.add_constant(sizes, INT)
            editor.set_shape_signature(output, sizes)  # or the kernel requires the stored shape
        case "RESIZE_NEAREST_NEIGHBOR":  # a top-down step: repeat each cell in a 2 x 2 block
            copies = editor.add_tensor([*input_shape[:3], 4 * input_shape[3]], FLOAT)
            concatenation_options = schema.ConcatenationOptionsT(axis=3)
            editor.add_operator("CONCATENATION", inputs[:1] * 4, [copies], concatenation_options)
            block_options = schema.DepthToSpaceOptionsT(blockSize=2)
            editor.add_operator("DEPTH_TO_SPACE", [copies], [output], block_options)
            return True
        case "AVERAGE_POOL_2D" if output_shape[1:3] == [1, 1]:
            _add_spatial_mean(editor, inputs[0], output)
            return True
        case "SUM" if sorted(editor.get_indices(inputs[1])) == _SPATIAL_AXES:
            # The converter writes a mean as a sum, divided by the traced number of cells.
            mean = editor.add_tensor(output_shape, FLOAT)
            _add_spatial_mean(editor, inputs[0], mean)
            cell_count = editor.add_constant([prod(input_shape[1:3])])
            editor.add_operator("MUL", [mean, cell_count], [output])
            return True
    return False


def _add_spatial_mean(editor: GraphEditor, tensor: int, output: int) -> None:
    options = schema.ReducerOptionsT(keepDims=len(editor.get_shape(output)) == 4)
    axes = editor.add_constant(_SPATIAL_AXES, INT)
    editor.add_operator("MEAN", [tensor, axes], [output], options)
