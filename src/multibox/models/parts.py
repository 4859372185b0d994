"""The public building blocks for custom architectures. See docs/extending.md."""

from multibox.models.architectures.base import Member, PaperTraining
from multibox.models.backbones.pretrained import Backbone
from multibox.models.backbones.timm_backbone import TimmBackbone
from multibox.models.config import ModelCard, Normalisation, PriorLevel, Priors, Suppression
from multibox.models.heads import Head, Predictions, conv1x1, conv3x3
from multibox.models.layers import Extras, conv_norm, squeeze_expand
from multibox.models.network import Network
from multibox.models.priors import cell_shapes, standard_levels

__all__ = [
    "Backbone",
    "Extras",
    "Head",
    "Member",
    "ModelCard",
    "Network",
    "Normalisation",
    "PaperTraining",
    "Predictions",
    "PriorLevel",
    "Priors",
    "Suppression",
    "TimmBackbone",
    "cell_shapes",
    "conv1x1",
    "conv3x3",
    "conv_norm",
    "squeeze_expand",
    "standard_levels",
]
