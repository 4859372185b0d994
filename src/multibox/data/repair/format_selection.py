"""Selection of one label format for a directory that contains several."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import numpy as np

from multibox.data.dataset import Dataset, DatasetIssue, Sample
from multibox.data.file_index import File
from multibox.utils.class_names import match_classes
from multibox.utils.errors import MultiboxError
from multibox.utils.names import casefold_name

_OTHER_FORMATS = "other label formats"  # a value of `DatasetIssue.kind`
_BOX_TOLERANCE = 2  # pixels; formats differ in rounding and in 0- or 1-based coordinates
_MAX_STRAY_RATIO = 0.5  # of the images labeled only in other formats, to those in the selected one
_CHUNK_SIZE = 256  # boxes compared at once, to bound memory

# Keyed by file name and byte size, not by path: each export may have its own image copies.
_SamplesByImage = dict[tuple[str, int], Sample]


def select_format(
    datasets: list[Dataset], errors: dict[str, MultiboxError], files: Mapping[str, list[File]]
) -> Dataset:
    """Return the dataset whose annotations include those of all other `datasets`, or raise.

    Failing that, a minority of images that are labeled only in another format is skipped.
    `errors` has the formats that failed to load, and `files` the label files of every format.
    """
    root = datasets[0].root
    samples = {dataset.format: _index_samples(dataset) for dataset in datasets}
    conflicts = []
    # Prefer named classes, then explicit splits. The stable sort keeps the order of `FORMATS`.
    ranked = sorted(datasets, key=lambda d: (_has_numeric_classes(d), len(d.splits) == 1))
    for allows_strays, dataset in product((False, True), ranked):
        others = [other for other in datasets if other is not dataset]
        strays = _find_stray_samples(dataset, others, samples) if allows_strays else {}
        if conflict := next(
            filter(None, (_find_conflict(dataset, o, samples, strays) for o in others)), ""
        ):
            conflicts.append(conflict)
            continue
        reasons = [
            f"the {o.format} labels are {'skipped' if o.format in strays.values() else 'redundant'}"
            for o in others
        ]
        reasons += [f"the {name} labels are invalid ({str(e)[:-1]})" for name, e in errors.items()]
        messages = (f"using the {dataset.format} labels; {reason}" for reason in reasons)
        issues = [DatasetIssue(root, message, _OTHER_FORMATS) for message in messages]
        reported = {issue.file for issue in dataset.problems}
        issues += [
            DatasetIssue(s.path, f"is labeled only in {name}; skipped", _OTHER_FORMATS, s.path)
            for s, name in strays.items()
            if s.path not in reported
        ]
        return replace(dataset, problems=issues + dataset.problems)
    examples = ", ".join(f"{name} ({group[0]})" for name, group in files.items())
    raise MultiboxError(
        f"{root}: contains conflicting labels in {len(files)} formats: {examples}. {conflicts[0]} "
        f"Select one with --format {'|'.join(files)}, or with --labels DIRECTORY."
    )


def _index_samples(dataset: Dataset) -> _SamplesByImage:
    return {(casefold_name(s.path.name), s.path.stat().st_size): s for s in dataset.samples}


def _has_numeric_classes(dataset: Dataset) -> bool:
    return all(map(str.isdecimal, dataset.classes))


def _find_stray_samples(
    dataset: Dataset, others: list[Dataset], samples: dict[str, _SamplesByImage]
) -> dict[Sample, str]:
    """Return the format of each sample that only `others` label, or {} if they are not strays."""
    strays = {
        sample: other.format
        for other in others
        if other.splits.keys() <= {"all", *dataset.splits}  # an entire split is never skipped
        for key, sample in samples[other.format].items()
        if len(sample.boxes) and key not in samples[dataset.format]
    }
    labeled_count = sum(len(sample.boxes) > 0 for sample in dataset.samples)
    return strays if len(strays) <= _MAX_STRAY_RATIO * labeled_count else {}


def _find_conflict(
    dataset: Dataset,
    other: Dataset,
    samples: dict[str, _SamplesByImage],
    strays: Mapping[Sample, str],
) -> str | None:
    """Describe the first image with objects in `other` that `dataset` annotates differently."""
    labels, other_labels = np.zeros(len(dataset.classes)), np.zeros(len(other.classes))
    # Numeric class names match any class, so only the boxes are compared for those.
    if not (_has_numeric_classes(dataset) or _has_numeric_classes(other)):
        labels = np.arange(len(dataset.classes), dtype=float)
        other_labels = np.array(match_classes(other.classes, dataset.classes), float)  # None is NaN
    for key, other_sample in samples[other.format].items():
        if (
            len(other_sample.boxes)
            and other_sample not in strays
            and not (
                (sample := samples[dataset.format].get(key))
                and _contains_objects(sample, labels, other_sample, other_labels)
                and _contains_objects(other_sample, other_labels, sample, labels)
            )
        ):
            return f"{dataset.format} and {other.format} disagree on {other_sample.path.name}."
    return None


def _contains_objects(
    sample: Sample, label_map: np.ndarray, query: Sample, query_label_map: np.ndarray
) -> bool:
    """Return whether `sample` has all objects of `query` but crowds, which few formats store."""
    boxes, labels = query.boxes[~query.crowd], query_label_map[query.labels[~query.crowd]]
    for start in range(0, len(boxes), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        is_close = (abs(boxes[chunk, None] - sample.boxes) <= _BOX_TOLERANCE).all(2)
        if not (is_close & (labels[chunk, None] == label_map[sample.labels])).any(1).all():
            return False
    return True
