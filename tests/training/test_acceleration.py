from copy import deepcopy

import pytest
import torch
from torch import nn

import multibox
from multibox.training.acceleration import optimize_depthwise_backward, optimize_for_cpu
from multibox.training.freezing import freeze_layers


@pytest.mark.parametrize(("kernel_size", "stride"), [(3, 2), (5, 1), (5, 2)])
@pytest.mark.parametrize("shape", [(8, 8), (7, 10), (1, 2)])
def test_depthwise_gradients_match_pytorch(kernel_size, stride, shape):
    torch.manual_seed(0)
    reference = nn.Conv2d(16, 16, kernel_size, stride, kernel_size // 2, groups=16)
    optimized = deepcopy(reference)
    optimize_depthwise_backward(optimized)
    assert type(optimized) is not nn.Conv2d
    features = torch.randn(2, 16, *shape).to(memory_format=torch.channels_last).requires_grad_()
    expected, actual = (
        torch.autograd.grad(layer(features).square().sum(), (features, *layer.parameters()))
        for layer in (reference, optimized)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_folding_frozen_batch_norms_keeps_the_outputs_and_trains_the_original_tensors():
    torch.manual_seed(0)
    network = multibox.build("pico", ["a"], size=64)
    images = torch.randn(2, 3, 64, 64)
    network(images)  # gives the batch norms other statistics than the identity's
    freeze_layers(network, ["backbone"])
    tensor_names = list(network.state_dict())
    optimized = optimize_for_cpu(network, torch.float32)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in optimized.backbone.modules())
    assert list(network.state_dict()) == tensor_names
    torch.testing.assert_close(optimized.backbone(images), network.backbone(images))
    optimized(images)[0].logits.sum().backward()
    assert network.neck.out16[0].weight.grad.any()
    assert network.neck.out16[1].num_batches_tracked == 2
