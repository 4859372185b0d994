"""YOLO: one text file per image, with a class index and a normalized box on each line."""

import re
from collections.abc import Collection
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from multibox.data.annotations import EMPTY_LABEL_FILE, RawAnnotations
from multibox.data.dataset import Dataset, Sample
from multibox.data.file_index import File, select_files_under
from multibox.data.formats.class_lists import CLASS_LIST_NAMES, resolve_class_indices
from multibox.data.formats.pairing import Sidecar, find_split_lists, read_sidecars, read_split_list
from multibox.data.formats.parsing import read_head
from multibox.data.formats.writing import (
    ConversionWarnings,
    assign_unique_stems,
    copy_image,
    write_lines,
)
from multibox.data.formats.yolo_config import (
    GENERATED_LISTS,
    find_config,
    select_class_lists,
    write_config,
)
from multibox.data.formats.yolo_rows import RowReader, check_normalized_boxes
from multibox.data.naming import STANDARD_SPLITS, get_series_pattern, make_natural_key
from multibox.data.reading import Reading
from multibox.data.splits.holdout import select_validation_samples
from multibox.utils.names import casefold_name

IMAGE_DIRECTORY = "images"
LABEL_DIRECTORY = "labels"
CONFIG_FILE = "data.yaml"

_ROW = re.compile(rb"\d+([.,]0*)?([ \t]+[-+.,\deE]+){4}")
_CVAT_DIRECTORY = re.compile(r"obj_.+_data")
_CVAT_LIST_PREFIX = b"data/images/"


def is_label_file(file: File, head: bytes) -> bool:
    return bool(_ROW.match(head))


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template, raw.is_normalized = "line {}", True
    config = find_config(raw)
    split_paths = list(config.split_paths) if config else []
    list_names = {
        *CLASS_LIST_NAMES,
        *GENERATED_LISTS,
        *(casefold_name(path.name) for _, path in split_paths),
    }
    files = files + _index_external_directories(raw, [path for _, path in split_paths])
    label_files = (file for file in files if casefold_name(file.name) not in list_names)
    reader = RowReader(raw, bool(config and config.has_keypoints))
    read_sidecars(raw, label_files, lambda file: Sidecar(partial(reader.read_file, file)))
    reader.resolve_long_rows()
    lists = [(split, f.path) for split, f in find_split_lists(raw)] if not split_paths else []
    split_paths += [(split, path) for split, path in lists if path.name not in GENERATED_LISTS]
    may_be_unlabeled = _is_task_export(raw, [path for _, path in split_paths])
    for record in raw.records:
        if not record.rows and record.image not in raw.skipped_images:
            record.may_be_unlabeled = may_be_unlabeled
            if not may_be_unlabeled:
                message = "is empty; the image is used as background"
                raw.report(EMPTY_LABEL_FILE, record.file, message, record.image)
    check_normalized_boxes(raw)
    resolve_class_indices(raw, select_class_lists(raw, config))
    for split, path in split_paths:
        raw.add_to_split(split, _list_split_images(raw, path))


def write_labels(dataset: Dataset, root: Path, reading: Reading) -> ConversionWarnings:
    warnings = ConversionWarnings()
    stems = assign_unique_stems(dataset.samples, warnings)
    splits = [split for split in ("train", "val", "test", "trainval") if split in dataset.splits]
    # An image is stored under the first of its splits. Other splits refer to it in a list file.
    subdirectories = {s: split for split in reversed(splits) for s in dataset.splits[split]}
    image_paths, duplicate_count = {}, 0
    for sample, stem in stems.items():
        subdirectory, rows = subdirectories.get(sample, ""), _format_rows(sample)
        name = copy_image(sample, root / IMAGE_DIRECTORY / subdirectory, stem)
        image_paths[sample] = Path(IMAGE_DIRECTORY, subdirectory, name).as_posix()
        write_lines(root / LABEL_DIRECTORY / subdirectory / f"{stem}.txt", dict.fromkeys(rows))
        duplicate_count += len(rows) - len(set(rows))
    split_paths: dict[str, str] = {split: f"{IMAGE_DIRECTORY}/{split}" for split in splits}
    for split in splits:
        if any(subdirectories[sample] != split for sample in dataset.splits[split]):
            split_paths[split] = name = f"{split}.txt"
            write_lines(root / name, (f"./{image_paths[s]}" for s in dataset.splits[split]))
    if "trainval" in splits and "train" in splits and "val" not in splits:
        split_paths["training"] = split_paths["train"]  # a generated list takes the key `train`
    for missing_split, samples in _generate_missing_splits(dataset).items():
        split_paths[missing_split] = name = f"generated_{missing_split}.txt"
        write_lines(root / name, (f"./{image_paths[sample]}" for sample in samples))
    write_config(root / CONFIG_FILE, dataset.classes, split_paths)
    warnings.add_count("Crowd regions skipped", sum(int(s.crowd.sum()) for s in stems))
    difficult_count = sum(int((s.difficult & ~s.crowd).sum()) for s in stems)
    warnings.add_count("Difficult objects written as ordinary objects", difficult_count)
    warnings.add_count("Duplicate boxes skipped", duplicate_count)
    if unsupported := dataset.splits.keys() - {*STANDARD_SPLITS, "all"}:
        warnings.append(f"Splits not supported by {CONFIG_FILE}: {', '.join(sorted(unsupported))}")
    return warnings


def split_by_name(names: Collection[str]) -> dict[str, list[str]]:
    """Return `train` and `val` names. `val` has the last tenth of each numbered series.

    Consecutive frames thus stay on one side. Neither is empty, so a single name is in both.
    """
    train: list[str] = []
    val: list[str] = []
    ordered = sorted(names, key=lambda name: (get_series_pattern(name), make_natural_key(name)))
    for _, group in groupby(ordered, get_series_pattern):
        series = list(group)
        val_count = (len(train) + len(val) + len(series)) // 10 - len(val)
        train += series[: len(series) - val_count]
        val += series[len(series) - val_count :]
    return (
        {"train": train, "val": val} if val else {"train": train[:-1] or train, "val": train[-1:]}
    )


def _generate_missing_splits(dataset: Dataset) -> dict[str, list[Sample]]:
    """Return the samples to list as `train` and `val`, both of which Ultralytics requires."""
    splits = dataset.splits
    if "train" in splits and "val" in splits:
        return {}
    reserved = {*splits.get("val", ()), *splits.get("test", ())}
    samples = splits.get("trainval") or splits.get("train") or dataset.samples
    samples = [sample for sample in samples if sample not in reserved]
    if "val" in splits:
        return {"train": samples}
    if not samples:
        return {"train": [], "val": splits["test"]}
    if holdout := dict.fromkeys(select_validation_samples(dataset, samples)):
        return {"train": [s for s in samples if s not in holdout], "val": list(holdout)}
    by_path = {str(sample.path): sample for sample in samples}  # too few, or a single video clip
    return {split: [by_path[p] for p in paths] for split, paths in split_by_name(by_path).items()}


def _is_task_export(raw: RawAnnotations, split_paths: list[Path]) -> bool:
    """Return whether CVAT or Label Studio wrote the labels, with a file for every image."""
    index = raw.file_index
    return (
        any(_CVAT_DIRECTORY.fullmatch(directory.name) for directory in index.directories)
        or any(p.is_file() and read_head(p).startswith(_CVAT_LIST_PREFIX) for p in split_paths)
        or any(casefold_name(file.name) == "notes.json" for file in index.get_files(".json"))
    )


def _format_rows(sample: Sample) -> list[str]:
    corners = sample.boxes[~sample.crowd].reshape(-1, 2, 2) / sample.size
    boxes = np.hstack([corners.mean(1), corners[:, 1] - corners[:, 0]]).tolist()
    return [
        " ".join([str(label), *(f"{value:.8f}" for value in box)])
        for label, box in zip(sample.labels[~sample.crowd].tolist(), boxes, strict=True)
    ]


def _index_external_directories(raw: RawAnnotations, paths: list[Path]) -> list[File]:
    """Index the directories in `paths` outside the dataset root, and return their label files."""
    index = raw.file_index
    image_count, text_count = len(index.images), len(index.get_files(".txt"))
    for path in () if raw.reading.images else paths:
        if path.is_dir() and not path.is_relative_to(raw.root):
            # By convention, the label path replaces the last `images` component with `labels`.
            label_path = Path(re.sub(r"(.*)/images(/|$)", r"\1/labels\2", path.as_posix()))
            for directory in filter(Path.is_dir, (path, label_path)):
                index.add_directory(directory)
    for image in index.images[image_count:]:
        raw.image_index.add_file(image)
    files = index.get_files(".txt")[text_count:]
    return [f for f in files if raw.image_index.has_name(f.stem) or is_label_file(f, read_head(f))]


def _list_split_images(raw: RawAnnotations, path: Path) -> list[File]:
    """Return the images of a split, given as a directory or as a list file."""
    if path.is_dir():
        return select_files_under(raw.image_index.files, raw.file_index.get_indexed_path(path))
    return read_split_list(raw, File.from_path(path))
