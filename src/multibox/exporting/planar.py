"""The inference graph on a planar float input, for the converters of NCNN and LiteRT."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.boxes.ops import Size
from multibox.models.config import ModelCard
from multibox.models.network import Network

# Every feature map has even sides, so a converter cannot turn the symmetric padding of a strided
# convolution into SAME padding. The number of priors exceeds every other dimension.
_RESIZABLE_TRACE_SIZE = (640, 576)


class PlanarModel(nn.Module):
    """Maps (1, 3, H, W) RGB from 0 to 255 to decoded boxes and scores."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        network = self.network
        priors = _derive_priors(network, images) if network.card.resize_mode == "dynamic" else None
        if network.card.normalisation.order == "bgr":
            images = torch.cat(images.split(1, 1)[::-1], 1)
        return network.decode(network((images - network.mean) / network.std), priors)


def get_trace_size(card: ModelCard) -> Size:
    """Return the input size at which to convert. A dynamic graph is made resizable afterward."""
    return _RESIZABLE_TRACE_SIZE if card.resize_mode == "dynamic" else card.size


def _derive_priors(network: Network, images: Tensor) -> Tensor:
    """Return the (1, P, 4) priors of `Network.make_priors`, without reading a tensor's shape.

    NCNN has no shape or range operators. Instead, pooling gives a map of ones with one value per
    cell, and its cumulative sums are the cells' column and row numbers.
    """
    plane, levels = images.split(1, 1)[0], []
    priors = network.card.priors.with_default_steps(network.strides)
    for level, stride in zip(priors.levels, network.strides, strict=True):
        assert level.step
        ones = F.max_pool2d(plane, 1, stride).clamp(1, 1)
        offset = (level.step / 2 if level.first is None else level.first) - level.step
        x, y = (ones.cumsum(axis) * level.step + offset for axis in (3, 2))
        channels = [item for w, h in level.shapes for item in (x, y, ones * w, ones * h)]
        levels.append(torch.cat(channels, 1).permute(0, 2, 3, 1).reshape(1, -1, 4))
    return torch.cat(levels * (1 + len(network.branches)), 1)
