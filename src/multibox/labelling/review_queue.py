"""A dataset as a queue for a labeling tool: the unreviewed images first, in review order."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from multibox.data.dataset import Dataset, Sample
from multibox.data.journal import LabelJournal
from multibox.data.review_state import compute_review_states, partition_entries
from multibox.images.decode import read_header
from multibox.labelling.ranking import rank_drafts
from multibox.utils.errors import MultiboxError


def build_review_queue(dataset: Dataset) -> Dataset:
    """Sort the output of `label`, and add its images that await a label as drafts with no boxes.

    Any other dataset is returned unchanged.
    """
    journal = LabelJournal(dataset.root)
    if journal.header is None:
        return dataset
    layout, entries = journal.header.layout, journal.entries.values()
    states = compute_review_states(dataset.root, layout, entries)
    samples, queue = {sample.path: sample for sample in dataset.samples}, []
    for entry in rank_drafts(*partition_entries(entries, states)):
        path = layout.get_image_path(dataset.root, entry.file_name)
        if path in samples:
            queue.append(samples.pop(path))
        elif not entry.objects:
            with suppress(MultiboxError):  # `check` reports unreadable images
                queue.append(_make_empty_draft(path))
    return replace(dataset, splits={"all": [*queue, *samples.values()]})


def _make_empty_draft(path: Path) -> Sample:
    boxes, labels, flags = np.empty((0, 4)), np.empty(0, np.int64), np.empty(0, bool)
    return Sample(path, read_header(path).size, boxes, labels, flags, flags, is_draft=True)
