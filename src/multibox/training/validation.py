"""Evaluation of the network on the validation split during training."""

import time
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil

from multibox.data.dataset import Sample
from multibox.detections import Detections
from multibox.evaluation.metrics import Scores, compute_scores
from multibox.evaluation.predictions import predict_samples
from multibox.inference.detector import Detector
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.models.network import Network
from multibox.training.distributed import Distributed
from multibox.utils.options import Metric

_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 12, 256  # images between two checks of the time limit


@dataclass(frozen=True)
class ValidationResult:
    """The scores, and the samples and detections (in the same order) that they came from."""

    samples: list[Sample]
    detections: list[Detections]
    scores: Scores
    seconds: float  # the duration of this validation


@dataclass
class Validator:
    samples: list[Sample]  # empty if the run has no validation split
    metric: Metric
    precision: str
    distributed: Distributed
    warnings: tuple[str, ...] = ()  # the reasons why the scores overstate the accuracy
    duration: float | None = None  # of the last validation, in seconds

    def validate(
        self, network: Network, has_expired: Callable[[], bool] | None = None
    ) -> ValidationResult:
        """Predict on this rank's shard of the samples, and return the result over all ranks.

        Once `has_expired()`, the remaining samples are skipped.
        """
        start_time, distributed = time.monotonic(), self.distributed
        shard = range(distributed.rank, len(self.samples), distributed.world_size)
        results: dict[int, Detections] = {}
        with distributed.propagate_errors():
            detector = Detector(TorchEngine(network, distributed.device, self.precision))
            chunk_size = _CPU_CHUNK_SIZE if distributed.device.type == "cpu" else _GPU_CHUNK_SIZE
            chunk_count = ceil(len(shard) / chunk_size) if has_expired else 1
            for offset in range(chunk_count):
                indices = shard[offset::chunk_count]  # each chunk spans the whole split
                chunk = [self.samples[index] for index in indices]
                results |= zip(indices, predict_samples(detector, chunk), strict=True)
                if has_expired and has_expired():
                    break
        results = dict(sorted(ChainMap(*distributed.all_gather(results)).items()))
        samples, detections = [self.samples[index] for index in results], list(results.values())
        scores = compute_scores(samples, detections, network.card.classes, self.metric)
        seconds = time.monotonic() - start_time
        self.duration = seconds * len(self.samples) / len(samples)
        return ValidationResult(
            samples, detections, replace(scores, cautions=self.warnings), seconds
        )


def subsample_evenly(samples: list[Sample], count: float | None) -> list[Sample]:
    """Return every n-th sample, with the largest n that leaves at least `count` of them."""
    return samples if count is None else samples[:: max(1, int(len(samples) / count))]
