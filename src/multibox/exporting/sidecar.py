"""The files beside an export, for programs that cannot read its embedded metadata."""

import json
from pathlib import Path
from typing import Any

from multibox.images.transforms import MAX_STRETCH, PAD_VALUE, SIZE_DIVISOR
from multibox.inference.engines.layouts import (
    NCNN_YOLO_INPUT,
    NCNN_YOLO_OUTPUT,
    SSD_OUTPUTS,
    YOLO_INPUT,
    YOLO_OUTPUT,
)
from multibox.inference.input_layout import list_input_sizes
from multibox.models.config import ModelCard
from multibox.utils.files import make_json_matcher
from multibox.utils.options import Layout

is_sidecar = make_json_matcher("classes", "thresholds", "preprocessing", "layout")

_NMS_OUTPUTS = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")


def get_sidecar_paths(path: Path, layout: Layout) -> tuple[Path, ...]:
    """Return the JSON file and, for a third-party layout, the label file.

    The names include the suffix of `path`, because exports to several formats often share a stem.
    """
    suffixes = [".json"] if layout == "native" else [".json", ".labels.txt"]
    return tuple(path.with_name(path.name + suffix) for suffix in suffixes)


def encode_sidecars(path: Path, card: ModelCard, format_name: str) -> dict[Path, bytes]:
    """Return the content of each of `get_sidecar_paths`."""
    description = json.dumps(describe_export(card, format_name), indent=2, ensure_ascii=False)
    texts = f"{description}\n", _format_labels(card.classes)
    paths = get_sidecar_paths(path, card.layout)
    return dict(zip(paths, map(str.encode, texts), strict=False))


def describe_export(card: ModelCard, format_name: str) -> dict[str, Any]:
    """Return what a program needs to run the export. The keys are documented, and never renamed."""
    normalization, nms = card.normalisation, card.suppression
    # Unset values are omitted, because OpenCV's JSON parser rejects null.
    has_range = not isinstance(normalization.deep_pixels, str)
    intensity_range = {"intensity_range": normalization.deep_pixels} if has_range else {}
    limit = {"max_detections": nms.max_detections} if nms.max_detections else {}
    is_dynamic = card.resize_mode == "dynamic"
    return {
        "format": format_name,
        "layout": card.layout,
        "classes": card.classes,
        "thresholds": card.get_thresholds(),
        "preprocessing": {
            "size": card.size,
            "sizes": list(dict.fromkeys(list_input_sizes(card.size)))
            if is_dynamic
            else [card.size],
            "resize": card.with_fixed_input().resize_mode,
            "max_stretch": MAX_STRETCH,
            "pad_value": PAD_VALUE,
            "antialias": normalization.antialias,
            **intensity_range,
        },
        "input": _describe_input(card, format_name),
        "outputs": _get_output_names(card, format_name),
        "box_format": _get_box_format(card, format_name),
        "nms": {
            "in_graph": card.nms_in_graph,
            "iou": nms.iou,
            "class_groups": nms.get_class_groups(len(card.classes)),
            "soft": nms.soft,
            **limit,
        },
        "licenses": card.terms,
    }


def format_preprocessing(card: ModelCard) -> str:
    """Return instructions for fitting an image to the export's input."""
    size = "{} x {}".format(*card.size)
    text = f"Stretch each image to {size}."
    if card.resize_mode == "dynamic":
        text = (
            f"Resize each image to about the area of {size}, keeping its aspect ratio, and pad it "
            f"with gray {PAD_VALUE} to multiples of {SIZE_DIVISOR}. For a fixed input, use --size."
        )
    elif card.resize_mode == "letterbox":
        text = (
            f"Resize each image to fit {size}, keeping its aspect ratio, and pad it with gray "
            f"{PAD_VALUE}. multibox tiles an image instead if that would shrink objects too much."
        )
    if not isinstance(intensity_range := card.normalisation.deep_pixels, str):
        text += " Scale values from {:g} to {:g} to 8 bits first.".format(*intensity_range)
    return text


def _describe_input(card: ModelCard, format_name: str) -> dict[str, Any]:
    is_yolo, is_ncnn = card.layout == "yolo", format_name == "NCNN"
    channels_first = is_ncnn or (is_yolo and format_name == "ONNX")
    width, height = card.size
    return {
        "name": (NCNN_YOLO_INPUT if is_ncnn else YOLO_INPUT) if is_yolo else "pixels",
        "dtype": "float32" if is_yolo or is_ncnn else "uint8",
        "shape": [1, 3, height, width] if channels_first else [1, height, width, 3],
        "channels": "RGB",
        "range": [0, 1 if is_yolo else 255],
    }


def _get_output_names(card: ModelCard, format_name: str) -> tuple[str, ...]:
    if card.layout == "yolo":
        return (NCNN_YOLO_OUTPUT if format_name == "NCNN" else YOLO_OUTPUT,)
    if card.layout == "ssd":
        return SSD_OUTPUTS
    return _NMS_OUTPUTS if card.nms_in_graph else ("boxes", "scores")


def _get_box_format(card: ModelCard, format_name: str) -> str:
    if card.layout == "yolo":
        return "cxcywh_normalized" if format_name == "LiteRT" else "cxcywh"
    return "yxyx_normalized" if card.layout == "ssd" else "xyxy"


def _format_labels(classes: tuple[str, ...]) -> str:
    """Return one line per class. Frigate reads a number that starts the file as a class index."""
    names = [" ".join(name.splitlines()) for name in classes]
    if names[0].partition(" ")[0].isdigit() and " " in names[0]:
        names = [f"{index} {name}" for index, name in enumerate(names)]
    return "".join(f"{name}\n" for name in names)
