"""FSSD: Feature Fusion Single Shot Multibox Detector (Li and Zhou, 2017), on VGG-16."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.models.architectures.base import Member, PaperTraining, PublishedAccuracy
from multibox.models.architectures.ssd import VOC_SIDES
from multibox.models.backbones.timm_backbone import build_backbone
from multibox.models.backbones.vgg import VGG
from multibox.models.config import ModelCard, Priors
from multibox.models.layers import BatchNorm, Extras, conv_relu, get_spatial_size, squeeze_expand
from multibox.models.network import Network
from multibox.models.priors import standard_levels


def _make_non_affine_norm(channels: int) -> BatchNorm:
    """Use constant weight and bias buffers, as the ONNX exporter cannot infer their size."""
    norm = BatchNorm(channels, affine=False)
    del norm.weight, norm.bias
    norm.register_buffer("weight", torch.ones(channels), persistent=False)
    norm.register_buffer("bias", torch.zeros(channels), persistent=False)
    return norm


class FSSDNeck(nn.Module):
    """Fuses feature maps of three depths into one, and builds a new pyramid from it."""

    def __init__(self, fine_channels: int, coarse_channels: int) -> None:
        super().__init__()
        # Same names and shapes as SSD300's first two extra blocks, so their weights transfer.
        self.extras = nn.Sequential(
            squeeze_expand(coarse_channels, 512, padding=1),
            squeeze_expand(512, 256, stride=2, padding=1),
        )
        self.thin_conv4_3 = conv_relu(fine_channels, 256, 1)
        self.thin_conv7 = conv_relu(coarse_channels, 256, 1)
        self.fusion_norm = _make_non_affine_norm(768)
        self.pyramid = Extras(
            [
                conv_relu(768, 512, 3, padding=1),  # 38 x 38
                conv_relu(512, 512, 3, stride=2, padding=1),
                conv_relu(512, 256, 3, stride=2, padding=1),
                conv_relu(256, 256, 3, stride=2, padding=1),
                conv_relu(256, 256, 3),
                conv_relu(256, 256, 3),  # 1 x 1
            ]
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        conv4_3, conv7 = maps
        upsampled = [
            F.interpolate(coarse, get_spatial_size(conv4_3), mode="bilinear", align_corners=True)
            for coarse in (self.thin_conv7(conv7), self.extras(conv7))
        ]
        fused = self.fusion_norm(torch.cat([self.thin_conv4_3(conv4_3), *upsampled], 1))
        return self.pyramid([fused])[1:]


def build_fssd300(card: ModelCard) -> Network:
    backbone = build_backbone(card, (8, 16), vgg16=VGG)
    return Network(card, backbone, FSSDNeck(*backbone.channels))


FSSD300 = Member(
    name="fssd300",
    summary="Fuses three VGG-16 feature maps before the pyramid",
    assemble=build_fssd300,
    side=300,
    priors=Priors(standard_levels(VOC_SIDES, ratios=((2,), (2, 3), (2, 3), (2,), (2,), (2,)))),
    variant={"backbone": "vgg16"},
    paper=PaperTraining(
        learning_rate=5e-4,
        steps=80_000,
        lr_milestones=((40 / 80, 0.1), (60 / 80, 0.01)),
        new_layer_lr_factor=2.0,
    ),
    published=PublishedAccuracy(voc=0.788, coco=0.271),
)
