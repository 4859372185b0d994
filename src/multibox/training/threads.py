"""Adapting PyTorch's thread pool to the CPU load of other processes.

OpenMP threads busy-wait at barriers, which is fastest while each thread has its own core. When
another process takes a core, they spin on the cores that the delayed thread needs, and throughput
collapses. `OMP_WAIT_POLICY=PASSIVE` avoids that too, but only if it is set before PyTorch is
imported, which `multibox.train` cannot ensure.
"""

import time
from collections.abc import Mapping
from math import floor
from threading import Event, Thread

import psutil
import torch

from multibox.training.callbacks import Callback, TrainState
from multibox.utils.system import get_cpu_count

_TOLERATED_LOAD = 0.6  # cores; a lower external load does not cost a thread
_MIN_SAMPLE_SECONDS = 0.3  # CPU times have a resolution of 10 ms, so shorter samples are noisy


class CpuLoadMeter:
    """Measures the load of other processes on the cores that this process may use."""

    def __init__(self) -> None:
        process, all_cores = psutil.Process(), range(psutil.cpu_count() or 1)
        self._cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else all_cores
        self.core_count = len(self._cores)
        # Low-priority processes yield to this one, unless it has a low priority too.
        self._modes = ("user", "system", "nice") if process.nice() > 0 else ("user", "system")
        self._last_sample, self._free_cores = self._sample_times(), float(self.core_count)

    def measure_free_cores(self) -> float:
        """Return the mean number of cores that other processes left idle since the last sample."""
        (now, busy), (last_time, last_busy) = self._sample_times(), self._last_sample
        if now - last_time >= _MIN_SAMPLE_SECONDS:
            self._free_cores = self.core_count - (busy - last_busy) / (now - last_time)
            self._last_sample = now, busy
        return self._free_cores

    def _sample_times(self) -> tuple[float, float]:
        """Return the wall time and the cumulative CPU time of other processes, in seconds."""
        times = psutil.cpu_times(percpu=True)
        usable = (times[core] for core in self._cores if core < len(times))
        busy = sum(getattr(core, mode, 0.0) for core in usable for mode in self._modes)
        return time.perf_counter(), busy - time.process_time()


class AdaptiveThreads(Callback):
    """Reduces the thread count while other processes are busy.

    The thread count affects floating-point summation order. A `deterministic` run therefore keeps
    its threads and disables their busy-waiting instead, which is somewhat slower.
    """

    def __init__(self, meter: CpuLoadMeter, deterministic: bool) -> None:
        self._meter, self._deterministic = meter, deterministic
        self._original_threads = torch.get_num_threads()
        self._max_threads = min(self._original_threads, get_cpu_count())  # PyTorch ignores quotas
        self._release_idle_teams: Event | None = None

    def on_start(self, state: TrainState) -> None:
        self._adapt_threads()

    def on_log(self, state: TrainState, values: Mapping[str, float]) -> None:
        self._adapt_threads()

    def on_end(self, state: TrainState) -> None:
        self._set_spinning(True)
        _set_thread_count(self._original_threads)

    def _adapt_threads(self) -> None:
        capacity = max(1, floor(self._meter.measure_free_cores() + _TOLERATED_LOAD))
        threads = self._max_threads if self._deterministic else min(self._max_threads, capacity)
        _set_thread_count(threads)
        self._set_spinning(threads <= capacity)

    def _set_spinning(self, enabled: bool) -> None:
        """Toggle busy-waiting, which libgomp limits while it has more threads than cores.

        Idle threads count too, and libgomp has no other control for this once it is loaded.
        """
        if enabled and self._release_idle_teams:
            self._release_idle_teams.set()
            self._release_idle_teams = None
        elif not enabled and not self._release_idle_teams:
            self._release_idle_teams = release = Event()
            # Each team adds `_max_threads - 1` OpenMP threads.
            for _ in range(self._meter.core_count // (self._max_threads - 1)):
                Thread(target=_hold_idle_team, args=(release,), daemon=True).start()


def _set_thread_count(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


def _hold_idle_team(release: Event) -> None:
    torch.ones(1 << 18).sum()  # a thread's first parallel operation creates its OpenMP team
    release.wait()
