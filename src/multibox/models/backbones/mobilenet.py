"""MobileNetV3-Large (Howard et al., 2019), split at the feature maps that SSDLite uses."""

from functools import partial

from torch import Tensor, nn

from multibox.models.backbones.pretrained import Backbone, copy_layers
from multibox.models.layers import ActivationLayer, SqueezeExcite, conv_norm

_conv_bn = partial(conv_norm, eps=1e-3)


class _ResidualSequential(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def _make_block(
    in_channels: int,
    hidden: int,
    out_channels: int,
    kernel: int,
    stride: int = 1,
    se_channels: int = 0,
    activation: ActivationLayer = nn.Hardswish,
) -> nn.Sequential:
    """Create an inverted residual: expansion, depthwise convolution, optional SE, projection."""
    layers: list[nn.Module] = []
    if hidden != in_channels:
        layers.append(_conv_bn(in_channels, hidden, 1, activation=activation))
    layers.append(_conv_bn(hidden, hidden, kernel, stride, groups=hidden, activation=activation))
    if se_channels:
        layers.append(SqueezeExcite(hidden, se_channels, nn.Hardsigmoid))
    layers.append(_conv_bn(hidden, out_channels, 1, activation=None))
    has_shortcut = stride == 1 and in_channels == out_channels
    return _ResidualSequential(*layers) if has_shortcut else nn.Sequential(*layers)


class MobileNetV3(Backbone):
    """Outputs the expansion of block 13 (stride 16) and the last feature map (stride 32).

    `reduced_tail` halves all channel counts after that expansion, as the paper does for detection.
    """

    imagenet = "mobilenetv3_large_100.ra_in1k"

    def __init__(self, reduced_tail: bool) -> None:
        super().__init__()
        tail = 80 if reduced_tail else 160
        self.channels = (672, 6 * tail)
        make_relu_block = partial(_make_block, activation=nn.ReLU)
        expansion, *after_expansion = _make_block(112, 672, tail, 5, stride=2, se_channels=168)
        self.fine = nn.Sequential(
            _conv_bn(3, 16, 3, stride=2, activation=nn.Hardswish),
            make_relu_block(16, 16, 16, 3),
            make_relu_block(16, 64, 24, 3, stride=2),
            make_relu_block(24, 72, 24, 3),
            make_relu_block(24, 72, 40, 5, stride=2, se_channels=24),
            *(make_relu_block(40, 120, 40, 5, se_channels=32) for _ in range(2)),
            _make_block(40, 240, 80, 3, stride=2),
            *(_make_block(80, hidden, 80, 3) for hidden in (200, 184, 184)),
            _make_block(80, 480, 112, 3, se_channels=120),
            _make_block(112, 672, 112, 3, se_channels=168),
            expansion,
        )
        self.coarse = nn.Sequential(
            nn.Sequential(*after_expansion),
            *(_make_block(tail, 6 * tail, tail, 5, se_channels=6 * tail // 4) for _ in range(2)),
            _conv_bn(tail, 6 * tail, 1, activation=nn.Hardswish),
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        fine = self.fine(images)
        return [fine, self.coarse(fine)]

    def load_imagenet(self, weights: dict[str, Tensor]) -> None:
        """Load timm's weights. A reduced tail takes the first half of each layer's channels."""
        layers = ("conv_pw", "bn1", "conv_dw", "bn2", "se.conv_reduce", "se.conv_expand")
        names = ["conv_stem", "bn1"]
        names += [f"blocks.0.0.{layer}" for layer in ("conv_dw", "bn1", "conv_pw", "bn2")]
        names += [
            name
            for stage, block_count in enumerate((2, 3, 4, 2, 3), start=1)
            for block in range(block_count)
            for layer in (*layers, "conv_pwl", "bn3")
            if f"{(name := f'blocks.{stage}.{block}.{layer}')}.weight" in weights
        ]
        copy_layers(self, weights, [*names, "blocks.6.0.conv", "blocks.6.0.bn1"])
