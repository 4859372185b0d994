"""Progress through a run that is limited by steps or by time, and scheduling of periodic tasks."""

import time
from collections import deque
from dataclasses import dataclass, field
from math import inf

# CPU time to export the graph, write the report, and start and exit the interpreter.
FINALIZATION_SECONDS = 2.5
FINALIZATION_SECONDS_PER_PARAMETER = 1e-7
_MAX_UNMEASURED_VALIDATION_FRACTION = 0.1  # of the time limit
_MAX_FINALIZATION_FRACTION = 0.5  # limits the effect of a stall, such as a suspended process
_FIRST_STEP_SECONDS = 5.0  # allowed even if start-up has used the whole time limit
_CONTENTION_WINDOW_SECONDS = 10
_CONTENTION_MARGIN = 1.5  # other processes also evict caches, which increases the CPU time
_INITIAL_TASK_SECONDS = 0.02  # an underestimate, so that a task soon runs once and is measured


class ContentionMeter:
    """Measures how much other processes slow down single-threaded work in this one."""

    def __init__(self) -> None:
        self._samples = deque([_sample_clocks()], maxlen=_CONTENTION_WINDOW_SECONDS)

    def measure_slowdown(self) -> float:
        """Return the recent ratio of wall time to CPU time, which is 1 on an idle machine."""
        if time.monotonic() >= self._samples[-1][0] + 1:
            self._samples.append(_sample_clocks())
        (first_wall, first_cpu), (wall, cpu) = self._samples[0], self._samples[-1]
        return max(1.0, (wall - first_wall) / (cpu - first_cpu)) if cpu > first_cpu else 1.0


def _sample_clocks() -> tuple[float, float]:
    # Not the thread's time, by which waiting for the loader's threads would count as contention.
    return time.monotonic(), time.process_time()


@dataclass
class Budget:
    """The length of a run: either `steps` or `seconds`."""

    start_time: float  # of the command, from `time.monotonic`
    steps: int | None
    seconds: float | None
    previous_seconds: float = 0.0  # spent before the run was resumed
    finalization_seconds: float = FINALIZATION_SECONDS  # on an idle machine
    _step_seconds: float = 0.0
    _validation_seconds: float = 0.0
    _progress: float = 0.0
    _last_update: float | None = None
    _contention: ContentionMeter = field(default_factory=ContentionMeter)

    @property
    def elapsed(self) -> float:
        return self.previous_seconds + time.monotonic() - self.start_time

    def resume(self, progress: float, elapsed: float) -> None:
        self._progress, self.previous_seconds = progress, elapsed

    def update_progress(self, step: int) -> float:
        """Return the progress, from 0 to 1. It is monotonic: reserving time changes its rate."""
        if self.seconds is not None:
            now, end = self.elapsed, self.seconds - self._get_reserved_seconds()
            if self._last_update is not None:
                last = self._last_update
                fraction = (now - last) / (end - last) if now < end else 1.0
                self._progress += (1 - self._progress) * fraction
            self._last_update = now
        return self.get_progress(step)

    def get_progress(self, step: int) -> float:
        """Return the progress at `step`, or in a timed run, at the last `update_progress` call."""
        return self._progress if self.steps is None else step / self.steps

    def discard_interval(self) -> None:
        """Exclude the time since the last `update_progress` call from the schedule."""
        self._last_update = self.elapsed

    def reserve_time(self, step_seconds: float, validation_seconds: float, estimated: bool) -> None:
        """Reserve time for one more step, the final validation and the report."""
        if estimated:  # capped, or one slow second on a busy machine could end the run
            limit = _MAX_UNMEASURED_VALIDATION_FRACTION * (self.seconds or inf)
            validation_seconds = min(validation_seconds, limit)
        self._step_seconds, self._validation_seconds = step_seconds, 1.25 * validation_seconds

    def get_loading_timeout(self, is_first_step: bool) -> float:
        """Return the seconds after which a batch would be too late to train on."""
        timeout = self._get_available_seconds() - self._validation_seconds
        return max(timeout, _FIRST_STEP_SECONDS) if is_first_step else timeout

    def has_step_expired(self, is_first_step: bool) -> bool:
        """Return whether the current step has reached the time reserved for the work after it."""
        if is_first_step and self.elapsed < (self._last_update or 0) + _FIRST_STEP_SECONDS:
            return False
        return self._get_available_seconds() < self._validation_seconds

    def has_validation_expired(self) -> bool:
        """Return whether the remaining time is needed to write the model and the report."""
        return self._get_available_seconds() < 0

    def estimate_seconds_left(self, step: int, step_seconds: float) -> float:
        if self.seconds is not None:
            return self.seconds - self.elapsed
        assert self.steps is not None
        return (self.steps - step) * step_seconds + self._get_reserved_seconds()

    def _get_available_seconds(self) -> float:
        return (self.seconds or inf) - self.elapsed - self._estimate_finalization_seconds()

    def _get_reserved_seconds(self) -> float:
        return self._step_seconds + self._validation_seconds + self._estimate_finalization_seconds()

    def _estimate_finalization_seconds(self) -> float:
        limit = max(self.finalization_seconds, _MAX_FINALIZATION_FRACTION * (self.seconds or inf))
        factor = 1 + _CONTENTION_MARGIN * (self._contention.measure_slowdown() - 1)
        return min(self.finalization_seconds * factor, limit)


class PeriodicTask:
    """A timer for a task between steps. Run the task inside `with task:` to measure its duration.

    The task is due every `interval` seconds, and at the end of an epoch if it then takes at most
    `max_time_fraction` of the time since it last ran.
    """

    def __init__(self, budget: Budget, interval: float = inf, max_time_fraction: float = 0) -> None:
        self._budget, self._interval, self._max_time_fraction = budget, interval, max_time_fraction
        self._last_time = budget.elapsed
        self.duration = _INITIAL_TASK_SECONDS

    def is_due(self, epoch_ended: bool = False) -> bool:
        seconds = self._budget.elapsed - self._last_time
        is_affordable = seconds * self._max_time_fraction >= self.duration
        return seconds >= self._interval or (epoch_ended and is_affordable)

    def restart(self) -> float:
        """Reset the timer, and return the seconds since the previous reset."""
        previous, self._last_time = self._last_time, self._budget.elapsed
        return self._last_time - previous

    def __enter__(self) -> None:
        self.restart()

    def __exit__(self, *_: object) -> None:
        self.duration = self.restart()
