"""Writing of Label Studio tasks: drafts become predictions, and other labels annotations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

import msgspec
import numpy as np

from multibox.boxes.ops import Size
from multibox.data.dataset import Dataset, Sample
from multibox.data.formats.writing import (
    ConversionWarnings,
    assign_unique_stems,
    copy_image,
    round_values,
    write_lines,
)
from multibox.data.reading import Reading
from multibox.images.decode import (
    JPEG_SUFFIXES,
    TIFF_SUFFIXES,
    fit_intensity_range,
    read_header,
    read_image,
)
from multibox.images.encode import encode_image

TASKS_FILE, CONFIG_FILE, IMAGE_DIRECTORY = "tasks.json", "label_config.xml", "images"

_LOCAL_FILES_URL = "/data/local-files/?d="  # followed by a path in the document root
_BROWSER_SUFFIXES = JPEG_SUFFIXES | {".png", ".bmp", ".webp", ".avif"}


def format_results(
    boxes: np.ndarray,
    names: Sequence[str],
    size: Size,
    control_name: str = "label",
    image_name: str = "image",
) -> list[dict[str, Any]]:
    """Return a region for each of the (N, 4) `boxes`, for the tags with the given names."""
    corners = 100 * boxes.astype(np.float64) / (*size, *size)
    return [
        {
            "id": f"box{index}",
            "type": "rectanglelabels",
            "from_name": control_name,
            "to_name": image_name,
            "original_width": size[0],
            "original_height": size[1],
            "image_rotation": 0,
            "value": dict(zip(("x", "y", "width", "height"), round_values(row), strict=True))
            | {"rotation": 0, "rectanglelabels": [names[index]]},
        }
        for index, row in enumerate(np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]))
    ]


def write_labels(dataset: Dataset, root: Path, reading: Reading) -> ConversionWarnings:
    warnings = ConversionWarnings()
    stems = assign_unique_stems(dataset.samples, warnings)
    names = _write_images(stems, root / IMAGE_DIRECTORY, warnings)
    tasks = [_format_task(sample, names[sample], dataset.classes) for sample in stems]
    (root / TASKS_FILE).write_bytes(msgspec.json.encode(tasks))
    write_lines(
        root / CONFIG_FILE,
        [
            "<View>",
            '  <Image name="image" value="$image" zoom="true"/>',
            '  <RectangleLabels name="label" toName="image" canRotate="false">',
            *(f"    <Label value={quoteattr(name)}/>" for name in dataset.classes),
            "  </RectangleLabels>",
            "</View>",
        ],
    )
    warnings.add_count(
        "Difficult objects and crowd regions written as ordinary boxes",
        sum(int((sample.difficult | sample.crowd).sum()) for sample in stems),
    )
    if len(dataset.splits) > 1:
        warnings.append("Splits are not preserved")
    return warnings


def _write_images(
    stems: dict[Sample, str], directory: Path, warnings: ConversionWarnings
) -> dict[Sample, str]:
    """Copy the images, re-encoding those that a browser would not display upright."""
    directory.mkdir()
    names = {s: copy_image(s, directory, stems[s]) for s in stems if _is_displayable(s.path)}
    others = [sample for sample in stems if sample not in names]
    deep_pixels = fit_intensity_range(others)
    for sample in others:
        suffix = ".png" if sample.path.suffix.lower() in TIFF_SUFFIXES else ".jpg"
        names[sample] = stems[sample] + suffix
        pixels = read_image(sample.path, deep_pixels=deep_pixels).pixels
        (directory / names[sample]).write_bytes(encode_image(pixels, suffix))
    warnings.add_count("Images re-encoded as 8-bit PNG or JPEG, for browsers", len(others))
    return names


def _is_displayable(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".webp":  # Chromium ignores its EXIF orientation
        return read_header(path).orientation == 1
    return suffix in _BROWSER_SUFFIXES


def _format_task(sample: Sample, file_name: str, classes: Sequence[str]) -> dict[str, Any]:
    task = {"data": {"image": _LOCAL_FILES_URL + quote(f"{IMAGE_DIRECTORY}/{file_name}")}}
    results = format_results(sample.boxes, [classes[i] for i in sample.labels], sample.size)
    if not sample.is_draft:
        return task | {"annotations": [{"result": results}]}
    return task | {
        "predictions": [{"model_version": "drafts", "result": results}] if results else []
    }
