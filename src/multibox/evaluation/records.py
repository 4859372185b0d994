"""The parts of an evaluation result. `eval --json` stores them by field name."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Cause = Literal[
    "misclassified",  # a false positive and a false negative that differ only in their class
    "localization",  # the same, with the right class but too low an IoU
    "duplicate",  # a false positive on an object that has a higher-scoring detection
    "other_class",  # any other false positive on an object of another class
    "background",  # a false positive on no labeled object
    "below_threshold",  # a false negative that a lower score threshold would detect
    "neighbor",  # a false negative whose detection was matched to an overlapping object
    "not_detected",  # any other false negative
]


class OperatingPoint(NamedTuple):
    """Precision and recall over all classes at the thresholds in use, with VOC matching."""

    threshold: float | None  # None if the classes have different thresholds
    precision: float | None  # None if no detection passes the threshold
    recall: float


@dataclass(frozen=True)
class ClassScores:
    """The metrics of one class. A ratio is None if its denominator is 0."""

    objects: int
    ap50: float | None
    ap50_95: float | None
    threshold: float  # the score threshold of the following fields
    precision: float | None
    recall: float | None
    true_positives: int
    false_positives: int
    false_negatives: int


@dataclass(frozen=True)
class ClassCurve:
    """Precision and recall of one class at each score threshold from 0 to 0.99."""

    thresholds: list[float]
    precision: list[float | None]  # None where no detection passes the threshold
    recall: list[float]


@dataclass(frozen=True, slots=True)
class DetectionError:
    """A false positive or a false negative at the thresholds in use."""

    image: str  # the path of the image
    kind: Literal["false_positive", "false_negative"]
    cause: Cause
    label: str  # the class name
    box: tuple[float, ...]  # x0, y0, x1, y1 of the detection or of the missed object
    score: float | None  # of the detection; for a false negative, of the one that `cause` refers to
    other_label: str | None  # the class of the overlapping box that `cause` refers to
    iou: float | None  # with that box
