"""Annotations as parsed from label files, before validation against their images."""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import cos, hypot, isnan, nan, sin
from os import PathLike
from pathlib import Path

import numpy as np

from multibox.data.dataset import INVALID_LABEL, DatasetIssue
from multibox.data.file_index import File, FileIndex, ImageIndex
from multibox.data.naming import infer_split
from multibox.data.reading import Reading
from multibox.utils.class_names import parse_class_name
from multibox.utils.errors import MultiboxError

# Columns of the object table, after x0, y0, x1, y1. POSITION is the object's index or line number
# in its file, for messages. ANGLE is the rotation about the box center, in degrees.
LABEL, POSITION, DIFFICULT, CROWD, ANGLE, AREA = range(4, 10)
COLUMN_COUNT = 10
MAX_MAGNITUDE = 1e12  # limit on table values, so that their products cannot overflow
INVALID_NUMBER = "has a number that is not finite or is too large"

# Values of `DatasetIssue.kind`.
MISSING_IMAGE, SKIPPED_UNLABELED = "labels with no picture", "unlabelled pictures"
EMPTY_LABEL_FILE = "empty label files"


@dataclass(slots=True, eq=False)
class ImageRecord:
    """The annotations of one image in one label file."""

    file: File
    image: File
    rows: range  # row indices in the object table
    splits: tuple[str, ...] = ()
    size: tuple[float, float] = (0, 0)  # declared width and height; 0 if missing
    pixel_base: int | None = None  # 0 or 1 if corners are inclusive pixel indices
    image_id: int | str | None = None
    annotation_ids: Sequence[int | str | None] = ()  # indexed by POSITION
    # Whether the tool also exports images that were never opened, so that a record with no
    # objects does not imply a background image.
    may_be_unlabeled: bool = False
    is_draft: bool = False  # see `Sample`

    def get_annotation_id(self, position: int) -> int | str | None:
        return self.annotation_ids[position] if self.annotation_ids else None


@dataclass
class RawAnnotations:
    """The state of a format reader: the first five fields are its input, the rest its output."""

    root: Path
    file_index: FileIndex
    image_index: ImageIndex
    reading: Reading
    allows_backgrounds: bool = False  # a dataset without objects is valid, as part of a merge

    records: list[ImageRecord] = field(default_factory=list)
    # One flat table for all objects, so that repairs are vectorized over the whole dataset.
    table: array = field(default_factory=lambda: array("d"))
    classes: dict[str, int] = field(default_factory=dict)  # name -> label
    category_ids: dict[str, int | str] = field(default_factory=dict)
    split_lists: dict[str, list[File]] = field(default_factory=dict)  # explicitly listed images
    issues: list[DatasetIssue] = field(default_factory=list)
    issue_rows: dict[int, int] = field(default_factory=dict)  # index in `issues` -> table row
    invalid_rows: set[int] = field(default_factory=set)  # already reported as invalid

    position_template: str = "object {}"  # identifies an object in messages; may end with {image}
    is_normalized: bool = False  # coordinates are fractions of the image size
    is_xywh: bool = False  # the label files store x, y, width and height
    is_box_format_assumed: bool = False  # the files do not state whether boxes are xyxy or xywh
    has_sidecars: bool = False  # one label file per image, so an image with none may be background
    files_with_skipped_shapes: set[File] = field(default_factory=set)  # images or label files
    browser_label_files: set[File] = field(default_factory=set)  # drawn on images in a browser
    # By label file: x0, y0, x1, y1 in pixels. See `Sample.ignored_regions`.
    ignored_regions: dict[File, list[list[float]]] = field(default_factory=dict)
    skipped_images: set[File] = field(default_factory=set)  # already reported as skipped

    _directory_splits: dict[Path, tuple[str, ...]] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return len(self.table) // COLUMN_COUNT

    @property
    def objects(self) -> np.ndarray:
        """A writable (row_count, COLUMN_COUNT) view of the table."""
        return np.frombuffer(self.table).reshape(-1, COLUMN_COUNT)

    def find_record(self, row: int) -> ImageRecord | None:
        """Return the record of the object in `row`, or None if its image was skipped."""
        return next((record for record in self.records if row in record.rows), None)

    def format_position(self, row: int, record: ImageRecord) -> str:
        """Return the position of the object in `row` within its label file, and its id."""
        position = int(self.table[row * COLUMN_COUNT + POSITION])
        prefix, infix = _split_template(self.position_template)
        text = prefix.format(position) + format_annotation_id(record.get_annotation_id(position))
        return text + infix + record.image.name if infix else text

    def check_objects(self, is_valid: np.ndarray, message: str) -> None:
        """Report each object for which (row_count,) `is_valid` is false as an invalid label.

        `message` may contain `{label}`, for the object's value in the LABEL column.
        """
        if is_valid.all():
            return
        for record in self.records:
            for row in record.rows:
                if not is_valid[row] and row not in self.invalid_rows:
                    label = f"{self.table[row * COLUMN_COUNT + LABEL]:g}"
                    self.report_object(
                        INVALID_LABEL, record, row, message.replace("{label}", label)
                    )
        self.invalid_rows.update(np.flatnonzero(~is_valid).tolist())

    def get_valid_mask(self) -> np.ndarray:
        """Return a (row_count,) mask of the objects that were not reported as invalid."""
        mask = np.ones(self.row_count, bool)
        mask[list(self.invalid_rows)] = False
        return mask

    def add_object(
        self,
        file: File,
        name: str | float,
        box: Sequence[float],
        position: int,
        difficult: bool = False,
        crowd: bool = False,
        angle: float = 0,
    ) -> None:
        """Append a row. `name` is a class name, or an index for `resolve_class_indices`."""
        label = self.classes.get(name) if isinstance(name, str) else name
        if label is None:
            location = _split_template(self.position_template)[0].format(position)
            label = self.add_class(str(name), f"{file}: {location}")
        self.table.fromlist([*box, label, position, difficult, crowd, angle, 0])

    def add_class(self, name: str, location: object) -> int:
        """Return the label of the class `name`, adding it if new. Errors begin with `location`."""
        name = name if name in self.classes else parse_class_name(name, location)
        return self.classes.setdefault(name, len(self.classes))

    def reindex_classes(self, names: list[str]) -> None:
        """Relabel the objects in the order of `names`. Omitted classes must have no objects."""
        classes = {name: label for label, name in enumerate(names)}
        label_map = np.array([classes.get(name, -1) for name in self.classes], np.intp)
        labels = self.objects[:, LABEL]
        labels[:] = label_map[labels.astype(np.intp)]
        self.classes = classes

    def infer_splits(self, directory: Path) -> tuple[str, ...]:
        """Return the split that the path of `directory` names, as a tuple of length 0 or 1."""
        if directory not in self._directory_splits:
            is_inside = directory.is_relative_to(self.root)
            parts = directory.relative_to(self.root).parts if is_inside else directory.parts[-2:]
            self._directory_splits[directory] = (split,) if (split := infer_split(*parts)) else ()
        return self._directory_splits[directory]

    def add_to_split(self, split: str, images: list[File]) -> None:
        if images:
            self.split_lists.setdefault(split, []).extend(images)

    def report(
        self, kind: str, file: PathLike[str], message: str, image: File | None = None
    ) -> None:
        """Record a `DatasetIssue`."""
        self.issues.append(DatasetIssue(Path(file), message, kind, image.path if image else None))

    def report_object(self, kind: str, record: ImageRecord, row: int, description: str) -> None:
        """Record a `DatasetIssue` for the object in `row`. `build_samples` adds its box."""
        self.issue_rows[len(self.issues)] = row
        message = f"{self.format_position(row, record)} {description}"
        annotation_id = record.get_annotation_id(int(self.table[row * COLUMN_COUNT + POSITION]))
        issue = DatasetIssue(record.file.path, message, kind, record.image.path, annotation_id)
        self.issues.append(issue)

    def report_invalid(
        self,
        file: File,
        error: object,
        image: File | None = None,
        annotation_id: int | str | None = None,
    ) -> None:
        """Record a label that cannot be parsed. Loading continues, and fails at the end."""
        message = str(error).removeprefix(f"{file}: ").removesuffix(".")
        if image and not self.has_sidecars and image.name not in message:
            message += f" (image {image.name})"
        image_path = image.path if image else None
        self.issues.append(
            DatasetIssue(file.path, message, INVALID_LABEL, image_path, annotation_id)
        )

    @contextmanager
    def collect_errors(self, file: File, image: File | None = None) -> Iterator[None]:
        """Pass a `MultiboxError` raised in the block to `report_invalid`."""
        try:
            yield
        except MultiboxError as error:
            self.report_invalid(file, error, image)

    def skip_image(self, image: File, reason: str) -> None:
        """Report that `image` is omitted, because it may contain unlabeled objects."""
        self.report(SKIPPED_UNLABELED, image, f"{reason}; skipped", image)
        self.skipped_images.add(image)

    def report_missing_image(self, file: File, name: str) -> None:
        self.report(MISSING_IMAGE, file, f"image {name!r} was not found; skipped")

    def report_skipped_shape(self, file: File, shape: str, image: File | None = None) -> None:
        """Report a shape with no bounding box. Omit `image` if `file` is a sidecar."""
        self.files_with_skipped_shapes.add(image or file)
        self.report("shapes with no box", file, f"{shape} has no bounding box; skipped", image)


def _split_template(template: str) -> tuple[str, str]:
    """Split `line {} for {image}` into `line {}` and ` for `, which is empty with no image."""
    match = re.fullmatch(r"(.*)( \w+ )\{image\}", template)
    return (match[1], match[2]) if match else (template, "")


def format_annotation_id(annotation_id: int | str | None) -> str:
    return "" if annotation_id is None else f" with id {annotation_id!r}"


def enclose_ellipse(
    x: float, y: float, radius_x: float, radius_y: float, radians: float = 0
) -> tuple[float, float, float, float]:
    """Return the bounding box of an ellipse that is rotated about its center (`x`, `y`)."""
    cosine, sine = cos(radians), sin(radians)
    dx, dy = hypot(radius_x * cosine, radius_y * sine), hypot(radius_x * sine, radius_y * cosine)
    return x - dx, y - dy, x + dx, y + dy


def enclose_points(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, float, float, float]:
    """Return the bounding box of the points. NaN propagates, which `min` does not guarantee."""
    if isnan(sum(xs) + sum(ys)):
        return nan, nan, nan, nan
    return min(xs), min(ys), max(xs), max(ys)
