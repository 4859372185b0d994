"""labelme and X-AnyLabeling: one JSON file per image, with shapes as points in pixels."""

import re
from functools import partial
from math import dist

import msgspec

from multibox.data.annotations import RawAnnotations, enclose_points
from multibox.data.file_index import File
from multibox.data.formats.class_lists import sort_classes
from multibox.data.formats.pairing import Sidecar, find_split_lists, read_sidecars, read_split_list
from multibox.data.formats.parsing import parse_label_json, read_json
from multibox.utils.errors import MultiboxError

_KEYS = re.compile(rb'"(imagePath|imageData)"\s*:|"shapes"\s*:\s*\[')
_SKIPPED_SHAPE_TYPES = ("point", "points", "line", "linestrip")
_SKIPPED_LABELS = ("__ignore__", "_background_")


class _Shape(msgspec.Struct, gc=False):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # absent from old files, which have only polygons
    difficult: bool | None = None


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[msgspec.Raw]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def is_label_file(file: File, head: bytes) -> bool:
    return head.startswith(b"{") and bool(_KEYS.search(head))


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template = "shape {}"
    read_sidecars(raw, files, partial(_open_sidecar, raw))
    sort_classes(raw)
    for split, file in find_split_lists(raw):
        raw.add_to_split(split, read_split_list(raw, file))


def _open_sidecar(raw: RawAnnotations, file: File) -> Sidecar:
    document = read_json(file, _Document)
    size = document.image_width or 0, document.image_height or 0
    return Sidecar(partial(_add_shapes, raw, file, document), document.image_path or "", size)


def _add_shapes(raw: RawAnnotations, file: File, document: _Document) -> None:
    for position, value in enumerate(document.shapes, 1):
        with raw.collect_errors(file):
            shape = parse_label_json(value, _Shape, f"{file}: shape {position}")
            _add_shape(raw, file, position, shape)


def _add_shape(raw: RawAnnotations, file: File, position: int, shape: _Shape) -> None:
    kind, points = shape.shape_type or "polygon", shape.points
    if kind in _SKIPPED_SHAPE_TYPES or shape.label in _SKIPPED_LABELS:
        raw.report_skipped_shape(file, f"shape {position} ({shape.label}, a {kind})")
        return
    if len(points) < 2 or (kind == "circle" and len(points) > 2):
        raise MultiboxError(f"{file}: shape {position} is a {kind} with {len(points)} points.")
    if kind == "circle":  # the center, and a point on the circumference
        (x, y), radius = points[0], dist(*points)
        points = [(x - radius, y - radius), (x + radius, y + radius)]
    box = enclose_points(*zip(*points, strict=True))
    raw.add_object(file, str(shape.label), box, position, bool(shape.difficult))
