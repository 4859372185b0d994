"""`drafts.jsonl`: the append-only record of the images in a directory that `label` manages.

The first line describes the directory. Each other line describes one image, and supersedes the
earlier lines for that image. `review_state` compares these entries with the label files.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from multibox.data.formats import coco, voc, yolo
from multibox.utils.errors import MultiboxError
from multibox.utils.files import parse_json, write_file

JOURNAL_NAME = "drafts.jsonl"

DraftFormat = Literal["voc", "coco", "yolo"]


class Layout(msgspec.Struct, frozen=True):
    """The locations of drafts in a dataset, as POSIX paths relative to its root."""

    format: DraftFormat
    image_directory: str
    label_location: str  # the annotation file for COCO, and otherwise a directory
    split_lists: tuple[str, ...] = ()  # the text files that list the training images

    def get_image_path(self, root: Path, file_name: str) -> Path:
        return Path(os.path.normpath(root / self.image_directory / file_name))

    def get_label_path(self, root: Path, file_name: str) -> Path:
        """Return the path of the file that holds the label of the image `file_name`."""
        if self.format == "coco":
            return root / self.label_location
        suffix = ".xml" if self.format == "voc" else ".txt"
        return root / self.label_location / (Path(file_name).stem + suffix)


# The layouts that `write_dataset` produces for a dataset without splits.
STANDARD_LAYOUTS: dict[str, Layout] = {
    "voc": Layout("voc", voc.IMAGE_DIRECTORY, voc.LABEL_DIRECTORY, (voc.get_split_path("all"),)),
    "coco": Layout("coco", coco.IMAGE_DIRECTORY, coco.get_split_path("all")),
    "yolo": Layout("yolo", yolo.IMAGE_DIRECTORY, yolo.LABEL_DIRECTORY),
}


class JournalHeader(msgspec.Struct, frozen=True):
    """The first line of the journal."""

    format: DraftFormat
    classes: tuple[str, ...]  # every image must be labeled for these
    labels: Literal["model-labelled"] = "model-labelled"
    custom_layout: Layout | None = None  # set if the directory was not created by `label`

    @property
    def layout(self) -> Layout:
        return self.custom_layout or STANDARD_LAYOUTS[self.format]


class JournalEntry(
    msgspec.Struct,
    frozen=True,
    gc=False,
    rename={"file_name": "picture", "uncertainty": "doubt", "review_reason": "why"},
):
    """The line for one image."""

    file_name: str  # the image's path, relative to the layout's image directory
    source: str  # the original's path, relative to its input directory
    sha256: str  # of the original
    model: str = ""  # empty if no model labeled the image
    score: float = 0  # the score threshold
    objects: int = 0  # the number of drafted boxes
    uncertainty: float = 0
    review_reason: str = ""
    label_digest: str | None = None  # of the label as drafted; multibox 0.2 did not record it
    categories: dict[str, str] = {}  # the names of the drafted COCO categories, by id
    is_reviewed: bool = False  # once set, the label is never replaced
    class_scores: dict[str, float] = {}  # the highest score of each detected class
    thumbnail: bytes = b""


class LabelJournal:
    """Reads and appends to the journal of one directory. Only a lock holder may write."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / JOURNAL_NAME
        self.header: JournalHeader | None = None
        self.entries: dict[str, JournalEntry] = {}  # by file name
        self._truncated_length = 0  # bytes in a last line that a crash truncated
        self._is_terminated = True
        if self.path.is_file():
            self._load()

    def create(self, header: JournalHeader) -> None:
        write_file(self.path, msgspec.json.encode(header) + b"\n")
        self.header = header

    def append(self, entries: Sequence[JournalEntry]) -> None:
        """Append `entries` durably. Appending the same entry twice is harmless."""
        if not entries:
            return
        self._repair_last_line()
        self._append_bytes(msgspec.json.Encoder().encode_lines(entries))
        self.entries |= {entry.file_name: entry for entry in entries}

    def _load(self) -> None:
        first_line, *lines = (content := self.path.read_bytes()).split(b"\n")
        self.header = parse_json(first_line, JournalHeader, f"{self.path}: line 1")
        self._is_terminated = content.endswith(b"\n")
        for line_number, line in enumerate(lines, 2):
            if not line.strip():
                continue
            try:
                entry = parse_json(line, JournalEntry, f"{self.path}: line {line_number}")
            except MultiboxError:
                if line_number <= len(lines):
                    raise
                self._truncated_length = len(line)
            else:
                self.entries[entry.file_name] = entry

    def _repair_last_line(self) -> None:
        """Drop a truncated last line, or terminate one that only lacks the newline."""
        if self._truncated_length:
            os.truncate(self.path, self.path.stat().st_size - self._truncated_length)
        elif not self._is_terminated:
            self._append_bytes(b"\n")
        self._truncated_length, self._is_terminated = 0, True

    def _append_bytes(self, content: bytes) -> None:
        with self.path.open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
