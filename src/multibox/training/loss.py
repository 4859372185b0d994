"""Detection losses: SSD's MultiBox loss for softmax scores, and an IoU-aware loss for sigmoid.

Shapes use N for images, P for priors and C for classes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.boxes.ops import box_iou, generalized_box_iou
from multibox.models.box_coder import cxcywh_to_xyxy, decode_boxes, encode_boxes, xyxy_to_cxcywh
from multibox.models.heads import Predictions
from multibox.models.network import (
    MIN_OBJECTNESS,
    compute_class_margins,
    compute_probabilities,
    unwrap_network,
)
from multibox.training.data.targets import Targets
from multibox.training.matching import (
    BACKGROUND,
    find_priors_in_crowds,
    match_by_iou,
    match_by_prediction,
)
from multibox.training.recipes import Recipe

NEGATIVES_PER_POSITIVE = 3
# The positive count assumed for a background image, which would otherwise mine no negatives.
EMPTY_IMAGE_POSITIVES = 4
GIOU_WEIGHT = 2.0


class Loss(NamedTuple):
    """The terms of a detection loss, as scalar tensors."""

    classes: Tensor  # Classification loss.
    boxes: Tensor  # Box regression loss.

    @property
    def total(self) -> Tensor:
        """The sum of both terms."""
        return self.classes + self.boxes


def detection_loss(
    network: nn.Module,
    stages: Sequence[Predictions],
    targets: Targets,
    recipe: Recipe | None = None,
) -> Loss:
    """Compute the loss for the network's score activation, summed over its output stages.

    Softmax scores use SSD's MultiBox loss. Sigmoid scores use quality focal loss and GIoU loss.

    Args:
        network: A network from `build`.
        stages: Its output for a batch.
        targets: The batch's ground truth from `collate`, on any device.
        recipe: The source of `task_alignment`, `softmax_weight` and `absent_weight`, for sigmoid
            scores. The default, `Recipe()`, disables the first two; the `fast` recipe sets both
            to 0.5 for nano and small.
    """
    inner = unwrap_network(network)
    recipe = replace(recipe or Recipe(), activation=inner.card.activation)
    return compute_loss(stages, inner.priors, targets.to(inner.priors.device), recipe)


def compute_loss(
    stages: Sequence[Predictions], priors: Tensor, targets: Targets, recipe: Recipe
) -> Loss:
    """Sum the loss over `stages`. `priors` are those of the first stage: (P, 4) cx, cy, w, h."""
    is_softmax = recipe.activation == "softmax"
    stage_loss = multibox_loss if is_softmax else partial(quality_loss, recipe=recipe)
    batch_size = len(stages[0].offsets)
    valid_mask = torch.ones(batch_size, len(priors), dtype=torch.bool, device=priors.device)
    if len(targets.crowd_boxes):
        valid_mask = ~find_priors_in_crowds(_expand_priors(priors, batch_size), targets)
    *refinement_stages, final_stage = stages
    losses = []
    for stage in refinement_stages:  # each refines the priors, and filters out easy negatives
        losses.append(stage_loss(stage, priors, _make_class_agnostic(targets), valid_mask))
        priors = decode_boxes(stage.offsets.detach(), priors)
        objectness = compute_probabilities(stage.logits.detach(), recipe.activation)[..., 0]
        valid_mask = valid_mask & (objectness >= MIN_OBJECTNESS)
    losses.append(stage_loss(final_stage, priors, targets, valid_mask))
    return Loss(*(torch.stack(terms).sum() for terms in zip(*losses, strict=True)))


def multibox_loss(
    predictions: Predictions, priors: Tensor, targets: Targets, valid_mask: Tensor
) -> Loss:
    """Compute cross-entropy with hard negative mining, and smooth L1 loss (Liu et al., 2016).

    `valid_mask` (N, P) selects the priors that may be negatives.
    """
    matches = match_by_iou(_expand_priors(priors, len(valid_mask)), targets)
    positive = matches != BACKGROUND
    boxes, labels = _gather_targets(targets, matches)
    log_scores = predictions.logits.float().log_softmax(-1)
    entropy = -log_scores.gather(2, ((labels + 1) * positive)[..., None])[..., 0]
    if targets.labelled is not None:  # a negative may be background or an unannotated class
        excluded = F.pad(targets.labelled, (1, 0))[:, None]
        entropy = entropy.where(positive, -log_scores.masked_fill(excluded, -inf).logsumexp(-1))

    counts = positive.sum(1, keepdim=True)
    counts = torch.where(counts > 0, counts, EMPTY_IMAGE_POSITIVES)
    candidates = valid_mask & ~positive
    mined = _mine_hard_negatives(entropy.detach(), candidates, NEGATIVES_PER_POSITIVE * counts)

    offsets = torch.where(positive[..., None], encode_boxes(xyxy_to_cxcywh(boxes), priors), 0.0)
    error = F.smooth_l1_loss(predictions.offsets.float(), offsets, reduction="none").sum(-1)
    total = counts.sum()
    return Loss((entropy * (positive | mined)).sum() / total, (error * positive).sum() / total)


def quality_loss(
    predictions: Predictions, priors: Tensor, targets: Targets, valid_mask: Tensor, recipe: Recipe
) -> Loss:
    """Compute quality focal loss (Li et al., 2020), whose score target is the IoU, and GIoU loss.

    Positives are weighted by their alignment metric to the power `recipe.task_alignment` (Feng et
    al., 2021), so that an object's best box also gets its best score. The focal loss barely
    penalizes a wrong class with a low score; the `recipe.softmax_weight` term does.
    """
    batch_size = len(valid_mask)
    predicted = cxcywh_to_xyxy(decode_boxes(predictions.offsets, priors))
    margins = compute_class_margins(predictions.logits)  # (N, P, C)
    matches, alignment = match_by_prediction(
        _expand_priors(priors, batch_size), predicted.detach(), margins.detach(), targets
    )
    positive = matches != BACKGROUND
    boxes, labels = _gather_targets(targets, matches)
    weights = alignment**recipe.task_alignment * positive  # (N, P)
    quality = box_iou(predicted.detach(), boxes) * weights

    score_targets = torch.zeros_like(margins).scatter_(2, labels[..., None], quality[..., None])
    entropy = F.binary_cross_entropy_with_logits(margins, score_targets, reduction="none")
    focal = entropy * (margins.sigmoid() - score_targets).square()
    if recipe.absent_weight != 1:
        is_present = score_targets.amax(1, keepdim=True) > 0  # (N, 1, C)
        focal = focal * torch.where(is_present, 1.0, recipe.absent_weight)
    if targets.labelled is not None:  # a negative is no evidence against an unannotated class
        focal = focal * (targets.labelled[:, None] | positive[..., None])
    class_loss = (focal.sum(-1) * (valid_mask | positive)).sum()
    class_loss = class_loss / quality.sum().clamp(min=batch_size)
    total = weights.sum().clamp(min=1)
    if recipe.softmax_weight:
        softmax_loss = margins.logsumexp(-1) - margins.gather(2, labels[..., None])[..., 0]
        class_loss = class_loss + recipe.softmax_weight * (softmax_loss * weights).sum() / total
    gious = generalized_box_iou(predicted, boxes)
    if targets.outer_zoom_mask is not None and recipe.outer_zoom_iou < 1:
        is_outer = F.pad(targets.outer_zoom_mask, (0, 1))[matches]
        gious = torch.where(is_outer, gious.clamp(max=recipe.outer_zoom_iou), gious)
    return Loss(class_loss, GIOU_WEIGHT * ((1 - gious) * weights).sum() / total)


def _make_class_agnostic(targets: Targets) -> Targets:
    labeled = None if targets.labelled is None else targets.labelled.all(1, keepdim=True)
    return targets._replace(labels=torch.zeros_like(targets.labels), labelled=labeled)


def _expand_priors(priors: Tensor, batch_size: int) -> Tensor:
    """Convert cx, cy, w, h priors to (N, P, 4) corner boxes."""
    return cxcywh_to_xyxy(priors).expand(batch_size, -1, -1)


def _gather_targets(targets: Targets, matches: Tensor) -> tuple[Tensor, Tensor]:
    """Return each prior's box (N, P, 4) and label (N, P). `BACKGROUND` indexes zero padding."""
    return F.pad(targets.boxes, (0, 0, 0, 1))[matches], F.pad(targets.labels, (0, 1))[matches]


def _mine_hard_negatives(losses: Tensor, candidates: Tensor, counts: Tensor) -> Tensor:
    """Return an (N, P) mask of each image's `counts` (N, 1) candidates with the highest loss."""
    order = losses.masked_fill(~candidates, -1).argsort(1, descending=True)
    is_top = torch.arange(losses.shape[1], device=losses.device) < counts
    return torch.zeros_like(candidates).scatter_(1, order, is_top) & candidates
