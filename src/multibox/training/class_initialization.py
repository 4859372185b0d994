"""Closed-form initialization of new classes, from a trained detector's features on their objects.

Gradient descent is slow to find a class's weights, because ReLU features are strongly correlated,
and a short run has few steps. Linear discriminant analysis finds them from one forward pass.

Shapes use N for images, P for priors, C for classes, and for one level, M for cells in all images,
A for priors per cell and D for feature channels.
"""

from collections.abc import Sequence
from math import log

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.models.box_coder import cxcywh_to_xyxy
from multibox.models.heads import find_heads, view_per_prior
from multibox.models.initialization import PRIOR_PROBABILITY
from multibox.models.network import Network
from multibox.training.data.batches import BatchLoader, scale_size
from multibox.training.data.targets import Targets
from multibox.training.matching import BACKGROUND, match_by_prediction
from multibox.training.probe import ProbeSampler
from multibox.training.step import TrainStep

_BATCH_SIZE = 8
_RANDOM_STREAM = 102  # distinct from those of the loader and the flip
_COVARIANCE_SHRINKAGE = 0.1  # added to the diagonal, as a fraction of the mean variance
_PSEUDO_COUNT = 5  # a class with this many positives on a level gets half of `_MARGIN_DEVIATION`
_MARGIN_DEVIATION = 1.0  # standard deviation of a class's initial logit over all cells


@torch.no_grad()
def initialize_new_classes(
    train_step: TrainStep, loader: BatchLoader, labels: Sequence[int]
) -> None:
    """Fit the class layers' rows for `labels` to `Recipe.class_init_images` training images."""
    network, recipe = train_step.network, train_step.recipe
    if not (labels and recipe.class_init_images):
        return
    rng = np.random.default_rng([loader.seed, _RANDOM_STREAM])
    size = scale_size(loader.dataset.size, recipe.get_input_scale(0))
    sampler = ProbeSampler(loader.dataset, recipe.class_init_images)
    pixels, targets = sampler.render_images(size, rng)
    if not len(targets.boxes):
        return
    priors, head = train_step.get_priors(size), find_heads(network.head)[-1]
    with train_step.autocast():
        features, boxes = _extract_features(network, pixels, priors)
    weights = _weigh_positives(priors, boxes, targets.to(priors.device), len(network.card.classes))

    rows, offset = [1 + label for label in labels], 0
    for layer, level_features in zip(head.get_class_layers(), features, strict=True):
        kernel, bias = view_per_prior(layer, head.logits_per_prior)  # (A, 1 + C, ...)
        prior_count = level_features.shape[1] * len(bias)
        cells = level_features.flatten(0, 1).float()
        level_weights = weights[:, offset : offset + prior_count, [*labels]].reshape(len(cells), -1)
        directions, offsets = fit_discriminants(cells, level_weights)
        offset += prior_count
        # A score depends on the margin over the background logit, which is row 0.
        kernel[:, rows] = kernel[:, :1].clone()
        center_y, center_x = (side // 2 for side in layer.kernel_size)
        kernel[..., center_y, center_x][:, rows] += directions.unflatten(0, (len(bias), -1))
        bias[:, rows] = bias[:, :1] + offsets.view(len(bias), -1) + log(PRIOR_PROBABILITY)


def fit_discriminants(features: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return (K, D) coefficients and (K,) offsets that separate K groups from all other cells.

    `features` are (M, D), and `weights` (M, K) the membership of each cell in each group. Each
    output has a mean of zero over the cells, and is constant for an empty group.
    """
    mean = features.mean(0)
    centered = features - mean
    covariance = centered.T @ centered / len(features)
    variances = covariance.diagonal()
    variances += _COVARIANCE_SHRINKAGE * variances.mean() + torch.finfo(features.dtype).eps
    differences = weights.T @ centered  # (K, D) from the overall mean toward each group's
    directions = torch.linalg.solve(covariance, differences.T).T
    deviations = (directions * differences).sum(1).sqrt()
    counts = weights.sum(0)
    scales = _MARGIN_DEVIATION * counts / (counts + _PSEUDO_COUNT)
    directions *= torch.where(deviations > 0, scales / deviations, 0)[:, None]
    return directions, -directions @ mean


def _extract_features(
    network: Network, pixels: Tensor, priors: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Return each class layer's (N, cells, D) input, and the (N, P, 4) predicted boxes."""
    layers = find_heads(network.head)[-1].get_class_layers()
    inputs: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def record_input(layer: nn.Module, arguments: tuple[Tensor]) -> None:
        inputs[layer].append(arguments[0].permute(0, 2, 3, 1).flatten(1, 2))

    hooks = [layer.register_forward_pre_hook(record_input) for layer in layers]
    # Batch norm stays in training mode, so that the features are those of the first steps.
    batches = pixels.to(priors.device).tensor_split(max(1, len(pixels) // _BATCH_SIZE))
    boxes = [network.decode(network(network.normalise(batch)), priors)[0] for batch in batches]
    for hook in hooks:
        hook.remove()
    return [torch.cat(inputs[layer]) for layer in layers], torch.cat(boxes)


def _weigh_positives(priors: Tensor, boxes: Tensor, targets: Targets, class_count: int) -> Tensor:
    """Return the (N, P, C) weight of each prior as a positive, from the quality of its box."""
    corners = cxcywh_to_xyxy(priors).expand_as(boxes)
    margins = boxes.new_zeros(()).expand(*boxes.shape[:2], class_count)
    matches, alignment = match_by_prediction(corners, boxes, margins, targets)
    weights = alignment.sqrt() * (matches != BACKGROUND)
    return F.one_hot(targets.labels, class_count).float()[matches].mul_(weights[..., None])
