"""Saving the state of a run, in one `.safetensors` file without pickles, and its final results."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
from torch import Tensor

from multibox.evaluation.summary import evaluate_detections
from multibox.evaluation.threshold import select_score_threshold
from multibox.inference.postprocess import suppress_across_classes
from multibox.models.config import ModelCard, Score
from multibox.models.network import Network
from multibox.models.onnx_graph import save_with_graph
from multibox.models.storage import load_tensors, save_network, save_tensors
from multibox.models.transfer import add_branch
from multibox.reports.evaluation import write_evaluation_report
from multibox.reports.gallery import GALLERY_SIZE
from multibox.run_directory import Run
from multibox.training.budget import Budget
from multibox.training.recipes import Recipe
from multibox.training.step import TrainStep
from multibox.training.validation import ValidationResult
from multibox.utils.errors import MultiboxError
from multibox.utils.files import parse_json

# An added class meets more look-alikes in use than in its validation images. Among thresholds of
# equal F1, those up to this value are preferred.
_ADDED_CLASS_THRESHOLD = 0.5
_SCHEDULE_KEY = "course"  # metadata key of the JSON array [recipe, progress, elapsed]
# Recipe fields whose stored keys differ from their names.
_RECIPE_KEYS = {
    "learning_rate": "rate",
    "backbone_lr_factor": "backbone_rate",
    "bias_lr_factor": "bias_rate",
    "ema": "averaging",
}


@dataclass(frozen=True)
class Checkpoint:
    card: ModelCard
    recipe: Recipe  # as first resolved: resuming on another machine must not change it
    state: dict[str, Tensor]  # from `TrainStep.state_dict`
    progress: float
    elapsed: float  # seconds

    def save(self, path: Path) -> None:
        recipe = {_RECIPE_KEYS.get(k, k): v for k, v in msgspec.to_builtins(self.recipe).items()}
        schedule = msgspec.json.encode((recipe, self.progress, self.elapsed)).decode()
        metadata = self.card.to_metadata() | {_SCHEDULE_KEY: schedule}
        save_tensors(self.state, metadata, path, overwrite=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        state, metadata = load_tensors(path)
        if _SCHEDULE_KEY not in metadata:
            raise MultiboxError(f"{path}: expected a training checkpoint, but found a model.")
        text = metadata[_SCHEDULE_KEY]
        stored, progress, elapsed = parse_json(text, tuple[dict[str, Any], float, float], path)
        names = {key: name for name, key in _RECIPE_KEYS.items()}
        recipe = msgspec.convert({names.get(key, key): v for key, v in stored.items()}, Recipe)
        return cls(ModelCard.from_metadata(metadata, path), recipe, state, progress, elapsed)


def save_checkpoint(
    run: Run, train_step: TrainStep, budget: Budget, base_model: Network | None
) -> None:
    """Write the checkpoint, and then the current model."""
    network, progress = train_step.output_network, budget.get_progress(train_step.step_count)
    state = train_step.state_dict()
    checkpoint = Checkpoint(network.card, train_step.recipe, state, progress, budget.elapsed)
    checkpoint.save(run.checkpoint)
    model = add_branch(base_model, network) if base_model else network
    save_network(model, run.model, overwrite=True)


def save_results(
    run: Run,
    network: Network,
    validation: ValidationResult | None,
    base_model: Network | None,
    seconds_left: float,
) -> None:
    """Write the final model and its report. Deleting the checkpoint marks the run as finished."""
    if validation:
        scores, card = validation.scores, network.card
        split = "unreviewed drafts" if any(s.is_draft for s in validation.samples) else "val"
        score = Score(scores.metric, scores.map, split, scores.images)
        results = [suppress_across_classes(d, card.suppression) for d in validation.detections]
        preferred_min = _ADDED_CLASS_THRESHOLD if base_model else 0.0
        threshold = select_score_threshold(validation.samples, results, card.classes, preferred_min)
        network.card = replace(card, score=score, default_score=threshold or card.default_score)
    model = add_branch(base_model, network) if base_model else network
    save_with_graph(model, run.model, overwrite=True)
    if validation:
        samples, detections, metric = validation.samples, validation.detections, scores.metric
        write_evaluation_report(
            run.report,
            evaluate_detections(samples, detections, network.card.classes, metric, network.card),
            title=f"{run.folder.resolve().name}: validation",
            max_thumbnails=_limit_thumbnails(validation, seconds_left),
            history=run.read_history(),
        )
    run.checkpoint.unlink(missing_ok=True)
    run.kept.unlink(missing_ok=True)


def _limit_thumbnails(validation: ValidationResult, seconds_left: float) -> int:
    """Return the size at which the report's two galleries decode in half of `seconds_left`."""
    seconds_per_image = max(validation.seconds / len(validation.samples), 1e-6)
    return int(min(GALLERY_SIZE, max(seconds_left, 0) / (4 * seconds_per_image)))
