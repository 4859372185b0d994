"""Helpers shared by the dataset writers."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from multibox.data.dataset import Sample
from multibox.data.formats.class_lists import CLASS_LIST_NAMES
from multibox.utils.names import PathAllocator, replace_unsafe_characters


class ConversionWarnings(list[str]):
    """Messages about information that the output format cannot represent."""

    def add_count(self, description: str, count: int) -> None:
        """Append `description` with its `count`, unless that is zero."""
        if count:
            self.append(f"{description}: {count:,}")


def assign_unique_stems(
    samples: Iterable[Sample], warnings: ConversionWarnings
) -> dict[Sample, str]:
    """Return a case-insensitively unique output stem per sample: its own stem where possible."""
    # Reserve the class list names, which a YOLO label file could otherwise take.
    allocator = PathAllocator(reserved=map(Path, CLASS_LIST_NAMES))
    stems = {
        sample: allocator.allocate(Path(f"{replace_unsafe_characters(sample.path.stem)}.txt")).stem
        for sample in samples
    }
    renamed_count = sum(stem != sample.path.stem for sample, stem in stems.items())
    warnings.add_count("Images renamed because of duplicate or invalid names", renamed_count)
    return stems


def copy_image(sample: Sample, directory: Path, stem: str) -> str:
    """Copy the image file into `directory` without re-encoding, and return its new name."""
    name = stem + sample.path.suffix
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(sample.path, directory / name)
    return name


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())


def round_values(values: np.ndarray) -> list[float]:
    """Round `values` to six decimals for output, converting whole numbers to `int`."""
    return [int(value) if value.is_integer() else value for value in values.round(6).tolist()]


def convert_to_inclusive_boxes(
    samples: Iterable[Sample], offsets: tuple[int, ...], decimals: int, warnings: ConversionWarnings
) -> dict[Sample, list[tuple[list[float], int, bool]]]:
    """Return each sample's VOC-style (box, label, difficult), with `offsets` added to the box."""
    objects = {}
    crowd_count = thin_count = rounded_count = 0
    for sample in samples:
        boxes = sample.boxes.round(decimals)
        # A box one pixel wide has equal inclusive corners, and would be read back as empty.
        keep_mask = (boxes[:, 2:] - boxes[:, :2] > 1 + 1e-7).all(1)
        thin_count += np.sum(~keep_mask)
        rounded_count += np.sum(keep_mask & (abs(boxes - sample.boxes) > 1e-6).any(1))
        crowd_count += np.sum(keep_mask & sample.crowd)
        corners = map(round_values, boxes[keep_mask] + offsets)
        labels, difficult = sample.labels[keep_mask], (sample.difficult | sample.crowd)[keep_mask]
        objects[sample] = list(zip(corners, labels.tolist(), difficult.tolist(), strict=True))
    warnings.add_count("Crowd regions written as difficult objects", crowd_count)
    warnings.add_count("Boxes skipped for being at most one pixel wide or high", thin_count)
    warnings.add_count("Boxes rounded to whole pixels", rounded_count)
    return objects
