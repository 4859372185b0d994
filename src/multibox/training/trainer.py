"""The training loop: stepping, logging, checkpointing, validation and clean shutdown."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import inf, prod
from threading import Event
from typing import Any, NamedTuple

import torch
from torch import Tensor

from multibox.models.network import Network
from multibox.run_directory import Run
from multibox.training.budget import Budget, PeriodicTask
from multibox.training.callbacks import Callback, TrainState
from multibox.training.checkpoint import save_checkpoint, save_results
from multibox.training.data.batches import Batch, BatchLoader, BatchSpec
from multibox.training.deadline import StepTimeoutError, abort_steps_on_timeout
from multibox.training.distributed import Distributed
from multibox.training.failures import DivergenceError, add_recovery_hint, defer_interrupts
from multibox.training.step import TrainStep
from multibox.training.validation import ValidationResult, Validator
from multibox.utils.errors import MultiboxError

logger = logging.getLogger(__name__)

LOG_SECONDS = 1.0
SAVE_SECONDS = 60.0
# Checkpoints and validations also run after an epoch, within these fractions of the total time.
SAVE_TIME_FRACTION = 0.01
VALIDATION_TIME_FRACTION = 0.03

# (batch, progress) -> batch. Unlike the loader's augmentation, it may depend on the model.
BatchTransform = Callable[[Batch, float], Batch]


class StepRecord(NamedTuple):
    step: int
    losses: Tensor  # (2,) class and box loss, still on the device
    sample_indices: Tensor
    data_wait_seconds: float


@dataclass
class Trainer:
    run: Run
    train_step: TrainStep
    loader: BatchLoader
    validator: Validator
    budget: Budget
    distributed: Distributed
    callbacks: Sequence[Callback]
    config: Mapping[str, Any]  # for `TrainState.config`
    base_model: Network | None = None  # gets the trained network as a branch when it is saved
    transforms: Sequence[BatchTransform] = ()
    finalizers: Sequence[Callable[[], None]] = ()  # change the network after the last step
    _pending_records: list[StepRecord] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._state = TrainState(self.run, self.train_step.output_network, self.config)
        # The first step may compile or capture graphs, so it is excluded from timing.
        self._first_step = self.train_step.step_count + 1
        self._log_task = PeriodicTask(self.budget, LOG_SECONDS)
        self._save_task = PeriodicTask(self.budget, SAVE_SECONDS, SAVE_TIME_FRACTION)
        self._validation_task = PeriodicTask(
            self.budget, max_time_fraction=VALIDATION_TIME_FRACTION
        )
        self._main_callbacks = self.callbacks if self.distributed.is_main else ()

    def train(self) -> ValidationResult | None:
        """Train to the end of the schedule, and write the model and its report."""
        with ExitStack() as stack:  # calls every `on_end` in order, even if one of them raises
            for callback in reversed(self._main_callbacks):
                stack.callback(callback.on_end, self._state)
            with (
                add_recovery_hint(self.run, self.train_step),
                defer_interrupts() as interrupt,
                closing(self.loader.iter_batches(self._iter_batch_specs())) as batches,
            ):
                self._run_callbacks(lambda callback: callback.on_start(self._state))
                self._run_steps(batches, interrupt)
                with self._save_on_failure():
                    for finalize in self.finalizers:
                        finalize()
                    validation = self._validate() if self.validator.samples else None
                    self._check_weights()
                    with self.distributed.propagate_errors():  # all ranks wait for the model
                        if self.distributed.is_main:
                            self._save_results(validation)
                return validation

    def _run_steps(self, batches: Iterator[Batch | MultiboxError], interrupt: Event) -> None:
        train_step = self.train_step
        epoch = int(self.loader.get_epoch(train_step.step_count))
        while True:
            timeout = self.budget.get_loading_timeout(is_first_step=train_step.step_count == 0)
            self.loader.deadline.set_timeout(timeout)
            request_time = time.monotonic()
            batch = next(batches)
            wait_seconds = time.monotonic() - request_time
            epoch_ended = epoch < (epoch := int(self.loader.get_epoch(train_step.step_count)))
            with self._save_on_failure():
                if not self._run_due_tasks(batch, epoch_ended, interrupt):
                    return
                assert isinstance(batch, Batch)
                for transform in self.transforms:
                    batch = transform(batch, self._state.progress)
            if (losses := self._take_step(batch)) is None:
                if self._pending_records:
                    self._log_metrics()
                return
            record = StepRecord(train_step.step_count, losses, batch.sample_indices, wait_seconds)
            self._pending_records.append(record)
            if train_step.step_count == self._first_step:
                self.budget.discard_interval()

    def _take_step(self, batch: Batch) -> Tensor | None:
        """Train on `batch`, and return its losses, or `None` if the time limit aborted the step."""
        train_step = self.train_step
        # A compiled network has no hooks, and aborting one rank would deadlock the others.
        is_local = train_step.has_dynamic_shapes and self.distributed.world_size == 1
        if not (self.budget.seconds and is_local):
            return train_step.step(batch, self._state.progress)
        is_first_step = train_step.step_count == 0
        has_expired = partial(self.budget.has_step_expired, is_first_step)
        try:
            with abort_steps_on_timeout(train_step.optimized_network, has_expired):
                return train_step.step(batch, self._state.progress)
        except StepTimeoutError:
            if is_first_step:
                raise
            return None

    def _run_due_tasks(
        self, batch: Batch | MultiboxError, epoch_ended: bool, interrupt: Event
    ) -> bool:
        """Log, save and validate as scheduled. Return whether to take another step."""
        state, step = self._state, self.train_step.step_count
        has_timed_out = isinstance(batch, StepTimeoutError)
        # All ranks must agree on every decision that depends on a clock or a signal.
        state.progress, *flags = self.distributed.all_reduce_max(
            1.0 if has_timed_out else self.budget.update_progress(step),
            isinstance(batch, MultiboxError),
            interrupt.is_set(),
            self._save_task.is_due(epoch_ended),
            self._is_validation_due(epoch_ended),
            self._log_task.is_due(),
        )
        has_failed, is_interrupted, should_save, should_validate, _ = flags
        is_done = state.progress >= 1 and step > 0
        if self._pending_records and (is_done or any(flags)):
            self._log_metrics()
        if epoch_ended:
            self._run_callbacks(lambda callback: callback.on_epoch_end(state))
        if is_done or state.stopping:
            return False
        if is_interrupted:
            self._save_checkpoint()
            raise KeyboardInterrupt
        if has_failed:
            with self.distributed.propagate_errors():
                if isinstance(batch, MultiboxError):
                    raise batch
        if should_save:
            with self._save_task:
                self._save_checkpoint(skip_if_locked=self.run.checkpoint.exists())
        if should_validate:
            with self._validation_task:
                self._validate()
            self._log_task.restart()
        return not state.stopping

    def _iter_batch_specs(self) -> Iterator[BatchSpec]:
        recipe = self.train_step.recipe
        for step in count(self.train_step.step_count):
            epoch, progress = self.loader.get_epoch(step), self.budget.get_progress(step)
            scale = recipe.get_input_scale(progress) if self.train_step.has_dynamic_shapes else 1.0
            yield BatchSpec(step, *recipe.get_mixing_probabilities(epoch, progress), scale)

    def _is_validation_due(self, epoch_ended: bool) -> bool:
        if not (epoch_ended and self.validator.samples):
            return False
        epoch = int(self.loader.get_epoch(self.train_step.step_count))
        if any(c.validate_every and epoch % c.validate_every == 0 for c in self.callbacks):
            return True
        is_nearly_done = self._state.progress >= 1 - 2 * VALIDATION_TIME_FRACTION
        return self._validation_task.is_due(epoch_ended) and not is_nearly_done

    def _log_metrics(self) -> None:
        records, self._pending_records = self._pending_records, []
        with self.distributed.propagate_errors():
            class_loss, box_loss = self._average_losses(records)
        seconds = self._log_task.restart()  # after the device has finished those steps
        step_seconds = seconds / len(records)
        speed, recipe = self.loader.batch_size / step_seconds, self.train_step.recipe
        if records[0].step > self._first_step:
            # Until validation is timed, assume the training rate: the first one starts cold.
            area_ratio = prod(self._state.network.card.size) / prod(self.loader.dataset.size)
            measured = self.validator.duration
            duration = measured or len(self.validator.samples) * area_ratio / speed
            self._validation_task.duration = duration
            self.budget.reserve_time(step_seconds, duration, estimated=not measured)
        self._state.seconds_left = self.budget.estimate_seconds_left(records[-1].step, step_seconds)
        values = {
            "loss": class_loss + box_loss,
            "class_loss": class_loss,
            "box_loss": box_loss,
            "rate": recipe.learning_rate * recipe.get_lr_factor(self._state.progress),
            "speed": speed,
            "waiting": sum(record.data_wait_seconds for record in records) / seconds,
        }
        self._run_callbacks(lambda callback: callback.on_log(self._state, values))

    def _average_losses(self, records: Sequence[StepRecord]) -> list[float]:
        """Return the mean class and box loss. This is the loop's only device synchronization."""
        losses = torch.stack([record.losses for record in records]).cpu()
        for record, is_finite in zip(records, losses.isfinite().all(1).tolist(), strict=True):
            if not is_finite:
                indices = dict.fromkeys(record.sample_indices.tolist())
                paths = "".join(f"\n  {self.loader.dataset.samples[i].path}" for i in indices)
                message = f"the loss of step {record.step} is not finite. Images in its batch:"
                raise DivergenceError(message + paths)
        return losses.mean(0).tolist()

    def _validate(self) -> ValidationResult:
        has_expired = self.budget.has_validation_expired if self.budget.seconds else None
        validation = self.validator.validate(self._state.network, has_expired)
        scores = validation.scores
        self._run_callbacks(lambda callback: callback.on_log(self._state, {"map": scores.map}))
        self._run_callbacks(lambda callback: callback.on_validation(self._state, scores))
        return validation

    def _run_callbacks(self, hook: Callable[[Callback], None]) -> None:
        """Call `hook` with each callback on the main process, and broadcast any stop request."""
        state = self._state
        state.step, state.seconds = self.train_step.step_count, self.budget.elapsed
        state.epoch = self.loader.get_epoch(state.step)
        with self.distributed.propagate_errors():
            for callback in self._main_callbacks:
                hook(callback)
        state.stopping = bool(*self.distributed.all_reduce_max(state.stopping))

    def _check_weights(self) -> None:
        if not self.train_step.has_finite_weights():
            raise DivergenceError("the weights are not finite.")

    def _save_results(self, validation: ValidationResult | None) -> None:
        seconds_left = (self.budget.seconds or inf) - self.budget.elapsed
        save_results(self.run, self._state.network, validation, self.base_model, seconds_left)

    def _save_checkpoint(self, skip_if_locked: bool = False) -> None:
        with self.distributed.propagate_errors():
            self._check_weights()
            try:
                if self.distributed.is_main:
                    save_checkpoint(self.run, self.train_step, self.budget, self.base_model)
            except PermissionError as error:  # on Windows, another program has the file open
                if not skip_if_locked:
                    raise
                logger.warning("Could not save a checkpoint; will retry later: %s", error)

    @contextmanager
    def _save_on_failure(self) -> Iterator[None]:
        """Save a checkpoint if the block raises, such as for a missing image or in a callback."""
        try:
            yield
        except Exception as error:
            has_diverged = isinstance(error, DivergenceError)
            if (
                not has_diverged
                and self.distributed.is_main
                and self.train_step.has_finite_weights()
            ):
                with suppress(OSError):
                    save_checkpoint(self.run, self.train_step, self.budget, self.base_model)
            raise
