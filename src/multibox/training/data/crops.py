"""Random zooms and crops, each reduced to a source rectangle and a target rectangle.

Rectangles and boxes are `x0, y0, x1, y1`, as fractions of the image or of the canvas. A chain of
transforms therefore costs one resize, with no intermediate images.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from multibox.boxes.ops import box_iou
from multibox.training.data.targets import CROWD

UNIT_RECTANGLE = np.array([0.0, 0.0, 1.0, 1.0])
CROP_TRIALS = 50
MIN_IOUS = (0.1, 0.3, 0.5, 0.7, 0.9, 0.0)
_OBJECT_CROP_PROBABILITY = 0.85  # other crops are uniformly placed, to cover the background
# Zooms for other camera distances -> their relative probability. One continuous range with as many
# extreme samples makes the boxes at the usual distance much less precise.
OUTER_ZOOM_RANGES = {(0.55, 0.72): 5 / 8, (1.4, 2.0): 3 / 8}


class View(NamedTuple):
    source: np.ndarray  # the visible region of the image
    target: np.ndarray  # its position on the canvas; the remainder has the fill color


# (rng, the image's boxes, its aspect ratio) -> view
ViewSampler = Callable[[Generator, np.ndarray, float], View]


class Zoom(NamedTuple):
    """A distribution of scale factors, which is uniform in log scale within each range."""

    log_range: tuple[float, float]
    log_stretch: float  # each side is also scaled independently, by up to this
    # Of exactly 1x, among the other samples. Any other factor interpolates, but prediction gets
    # the sharp pixels of an image that already has the input's scale.
    identity_probability: float = 0.0
    outer_probability: float = 0.0  # of sampling from `OUTER_ZOOM_RANGES` instead

    def sample_factors(self, rng: Generator) -> tuple[np.ndarray, bool]:
        """Return (2,) width and height factors, and whether they are from an outer range."""
        low, high = self.log_range
        if is_outer := self.outer_probability > 0 and rng.random() < self.outer_probability:
            outer_range = rng.choice([*OUTER_ZOOM_RANGES], p=[*OUTER_ZOOM_RANGES.values()])
            low, high = np.log(outer_range)
        elif self.identity_probability > 0 and rng.random() < self.identity_probability:
            return np.ones(2), False
        log_factors = rng.uniform(low, high) + rng.uniform(-self.log_stretch, self.log_stretch, 2)
        return np.exp(log_factors), is_outer


@dataclass(frozen=True, eq=False)
class ObjectCropSampler:
    """Samples crops around objects, for datasets whose objects are small relative to the images.

    Such images are mostly background, and step time is proportional to pixel count. Training
    therefore uses a small canvas of crops, at the scale at which prediction sees the whole image.
    """

    canvas_fraction: np.ndarray  # (2,) the canvas's width and height, relative to the input's
    class_weights: np.ndarray  # (classes,) sampling weight of an object of each class

    def sample_view(
        self,
        rng: Generator,
        boxes: np.ndarray,
        labels: np.ndarray,
        tile: np.ndarray,
        extent: np.ndarray,
    ) -> View:
        """Sample the view for one `tile`. `extent` is the zoomed image's size over the input's."""
        sides = (tile[2:] - tile[:2]) * self.canvas_fraction / extent
        objects = np.flatnonzero(labels != CROWD)
        if not len(objects) or rng.random() >= _OBJECT_CROP_PROBABILITY:
            return _make_tile_view(sample_windows(rng, sides), tile)
        weights = self.class_weights[labels[objects]]
        box = boxes[rng.choice(objects, p=weights / weights.sum())]
        # Sample a window that contains the object, then shift it into the image where possible.
        corner = box[:2] + rng.random(2) * (box[2:] - sides - box[:2])
        corner = corner.clip(np.minimum(0, 1 - sides), np.maximum(0, 1 - sides))
        return _make_tile_view(np.concatenate([corner, corner + sides]), tile)


def sample_ssd_view(rng: Generator, boxes: np.ndarray, aspect_ratio: float) -> View:
    """Zoom out, then choose among the windows of SSD's seven batch samplers."""
    expanded = _sample_zoom_out(rng, 0.5)
    windows = _sample_caffe_windows(rng, len(MIN_IOUS) * CROP_TRIALS)
    best_ious = box_iou(windows[:, None], normalize_boxes(boxes, expanded)).max(1, initial=0)
    is_valid = best_ious.reshape(-1, CROP_TRIALS) >= np.array(MIN_IOUS)[:, None]
    first_valid = windows.reshape(-1, CROP_TRIALS, 4)[np.arange(len(MIN_IOUS)), is_valid.argmax(1)]
    candidates = [UNIT_RECTANGLE, *first_valid[is_valid.any(1)]]
    return _make_crop_view(denormalize_boxes(candidates[rng.integers(len(candidates))], expanded))


def sample_tutorial_view(rng: Generator, boxes: np.ndarray, aspect_ratio: float) -> View:
    """Zoom out, then crop with one minimum IoU."""
    expanded = _sample_zoom_out(rng, 0.5)
    window = sample_iou_crop_view(rng, normalize_boxes(boxes, expanded), aspect_ratio).source
    return _make_crop_view(denormalize_boxes(window, expanded))


def sample_iou_crop_view(rng: Generator, boxes: np.ndarray, aspect_ratio: float) -> View:
    """Crop to a window with independent sides, such that some object meets a minimum IoU."""
    sides = rng.uniform(0.3, 1, (CROP_TRIALS, 2))
    ratios = aspect_ratio * sides[:, 0] / sides[:, 1]
    windows = sample_windows(rng, sides[(ratios > 0.5) & (ratios < 2)])
    return View(_select_window(rng, windows, boxes, np.max), UNIT_RECTANGLE)


def sample_rfb_view(rng: Generator, boxes: np.ndarray, aspect_ratio: float) -> View:
    """Crop such that every object meets a minimum IoU, then zoom out to another aspect ratio."""
    window = _select_window(rng, _sample_caffe_windows(rng, CROP_TRIALS), boxes, np.min)
    return View(window, normalize_boxes(UNIT_RECTANGLE, _sample_zoom_out(rng, 0.6, stretch=True)))


def sample_jitter_view(rng: Generator, tile: np.ndarray, extent: np.ndarray) -> View:
    """Fill a `tile` of the canvas from a random window of an image.

    `extent` is the image's (2,) width and height after zooming, as fractions of the canvas's.
    """
    return _make_tile_view(sample_windows(rng, (tile[2:] - tile[:2]) / extent), tile)


def sample_windows(rng: Generator, sides: np.ndarray) -> np.ndarray:
    """Position windows of `sides` (..., 2) uniformly inside the image, or around it if larger."""
    corner = rng.random(sides.shape) * (1 - sides)
    return np.concatenate([corner, corner + sides], -1)


def normalize_boxes(boxes: np.ndarray, rectangle: np.ndarray) -> np.ndarray:
    """Convert `boxes` to fractions of `rectangle`."""
    x0, y0, x1, y1 = rectangle.tolist()
    return (boxes - (x0, y0, x0, y0)) / (x1 - x0, y1 - y0, x1 - x0, y1 - y0)


def denormalize_boxes(boxes: np.ndarray, rectangle: np.ndarray) -> np.ndarray:
    """Invert `normalize_boxes`."""
    x0, y0, x1, y1 = rectangle.tolist()
    return boxes * (x1 - x0, y1 - y0, x1 - x0, y1 - y0) + (x0, y0, x0, y0)


def contains_centers(rectangle: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return a mask of the `boxes` whose centers are inside `rectangle`, with broadcasting."""
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    return ((centers > rectangle[..., :2]) & (centers < rectangle[..., 2:])).all(-1)


def _make_crop_view(window: np.ndarray) -> View:
    """Map `window`, which may extend beyond the image, to the whole canvas."""
    source = window.clip(0, 1)
    return View(source, normalize_boxes(source, window))


def _make_tile_view(window: np.ndarray, tile: np.ndarray) -> View:
    source, target = _make_crop_view(window)
    return View(source, denormalize_boxes(target, tile))


def _sample_zoom_out(rng: Generator, probability: float, stretch: bool = False) -> np.ndarray:
    """Return a window around the image, with up to four times its side."""
    if rng.random() >= probability:
        return UNIT_RECTANGLE
    scale = rng.uniform(1, 4)
    ratio = rng.uniform(max(0.5, scale**-2), min(2, scale**2)) if stretch else 1.0
    return sample_windows(rng, scale * np.sqrt([ratio, 1 / ratio]))


def _sample_caffe_windows(rng: Generator, count: int) -> np.ndarray:
    """Sample a scale from 0.3 to 1, and an aspect ratio from 1/2 to 2 that fits in the image."""
    scale = rng.uniform(0.3, 1, count)
    stretch = np.sqrt(rng.uniform(0.5, 2, count).clip(scale**2, scale**-2))
    return sample_windows(rng, np.stack([scale * stretch, scale / stretch], -1))


def _select_window(
    rng: Generator, windows: np.ndarray, boxes: np.ndarray, reduce: Callable[..., np.ndarray]
) -> np.ndarray:
    """Return the first window that keeps an object and meets a random minimum IoU.

    `reduce` combines a window's IoUs over the boxes. One of the random options is no crop.
    """
    if not len(boxes):
        return UNIT_RECTANGLE
    ious = reduce(box_iou(windows[:, None], boxes), axis=1)
    keeps_object = contains_centers(windows[:, None], boxes).any(1)
    for min_iou in rng.permutation([*MIN_IOUS, np.inf]):
        if min_iou == np.inf:
            break
        if (is_valid := keeps_object & (ious >= min_iou)).any():
            return windows[is_valid.argmax()]
    return UNIT_RECTANGLE
