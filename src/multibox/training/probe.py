"""Probes: measurements of the model during training, on a few images of each class.

Shapes use N for images, P for priors, T for objects and C for classes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from multibox.boxes.ops import Size, box_iou
from multibox.training.data.dataset import DetectionDataset
from multibox.training.data.targets import Targets, concat_targets
from multibox.training.matching import POSITIVE_IOU, find_priors_in_crowds

# (N, H, W, 3) uint8 pixels -> corner boxes (N, P, 4) and scores (N, P, C), on the CPU
Predict = Callable[[Tensor], tuple[Tensor, Tensor]]

_BATCH_SIZE = 8
_MIN_IMAGES_PER_CLASS, _MIN_IMAGE_COUNT = 8, 48
_MAX_ATTEMPTS_PER_IMAGE = 10  # a random crop may not contain the requested class
_NEGATIVE_IOU = 0.2  # a box between this and `POSITIVE_IOU` is only poorly localized


class ProbeScores(NamedTuple):
    """(N, C) arrays with a value for each image and class."""

    present: np.ndarray  # whether the image has an object of the class
    positive: np.ndarray  # the highest score of the class on one of its objects
    negative: np.ndarray  # the highest score of the class anywhere else


class ProbeSampler:
    """Renders training images such that every class, and pure background, occurs equally often."""

    def __init__(self, dataset: DetectionDataset, image_limit: int | None = None) -> None:
        """With more classes than `image_limit`, the most frequent get no image of their own."""
        self._dataset = dataset
        self._membership = np.zeros((len(dataset), len(dataset.classes) + 1), bool)
        for row, sample in zip(self._membership, dataset.samples, strict=True):
            row[sample.labels[~sample.crowd] if len(sample.labels) else -1] = True
        counts = self._membership.sum(0)
        # Rare classes come first, because their images often include the frequent ones.
        self._groups = [int(group) for group in counts.argsort(stable=True) if counts[group]]
        self._group_size = max(_MIN_IMAGES_PER_CLASS, _MIN_IMAGE_COUNT // max(len(self._groups), 1))
        if image_limit and image_limit < self.max_image_count:
            self._groups = self._groups[:image_limit]
            self._group_size = image_limit // len(self._groups)

    @property
    def max_image_count(self) -> int:
        return self._group_size * len(self._groups)

    def render_images(self, size: Size, rng: np.random.Generator) -> tuple[Tensor, Targets]:
        """Return (N, H, W, 3) pixels of `size`, and their targets."""
        dataset, background = self._dataset, len(self._dataset.classes)
        counts = np.zeros(background + 1, int)
        indices, canvases, boxes, labels = [], [], [], []
        for group in self._groups:
            candidates = rng.permutation(np.flatnonzero(self._membership[:, group]))
            for index in np.resize(candidates, _MAX_ATTEMPTS_PER_IMAGE * self._group_size):
                if counts[group] >= self._group_size:
                    break
                canvas = np.empty((size[1], size[0], 3), np.uint8)
                sample = dataset.draw(canvas, int(index), rng)
                if group == background or group in sample.labels:
                    counts[[group, *sample.labels[sample.labels >= 0]]] += 1
                    indices.append(index)
                    canvases.append(canvas)
                    boxes.append(torch.from_numpy(sample.boxes))
                    labels.append(torch.from_numpy(sample.labels))
        targets = concat_targets(boxes, labels)
        if dataset.class_masks is not None:
            targets = targets._replace(labelled=torch.from_numpy(dataset.class_masks[indices]))
        return torch.from_numpy(np.stack(canvases)), targets


def score_images(predict: Predict, pixels: Tensor, targets: Targets) -> ProbeScores:
    """Run `predict` on `pixels`, and compare its scores on and off the objects of `targets`."""
    outputs = (pair for batch in pixels.split(_BATCH_SIZE) for pair in zip(*predict(batch)))  # noqa: B905
    rows = [_score_image(*pair, targets, index) for index, pair in enumerate(outputs)]
    return ProbeScores(*(torch.stack(column).numpy() for column in zip(*rows, strict=True)))


def _score_image(
    boxes: Tensor, scores: Tensor, targets: Targets, index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return row `index` of `ProbeScores`, from that image's (P, 4) `boxes` and (P, C) `scores`."""
    objects = targets.pictures == index
    classes = F.one_hot(targets.labels[objects], scores.shape[1]).float()  # (T, C)
    ious = box_iou(boxes[:, None], targets.boxes[objects])  # (P, T)
    is_positive = (ious >= POSITIVE_IOU).float() @ classes > 0
    is_negative = (ious >= _NEGATIVE_IOU).float() @ classes == 0
    crowds = targets.crowd_boxes[targets.crowd_pictures == index]
    in_image = targets._replace(crowd_boxes=crowds, crowd_pictures=torch.zeros(len(crowds)).long())
    is_negative &= ~find_priors_in_crowds(boxes[None], in_image)[0, :, None]
    if targets.labelled is not None:  # only objects of other classes refute an unannotated class
        is_negative &= targets.labelled[index] | is_positive.any(1, keepdim=True)
    return classes.any(0), (scores * is_positive).amax(0), (scores * is_negative).amax(0)
