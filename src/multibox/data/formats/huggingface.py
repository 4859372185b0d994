"""Hugging Face datasets: `metadata.jsonl` next to images, or Parquet files that contain them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from multibox.data.annotations import LABEL, RawAnnotations
from multibox.data.archives import check_extracted_size, populate_cache
from multibox.data.file_index import File
from multibox.data.formats.class_lists import read_class_lists, resolve_class_indices, sort_classes
from multibox.data.formats.pairing import Manifest, read_manifests
from multibox.data.formats.parsing import parse_label_json, read_json, read_json_lines
from multibox.images.decode import IMAGE_SUFFIXES
from multibox.utils.dependencies import require_extra
from multibox.utils.errors import MultiboxError, summarize_error
from multibox.utils.names import PathAllocator, sanitize_file_name
from multibox.utils.paths import split_path

_Box = tuple[float, float, float, float]
# The documentation uses `categories`; most datasets `category`.
_CLASS_KEYS = ("category", "categories", "label", "labels", "category_id")
_OBJECT_COLUMNS = ("objects", "annotations")
_BATCH_ROWS = 32  # rows with images that are in memory at once
_NAMES_FILE = ".names.json"  # the file name of each row's extracted image


class _Entry(msgspec.Struct):
    file_name: str
    objects: Any


def is_label_file(file: File, head: bytes) -> bool:
    return b'"file_name"' in head and b'"bbox"' in head


def is_parquet(file: File, head: bytes) -> bool:
    return head.startswith(b"PAR1")


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template, raw.is_xywh = "line {} for {image}", raw.reading.box_format != "xyxy"
    read_manifests(raw, files, _read_json_lines)
    _resolve_classes(raw)


def read_parquet(raw: RawAnnotations, files: list[File]) -> None:
    require_extra("parquet", f"{files[0]}: reading Parquet")
    raw.position_template, raw.is_xywh = "row {} for {image}", raw.reading.box_format != "xyxy"
    raw.is_box_format_assumed = raw.reading.box_format is None
    class_names: list[str] = []  # from the files' metadata
    read_manifests(raw, files, lambda manifest: _read_parquet_file(manifest, class_names))
    if class_names:
        labels = dict.fromkeys(raw.add_class(name, files[0]) for name in class_names)
        names = list(raw.classes)
        raw.reindex_classes(list(dict.fromkeys([*(names[label] for label in labels), *names])))
    else:
        _resolve_classes(raw)


def _resolve_classes(raw: RawAnnotations) -> None:
    if all(map(str.isdecimal, raw.classes)):  # the categories are indices, not names
        indices, labels = np.array(list(map(float, raw.classes))), raw.objects[:, LABEL]
        labels[:], raw.classes = indices[labels.astype(np.intp)], {}
        resolve_class_indices(raw, read_class_lists(raw))
    else:
        sort_classes(raw)


def _read_json_lines(manifest: Manifest) -> None:
    for line_number, line in read_json_lines(manifest.file):
        with manifest.raw.collect_errors(manifest.file):
            entry = parse_label_json(line, _Entry, location := f"line {line_number}")
            _add_image(manifest, entry.file_name, entry.objects, line_number, location, [])


def _add_image(
    manifest: Manifest,
    image: File | str,
    objects: Any,
    position: int,
    location: str,
    class_names: list[str],
) -> None:
    """Add `image` and its `objects`. `class_names`, if not empty, names the class indices."""
    if (record_index := manifest.add_image(image)) is None:
        return
    if objects is None:  # a test split whose labels are not public
        manifest.skip_image(record_index, "has no `objects`")
        return
    with manifest.collect_errors(record_index):
        for name, (x0, y0, x1, y1), is_crowd in _parse_objects(objects, location):
            if class_names and isinstance(name, int):
                if not 0 <= name < len(class_names):
                    raise MultiboxError(
                        f"{location} has class {name}, but only {len(class_names)} are named."
                    )
                name = class_names[name]
            box = (x0, y0, x0 + x1, y0 + y1) if manifest.raw.is_xywh else (x0, y0, x1, y1)
            is_crowd = is_crowd and not manifest.raw.reading.crowd_as_objects
            manifest.add_object(record_index, str(name), box, position, is_crowd)


def _parse_objects(objects: Any, location: str) -> Iterator[tuple[int | str, _Box, bool]]:
    """Return (class, box, crowd flag) tuples from a list of objects, or from parallel lists."""
    try:
        if isinstance(objects, list):
            items = msgspec.convert(objects, list[dict[str, Any]])
            keys = {"bbox", *(key for item in items for key in item)}
            objects = {key: [item.get(key) for item in items] for key in keys}
        columns = msgspec.convert(objects, dict[str, Any])
        boxes = msgspec.convert(columns.get("bbox"), list[_Box], strict=False)
        names: Any = next((columns[key] for key in _CLASS_KEYS if columns.get(key)), [])
        names = msgspec.convert(names, list[int | str], strict=False)
        flags = msgspec.convert(columns.get("iscrowd") or [], list[bool | None], strict=False)
    except msgspec.ValidationError as error:
        raise MultiboxError(f"{location} has an invalid `bbox` or class ({error}).") from error
    if len(names) != len(boxes):
        raise MultiboxError(f"{location} has {len(boxes)} boxes, but {len(names)} classes.")
    return zip(names, boxes, map(bool, flags + [False] * len(boxes)), strict=False)


def _read_parquet_file(manifest: Manifest, all_class_names: list[str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = manifest.file
    try:
        with pq.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            check_extracted_size(file.path, sum(group.total_byte_size for group in groups))
            schema = table.schema_arrow
            column = next((name for name in _OBJECT_COLUMNS if name in schema.names), None)
            if column is None or {"image", "file_name"}.isdisjoint(schema.names):
                raise MultiboxError(
                    f"has the columns {', '.join(schema.names)}; expected `image` and `objects`."
                )
            class_names = _read_class_names(schema.metadata or {}, column)
            all_class_names += class_names
            images = _list_images(manifest, table)
            rows = zip(images, _iterate_column(table, column), strict=True)
            for row, (image, objects) in enumerate(rows):
                _add_image(manifest, image, objects, row, f"row {row}", class_names)
    except (pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:  # from the file system, not from the content
            raise
        raise MultiboxError(f"not a valid Parquet file ({summarize_error(error)}).") from error


def _iterate_column(table: Any, column: str) -> Iterator[Any]:
    for batch in table.iter_batches(_BATCH_ROWS, columns=[column], use_threads=False):
        yield from batch.column(0).to_pylist()


def _read_class_names(metadata: dict[bytes, bytes], column: str) -> list[str]:
    """Return the names of the `ClassLabel` feature, which `datasets` stores in the schema."""
    with suppress(ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        features = [(column, json.loads(metadata[b"huggingface"])["info"]["features"][column])]
        for key, feature in features:  # each release of `datasets` nests sequences differently
            if isinstance(feature, list):
                features += [(key, item) for item in feature]
            elif isinstance(feature, dict):
                if key in _CLASS_KEYS and "names" in feature:
                    return msgspec.convert(feature["names"], list[str])
                features += [(key if k == "feature" else k, item) for k, item in feature.items()]
    return []


def _list_images(manifest: Manifest, table: Any) -> list[File | str]:
    """Return the image of each row: a file extracted into the cache, or a name to look up."""
    if "image" not in table.schema_arrow.names:
        return list(map(str, _iterate_column(table, "file_name")))
    path = manifest.file.path
    key = repr((str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns))
    directory = populate_cache(key, lambda output: _extract_images(path, table, output))
    return [
        manifest.raw.image_index.add_file(File(directory, name)) if is_extracted else name
        for name, is_extracted in read_json(directory / _NAMES_FILE, list[tuple[str, bool]])
    ]


def _extract_images(path: Path, table: Any, directory: Path) -> None:
    allocator, names, byte_count = PathAllocator(), [], 0
    for row, value in enumerate(_iterate_column(table, "image")):
        fields = value if isinstance(value, dict) else {"bytes": value, "path": value}
        content, reference = fields.get("bytes"), fields.get("path")
        reference = reference if isinstance(reference, str) else ""
        if not isinstance(content, bytes):
            names.append((reference, False))
            continue
        byte_count += len(content)  # dictionary encoding hides repeats from the declared size
        check_extracted_size(path, byte_count)
        name = sanitize_file_name((split_path(reference) or (f"{path.stem}-{row}",))[-1])
        if Path(name).suffix.lower() not in IMAGE_SUFFIXES:
            name += _detect_suffix(content)
        name = allocator.allocate(Path(name)).name
        (directory / name).write_bytes(content)
        names.append((name, True))
    (directory / _NAMES_FILE).write_bytes(msgspec.json.encode(names))


def _detect_suffix(content: bytes) -> str:
    with suppress(OSError, ValueError, Image.DecompressionBombError):
        if (suffix := f".{Image.open(BytesIO(content)).format}".lower()) in IMAGE_SUFFIXES:
            return suffix
    return ".jpg"  # decoding goes by content, and reports an unreadable image
