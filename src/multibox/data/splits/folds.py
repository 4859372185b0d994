"""Assignment of images to cross-validation folds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import ceil

import numpy as np

from multibox.data.dataset import Dataset, Sample
from multibox.data.naming import make_natural_key
from multibox.data.similarity import assign_content_ids
from multibox.data.splits.near_duplicates import group_near_duplicates

_BACKGROUND = -1  # the stratum of images without objects


def assign_folds(
    dataset: Dataset, samples: Sequence[Sample], fold_count: int, seed: int
) -> np.ndarray:
    """Return the (N,) fold index of each sample.

    Near-duplicates share a fold, so that no model is tested on a copy of a training image. Folds
    are stratified by each group's rarest class (Sechidis et al., 2011), so that every model has
    examples of a class that occurs in at least two groups.
    """
    groups = _group_samples(dataset, samples, ceil(len(samples) / fold_count))
    class_sets = [set(s.labels[~s.crowd].tolist()) or {_BACKGROUND} for s in samples]
    group_counts = [Counter(label for i in group for label in class_sets[i]) for group in groups]
    totals = Counter(label for labels in class_sets for label in labels)
    rarest_labels = [min(counts, key=totals.__getitem__) for counts in group_counts]
    order = sorted(
        np.random.default_rng(seed).permutation(len(groups)).tolist(),
        key=lambda index: (totals[rarest_labels[index]], -len(groups[index])),
    )

    folds = np.empty(len(samples), np.int64)
    fold_counts, fold_sizes = [Counter[int]() for _ in range(fold_count)], [0] * fold_count
    for index in order:
        loads = [counts[rarest_labels[index]] for counts in fold_counts]
        *_, fold = min(zip(loads, fold_sizes, range(fold_count), strict=True))
        folds[groups[index]] = fold
        fold_counts[fold] += group_counts[index]
        fold_sizes[fold] += len(groups[index])
    return folds


def _group_samples(dataset: Dataset, samples: Sequence[Sample], max_size: int) -> list[list[int]]:
    """Return the sample indices of each group of near-duplicates.

    A group above `max_size`, such as the frames of one long video, would leave too few training
    images. It is divided into consecutive runs of file names, and only identical files stay joined.
    """
    by_group_id = defaultdict(list)
    for index, group_id in enumerate(group_near_duplicates(dataset, samples)):
        by_group_id[group_id].append(index)
    groups = []
    for group in by_group_id.values():
        if len(group) <= max_size:
            groups.append(group)
            continue
        group.sort(key=lambda index: make_natural_key(str(samples[index].path)))
        run_length, runs = ceil(len(group) / ceil(len(group) / max_size)), defaultdict(list)
        # A content id is the position of the first identical file.
        for index, position in zip(
            group, assign_content_ids([samples[i] for i in group]), strict=True
        ):
            runs[position // run_length].append(index)
        groups += runs.values()
    return groups
