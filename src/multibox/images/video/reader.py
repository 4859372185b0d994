"""Opening a video from any location, and reading recorded videos."""

from collections.abc import Generator, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
from av.container import InputContainer

from multibox.images.animation import ANIMATION_SUFFIXES
from multibox.images.bit_depth import FEWEST_BITS, DeepPixels
from multibox.images.decode import count_pages, is_tiff_file
from multibox.images.transforms import ORIENTATION_TRANSFORMS
from multibox.images.video.base import (
    DEFAULT_FRAME_RATE,
    DecodedFrame,
    Location,
    StreamUrl,
    TruncatedVideoError,
    Video,
)
from multibox.images.video.containers import VideoDecoder, describe_error, open_container
from multibox.images.video.live import open_camera, open_stream
from multibox.images.video.pages import PageSequence
from multibox.utils.errors import MultiboxError

_MPEG_TS_PACKET_SIZES = (188, 192, 204)  # bytes: plain, with a timestamp, with error correction


def open_video(location: Location, deep_pixels: DeepPixels = FEWEST_BITS) -> Video:
    """Open a file, URL or camera. A URL is live unless the server reports a size or duration.

    `deep_pixels` is the intensity range for the pages of a TIFF.
    """
    if isinstance(location, int):
        return open_camera(location)
    if isinstance(location, Path) and (is_tiff_file(location) or _is_animation(location)):
        return PageSequence(location, deep_pixels)
    container = open_container(location)
    # The size of an HLS container is that of its playlist.
    has_size = (container.size or 0) > 0 and container.format.name != "hls"
    if isinstance(location, StreamUrl) and not (has_size or (container.duration or 0) > 0):
        return open_stream(location, container)
    return RecordedVideo(location, container)


class RecordedVideo:
    """A finite video, on disk or on a web server. No frame is dropped."""

    is_live = False

    def __init__(self, location: Path | StreamUrl, container: InputContainer) -> None:
        self.location, self.name = location, str(location)
        self._container, self._decoder = container, VideoDecoder(container, "AUTO")
        stream = self._decoder.stream
        self.frame_rate = _to_fraction(
            stream.average_rate or stream.guessed_rate, DEFAULT_FRAME_RATE
        )
        self.time_base = _to_fraction(stream.time_base, 1 / self.frame_rate)
        self._stored_aspect_ratio = _to_fraction(stream.sample_aspect_ratio, Fraction(1))
        duration = (container.duration or 0) / av.time_base
        self.frame_count = stream.frames or round(duration * self.frame_rate) or None
        self.start_time = 0.0  # timestamp of the first frame, in seconds
        self.end_time = 0.0  # seconds from `start_time` to the end of the last frame read
        self._max_packet_time = 0.0  # over all streams, including audio

    @property
    def pixel_aspect_ratio(self) -> Fraction:
        """Pixel width divided by pixel height, in the upright frames."""
        is_transposed = ORIENTATION_TRANSFORMS[self._decoder.orientation or 1].transpose
        return 1 / self._stored_aspect_ratio if is_transposed else self._stored_aspect_ratio

    def read_frames(self, stride: int = 1) -> Generator[DecodedFrame]:
        index, time, interval = 0, 0.0, float(1 / self.frame_rate)
        try:
            for frame in self._decode_frames():
                timestamp = frame.best_effort_timestamp
                seconds = None if timestamp is None else float(timestamp * self.time_base)
                if not index:
                    self.start_time = seconds or 0.0
                elif seconds is not None and seconds - self.start_time > time:
                    time = seconds - self.start_time
                else:  # raw streams have no timestamps, and concatenated recordings restart them
                    time += interval
                self.end_time = time + (float(frame.duration * self.time_base) or interval)
                if index % stride == 0:
                    yield DecodedFrame(index, time, partial(self._decoder.to_rgb, frame))
                index += 1
        except av.FFmpegError as error:
            message = f"{self.name}: truncated after {index} frames ({describe_error(error)})."
            raise TruncatedVideoError(message) from None
        self._check_complete(read_count=index)

    def close(self) -> None:
        self._container.close()

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        for packet in self._container.demux():
            if packet.pts is not None:
                end_time = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                self._max_packet_time = max(self._max_packet_time, end_time)
            if packet.stream is self._decoder.stream:
                yield from self._decoder.decode(packet)

    def _check_complete(self, read_count: int) -> None:
        if not read_count:
            raise MultiboxError(f"{self.name}: no frame could be read.")
        if self._is_truncated():
            total = f" of {self.frame_count}" if (self.frame_count or 0) > read_count else ""
            raise TruncatedVideoError(f"{self.name}: truncated after {read_count}{total} frames.")
        if self._decoder.is_damaged:
            raise MultiboxError(f"{self.name}: partly damaged. {read_count} frames were read.")

    def _is_truncated(self) -> bool:
        """Check the size or duration. The frame count includes frames that an edit list hides."""
        container, stream = self._container, self._decoder.stream
        if container.size and "mp4" in container.format.name and len(stream.index_entries):
            last_entry = stream.index_entries[-1]
            return last_entry.pos + last_entry.size > container.size
        if container.size and container.format.name == "mpegts":
            return all(container.size % packet_size for packet_size in _MPEG_TS_PACKET_SIZES)
        if container.format.name == "avi":  # FFmpeg scales the duration to the remaining size
            duration = float(stream.frames * self.time_base)
        elif container.duration and container.duration_estimation_method == "stream":
            duration = container.duration / av.time_base
        else:
            return False
        tolerance = max(2 / float(self.frame_rate), min(1.0, duration / 10))
        return duration - max(self._max_packet_time, self.end_time) > tolerance


def _is_animation(path: Path) -> bool:
    """Return whether `path` is an animated image. FFmpeg cannot decode all of their formats."""
    return path.suffix.lower() in ANIMATION_SUFFIXES and path.is_file() and count_pages(path) > 1


def _to_fraction(rational: av.AVRational, default: Fraction) -> Fraction:
    """Convert `rational`, or return `default` for zero, which means unknown in FFmpeg."""
    return Fraction(rational.numerator, rational.denominator) if rational else default
