import threading
from types import SimpleNamespace

import pytest
import torch

from multibox.training import threads
from multibox.training.threads import AdaptiveThreads, CpuLoadMeter


class FakeLoadMeter:
    core_count, free_cores = 4, 4.0

    def measure_free_cores(self):
        return self.free_cores


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setattr(threads, "get_cpu_count", lambda: 4)
    original_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(original_count)


@pytest.mark.parametrize(("deterministic", "expected"), [(False, [4, 3, 1, 4, 1]), (True, [4] * 5)])
def test_thread_count_follows_free_cores_unless_deterministic(
    four_threads, deterministic, expected
):
    callback, counts = AdaptiveThreads(meter := FakeLoadMeter(), deterministic), []
    existing_threads = set(threading.enumerate())
    for meter.free_cores in (3.7, 3.1, 0.2, 4.0, 1.0):
        callback.on_log(None, {})
        counts.append(torch.get_num_threads())
    idle_threads = set(threading.enumerate()) - existing_threads
    callback.on_end(None)
    assert (counts, bool(idle_threads), torch.get_num_threads()) == (expected, deterministic, 4)
    for thread in idle_threads:
        thread.join(5)
        assert not thread.is_alive()


def test_thread_count_respects_the_cpu_quota(four_threads, monkeypatch):
    monkeypatch.setattr(threads, "get_cpu_count", lambda: 2)
    AdaptiveThreads(FakeLoadMeter(), deterministic=True).on_start(None)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(("niceness", "expected"), [(0, 1.5), (10, 1.25)])
def test_meter_counts_only_competing_load_on_usable_cores(monkeypatch, niceness, expected):
    now = 0.0

    def get_cpu_times(percpu):
        # This process uses all of core 0, others share core 1, and core 2 is outside the affinity.
        loads = [(1, 0, 0), (0.4, 0.1, 0.25), (1, 0, 0)]
        return [SimpleNamespace(user=u * now, system=s * now, nice=n * now) for u, s, n in loads]

    process = SimpleNamespace(cpu_affinity=lambda: [0, 1], nice=lambda: niceness)
    psutil = SimpleNamespace(Process=lambda: process, cpu_count=lambda: 3, cpu_times=get_cpu_times)
    clock = SimpleNamespace(perf_counter=lambda: now, process_time=lambda: now)
    monkeypatch.setattr(threads, "psutil", psutil)
    monkeypatch.setattr(threads, "time", clock)
    meter = CpuLoadMeter()
    now = 0.1  # too short an interval to measure
    assert meter.measure_free_cores() == 2
    now = 2.0
    assert meter.measure_free_cores() == pytest.approx(expected)
