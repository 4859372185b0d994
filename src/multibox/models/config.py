"""`ModelCard`: the configuration that every model file stores beside its weights.

These classes are serialized by field name, so renaming a field changes the file format.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from multibox.boxes.ops import Size
from multibox.images.bit_depth import FEWEST_BITS, DeepPixels
from multibox.models.migrations import migrate_v1_notes
from multibox.utils.errors import MultiboxError
from multibox.utils.options import DEFAULT_SCORE, Layout

FORMAT_VERSION = 3  # the version that is written; all earlier versions can be read
CHECKSUM_PLACEHOLDER = "multibox-crc32:--------"  # `metadata.embed_checksum` replaces the dashes

Activation = Literal["softmax", "sigmoid"]
Variant = dict[str, bool | int | str]
# How an image is mapped to the network's input:
# - stretch: it is resized to `ModelCard.size`, whatever its aspect ratio.
# - dynamic: it keeps its aspect ratio, and the input shape is chosen to fit it.
# - letterbox: it keeps its aspect ratio, and is padded or tiled to `ModelCard.size`.
ResizeMode = Literal["stretch", "dynamic", "letterbox"]


@dataclass(frozen=True)
class Normalisation:
    """Preprocessing: (pixels - mean) / std, for pixels from 0 to 255 with channels in `order`."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    order: Literal["rgb", "bgr"] = "rgb"
    antialias: bool = False  # antialiased resizing, as in Pillow, instead of plain bilinear
    deep_pixels: DeepPixels = FEWEST_BITS  # how images of more than 8 bits are scaled to 8


IMAGENET = Normalisation(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))


@dataclass(frozen=True)
class PriorLevel:
    """The priors (anchors) of one feature map, in input pixels."""

    shapes: tuple[tuple[float, float], ...]  # width and height of each prior in a cell
    step: float | None = None  # distance between cell centers; default: input size / map size
    first: float | None = None  # center of the first cell; default: step / 2


@dataclass(frozen=True)
class Priors:
    """The priors (anchors) of a detector: one level per feature map, finest first."""

    levels: tuple[PriorLevel, ...]
    clip: Literal["none", "size", "all"] = "none"  # clamp w, h or cx, cy, w, h to the input size

    def with_default_steps(self, steps: Sequence[float]) -> Self:
        """Assign `steps`, one per level, to the levels that have no `step`."""
        pairs = zip(self.levels, steps, strict=True)
        return replace(self, levels=tuple(replace(a, step=a.step or step) for a, step in pairs))


class Suppression(msgspec.Struct, frozen=True):
    """Non-maximum suppression (NMS) settings. The defaults are those of SSD."""

    score_threshold: float = msgspec.field(default=0.01, name="floor")  # used for evaluation
    top_k: int | None = 400  # candidates per class before NMS
    iou: float = 0.45
    max_per_class: int | None = None
    max_detections: int | None = 200
    soft: bool = False  # linear soft-NMS: decay the scores of overlapping boxes
    clip_first: bool = False  # clip boxes to the image before NMS instead of after
    plus_one: bool = False  # compute IoU in image pixels, with width = x1 - x0 + 1
    agnostic: bool = False  # after per-class NMS, also suppress overlapping boxes of other classes
    # A group index per class: `agnostic` then applies within each group. Empty means one group.
    class_groups: tuple[int, ...] = ()
    # A threshold per class index, none below `score_threshold`. It is empty in a stored model:
    # `override_nms_config` derives it from `ModelCard.class_thresholds`.
    class_thresholds: tuple[float, ...] = ()

    def get_thresholds(self, class_count: int) -> tuple[float, ...]:
        """Return the score threshold of each class index."""
        return self.class_thresholds or (self.score_threshold,) * class_count

    def get_class_groups(self, class_count: int) -> tuple[int, ...]:
        """Return a group index per class. A box suppresses only boxes of its own group."""
        if not self.agnostic:
            return tuple(range(class_count))
        return self.class_groups or (0,) * class_count

    def with_class_groups(self, groups: Sequence[int]) -> Self:
        """Invert `get_class_groups`."""
        group_count = len(set(groups))
        agnostic = group_count < len(groups)
        class_groups = tuple(groups) if agnostic and group_count > 1 else ()
        return self.replace(agnostic=agnostic, class_groups=class_groups)

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)


@dataclass(frozen=True)
class TrainingScale:
    """The sizes of the training images, from which prediction infers the scale of other images."""

    image_size: Size  # of the typical image
    min_image_size: Size  # the range of each side, without outliers
    max_image_size: Size
    # Only for a small-object model, as fractions of sqrt(image area): the median sqrt(box area) by
    # class name, and a length that nearly all objects are within.
    object_sides: dict[str, float] = field(default_factory=dict)
    large_object_length: float | None = None
    object_size_spread: float = 0.0  # the standard deviation of log size around the class medians


@dataclass(frozen=True)
class Score:
    """The accuracy of a model on held-out images."""

    metric: str
    map: float
    split: str
    images: int


@dataclass(frozen=True)
class ModelCard:
    """The architecture, preprocessing, postprocessing and provenance of a model."""

    arch: str  # the name of the architecture
    classes: tuple[str, ...]  # class names, without background
    size: Size  # input width and height, in pixels
    priors: Priors  # the anchors of each feature map
    normalisation: Normalisation = IMAGENET  # input preprocessing
    activation: Activation = "softmax"  # maps class logits to scores
    suppression: Suppression = field(default_factory=Suppression)  # NMS settings
    variant: Variant = field(default_factory=dict)  # architecture-specific options
    score: Score | None = None  # validation accuracy, if it was measured
    # Provenance text that `info` shows. Some keys, such as `origin` and `commit`, are also quoted
    # in messages and label records. Notes never affect predictions.
    notes: dict[str, str] = field(default_factory=dict)
    # The number of logits that have no class and count as background, such as gaps in COCO's ids.
    spare_logits: int = 0
    # The class count of each branch added by `keep_classes`. Their classes are last in `classes`.
    branches: tuple[int, ...] = ()
    # The detectors that have a `SceneGate`: 0 is the base detector, and 1 the first branch.
    scene_gates: tuple[int, ...] = ()
    default_score: float = DEFAULT_SCORE  # the default score threshold of `predict`
    # Thresholds from `calibrate`, by class name. They take precedence over the defaults.
    class_thresholds: dict[str, float] = field(default_factory=dict)
    int8: bool = False  # whether the convolutions are quantized
    nms_in_graph: bool = False  # whether this is an export that includes NMS
    layout: Layout = "native"  # the input and output tensors of an export
    own_resize: bool = False  # whether the engine resizes images itself, so that `size` is nominal
    picture_width: int | None = None  # median width of the training images
    terms: tuple[str, ...] = ()  # licenses of the training data and the pretrained weights
    seen: bytes = field(default=b"", repr=False)  # concatenated hashes of the training images
    calibration_hashes: bytes = field(default=b"", repr=False)  # of the images of `calibrate`
    resize_mode: ResizeMode = "stretch"  # how an image is mapped to the input
    training_scale: TrainingScale | None = None  # unless `resize_mode` is stretch
    # The default thresholds of the classes in `branches`, which replace `default_score`.
    branch_thresholds: dict[str, float] = field(default_factory=dict)

    def with_fixed_input(self) -> Self:
        """Return the card of a graph that accepts only inputs of `size`, such as an export."""
        return replace(self, resize_mode="letterbox") if self.resize_mode == "dynamic" else self

    def get_thresholds(self) -> tuple[float, ...]:
        """Return the default score threshold of each class, in the order of `classes`."""
        thresholds = self.branch_thresholds | self.class_thresholds
        return tuple(thresholds.get(name, self.default_score) for name in self.classes)

    def split_branches(self) -> list[Self]:
        """Return a card for the base detector, followed by one for each added branch."""
        class_counts = len(self.classes) - sum(self.branches), *self.branches
        return [
            replace(
                self,
                classes=self.classes[start:end],
                branches=(),
                branch_thresholds={},
                scene_gates=(),
                spare_logits=0 if start else self.spare_logits,
            )
            for start, end in pairwise(accumulate(class_counts, initial=0))
        ]

    def to_metadata(self) -> dict[str, str]:
        """Serialize the card as file metadata, with a placeholder for the checksum."""
        return {
            "format_version": str(FORMAT_VERSION),
            "checksum": CHECKSUM_PLACEHOLDER,
            "multibox": msgspec.json.encode(self).decode(),
        }

    @classmethod
    def from_metadata(cls, metadata: dict[str, str], path: Path) -> Self:
        """Deserialize a card of any format version. `path` is used in error messages."""
        if "multibox" not in metadata:
            raise MultiboxError(f"{path}: not a multibox model. Convert it with `multibox import`.")
        version = metadata.get("format_version", "")
        if version not in map(str, range(1, FORMAT_VERSION + 1)):
            raise MultiboxError(f"{path}: format version {version} needs a newer multibox.")
        try:
            card = msgspec.json.decode(metadata["multibox"], type=cls)
        except msgspec.DecodeError as error:
            raise MultiboxError(f"{path}: the metadata is corrupt ({error}).") from error
        return replace(card, **migrate_v1_notes(card.notes)) if version == "1" else card
