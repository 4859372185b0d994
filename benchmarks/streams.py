"""Measure `predict` on several live sources, and on HLS. All servers run on loopback.

    PYTHONPATH=tests python benchmarks/streams.py throughput VIDEO [--rate 480] [--seconds 10]
    PYTHONPATH=tests python benchmarks/streams.py memory VIDEO [--rate 20] [--seconds 600]
    PYTHONPATH=tests python benchmarks/streams.py hls [--seconds 30] [--delay 0]

`--rate` is the total over all streams, so that one stream and four have the same decoding cost.
For `throughput`, it must exceed the model's speed.
"""

from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count, islice, pairwise
from multiprocessing import Pipe, Process
from pathlib import Path
from time import monotonic, sleep
from types import SimpleNamespace

import av
import cyclopts
import psutil
from support.hls import HlsServer
from support.video import LiveServer, read_frame_number

import multibox

WARMUP_SECONDS = 2

app = cyclopts.App(help=__doc__)


class ReplayServer(LiveServer):
    """Loops over encoded frames, so that encoding does not compete with the model for cores."""

    def __init__(self, packets, rate):
        self.packets = packets
        super().__init__("rtsp", rate)

    def _generate_frames(self, stopped):
        for index, number in enumerate(count(int(self.get_frame_age(0) * self.rate) + 1)):
            if stopped.wait(max(0, -self.get_frame_age(number))):
                return
            packet = av.Packet(self.packets[index % len(self.packets)])
            packet.pts = number
            yield packet

    def _configure_encoder(self, _encoder):
        return SimpleNamespace(encode=lambda packet: [packet])


def run_servers(pipe, video: Path, stream_count: int, rate: int):
    encoder, packets = av.CodecContext.create("libx264", "w"), []
    encoder.options = {"preset": "ultrafast", "tune": "zerolatency"}
    with av.open(video) as container:
        stream = container.streams.video[0]
        encoder.width, encoder.height, encoder.pix_fmt = stream.width, stream.height, "yuv420p"
        encoder.time_base, encoder.framerate = stream.time_base, 25
        for frame in islice(container.decode(stream), 400):
            packets += map(bytes, encoder.encode(frame))
    pipe.send([ReplayServer(packets, rate // stream_count).get_url() for _ in range(stream_count)])
    pipe.recv()


@contextmanager
def serve_streams(video: Path, stream_count: int, rate: int):
    parent_pipe, child_pipe = Pipe()
    process = Process(target=run_servers, args=(child_pipe, video, stream_count, rate), daemon=True)
    process.start()
    try:
        yield parent_pipe.recv()
    finally:
        process.kill()


def measure_rates(urls, seconds, model, on_second=lambda _: None):
    """Return the frames per second that each stream gets, with tracking and a line."""
    frame_counts, start_time, next_second = Counter(dict.fromkeys(urls, 0)), None, 0

    def count_frame(result):
        nonlocal start_time, next_second
        start_time = start_time or monotonic() + WARMUP_SECONDS
        elapsed = monotonic() - start_time
        frame_counts[result.image] += elapsed > 0
        if elapsed >= next_second:
            on_second(next_second)
            next_second += 1
        if elapsed > seconds:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        multibox.predict(urls, model=model, line="0,216,768,216", on_result=count_frame)
    return [round(frame_count / seconds, 1) for frame_count in frame_counts.values()]


@app.command(name="throughput")
def compare_throughput(
    video: Path, *, rate: int = 480, seconds: float = 10, rounds: int = 2, model: str | None = None
):
    """Compare the total frames per second of four streams with that of one."""
    with serve_streams(video, 1, rate) as one_url, serve_streams(video, 4, rate) as four_urls:
        for _ in range(rounds):
            [single], rates = (measure_rates(urls, seconds, model) for urls in (one_url, four_urls))
            print(
                f"One: {single} frames/s. Four: {rates}, {sum(rates) / single:.0%} in total; "
                f"the slowest has {min(rates) / max(rates):.0%} of the fastest"
            )


@app.command(name="memory")
def measure_memory(video: Path, *, rate: int = 20, seconds: float = 600, model: str | None = None):
    """Print the resident memory every minute while four streams run."""

    def print_memory(second):
        if second % 60 == 0:
            print(f"{second} s: {psutil.Process().memory_info().rss / 1e6:.0f} MB", flush=True)

    with serve_streams(video, 4, rate) as urls:
        print(f"Frames/s: {measure_rates(urls, seconds, model, print_memory)}")


@app.command(name="hls")
def count_hls_frames(*, seconds: int = 30, delay: float = 0, model: str | None = None):
    """Count the frames of a 25 frames/s stream with 2 s segments. `delay` slows each frame."""
    detector = multibox.load(model)
    segment_count = seconds // 2
    with HlsServer(lambda: 1 + int(monotonic() - start) // 2, segment_count, 50, 25) as server:
        start, numbers = monotonic(), []
        for frame in detector.video(server.url, track=True):
            numbers.append(read_frame_number(frame.pixels))
            sleep(delay)
    print(f"{len(set(numbers))} distinct frames of {50 * segment_count}; {len(numbers)} in all")
    print(f"Largest step: {max(b - a for a, b in pairwise(numbers))}; {monotonic() - start:.1f} s")


if __name__ == "__main__":
    app()
