"""Removal of the traced input size from an NCNN graph, so that it accepts other sizes.

pnnx's own dynamic mode has no translation for ONNX's Resize to a computed size.
"""

from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple, Self

_RESHAPE_DIMENSION_KEYS = (b"0", b"1", b"2", b"11")


class _Layer(NamedTuple):
    """One line of a `.param` file."""

    type: bytes
    name: bytes
    inputs: list[bytes]
    outputs: list[bytes]
    parameters: dict[bytes, bytes]

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        layer_type, name, input_count, output_count, *fields = line.split()
        split, end = int(input_count), int(input_count) + int(output_count)
        parameters = dict(field.partition(b"=")[::2] for field in fields[end:])
        return cls(layer_type, name, fields[:split], fields[split:end], parameters)

    def to_line(self) -> bytes:
        counts = b"%d %d" % (len(self.inputs), len(self.outputs))
        parameters = map(b"=".join, self.parameters.items())
        return b" ".join([self.type, self.name, counts, *self.inputs, *self.outputs, *parameters])


def make_resizable(lines: list[bytes]) -> list[bytes]:
    """Rewrite the `lines` of a `.param` file, for any input whose sides are multiples of 32."""
    magic_number, _, *layer_lines = lines
    sum_axes = cycle([b"-1", b"-2"])  # `PlanarModel` numbers each level's columns, then its rows
    layers = [_rewrite_layer(_Layer.from_line(line), sum_axes) for line in layer_lines]
    layers = _remove_unused_constants(layers)
    counts = b"%d %d" % (len(layers), sum(len(layer.outputs) for layer in layers))
    return [magic_number, counts, *map(_Layer.to_line, layers)]


def _rewrite_layer(layer: _Layer, sum_axes: Iterator[bytes]) -> _Layer:
    parameters = layer.parameters
    match layer.type:
        case b"Reshape":  # the longest axis is that of the priors, or else its length is fixed
            keys = [key for key in _RESHAPE_DIMENSION_KEYS if key in parameters]
            longest = max(keys, key=lambda key: int(parameters[key]))
            return layer._replace(parameters=parameters | {longest: b"-1"})
        case b"Interp":  # a top-down step: scale factors instead of the output size
            return layer._replace(parameters={b"0": parameters[b"0"], b"1": b"2.0", b"2": b"2.0"})
        case b"CumSum":  # pnnx leaves this ONNX operator untranslated, with its axis as an input
            inputs, parameters = layer.inputs[:1], {b"0": next(sum_axes)}
            return layer._replace(type=b"CumulativeSum", inputs=inputs, parameters=parameters)
    return layer


def _remove_unused_constants(layers: list[_Layer]) -> list[_Layer]:
    """Remove the layers that gave `CumSum` its axis: constants, and their splits."""
    for layer_type in (b"Split", b"pnnx.Expression"):
        used_blobs = {blob for layer in layers for blob in layer.inputs}
        layers = [
            layer
            for layer in layers
            if layer.type != layer_type or not used_blobs.isdisjoint(layer.outputs)
        ]
    return layers
