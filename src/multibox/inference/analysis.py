"""The stateful stages that follow detection in one video: tracking, counting and blurring."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from itertools import compress

import numpy as np

from multibox.detections import Detections, select_labels
from multibox.images.drawing import RegionOverlay, blur_boxes
from multibox.images.video.base import Location, Video
from multibox.inference.counting import RegionCounts
from multibox.inference.predictor import Predictor
from multibox.inference.tracking import CONFIRMATION_HITS, Track, Tracker, apply_tracks
from multibox.inference.video import Frame, VideoOptions, detect_in_images, detect_in_video
from multibox.utils.errors import MultiboxError
from multibox.utils.paths import format_path

LOW_SCORE_THRESHOLD = 0.1  # unreported detections above this score extend tracks


class VideoAnalyzer:
    """Applies `options` to the frames of one video."""

    def __init__(self, predictor: Predictor, options: VideoOptions) -> None:
        self._stride, self._select_reported = options.stride, predictor.select_reported
        thresholds = predictor.suppression.get_thresholds(len(predictor.engine.card.classes))
        self._thresholds = np.array(thresholds, np.float32)
        self.tracker = None
        if options.is_tracking:
            self.tracker = Tracker(score=thresholds, line=options.line, zone=options.zone)
        self._region_counts: dict[str, RegionCounts] = {}
        # Blurring has its own tracker, because it applies regardless of `classes` and of votes.
        self._blur_labels = options.get_blur_labels(predictor)
        self._blur_tracker = Tracker(score=thresholds)
        if self.tracker or self._blur_labels:
            low_score = min(LOW_SCORE_THRESHOLD, min(thresholds) / 2)
            predictor = predictor.with_score_threshold(low_score)
        self._predictor = predictor.with_blur_labels(self._blur_labels)

    def process_location(self, location: Location) -> Generator[Frame]:
        with closing(self._predictor.open_video(location)) as video:
            yield from self.process_video(video)

    def process_video(self, video: Video, executor: Executor | None = None) -> Generator[Frame]:
        frames = detect_in_video(self._predictor, video, self._stride, executor)
        return self._process_frames(frames, format_path(video.name), not video.is_live)

    def process_images(self, items: Iterable[object], fps: float) -> Generator[Frame]:
        frames = detect_in_images(self._predictor, items, self._stride, fps)
        return self._process_frames(frames, None, isinstance(items, Sequence | np.ndarray))

    def create_region_counts(self, source: str) -> list[RegionCounts]:
        """Return the totals of each line and zone, which every yielded frame then updates."""
        for region in self.tracker.regions if self.tracker else ():
            self._region_counts[region.name] = RegionCounts(region.name, region.kind, source)
        return list(self._region_counts.values())

    def create_overlays(self) -> list[RegionOverlay]:
        """Return each line and zone with its current totals. See `create_region_counts`."""
        counts = self._region_counts
        return [
            RegionOverlay(region.points, region.name, counts[region.name].format_caption())
            for region in (self.tracker.regions if self.tracker else ())
        ]

    def _process_frames(
        self, frames: Generator[Frame], source: str | None, look_ahead: bool
    ) -> Generator[Frame]:
        """`look_ahead` buffers frames, so that an object has its id from its first detection."""
        buffer_size = CONFIRMATION_HITS - 1 if look_ahead and self.tracker else 0
        pending: deque[tuple[Frame, list[Track | None]]] = deque()
        error = None
        with closing(frames):
            try:
                for frame in frames:
                    pending.append(self._analyze_frame(frame, source))
                    if len(pending) > buffer_size:
                        yield self._finalize_frame(*pending.popleft())
            except MultiboxError as raised:  # the video is truncated, but buffered frames are valid
                error = raised
        while pending:
            yield self._finalize_frame(*pending.popleft())
        if error:
            raise error

    def _analyze_frame(self, frame: Frame, source: str | None) -> tuple[Frame, list[Track | None]]:
        if self._blur_labels:
            frame = self._blur_frame(frame)
        if not self.tracker:
            return frame, []
        try:
            tracks = self.tracker.match(frame.detections, frame.time)
        except MultiboxError as error:
            raise MultiboxError(f"{source}: {error}") if source else error from None
        for event in self.tracker.events:
            event.source, event.frame = source, frame.index
            frame.events.append(event)
        return frame, tracks

    def _blur_frame(self, frame: Frame) -> Frame:
        """Blur each detection, and the last and the predicted box of each undetected track."""
        detections = select_labels(frame.detections, self._blur_labels)
        self._blur_tracker.match(detections, frame.time)
        boxes = detections.boxes[self._exceeds_threshold(detections)].tolist()
        for track in self._blur_tracker.tracks:
            boxes += [track.last_box, track.motion.box] if track.miss_count else [track.last_box]
        pixels = blur_boxes(frame.pixels, np.unique(boxes, axis=0)) if boxes else frame.pixels
        return replace(frame, pixels=pixels, detections=self._select_reported(frame.detections))

    def _exceeds_threshold(self, detections: Detections) -> np.ndarray:
        return detections.scores > self._thresholds[detections.labels]

    def _finalize_frame(self, frame: Frame, tracks: list[Track | None]) -> Frame:
        """Apply the tracks' ids and classes, and remove the low-score detections."""
        if not (self.tracker or self._blur_labels):
            return frame
        detections = frame.detections
        keep_mask = self._exceeds_threshold(detections)
        if not keep_mask.all():
            detections = detections[keep_mask]
        if self.tracker:
            detections = apply_tracks(detections, list(compress(tracks, keep_mask)))
        for event in frame.events if self._region_counts else ():
            self._region_counts[event.name].add_event(event)
        return Frame(frame.index, frame.time, frame.pixels, detections, frame.events)
