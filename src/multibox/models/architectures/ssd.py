"""SSD: Single Shot MultiBox Detector (Liu et al., 2016), on VGG-16."""

from collections.abc import Sequence
from functools import partial
from math import sqrt

from torch import Tensor, nn

from multibox.models.architectures.base import Member, PublishedAccuracy
from multibox.models.backbones.timm_backbone import build_backbone
from multibox.models.backbones.vgg import VGG
from multibox.models.config import ModelCard, PriorLevel, Priors
from multibox.models.layers import Extras, L2Norm, squeeze_expand
from multibox.models.network import Network
from multibox.models.priors import standard_levels

# SSD's priors, which other architectures and importers reuse. Sides and steps are in pixels.
VOC_SIDES = (30, 60, 111, 162, 213, 264, 315)
RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
STEPS = (8, 16, 32, 64, 100, 300)
_SIDES_512 = (35, 76, 153, 230, 307, 384, 460, 537)  # Caffe truncates them to integers
RATIOS_512 = ((2,), (2, 3), (2, 3), (2, 3), (2, 3), (2,), (2,))
STEPS_512 = (8, 16, 32, 64, 128, 256, 512)

# Kernel, stride and padding of each extra block.
_EXTRAS_300 = ((3, 2, 1), (3, 2, 1), (3, 1, 0), (3, 1, 0))  # output sizes 10, 5, 3, 1
_EXTRAS_512 = ((3, 2, 1), (3, 2, 1), (3, 2, 1), (3, 2, 1), (4, 1, 1))  # 16, 8, 4, 2, 1


def _make_tutorial_level(side: float, large: float, ratios: Sequence[float]) -> PriorLevel:
    rectangles = ((side * sqrt(ratio), side / sqrt(ratio)) for ratio in ratios)
    return PriorLevel(((side, side), (large, large), *rectangles))


# The priors of sgrvinod's tutorial and its Jittor port, which differ in size and order.
TUTORIAL_PRIORS = Priors(
    (
        _make_tutorial_level(30, sqrt(30 * 60), (2, 0.5)),
        _make_tutorial_level(60, sqrt(60 * 112.5), (2, 3, 0.5, 0.333)),
        _make_tutorial_level(112.5, sqrt(112.5 * 165), (2, 3, 0.5, 0.333)),
        _make_tutorial_level(165, sqrt(165 * 217.5), (2, 3, 0.5, 0.333)),
        _make_tutorial_level(217.5, sqrt(217.5 * 270), (2, 0.5)),
        _make_tutorial_level(270, 300, (2, 0.5)),
    ),
    clip="all",
)


class SSDNeck(nn.Module):
    """Outputs L2-normalized conv4_3, conv7, and a level for each extra block."""

    def __init__(self, channels: Sequence[int], extras: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        self.norm = L2Norm(channels[0], scale=20.0)
        widths = [channels[1], 512, *[256] * (len(extras) - 1)]
        self.extras = Extras(
            squeeze_expand(widths[i], widths[i + 1], *extra) for i, extra in enumerate(extras)
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        conv4_3, conv7 = maps
        return self.extras([self.norm(conv4_3), conv7])


def build_ssd(card: ModelCard, extras: Sequence[tuple[int, int, int]]) -> Network:
    backbone = build_backbone(card, (8, 16), vgg16=VGG)
    return Network(card, backbone, SSDNeck(backbone.channels, extras))


SSD300 = Member(
    name="ssd300",
    summary="The original: VGG-16 and six feature maps",
    assemble=partial(build_ssd, extras=_EXTRAS_300),
    side=300,
    priors=Priors(standard_levels(VOC_SIDES, RATIOS, STEPS)),
    variant={"backbone": "vgg16"},
    published=PublishedAccuracy(voc=0.772, coco=0.251),
)

SSD512 = Member(
    name="ssd512",
    summary="SSD with a larger input and a seventh feature map",
    assemble=partial(build_ssd, extras=_EXTRAS_512),
    side=512,
    priors=Priors(standard_levels(_SIDES_512, RATIOS_512, STEPS_512)),
    variant={"backbone": "vgg16"},
    published=PublishedAccuracy(voc=0.798, coco=0.288),
)
