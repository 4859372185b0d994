"""CVAT XML: one file with the shapes of each image, or with tracks through a video."""

import re
from collections import Counter
from collections.abc import Sequence
from math import radians
from xml.etree.ElementTree import Element

from multibox.data.annotations import RawAnnotations, enclose_ellipse, enclose_points
from multibox.data.file_index import File
from multibox.data.formats.pairing import Manifest, read_manifests
from multibox.data.formats.parsing import parse_declared_size, parse_number, stream_xml
from multibox.data.naming import infer_subset_split

_ROOT_TAG = re.compile(rb"<annotations[\s>]")
_CHILD_TAG = re.compile(rb"<(meta|image|track)[\s>/]")
_SKIPPED_LABEL_TYPES = ("tag", "points", "polyline", "skeleton")


def is_label_file(file: File, head: bytes) -> bool:
    return bool(_ROOT_TAG.search(head, 0, 4096) and _CHILD_TAG.search(head))


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template = "shape {} of {image}"
    read_manifests(raw, files, _read_manifest)


def _read_manifest(manifest: Manifest) -> None:
    shape_counts, frame_records = Counter[str](), dict[str, int | None]()
    for element in stream_xml(manifest.file):
        if element.tag == "meta":
            for label in element.iterfind(".//labels/label"):
                if label.findtext("type") not in _SKIPPED_LABEL_TYPES:
                    manifest.raw.add_class(label.findtext("name", ""), manifest.file)
        elif element.tag == "image":
            _read_image(manifest, element)
        elif element.tag == "track":
            _read_track(manifest, element, frame_records, shape_counts)


def _read_image(manifest: Manifest, image: Element) -> None:
    name, size = image.get("name", ""), parse_declared_size(image.get("width"), image.get("height"))
    # A tag shows that the image was reviewed, even if it has no shapes.
    record_index = manifest.add_image(
        name, size, _get_split(image), may_be_unlabeled=not len(image)
    )
    if record_index is not None:
        for position, shape in enumerate(image, 1):
            _add_shape(manifest, record_index, name, position, shape, shape.get("label", ""))


def _read_track(
    manifest: Manifest, track: Element, records: dict[str, int | None], shape_counts: Counter[str]
) -> None:
    """Add the track's shape in each frame. `records` caches the record index by frame name."""
    label = track.get("label", "")
    for shape in track:  # includes interpolated frames; `outside` marks the end of the track
        if shape.get("outside") != "1" and (frame := shape.get("frame")):
            if (name := f"frame_{frame:0>6}") not in records:
                records[name] = manifest.add_image(name, split=_get_split(track))
            if (record_index := records[name]) is not None:
                shape_counts[name] += 1
                _add_shape(manifest, record_index, name, shape_counts[name], shape, label)


def _get_split(element: Element) -> str | None:
    return infer_subset_split(subset, ()) if (subset := element.get("subset")) else None


def _add_shape(
    manifest: Manifest, record_index: int, image: str, position: int, shape: Element, label: str
) -> None:
    try:
        box, angle = _parse_box(shape)
    except ValueError as error:
        manifest.report_invalid(record_index, f"shape {position} of {image} {error}")
        return
    if box:
        manifest.add_object(record_index, label, box, position, angle=angle)
    elif shape.tag != "tag":
        manifest.report_skipped_shape(record_index, f"shape {position} ({label}, {shape.tag})")


def _parse_box(shape: Element) -> tuple[Sequence[float], float]:
    """Return the box of `shape` (empty if it has no area), and the box's rotation in degrees."""

    def parse_attributes(*names: str) -> list[float]:
        return [parse_number(shape.get(name), name) for name in names]

    angle = parse_number(shape.get("rotation", "0"), "rotation")
    match shape.tag:
        case "box":
            return parse_attributes("xtl", "ytl", "xbr", "ybr"), angle
        case "polygon":
            points = [point.split(",") for point in shape.get("points", "").split(";")]
            if any(len(point) != 2 for point in points):
                raise ValueError("has invalid points; expected `x,y;x,y`")
            xs, ys = ([parse_number(point[axis], "points") for point in points] for axis in (0, 1))
            return enclose_points(xs, ys), 0
        case "ellipse":
            x, y, rx, ry = parse_attributes("cx", "cy", "rx", "ry")
            return enclose_ellipse(x, y, rx, ry, radians(angle)), 0
        case "mask":
            left, top, width, height = parse_attributes("left", "top", "width", "height")
            return (left, top, left + width, top + height), 0
    return (), 0
