"""Annotations that describe the same object as another annotation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from multibox.auditing.noise_model import ERROR_RATE
from multibox.boxes.ops import box_iou
from multibox.data.dataset import Sample

# Distances between boxes, as 1 - IoU.
_MAX_DUPLICATE_DISTANCE, _MAX_NEIGHBOR_DISTANCE = 0.5, 0.7
_MEAN_DUPLICATE_DISTANCE = 0.1  # between two drawings of one object; exponentially distributed


class DuplicatePairs(NamedTuple):
    rows: (
        np.ndarray
    )  # (P, 2) indices into the concatenated boxes of the samples, in ascending order
    probabilities: np.ndarray  # (P,)


def find_duplicate_pairs(samples: Sequence[Sample]) -> DuplicatePairs:
    """Return the strongly overlapping annotations, and the probability that each pair is an error.

    The alternative is two distinct objects. Their frequency is extrapolated from the looser
    overlaps of the same two classes, so crowded scenes need a higher IoU. Two different classes
    that often share a box are a convention of the dataset.
    """
    rows, distances = _find_overlapping_pairs(samples)
    labels = np.concatenate([sample.labels for sample in samples])
    object_counts = np.bincount(labels)
    pair_labels = np.sort(labels[rows], axis=1)
    is_same_class = pair_labels[:, 0] == pair_labels[:, 1]
    cells = np.unique(pair_labels, axis=0, return_inverse=True)[1]
    is_close = distances < _MAX_DUPLICATE_DISTANCE

    expected_counts = ERROR_RATE * object_counts[pair_labels].sum(1)
    expected_counts /= np.where(is_same_class, 2, max(len(object_counts) - 1, 1))
    convention_counts = (np.bincount(cells, is_close)[cells] - is_close) * ~is_same_class
    redrawn_densities = np.exp(-distances / _MEAN_DUPLICATE_DISTANCE) / _MEAN_DUPLICATE_DISTANCE
    # A box has four coordinates, so the number of unrelated boxes within a distance d grows as d^4.
    neighbor_densities = 4 * distances**3 * (np.bincount(cells, ~is_close)[cells] + 1)
    neighbor_densities /= _MAX_NEIGHBOR_DISTANCE**4 - _MAX_DUPLICATE_DISTANCE**4
    probabilities = expected_counts / (
        expected_counts + convention_counts + neighbor_densities / redrawn_densities
    )
    return DuplicatePairs(rows[is_close], probabilities[is_close])


def _find_overlapping_pairs(samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (P, 2) rows and (P,) distances of neighboring boxes, except crowd regions."""
    rows, distances, offset = [], [], 0
    for sample in samples:
        matrix = 1 - box_iou(sample.boxes[:, None], sample.boxes)
        has_crowd = np.logical_or.outer(sample.crowd, sample.crowd)
        mask = np.triu((matrix < _MAX_NEIGHBOR_DISTANCE) & ~has_crowd, 1)
        rows.append(offset + np.argwhere(mask))
        distances.append(matrix[mask])
        offset += len(sample.labels)
    return np.concatenate(rows), np.concatenate(distances)
