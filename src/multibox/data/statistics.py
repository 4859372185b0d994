"""Image and object size statistics of a dataset, for the training policy and for `check`."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf, sqrt
from typing import NamedTuple, Self

import numpy as np

from multibox.boxes.ops import Size, box_area
from multibox.data.dataset import Sample
from multibox.images.transforms import SIZE_DIVISOR

MIN_BOX_SIDE = 8.0  # pixels: one cell of the finest feature map, at stride 8
MAX_SMALL_BOX_FRACTION = 0.05  # above this, a larger input size is suggested

_SMALL_QUANTILE, _LARGE_QUANTILE = 0.05, 0.98
_CLOSER_OBJECT_FACTOR = 1.5  # a model must also detect objects that are this much larger
_MIN_DEGREES_OF_FREEDOM = 100  # for a usable estimate of the size spread


class ObjectScales(NamedTuple):
    """The range of object sizes, as fractions of sqrt(image area)."""

    small: float  # sqrt(box area) that 95% of the objects exceed
    large: float  # bounds the longer side of 98% of the objects, and of half of each class
    large_when_closer: float  # also bounds half of each class at 1.5 times its size


@dataclass(frozen=True, eq=False)
class DatasetStatistics:
    """The sizes of a dataset's N images and M objects. Crowd regions are excluded."""

    image_sizes: np.ndarray  # (N, 2) width and height in pixels
    box_sizes: np.ndarray  # (M, 2) width and height, as fractions of the image's
    labels: np.ndarray  # (M,) class indices
    image_indices: np.ndarray  # (M,) the image of each object

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> Self:
        box_sizes = [(s.boxes[:, 2:] - s.boxes[:, :2])[~s.crowd] / s.size for s in samples]
        return cls(
            np.array([sample.size for sample in samples], float),
            np.concatenate(box_sizes),
            np.concatenate([sample.labels[~sample.crowd] for sample in samples]),
            np.repeat(np.arange(len(samples)), list(map(len, box_sizes))),
        )

    @property
    def image_count(self) -> int:
        return len(self.image_sizes)

    @property
    def aspect_ratio(self) -> float:
        """The geometric mean of image width / height."""
        return np.exp(np.log(self.image_sizes[:, 0] / self.image_sizes[:, 1]).mean())

    @property
    def median_image_side(self) -> float:
        """The median of sqrt(image area), in pixels."""
        return np.median(np.sqrt(self.image_sizes.prod(1)))

    @property
    def size_spread(self) -> float:
        """The within-class standard deviation of log object size, or inf with too few objects."""
        log_sides = np.log(self.box_sizes).mean(1)
        _, labels, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        degrees_of_freedom = len(log_sides) - len(counts)
        if degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
            return inf
        means = np.bincount(labels, log_sides) / counts
        return sqrt(np.square(log_sides - means[labels]).sum() / degrees_of_freedom)

    @property
    def unit_area_box_sizes(self) -> np.ndarray:
        """(M, 2) box sizes, after resizing each image to an area of 1 at its own aspect ratio."""
        image_sizes = self.image_sizes[self.image_indices]
        return self.box_sizes * image_sizes / np.sqrt(image_sizes.prod(1, keepdims=True))

    def measure_object_scales(self) -> ObjectScales:
        """Weight each object by 1 / sqrt(class frequency), so that rare classes have influence."""
        sides = self.unit_area_box_sizes
        weights = np.bincount(self.labels)[self.labels] ** -0.5
        areas, lengths = sides.prod(1), sides.max(1)
        small = np.quantile(areas, _SMALL_QUANTILE, weights=weights, method="inverted_cdf")
        large = np.quantile(lengths, _LARGE_QUANTILE, weights=weights, method="inverted_cdf")
        medians = (np.median(lengths[self.labels == label]) for label in np.unique(self.labels))
        median = float(max(medians))
        large = max(float(large), median)
        return ObjectScales(sqrt(small), large, max(large, _CLOSER_OBJECT_FACTOR * median))


class SmallBoxes(NamedTuple):
    """How many boxes are too small to detect. The field names are keys of `check --json`."""

    share: float  # fraction of the boxes that are too small at `size`
    side: int  # input side at which at most 5% are too small
    size: Size  # input width and height


def measure_small_boxes(samples: Sequence[Sample], size: Size) -> tuple[float, int]:
    """Return the fraction of boxes under `MIN_BOX_SIDE` at `size`, and a sufficient input side."""
    areas = [box_area(s.boxes[~s.crowd]) / (s.size[0] * s.size[1]) for s in samples]
    sides = np.sqrt(np.concatenate([np.empty(0), *areas]))  # as fractions of the input's side
    fraction = float(np.mean(sides * sqrt(size[0] * size[1]) < MIN_BOX_SIDE)) if len(sides) else 0.0
    if fraction <= MAX_SMALL_BOX_FRACTION:
        return fraction, max(size)
    required_side = MIN_BOX_SIDE / np.quantile(sides, MAX_SMALL_BOX_FRACTION, method="lower")
    return fraction, SIZE_DIVISOR * ceil(required_side / SIZE_DIVISOR)
