"""Pascal VOC: one XML file per image, and one image list per split."""

import re
from collections import Counter
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from multibox.data.annotations import RawAnnotations
from multibox.data.dataset import Dataset
from multibox.data.file_index import File
from multibox.data.formats.class_lists import sort_classes
from multibox.data.formats.pairing import Sidecar, find_split_lists, read_sidecars, read_split_list
from multibox.data.formats.parsing import parse_declared_size, parse_number, read_xml
from multibox.data.formats.writing import (
    ConversionWarnings,
    assign_unique_stems,
    convert_to_inclusive_boxes,
    copy_image,
    write_lines,
)
from multibox.data.naming import DEFAULT_SUBSET
from multibox.data.reading import Reading
from multibox.utils.errors import MultiboxError

IMAGE_DIRECTORY, LABEL_DIRECTORY, CLASS_LIST_FILE = "JPEGImages", "Annotations", "classes.txt"

_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
_BOX_FIELDS = tuple(f"<{tag}>" for tag in _BOX_TAGS)  # for error messages
_FLAGS = {"": 0, "0": 0, "0.0": 0, "false": 0, "unspecified": 0, "1": 1, "1.0": 1, "true": 1}
_ROOT_TAG = re.compile(rb"\A(\s*<[?!][^>]*>)*\s*<annotation[\s>/]")
_ZERO_BASE_MARKER = "multibox, counting from 0"  # stored in written files
# The tools with 0-based coordinates, by their text in <source><annotation> or <owner><name>.
_ZERO_BASED_TOOLS = {
    "Unknown": "CVAT",
    "Label Studio": "Label Studio",
    _ZERO_BASE_MARKER: "multibox",
}
_CHALLENGE_LISTS = re.compile(r"VOC(20(?:0[5-9]|1[0-2]))/ImageSets/Main$", re.IGNORECASE)


def is_label_file(file: File, head: bytes) -> bool:
    return bool(_ROOT_TAG.match(head))


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    tool_counts: Counter[str] = Counter()
    read_sidecars(raw, files, partial(_open_sidecar, raw, tool_counts))
    for tool, count in tool_counts.items():
        message = f"{count:,} files are from {tool}; read as 0-based (override with --voc-base 1)"
        raw.report("VOC that counts from 0", raw.root, message)
    sort_classes(raw)
    _read_splits(raw)


def get_split_path(split: str) -> str:
    """Return the path of the image list of `split`, relative to a written dataset's root."""
    return f"ImageSets/Main/{DEFAULT_SUBSET if split == 'all' else split}.txt"


def write_labels(dataset: Dataset, root: Path, reading: Reading) -> ConversionWarnings:
    warnings = ConversionWarnings()
    stems = assign_unique_stems(dataset.samples, warnings)
    offsets, source_lines = (1, 1, 0, 0), []
    if reading.voc_base == 0:
        offsets = (0, 0, 0, 0)
        source_lines = [f"  <source><annotation>{_ZERO_BASE_MARKER}</annotation></source>"]
    for sample, objects in convert_to_inclusive_boxes(stems, offsets, 6, warnings).items():
        name = copy_image(sample, root / IMAGE_DIRECTORY, stems[sample])
        width, height = sample.size
        lines = [
            "<annotation>",
            f"  <filename>{escape(name)}</filename>",
            *source_lines,
            f"  <size><width>{width}</width><height>{height}</height><depth>3</depth></size>",
        ]
        for box, label, difficult in objects:
            tags = (f"<{tag}>{value}</{tag}>" for tag, value in zip(_BOX_TAGS, box, strict=True))
            lines += [
                "  <object>",
                f"    <name>{escape(dataset.classes[label])}</name>",
                "    <pose>Unspecified</pose>",  # the VOC devkit requires pose and truncated
                "    <truncated>0</truncated>",
                f"    <difficult>{difficult:d}</difficult>",
                f"    <bndbox>{''.join(tags)}</bndbox>",
                "  </object>",
            ]
        write_lines(root / LABEL_DIRECTORY / f"{stems[sample]}.xml", [*lines, "</annotation>"])
    for split, samples in dataset.splits.items():
        write_lines(root / get_split_path(split), (stems[sample] for sample in samples))
    write_lines(root / CLASS_LIST_FILE, dataset.classes)
    return warnings


def _open_sidecar(raw: RawAnnotations, tool_counts: Counter[str], file: File) -> Sidecar:
    root = read_xml(file)
    if root.tag != "annotation":
        raise MultiboxError(f"{file}: not VOC XML: the root is <{root.tag}>, not <annotation>.")
    tool = _detect_zero_based_tool(root)
    is_from_cvat = tool == "CVAT"  # writes a file for every image of a task
    tool = tool if raw.reading.voc_base is None else None

    def add_objects() -> None:
        if tool:
            tool_counts[tool] += 1
        _read_objects(raw, file, root)

    size: tuple[float, float] = (0, 0)
    if (element := root.find("size")) is not None:
        size = parse_declared_size(element.findtext("width"), element.findtext("height"))
    # Tools with 0-based coordinates write continuous corners, not inclusive pixel indices.
    pixel_base = None if tool or raw.reading.voc_base == 0 else 1
    return Sidecar(
        add_objects, root.findtext("filename", "").strip(), size, pixel_base, is_from_cvat
    )


def _detect_zero_based_tool(root: Element) -> str | None:
    for parent, child in (("source", "annotation"), ("owner", "name")):
        text = "" if (element := root.find(parent)) is None else element.findtext(child, "")
        if tool := _ZERO_BASED_TOOLS.get(text.strip()):
            return tool
    return None


def _read_objects(raw: RawAnnotations, file: File, root: Element) -> None:
    for position, element in enumerate(root.findall("object"), 1):
        name, flag = element.findtext("name", ""), element.findtext("difficult", "")
        try:
            if (bndbox := element.find("bndbox")) is None:
                raise ValueError("has no <bndbox>")
            box = list(map(parse_number, map(bndbox.findtext, _BOX_TAGS), _BOX_FIELDS, strict=True))
            if (difficult := _FLAGS.get(flag.strip().lower())) is None:
                raise ValueError(f"has {flag!r} in <difficult>; expected 0 or 1")
            angle = _parse_rotation(element)
            raw.add_object(file, name, box, position, bool(difficult), angle=angle)
        except ValueError as error:
            raw.report_invalid(file, f"object {position} ({name!r}) {error}")
        except MultiboxError as error:
            raw.report_invalid(file, error)


def _parse_rotation(element: Element) -> float:
    """Return the rotation in degrees, which CVAT stores among an object's attributes."""
    attributes = element.find("attributes")
    for attribute in () if attributes is None else attributes:
        if attribute.findtext("name") == "rotation":
            return parse_number(attribute.findtext("value"), "<value>")
    return 0


def _read_splits(raw: RawAnnotations) -> None:
    """Read the split lists, except the challenge's test lists whose labels are not public."""
    lists = find_split_lists(raw)
    test_years = {file: _get_challenge_year(file) for split, file in lists if split == "test"}
    labeled = {record.image for record in raw.records}
    for split, file in lists:
        is_private = test_years.get(file) not in (None, "2007")
        images = [] if is_private and "2007" in test_years.values() else read_split_list(raw, file)
        if is_private and 2 * len(labeled.intersection(images)) <= len(images):
            raw.report("lists left out", file, "VOC test labels are public for 2007 only; skipped")
        else:
            raw.add_to_split(split, images)


def _get_challenge_year(split_list: File) -> str | None:
    match = _CHALLENGE_LISTS.search(split_list.directory.as_posix())
    return match[1] if match else None
