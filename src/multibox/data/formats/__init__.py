"""The label formats, with their readers and writers.

To add a format, write its functions and list them in `FORMATS`. The module `pairing` has helpers
for formats with one label file per image, and for those with one file for many images.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from multibox.data.annotations import RawAnnotations
from multibox.data.dataset import Dataset
from multibox.data.file_index import File
from multibox.data.formats import (
    coco,
    createml,
    csv_tables,
    cvat,
    edge_impulse,
    huggingface,
    keras_yolo,
    kitti,
    label_studio,
    label_studio_writer,
    labelme,
    tutorial,
    ultralytics,
    via,
    voc,
    yolo,
)
from multibox.data.formats.writing import ConversionWarnings, assign_unique_stems
from multibox.data.partial_labels import PARTIAL_LABELS_FILE, write_partial_labels
from multibox.data.reading import Format, Reading
from multibox.utils.errors import make_unknown_name_error
from multibox.utils.files import stage_output_directory


class LabelFormat(NamedTuple):
    """The file suffix and the functions of one label format."""

    suffix: str
    is_label_file: Callable[[File, bytes], bool]  # takes a file and its first bytes
    read: Callable[[RawAnnotations, list[File]], None]  # fills the annotations from label files
    write: Callable[[Dataset, Path, Reading], ConversionWarnings] | None = None


# In order of preference, for a directory with the same labels in several formats.
FORMATS = {
    "voc": LabelFormat(".xml", voc.is_label_file, voc.read_labels, voc.write_labels),
    "coco": LabelFormat(".json", coco.is_label_file, coco.read_labels, coco.write_labels),
    "yolo": LabelFormat(".txt", yolo.is_label_file, yolo.read_labels, yolo.write_labels),
    "tutorial": LabelFormat(
        ".json", tutorial.is_label_file, tutorial.read_labels, tutorial.write_labels
    ),
    "cvat": LabelFormat(".xml", cvat.is_label_file, cvat.read_labels),
    "labelme": LabelFormat(".json", labelme.is_label_file, labelme.read_labels),
    "label-studio": LabelFormat(
        ".json",
        label_studio.is_label_file,
        label_studio.read_labels,
        label_studio_writer.write_labels,
    ),
    "tensorflow-csv": LabelFormat(".csv", csv_tables.is_tensorflow, csv_tables.read_tensorflow),
    "open-images": LabelFormat(".csv", csv_tables.is_open_images, csv_tables.read_open_images),
    "createml": LabelFormat(".json", createml.is_label_file, createml.read_labels),
    "huggingface": LabelFormat(".jsonl", huggingface.is_label_file, huggingface.read_labels),
    "kitti": LabelFormat(".txt", kitti.is_label_file, kitti.read_labels),
    "keras-yolo": LabelFormat(".txt", keras_yolo.is_label_file, keras_yolo.read_labels),
    "via": LabelFormat(".json", via.is_json, via.read_labels),
    "via-csv": LabelFormat(".csv", via.is_csv, via.read_labels),
    "edge-impulse": LabelFormat(".labels", edge_impulse.is_label_file, edge_impulse.read_labels),
    "ultralytics-ndjson": LabelFormat(
        ".ndjson", ultralytics.is_label_file, ultralytics.read_labels
    ),
    "huggingface-parquet": LabelFormat(
        ".parquet", huggingface.is_parquet, huggingface.read_parquet
    ),
}
LABEL_SUFFIXES = tuple(dict.fromkeys(entry.suffix for entry in FORMATS.values()))


def write_dataset(
    dataset: Dataset, to: Format, out: Path, reading: Reading | None = None
) -> list[str]:
    """Write `dataset` to the new or empty directory `out`, and return warnings about lost data."""
    writers = {name: entry.write for name, entry in FORMATS.items() if entry.write}
    if to not in writers:
        raise make_unknown_name_error("output format", to, writers)
    with stage_output_directory(out) as staging_directory:
        warnings = writers[to](dataset, staging_directory, reading or Reading())
        if any(sample.labeled_classes is not None for sample in dataset.samples):
            stems = assign_unique_stems(dataset.samples, ConversionWarnings())
            if to == "tutorial":  # it refers to the original images
                stems = {sample: sample.path.stem for sample in stems}
            write_partial_labels(dataset, stems, staging_directory)
    if to != "coco" and dataset.category_ids:
        warnings.append("COCO ids and areas are not preserved")
    regions = (sample.ignored_regions for sample in dataset.samples)
    warnings.add_count("DontCare regions skipped", sum(len(r) for r in regions if r is not None))
    warnings.add_count(
        f"Images annotated for only some classes (other tools ignore {PARTIAL_LABELS_FILE})",
        sum(sample.labeled_classes is not None for sample in dataset.samples),
    )
    return warnings
