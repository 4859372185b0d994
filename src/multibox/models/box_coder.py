"""Encode boxes as offsets from priors (SSD, section 2.2). All arguments broadcast."""

from math import log

import torch
from torch import Tensor

CENTER_VARIANCE = 0.1
SIZE_VARIANCE = 0.2
# Limits a decoded box to 62.5 times its prior's size, so untrained networks give finite boxes.
MAX_LOG_SCALE = log(62.5)


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    """Convert (..., 4) boxes from cx, cy, w, h to x0, y0, x1, y1."""
    center, half_size = boxes[..., :2], boxes[..., 2:] * 0.5
    return torch.cat([center - half_size, center + half_size], -1)


def xyxy_to_cxcywh(boxes: Tensor) -> Tensor:
    """Convert (..., 4) boxes from x0, y0, x1, y1 to cx, cy, w, h."""
    top_left, bottom_right = boxes[..., :2], boxes[..., 2:]
    return torch.cat([(top_left + bottom_right) * 0.5, bottom_right - top_left], -1)


def encode_boxes(boxes: Tensor, priors: Tensor) -> Tensor:
    """Return the regression targets from `priors` to `boxes`, both (..., 4) cx, cy, w, h."""
    shift = (boxes[..., :2] - priors[..., :2]) / (CENTER_VARIANCE * priors[..., 2:])
    log_scale = (boxes[..., 2:] / priors[..., 2:]).log() / SIZE_VARIANCE
    return torch.cat([shift, log_scale], -1)


def decode_boxes(offsets: Tensor, priors: Tensor) -> Tensor:
    """Invert `encode_boxes`, in float32 because bfloat16 is too coarse for pixel coordinates."""
    offsets = offsets.float()
    center = priors[..., :2] + offsets[..., :2] * (CENTER_VARIANCE * priors[..., 2:])
    log_scale = (offsets[..., 2:] * SIZE_VARIANCE).clamp(max=MAX_LOG_SCALE)
    return torch.cat([center, priors[..., 2:] * log_scale.exp()], -1)
