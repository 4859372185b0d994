"""Timing for noisy machines: the cases are interleaved, and their medians are compared."""

import resource
import sys
from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

from multibox.inference.engines.shape_policy import MIN_STATIC_FRACTION, MIN_STATIC_RUNS

# After this many images, the engine has compiled every common input shape.
WARMUP_IMAGE_COUNT = round(MIN_STATIC_RUNS / MIN_STATIC_FRACTION)


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock duration of one call to `function`."""
    start = perf_counter()
    function()
    return perf_counter() - start


def time_cases(cases: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Return each case's median duration in seconds over `rounds`, after one warm-up call."""
    for function in cases.values():
        function()
    timings = [
        {name: measure_seconds(function) for name, function in cases.items()} for _ in range(rounds)
    ]
    return {name: median(timing[name] for timing in timings) for name in cases}


def print_timings(
    title: str, durations: Mapping[str, float], item_count: int = 1, unit: str = "images"
) -> None:
    """Print each case's time per item, throughput, and speedup over the first case."""
    print(f"\n{title}")
    baseline, width = next(iter(durations.values())), max(map(len, durations))
    for name, duration in durations.items():
        print(
            f"  {name:{width}} {1e3 * duration / item_count:9.2f} ms "
            f"{item_count / duration:9.1f} {unit}/s {baseline / duration:7.2f}x"
        )


def get_peak_memory_gb() -> float:
    """Return the peak resident set size of this process."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e9 if sys.platform == "darwin" else 1e6)  # bytes on macOS, otherwise kB
