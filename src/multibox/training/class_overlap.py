"""The choice between per-class and class-agnostic NMS, from the overlaps in the labels."""

from collections.abc import Sequence

import numpy as np

from multibox.boxes.ops import box_iou
from multibox.data.dataset import Sample
from multibox.models.config import Suppression

# Of a class's objects. Label noise and chance occlusions stay below this, and class-agnostic NMS
# costs the class at most this much recall.
_MAX_OVERLAP_FRACTION = 0.01
_MIN_OBJECT_COUNT = 50  # with fewer objects, the absence of overlaps is no evidence
_MAX_IMAGE_COUNT = 5000


def fit_nms_groups(config: Suppression, samples: Sequence[Sample], class_count: int) -> Suppression:
    """Make `config` class-agnostic within each group of classes whose boxes do not overlap.

    For example, `vest` and `no-vest` share a group, but the `person` who wears one does not.
    """
    samples = samples[:: 1 + len(samples) // _MAX_IMAGE_COUNT]
    object_counts, overlap_counts = _count_overlaps(samples, class_count, config.iou)
    # Merged datasets that annotate different classes cannot show an overlap between them.
    is_complete = all(s.labeled_classes is None or s.labeled_classes.all() for s in samples)
    if not is_complete or object_counts.sum() < _MIN_OBJECT_COUNT:
        return config.with_class_groups(range(class_count))

    def is_disjoint(labels: np.ndarray) -> bool:
        overlaps = overlap_counts[np.ix_(labels, labels)].sum(1)
        return bool((overlaps <= _MAX_OVERLAP_FRACTION * object_counts[labels]).all())

    # Greedy graph coloring. The classes with the fewest overlaps go first, to share one group.
    groups = np.full(class_count, -1)
    for label in overlap_counts.sum(1).argsort(stable=True):
        groups[label] = 0
        while not is_disjoint(np.flatnonzero(groups == groups[label])):
            groups[label] += 1
    return config.with_class_groups(groups.tolist())


def _count_overlaps(
    samples: Sequence[Sample], class_count: int, iou: float
) -> tuple[np.ndarray, np.ndarray]:
    """Count each class's (C,) objects, and its (C, C) overlaps above `iou` with other classes."""
    object_counts, overlap_counts = np.zeros(class_count, int), np.zeros((class_count,) * 2, int)
    for sample in samples:
        boxes, labels = sample.boxes[~sample.crowd], sample.labels[~sample.crowd]
        for label in np.unique(labels):
            is_own = labels == label
            _, others = np.nonzero(box_iou(boxes[is_own, None], boxes[~is_own]) > iou)
            object_counts[label] += is_own.sum()
            np.add.at(overlap_counts[label], labels[~is_own][others], 1)
    return object_counts, overlap_counts
