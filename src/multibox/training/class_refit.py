"""A refit of the class layers after training, against false positives in unrelated scenes.

A dataset's features span only part of the head's input space. Training leaves the class weights
arbitrary in the other directions, so unfamiliar images get high scores: a blood cell model finds
cells in half of all photographs. The class layers are linear, so least squares gives the change
that lowers the scores on synthetic scenes and preserves those on the training objects. Some of
these objects are pasted into synthetic scenes, so that the change does not depend on the scene.

Shapes use N for images, R for feature map cells, D for features and C for classes.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import batched
from math import inf, log

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional as F

from multibox.models.heads import Head
from multibox.models.network import Network
from multibox.training.acceleration import fold_frozen_batch_norms
from multibox.training.budget import Budget
from multibox.training.data.batches import BatchLoader, compute_image_weights, sample_weighted_epoch
from multibox.training.data.dataset import DetectionDataset
from multibox.training.data.synthetic_scenes import render_synthetic_scene
from multibox.training.step import TrainStep, normalize_rows

# Images of each kind, synthetic and training, as a fraction of the images that a run trained on.
_IMAGE_FRACTION = 0.02
_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT = 16, 160
_TIME_FRACTION, _MAX_SECONDS = 0.025, 15.0  # reserved in a timed run
_BATCH_SIZE = 8
_STATE_KEY = "class_refit"
_RANDOM_STREAM = 110  # distinct from the loader's
# Objects occur on the levels that other distances would use, and several images share a canvas.
_OUTER_ZOOM_PROBABILITY, _MOSAIC_PROBABILITY = 0.5, 0.5

_BACKGROUND_SCORE = 0.1  # the limit for negatives; higher scores in training images are preserved
_MAX_NEGATIVE_MARGIN = log(_BACKGROUND_SCORE / (1 - _BACKGROUND_SCORE))
_BACKGROUND_CELL_STEP = 37  # subsamples the cells below that score; a prime, so columns vary
# A class with fewer cells above this score is unchanged, because its objects are underdetermined.
_MIN_OBJECT_CELLS, _MIN_OBJECT_SCORE = 20, 0.2
# Weights of a negative cell's squared error, tried in order. An object's cell has its score.
_NEGATIVE_WEIGHTS = (0.4, 0.1, 0.025, 0.006, 0.0015)
_MAX_RMS_CHANGE = 0.2  # of the objects' margins, in logits
_OTHER_CLASS_WEIGHT = 0.05  # of other classes' cells, which stand in for unseen objects
_RELATIVE_RIDGE, _MIN_RIDGE = 1e-3, 0.05
_MAX_NEWTON_STEPS = 12
_STEP_SIZES = 0.5 ** torch.arange(8)

# (H, W, 3) uint8 pixels, and the (H, W) mask of the region whose cells are collected
MaskedImage = tuple[np.ndarray, np.ndarray]


class ClassRefit:
    """A finalizer that refits the network of a run, if the run is long enough to afford it."""

    def __init__(self, loader: BatchLoader, train_step: TrainStep, budget: Budget) -> None:
        self._loader, self._train_step, self._budget = loader, train_step, budget
        self._reserved_seconds = 0.0
        head = train_step.network.head
        is_frozen = not any(weight.requires_grad for weight in head.parameters())
        self._is_enabled = has_linear_class_layers(train_step.network) and not is_frozen
        if budget.seconds and self._is_enabled:
            self._reserved_seconds = min(_TIME_FRACTION * budget.seconds, _MAX_SECONDS)
        budget.finalization_seconds += self._reserved_seconds

    def __call__(self) -> None:
        loader, train_step = self._loader, self._train_step
        self._budget.finalization_seconds -= self._reserved_seconds
        count = int(_IMAGE_FRACTION * train_step.step_count * loader.batch_size)
        is_done = _STATE_KEY in train_step.transform_state  # resumed after a failure to save
        if count >= _MIN_IMAGE_COUNT and self._is_enabled and not is_done:
            rng = np.random.default_rng([loader.seed, _RANDOM_STREAM])  # the same on every rank
            network, count = train_step.output_network, min(count, _MAX_IMAGE_COUNT)
            has_expired = self._budget.has_validation_expired  # the validation can be truncated
            with train_step.autocast():
                refit_class_layers(network, loader.dataset, count, rng, has_expired)
            train_step.transform_state[_STATE_KEY] = torch.tensor(True)


def has_linear_class_layers(network: Network) -> bool:
    """Return whether each score is a sigmoid of one cell's features, as in nano and small."""
    head = network.head
    return (
        network.card.activation == "sigmoid"
        and type(head) is Head
        and not head.spare_logits
        and all(
            isinstance(layer, nn.Conv2d)
            and layer.kernel_size == (1, 1)
            and layer.out_channels == head.logits_per_prior
            for layer in head.classes
        )
    )


@torch.no_grad()
def refit_class_layers(
    network: Network,
    dataset: DetectionDataset,
    image_count: int,
    rng: Generator,
    has_expired: Callable[[], bool],
) -> None:
    """Refit `network` in place, on `image_count` synthetic and as many training images.

    Once `has_expired()`, the remaining classes and levels are left unchanged.
    """
    assert isinstance(network.head, Head)
    layers = network.head.get_class_layers()
    weights = list(map(_get_margin_weights, layers))
    scenes = [render_synthetic_scene(dataset.size, rng) for _ in range(image_count)]
    full_mask = np.ones(dataset.size[::-1], bool)
    extractor = deepcopy(network).eval().requires_grad_(False)
    fold_frozen_batch_norms(extractor, torch.float32)
    negatives = _collect_features(extractor, weights, ((scene, full_mask) for scene in scenes))
    if has_expired():
        return
    positives = _collect_features(extractor, weights, _render_objects(dataset, scenes, rng))
    scores = [(f @ w.T).sigmoid() for f, w in zip(positives, weights, strict=True)]  # (R, C)
    cell_counts = (torch.cat(scores) > _MIN_OBJECT_SCORE).sum(0)
    labels = (cell_counts >= _MIN_OBJECT_CELLS).nonzero()[:, 0]
    if not len(labels):
        return
    for level, layer in enumerate(layers):
        assert layer.bias is not None
        changes = _solve_level(weights[level][labels], positives[level], negatives[level])
        for label, change in zip(labels, changes, strict=True):
            if has_expired():
                return
            layer.weight[1 + label, :, 0, 0] += change[:-1].to(layer.weight)
            layer.bias[1 + label] += change[-1].to(layer.bias)


def _solve_level(weights: Tensor, positives: Tensor, negatives: Tensor) -> Iterator[Tensor]:
    """Yield the change of each row of the (C, D) `weights`, from both kinds of features."""
    cell_weights = F.threshold((positives @ weights.T).sigmoid(), _BACKGROUND_SCORE, 0)  # (R, C)
    shared_gram = _compute_gram(positives, _OTHER_CLASS_WEIGHT * cell_weights.amax(1))
    # The low scores in training images are limited too, or the change could raise them.
    features = torch.cat([positives, negatives])
    excesses = weights @ features.T - _MAX_NEGATIVE_MARGIN
    excesses[:, : len(positives)].masked_fill_(cell_weights.T > 0, -inf)
    for excess, row_weights in zip(excesses, cell_weights.T, strict=True):
        class_gram = _compute_gram(positives, row_weights)
        # Objects that resemble the synthetic shapes would fall with them, so this is bounded.
        for negative_weight in _NEGATIVE_WEIGHTS:
            change = solve_weight_change(
                features, excess, class_gram + shared_gram, negative_weight
            )
            if change @ class_gram @ change <= _MAX_RMS_CHANGE**2 * row_weights.sum():
                break
        else:
            change = torch.zeros_like(change)
        yield change


def solve_weight_change(
    features: Tensor, excess: Tensor, gram: Tensor, negative_weight: float
) -> Tensor:
    """Return the (D,) weight change that removes the (R,) `excess` margins of (R, D) `features`.

    It minimizes `change @ gram @ change`, the squared change of the objects' margins, plus a
    squared hinge loss on the excess, by the finite Newton method (Keerthi and DeCoste, 2005).
    """
    ridge = _RELATIVE_RIDGE * gram.diagonal().mean() + _MIN_RIDGE
    gram = (gram + ridge * torch.eye(len(gram))) / negative_weight
    change, active = features.new_zeros(len(gram)), excess > 0
    for _ in range(_MAX_NEWTON_STEPS if active.any() else 0):
        rows = features[active]
        optimum = torch.linalg.solve(gram + rows.T @ rows, -rows.T @ excess[active])
        candidates = change + _STEP_SIZES[:, None] * (optimum - change)
        errors = (excess + candidates @ features.T).relu()
        best = (errors.square().sum(1) + (candidates @ gram * candidates).sum(1)).argmin()
        change, previous, active = candidates[best], active, errors[best] > 0
        if best == 0 and active.equal(previous):
            break
    return change


def _render_objects(
    dataset: DetectionDataset, scenes: list[np.ndarray], rng: Generator
) -> Iterator[MaskedImage]:
    """Yield a class-balanced training image per scene. Every second has it as its background."""
    augmentation = dataset.augmentation.with_outer_zoom(_OUTER_ZOOM_PROBABILITY)
    dataset = replace(dataset, augmentation=augmentation)
    image_weights = compute_image_weights(dataset.samples, len(dataset.classes), power=1)
    pool = sample_weighted_epoch(image_weights, rng)
    for index, scene in enumerate(scenes):
        canvas, mask = np.empty_like(scene), np.zeros(scene.shape[:2], bool)
        sample = dataset.draw(canvas, int(pool[index % len(pool)]), rng, _MOSAIC_PROBABILITY, pool)
        for x0, y0, x1, y1 in sample.boxes.round().astype(int):
            mask[y0:y1, x0:x1] = True
        if index % 2:
            yield np.where(mask[..., None], canvas, scene), mask
        else:
            yield canvas, np.ones_like(mask)


def _collect_features(
    network: Network, weights: list[Tensor], images: Iterable[MaskedImage]
) -> list[Tensor]:
    """Return each level's (R, D) features of the masked cells, with few of the background."""
    rows: list[list[Tensor]] = [[] for _ in weights]
    for batch in batched(images, _BATCH_SIZE, strict=False):
        pixels, masks = (torch.from_numpy(np.stack(column)) for column in zip(*batch, strict=True))
        maps = network.neck(
            network.backbone(normalize_rows(network, pixels.to(network.mean.device)))
        )
        for level_rows, feature_map, weight in zip(rows, maps, weights, strict=True):
            cell_masks = F.adaptive_max_pool2d(masks.float(), feature_map.shape[2:]).bool()
            features = feature_map.permute(0, 2, 3, 1).cpu()[cell_masks]
            features = F.pad(features.double(), (0, 1), value=1)  # the last multiplies the bias
            scores = (features @ weight.T).amax(1).sigmoid()
            keep_mask = scores > _BACKGROUND_SCORE
            keep_mask[::_BACKGROUND_CELL_STEP] = True
            level_rows.append(features[keep_mask])
    return [torch.cat(level_rows) for level_rows in rows]


def _get_margin_weights(layer: nn.Conv2d) -> Tensor:
    """Return the (C, D) weights and biases of the margins, in float64, which autocast preserves."""
    assert layer.bias is not None
    weights = torch.cat([layer.weight.flatten(1), layer.bias[:, None]], 1).cpu().double()
    return weights[1:] - weights[:1]


def _compute_gram(features: Tensor, row_weights: Tensor) -> Tensor:
    """Return the (D, D) weighted sum of the outer products of the (R, D) `features`."""
    keep_mask = row_weights > 0
    return (features[keep_mask].T * row_weights[keep_mask]) @ features[keep_mask]
