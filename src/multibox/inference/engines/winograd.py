"""Winograd convolution (Lavin and Gray, 2016) as a rewrite of OpenVINO graphs.

Dense convolutions already run near a CPU's peak FLOPS, so only fewer multiplications speed them up.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from multibox.utils.dependencies import import_openvino

ops = import_openvino().opset13

MIN_FEATURE_SIZE = 16  # on smaller feature maps, loading the larger kernels cancels the gain
_TILE_SIZE, _PATCH_SIZE = 4, 6
# Less rounding error than the usual 0, 1, -1, 2, -2 (Barabasz et al., 2020). The sixth is infinity.
_INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)


def _build_tiled_convolution(features: Any, kernel: np.ndarray) -> Any:
    """Build F(4x4, 3x3), which computes 16 outputs with 36 multiplications instead of 144.

    Each 6x6 input patch and each kernel is evaluated as a polynomial at 6x6 points. The convolution
    is then 36 matrix products over the channels, from which the output tile is interpolated.
    Maps (1, C_in, H, W) to (H * W, C_out, 1, 1), with the positions in row-major order.
    """
    _, in_channels, height, width = features.shape
    out_channels, point_count = len(kernel), _PATCH_SIZE**2
    input_transform = _expand_to_2d(np.linalg.inv(_build_vandermonde(_PATCH_SIZE)).T)  # (36, 36)
    output_transform = _expand_to_2d(_build_vandermonde(_TILE_SIZE).T)  # (16, 36)
    weights = _expand_to_2d(_build_vandermonde(3)) @ kernel.reshape(-1, 9).T
    weights = ops.constant(weights.reshape(point_count, out_channels, in_channels))

    def apply_transform(matrix: np.ndarray, values: Any, shape: list[int]) -> Any:
        values = ops.reshape(values, [1, point_count, -1], False)
        transformed = ops.matmul(ops.constant(matrix[None]), values, False, False)
        return ops.reshape(transformed, shape, False)

    positions = ops.reshape(ops.transpose(features, [0, 2, 3, 1]), [-1, in_channels], False)
    patch_indices = _compute_patch_indices(height, width)
    patches = ops.gather(positions, patch_indices, 0)
    patches = apply_transform(input_transform, patches, [point_count, -1, in_channels])
    products = ops.matmul(patches, weights, False, True)
    tiles = apply_transform(output_transform, products, [-1, out_channels])
    # Each row of `tiles` is an interior position of a patch. Padding sorts last, and is dropped.
    interior_indices = patch_indices.reshape(_PATCH_SIZE, _PATCH_SIZE, -1)[1:-1, 1:-1].ravel()
    order = np.argsort(interior_indices)[: height * width]
    return ops.unsqueeze(ops.gather(tiles, order, 0), [2, 3])


def _compute_patch_indices(height: int, width: int) -> np.ndarray:
    """Return the (36, tile count) row-major indices of the positions in each patch.

    Padding has the out-of-range index H * W, for which OpenVINO's Gather returns zeros.
    """
    indices = np.arange(height * width, dtype=np.int32).reshape(height, width)
    padding = [(1, 1 + -length % _TILE_SIZE) for length in indices.shape]
    padded = np.pad(indices, padding, constant_values=indices.size)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (_PATCH_SIZE, _PATCH_SIZE))
    return windows[::_TILE_SIZE, ::_TILE_SIZE].reshape(-1, _PATCH_SIZE**2).T


def _build_vandermonde(term_count: int) -> np.ndarray:
    """Return the (6, term_count) matrix that evaluates a polynomial at the interpolation points."""
    finite_rows = np.vander(_INTERPOLATION_POINTS, term_count, increasing=True)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])


def _expand_to_2d(transform: np.ndarray) -> np.ndarray:
    return np.kron(transform, transform).astype(np.float32)


def _build_row_convolution(features: Any, kernel: np.ndarray) -> Any:
    """Build F(2, 3) along the height, which saves a third of the multiplications.

    Two output rows take four products of input rows d0..d3 and kernel rows g0..g2, instead of six:

        m1 = (d1 + d2) * (g0 + g1 + g2) / 2      m0 = (d0 - d2) * g0      upper = m0 + m1 + m2
        m2 = (d2 - d1) * (g0 - g1 + g2) / 2      m3 = (d3 - d1) * g2      lower = m3 + m1 - m2

    Each `*` is a convolution of height 1. Larger tiles would save more, but are too inaccurate in
    bf16. All ops run channels-last in OpenVINO: a reshape would cancel most of the gain.
    """
    _, channels, height, width = features.shape
    padding = kernel.shape[2] // 2

    def build_product(row_offset: int, coefficients: list[int], kernel_row: np.ndarray) -> Any:
        # `coefficients` weight the input rows from `row_offset`, relative to the upper output row.
        taps = np.pad(np.array(coefficients, np.float32), (max(row_offset, 0), 0))
        top = max(-row_offset, 0)
        bottom = max(len(taps) - top - 2 + height % 2, 0)
        depthwise = np.tile(taps[:, None], (channels, 1, 1, 1, 1))
        rows = ops.group_convolution(features, depthwise, [2, 1], [top, 0], [bottom, 0], [1, 1])
        return ops.convolution(rows, kernel_row, [1, 1], [0, padding], [0, padding], [1, 1])

    def scatter_rows(rows: Any, parity: int) -> Any:
        # Write `rows` to the even or odd rows of the output, and zeros to the others.
        upsampled = ops.interpolate(
            rows,
            np.array([height, width]),
            "nearest",
            "sizes",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
            axes=np.array([2, 3]),
        )
        mask = np.arange(height).reshape(1, 1, -1, 1) % 2 == parity
        return ops.multiply(upsampled, mask.astype(np.float32))

    m0, m1, m2, m3 = [], [], [], []
    kernel_rows = [row[:, :, None].copy() for row in np.moveaxis(kernel, 2, 0)]
    for start in range(0, len(kernel_rows), 3):  # 5 rows split into 3 and 2, the latter with no g2
        g0, g1, *g2 = kernel_rows[start : start + 3]
        offset, outer_sum = start - padding, sum(g2, g0)
        m0.append(build_product(offset, [1, 0, -1], g0))
        m1.append(build_product(offset + 1, [1, 1], (outer_sum + g1) / 2))
        m2.append(build_product(offset + 1, [-1, 1], (outer_sum - g1) / 2))
        m3 += [build_product(offset + 1, [-1, 0, 1], row) for row in g2]
    m1_sum, m2_sum = reduce(ops.add, m1), reduce(ops.add, m2)
    upper = reduce(ops.add, m0, ops.add(m1_sum, m2_sum))
    lower = reduce(ops.add, m3, ops.subtract(m1_sum, m2_sum))
    return ops.add(scatter_rows(upper, 0), scatter_rows(lower, 1))


class Algorithm(NamedTuple):
    """A Winograd variant, and the conditions under which it is faster than direct convolution."""

    build_convolution: Callable[[Any, np.ndarray], Any]  # ((1, C, H, W) node, kernel) -> node
    kernel_sizes: tuple[int, ...]
    # Minimum of C_in * C_out / (C_in + C_out): the saving scales with the product, and the cost of
    # the transforms with the sum.
    min_channel_ratio: int
    # Minimum fraction of the model's convolution MACs that must be eligible. Below it, the gain is
    # not measurable: that is pico and pelee304 in float32, and also nano and small in bf16.
    min_mac_fraction: float


FP32_ALGORITHM = Algorithm(_build_tiled_convolution, (3,), 32, min_mac_fraction=0.15)
BF16_ALGORITHM = Algorithm(_build_row_convolution, (3, 5), 64, min_mac_fraction=0.4)


def rewrite_convolutions(model: Any, algorithm: Algorithm) -> Any:
    """Return a copy of the static-shape `model` that uses `algorithm` where it is faster."""
    model = model.clone()
    # Convolutions that share an input, such as a box head and a class head, are fused into one.
    siblings = defaultdict(list)
    for node in model.get_ordered_ops():
        kernel = _get_eligible_kernel(node)
        if kernel is not None and kernel.shape[2] in algorithm.kernel_sizes:
            siblings[node.input_value(0), kernel.shape[2]].append((node, kernel))
    groups = []
    for (features, _), group in siblings.items():
        _, in_channels, *spatial_size = features.shape
        out_channels = sum(len(kernel) for _, kernel in group)
        channel_ratio = in_channels * out_channels / (in_channels + out_channels)
        if min(spatial_size) >= MIN_FEATURE_SIZE and channel_ratio >= algorithm.min_channel_ratio:
            groups.append(group)
    eligible_macs = sum(_count_macs(node) for group in groups for node, _ in group)
    if eligible_macs < algorithm.min_mac_fraction * sum(map(_count_macs, model.get_ops())):
        return model
    for group in groups:
        nodes, kernels = zip(*group, strict=True)
        fused_kernel = np.concatenate(kernels, dtype=np.float32)
        fused = algorithm.build_convolution(nodes[0].input_value(0), fused_kernel)
        parts = ops.variadic_split(fused, 1, list(map(len, kernels))) if len(nodes) > 1 else fused
        for node, part in zip(nodes, parts.outputs(), strict=True):
            _replace_output(node.output(0), part)
    model.validate_nodes_and_infer_types()
    return model


def _count_macs(node: Any) -> int:
    if node.get_type_name() not in ("Convolution", "GroupConvolution"):
        return 0
    return prod(node.output(0).shape) * prod(list(node.input_value(1).shape)[-3:])


def _replace_output(old: Any, new: Any) -> None:
    """Replace `old` with `new`, which is NCHW or has the shape (H * W, C, 1, 1).

    The latter is converted to NCHW after the bias, batch norm and activation. The transpose is then
    adjacent to that of the next Winograd convolution, and OpenVINO eliminates both.
    """
    if new.shape != old.shape:
        _, channels, height, width = old.shape
        last = old
        while len(consumers := _get_consumers(last)) == 1 and _is_pointwise(consumers[0]):
            last = consumers[0].get_node().output(0)
        nhwc = ops.reshape(new if last is old else last, [1, height, width, channels], False)
        nchw = ops.transpose(nhwc, [0, 3, 1, 2]).output(0)
        for consumer in consumers:
            consumer.replace_source_output(nchw)
    old.replace(new)


def _get_consumers(output: Any) -> list[Any]:
    """Return the inputs that read `output`, except ShapeOf, which a bias uses only for the rank."""
    inputs = output.get_target_inputs()
    return [consumer for consumer in inputs if consumer.get_node().get_type_name() != "ShapeOf"]


def _is_pointwise(consumer: Any) -> bool:
    node = consumer.get_node()
    if node.get_type_name() == "Add":
        return list(node.input_value(1 - consumer.get_index()).shape)[-2:] == [1, 1]
    return node.get_type_name() in ("BatchNormInference", "Relu")


def _get_eligible_kernel(node: Any) -> np.ndarray | None:
    """Return the kernel of a square, unquantized convolution with stride 1 and "same" padding."""
    if node.get_type_name() != "Convolution":
        return None
    weights = node.input_value(1).get_node()
    if weights.get_type_name() == "Convert":  # from float16
        weights = weights.input_value(0).get_node()
    if weights.get_type_name() != "Constant":
        return None
    height, width = weights.data.shape[2:]
    padding = [height // 2] * 2
    required = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": padding, "pads_end": padding}
    is_eligible = height == width and required.items() <= node.get_attributes().items()
    return weights.data if is_eligible else None
