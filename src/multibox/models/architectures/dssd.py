"""DSSD: Deconvolutional Single Shot Detector (Fu et al., 2017), on ResNet-101."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import ceil

from torch import Tensor, nn

from multibox.models.architectures.base import Member, PaperTraining, PublishedAccuracy
from multibox.models.backbones.resnet import DEPTHS, ResNet, conv_bn, make_bottleneck
from multibox.models.backbones.timm_backbone import build_backbone
from multibox.models.config import ModelCard, Priors
from multibox.models.heads import Head
from multibox.models.layers import Extras, conv, crop_or_pad
from multibox.models.network import Network
from multibox.models.priors import standard_levels

_RESAMPLING = ((2, 2), (2, 2), (2, 2), (3, 1), (3, 1))  # kernel and stride between adjacent levels


class DeconvolutionModule(nn.Module):
    """Gates a feature map by its element-wise product with the upsampled coarser map."""

    def __init__(self, fine: int, coarse: int, width: int, kernel: int, stride: int) -> None:
        """`fine`, `coarse` and `width` are the channel counts of both inputs and the output."""
        super().__init__()
        self.enlarge = nn.ConvTranspose2d(coarse, width, kernel, stride)
        self.up = conv_bn(width, width, 3, activation=None)
        # Initialize the gate near 1. Near 0, it would give each feature a random sign, and five
        # such gates in series leave the head little signal to learn from.
        nn.init.constant_(self.up.get_parameter("1.weight"), 0.1)
        nn.init.ones_(self.up.get_parameter("1.bias"))
        self.side = nn.Sequential(
            conv_bn(fine, width, 3), conv_bn(width, width, 3, activation=None)
        )

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return (self.up(crop_or_pad(self.enlarge(coarse), fine)) * self.side(fine)).relu_()


class DSSDNeck(nn.Module):
    """Residual extra blocks, an optional decoder, and a prediction module for each level."""

    def __init__(self, channels: Sequence[int], decoder: bool, width: int) -> None:
        super().__init__()
        half, quarter = ceil(width / 2), ceil(width / 4)
        encoded = [*channels, *[width] * 4]  # channels of the maps of size 40, 20, 10, 5, 3 and 1
        decoded = [*[half] * 5, width]
        self.extras = Extras(
            make_bottleneck(encoded[i], quarter, width, *_RESAMPLING[i]) for i in range(1, 5)
        )
        self.decoder = nn.ModuleList(
            DeconvolutionModule(encoded[i], decoded[i + 1], decoded[i], *_RESAMPLING[i])
            for i in range(5 if decoder else 0)
        )
        self.prediction = nn.ModuleList(
            make_bottleneck(in_channels, quarter, width)
            for in_channels in (decoded if decoder else encoded)
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = self.extras(maps)
        for index in reversed(range(len(self.decoder))):
            levels[index] = self.decoder[index](levels[index], levels[index + 1])
        return [block(level) for block, level in zip(self.prediction, levels, strict=True)]


def _make_predictor(level: int, in_channels: int, out_channels: int) -> nn.Module:
    kernel = 5 if level < 2 else 3
    return conv(in_channels, out_channels, kernel, padding=kernel // 2)


def build_dssd321(card: ModelCard) -> Network:
    backbone = build_backbone(card, (8, 16), **{name: partial(ResNet, name) for name in DEPTHS})
    neck = DSSDNeck(backbone.channels, bool(card.variant["decoder"]), int(card.variant["width"]))
    return Network(card, backbone, neck, partial(Head, predictor=_make_predictor))


_LEVELS = standard_levels(
    (32, 64, 121, 179, 237, 295, 353), ratios=[(1.6, 2, 3)] * 6, steps=(8, 16, 32, 64, 64, 321)
)
_FIRST_CENTERS = (2.5, 2.5, 10.5, 26.5, 90.5, 160.5)  # of the first cell's receptive field

DSSD321 = Member(
    name="dssd321",
    summary="ResNet-101 with a deconvolution decoder",
    assemble=build_dssd321,
    side=321,
    priors=Priors(
        tuple(replace(level, first=x) for level, x in zip(_LEVELS, _FIRST_CENTERS, strict=True))
    ),
    variant={"decoder": True, "backbone": "resnet101", "width": 1024},
    paper=PaperTraining(steps=30_000, lr_milestones=((20 / 30, 0.1),)),
    paper_without={
        "decoder": PaperTraining(steps=80_000, lr_milestones=((40 / 80, 0.1), (60 / 80, 0.01)))
    },
    published=PublishedAccuracy(voc=0.786),
)
