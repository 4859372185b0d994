"""`partial_labels.json`: the images of a merged dataset that are annotated for only some classes.

No label format records this, so `convert` writes it next to the labels. Without it, the objects of
the other classes would be trained as background.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np

from multibox.data.dataset import Dataset, Sample
from multibox.utils.files import read_json, write_json
from multibox.utils.names import normalize_name

PARTIAL_LABELS_FILE = "partial_labels.json"


class _Group(msgspec.Struct):
    unlabeled_classes: list[str]
    stems: list[str]  # of the image files


class _Document(msgspec.Struct):
    groups: list[_Group]


def write_partial_labels(dataset: Dataset, stems: Mapping[Sample, str], directory: Path) -> None:
    """Write the file if any sample lacks a class. `stems` names the images in `directory`."""
    groups = defaultdict(list)
    for sample, stem in stems.items():
        if sample.labeled_classes is not None:
            groups[tuple(compress(dataset.classes, ~sample.labeled_classes))].append(stem)
    if groups:
        document = _Document([_Group(list(names), group) for names, group in groups.items()])
        write_json(directory / PARTIAL_LABELS_FILE, document, overwrite=False)


def apply_partial_labels(dataset: Dataset) -> Dataset:
    """Set `Sample.labeled_classes` from the file in the dataset's root, if there is one."""
    if not (path := dataset.root / PARTIAL_LABELS_FILE).is_file():
        return dataset
    masks: dict[str, np.ndarray] = {}
    for group in read_json(path, _Document).groups:
        mask = np.array([name not in group.unlabeled_classes for name in dataset.classes], bool)
        masks |= dict.fromkeys(map(normalize_name, group.stems), mask)
    replacements = {}
    for sample in dataset.samples:
        if (listed_mask := masks.get(normalize_name(sample.path.stem))) is not None:
            mask = listed_mask.copy()
            mask[sample.labels] = True  # a class that was annotated after the conversion
            replacements[sample] = replace(sample, labeled_classes=mask)
    return dataset.replace_samples(replacements)
