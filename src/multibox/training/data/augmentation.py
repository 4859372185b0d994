"""Augmentation presets, and the rendering of one image or a mosaic of four onto a canvas."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.random import Generator
from torch import Tensor

from multibox.boxes.ops import box_area
from multibox.training.data import color, crops
from multibox.training.data.crops import UNIT_RECTANGLE, ObjectCropSampler, View, Zoom
from multibox.training.options import Flip

_CAFFE_INTERPOLATIONS = (
    cv2.INTER_LINEAR,
    cv2.INTER_AREA,
    cv2.INTER_NEAREST_EXACT,
    cv2.INTER_CUBIC,
    cv2.INTER_LANCZOS4,
)
_GENTLE_ZOOM = Zoom((-0.25, 0.2), log_stretch=0.08)
_STEADY_ZOOM = Zoom((-0.25 / 3, 0.2 / 3), log_stretch=0.08 / 3)
_MAX_MOSAIC_IDENTITY_PROBABILITY = 0.2  # a mosaic of whole images serves to vary their scale
_LOW_RESOLUTION_RANGE = (0.4, 0.7)


@dataclass(frozen=True)
class Augmentation:
    sample_view: crops.ViewSampler | None  # `None` jitters the position, and the scale by `zoom`
    distort_color: Callable[[Tensor, Tensor], Tensor] | None = color.distort_hsv
    max_hue_shift: float = 0.1  # fraction of the hue circle
    interpolations: tuple[int, ...] = (cv2.INTER_LINEAR,)
    min_visibility: float | None = None  # area fraction to keep a box; `None` requires its center
    min_box_side: float = 0.0  # fraction of the canvas's shorter side
    cache_scale: float = 1.75  # cached image size relative to the input, with detail for zooming in
    zoom: Zoom = _GENTLE_ZOOM  # also of object crops, which replace `sample_view`
    low_resolution_probability: float = 0.0

    def with_resampling(self, identity_probability: float, low_probability: float) -> Self:
        """Return a preset with these probabilities of no zoom, and of a reduced resolution."""
        zoom = self.zoom._replace(identity_probability=identity_probability)
        return replace(self, zoom=zoom, low_resolution_probability=low_probability)

    def with_outer_zoom(self, probability: float) -> Self:
        """Return a preset that zooms within `crops.OUTER_ZOOM_RANGES` with `probability`."""
        if not probability:
            return self
        zoom = self.zoom._replace(outer_probability=probability)
        return replace(self, zoom=zoom, cache_scale=Augmentation.cache_scale)


_FAST = Augmentation(
    None,
    color.distort_linearly,
    max_hue_shift=0.03,
    min_visibility=0.3,
    zoom=Zoom((-0.45, 0.35), log_stretch=0.15),
)
_SSD = Augmentation(crops.sample_ssd_view, interpolations=_CAFFE_INTERPOLATIONS)
AUGMENTATIONS = {
    "ssd": _SSD,
    "rfb": replace(_SSD, sample_view=crops.sample_rfb_view, min_box_side=0.01),
    "crop": Augmentation(crops.sample_iou_crop_view, distort_color=None),
    "tutorial": Augmentation(crops.sample_tutorial_view, max_hue_shift=0.05),
    "fast": _FAST,
    "gentle": replace(_FAST, cache_scale=1.35, zoom=_GENTLE_ZOOM),
    "steady": replace(_FAST, cache_scale=1.35, zoom=_STEADY_ZOOM),
}


class LabeledImage(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) RGB uint8
    boxes: np.ndarray  # (N, 4) as fractions of the image
    labels: np.ndarray  # (N,)
    extent: tuple[float, float] = (1.0, 1.0)  # its size in prediction, over the model's input size


def augment_images(
    canvas: np.ndarray,
    images: list[LabeledImage],
    augmentation: Augmentation,
    flip: Flip,
    rng: Generator,
    crop_sampler: ObjectCropSampler | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Render one image or a mosaic of four onto `canvas`.

    Returns:
        The pixel boxes, their labels, and a mask of those whose image has an outer zoom.
    """
    cv2.rectangle(canvas, (0, 0), canvas.shape[1::-1], color.FILL_COLOR, cv2.FILLED)
    is_mosaic = len(images) > 1
    tiles = (
        _sample_mosaic_tiles(rng, 0.375 if crop_sampler else 0.25)
        if is_mosaic
        else [UNIT_RECTANGLE]
    )
    zoom = augmentation.zoom
    if is_mosaic and not crop_sampler:
        zoom = _FAST.zoom._replace(
            identity_probability=min(zoom.identity_probability, _MAX_MOSAIC_IDENTITY_PROBABILITY),
            outer_probability=zoom.outer_probability,
        )

    def sample_view(image: LabeledImage, tile: np.ndarray) -> tuple[View, bool]:
        if augmentation.sample_view and not (crop_sampler or is_mosaic):
            height, width = image.pixels.shape[:2]
            return augmentation.sample_view(rng, image.boxes, width / height), False
        factors, is_outer = zoom.sample_factors(rng)
        extent = factors * image.extent
        if crop_sampler:
            return crop_sampler.sample_view(rng, image.boxes, image.labels, tile, extent), is_outer
        return crops.sample_jitter_view(rng, tile, extent), is_outer

    views, outer_flags = zip(*map(sample_view, images, tiles, strict=True), strict=True)
    resolutions = [_sample_resolution(rng, augmentation.low_resolution_probability) for _ in images]
    pasted = [
        _paste_image(canvas, *arguments, augmentation, rng)
        for arguments in zip(images, views, resolutions, strict=True)
    ]
    boxes, labels = map(np.concatenate, zip(*pasted, strict=True))
    for axis in {"none": (), "horizontal": (0,), "both": (0, 1)}[flip]:
        if rng.random() < 0.5:
            cv2.flip(canvas, 1 - axis, dst=canvas)
            boxes[:, [axis, axis + 2]] = canvas.shape[1 - axis] - boxes[:, [axis + 2, axis]]
    return boxes, labels, np.repeat(outer_flags, [len(tile_boxes) for tile_boxes, _ in pasted])


def _sample_mosaic_tiles(rng: Generator, min_side: float) -> list[np.ndarray]:
    x, y = rng.uniform(min_side, 1 - min_side, 2)
    return list(np.array([[0, 0, x, y], [x, 0, 1, y], [0, y, x, 1], [x, y, 1, 1]]))


def _sample_resolution(rng: Generator, low_probability: float) -> float:
    """Return the resolution at which to render an image, as a fraction of the canvas's."""
    is_low = low_probability > 0 and rng.random() < low_probability
    return rng.uniform(*_LOW_RESOLUTION_RANGE) if is_low else 1.0


def _paste_image(
    canvas: np.ndarray,
    image: LabeledImage,
    view: View,
    resolution: float,
    augmentation: Augmentation,
    rng: Generator,
) -> tuple[np.ndarray, np.ndarray]:
    # Both rectangles are rounded to whole pixels, and the boxes follow the rounded ones.
    image_sides, canvas_sides = image.pixels.shape[1::-1] * 2, canvas.shape[1::-1] * 2
    source = np.rint(view.source * image_sides).astype(int)
    target = np.rint(view.target * canvas_sides).astype(int)
    (left, top, right, bottom), (x0, y0, x1, y1) = source.tolist(), target.tolist()
    if min(right - left, bottom - top, x1 - x0, y1 - y0) < 1:
        return image.boxes[:0], image.labels[:0]
    interpolation = augmentation.interpolations[rng.integers(len(augmentation.interpolations))]
    region = image.pixels[top:bottom, left:right]
    if resolution < 1:
        reduced_size = ceil(resolution * (x1 - x0)), ceil(resolution * (y1 - y0))
        region = cv2.resize(region, reduced_size, interpolation=cv2.INTER_AREA)
    canvas[y0:y1, x0:x1] = cv2.resize(region, (x1 - x0, y1 - y0), interpolation=interpolation)

    unclipped = crops.normalize_boxes(image.boxes * image_sides, source)
    clipped = unclipped.clip(0, 1)
    if augmentation.min_visibility is None:
        keep_mask = crops.contains_centers(UNIT_RECTANGLE, unclipped)
    else:
        keep_mask = box_area(clipped) >= augmentation.min_visibility * box_area(unclipped)
    boxes = crops.denormalize_boxes(clipped, target)
    min_side = max(1, augmentation.min_box_side * min(canvas_sides))
    keep_mask &= (boxes[:, 2:] - boxes[:, :2]).min(1) >= min_side
    return boxes[keep_mask], image.labels[keep_mask]
