"""Exclusion of the validation images that would inflate a score, and warnings if they must stay."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from multibox.data.dataset import Dataset, DatasetIssue, Sample
from multibox.data.splits.near_duplicates import (
    NEAR_DUPLICATE,
    find_leaked_samples,
    get_leakage_warning,
    group_near_duplicates,
)

_MIN_VALIDATION_SIZE = 10  # images that must remain, unless they are at least half of the split


def drop_cross_dataset_copies(dataset: Dataset, test_samples: Sequence[Sample]) -> Dataset:
    """Drop the training images with a near-duplicate in another directory's val or test split.

    A directory that would lose over half of its training images loses none.
    """
    train, held_out = dataset.splits["train"], [*dataset.splits["val"], *test_samples]
    samples = [*held_out, *train]
    if not held_out or len({sample.dataset_index for sample in samples}) < 2:
        return dataset
    group_ids = group_near_duplicates(dataset, samples)  # a group's id is its lowest index
    originals = {
        sample: held_out[group_id]
        for sample, group_id in zip(train, group_ids[len(held_out) :], strict=True)
        if group_id < len(held_out) and held_out[group_id].dataset_index != sample.dataset_index
    }
    sizes, counts = (Counter(s.dataset_index for s in group) for group in (train, originals))
    issues = {
        sample: DatasetIssue(
            sample.path,
            f"is a near-duplicate of the held-out image {original.path}; not trained on",
            NEAR_DUPLICATE,
            sample.path,
        )
        for sample, original in originals.items()
        if 2 * counts[sample.dataset_index] <= sizes[sample.dataset_index]
    }
    splits = dataset.splits | {"train": [sample for sample in train if sample not in issues]}
    return replace(dataset, splits=splits, problems=[*dataset.problems, *issues.values()])


def drop_leaked_samples(dataset: Dataset) -> Dataset:
    """Drop the val images with a near-duplicate in train, unless too few would remain."""
    train, val = dataset.splits["train"], dataset.splits["val"]
    leaked = find_leaked_samples(dataset, train, val) if val else set()
    remaining = [sample for sample in val if sample not in leaked]
    is_enough = len(remaining) >= min(_MIN_VALIDATION_SIZE, len(val) / 2)
    if not (leaked and is_enough and any(len(sample.boxes) for sample in remaining)):
        return dataset
    message = f"images of val skipped for a near-duplicate in train: {len(leaked):,}"
    issues = [DatasetIssue(dataset.root, message, NEAR_DUPLICATE), *dataset.problems]
    return replace(dataset, splits={"train": train, "val": remaining}, problems=issues)


def prefer_reviewed_samples(samples: list[Sample]) -> list[Sample]:
    """Return the `samples` that are not drafts, or all of them if those have no objects."""
    reviewed = [sample for sample in samples if not sample.is_draft]
    return reviewed if any(len(sample.boxes) for sample in reviewed) else samples


def get_draft_warning(samples: Sequence[Sample]) -> str | None:
    """Return a warning if a score on `samples` would be measured against a model's labels."""
    if not (count := sum(sample.is_draft for sample in samples)):
        return None
    return (
        f"{count:,} of the {len(samples):,} evaluated images have unreviewed draft labels, so the "
        "mAP measures agreement with the drafting model, not accuracy."
    )


def list_score_warnings(
    dataset: Dataset, train_samples: Sequence[Sample], val_samples: Sequence[Sample]
) -> list[str]:
    """Return the reasons why a score on `val_samples` overstates the accuracy."""
    leakage_warning = get_leakage_warning(dataset, train_samples, val_samples, "val")
    return [warning for warning in (get_draft_warning(val_samples), leakage_warning) if warning]
