"""Faster training passes: DDP, `torch.compile`, CUDA graphs and rewritten layers for a CPU."""

from collections.abc import Callable
from copy import deepcopy
from itertools import chain, pairwise, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import fuse_conv_bn_eval

from multibox.models.heads import Predictions
from multibox.models.layers import BatchNorm
from multibox.models.network import Network

Forward = Callable[[Tensor], tuple[Predictions, ...]]

# (kernel size, padding, stride) of the depthwise convolutions whose backward pass is slow.
_SLOW_DEPTHWISE = [((3, 3), (1, 1), (2, 2)), ((5, 5), (2, 2), (1, 1)), ((5, 5), (2, 2), (2, 2))]


def accelerate_network(
    network: Network, images: Tensor, world_size: int, use_compile: bool
) -> Forward:
    """Wrap `network` for batches like `images`. Call this inside the step's autocast context."""
    forward: nn.Module = nn.Sequential(network)  # the wrappers modify the outermost module
    if world_size > 1:
        forward = DistributedDataParallel(forward, gradient_as_bucket_view=True)
    if use_compile:
        return torch.compile(forward)
    if images.is_cuda and world_size == 1:
        # A CUDA graph removes the kernel launch overhead that dominates small networks.
        # It is captured on a side stream, about which PyTorch would warn.
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        return torch.cuda.make_graphed_callables(forward, (images,))  # type: ignore[return-value]
    return forward


def optimize_for_cpu(network: Network, dtype: torch.dtype) -> Network:
    """Return an equivalent network that shares the tensors of `network`, but trains faster."""
    tensors = chain(network.parameters(), network.buffers())
    optimized = deepcopy(network, memo={id(tensor): tensor for tensor in tensors})
    fold_frozen_batch_norms(optimized, dtype)
    optimize_depthwise_backward(optimized)
    return optimized


def fold_frozen_batch_norms(network: nn.Module, dtype: torch.dtype) -> None:
    """Replace each frozen convolution and its batch norm by one convolution in `dtype`, in place.

    Only in an `nn.Sequential` is it certain that no other layer reads the convolution's output.
    """
    for block in [module for module in network.modules() if type(module) is nn.Sequential]:
        layers: list[Any] = list(block)
        for index, (conv, norm) in enumerate(pairwise(layers)):
            # Exact types, because subclasses such as timm's add padding or an activation.
            is_pair = type(conv) is nn.Conv2d and type(norm) in (nn.BatchNorm2d, BatchNorm)
            if is_pair and _is_frozen(conv) and _is_frozen(norm):
                block[index] = fuse_conv_bn_eval(conv, norm).to(dtype).requires_grad_(False)
                block[index + 1] = nn.Identity()


def _is_frozen(layer: nn.Module) -> bool:
    return not (layer.training or any(weight.requires_grad for weight in layer.parameters()))


def optimize_depthwise_backward(network: nn.Module) -> None:
    """Give depthwise convolutions an equivalent but faster CPU backward pass, in place.

    oneDNN has fast kernels for their forward pass and for the 3 x 3 weight gradient. Its fallback
    for other cases is up to 50 times slower, so both gradients are expressed with those kernels.
    """
    for layer in network.modules():
        if type(layer) is nn.Conv2d and _is_slow_depthwise(layer):
            layer.__class__ = _DepthwiseConv2d


def _is_slow_depthwise(layer: nn.Conv2d) -> bool:
    is_depthwise = layer.groups == layer.in_channels == layer.out_channels
    is_slow = (layer.kernel_size, layer.padding, layer.stride) in _SLOW_DEPTHWISE
    return is_depthwise and is_slow and layer.dilation == (1, 1)


class _DepthwiseConv2d(nn.Conv2d):
    def forward(self, features: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(features.dtype)
        weight = self.weight.to(features.dtype)
        return _DepthwiseFunction.apply(features, weight, bias, self.stride[0])


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, stride: int
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.stride = stride
        return _convolve_depthwise(features, weight, bias, stride)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), stride = ctx.saved_tensors, ctx.stride
        grad_features = grad_weight = None
        if ctx.needs_input_grad[0]:
            dilated = grad_output
            if stride > 1:
                dilated = torch.zeros_like(features)
                dilated[..., ::stride, ::stride] = grad_output
            grad_features = _convolve_depthwise(dilated, weight.flip(2, 3), None, 1)
        if ctx.needs_input_grad[1]:
            grad_weight = _compute_weight_grad(features, weight, grad_output, stride)
        grad_bias = grad_output.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return grad_features, grad_weight, grad_bias, None


def _convolve_depthwise(
    features: Tensor, weight: Tensor, bias: Tensor | None, stride: int
) -> Tensor:
    return F.conv2d(features, weight, bias, stride, weight.shape[-1] // 2, groups=len(weight))


def _compute_weight_grad(features: Tensor, weight: Tensor, grad: Tensor, stride: int) -> Tensor:
    channels, _, kernel_size, _ = weight.shape

    def compute_3x3_grad(inputs: Tensor, padding: int) -> Tensor:
        return conv2d_weight(inputs, (channels, 1, 3, 3), grad, stride, padding, groups=channels)

    if kernel_size == 3:
        return compute_3x3_grad(features, padding=1)
    # Each 3 x 3 corner of a 5 x 5 kernel is a 3 x 3 convolution of the shifted features.
    batch_size, _, height, width = features.shape
    # `F.pad` is slower: it fills bfloat16 one element at a time.
    padded = features.new_zeros(batch_size, height + 4, width + 4, channels).permute(0, 3, 1, 2)
    padded[..., 2:-2, 2:-2] = features
    grad_weight = torch.empty_like(weight)
    for top, left in product((0, 2), repeat=2):
        shifted = padded[..., top : top + height + 2, left : left + width + 2]
        grad_weight[..., top : top + 3, left : left + 3] = compute_3x3_grad(shifted, padding=0)
    return grad_weight
