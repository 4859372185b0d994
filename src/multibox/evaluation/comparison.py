"""Comparison of several models on the same images, by a paired bootstrap over the images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from multibox.evaluation.curves import nanmean
from multibox.evaluation.metrics import Scores
from multibox.evaluation.summary import Evaluation

CONFIDENCE = 0.95
MIN_IMAGE_COUNT = 10  # resampling fewer images underestimates the variance too much

_RESAMPLE_COUNT_RANGE = (200, 1000)
_MAX_RESAMPLED_MATCHES = 2e8  # per model, a few seconds; large splits get fewer resamples


@dataclass(frozen=True)
class ComparedModel:
    """One model of a `Comparison`. The intervals are of `scores.map`, at 95% confidence."""

    name: str
    scores: Scores
    interval: tuple[float, float]
    difference: float  # `scores.map` minus that of the best model
    difference_interval: tuple[float, float]
    is_significant: bool  # whether `difference` is more than the noise of choosing these images


@dataclass(frozen=True)
class Comparison:
    """The results of several models on the same images."""

    # In the given order: name, scores, interval, difference, difference_interval, is_significant.
    models: list[ComparedModel]

    @property
    def best_model(self) -> ComparedModel:
        """The model with the highest `scores.map`."""
        return max(self.models, key=lambda model: model.scores.map)

    def to_json(self) -> dict[str, Any]:
        """Return the document that `eval --json` writes."""
        scores = self.best_model.scores
        return {
            "metric": scores.metric,
            "split": scores.split,
            "images": scores.images,
            "best": self.best_model.name,
            "models": [
                {key: value for key, value in vars(model).items() if key != "scores"}
                | model.scores.to_json()
                for model in self.models
            ],
        }


def compare_evaluations(evaluations: Mapping[str, Evaluation]) -> Comparison:
    """Compare each of the named `evaluations`, which have the same samples, with the best one."""
    results = list(evaluations.values())
    image_count, class_count = results[0].scores.images, len(results[0].scores.ap)
    match_count = max(1, *(result.matches.true_positive.size for result in results))
    resample_count = int(np.clip(_MAX_RESAMPLED_MATCHES / match_count, *_RESAMPLE_COUNT_RANGE))
    rng = np.random.default_rng(0)
    resampled_maps = []
    for _ in range(resample_count):
        # All models get the same resample, so the difficulty of its images cancels in differences.
        repeats = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
        row = [nanmean(result.matches.compute_ap(class_count, repeats)) for result in results]
        if None not in row:  # a resample may contain no objects
            resampled_maps.append(row)
    maps = np.array(resampled_maps).T  # (models, resamples)

    best_index = max(range(len(results)), key=lambda index: results[index].scores.map)
    models = []
    for (name, (scores, *_)), values in zip(evaluations.items(), maps, strict=True):
        low, high = _compute_interval(values - maps[best_index])
        difference = scores.map - results[best_index].scores.map
        is_significant = high < 0 and image_count >= MIN_IMAGE_COUNT
        interval = _compute_interval(values)
        models.append(
            ComparedModel(name, scores, interval, difference, (low, high), is_significant)
        )
    return Comparison(models)


def _compute_interval(values: np.ndarray) -> tuple[float, float]:
    """Return the percentile interval, rounded so that floating-point error is no difference."""
    low, high = np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).round(6).tolist()
    return low + 0.0, high + 0.0  # adding 0.0 turns -0.0 into 0.0
