"""The `eval` command: evaluate models or detections files on a labeled dataset."""

import logging
from collections.abc import Sequence
from math import prod
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict, Unpack, overload

import numpy as np

from multibox.api.load import load_engine
from multibox.data.dataset import Dataset
from multibox.data.merge import DataPaths, load_datasets, resolve_data_paths
from multibox.data.reading import Reading
from multibox.data.repair.images import verify_images
from multibox.evaluation.comparison import MIN_IMAGE_COUNT, Comparison, compare_evaluations
from multibox.evaluation.inputs import evaluate_input, predict_input, read_input
from multibox.evaluation.metrics import Scores, check_metric
from multibox.evaluation.predictions import (
    compare_classes,
)
from multibox.evaluation.selection import (
    find_training_duplicates,
    list_unused_dataset_warnings,
    process_readable_samples,
    select_samples,
)
from multibox.evaluation.summary import Evaluation
from multibox.inference.detector import Detector
from multibox.models.training_hashes import TrainingImageHashes
from multibox.run_directory import Run
from multibox.utils.class_names import Classes, Renames
from multibox.utils.errors import MultiboxError
from multibox.utils.files import check_output_file, make_json_matcher, read_json, write_json
from multibox.utils.options import Metric, Model, Precision, SizeOption, check_unit_interval
from multibox.utils.paths import StrPath, format_path

logger = logging.getLogger(__name__)

_MAX_THUMBNAILS = 240  # per kind of error, at about 7 kB each
_MAX_THUMBNAIL_SOURCE_PIXELS = 500e6  # per kind of error, a few seconds of decoding


class _Options(TypedDict, total=False):
    """The options of `evaluate` that do not determine its return type."""

    split: str | None
    classes: Classes | None
    rename: Renames | None
    metric: Metric
    score: float | None
    json: StrPath | None
    out: StrPath | None
    iou: float | None
    agnostic_nms: bool | None
    max_detections: int | None
    size: SizeOption | None
    device: str
    precision: Precision
    reading: Reading | None


@overload
def evaluate(
    data: DataPaths,
    model: Model | None = ...,
    *,
    detections: StrPath | None = ...,
    **options: Unpack[_Options],
) -> Scores: ...
@overload
def evaluate(data: DataPaths, model: list[Any], **options: Unpack[_Options]) -> Comparison: ...
@overload
def evaluate(
    data: DataPaths, *, detections: list[Any], **options: Unpack[_Options]
) -> Comparison: ...


def evaluate(
    data: DataPaths,
    model: Model | list[Model] | None = None,
    *,
    detections: StrPath | list[StrPath] | None = None,
    split: str | None = None,
    classes: Classes | None = None,
    rename: Renames | None = None,
    metric: Metric = "voc",
    score: float | None = None,
    json: StrPath | None = None,
    out: StrPath | None = None,
    iou: float | None = None,
    agnostic_nms: bool | None = None,
    max_detections: int | None = None,
    size: SizeOption | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    reading: Reading | None = None,
) -> Scores | Comparison:
    """Compute the mAP, precision and recall of models or detections files on a labeled dataset.

    Args:
        data: Dataset directory in any supported format. Several are merged by class name.
        model: Model file, export, run directory or `hf:OWNER/NAME`. Defaults to `bundled`.
            Several are compared on the same images.
        detections: JSON Lines file in the format of `predict --json`, instead of a model.
            Several are compared.
        split: Split to evaluate. Defaults to test, else val, else all, excluding the model's
            training and calibration images, and near-duplicates of its training images.
        classes: Evaluate only these classes of the dataset.
        rename: Rename dataset classes, as OLD=NEW. Classes with the same new name are merged.
        metric: The protocol of `map` and of comparisons. `voc` is mAP50 by area under the curve,
            `voc07` is 11-point mAP50, and `coco` is mAP50-95.
        score: Score threshold for precision, recall and errors. Defaults to the model's thresholds.
        json: Output file for the metrics, curves and errors.
        out: Output directory for `report.html`; with several models, for `1/report.html` and so on.
        iou: IoU threshold for NMS; 1 disables NMS. Defaults to the model's.
        agnostic_nms: Apply NMS across classes. By default, the model's setting applies to
            precision, recall and errors, but not to AP.
        max_detections: Maximum detections per image. Defaults to the model's limit, raised if the
            dataset needs more.
        size: The input size of a transformers model, as in 640 or 640x480.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Defaults to a GPU if one is available.
        precision: Defaults to fp16 on a GPU, bf16 on a capable CPU, and fp32 for transformers.
    """
    check_metric(metric)
    check_unit_interval("--score", score)
    model_options = {
        "--model": model,
        "--iou": iou,
        "--agnostic-nms": agnostic_nms,
        "--max-detections": max_detections,
        "--size": size,
    }
    for option, value in model_options.items():
        if detections is not None and value is not None:
            raise MultiboxError(f"{option} cannot be combined with --detections.")
    source = model if detections is None else detections
    is_comparison = isinstance(source, list | tuple)
    sources = _name_sources(source if isinstance(source, list | tuple) else [source])
    report_directories = _check_outputs(json, out, len(sources))

    dataset = load_datasets(data, reading, classes=classes, rename=rename)
    if detections is None:
        detectors = [  # a text-prompted model takes the dataset's classes as its prompts
            Detector(load_engine(item, device, precision, dataset.classes, size))
            for item in sources.values()
        ]
        cards = [detector.card for detector in detectors]
        # Every model is evaluated on the images that none of them was trained on.
        all_hashes = map(TrainingImageHashes.from_card, cards, sources.values(), strict=True)
        hashes = TrainingImageHashes(frozenset().union(*(item.digests for item in all_hashes)))
        calibration_hashes = TrainingImageHashes.deserialize(
            b"".join(card.calibration_hashes for card in cards)
        )
        class_warnings = [
            compare_classes(
                name if is_comparison else "the model",
                card.classes,
                dataset.classes,
                is_subset=bool(classes),
            )
            for name, card in zip(sources, cards, strict=True)
        ]
        dataset, selection, inputs = process_readable_samples(
            dataset,
            lambda dataset: select_samples(dataset, split, hashes, calibration_hashes),
            lambda samples: [
                predict_input(detector, samples, score, iou, agnostic_nms, max_detections, warnings)
                for detector, warnings in zip(detectors, class_warnings, strict=True)
            ],
            reading,
        )
    else:
        selection = select_samples(dataset, split, hashes := TrainingImageHashes())
        if reading and reading.skip_unreadable:
            dataset = verify_images(dataset, [selection.split], reading)
            selection = select_samples(dataset, split, hashes)
        inputs = [
            read_input(Path(path), dataset, selection, bool(classes)) for path in sources.values()
        ]

    warnings = selection.warnings + list_unused_dataset_warnings(
        resolve_data_paths(data), selection
    )
    if is_comparison and len(selection.samples) < MIN_IMAGE_COUNT:
        warnings.append(f"No difference is significant on fewer than {MIN_IMAGE_COUNT} images.")
    selection = selection._replace(warnings=warnings)
    leaked = find_training_duplicates(dataset, selection.samples, hashes)
    evaluations = {
        name: evaluate_input(item, dataset, selection, leaked, metric, score, bool(hashes.digests))
        for name, item in zip(sources, inputs, strict=True)
    }
    all_scores = [evaluation.scores for evaluation in evaluations.values()]
    for warning in dict.fromkeys(warning for scores in all_scores for warning in scores.cautions):
        logger.warning(warning)
    result = compare_evaluations(evaluations) if is_comparison else all_scores[0]
    if json is not None:
        write_json(Path(json), result.to_json(), _is_result_file)
    for directory, name in zip(report_directories, sources, strict=False):
        _write_report(directory, evaluations[name], dataset, sources[name])
    return result


def get_report_directories(output_directory: StrPath | None, model_count: int) -> list[Path]:
    """Return the directory of each model's report, or no directories if there is no `--out`."""
    if output_directory is None:
        return []
    names = [str(number) for number in range(1, model_count + 1)] if model_count > 1 else [""]
    return [Path(output_directory, name) for name in names]


def _name_sources(sources: Sequence[Any]) -> dict[str, Any]:
    """Return the models or detections files by display name."""
    names = [
        format_path(source) if isinstance(source, str | PathLike) else f"model {number}"
        for number, source in enumerate(sources, 1)
    ]
    if not names:
        raise MultiboxError("The list of models or detections files is empty.")
    # A source that is listed twice, such as to check the intervals, keeps both of its rows.
    names = [f"{name} ({i + 1})" if name in names[:i] else name for i, name in enumerate(names)]
    return dict(zip(names, sources, strict=True))


def _is_result_file(path: Path) -> bool:
    is_scores = make_json_matcher("metric", "split", "images", "map", "ap", "objects", "notes")
    is_comparison = make_json_matcher("metric", "split", "images", "best", "models")
    return is_scores(path) or is_comparison(path)


def _check_outputs(json: StrPath | None, out: StrPath | None, model_count: int) -> list[Path]:
    """Raise if an output cannot be written. Return the report directories."""
    if json is not None:
        check_output_file(Path(json), _is_result_file)
    directories = get_report_directories(out, model_count)
    if out is not None:
        from multibox.reports.page import check_report_directory

        for directory in {Path(out), *directories}:
            check_report_directory(directory, "evaluation")
    return directories


def _write_report(
    directory: Path, evaluation: Evaluation, dataset: Dataset, source: Model | None
) -> None:
    """Write `report.html`, with training curves if `source` is in a run directory."""
    from multibox.reports.evaluation import write_evaluation_report
    from multibox.reports.gallery import GALLERY_SIZE

    name, run = "The bundled model" if source is None else "In-memory network", None
    if isinstance(source, str | PathLike):
        name, run = Path(source).absolute().name, Run.from_model_path(source)
    settings = read_json(run.settings, dict) if run and run.settings.is_file() else {}
    mean_pixels = fmean(prod(sample.size) for sample in evaluation.analysis.samples)
    affordable_count = _MAX_THUMBNAIL_SOURCE_PIXELS / mean_pixels
    write_evaluation_report(
        directory / "report.html",
        evaluation,
        title=f"{name} on {dataset.root.resolve().name}: {evaluation.scores.split}",
        max_thumbnails=int(np.clip(affordable_count, GALLERY_SIZE, _MAX_THUMBNAILS)),
        history=run.read_history() if run else None,
        history_metric=settings.get("metric"),
    )
