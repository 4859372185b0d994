"""The prediction loop over image and video sources, with its progress and summary."""

# `inspect.get_annotations` fails on an unquoted type imported under TYPE_CHECKING.
# ruff: noqa: UP037

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from math import ceil
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from multibox.detections import Detections, format_counts, select_labels
from multibox.images.decode import DecodedImage
from multibox.images.inputs import wrap_memory_errors
from multibox.images.video.base import TruncatedVideoError, Video
from multibox.inference.predictor import Predictor, capture_error, raise_if_error
from multibox.inference.records import format_record, is_records_file
from multibox.inference.sources import Source
from multibox.inference.video import VideoOptions
from multibox.inference.writers import (
    CsvFormatter,
    is_detections_csv,
    open_event_log,
    open_incremental_output,
)
from multibox.utils.errors import MultiboxError
from multibox.utils.terminal import (
    create_progress_bar,
    escape_control_characters,
    is_progress_enabled,
)

if TYPE_CHECKING:
    from multibox.inference.annotated_output import AnnotatedOutputWriter
    from multibox.inference.counting import Event, RegionCounts
    from multibox.inference.tracking import Tracker

logger = logging.getLogger(__name__)


class Result(NamedTuple):
    """The detections of one image or video frame."""

    image: str  # the file's path, or the name of the stream or camera
    found: Detections  # its detections
    frame: int | None = None  # the frame index, for video
    time: float | None = None  # seconds from the first frame, for video


class VideoStart(NamedTuple):
    """Precedes the results of each video."""

    is_live: bool
    frame_count: int | None  # after the stride; None if unknown
    tracker: Tracker | None
    region_counts: list[RegionCounts]  # updated as the video is processed


class VideoEnd(NamedTuple):
    """Follows the results of each video, unless the pipeline is interrupted."""

    is_live: bool


class FrameEvents(NamedTuple):
    """The line and zone events of the following result."""

    events: list[Event]


class Preview(NamedTuple):
    """The annotated pixels of the preceding result, for `--show`."""

    name: str
    pixels: np.ndarray
    time: float | None = None  # None for an image
    is_live: bool = False


Message = Result | VideoStart | VideoEnd | FrameEvents | Preview | MultiboxError


@dataclass(frozen=True)
class Pipeline:
    """Runs a predictor over sources. Decoding, inference and drawing are concurrent."""

    predictor: Predictor
    sources: Sequence[Source]
    writer: AnnotatedOutputWriter | None = None
    options: VideoOptions = field(default_factory=VideoOptions)
    show: bool = False

    def run(self) -> Generator[Message]:
        """Yield messages in source order, except that live sources run concurrently.

        A source that fails yields its error and is skipped.
        """
        if len(self.sources) > 1 and not all(source.is_file for source in self.sources):
            from multibox.inference.multiplexer import Multiplexer

            return Multiplexer(self.predictor, self.sources, self.process_video).run(
                self.process_sources
            )
        return self.process_sources(range(len(self.sources)), self._open_and_process)

    def process_sources(
        self, indices: Sequence[int], process_video: Callable[[int], Iterator[Message]]
    ) -> Generator[Message]:
        for is_video, group in groupby(indices, lambda index: self.sources[index].is_video):
            if is_video:
                for index in group:
                    yield from process_video(index)
            else:
                yield from self._process_images(list(group))

    def process_video(
        self, index: int, video: Video, predictor: Predictor, executor: Executor | None = None
    ) -> Generator[Message]:
        """Yield the messages of `video`, which is the open source at `index`, and close it."""
        from multibox.images.drawing import draw_detections
        from multibox.inference.analysis import VideoAnalyzer

        stride = self.options.stride
        try:
            with closing(video), wrap_memory_errors(video.name), ExitStack() as stack:
                analyzer = VideoAnalyzer(predictor, self.options)
                frames = analyzer.process_video(video, executor)
                frame_count = video.frame_count and ceil(video.frame_count / stride)
                counts = analyzer.create_region_counts(video.name)
                yield VideoStart(video.is_live, frame_count, analyzer.tracker, counts)
                write_frame = self.writer and stack.enter_context(
                    self.writer.open_video(index, video, stride)
                )
                for frame in stack.enter_context(closing(frames)):
                    overlays = analyzer.create_overlays() if write_frame or self.show else []
                    if write_frame:
                        write_frame((frame, overlays))
                    if frame.events:
                        yield FrameEvents(frame.events)
                    yield Result(video.name, frame.detections, frame.index, frame.time)
                    if self.show:
                        pixels = draw_detections(frame.pixels, frame.detections, overlays)
                        yield Preview(video.name, pixels, frame.time, video.is_live)
        except MultiboxError as error:
            yield error
        yield VideoEnd(video.is_live)

    def _open_and_process(self, index: int) -> Iterator[Message]:
        video = capture_error(self.predictor.open_video, self.sources[index].location)
        if isinstance(video, MultiboxError):
            yield video
        else:
            yield from self.process_video(index, video, self.predictor)

    def _process_images(self, indices: list[int]) -> Iterator[Message]:
        if self.writer or self.show:
            groups = self.predictor.map(self._detect_and_annotate, indices, full_resolution=True)
            with closing(groups):
                yield from chain.from_iterable(groups)
            return
        paths = [str(self.sources[index].location) for index in indices]
        with closing(self.predictor.map(Predictor.detect, paths)) as results:
            for path, result in zip(paths, results, strict=True):
                yield result if isinstance(result, MultiboxError) else Result(path, result)

    def _detect_and_annotate(self, predictor: Predictor, indices: list[int]) -> list[list[Message]]:
        """Return the messages of each image, which is decoded once for inference and drawing."""
        from multibox.images.drawing import draw_detections

        paths = [str(self.sources[index].location) for index in indices]
        images = [capture_error(predictor.decode, path) for path in paths]
        decoded = [image for image in images if isinstance(image, DecodedImage)]
        blur_labels = self.options.get_blur_labels(predictor)
        results = iter(predictor.with_blur_labels(blur_labels).detect(decoded))

        def annotate(index: int, path: str, image: DecodedImage | MultiboxError) -> list[Message]:
            pixels = raise_if_error(image).pixels
            if isinstance(result := next(results), MultiboxError):
                raise MultiboxError(f"{path}: {result}")  # the predictor had no path to report
            with wrap_memory_errors(path):
                if blur_labels:
                    pixels = select_labels(result, blur_labels).blur(pixels)
                    result = predictor.select_reported(result)
                if self.writer:
                    self.writer.write_image(index, pixels, result)
                previews = [Preview(path, draw_detections(pixels, result))] if self.show else []
            return [Result(path, replace(result, path=path)), *previews]

        groups = [capture_error(annotate, *row) for row in zip(indices, paths, images, strict=True)]
        return [[group] if isinstance(group, MultiboxError) else group for group in groups]


@dataclass(repr=False)
class Summary:
    """The statistics of one `predict` call."""

    images: int = 0  # images processed, including video frames
    seconds: float = 0.0  # elapsed time, excluding model loading
    objects: Counter[str] = field(default_factory=Counter)  # detections per class
    tracks: Counter[str] | None = None  # distinct objects per class, with `track=True`
    images_at_limit: int = 0  # images that reached `max_detections`, and may contain more objects
    failures: list[str] = field(default_factory=list)  # an error message per failed source
    frames: int = 0  # video frames processed
    regions: "list[RegionCounts]" = field(default_factory=list)  # per line or zone, and source

    def __str__(self) -> str:
        unit = "frame" if self.frames == self.images > 0 else "image"
        count = f"{self.images:,} {unit}{'' if self.images == 1 else 's'}"
        lines = [] if self.tracks is None else [f"Distinct objects: {format_counts(self.tracks)}"]
        has_one_source = len({region.source for region in self.regions}) == 1
        for region in self.regions:
            prefix = "" if has_one_source else f"{escape_control_characters(region.source)}: "
            lines.append(f"{prefix}{region}")
        detections = format_counts(self.objects)
        if self.tracks is not None:  # counts per class would be mistaken for numbers of objects
            detections = f"{self.objects.total():,} detections"
        return "\n".join([*lines, f"{count} in {self.seconds:.1f} s: {detections}"])

    def __repr__(self) -> str:
        failed = [f"{len(self.failures):,} failed"] if self.failures else []
        return f"<Summary of {'. '.join([*str(self).splitlines(), *failed])}>"


class ProgressCounter:
    """Accumulates a pipeline's messages into a `Summary`, and records how the sources ended."""

    def __init__(self, max_detections: int | None, track: bool) -> None:
        self.summary = Summary(tracks=Counter() if track else None)
        self._max_detections = max_detections
        self._start_time = perf_counter()
        self._live_count = 0  # cameras and streams that are being read
        self._has_truncated_video = False
        self._trackers: list[Tracker] = []

    def update(self, message: Message) -> None:
        match message:
            case Result():
                self._count_result(message)
            case VideoStart():
                self._live_count += message.is_live
                self._trackers += [message.tracker] if message.tracker else []
                self.summary.regions += message.region_counts
            case VideoEnd():
                self._live_count -= message.is_live
            case MultiboxError():
                self.summary.failures.append(str(message))
                self._has_truncated_video |= isinstance(message, TruncatedVideoError)
        self.summary.seconds = perf_counter() - self._start_time

    def count_tracks(self) -> None:
        """Add the distinct objects. Call this last, when each track's class vote is final."""
        if self.summary.tracks is not None:
            self.summary.tracks = sum((tracker.counts for tracker in self._trackers), Counter())

    def is_output_complete(self, path: Path, error: BaseException | None) -> bool:
        """Return whether the output may be renamed to `path`, given the `error` that ended it.

        Empty results and those of a truncated video never replace an existing file.
        """
        if not self.summary.images or (self._has_truncated_video and path.exists()):
            return False
        return error is None or (self._live_count > 0 and isinstance(error, KeyboardInterrupt))

    def _count_result(self, result: Result) -> None:
        summary, names = self.summary, result.found.names
        summary.images += 1
        summary.frames += result.frame is not None
        summary.objects.update(names)
        summary.images_at_limit += len(names) == self._max_detections


@contextmanager
def track_progress(sources: Sequence[Source]) -> Iterator[Callable[[Message], None]]:
    """Yield a callback that logs errors and advances a progress bar."""
    total = sum(not source.is_video for source in sources)
    if not is_progress_enabled() or total == len(sources) == 1:  # avoids importing rich.progress
        yield _log_error
        return
    from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn

    def report_message(message: Message) -> None:
        nonlocal total
        _log_error(message)
        [task] = bar.tasks
        if isinstance(message, VideoStart):  # a video's length is known only once it is open
            total += message.frame_count or 0
        elif isinstance(message, Result):
            rate = (task.completed + 1) / max(task.elapsed or 0, 1e-3)
            bar.update(task.id, advance=1, total=total or None, rate=rate)

    rate_column = TextColumn("{task.fields[rate]:.0f} images/s")
    columns = BarColumn(), MofNCompleteColumn(), rate_column, TimeRemainingColumn()
    with create_progress_bar(*columns) as bar:
        bar.add_task("", total=total or None, rate=0)
        yield report_message


def _log_error(message: Message) -> None:
    if isinstance(message, MultiboxError):
        logger.error("%s", message)


@dataclass(frozen=True)
class Outputs:
    """The files and callbacks that receive the results and events of `predict`."""

    json_path: Path | None
    csv_path: Path | None
    events_path: Path | None
    on_result: Callable[[Result], None] | None
    on_event: Callable[[Event], None] | None


def run_pipeline(
    pipeline: Pipeline, source_errors: Sequence[MultiboxError], outputs: Outputs
) -> Summary:
    """Run `pipeline`, and write each result as it arrives. `source_errors` count as failures."""
    is_tracking = pipeline.options.is_tracking
    counter = ProgressCounter(pipeline.predictor.max_detections, is_tracking)
    with ExitStack() as stack:
        write_message = _open_outputs(stack, pipeline, outputs, counter)
        report_message = stack.enter_context(track_progress(pipeline.sources))
        try:
            with closing(pipeline.run()) as messages:
                for message in chain(source_errors, messages):
                    report_message(message)
                    counter.update(message)
                    write_message(message)
        except KeyboardInterrupt:
            counter.count_tracks()
            *totals, progress = str(counter.summary).splitlines()
            for line in (*totals, f"Stopped after {progress}"):
                logger.info("%s", line)
            raise
    counter.count_tracks()
    return counter.summary


def _open_outputs(
    stack: ExitStack, pipeline: Pipeline, outputs: Outputs, counter: ProgressCounter
) -> Callable[[Message], None]:
    """Open `outputs` on `stack`, and return a function that passes a message to them."""
    has_video = any(source.is_video for source in pipeline.sources)
    table = CsvFormatter(has_video, pipeline.options.is_tracking)
    write_events = show_preview = None
    if outputs.events_path:
        has_only_files = all(source.is_file for source in pipeline.sources)
        write_events = stack.enter_context(open_event_log(outputs.events_path, has_only_files))
    if pipeline.show:
        from multibox.inference.preview import PreviewWindows

        show_preview = stack.enter_context(closing(PreviewWindows())).show
    files = []
    for path, overwrite, format_result in (
        (outputs.json_path, is_records_file, format_record),
        (outputs.csv_path, is_detections_csv, table.format_rows),
    ):
        if path:
            output = open_incremental_output(path, overwrite, counter.is_output_complete)
            files.append((stack.enter_context(output), format_result))

    def write_message(message: Message) -> None:
        match message:
            case Result():
                for file, format_result in files:
                    file.write(format_result(*message))
                    file.flush()  # another process may be reading the file as it grows
                if write_events and counter.summary.frames == 1:
                    write_events([])  # a video without events also replaces the previous log
                if outputs.on_result:
                    outputs.on_result(message)
            case FrameEvents(events):
                if write_events:
                    write_events(events)
                if outputs.on_event:
                    for event in events:
                        outputs.on_event(event)
            case Preview() if show_preview:
                show_preview(*message)

    return write_message
