"""Pelee: a real-time detector for mobile devices (Wang, Li and Ling, 2018), on PeleeNet."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from multibox.models.architectures.base import Member, PaperTraining, PublishedAccuracy
from multibox.models.backbones.pretrained import Backbone
from multibox.models.backbones.timm_backbone import build_backbone
from multibox.models.config import ModelCard, Normalisation, Priors
from multibox.models.heads import Head, conv1x1
from multibox.models.layers import Concat, Extras, Residual, conv_norm, conv_relu, squeeze_expand
from multibox.models.network import Network
from multibox.models.priors import standard_levels

_conv_bn = partial(conv_norm, eps=1e-3)
_GROWTH_RATE = 32  # channels that a dense layer adds, half from each branch


def _make_dense_layer(in_channels: int, width: int) -> Concat:
    """Create a two-way dense layer: one 3x3 for small objects, and two stacked for large ones."""
    half = _GROWTH_RATE // 2
    shallow = nn.Sequential(_conv_bn(in_channels, width, 1), _conv_bn(width, half, 3))
    deep = nn.Sequential(_conv_bn(in_channels, width, 1), _conv_bn(width, half, 3))
    return Concat([nn.Identity(), shallow, deep.append(_conv_bn(half, half, 3))])


def _make_stage(in_channels: int, depth: int, width: int) -> nn.Sequential:
    out_channels = in_channels + depth * _GROWTH_RATE
    layers = (_make_dense_layer(in_channels + i * _GROWTH_RATE, width) for i in range(depth))
    return nn.Sequential(*layers, _conv_bn(out_channels, out_channels, 1))


class PeleeNet(Backbone):
    """Outputs 512 channels at stride 16 and 704 at stride 32. It has no pretrained weights."""

    channels = (512, 704)

    def __init__(self) -> None:
        super().__init__()
        pool = partial(nn.AvgPool2d, 2, ceil_mode=True, count_include_pad=False)
        strided = nn.Sequential(_conv_bn(32, 16, 1), _conv_bn(16, 32, 3, stride=2))
        self.stem = nn.Sequential(
            _conv_bn(3, 32, 3, stride=2),
            Concat([nn.MaxPool2d(2, ceil_mode=True), strided]),
            _conv_bn(64, 32, 1),
        )
        self.fine = nn.Sequential(
            _make_stage(32, 3, 16), pool(), _make_stage(128, 4, 32), pool(), _make_stage(256, 8, 64)
        )
        self.coarse = nn.Sequential(pool(), _make_stage(512, 6, 64))

    def forward(self, images: Tensor) -> list[Tensor]:
        fine = self.fine(self.stem(images))
        return [fine, self.coarse(fine)]


def _make_prediction_block(in_channels: int) -> Residual:
    main = nn.Sequential(
        _conv_bn(in_channels, 128, 1), _conv_bn(128, 128, 3), _conv_bn(128, 256, 1, activation=None)
    )
    return Residual(main, _conv_bn(in_channels, 256, 1, activation=None))


class PeleeNeck(nn.Module):
    """A residual block on each of five feature maps. The finest map has two prior levels."""

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        first = conv_relu(channels[1], 256, 1) + conv_relu(256, 256, 3, stride=2, padding=1)
        self.extras = Extras([first, squeeze_expand(256, 256), squeeze_expand(256, 256)])
        self.prediction = nn.ModuleList(map(_make_prediction_block, (*channels, 256, 256, 256)))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self.prediction, self.extras(maps), strict=True)
        levels = [block(features) for block, features in pairs]
        return [levels[0], *levels]


def build_pelee304(card: ModelCard) -> Network:
    backbone = build_backbone(card, (16, 32), peleenet=PeleeNet)
    neck = PeleeNeck(backbone.channels)
    network = Network(card, backbone, neck, partial(Head, predictor=conv1x1))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):  # fan-out initialization is too large for narrow branches
            nn.init.xavier_uniform_(layer.weight)
    return network


PELEE304 = Member(
    name="pelee304",
    summary="Densely connected plain convolutions; trains from scratch",
    assemble=build_pelee304,
    side=304,
    priors=Priors(standard_levels(sides=(30, 60, 112, 164, 215, 267, 319), ratios=[(2, 3)] * 6)),
    normalisation=Normalisation(mean=(103.94, 116.78, 123.68), std=(1 / 0.017,) * 3, order="bgr"),
    variant={"backbone": "peleenet"},
    paper=PaperTraining(learning_rate=5e-3),
    published=PublishedAccuracy(voc=0.709, coco=0.224),
)
