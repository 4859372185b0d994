"""The five JSON files of the Jittor and PyTorch SSD tutorials, which refer to images by path."""

import json
from pathlib import Path

import msgspec

from multibox.data.annotations import ImageRecord, RawAnnotations
from multibox.data.dataset import Dataset
from multibox.data.file_index import File, make_absolute
from multibox.data.formats.parsing import parse_label_json, read_json
from multibox.data.formats.writing import ConversionWarnings, convert_to_inclusive_boxes
from multibox.data.naming import infer_split
from multibox.data.reading import Reading
from multibox.utils.errors import MultiboxError
from multibox.utils.names import casefold_name

_OBJECTS_SUFFIX, _IMAGES_SUFFIX, _LABEL_MAP = "_objects.json", "_images.json", "label_map.json"


class _Objects(msgspec.Struct):
    boxes: list[tuple[float, float, float, float]]  # inclusive 0-based pixel indices
    labels: list[int]
    difficulties: list[bool | float]


def is_label_file(file: File, head: bytes) -> bool:
    return casefold_name(file.name) in (f"train{_OBJECTS_SUFFIX}", f"test{_OBJECTS_SUFFIX}")


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    for file in files:
        label_map = _find_sibling(raw, file, _LABEL_MAP)
        indices = read_json(label_map, dict[str, int])
        names = sorted((name for name in indices if name != "background"), key=indices.__getitem__)
        labels = {indices[name]: raw.add_class(name, label_map) for name in names}
        image_list = _find_sibling(raw, file, file.name[: -len(_OBJECTS_SUFFIX)] + _IMAGES_SUFFIX)
        paths, entries = read_json(image_list, list[str]), read_json(file, list[msgspec.Raw])
        if len(paths) != len(entries):
            raise MultiboxError(
                f"{file}: has {len(entries):,} entries, but {image_list.name} has {len(paths):,}."
            )
        splits = (infer_split(file.stem) or "all",)
        for index, (path, entry) in enumerate(zip(paths, entries, strict=True)):
            if image := _find_image(raw, image_list, path):
                start = raw.row_count
                with raw.collect_errors(file, image):
                    _add_objects(raw, file, index, entry, labels)
                rows = range(start, raw.row_count)
                raw.records.append(ImageRecord(file, image, rows, splits, pixel_base=0))
            else:
                raw.report_missing_image(image_list, path)


def write_labels(dataset: Dataset, root: Path, reading: Reading) -> ConversionWarnings:
    if "background" in dataset.classes:
        raise MultiboxError("The tutorial format reserves the class name 'background'.")
    warnings = ConversionWarnings()
    test_split = next((split for split in ("test", "val") if split in dataset.splits), "")
    test = dict.fromkeys(dataset.splits.get(test_split, []))
    subsets = {"TRAIN": [sample for sample in dataset.samples if sample not in test], "TEST": test}
    if unsupported := [split for split in dataset.splits if split not in ("train", "test", "all")]:
        warnings.append(
            f"Splits not supported by the tutorial format: {', '.join(unsupported)}. "
            f"TEST is {test_split or 'empty'}, and TRAIN has all other images"
        )
    objects = convert_to_inclusive_boxes(dataset.samples, (0, 0, -1, -1), 0, warnings)
    indices = {name: index for index, name in enumerate(dataset.classes, 1)}
    documents: dict[str, object] = {_LABEL_MAP: indices | {"background": 0}}
    for subset, samples in subsets.items():
        documents[subset + _IMAGES_SUFFIX] = [str(sample.path) for sample in samples]
        documents[subset + _OBJECTS_SUFFIX] = [
            {
                "boxes": [box for box, _, _ in objects[sample]],
                "labels": [label + 1 for _, label, _ in objects[sample]],
                "difficulties": [int(difficult) for _, _, difficult in objects[sample]],
            }
            for sample in samples
        ]
    for name, document in documents.items():
        # ASCII, because the tutorials open these files in the system's default encoding.
        (root / name).write_text(json.dumps(document), "ascii")
    return warnings


def _find_sibling(raw: RawAnnotations, file: File, name: str) -> File:
    for other in raw.file_index.get_files(".json"):
        if other.directory == file.directory and casefold_name(other.name) == casefold_name(name):
            return other
    raise MultiboxError(f"{file}: requires {name} in the same directory.")


def _find_image(raw: RawAnnotations, image_list: File, path: str) -> File | None:
    index, full_path = raw.image_index, make_absolute(image_list.directory / path)
    image = None if raw.reading.images else index.find_by_path(full_path)
    return image or index.resolve_reference(path, image_list, match_stem=False)


def _add_objects(
    raw: RawAnnotations, file: File, index: int, value: msgspec.Raw, labels: dict[int, int]
) -> None:
    """Add the objects of the entry `value`, which is at `index` in `file`."""
    location = f"{file}: entry {index}"
    entry = parse_label_json(value, _Objects, location)
    if not len(entry.boxes) == len(entry.labels) == len(entry.difficulties):
        raise MultiboxError(f"{location} has unequal numbers of boxes, labels and difficulties.")
    objects = zip(entry.boxes, entry.labels, entry.difficulties, strict=True)
    for position, (box, label, difficult) in enumerate(objects, 1):
        if label not in labels:
            raise MultiboxError(f"{location} has the label {label}, which is not in {_LABEL_MAP}.")
        raw.add_object(file, labels[label], box, position, bool(difficult))
