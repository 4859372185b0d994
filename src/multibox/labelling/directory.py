"""The output directory of `label`: a dataset in which each image is drafted or reviewed."""

import logging
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from os import fspath
from pathlib import Path

import msgspec

from multibox.data.dataset import Dataset
from multibox.data.file_index import make_absolute
from multibox.data.journal import (
    STANDARD_LAYOUTS,
    DraftFormat,
    JournalEntry,
    JournalHeader,
    LabelJournal,
)
from multibox.data.loading import load_dataset
from multibox.data.review_state import (
    UNREVIEWED_STATES,
    ReviewState,
    compute_review_states,
    partition_entries,
)
from multibox.inference.sources import Source
from multibox.labelling.batches import WORK_DIRECTORY, BatchWriter
from multibox.labelling.classes import DatasetClasses
from multibox.labelling.drafting import DraftBatch
from multibox.labelling.existing_images import ExistingImages
from multibox.labelling.inputs import (
    DuplicateIndex,
    InputImage,
    add_thumbnails,
    extract_images,
    hash_images,
)
from multibox.labelling.layouts import infer_layout, list_labeled_classes, read_classes
from multibox.labelling.ranking import rank_drafts
from multibox.labelling.review_files import (
    NOTICE_FILE,
    check_review_list,
    write_notice,
    write_review_list,
)
from multibox.utils.class_names import match_classes
from multibox.utils.errors import MultiboxError, make_unknown_name_error
from multibox.utils.files import check_output_directory, lock_directory
from multibox.utils.paths import StrPath

logger = logging.getLogger(__name__)


class DraftDirectory:
    """A new directory, the output of `label`, or a dataset that people have labeled.

    The constructor only reads. The methods must be called inside `lock`.
    """

    def __init__(self, path: Path, label_format: DraftFormat | None) -> None:
        if label_format is not None and label_format not in STANDARD_LAYOUTS:
            raise make_unknown_name_error("format", label_format, STANDARD_LAYOUTS)
        self.root, self.journal = make_absolute(path), LabelJournal(path)
        self.classes = DatasetClasses()
        self.written_entries: list[JournalEntry] = []  # by this instance
        # These describe the dataset at the end of `lock`.
        self.review_entries: list[JournalEntry] = []  # the unreviewed images, in review order
        self.reviewed_count = 0
        if header := self.journal.header or self._inspect_foreign_dataset():
            if label_format not in (None, header.format):
                raise MultiboxError(
                    f"{path} contains {header.format} labels. Use --to {header.format}, "
                    "then run `multibox convert`."
                )
            self.classes = self._read_classes(header)
        elif label_format is None:
            raise MultiboxError(f"{path} is a new dataset, so --to is required: voc, coco or yolo.")
        else:
            header = JournalHeader(label_format, ())
        self._header, self.layout = header, header.layout

    @contextmanager
    def lock(self, classes: Sequence[str]) -> Iterator[None]:
        """Lock the directory, recover from a crash, and record what people have labeled.

        On exit, this updates the review files. `classes` are those that drafts are indexed by.
        """
        with lock_directory(self.root, "label", lock_name=f"{WORK_DIRECTORY}/lock"):
            previous_header, self.journal = self.journal.header, LabelJournal(self.root)
            if self.journal.header != previous_header:
                raise MultiboxError(f"{self.root} was changed by another `multibox label`.")
            self._draft_classes = tuple(classes)
            self._remove_work_files("frames", *(() if previous_header else ("pending",)))
            if previous_header or self._header.custom_layout:
                self._writer.finish_pending_batch()
                self._record_reviews()
            try:
                yield
            finally:
                self._remove_work_files("frames")
                if self.journal.header:
                    self._writer.finish_pending_batch()
                    self._write_review_files()

    def compute_states(self) -> dict[str, ReviewState]:
        return compute_review_states(self.root, self.layout, self.journal.entries.values())

    def find_reviewed_paths(self) -> set[Path]:
        states = self.compute_states()
        names = (name for name in states if states[name] is ReviewState.REVIEWED)
        return {self.layout.get_image_path(self.root, name) for name in names}

    def accept_drafts(self, patterns: Sequence[StrPath]) -> int:
        """Mark images as reviewed, and return how many were not. All `patterns` must match.

        A pattern is a file name, which may have wildcards, or the path of an image or directory.
        """
        states = self.compute_states() if patterns else {}
        root = self.root.resolve()
        names = {
            self.layout.get_image_path(root, name): name
            for name, state in states.items()
            if state is not ReviewState.DELETED
        }
        directory, accepted = root / self.layout.image_directory, dict[str, None]()
        for pattern in patterns:
            if not (paths := _match_paths(pattern, directory, names)):
                raise MultiboxError(f"--accept {pattern}: matches no image in {directory}.")
            accepted |= {
                names[path]: None for path in paths if states[names[path]] in UNREVIEWED_STATES
            }
        self._mark_reviewed(list(accepted))
        return len(accepted)

    def list_replaceable_images(self) -> list[InputImage]:
        """Return the images whose label is provably as it was drafted."""
        entries, _ = partition_entries(self.journal.entries.values(), self.compute_states())
        if unverifiable_count := sum(entry.label_digest is None for entry in entries):
            logger.warning(
                "Kept %d labels from multibox 0.2, which did not record enough to detect edits.",
                unverifiable_count,
            )
        return [self._make_input_image(e) for e in entries if e.label_digest is not None]

    def find_new_images(
        self,
        sources: Sequence[Source],
        interval: float,
        has_model: bool,
        errors: list[MultiboxError],
    ) -> tuple[list[InputImage], int]:
        """Return the images of `sources` to draft, and the number that the dataset already has.

        Args:
            sources: Image and video files.
            interval: Seconds between video frames.
            has_model: Also return the dataset's unlabeled images of which `sources` has a copy.
            errors: Receives an error for each input that cannot be labeled.
        """
        if not sources:
            return [], 0
        frame_directory = self.root / WORK_DIRECTORY / "frames"
        images = hash_images(extract_images(sources, interval, frame_directory, errors), errors)
        states = self.compute_states()
        known, unlabeled = list[InputImage](), self._find_existing_images().read_unlabeled()
        for name, entry in self.journal.entries.items():
            is_draftable = has_model and states[name] is ReviewState.UNLABELED
            (unlabeled if is_draftable else known).append(self._make_input_image(entry))
        index, unlabeled_index = DuplicateIndex(known), DuplicateIndex(unlabeled)
        unknown = [image for image in images if not index.find_identical(image)]
        skipped_count = len(images) - len(unknown)
        new_images, misplaced, root = [], [], self.root.resolve()
        for image in add_thumbnails(unknown, errors):
            if index.find_original(image):
                skipped_count += 1
                continue
            original = unlabeled_index.find_original(image)
            is_frame = image.path.is_relative_to(frame_directory)
            if not (original or is_frame) and image.path.parent.resolve().is_relative_to(root):
                misplaced.append(image.path)
                continue
            new_images.append(original or image)
            index.add_image(original or image)
        errors += [
            MultiboxError(
                f"{path} is inside --out, where it cannot be labeled. Move it elsewhere, or into "
                f"{self.root / self.layout.image_directory} under a unique name."
            )
            for path in misplaced
        ]
        return new_images, skipped_count

    def write_batch(self, drafts: DraftBatch) -> None:
        self.written_entries += self._writer.write_batch(self._draft_classes, drafts)
        if not (self.root / NOTICE_FILE).exists():  # in case no run ever finishes
            write_notice(self.root, self.journal.entries.values())

    @cached_property
    def _writer(self) -> BatchWriter:
        """The writer. A new directory gets its journal only when there is something to write."""
        if self.journal.header is None:
            classes = self._header.classes or self._draft_classes
            self.journal.create(msgspec.structs.replace(self._header, classes=classes))
        return BatchWriter(self.root, self.journal)

    def _inspect_foreign_dataset(self) -> JournalHeader | None:
        """Return the header for a directory that has no journal, or None if it is new or empty."""
        try:
            check_output_directory(self.root)
        except MultiboxError:
            if not self.root.is_dir():
                raise
        else:
            return None
        try:
            layout = infer_layout(dataset := self._dataset)
        except MultiboxError as error:
            raise MultiboxError(
                f"{error}\n--out must be a new or empty directory, or a VOC, COCO or YOLO dataset, "
                "such as `multibox convert` writes."
            ) from error
        check_review_list(self.root)
        return JournalHeader(layout.format, list_labeled_classes(dataset), custom_layout=layout)

    @cached_property
    def _dataset(self) -> Dataset:
        return load_dataset(self.root)

    def _read_classes(self, header: JournalHeader) -> DatasetClasses:
        """Return the current classes, which people may have edited since `header` was written."""
        if header.custom_layout:
            names = self._dataset.classes
        else:
            names = tuple(read_classes(self.root, header.layout) or header.classes)
        was_renamed = None in match_classes(header.classes, names)
        return DatasetClasses(names, required=names if was_renamed else header.classes)

    def _record_reviews(self) -> None:
        """Record the edited drafts and the images that people added, so that neither is redrafted.

        An image then stays reviewed even if the edit is undone.
        """
        states = self.compute_states()
        self._mark_reviewed([name for name in states if states[name] is ReviewState.REVIEWED])
        dataset = self._dataset if self._header.custom_layout else None
        self.journal.append(self._find_existing_images().create_entries(dataset))

    def _mark_reviewed(self, file_names: Sequence[str]) -> None:
        entries = (self.journal.entries[name] for name in file_names)
        self.journal.append(
            [msgspec.structs.replace(e, is_reviewed=True) for e in entries if not e.is_reviewed]
        )

    def _write_review_files(self) -> None:
        entries, states = self.journal.entries.values(), self.compute_states()
        drafts, reviewed = partition_entries(entries, states)
        self.review_entries, self.reviewed_count = rank_drafts(drafts, reviewed), len(reviewed)
        write_notice(self.root, entries)
        write_review_list(self.root, self.review_entries)

    def _find_existing_images(self) -> ExistingImages:
        return ExistingImages(self.root, self.layout, self.journal.entries)

    def _make_input_image(self, entry: JournalEntry) -> InputImage:
        path = self.layout.get_image_path(self.root, entry.file_name)
        return InputImage(path, entry.source, entry.sha256, entry.thumbnail, entry.file_name)

    def _remove_work_files(self, *names: str) -> None:
        for name in names:
            shutil.rmtree(self.root / WORK_DIRECTORY / name, ignore_errors=True)


def _match_paths(pattern: StrPath, directory: Path, paths: Collection[Path]) -> list[Path]:
    """Return the `paths` that `pattern` selects, relative to `directory` or the working one."""
    if not fspath(pattern):  # an unset shell variable must not select the working directory
        return []
    candidates = directory / pattern, Path(pattern).parent.resolve() / Path(pattern).name
    if exact_matches := [candidate for candidate in candidates if candidate in paths]:
        return exact_matches[:1]
    return [
        path
        for path in paths
        if fnmatchcase(path.name, fspath(pattern))
        or path.is_relative_to(candidates[1])
        or path.full_match(candidates[1])
    ]
