"""The review state of each image in a directory that `label` manages.

The journal records a digest of each draft. A label with another digest was edited or saved by a
person, so the state needs no support from labeling tools, and survives copying the directory.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum, auto
from hashlib import blake2b
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import msgspec

from multibox.data.formats.parsing import read_json
from multibox.data.journal import JournalEntry, LabelJournal, Layout
from multibox.utils.names import casefold_name, normalize_name

# The digest omits these keys of a COCO annotation, which tools reassign or recompute on export.
_DERIVED_COCO_KEYS = frozenset({"id", "image_id", "category_id", "bbox", "area"})


class ReviewState(StrEnum):
    UNLABELED = auto()  # neither a model nor a person has labeled it
    DRAFTED = auto()  # a model's label, not edited since
    REVIEWED = auto()  # drawn, edited or accepted by a person
    DELETED = auto()  # the image or its label was deleted


UNREVIEWED_STATES = (ReviewState.DRAFTED, ReviewState.UNLABELED)


class LabelSummary(NamedTuple):
    digest: str
    object_count: int
    categories: dict[str, str]  # see `JournalEntry`


NO_LABEL = LabelSummary("", 0, {})  # unlike an empty label, which has a digest


class CocoImage(msgspec.Struct, gc=False):
    id: int | str
    file_name: str

    @property
    def base_name(self) -> str:
        """The file name without directories, which may have either separator."""
        return normalize_name(PureWindowsPath(self.file_name).name)


class CocoCategory(msgspec.Struct):
    id: int | str
    name: str | int


class CocoDocument(msgspec.Struct):
    images: list[CocoImage]
    annotations: list[dict[str, Any]]
    categories: list[CocoCategory]


def read_review_states(directory: Path) -> dict[Path, ReviewState]:
    """Return the state of each image in the journal of `directory`, if it has one."""
    journal = LabelJournal(directory)
    if journal.header is None:
        return {}
    layout = journal.header.layout
    states = compute_review_states(directory, layout, journal.entries.values())
    return {layout.get_image_path(directory, name): state for name, state in states.items()}


def compute_review_states(
    root: Path, layout: Layout, entries: Collection[JournalEntry]
) -> dict[str, ReviewState]:
    """Compare `entries` with the files in `root`, and return the states by file name."""
    names = [entry.file_name for entry in entries if entry.model or not entry.is_reviewed]
    labels = summarize_labels(root, layout, names, entries)

    def compute_state(entry: JournalEntry) -> ReviewState:
        if not layout.get_image_path(root, entry.file_name).exists():
            return ReviewState.DELETED
        if entry.is_reviewed and not entry.model:  # its label may be anywhere in the dataset
            return ReviewState.REVIEWED
        label = labels.get(entry.file_name, NO_LABEL)
        if label is NO_LABEL and entry.label_digest != NO_LABEL.digest:
            return ReviewState.DELETED
        is_edited = label.object_count != entry.objects
        is_edited |= entry.label_digest not in (None, label.digest)
        if entry.is_reviewed or is_edited:
            return ReviewState.REVIEWED
        return ReviewState.DRAFTED if entry.model else ReviewState.UNLABELED

    return {entry.file_name: compute_state(entry) for entry in entries}


def partition_entries(
    entries: Collection[JournalEntry], states: Mapping[str, ReviewState]
) -> tuple[list[JournalEntry], list[JournalEntry]]:
    """Return the unreviewed and the reviewed `entries`. Deleted images are in neither list."""
    return (
        [entry for entry in entries if states[entry.file_name] in UNREVIEWED_STATES],
        [entry for entry in entries if states[entry.file_name] is ReviewState.REVIEWED],
    )


def summarize_labels(
    root: Path, layout: Layout, file_names: Iterable[str], entries: Iterable[JournalEntry] = ()
) -> dict[str, LabelSummary]:
    """Return a summary for each of the images `file_names` that has a label, even an empty one.

    The digests ignore the renaming of a COCO category since `entries` were recorded.
    """
    if layout.format == "coco":
        return _summarize_coco_labels(root / layout.label_location, file_names, entries)
    summaries = {}
    for name in file_names:
        if (path := layout.get_label_path(root, name)).is_file():
            content = path.read_bytes()
            # Version control and file transfers may change the line endings.
            lines = [line for line in content.splitlines() if line.strip()]
            object_count = content.count(b"</object>") if layout.format == "voc" else len(lines)
            summaries[name] = LabelSummary(_compute_digest(lines), object_count, {})
    return summaries


def _summarize_coco_labels(
    path: Path, file_names: Iterable[str], entries: Iterable[JournalEntry]
) -> dict[str, LabelSummary]:
    if not path.is_file():
        return {}
    document = read_json(path, CocoDocument)
    image_names = {str(image.id): image.base_name for image in document.images}
    class_names = {str(row.id): casefold_name(str(row.name)) for row in document.categories}
    objects = defaultdict(list)
    for annotation in document.annotations:
        objects[image_names.get(str(annotation.get("image_id")))].append(annotation)

    listed_names, current_class_names = set(image_names.values()), set(class_names.values())
    recorded_categories = {entry.file_name: entry.categories for entry in entries}

    def summarize_image(name: str) -> LabelSummary:
        annotations, recorded = objects[normalize_name(name)], recorded_categories.get(name, {})
        ids = {str(row.get("category_id")) for row in annotations} & class_names.keys()
        categories = {category_id: class_names[category_id] for category_id in sorted(ids)}
        # Renaming a category reviews no image, so a name that is gone is restored by its id.
        renamed = {i: old for i, old in recorded.items() if old not in current_class_names}
        rows = sorted(_serialize_annotation(row, categories | renamed) for row in annotations)
        return LabelSummary(_compute_digest(rows), len(rows), categories)

    return {n: summarize_image(n) for n in file_names if normalize_name(n) in listed_names}


def _serialize_annotation(annotation: dict[str, Any], class_names: dict[str, str]) -> bytes:
    """Serialize a COCO annotation, so that importing and exporting it in a tool changes nothing."""
    box = annotation.get("bbox")
    if isinstance(box, list):
        box = [f"{value:.2f}" if isinstance(value, int | float) else value for value in box]
    fields = {
        key: value
        for key, value in annotation.items()
        # Tools add defaults such as `"attributes": {"occluded": false}`.
        if key not in _DERIVED_COCO_KEYS
        and (any(value.values()) if isinstance(value, dict) else value)
    }
    class_name = class_names.get(str(annotation.get("category_id")))
    return msgspec.json.encode([class_name, box, fields], order="sorted")


def _compute_digest(lines: Iterable[bytes]) -> str:
    return blake2b(b"\n".join(lines), digest_size=12).hexdigest()
