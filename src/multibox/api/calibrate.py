"""The `calibrate` command: choose a score threshold for each class, and store it in a model."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from multibox.api.load import load
from multibox.data.merge import DataPaths, load_datasets
from multibox.data.reading import Reading
from multibox.evaluation.calibration import Calibrator, ClassCalibration, Target
from multibox.evaluation.predictions import compare_classes, predict_samples
from multibox.evaluation.selection import process_readable_samples, select_calibration_samples
from multibox.inference.postprocess import override_nms_config
from multibox.loading import resolve_model_path
from multibox.models.card_editing import copy_with_card, have_same_weights
from multibox.models.metadata import check_model_suffix, get_export_format, read_card
from multibox.models.training_hashes import TrainingImageHashes
from multibox.utils.class_names import Classes, Renames, format_names, match_classes
from multibox.utils.errors import MultiboxError
from multibox.utils.files import check_output_file
from multibox.utils.options import Precision
from multibox.utils.paths import StrPath

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate`."""

    out: Path  # the calibrated model
    split: str
    images: int  # number of calibration images
    # By the model's class name: threshold, objects, precision, recall and lower_bound.
    per_class: dict[str, ClassCalibration]

    @property
    def thresholds(self) -> dict[str, float]:
        """The score threshold of each calibrated class."""
        return {name: result.threshold for name, result in self.per_class.items()}


def calibrate(
    data: DataPaths,
    *,
    model: StrPath,
    out: StrPath,
    min_recall: float | None = None,
    min_precision: float | None = None,
    confidence: float | None = None,
    split: str | None = None,
    classes: Classes | None = None,
    rename: Renames | None = None,
    agnostic_nms: bool | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    reading: Reading | None = None,
) -> Calibration:
    """Choose a score threshold for each class, and store the thresholds in a copy of the model.

    Without `min_recall` or `min_precision`, each class gets the threshold with the best F1.

    Args:
        data: Dataset directory in any supported format. Several are merged by class name.
        model: Model file, run directory or `bundled`.
        out: The `.safetensors` file to write.
        min_recall: The recall that each class must reach on new images.
        min_precision: The precision that each class must reach on new images.
        confidence: The probability that a class meets the target despite sampling error. 0.5 adds
            no margin. Defaults to 0.99, or less for a class whose precision or recall would halve.
        split: Split to calibrate on. Defaults to the validation images. The model's training
            images are always skipped.
        classes: Calibrate only these classes. The others keep their thresholds.
        rename: Rename dataset classes, as OLD=NEW. Classes with the same new name are merged.
        agnostic_nms: Calibrate with NMS across classes, and store that setting. Defaults to the
            model's.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Defaults to a GPU if one is available.
        precision: Defaults to fp16 on a GPU, and to bf16 on a CPU that supports it.
    """
    target = _parse_target(min_recall, min_precision, confidence)
    source, out = resolve_model_path(model), Path(out)
    if get_export_format(source):
        raise MultiboxError(
            f"{source}: the file is an export. Calibrate the .safetensors model, then export that."
        )
    check_model_suffix(out)

    def is_calibrated_copy(path: Path) -> bool:
        # A `--keep-classes` run inherits its base model's `class_thresholds`, but not this note.
        return have_same_weights(path, source) and "calibrated" in read_card(path).notes

    check_output_file(out, is_calibrated_copy)

    dataset = load_datasets(data, reading, classes=classes, rename=rename)
    detector = load(source, device=device, precision=precision)
    card, hashes = detector.card, TrainingImageHashes.from_card(detector.card, source)
    compare_classes("the model", card.classes, dataset.classes)  # raises if no class matches
    config = override_nms_config(card, agnostic_nms=agnostic_nms)
    config = card.suppression.replace(
        iou=config.iou, agnostic=config.agnostic, class_groups=config.class_groups
    )
    # The model's detection limit is not raised as in `evaluate`, because `predict` keeps it.
    predict = partial(
        predict_samples,
        detector,
        iou=config.iou,
        max_detections=config.max_detections,
        agnostic_nms=agnostic_nms,
        progress=True,
    )
    select = partial(select_calibration_samples, split=split, hashes=hashes)
    dataset, selection, detections = process_readable_samples(dataset, select, predict, reading)
    for warning in selection.warnings:
        logger.warning(warning)

    labels = match_classes(card.classes, dataset.classes)
    names = {
        label: name for label, name in zip(labels, card.classes, strict=True) if label is not None
    }
    calibrator = Calibrator(selection.samples, detections, dataset.classes, config.score_threshold)
    results = calibrator.calibrate_classes(list(names), target)
    per_class = {names[label]: result for label, result in results.items()}
    if not per_class:
        raise MultiboxError(
            f"{dataset.root}: split {selection.split!r} has no objects of "
            f"{format_names(names.values())}."
        )
    calibration = Calibration(out, selection.split, len(selection.samples), per_class)
    _warn_about_uncertain_classes(calibration, names.values() if classes else card.classes, target)

    goal = f"{target.measure} {target.value:g}" if target else "the best F1"
    note = f"{format_names(per_class)}, for {goal} on {calibration.images:,} images"
    previous_hashes = TrainingImageHashes.deserialize(card.calibration_hashes)
    card = replace(
        card,
        suppression=config,
        class_thresholds=card.class_thresholds | calibration.thresholds,
        notes=card.notes | {"calibrated": note},
        seen=hashes.serialize(),
        calibration_hashes=previous_hashes.serialize(selection.samples),
    )
    copy_with_card(source, out, card, is_calibrated_copy)
    return calibration


def _parse_target(
    min_recall: float | None, min_precision: float | None, confidence: float | None
) -> Target | None:
    if min_recall is not None and min_precision is not None:
        raise MultiboxError("--min-recall cannot be combined with --min-precision.")
    if confidence is not None and not 0.5 <= confidence < 1:
        raise MultiboxError(f"--confidence must be at least 0.5 and below 1, not {confidence}.")
    if (value := min_precision if min_recall is None else min_recall) is None:
        return None
    target = Target("precision" if min_recall is None else "recall", value, confidence)
    if not 0 < value <= 1:
        raise MultiboxError(f"--min-{target.measure} must be above 0 and at most 1, not {value}.")
    return target


def _warn_about_uncertain_classes(
    calibration: Calibration, requested: Iterable[str], target: Target | None
) -> None:
    if missing := [name for name in requested if name not in calibration.per_class]:
        message = "Classes with no objects in these images keep their threshold: %s."
        logger.warning(message, format_names(missing))
    if target is None:
        return
    results = calibration.per_class.items()
    if uncertain := [name for name, result in results if (result.lower_bound or 0) < target.value]:
        logger.warning(
            "The %s of %s is met on these images, but its lower bound is below %g, so it may not "
            "hold on new ones. Add validation images of these classes.",
            target.measure,
            format_names(uncertain),
            target.value,
        )
