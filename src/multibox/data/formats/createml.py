"""Create ML: a JSON list of images, with boxes as center, width and height in pixels."""

import re

import msgspec

from multibox.data.annotations import RawAnnotations
from multibox.data.file_index import File
from multibox.data.formats.class_lists import sort_classes
from multibox.data.formats.pairing import Manifest, read_manifests
from multibox.data.formats.parsing import parse_label_json, read_json
from multibox.utils.errors import MultiboxError

_OBJECT_KEY = re.compile(rb'"coordinates"\s*:\s*\{|"annotations?"\s*:\s*\[\s*\]')
_IMAGE_KEY = re.compile(rb'"image(filename)?"\s*:')


class _Coordinates(msgspec.Struct, gc=False):
    x: float
    y: float
    width: float
    height: float


class _Object(msgspec.Struct, gc=False):
    label: str | int
    coordinates: _Coordinates


class _Entry(msgspec.Struct, gc=False):
    """One image. Apple's documentation has used two names for each field."""

    image: str = ""
    imagefilename: str = ""
    annotations: list[msgspec.Raw] | None = None
    annotation: list[msgspec.Raw] | None = None


def is_label_file(file: File, head: bytes) -> bool:
    return head.startswith(b"[") and bool(_OBJECT_KEY.search(head) and _IMAGE_KEY.search(head))


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template = "object {} of {image}"
    read_manifests(raw, files, _read_manifest)
    sort_classes(raw)


def _read_manifest(manifest: Manifest) -> None:
    for index, value in enumerate(read_json(manifest.file, list[msgspec.Raw])):
        with manifest.raw.collect_errors(manifest.file):
            _read_entry(manifest, value, f"{manifest.file}: entry {index}")


def _read_entry(manifest: Manifest, value: msgspec.Raw, location: str) -> None:
    entry = parse_label_json(value, _Entry, location)
    if (objects := entry.annotation if entry.annotations is None else entry.annotations) is None:
        raise MultiboxError(f"{location} has no `annotations`.")
    if (record_index := manifest.add_image(entry.image or entry.imagefilename)) is None:
        return
    for position, object_value in enumerate(objects, 1):
        with manifest.collect_errors(record_index):
            item = parse_label_json(object_value, _Object, f"{location}, object {position}")
            x, y, width, height = msgspec.structs.astuple(item.coordinates)
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            manifest.add_object(record_index, str(item.label), box, position)
