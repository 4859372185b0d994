"""COCO: one JSON file per split, with images, categories and annotations linked by ids."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from multibox.boxes.ops import box_area
from multibox.data.annotations import (
    ANGLE,
    AREA,
    COLUMN_COUNT,
    CROWD,
    DIFFICULT,
    INVALID_NUMBER,
    LABEL,
    MAX_MAGNITUDE,
    POSITION,
    RawAnnotations,
    enclose_points,
    format_annotation_id,
)
from multibox.data.dataset import Dataset, Sample
from multibox.data.file_index import File
from multibox.data.formats.pairing import Manifest
from multibox.data.formats.parsing import parse_label_json, read_json
from multibox.data.formats.writing import (
    ConversionWarnings,
    assign_unique_stems,
    copy_image,
    round_values,
)
from multibox.data.naming import DEFAULT_SUBSET, infer_split, infer_subset_split
from multibox.data.reading import Reading
from multibox.utils.errors import MultiboxError
from multibox.utils.files import parse_json
from multibox.utils.names import casefold_name

IMAGE_DIRECTORY, LABEL_DIRECTORY = "images", "annotations"

_Id = int | str
_TABLE_KEY = re.compile(rb'"(images|annotations)"\s*:\s*\[')
_FILE_PREFIX = "instances_"
_ROBOFLOW_FILE = "_annotations.coco.json"  # lists only the images that were labeled


class _Image(msgspec.Struct, gc=False):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None
    background: Any = None  # set by `write_labels` on an image that is known to have no objects


class _Category(msgspec.Struct):
    id: _Id
    name: str | int
    supercategory: Any = None


class _Attributes(msgspec.Struct, gc=False):
    rotation: float | None = None
    difficult: bool | float | None = None


class _Annotation(msgspec.Struct, gc=False):
    """An object. Its `id` is used only in messages: tools duplicate or omit it."""

    image_id: _Id
    category_id: _Id
    bbox: tuple[float, ...] | None = None  # x, y, width, height
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")  # parsed only if `bbox` is missing
    area: float | None = None
    iscrowd: bool | float | None = None
    attributes: _Attributes | list | None = None
    id: Any = None


class _InvalidAnnotation(msgspec.Struct):
    """The fields that identify an annotation that does not match `_Annotation`."""

    image_id: Any = None
    id: Any = None


class _Document[A](msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[A] | None = None  # absent from COCO's test sets
    info: Any = None


def is_label_file(file: File, head: bytes) -> bool:
    is_label_studio = b'"result"' in head and b'"original_width"' in head  # also has `annotations`
    return head.startswith(b"{") and bool(_TABLE_KEY.search(head)) and not is_label_studio


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template, raw.is_xywh = "annotations[{}] for {image}", True
    subsets = {
        file: file.stem[len(_FILE_PREFIX) :]
        for file in files
        if casefold_name(file.name).startswith(_FILE_PREFIX)
    }
    splits = {
        f: _infer_file_split(raw, f, subsets) for f in files if not _is_other_task(f, subsets)
    }
    supercategories: set[str] = set()
    for file in sorted(splits, key=lambda file: splits[file] != "train"):  # train sets class order
        with raw.collect_errors(file):
            document, errors = _parse_document(file)
            if document.annotations is None:
                raw.report("files with no labels", file, "has no `annotations`; skipped")
                continue
            if (
                isinstance(info := document.info, dict)
                and info.get("contributor") == "Label Studio"
            ):
                raw.browser_label_files.add(file)
            _read_document(Manifest(raw, file), document, errors, splits[file])
            supercategories.update(
                str(c.supercategory) for c in document.categories if c.supercategory != c.name
            )
    _drop_unused_supercategories(raw, supercategories)
    _resolve_crowds(raw, files[0])


def get_split_path(split: str) -> str:
    """Return the path of the annotation file of `split`, relative to a written dataset's root."""
    return f"{LABEL_DIRECTORY}/{_FILE_PREFIX}{DEFAULT_SUBSET if split == 'all' else split}.json"


def write_labels(dataset: Dataset, root: Path, reading: Reading) -> ConversionWarnings:
    warnings = ConversionWarnings()
    stems = assign_unique_stems(dataset.samples, warnings)
    names = {sample: copy_image(sample, root / IMAGE_DIRECTORY, stems[sample]) for sample in stems}
    category_ids = _ensure_unique_ids(dataset.category_ids or [None] * len(dataset.classes))
    categories = [
        {"id": category_id, "name": name, "supercategory": ""}
        for category_id, name in zip(category_ids, dataset.classes, strict=True)
    ]
    (root / LABEL_DIRECTORY).mkdir()
    annotation_ids = count(1)  # pycocotools treats the id 0 as "unmatched"
    for split, samples in dataset.splits.items():
        images, annotations = [], []
        image_ids = _ensure_unique_ids([sample.image_id for sample in samples])
        for sample, image_id in zip(samples, image_ids, strict=True):
            (width, height), name = sample.size, names[sample]
            entry = {"id": image_id, "file_name": name, "width": width, "height": height}
            images.append(entry if len(sample.boxes) else entry | {"background": True})
            for fields in _format_objects(sample, category_ids):
                annotations.append({"id": next(annotation_ids), "image_id": image_id} | fields)
        tables = {"images": images, "categories": categories, "annotations": annotations}
        (root / get_split_path(split)).write_bytes(msgspec.json.encode({"info": {}, **tables}))
    warnings.add_count(
        "Difficult flags stored under `attributes`, which other evaluators ignore",
        sum(int(sample.difficult.sum()) for sample in stems),
    )
    return warnings


def _ensure_unique_ids(ids: Sequence[_Id | None]) -> Sequence[_Id | None]:
    """Return `ids` if they are complete and unique, or else new ids from 1."""
    return ids if None not in ids and len(set(ids)) == len(ids) else range(1, len(ids) + 1)


def _format_objects(sample: Sample, category_ids: Sequence[_Id | None]) -> Iterator[dict[str, Any]]:
    boxes = sample.boxes
    areas = round_values(box_area(boxes) if sample.areas is None else sample.areas)
    for row, box in enumerate(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])):
        yield {
            "category_id": category_ids[sample.labels[row]],
            "bbox": round_values(box),
            "area": areas[row],
            "iscrowd": int(sample.crowd[row]),
            "segmentation": [],  # required by CVAT's importer
        } | ({"attributes": {"difficult": True}} if sample.difficult[row] else {})


def _is_other_task(file: File, subsets: dict[File, str]) -> bool:
    """Return whether `file` is like `captions_val2017` next to `instances_val2017`."""
    return file not in subsets and any(
        other.directory == file.directory and file.stem.endswith(f"_{subset}")
        for other, subset in subsets.items()
    )


def _infer_file_split(raw: RawAnnotations, file: File, subsets: dict[File, str]) -> str | None:
    directory_split = next(iter(raw.infer_splits(file.directory)), None)
    if file in subsets and not directory_split:
        return infer_subset_split(subsets[file], subsets.values())
    return infer_split(file.stem) or directory_split


def _parse_document(file: File) -> tuple[_Document[_Annotation], dict[int, str]]:
    """Return the document, with placeholders for invalid annotations, and their errors by index."""
    with suppress(MultiboxError):  # a single pass, unless an annotation is invalid
        return read_json(file, _Document[_Annotation]), {}
    document = read_json(file, _Document[msgspec.Raw])
    annotations, errors = [], {}
    for row, value in enumerate(document.annotations or []):
        try:
            annotations.append(parse_label_json(value, _Annotation, "is invalid"))
        except MultiboxError as error:
            errors[row], fields = str(error), _InvalidAnnotation()
            with suppress(MultiboxError):
                fields = parse_label_json(value, _InvalidAnnotation, file)
            annotations.append(_Annotation(str(fields.image_id), "", id=fields.id))
    return _Document(document.images, document.categories, annotations, document.info), errors


def _read_document(
    manifest: Manifest, document: _Document[_Annotation], errors: dict[int, str], split: str | None
) -> None:
    """Add `document` to `manifest`, and report `errors` together with those found here."""
    raw, file, annotations = manifest.raw, manifest.file, document.annotations or []
    image_indices = _resolve_ids(file, annotations, "image_id", document.images, errors)
    categories = _resolve_ids(file, annotations, "category_id", document.categories, errors)
    table = _make_table(manifest, annotations, errors)
    labels = _add_categories(manifest, document.categories, set(categories.tolist()))
    table[:, LABEL] = np.append(labels, 0)[categories]
    ids = [a.id if isinstance(a.id, int | str) else None for a in annotations]
    annotations.clear()  # frees the largest allocation

    no_record = len(document.images)
    record_indices = np.full(no_record + 1, no_record)  # the last is for unknown image ids
    for index, entry in enumerate(document.images):
        if image := manifest.find_image(entry.file_name, match_stem=False):
            size = entry.width or 0, entry.height or 0
            is_labeled = entry.background is True or file.name == _ROBOFLOW_FILE
            record_indices[index] = manifest.add_image(
                image, size, split, entry.id, annotation_ids=ids, may_be_unlabeled=not is_labeled
            )
        else:
            raw.report_missing_image(file, entry.file_name)
    record_indices = record_indices[image_indices]
    for row, error in sorted(errors.items()):
        message = f"annotations[{row}]{format_annotation_id(ids[row])} {error}"
        if record_indices[row] == no_record:
            raw.report_invalid(file, message, None, ids[row])
        else:
            manifest.report_invalid(record_indices[row], message, ids[row])
        record_indices[row] = no_record
    manifest.add_rows(table, record_indices)
    del table  # before `close` makes a sorted copy
    manifest.close()


def _make_table(
    manifest: Manifest, annotations: list[_Annotation], errors: dict[int, str]
) -> np.ndarray:
    """Return (N, COLUMN_COUNT) rows without labels. Invalid rows are added to `errors`."""
    table = np.zeros((len(annotations), COLUMN_COUNT))
    for row, annotation in enumerate(annotations):
        if not annotation.bbox:
            annotation.bbox = _enclose_polygons(manifest, row, annotation.segmentation)
        elif len(annotation.bbox) != 4:
            errors.setdefault(row, "has a bbox that is not four numbers")
            annotation.bbox = (0, 0, 0, 0)
        if isinstance(extra := annotation.attributes, _Attributes):
            table[row, ANGLE], table[row, DIFFICULT] = extra.rotation or 0, extra.difficult or 0
    boxes = chain.from_iterable(map(attrgetter("bbox"), annotations))
    table[:, :4] = np.fromiter(boxes, np.float64, 4 * len(annotations)).reshape(-1, 4)
    table[:, POSITION] = np.arange(len(annotations))
    table[:, CROWD] = [annotation.iscrowd or 0 for annotation in annotations]
    table[:, AREA] = [annotation.area or 0 for annotation in annotations]
    for row in np.flatnonzero(~(abs(table) < MAX_MAGNITUDE).all(1)).tolist():
        errors.setdefault(row, INVALID_NUMBER)
        table[row] = 0
    table[:, 2:4] += table[:, :2]
    return table


def _enclose_polygons(manifest: Manifest, row: int, segmentation: msgspec.Raw) -> tuple[float, ...]:
    """Return the polygons' x, y, width and height, or an empty box that the repair step skips."""
    try:
        values = list(chain(*parse_json(bytes(segmentation), list[list[float]], manifest.file)))
    except MultiboxError:  # a run-length mask, or null
        values = []
    if len(values) < 6:
        return 0, 0, 0, 0
    message = f"annotations[{row}] has no bbox; using the bounds of its polygon"
    manifest.raw.report("boxes from polygons", manifest.file, message)
    x0, y0, x1, y1 = enclose_points(values[::2], values[1::2])
    return x0, y0, x1 - x0, y1 - y0


def _resolve_ids(
    file: File,
    annotations: list[_Annotation],
    field: str,
    entries: Sequence[_Image | _Category],
    errors: dict[int, str],
) -> np.ndarray:
    """Return the index in `entries` of each annotation's id `field`. 7 and "7" are the same id.

    An unknown id gives -1, and an entry in `errors`.
    """
    table_name = "images" if field == "image_id" else "categories"
    indices: dict[_Id, int] = {}
    for index, entry in enumerate(entries):
        if str(entry.id) in indices:
            raise MultiboxError(f"{file}: {table_name}[{index}] repeats the id {entry.id!r}.")
        indices[str(entry.id)] = indices[_normalize_id(entry.id)] = index
    ids = list(map(attrgetter(field), annotations))
    resolved = np.fromiter(map(indices.get, ids, repeat(-1)), np.intp, len(ids))
    for row in np.flatnonzero(resolved < 0).tolist():
        errors.setdefault(row, f"has the {field} {ids[row]!r}, which is not in `{table_name}`")
    return resolved


def _normalize_id(id_: _Id) -> _Id:
    return int(id_) if isinstance(id_, str) and re.fullmatch(r"0|[1-9][0-9]{0,17}", id_) else id_


def _add_categories(
    manifest: Manifest, categories: list[_Category], used_rows: set[int]
) -> np.ndarray:
    """Add the classes in id order, merged by name, and return the label of each category."""
    raw, ids = manifest.raw, [_normalize_id(category.id) for category in categories]
    labels = np.zeros(len(ids), np.intp)
    order = sorted(range(len(ids)), key=lambda row: (isinstance(ids[row], str), ids[row]))
    for row in order:
        name = str(categories[row].name)
        labels[row] = raw.add_class(name, f"{manifest.file}: categories[{row}]")
    names = list(raw.classes)
    for row in sorted(order, key=lambda row: row not in used_rows):  # prefer ids that are in use
        raw.category_ids.setdefault(names[labels[row]], ids[row])
    return labels


def _drop_unused_supercategories(raw: RawAnnotations, supercategories: set[str]) -> None:
    """Drop the categories that only group others, such as the one that Roboflow adds."""
    counts = np.bincount(raw.objects[:, LABEL].astype(np.intp), minlength=len(raw.classes))
    unused = [n for n, label in raw.classes.items() if n in supercategories and not counts[label]]
    for name in unused:
        raw.report("parent categories", raw.root, f"{name!r} is only a supercategory; skipped")
    if unused:
        raw.reindex_classes([name for name in raw.classes if name not in unused])


def _resolve_crowds(raw: RawAnnotations, file: File) -> None:
    """Apply `--crowd-as-objects`, or suggest it if most objects are crowds."""
    crowd = raw.objects[:, CROWD]
    if raw.reading.crowd_as_objects:
        crowd[:] = 0
    elif 2 * crowd.sum() > len(crowd):
        message = (
            f"{int(crowd.sum()):,} of {len(crowd):,} objects have iscrowd set, so training and "
            "evaluation ignore them. CVAT sets it on masks: use --crowd-as-objects to clear it"
        )
        raw.report("mostly crowds", file, message)
