"""Assignment of images to splits, and removal of images shared by training and evaluation."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from multibox.data.annotations import LABEL, ImageRecord, RawAnnotations
from multibox.data.dataset import Dataset, DatasetIssue, Sample
from multibox.data.file_index import File, compute_affinity, group_by_directory
from multibox.data.naming import STANDARD_SPLITS
from multibox.data.similarity import assign_content_ids
from multibox.utils.errors import MultiboxError

# If the label files of several splits annotate one image, the first of these is used.
_SPLIT_PRIORITY = (("test",), ("val",), ("train",), ("trainval",))
# (training split, evaluation split) pairs that must be disjoint. Trainval includes val by design.
_DISJOINT_SPLITS = (("train", "test"), ("trainval", "test"), ("val", "test"), ("train", "val"))


def assign_splits(raw: RawAnnotations) -> None:
    """Reduce `raw.records` to one record per image, each in at least one split."""
    by_image = defaultdict(list)
    for record in raw.records:
        by_image[record.image].append(record)
    directories = list(group_by_directory(raw.image_index.files))
    raw.records = [
        records[0] if len(records) == 1 else _merge_records(raw, records, directories)
        for records in by_image.values()
    ]
    unused = (i for i in raw.image_index.files if i not in by_image and i not in raw.skipped_images)
    for directory, images in group_by_directory(unused).items():
        message = f"{len(images):,} images have no labels, such as {images[0].name}; skipped"
        raw.report("folders with unlabelled pictures", directory, message, images[0])
    _apply_split_lists(raw)
    _assign_remaining_records(raw)


def sort_splits(splits: Mapping[str, list[Sample]]) -> dict[str, list[Sample]]:
    """Order `splits` as in `STANDARD_SPLITS`, followed by other names alphabetically."""
    return {name: splits[name] for name in (*STANDARD_SPLITS, *sorted(splits)) if name in splits}


def get_disjoint_split_pairs(dataset: Dataset) -> list[tuple[str, str]]:
    """Return the (training, evaluation) split pairs of `dataset` that must not share images."""
    return [pair for pair in _DISJOINT_SPLITS if dataset.splits.keys() >= set(pair)]


def remove_split_overlap(dataset: Dataset) -> Dataset:
    """Remove byte-identical images that are in both a training and an evaluation split.

    They are removed from the training split, unless that would remove more than half of it.
    """
    if not (pairs := get_disjoint_split_pairs(dataset)):
        return dataset
    samples, splits, issues = dataset.samples, dict(dataset.splits), list(dataset.problems)
    eval_samples = {sample for _, eval_split in pairs for sample in splits[eval_split]}
    ids = dict(zip(samples, assign_content_ids(samples, eval_samples), strict=True))
    for train_split, eval_split in pairs:
        eval_ids = {ids[sample] for sample in splits[eval_split]}
        shared_count = sum(ids[sample] in eval_ids for sample in splits[train_split])
        retained, pruned = eval_split, train_split
        if train_split != "val" and shared_count > len(splits[train_split]) / 2:
            retained, pruned = pruned, retained
        originals = {ids[sample]: sample for sample in splits[retained]}
        for sample in splits[pruned]:
            if original := originals.get(ids[sample]):
                relation = "also" if original is sample else f"identical to {original.path.name}"
                message = f"is {relation} in {retained}; removed from {pruned}"
                kind = "pictures shared between splits"
                issues.append(DatasetIssue(sample.path, message, kind, sample.path))
        splits[pruned] = [sample for sample in splits[pruned] if ids[sample] not in originals]
    splits = {name: split for name, split in splits.items() if split}
    return replace(dataset, splits=splits, problems=issues)


def _merge_records(
    raw: RawAnnotations, records: list[ImageRecord], image_directories: list[Path]
) -> ImageRecord:
    """Merge the `records` of one image. Raises if two of the same split disagree."""
    image = records[0].image
    affinities = {r: compute_affinity(r.file.directory, image.directory) for r in records}
    by_split: dict[tuple[str, ...], ImageRecord] = {}
    for record, affinity in affinities.items():
        # A label file with a nearer image directory refers to a missing image of the same name.
        if affinity < max(affinities.values()) and any(
            compute_affinity(record.file.directory, other) > affinity for other in image_directories
        ):
            raw.report_missing_image(record.file, image.name)
            continue
        first = by_split.setdefault(record.splits, record)
        if first is not record and _list_objects(raw, first) != _list_objects(raw, record):
            raise _make_conflict_error(first, record)
    merged = next((by_split[s] for s in _SPLIT_PRIORITY if s in by_split), by_split[max(by_split)])
    merged.splits = tuple(split for splits in by_split for split in splits)
    return merged


def _list_objects(raw: RawAnnotations, record: ImageRecord) -> list[list[float]]:
    return sorted(raw.objects[record.rows.start : record.rows.stop, : LABEL + 1].tolist())


def _make_conflict_error(first: ImageRecord, second: ImageRecord) -> MultiboxError:
    if first.file is second.file:
        ids = "" if first.image_id is None else f" (ids {first.image_id!r} and {second.image_id!r})"
        return MultiboxError(f"{first.file}: two entries{ids} refer to the image {first.image}.")
    return MultiboxError(
        f"{first.image} is labeled twice, by {first.file} and by {second.file}. "
        "Select a directory or file with --labels."
    )


def _apply_split_lists(raw: RawAnnotations) -> None:
    """Apply the split lists. Directory names still determine the splits that have no list."""
    splits_by_image: dict[File, dict[str, None]] = defaultdict(dict)
    for split, images in raw.split_lists.items():
        for image in images:
            splits_by_image[image][split] = None
    for record in raw.records if splits_by_image else ():
        unlisted = (split for split in record.splits if split not in raw.split_lists)
        record.splits = tuple(splits_by_image.get(record.image) or unlisted)


def _assign_remaining_records(raw: RawAnnotations) -> None:
    """Assign the records with no split to `all` or to `train`, or else skip them."""
    splits = {split for record in raw.records for split in record.splits}
    unassigned = [record for record in raw.records if not record.splits]
    # A single name may not be a split: `train` next to `bus` is a class, and `shapes` is a title.
    is_spurious = len(splits) == 1 and not raw.split_lists
    is_spurious &= splits.isdisjoint(STANDARD_SPLITS) or ("train" in splits and bool(unassigned))
    if not splits or is_spurious:
        for record in raw.records:
            record.splits = ("all",)
    elif unassigned and splits.isdisjoint({"train", "trainval"}):
        for record in unassigned:
            record.splits = ("train",)
        message = f"{len(unassigned):,} images not in {' or '.join(sorted(splits))}; used as train"
        raw.report("pictures in no split", raw.root, message)
    else:
        raw.records = [record for record in raw.records if record.splits]
        for record in unassigned:
            raw.report("pictures in no split", record.image, "is in no split; skipped")
