"""Merging of several datasets by class name, with class selection and renaming."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from multibox.data.archives import is_archive
from multibox.data.background_directory import BACKGROUND_DIRECTORY, NO_FORMAT
from multibox.data.dataset import Dataset, DatasetIssue, InvalidLabelsError, Sample
from multibox.data.file_index import make_absolute
from multibox.data.loading import load_dataset
from multibox.data.reading import Reading
from multibox.data.repair.duplicates import resolve_identical_images
from multibox.data.similarity import assign_content_ids
from multibox.data.splits.assignment import remove_split_overlap, sort_splits
from multibox.data.splits.holdout import get_default_training_split
from multibox.utils.class_names import (
    Classes,
    Renames,
    find_classes,
    format_names,
    match_classes,
    parse_renames,
)
from multibox.utils.errors import MultiboxError, make_unknown_name_error
from multibox.utils.paths import StrPath

DataPaths = StrPath | Sequence[StrPath]


def resolve_data_paths(data: DataPaths) -> list[Path]:
    """Return the unique absolute paths in `data`."""
    paths = [data] if isinstance(data, str | os.PathLike) else data
    if not paths:
        raise MultiboxError("At least one dataset directory is required.")
    return list(dict.fromkeys(map(make_absolute, paths)))


def get_data_name(data: DataPaths) -> str:
    """Return the directory names in `data`, joined as in `helmets+vests`."""
    paths = resolve_data_paths(data)
    return "+".join(path.stem if is_archive(path) else path.resolve().name for path in paths)


def load_datasets(
    data: DataPaths,
    reading: Reading | None = None,
    *,
    classes: Classes | None = None,
    rename: Renames | None = None,
) -> Dataset:
    """Load one or more datasets, in any mix of formats, and merge them by class name.

    `rename` is applied first, then `classes` selects and orders the new names. Images whose
    objects are all removed remain as backgrounds. A directory without any objects holds
    backgrounds for the classes that it lists, or else for all classes.
    """
    renames = parse_renames(rename or {})
    datasets = _load_all(resolve_data_paths(data), reading)
    if len(datasets) == 1 and not classes and not renames:
        return datasets[0]
    names, label_maps = _merge_classes(datasets, renames)
    selected = find_classes(classes, names) if classes else range(len(names))
    selection_map = _make_label_map(selected, len(names))
    names = [names[label] for label in selected]
    remapped, labeled_masks = [], []
    for dataset, label_map in zip(datasets, label_maps, strict=True):
        new_labels = np.append(selection_map, -1)[label_map]
        remapped.append(_remap_classes(dataset, names, new_labels))
        if dataset.count_objects().any():
            # A class with no objects counts as unlabeled, since class lists often have extra names.
            labeled_masks.append(remapped[-1].count_objects() > 0)
        else:
            is_listed = np.isin(range(len(names)), new_labels)
            labeled_masks.append(is_listed | all(label < 0 for label in label_map))
    merged = remapped[0] if len(remapped) == 1 else _concatenate_datasets(remapped, labeled_masks)
    if not merged.count_objects().any():
        raise MultiboxError(f"{merged.root}: there are no objects of {format_names(names)}.")
    return merged


def drop_known_classes(dataset: Dataset, known_classes: Sequence[str]) -> Dataset:
    """Return `dataset` with only the classes that have objects and are not in `known_classes`."""
    matches, counts = match_classes(dataset.classes, known_classes), dataset.count_objects()
    selected = [label for label, match in enumerate(matches) if match is None and counts[label]]
    if not selected:
        raise MultiboxError(
            f"{dataset.root}: the model already has {format_names(dataset.classes)}, so there is "
            "no class to add. To fine-tune these classes, omit --keep-classes."
        )
    names = [dataset.classes[label] for label in selected]
    return _remap_classes(dataset, names, _make_label_map(selected, len(matches)))


def _load_all(paths: list[Path], reading: Reading | None) -> list[Dataset]:
    """Load each of `paths`, or raise an error with the invalid labels of all of them."""
    datasets, issues = [], []
    for path in paths:
        try:
            datasets.append(load_dataset(path, reading, allow_backgrounds=len(paths) > 1))
        except InvalidLabelsError as error:
            if len(paths) == 1:
                raise
            issues += error.issues
    if issues:
        raise InvalidLabelsError(issues, None)
    if not any(dataset.count_objects().any() for dataset in datasets):
        raise MultiboxError(f"None of {', '.join(map(str, paths))} has labels with objects.")
    if not (reading and reading.unlabelled_as_background):
        _check_unlabeled_directories(datasets)
    return datasets


def _check_unlabeled_directories(datasets: list[Dataset]) -> None:
    """Raise if a directory without label files has copies of images that contain objects."""
    unlabeled = {s: d for d in datasets if d.format == NO_FORMAT for s in d.samples}
    labeled = [s for d in datasets for s in d.samples if len(s.boxes)] if unlabeled else []
    samples = [*labeled, *unlabeled]
    for sample, content_id in zip(samples, assign_content_ids(samples, unlabeled), strict=True):
        if sample in unlabeled and content_id < len(labeled):
            raise MultiboxError(
                f"{unlabeled[sample].root} has no labels, and cannot be used as background: "
                f"{sample.path.name} is identical to {samples[content_id].path}, which has "
                "objects. Label it with `multibox label`, or pass --unlabelled-as-background."
            )


def _merge_classes(
    datasets: list[Dataset], renames: dict[str, str]
) -> tuple[list[str], list[list[int]]]:
    """Return the union of class names as first spelled, and each dataset's indices into it.

    A dataset without objects adds no class. The index of its unmatched classes is -1.
    """
    merged_names: list[str] = []
    label_maps, unused_renames = dict[int, list[int]](), dict(renames)
    has_objects = [bool(dataset.count_objects().any()) for dataset in datasets]
    for index in sorted(range(len(datasets)), key=lambda index: not has_objects[index]):
        names = list(datasets[index].classes)
        for old_name, label in zip(renames, match_classes(list(renames), names), strict=True):
            if label is not None:
                names[label] = renames[old_name]
                unused_renames.pop(old_name, None)
        unique_names, labels = list(dict.fromkeys(names)), {}
        for name, label in zip(
            unique_names, match_classes(unique_names, merged_names), strict=True
        ):
            if label is None and has_objects[index]:
                label = len(merged_names)
                merged_names.append(name)
            labels[name] = -1 if label is None else label
        label_maps[index] = [labels[name] for name in names]
    if unused_renames:
        known_names = dict.fromkeys(name for dataset in datasets for name in dataset.classes)
        raise make_unknown_name_error("class", next(iter(unused_renames)), known_names)
    return merged_names, [label_maps[index] for index in range(len(datasets))]


def _make_label_map(selected: Sequence[int], class_count: int) -> np.ndarray:
    """Return (class_count,) new labels: each label's index in `selected`, or -1 if absent."""
    label_map = np.full(class_count, -1)
    label_map[selected] = range(len(selected))
    return label_map


def _remap_classes(dataset: Dataset, names: list[str], label_map: np.ndarray) -> Dataset:
    """Relabel `dataset`. `label_map` gives each old label's index in `names`, or -1 to drop it."""
    old_labels = {new: old for old, new in enumerate(label_map.tolist())}
    # The old label of each new class. If the dataset lacks a class, it has no usable COCO ids.
    source_labels = [old_labels[label] for label in range(len(names)) if label in old_labels]

    def remap_sample(sample: Sample) -> Sample:
        labels, labeled_classes = label_map[sample.labels], None
        if sample.labeled_classes is not None:  # a merged class needs all of its old classes
            labeled_classes = ~np.isin(range(len(names)), label_map[~sample.labeled_classes])
            labeled_classes[labels[labels >= 0]] = True
        sample = replace(sample, labels=labels, labeled_classes=labeled_classes)
        return sample.select_objects(labels >= 0)

    samples = {sample: remap_sample(sample) for sample in dataset.samples}
    splits = {name: [samples[s] for s in split] for name, split in dataset.splits.items()}
    ids = dataset.category_ids if len(source_labels) == len(names) else None
    ids = ids and tuple(ids[label] for label in source_labels)
    return replace(dataset, classes=tuple(names), splits=splits, category_ids=ids)


def _concatenate_datasets(datasets: list[Dataset], labeled_masks: list[np.ndarray]) -> Dataset:
    """Merge the default training splits as `train`, and all other splits by name.

    `labeled_masks` has the (classes,) mask of the classes that each dataset annotates.
    """
    classes, issues = datasets[0].classes, []
    splits: dict[str, list[Sample]] = defaultdict(list)
    merged_split = "all" if all("all" in dataset.splits for dataset in datasets) else "train"
    for index, (dataset, is_labeled) in enumerate(zip(datasets, labeled_masks, strict=True)):
        issues += dataset.problems
        if missing := [classes[label] for label in np.flatnonzero(~is_labeled)]:
            message = f"{dataset.root.name} does not label {format_names(missing)}"
            issues.append(
                DatasetIssue(dataset.root, message, "classes that a folder does not label")
            )
        samples = {}
        for sample in dataset.samples:
            mask = is_labeled if missing else None
            if sample.labeled_classes is not None:
                mask = is_labeled & sample.labeled_classes
            samples[sample] = replace(sample, dataset_index=index, labeled_classes=mask)
        training_split = get_default_training_split(dataset)
        overlapping = ("train", "val") if training_split == "trainval" else ("trainval",)
        for name, split in dataset.splits.items():
            if name not in overlapping:
                merged_name = merged_split if name == training_split else name
                splits[merged_name] += [samples[sample] for sample in split]
    # First, because `train` logs only a few issues, and an unlabeled directory may be a mistake.
    issues.sort(key=lambda issue: issue.kind != BACKGROUND_DIRECTORY)
    root = datasets[0].root
    with suppress(ValueError):  # paths on different Windows drives have no common ancestor
        root = Path(os.path.commonpath([dataset.root for dataset in datasets]))
    formats = "+".join(dict.fromkeys(d.format for d in datasets if d.format != NO_FORMAT))
    merged = Dataset(root, formats, classes, sort_splits(splits), issues)
    return remove_split_overlap(resolve_identical_images(merged))
