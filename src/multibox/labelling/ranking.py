"""The review order: uncertain drafts first, varied in appearance and in class."""

from collections.abc import Sequence
from itertools import batched
from math import prod

import numpy as np

from multibox.data.journal import JournalEntry
from multibox.labelling.inputs import THUMBNAIL_SHAPE

# Each greedy step costs a pass over all drafts. The order is recomputed after each round, so it
# only has to be exact for as many images as one round reviews.
_MAX_GREEDY_STEPS = 500
_MIN_UNCERTAINTY = 0.01  # so that diversity also orders the confident drafts


def rank_drafts(
    drafts: Sequence[JournalEntry], reviewed: Sequence[JournalEntry]
) -> list[JournalEntry]:
    """Return `drafts` in the order in which to review them.

    Each step selects the draft with the highest product of three factors, given the `reviewed` and
    previously selected images:

    - its uncertainty, as a square root, because the least certain drafts need the most edits;
    - its distance from the most similar of those images, so that no scene is reviewed repeatedly;
    - its coverage of the classes that are rare in those images.
    """
    if not drafts:
        return []
    count, entries = len(drafts), [*drafts, *reviewed]
    uncertainties = np.array([max(get_uncertainty(entry), _MIN_UNCERTAINTY) for entry in drafts])
    features, class_scores = _make_features(entries), _make_class_scores(entries)
    squared_norms = np.einsum("ij,ij->i", features, features)
    distances, coverage = np.full(count, np.inf), np.ones(class_scores.shape[1])

    def add_covered(indices: Sequence[int]) -> None:
        rows = np.array(indices)
        products = features[:count] @ features[rows].T
        nearest = (squared_norms[rows] - 2 * products).min(1) + squared_norms[:count]
        # An entry with no thumbnail has zero features, and is not similar to any other.
        np.minimum(distances, nearest.clip(min=0), out=distances, where=squared_norms[:count] > 0)
        coverage[:] += class_scores[rows].sum(0)

    def compute_priorities() -> np.ndarray:
        class_gains = class_scores[:count] @ (1 / coverage)
        priorities = np.sqrt(uncertainties * class_gains) * -np.expm1(-distances)
        priorities[order] = -1
        return priorities

    for indices in batched(range(count, len(entries)), 256, strict=False):  # bounds the memory
        add_covered(indices)
    order: list[int] = []
    for _ in range(min(count, _MAX_GREEDY_STEPS)):
        order.append(int(compute_priorities().argmax()))
        add_covered(order[-1:])
    remainder = np.argsort(-compute_priorities(), kind="stable")[: count - len(order)]
    return [drafts[index] for index in (*order, *remainder)]


def get_uncertainty(entry: JournalEntry) -> float:
    """Return the uncertainty from 0 to 1. multibox 0.2 recorded its sum over the objects."""
    if entry.label_digest is not None:
        return entry.uncertainty
    return round(min(entry.uncertainty / entry.objects, 1.0), 2) if entry.objects else 1.0


def _make_features(entries: Sequence[JournalEntry]) -> np.ndarray:
    """Return (N, D) centered thumbnails, scaled to a mean squared norm of 1; zero if missing."""
    length = prod(THUMBNAIL_SHAPE)
    features = np.zeros((len(entries), length), np.float32)
    if rows := [row for row, entry in enumerate(entries) if len(entry.thumbnail) == length]:
        data = b"".join(entries[row].thumbnail for row in rows)
        thumbnails = np.frombuffer(data, np.uint8).reshape(-1, length).astype(np.float32)
        thumbnails -= thumbnails.mean(0)
        features[rows] = thumbnails / max(np.sqrt(thumbnails.var(0).sum()), 1)
    return features


def _make_class_scores(entries: Sequence[JournalEntry]) -> np.ndarray:
    """Return (N, 1 + classes) scores. Column 0 treats "no detections" as a class of its own."""
    names = dict.fromkeys(name for entry in entries for name in entry.class_scores)
    columns = {name: column for column, name in enumerate(names, 1)}
    scores = np.zeros((len(entries), 1 + len(columns)))
    for row, entry in enumerate(entries):
        for name, score in entry.class_scores.items():
            scores[row, columns[name]] = score
        # A label that no model drafted says nothing about what the model misses.
        is_informative = bool(entry.model) or not entry.is_reviewed
        scores[row, 0] = is_informative and not entry.class_scores
    return scores
