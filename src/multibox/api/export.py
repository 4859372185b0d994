"""The `export` command: convert a model to ONNX, LiteRT or NCNN."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from multibox.data.reading import Reading
from multibox.utils.class_names import Renames
from multibox.utils.errors import MultiboxError, make_unknown_name_error
from multibox.utils.files import check_output_file, write_file
from multibox.utils.options import Layout, Model, SizeOption, check_unit_interval, parse_size
from multibox.utils.paths import StrPath

if TYPE_CHECKING:
    from multibox.data.dataset import Dataset
    from multibox.exporting.int8 import Int8Report
    from multibox.models.network import Network

logger = logging.getLogger(__name__)

_REQUIRED_EXTRAS = {"ONNX": "train", "LiteRT": "litert-export", "NCNN": "ncnn-export"}
_FORMATS_BY_OPTION = {
    "--int8": ("ONNX", "LiteRT"),
    "--nms": ("ONNX",),
    "--float16": ("ONNX", "NCNN"),
    "--layout ssd": ("ONNX", "LiteRT"),
}
# Values that users give to `--format`, which selects a label format, to select an export format.
_SUFFIXES_BY_FORMAT_NAME = {
    "onnx": ".onnx",
    "tflite": ".tflite",
    "litert": ".tflite",
    "ncnn": ".param",
    "param": ".param",
}


@dataclass(frozen=True)
class Exported:
    """The result of `export`."""

    path: Path
    files: tuple[Path, ...]  # `path`, and for NCNN also the weights file
    int8: "Int8Report | None" = None
    sidecars: tuple[Path, ...] = ()  # the JSON description and, with a layout, the label file
    preprocessing: str = ""  # how to fit an image to the input


def export(
    model: Model | None = None,
    *,
    out: StrPath,
    layout: Layout = "native",
    size: SizeOption | None = None,
    int8: StrPath | None = None,
    nms: bool = False,
    score: float | None = None,
    max_detections: int | None = None,
    float16: bool = False,
    pictures: StrPath | None = None,
    rename: Renames | None = None,
    reading: Reading | None = None,
) -> Exported:
    """Export a model to ONNX, LiteRT or NCNN, verifying its outputs against the source model.

    Args:
        model: `.safetensors` file, run directory, `hf:OWNER/NAME` or network. Defaults to the
            bundled model.
        out: Output file, which must not exist: `.onnx`, `.tflite` for LiteRT, or `.param` for
            NCNN, which also writes a `.bin` weights file. `OUT.json` describes the export.
        layout: Input and output tensors: `yolo` for programs that run YOLOv8, or `ssd` for those
            that run TensorFlow's SSD models, which includes NMS.
        size: Fixed input size, as in 320 or 416x224. By default, the export accepts the same input
            shapes as the model, but a `layout` has one size that suits the model's images.
        int8: Dataset directory to calibrate INT8 quantization on. ONNX and LiteRT only.
        nms: Include NMS in the graph, so that it outputs final detections. ONNX only.
        score: Score threshold in the graph; requires `nms` or a `layout`. Defaults to the
            model's thresholds.
        max_detections: Number of output rows of a graph with NMS. Defaults to the model's limit.
        float16: Store the weights as float16; arithmetic stays float32. ONNX and NCNN only.
        pictures: Image or directory to verify on. Defaults to `int8` images or synthetic ones.
        rename: Rename classes of the `int8` dataset, as OLD=NEW, as was done for training.
        reading: Options for reading the `int8` dataset.
    """
    from multibox.data.merge import load_datasets
    from multibox.exporting.sidecar import (
        encode_sidecars,
        format_preprocessing,
        get_sidecar_paths,
        is_sidecar,
    )
    from multibox.loading import load_card, load_network, resolve_model
    from multibox.models.metadata import get_export_format, get_ncnn_weights_path
    from multibox.utils.dependencies import require_extra

    # Validate all arguments before the slow PyTorch import.
    source, path = resolve_model(model), Path(out)
    if isinstance(source, Path) and (source_format := get_export_format(source)):
        raise MultiboxError(f"{source}: already {source_format}. Export the .safetensors model.")
    reading = _check_reading_options(path, reading or Reading(), rename, int8 is not None)
    if not (format_name := get_export_format(path)):
        raise MultiboxError(f"{path}: the file name must end in .onnx, .tflite or .param.")
    _check_graph_options(layout, nms, score, max_detections)
    _check_format_options(format_name, layout, int8 is not None, nms, float16)
    input_size = None if size is None else parse_size(size)
    files = (path, get_ncnn_weights_path(path)) if format_name == "NCNN" else (path,)
    sidecars = get_sidecar_paths(path, layout)
    # The sidecars of a deleted export may be replaced.
    has_stale_sidecars = sidecars[0].is_file() and is_sidecar(sidecars[0])
    for file in (*files, *sidecars):
        check_output_file(file, has_stale_sidecars and file in sidecars)
    load_card(source)
    require_extra(_REQUIRED_EXTRAS[format_name], f"Exporting to {format_name}")
    dataset = None if int8 is None else load_datasets(int8, reading, rename=rename)

    from multibox.exporting.card import make_export_card
    from multibox.exporting.resizing import choose_fixed_size, resize_network
    from multibox.exporting.verification import DynamicInputError

    network = load_network(source)
    if input_size or layout != "native":
        network = resize_network(network, input_size or choose_fixed_size(network.card))
    network.card = make_export_card(
        network.card,
        len(network.priors),
        format_name,
        layout=layout,
        nms=nms,
        score=score,
        max_detections=max_detections,
    )
    if layout == "yolo" and network.card.resize_mode == "stretch":
        logger.warning(
            "This model was trained on stretched images, and most YOLO programs pad them. "
            "For its full accuracy, resize images to %d x %d before passing them.",
            *network.card.size,
        )
    try:
        contents, report = _convert_network(network, format_name, pictures, dataset, float16)
    except DynamicInputError:
        network = resize_network(network, choose_fixed_size(network.card))
        contents, report = _convert_network(network, format_name, pictures, dataset, float16)
        logger.warning(
            "%s cannot resize this network, so the export has a fixed input of %d x %d.",
            format_name,
            *network.card.size,
        )
    card = network.card
    _write_all_or_none(
        dict(zip(files, contents, strict=True)),
        encode_sidecars(path, card, format_name),
        has_stale_sidecars,
    )
    return Exported(path, files, report, sidecars, format_preprocessing(card))


def _convert_network(
    network: "Network",
    format_name: str,
    image_path: StrPath | None,
    dataset: "Dataset | None",
    float16: bool,
) -> "tuple[tuple[bytes, ...], Int8Report | None]":
    """Return the content of each of `Exported.files`. `dataset` selects INT8 quantization."""
    from multibox.exporting.int8 import load_int8_data
    from multibox.exporting.verification import load_verification_images

    int8_data = None if dataset is None else load_int8_data(dataset, network.card)
    calibration_images = int8_data.calibration_images if int8_data else None
    images = load_verification_images(network.card, image_path, calibration_images)
    if format_name == "NCNN":
        from multibox.exporting.ncnn import export_ncnn

        return export_ncnn(network, images, float16=float16), None
    if format_name == "LiteRT":
        from multibox.exporting.litert import export_litert

        content, report = export_litert(network, images, int8_data)
    else:
        from multibox.exporting.onnx import export_onnx

        content, report = export_onnx(network, images, int8_data, float16=float16)
    return (content,), report


def _write_all_or_none(
    files: dict[Path, bytes], sidecars: dict[Path, bytes], overwrite_sidecars: bool
) -> None:
    written: list[Path] = []
    try:
        # In reverse, so that a `.param` file never exists without its weights.
        for path, content in (*reversed(files.items()), *sidecars.items()):
            write_file(path, content, overwrite_sidecars and path in sidecars)
            written.append(path)
    except BaseException:
        for path in filter(Path.is_file, written):  # never unlink a device or a pipe
            path.resolve().unlink()
        raise


def _check_reading_options(
    path: Path, reading: Reading, rename: Renames | None, has_dataset: bool
) -> Reading:
    """Reject dataset options that would have no effect, and return those for the dataset."""
    if suffix := _SUFFIXES_BY_FORMAT_NAME.get(str(reading.format).lower().lstrip(".")):
        if path.suffix.lower() != suffix:
            raise MultiboxError(
                f"--format {reading.format} conflicts with --out {path}. The file extension "
                f"selects the export format: use --out {path.with_suffix(suffix)}."
            )
        reading = replace(reading, format=None)
    if has_dataset:
        return reading
    if reading.format is not None:
        hint = f" Did you mean --layout {reading.format}?" * (reading.format in get_args(Layout))
        raise MultiboxError(
            "--format is the label format of the --int8 dataset. The extension of --out selects "
            f"the export format: .onnx, .tflite or .param.{hint}"
        )
    for name, value in (vars(reading) | {"rename": rename or None}).items():
        if value is not None and value is not False:
            option = name.replace("_", "-")
            raise MultiboxError(f"--{option} applies to the dataset of --int8, and requires it.")
    return reading


def _check_graph_options(
    layout: Layout, nms: bool, score: float | None, max_detections: int | None
) -> None:
    if layout not in get_args(Layout):
        raise make_unknown_name_error("layout", layout, get_args(Layout))
    check_unit_interval("--score", score)
    if nms and layout == "yolo":
        raise MultiboxError("--layout yolo excludes --nms: YOLO programs apply their own NMS.")
    if score is not None and not nms and layout == "native":
        raise MultiboxError("--score requires --nms or --layout.")
    if max_detections is not None and not nms and layout != "ssd":
        raise MultiboxError("--max-detections requires --nms or --layout ssd.")


def _check_format_options(
    format_name: str, layout: Layout, int8: bool, nms: bool, float16: bool
) -> None:
    is_ssd = layout == "ssd"
    requested = {"--int8": int8, "--nms": nms and not is_ssd, "--float16": float16}
    for option, is_requested in (requested | {"--layout ssd": is_ssd}).items():
        if is_requested and format_name not in (formats := _FORMATS_BY_OPTION[option]):
            hint = " Use --layout ssd." * ((option, format_name) == ("--nms", "LiteRT"))
            raise MultiboxError(
                f"{option} supports {' and '.join(formats)}, not {format_name}.{hint}"
            )
