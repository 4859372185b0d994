"""Concurrent processing of live sources, which never end and so cannot be read in turn."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from queue import Empty, Full, Queue
from threading import Event, Lock, Thread, current_thread

from multibox.images.video.base import StreamUrl, Video
from multibox.inference.predictor import Predictor, capture_error
from multibox.inference.sources import Source
from multibox.utils.errors import MultiboxError
from multibox.utils.system import get_cpu_count

_POLL_SECONDS = 0.05


class Multiplexer[Message]:
    """Runs each live source on its own thread and the others in order on one more thread.

    Each live source has at most one frame in the queue of a shared executor. That queue is FIFO,
    so sources that are faster than the model get equal shares of it.
    """

    def __init__(
        self,
        predictor: Predictor,
        sources: Sequence[Source],
        process_video: Callable[[int, Video, Predictor, Executor | None], Generator[Message]],
    ) -> None:
        self._predictor, self._sources, self._process_video = predictor, sources, process_video
        # With fewer sources than cores, one core per frame would leave cores idle.
        self._live_predictor, worker_count = predictor, 2
        if sum(not source.is_file for source in sources) >= get_cpu_count():
            engine = predictor.engine.optimize_for_throughput()
            self._live_predictor, worker_count = replace(predictor, engine=engine), engine.workers
        self._executor = ThreadPoolExecutor(worker_count)
        self._messages: Queue[Message | MultiboxError] = Queue(2 * worker_count)
        self._stopped, self._lock = Event(), Lock()
        self._threads: list[Thread] = []
        self._connecting_threads: set[Thread] = set()
        self._live_videos: list[Video] = []
        self._errors: list[BaseException] = []

    def run(
        self, process_sources: Callable[..., Generator[Message]]
    ) -> Generator[Message | MultiboxError]:
        """Yield the messages of all sources as they arrive.

        Args:
            process_sources: Processes sources in order, given their indices and a function that
                yields the messages of one video.
        """
        try:
            sequential_indices = []
            for index, source in enumerate(self._sources):
                if _may_be_recorded(source):
                    sequential_indices.append(index)
                else:
                    self._start_thread(self._open_and_process(index))
            self._start_thread(process_sources(sequential_indices, self._open_and_process))
            while not self._errors and (self._is_running() or not self._messages.empty()):
                with suppress(Empty):
                    yield self._messages.get(timeout=_POLL_SECONDS)
        finally:
            self._stop_threads()
            if self._errors:
                raise self._errors[0]

    def _open_and_process(self, index: int) -> Generator[Message | MultiboxError]:
        source = self._sources[index]
        with self._lock:
            self._connecting_threads.add(current_thread())
        video = capture_error(self._predictor.open_video, source.location)
        with self._lock:
            self._connecting_threads.remove(current_thread())
            is_stopped = self._stopped.is_set()
            if not isinstance(video, MultiboxError) and video.is_live:
                self._live_videos.append(video)
        if isinstance(video, MultiboxError):
            yield video
        elif is_stopped:
            video.close()
        elif not video.is_live:
            yield from self._process_video(index, video, self._predictor, None)
        else:
            messages = self._process_video(index, video, self._live_predictor, self._executor)
            if _may_be_recorded(source):  # this is the sequential thread, which must continue
                self._start_thread(messages)
            else:
                yield from messages

    def _start_thread(self, messages: Generator[Message | MultiboxError]) -> None:
        # A daemon thread, because opening an unresponsive source blocks until its timeout.
        thread = Thread(target=self._forward_messages, args=(messages,), daemon=True)
        with self._lock:
            thread.start()
            self._threads.append(thread)

    def _forward_messages(self, messages: Generator[Message | MultiboxError]) -> None:
        try:
            with closing(messages):
                for message in messages:
                    if not self._put_message(message):
                        return
        except BaseException as error:  # not specific to one source, such as a full disk
            self._errors.append(error)

    def _put_message(self, message: Message | MultiboxError) -> bool:
        """Wait for space in the queue. Return False if the consumer stopped first."""
        while not self._stopped.is_set():
            with suppress(Full):
                self._messages.put(message, timeout=_POLL_SECONDS)
                return True
        return False

    def _is_running(self) -> bool:
        with self._lock:
            return any(thread.is_alive() for thread in self._threads)

    def _stop_threads(self) -> None:
        """Stop all sources, and wait until their recordings are finalized."""
        with self._lock:
            self._stopped.set()
            threads = set(self._threads) - self._connecting_threads
        for video in self._live_videos:
            video.close()
        for thread in threads:
            thread.join()
        self._executor.shutdown()


def _may_be_recorded(source: Source) -> bool:
    """Return whether `source` is a file, or an HTTP URL, which may serve a file or a stream."""
    location = source.location
    return source.is_file or (isinstance(location, StreamUrl) and "http" in location.scheme)
