"""Ultralytics NDJSON: a dataset record, then one record per image with normalized YOLO rows."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from multibox.data.annotations import RawAnnotations, enclose_points
from multibox.data.archives import get_cache_path
from multibox.data.file_index import File
from multibox.data.formats.class_lists import (
    ClassLists,
    read_class_lists,
    resolve_class_indices,
)
from multibox.data.formats.pairing import Manifest, read_manifests
from multibox.data.formats.parsing import parse_label_json, read_json_lines
from multibox.data.formats.yolo_rows import check_normalized_boxes
from multibox.data.naming import infer_subset_split
from multibox.utils.errors import MultiboxError, summarize_error
from multibox.utils.files import open_output_file
from multibox.utils.names import sanitize_file_name
from multibox.utils.parallel import map_ordered
from multibox.utils.paths import get_cache_directory, split_path

logger = logging.getLogger(__name__)

_RECORD_TYPE = re.compile(rb'"type"\s*:\s*"(dataset|image)"')
# The keys of `annotations`, in order of preference. Pose rows start with a box.
_BOX_KEYS, _POLYGON_KEYS = ("boxes", "bboxes", "pose"), ("segments", "obb")
_MAX_IMAGE_BYTES = 256 << 20
_DOWNLOAD_TIMEOUT_SECONDS, _DOWNLOAD_THREADS = 30, 8


class _Record(msgspec.Struct, gc=False):
    type: Literal["dataset", "image"] = "image"
    # Fields of the dataset record.
    class_names: dict[int, str | int] | list[str | int] | None = None
    path: str | None = None  # the directory that contains `images/<split>`
    # Fields of an image record.
    file: str = ""
    url: str | None = None
    split: str | None = None
    width: float | None = None
    height: float | None = None
    annotations: dict[str, list[msgspec.Raw] | None] | None = None

    @property
    def split_name(self) -> str | None:
        return infer_subset_split(self.split.strip(), ()) if self.split else None


def is_label_file(file: File, head: bytes) -> bool:
    return bool(_RECORD_TYPE.search(head))


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template, raw.is_normalized = "object {} of {image}", True
    class_lists: ClassLists = {}
    remote_counts: Counter[File] = Counter()  # images that are available only by URL
    read_manifests(raw, files, lambda m: _read_manifest(m, class_lists, remote_counts))
    for file, count in remote_counts.items():
        message = (
            f"{count:,} images are listed only by URL. Pass --download-images to download them"
        )
        if not raw.records:
            raise MultiboxError(f"{file}: {message}, or --images DIRECTORY.")
        raw.report("remote images", file, message)
    check_normalized_boxes(raw)
    is_overridden = raw.reading.class_list or not class_lists
    resolve_class_indices(raw, read_class_lists(raw) if is_overridden else class_lists)


def _read_manifest(
    manifest: Manifest, class_lists: ClassLists, remote_counts: Counter[File]
) -> None:
    raw, file, records, base = manifest.raw, manifest.file, list[_Record](), "."
    for line_number, line in read_json_lines(file):
        with raw.collect_errors(file):
            record = parse_label_json(line, _Record, f"line {line_number}")
            if record.type == "dataset":
                base = record.path or base
                if names := record.class_names:
                    items = names.items() if isinstance(names, dict) else enumerate(names)
                    class_lists[file] = {index: str(name) for index, name in items}
            elif split_path(record.file):
                records.append(record)
            else:
                raise MultiboxError(f"line {line_number} has no `file`.")

    images = _find_images(manifest, records, base)
    if remote := [i for i, image in enumerate(images) if image is None and records[i].url]:
        if raw.reading.download_images:
            logger.info(
                "Fetching %d images of %s into %s.", len(remote), file, get_cache_directory()
            )
            paths = map_ordered(_download_image, (records[i] for i in remote), _DOWNLOAD_THREADS)
            for index, path in zip(remote, paths, strict=True):
                images[index] = raw.image_index.find_by_path(path)
        else:
            remote_counts[file] = len(remote)
    for record, image in zip(records, images, strict=True):
        if image is None:
            raw.report_missing_image(file, record.file)
        else:
            _add_record(manifest, record, image)


def _find_images(manifest: Manifest, records: list[_Record], base: str) -> list[File | None]:
    """Return each record's local image. A name that several records share needs a split match."""
    raw, images = manifest.raw, list[File | None]()
    name_counts = Counter(record.file for record in records)
    for record in records:
        name = record.file.strip()
        if name_counts[record.file] > 1 and not any(
            raw.infer_splits(image.directory) == (record.split_name,)
            for image in raw.image_index.find_by_name(split_path(name)[-1])
        ):
            images.append(None)
        else:
            images.append(manifest.find_image(f"{base}/images/{record.split or '.'}/{name}"))
    return images


def _add_record(manifest: Manifest, record: _Record, image: File) -> None:
    size, annotations = (record.width or 0, record.height or 0), record.annotations or {}
    record_index = manifest.add_image(image, size, record.split_name, may_be_unlabeled=True)
    assert record_index is not None
    key = next((key for key in _BOX_KEYS + _POLYGON_KEYS if annotations.get(key)), "")
    if not key and (others := [key for key, rows in annotations.items() if rows]):
        manifest.report_skipped_shape(record_index, f"`{others[0]}`")
    for position, value in enumerate(annotations.get(key) or (), 1):
        with manifest.collect_errors(record_index):
            row = parse_label_json(value, list[float], location := f"object {position}")
            box = _compute_box(key, row[1:], location)
            manifest.add_object(record_index, row[0], box, position)


def _compute_box(key: str, values: Sequence[float], location: str) -> Sequence[float]:
    if key in _POLYGON_KEYS and len(values) >= 6 and len(values) % 2 == 0:
        return enclose_points(values[::2], values[1::2])
    if key in _BOX_KEYS and (len(values) == 4 or (key == "pose" and len(values) > 4)):
        x, y, width, height = values[:4]
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    expected = "a box of four numbers" if key in _BOX_KEYS else "at least three x, y pairs"
    raise MultiboxError(
        f"{location} has {len(values)} numbers after its class; expected {expected}."
    )


def _download_image(record: _Record) -> Path:
    """Return the cached copy of `record.url`. Messages omit the URL, which may be signed."""
    from http.client import HTTPException
    from urllib.request import urlopen

    url = record.url or ""
    path = get_cache_path(url) / sanitize_file_name(split_path(record.file)[-1])
    if path.is_file():
        return path
    try:
        if not re.match(r"https?://\S+$", url, re.IGNORECASE):
            raise ValueError("its `url` is not a valid HTTP or HTTPS URL")
        with urlopen(url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_IMAGE_BYTES + 1)
            if len(content) > _MAX_IMAGE_BYTES:
                raise ValueError(f"it exceeds the size limit of {_MAX_IMAGE_BYTES >> 20} MB")
            if response.length:  # the bytes that Content-Length promised, but did not arrive
                raise ValueError("the response is truncated")
    except (OSError, ValueError, HTTPException) as error:
        raise MultiboxError(
            f"cannot download {record.file} ({summarize_error(error)}). "
            "If its URL has expired, export the dataset again."
        ) from error
    with open_output_file(path, overwrite=True, sync=False) as output:
        output.write(content)
    return path
