"""A map-style dataset of augmented images, for the trainer and for custom training loops."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from torch.utils.data import Dataset

from multibox.boxes.ops import Size
from multibox.data.dataset import Sample
from multibox.data.loading import load_dataset
from multibox.data.reading import Reading
from multibox.data.splits.holdout import select_training_split
from multibox.training.data.augmentation import AUGMENTATIONS, Augmentation, augment_images
from multibox.training.data.color import sample_color_params
from multibox.training.data.crops import ObjectCropSampler
from multibox.training.data.image_cache import ImageCache
from multibox.training.data.targets import Item
from multibox.training.options import Flip
from multibox.utils.errors import make_unknown_name_error
from multibox.utils.options import SizeOption, parse_size
from multibox.utils.paths import StrPath


class RenderedSample(NamedTuple):
    """The annotations of a canvas after geometric augmentation, and before color distortion."""

    boxes: np.ndarray
    labels: np.ndarray
    color_params: np.ndarray  # (4,) from `sample_color_params`
    sample_indices: list[int]  # of the images on the canvas
    outer_zoom_mask: np.ndarray  # of the boxes whose image has an outer zoom


@dataclass(eq=False)
class DetectionDataset(Dataset[Item]):
    """A PyTorch dataset. `dataset[i]` is image `i`, augmented using PyTorch's random state."""

    images: ImageCache  # The decoded images.
    classes: tuple[str, ...]  # Class names.
    size: Size  # Output width and height.
    augmentation: Augmentation  # The augmentation preset.
    flip: Flip = "none"  # Random flip augmentation.
    object_crops: ObjectCropSampler | None = None  # If set, items are crops around objects.

    @classmethod
    def from_folder(
        cls,
        data: StrPath,
        size: SizeOption = 320,
        *,
        split: str | None = None,
        augmentation: str = "fast",
        flip: Flip = "none",
        reading: Reading | None = None,
    ) -> Self:
        """Load the training split of a labeled dataset.

        Args:
            data: The dataset directory.
            size: The network's input size.
            split: The split to load. Default: the one that `train` uses. Test splits are rejected.
            augmentation: `fast`, `gentle`, `steady`, `ssd`, `rfb`, `crop` or `tutorial`.
            flip: Random flip augmentation: none, horizontal, or both axes.
            reading: Options for reading the dataset.
        """
        if augmentation not in AUGMENTATIONS:
            raise make_unknown_name_error("augmentation", augmentation, AUGMENTATIONS)
        dataset, size = load_dataset(data, reading), parse_size(size)
        images = ImageCache(dataset.split(select_training_split(dataset, split)), size, max_bytes=0)
        return cls(images, dataset.classes, size, AUGMENTATIONS[augmentation], flip)

    @property
    def samples(self) -> Sequence[Sample]:
        """The path and annotations of each image."""
        return self.images.samples

    @cached_property
    def class_masks(self) -> np.ndarray | None:
        """An (images, classes) mask of annotated classes, if merged datasets differ in them."""
        masks = [sample.labeled_classes for sample in self.samples]
        if all(mask is None for mask in masks):
            return None
        all_classes = np.ones(len(self.classes), bool)
        return np.stack([all_classes if mask is None else mask for mask in masks])

    @cached_property
    def _label_groups(self) -> np.ndarray:
        """A group ID per image, shared by the images that are annotated for the same classes."""
        assert self.class_masks is not None
        return np.unique(self.class_masks, axis=0, return_inverse=True)[1]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Item:
        canvas = np.empty((self.size[1], self.size[0], 3), np.uint8)
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        boxes, labels, color_params, *_ = self.draw(canvas, index, rng)
        pixels = torch.from_numpy(canvas)
        if distort := self.augmentation.distort_color:
            pixels = distort(pixels[None], torch.from_numpy(color_params)[None])[0].round().byte()
        return Item(pixels, torch.from_numpy(boxes).float(), torch.from_numpy(labels))

    def draw(
        self,
        canvas: np.ndarray,
        index: int,
        rng: Generator,
        mosaic_probability: float = 0.0,
        pool: np.ndarray | None = None,
    ) -> RenderedSample:
        """Render image `index` onto the (H, W, 3) `canvas`, alone or in a mosaic of four.

        The other images of a mosaic come from the indices in `pool` (default: all), and are
        annotated for the same classes as the first.
        """
        indices = [index]
        if rng.random() < mosaic_probability:
            pool = np.arange(len(self)) if pool is None else pool
            if self.class_masks is not None:
                pool = pool[self._label_groups[pool] == self._label_groups[index]]
            indices += rng.choice(pool, size=3).tolist()
        images, preset = [self.images[i] for i in indices], self.augmentation
        boxes, labels, outer_zoom_mask = augment_images(
            canvas, images, preset, self.flip, rng, self.object_crops
        )
        color_params = sample_color_params(rng, preset.max_hue_shift)
        return RenderedSample(boxes, labels, color_params, indices, outer_zoom_mask)
