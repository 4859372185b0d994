"""Accuracy-aware INT8 quantization: the most sensitive layers stay in float if needed."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np

from multibox.data.dataset import Dataset, Sample
from multibox.data.splits.holdout import get_default_training_split
from multibox.evaluation.metrics import compute_scores
from multibox.evaluation.predictions import compare_classes, predict_samples
from multibox.evaluation.tables import GroundTruth
from multibox.inference.detector import Detector
from multibox.inference.engines.base import Engine
from multibox.inference.predictor import preprocess_image
from multibox.models.config import ModelCard
from multibox.utils.class_names import match_classes
from multibox.utils.errors import MultiboxError
from multibox.utils.system import measure_median_seconds

logger = logging.getLogger(__name__)

CALIBRATION_IMAGE_COUNT = 64
SENSITIVITY_IMAGE_COUNT = 4
VALIDATION_IMAGE_COUNT = 500
MAX_MAP_DROP = 0.01  # the search targets half of this, as a margin for other images
FLOAT_FRACTIONS = (0, 0.1, 0.25, 0.5, 0.75)  # of the layers to keep in float, tried in order


class Quantizer(Protocol):
    """Post-training quantization of one serialized model."""

    model: bytes  # the float model
    layers: list[str]  # names of the quantizable layers

    def quantize(self, layers: Sequence[str], images: np.ndarray) -> bytes:
        """Return the model with `layers` in INT8, calibrated on (N, H, W, 3) `images`."""

    def run(self, model: bytes, images: np.ndarray) -> Sequence[np.ndarray]:
        """Return the boxes and scores of `model`, from the runtime that loads it fastest."""

    def create_engine(self, model: bytes) -> Engine:
        """Return the engine that `predict` would use for `model`."""


class Measurement(NamedTuple):
    map: float  # mAP50, by VOC area under the curve
    milliseconds: float  # network latency per image


@dataclass(frozen=True)
class Int8Report:
    """Accuracy and latency before and after quantization, measured on the same engine."""

    before: Measurement
    after: Measurement
    split: str  # of the validation images
    images: int  # number of validation images
    layers: int  # number of quantizable layers
    float_layers: int  # number of those kept in float

    @property
    def speed_up(self) -> float:
        return self.before.milliseconds / self.after.milliseconds


@dataclass(frozen=True)
class Int8Data:
    """Calibration images and validation samples."""

    calibration_images: np.ndarray  # (N, H, W, 3)
    split: str  # of `samples`
    samples: list[Sample]
    classes: tuple[str, ...]
    evaluated_classes: list[str]  # predicted by the model, and with objects in `samples`


class _Candidate(NamedTuple):
    model: bytes
    engine: Engine
    map: float


def load_int8_data(dataset: Dataset, card: ModelCard) -> Int8Data:
    """Sample calibration images from the training split, and validation samples from val.

    Without a val split, the training split serves for both. The test split is never used.
    """
    compare_classes("the model", card.classes, dataset.classes)
    if (training_split := get_default_training_split(dataset)) is None:
        raise MultiboxError(f"{dataset.root}: no training split to calibrate INT8 on.")
    split = "val" if "val" in dataset.splits else training_split
    reviewed_samples = [sample for sample in dataset.split(split) if not sample.is_draft]
    has_objects = any(len(sample.boxes) for sample in reviewed_samples)
    candidates = reviewed_samples if has_objects else dataset.split(split)
    samples = _draw_samples(candidates, VALIDATION_IMAGE_COUNT)
    object_counts = GroundTruth.from_samples(samples).count_objects(len(dataset.classes))
    labels = [label for label in match_classes(card.classes, dataset.classes) if label is not None]
    evaluated_classes = [dataset.classes[label] for label in labels if object_counts[label]]
    if not evaluated_classes:
        raise MultiboxError(
            f"{dataset.root}: split {split!r} has no objects of the model's classes, "
            "so INT8 accuracy cannot be measured."
        )
    calibration_samples = _draw_samples(dataset.split(training_split), CALIBRATION_IMAGE_COUNT)
    images = np.stack(
        [preprocess_image(sample.path, card).pixels for sample in calibration_samples]
    )
    return Int8Data(images, split, samples, dataset.classes, evaluated_classes)


def make_int8_card(card: ModelCard) -> ModelCard:
    """Mark `card` as INT8, and drop its score, which was measured on the float model."""
    return replace(card, int8=True, score=None)


def quantize_model(quantizer: Quantizer, data: Int8Data) -> tuple[bytes, Int8Report]:
    """Quantize as many layers as `MAX_MAP_DROP` allows. Raise if no candidate is within it."""

    def evaluate_model(model: bytes) -> _Candidate:
        engine = quantizer.create_engine(model)
        detections = predict_samples(Detector(engine), data.samples)
        ap = compute_scores(data.samples, detections, data.classes, "voc").ap
        # Classes that the model lacks always have AP 0, and would dilute the drop.
        return _Candidate(model, engine, fmean(ap[name] or 0.0 for name in data.evaluated_classes))

    images, layers = data.calibration_images, quantizer.layers
    baseline = evaluate_model(quantizer.model)
    get_ranked_layers = cache(partial(rank_layers, quantizer, images[:SENSITIVITY_IMAGE_COUNT]))
    candidates = {}
    for float_count in (round(fraction * len(layers)) for fraction in FLOAT_FRACTIONS):
        int8_layers = get_ranked_layers()[float_count:] if float_count else layers
        candidates[float_count] = result = evaluate_model(quantizer.quantize(int8_layers, images))
        logger.debug("mAP50 %.3f with %d layers in float", result.map, float_count)
        if baseline.map - result.map <= MAX_MAP_DROP / 2:
            break
    float_count, best = max(candidates.items(), key=lambda item: item[1].map)
    if baseline.map - best.map > MAX_MAP_DROP:
        raise MultiboxError(
            f"INT8 reduces this model's mAP50 from {baseline.map:.3f} to {best.map:.3f} at best. "
            "No file was written. Export without --int8."
        )
    before, after = _measure_latencies([baseline, best], images[:1])
    report = Int8Report(before, after, data.split, len(data.samples), len(layers), float_count)
    return best.model, report


def rank_layers(quantizer: Quantizer, images: np.ndarray) -> list[str]:
    """Sort the layers by descending sensitivity: the output error when only that one is INT8."""
    boxes, scores = quantizer.run(quantizer.model, images)
    sizes = (boxes[..., 2:] - boxes[..., :2]).max(-1, keepdims=True).clip(min=1)

    def compute_error(layer: str) -> float:
        int8_boxes, int8_scores = quantizer.run(quantizer.quantize([layer], images), images)
        box_errors = scores.max(-1, keepdims=True) * (int8_boxes - boxes) / sizes
        return float(np.square(int8_scores - scores).sum() + np.square(box_errors).sum())

    return sorted(quantizer.layers, key=compute_error, reverse=True)


def _measure_latencies(candidates: Sequence[_Candidate], images: np.ndarray) -> list[Measurement]:
    """Time `candidates` in interleaved rounds, so that background load affects them equally."""
    runs = [partial(candidate.engine.run, images) for candidate in candidates]
    rounds = [[measure_median_seconds(run, 0.05) for run in runs] for _ in range(5)]
    return [
        Measurement(candidate.map, 1e3 * seconds)
        for candidate, seconds in zip(candidates, np.median(rounds, axis=0).tolist(), strict=True)
    ]


def _draw_samples(samples: list[Sample], max_count: int) -> list[Sample]:
    return random.Random(0).sample(samples, min(max_count, len(samples)))
