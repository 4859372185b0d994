"""Parsing of YOLO label rows: boxes, polygons, and boxes with keypoints."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from multibox.data.annotations import RawAnnotations, enclose_points
from multibox.data.file_index import File
from multibox.data.formats.parsing import parse_number, read_lines
from multibox.utils.errors import MultiboxError

_MAX_OVERHANG = 1  # in image sizes; a corner farther outside the image must be in pixels
_MIN_KEYPOINT_ROW_FRACTION = 0.8  # below 1, because some keypoints are outside their boxes
_KEYPOINT_MARGIN = 0.02  # fraction of the image size by which a keypoint may be outside its box


class _LongRow(NamedTuple):
    """A row of more than six numbers, which is stored as a box until its meaning is resolved."""

    row: int
    file: File
    polygon_box: Sequence[float]  # the bounding box if the row is a polygon
    may_be_keypoints: bool
    must_be_keypoints: bool


class RowReader:
    """Adds the rows of label files to `raw`. Call `resolve_long_rows` after the last file."""

    def __init__(self, raw: RawAnnotations, has_keypoints: bool) -> None:
        self._raw = raw
        self._long_row_type = raw.reading.long_rows or ("keypoints" if has_keypoints else None)
        self._long_rows: dict[int, list[_LongRow]] = defaultdict(list)  # by value count

    def read_file(self, file: File) -> None:
        raw, seen_rows, has_extra_columns = self._raw, set(), False
        for line_number, line in enumerate(read_lines(file), 1):
            try:
                if not (values := _parse_row(file, line_number, line)):
                    continue
                if values in seen_rows:
                    raw.report("repeated rows", file, f"line {line_number} is a duplicate; skipped")
                    continue
                if len(values) > 6 and self._long_row_type != "keypoints":
                    long_row = _classify_long_row(raw.row_count, file, line_number, values)
                    self._long_rows[len(values)].append(long_row)
                elif len(values) < 5:
                    raise _make_row_error(file, line_number, values)
                elif len(values) > 5:
                    has_extra_columns = True
            except MultiboxError as error:
                raw.report_invalid(file, error)
                continue
            seen_rows.add(values)
            label, x, y, width, height = values[:5]
            dx, dy = width / 2, height / 2
            # Append directly, to avoid the overhead of `add_object` on every row.
            raw.table.fromlist([x - dx, y - dy, x + dx, y + dy, label, line_number, 0, 0, 0, 0])
        if has_extra_columns:
            raw.report("files with further columns", file, "only the first five columns are read")

    def resolve_long_rows(self) -> None:
        """Decide between polygons and keypoints. In a pose dataset, all rows have one length."""
        is_undecided = len(self._long_rows) == 1 and self._long_row_type is None
        issues: dict[File, tuple[str, str]] = {}
        for rows in self._long_rows.values():
            keypoint_count = sum(row.may_be_keypoints for row in rows)
            if any(row.must_be_keypoints for row in rows):
                issue = "files with keypoints", "has keypoints; only the boxes are read"
            elif is_undecided and keypoint_count >= _MIN_KEYPOINT_ROW_FRACTION * len(rows):
                raise MultiboxError(
                    f"{rows[0].file}: its long rows may be boxes with keypoints, or polygons. "
                    "Specify which with --long-rows keypoints|polygons."
                )
            else:
                self._raw.objects[[row.row for row in rows], :4] = [r.polygon_box for r in rows]
                issue = "files with polygons", "has polygons; using their bounding boxes"
            for row in rows:
                issues.setdefault(row.file, issue)
        for file, (kind, message) in issues.items():
            self._raw.report(kind, file, message)


def check_normalized_boxes(raw: RawAnnotations) -> None:
    """Report the boxes that cannot be fractions of the image size as invalid."""
    boxes = raw.objects[:, :4]
    raw.check_objects(np.isfinite(boxes).all(1), "has a number that is not finite")
    raw.check_objects(
        (abs(boxes - 0.5) <= 0.5 + _MAX_OVERHANG).all(1),
        "is far outside 0 to 1: YOLO coordinates are fractions of the image size, not pixels",
    )


def _classify_long_row(row: int, file: File, line_number: int, values: Sequence[float]) -> _LongRow:
    points = values[5:]  # as keypoints: x, y and an optional visibility of 0, 1 or 2
    has_visibility = len(points) % 3 == 0 and set(points[2::3]) <= {0, 1, 2}
    may_be_keypoints = has_visibility or (
        not _is_parallelogram(values[1:])
        and any(
            _contains_points(values[1:5], points[::stride], points[1::stride])
            for stride in (2, 3)
            if len(points) % stride == 0
        )
    )
    if len(values) % 2 == 0:  # a polygon row has an odd length
        if not may_be_keypoints:
            raise _make_row_error(file, line_number, values)
        return _LongRow(row, file, (), True, True)
    polygon_box = enclose_points(values[1::2], values[2::2])
    return _LongRow(row, file, polygon_box, may_be_keypoints, has_visibility and 2 in points[2::3])


def _contains_points(box: Sequence[float], xs: Sequence[float], ys: Sequence[float]) -> bool:
    """Return whether `box` is in the image and contains the points, except hidden ones at 0, 0."""
    x, y, width, height = box
    dx, dy = width / 2 + _KEYPOINT_MARGIN, height / 2 + _KEYPOINT_MARGIN
    return max(abs(x - 0.5) + dx, abs(y - 0.5) + dy) <= 0.5 + 2 * _KEYPOINT_MARGIN and all(
        (abs(px - x) <= dx and abs(py - y) <= dy) or px == py <= 0
        for px, py in zip(xs, ys, strict=True)
    )


def _is_parallelogram(corners: Sequence[float]) -> bool:
    """Return whether four x, y `corners` have diagonals with one midpoint, like a rotated box."""
    return len(corners) == 8 and all(
        abs(corners[axis] + corners[axis + 4] - corners[axis + 2] - corners[axis + 6]) < 0.005
        for axis in (0, 1)
    )


def _parse_row(file: File, line_number: int, line: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, line.split()))
    except ValueError:
        pass  # retry with decimal commas
    try:
        return tuple(parse_number(text, "a row", is_fraction=True) for text in line.split())
    except ValueError as error:
        raise MultiboxError(
            f"{file}: line {line_number} is not numbers separated by spaces: {line[:80]!r}. "
            "If this is not a label file, specify the label directory with --labels."
        ) from error


def _make_row_error(file: File, line_number: int, values: Sequence[float]) -> MultiboxError:
    return MultiboxError(
        f"{file}: line {line_number} has {len(values)} numbers. Expected a class index followed "
        "by a box of four numbers, or by a polygon of at least three x, y pairs."
    )
