"""M2Det: a detector on a multi-level feature pyramid (Zhao et al., 2019), on VGG-16."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.models.architectures.base import Member, PaperTraining
from multibox.models.backbones.timm_backbone import build_backbone
from multibox.models.backbones.vgg import VGG
from multibox.models.config import ModelCard, Priors, Suppression
from multibox.models.layers import BatchNorm, Extras, SqueezeExcite, conv_norm, get_spatial_size
from multibox.models.network import Network
from multibox.models.priors import standard_levels

RATIOS = [(2, 3)] * 6
_SIDES = (25.6, 48, 105.6, 163.2, 220.8, 278.4, 336)


class UModule(nn.Module):
    """The thinned U-shape module (TUM): an encoder-decoder that outputs six maps, finest first."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        widths = (in_channels, 256, 256, 256, 256)
        self.encoder = Extras(conv_norm(width, 256, 3, stride=2) for width in widths[:4])
        self.encoder.append(conv_norm(256, 256, 3, padding=0))
        self.top = conv_norm(256, 256, 1)
        self.lateral = nn.ModuleList(conv_norm(width, 256, 3) for width in widths)
        self.smooth = nn.ModuleList(conv_norm(256, 256, 1) for _ in widths)

    def forward(self, features: Tensor) -> list[Tensor]:
        levels = self.encoder([features])
        levels[-1] = decoded = self.top(levels[-1])
        for index in reversed(range(len(self.lateral))):
            lateral = self.lateral[index](levels[index])
            decoded = F.interpolate(decoded, get_spatial_size(lateral)) + lateral
            levels[index] = self.smooth[index](decoded)
        return levels


class M2DetNeck(nn.Module):
    """A sequence of U-modules. Each pyramid level concatenates their outputs of one size."""

    def __init__(self, channels: Sequence[int], module_count: int, sfam: bool) -> None:
        """`sfam` enables the channel attention of the scale-wise feature aggregation module."""
        super().__init__()
        self.from_conv4_3 = conv_norm(channels[0], 256, 3)
        self.from_conv7 = conv_norm(channels[1], 512, 1)
        # As in the authors' code, all modules share one reduction layer, and all levels one SFAM.
        self.thin = conv_norm(768, 128, 1)
        self.chain = nn.ModuleList(UModule(384 if index else 128) for index in range(module_count))
        width = 256 * module_count
        self.sfam = SqueezeExcite(width, width // 16, nn.Sigmoid) if sfam else nn.Identity()
        self.finest_norm = BatchNorm(width)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        conv4_3, conv7 = maps
        upsampled = F.interpolate(self.from_conv7(conv7), get_spatial_size(conv4_3))
        base = self.thin(torch.cat([self.from_conv4_3(conv4_3), upsampled], 1))
        pyramids: list[list[Tensor]] = []
        for module in self.chain:
            pyramids.append(module(torch.cat([base, pyramids[-1][0]], 1) if pyramids else base))
        finest, *others = (self.sfam(torch.cat(level, 1)) for level in zip(*pyramids, strict=True))
        return [self.finest_norm(finest), *others]


def build_m2det320(card: ModelCard) -> Network:
    backbone = build_backbone(card, (8, 16), vgg16=VGG)
    neck = M2DetNeck(backbone.channels, int(card.variant["modules"]), bool(card.variant["sfam"]))
    return Network(card, backbone, neck)


M2DET320 = Member(
    name="m2det320",
    summary="A multi-level feature pyramid from eight U-modules",
    assemble=build_m2det320,
    side=320,
    priors=Priors(standard_levels(_SIDES, RATIOS, steps=(8, 16, 32, 64, 107, 320)), clip="all"),
    suppression=Suppression(
        score_threshold=0.1,
        top_k=None,
        iou=0.3,
        max_per_class=50,
        max_detections=None,
        soft=True,
        plus_one=True,
    ),
    variant={"sfam": True, "modules": 8, "backbone": "vgg16"},
    paper=PaperTraining(
        batch=16,
        learning_rate=4e-3,
        steps=None,
        epochs=160,
        warm_up=5 / 160,
        lr_milestones=((90 / 160, 0.5), (110 / 160, 0.1), (130 / 160, 0.01), (150 / 160, 0.001)),
        caffe_biases=False,
        augmentation="rfb",
    ),
)
