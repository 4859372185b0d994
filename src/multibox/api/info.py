"""`multibox.info`: describe a model or the environment."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

from multibox import __version__
from multibox.utils.options import Model
from multibox.utils.paths import get_cache_directory
from multibox.utils.system import get_cpu_count
from multibox.utils.terminal import escape_control_characters

if TYPE_CHECKING:
    from multibox.models.config import ModelCard

# The display name of each inference engine, by package name.
_ENGINES = {"openvino": "OpenVINO", "torch": "PyTorch", "ncnn": "NCNN", "ai-edge-litert": "LiteRT"}
# These are not dependencies, but each of them also provides `cv2`.
_OTHER_OPENCVS = ("opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless")
_RESIZE_NOTES = {
    "stretch": "",
    "dynamic": ", reshaped to each image's aspect ratio",
    "letterbox": ", to which images are padded or tiled",
}


@dataclass(frozen=True, repr=False)
class Info:
    """The result of `info`. It prints as a table."""

    facts: dict[str, list[str]]  # human-readable lines, by heading
    card: "ModelCard | None" = None  # the model's configuration, if a model was given

    def __repr__(self) -> str:
        rows = [
            ("" if index else escape_control_characters(heading), escape_control_characters(line))
            for heading, lines in self.facts.items()
            for index, line in enumerate(lines)
        ]
        width = max(len(heading) for heading, _ in rows)
        return "\n".join(f"{heading:{width}}  {line}" for heading, line in rows)


def info(model: Model | None = None) -> Info:
    """Describe a model or, without one, the versions and hardware for a bug report.

    Args:
        model: A model file, an export, a run directory, `hf:OWNER/NAME`, or `bundled`.
    """
    if model is None:
        return Info(_describe_environment())
    from multibox.loading import load_card

    card = load_card(model)
    return Info(_describe_model(card), card)


def _describe_model(card: "ModelCard") -> dict[str, list[str]]:
    from multibox.models.training_hashes import TrainingImageHashes

    image_count = len(TrainingImageHashes.from_card(card).digests)
    tags = [card.arch, *["INT8"] * card.int8, *["includes NMS"] * card.nms_in_graph]
    tags += [f"{card.layout} layout"] * (card.layout != "native")
    nms, score = card.suppression, card.score
    limit = f", at most {nms.max_detections:,} detections" if nms.max_detections else ""
    accuracy = "none recorded"
    if score:
        name = "mAP50-95" if score.metric == "coco" else "mAP50"
        accuracy = f"{name} {score.map:.3f} ({score.metric}) on {score.images:,} images"
        accuracy += f" of {score.split}"
    return {
        "Model": [", ".join(tags)],
        "Classes": [f"{len(card.classes):,}: {', '.join(card.classes)}"],
        "Input size": [f"{card.size[0]} x {card.size[1]}{_RESIZE_NOTES[card.resize_mode]}"],
        "Threshold": [_describe_thresholds(card)],
        "NMS": [f"{'soft, ' * nms.soft}{'class-agnostic, ' * nms.agnostic}IoU {nms.iou:g}{limit}"],
        "Accuracy": [accuracy],
        "Trained on": [f"{image_count:,} images" if image_count else "not recorded"],
        **{key.capitalize(): [note] for key, note in card.notes.items()},  # may replace the above
        "License": list(card.terms) or ["none recorded"],
    }


def _describe_thresholds(card: "ModelCard") -> str:
    thresholds = card.branch_thresholds | card.class_thresholds
    parts = [f"{name} {thresholds[name]:g}" for name in card.classes if name in thresholds]
    if not parts or len(parts) < len(card.classes):
        parts.append(f"{'others ' * bool(parts)}{card.default_score:g}")
    return ", ".join(parts)


def _describe_environment() -> dict[str, list[str]]:
    from multibox.inference.engines.compiled_graph import get_core, get_cpu_precisions

    cpu_name = get_core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    versions = _get_installed_versions()
    return {
        "multibox": [__version__],
        "Python": [f"{platform.python_version()} on {platform.platform()}"],
        "Processor": [f"{cpu_name}, {get_cpu_count()} cores, {' and '.join(get_cpu_precisions())}"],
        "GPU": _list_gpus() if "torch" in versions else ["unknown: PyTorch is not installed"],
        "Engines": [
            f"{engine} {versions.pop(package, 'is not installed')}"
            for package, engine in _ENGINES.items()
        ],
        "Libraries": [f"{package} {version}" for package, version in versions.items()],
        "Cache": [str(get_cache_directory())],
    }


def _get_installed_versions() -> dict[str, str]:
    """Return the version of each installed dependency, including optional ones."""
    names, versions = {*_ENGINES, *_OTHER_OPENCVS}, {}
    with suppress(metadata.PackageNotFoundError):  # multibox may be running from a source tree
        requirements = metadata.requires("multibox") or ()
        names |= {re.split(r"[^\w.-]", line)[0] for line in requirements} - {"multibox"}
    for name in sorted(names):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _list_gpus() -> list[str]:
    from multibox.utils.devices import resolves_to_cpu

    if resolves_to_cpu("auto"):
        return ["none that PyTorch can use"]
    import torch

    names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    return [f"{name}, CUDA {torch.version.cuda}" for name in names] or ["Apple GPU (MPS)"]
