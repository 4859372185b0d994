"""Helpers that write and read video files, and a loopback streaming server."""

import re
import socket
import struct
from contextlib import suppress
from fractions import Fraction
from itertools import count
from pathlib import Path
from threading import Event, Thread
from time import monotonic

import av
import numpy as np

NTSC = Fraction(30000, 1001)
_LOSSLESS_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "qp": "0"}


def write_video(
    path, frames, rate=NTSC, *, codec="libx264", times=None, audio=None, options=None, setup=None
) -> Path:
    """Write a video. `audio` is (codec, seconds); `setup(stream)` runs before encoding."""
    with av.open(f"file:{path}", "w", container_options=options or {}) as container:
        stream = container.add_stream(codec, rate, _LOSSLESS_OPTIONS if codec == "libx264" else {})
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = "yuv444p" if encoder.width % 2 else "yuv420p"
        encoder.time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
        if setup:
            setup(stream)
        audio_stream = audio and container.add_stream(audio[0], 44100, layout="mono")
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = round(1000 * times[index]) if times else index
            frame.time_base = encoder.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio_stream:
            tone = np.sin(np.arange(int(44100 * audio[1]), dtype=np.float32) / 16) / 2
            frame = av.AudioFrame.from_ndarray(tone[None], "flt", "mono")
            frame.sample_rate, frame.pts = 44100, 0
            container.mux(audio_stream.encode(frame) + audio_stream.encode(None))
    return Path(path)


def read_video(path):
    """Return the times and pixels of all frames, decoded directly with PyAV."""
    with av.open(f"file:{path}") as container:
        frames = list(container.decode(video=0))
    return [frame.time for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]


def make_numbered_frame(number, size=(160, 96)):
    """Encode `number` in the top rows, as 16 black or white blocks that survive compression."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[:16, :128] = np.repeat((number >> np.arange(16) & 1) * 255, 8)[:, None]
    return pixels


def read_frame_number(pixels):
    return int((pixels[8, 4:128:8, 1] > 127) @ (1 << np.arange(16)))


class LiveServer:
    """A mock camera that streams H.264 in real time, as RTSP or as MPEG-TS over HTTP.

    `frame_at(n)` returns the frame to send `n / rate` seconds after the server was created.
    """

    def __init__(self, scheme, rate=100, frame_at=make_numbered_frame):
        self.scheme, self.rate, self.frame_at = scheme, rate, frame_at
        self.port, self.is_stalled, self.requests = 0, False, []
        self._start_time = monotonic()
        self.start()

    def get_url(self, credentials=""):
        return f"{self.scheme}://{credentials}127.0.0.1:{self.port}/live"

    def get_frame_age(self, number):
        """Return the seconds since frame `number` was scheduled."""
        return monotonic() - self._start_time - number / self.rate

    def start(self):
        self._stopped = Event()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._listener.settimeout(0.02)
        self.port = self._listener.getsockname()[1]
        self._accept_thread = Thread(target=self._accept_clients, daemon=True)
        self._accept_thread.start()

    def stop(self):
        self._stopped.set()
        self._accept_thread.join()

    def _accept_clients(self):
        with self._listener:
            while not self._stopped.is_set():
                with suppress(TimeoutError):
                    client = self._listener.accept()[0]
                    Thread(
                        target=self._serve_client, args=(client, self._stopped), daemon=True
                    ).start()

    def _serve_client(self, client, stopped):
        with suppress(OSError, av.FFmpegError), client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (self._serve_rtsp if self.scheme == "rtsp" else self._serve_http)(
                client, self._generate_frames(stopped)
            )

    def _generate_frames(self, stopped):
        for number in count(int(self.get_frame_age(0) * self.rate) + 1):
            if stopped.wait(max(0, -self.get_frame_age(number))):
                return
            if not self.is_stalled:
                frame = av.VideoFrame.from_ndarray(self.frame_at(number))
                frame.pts, frame.time_base = number, Fraction(1, self.rate)
                yield frame

    def _configure_encoder(self, encoder):
        encoder.height, encoder.width = self.frame_at(0).shape[:2]
        encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, self.rate)
        encoder.options = {"preset": "ultrafast", "tune": "zerolatency"}
        encoder.thread_count = 1
        return encoder

    def _serve_http(self, client, frames):
        self.requests.append(client.recv(4096))
        client.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: video/mp2t\r\n\r\n")
        file = client.makefile("wb", buffering=0)
        with file, av.open(file, "w", "mpegts", container_options={"flush_packets": "1"}) as out:
            stream = out.add_stream("libx264", self.rate)
            self._configure_encoder(stream.codec_context)
            for frame in frames:
                out.mux(stream.encode(frame))

    def _serve_rtsp(self, client, frames):
        sdp = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:0\r\n"
        replies = {
            "DESCRIBE": f"Content-Length: {len(sdp)}\r\n\r\n{sdp}",
            "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
        }
        method = None
        while method != "PLAY":
            if not (request := client.recv(4096).decode()):
                return
            method, sequence = request.split()[0], re.search(r"CSeq: \d+", request)[0]
            reply = replies.get(method, "\r\n")
            client.sendall(f"RTSP/1.0 200 OK\r\n{sequence}\r\n{reply}".encode())
        encoder, sequence_numbers = (
            self._configure_encoder(av.CodecContext.create("libx264", "w")),
            count(),
        )
        for packet in (packet for frame in frames for packet in encoder.encode(frame)):
            nal_units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
            for unit in nal_units:  # one per RTP packet; the marker bit ends a frame
                payload_type, timestamp = (
                    96 + 128 * (unit is nal_units[-1]),
                    packet.pts * 90000 // self.rate,
                )
                rtp = (
                    struct.pack(
                        ">BBHII", 128, payload_type, next(sequence_numbers) % 2**16, timestamp, 1
                    )
                    + unit
                )
                client.sendall(struct.pack(">cBH", b"$", 0, len(rtp)) + rtp)
