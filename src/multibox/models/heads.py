"""Detection heads, which predict box offsets and class logits for every prior (anchor)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from multibox.models.config import ModelCard
from multibox.models.layers import conv


class Predictions(NamedTuple):
    """The raw outputs of one head stage, for N images and P priors."""

    offsets: Tensor  # (N, P, 4), encoded as by `box_coder.encode_boxes`
    logits: Tensor  # (N, P, 1 + classes), background first


# (level, in_channels, out_channels) -> a module whose last layer is a convolution
PredictorFactory = Callable[[int, int, int], nn.Module]


def conv3x3(level: int, in_channels: int, out_channels: int) -> nn.Module:
    """Create a 3x3 convolution as the `predictor` of a `Head`. This is the default."""
    return conv(in_channels, out_channels, 3, padding=1)


def conv1x1(level: int, in_channels: int, out_channels: int) -> nn.Module:
    """Create a 1x1 convolution as the `predictor` of a `Head`."""
    return conv(in_channels, out_channels, 1)


class Head(nn.Module):
    """A box predictor and a class predictor for each feature map."""

    def __init__(
        self, channels: Sequence[int], card: ModelCard, predictor: PredictorFactory = conv3x3
    ) -> None:
        super().__init__()
        self.spare_logits = card.spare_logits  # logits without a class, such as gaps in COCO's IDs
        self.logits_per_prior = 1 + len(card.classes) + card.spare_logits  # in this order
        self.boxes, self.classes = nn.ModuleList(), nn.ModuleList()
        priors_per_cell = [len(level.shapes) for level in card.priors.levels]
        for level, (in_channels, count) in enumerate(zip(channels, priors_per_cell, strict=True)):
            self.boxes.append(predictor(level, in_channels, count * 4))
            self.classes.append(predictor(level, in_channels, count * self.logits_per_prior))

    def forward(self, maps: Sequence[Tensor]) -> tuple[Predictions, ...]:
        offsets = _predict_per_prior(self.boxes, maps, 4)
        logits = _predict_per_prior(self.classes, maps, self.logits_per_prior)
        if self.spare_logits:
            logits = _merge_into_background(logits, self.spare_logits)
        return (Predictions(offsets, logits),)

    def get_class_layers(self) -> list[nn.Conv2d]:
        """Return each level's last class convolution. Its channels are (prior, logit) flattened."""
        return [_get_last_conv(predictor) for predictor in self.classes]

    def get_box_layers(self) -> list[nn.Conv2d]:
        return [_get_last_conv(predictor) for predictor in self.boxes]


def find_heads(module: nn.Module) -> list[Head]:
    """Return the `Head` of each stage in `module`, in order."""
    return [child for child in module.modules() if isinstance(child, Head)]


def view_per_prior(layer: nn.Conv2d, outputs_per_prior: int) -> tuple[Tensor, Tensor]:
    """View a head layer's weight and bias as (priors per cell, `outputs_per_prior`, ...)."""
    assert layer.bias is not None
    shape = (-1, outputs_per_prior)
    return layer.weight.unflatten(0, shape), layer.bias.unflatten(0, shape)


def _predict_per_prior(predictors: nn.ModuleList, maps: Sequence[Tensor], dim: int) -> Tensor:
    """Run each level's predictor, and merge the (N, A * dim, H, W) outputs to (N, P, dim)."""
    levels = [
        predictor(features).permute(0, 2, 3, 1).flatten(1)
        for predictor, features in zip(predictors, maps, strict=True)
    ]
    outputs = torch.cat(levels, 1)
    return outputs.reshape(-1, outputs.shape[1] // dim, dim)


def _merge_into_background(logits: Tensor, count: int) -> Tensor:
    """Fold the last `count` logits into background, which preserves every class's softmax."""
    background = torch.cat([logits[..., :1], logits[..., -count:]], -1).logsumexp(-1, keepdim=True)
    return torch.cat([background, logits[..., 1:-count]], -1)


def _get_last_conv(predictor: nn.Module) -> nn.Conv2d:
    return [layer for layer in predictor.modules() if isinstance(layer, nn.Conv2d)][-1]
