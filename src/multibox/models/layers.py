"""Layers that several architectures share. As in torchvision, factories are named for the layer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

ActivationLayer = Callable[..., nn.Module]  # a class such as `nn.ReLU`

_RANDOM_INITIALIZERS = {
    nn.init.kaiming_uniform_,
    nn.init.normal_,
    nn.init.uniform_,
    Tensor.normal_,
    Tensor.uniform_,
}


class SkipInit(TorchFunctionMode):
    """A context in which new parameters stay uninitialized, which saves seconds on large networks.

    The meta device cannot replace it: non-persistent buffers, such as the priors, would be lost.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _RANDOM_INITIALIZERS:
            tensor = args[0] if args else kwargs["tensor"]
            # Skip parameters only: `trunc_normal_` resamples a temporary until it is in range.
            if tensor.requires_grad:
                return tensor
        return func(*args, **(kwargs or {}))


def conv(
    in_channels: int, out_channels: int, kernel: int, stride: int = 1, padding: int = 0
) -> nn.Conv2d:
    """Create a convolution with SSD's initialization: Xavier-uniform weights and zero bias."""
    layer = nn.Conv2d(in_channels, out_channels, kernel, stride, padding)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def conv_relu(
    in_channels: int, out_channels: int, kernel: int, stride: int = 1, padding: int = 0
) -> nn.Sequential:
    layer = conv(in_channels, out_channels, kernel, stride, padding)
    return nn.Sequential(layer, nn.ReLU(inplace=True))


def conv_norm(
    in_channels: int,
    out_channels: int,
    kernel: int | tuple[int, int],
    stride: int = 1,
    padding: int | None = None,
    *,
    dilation: int = 1,
    groups: int = 1,
    eps: float = 1e-5,
    activation: ActivationLayer | None = nn.ReLU,
) -> nn.Sequential:
    """Create a convolution, batch norm and activation. `padding` defaults to "same" padding."""
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    pad = (dilation * (height // 2), dilation * (width // 2)) if padding is None else padding
    layer = nn.Conv2d(in_channels, out_channels, kernel, stride, pad, dilation, groups, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    block = nn.Sequential(layer, BatchNorm(out_channels, eps))
    return block.append(activation(inplace=True)) if activation else block


def squeeze_expand(
    in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1, padding: int = 0
) -> nn.Sequential:
    """Create an SSD extra block: a 1x1 convolution to `out_channels // 2`, then a larger one."""
    half = out_channels // 2
    return conv_relu(in_channels, half, 1) + conv_relu(half, out_channels, kernel, stride, padding)


def get_spatial_size(features: Tensor) -> tuple[int, int]:
    """Return height and width as Python integers, which tracing records as constants."""
    return int(features.shape[2]), int(features.shape[3])


def crop_or_pad(features: Tensor, reference: Tensor) -> Tensor:
    """Match the size of `reference` at the bottom and right, as upsampling an odd size requires."""
    height, width = get_spatial_size(features)
    target_height, target_width = get_spatial_size(reference)
    padding = (0, target_width - width, 0, target_height - height)
    return F.pad(features, padding) if any(padding) else features


class BatchNorm(nn.BatchNorm2d):
    """Batch norm that uses running statistics to train on one 1x1 map, which has no variance."""

    def forward(self, features: Tensor) -> Tensor:
        if self.training and features.numel() == self.num_features:
            mean, variance = self.running_mean, self.running_var
            return F.batch_norm(features, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(features)


class Residual(nn.Module):
    """ReLU(main(x) + shortcut(x))."""

    def __init__(self, main: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, features: Tensor) -> Tensor:
        return (self.main(features) + self.shortcut(features)).relu_()


class Concat(nn.ModuleList):
    """Parallel branches whose outputs are concatenated along the channel axis."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([branch(features) for branch in self], 1)


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation channel attention (Hu et al., 2018)."""

    def __init__(self, channels: int, squeeze_channels: int, gate: ActivationLayer) -> None:
        super().__init__()
        self.fc1 = conv(channels, squeeze_channels, 1)
        self.fc2 = conv(squeeze_channels, channels, 1)
        self.gate = gate()

    def forward(self, features: Tensor) -> Tensor:
        pooled = features.mean((2, 3), keepdim=True)
        return features * self.gate(self.fc2(self.fc1(pooled).relu()))


class L2Norm(nn.Module):
    """L2 normalization across channels, with a learned scale per channel."""

    def __init__(self, channels: int, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels,), scale))

    def forward(self, features: Tensor) -> Tensor:
        values = features.float()  # the squares of VGG's activations overflow float16
        # mean * count instead of sum, because NCNN's converter loses the axis of a sum.
        squared_norm = (values * values).mean(1, keepdim=True) * len(self.weight)
        normalized = values * (squared_norm + 1e-10).rsqrt()
        return (normalized * self.weight[:, None, None]).to(features.dtype)


class Extras(nn.ModuleList):
    """Sequential blocks after the coarsest feature map. Each one appends a pyramid level."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__(blocks)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = list(maps)
        for block in self:
            levels.append(block(levels[-1]))
        return levels
