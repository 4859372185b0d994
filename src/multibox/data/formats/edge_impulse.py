"""Edge Impulse: `bounding_boxes.labels` or `info.labels`, with x, y, width and height in pixels."""

import re

import msgspec

from multibox.data.annotations import RawAnnotations
from multibox.data.file_index import File
from multibox.data.formats.class_lists import sort_classes
from multibox.data.formats.pairing import Manifest, read_manifests
from multibox.data.formats.parsing import parse_label_json, read_json
from multibox.data.naming import infer_split
from multibox.utils.errors import MultiboxError
from multibox.utils.names import casefold_name

_KEYS = re.compile(rb'"(boundingBoxes|files)"\s*:')


class _Box(msgspec.Struct, gc=False):
    label: str | int
    x: float
    y: float
    width: float
    height: float


class _Entry(msgspec.Struct, rename="camel", gc=False):
    path: str
    category: str | None = None  # training, testing, or split for unassigned images
    bounding_boxes: list[msgspec.Raw] | None = None


class _Document(msgspec.Struct, rename="camel"):
    bounding_boxes: dict[str, list[msgspec.Raw] | None] | None = None  # by image name
    files: list[_Entry] | None = None  # only in `info.labels`


def is_label_file(file: File, head: bytes) -> bool:
    is_named = casefold_name(file.name) == "bounding_boxes.labels"
    return is_named or (head.startswith(b"{") and bool(_KEYS.search(head)))


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template, raw.is_xywh = "box {} of {image}", True
    read_manifests(raw, files, _read_manifest)
    sort_classes(raw)


def _read_manifest(manifest: Manifest) -> None:
    document = read_json(manifest.file, _Document)
    if document.files is None and document.bounding_boxes is None:
        raise MultiboxError(f"{manifest.file}: has neither `boundingBoxes` nor `files`.")
    boxes_by_name = document.bounding_boxes or {}
    for entry in document.files or (_Entry(name, None, b) for name, b in boxes_by_name.items()):
        split = infer_split(entry.category or "")
        record_index = manifest.add_image(entry.path, split=split, may_be_unlabeled=True)
        if record_index is None:
            continue
        for position, value in enumerate(entry.bounding_boxes or (), 1):
            with manifest.collect_errors(record_index):
                box = parse_label_json(value, _Box, f"box {position}")
                corners = box.x, box.y, box.x + box.width, box.y + box.height
                manifest.add_object(record_index, str(box.label), corners, position)
