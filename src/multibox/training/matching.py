"""Assignment of priors (anchors) to ground-truth boxes, for a whole batch at once.

Priors are (N, P, 4) corner boxes. Matches are (N, P) indices into the batch's T objects, or
`BACKGROUND`. Nothing here loops over images or synchronizes with the device.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from multibox.boxes.ops import box_area, box_intersection, box_iou
from multibox.training.data.targets import Targets

BACKGROUND = -1

POSITIVE_IOU = 0.5
_BIPARTITE_CANDIDATES = 16  # candidate priors per ground-truth box in bipartite matching
_ALIGNMENT_CANDIDATES = 30  # priors per ground-truth box whose predictions are ranked
_POSITIVES_PER_OBJECT = 10

# Box-prior pairs per chunk, sized for the cache on a CPU and for memory on a GPU.
_CPU_CHUNK_PAIRS, _GPU_CHUNK_PAIRS = 2**18, 2**26


def match_by_iou(priors: Tensor, targets: Targets) -> Tensor:
    """Match as SSD does: one prior per object, and every other prior at IoU 0.5 or more."""
    batch_size, prior_count = priors.shape[:2]
    best_ious = priors.new_zeros(batch_size, prior_count)
    matches = torch.full_like(best_ious, BACKGROUND, dtype=torch.long)
    if not len(targets.boxes):
        return matches
    top_chunks = []
    for objects, ious in _iter_iou_chunks(priors, targets):
        top_chunks.append(ious.topk(min(_BIPARTITE_CANDIDATES, prior_count)))
        rows = targets.pictures[objects, None].expand_as(ious)
        best_ious.scatter_reduce_(0, rows, ious, "amax")
        # Later chunks have higher object indices, so a better match replaces an earlier one.
        is_best = ious >= best_ious.gather(0, rows).clamp(min=POSITIVE_IOU)
        _scatter_max(matches, rows, torch.where(is_best, objects[:, None], BACKGROUND))
    ious, candidates = map(torch.cat, zip(*top_chunks, strict=True))
    flat_indices = candidates + targets.pictures[:, None] * prior_count
    bipartite = _match_bipartite(flat_indices, ious, matches.numel()).view_as(matches)
    return torch.where(bipartite == BACKGROUND, matches, bipartite)


def match_by_prediction(
    priors: Tensor, boxes: Tensor, margins: Tensor, targets: Targets
) -> tuple[Tensor, Tensor]:
    """Match each object to the priors with the highest task alignment metric.

    The metric combines the IoU of the prior, the IoU of its predicted box in `boxes` (N, P, 4),
    and its predicted score from `margins` (N, P, classes).

    Returns:
        The matches, and (N, P) each positive's metric relative to its object's maximum.
    """
    batch_size, prior_count = shape = priors.shape[:2]
    if not len(targets.boxes):
        return torch.full(shape, BACKGROUND, device=priors.device), priors.new_zeros(shape)
    top_chunks = [
        ious.topk(min(_ALIGNMENT_CANDIDATES, prior_count), sorted=False)
        for _, ious in _iter_iou_chunks(priors, targets)
    ]
    prior_ious, candidates = map(torch.cat, zip(*top_chunks, strict=True))  # (T, candidates)
    image_indices = targets.pictures[:, None]
    box_ious = box_iou(targets.boxes[:, None], boxes[image_indices, candidates])
    scores = margins[image_indices, candidates, targets.labels[:, None]].sigmoid()
    alignment = prior_ious**2 * box_ious**3 * scores.sqrt()
    alignment, selected = alignment.topk(min(_POSITIVES_PER_OBJECT, prior_count))
    flat_indices = candidates.gather(1, selected) + image_indices * prior_count
    matches = _resolve_conflicts(flat_indices, alignment, batch_size * prior_count)
    objects = torch.arange(len(flat_indices), device=priors.device)[:, None]
    alignment = alignment * (matches[flat_indices] == objects)
    relative = alignment / alignment.amax(1, keepdim=True).clamp(torch.finfo(alignment.dtype).tiny)
    weights = relative.new_zeros(len(matches))
    weights.scatter_add_(0, flat_indices.flatten(), relative.flatten())
    return matches.view(shape), weights.view(shape)


def find_priors_in_crowds(priors: Tensor, targets: Targets) -> Tensor:
    """Return an (N, P) mask of the priors that have over half their area in one crowd region."""
    candidates = priors[targets.crowd_pictures]
    inside = box_intersection(targets.crowd_boxes[:, None], candidates) > 0.5 * box_area(candidates)
    counts = priors.new_zeros(priors.shape[:2])
    return counts.index_add_(0, targets.crowd_pictures, inside.float()) > 0


def _iter_iou_chunks(priors: Tensor, targets: Targets) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of object indices (t,), with their IoU (t, P) against their images' priors."""
    is_shared = priors.stride(0) == 0  # all images have the same priors, so no gather is needed
    # A planar (4, N, P) layout makes the arithmetic contiguous.
    planes = (priors[:1] if is_shared else priors).permute(2, 0, 1).contiguous()
    chunk_pairs = _CPU_CHUNK_PAIRS if priors.is_cpu else _GPU_CHUNK_PAIRS
    chunk_size = max(1, chunk_pairs // priors.shape[1])
    for objects in torch.arange(len(targets.boxes), device=priors.device).split(chunk_size):
        candidates = planes if is_shared else planes[:, targets.pictures[objects]]
        yield objects, box_iou(targets.boxes[objects, None], candidates.permute(1, 2, 0))


def _resolve_conflicts(prior_indices: Tensor, scores: Tensor, prior_count: int) -> Tensor:
    """Assign each prior to the object with the highest positive score for it.

    Object t has the score `scores[t, k]` for the prior `prior_indices[t, k]`.
    """
    objects = torch.arange(len(scores), device=scores.device)[:, None]
    best_scores = scores.new_zeros(prior_count)
    best_scores.scatter_reduce_(0, prior_indices.flatten(), scores.flatten(), "amax")
    is_best = (scores == best_scores[prior_indices]) & (scores > 0)
    best_objects = torch.where(is_best, objects, BACKGROUND)
    matches = prior_indices.new_full((prior_count,), BACKGROUND)
    _scatter_max(matches, prior_indices.flatten(), best_objects.flatten())
    return matches


def _scatter_max(output: Tensor, index: Tensor, values: Tensor) -> None:
    """Scatter int64 `values` with a max reduction, in float32 because MPS lacks the int64 one."""
    output.copy_(output.float().scatter_reduce_(0, index, values.float(), "amax"))


def _match_bipartite(prior_indices: Tensor, ious: Tensor, prior_count: int) -> Tensor:
    """Assign one prior to each object, from its candidates in order of decreasing IoU.

    An object that loses a conflict moves to its next candidate (deferred acceptance). The result
    equals Caffe's sequential greedy matching.
    """
    objects = torch.arange(len(ious), device=ious.device)[:, None]
    ranks = torch.zeros_like(objects)
    for _ in range(ious.shape[1]):
        proposals = prior_indices.gather(1, ranks)
        matches = _resolve_conflicts(proposals, ious.gather(1, ranks), prior_count)
        ranks += matches[proposals] != objects
    return matches
