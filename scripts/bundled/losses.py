"""The two supervised losses on padded batches, and the two distillation losses."""

from collections.abc import Sequence

import torch
from augmentation import VOC_CLASS_COUNT, Batch
from shards import MAX_BOXES, Source
from torch import Tensor
from torch.nn import functional as F

from multibox.boxes.ops import generalized_box_iou
from multibox.models.box_coder import cxcywh_to_xyxy, decode_boxes
from multibox.models.heads import Predictions
from multibox.models.network import compute_class_margins
from multibox.training.data.targets import Targets
from multibox.training.loss import GIOU_WEIGHT, compute_loss
from multibox.training.recipes import Recipe

RECIPE = Recipe(task_alignment=0.5, softmax_weight=0.25)
MIN_TEACHER_SCORE = 0.15  # for a prior to learn the teacher's box and class ranking
# For the backbone, then the neck at strides 8, 16 and 32. The neck's few channels must also
# separate 80 classes, so most of the weight is on the backbone.
FEATURE_WEIGHTS = (1.0, 0.2, 0.4, 0.4)


@torch.compile(dynamic=False)
def compute_supervised_loss(predictions: Predictions, priors: Tensor, batch: Batch) -> Tensor:
    """The `fast` recipe's loss. Shapes are static, since a zero-area box matches no prior."""
    boxes, labels = batch.boxes.flatten(0, 1), batch.labels.flatten()
    image_indices = torch.arange(len(labels), device=labels.device) // MAX_BOXES
    class_indices = torch.arange(predictions.logits.shape[-1] - 1, device=labels.device)
    is_annotated = (batch.sources[:, None] != Source.VOC.value) | (class_indices < VOC_CLASS_COUNT)
    targets = Targets(boxes, labels, image_indices, boxes[:0], labels[:0], is_annotated)
    return compute_loss([predictions], priors, targets, RECIPE).total


@torch.compile(dynamic=False)
def compute_background_loss(predictions: Predictions, batch: Batch) -> Tensor:
    """Penalize the highest score in each object-free image, which focal loss barely weights."""
    is_background = batch.sources == Source.BACKGROUND.value
    losses = F.softplus(compute_class_margins(predictions.logits).amax((1, 2)))
    return (losses * is_background).sum() / is_background.sum().clamp(min=1)


@torch.compile(dynamic=False)
def compute_distillation_loss(
    student: Predictions, teacher: Predictions, priors: Tensor, batch: Batch
) -> Tensor:
    """Quality focal loss on the teacher's scores; GIoU and KL divergence where it is confident."""
    logits, teacher_logits = (
        compute_class_margins(student.logits),
        compute_class_margins(teacher.logits),
    )
    # The teacher has false positives too.
    scores = teacher_logits.sigmoid() * (batch.sources != Source.BACKGROUND.value)[:, None, None]
    entropy = F.binary_cross_entropy_with_logits(logits, scores, reduction="none")
    focal = (entropy * (logits.sigmoid() - scores).square()).sum()

    best_scores = scores.amax(-1)
    weights = best_scores * (best_scores > MIN_TEACHER_SCORE)  # (N, P)
    log_targets = teacher_logits.log_softmax(-1)
    divergence = (log_targets.exp() * (log_targets - logits.log_softmax(-1))).sum(-1)
    boxes, teacher_boxes = (
        cxcywh_to_xyxy(decode_boxes(p.offsets, priors)) for p in (student, teacher)
    )
    box_loss = GIOU_WEIGHT * (1 - generalized_box_iou(boxes, teacher_boxes))
    total = 3 * focal + ((RECIPE.softmax_weight * divergence + box_loss) * weights).sum()
    return total / weights.sum().clamp(min=len(weights))


@torch.compile(dynamic=False)
def compute_feature_loss(projections: Sequence[Tensor], features: Tensor) -> Tensor:
    """The weighted cosine distances to DINOv2's centered features. All are (N, H, W, C)."""
    features = features.float()
    features = F.normalize(features - features.mean((0, 1, 2)), dim=-1)
    return sum(
        weight * (1 - (F.normalize(projection.float(), dim=-1) * features).sum(-1).mean())
        for weight, projection in zip(FEATURE_WEIGHTS, projections, strict=True)
    )
