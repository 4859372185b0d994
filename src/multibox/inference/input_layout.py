"""The scale and the input shape at which a model sees an image, in training and in prediction.

A model that keeps the aspect ratio handles three kinds of image:

- A camera frame is resized to about the area of `card.size`, so every format costs the same.
- A panorama or a strip shows more or less of a scene, so one side alone sets its scale.
- For a small-object model, an image of another size may be the same scene at another resolution,
  or another amount of scene at the same resolution. Both layouts are candidates.

Input shapes come from short lists, because an engine compiles a graph for each.
"""

from functools import lru_cache
from math import ceil, isqrt, log, prod, sqrt
from typing import NamedTuple

from multibox.boxes.ops import Size
from multibox.images.transforms import MAX_STRETCH, SIZE_DIVISOR, fit_size, get_min_decode_size
from multibox.models.config import ModelCard, TrainingScale

MAX_CAMERA_ASPECT_RATIO = 1.9  # above 16:9, and below two square images side by side
MIN_LETTERBOX_SCALE = 0.7  # if padding would shrink objects more, a fixed input is tiled instead
MAX_INPUT_AREA = 4.5  # relative to `card.size`; a larger image is tiled, which bounds memory
MAX_RESIZED_AREA = 36  # relative to `card.size`, which bounds the time per image

_MIN_INPUT_SIDE = 2 * SIZE_DIVISOR  # one cell of the coarsest feature map
_SIDE_FACTORS = (
    0.5,
    0.75,
    1,
    1.5,
    2,
    3,
    4,
)  # input sides for a panorama or a strip, over the model's
_SIDE_TOLERANCE = 1.02  # an image side within this factor matches that of the training images
_MAX_SIDE_RANGE = 1.5  # if that side varies by more in training, a match is a coincidence
_MIN_WIDTH_FRACTION = 0.25  # of the input, so that a very tall image remains legible
_MAX_UPSCALE = 2  # of a panorama
_MIN_SCALE_RATIO = 1.25  # zoom augmentation covers closer scales, so one candidate is enough


class InputLayout(NamedTuple):
    input_size: Size  # of the network
    resized_size: Size  # of the image, which is padded at the right and bottom, or tiled

    @property
    def is_tiled(self) -> bool:
        return not _fits_within(self.resized_size, self.input_size)


def get_fixed_layout(card: ModelCard, image_size: Size) -> InputLayout:
    """Return the layout that puts the whole image in one input of `card.size`."""
    if card.resize_mode == "stretch":
        return InputLayout(card.size, card.size)
    return InputLayout(card.size, fit_size(image_size, card.size))


def choose_layout(card: ModelCard, image_size: Size) -> InputLayout:
    """Return the layout for an image whose field of view is like that of the training images."""
    if card.resize_mode == "stretch":
        return get_fixed_layout(card, image_size)
    if scale := _choose_scale_by_side(card, image_size):
        return _make_scaled_layout(card, image_size, scale)
    layout = _fit_to_area(card.size, image_size)
    if card.resize_mode == "dynamic" or layout.input_size == card.size:
        return layout
    return _make_scaled_layout(card, image_size, _get_scale(layout, image_size))


def list_candidate_layouts(card: ModelCard, image_size: Size) -> list[InputLayout]:
    """Return one layout or, if the scale of the objects is ambiguous, two: the cheaper first."""
    layout, training = choose_layout(card, image_size), card.training_scale
    if not training or not training.object_sides or all(_match_sides(training, image_size)):
        return [layout]
    scale = _get_scale(_fit_to_area(card.size, training.image_size), training.image_size)
    native_layout = _make_scaled_layout(card, image_size, scale)
    ratio = _get_scale(native_layout, image_size) / _get_scale(layout, image_size)
    if abs(log(ratio)) < log(_MIN_SCALE_RATIO):
        return [layout]
    return [layout, native_layout] if ratio > 1 else [native_layout, layout]


def get_decode_size(card: ModelCard, image_size: Size) -> Size:
    """Return the size to which a decoder may downscale an image without affecting `card`."""
    return get_min_decode_size(list_candidate_layouts(card, image_size)[-1].resized_size)


def _choose_scale_by_side(card: ModelCard, image_size: Size) -> float | None:
    """Return the scale of a panorama or a strip, or `None` for a camera frame."""
    training, (width, height) = card.training_scale, image_size
    typical_size = training.image_size if training else card.size
    typical_width, typical_height = _fit_to_area(card.size, typical_size).resized_size
    by_width, by_height = typical_width / width, typical_height / height
    # If only one side differs from the training images, the image was cut or extended along it.
    if training and sum(matches := _match_sides(training, image_size)) == 1:
        axis = matches.index(True)
        if training.max_image_size[axis] <= _MAX_SIDE_RANGE * training.min_image_size[axis]:
            return (by_width, by_height)[axis]
    log_ratios = log(width / height), log(by_height / by_width)  # absolute, and relative to typical
    if min(map(abs, log_ratios)) <= log(MAX_CAMERA_ASPECT_RATIO):
        return None
    # Scenes extend horizontally, so the height is the better measure of the field of view.
    if by_height > by_width:
        return min(by_height, max(by_width, _MAX_UPSCALE))
    return max(by_height, _MIN_WIDTH_FRACTION * by_width)


def _match_sides(training: TrainingScale, image_size: Size) -> tuple[bool, ...]:
    """Return whether the width and the height are within the range of the training images."""
    ranges = zip(training.min_image_size, image_size, training.max_image_size, strict=True)
    return tuple(
        low / _SIDE_TOLERANCE <= side <= high * _SIDE_TOLERANCE for low, side, high in ranges
    )


@lru_cache(maxsize=256)
def _fit_to_area(model_size: Size, image_size: Size) -> InputLayout:
    """Return the layout with the most image pixels, in an input no larger than `model_size`."""
    layouts = (
        InputLayout(size, fit_size(image_size, size)) for size in list_input_sizes(model_size)
    )
    return max(layouts, key=lambda layout: (prod(layout.resized_size), -prod(layout.input_size)))


@lru_cache
def list_input_sizes(model_size: Size) -> list[Size]:
    """Return `model_size`, and the inputs of any aspect ratio that have just under its area."""
    shapes, area = [model_size], prod(model_size)
    for short_side in range(_MIN_INPUT_SIDE, isqrt(area) + 1, SIZE_DIVISOR):
        max_side = SIZE_DIVISOR * (area // short_side // SIZE_DIVISOR)
        for long_side in (max_side, max(max_side - SIZE_DIVISOR, short_side)):
            shapes += [(long_side, short_side), (short_side, long_side)]
    return shapes


def _make_scaled_layout(card: ModelCard, image_size: Size, scale: float) -> InputLayout:
    """Return a layout in which the image is resized by about `scale`."""
    scale = min(scale, sqrt(MAX_RESIZED_AREA * prod(card.size) / prod(image_size)))
    width, height = (max(1, round(side * scale)) for side in image_size)
    if card.resize_mode == "dynamic":
        input_size = _round_up_side(width, card.size[0]), _round_up_side(height, card.size[1])
        if prod(input_size) > MAX_INPUT_AREA * prod(card.size):
            input_size = card.size
        min_scale = 1 / MAX_STRETCH
    else:
        input_size, min_scale = card.size, MIN_LETTERBOX_SCALE
    if _fits_within((width, height), input_size):
        return InputLayout(input_size, (width, height))
    fitted = InputLayout(input_size, fit_size(image_size, input_size))
    is_close = _get_scale(fitted, image_size) >= min_scale * scale
    return fitted if is_close else InputLayout(card.size, (width, height))


def _round_up_side(length: int, model_length: int) -> int:
    """Return the shortest input side that nearly covers `length`, or else the longest."""
    sides = [
        max(_MIN_INPUT_SIDE, SIZE_DIVISOR * ceil(factor * model_length / SIZE_DIVISOR))
        for factor in _SIDE_FACTORS
    ]
    return next((side for side in sides if side * MAX_STRETCH >= length), sides[-1])


def _get_scale(layout: InputLayout, image_size: Size) -> float:
    return sqrt(prod(layout.resized_size) / prod(image_size))


def _fits_within(size: Size, limit: Size) -> bool:
    return size[0] <= limit[0] and size[1] <= limit[1]
