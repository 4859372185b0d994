"""Measure training throughput with and without a competing CPU-bound process.

    python benchmarks/contention.py DATA [--seconds 8]

During one run, a busy loop is alternately stopped and started for `--seconds` at a time.
"""

import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory

import cyclopts

import multibox
from multibox.utils.system import configure_allocator

INTERVAL_COUNT = 4
SETTLING_SECONDS = 2  # measurements at the start of each interval are discarded


class ContentionCallback(multibox.Callback):
    """Run a busy process during odd-numbered intervals, and record the training speed."""

    def __init__(self, interval_seconds):
        self.interval_seconds = interval_seconds
        self.busy_process = None
        self.speeds = ([], [])  # images/s without and with the busy process

    def on_start(self, state):
        self.start_seconds = state.seconds

    def on_log(self, state, values):
        interval, offset = divmod(state.seconds - self.start_seconds, self.interval_seconds)
        if "speed" in values and offset > SETTLING_SECONDS:
            self.speeds[self.busy_process is not None].append(values["speed"])
        if interval % 2 and not self.busy_process:
            self.busy_process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        elif not interval % 2:
            self.on_end(state)
        if interval >= INTERVAL_COUNT:
            state.stop()

    def on_end(self, state):
        if self.busy_process:
            self.busy_process.kill()
        self.busy_process = None


def main(data: str, seconds: float = 8):
    configure_allocator()
    for schedule in ({"minutes": 30}, {"epochs": 100}):
        callback = ContentionCallback(seconds)
        with TemporaryDirectory() as out:
            multibox.train(data, out=out, callbacks=[callback], **schedule)
        idle_speed, contended_speed = map(median, callback.speeds)
        print(
            f"{schedule}: {idle_speed:.1f} images/s without contention, "
            f"{contended_speed:.1f} with ({contended_speed / idle_speed:.0%})"
        )


if __name__ == "__main__":
    cyclopts.run(main)
