"""The `yolo` layout as a PyTorch module, which each format's converter then translates."""

from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from multibox.exporting.planar import PlanarModel
from multibox.models.box_coder import xyxy_to_cxcywh
from multibox.models.config import ModelCard
from multibox.models.network import Network

_YOLO_STRIDE = 32


class YoloModel(nn.Module):
    """Maps (1, 3, H, W) RGB from 0 to 1 to (1, 4 + C, 2P): cx, cy, w, h and the class scores.

    YOLO decoders keep only the best class of a column, because a YOLO anchor is trained for one
    object. Here a prior may score for two classes, so it has two columns: one with its best score,
    and one with the others. A model with one class has P columns.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.card, self.detector = network.card, PlanarModel(network)

    def forward(self, images: Tensor) -> Any:
        return self.encode_output(*self.detector(images * 255))

    def encode_output(self, boxes: Tensor, scores: Tensor) -> Tensor:
        box_rows = xyxy_to_cxcywh(boxes).transpose(1, 2)
        score_rows = apply_class_thresholds(scores.transpose(1, 2), self.card)
        if (class_count := len(self.card.classes)) > 1:
            maxima = score_rows.transpose(1, 2).amax(2, keepdim=True).transpose(1, 2)
            best_rows = _zero_below(score_rows, torch.cat([maxima] * class_count, 1))
            box_rows = torch.cat([box_rows, box_rows], 2)
            score_rows = torch.cat([best_rows, score_rows - best_rows], 2)
        return torch.cat([box_rows, score_rows], 1)


def apply_class_thresholds(scores: Tensor, card: ModelCard) -> Tensor:
    """Zero the (N, C, P) `scores` up to their class's threshold. YOLO decoders have only one.

    The masks use `ceil` and `floor`, because NCNN has no comparison operators. They broadcast
    only per-class constants, because OpenCV 4.6 supports little else.
    """
    if not card.class_thresholds:
        return scores
    if card.suppression.agnostic:  # removing a prior's best class must not promote its second best
        groups = card.suppression.get_class_groups(len(card.classes))
        best_scores: dict[int, Tensor] = {}
        for label, group in enumerate(groups):
            row = scores[:, label : label + 1]
            best_scores[group] = row.maximum(best_scores[group]) if group in best_scores else row
        scores = _zero_below(scores, torch.cat([best_scores[group] for group in groups], 1))
    return scores * (scores - torch.tensor(card.get_thresholds())[None, :, None]).ceil()


def _zero_below(scores: Tensor, maxima: Tensor) -> Tensor:
    """Zero the `scores` that are less than `maxima`, which has the same shape."""
    return scores * ((scores - maxima).floor() + 1)


def make_yolo_metadata(card: ModelCard) -> dict[str, Any]:
    """Return the metadata from which YOLO programs read the class names and the input size."""
    width, height = card.size
    return {
        "task": "detect",
        "names": dict(enumerate(card.classes)),
        "imgsz": [height, width],
        "batch": 1,
        "stride": gcd(width, height, _YOLO_STRIDE),  # they round `imgsz` up to a multiple of it
    }
