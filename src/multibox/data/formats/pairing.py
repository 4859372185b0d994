"""Pairing of label files and split lists with the images that they refer to.

A sidecar is a label file for one image. A manifest is a label file for many images.
"""

import filecmp
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from multibox.data.annotations import ImageRecord, RawAnnotations
from multibox.data.dataset import INVALID_LABEL
from multibox.data.file_index import File, group_by_directory, make_absolute
from multibox.data.formats.class_lists import is_class_list
from multibox.data.formats.parsing import MAX_MANIFEST_BYTES, read_head, read_lines
from multibox.data.naming import infer_split, infer_subset_split
from multibox.utils.errors import MultiboxError
from multibox.utils.names import casefold_name
from multibox.utils.parallel import prefetch_files

_PRESENCE_FLAG = re.compile(rb"[ \t](-?1|0)\s*$")


class Sidecar(NamedTuple):
    """An opened sidecar file. The optional fields are what it declares about its image."""

    add_objects: Callable[[], None]  # called only if the image is found
    image_name: str = ""
    size: tuple[float, float] = (0, 0)  # width and height; 0 if not declared
    pixel_base: int | None = None  # 0 or 1 if corners are inclusive pixel indices
    may_be_unlabeled: bool = False  # see `ImageRecord`


def read_sidecars(
    raw: RawAnnotations, files: Iterable[File], open_sidecar: Callable[[File], Sidecar]
) -> None:
    """Add a record to `raw` for each of the `files` whose image is found.

    Images are matched by stem, then by the image name declared in the file, then fuzzily.
    """
    raw.has_sidecars, index = True, raw.image_index
    splits_with_images = set(map(raw.infer_splits, group_by_directory(index.files)))
    paired_images: set[File] = set()

    def try_pair(file: File, sidecar: Sidecar, image: File | None) -> bool:
        if image is None:
            return False
        # Do not pair `val/1.txt` with `train/1.jpg`, unless `val` has no images of its own.
        splits, image_splits = raw.infer_splits(file.directory), raw.infer_splits(image.directory)
        if splits and image_splits and splits != image_splits and splits in splits_with_images:
            return False
        start, first_issue = raw.row_count, len(raw.issues)
        try:
            sidecar.add_objects()
        except MultiboxError as error:
            raw.report_invalid(file, error)
        for position, issue in enumerate(raw.issues[first_issue:], first_issue):
            raw.issues[position] = replace(issue, image=image.path)
            if issue.kind == INVALID_LABEL:
                raw.skipped_images.add(image)
        rows, splits = range(start, raw.row_count), splits or image_splits
        record = ImageRecord(file, image, rows, splits, sidecar.size, sidecar.pixel_base)
        record.may_be_unlabeled = sidecar.may_be_unlabeled
        raw.records.append(record)
        paired_images.add(image)
        return True

    unpaired_files = []
    for file in prefetch_files(files, lambda file: file):
        try:
            sidecar = open_sidecar(file)
        except MultiboxError as error:
            images = index.find_by_name(file.stem)
            raw.report_invalid(file, error, images[0] if len(images) == 1 else None)
            raw.skipped_images.update(images)
            continue
        image = index.resolve_reference(file.stem, file, name_hint=sidecar.image_name)
        if not try_pair(file, sidecar, image):
            unpaired_files.append(file)
    # In a second pass, so that a stale or similar name cannot claim another file's image.
    for file in unpaired_files:
        sidecar = open_sidecar(file)
        image = index.resolve_reference(sidecar.image_name, file)
        if image not in paired_images and try_pair(file, sidecar, image):
            continue
        image = index.find_similar(file.stem, file.directory)
        if image and image not in paired_images and try_pair(file, sidecar, image):
            message = f"has no image of the same name; paired with {image.name}"
            raw.report("labels paired by a similar name", file, message, image)
        elif read_head(file):
            raw.report_missing_image(file, file.stem)


def read_manifests(
    raw: RawAnnotations, files: Iterable[File], read_manifest: Callable[[Manifest], None]
) -> None:
    """Call `read_manifest` for each of the `files`. An invalid file does not stop the others."""
    for file in files:
        manifest = Manifest(raw, file)
        with raw.collect_errors(file):
            read_manifest(manifest)
        manifest.close()


class Manifest:
    """Collects the images and objects of one manifest file, in any order, until `close`.

    Between its first object and `close`, no other manifest may add objects.
    """

    def __init__(self, raw: RawAnnotations, file: File) -> None:
        self.raw, self.file = raw, file
        self._base = file.directory / file.stem
        self._split = infer_split(file.stem)
        self._directory_splits = raw.infer_splits(file.directory)
        self._records: list[ImageRecord] = []
        self._record_indices = array("q")  # one per added row
        self._skipped_indices: set[int] = set()

    def find_image(self, name: str, match_stem: bool = True) -> File | None:
        """Look up `name` among the indexed images, or else as a path relative to the manifest."""
        index = self.raw.image_index
        image = index.resolve_reference(name, self.file, self._base, match_stem=match_stem)
        return image or index.find_by_path(
            make_absolute(self.file.directory / name.replace("\\", "/"))
        )

    def add_image(
        self,
        reference: File | str,
        size: tuple[float, float] = (0, 0),
        split: str | None = None,
        image_id: int | str | None = None,
        *,
        annotation_ids: Sequence[int | str | None] = (),
        may_be_unlabeled: bool = False,
    ) -> int | None:
        """Return the index of a new record for an image, or report it missing and return None."""
        image = self.find_image(reference.strip()) if isinstance(reference, str) else reference
        if image is None:
            self.raw.report_missing_image(self.file, str(reference))
            return None
        if split := split or self._split:
            splits: tuple[str, ...] = (split,)
        else:
            splits = self._directory_splits or self.raw.infer_splits(image.directory)
        record = ImageRecord(self.file, image, range(0), splits, size, None, image_id)
        record.annotation_ids, record.may_be_unlabeled = annotation_ids, may_be_unlabeled
        self._records.append(record)
        return len(self._records) - 1

    def add_object(
        self,
        record_index: int,
        name: str | float,
        box: Sequence[float],
        position: int,  # line or element number, for messages
        crowd: bool = False,
        angle: float = 0,
    ) -> None:
        try:
            self.raw.add_object(self.file, name, box, position, False, crowd, angle)
        except MultiboxError as error:
            annotation_id = self._records[record_index].get_annotation_id(position)
            self.report_invalid(record_index, error, annotation_id)
        else:
            self._record_indices.append(record_index)

    def add_rows(self, rows: np.ndarray, record_indices: np.ndarray) -> None:
        """Add (N, COLUMN_COUNT) table rows. Those with an index past all records stay unused."""
        self.raw.table.frombytes(rows.ravel().view(np.uint8).data)
        self._record_indices.frombytes(record_indices.astype(np.int64).tobytes())

    def skip_image(self, record_index: int, reason: str) -> None:
        """Omit a record whose labels are incomplete, and report `reason`."""
        if record_index not in self._skipped_indices:
            self._skipped_indices.add(record_index)
            self.raw.skip_image(self._records[record_index].image, reason)

    def report_invalid(
        self, record_index: int, error: object, annotation_id: int | str | None = None
    ) -> None:
        record = self._records[record_index]
        record.may_be_unlabeled = False
        self.raw.report_invalid(self.file, error, record.image, annotation_id)

    def collect_errors(self, record_index: int) -> AbstractContextManager[None]:
        return self.raw.collect_errors(self.file, self._records[record_index].image)

    def report_skipped_shape(self, record_index: int, shape: str) -> None:
        image = self._records[record_index].image
        self.raw.report_skipped_shape(self.file, f"{shape} of {image.name}", image)

    def close(self) -> None:
        """Sort the added rows by image, and append the records to `raw`."""
        start = self.raw.row_count - len(self._record_indices)
        indices, rows = np.array(self._record_indices, np.intp), self.raw.objects[start:]
        if (indices[1:] < indices[:-1]).any():
            rows[:] = rows[indices.argsort(kind="stable")]
        counts = np.bincount(indices, minlength=len(self._records))
        for record, count in zip(self._records, counts.tolist(), strict=False):
            record.rows = range(start, start + count)
            start += count
        skipped = self._skipped_indices
        self.raw.records += (r for index, r in enumerate(self._records) if index not in skipped)


def find_split_lists(raw: RawAnnotations) -> list[tuple[str, File]]:
    """Return (split, file) for each text file that lists the images of a split."""
    label_files = {record.file for record in raw.records}
    groups = group_by_directory(f for f in raw.file_index.get_files(".txt") if f not in label_files)
    # VOC has the detection lists in ImageSets/Main, and those of other tasks next to it.
    image_sets = [d for d in groups if casefold_name("/".join(d.parts[-2:])) == "imagesets/main"]
    image_sets = image_sets or [d for d in groups if casefold_name(d.name) == "imagesets"]
    lists = []
    for directory in image_sets or groups:
        files = [
            file
            for file in groups[directory]
            if image_sets or (infer_split(file.stem) and not raw.image_index.has_name(file.stem))
            if not is_class_list(file) and not _is_per_class_list(file)
        ]
        stems = [file.stem for file in files]
        lists += [(split, f) for f in files if (split := infer_subset_split(f.stem, stems))]
    return lists


def read_split_list(raw: RawAnnotations, file: File) -> list[File]:
    """Return the images that `file` lists, one per line, by path, name or label file stem.

    An unlabeled byte-identical copy of a labeled image resolves to the labeled image.
    """
    labeled = {record.image for record in raw.records}
    by_label_stem = {record.file.stem: record.image for record in raw.records}

    def find_image(name: str) -> File | None:
        image = raw.image_index.resolve_reference(name, file, preferred=labeled)
        if image is None or image in labeled:
            return image or by_label_stem.get(name)
        others = (other for other in raw.image_index.find_by_name(image.name) if other in labeled)
        return next((other for other in others if filecmp.cmp(other, image, shallow=False)), image)

    images = []
    for line_number, line in enumerate(read_lines(file, MAX_MANIFEST_BYTES), 1):
        if name := line.strip():
            if image := find_image(name) or find_image(name.split()[0]):  # ignore extra columns
                images.append(image)
            else:
                message = f"line {line_number}: image {name!r} was not found; skipped"
                raw.report("listed pictures that are missing", file, message)
    return images


def _is_per_class_list(file: File) -> bool:
    """Return whether `file` is like VOC's `cat_train.txt`, which flags each image 1, 0 or -1."""
    if "_" not in file.stem:
        return False
    lines = [line for line in read_head(file, 1024).splitlines() if line.strip()]
    return all(map(_PRESENCE_FLAG.search, lines[:-1] or lines))  # the last may be truncated
