"""Compare `predict`'s throughput on a directory and a video with the attainable upper bound.

    python benchmarks/throughput.py IMAGES VIDEO [--model M]

The bound adds the CPU time of OpenCV's decoding and resizing, divided by the core count, to the
time of the network alone on all cores. Every case runs once per round, and the median of the
per-round ratios is reported.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import cv2
import cyclopts
from helpers.baselines import list_images
from helpers.timing import get_peak_memory_gb, measure_seconds

import multibox
from multibox.images.inputs import generate_test_image
from multibox.utils.system import get_cpu_count


def time_decoding(frames, size) -> float:
    """Return the CPU seconds per image and core to decode `frames` and resize them to `size`."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)  # idle OpenCV threads spin-wait, which would count as CPU time
    start = process_time()
    count = sum(cv2.resize(frame, size) is not None for frame in frames)
    cv2.setNumThreads(thread_count)
    return (process_time() - start) / get_cpu_count() / count


def time_network(engine, count: int = 200) -> float:
    """Return the seconds per image of the network alone, with all engine workers busy."""
    pixels = generate_test_image(engine.card.size)[None]

    def run_worker(worker):
        for _ in range(worker, count, engine.workers):
            engine.run(pixels)

    with ThreadPoolExecutor(engine.workers) as pool:
        return measure_seconds(lambda: list(pool.map(run_worker, range(engine.workers)))) / count


def time_prediction(source, **options) -> float:
    """Return the steady-state seconds per image, including the time to close output files."""
    times = []
    multibox.predict(
        source, device="cpu", on_result=lambda _: times.append(perf_counter()), **options
    )
    warmup_count = len(times) // 10
    return (perf_counter() - times[warmup_count]) / (len(times) - 1 - warmup_count)


def read_frames(video: Path):
    capture = cv2.VideoCapture(str(video))
    while (frame := capture.read()[1]) is not None:
        yield frame


def main(
    images: Path, video: Path, *, model: Path | None = None, count: int = 400, rounds: int = 5
):
    engine = multibox.load(model, device="cpu").engine.optimize_for_throughput()
    time_network(engine, engine.workers)
    paths = list_images(images, count)
    inputs = {
        "Directory": (paths, lambda: (cv2.imread(str(path)) for path in paths)),
        "Video": (video, lambda: read_frames(video)),
    }
    for title, (source, frames) in inputs.items():
        timings = []
        for _ in range(rounds):
            with TemporaryDirectory() as out:
                cases = {"--json": {}, "--json --out": {"out": out}}
                if source == video:
                    cases["--json --track --csv"] = {"track": True, "csv": f"{out}/table.csv"}
                bound = time_decoding(frames(), engine.card.size) + time_network(engine)
                times = {
                    name: time_prediction(source, model=model, json=os.devnull, **options)
                    for name, options in cases.items()
                }
            timings.append({"upper bound": bound, **times})
        print(f"\n{title:24} images/s  of the bound  of --json")
        for name in timings[0]:
            rate = median(1 / timing[name] for timing in timings)
            ratios = [
                median(timing[baseline] / timing[name] for timing in timings)
                for baseline in ("upper bound", "--json")
            ]
            print(f"  {name:22} {rate:10.1f} {ratios[0]:13.1%} {ratios[1]:10.1%}")
    print(f"\nPeak memory: {get_peak_memory_gb():.2f} GB")


if __name__ == "__main__":
    cyclopts.run(main)
