"""The tracker's motion model, and the cost of matching its prediction with a detection.

Noise is relative to the box size, so the model is independent of the video's resolution. The code
uses Python floats: with a typical number of objects, NumPy's per-call overhead would dominate.
"""

from copy import copy
from math import hypot, inf, log, sqrt

Box = tuple[float, float, float, float]  # x0, y0, x1, y1 in pixels

# Standard deviations. `benchmarks/tracking.py` measures the effect of a change.
MEASUREMENT_STD = 0.1  # of a detection's center, in box sides
MIN_MEASUREMENT_STD = 1.0  # in pixels; dominates for small objects
INITIAL_SPEED_STD = 0.7  # in box lengths per frame
ACCELERATION_STD = 0.5  # velocity change over one second, in box sides per second
MANEUVER_STD = 0.2  # velocity change over one second, as a fraction of the speed
TIMING_STD = 0.1  # error of a frame interval, as a fraction of it

SIZE_SMOOTHING = 0.5  # weight of a new detection in the moving average of the size
MAX_SQUARED_DISTANCE = 12.0  # Mahalanobis gate; chi-squared with two degrees of freedom
MAX_SIZE_MISMATCH = 0.6  # sum of the absolute log ratios of the widths and heights
MIN_IOU = 0.2  # a pair with this overlap passes regardless of the other gates
SIZE_WEIGHT = 4.0
IOU_WEIGHT = 7.0

_BORDER_MARGIN = 1.0  # pixels; a box this close to the image border may be truncated


class AxisFilter:
    """A constant-velocity Kalman filter for a box's center on one axis, plus its smoothed size."""

    def __init__(self, start: float, end: float, image_side: float) -> None:
        self.center, self.size, self.velocity = (start + end) / 2, max(end - start, 1.0), 0.0
        self.image_side = image_side
        self.is_truncated = self._touches_border(start, end)
        self.variance = self.noise = (MEASUREMENT_STD * self.size) ** 2 + MIN_MEASUREMENT_STD**2
        self.covariance = self.velocity_variance = 0.0

    def predict(self, seconds: float, process_noise: float) -> None:
        """Advance by `seconds`. `process_noise` is the velocity variance added per second."""
        step, added = self.velocity * seconds, process_noise * seconds
        self.center += step
        self.variance += (TIMING_STD * step) ** 2 + seconds * (
            2 * self.covariance + seconds * (self.velocity_variance + added / 3)
        )
        self.covariance += seconds * (self.velocity_variance + added / 2)
        self.velocity_variance += added

    def compare(self, start: float, end: float) -> tuple[float, float]:
        """Return the squared Mahalanobis distance and the absolute log ratio of the sizes."""
        size = max(end - start, 1.0)
        distance = ((start + end) / 2 - self.center) ** 2 / self._get_residual_variance(size)
        if self.is_truncated if size > self.size else self._touches_border(start, end):
            return distance, 0.0  # the smaller box is entering or leaving the image
        padding = 2 * MIN_MEASUREMENT_STD
        return distance, abs(log((size + padding) / (self.size + padding)))

    def correct(self, start: float, end: float) -> None:
        size = max(end - start, 1.0)
        residual, total = (start + end) / 2 - self.center, self._get_residual_variance(size)
        gain, velocity_gain = self.variance / total, self.covariance / total
        self.center += gain * residual
        self.velocity += velocity_gain * residual
        self.velocity_variance -= velocity_gain * self.covariance
        self.covariance *= 1 - gain
        self.variance *= 1 - gain
        was_truncated, self.is_truncated = self.is_truncated, self._touches_border(start, end)
        self.size += (size - self.size) * (1.0 if was_truncated else SIZE_SMOOTHING)
        self.noise = (MEASUREMENT_STD * self.size) ** 2 + MIN_MEASUREMENT_STD**2

    def _get_residual_variance(self, size: float) -> float:
        # Occlusion or truncation of one edge moves the center by half of the change in size.
        return self.variance + self.noise + (size - self.size) ** 2 / 4

    def _touches_border(self, start: float, end: float) -> bool:
        return start < _BORDER_MARGIN or end > self.image_side - _BORDER_MARGIN


class BoxFilter:
    """Estimates an object's box and velocity from its detections."""

    def __init__(self, box: Box, image_size: tuple[int, int]) -> None:
        self.x = AxisFilter(box[0], box[2], image_size[0])
        self.y = AxisFilter(box[1], box[3], image_size[1])
        self.box = box  # the prediction for the current frame

    def predict(self, seconds: float) -> None:
        x, y = self.x, self.y
        if not x.velocity_variance and seconds:
            # The prior is per frame and not per second, so that it suits any frame rate.
            speed_std = INITIAL_SPEED_STD * max(x.size, y.size) / seconds
            x.velocity_variance = y.velocity_variance = speed_std**2
        noise = ACCELERATION_STD**2 * x.size * y.size
        noise += (MANEUVER_STD * hypot(x.velocity, y.velocity)) ** 2
        x.predict(seconds, noise)
        y.predict(seconds, noise)
        left, top = x.center - x.size / 2, y.center - y.size / 2
        self.box = left, top, left + x.size, top + y.size

    def correct(self, box: Box) -> None:
        self.x.correct(box[0], box[2])
        self.y.correct(box[1], box[3])

    def fork(self, box: Box) -> BoxFilter:
        """Return a copy that is corrected with `box`."""
        fork = copy(self)
        fork.x, fork.y = copy(self.x), copy(self.y)
        fork.correct(box)
        return fork

    def get_search_region(self) -> Box:
        """Return a region that intersects every box for which `compute_cost` is finite."""
        x_margin = sqrt(MAX_SQUARED_DISTANCE * (self.x.variance + self.x.noise))
        y_margin = sqrt(MAX_SQUARED_DISTANCE * (self.y.variance + self.y.noise))
        x0, y0, x1, y1 = self.box
        return x0 - x_margin, y0 - y_margin, x1 + x_margin, y1 + y_margin

    def compute_cost(self, box: Box) -> float:
        """Return the negative log-likelihood of `box` plus an IoU term; `inf` if it is gated."""
        x, y = self.x, self.y
        x_distance, width_mismatch = x.compare(box[0], box[2])
        y_distance, height_mismatch = y.compare(box[1], box[3])
        distance, mismatch = x_distance + y_distance, width_mismatch + height_mismatch
        iou = compute_iou(self.box, box)
        if iou < MIN_IOU and (distance > MAX_SQUARED_DISTANCE or mismatch > MAX_SIZE_MISMATCH):
            return inf
        uncertainty = log((1 + x.variance / x.noise) * (1 + y.variance / y.noise))
        return (distance + uncertainty) / 2 + SIZE_WEIGHT * mismatch + IOU_WEIGHT * (1 - iou)

    def is_outside_image(self) -> bool:
        x0, y0, x1, y1 = self.box
        return x1 < 0 or y1 < 0 or x0 > self.x.image_side or y0 > self.y.image_side


def compute_iou(a: Box, b: Box) -> float:
    """Compute the IoU of one pair. For arrays, use `boxes.ops.box_iou`."""
    width = min(a[2], b[2]) - max(a[0], b[0])
    height = min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0.0
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return width * height / (areas - width * height)
