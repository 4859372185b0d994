"""Aborting a step, or the loading of its batch, that would exceed the time limit of the run."""

import mmap
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import inf

import numpy as np
from torch import nn

from multibox.utils.errors import MultiboxError


class StepTimeoutError(MultiboxError):
    """A step was aborted before its weight update."""


class SharedDeadline:
    """A point in time that forked loader workers can read. It starts at infinity."""

    def __init__(self) -> None:
        self._time = np.frombuffer(mmap.mmap(-1, 8), np.float64)
        self.set_timeout(inf)

    def set_timeout(self, seconds: float) -> None:
        self._time[0] = time.monotonic() + seconds

    def raise_if_expired(self) -> None:
        if time.monotonic() > self._time[0]:
            raise StepTimeoutError("no batch was loaded within the limit of --minutes.")


@contextmanager
def abort_steps_on_timeout(network: nn.Module, has_expired: Callable[[], bool]) -> Iterator[None]:
    """Inside the block, raise from a forward or backward pass of `network` once `has_expired()`.

    A step of a large batch takes minutes on a CPU, and its duration is unknown until it has run.
    """

    def check_timeout(*_: object) -> None:
        if has_expired():
            raise StepTimeoutError("no step finished within the limit of --minutes.")

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(check_timeout))
                if layer.weight.requires_grad:
                    hooks.enter_context(layer.weight.register_hook(check_timeout))
        yield
