"""Loading of a dataset directory, as exported by an annotation tool or a repository.

Loading indexes the files (`file_index`), parses the label files (`formats`), validates the
annotations against the images (`repair`) and assigns the images to splits (`splits`).
"""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from multibox.data.annotations import EMPTY_LABEL_FILE, MISSING_IMAGE, RawAnnotations
from multibox.data.archives import ARCHIVE_SUFFIX, extract_archives, is_archive
from multibox.data.background_directory import BACKGROUND_DIRECTORY, NO_FORMAT, read_backgrounds
from multibox.data.dataset import INVALID_LABEL, Dataset, DatasetIssue, InvalidLabelsError, Sample
from multibox.data.drafts import apply_review_states
from multibox.data.file_index import (
    File,
    FileIndex,
    ImageIndex,
    group_by_directory,
    make_absolute,
    select_files_under,
)
from multibox.data.formats import FORMATS, LABEL_SUFFIXES
from multibox.data.formats.detection import LabelFiles, detect_formats, guess_label_files
from multibox.data.formats.parsing import YAML_SUFFIXES
from multibox.data.formats.yolo_config import find_config_files
from multibox.data.partial_labels import apply_partial_labels
from multibox.data.reading import Reading
from multibox.data.repair import backgrounds
from multibox.data.repair.boxes import build_samples
from multibox.data.repair.duplicates import resolve_identical_images
from multibox.data.repair.format_selection import select_format
from multibox.data.repair.images import read_headers
from multibox.data.splits.assignment import assign_splits, remove_split_overlap, sort_splits
from multibox.utils.errors import MultiboxError, make_unknown_name_error
from multibox.utils.names import casefold_name
from multibox.utils.paths import StrPath

_UNSUPPORTED_IMAGE = "pictures of other kinds"  # a value of `DatasetIssue.kind`
_NO_OBJECT_KINDS = (EMPTY_LABEL_FILE, "unnamed classes", backgrounds.ASSUMED_BACKGROUND)
_UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".gif", ".jxl", ".jp2", ".jpe", ".pgm", ".ppm", ".pnm", ".psd", ".tga", ".exr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),  # camera raw formats
)


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Pause cycle collection, which takes a tenth of the loading time and frees nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_gc()
def load_dataset(
    path: StrPath, reading: Reading | None = None, *, allow_backgrounds: bool = False
) -> Dataset:
    """Read and repair the dataset in the directory `path`, without decoding its images.

    `path` may also be a zip file, or else a label file or a `data.yaml`, to select it among several
    in its directory. With `allow_backgrounds`, it need not have any objects or label files.
    """
    source = _index_dataset(make_absolute(path), reading or Reading())
    source.allows_backgrounds = allow_backgrounds
    selected, detected = _find_label_files(source)
    if not selected:
        return _build_dataset(source, NO_FORMAT, [], {})
    datasets, errors = [], {}
    for name, files in selected.items():
        try:
            datasets.append(_load_format(source, name, files, detected))
        except MultiboxError as error:
            errors[name] = error
    # A format that covers under half of the images cannot replace one that failed to load.
    if errors and all(2 * len(d.samples) < len(source.image_index.files) for d in datasets):
        raise next(iter(errors.values()))
    return datasets[0] if len(selected) == 1 else select_format(datasets, errors, selected)


def _index_dataset(path: Path, reading: Reading) -> RawAnnotations:
    """Return empty annotations with the file indexes built and the paths in `reading` resolved."""
    if reading.format is not None and reading.format not in FORMATS:
        raise make_unknown_name_error("format", reading.format, FORMATS)
    if not path.exists():
        raise MultiboxError(f"{path}: no such directory.")
    if is_archive(path):
        path = extract_archives([path])
    root = path if path.is_dir() else path.parent
    index = FileIndex(root)
    if path == root and (archives := index.get_files(ARCHIVE_SUFFIX)):
        # Archives are read only if they must hold the labels or the images, and not as backups.
        has_images = bool(index.images or reading.images)
        has_labels = bool(reading.labels or _has_labels(index))
        if not (has_images and has_labels):
            extracted = extract_archives([archive.path for archive in archives])
            if has_images or has_labels:
                index.add_directory(extracted)
            else:
                path, root, index = extracted, extracted, FileIndex(extracted)
    labels = _resolve_option("--labels", reading.labels or (None if path == root else path), root)
    images = _resolve_option("--images", reading.images, root)
    class_list = _resolve_option("--class-list", reading.class_list, root)
    if labels:
        directory = labels if labels.is_dir() else labels.parent
        index.add_directory(directory)
        labels = index.get_indexed_path(directory) / labels.relative_to(directory)
        if labels.suffix.lower() in YAML_SUFFIXES:  # a YOLO config describes its whole directory
            index = index.filter_files(lambda f: f.suffix not in YAML_SUFFIXES or f.path == labels)
            labels, reading = None, replace(reading, format="yolo")
    image_index = ImageIndex((FileIndex(images) if images else index).images)
    reading = replace(reading, labels=labels, images=images, class_list=class_list)
    return RawAnnotations(root, index, image_index, reading)


def _has_labels(index: FileIndex) -> bool:
    return bool(detect_formats(index.get_files(*LABEL_SUFFIXES), ImageIndex(index.images)))


def _resolve_option(option: str, path: StrPath | None, root: Path) -> Path | None:
    """Resolve the `path` given to `option` against `root`, or else the working directory."""
    if path is None:
        return None
    for candidate in (make_absolute(root / path), make_absolute(path)):
        if candidate.exists():
            return candidate
    raise MultiboxError(f"{option} {path}: not found in {root} or in the working directory.")


def _find_label_files(source: RawAnnotations) -> tuple[LabelFiles, LabelFiles]:
    """Return the label files that `--format` and `--labels` select, and all detected ones."""
    label_path, requested = source.reading.labels, source.reading.format

    def filter_by_path(files: list[File]) -> list[File]:
        return select_files_under(files, label_path) if label_path else files

    files = source.file_index.get_files(*LABEL_SUFFIXES)
    detected = detect_formats(files, source.image_index)
    selected = {
        name: matches
        for name in detected
        if requested in (None, name) and (matches := filter_by_path(detected[name]))
    }
    if not selected:  # pass undetectable files to a reader anyway, for a specific error message
        known = {file for group in detected.values() for file in group}
        unknown = [file for file in filter_by_path(files) if file not in known]
        if requested in (None, "yolo") and find_config_files(source):  # labels may be elsewhere
            selected = guess_label_files(unknown, source.image_index, "yolo") or {"yolo": []}
        else:
            selected = guess_label_files(unknown, source.image_index, requested)
    if not selected and not (source.allows_backgrounds and not detected and not label_path):
        formats = requested or f"any of these formats: {', '.join(FORMATS)}"
        raise MultiboxError(f"{label_path or source.root}: found no labels in {formats}.")
    return selected, detected


def _load_format(
    source: RawAnnotations, name: str, files: list[File], detected: LabelFiles
) -> Dataset:
    """Load the dataset from the label `files` of the format `name`.

    Invalid labels do not stop loading, so that `InvalidLabelsError` can list them all.
    """
    file_index = _exclude_other_label_sets(source.file_index, files, detected)
    raw = RawAnnotations(
        source.root, file_index, source.image_index, source.reading, source.allows_backgrounds
    )
    try:
        dataset = _build_dataset(raw, name, files, detected)
    except MultiboxError as error:  # likely a consequence of the invalid labels, if there are any
        if any(issue.kind == INVALID_LABEL for issue in raw.issues):
            raise InvalidLabelsError(raw.issues, None) from error
        raise
    if any(issue.kind == INVALID_LABEL for issue in raw.issues):
        raise InvalidLabelsError(dataset.problems, dataset)
    return dataset


def _build_dataset(
    raw: RawAnnotations, name: str, files: list[File], detected: LabelFiles
) -> Dataset:
    if name == NO_FORMAT:
        read_backgrounds(raw)
    else:
        FORMATS[name].read(raw, files)
    _report_unsupported_images(raw)
    apply_review_states(raw, files)
    if not raw.records:
        raise _make_no_images_error(raw, files)
    if raw.has_sidecars:
        other_files = (file for other in detected.keys() - {name} for file in detected[other])
        backgrounds.add_backgrounds(raw, other_files)
    backgrounds.drop_images_with_only_skipped_shapes(raw)
    assign_splits(raw)
    if raw.row_count:  # otherwise, the error is that there are no boxes
        backgrounds.drop_unfinished_records(raw)
    splits: dict[str, list[Sample]] = defaultdict(list)
    for record, sample in build_samples(raw, read_headers(raw)).items():
        for split in record.splits:
            splits[split].append(sample)
    ids = tuple(map(raw.category_ids.__getitem__, raw.classes)) if raw.category_ids else None
    dataset = Dataset(raw.root, name, tuple(raw.classes), sort_splits(splits), raw.issues, ids)
    dataset = apply_partial_labels(backgrounds.drop_unlabeled_duplicates(dataset))
    dataset = remove_split_overlap(resolve_identical_images(dataset))
    if raw.allows_backgrounds and dataset.splits and not _may_have_objects(raw, name):
        return _mark_as_backgrounds(dataset)
    return _check_classes(dataset)


def _may_have_objects(raw: RawAnnotations, name: str) -> bool:
    """Return whether the labels have objects, or are of an export that omits polygons."""
    is_task_export = name == "yolo" and any(record.may_be_unlabeled for record in raw.records)
    return bool(raw.row_count) or (is_task_export and not raw.reading.unlabelled_as_background)


def _mark_as_backgrounds(dataset: Dataset) -> Dataset:
    """Replace the issues that only say that an image has no objects by one for all images."""
    message = f"has no objects; its {len(dataset.samples):,} images are used as background"
    issues = [issue for issue in dataset.problems if issue.kind not in _NO_OBJECT_KINDS]
    issues.append(DatasetIssue(dataset.root, message, BACKGROUND_DIRECTORY))
    return replace(dataset, problems=issues)


def _exclude_other_label_sets(
    index: FileIndex, files: list[File], detected: LabelFiles
) -> FileIndex:
    """Remove from `index` the class and split lists stored with labels other than `files`."""

    def get_ancestors(group: list[File]) -> set[Path]:
        return {path for parent in group_by_directory(group) for path in (parent, *parent.parents)}

    if len(detected) < 2 and len(files) == sum(map(len, detected.values())):
        return index
    excluded = set().union(*map(get_ancestors, detected.values())) - get_ancestors(files)
    return index.filter_files(lambda file: file.directory not in excluded)


def _report_unsupported_images(raw: RawAnnotations) -> None:
    used_names = {file.name for file in raw.image_index.files}  # labels may give a GIF's path
    for suffix in _UNSUPPORTED_IMAGE_SUFFIXES:
        files = [file for file in raw.file_index.get_files(suffix) if file.name not in used_names]
        for directory, group in group_by_directory(files).items():
            message = f"{len(group):,} {suffix} files, such as {group[0].name}, are not supported"
            raw.report(_UNSUPPORTED_IMAGE, directory, f"{message}; convert them to JPEG or PNG")


def _make_no_images_error(raw: RawAnnotations, files: list[File]) -> MultiboxError:
    causes = [issue for issue in raw.issues if issue.kind in (MISSING_IMAGE, _UNSUPPORTED_IMAGE)]
    examples = {i.kind: f"{i.file}: {i.message.split(';')[0]}" for i in (causes or raw.issues)}
    detail = f" ({'; '.join(examples.values())})" if examples else ""
    if not causes:
        return MultiboxError(f"{files[0] if files else raw.root}: found no labeled images{detail}.")
    return MultiboxError(
        f"{raw.root}: found labels, but no images for them{detail}. "
        "Move the images into this directory, or pass --images DIRECTORY."
    )


def _check_classes(dataset: Dataset) -> Dataset:
    """Require at least one object, and report unused classes and names that differ by case."""
    root, counts, issues = dataset.root, dataset.count_objects(), list(dataset.problems)
    if not counts.any():
        hint = " CVAT's YOLO 1.1 export drops polygons." if dataset.format == "yolo" else ""
        detail = f" {issues[-1].file}: {issues[-1].message}." if issues else ""
        raise MultiboxError(f"{root}: the labels contain no usable boxes.{hint}{detail}")
    first_spellings: dict[str, str] = {}
    for name, count in zip(dataset.classes, counts, strict=True):
        if not count:
            issues.append(DatasetIssue(root, f"{name!r} has no objects", "unused classes"))
        if (other := first_spellings.setdefault(casefold_name(name), name)) != name:
            message = f"{other!r} and {name!r} differ only by case; kept as two classes"
            issues.append(DatasetIssue(root, message, "similar class names"))
    return replace(dataset, problems=issues)
