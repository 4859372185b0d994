"""Crash-safe writing of batches of drafts into a dataset that people may be editing.

A batch is prepared in a staging directory, which is then renamed to `pending`. Each label file is
committed by renaming it from there into the dataset, unless its destination changed since it was
compared with the journal. The absence of a pending label file therefore proves that it was
committed. Recovery completes the committed entries and discards the others, so it never writes a
label over an edit that was made after the crash.
"""

import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from multibox.data.dataset import Dataset, Sample
from multibox.data.formats import write_dataset
from multibox.data.formats.parsing import read_json
from multibox.data.formats.writing import ConversionWarnings, assign_unique_stems
from multibox.data.journal import STANDARD_LAYOUTS, JournalEntry, LabelJournal
from multibox.data.review_state import NO_LABEL, summarize_labels
from multibox.images.decode import read_image
from multibox.images.encode import encode_image
from multibox.labelling.coco_merge import create_coco_document, merge_coco_documents
from multibox.labelling.layouts import list_used_stems, update_split_lists, write_tool_files
from multibox.utils.files import write_file
from multibox.utils.names import PathAllocator, casefold_name

logger = logging.getLogger(__name__)

WORK_DIRECTORY = ".partial-drafts"  # `check_output_directory` ignores names with this prefix

# Labeling tools can open these formats. Other images, such as HEIC, are converted to JPEG.
_PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
_ENTRIES_FILE = "entries.json"


class BatchWriter:
    """Writes drafts and their journal entries. The caller must hold the directory's lock."""

    def __init__(self, root: Path, journal: LabelJournal) -> None:
        assert journal.header
        self._root, self._journal, self._layout = root, journal, journal.header.layout
        self._batch_layout = STANDARD_LAYOUTS[self._layout.format]
        self._staging = root / WORK_DIRECTORY / "staged"
        self._pending = root / WORK_DIRECTORY / "pending"
        self.finish_pending_batch()
        self._allocator = PathAllocator()
        self._used_stems = list_used_stems(root, self._layout)
        self._used_stems |= {casefold_name(Path(name).stem) for name in journal.entries}

    def write_batch(
        self, classes: Sequence[str], drafts: Sequence[tuple[Sample, JournalEntry]]
    ) -> list[JournalEntry]:
        """Write `drafts`, and return the entries of those that no person's label conflicts with.

        An entry with an empty `file_name` is for a new image, which is copied into the dataset.
        """
        batch = self._staging / "batch"
        samples = [
            sample if entry.file_name else self._stage_image(sample) for sample, entry in drafts
        ]
        label_format = self._layout.format
        write_dataset(
            Dataset(self._root, label_format, tuple(classes), {"all": samples}), label_format, batch
        )
        stems = assign_unique_stems(samples, ConversionWarnings())
        entries = {}  # by the image's name in `batch`
        for sample, (_, entry) in zip(samples, drafts, strict=True):
            batch_name = stems[sample] + sample.path.suffix
            if entry.file_name:  # recovery must not restore an image that is deleted later
                self._batch_layout.get_image_path(batch, batch_name).unlink()
            entries[batch_name] = msgspec.structs.replace(entry, file_name=sample.path.name)
        if self._layout is self._batch_layout:
            self._create_tool_files(classes)

        paths = {self._layout.get_label_path(self._root, e.file_name) for e in entries.values()}
        snapshots = {path: _read_optional_file(path) for path in paths}
        staged_entries = self._stage_labels(batch, self._drop_conflicts(entries))
        write_file(batch / _ENTRIES_FILE, msgspec.json.encode(staged_entries))
        batch.rename(self._pending)
        for entry in staged_entries:
            self._commit_label(entry.file_name, snapshots)
        committed_entries = self.finish_pending_batch()
        if conflict_count := len(drafts) - len(committed_entries):
            logger.warning("Skipped %d drafts: their label files were edited.", conflict_count)
        return committed_entries

    def finish_pending_batch(self) -> list[JournalEntry]:
        """Complete and return the entries whose labels were committed, and discard the others."""
        entries = []
        if (entries_path := self._pending / _ENTRIES_FILE).is_file():
            entries = [
                entry
                for entry in read_json(entries_path, list[JournalEntry])
                if not self._batch_layout.get_label_path(self._pending, entry.file_name).exists()
            ]
            # Images follow their labels, because an image without one may be read as background.
            for entry in entries:
                _move_new_file(
                    self._batch_layout.get_image_path(self._pending, entry.file_name),
                    self._layout.get_image_path(self._root, entry.file_name),
                )
            if entries:
                update_split_lists(self._root, self._layout, [e.file_name for e in entries])
            self._journal.append(entries)
            entries_path.unlink()
        for directory in (self._pending, self._staging):
            shutil.rmtree(directory, ignore_errors=True)
        return entries

    def _stage_image(self, sample: Sample) -> Sample:
        """Return `sample` with a file name that is unused, and that `write_dataset` will keep."""
        is_portable = sample.path.suffix.lower() in _PORTABLE_SUFFIXES
        stem = assign_unique_stems([sample], ConversionWarnings())[sample]
        path = self._allocator.allocate(
            self._staging / (stem + (sample.path.suffix if is_portable else ".jpg")),
            lambda candidate: casefold_name(candidate.stem) not in self._used_stems,
        )
        self._used_stems.add(casefold_name(path.stem))
        if path.name == sample.path.name:
            return sample
        self._staging.mkdir(exist_ok=True)
        if is_portable:
            shutil.copyfile(sample.path, path)
        else:
            path.write_bytes(encode_image(read_image(sample.path).pixels, ".jpg"))
        return replace(sample, path=path)

    def _create_tool_files(self, classes: Sequence[str]) -> None:
        write_tool_files(directory := self._staging / "tools", self._layout, classes)
        for path in [path for path in directory.rglob("*") if path.is_file()]:
            _move_new_file(path, self._root / path.relative_to(directory))

    def _drop_conflicts(self, entries: Mapping[str, JournalEntry]) -> dict[str, JournalEntry]:
        """Keep the entries whose label is absent if the image is new, or else is as drafted."""
        names = (entry.file_name for entry in entries.values())
        labels = summarize_labels(self._root, self._layout, names, self._journal.entries.values())

        def is_writable(name: str) -> bool:
            label, previous = labels.get(name, NO_LABEL), self._journal.entries.get(name)
            if previous is None:
                return label is NO_LABEL
            return label.digest == previous.label_digest and not previous.is_reviewed

        return {key: entry for key, entry in entries.items() if is_writable(entry.file_name)}

    def _stage_labels(self, batch: Path, entries: Mapping[str, JournalEntry]) -> list[JournalEntry]:
        """Give the label files in `batch` their final content and names, and add the digests."""
        layout = self._batch_layout
        file_names = {batch_name: entry.file_name for batch_name, entry in entries.items()}
        if layout.format == "coco":
            source, target = batch / layout.label_location, self._root / self._layout.label_location
            document = read_json(target, dict[str, Any]) if target.exists() else None
            document = document or create_coco_document()
            merge_coco_documents(document, read_json(source, dict[str, Any]), file_names)
            write_file(source, msgspec.json.encode(document), overwrite=True)
        else:
            for batch_name, name in file_names.items():
                if name != batch_name:  # an image in the dataset, with a name that writers avoid
                    layout.get_label_path(batch, batch_name).rename(
                        layout.get_label_path(batch, name)
                    )
        labels = summarize_labels(batch, layout, file_names.values())
        return [
            msgspec.structs.replace(entry, label_digest=digest, objects=count, categories=names)
            for entry in entries.values()
            for digest, count, names in [labels[entry.file_name]]
        ]

    def _commit_label(self, file_name: str, snapshots: dict[Path, bytes | None]) -> None:
        """Move the label file of `file_name` into the dataset, if its snapshot is still current."""
        target = self._layout.get_label_path(self._root, file_name)
        if target in snapshots and snapshots.pop(target) == _read_optional_file(target):
            source = self._batch_layout.get_label_path(self._pending, file_name)
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # preserve the permissions of an existing file
                shutil.copymode(target, source)
            source.replace(target)


def _read_optional_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _move_new_file(source: Path, target: Path) -> None:
    if source.exists() and not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
