"""The projects whose checkpoints can be imported, and the settings that their weights assume."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from multibox.importing import layer_names
from multibox.models.architectures import m2det, refinedet, rfbnet, ssd, ssdlite
from multibox.models.config import IMAGENET, Normalisation, PriorLevel, Priors, Suppression, Variant
from multibox.models.priors import generate_priors, standard_levels


class PriorPreset(NamedTuple):
    """An input size and priors that a project offers. The weights do not record which was used."""

    size: int
    priors: Priors
    dataset: str | None = None  # set if the project has different priors for each dataset


@dataclass(frozen=True)
class Project:
    """A checkpoint source: its key names, preprocessing, postprocessing and priors."""

    name: str
    arch: str
    layers: layer_names.LayerNames
    normalization: Normalisation
    suppression: Suppression
    presets: Sequence[PriorPreset]
    infer_variant: Callable[[Mapping[str, Tensor]], Variant] = lambda _: {}  # takes renamed keys
    from_numpy: bool = False  # whether the project saves NumPy arrays


def recover_tutorial_priors(stored: Tensor) -> Priors | None:
    """Infer prior shapes, which users of sgrvinod's SSD tutorial often edit, from (P, 4) priors."""
    grids = [(side, side) for side in (38, 19, 10, 5, 3, 1)]
    default, boxes = generate_priors(ssd.TUTORIAL_PRIORS, grids, (300, 300)), stored.float() * 300
    if boxes.shape != default.shape or not torch.allclose(boxes[:, :2], default[:, :2], atol=0.01):
        return None
    levels, start = [], 0
    for level, (side, _) in zip(ssd.TUTORIAL_PRIORS.levels, grids, strict=True):
        shapes = boxes[start : start + len(level.shapes), 2:].tolist()
        levels.append(PriorLevel(tuple(map(tuple, shapes))))
        start += side * side * len(level.shapes)
    return Priors(tuple(levels), clip="all")


def _make_presets(
    size: int, ratios: Sequence[Sequence[float]], steps: Sequence[float]
) -> list[PriorPreset]:
    """Return SSD's clipped priors for VOC and for COCO at an input `size` of 300 or 512."""
    return [
        PriorPreset(size, Priors(standard_levels(sizes, ratios, steps), clip="all"), dataset)
        for dataset, sizes in _SSD_PRIOR_SIZES[size].items()
    ]


def _infer_ssdlite_variant(tensors: Mapping[str, Tensor]) -> Variant:
    last_weight = tensors.get("backbone.coarse.3.0.weight")
    return {"reduced_tail": last_weight is None or len(last_weight) == 480}


def _infer_m2det_variant(tensors: Mapping[str, Tensor]) -> Variant:
    return {"sfam": "neck.sfam.fc1.weight" in tensors}


# Caffe's `min_size` of each level, then the last `max_size`, by input size and dataset.
_SSD_PRIOR_SIZES: dict[int, dict[str, Sequence[float]]] = {
    300: {"voc": ssd.VOC_SIDES, "coco": (21, 45, 99, 153, 207, 261, 315)},
    512: {
        "voc": (35.84, 76.8, 153.6, 230.4, 307.2, 384, 460.8, 537.65),
        "coco": (20.48, 51.2, 133.12, 215.04, 296.96, 378.88, 460.8, 542.72),
    },
}
_SSD300_VOC, _SSD300_COCO = _make_presets(300, ssd.RATIOS, ssd.STEPS)
_M2DET_512_LEVELS = standard_levels(
    (30.72, 76.8, 168.96, 261.12, 353.28, 445.44, 537.6), m2det.RATIOS, (8, 16, 32, 64, 128, 256)
)
_REFINEDET_PRIORS = replace(refinedet.REFINEDET320.priors, clip="all")

_CAFFE_BGR = Normalisation(mean=(104.0, 117.0, 123.0), order="bgr")
_CAFFE_RGB = Normalisation(mean=(123.0, 117.0, 104.0))

_JITTOR = Project(
    name="Jittor's SSD300",
    arch="ssd300",
    layers=layer_names.TUTORIAL,
    normalization=IMAGENET,
    suppression=Suppression(top_k=None),
    presets=[PriorPreset(300, ssd.TUTORIAL_PRIORS)],
    from_numpy=True,
)
_LUFFICC = Project(
    name="lufficc's SSD300",
    arch="ssd300",
    layers=layer_names.map_lufficc(extra_layer_count=8),
    normalization=_CAFFE_RGB,
    suppression=Suppression(top_k=None, max_detections=100),
    presets=[_SSD300_VOC, _SSD300_COCO],
)

PROJECTS = (
    Project(
        name="torchvision's SSD300",
        arch="ssd300",
        layers=layer_names.TORCHVISION_SSD,
        normalization=Normalisation(mean=(0.48235 * 255, 0.45882 * 255, 0.40784 * 255)),
        suppression=Suppression(clip_first=True),
        presets=[_SSD300_COCO._replace(priors=replace(_SSD300_COCO.priors, clip="size"))],
    ),
    Project(
        name="torchvision's SSDLite320",
        arch="ssdlite320",
        layers=layer_names.TORCHVISION_SSDLITE,
        normalization=Normalisation(mean=(127.5, 127.5, 127.5), std=(127.5, 127.5, 127.5)),
        suppression=ssdlite.SSDLITE320.suppression,
        presets=[PriorPreset(320, ssdlite.SSDLITE320.priors)],
        infer_variant=_infer_ssdlite_variant,
    ),
    Project(
        name="amdegroot's SSD300",
        arch="ssd300",
        layers=layer_names.AMDEGROOT,
        normalization=_CAFFE_RGB,
        suppression=Suppression(top_k=200, max_detections=None),
        presets=[_SSD300_COCO, _SSD300_VOC],
    ),
    replace(
        _JITTOR,
        name="sgrvinod's SSD300",
        normalization=replace(IMAGENET, antialias=True),
        from_numpy=False,
    ),
    _JITTOR,
    _LUFFICC,
    replace(
        _LUFFICC,
        name="lufficc's SSD512",
        arch="ssd512",
        layers=layer_names.map_lufficc(extra_layer_count=10),
        presets=_make_presets(512, ssd.RATIOS_512, ssd.STEPS_512),
    ),
    Project(
        name="RFBNet300",
        arch="rfbnet300",
        layers=layer_names.RFBNET,
        normalization=_CAFFE_BGR,
        suppression=rfbnet.RFBNET300.suppression,
        presets=_make_presets(300, rfbnet.RATIOS, ssd.STEPS),
    ),
    Project(
        name="RefineDet.PyTorch",
        arch="refinedet320",
        layers=layer_names.REFINEDET,
        normalization=_CAFFE_RGB,
        suppression=Suppression(top_k=1000, max_detections=None),
        presets=[PriorPreset(320, _REFINEDET_PRIORS), PriorPreset(512, _REFINEDET_PRIORS)],
    ),
    Project(
        name="M2Det on VGG-16",
        arch="m2det320",
        layers=layer_names.M2DET,
        normalization=_CAFFE_BGR,
        suppression=m2det.M2DET320.suppression,
        presets=[
            PriorPreset(320, m2det.M2DET320.priors),
            PriorPreset(512, Priors(_M2DET_512_LEVELS, clip="all")),
        ],
        infer_variant=_infer_m2det_variant,
    ),
)
