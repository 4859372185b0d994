"""Admission control, and the threads that process uploads within a memory budget."""

import asyncio
import ctypes
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from threading import Event

import numpy as np
from PIL.Image import DecompressionBombError
from starlette.exceptions import HTTPException

from multibox.images.decode import MAX_PIXELS
from multibox.inference.detector import Detector
from multibox.serving.jobs import Job
from multibox.serving.uploads import RequestLimits, make_busy_error
from multibox.utils.errors import MultiboxError

# Small and large jobs have separate queues, so that neither kind can starve the other.
SMALL_JOB_BYTES = 200_000_000  # covers a 20-megapixel JPEG
LARGE_JOB_BUDGET_BYTES = 1_000_000_000
_BUDGET_BYTES_PER_PIXEL = 14  # raises the budget for a `max_megapixels` above the default
_BUDGET_BYTES_PER_THREAD = 50_000_000  # keeps every thread busy with 1080p JPEGs
_CAMERA_SIZES = (640, 480), (640, 360)
_HEADER_COPY_COUNT = 3  # some decoders copy the whole file to read its header


class BudgetedExecutor:
    """A first-in, first-out thread pool whose running tasks share `budget_bytes` of memory."""

    def __init__(self, thread_count: int, budget_bytes: float) -> None:
        self.budget_bytes = self._free_bytes = budget_bytes
        self._threads = ThreadPoolExecutor(thread_count, "multibox-serve")
        self._queue = asyncio.Lock()  # held by the next task to start; waiters are served in order
        self._memory_released = asyncio.Event()

    async def run[T](self, task: Callable[[Event], T], byte_count: float) -> T:
        """Run `task` once `byte_count` is free. Cancellation sets the event passed to `task`."""
        byte_count = min(byte_count, self.budget_bytes)
        async with self._queue:
            while byte_count > self._free_bytes:
                self._memory_released.clear()
                await self._memory_released.wait()
            self._free_bytes -= byte_count
        cancelled = Event()
        future = self._threads.submit(task, cancelled)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            cancelled.set()
            if not future.cancel():  # a running thread holds its memory until it returns
                await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
            raise
        finally:
            self._free_bytes += byte_count
            self._memory_released.set()

    def close(self) -> None:
        self._threads.shutdown()


class WorkerPool:
    """Runs jobs off the event loop. Not thread-safe: use it from a single event loop."""

    def __init__(self, detector: Detector, limits: RequestLimits) -> None:
        self._limits, self.request_count = limits, 0
        # A single request uses all CPUs. Concurrent requests use one CPU each.
        self._latency_detector = detector
        self._throughput_detector = Detector(detector.engine.optimize_for_throughput())
        thread_count = self._throughput_detector.engine.workers
        max_pixels = min(limits.max_megapixels * 1e6, MAX_PIXELS)
        small_budget = max(SMALL_JOB_BYTES, _BUDGET_BYTES_PER_THREAD * thread_count)
        large_budget = max(LARGE_JOB_BUDGET_BYTES, _BUDGET_BYTES_PER_PIXEL * max_pixels)
        self._small_jobs = BudgetedExecutor(thread_count, small_budget)
        self._large_jobs = BudgetedExecutor(thread_count, large_budget)
        card = detector.card
        # An engine compiles a graph for each input shape on first use.
        camera_sizes = _CAMERA_SIZES if card.resize_mode == "dynamic" else ()
        for width, height in (card.size, *camera_sizes):
            warmup_image = np.zeros((height, width, 3), np.uint8)
            self._latency_detector.predict(warmup_image)
            self._throughput_detector.predict(warmup_image)

    def check_capacity(self) -> None:
        """Raise 503 if `max_requests` jobs are queued or running."""
        if self.request_count >= self._limits.max_requests:
            raise make_busy_error()

    async def run(self, job: Job) -> bytes:
        """Return the response body of `job`. If cancelled, skip the steps that have not started."""
        self.check_capacity()
        self.request_count += 1
        try:
            file_bytes = job.upload.byte_count
            decode_bytes = await self._submit(
                lambda _: self._check_image(job), _HEADER_COPY_COUNT * file_bytes
            )
            is_alone = self.request_count == 1
            detector = self._latency_detector if is_alone else self._throughput_detector
            return await self._submit(partial(job.run, detector), file_bytes + decode_bytes)
        finally:
            self.request_count -= 1

    def close(self) -> None:
        self._small_jobs.close()
        self._large_jobs.close()

    async def _submit[T](self, task: Callable[[Event], T], byte_count: int) -> T:
        run_task = partial(_capture_http_error, task)
        if byte_count <= SMALL_JOB_BYTES:
            result = await self._small_jobs.run(run_task, byte_count)
        else:
            result = await self._large_jobs.run(partial(_run_and_trim_heap, run_task), byte_count)
        if isinstance(result, HTTPException):
            raise result
        return result

    def _check_image(self, job: Job) -> int:
        """Return the memory that `job` needs in bytes, or raise 413 if it is over the limits."""
        (width, height), byte_count = job.estimate_cost(self._latency_detector.card)
        budget_bytes = self._large_jobs.budget_bytes
        if width * height > self._limits.max_megapixels * 1e6:
            message = (
                f"The image is {width} x {height}, which is over this server's limit of "
                f"{self._limits.max_megapixels:g} megapixels."
            )
        elif byte_count > budget_bytes:
            message = (
                f"Decoding the image needs {byte_count / 1e6:.0f} MB, which is over this server's "
                f"limit of {budget_bytes / 1e6:.0f} MB. The limit grows with --max-megapixels."
            )
        else:
            return byte_count
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def _run_and_trim_heap[T](task: Callable[[Event], T], cancelled: Event) -> T:
    """Run `task`, then release freed memory, which glibc would keep in each thread's arena."""
    result = task(cancelled)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return result


def _capture_http_error[T](task: Callable[[Event], T], cancelled: Event) -> T | HTTPException:
    """Return an error in the input without its traceback, which references the decoded image."""
    try:
        return task(cancelled)
    except HTTPException as error:
        return HTTPException(error.status_code, error.detail)
    except MultiboxError as error:
        is_too_large = isinstance(error.__cause__, DecompressionBombError)
        status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE if is_too_large else HTTPStatus.BAD_REQUEST
        return HTTPException(status, str(error))
