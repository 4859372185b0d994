"""pico's backbone, whose layers were chosen by their measured time on OpenVINO.

A MobileNet spends a third of its time before stride 8, where the feature maps are large and the
channels few. One convolution to stride 4 replaces those layers, and all blocks are at strides 16
and 32.
"""

from torch import Tensor, nn

from multibox.models.backbones.pretrained import Backbone
from multibox.models.layers import conv_norm

_STEM_WIDTH = 32
_WIDTHS = 48, 96, 128  # at strides 8, 16 and 32
_BLOCK_COUNT = 3  # at each of strides 16 and 32


class InvertedResidual(nn.Sequential):
    """MobileNetV2's block (Sandler et al., 2018)."""

    def __init__(self, width: int, expansion: int, kernel: int) -> None:
        hidden = expansion * width
        super().__init__(
            conv_norm(width, hidden, 1),
            conv_norm(hidden, hidden, kernel, groups=hidden),
            conv_norm(hidden, width, 1, activation=None),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class PicoBackbone(Backbone):
    """Outputs the first `level_count` of the feature maps at strides 8, 16 and 32."""

    def __init__(self, level_count: int) -> None:
        super().__init__()
        fine, middle, coarse = _WIDTHS
        self.channels = _WIDTHS[:level_count]
        self.stem = conv_norm(3, _STEM_WIDTH, 5, stride=4)
        stages = [
            conv_norm(_STEM_WIDTH, fine, 3, stride=2).append(conv_norm(fine, fine, 1)),
            _make_stage(fine, middle, expansion=2, kernel=3),
            _make_stage(middle, coarse, expansion=3, kernel=5),
        ]
        self.stages = nn.ModuleList(stages[:level_count])

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


def _make_stage(in_channels: int, width: int, expansion: int, kernel: int) -> nn.Sequential:
    blocks = (InvertedResidual(width, expansion, kernel) for _ in range(_BLOCK_COUNT))
    return nn.Sequential(conv_norm(in_channels, width, 3, stride=2), *blocks)
