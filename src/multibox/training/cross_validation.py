"""Out-of-fold detections: each image is predicted by a model that was not trained on it."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import ceil, prod
from tempfile import TemporaryDirectory
from typing import NamedTuple

from multibox.data.dataset import Dataset, Sample
from multibox.data.splits.folds import assign_folds
from multibox.data.statistics import DatasetStatistics
from multibox.detections import Detections
from multibox.evaluation.predictions import predict_samples
from multibox.inference.detector import Detector
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.loading import load_network
from multibox.training import failures, summary
from multibox.training.options import TrainOptions
from multibox.training.policy import IMAGES_PER_MINUTE, choose_input_size
from multibox.training.session import run_training
from multibox.utils.errors import MultiboxError
from multibox.utils.options import DEFAULT_MINUTES

logger = logging.getLogger(__name__)

# More folds give each model more images but fewer steps, so they help only once it has converged.
_MIN_EPOCHS_PER_FOLD = 40
_MIN_FOLDS, _MAX_FOLDS = 2, 5
_PIXELS_PER_SECOND = 8e6  # prediction throughput on two slow cores, assumed until it is measured
_MIN_TRAINING_FRACTION = 0.5  # of a fold's share of the time limit
# For ranking, the report, and interpreter start-up and exit.
_RESERVED_SECONDS, _RESERVED_SECONDS_PER_IMAGE = 4.0, 0.003


class Fold(NamedTuple):
    training: list[Sample]
    held_out: list[Sample]


def cross_validate(
    dataset: Dataset, samples: Sequence[Sample], options: TrainOptions, start_time: float
) -> list[Detections]:
    """Return the out-of-fold detections of `samples`, which belong to the verified `dataset`.

    `options.minutes`, counted from the `time.monotonic()` value `start_time`, or `options.epochs`
    is the total for all folds. Test splits are predicted, but never trained on.
    """
    minutes = options.minutes or DEFAULT_MINUTES
    epochs = options.epochs or minutes * IMAGES_PER_MINUTE / len(dataset.samples)
    folds = create_folds(dataset, samples, choose_fold_count(epochs), options.seed)
    end_time = start_time + 60 * minutes
    deadline = end_time - _RESERVED_SECONDS - _RESERVED_SECONDS_PER_IMAGE * len(samples)
    min_seconds = _MIN_TRAINING_FRACTION * 60 * minutes / len(folds)
    size = choose_input_size(DatasetStatistics.from_samples(dataset.samples), minutes / len(folds))
    seconds_per_image = prod(size) / _PIXELS_PER_SECOND
    image_count = len({sample for fold in folds for sample in fold.training})
    fold_epochs = ceil(epochs * image_count / sum(len(fold.training) for fold in folds))

    detections: dict[Sample, Detections] = {}
    for index, fold in enumerate(folds):
        message = "Fold %d of %d: training on %d images, to predict %d."
        logger.info(message, index + 1, len(folds), len(fold.training), len(fold.held_out))
        if options.epochs:
            fold_options = replace(options, epochs=fold_epochs)
        else:
            prediction_seconds = seconds_per_image * (len(samples) - len(detections))
            seconds = (deadline - time.monotonic() - prediction_seconds) / (len(folds) - index)
            fold_options = replace(options, minutes=max(seconds, min_seconds) / 60)
        detector = _train_detector(dataset, fold.training, fold_options)
        prediction_start = time.monotonic()
        results = predict_samples(detector, fold.held_out, progress=True)
        detections.update(zip(fold.held_out, results, strict=True))
        seconds_per_image = (time.monotonic() - prediction_start) / len(fold.held_out)
    if not options.epochs and time.monotonic() > end_time:
        message = "Cross-validation of %d images exceeded --minutes %g; increase it."
        logger.warning(message, len(samples), minutes)
    return [detections[sample] for sample in samples]


def choose_fold_count(epochs: float) -> int:
    """Return the fold count K for `epochs` in total. Each image trains K - 1 of the models."""
    return min(max(1 + int(epochs / _MIN_EPOCHS_PER_FOLD), _MIN_FOLDS), _MAX_FOLDS)


def create_folds(
    dataset: Dataset, samples: Sequence[Sample], fold_count: int, seed: int
) -> list[Fold]:
    """Divide `dataset` into folds, and return those that hold out any of `samples`."""
    test_samples = {
        sample
        for name, split in dataset.splits.items()
        if name.lower().startswith("test")
        for sample in split
    }
    all_samples = dataset.samples
    indices = assign_folds(dataset, all_samples, fold_count, seed).tolist()
    fold_indices = dict(zip(all_samples, indices, strict=True))
    folds = [
        Fold(
            [s for s in all_samples if fold_indices[s] != index and s not in test_samples],
            [s for s in samples if fold_indices[s] == index],
        )
        for index in sorted({fold_indices[sample] for sample in samples})
    ]
    if any(all(sample.crowd.all() for sample in fold.training) for fold in folds):
        raise MultiboxError(
            f"{dataset.root} has too few distinct labeled images to cross-validate: test splits "
            "are never trained on. Use --model with a model that was trained on other images."
        )
    return folds


def _train_detector(dataset: Dataset, samples: list[Sample], options: TrainOptions) -> Detector:
    """Train on `samples` in a temporary run directory, without validation."""
    dataset = replace(dataset, splits={"train": samples})
    with TemporaryDirectory(prefix="multibox-") as directory, _hide_temporary_run():
        run = run_training(
            dataset, replace(options, split="train", out=directory), time.monotonic()
        )
        # Compiling for OpenVINO would leave a single-use model in the user's cache.
        return Detector(TorchEngine(load_network(run.model), options.device))


@contextmanager
def _hide_temporary_run() -> Iterator[None]:
    """Remove the run's summary and recovery hints, which name its files and `train` options."""

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    with ExitStack() as stack:
        for run_logger in (summary.logger, failures.logger):
            run_logger.addFilter(reject_record)
            stack.callback(run_logger.removeFilter, reject_record)
        try:
            yield
        except MultiboxError as error:  # `add_recovery_hint` chains the error without its hint
            raise MultiboxError(f"Cross-validation failed: {error.__cause__ or error}") from error
