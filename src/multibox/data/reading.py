"""Options that resolve ambiguities in a dataset directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from multibox.utils.errors import MultiboxError

Format = Literal["voc", "coco", "yolo", "tutorial", "label-studio"]  # those that have a writer


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Options for reading a dataset. If one is required, the error message names it.

    Parameters
    ----------
    format
        Label format to read, such as voc, coco or yolo, if several formats disagree.
    labels
        Label directory or file to read, if there are several label sets.
    images
        Image directory, if it is outside the dataset or there are several.
    class_list
        Text file with one class name per line, if the dataset has none or several.
    voc_base
        Index of the first pixel in VOC XML: 1 as in Pascal VOC, or 0. The default is 0 for
        files exported by CVAT or Label Studio, and 1 otherwise.
    long_rows
        Meaning of YOLO rows with more than six numbers, if it cannot be detected.
    box_format
        Meaning of the four box values in CSV or Hugging Face labels: two corners (xyxy), or a
        corner and a size (xywh). The defaults are xyxy for CSV and xywh for Hugging Face.
    class_attribute
        Region attribute that holds the class in VIA or Label Studio labels, or `none` for a
        single class.
    download_images
        Download the images that an Ultralytics NDJSON file lists by URL into the cache.
    unlabelled_as_background
        Treat images with no labels as background, even if the labeling appears incomplete.
    exif
        Whether boxes on images with an EXIF rotation refer to the upright image or to the
        stored pixels.
    crowd_as_objects
        Read COCO `iscrowd` regions as ordinary objects.
    rescale_boxes
        Scale boxes from the image size that their labels declare to the actual size.
    skip_unreadable
        Continue even if many images cannot be decoded. A few are always reported and skipped.
    allow_bad_boxes
        Continue even if many boxes must be reordered or skipped.
    """

    format: str | None = None
    labels: Path | None = None
    images: Path | None = None
    class_list: Path | None = None
    voc_base: Literal[0, 1] | None = None
    long_rows: Literal["polygons", "keypoints"] | None = None
    box_format: Literal["xyxy", "xywh"] | None = None
    class_attribute: str | None = None
    download_images: bool = False
    unlabelled_as_background: bool = False
    exif: Literal["upright", "stored"] | None = None
    crowd_as_objects: bool = False
    rescale_boxes: bool = False
    skip_unreadable: bool = False
    allow_bad_boxes: bool = False

    def __post_init__(self) -> None:
        for option, value, choices in (
            ("voc_base", self.voc_base, (0, 1, None)),
            ("long_rows", self.long_rows, ("polygons", "keypoints", None)),
            ("box_format", self.box_format, ("xyxy", "xywh", None)),
            ("exif", self.exif, ("upright", "stored", None)),
        ):
            if value not in choices:
                raise MultiboxError(f"{option} must be {choices[0]} or {choices[1]}: {value!r}.")
