"""Selection of the training split, and of a held-out validation set."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import ceil

import numpy as np

from multibox.data.dataset import Dataset, Sample
from multibox.data.reading import Reading
from multibox.data.repair.images import verify_images
from multibox.data.similarity import assign_content_ids
from multibox.data.splits.near_duplicates import group_near_duplicates
from multibox.data.splits.validation import (
    drop_cross_dataset_copies,
    drop_leaked_samples,
    prefer_reviewed_samples,
)
from multibox.utils.class_names import format_names
from multibox.utils.errors import MultiboxError

REVIEWED_SPLIT = "reviewed"  # as `--split`: the default splits, without drafts

_HOLDOUT_FRACTION, _MAX_REVIEWED_FRACTION = 0.1, 0.2
_MAX_HOLDOUT_SIZE = 200


def get_default_training_split(dataset: Dataset) -> str | None:
    """Return the name of the split that is trained on by default, or None if there is none."""
    # By VOC convention, training uses trainval if there is a test split.
    preferred = ("trainval", "train") if "test" in dataset.splits else ("train", "trainval")
    return next((name for name in (*preferred, "all", "val") if name in dataset.splits), None)


def select_training_split(dataset: Dataset, split: str | None = None) -> str:
    """Return `split` or the default training split. Raises if it cannot be trained on."""
    if split is not None and split.lower().startswith("test"):
        raise MultiboxError(f"--split {split}: a test split is never trained on.")
    if (name := split or get_default_training_split(dataset)) is None:
        others = [name for name in dataset.splits if not name.lower().startswith("test")]
        hint = f"Use `train --split {others[0]}`." if others else "It can be used with `eval`."
        raise MultiboxError(
            f"{dataset.root} has no training split, only {', '.join(dataset.splits)}. {hint}"
        )
    _check_has_objects(dataset, dataset.split(name), name)
    return name


def split_train_val(
    dataset: Dataset,
    split: str | None = None,
    seed: int = 0,
    is_seen: Callable[[Sample], bool] = lambda sample: False,
    reading: Reading | None = None,
) -> Dataset:
    """Return `dataset` with only the splits `train` and `val` (possibly empty), both verified.

    Test images are never included, and are decoded only to find their copies in other directories.
    `val` excludes the samples for which `is_seen` is true, which are those that the initial
    weights were trained on. It has drafts only if no reviewed image can be held out.
    """
    if split == REVIEWED_SPLIT and split not in dataset.splits:
        dataset, split = _drop_drafts(dataset), None
    name, test = select_training_split(dataset, split), dataset.splits.get("test", [])
    train = dataset.split(name)
    if split is not None:
        train = _exclude_samples(train, test)
    val = [sample for sample in dataset.splits.get("val", []) if not is_seen(sample)]
    _check_has_objects(dataset, train, name)
    dataset = verify_images(replace(dataset, splits={"train": train, "val": val}), reading=reading)
    train, val = dataset.splits.get("train", []), dataset.splits.get("val", [])

    pool = train  # the images that may be held out
    if split is not None:
        pool, val = [], _exclude_samples(val, train)
    elif name == "val" or (name == "trainval" and test):
        pool, val = val or train, []
    else:
        train = _exclude_samples(train, val)
    dataset = drop_cross_dataset_copies(replace(dataset, splits={"train": train, "val": val}), test)
    dataset = _add_holdout(drop_leaked_samples(dataset), pool, seed, is_seen)
    _check_has_objects(dataset, dataset.splits["train"], name)
    return dataset


def select_validation_samples(dataset: Dataset, samples: list[Sample]) -> list[Sample]:
    """Return the holdout of `samples` for the default seed, which may be empty."""
    return _select_holdout(dataset, samples, samples, 0, lambda sample: False)


def _drop_drafts(dataset: Dataset) -> Dataset:
    if not (drafts := {sample for sample in dataset.samples if sample.is_draft}):
        return dataset
    if len(drafts) == len(dataset.samples):
        raise MultiboxError(
            f"--split {REVIEWED_SPLIT}: all {len(drafts):,} images of {dataset.root} have "
            "unreviewed draft labels."
        )
    return dataset.drop_samples(drafts)


def _add_holdout(
    dataset: Dataset, pool: list[Sample], seed: int, is_seen: Callable[[Sample], bool]
) -> Dataset:
    """Move part of `pool` from train to val, for each source dataset that val does not cover."""
    train, val = dataset.splits["train"], dataset.splits["val"]
    trained_on, labeled_sources = set(train), {s.dataset_index for s in train if len(s.boxes)}
    pool = [sample for sample in pool if sample in trained_on]
    labeled = [sample for sample in pool if sample.dataset_index in labeled_sources]
    backgrounds = [sample for sample in pool if sample.dataset_index not in labeled_sources]

    def hold_out(candidates: list[Sample], val: list[Sample], max_size: int) -> list[Sample]:
        validated = {sample.dataset_index for sample in val}
        candidates = [sample for sample in candidates if sample.dataset_index not in validated]
        return _select_holdout(dataset, train, candidates, seed, is_seen, max_size)

    reviewed_val = [sample for sample in val if not sample.is_draft]
    holdout = hold_out([s for s in labeled if not s.is_draft], reviewed_val, _MAX_HOLDOUT_SIZE)
    if not any(len(sample.boxes) for sample in (*reviewed_val, *holdout) if not sample.is_draft):
        holdout += hold_out([s for s in labeled if s.is_draft], val, _MAX_HOLDOUT_SIZE)
    scored_count = len(prefer_reviewed_samples([*val, *holdout]))
    # Backgrounds are held out separately, so that they cannot displace the images with objects.
    holdout += hold_out(backgrounds, val, min(scored_count, _MAX_HOLDOUT_SIZE))
    val = prefer_reviewed_samples(list(dict.fromkeys([*val, *holdout])))
    return replace(dataset, splits={"train": _exclude_samples(train, holdout), "val": val})


def _get_holdout_size(train: list[Sample], candidates: list[Sample]) -> int:
    """Return a tenth of the candidates' source datasets, not counting drafts if possible."""
    sources = {sample.dataset_index for sample in candidates}
    has_drafts = any(sample.is_draft for sample in candidates)
    count = sum(s.dataset_index in sources and s.is_draft <= has_drafts for s in train)
    if has_drafts or not any(sample.is_draft for sample in train):
        return int(count * _HOLDOUT_FRACTION)
    # The few reviewed images must validate a model that the drafts train too.
    size = min(ceil(count * _MAX_REVIEWED_FRACTION), count // 2)
    return min(size, int(len(train) * _HOLDOUT_FRACTION))


def _select_holdout(
    dataset: Dataset,
    train: list[Sample],
    candidates: list[Sample],
    seed: int,
    is_seen: Callable[[Sample], bool],
    max_size: int = _MAX_HOLDOUT_SIZE,
) -> list[Sample]:
    """Return a seeded subset of `candidates`, together with their near-duplicates in `train`."""
    if not (target_size := min(_get_holdout_size(train, candidates), max_size)):
        return []
    samples = list(dict.fromkeys([*candidates, *train]))
    by_id = defaultdict(list)
    for sample, group_id in zip(samples, group_near_duplicates(dataset, samples), strict=True):
        by_id[group_id].append(sample)
    # A group's id is its lowest sample index, so these groups contain a candidate.
    groups = [g for i, g in by_id.items() if i < len(candidates) and not any(map(is_seen, g))]
    groups = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]

    holdout: set[Sample] = set()
    total_counts, holdout_counts = _count_images_per_class(samples), Counter[int]()
    # Groups larger than the target size, such as long video clips, are tried last.
    for group in sorted(groups, key=lambda group: max(len(group), target_size)):
        if len(holdout) >= target_size:
            break
        counts = _count_images_per_class(group)
        # Leave at least half of the images for training, overall and for each class.
        if 2 * (len(holdout) + len(group)) <= len(train) and all(
            2 * (holdout_counts[label] + counts[label]) <= total_counts[label] for label in counts
        ):
            holdout.update(group)
            holdout_counts += counts
    return [sample for sample in samples if sample in holdout]


def _count_images_per_class(samples: Iterable[Sample]) -> Counter[int]:
    return Counter(label for s in samples for label in set(s.labels[~s.crowd].tolist()))


def _exclude_samples(samples: list[Sample], excluded: list[Sample]) -> list[Sample]:
    """Return the `samples` that are not byte-identical to any sample in `excluded`."""
    if not excluded:
        return samples
    ids = assign_content_ids([*samples, *excluded])
    excluded_ids = set(ids[len(samples) :])
    return [sample for index, sample in enumerate(samples) if ids[index] not in excluded_ids]


def _check_has_objects(dataset: Dataset, samples: list[Sample], split: str) -> None:
    if all(sample.crowd.all() for sample in samples):
        has_crowds = any(sample.crowd.any() for sample in samples)
        hint = " All have iscrowd set: use --crowd-as-objects to clear it." if has_crowds else ""
        raise MultiboxError(
            f"{dataset.root}: the training images contain no objects (split {split!r}).{hint}"
        )
    crowd_labels = {label for s in samples if s.crowd.any() for label in s.labels[s.crowd].tolist()}
    if crowd_labels and (labels := crowd_labels - _count_images_per_class(samples).keys()):
        raise MultiboxError(
            f"{dataset.root}: every object of {format_names(dataset.classes[i] for i in labels)} "
            f"has iscrowd set (split {split!r}), so training would ignore it. CVAT sets it on "
            "masks: use --crowd-as-objects to clear it, or select other classes with --classes."
        )
