"""RefineDet: Single-Shot Refinement Neural Network (Zhang et al., 2018), on VGG-16."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from multibox.models.architectures.base import Member, PublishedAccuracy
from multibox.models.backbones.timm_backbone import build_backbone
from multibox.models.backbones.vgg import CONV4_3, CONV5_3, CONV7, VGG
from multibox.models.config import ModelCard, PriorLevel, Priors, Suppression
from multibox.models.heads import Head, Predictions
from multibox.models.layers import L2Norm, conv, conv_relu, crop_or_pad, squeeze_expand
from multibox.models.network import Network
from multibox.models.priors import cell_shapes

_LEVEL_COUNT = 4


class TransferBlock(nn.Module):
    """The transfer connection block (TCB): fuses a first-stage map with the coarser TCB output."""

    def __init__(self, channels: int, is_coarsest: bool = False) -> None:
        super().__init__()
        self.lateral = conv_relu(channels, 256, 3, padding=1).append(conv(256, 256, 3, padding=1))
        self.enlarge = None if is_coarsest else nn.ConvTranspose2d(256, 256, 2, stride=2)
        self.smooth = conv_relu(256, 256, 3, padding=1)

    def forward(self, features: Tensor, coarser: Tensor | None) -> Tensor:
        merged = self.lateral(features)
        if self.enlarge is not None:
            merged = merged + crop_or_pad(self.enlarge(coarser), merged)
        return self.smooth(merged.relu())


class RefineDetNeck(nn.Module):
    """Outputs four feature maps for the first stage, followed by four for the second."""

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        self.norms = nn.ModuleList([L2Norm(channels[0], 10.0), L2Norm(channels[1], 8.0)])
        self.extra = squeeze_expand(channels[2], 512, stride=2, padding=1)
        self.transfer = nn.ModuleList(map(TransferBlock, channels))
        self.transfer.append(TransferBlock(512, is_coarsest=True))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        conv4_3, conv5_3, conv7 = maps
        first_stage = [self.norms[0](conv4_3), self.norms[1](conv5_3), conv7, self.extra(conv7)]
        second_stage, coarser = [], None
        for index in reversed(range(_LEVEL_COUNT)):
            coarser = self.transfer[index](first_stage[index], coarser)
            second_stage.append(coarser)
        return first_stage + second_stage[::-1]


class TwoStageHead(nn.Module):
    """A class-agnostic anchor refinement module (ARM), then the object detection module (ODM)."""

    def __init__(self, channels: Sequence[int], card: ModelCard) -> None:
        super().__init__()
        agnostic_card = replace(card, classes=("object",), spare_logits=0)
        self.refine = Head(channels[:_LEVEL_COUNT], agnostic_card)
        self.detect = Head(channels[_LEVEL_COUNT:], card)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Predictions, ...]:
        return self.refine(maps[:_LEVEL_COUNT]) + self.detect(maps[_LEVEL_COUNT:])


def build_refinedet320(card: ModelCard) -> Network:
    vgg = partial(VGG, out_indices=(CONV4_3, CONV5_3, CONV7), strided_pool5=True)
    backbone = build_backbone(card, (8, 16, 32), vgg16=vgg)
    return Network(card, backbone, RefineDetNeck(backbone.channels), TwoStageHead)


REFINEDET320 = Member(
    name="refinedet320",
    summary="Two stages in one pass: refines the priors, then detects",
    assemble=build_refinedet320,
    side=320,
    priors=Priors(
        tuple(PriorLevel(cell_shapes(4 * step, None, (2,)), step) for step in (8, 16, 32, 64))
    ),
    suppression=Suppression(top_k=1000, max_detections=500),
    variant={"backbone": "vgg16"},
    published=PublishedAccuracy(voc=0.800),
)
