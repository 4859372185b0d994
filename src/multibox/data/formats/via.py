"""VGG Image Annotator 1 and 2: JSON exports, project files and CSV exports, in pixels."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from multibox.data.annotations import RawAnnotations, enclose_ellipse, enclose_points
from multibox.data.file_index import File
from multibox.data.formats.csv_tables import has_header, read_fields
from multibox.data.formats.pairing import Manifest
from multibox.data.formats.parsing import parse_label_json, read_json
from multibox.data.formats.regions import Region, read_regions
from multibox.utils.errors import MultiboxError
from multibox.utils.names import casefold_name, normalize_name

_KEYS = re.compile(rb'"(shape_attributes|file_attributes|base64_img_data|_via_img_metadata)"\s*:')
_CSV_SCHEMA = {
    "image": ("filename",),
    "shape": ("regionshapeattributes",),
    "attributes": ("regionattributes",),
}
_CSV_FIELDS = tuple(_CSV_SCHEMA)
_DEFAULT_CLASS = "object"


class _Shape(msgspec.Struct, gc=False):
    name: str
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    cx: float | None = None
    cy: float | None = None
    r: float | None = None
    rx: float | None = None
    ry: float | None = None
    theta: float | None = None  # radians
    all_points_x: list[float] = []
    all_points_y: list[float] = []


class _Region(msgspec.Struct, gc=False):
    shape_attributes: _Shape
    region_attributes: dict[str, Any] | None = None


class _Entry(msgspec.Struct, gc=False):
    filename: str
    regions: list[msgspec.Raw] | dict[str, msgspec.Raw] | None  # an object in version 1


def is_json(file: File, head: bytes) -> bool:
    return bool(_KEYS.search(head))


def is_csv(file: File, head: bytes) -> bool:
    return has_header(head, _CSV_SCHEMA, _CSV_FIELDS)


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    is_table = files[0].suffix == ".csv"
    raw.position_template = "line {} for {image}" if is_table else "region {} of {image}"
    read_regions(raw, files, _parse_csv if is_table else _parse_json)


def _parse_json(manifest: Manifest) -> Iterator[Region]:
    file, schema = manifest.file, dict[str, msgspec.Raw] | list[msgspec.Raw]
    entries: Any = read_json(file, schema)  # type: ignore[arg-type]
    if isinstance(entries, dict) and "_via_img_metadata" in entries:  # a project file
        entries = parse_label_json(entries["_via_img_metadata"], schema, file)
    for key, value in entries.items() if isinstance(entries, dict) else enumerate(entries):
        with manifest.raw.collect_errors(file):
            yield from _parse_entry(manifest, parse_label_json(value, _Entry, f"entry {key!r}"))


def _parse_entry(manifest: Manifest, entry: _Entry) -> Iterator[Region]:
    if (record_index := manifest.add_image(entry.filename, may_be_unlabeled=True)) is None:
        return
    values = entry.regions.values() if isinstance(entry.regions, dict) else entry.regions or ()
    for position, value in enumerate(values, 1):
        location = f"region {position}"
        with manifest.collect_errors(record_index):
            if region := parse_label_json(value, _Region | None, location):  # null if deleted
                yield from _convert_region(manifest, record_index, position, region, location)


def _parse_csv(manifest: Manifest) -> Iterator[Region]:
    record_indices: dict[str, int | None] = {}
    rows = read_fields(manifest.raw, manifest.file, _CSV_SCHEMA, _CSV_FIELDS, _CSV_FIELDS)
    for line_number, (image, shape, attributes) in rows:
        location = f"line {line_number}"
        if not (image := normalize_name(image)):
            manifest.raw.report_invalid(manifest.file, f"{location} has no image name")
            continue
        if image not in record_indices:
            record_indices[image] = manifest.add_image(image, may_be_unlabeled=True)
        if (record_index := record_indices[image]) is not None and shape.strip() != "{}":
            with manifest.collect_errors(record_index):
                region = _Region(
                    parse_label_json(shape, _Shape, location),
                    parse_label_json(attributes.strip() or "{}", dict[str, Any], location),
                )
                yield from _convert_region(manifest, record_index, line_number, region, location)


def _convert_region(
    manifest: Manifest, record_index: int, position: int, region: _Region, location: str
) -> Iterator[Region]:
    if box := _compute_box(region.shape_attributes, location):
        attributes = {
            casefold_name(name): values
            for name, value in (region.region_attributes or {}).items()
            if (values := _list_values(value))
        }
        yield Region(record_index, position, box, attributes, _DEFAULT_CLASS)
    else:
        manifest.report_skipped_shape(record_index, f"{location} ({region.shape_attributes.name})")


def _list_values(value: Any) -> list[str]:
    """Return the non-empty values of an attribute. A checkbox is an object of options and flags."""
    if isinstance(value, dict):
        value = [option for option, is_checked in value.items() if is_checked]
    items = value if isinstance(value, list) else [value]
    return [str(item) for item in items if item is not None and str(item).strip()]


def _compute_box(shape: _Shape, location: str) -> Sequence[float]:
    """Return the bounding box of `shape`, or () for a point or a line."""

    def get_fields(*names: str) -> list[float]:
        if missing := [name for name in names if getattr(shape, name) is None]:
            raise MultiboxError(f"{location} is a {shape.name} with no {', '.join(missing)}.")
        return [getattr(shape, name) for name in names]

    match casefold_name(shape.name):
        case "rect":
            x, y, width, height = get_fields("x", "y", "width", "height")
            return x, y, x + width, y + height
        case "circle":
            return enclose_ellipse(*get_fields("cx", "cy", "r", "r"))
        case "ellipse":
            x, y, radius_x, radius_y = get_fields("cx", "cy", "rx", "ry")
            return enclose_ellipse(x, y, radius_x, radius_y, shape.theta or 0)
        case "polygon":
            xs, ys = shape.all_points_x, shape.all_points_y
            if not xs or len(xs) != len(ys):
                raise MultiboxError(
                    f"{location} is a polygon with {len(xs)} x and {len(ys)} y values."
                )
            return enclose_points(xs, ys)
        case "point" | "polyline":
            return ()
    raise MultiboxError(f"{location} has the unknown shape {shape.name!r}.")
