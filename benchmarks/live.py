"""Measure `predict`'s latency on a live stream that is faster than the model.

    PYTHONPATH=tests python benchmarks/live.py [--scheme rtsp|http] [--rate 200] [--seconds 60]

The test suite's video server runs on loopback in a separate process. Each frame encodes its index.
Latency is the time from a frame's scheduled send time until its detections are available. Halfway
through, the server stops for two seconds.
"""

from multiprocessing import Pipe, Process
from time import monotonic, sleep

import cyclopts
import numpy as np
from helpers.timing import get_peak_memory_gb
from support.video import LiveServer, make_numbered_frame, read_frame_number

import multibox

OUTAGE_SECONDS = 2


def run_server(pipe, scheme: str, rate: int, seconds: float):
    server = LiveServer(scheme, rate, lambda index: make_numbered_frame(index, (640, 360)))
    pipe.send((server.get_url(), monotonic() - server.get_frame_age(0)))
    sleep(seconds / 2)
    server.stop()
    sleep(OUTAGE_SECONDS)
    server.start()
    sleep(seconds)


def main(*, scheme: str = "rtsp", rate: int = 200, seconds: float = 60, model: str | None = None):
    parent_pipe, child_pipe = Pipe()
    Process(target=run_server, args=(child_pipe, scheme, rate, seconds), daemon=True).start()
    detector = multibox.load(model)
    url, stream_start = parent_pipe.recv()
    measurements = []
    for frame in detector.video(url, track=True):
        latency = monotonic() - stream_start - read_frame_number(frame.pixels) / rate
        measurements.append((frame.time, latency, get_peak_memory_gb()))
        if frame.time > seconds:
            break
    times, latencies, memory = np.array(measurements).T
    print(f"{len(measurements) / seconds:.0f} frames/s processed of {rate} sent, for {seconds:g} s")
    p50, p99, maximum = 1e3 * np.percentile(latencies, [50, 99, 100])
    print(f"Latency: median {p50:.0f} ms, p99 {p99:.0f} ms, maximum {maximum:.0f} ms")
    print(f"Longest gap: {np.diff(times).max():.1f} s, with an outage of {OUTAGE_SECONDS} s")
    print(
        f"Peak memory: {memory[len(measurements) // 10]:.3f} GB at 10%, {memory[-1]:.3f} GB at 100%"
    )


if __name__ == "__main__":
    cyclopts.run(main)
