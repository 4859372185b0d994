"""MobileNetV4-Conv-Small (Qin et al., 2024), nano's backbone.

timm has the same network, but importing timm takes 3 seconds: a tenth of a short training run.
The tensor names are timm's, so its ImageNet weights load unchanged.
"""

from collections import OrderedDict
from typing import NamedTuple

from torch import Tensor, nn

from multibox.models.backbones.pretrained import Backbone
from multibox.models.layers import conv_norm

MOBILENET_V4_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"  # in timm


class _BlockSpec(NamedTuple):
    start_kernel: int  # of the depthwise convolution before the expansion; 0 omits it
    middle_kernel: int  # of the depthwise convolution after the expansion; 0 omits it
    expansion: int


# The first block of each stage has stride 2.
_STRIDE_16_BLOCKS = (5, 5, 3), (0, 3, 2), (0, 3, 2), (0, 3, 2), (0, 3, 2), (3, 0, 4)
_STRIDE_32_BLOCKS = (3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4)
_CHANNELS = 64, 96, 960  # at strides 8, 16 and 32
_OUTPUT_STAGES = 1, 2, 4


class UniversalInvertedResidual(nn.Sequential):
    """An inverted residual block whose two depthwise convolutions are both optional."""

    def __init__(self, in_channels: int, out_channels: int, spec: _BlockSpec, stride: int) -> None:
        super().__init__()
        hidden = spec.expansion * in_channels
        if spec.start_kernel:
            layers = conv_norm(
                in_channels, in_channels, spec.start_kernel, groups=in_channels, activation=None
            )
            self.dw_start = _name_layers(layers)
        self.pw_exp = _name_layers(conv_norm(in_channels, hidden, 1))
        if spec.middle_kernel:
            layers = conv_norm(hidden, hidden, spec.middle_kernel, stride, groups=hidden)
            self.dw_mid = _name_layers(layers)
        self.pw_proj = _name_layers(conv_norm(hidden, out_channels, 1, activation=None))
        self.has_shortcut = stride == 1

    def forward(self, features: Tensor) -> Tensor:
        outputs = super().forward(features)
        return outputs + features if self.has_shortcut else outputs


class MobileNetV4Backbone(Backbone):
    """Outputs the first `level_count` (2 or 3) of the feature maps at strides 8, 16 and 32."""

    imagenet = MOBILENET_V4_NAME

    def __init__(self, level_count: int) -> None:
        super().__init__()
        self.channels = _CHANNELS[:level_count]
        stages = [
            _make_dense_stage(conv_norm(32, 32, 3, stride=2), conv_norm(32, 32, 1)),
            _make_dense_stage(conv_norm(32, 96, 3, stride=2), conv_norm(96, 64, 1)),
            _make_residual_stage(64, 96, _STRIDE_16_BLOCKS),
        ]
        if level_count == len(_CHANNELS):
            stages.append(_make_residual_stage(96, 128, _STRIDE_32_BLOCKS))
            stages.append(_make_dense_stage(conv_norm(128, 960, 1)))
        self.body = _name_layers(conv_norm(3, 32, 3, stride=2), "conv_stem", "bn1")
        self.body.blocks = nn.Sequential(*stages)

    def forward(self, images: Tensor) -> list[Tensor]:
        *stem, stages = self.body
        features, maps = images, []
        for layer in stem:
            features = layer(features)
        for index, stage in enumerate(stages.children()):
            features = stage(features)
            if index in _OUTPUT_STAGES:
                maps.append(features)
        return maps

    def load_imagenet(self, weights: dict[str, Tensor]) -> None:
        self.body.load_state_dict({name: weights[name] for name in self.body.state_dict()})


def _name_layers(block: nn.Sequential, conv: str = "conv", norm: str = "bn") -> nn.Sequential:
    """Name the layers of a `conv_norm` block, whose activation is optional."""
    return nn.Sequential(OrderedDict(zip((conv, norm, "activation"), block, strict=False)))


def _make_dense_stage(*blocks: nn.Sequential) -> nn.Sequential:
    return nn.Sequential(*(_name_layers(block, norm="bn1") for block in blocks))


def _make_residual_stage(
    in_channels: int, width: int, specs: tuple[tuple[int, int, int], ...]
) -> nn.Sequential:
    first, *others = (_BlockSpec(*spec) for spec in specs)
    return nn.Sequential(
        UniversalInvertedResidual(in_channels, width, first, stride=2),
        *(UniversalInvertedResidual(width, width, spec, stride=1) for spec in others),
    )
