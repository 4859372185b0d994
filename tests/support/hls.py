"""A live HLS server on loopback."""

from collections.abc import Callable
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from math import ceil
from threading import Thread

import av
from support.video import make_numbered_frame


class HlsServer(ThreadingHTTPServer):
    """Serves numbered frames. The playlist lists the last six published segments.

    `get_published_count` is called for each playlist request. At `segment_count`, the stream ends.
    """

    def __init__(
        self, get_published_count: Callable[[], int], segment_count, segment_frames=10, rate=100
    ):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.get_published_count, self.segment_seconds = get_published_count, segment_frames / rate
        self.segments = [
            _encode_segment(range(index * segment_frames, (index + 1) * segment_frames), rate)
            for index in range(segment_count)
        ]
        self.url = f"http://127.0.0.1:{self.server_port}/live.m3u8"
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def format_playlist(self):
        end = min(self.get_published_count(), len(self.segments))
        start = max(0, end - 6)
        lines = ["#EXTM3U", f"#EXT-X-TARGETDURATION:{ceil(self.segment_seconds)}"]
        lines.append(f"#EXT-X-MEDIA-SEQUENCE:{start}")
        lines += [f"#EXTINF:{self.segment_seconds},\n{index}.ts" for index in range(start, end)]
        lines += ["#EXT-X-ENDLIST"] * (end == len(self.segments))
        return "\n".join([*lines, ""]).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        stem = self.path[1:].partition(".")[0]
        body = self.server.segments[int(stem)] if stem.isdigit() else self.server.format_playlist()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _encode_segment(numbers, rate):
    file = BytesIO()
    with av.open(file, "w", "mpegts") as container:
        stream = container.add_stream("libx264", rate, {"preset": "ultrafast"})
        encoder = stream.codec_context
        encoder.height, encoder.width = make_numbered_frame(0).shape[:2]
        for number in numbers:
            frame = av.VideoFrame.from_ndarray(make_numbered_frame(number))
            frame.pts, frame.time_base = number, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
