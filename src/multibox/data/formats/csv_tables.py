"""CSV formats with one row per box, read by column name: TensorFlow CSV and Open Images.

A file with no header, such as keras-retinanet's, is read as TensorFlow CSV with inferred columns.
"""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import itemgetter

from multibox.data.annotations import RawAnnotations
from multibox.data.file_index import File
from multibox.data.formats.class_lists import sort_classes
from multibox.data.formats.pairing import Manifest, read_manifests
from multibox.data.formats.parsing import (
    MAX_MANIFEST_BYTES,
    parse_declared_size,
    parse_number,
    read_lines,
)
from multibox.data.naming import tokenize_name
from multibox.images.decode import IMAGE_SUFFIXES
from multibox.utils.errors import MultiboxError
from multibox.utils.names import normalize_name

# The accepted column names of each field, best first, in lowercase without punctuation.
_Schema = Mapping[str, tuple[str, ...]]

_BOX_FIELDS = ("xmin", "ymin", "xmax", "ymax")
_REQUIRED_FIELDS = ("image", "class", *_BOX_FIELDS)
_FIELDS = (*_REQUIRED_FIELDS, "width", "height", "crowd")
_TENSORFLOW_SCHEMA = {
    "image": ("filename", "file", "image", "imagename", "imagepath", "path", "imageid", "frame"),
    "class": ("class", "classname", "label", "category", "name", "classid"),
    "xmin": ("xmin", "x1"),
    "ymin": ("ymin", "y1"),
    "xmax": ("xmax", "x2"),
    "ymax": ("ymax", "y2"),
    "width": ("width",),
    "height": ("height",),
}
_OPEN_IMAGES_SCHEMA = {
    "image": ("imageid",),
    "class": ("classname", "labelname"),
    **{field: (field,) for field in _BOX_FIELDS},
    "crowd": ("isgroupof",),
}
# The column orders of files with no header, in order of preference.
_HEADERLESS_LAYOUTS = (
    ("image", *_BOX_FIELDS, "class"),  # keras-retinanet
    ("image", "class", *_BOX_FIELDS),
    ("image", *_BOX_FIELDS, "class", "width", "height"),  # SKU-110K
    ("image", "width", "height", "class", *_BOX_FIELDS),  # TensorFlow
)
_LAYOUT_SAMPLE_ROWS = 1000
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 11  # the header may follow a title, empty rows or Excel's `sep=;`
_DOTTED_CELL = re.compile(r'(?:^|[;\t|])[ "]*(-?\d*\.\d+)(?=[ "]*(?:[;\t|]|$))')
_THOUSANDS_POINT = re.compile(r"[1-9]\d?\.\d{3}")


def is_tensorflow(file: File, head: bytes) -> bool:
    if has_header(head, _TENSORFLOW_SCHEMA, _REQUIRED_FIELDS):
        return b"labelname" not in head[:8192].lower()  # only Open Images has this column
    with suppress(MultiboxError):
        return _infer_header(file, head.decode(errors="replace").splitlines()) is not None
    return False


def read_tensorflow(raw: RawAnnotations, files: list[File]) -> None:
    """Read TensorFlow CSV, which has class names and corners in pixels."""
    raw.is_xywh = raw.reading.box_format == "xywh"
    read_manifests(raw, files, partial(_read_table, _TENSORFLOW_SCHEMA, {}))
    if raw.row_count and raw.objects[:, :4].max() <= 1:
        raw.is_normalized = True
        message = "no coordinate exceeds 1; read as fractions of the image size"
        raw.report("boxes as fractions", files[0], message)
    sort_classes(raw)


def is_open_images(file: File, head: bytes) -> bool:
    return has_header(head, _OPEN_IMAGES_SCHEMA, _REQUIRED_FIELDS)


def read_open_images(raw: RawAnnotations, files: list[File]) -> None:
    """Read Open Images CSV, which has class codes such as `/m/01g317` and normalized corners."""
    raw.is_normalized, class_names = True, {}
    for file in raw.file_index.get_files(".csv"):  # such as `class-descriptions-boxable.csv`
        if file not in files and tokenize_name(file.stem) & {"descriptions", "classes"}:
            for _, row in _parse_rows(file, read_lines(file)):
                if len(row) > 1:  # the code and the name, in either order
                    code, name = sorted(row[:2], key=lambda cell: not cell.startswith("/"))
                    class_names[code.strip()] = name
    read_manifests(raw, files, partial(_read_table, _OPEN_IMAGES_SCHEMA, class_names))
    sort_classes(raw)


def _read_table(schema: _Schema, class_names: Mapping[str, str], manifest: Manifest) -> None:
    """Add the box of each row to `manifest`. `class_names` maps class codes to names."""
    raw, file, record_indices = manifest.raw, manifest.file, dict[str, int | None]()
    raw.position_template = "line {} for {image}"
    rows = read_fields(raw, file, schema, _FIELDS, _REQUIRED_FIELDS)
    for line_number, (image, label, *corners, width, height, crowd) in rows:
        if not (image := normalize_name(image)):
            raw.report_invalid(file, f"line {line_number} has no image name")
            continue
        if image not in record_indices:
            record_indices[image] = manifest.add_image(image, parse_declared_size(width, height))
        # A row with only an image name marks a background image.
        if (record_index := record_indices[image]) is not None and (label or any(corners)):
            cells = zip(corners, _BOX_FIELDS, strict=True)
            try:
                box = [parse_number(text, field, raw.is_normalized) for text, field in cells]
            except ValueError as error:
                manifest.report_invalid(record_index, f"line {line_number} {error}")
                continue
            if raw.is_xywh:
                box[2:] = box[0] + box[2], box[1] + box[3]
            name = class_names.get(label.strip(), label)
            is_crowd = crowd.strip().lower() in ("1", "1.0", "true")
            manifest.add_object(record_index, name, box, line_number, is_crowd)


def read_fields(
    raw: RawAnnotations, file: File, schema: _Schema, fields: Sequence[str], required: Sequence[str]
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield each row's line number and its cells for `fields`. Missing cells are empty."""
    lines = read_lines(file, MAX_MANIFEST_BYTES)
    if (start := _find_header(lines, schema, required)) is not None:
        rows, columns = _parse_rows(file, lines, start), _parse_header(lines[start])
        header = next(rows)[1]
    elif schema is _TENSORFLOW_SCHEMA and (inferred := _infer_header(file, lines)):
        start, header = inferred
        rows, columns = _parse_rows(file, lines, start), header
        raw.is_box_format_assumed = raw.reading.box_format is None
    else:
        raise _make_header_error(file, lines, schema, required)
    if "xmin" in schema and _detect_delimiter(lines[start]) != ",":
        _reject_thousands_points(file, lines)
    indices = [
        next((columns.index(name) for name in schema.get(field, ()) if name in columns), -1)
        for field in fields
    ]
    if duplicates := [header[i] for i in indices if i >= 0 and columns.count(columns[i]) > 1]:
        raise MultiboxError(f"{file}: has two columns named {duplicates[0]!r}.")
    get_cells, column_count = itemgetter(*indices), len(header)
    for line_number, row in rows:
        if row == header or not "".join(row).strip():
            continue
        if any(row[column_count:]) or "\n" in "".join(row[-1:]):
            raw.report_invalid(
                file,
                f"line {line_number} has {len(row)} cells; expected {column_count}. "
                "Quote cells that contain the delimiter, and check for unbalanced quotes",
            )
            continue
        # Pad with at least one empty cell, which index -1 selects for missing columns.
        yield line_number, get_cells(row + [""] * (max(column_count - len(row), 0) + 1))


def _parse_rows(file: File, lines: list[str], start: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) for `lines[start:]`, whose first line determines the delimiter."""
    stream = (f"{line}\n" for line in islice(lines, start, None))
    reader = csv.reader(stream, delimiter=_detect_delimiter(lines[start]), skipinitialspace=True)
    try:
        for row in reader:
            yield start + reader.line_num, row
    except csv.Error as error:
        raise MultiboxError(f"{file}: line {start + reader.line_num}: {error}.") from error


def _reject_thousands_points(file: File, lines: list[str]) -> None:
    """Raise if every point may be a thousands separator, as in a German spreadsheet's `1.250`."""
    cells = (cell for line in lines for cell in _DOTTED_CELL.findall(line))
    first = next(cells, "")
    if _THOUSANDS_POINT.fullmatch(first) and all(map(_THOUSANDS_POINT.fullmatch, cells)):
        raise MultiboxError(
            f"{file}: the point in {first!r} may be a decimal or a thousands separator. "
            "Save the file without thousands separators, or with commas as delimiters."
        )


def _infer_header(file: File, lines: list[str]) -> tuple[int, list[str]] | None:
    """Return the index of the first row and the column names, if `lines` are headerless boxes."""
    for start, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        cells = [cell for cell in _split_line(line) if cell.strip()]
        if cells and File(file.directory, cells[0].strip()).suffix in IMAGE_SUFFIXES:
            sample = islice(_parse_rows(file, lines, start), _LAYOUT_SAMPLE_ROWS)
            layout = _select_layout([row for _, row in sample if "".join(row[1:]).strip()])
            return (start, list(layout)) if layout else None
        if len(cells) > 1:  # an unknown header, rather than a title
            break
    return None


def _select_layout(rows: list[list[str]]) -> tuple[str, ...] | None:
    """Return the layout that most `rows` match. Numeric classes may match two layouts."""

    def is_match(layout: tuple[str, ...], row: list[str]) -> bool:
        cells = dict(zip(layout, row, strict=False))
        numbers = (cells.get(field, "") for field in layout if field not in ("image", "class"))
        return all(map(_NUMBER.fullmatch, numbers)) and not "".join(row[len(layout) :]).strip()

    def rank_layout(layout: tuple[str, ...]) -> tuple[int, int, int]:
        matches = [row for row in rows if len(row) >= len(layout) and is_match(layout, row)]
        # Classes have fewer distinct values than coordinates, and fewer digits.
        names = {row[layout.index("class")].strip() for row in matches}
        return len(matches), -len(names), -max(map(len, names), default=0)

    layout = max(_HEADERLESS_LAYOUTS, key=rank_layout)
    return layout if rank_layout(layout)[0] else None


def has_header(head: bytes, schema: _Schema, required: Sequence[str]) -> bool:
    lines = head[:8192].decode(errors="replace").splitlines()
    return _find_header(lines, schema, required) is not None


def _find_header(lines: list[str], schema: _Schema, required: Sequence[str]) -> int | None:
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        columns = set(_parse_header(line))
        if all(columns.intersection(schema[field]) for field in required):
            return index
    return None


def _detect_delimiter(line: str) -> str:
    return max(_DELIMITERS, key=line.count)


def _split_line(line: str) -> list[str]:
    reader = csv.reader([line[:8192]], delimiter=_detect_delimiter(line), skipinitialspace=True)
    return next(reader, [])


def _parse_header(line: str) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.lower()) for cell in _split_line(line)]


def _make_header_error(
    file: File, lines: list[str], schema: _Schema, required: Sequence[str]
) -> MultiboxError:
    header = max(lines[:_HEADER_SEARCH_LINES], key=lambda line: len(_parse_header(line)))
    if not header.strip():
        return MultiboxError(f"{file}: is empty.")
    actual = ", ".join(cell.strip() for cell in header[:400].split(_detect_delimiter(header)))
    expected = ", ".join(schema[field][0] for field in required)
    return MultiboxError(f"{file}: has the columns {actual}; expected {expected}.")
