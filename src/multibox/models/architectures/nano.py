"""nano: this project's SSD, designed for two CPU cores. `pico` is smaller, and `small` larger.

Channel counts grow with the stride, so most parameters are in the cheapest layers. The neck uses
dense convolutions, which run near a CPU's peak throughput, unlike depthwise ones.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.models.architectures.base import Member
from multibox.models.backbones.mobilenet_v4 import MOBILENET_V4_NAME
from multibox.models.backbones.timm_backbone import BUILTIN_BACKBONES, TimmBackbone
from multibox.models.config import ModelCard, PriorLevel, Priors, Suppression
from multibox.models.heads import Head, conv1x1
from multibox.models.layers import BatchNorm
from multibox.models.metadata import BUNDLED_MODELS
from multibox.models.network import Network

_FINE_LEVELS = 2


def _conv_bn(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Sequential:
    """Create the layers of `layers.conv_norm`, but with PyTorch's default initialization."""
    layer = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, BatchNorm(out_channels), nn.ReLU(inplace=True))


class SpatialPyramidPooling(nn.Module):
    """Concatenates repeated max pooling, which enlarges the receptive field of each cell."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow, self.mix = _conv_bn(width, width // 2, 1), _conv_bn(2 * width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        pooled = [self.narrow(features)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, stride=1, padding=2))
        return self.mix(torch.cat(pooled, 1))


class TopDownBlock(nn.Module):
    """An FPN step: adds the upsampled coarser level to a backbone feature map."""

    def __init__(self, in_channels: int, width: int, coarse_width: int) -> None:
        super().__init__()
        self.lateral = _conv_bn(in_channels, width, 1)
        self.narrow = _conv_bn(coarse_width, width, 1)
        self.blend = _conv_bn(width, width, 3)

    def forward(self, features: Tensor, coarse: Tensor) -> Tensor:
        upsampled = F.interpolate(self.narrow(coarse), features.shape[2:])
        return self.blend(self.lateral(features) + upsampled)


class NanoNeck(nn.Module):
    """Top-down from stride 32 to 8, then bottom-up from 16 to 64. Names end in the stride."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        fine, middle, coarse = width, 2 * width, 3 * width
        self.top32 = nn.Sequential(_conv_bn(channels[2], coarse, 1), SpatialPyramidPooling(coarse))
        self.down16 = TopDownBlock(channels[1], middle, coarse)
        self.down8 = TopDownBlock(channels[0], fine, middle)
        self.out16 = _conv_bn(middle, middle, 3)
        self.up32 = _conv_bn(middle, coarse, 3, stride=2)
        self.out32 = _conv_bn(coarse, coarse, 3)
        self.out64 = nn.Sequential(
            _conv_bn(coarse, coarse // 2, 1), _conv_bn(coarse // 2, coarse, 3, stride=2)
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        top = self.top32(maps[2])
        middle = self.down16(maps[1], top)
        coarse = self.out32(top + self.up32(middle))
        return [self.down8(maps[0], middle), self.out16(middle), coarse, self.out64(coarse)]


class FineNeck(nn.Module):
    """The layers of `NanoNeck` at strides 8 and 16, under the same names so weights transfer."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        fine, middle = width, 2 * width
        self.down16 = nn.Sequential(
            OrderedDict(lateral=_conv_bn(channels[1], middle, 1), blend=_conv_bn(middle, middle, 3))
        )
        self.down8 = TopDownBlock(channels[0], fine, middle)
        self.out16 = _conv_bn(middle, middle, 3)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        middle = self.down16(maps[1])
        return [self.down8(maps[0], middle), self.out16(middle)]


def build_nano(card: ModelCard) -> Network:
    """Build nano or a sibling. A card with two prior levels has no layers beyond stride 16."""
    is_reduced = len(card.priors.levels) == _FINE_LEVELS
    strides = (8, 16) if is_reduced else (8, 16, 32)
    name = str(card.variant["backbone"])
    backbone = (
        BUILTIN_BACKBONES[name](len(strides))
        if name in BUILTIN_BACKBONES
        else TimmBackbone(name, strides, card.size, dilate=False)
    )
    neck = (FineNeck if is_reduced else NanoNeck)(backbone.channels, int(card.variant["width"]))
    return Network(card, backbone, neck, partial(Head, predictor=conv1x1))


NANO = Member(
    name="nano",
    summary="The default: trains in minutes, real time on a CPU",
    assemble=build_nano,
    side=320,
    # One prior per cell is enough, because matching is based on the predicted boxes.
    priors=Priors(tuple(PriorLevel(((side, side),)) for side in (28.0, 64.0, 128.0, 230.0))),
    suppression=Suppression(top_k=None, iou=0.5),
    variant={"backbone": MOBILENET_V4_NAME, "width": 64},
    any_size=True,
    fine_levels=_FINE_LEVELS,
    weights=BUNDLED_MODELS["bundled"],
)

PICO = replace(
    NANO,
    name="pico",
    summary="A smaller nano, with less than half its latency",
    side=288,
    variant={"backbone": "pico", "width": 32},
    weights=BUNDLED_MODELS["pico"],
)

SMALL = replace(
    NANO,
    name="small",
    summary="A larger nano, for an hour of training or a GPU",
    variant={"backbone": "efficientnet_b0.ra_in1k", "width": 96},
    weights=None,
)
