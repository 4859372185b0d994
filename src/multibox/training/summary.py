"""The logged summary of a run: its dataset, its resolved configuration and its result."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import compress
from math import exp
from textwrap import wrap

from torch import Tensor

from multibox.data.dataset import Dataset
from multibox.data.statistics import MAX_SMALL_BOX_FRACTION, MIN_BOX_SIDE, measure_small_boxes
from multibox.models.config import ModelCard
from multibox.models.metadata import read_card
from multibox.run_directory import Run
from multibox.training.budget import Budget
from multibox.training.data.augmentation import AUGMENTATIONS
from multibox.training.data.crops import OUTER_ZOOM_RANGES
from multibox.training.plan import Plan
from multibox.training.recipes import LENGTH_FIELDS, Recipe
from multibox.training.step import TrainStep
from multibox.training.validation import ValidationResult
from multibox.utils.class_names import format_names

logger = logging.getLogger(__name__)

_MAX_LISTED_ISSUES = 5
_RECIPE_LINE_WIDTH = 90
_RESIZE_DESCRIPTIONS = {
    "stretch": "images are stretched to the input",
    "dynamic": "images keep their aspect ratio, and the input shape follows it",
    "letterbox": "images keep their aspect ratio, and are padded or tiled",
}
_FLIP_DESCRIPTIONS = {
    "auto": "horizontal, for each class once the model detects it in mirrored images",
    "none": "none",
    "horizontal": "horizontal",
    "both": "horizontal and vertical",
}


def log_dataset(dataset: Dataset) -> None:
    train, val = dataset.splits["train"], dataset.splits.get("val", [])
    object_count = sum(len(sample.labels) for sample in train)
    classes = f"{len(dataset.classes):,} class{'es' * (len(dataset.classes) != 1)}"
    training = f"{len(train):,} training images with {object_count:,} objects of {classes}"
    _log_row("Data", f"{training}; {len(val):,} validation images", "--split")
    for issue in dataset.problems[:_MAX_LISTED_ISSUES]:
        logger.warning("%s: %s", issue.file, issue.message)
    if (remaining := len(dataset.problems) - _MAX_LISTED_ISSUES) > 0:
        logger.warning("%d more dataset issues; `multibox check` lists them", remaining)


def log_plan(plan: Plan, train_step: TrainStep) -> None:
    """Log each resolved setting, with the options that change it."""
    card, recipe, distributed = plan.network.card, plan.config.recipe, plan.distributed
    _log_row("Model", f"{card.arch}, from {card.notes['start']}", "--arch, --weights")
    if plan.base_model:
        base_classes = format_names(plan.base_model.card.classes)
        _log_row("Kept", f"{base_classes}, unchanged", "--keep-classes")
        _log_row(
            "Added",
            f"{format_names(card.classes)}, in a new branch that scores lower in unfamiliar scenes",
        )
    if plan.dropped_classes:
        dropped = format_names(plan.dropped_classes)
        logger.warning("The new model will not detect %s; see --keep-classes.", dropped)

    size = "{} x {}".format(*card.size)
    if recipe.crop:
        size += f", trained on object crops at {recipe.crop} x {recipe.crop}"
    elif recipe.first_scale < 1 and train_step.has_dynamic_shapes:
        size += f", resized progressively from {recipe.first_scale:.0%}"
    _log_row("Input", size, "--size")
    _log_row("Resize", _RESIZE_DESCRIPTIONS[card.resize_mode])
    _log_row("Zoom", _describe_zoom(recipe), "--config")
    fraction, side = measure_small_boxes(plan.dataset.splits["train"], card.size)
    if fraction > MAX_SMALL_BOX_FRACTION:
        small_boxes = f"{fraction:.0%} are under {MIN_BOX_SIDE:g} input pixels"
        _log_row("Boxes", f"{small_boxes}; a slower input of {side} resolves them", "--size")
    sides = [(w * h) ** 0.5 for level in card.priors.levels for w, h in level.shapes]
    prior_count = len(plan.network.priors)
    _log_row("Priors", f"{prior_count:,}, {min(sides):.0f} to {max(sides):.0f} pixels", "--priors")

    _log_row("Flip", _FLIP_DESCRIPTIONS[plan.options.flip_mode], "--flip")
    _log_row("NMS", _describe_nms(card), "predict --agnostic-nms")

    recipe_options = "--recipe, --batch, --rate, --mosaic, --freeze, --config"
    _log_row("Recipe", plan.options.recipe_description, recipe_options)
    fields = (
        f"{name}={_format_value(value)}"
        for name, value in asdict(recipe).items()
        if value is not None and name not in LENGTH_FIELDS
    )
    for line in wrap(" ".join(fields), _RECIPE_LINE_WIDTH, break_on_hyphens=False):
        _log_row("", line)

    length = recipe.minutes or recipe.epochs or recipe.steps
    unit = "minute" if recipe.minutes else "epoch" if recipe.epochs else "step"
    resumed = f", resuming from step {train_step.step_count:,}" if train_step.step_count else ""
    _log_row("Length", f"{length:,g} {unit}{'s' * (length != 1)}{resumed}", "--minutes, --epochs")
    device = f"{distributed.device}, {plan.config.runtime.precision}"
    if distributed.world_size > 1:
        device += f", {distributed.world_size} processes"
    if workers := plan.config.runtime.workers:
        device += f", {workers} loader worker{'s' * (workers != 1)}"
    if plan.config.runtime.compile:
        device += ", compiled"
    _log_row("Device", device, "--device, --precision, --workers, --compile")


def warn_if_slow_start(budget: Budget) -> None:
    if budget.seconds and not budget.previous_seconds and budget.elapsed > budget.seconds / 2:
        message = "Start-up took %.0f s of the %.0f s limit; increase --minutes."
        logger.warning(message, budget.elapsed, budget.seconds)


def log_flipped_classes(classes: Sequence[str], probabilities: Tensor | None) -> None:
    """Log the last decision of `--flip auto`, which is `None` if it ran no probe."""
    if probabilities is None:
        text = "none, because the run was too short to test mirrored images"
    elif probabilities.all():
        text = "horizontal, for all classes"
    elif probabilities.any():
        excluded = format_names(list(compress(classes, probabilities == 0)))
        text = f"horizontal, except for images with {excluded}"
    else:
        text = "none, because no class was detected reliably in mirrored images"
    _log_row("Flip", text, "--flip")


def log_result(run: Run, validation: ValidationResult | None) -> None:
    if validation:
        # With `--keep-classes`, the last class is one that this run added.
        scores, threshold = validation.scores, read_card(run.model).get_thresholds()[-1]
        message = "%s %.3f on %d validation images (%s)"
        logger.info(message, scores.map_name, scores.map, scores.images, scores.protocol)
        for warning in scores.cautions:
            logger.warning(warning)
        _log_row("Score", f"predict uses a score threshold of {threshold:g}", "--score")
        _log_row("Report", str(run.report))
    else:
        logger.info("No validation images, so no report; `multibox eval --out` writes one.")
    _log_row("Model", str(run.model))


def _describe_zoom(recipe: Recipe) -> str:
    preset = AUGMENTATIONS[recipe.augmentation]
    if preset.sample_view and not recipe.crop:
        return f"the random crops of the {recipe.augmentation} augmentation"
    identity_fraction = (1 - recipe.outer_zoom) * recipe.identity_zoom
    ranges = {tuple(map(exp, preset.zoom.log_range)): 1 - recipe.outer_zoom - identity_fraction}
    ranges |= {bounds: recipe.outer_zoom * weight for bounds, weight in OUTER_ZOOM_RANGES.items()}
    parts = [f"{p:.0%} at {low:.2f}x to {high:.2f}x" for (low, high), p in ranges.items() if p]
    return ", ".join([f"{identity_fraction:.0%} at 1x", *parts] if identity_fraction else parts)


def _describe_nms(card: ModelCard) -> str:
    if not card.suppression.agnostic:
        return "per class"
    if not card.suppression.class_groups:
        return "class-agnostic, because boxes of different classes do not overlap"
    groups = defaultdict(list)
    for name, group in zip(card.classes, card.suppression.class_groups, strict=True):
        groups[group].append(name)
    names = "; ".join(format_names(group) for group in groups.values() if len(group) > 1)
    return f"class-agnostic among classes that do not overlap: {names}"


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_format_value, value))}]"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _log_row(topic: str, text: str, options: str = "") -> None:
    logger.info("%-8s%s%s", topic, text, options and f"  ({options})")
