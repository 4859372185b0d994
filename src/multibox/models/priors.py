"""Generation of priors, also called anchors or default boxes."""

from collections.abc import Sequence
from itertools import pairwise
from math import sqrt

import torch
from torch import Tensor

from multibox.boxes.ops import Size
from multibox.models.config import PriorLevel, Priors


def cell_shapes(
    small: float, large: float | None, ratios: Sequence[float]
) -> tuple[tuple[float, float], ...]:
    """Return a cell's (w, h) in SSD's order: two squares, then a wide and a tall box per ratio."""
    shapes = [(small, small)]
    if large is not None:
        shapes.append((sqrt(small * large), sqrt(small * large)))
    for ratio in ratios:
        long, short = small * sqrt(ratio), small / sqrt(ratio)
        shapes += [(long, short), (short, long)]
    return tuple(shapes)


def standard_levels(
    sides: Sequence[float],
    ratios: Sequence[Sequence[float]],
    steps: Sequence[float] | None = None,
) -> tuple[PriorLevel, ...]:
    """Return SSD's prior levels. Level k has `min_size = sides[k]`, `max_size = sides[k + 1]`."""
    shapes = [
        cell_shapes(small, large, level_ratios)
        for (small, large), level_ratios in zip(pairwise(sides), ratios, strict=True)
    ]
    return tuple(map(PriorLevel, shapes, steps, strict=True) if steps else map(PriorLevel, shapes))


def resize_priors(priors: Priors, old_size: Size, new_size: Size) -> Priors:
    """Scale `priors` to cover the same fraction of a new input size, with default steps."""
    if new_size == old_size:
        return priors
    scale = sqrt(new_size[0] * new_size[1] / (old_size[0] * old_size[1]))
    levels = (
        PriorLevel(tuple((w * scale, h * scale) for w, h in level.shapes))
        for level in priors.levels
    )
    return Priors(tuple(levels), priors.clip)


def generate_priors(priors: Priors, grid_sizes: Sequence[Size], input_size: Size) -> Tensor:
    """Return (P, 4) cx, cy, w, h in input pixels, ordered by level, row, column and shape.

    The sizes may be traced values, so that a graph generates the priors of any input shape.
    """
    (width, height), parts = input_size, []
    for level, (columns, rows) in zip(priors.levels, grid_sizes, strict=True):
        y, x = _compute_centers(level, rows, height), _compute_centers(level, columns, width)
        centers = torch.stack(torch.broadcast_tensors(x[None], y[:, None]), -1).reshape(-1, 2)
        shapes = torch.tensor(level.shapes, dtype=torch.float32)
        parts.append(torch.cat(torch.broadcast_tensors(centers[:, None], shapes), -1).flatten(0, 1))
    boxes = torch.cat(parts)
    if priors.clip == "none":
        return boxes
    first_clipped = 0 if priors.clip == "all" else 2
    limits = torch.tensor([width, height, width, height], dtype=torch.float32)
    boxes[:, first_clipped:].clamp_(max=limits[first_clipped:])
    return boxes


def _compute_centers(level: PriorLevel, cell_count: int, input_length: int) -> Tensor:
    step = level.step or input_length / cell_count
    return torch.arange(cell_count) * step + (step / 2 if level.first is None else level.first)
