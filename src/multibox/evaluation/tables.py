"""Column-oriented tables of the ground truth and the detections of a whole split."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from operator import attrgetter
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from multibox.boxes.ops import box_area, box_intersection, box_iou
from multibox.data.dataset import Sample
from multibox.detections import Detections
from multibox.utils.class_names import match_classes


@dataclass(frozen=True, eq=False)
class BoxTable:
    """Parallel arrays with one row per box."""

    image_indices: np.ndarray  # (N,) indices into the samples
    labels: np.ndarray  # (N,) indices into the dataset's classes
    boxes: np.ndarray  # (N, 4) float64

    @property
    def group_ids(self) -> np.ndarray:
        """(N,) ID of each row's (image, class) pair, comparable across tables."""
        return self.image_indices << 20 | self.labels

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Self:
        """Return the rows at the integer indices `rows`."""
        names = (column.name for column in fields(self))
        return replace(self, **{name: getattr(self, name).take(rows, axis=0) for name in names})


@dataclass(frozen=True, eq=False)
class GroundTruth(BoxTable):
    """Ground-truth objects, in sample order."""

    difficult: np.ndarray  # (N,) bool
    crowd: np.ndarray  # (N,) bool
    areas: np.ndarray  # (N,) the annotated area if there is one, otherwise the box area

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> Self:
        counts = [len(sample.labels) for sample in samples]
        boxes = _concat((sample.boxes for sample in samples), np.float64, 4)
        areas = box_area(boxes)
        has_areas = np.array([sample.areas is not None for sample in samples], bool)
        areas[has_areas.repeat(counts)] = _concat(
            (sample.areas for sample in samples if sample.areas is not None), np.float64
        )
        return cls(
            image_indices=np.arange(len(samples)).repeat(counts),
            labels=_concat((sample.labels for sample in samples), np.int64),
            boxes=boxes,
            difficult=_concat((sample.difficult for sample in samples), bool),
            crowd=_concat((sample.crowd for sample in samples), bool),
            areas=areas,
        )

    @property
    def ignored(self) -> np.ndarray:
        """(N,) mask of the objects that never count as false negatives."""
        return self.difficult | self.crowd

    def count_objects(self, class_count: int) -> np.ndarray:
        """Return the (C,) number of non-ignored objects per class."""
        return np.bincount(self.labels[~self.ignored], minlength=class_count)


@dataclass(frozen=True, eq=False)
class DetectionTable(BoxTable):
    """Detections sorted by class, then by descending score. Ties keep sample order."""

    scores: np.ndarray  # (N,)

    @classmethod
    def from_detections(
        cls,
        detections: Sequence[Detections],
        classes: Sequence[str],
        samples: Sequence[Sample] = (),
    ) -> Self:
        """Map `detections` to `classes` by name, dropping detections of any other class.

        If `samples` is given, also drop the detections of the classes and regions that a sample
        does not annotate.
        """
        labels = []
        for names, group in groupby(detections, attrgetter("classes")):
            matches = match_classes(names, classes)
            label_map = np.array([-1 if label is None else label for label in matches], np.int64)
            labels.append(label_map[_concat((result.labels for result in group), np.int64)])
        table = cls(
            image_indices=np.repeat(np.arange(len(detections)), list(map(len, detections))),
            labels=_concat(labels, np.int64),
            boxes=_concat((result.boxes for result in detections), np.float64, 4),
            scores=_concat((result.scores for result in detections), np.float64),
        )
        start = 0
        for sample, result in zip(samples, detections, strict=False):
            if sample.labeled_classes is not None:
                image_labels = table.labels[start : start + len(result)]
                image_labels[~sample.labeled_classes[image_labels]] = -1
            if (regions := sample.ignored_regions) is not None:
                image_labels = table.labels[start : start + len(result)]
                image_labels[_is_ignored(result.boxes, image_labels, regions, sample)] = -1
            start += len(result)
        order = stable_argsort(-table.scores)
        # NumPy uses radix sort for integers of up to 16 bits.
        sort_keys = table.labels.astype(np.min_scalar_type(-1 - len(classes)))
        order = order[sort_keys[order].argsort(kind="stable")]
        return table.take(order[np.count_nonzero(table.labels < 0) :])


def stable_argsort(values: np.ndarray) -> np.ndarray:
    """Argsort stably with two SIMD sorts, since NumPy's `kind="stable"` is not vectorized."""
    order = values.argsort()
    ranks = np.cumsum(np.diff(values[order], prepend=0) != 0)
    return np.sort(ranks << 32 | order) & 0xFFFFFFFF


def _is_ignored(
    boxes: np.ndarray, labels: np.ndarray, regions: np.ndarray, sample: Sample
) -> np.ndarray:
    """Return an (N,) mask of the `boxes` that lie mostly in one of `regions`, and on no object."""
    is_inside = box_intersection(boxes[:, None], regions) > 0.5 * box_area(boxes)[:, None]
    is_match = (box_iou(boxes[:, None], sample.boxes) >= 0.5) & (labels[:, None] == sample.labels)
    return np.asarray(is_inside.any(1) & ~is_match.any(1))


def _concat(arrays: Iterable[np.ndarray], dtype: DTypeLike, *row_shape: int) -> np.ndarray:
    """Concatenate `arrays`, returning shape (0, *row_shape) if there are none."""
    return np.concatenate([np.empty((0, *row_shape), dtype), *arrays], dtype=dtype)
