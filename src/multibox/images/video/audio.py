"""Copying the audio track of a recorded video into its annotated output."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
from av.container import OutputContainer

from multibox.images.video.containers import open_container
from multibox.images.video.reader import RecordedVideo

logger = logging.getLogger(__name__)

_PREROLL_SECONDS = 0.1  # audio before the first frame, which primes the decoder


class AudioCopier:
    """Reopens `video` to read only its audio, and interleaves it into `output`."""

    def __init__(self, video: RecordedVideo, output: OutputContainer) -> None:
        self._video, self._output = video, output
        self._packets: Iterator[av.Packet] = iter(())
        self._time = -_PREROLL_SECONDS  # of the last packet written
        self._input = None
        if isinstance(video.location, Path) and not video.location.is_file():
            return  # a pipe can be read only once
        self._input = open_container(video.location)
        source = next((s for s in self._input.streams.audio if s.codec_context), None)
        for stream in self._input.streams:
            if stream is not source:
                stream.discard = av.stream.Discard.all
        if source is None:
            return
        # All browsers play AAC. Remuxing it into MP4 requires extradata, which MPEG-TS lacks.
        if source.codec_context.name == "aac" and source.codec_context.extradata:
            self._stream = output.add_stream_from_template(source)
            self._packets = self._input.demux(source)
        else:
            self._stream = output.add_stream("aac", 48000, layout="stereo")
            self._packets = self._transcode_to_aac(self._input.demux(source))

    def write_until(self, seconds: float) -> None:
        """Mux audio packets up to `seconds` after the first video frame."""
        while self._time < seconds and (packet := self._read_packet()) is not None:
            if packet.pts is None or not packet.size:
                continue
            packet.pts = packet.dts = packet.pts - round(self._video.start_time / packet.time_base)
            time = float(packet.pts * packet.time_base)
            if time > self._time:  # MP4 requires increasing timestamps
                self._time, packet.stream = time, self._stream
                self._output.mux(packet)

    def close(self) -> None:
        if self._input:
            self._input.close()

    def _read_packet(self) -> av.Packet | None:
        try:
            return next(self._packets, None)
        except av.FFmpegError, ValueError:
            seconds = max(self._time, 0)
            logger.warning("%s: the audio is unreadable after %.1f s.", self._video.name, seconds)
            return None

    def _transcode_to_aac(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        for packet in packets:
            with suppress(av.InvalidDataError):  # skip a damaged packet
                for frame in packet.decode():
                    yield from self._stream.encode(frame)
        yield from self._stream.encode(None)
