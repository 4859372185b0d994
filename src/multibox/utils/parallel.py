"""Worker pools that preserve input order and use bounded memory.

If the input iterable raises, each iterator here first yields the results for the items that it
has already read. A truncated video therefore keeps the detections for its readable frames.
"""

import itertools
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from io import FileIO
from math import ceil
from queue import SimpleQueue
from threading import Event, Lock, Semaphore, Thread

from multibox.utils.system import get_cpu_count

_PREFETCH_FILE_COUNT, _PREFETCH_BYTES = 256, 128 << 10
_MAX_PROCESS_COUNT = 16
_WORKER_PROGRAM = """
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)  # only the parent reports Ctrl-C
sys.path[:] = pickle.load(sys.stdin.buffer)
function, items = pickle.load(sys.stdin.buffer)
pickle.dump(list(map(function, items)), sys.stdout.buffer)
"""


@contextmanager
def _defer_input_error[T](items: Iterable[T]) -> Iterator[Iterator[T]]:
    """Yield an iterator that stops if `items` raises. The error is raised after the block."""
    errors = []

    def iter_items() -> Iterator[T]:
        try:
            for item in items:  # noqa: UP028 (`yield from` would close the caller's generator)
                yield item
        except Exception as error:
            errors.append(error)

    yield iter_items()
    if errors:
        raise errors.pop()


def batched[T](items: Iterable[T], batch_size: int) -> Iterator[list[T]]:
    """Like `itertools.batched`, but yield lists, including a partial one before an input error."""
    with _defer_input_error(items) as inputs:
        yield from map(list, itertools.batched(inputs, batch_size, strict=False))


def split_guided[T](items: Sequence[T], max_size: int, workers: int) -> Iterator[list[T]]:
    """Yield batches that shrink toward the end, so that `workers` threads finish together.

    This is OpenMP's guided schedule: no batch exceeds one worker's share of the remaining items.
    """
    iterator, remaining_count = iter(items), len(items)
    while remaining_count:
        size = min(max_size, ceil(remaining_count / workers))
        yield list(itertools.islice(iterator, size))
        remaining_count -= size


def map_ordered[T, R](function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R]:
    """Apply `function` on `workers` threads, prefetching two items per thread."""
    with _defer_input_error(items) as inputs, ThreadPoolExecutor(workers) as pool:
        yield from pool.map(function, inputs, buffersize=2 * workers)


def map_chunked[T, R](function: Callable[[T], R], items: Iterable[T], size: int = 16) -> list[R]:
    """Apply `function` on all CPUs, in chunks of `size` items that amortize the cost per task."""
    tasks = map_ordered(lambda task: [*map(function, task)], batched(items, size), get_cpu_count())
    return [result for results in tasks for result in results]


def map_in_processes[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply the importable `function` in one new interpreter per CPU, for work that holds the GIL.

    Unlike `multiprocessing`, this neither forks nor imports the caller's script again.
    """
    import subprocess

    def run_worker(shard: Sequence[T]) -> list[R]:
        request = pickle.dumps(sys.path) + pickle.dumps((function, shard))
        command = [sys.executable, "-P", "-c", _WORKER_PROGRAM]
        process = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True)
        return list(pickle.loads(process.stdout))

    count = min(get_cpu_count(), _MAX_PROCESS_COUNT)
    shards = list(map_ordered(run_worker, (items[i::count] for i in range(count)), count))
    return [shards[index % count][index // count] for index in range(len(items))]


def prefetch_files[T](items: Iterable[T], get_path: Callable[[T], os.PathLike[str]]) -> Iterator[T]:
    """Yield `items`, having asked Linux to read the start of each file in the background.

    Small files that are not in the page cache are then read concurrently, several times faster.
    """
    if sys.platform != "linux":
        yield from items
        return
    from resource import RUSAGE_SELF, getrusage

    block_count = getrusage(RUSAGE_SELF).ru_inblock
    for batch in batched(items, _PREFETCH_FILE_COUNT):
        previous_count, block_count = block_count, getrusage(RUSAGE_SELF).ru_inblock
        # If the previous batch read nothing from the disk, the extra calls would only cost time.
        for item in batch if block_count > previous_count else ():
            with suppress(OSError), FileIO(get_path(item)) as file:  # the reader reports errors
                os.posix_fadvise(file.fileno(), 0, _PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)
        yield from batch


def map_streaming[T, R](
    function: Callable[[list[T]], list[R]], items: Iterable[T], workers: int, batch_size: int
) -> Generator[R]:
    """Apply `function` to batches of a blocking iterable. No result waits for a later item.

    A separate thread reads `items`. Each idle worker takes up to `batch_size` queued items.
    """
    pending: deque[tuple[T, Future[R]]] = deque()
    outputs: SimpleQueue[Future[R] | BaseException | None] = SimpleQueue()
    capacity, pending_lock, stopped = Semaphore((workers + 1) * batch_size), Lock(), Event()
    pool = ThreadPoolExecutor(workers)

    def read_items() -> None:
        try:
            for item in items:
                future: Future[R] = Future()
                pending.append((item, future))
                pool.submit(process_batch)
                outputs.put(future)
                capacity.acquire()
                if stopped.is_set():
                    return
        except BaseException as error:
            outputs.put(error)
        outputs.put(None)

    def process_batch() -> None:
        with pending_lock:
            batch = [pending.popleft() for _ in range(min(batch_size, len(pending)))]
        try:
            results = function([item for item, _ in batch]) if batch else []
        except BaseException as error:
            batch[0][1].set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)

    # A daemon thread, so that an input that blocks forever cannot prevent the process from exiting.
    Thread(target=copy_context().run, args=(read_items,), daemon=True).start()
    try:
        while (output := outputs.get()) is not None:
            if isinstance(output, BaseException):
                raise output
            yield output.result()
            capacity.release()
    finally:
        stopped.set()
        capacity.release()
        pool.shutdown(cancel_futures=True)


@contextmanager
def run_in_background[T](
    function: Callable[[T], None], max_pending: int = 2
) -> Iterator[Callable[[T], None]]:
    """Yield a `submit(item)` function that calls `function` on one background thread, in order.

    Ctrl-C reaches only the main thread, so it cannot interrupt `function`. Leaving the block waits
    for all submitted items.
    """
    pending: deque[Future[None]] = deque()

    def submit(item: T) -> None:
        pending.append(pool.submit(function, item))
        if len(pending) > max_pending:
            pending.popleft().result()

    with ThreadPoolExecutor(1) as pool:
        try:
            yield submit
        finally:
            for future in pending:
                future.result()
