"""FFmpeg containers, and decoding of their packets to upright RGB frames."""

import errno
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from multibox.images.color import convert_to_rgb
from multibox.images.transforms import ORIENTATION_TRANSFORMS, OrientationTransform, orient_pixels
from multibox.images.video.base import StreamUrl
from multibox.images.video.tls import diagnose_handshake, get_tls_options, needs_ca_file
from multibox.utils.errors import MultiboxError

READ_TIMEOUT_SECONDS = 10.0
PROBE_SECONDS = 0.2  # FFmpeg buffers this much of a stream to analyze it; its default is 5


def open_container(location: Path | StreamUrl) -> InputContainer:
    """Open `location`, and verify that it has a decodable video stream."""
    try:
        if isinstance(location, StreamUrl):
            container = _open_url(location)
        else:  # with `file:`, neither the name nor the content can trigger network access
            container = av.open(f"file:{location}", "r")
    except av.FFmpegError as error:  # not chained: its message has the URL's credentials
        raise MultiboxError(f"{location}: cannot be opened ({describe_error(error)}).") from None
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        container.close()
        cause = "no video stream" if stream is None else "unknown codec"
        raise MultiboxError(f"{location}: cannot be opened ({cause}).")
    return container


def _open_url(location: StreamUrl) -> InputContainer:
    url, downloader = location.scheme + location.url[len(location.scheme) :], None
    options = {
        "rtsp_flags": "prefer_tcp",  # UDP loses packets, and firewalls often block it
        "analyzeduration": str(int(PROBE_SECONDS * av.time_base)),
        **get_tls_options(location),
    }
    is_hls = url.partition("?")[0].lower().endswith(".m3u8")
    if location.scheme == "https" and is_hls and needs_ca_file():
        from multibox.images.video.hls import HlsDownloader

        downloader = HlsDownloader(READ_TIMEOUT_SECONDS)
        options["http_persistent"] = "0"  # requires FFmpeg's own HTTP client
    try:
        return av.open(url, "r", options=options, timeout=READ_TIMEOUT_SECONDS, io_open=downloader)
    except av.FFmpegError as error:
        cause = downloader.failure if downloader else None
        if not cause and error.errno == errno.EIO:
            cause = diagnose_handshake(location, READ_TIMEOUT_SECONDS)
        if cause:
            raise MultiboxError(f"{location}: cannot be opened ({cause}).") from None
        raise


def is_video_file(path: Path) -> bool:
    """Detect a video by content, excluding the images and text files that FFmpeg also opens."""
    try:
        with open_container(path) as container:
            return not container.format.name.endswith(("_pipe", "image2", "tty", "bin"))
    except MultiboxError:
        return False


def describe_error(error: av.FFmpegError) -> str:
    """Describe the cause of `error` without its URL."""
    if isinstance(error, av.ExitError | TimeoutError):
        return f"timed out after {READ_TIMEOUT_SECONDS:g} s"
    if isinstance(error, av.InvalidDataError | av.EOFError):
        return "damaged, truncated, or not a video"
    return str(error.strerror)


class VideoDecoder:
    """Decodes the main video stream of `container`, skipping damaged packets."""

    def __init__(self, container: InputContainer, thread_type: str) -> None:
        stream = container.streams.best("video")
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.thread_type = thread_type
        self.stream = stream
        is_file = container.name.startswith("file:")
        self._name = container.name[5:] if is_file else str(StreamUrl(container.name))
        self.is_damaged = False
        self.orientation: int | None = None  # EXIF orientation; None until the first frame

    def decode(self, packet: av.Packet) -> Iterator[av.VideoFrame]:
        try:
            frames = self.stream.decode(packet)
        except av.InvalidDataError:
            # A recording may start between keyframes, so errors before the first frame are normal.
            self.is_damaged = self.orientation is not None
            return
        for frame in frames:
            self.orientation = self.orientation or _get_orientation(frame)
            yield frame

    def to_rgb(self, frame: av.VideoFrame) -> np.ndarray:
        try:
            return orient_pixels(convert_to_rgb(frame), self.orientation or 1)
        except ValueError as error:
            raise MultiboxError(f"{self._name}: cannot be converted to RGB ({error}).") from error


def _get_orientation(frame: av.VideoFrame) -> int:
    """Convert the display matrix, (x, y) -> (a x + c y, b x + d y), to an EXIF orientation."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        transform = OrientationTransform(True, c < 0, b < 0)
    else:
        transform = OrientationTransform(False, a < 0, d < 0)
    return next(key for key, value in ORIENTATION_TRANSFORMS.items() if value == transform)
