"""Video encoding as H.264 in MP4, which all browsers play."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from math import inf
from typing import BinaryIO

import av
import cv2
import numpy as np

from multibox.images.video.audio import AudioCopier
from multibox.images.video.base import DEFAULT_FRAME_RATE, Video
from multibox.images.video.reader import RecordedVideo
from multibox.utils.errors import MultiboxError

# The next slower preset takes 2.5 times as long. A constant QP avoids the lookahead that CRF
# requires, which takes nearly half of the encoding time.
_X264_OPTIONS = {"preset": "ultrafast", "qp": "26"}
# Fragmented while writing, so that it plays if the process is killed; a regular MP4 once closed.
_MP4_OPTIONS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "2000000"}
_LIVE_TIME_BASE = Fraction(1, 90000)
# FFmpeg's enum values for the output of OpenCV's RGB to YUV conversion: BT.601, range 16 to 235.
_BT601, _LIMITED_RANGE = 6, 1


class VideoWriter:
    """Encodes frames at the size of the first one, with the timestamps and audio of `source`."""

    def __init__(self, file: BinaryIO, source: Video, stride: int = 1) -> None:
        self._name = source.name
        self._recording = recording = source if isinstance(source, RecordedVideo) else None
        self._time_base = recording.time_base if recording else _LIVE_TIME_BASE
        self._frame_rate = (recording.frame_rate if recording else DEFAULT_FRAME_RATE) / stride
        self._container = av.open(file, "w", format="mp4", container_options=_MP4_OPTIONS)
        self._stream: av.VideoStream | None = None
        self._audio: AudioCopier | None = None
        self._last_pts = -1
        self._pending_packet: av.Packet | None = None  # its duration depends on the next packet

    def write(self, pixels: np.ndarray, time: float) -> None:
        """Encode (H, W, 3) RGB uint8 `pixels` with a presentation time of `time` seconds."""
        height, width = pixels.shape[:2]
        if width % 2 or height % 2:  # browsers play only 4:2:0, which requires even dimensions
            pixels = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        planes = cv2.cvtColor(pixels, cv2.COLOR_RGB2YUV_I420)  # four times as fast as FFmpeg's
        frame = av.VideoFrame.from_numpy_buffer(planes.view(np.uint8), "yuv420p")
        frame.colorspace, frame.color_range = _BT601, _LIMITED_RANGE
        frame.time_base = self._time_base
        frame.pts = self._last_pts = max(round(time / self._time_base), self._last_pts + 1)
        with self._wrap_ffmpeg_errors():
            self._stream = self._stream or self._add_streams(frame.width, frame.height)
            self._mux_packets(self._stream.encode(frame))

    def close(self, is_complete: bool = True) -> None:
        """Finalize the file. If `is_complete`, also copy any audio after the last frame."""
        try:
            with self._wrap_ffmpeg_errors(), self._container:
                if self._stream:
                    self._mux_packets(self._stream.encode(None))
                    end_time = self._recording.end_time if self._recording and is_complete else 0
                    frame_duration = max(1, round(1 / self._frame_rate / self._time_base))
                    end_pts = round(end_time / self._time_base) or self._last_pts + frame_duration
                    self._flush_pending_packet(end_pts)
                if self._audio and is_complete:
                    self._audio.write_until(inf)
        finally:
            if self._audio:
                self._audio.close()

    def _add_streams(self, width: int, height: int) -> av.VideoStream:
        stream = self._container.add_stream("libx264", self._frame_rate, _X264_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, "yuv420p"
        encoder.colorspace, encoder.color_range = _BT601, _LIMITED_RANGE
        encoder.time_base = stream.time_base = self._time_base
        encoder.thread_type = "FRAME"
        if self._recording:
            encoder.sample_aspect_ratio = self._recording.pixel_aspect_ratio
            self._audio = AudioCopier(self._recording, self._container)
        return stream

    def _mux_packets(self, packets: list[av.Packet]) -> None:
        for packet in packets:  # in presentation order: this preset has no B-frames
            assert packet.pts is not None
            self._flush_pending_packet(packet.pts)
            self._pending_packet = packet

    def _flush_pending_packet(self, end_pts: int) -> None:
        packet, self._pending_packet = self._pending_packet, None
        if packet is not None and packet.pts is not None:
            packet.duration = max(1, end_pts - packet.pts)
            if self._audio:
                self._audio.write_until(float(packet.pts * self._time_base))
            self._container.mux(packet)

    @contextmanager
    def _wrap_ffmpeg_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise MultiboxError(
                f"{self._name}: the annotated video cannot be encoded as H.264 ({error.strerror})."
            ) from error
