"""Collation of training samples into the batch format that the losses take."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

CROWD = -1  # the label of a crowd region until collation


class Item(NamedTuple):
    """One training image with its N boxes."""

    pixels: Tensor  # (H, W, 3) RGB uint8
    boxes: Tensor  # (N, 4) float32 x0, y0, x1, y1 in pixels
    labels: Tensor  # (N,) int64 class indices, or -1 for a crowd region


class Targets(NamedTuple):
    """The T objects and R crowd regions of a batch of N images, concatenated without padding."""

    boxes: Tensor  # (T, 4) x0, y0, x1, y1 in input pixels.
    labels: Tensor  # (T,) class indices.
    pictures: Tensor  # (T,) index of each object's image in the batch.
    crowd_boxes: Tensor  # (R, 4) regions that the loss ignores.
    crowd_pictures: Tensor  # (R,) index of each region's image in the batch.
    labelled: Tensor | None = None  # (N, classes) mask of annotated classes; `None` means all.
    outer_zoom_mask: Tensor | None = None  # (T,) objects that were zoomed to another distance.

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Targets:
        tensors = {name: value for name, value in self._asdict().items() if value is not None}
        moved = {name: t.to(device, non_blocking=non_blocking) for name, t in tensors.items()}
        return Targets(**moved)


def collate(items: Sequence[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Targets]:
    """Combine dataset items into (N, H, W, 3) pixels and their targets, as a `collate_fn`.

    Args:
        items: Tuples of (H, W, 3) pixels, (M, 4) boxes and (M,) labels.
    """
    pixels, boxes, labels = zip(*items, strict=True)
    return torch.stack(pixels), concat_targets(boxes, labels)


def concat_targets(boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> Targets:
    """Concatenate each image's (M, 4) `boxes` and (M,) `labels`, and split off crowd regions."""
    images = torch.repeat_interleave(torch.tensor([len(image_labels) for image_labels in labels]))
    corners, classes = torch.cat(tuple(boxes)).float(), torch.cat(tuple(labels))
    crowd = classes == CROWD
    return Targets(corners[~crowd], classes[~crowd], images[~crowd], corners[crowd], images[crowd])
