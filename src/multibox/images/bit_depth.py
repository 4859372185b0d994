"""Conversion of high-bit-depth images, such as microscopy and thermal images, to 8 bits.

Pixels are (H, W, 1) or (H, W, 3) arrays of any integer or float type. NaN means no data.
"""

from collections.abc import Callable, Sequence
from math import isqrt
from statistics import median_high, median_low
from typing import Final, Literal

import cv2
import numpy as np

from multibox.images.transforms import STRIP_PIXELS, iter_strips

IntensityRange = tuple[int | float, int | float]  # the black and white levels
DeepPixels = IntensityRange | Literal["fewest-bits"]
FEWEST_BITS: Final = "fewest-bits"  # infer the range of each image

_PIXEL_OUTLIER_FRACTION = 1e-4  # ignored at each end of an image's histogram
_OBJECT_OUTLIER_FRACTION = 5e-3  # ignored at each end of an object's histogram
_IMAGE_OUTLIER_FRACTION = 0.05  # of a dataset's images, such as overexposed ones
_HEADROOM = 0.25  # of the range, beyond the objects' levels, to distinguish more extreme spots
_MIN_FILTERED_SIDE = 4  # pixels; the median filter may erase a smaller object
_MAX_UNIT_INTENSITY = 2  # reflectances and resampled images can exceed 1


def create_scaler(pixels: np.ndarray, scaling: DeepPixels) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that scales any rows of `pixels` to uint8. Missing data becomes black."""
    if pixels.dtype == np.uint8:
        return np.array
    levels = _infer_float_range(pixels) if isinstance(scaling, str) else scaling
    if levels is None:
        divisor = 2 ** (_infer_bit_depth(pixels) - 8)
        return lambda rows: _clip_to_uint8(to_filterable(rows) // divisor)
    black, factor = levels[0], 255 / (levels[1] - levels[0])
    return lambda rows: _clip_to_uint8(
        ((to_filterable(rows).astype(np.float32) - black) * factor).round()
    )


def compute_intensity_range(pixels: np.ndarray) -> IntensityRange | None:
    """Return the minimum and maximum, ignoring hot and dead pixels, or `None` without data."""
    return _compute_quantiles(_apply_median_filter(to_filterable(pixels)), _PIXEL_OUTLIER_FRACTION)


def compute_object_range(pixels: np.ndarray, boxes: np.ndarray) -> IntensityRange | None:
    """Return the range inside (N, 4) `boxes`, with headroom if the image has more extreme spots."""
    pixels = to_filterable(pixels)
    filtered, ranges = _apply_median_filter(pixels), []
    for left, top, right, bottom in np.hstack(
        [np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]
    ).astype(int):
        source = pixels if min(right - left, bottom - top) < _MIN_FILTERED_SIDE else filtered
        ranges.append(_compute_quantiles(source[top:bottom, left:right], _OBJECT_OUTLIER_FRACTION))
    levels = [level for object_range in ranges for level in object_range or ()]
    if not levels or not (extremes := _compute_quantiles(filtered, 0)):
        return None
    low, high = min(levels), max(levels)
    background = _compute_quantiles(filtered, _PIXEL_OUTLIER_FRACTION) or extremes
    headroom = type(low)(_HEADROOM * (max(high, background[1]) - min(low, background[0])))
    return min(low, max(low - headroom, extremes[0])), max(high, min(high + headroom, extremes[1]))


def merge_intensity_ranges(
    image_ranges: Sequence[IntensityRange], class_ranges: Sequence[Sequence[IntensityRange]] = ()
) -> IntensityRange:
    """Return levels that cover most `image_ranges`, and the median object range of each class."""
    lows, highs = zip(*image_ranges, strict=True)
    black = np.quantile(lows, _IMAGE_OUTLIER_FRACTION, method="nearest").item()
    white = np.quantile(highs, 1 - _IMAGE_OUTLIER_FRACTION, method="nearest").item()
    for object_ranges in filter(None, class_ranges):
        lows, highs = zip(*object_ranges, strict=True)
        black, white = min(black, median_low(lows)), max(white, median_high(highs))
    return black, white if white > black else black + max(1, abs(black) // 2**20)


def to_filterable(pixels: np.ndarray) -> np.ndarray:
    """Convert to uint16 or float32, which OpenCV can filter. Infinities become NaN."""
    if pixels.dtype == np.uint16:
        return pixels
    with np.errstate(over="ignore"):
        pixels = pixels.astype(np.float32)
    # GIS tools mark missing data with the lowest float32, even if they write no tag for it.
    pixels[np.abs(pixels) > 1e38] = np.nan
    return pixels


def _clip_to_uint8(values: np.ndarray) -> np.ndarray:
    """Clip `values` in place, and convert them. `fmax` replaces NaN."""
    return np.minimum(np.fmax(values, 0, out=values), 255, out=values).astype(np.uint8)


def _compute_quantiles(values: np.ndarray, outlier_fraction: float) -> IntensityRange | None:
    values = values[~np.isnan(values)] if values.dtype.kind == "f" else values
    if not values.size:
        return None
    low, high = np.quantile(values, [outlier_fraction, 1 - outlier_fraction], method="nearest")
    return low.item(), high.item()


def _infer_float_range(pixels: np.ndarray) -> IntensityRange | None:
    """Return the range of signed or normalized `pixels`, or `None` if they are sensor counts."""
    step = isqrt(pixels.size // STRIP_PIXELS) + 1
    if pixels.dtype == np.uint16 or not (levels := compute_intensity_range(pixels[::step, ::step])):
        return None
    low, high = levels
    if low < -0.1 * high and low < high:  # such as decibels, and not just noise around zero
        return levels
    return (0, 1) if high <= _MAX_UNIT_INTENSITY else None


def _infer_bit_depth(pixels: np.ndarray) -> int:
    """Return the smallest of 8, 10, 12, ... bits that can represent the maximum intensity.

    Hot pixels, which are more than twice as bright as their 3x3 median, are ignored.
    """
    maximum = 255
    for rows in iter_strips(pixels.shape):
        start = max(rows.start - 1, 0)  # the filter needs one more row at each end
        strip = to_filterable(pixels[start : rows.stop + 1])
        inner = slice(rows.start - start, rows.stop - start)
        is_valid = (strip // 2 <= _apply_median_filter(strip))[inner]
        maximum = strip[inner].max(where=is_valid, initial=maximum)
    bits = int(maximum).bit_length()
    return bits + bits % 2


def _apply_median_filter(pixels: np.ndarray) -> np.ndarray:
    """Apply a 3x3 median filter. The result is NaN wherever the window contains NaN."""
    filtered = cv2.medianBlur(pixels, 3).reshape(pixels.shape)
    if pixels.dtype.kind == "f" and (is_missing := np.isnan(pixels)).any():
        is_affected = cv2.dilate(is_missing.view(np.uint8), np.ones((3, 3), np.uint8))
        filtered[is_affected.reshape(pixels.shape) > 0] = np.nan
    return filtered
