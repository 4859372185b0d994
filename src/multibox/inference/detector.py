"""`Detector`, the Python interface for running a loaded model."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from os import PathLike
from typing import cast, overload

import numpy as np

from multibox.detections import Detections
from multibox.images.inputs import PictureLike, is_single_image, snapshot_image
from multibox.inference import Regions
from multibox.inference.engines.base import Engine
from multibox.inference.pipeline import Pipeline, Result
from multibox.inference.predictor import Predictor, raise_if_error
from multibox.inference.sources import (
    find_images,
    find_sources,
    is_directory_or_glob,
    is_video_name,
    resolve_location,
)
from multibox.inference.video import Frame, VideoOptions
from multibox.models.config import ModelCard
from multibox.utils.errors import MultiboxError
from multibox.utils.paths import StrPath


class Detector:
    """Detects objects in images and videos. A detector is thread-safe and can be pickled."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __repr__(self) -> str:
        runtime = f"{self.engine.device}, {self.engine.precision}"
        return f"<Detector {self.card.arch}, {len(self.classes)} classes, {runtime}>"

    @property
    def card(self) -> ModelCard:
        return self.engine.card

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    @overload
    def predict(  # type: ignore[overload-overlap]
        self,
        source: PictureLike,
        *,
        score: float | None = ...,
        iou: float | None = ...,
        max_detections: int | None = ...,
        classes: Iterable[str] | None = ...,
        tile: bool | int = ...,
        agnostic_nms: bool | None = ...,
    ) -> Detections: ...

    @overload
    def predict(
        self,
        source: Iterable[PictureLike],
        *,
        score: float | None = ...,
        iou: float | None = ...,
        max_detections: int | None = ...,
        classes: Iterable[str] | None = ...,
        tile: bool | int = ...,
        agnostic_nms: bool | None = ...,
    ) -> list[Detections]: ...

    def predict(
        self,
        source: PictureLike | Iterable[PictureLike],
        *,
        score: float | None = None,
        iou: float | None = None,
        max_detections: int | None = None,
        classes: Iterable[str] | None = None,
        tile: bool | int = False,
        agnostic_nms: bool | None = None,
    ) -> Detections | list[Detections]:
        """Detect objects in an image. A list of images, a directory or a glob returns a list.

        Args:
            source: A path, encoded bytes, a PIL image, or an RGB uint8 array (height, width, 3).
            score: One score threshold for all classes. Defaults to the model's thresholds.
            iou: The IoU threshold for NMS; 1 disables NMS. Defaults to the model's.
            max_detections: The maximum number of detections per image. Defaults to the model's.
            classes: Detect only the classes with these names.
            tile: Use tiled inference for large images. An integer sets the minimum tile width.
            agnostic_nms: Apply NMS across classes, for one label per object. Defaults to the
                model's setting.
        """
        predictor = Predictor.from_options(
            self.engine, score, iou, max_detections, classes, tile, agnostic_nms
        )
        if isinstance(source, str | PathLike) and is_directory_or_glob(source):
            source = find_images(source)
        if is_single_image(source) or not isinstance(source, Iterable):
            if isinstance(source, str | PathLike) and is_video_name(source):
                raise MultiboxError(
                    "source is a video: iterate over `detector.video(...)` instead."
                )
            return raise_if_error(predictor.detect([source])[0])
        with closing(predictor.map(Predictor.detect, self._snapshot_images(source))) as results:
            return list(map(raise_if_error, results))

    def stream(
        self,
        sources: Iterable[PictureLike] | PictureLike,
        *,
        score: float | None = None,
        iou: float | None = None,
        max_detections: int | None = None,
        classes: Iterable[str] | None = None,
        tile: bool | int = False,
        agnostic_nms: bool | None = None,
    ) -> Iterator[Detections | MultiboxError]:
        """Like `predict`, but yield the results in input order, with bounded memory use.

        An unreadable image yields its error instead of detections, and processing continues.
        A generator is consumed on another thread, so a slow source does not delay results.
        A directory, a glob or a video is expanded to its images and frames.
        """
        predictor = Predictor.from_options(
            self.engine, score, iou, max_detections, classes, tile, agnostic_nms
        )
        if isinstance(sources, str | PathLike | int):
            return _stream_sources(predictor, sources)
        if is_single_image(sources) and not (isinstance(sources, np.ndarray) and sources.ndim == 4):
            return iter(predictor.detect([sources]))
        images = self._snapshot_images(cast(Iterable[object], sources))
        return predictor.map(Predictor.detect, images, may_block=images is not sources)

    def video(
        self,
        source: StrPath | int | Iterable[PictureLike | tuple[PictureLike, float]],
        *,
        stride: int = 1,
        track: bool = False,
        line: Regions | None = None,
        zone: Regions | None = None,
        blur: Sequence[str] = (),
        fps: float = 30.0,
        score: float | None = None,
        iou: float | None = None,
        max_detections: int | None = None,
        classes: Iterable[str] | None = None,
        tile: bool | int = False,
        agnostic_nms: bool | None = None,
    ) -> Generator[Frame]:
        """Yield each `Frame` with its detections, with bounded memory use.

        A live source yields its newest frame. For the other options, see `predict`.

        Args:
            source: A video file, a stream URL, a camera index, or an iterable of images or of
                (image, seconds) pairs. A generator is consumed on another thread.
            stride: Process one frame in every `stride`, starting at frame 0.
            track: Track objects across frames, and set `detections.ids`.
            line: Lines whose crossings are reported in `events`. Implies `track`.
            zone: Polygons whose entries and exits are reported in `events`. Implies `track`.
            blur: The classes to blur in `pixels`.
            fps: The frame rate of an iterable of images without times.
        """
        from multibox.inference.analysis import VideoAnalyzer

        predictor = Predictor.from_options(
            self.engine, score, iou, max_detections, classes, tile, agnostic_nms
        )
        analyzer = VideoAnalyzer(predictor, VideoOptions(stride, track, line, zone, blur))
        is_batch = isinstance(source, np.ndarray) and source.ndim == 4
        if is_batch or (isinstance(source, Iterable) and not is_single_image(source)):
            if not fps > 0:
                raise MultiboxError(f"fps must be positive, not {fps}.")
            return analyzer.process_images(cast(Iterable[object], source), fps)
        return analyzer.process_location(resolve_location(cast(StrPath | int, source)))

    def _snapshot_images(self, sources: Iterable[object]) -> Iterable[object]:
        """Copy each image that an iterator yields, because the iterator may reuse its buffer."""
        if isinstance(sources, list | tuple):
            return sources
        return (snapshot_image(source, self.card.normalisation.deep_pixels) for source in sources)


def _stream_sources(
    predictor: Predictor, name: StrPath | int
) -> Iterator[Detections | MultiboxError]:
    sources, errors = find_sources([name])
    yield from errors
    for event in Pipeline(predictor, sources).run():
        if isinstance(event, Result | MultiboxError):
            yield event.found if isinstance(event, Result) else event
