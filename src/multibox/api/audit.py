"""The `audit` command: rank the suspected label errors of a dataset."""

import logging
import time
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from multibox.api.load import load
from multibox.auditing.findings import Audit, is_findings_csv, write_findings_csv
from multibox.auditing.ranking import rank_label_errors
from multibox.data.dataset import Dataset, Sample
from multibox.data.merge import DataPaths, get_data_name, load_datasets
from multibox.data.reading import Reading
from multibox.data.repair.images import verify_images
from multibox.data.splits.near_duplicates import find_leaked_samples
from multibox.detections import Detections
from multibox.evaluation.metrics import compute_scores
from multibox.evaluation.predictions import compare_classes, predict_samples, read_detections
from multibox.inference.records import format_record, is_records_file
from multibox.models.training_hashes import TrainingImageHashes
from multibox.training.options import TrainOptions
from multibox.utils.class_names import Classes, Renames, format_names, match_classes
from multibox.utils.dependencies import require_extra
from multibox.utils.errors import MultiboxError
from multibox.utils.files import check_output_file, open_output_file
from multibox.utils.options import Model
from multibox.utils.paths import StrPath

logger = logging.getLogger(__name__)

_MIN_RELIABLE_MAP = 0.3  # below this mAP50, most disagreements are the model's mistakes


class _Predictions(NamedTuple):
    detections: dict[Sample, Detections]  # of the samples that the model was not trained on
    warnings: Sequence[str] = ()
    unknown_classes: Sequence[str] = ()  # the dataset's classes that the model lacks


def audit(
    data: DataPaths,
    model: Model | None = None,
    *,
    minutes: float | None = None,
    epochs: int | None = None,
    detections: StrPath | None = None,
    split: str = "all",
    classes: Classes | None = None,
    rename: Renames | None = None,
    csv: StrPath | None = None,
    out: StrPath | None = None,
    save_detections: StrPath | None = None,
    seed: int = 0,
    device: str = "auto",
    reading: Reading | None = None,
) -> Audit:
    """Rank missing objects, wrong classes, misplaced boxes and duplicates. No label is changed.

    Without `model` or `detections`, models are trained by cross-validation, and then discarded.

    Args:
        data: Dataset directory in any supported format. Several are merged by class name.
        model: Model file, export, run directory, `bundled` or `hf:OWNER/NAME`. Its training images
            and their near-duplicates are checked only for duplicate labels.
        minutes: Time limit for the whole command when it cross-validates. Defaults to 5.
        epochs: Total epochs of cross-validation, instead of `minutes`.
        detections: JSON Lines file from `save_detections`, or from a model that was not trained on
            these images.
        split: Split to audit. Cross-validation trains on every split but the test split.
        classes: Audit only these classes.
        rename: Rename dataset classes, as OLD=NEW. Classes with the same new name are merged.
        csv: Output file with a row for each suspected error, likeliest first.
        out: Output directory for `report.html`.
        save_detections: Output file for the detections, to audit again without training.
        seed: Random seed for the folds and their training.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Defaults to a GPU if one is available.
    """
    start_time = time.monotonic()
    sources = {"model": model, "detections": detections, "minutes": minutes, "epochs": epochs}
    if len(given := [f"--{name}" for name, value in sources.items() if value is not None]) > 1:
        raise MultiboxError(f"{given[0]} cannot be combined with {given[1]}.")
    options = TrainOptions(
        data, minutes=minutes, epochs=epochs, seed=seed, device=device, reading=reading
    )
    _check_outputs(csv, out, save_detections)

    dataset = load_datasets(data, reading, classes=classes, rename=rename)
    dataset.split(split)  # rejects an unknown name before the images are decoded
    dataset = verify_images(dataset, reading=reading)
    samples = dataset.split(split)
    if model is not None:
        predictions = _predict_unseen_samples(model, device, dataset, samples)
    elif detections is not None:
        predictions = _read_predictions(Path(detections), dataset, samples)
    else:
        require_extra("train", "audit without --model")
        from multibox.training.cross_validation import cross_validate

        results = cross_validate(dataset, samples, options, start_time)
        predictions = _Predictions(dict(zip(samples, results, strict=True)))
    by_sample, warnings = predictions.detections, list(predictions.warnings)
    if save_detections is not None:
        with open_output_file(Path(save_detections), is_records_file) as file:
            file.writelines(format_record(s.path, result) for s, result in by_sample.items())

    scores = compute_scores([*by_sample], [*by_sample.values()], dataset.classes, "voc")
    if scores.map < _MIN_RELIABLE_MAP:
        warnings.append(
            f"The model's mAP50 is only {scores.map:.2f}, so it finds few errors. "
            "Use more --minutes, or a more accurate --model."
        )
    if count := len(dataset.problems):
        warnings.append(f"The dataset has problems ({count:,}). Run multibox check to list them.")
    for warning in warnings:
        logger.warning(warning)
    findings = rank_label_errors(samples, by_sample, dataset.classes, predictions.unknown_classes)
    result = Audit(findings, len(by_sample), scores.map, warnings)

    if csv is not None:
        write_findings_csv(Path(csv), findings)
    if out is not None:
        from multibox.reports.audit import write_audit_report

        title = f"{get_data_name(data)}: {split}"
        write_audit_report(Path(out, "report.html"), result, samples, dataset.classes, title=title)
    return result


def _check_outputs(csv: StrPath | None, out: StrPath | None, detections: StrPath | None) -> None:
    if csv is not None:
        check_output_file(Path(csv), is_findings_csv)
    if detections is not None:
        check_output_file(Path(detections), is_records_file)
    if out is not None:
        from multibox.reports.page import check_report_directory

        check_report_directory(Path(out), "audit")


def _predict_unseen_samples(
    model: Model, device: str, dataset: Dataset, samples: list[Sample]
) -> _Predictions:
    """Predict the `samples` that the model was not trained on: it repeats their errors."""
    detector = load(model, classes=dataset.classes, device=device)
    compare_classes("the model", detector.classes, dataset.classes)  # raises if none matches
    matches, warnings = match_classes(dataset.classes, detector.classes), []
    if unknown_classes := list(compress(dataset.classes, (match is None for match in matches))):
        warnings.append(
            "Classes that the model lacks are checked only for duplicate labels: "
            f"{format_names(unknown_classes)}."
        )
    hashes, all_samples = TrainingImageHashes.from_card(detector.card, model), dataset.samples
    if not hashes.digests:
        warnings.append(
            "The model does not record its training images. If they include these, omit --model."
        )
    seen = list(compress(all_samples, hashes.contains_each(all_samples)))
    leaked = find_leaked_samples(dataset, seen, samples) if seen else set()
    if not (unseen := [sample for sample in samples if sample not in leaked]):
        raise MultiboxError(
            f"The model was trained on all {len(samples):,} images or their near-duplicates, so it "
            "has learned their errors. Omit --model to audit them by cross-validation."
        )
    if count := len(samples) - len(unseen):
        warnings.append(
            f"The model was trained on {count:,} of the {len(samples):,} images or their "
            "near-duplicates, so those are checked only for duplicate labels. Omit --model to "
            "audit all of them by cross-validation."
        )
    results = predict_samples(detector, unseen, progress=True)
    return _Predictions(dict(zip(unseen, results, strict=True)), warnings, unknown_classes)


def _read_predictions(path: Path, dataset: Dataset, samples: list[Sample]) -> _Predictions:
    results, warnings = read_detections(path, dataset, samples)
    if not all(((result.scores >= 0) & (result.scores <= 1)).all() for result in results):
        raise MultiboxError(f"{path}: scores must be from 0 to 1.")
    if file_classes := results[0].classes:
        compare_classes(path.name, file_classes, dataset.classes)  # raises if none matches
    return _Predictions(dict(zip(samples, results, strict=True)), warnings)
