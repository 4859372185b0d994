"""Preservation of the drafted state when `convert` writes a dataset in another format."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import msgspec

from multibox.data.dataset import Dataset, Sample
from multibox.data.formats.writing import ConversionWarnings, assign_unique_stems
from multibox.data.journal import STANDARD_LAYOUTS, JournalEntry, JournalHeader, LabelJournal
from multibox.data.loading import load_dataset
from multibox.data.review_state import summarize_labels
from multibox.labelling.layouts import infer_layout, list_labeled_classes
from multibox.labelling.review_files import write_notice


def copy_draft_entries(dataset: Dataset, label_format: str, out: Path) -> list[str]:
    """Write a journal for the drafts of `dataset`, which `write_dataset` has written to `out`.

    Returns:
        A warning if some drafts cannot be recorded, and will therefore count as reviewed.
    """
    source_entries, warnings = dict(_find_draft_entries(dataset)), ConversionWarnings()
    entries = []
    if source_entries and label_format in STANDARD_LAYOUTS:
        custom_layout = None if [*dataset.splits] == ["all"] else infer_layout(load_dataset(out))
        layout = custom_layout or STANDARD_LAYOUTS[label_format]
        stems = assign_unique_stems(dataset.samples, ConversionWarnings())
        by_name = {stems[s] + s.path.suffix: entry for s, entry in source_entries.items()}
        for name, label in summarize_labels(out, layout, by_name).items():
            digest = by_name[name].label_digest and label.digest  # None if it is unverifiable
            changes = {"file_name": name, "label_digest": digest, "objects": label.object_count}
            entries.append(
                msgspec.structs.replace(by_name[name], categories=label.categories, **changes)
            )
        journal, classes = LabelJournal(out), list_labeled_classes(dataset)
        journal.create(JournalHeader(layout.format, classes, custom_layout=custom_layout))
        journal.append(entries)
        write_notice(out, entries)
    warnings.add_count("Drafts no longer marked as drafts", len(source_entries) - len(entries))
    return warnings


def _find_draft_entries(dataset: Dataset) -> Iterator[tuple[Sample, JournalEntry]]:
    read_journal = cache(LabelJournal)
    for sample in dataset.samples:
        journals = map(read_journal, sample.path.parents if sample.is_draft else ())
        entries = (journal.entries.get(sample.path.name) for journal in journals)
        if entry := next(filter(None, entries), None):
            yield sample, entry
