"""Detection of near-duplicate images, which leak training data into evaluation.

Near-duplicates have similar thumbnails and the same objects at the same positions. Thumbnails
alone would group distinct examples, such as circuit boards that differ only in their defects.
Copies of one image are near-duplicates whatever their labels, which may be of different classes.
"""

import os
from collections import Counter
from collections.abc import Sequence

import numpy as np

from multibox.data.dataset import Dataset, DatasetIssue, Sample
from multibox.data.naming import make_natural_key
from multibox.data.similarity import (
    NO_FLIP,
    DisjointSets,
    Flip,
    Match,
    ThumbnailIndex,
    assign_content_ids,
)
from multibox.data.splits.assignment import get_disjoint_split_pairs
from multibox.data.splits.augmented_copies import find_augmented_copies

NEAR_DUPLICATE = "near-copies across splits"  # a value of `DatasetIssue.kind`

# Minimum thumbnail correlation of any two images, and of two with consecutive file names.
_MIN_CORRELATION, _MIN_FRAME_CORRELATION = 0.95, 0.75
# Box edges may shift by the larger of these fractions of the box size and of the image size.
_MAX_BOX_SHIFT, _MAX_IMAGE_SHIFT = 0.5, 0.03
_MAX_COMPARED_BOXES = 64
_ROBOFLOW_MARKER = ".rf."  # `cat_jpg.rf.<hash>.jpg` is an augmented version of `cat.jpg`


def group_near_duplicates(dataset: Dataset, samples: Sequence[Sample]) -> list[int]:
    """Return each sample's group id: the lowest index that near-duplicate pairs connect it to.

    Groups contain identical, re-encoded, resized, mirrored, cropped and rotated copies, Roboflow's
    augmented versions, and consecutive video frames.
    """
    index = ThumbnailIndex(dataset, samples)
    paths = [os.path.split(sample.path) for sample in samples]
    names = [name.partition(_ROBOFLOW_MARKER) for _, name in paths]
    groups = DisjointSets(len(samples))
    groups.union_by_key((i, stem) for i, (stem, marker, _) in enumerate(names) if marker)
    thumbnails = list(map(dataset.thumbnails.get, samples))
    counts = Counter(thumbnails)
    repeated = [i for i, thumbnail in enumerate(thumbnails) if counts[thumbnail] > 1]
    content_ids = assign_content_ids([samples[i] for i in repeated])
    groups.union_by_key(zip(repeated, content_ids, strict=True))

    # Video frames are adjacent in name order, either across directories or within each.
    name_order = sorted(range(len(samples)), key=lambda i: make_natural_key(names[i][0]))
    pairs = index.find_similar_pairs(_MIN_CORRELATION) | {
        (a, b)
        for order in (name_order, sorted(name_order, key=lambda i: paths[i][0]))
        for a, b in index.find_adjacent_pairs(np.array(order, np.intp), _MIN_FRAME_CORRELATION)
        if samples[a].size == samples[b].size
    }
    possible_copies = index.find_possible_copies()
    for match in {Match(a, b, NO_FLIP) for a, b in pairs} | possible_copies:
        a, b, flip = match
        if groups.find(a) != groups.find(b) and (
            _have_same_objects(samples[a], samples[b], flip)
            or (match in possible_copies and index.is_copy(match))
        ):
            groups.union(a, b)
    for a, b, _ in find_augmented_copies(dataset, samples, groups.list_roots(), name_order):
        groups.union(a, b)
    return groups.list_roots()


def find_leaked_samples(
    dataset: Dataset, train_samples: Sequence[Sample], eval_samples: Sequence[Sample]
) -> set[Sample]:
    """Return the `eval_samples` that have a near-duplicate in `train_samples`."""
    samples = list(dict.fromkeys([*train_samples, *eval_samples]))
    group_ids = dict(zip(samples, group_near_duplicates(dataset, samples), strict=True))
    return set(_match_groups(group_ids, train_samples, eval_samples))


def get_leakage_warning(
    dataset: Dataset, train_samples: Sequence[Sample], eval_samples: Sequence[Sample], split: str
) -> str | None:
    """Return a warning if the `eval_samples` of `split` have near-duplicates in `train_samples`."""
    count = len(find_leaked_samples(dataset, train_samples, eval_samples))
    return _format_warning(count, len(eval_samples), split) if count else None


def find_split_leakage(dataset: Dataset) -> tuple[list[DatasetIssue], list[str]]:
    """Return an issue per evaluation image with a training near-duplicate, and split warnings."""
    if not (pairs := get_disjoint_split_pairs(dataset)):
        return [], []
    splits, samples = dataset.splits, dataset.samples
    group_ids = dict(zip(samples, group_near_duplicates(dataset, samples), strict=True))
    issues: dict[str, dict[Sample, DatasetIssue]] = {}
    for train_split, eval_split in pairs:
        matches = _match_groups(group_ids, splits[train_split], splits[eval_split])
        for sample, match in matches.items():
            message = f"in {eval_split}, is a near-duplicate of {match.path.name} in {train_split}"
            issue = DatasetIssue(sample.path, message, NEAR_DUPLICATE, sample.path)
            issues.setdefault(eval_split, {}).setdefault(sample, issue)
    return (
        [issue for split in issues for issue in issues[split].values()],
        [_format_warning(len(issues[split]), len(splits[split]), split) for split in issues],
    )


def _match_groups(
    group_ids: dict[Sample, int], train_samples: Sequence[Sample], eval_samples: Sequence[Sample]
) -> dict[Sample, Sample]:
    """Map each evaluation sample to a training sample of the same group, if there is one."""
    by_group = {group_ids[sample]: sample for sample in train_samples}
    return {s: by_group[group_ids[s]] for s in eval_samples if group_ids[s] in by_group}


def _format_warning(count: int, total: int, split: str) -> str:
    verb = "has" if count == 1 else "have"
    return (
        f"{count:,} of the {total:,} images of split {split!r} ({count / total:.1%}) {verb} a "
        "near-duplicate in the training data, so its mAP is likely to be optimistic."
    )


def _have_same_objects(a: Sample, b: Sample, flip: Flip) -> bool:
    """Return whether at least half of the boxes have a nearby same-class box in the other image."""
    (boxes_a, labels_a), (boxes_b, labels_b) = _normalize_objects(a, b), _normalize_objects(b, a)
    if not (len(boxes_a) and len(boxes_b)):
        return not (len(a.boxes) or len(b.boxes))
    count_a, count_b = len(boxes_a), len(boxes_b)
    boxes_a, labels_a = boxes_a[:_MAX_COMPARED_BOXES], labels_a[:_MAX_COMPARED_BOXES]
    boxes_b = np.where(flip * 2, 1 - np.roll(boxes_b, 2, axis=1), boxes_b) if any(flip) else boxes_b
    tolerances = np.maximum(_MAX_BOX_SHIFT * (boxes_a[:, 2:] - boxes_a[:, :2]), _MAX_IMAGE_SHIFT)
    shifts = abs(boxes_a[:, None] - boxes_b).reshape(len(boxes_a), -1, 2, 2)
    is_match = (shifts <= tolerances[:, None, None]).all((2, 3)) & (labels_a[:, None] == labels_b)
    match_count = is_match.any(1).mean() * count_a
    return 4 * min(match_count, count_b) >= count_a + count_b


def _normalize_objects(sample: Sample, other: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 4) boxes in 0 to 1 and the labels of the classes that `other` annotates."""
    mask = slice(None) if other.labeled_classes is None else other.labeled_classes[sample.labels]
    return sample.boxes[mask] / (sample.size * 2), sample.labels[mask]
