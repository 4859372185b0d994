"""Process-level utilities: CPU count, environment variables, the allocator and timing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from math import ceil, inf
from pathlib import Path
from time import perf_counter

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def get_cpu_count() -> int:
    """Return the CPU count available to this process, capped by the cgroup quota."""
    return ceil(min(os.process_cpu_count() or 1, _read_cpu_quota(_CGROUP_ROOT)))


@cache
def _read_cpu_quota(cgroup_root: Path) -> float:
    """Return the quota in CPUs, as set by `docker run --cpus` or Kubernetes, or inf if unset."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with suppress(OSError, ValueError):  # unlimited is "max" in v2, and -1 in v1
            text = " ".join((cgroup_root / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return quota / period
    return inf


@contextmanager
def override_environ(**variables: str) -> Iterator[None]:
    """Set environment `variables` for the block, then undo every change to `os.environ`."""
    saved = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - saved.keys():
            del os.environ[name]
        os.environ.update(saved.items() - os.environ.items())


def configure_allocator() -> None:
    """Make glibc reuse freed memory, in huge pages. Call this before importing PyTorch.

    By default glibc returns each large block to the kernel, so every training step incurs a page
    fault per 4 KiB of activations.
    """
    import ctypes
    import platform

    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def measure_median_seconds(function: Callable[[], object], min_seconds: float = 0.5) -> float:
    """Return the median duration of `function` over at least 3 calls and `min_seconds`."""
    from statistics import median

    function()  # warm-up
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < min_seconds:
        start = perf_counter()
        function()
        durations.append(perf_counter() - start)
    return median(durations)
