"""Live streams and cameras. A slow consumer receives the latest frame; older ones are dropped."""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from math import inf
from threading import Condition, Event, Thread
from time import monotonic
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.container import InputContainer

from multibox.images.video.base import (
    DecodedFrame,
    StreamUrl,
    TruncatedVideoError,
    format_location,
)
from multibox.images.video.containers import VideoDecoder, describe_error, open_container
from multibox.utils.errors import MultiboxError

logger = logging.getLogger(__name__)

RECONNECT_TIMEOUT_SECONDS = 30.0  # measured from the last frame received
RETRY_DELAY_SECONDS = 0.5

MAX_SEGMENT_LAG_SECONDS = 2.0  # a consumer may fall this far behind HLS before frames are dropped

_SEGMENTED_FORMATS = ("hls", "dash")
_LIVE_EDGE_WAIT_SECONDS = 0.4  # a read that takes longer was waiting for a new segment
_MAX_REPLAY_SECONDS = 60.0  # a larger jump in timestamps is a discontinuity


class ReceivedFrame(NamedTuple):
    get_pixels: Callable[[], np.ndarray]
    timestamp: float | None = None  # seconds; only for segmented streams, which arrive in bursts


# Yields frames until the connection is lost, and None if the stream declares its end.
Connection = Generator[ReceivedFrame | None]


class LiveVideo:
    """Reads continuously on a background thread, so that stale frames do not fill any buffer.

    Frame times are arrival times: they continue across reconnects, and many cameras send none.
    HLS delivers a whole segment at once, so its frames keep their timestamps and wait for the
    consumer.
    """

    is_live = True
    frame_count: int | None = None

    def __init__(
        self, name: str, connection: Connection, reconnect: Callable[[], Connection]
    ) -> None:
        self.name = name
        self._initial_connection, self._reconnect = connection, reconnect
        self._latest_frame: DecodedFrame | None = None
        self._error: Exception | None = None
        self._is_finished = False
        self._updated, self._closed = Condition(), Event()
        self._thread: Thread | None = None

    def read_frames(self, stride: int = 1) -> Generator[DecodedFrame]:
        self._thread = Thread(target=self._run_reader, args=(stride,), daemon=True)
        self._thread.start()
        while True:
            with self._updated:
                while not (self._latest_frame or self._is_finished or self._closed.is_set()):
                    self._updated.wait(0.5)  # on Windows, Ctrl-C does not interrupt a wait
                frame, self._latest_frame = self._latest_frame, None
                self._updated.notify_all()
            if frame:
                yield frame
            elif self._error:
                raise self._error
            else:
                return

    def close(self) -> None:
        """Stop reading. Another thread may call this to end `read_frames`."""
        with self._updated:
            self._closed.set()
            self._updated.notify_all()
        if self._thread:
            self._thread.join(1)  # if the server is unresponsive, it exits at the read timeout

    def _run_reader(self, stride: int) -> None:
        clock = _FrameClock()
        try:
            with closing(self._receive_frames()) as frames:
                for index, (get_pixels, timestamp) in enumerate(frames):
                    if self._closed.is_set():
                        return
                    max_wait_seconds = clock.advance(timestamp)
                    if index % stride == 0:
                        with self._updated:
                            self._updated.wait_for(self._is_slot_free, max_wait_seconds)
                            self._latest_frame = DecodedFrame(index, clock.time, get_pixels)
                            self._updated.notify_all()
                    clock.start_read()
        except Exception as error:
            self._error = error
        finally:
            with self._updated:
                self._is_finished = True
                self._updated.notify_all()

    def _is_slot_free(self) -> bool:
        return self._latest_frame is None or self._closed.is_set()

    def _receive_frames(self) -> Generator[ReceivedFrame]:
        """Yield frames, and reconnect whenever the connection is lost."""
        connect, frame_count, last_frame_time = lambda: self._initial_connection, 0, monotonic()
        last_timestamp, reported_count = -inf, 0
        while True:
            previous_count, cause = frame_count, "the connection was closed"
            try:
                with closing(connect()) as connection:
                    for frame in connection:
                        if frame is None:
                            return
                        if frame.timestamp is not None:
                            # A reopened playlist starts with segments that were already read.
                            age = last_timestamp - frame.timestamp
                            if frame_count == previous_count and 0 <= age < _MAX_REPLAY_SECONDS:
                                continue
                            last_timestamp = frame.timestamp
                        frame_count, last_frame_time = frame_count + 1, monotonic()
                        yield frame
            except MultiboxError:
                cause = "it cannot be reopened"
            except av.FFmpegError as error:
                cause = describe_error(error)
            if not frame_count:
                raise MultiboxError(f"{self.name}: no frame could be read ({cause}).")
            if monotonic() - last_frame_time > RECONNECT_TIMEOUT_SECONDS:
                raise TruncatedVideoError(
                    f"{self.name}: connection lost after {frame_count} frames, "
                    f"and not restored within {RECONNECT_TIMEOUT_SECONDS:g} s ({cause})."
                )
            if self._closed.wait(RETRY_DELAY_SECONDS):
                return
            # FFmpeg closes a playlist that has ended, which only reopening it can confirm.
            may_have_ended = last_timestamp > -inf and frame_count > previous_count
            if frame_count > reported_count and not may_have_ended:
                reported_count = frame_count
                logger.warning("%s: connection lost (%s). Reconnecting.", self.name, cause)
            connect = self._reconnect


class _FrameClock:
    """Computes each frame's time, and for how long it may wait for the consumer."""

    def __init__(self) -> None:
        self.time = 0.0  # seconds from the first frame
        self._arrival_time: float | None = None
        self._timestamp: float | None = None
        self._read_start_time = monotonic()
        self._lag_budget = MAX_SEGMENT_LAG_SECONDS

    def start_read(self) -> None:
        self._read_start_time = monotonic()

    def advance(self, timestamp: float | None) -> float:
        """Register a frame that arrived now, and return its maximum wait in seconds."""
        now = monotonic()
        elapsed = interval = 0.0 if self._arrival_time is None else now - self._arrival_time
        if timestamp is not None and self._timestamp is not None:
            is_continuous = 0 < timestamp - self._timestamp < _MAX_REPLAY_SECONDS
            interval = timestamp - self._timestamp if is_continuous else elapsed
        self.time += interval
        self._arrival_time, self._timestamp = now, timestamp
        if timestamp is None:
            return 0.0
        # A token bucket: each frame adds its duration, and elapsed time drains it. A slow consumer
        # therefore loses frames evenly instead of falling out of the playlist.
        is_at_live_edge = now - self._read_start_time > _LIVE_EDGE_WAIT_SECONDS
        budget = inf if is_at_live_edge else max(self._lag_budget - elapsed, 0.0) + interval
        self._lag_budget = min(budget, MAX_SEGMENT_LAG_SECONDS)
        return self._lag_budget


def open_stream(url: StreamUrl, container: InputContainer) -> LiveVideo:
    """Wrap the open `container` of `url`."""
    return LiveVideo(str(url), _read_stream(container), lambda: _read_stream(open_container(url)))


def open_camera(index: int) -> LiveVideo:
    """Open a camera with OpenCV, because FFmpeg requires a device name on some platforms."""
    name = format_location(index)

    def connect() -> Connection:
        capture = cv2.VideoCapture(index)
        if not capture.isOpened():
            raise MultiboxError(f"{name}: cannot be opened (not connected, or in use).")
        return _read_camera(capture)

    return LiveVideo(name, connect(), connect)


def _read_stream(container: InputContainer) -> Connection:
    with container:
        decoder = VideoDecoder(container, "SLICE")  # frame threading adds a frame of latency each
        is_segmented = container.format.name in _SEGMENTED_FORMATS
        for packet in container.demux(decoder.stream):
            for frame in decoder.decode(packet):
                timestamp = frame.time if is_segmented else None
                yield ReceivedFrame(partial(decoder.to_rgb, frame), timestamp)
        if is_segmented and (container.duration or 0) > 0:  # the playlist has an end marker
            yield None


def _read_camera(capture: cv2.VideoCapture) -> Connection:
    try:
        while (bgr := capture.read()[1]) is not None:
            yield ReceivedFrame(partial(cv2.cvtColor, bgr, cv2.COLOR_BGR2RGB))
    finally:
        capture.release()
