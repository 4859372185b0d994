"""Class list files, and their use to name and order the classes of a dataset."""

from pathlib import Path

import numpy as np

from multibox.data.annotations import LABEL, RawAnnotations
from multibox.data.file_index import File, compute_affinity, select_best
from multibox.data.formats.parsing import read_head, read_json, read_lines
from multibox.utils.errors import MultiboxError
from multibox.utils.names import casefold_name

# In order of preference. Names that end in `_classes.txt` rank after these.
CLASS_LIST_NAMES = (
    "labelmap.txt",
    "classes.txt",
    "labels.txt",
    "label_list.txt",
    "class_names.txt",
)

MAX_UNNAMED_CLASSES = 10_000
_MAX_UNUSED_INDICES = 100  # exceeding both this and the used count indicates a corrupt row
_BACKGROUND_NAMES = ("background", "__background__", "_background_", "__ignore__")

ClassLists = dict[File, dict[int, str]]  # class names by index, for each file


def read_class_names(file: File | Path) -> list[str]:
    """Read a text file with one name per line, CVAT's `labelmap.txt`, or a JSON label map.

    A label map is an object of names and indices, where index 0 is the background and is omitted.
    """
    if file.suffix.lower() == ".json":
        indices = read_json(file, dict[str, int])
        return sorted((name for name in indices if indices[name] > 0), key=indices.__getitem__)
    names = [name for line in read_lines(file) if (name := line.strip())]
    if casefold_name(file.name) == "labelmap.txt":  # name:color:parts:actions, with # comments
        return [name.rsplit(":", 3)[0] for name in names if not name.startswith("#")]
    return names


def is_class_list(file: File) -> bool:
    return (name := casefold_name(file.name)) in CLASS_LIST_NAMES or name.endswith("_classes.txt")


def find_class_lists(raw: RawAnnotations) -> list[File]:
    """Return the dataset's class list files, in order of preference."""
    if raw.reading.class_list is not None:
        return [File.from_path(raw.reading.class_list)]
    files = list(filter(is_class_list, raw.file_index.get_files(".txt")))
    standard = [f for name in CLASS_LIST_NAMES for f in files if casefold_name(f.name) == name]
    # Edge Impulse's `.labels` files are JSON annotations.
    named = [f for f in raw.file_index.get_files(".names", ".labels") if not _is_json_object(f)]
    return named + (standard or files)


def _is_json_object(file: File) -> bool:
    return read_head(file).startswith(b"{")


def read_class_lists(raw: RawAnnotations) -> ClassLists:
    return {file: dict(enumerate(read_class_names(file))) for file in find_class_lists(raw)}


def sort_classes(raw: RawAnnotations) -> None:
    """Order named classes as in the dataset's class list, and unlisted ones alphabetically."""
    names, labels = list(raw.classes), raw.objects[:, LABEL].astype(np.intp)
    used_names = {names[label] for label in np.flatnonzero(np.bincount(labels))}
    if not (files := find_class_lists(raw)):
        raw.reindex_classes(sorted(used_names))
        return
    listed_labels = dict.fromkeys(
        raw.add_class(name, files[0])
        for name in read_class_names(files[0])
        if name.lower() not in _BACKGROUND_NAMES or name in used_names
    )
    listed_names = list(map(list(raw.classes).__getitem__, listed_labels))
    unlisted_names = sorted(used_names.difference(listed_names))
    for name in unlisted_names:
        record = raw.find_record(int((labels == raw.classes[name]).argmax()))
        file, image = (record.file, record.image) if record else (files[0], None)
        message = f"the class {name!r} is not in {files[0].name}; added"
        raw.report("classes not in the list", file, message, image)
    raw.reindex_classes(listed_names + unlisted_names)


def resolve_class_indices(raw: RawAnnotations, class_lists: ClassLists) -> None:
    """Replace the class indices in `raw` by labels, using the list nearest to each label file."""
    indices = raw.objects[:, LABEL]
    is_valid = np.isfinite(indices) & (indices >= 0) & (indices == indices.round())
    raw.check_objects(is_valid, "has a class index that is not a non-negative integer")
    indices[~raw.get_valid_mask()] = 0
    class_lists = class_lists or _make_numeric_class_list(raw)
    files, directories = list(class_lists), dict.fromkeys(r.file.directory for r in raw.records)
    list_indices = {d: files.index(_find_nearest_list(d, class_lists)) for d in directories}
    row_list_indices = np.repeat(
        [list_indices[record.file.directory] for record in raw.records],
        np.array([len(record.rows) for record in raw.records], np.intp),
    )
    for list_index in sorted(set(list_indices.values())):
        names = class_lists[file := files[list_index]]
        labels = {index: raw.add_class(names[index], file) for index in sorted(names)}
        if len(set(labels.values())) < len(labels):
            raw.report(
                "repeated class names", file, "has duplicate names; their classes are merged"
            )
        is_selected, is_known = row_list_indices == list_index, np.isin(indices, list(labels))
        message = (
            f"has class {{label}}, but {file} has only {len(labels):,} classes, indexed from 0"
        )
        raw.check_objects(is_known | ~is_selected, message)
        used, inverse = np.unique(indices[is_selected], return_inverse=True)
        indices[is_selected] = np.array([labels.get(index, 0) for index in used.tolist()])[inverse]


def _make_numeric_class_list(raw: RawAnnotations) -> ClassLists:
    """Return a class list that names each class by its index."""
    indices = raw.objects[:, LABEL]
    count, used_count = indices.max(initial=-1) + 1, len(np.unique(indices))
    if count > MAX_UNNAMED_CLASSES or count - used_count > max(_MAX_UNUSED_INDICES, used_count):
        raw.check_objects(
            indices < min(used_count + max(_MAX_UNUSED_INDICES, used_count), MAX_UNNAMED_CLASSES),
            f"has class {{label}}, but only {used_count:,} class indices are in use. "
            "Correct it, or pass --class-list FILE",
        )
        count = indices[raw.get_valid_mask()].max(initial=0) + 1
    raw.report("unnamed classes", raw.root, "no class list was found; classes are named by index")
    return {File.from_path(raw.root): {index: str(index) for index in range(int(count))}}


def _find_nearest_list(directory: Path, class_lists: ClassLists) -> File:
    first, *others = select_best(class_lists, lambda f: compute_affinity(directory, f.directory))
    for other in others:
        if class_lists[other] != class_lists[first]:
            raise MultiboxError(
                f"{first} and {other} list different classes. Select one with --class-list FILE."
            )
    return first
