"""Drawing of detection boxes, counting lines and zones, and blurring of boxes."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb
from functools import cache, lru_cache
from math import sqrt
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from multibox.boxes.ops import Size
from multibox.images.text_rendering import render_text

Color = tuple[int, int, int]

_MIN_CAPTION_HEIGHT = 16  # pixels; smaller text is illegible
_MAX_NAME_LENGTH = 40
_GOLDEN_ANGLE = (3 - sqrt(5)) / 2  # as a fraction of the hue circle
_REGION_COLOR = (255, 214, 0)
_BLUR_CELLS = 6  # a blurred box keeps at most this many samples per side, at any resolution
_MIN_BLUR_CELL_SIZE = 6  # pixels
_BLUR_PADDING = 0.1  # per side, as a fraction of the box's size, because boxes are imprecise


class Drawable(Protocol):
    """The attributes of `Detections` that drawing uses."""

    @property
    def boxes(self) -> np.ndarray: ...
    @property
    def scores(self) -> np.ndarray: ...
    @property
    def labels(self) -> np.ndarray: ...
    @property
    def names(self) -> Sequence[str]: ...
    @property
    def size(self) -> Size: ...
    @property
    def ids(self) -> np.ndarray | None: ...


class RegionOverlay(NamedTuple):
    """A line or a polygon to draw, with its caption."""

    points: np.ndarray  # (N, 2) in pixels; two points are a line
    name: str
    totals: str


@cache
def get_class_color(label: int) -> Color:
    """Return a bright RGB color. Consecutive hues are a golden angle apart, to stay distinct."""
    saturation, value = ((0.85, 0.92), (0.6, 1.0), (0.9, 0.7))[label // 5 % 3]
    red, green, blue = hsv_to_rgb((0.59 + label * _GOLDEN_ANGLE) % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_detections(
    pixels: np.ndarray, detections: Drawable, regions: Sequence[RegionOverlay] = ()
) -> np.ndarray:
    """Return a copy of (H, W, 3) RGB `pixels` with a box and a caption for each detection.

    `pixels` may be downscaled from `detections.size`. Line width and text height are proportional
    to the image, so the result looks the same at any resolution when fitted to a screen.
    """
    canvas = np.array(pixels, order="C")
    height, width = canvas.shape[:2]
    side = min(sqrt(width * height), 3 * min(width, height))  # captions must fit a narrow image
    thickness = max(1, round(side / 250))
    scale = np.tile(np.divide((width, height), detections.size), 2)
    boxes = (detections.boxes * scale).round().clip(0, (width, height) * 2).astype(int).tolist()
    colors = [get_class_color(label) for label in detections.labels.tolist()]

    for region in regions:
        _draw_region(canvas, region.points, thickness)
    for box, color in zip(boxes[::-1], colors[::-1], strict=True):  # highest score on top
        _draw_box(canvas, box, color, thickness)
    captions = _CaptionLayout(canvas, height=max(_MIN_CAPTION_HEIGHT, round(side / 36)))
    for points, name, totals in regions:
        x, y = points[0].clip(0, (width, height)).astype(int).tolist()
        box = [x, y - captions.height, x, y + 2 * captions.height]  # four candidate rows
        captions.draw_caption(box, [_truncate_name(name), totals], _REGION_COLOR)
    track_ids = [0] * len(boxes) if detections.ids is None else detections.ids.tolist()
    for box, color, name, score, track_id in zip(
        boxes, colors, detections.names, detections.scores.tolist(), track_ids, strict=True
    ):
        words = [_truncate_name(name), f"{score:.2f}"]
        captions.draw_caption(box, [f"#{track_id}", *words] if track_id > 0 else words, color)
    return canvas


def blur_boxes(pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return a copy of (H, W, 3) `pixels` with the (N, 4) `boxes` blurred.

    Downsampling discards the detail, whereas a Gaussian blur can be partly inverted.
    """
    canvas = np.array(pixels, order="C")
    padding = (boxes[:, 2:] - boxes[:, :2]) * _BLUR_PADDING
    padded = np.hstack([np.floor(boxes[:, :2] - padding), np.ceil(boxes[:, 2:] + padding)])
    for x0, y0, x1, y1 in padded.clip(0, canvas.shape[1::-1] * 2).astype(int).tolist():
        if x0 < x1 and y0 < y1:
            size = x1 - x0, y1 - y0
            cells = [min(max(side // _MIN_BLUR_CELL_SIZE, 1), _BLUR_CELLS) for side in size]
            samples = cv2.resize(canvas[y0:y1, x0:x1], cells, interpolation=cv2.INTER_AREA)
            canvas[y0:y1, x0:x1] = cv2.resize(samples, size)
    return canvas


def _truncate_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"


def _draw_region(canvas: np.ndarray, points: np.ndarray, thickness: int) -> None:
    """Draw a polygon, or a line with an arrow in its `in` direction."""
    corners = points.round().astype(np.int32)
    cv2.polylines(canvas, [corners], len(points) > 2, _REGION_COLOR, thickness, cv2.LINE_AA)
    if len(points) == 2:
        midpoint, (dx, dy) = points.mean(0), points[1] - points[0]
        tip = midpoint + np.array([dy, -dx]) / np.hypot(dx, dy) * 14 * thickness
        start, end = np.round([midpoint, tip]).astype(int).tolist()
        cv2.arrowedLine(canvas, start, end, _REGION_COLOR, thickness, cv2.LINE_AA, tipLength=0.35)


def _draw_box(canvas: np.ndarray, box: list[int], color: Color, thickness: int) -> None:
    """Draw a square-cornered outline inside `box`, so that the image border cannot clip it."""
    x0, y0, x1, y1 = box
    x1, y1 = max(x0, x1 - 1), max(y0, y1 - 1)  # OpenCV's end points are inclusive
    dx, dy = min(thickness - 1, x1 - x0), min(thickness - 1, y1 - y0)
    for left in (x0, x1 - dx):
        cv2.rectangle(canvas, (left, y0), (left + dx, y1), color, cv2.FILLED)
    for top in (y0, y1 - dy):
        cv2.rectangle(canvas, (x0, top), (x1, top + dy), color, cv2.FILLED)


class _CaptionLayout:
    """Draws captions beside boxes. One that would overlap an earlier one is moved or omitted."""

    def __init__(self, canvas: np.ndarray, height: int) -> None:
        self.canvas, self.height = canvas, height
        self.cell_size = height // 4
        self.occupied = np.zeros([side // self.cell_size + 1 for side in canvas.shape[:2]], bool)

    def draw_caption(self, box: list[int], words: list[str], color: Color) -> None:
        canvas_height, canvas_width = self.canvas.shape[:2]
        # Words are cached separately, because whole captions rarely repeat.
        patches = [_render_word(word, color, self.height) for word in words]
        if sum(patch.shape[1] for patch in patches) > canvas_width:
            patches = [np.hstack(patches[:-1])[:, :canvas_width]]  # drop the score, then crop
        width = sum(patch.shape[1] for patch in patches)

        x0, y0, _, y1 = box
        left = min(x0, canvas_width - width)
        for top in (y0 - self.height, y0, y1 - self.height, y1):
            if 0 <= top <= canvas_height - self.height and self._reserve_region(left, top, width):
                self.canvas[top : top + self.height, left : left + width] = cv2.hconcat(patches)
                return

    def _reserve_region(self, left: int, top: int, width: int) -> bool:
        """Mark the region as occupied and return True, unless part of it already is."""
        size = self.cell_size
        cells = self.occupied[
            top // size : (top + self.height) // size, left // size : (left + width) // size
        ]
        if np.count_nonzero(cells):
            return False
        cells[:] = True
        return True


@lru_cache(maxsize=512)
def _render_word(text: str, background: Color, height: int) -> np.ndarray:
    """Render `text` on `background` as a (height, width, 3) patch."""
    margin = np.zeros((height, height // 5), np.uint8)
    alpha = np.concatenate([margin, render_text(text, height), margin], 1)
    return _make_blend_table(background).take(alpha, axis=0)


@cache
def _make_blend_table(background: Color) -> np.ndarray:
    """Build a (256, 3) gradient from `background` to black or white, whichever contrasts more."""
    foreground = 0 if np.dot(background, (0.299, 0.587, 0.114)) > 140 else 255
    return np.linspace(background, (foreground,) * 3, 256).round().astype(np.uint8)
