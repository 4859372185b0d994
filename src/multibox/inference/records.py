"""The JSON Lines format for detections: one record per image or video frame."""

from pathlib import Path

import msgspec
import numpy as np

from multibox.detections import Detections
from multibox.utils.errors import MultiboxError
from multibox.utils.paths import StrPath, format_path

_RECORD_PREFIX = b'{"image":"'


class DetectionRecord(msgspec.Struct, omit_defaults=True, gc=False):
    """One detection. `box` is x0, y0, x1, y1 in pixels of the upright image."""

    label: str
    score: float
    box: tuple[float, float, float, float]
    id: int | str | None = None  # the track id; other programs may write strings

    def __post_init__(self) -> None:
        x0, y0, x1, y1 = self.box
        if x1 < x0 or y1 < y0:
            raise ValueError(f"box {list(self.box)} is not in x0, y0, x1, y1 order")


class _LenientRecord(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """A record from any program: the size is optional, and unknown fields are ignored."""

    image: str
    frame: int | None = None
    time: float | None = None  # seconds from the start of the video
    width: int = 0
    height: int = 0
    detections: list[DetectionRecord]


class ImageRecord(_LenientRecord, kw_only=True, forbid_unknown_fields=True):
    """The detections of one image or video frame, in descending order of score."""

    width: int
    height: int


def format_record(
    image: StrPath, detections: Detections, frame: int | None = None, time: float | None = None
) -> bytes:
    """Return one line of JSON, including its newline."""
    record = ImageRecord(
        image=format_path(image),
        frame=frame,
        time=time and round(time, 6),
        width=detections.size[0],
        height=detections.size[1],
        detections=[DetectionRecord(row.name, row.score, row.box, row.id) for row in detections],
    )
    return msgspec.json.encode(record) + b"\n"


def is_records_file(path: Path) -> bool:
    """Return whether every line of the file matches the output of `format_record`."""
    decoder = msgspec.json.Decoder(ImageRecord)
    with path.open("rb") as file:
        if file.read(len(_RECORD_PREFIX)) != _RECORD_PREFIX:
            return False
        file.seek(0)
        try:
            return all(decoder.decode(line) for line in file)
        except msgspec.DecodeError, UnicodeDecodeError:
            return False


def read_records(path: Path) -> list[tuple[str, Detections]]:
    """Return each line's `image` and detections. `classes` lists all labels in the file."""
    class_indices: dict[str, int] = {}
    parsed = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line_number, line in enumerate(file, 1):
                if line.strip():
                    record = _parse_record(line, f"{path}, line {line_number}")
                    arrays = _convert_to_arrays(record.detections, class_indices)
                    parsed.append((record.image, arrays, (record.width, record.height)))
    except FileNotFoundError as error:
        raise MultiboxError(f"{path}: no such file.") from error
    except UnicodeDecodeError as error:
        raise MultiboxError(f"{path}: not UTF-8 text, which JSON Lines requires.") from error
    classes = tuple(class_indices)
    return [(image, Detections(*arrays, classes, size)) for image, arrays, size in parsed]


def _parse_record(line: str, location: str) -> _LenientRecord:
    try:
        return msgspec.json.decode(line, type=_LenientRecord)
    except msgspec.DecodeError as error:
        raise MultiboxError(f"{location}: invalid detection record ({error}).") from error


def _convert_to_arrays(
    records: list[DetectionRecord], class_indices: dict[str, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return boxes, scores and labels by descending score. Add new labels to `class_indices`."""
    records.sort(key=lambda record: -record.score)
    labels = [class_indices.setdefault(record.label, len(class_indices)) for record in records]
    boxes = np.array([record.box for record in records], float).reshape(-1, 4)
    return boxes, np.array([record.score for record in records], float), np.array(labels, np.int64)
