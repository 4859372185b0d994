"""The trainer's batch loader, with class-balanced sampling and mixup.

A batch depends only on the seed and its `BatchSpec`. The images are therefore the same after a
resume, and for any number of workers or ranks.
"""

import signal
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from multibox.boxes.ops import Size
from multibox.data.dataset import Sample
from multibox.images.transforms import SIZE_DIVISOR
from multibox.training.data.dataset import DetectionDataset, RenderedSample
from multibox.training.data.targets import CROWD, Targets, concat_targets
from multibox.training.deadline import SharedDeadline
from multibox.utils.errors import MultiboxError
from multibox.utils.parallel import map_ordered

_SHUFFLE_STREAM, _AUGMENTATION_STREAM = range(2)  # independent random number streams
_MIN_SCALED_SIDE = 128
_MAX_REPEAT_FACTOR = 5  # limits overfitting to the images of rare classes


class BatchSpec(NamedTuple):
    step: int
    mosaic: float  # probability that an image is a mosaic of four
    mixup: float = 0.0  # probability that it is blended with the next image in the batch
    scale: float = 1.0  # of the canvas's sides


class Batch(NamedTuple):
    pixels: Tensor  # (N, H, W, 3) RGB uint8
    color_params: Tensor  # (N, 4) for the color distortion, which runs on the device
    targets: Targets
    sample_indices: Tensor  # of all images in the batch, including those in mosaics


@dataclass(eq=False)
class BatchLoader(Dataset[Batch | MultiboxError]):
    dataset: DetectionDataset
    seed: int
    batch_size: int  # summed over all ranks
    rank: int = 0
    world_size: int = 1
    workers: int = 0
    pin_memory: bool = False
    image_weights: np.ndarray | None = None  # expected occurrences per epoch; default: one each
    threads: int = 1  # for rendering the images of one batch

    def __post_init__(self) -> None:
        self._get_epoch_order = lru_cache(maxsize=2)(self._shuffle_epoch)
        self.deadline = SharedDeadline()  # after it, a batch is replaced by a `StepTimeoutError`

    def get_epoch(self, step: int) -> float:
        """Return the fractional number of epochs in `step` steps."""
        return step * self.batch_size / len(self.dataset)

    def iter_batches(self, specs: Iterable[BatchSpec]) -> Generator[Batch | MultiboxError]:
        """Yield the batch for each spec. Close the generator to stop the workers."""
        yield from DataLoader(
            self,
            batch_size=None,
            sampler=specs,
            num_workers=self.workers,
            pin_memory=self.pin_memory,
            worker_init_fn=_ignore_signals,
            multiprocessing_context="fork" if self.workers else None,  # shares the image cache
            generator=torch.Generator(),  # leaves the run's global random state unchanged
        )

    def __getitem__(self, spec: BatchSpec) -> Batch | MultiboxError:
        try:
            return self._make_batch(spec)
        except MultiboxError as error:  # if a worker raised it, the message would be a traceback
            return error

    def _make_batch(self, spec: BatchSpec) -> Batch:
        # Batches span epoch boundaries, so every batch is full even for a small dataset.
        start = spec.step * self.batch_size
        positions = range(start + self.rank, start + self.batch_size, self.world_size)
        width, height = scale_size(self.dataset.size, spec.scale)
        pixels = np.empty((len(positions), height, width, 3), np.uint8)
        render, jobs = partial(self._render_sample, spec), zip(pixels, positions, strict=True)
        # Threads speed up decoding, but their overhead exceeds the gain for cached images.
        use_threads = self.threads > 1 and not self.dataset.images.is_warm()
        results = map_ordered(render, jobs, self.threads) if use_threads else map(render, jobs)
        samples, mixup_flags = zip(*results, strict=True)
        boxes = [torch.from_numpy(sample.boxes) for sample in samples]
        labels = [torch.from_numpy(sample.labels) for sample in samples]
        outer_zoom_masks = [torch.from_numpy(sample.outer_zoom_mask) for sample in samples]
        mixup_mask, labeled_classes = np.array(mixup_flags[:-1], bool), None
        if self.dataset.class_masks is not None:
            masks = self.dataset.class_masks[[sample.sample_indices[0] for sample in samples]]
            mixup_mask &= (masks[:-1] == masks[1:]).all(1)
            labeled_classes = torch.from_numpy(masks)
        for row in np.flatnonzero(mixup_mask):  # mixup (Zhang et al., 2019)
            cv2.addWeighted(pixels[row], 0.5, pixels[row + 1], 0.5, 0, dst=pixels[row])
            for values in (boxes, labels, outer_zoom_masks):
                values[row] = torch.cat(values[row : row + 2])
        outer_zoom_mask = torch.cat(outer_zoom_masks)[torch.cat(labels) != CROWD]
        targets = concat_targets(boxes, labels)
        return Batch(
            torch.from_numpy(pixels),
            torch.from_numpy(np.stack([sample.color_params for sample in samples])),
            targets._replace(labelled=labeled_classes, outer_zoom_mask=outer_zoom_mask),
            torch.tensor([index for sample in samples for index in sample.sample_indices]),
        )

    def _render_sample(
        self, spec: BatchSpec, job: tuple[np.ndarray, int]
    ) -> tuple[RenderedSample, bool]:
        """Render the sample at a position in the run. Also return whether to apply mixup to it."""
        self.deadline.raise_if_expired()
        canvas, position = job
        rng = np.random.default_rng([self.seed, _AUGMENTATION_STREAM, position])
        epoch, offset = divmod(position, len(self.dataset))
        order = self._get_epoch_order(epoch)
        pool = None if self.image_weights is None else order
        sample = self.dataset.draw(canvas, int(order[offset]), rng, spec.mosaic, pool)
        return sample, rng.random() < spec.mixup

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, _SHUFFLE_STREAM, epoch])
        if self.image_weights is None:
            return rng.permutation(len(self.dataset))
        return sample_weighted_epoch(self.image_weights, rng)


def compute_image_weights(samples: Sequence[Sample], class_count: int, power: float) -> np.ndarray:
    """Return each image's repeat factor from its rarest class (Gupta et al., 2019), with mean 1."""
    image_classes = [np.unique(sample.labels[~sample.crowd]) for sample in samples]
    image_counts = np.bincount(np.concatenate(image_classes), minlength=class_count).clip(min=1)
    factors = np.minimum((image_counts.max() / image_counts) ** power, _MAX_REPEAT_FACTOR)
    weights = np.array([factors[classes].max(initial=1) for classes in image_classes])
    is_background = np.array([not len(classes) for classes in image_classes])
    if 0 < is_background.sum() < len(samples):  # backgrounds get at most half of the total weight
        weights[is_background] = min(1, weights[~is_background].sum() / is_background.sum())
    return weights / weights.mean()


def compute_class_weights(samples: Sequence[Sample], class_count: int, power: float) -> np.ndarray:
    """Return each class's object count to the power `-power`, for sampling object crops."""
    labels = np.concatenate([sample.labels[~sample.crowd] for sample in samples])
    return np.bincount(labels, minlength=class_count).clip(min=1) ** -float(power)


def sample_weighted_epoch(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return shuffled indices by systematic resampling: `i` occurs `weights[i]` times, rounded."""
    order = rng.permutation(len(weights))
    points = np.arange(len(weights)) + rng.random()
    selected = weights[order].cumsum().searchsorted(points).clip(max=len(weights) - 1)
    return rng.permutation(order[selected])


def scale_size(size: Size, scale: float) -> Size:
    """Return the canvas size for a progressive resizing `scale`."""
    if scale < 1:  # both sides change together, as a CPU takes 0.2 s to generate a size's kernels
        scale = SIZE_DIVISOR * round(max(size) * scale / SIZE_DIVISOR) / max(size)
    scale = max(scale, _MIN_SCALED_SIDE / min(size))
    if scale >= 1:
        return size
    width, height = (min(side, SIZE_DIVISOR * round(side * scale / SIZE_DIVISOR)) for side in size)
    return width, height


def _ignore_signals(worker_id: int) -> None:
    """Keep a worker alive until the trainer has handled the signal and saved a checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
