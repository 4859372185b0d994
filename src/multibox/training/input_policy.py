"""The part of the training policy that fits a model's input, priors and limits to the data.

The "side" of an input or an object is the square root of its area.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, prod, sqrt
from typing import TYPE_CHECKING

import numpy as np

from multibox.boxes.ops import Size
from multibox.data.statistics import DatasetStatistics, ObjectScales
from multibox.images.transforms import SIZE_DIVISOR
from multibox.models.config import ModelCard, Priors, Suppression, TrainingScale
from multibox.utils.errors import MultiboxError
from multibox.utils.options import DEFAULT_MINUTES

if TYPE_CHECKING:
    from multibox.models.architectures.base import Member

REFERENCE_MINUTES = 2  # the run length from which the input size and fine-tuning rules scale

# Input size for whole images, in pixels. Step time grows with area, so it depends on run length.
SMALL_OBJECT_SIDE_RANGE = (16, 24)  # target in the reference run, and from about an hour
INPUT_SIDE_RANGE = (288, 640)
REFERENCE_INPUT_SIDE = 320  # upper limit in the reference run
MIN_NATIVE_SIDE = 128  # smaller images are upscaled to this

# Input size for crops, in pixels. Step time is constant, so real-time prediction is the limit.
CROPPED_SMALL_OBJECT_SIDE = 28
MAX_UPSCALE = 2  # adds no detail, but a tiny object covers more cells of the finest feature map
FINE_LEVELS_MAX_OBJECT_LENGTH = 112  # the longest object that strides 8 and 16 alone can detect
FINE_LEVELS_MAX_INPUT_SIDE = 800
FINE_LEVELS_MIN_SIDE_RATIO = 0.75  # the fine levels are twice as fast, which is worth this much
MIN_CROP_SIDE, MAX_CROP_SIDE, CROP_SIDE_DIVISOR = 192, 320, 64
MAX_CROP_AREA_FRACTION = 0.4  # of the input; larger crops save too little time

# K-means fitting of the priors.
MAX_PRIOR_SCALE_CHANGE = 2  # keeps a prior near the receptive field of its feature map
PRIOR_PSEUDO_COUNT = 10  # weight of a prior's initial shape, in boxes
KMEANS_MAX_BOXES, KMEANS_ITERATIONS = 20_000, 10

_IMAGE_SIZE_QUANTILES = 0.01, 0.99  # of the recorded range of image sizes


def choose_input_size(
    statistics: DatasetStatistics, minutes: float = DEFAULT_MINUTES, allow_crops: bool = True
) -> Size:
    """Choose an input size that resolves the small objects and trains in `minutes` on a CPU."""
    aspect_ratio = statistics.aspect_ratio
    shape = np.sqrt([aspect_ratio, 1 / aspect_ratio])
    native_side = max(statistics.median_image_side, MIN_NATIVE_SIDE)
    scales = statistics.measure_object_scales()

    def round_size(side: float) -> Size:
        width, height = np.rint(side * shape / SIZE_DIVISOR).clip(min=2) * SIZE_DIVISOR
        return int(width), int(height)

    if allow_crops:
        size = round_size(_choose_input_side_for_crops(scales, MAX_UPSCALE * native_side))
        if choose_crop_side(statistics, size):
            return size
    # Extra time is divided equally, in log scale, between more pixels and more steps.
    growth = (minutes / REFERENCE_MINUTES) ** 0.25
    object_side = np.clip(SMALL_OBJECT_SIDE_RANGE[0] * sqrt(growth), *SMALL_OBJECT_SIDE_RANGE)
    side = min(object_side / scales.small, REFERENCE_INPUT_SIDE * growth)
    return round_size(min(np.clip(side, *INPUT_SIDE_RANGE), native_side))


def choose_crop_side(statistics: DatasetStatistics, size: Size) -> int | None:
    """Return the side of a canvas for 2 x 2 object crops, or `None` to train on whole images."""
    scales, side = statistics.measure_object_scales(), MIN_CROP_SIDE
    if not _fits_fine_levels(scales, size):
        length = scales.large * sqrt(prod(size))
        side = max(side, CROP_SIDE_DIVISOR * ceil(2 * length / CROP_SIDE_DIVISOR))
    fits = side <= min(MAX_CROP_SIDE, *size)
    return side if fits and side**2 <= MAX_CROP_AREA_FRACTION * size[0] * size[1] else None


def select_levels(card: ModelCard, definition: Member, statistics: DatasetStatistics) -> Priors:
    """Return the card's priors on the pyramid levels that the objects require."""
    if definition.fine_levels is None:
        return card.priors
    # The initial weights may be from a model without the coarse levels.
    levels = card.priors.levels + definition.priors.levels[len(card.priors.levels) :]
    is_small = _fits_fine_levels(statistics.measure_object_scales(), card.size)
    # The coarse levels cost significant time only at the large input sizes that crops allow.
    if is_small and choose_crop_side(statistics, card.size):
        levels = levels[: definition.fine_levels]
    return replace(card.priors, levels=levels)


def check_levels_cover_objects(
    card: ModelCard, definition: Member, statistics: DatasetStatistics
) -> None:
    """Raise if `card` has only the fine levels, and the objects are too large for them."""
    length = statistics.measure_object_scales().large * sqrt(prod(card.size))
    if len(card.priors.levels) == definition.fine_levels and length > FINE_LEVELS_MAX_OBJECT_LENGTH:
        raise MultiboxError(
            f"The model of --weights detects objects of up to {FINE_LEVELS_MAX_OBJECT_LENGTH} "
            f"input pixels, but the new classes reach {length:.0f}. Train on the old and the new "
            "directories together, without --keep-classes."
        )


def fit_detection_limit(config: Suppression, statistics: DatasetStatistics) -> Suppression:
    """Raise the limits of `config` to twice the object count of the densest training image."""
    required = 2 * int(np.bincount(statistics.image_indices).max())
    return config.replace(
        max_detections=config.max_detections and max(config.max_detections, required),
        max_per_class=config.max_per_class and max(config.max_per_class, required),
        top_k=config.top_k and max(config.top_k, 2 * required),  # counted before NMS
    )


def fit_priors(priors: Priors, box_sizes: np.ndarray) -> Priors:
    """Run k-means on log (M, 2) `box_sizes`, initialized at and regularized toward `priors`."""
    boxes = np.log(box_sizes)
    boxes = boxes[:: 1 + len(boxes) // KMEANS_MAX_BOXES]
    shapes = initial = np.log([shape for level in priors.levels for shape in level.shapes])
    max_shift = np.log(MAX_PRIOR_SCALE_CHANGE)
    for _ in range(KMEANS_ITERATIONS):
        nearest = np.square(boxes[:, None] - shapes).sum(-1).argmin(1)
        shifts = np.zeros_like(initial)
        np.add.at(shifts, nearest, boxes - initial[nearest])
        shifts /= np.bincount(nearest, minlength=len(initial))[:, None] + PRIOR_PSEUDO_COUNT
        shapes = initial + shifts.clip(-max_shift, max_shift)
    fitted = map(tuple, np.exp(shapes).round(1).tolist())
    levels = (
        replace(level, shapes=tuple(next(fitted) for _ in level.shapes)) for level in priors.levels
    )
    return replace(priors, levels=tuple(levels))


def measure_training_scale(
    statistics: DatasetStatistics, classes: Sequence[str], has_small_objects: bool
) -> TrainingScale:
    """Return the sizes that prediction needs in order to resize other images like these."""
    shape = np.sqrt([statistics.aspect_ratio, 1 / statistics.aspect_ratio])
    extremes = np.quantile(statistics.image_sizes, _IMAGE_SIZE_QUANTILES, axis=0, method="nearest")
    sizes = np.rint([statistics.median_image_side * shape, *extremes]).clip(min=1).astype(int)
    typical_size, min_size, max_size = map(tuple, sizes.tolist())
    if not has_small_objects:
        return TrainingScale(typical_size, min_size, max_size)
    sides = np.sqrt(statistics.unit_area_box_sizes.prod(1))
    object_sides = {
        classes[label]: float(np.median(sides[statistics.labels == label]))
        for label in np.unique(statistics.labels)
    }
    large_length = statistics.measure_object_scales().large
    medians = np.array([object_sides[classes[label]] for label in statistics.labels])
    spread = float(np.log(sides / medians).std())
    return TrainingScale(typical_size, min_size, max_size, object_sides, large_length, spread)


def extend_training_scale(card: ModelCard, statistics: DatasetStatistics) -> TrainingScale | None:
    """Return a base model's `training_scale`, with the objects of the added `card.classes`."""
    base = card.training_scale
    if not base or not base.large_object_length:
        return base
    added = measure_training_scale(statistics, card.classes, has_small_objects=True)
    length = max(base.large_object_length, added.large_object_length or 0)
    object_sides = base.object_sides | added.object_sides
    return replace(base, object_sides=object_sides, large_object_length=length)


def _fits_fine_levels(scales: ObjectScales, size: Size) -> bool:
    return scales.large_when_closer * sqrt(prod(size)) <= FINE_LEVELS_MAX_OBJECT_LENGTH


def _choose_input_side_for_crops(scales: ObjectScales, max_side: float) -> float:
    """Choose between an input side for the fine levels alone and one for all levels."""
    target = min(CROPPED_SMALL_OBJECT_SIDE / scales.small, max_side)

    def limit_side(object_scale: float, max_object_length: float, max_input_side: float) -> float:
        # The margin of SIZE_DIVISOR keeps large objects within the limit after rounding.
        return min(target, max_object_length / object_scale - SIZE_DIVISOR, max_input_side)

    fine = limit_side(
        scales.large_when_closer, FINE_LEVELS_MAX_OBJECT_LENGTH, FINE_LEVELS_MAX_INPUT_SIDE
    )
    full = limit_side(scales.large, MAX_CROP_SIDE / 2, INPUT_SIDE_RANGE[1])
    return fine if fine >= FINE_LEVELS_MIN_SIDE_RATIO * full else full
