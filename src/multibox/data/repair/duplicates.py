"""Selection of one set of labels for an image that is labeled in several places.

Training on every copy would teach conflicting labels. Copies within one directory are kept,
unless some are drafts and others are not.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from multibox.data.dataset import Dataset, DatasetIssue, Sample
from multibox.data.similarity import DisjointSets, ThumbnailIndex, assign_content_ids

_DUPLICATE_IMAGE = "duplicate images"  # a value of `DatasetIssue.kind`


def resolve_identical_images(dataset: Dataset) -> Dataset:
    """Resolve the labels of byte-identical images, without decoding them."""
    samples = dataset.samples
    if not _has_several_origins(samples):
        return dataset
    return _resolve_groups(dataset, samples, assign_content_ids(samples))


def resolve_copied_images(dataset: Dataset, samples: Sequence[Sample]) -> Dataset:
    """Resolve the labels of the `samples` that are re-encoded or resized copies of each other."""
    if not _has_several_origins(samples):
        return dataset
    index, groups = ThumbnailIndex(dataset, samples), DisjointSets(len(samples))
    for match in index.find_possible_copies():
        pair = samples[match.first], samples[match.second]
        # A mirrored copy may rightly have other labels, such as `left` for `right`.
        is_comparable = not any(match.flip) or pair[0].is_draft != pair[1].is_draft
        if is_comparable and _has_several_origins(pair) and index.is_copy(match):
            groups.union(match.first, match.second)
    return _resolve_groups(dataset, samples, groups.list_roots())


def _has_several_origins(samples: Iterable[Sample]) -> bool:
    return len({(sample.dataset_index, sample.is_draft) for sample in samples}) > 1


def _resolve_groups(dataset: Dataset, samples: Sequence[Sample], group_ids: list[int]) -> Dataset:
    """Give each class of each group of copies to the copy with the best labels.

    A person's labels precede a draft, then objects precede a background, then the first directory
    precedes later ones.
    """
    groups, splits_by_sample = defaultdict(list), defaultdict(set)
    for sample, group_id in zip(samples, group_ids, strict=True):
        groups[group_id].append(sample)
    for name, split in dataset.splits.items():
        for sample in split:
            splits_by_sample[sample].add(name)

    replacements: dict[Sample, Sample | None] = {}
    issues = list(dataset.problems)
    for group in filter(_has_several_origins, groups.values()):
        retained: list[tuple[Sample, set[str]]] = []
        for sample in sorted(group, key=lambda s: (s.is_draft, not len(s.boxes), s.dataset_index)):
            remainder: Sample | None = sample
            for original, splits in retained:
                # Between equal labels in different splits, the rules for leakage decide.
                is_superseded = sample.is_draft != original.is_draft or (
                    sample.dataset_index != original.dataset_index
                    and splits == splits_by_sample[sample]
                )
                if remainder and is_superseded:
                    previous, remainder = remainder, _subtract_classes(dataset, remainder, original)
                    if remainder is not previous:
                        replacements[sample] = remainder
                        issues.append(_make_issue(sample, original, is_skipped=remainder is None))
            if remainder:
                retained.append((remainder, splits_by_sample[sample]))
    if not replacements:
        return dataset
    return replace(dataset.replace_samples(replacements), problems=issues)


def _subtract_classes(dataset: Dataset, sample: Sample, original: Sample) -> Sample | None:
    """Return `sample` without the classes that `original` labels, or None if nothing is left."""
    is_labeled, is_taken = (s.get_labeled_mask(len(dataset.classes)) for s in (sample, original))
    if not (is_labeled & is_taken).any():
        return sample
    keep_mask = ~is_taken[sample.labels]
    # A person who labeled the image for the same task has rejected all other boxes of its draft.
    if sample.is_draft != original.is_draft or not np.any(keep_mask):
        return None
    return replace(sample.select_objects(keep_mask), labeled_classes=is_labeled & ~is_taken)


def _make_issue(sample: Sample, original: Sample, is_skipped: bool) -> DatasetIssue:
    kind = "an unreviewed draft" if sample.is_draft > original.is_draft else "a duplicate"
    action = "skipped" if is_skipped else "used only for the other classes"
    message = f"is {kind} of {original.path}, whose labels are used; {action}"
    return DatasetIssue(sample.path, message, _DUPLICATE_IMAGE, sample.path)
