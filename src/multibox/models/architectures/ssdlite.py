"""SSDLite (Sandler et al., 2018) on MobileNetV3-Large, compatible with torchvision's."""

from functools import partial
from itertools import pairwise, starmap

from torch import nn

from multibox.models.architectures.base import Member, PaperTraining, PublishedAccuracy
from multibox.models.backbones.mobilenet import MobileNetV3
from multibox.models.backbones.timm_backbone import build_backbone
from multibox.models.config import ModelCard, Priors, Suppression
from multibox.models.heads import Head
from multibox.models.layers import Extras, conv, conv_norm
from multibox.models.network import Network
from multibox.models.priors import standard_levels

_conv_bn = partial(conv_norm, eps=1e-3, activation=nn.ReLU6)


def _make_extra_block(in_channels: int, out_channels: int) -> nn.Sequential:
    half = out_channels // 2
    return nn.Sequential(
        _conv_bn(in_channels, half, 1),
        _conv_bn(half, half, 3, stride=2, groups=half),
        _conv_bn(half, out_channels, 1),
    )


def _make_separable_predictor(level: int, in_channels: int, out_channels: int) -> nn.Module:
    depthwise = _conv_bn(in_channels, in_channels, 3, groups=in_channels)
    return nn.Sequential(depthwise, conv(in_channels, out_channels, 1))


def build_ssdlite320(card: ModelCard) -> Network:
    mobilenet = partial(MobileNetV3, reduced_tail=bool(card.variant["reduced_tail"]))
    backbone = build_backbone(card, (16, 32), mobilenetv3=mobilenet)
    widths = (512, 256, 256, 128)  # of the maps from 5 x 5 to 1 x 1
    neck = Extras(starmap(_make_extra_block, pairwise((backbone.channels[-1], *widths))))
    network = Network(card, backbone, neck, partial(Head, predictor=_make_separable_predictor))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.03)
    return network


SSDLITE320 = Member(
    name="ssdlite320",
    summary="Depthwise separable convolutions, on MobileNetV3",
    assemble=build_ssdlite320,
    side=320,
    priors=Priors(standard_levels((64, 112, 160, 208, 256, 304, 320), [(2, 3)] * 6), clip="size"),
    suppression=Suppression(
        score_threshold=0.001, top_k=300, iou=0.55, max_detections=300, clip_first=True
    ),
    variant={"reduced_tail": True, "backbone": "mobilenetv3"},
    paper=PaperTraining(
        batch=192,
        learning_rate=0.15,
        steps=None,
        epochs=660,
        lr_milestones=None,
        weight_decay=4e-5,
        caffe_biases=False,
        augmentation="crop",
    ),
    published=PublishedAccuracy(coco=0.213),
)
