"""The engine interface, and a base class for runtimes whose sessions are not thread-safe."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from multibox.boxes.ops import Array
from multibox.models.config import ModelCard
from multibox.utils.system import get_cpu_count

# Batching does not speed up the network on a CPU, but it amortizes the fixed cost of NMS.
CPU_BATCH_SIZE = 4
MAX_INPUT_SHAPES = 16  # an engine keeps the graphs of this many recently used input shapes

# (H, W, 3) RGB uint8 -> boxes (P, 4) and scores (P, C)
Session = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Engine(Protocol):
    """Runs a network on preprocessed images. Implementations must be thread-safe."""

    card: ModelCard
    device: str
    precision: str
    batch_size: int  # the preferred number of images per `run` call
    workers: int  # the number of calling threads that saturates it, including image decoding

    def run(self, pixels: np.ndarray) -> tuple[Array, Array]:
        """Map (N, H, W, 3) RGB uint8 to boxes (N, P, 4) in input pixels and scores (N, P, C).

        W and H are `card.size`, unless `card.resize_mode` is dynamic. Both outputs are float32 at
        every `precision`.
        """

    def optimize_for_throughput(self) -> Engine:
        """Return an engine tuned for throughput with `workers` threads instead of latency."""


@runtime_checkable
class SparseEngine(Protocol):
    """An optional method of an `Engine` that runs one image at a time."""

    def run_sparse(self, images: Sequence[np.ndarray], threshold: float) -> tuple[Array, Array]:
        """Like `run`, for `images` of any shapes. Omit priors with no score above `threshold`."""


class SessionPool[Content](ABC):
    """An engine that opens one single-image session per concurrent caller, and reuses them."""

    device = "cpu"
    precision = "fp32"
    batch_size = CPU_BATCH_SIZE

    def __init__(self, card: ModelCard, content: Content, threads: int | None = None) -> None:
        """`content` is the serialized model. Each session uses `threads`, by default all cores."""
        self.card, self.workers = card, get_cpu_count()
        self._content, self._threads = content, threads
        # Keyed by process id: a session inherited through a fork has no threads, and would hang
        # if it were run or closed.
        self._idle_sessions: defaultdict[int, deque[Session]] = defaultdict(deque)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.card, self._content, self._threads)

    @abstractmethod
    def _open_session(self, content: Content, threads: int) -> Session: ...

    def run(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        idle_sessions = self._idle_sessions[os.getpid()]
        try:
            session = idle_sessions.pop()
        except IndexError:
            session = self._open_session(self._content, self._threads or get_cpu_count())
        boxes, scores = zip(*map(session, pixels), strict=True)
        idle_sessions.append(session)
        return np.stack(boxes), np.stack(scores)

    def optimize_for_throughput(self) -> Self:
        return self if self._threads == 1 else self._single_threaded_pool

    @cached_property
    def _single_threaded_pool(self) -> Self:
        return type(self)(self.card, self._content, threads=1)
