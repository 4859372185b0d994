"""The in-memory dataset that every reader produces and every writer consumes."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from multibox.boxes.ops import Size
from multibox.utils.class_names import format_names
from multibox.utils.errors import MultiboxError, make_unknown_name_error

# Values of `DatasetIssue.kind`.
UNREADABLE_IMAGE, INVALID_LABEL = "unreadable pictures", "invalid labels"
_CURRENT_TERMS = {
    "picture": "image",
    "folder": "directory",
    "near-copies": "near-duplicates",
    "unlabelled": "unlabeled",
}


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One image and its N >= 0 annotated objects. Samples compare and hash by identity."""

    path: Path
    size: Size  # width and height after EXIF orientation
    boxes: np.ndarray  # (N, 4) float64 x0, y0, x1, y1: inside the image, with positive area
    labels: np.ndarray  # (N,) int64 indices into `Dataset.classes`
    difficult: np.ndarray  # (N,) bool: used in training, ignored in evaluation
    crowd: np.ndarray  # (N,) bool: a region of many objects, neither positive nor negative
    areas: np.ndarray | None = None  # (N,) COCO `area` values, for AP by object size
    image_id: int | str | None = None  # the COCO image id
    dataset_index: int = 0  # index of the source dataset, if several were merged
    # (classes,) bool: the classes that the source dataset annotates, or None for all classes.
    # The image may contain unannotated objects of the other classes.
    labeled_classes: np.ndarray | None = None
    is_draft: bool = False  # the labels are a model's, and no person has reviewed them
    # (R, 4) float64 boxes that may contain unannotated objects of any class, as KITTI's DontCare.
    ignored_regions: np.ndarray | None = None

    def get_labeled_mask(self, class_count: int) -> np.ndarray:
        """Return the (class_count,) mask of the classes whose objects are all annotated."""
        return np.ones(class_count, bool) if self.labeled_classes is None else self.labeled_classes

    def get_unannotated_boxes(self) -> np.ndarray:
        """Return the (R, 4) crowd and ignored regions, which are not background."""
        crowds = self.boxes[self.crowd]
        return crowds if self.ignored_regions is None else np.vstack([crowds, self.ignored_regions])

    def select_objects(self, keep_mask: np.ndarray) -> Self:
        """Return a copy with only the objects in the (N,) `keep_mask`."""
        return replace(
            self,
            boxes=self.boxes[keep_mask],
            labels=self.labels[keep_mask],
            difficult=self.difficult[keep_mask],
            crowd=self.crowd[keep_mask],
            areas=None if self.areas is None else self.areas[keep_mask],
        )


@dataclass(frozen=True, slots=True)
class DatasetIssue:
    """A defect in the data that was repaired, skipped or only reported."""

    file: Path
    message: str
    kind: str = "other"  # category; `check --json` stores it, so existing values must not change
    image: Path | None = None  # an affected image, which may be unreadable
    annotation_id: int | str | None = None  # the affected object's id, if the format has ids
    box: tuple[float, ...] | None = None  # the affected box, clipped to `image`


def format_issue_kind(kind: str) -> str:
    """Return the heading for `kind`, whose stored value keeps the terms of earlier releases."""
    for stored_term, term in _CURRENT_TERMS.items():
        kind = kind.replace(stored_term, term)
    return kind[0].upper() + kind[1:]


@dataclass(frozen=True)
class Dataset:
    """Annotated images, grouped into named splits."""

    root: Path
    format: str
    classes: tuple[str, ...]
    # train, val, trainval, test, ..., or only `all`. Overlapping splits share `Sample` objects.
    splits: dict[str, list[Sample]]
    problems: list[DatasetIssue] = field(default_factory=list)
    category_ids: tuple[int | str, ...] | None = None  # the COCO category id of each class
    # Cache for near-duplicate detection: a few hundred bytes per decoded image.
    thumbnails: dict[Sample, bytes] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} {len(split):,}" for name, split in self.splits.items())
        return (
            f"<Dataset {str(self.root)!r}: {self.format} labels; images: {sizes}; "
            f"objects: {self.count_objects().sum():,}; classes: {format_names(self.classes)}; "
            f"problems: {len(self.problems):,}>"
        )

    @property
    def samples(self) -> list[Sample]:
        """The unique samples of all splits."""
        return list(dict.fromkeys(sample for split in self.splits.values() for sample in split))

    def split(self, name: str) -> list[Sample]:
        """Return the samples of the split `name`. The name `all` is valid for every dataset."""
        if name == "all":
            return self.samples
        if name not in self.splits:
            raise make_unknown_name_error(f"split of {self.root}:", name, self.splits)
        return self.splits[name]

    def drop_samples(self, samples: Container[Sample]) -> Self:
        """Return a copy without `samples`, and without the splits that become empty."""
        splits = {name: [s for s in self.splits[name] if s not in samples] for name in self.splits}
        return replace(self, splits={name: split for name, split in splits.items() if split})

    def replace_samples(self, replacements: Mapping[Sample, Sample | None]) -> Self:
        """Return a copy with the `replacements` for samples of the same image. None drops one."""
        for old, new in replacements.items():
            if new and old in self.thumbnails:
                self.thumbnails[new] = self.thumbnails[old]
        splits = {
            name: [new for sample in split if (new := replacements.get(sample, sample))]
            for name, split in self.splits.items()
        }
        return replace(self, splits={name: split for name, split in splits.items() if split})

    def count_objects(self, split: str = "all") -> np.ndarray:
        """Return the (classes,) object count of each class in `split`."""
        labels = [np.empty(0, np.int64), *(sample.labels for sample in self.split(split))]
        return np.bincount(np.concatenate(labels), minlength=len(self.classes))


class InvalidLabelsError(MultiboxError):
    """Labels that cannot be parsed.

    Args:
        issues: All problems found. The message lists those of the kind `INVALID_LABEL`.
        dataset: The dataset without the invalid labels, if it could be loaded.
        max_listed: The maximum number of labels in the message, or None for all.
    """

    def __init__(
        self, issues: list[DatasetIssue], dataset: Dataset | None, max_listed: int | None = 10
    ) -> None:
        super().__init__(issues, dataset, max_listed)
        self.issues, self.dataset, self._max_listed = issues, dataset, max_listed

    def __str__(self) -> str:
        invalid = [issue for issue in self.issues if issue.kind == INVALID_LABEL]
        lines = [f"{issue.file}: {issue.message}." for issue in invalid[: self._max_listed]]
        if len(invalid) > 1:
            hint = " Run `multibox check` to list them all." if len(lines) < len(invalid) else ""
            lines.append(f"{len(invalid):,} labels are invalid.{hint}")
        return "\n".join(lines)
