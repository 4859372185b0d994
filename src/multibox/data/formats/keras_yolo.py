"""Keras-YOLO: one text file per split, with a line of the form `path box box ...` per image.

Each box is `x0,y0,x1,y1,class`: corners in pixels, and an index into the dataset's class list.
"""

import re

from multibox.data.annotations import RawAnnotations
from multibox.data.file_index import File
from multibox.data.formats.class_lists import read_class_lists, resolve_class_indices
from multibox.data.formats.pairing import Manifest, read_manifests
from multibox.data.formats.parsing import MAX_MANIFEST_BYTES, read_lines

_BOX_AFTER_PATH = re.compile(rb"\.[a-zA-Z]{3,4}\"?[ \t]+\"?(-?[\d.]+,){4}\d")
_FIRST_BOX = re.compile(r"\s-?[\d.]+,")  # marks the end of the path, which may contain spaces


def is_label_file(file: File, head: bytes) -> bool:
    return bool(_BOX_AFTER_PATH.search(head))


def read_labels(raw: RawAnnotations, files: list[File]) -> None:
    raw.position_template = "line {} for {image}"
    read_manifests(raw, files, _read_manifest)
    resolve_class_indices(raw, read_class_lists(raw))


def _read_manifest(manifest: Manifest) -> None:
    lines = read_lines(manifest.file, MAX_MANIFEST_BYTES)
    if not any(map(_FIRST_BOX.search, lines)):  # a list of unlabeled images
        manifest.raw.report("files with no labels", manifest.file, "has no boxes; skipped")
        return
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            _read_line(manifest, line, line_number)


def _read_line(manifest: Manifest, line: str, line_number: int) -> None:
    """Add the image of `line` and its boxes. An image with no boxes is a background."""
    path_end = match.start() if (match := _FIRST_BOX.search(line)) else len(line)
    if (record_index := manifest.add_image(line[:path_end])) is None:
        return
    for text in line[path_end:].split():
        try:
            x0, y0, x1, y1, class_index = map(float, text.split(","))
        except ValueError:
            manifest.report_invalid(
                record_index,
                f"line {line_number} has {text[:80]!r}; expected a box as "
                "x0,y0,x1,y1,class, with decimal points and no spaces",
            )
        else:
            manifest.add_object(record_index, class_index, (x0, y0, x1, y1), line_number)
