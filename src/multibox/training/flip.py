"""`--flip auto`: horizontal flips, for only those classes that a mirror does not change.

A flip turns a left arrow into a right arrow and keeps its label, so a model trained with flips
cannot separate the two. A run therefore starts without flips, which gain nothing until images
repeat. It then probes the model on mirrored images, and flips a class only if the model ranks
its mirrored objects above everything else. A class fails if its mirror image is another class or
unlabeled background, and also while the model cannot yet tell: omitting a flip costs far less
than a wrong one.
"""

from math import ceil

import cv2
import numpy as np
import torch
from torch import Tensor

from multibox.boxes.ops import Size
from multibox.training.data.batches import Batch, BatchLoader
from multibox.training.data.targets import Targets
from multibox.training.distributed import Distributed
from multibox.training.probe import ProbeSampler, ProbeScores, score_images
from multibox.training.step import TrainStep

_SCORE_QUANTILE = 0.75  # over the images of a class; ignores a few hard or mislabeled ones
_MIN_POSITIVE_SCORE = 0.2
# The flip probability falls from 0.5 to 0 over this range of negative / positive score. A mirrored
# pair has 1 or more. Below 0.5, a wrong flip still leaves the true orientation in the majority.
_SCORE_RATIO_RANGE = (0.75, 0.97)
# Training images before the first probe, per image of a probe. The interval then doubles.
_TRAINING_IMAGES_PER_PROBE_IMAGE = 20
_LAST_PROBE_PROGRESS = 0.8  # a later decision would barely affect the weights
_STATE_KEY = "flip_probabilities"
_FLIP_STREAM, _PROBE_STREAM = 100, 101  # random number streams, distinct from the loader's


class AutoFlip:
    """A batch transform that flips images as far as the last probe allows for their classes."""

    def __init__(
        self, loader: BatchLoader, train_step: TrainStep, distributed: Distributed
    ) -> None:
        self._loader, self._train_step, self._distributed = loader, train_step, distributed
        self._sampler = ProbeSampler(loader.dataset)
        image_count = _TRAINING_IMAGES_PER_PROBE_IMAGE * self._sampler.max_image_count
        self._first_probe_step = ceil(max(image_count, len(loader.dataset)) / loader.batch_size)

    @property
    def probabilities(self) -> Tensor | None:
        """The (C,) flip probability of each class, or `None` before the first probe."""
        return self._train_step.transform_state.get(_STATE_KEY)

    def __call__(self, batch: Batch, progress: float) -> Batch:
        loader, step = self._loader, self._train_step.step_count
        multiple, remainder = divmod(step, self._first_probe_step)
        if not remainder and multiple.bit_count() == 1 and progress < _LAST_PROBE_PROGRESS:
            self._probe_classes((batch.pixels.shape[2], batch.pixels.shape[1]))
        if self.probabilities is None:
            return batch
        draws = np.random.default_rng([loader.seed, _FLIP_STREAM, step]).random(loader.batch_size)
        draws = draws[loader.rank :: loader.world_size]
        return flip_batch(batch, self.probabilities, torch.from_numpy(draws))

    def _probe_classes(self, size: Size) -> None:
        train_step, probabilities = self._train_step, None
        with self._distributed.propagate_errors():
            if self._distributed.is_main:
                rng = np.random.default_rng(
                    [self._loader.seed, _PROBE_STREAM, train_step.step_count]
                )
                pixels, targets = self._sampler.render_images(size, rng)
                mirrored = mirror_images(pixels, targets, torch.ones(len(pixels), dtype=torch.bool))
                scores = score_images(train_step.create_predictor(), *mirrored)
                probabilities = compute_flip_probabilities(scores)
        probabilities = self._distributed.all_gather(probabilities)[0]
        train_step.transform_state[_STATE_KEY] = torch.tensor(probabilities)


def compute_flip_probabilities(scores: ProbeScores) -> np.ndarray:
    """Return each class's (C,) flip probability, from the `scores` on mirrored images."""
    present = scores.present
    # Each class's images form a group, so that frequent classes do not hide a rare look-alike.
    groups = [mask for mask in (*present.T, ~present.any(1)) if mask.any()]
    negative = np.max([np.quantile(scores.negative[g], _SCORE_QUANTILE, 0) for g in groups], 0)
    positive = np.array(
        [
            np.quantile(column[mask], _SCORE_QUANTILE) if mask.any() else 0.0
            for column, mask in zip(scores.positive.T, present.T, strict=True)
        ]
    )
    ratios = negative / positive.clip(min=_MIN_POSITIVE_SCORE)
    return np.interp(ratios, _SCORE_RATIO_RANGE, (0.5, 0)) * (positive >= _MIN_POSITIVE_SCORE)


def flip_batch(batch: Batch, probabilities: Tensor, draws: Tensor) -> Batch:
    """Mirror each image with the lowest of its classes' (C,) `probabilities`.

    `draws` are (N,) uniform random numbers from 0 to 1.
    """
    targets = batch.targets
    limits = torch.full_like(draws, 0.5)
    limits.scatter_reduce_(0, targets.pictures, probabilities[targets.labels].to(draws), "amin")
    pixels, targets = mirror_images(batch.pixels, targets, draws < limits)
    return batch._replace(pixels=pixels, targets=targets)


def mirror_images(pixels: Tensor, targets: Targets, mask: Tensor) -> tuple[Tensor, Targets]:
    """Mirror the images of (N, H, W, 3) `pixels` in the (N,) `mask`, in place, and their boxes."""
    width = pixels.shape[2]
    for index in mask.nonzero()[:, 0].tolist():
        cv2.flip(image := pixels[index].numpy(), 1, dst=image)

    def mirror_boxes(boxes: Tensor, image_indices: Tensor) -> Tensor:
        x0, y0, x1, y1 = boxes.unbind(1)
        mirrored = torch.stack([width - x1, y0, width - x0, y1], 1)
        return torch.where(mask[image_indices, None], mirrored, boxes)

    return pixels, targets._replace(
        boxes=mirror_boxes(targets.boxes, targets.pictures),
        crowd_boxes=mirror_boxes(targets.crowd_boxes, targets.crowd_pictures),
    )
