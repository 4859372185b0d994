"""Stop training with a callback when the validation mAP stops improving.

python examples/early_stopping.py DATA OUT
"""

import sys

import multibox


class EarlyStopping(multibox.Callback):
    """Stop after `patience` epochs in which mAP does not exceed its best by `min_delta`."""

    validate_every = 1  # epochs

    def __init__(self, patience: int = 5, min_delta: float = 0.002) -> None:
        self.patience = patience
        self.min_delta = min_delta
        self.best_map = -float("inf")
        self.epochs_without_improvement = 0

    def on_validation(self, state: multibox.TrainState, scores: multibox.Scores) -> None:
        if scores.map > self.best_map + self.min_delta:
            self.best_map = scores.map
            self.epochs_without_improvement = 0
        else:
            self.epochs_without_improvement += 1
        if self.epochs_without_improvement >= self.patience:
            state.stop()


if __name__ == "__main__":
    dataset_directory, run_directory = sys.argv[1:]
    run = multibox.train(
        dataset_directory, epochs=100, out=run_directory, callbacks=[EarlyStopping()]
    )
    print(run)
