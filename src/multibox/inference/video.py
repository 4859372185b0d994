"""Detection on the frames of a video."""

# `inspect.get_annotations` fails on an unquoted type imported under TYPE_CHECKING.
# ruff: noqa: UP037

from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from multibox.detections import Detections
from multibox.images.inputs import is_single_image, snapshot_image
from multibox.images.video.base import DecodedFrame, Video
from multibox.inference import Regions
from multibox.inference.predictor import Predictor, raise_if_error
from multibox.utils.class_names import Classes, find_classes
from multibox.utils.errors import MultiboxError

if TYPE_CHECKING:
    from multibox.inference.counting import Event


@dataclass(frozen=True, eq=False)
class Frame:
    """A video frame and its detections."""

    index: int  # zero-based, including skipped frames
    time: float  # seconds from the first frame
    pixels: np.ndarray = field(repr=False)  # (H, W, 3) RGB uint8, upright
    detections: Detections
    events: "list[Event]" = field(default_factory=list)  # of lines and zones


@dataclass(frozen=True)
class VideoOptions:
    """The options of `predict` and `Detector.video` that relate frames to each other."""

    stride: int = 1
    track: bool = False
    line: Regions | None = None
    zone: Regions | None = None
    blur: Classes = ()

    def __post_init__(self) -> None:
        if not isinstance(self.stride, int | np.integer) or self.stride < 1:
            raise MultiboxError(f"stride must be a positive integer, not {self.stride}.")
        if self.has_regions:
            from multibox.inference.counting import parse_regions

            parse_regions(self.line, self.zone)

    @property
    def has_regions(self) -> bool:
        return self.line is not None or self.zone is not None

    @property
    def is_tracking(self) -> bool:
        return self.track or self.has_regions

    def get_blur_labels(self, predictor: Predictor) -> list[int]:
        return find_classes(self.blur, predictor.engine.card.classes)


def detect_in_video(
    predictor: Predictor, video: Video, stride: int, executor: Executor | None = None
) -> Generator[Frame]:
    """Yield one frame in every `stride`. A live video runs on `executor`, if one is given."""
    with closing(video.read_frames(stride)) as decoded:
        if not video.is_live:
            yield from predictor.map(_detect_frames, decoded, full_resolution=True)
            return
        for frame in decoded:  # one at a time, because a queue adds latency
            detect = partial(_detect_frames, predictor, [frame])
            yield from executor.submit(detect).result() if executor else detect()


def detect_in_images(
    predictor: Predictor, items: Iterable[Any], stride: int, fps: float
) -> Generator[Frame]:
    """Treat `items`, which are images or (image, seconds) pairs, as the frames of a video."""
    deep_pixels = predictor.engine.card.normalisation.deep_pixels

    def read_frames() -> Generator[DecodedFrame]:
        for index, item in enumerate(items):
            if index % stride == 0:
                is_pair = isinstance(item, tuple) and len(item) == 2 and not is_single_image(item)
                image, time = item if is_pair else (item, index / fps)
                snapshot = snapshot_image(image, deep_pixels)
                yield DecodedFrame(index, time, partial(get_pixels, snapshot))

    def get_pixels(image: object) -> np.ndarray:
        return predictor.decode(image).pixels

    may_block = not isinstance(items, Sequence | np.ndarray)
    return predictor.map(_detect_frames, read_frames(), full_resolution=True, may_block=may_block)


def _detect_frames(predictor: Predictor, frames: list[DecodedFrame]) -> list[Frame]:
    images = [frame.get_pixels() for frame in frames]
    return [
        Frame(frame.index, frame.time, pixels, raise_if_error(result))
        for frame, pixels, result in zip(frames, images, predictor.detect(images), strict=True)
    ]
