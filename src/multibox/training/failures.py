"""Early termination of a run: signals, divergence, and recovery hints for the user."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed import is_torchelastic_launched

from multibox.run_directory import Run
from multibox.training.deadline import StepTimeoutError
from multibox.training.recipes import Recipe
from multibox.training.step import TrainStep
from multibox.utils.errors import MultiboxError

logger = logging.getLogger(__name__)


class DivergenceError(MultiboxError):
    """The loss or the weights are not finite. Resuming would repeat the same steps."""


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets. A second SIGINT raises immediately."""
    interrupted = threading.Event()

    def handle_signal(number: int, _: object) -> None:
        if interrupted.is_set() and number == signal.SIGINT and not is_torchelastic_launched():
            raise KeyboardInterrupt
        interrupted.set()

    can_handle_signals = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if can_handle_signals else ()
    original_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)


@contextmanager
def add_recovery_hint(run: Run, train_step: TrainStep) -> Iterator[None]:
    """If training stops inside the block, report the step and how to recover."""
    try:
        yield
    except KeyboardInterrupt:
        hint = _format_hint(run, train_step.recipe)
        logger.warning("Interrupted at step %d. %s", train_step.step_count, hint)
        raise
    except Exception as error:
        if not (isinstance(error, MultiboxError | OSError) or _is_out_of_memory(error)):
            raise
        cause = "out of memory." if _is_out_of_memory(error) else error
        hint = _format_hint(run, train_step.recipe, error)
        message = f"Training stopped at step {train_step.step_count}: {cause}\n{hint}"
        raise MultiboxError(message) from error


def _is_out_of_memory(error: BaseException) -> bool:
    """PyTorch raises `OutOfMemoryError` on CUDA, but a plain `RuntimeError` on a CPU or MPS."""
    by_message = "can't allocate memory" in str(error) or "out of memory" in str(error)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or by_message


def _format_hint(run: Run, recipe: Recipe, error: BaseException | None = None) -> str:
    saved = f"The last saved model is {run.model}. " if run.model.exists() else ""
    weights = f", with --weights {run.folder}" if saved else ""
    if isinstance(error, DivergenceError):
        return f"{saved}Try a new run at --rate {recipe.learning_rate / 4:.2g}{weights}."
    if error and (_is_out_of_memory(error) or isinstance(error, StepTimeoutError)):
        remedy = f"a smaller --size, or a --batch under {recipe.batch}"
        return f"{saved}Try a new run at {remedy}{weights}."
    return f"{saved}To resume, repeat the command with --out {run.folder} --resume."
