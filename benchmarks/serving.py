"""Compare `multibox serve` under 16 clients with `predict` on the same cores. Linux only.

python benchmarks/serving.py IMAGES                     # the clients have a dedicated core
python benchmarks/serving.py IMAGES --client-cores 0    # the clients share the server's cores
python benchmarks/serving.py IMAGES --client-cores 0 --memory 10000
python benchmarks/serving.py IMAGES --overload          # idle, stalled and very large requests
"""

import json
import os
import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import cv2
import cyclopts
import numpy as np
from helpers.timing import print_timings, time_cases

import multibox
from multibox.inference.records import format_record
from multibox.inference.sources import find_images

CLIENT_COUNT = 16
IDLE_CONNECTION_COUNT, STALLED_UPLOAD_COUNT = 1100, 64
MAX_BODY_BYTES, MAX_IMAGE_SIDE = 32_000_000, 8366  # the server's default limits; 70 megapixels
MAX_16_BIT_SIDE = 6950  # limited by the memory budget


class RequestCase(NamedTuple):
    body: bytes | None  # None for a GET request
    expected_status: int
    expected_record: dict | None = None
    target: str = "/predict"


@contextmanager
def start_server(model):
    options = ["--port", "0", *(["--model", model] if model else [])]
    command = [sys.executable, "-m", "multibox", "serve", *options]
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard_limit))  # the usual default; inherited
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
            yield process.pid, int(process.stderr.readline().split("127.0.0.1:")[1].split()[0])
        finally:
            process.terminate()
            print(f"The server logged {len(process.stderr.read())} characters after start-up")


def send_requests(port, cases, cpus):
    """Send each case once from synchronous clients, and return the latencies in seconds."""

    def run_client(client_cases):
        os.sched_setaffinity(0, cpus)  # affects only this thread
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            return [time_request(connection, case) for case in client_cases]

    with ThreadPoolExecutor(CLIENT_COUNT) as clients:
        results = clients.map(
            run_client, [cases[start::CLIENT_COUNT] for start in range(CLIENT_COUNT)]
        )
        return [seconds for latencies in results for seconds in latencies]


def time_request(connection, case):
    start = perf_counter()
    connection.request("GET" if case.body is None else "POST", case.target, case.body)
    response = connection.getresponse()
    body, seconds = json.loads(response.read()), perf_counter() - start
    assert response.status == case.expected_status, body
    assert case.expected_record in (None, body), (body, case.expected_record)
    return seconds


def get_resident_megabytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def monitor_memory(pid, port, valid_cases, cpus, request_count):
    """Print the server's memory. One request in 5 is invalid, and one in 500 is too large."""
    invalid_cases = [
        RequestCase(b"junk" * 10_000, 400),
        RequestCase(valid_cases[0].body[:5000], 400),
        RequestCase(b"P6 9000 9000 255 ", 413),
        RequestCase(valid_cases[0].body, 422, target="/predict?score=2"),
    ]
    cases = list(islice(cycle(valid_cases), 1000))
    cases[::5] = invalid_cases * 50
    cases[::500] = [RequestCase(bytes(33_000_000), 413)] * 2
    for sent_count in range(1000, request_count + 1, 1000):
        send_requests(port, cases, cpus)
        print(f"{sent_count:6} requests {get_resident_megabytes(pid):7.1f} MB", flush=True)


def encode_maximal_png(side, channel_count, dtype=np.uint8):
    """Return a square PNG, padded to the server's limit on the size of a body."""
    pixels = np.full((side, side, channel_count), 200, dtype)
    return cv2.imencode(".png", pixels)[1].tobytes().ljust(MAX_BODY_BYTES)


def time_new_connection(port, case):
    """Return the latency of `case` in seconds, including the time to connect."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        return time_request(connection, case)


def measure_overload(pid, port, ordinary_case):
    """Time ordinary requests during idle connections, stalled uploads and maximal PNGs.

    The connections and uploads are renewed before the server's timeouts end them.
    """
    pngs = [encode_maximal_png(MAX_IMAGE_SIDE, channel_count) for channel_count in (3, 4)] * 8
    pngs[0] = encode_maximal_png(MAX_16_BIT_SIDE, 4, np.uint16)
    partial_headers = b"POST /predict HTTP/1.1\r\nHost: localhost\r\n"
    partial_upload = partial_headers + b"Content-Length: %d\r\n\r\n" % MAX_BODY_BYTES
    partial_upload += bytes(MAX_BODY_BYTES - 1)
    cases = {"/health": RequestCase(None, 200, target="/health"), "/predict": ordinary_case}
    latencies = {name: [] for name in cases}

    def open_connections(sockets, count, data):
        for _ in range(count):
            sockets.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)

    def hold_connections(until):
        with ExitStack() as sockets:
            open_connections(sockets, STALLED_UPLOAD_COUNT, partial_upload)
            for _ in range(2):
                with ExitStack() as idle_sockets:
                    open_connections(idle_sockets, IDLE_CONNECTION_COUNT, partial_headers)
                    wait(until, timeout=8)

    with ThreadPoolExecutor(len(pngs) + 1) as clients:
        large_requests = [
            clients.submit(time_new_connection, port, RequestCase(png, 200)) for png in pngs
        ]
        while not all(request.done() for request in large_requests):
            background_load = clients.submit(hold_connections, large_requests)
            while wait([background_load], timeout=0.1).not_done:
                for name, case in cases.items():
                    latencies[name].append(time_new_connection(port, case))
            background_load.result()
    slowest_seconds = max(request.result() for request in large_requests)
    print(f"{len(pngs)} maximal PNGs served, the last after {slowest_seconds:.0f} s")
    for name, seconds in latencies.items():
        median, maximum = 1e3 * np.percentile(seconds, [50, 100])
        print(f"{name}: {len(seconds)} served, median {median:.0f} ms, maximum {maximum:.0f} ms")
    status = Path(f"/proc/{pid}/status").read_text()
    print(f"Peak memory: {int(status.split('VmHWM:')[1].split()[0]) * 1024 / 1e6:.0f} MB")


def main(
    images: Path,
    *,
    model: str | None = None,
    count: int = 320,
    client_cores: int = 1,
    memory: int = 0,
    overload: bool = False,
):
    """Measure throughput, the server's memory over `--memory N` requests, or `--overload`."""
    all_cpus = sorted(os.sched_getaffinity(0))
    client_cpus, server_cpus = all_cpus[:client_cores] or all_cpus, all_cpus[client_cores:]
    os.sched_setaffinity(0, server_cpus)
    paths, detector = find_images(images)[:count], multibox.load(model)
    records = [
        json.loads(format_record("upload", detections)) for detections in detector.predict(paths)
    ]
    cases = [
        RequestCase(path.read_bytes(), 200, record)
        for path, record in zip(paths, records, strict=True)
    ]
    with start_server(model) as (pid, port):
        if overload:
            os.sched_setaffinity(0, client_cpus)
            measure_overload(pid, port, cases[0])
            return
        if memory:
            monitor_memory(pid, port, cases, client_cpus, memory)
            return
        latencies = []

        def predict_locally():
            return [format_record("", detections) for detections in detector.stream(paths)]

        def predict_on_server():
            latencies.extend(send_requests(port, cases, client_cpus))

        durations = time_cases({"predict": predict_locally, "serve": predict_on_server}, rounds=3)
    title = f"On {len(server_cpus)} of {len(all_cpus)} cores, all responses verified"
    print_timings(title, durations, len(paths))
    p50, p99 = 1e3 * np.percentile(latencies[len(paths) :], [50, 99])
    print(f"With {CLIENT_COUNT} clients: median {p50:.0f} ms, p99 {p99:.0f} ms")


if __name__ == "__main__":
    cyclopts.run(main)
