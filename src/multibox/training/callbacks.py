"""The interface for training hooks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from multibox.run_directory import Run

if TYPE_CHECKING:
    from multibox.evaluation.metrics import Scores
    from multibox.models.network import Network


@dataclass
class TrainState:
    """The current state of a run, as passed to callbacks."""

    run: Run  # The run's directory and files.
    network: "Network"  # The network that will be saved: the EMA, if the recipe has one.
    # The resolved configuration as flat JSON values, for an experiment tracker: the options of
    # `train`, such as `arch`, and keys such as `recipe.learning_rate` and `runtime.device`.
    config: Mapping[str, Any]
    step: int = 0  # Steps taken, including those before a resume.
    epoch: float = 0.0  # Epochs completed, with a fractional part.
    progress: float = 0.0  # Position in the schedule, from 0 to 1.
    seconds: float = 0.0  # Elapsed time.
    seconds_left: float = 0.0  # Estimated remaining time.
    stopping: bool = False  # Whether `stop` has been called.

    def stop(self) -> None:
        """End the run before its next step. It still validates, and writes its model and report."""
        self.stopping = True


class Callback:
    """Base class for training hooks. Override the methods that you need.

    In distributed training, only the main process calls them.
    """

    # Validation interval in epochs. By default, a run validates as often as its time allows.
    validate_every: int | None = None

    def on_start(self, state: TrainState) -> None:
        """Called before the first step, also when a run resumes."""

    def on_log(self, state: TrainState, values: Mapping[str, float]) -> None:
        """Called with the values of each record in `history.jsonl`.

        About once a second, they are `loss`, `class_loss`, `box_loss`, `rate` (the learning rate),
        `speed` (images/s) and `waiting` (the fraction of time spent waiting for data). After a
        validation, the only value is `map`.
        """

    def on_epoch_end(self, state: TrainState) -> None:
        """Called after each epoch."""

    def on_validation(self, state: TrainState, scores: "Scores") -> None:
        """Called after each validation, including the final one."""

    def on_end(self, state: TrainState) -> None:
        """Called when the run finishes, is interrupted or fails, even if another hook raised."""
