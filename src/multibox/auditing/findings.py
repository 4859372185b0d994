"""The result of an audit: suspected label errors, each with a suggested correction."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Literal, get_args

from multibox.inference.writers import escape_csv_formula
from multibox.utils.files import make_header_matcher, write_file
from multibox.utils.paths import format_path

ErrorKind = Literal["missing", "wrong_class", "misplaced", "duplicate"]
Box = tuple[float, ...]  # x0, y0, x1, y1 in pixels of the upright image

_OBJECT_COLUMNS = ("label", "x0", "y0", "x1", "y1")
_CSV_HEADER = ",".join(
    ["image", "kind", "score", *_OBJECT_COLUMNS, *(f"suggested_{c}" for c in _OBJECT_COLUMNS)]
)

is_findings_csv = make_header_matcher(_CSV_HEADER.encode() + b"\r\n")


@dataclass(frozen=True)
class AuditFinding:
    """A suspected label error."""

    image: Path
    kind: ErrorKind
    score: float  # The estimated probability of the error.
    label: str | None  # The annotated class, or None for a missing object.
    box: Box | None  # The annotated box, or None for a missing object.
    suggested_label: str  # For a duplicate, the class of the annotation to keep.
    suggested_box: Box  # For a duplicate, the box of the annotation to keep.

    def format_description(self) -> str:
        """Return the error and its correction as a short phrase."""
        return {
            "missing": f"Missing object: add {self.suggested_label}",
            "wrong_class": f"Wrong class: change {self.label} to {self.suggested_label}",
            "misplaced": f"Misplaced box: move {self.label}",
            "duplicate": f"Duplicate of another box ({self.suggested_label}): delete {self.label}",
        }[self.kind]


@dataclass(frozen=True)
class Audit:
    """The result of `audit`."""

    findings: list[AuditFinding]  # By descending score.
    image_count: int  # The number of images that were compared with detections.
    map: float  # The detections' mAP50 on those images. A weak model finds few errors.
    warnings: list[str]

    def __repr__(self) -> str:
        counts = ", ".join(f"{kind} {count:,}" for kind, count in self.count_kinds().items())
        return f"<Audit of {self.image_count:,} images: {counts}>"

    def count_kinds(self) -> dict[ErrorKind, int]:
        """Return the number of findings of each kind."""
        counts = Counter(finding.kind for finding in self.findings)
        return {kind: counts[kind] for kind in get_args(ErrorKind)}


def write_findings_csv(path: Path, findings: Sequence[AuditFinding]) -> None:
    """Write a row for each finding, overwriting only an earlier result."""
    text = StringIO()
    # Quote all text, because spreadsheets in many locales also split cells at `;`.
    csv.writer(text, quoting=csv.QUOTE_STRINGS).writerows(
        [
            escape_csv_formula(format_path(finding.image)),
            finding.kind,
            round(finding.score, 4),
            *_format_object(finding.label, finding.box),
            *_format_object(finding.suggested_label, finding.suggested_box),
        ]
        for finding in findings
    )
    write_file(path, f"{_CSV_HEADER}\r\n{text.getvalue()}".encode(), is_findings_csv)


def _format_object(label: str | None, box: Box | None) -> list[str | float | None]:
    if label is None or box is None:
        return [None] * len(_OBJECT_COLUMNS)
    return [escape_csv_formula(label), *(round(coordinate, 2) for coordinate in box)]
