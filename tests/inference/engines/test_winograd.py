"""Winograd convolutions match direct ones, and are used only where they are faster."""

import numpy as np
import pytest

from multibox.inference.engines.winograd import BF16_ALGORITHM, FP32_ALGORITHM, rewrite_convolutions
from multibox.utils.dependencies import import_openvino

openvino = import_openvino()


def build_model(height, kernel_size, channels=128, stride=1, dilation=1):
    """Build a convolution followed by two siblings, as in a detection head."""
    ops, rng = openvino.opset13, np.random.default_rng(0)

    def build_convolution(features, out_channels):
        kernel = rng.normal(0, 0.03, (out_channels, channels, kernel_size, kernel_size)).astype(
            np.float32
        )
        padding = [dilation * (kernel_size // 2)] * 2
        return ops.convolution(features, kernel, [stride] * 2, padding, padding, [dilation] * 2)

    parameter = ops.parameter([1, channels, height, 18], np.float32)
    hidden = ops.relu(build_convolution(parameter, channels))
    return openvino.Model(
        [build_convolution(hidden, 24), build_convolution(hidden, channels - 8)], [parameter]
    )


def get_kernel_heights(model):
    convolutions = (node for node in model.get_ops() if node.get_type_name() == "Convolution")
    return [node.input_value(1).shape[2] for node in convolutions]


@pytest.mark.parametrize(
    ("algorithm", "kernel_size", "product_count"),
    [(BF16_ALGORITHM, 3, 4), (BF16_ALGORITHM, 5, 7), (FP32_ALGORITHM, 3, 0)],
)
@pytest.mark.parametrize("height", [16, 19, 75])
def test_rewritten_model_matches_direct_convolution(height, algorithm, kernel_size, product_count):
    direct = build_model(height, kernel_size)
    rewritten = rewrite_convolutions(direct, algorithm)
    assert get_kernel_heights(rewritten) == [1] * 2 * product_count
    assert get_kernel_heights(direct) == [kernel_size] * 3

    features = np.random.default_rng(1).normal(size=(1, 128, height, 18)).astype(np.float32)
    expected, outputs = (
        openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(features)
        for model in (direct, rewritten)
    )
    for output, expected_output in zip(outputs.to_tuple(), expected.to_tuple(), strict=True):
        np.testing.assert_allclose(output, expected_output, atol=1e-4)


@pytest.mark.parametrize(
    "overrides", [{"channels": 48}, {"height": 10}, {"stride": 2}, {"dilation": 2}]
)
def test_ineligible_convolutions_are_not_rewritten(overrides):
    model = build_model(**{"height": 64, "kernel_size": 3} | overrides)
    assert get_kernel_heights(rewrite_convolutions(model, FP32_ALGORITHM)) == [3, 3, 3]


@pytest.mark.parametrize(
    ("algorithm", "pointwise_channels", "is_rewritten"),
    [
        (FP32_ALGORITHM, 4096, True),  # 22% of the MACs are eligible
        (FP32_ALGORITHM, 16384, False),  # 7%
        (BF16_ALGORITHM, 1024, True),  # 53%
        (BF16_ALGORITHM, 4096, False),  # 22%
    ],
)
def test_rewrite_requires_enough_eligible_macs(algorithm, pointwise_channels, is_rewritten):
    ops = openvino.opset13
    features = parameter = ops.parameter([1, 128, 16, 16], np.float32)
    for out_channels, kernel_size in ((128, 3), (pointwise_channels, 1)):
        kernel = np.ones((out_channels, 128, kernel_size, kernel_size), np.float32)
        padding = [kernel_size // 2] * 2
        features = ops.convolution(features, kernel, [1, 1], padding, padding, [1, 1])
    rewritten = rewrite_convolutions(openvino.Model([features], [parameter]), algorithm)
    assert (3 not in get_kernel_heights(rewritten)) == is_rewritten
