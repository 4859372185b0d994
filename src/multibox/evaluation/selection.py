"""Selection of the evaluation samples, excluding the images that the model was trained on."""

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from multibox.data.dataset import Dataset, Sample
from multibox.data.reading import Reading
from multibox.data.repair.images import verify_images
from multibox.data.splits.near_duplicates import find_leaked_samples
from multibox.data.splits.validation import get_draft_warning
from multibox.models.training_hashes import TrainingImageHashes
from multibox.utils.errors import MultiboxError

_PROBE_IMAGE_COUNT = 64  # images hashed to test whether the model was trained on a dataset at all


class Selection(NamedTuple):
    split: str
    samples: list[Sample]
    warnings: list[str]


def select_samples(
    dataset: Dataset,
    split: str | None,
    hashes: TrainingImageHashes,
    calibration_hashes: TrainingImageHashes | None = None,
) -> Selection:
    """Return all of `split`, or by default the held-out images of test, val or all.

    `hashes` are those of the training images, and `calibration_hashes` those of `calibrate`.
    """
    selection = _select_by_split(dataset, split, hashes)
    if not calibration_hashes:
        return selection
    name, samples, warnings = selection
    calibrated = set(compress(samples, calibration_hashes.contains_each(samples)))
    if split is None:
        samples = _skip_samples(samples, calibrated, "were used for calibration", warnings)
    if count := len(calibrated.intersection(samples)):
        warnings.append(
            f"Precision and recall are optimistic: the thresholds were calibrated on {count:,} of "
            "these images. The mAP does not depend on them."
        )
    return Selection(name, samples, warnings)


def _select_by_split(dataset: Dataset, split: str | None, hashes: TrainingImageHashes) -> Selection:
    if split is not None:
        samples = dataset.split(split)
        if not _has_objects(samples):
            raise MultiboxError(f"{dataset.root}: split {split!r} has no objects to evaluate.")
        count = sum(hashes.contains_each(samples))
        warning = f"The score is inflated: the model was trained on {count:,} of these images."
        return _create_selection(split, samples, [warning] if count else [])

    warnings = []
    for name in [*(name for name in ("test", "val") if name in dataset.splits), "all"]:
        samples = dataset.split(name)
        held_out = list(compress(samples, (not seen for seen in hashes.contains_each(samples))))
        if count := len(samples) - len(held_out):
            warnings.append(
                f"The model was trained on {count:,} of the {len(samples):,} images of split "
                f"{name!r}, so they are skipped. Pass --split {name} explicitly to include them."
            )
        if _has_objects(held_out):
            leaked = find_training_duplicates(dataset, held_out, hashes)
            if not _has_objects([sample for sample in held_out if sample not in leaked]):
                raise MultiboxError(
                    f"{dataset.root}: every labeled image of split {name!r} is a training image or "
                    "a near-duplicate of one, so the score would be inflated. Label other scenes, "
                    f"or use --split {name} to evaluate anyway."
                )
            return _create_selection(
                name, _skip_biased_samples(held_out, leaked, warnings), warnings
            )
        if held_out:
            warnings.append(f"Skipped split {name!r}: it has no objects to evaluate.")
    if _has_objects(dataset.samples):
        raise MultiboxError(
            f"The model was trained on every labeled image of {dataset.root}, so the score "
            "would be inflated. Use --split all to evaluate anyway."
        )
    raise MultiboxError(
        f"{dataset.root}: nothing to evaluate, as every object is difficult or a crowd region."
    )


def select_calibration_samples(
    dataset: Dataset, split: str | None, hashes: TrainingImageHashes
) -> Selection:
    """Return the held-out images of `split`, or by default all that are not in a test split.

    If the model was not trained on `dataset`, the default is `val`: it may have been trained on
    re-encoded copies of the training split, or its file may record no training images.
    """
    test_splits = [name for name in dataset.splits if name.lower().startswith("test")]
    test_samples = {sample for name in test_splits for sample in dataset.splits[name]}
    name, samples, warnings = split or "all", dataset.split(split or "all"), []
    if split in test_splits:
        warnings.append(f"The thresholds fit split {split!r}, which can no longer test them.")
    else:
        samples = [sample for sample in samples if sample not in test_samples]
    held_out = list(compress(samples, (not seen for seen in hashes.contains_each(samples))))
    if split is None and (val_samples := set(dataset.splits.get("val", ()))):
        if len(held_out) == len(samples):
            held_out = [sample for sample in held_out if sample in val_samples]
        name = "val" if val_samples.issuperset(held_out) else name
    if not _has_objects(held_out):
        raise MultiboxError(
            f"{dataset.root}: calibration needs labeled validation images, but split {name!r} has "
            "none that is neither a training image of the model nor a test image."
        )
    leaked = find_training_duplicates(dataset, held_out, hashes)
    return _create_selection(name, _skip_biased_samples(held_out, leaked, warnings), warnings)


def process_readable_samples[T](
    dataset: Dataset,
    select: Callable[[Dataset], Selection],
    process: Callable[[list[Sample]], T],
    reading: Reading | None,
) -> tuple[Dataset, Selection, T]:
    """Return `dataset` without unreadable images, its selection, and the result of `process`."""
    selection = select(dataset)
    try:
        return dataset, selection, process(selection.samples)
    except MultiboxError:  # corrupt images are rare, so they are searched for only after a failure
        dataset = verify_images(dataset, [selection.split], reading)
        selection = select(dataset)
        return dataset, selection, process(selection.samples)


def list_unused_dataset_warnings(paths: Sequence[Path], selection: Selection) -> list[str]:
    """Return a warning for each of the merged dataset `paths` that has no selected sample."""
    used_indices = {sample.dataset_index for sample in selection.samples}
    return [
        f"{path} is not evaluated: it contributes no images to split {selection.split!r}."
        for index, path in enumerate(paths)
        if index not in used_indices
    ]


def find_training_duplicates(
    dataset: Dataset, samples: Sequence[Sample], hashes: TrainingImageHashes
) -> set[Sample]:
    """Return the `samples` that are near-duplicates of other, training images in `dataset`."""
    selected = set(samples)
    unselected = [sample for sample in dataset.samples if sample not in selected]
    if not any(hashes.contains_each(unselected[:: 1 + len(unselected) // _PROBE_IMAGE_COUNT])):
        return set()
    training_samples = list(compress(unselected, hashes.contains_each(unselected)))
    return find_leaked_samples(dataset, training_samples, samples)


def _skip_biased_samples(
    samples: list[Sample], leaked: set[Sample], warnings: list[str]
) -> list[Sample]:
    """Drop drafts and `leaked` samples, unless no objects would remain. Extends `warnings`."""
    drafts = {sample for sample in samples if sample.is_draft}
    samples = _skip_samples(samples, drafts, "have unreviewed draft labels", warnings)
    return _skip_samples(samples, leaked, "have a near-duplicate in the training data", warnings)


def _skip_samples(
    samples: list[Sample], skipped: set[Sample], reason: str, warnings: list[str]
) -> list[Sample]:
    remaining = [sample for sample in samples if sample not in skipped]
    if not (count := len(samples) - len(remaining)) or not _has_objects(remaining):
        return samples
    warnings.append(f"Skipped the images that {reason}: {count:,} of {len(samples):,}.")
    return remaining


def _create_selection(split: str, samples: list[Sample], warnings: list[str]) -> Selection:
    draft_warning = get_draft_warning(samples)
    return Selection(split, samples, [*warnings, draft_warning] if draft_warning else warnings)


def _has_objects(samples: list[Sample]) -> bool:
    return any(not (sample.difficult | sample.crowd).all() for sample in samples)
