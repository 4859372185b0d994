"""Sampling of a video's frames at a time interval, without near-duplicates."""

from collections import deque
from collections.abc import Iterable, Iterator
from math import floor

import cv2
import numpy as np

from multibox.images.video.base import DecodedFrame

# Images are compared at about a detector's input size, so an object that it can detect counts as a
# change. Downscaling averages out sensor noise and compression artifacts.
_SIGNATURE_SIDE = 320
_MAX_NOISE_LEVEL = 24  # out of 255; a pixel that differs by more in any channel has changed
_MAX_CHANGED_PIXELS = 3
_MAX_CAMERA_SHAKE = 2  # pixels
_HISTORY_LENGTH = 32  # kept frames to compare with, because a fixed camera's empty scene recurs
_TIME_TOLERANCE = 1e-3  # seconds; some containers round timestamps to milliseconds


def sample_frames(frames: Iterable[DecodedFrame], interval: float) -> Iterator[DecodedFrame]:
    """Yield the first of `frames` in each period of `interval` seconds, or all if that is 0."""
    next_time = 0.0
    for frame in frames:
        if (time := frame.time + _TIME_TOLERANCE) >= next_time:
            next_time = interval and (floor(time / interval) + 1) * interval
            yield frame


def drop_near_duplicates(frames: Iterable[DecodedFrame]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and pixels of each frame that differs from the recently yielded ones."""
    history: deque[np.ndarray] = deque(maxlen=_HISTORY_LENGTH)
    for frame in frames:
        signature = compute_signature(pixels := frame.get_pixels())
        if not any(is_near_duplicate(signature, other, _MAX_CAMERA_SHAKE) for other in history):
            history.appendleft(signature)
            yield frame.index, pixels


def compute_signature(pixels: np.ndarray) -> np.ndarray:
    """Return the copy of (H, W, 3) `pixels` that `is_near_duplicate` compares."""
    return cv2.resize(pixels, (_SIGNATURE_SIDE, _SIGNATURE_SIDE), interpolation=cv2.INTER_AREA)


def is_near_duplicate(first: np.ndarray, second: np.ndarray, max_shift: int = 0) -> bool:
    """Return whether two signatures are equal up to noise, exposure and `max_shift` pixels.

    The test is local. A global similarity would discard the frames in which a small object moves.
    """
    offsets = np.subtract(cv2.mean(first), cv2.mean(second))
    second = cv2.add(second, offsets.clip(-_MAX_NOISE_LEVEL, _MAX_NOISE_LEVEL))
    kernel = np.ones((2 * max_shift + 1,) * 2, np.uint8)
    for image, reference in ((first, second), (second, first)):
        # The distance of each pixel from the range of its neighborhood. Subtraction saturates at 0.
        above = cv2.subtract(image, cv2.dilate(reference, kernel))
        below = cv2.subtract(cv2.erode(reference, kernel), image)
        unchanged = cv2.inRange(cv2.max(above, below), (0, 0, 0), (_MAX_NOISE_LEVEL,) * 3)
        if unchanged.size - cv2.countNonZero(unchanged) > _MAX_CHANGED_PIXELS:
            return False
    return True
