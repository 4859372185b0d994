"""The steps of `evaluate` for one model or detections file."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from multibox.data.dataset import UNREADABLE_IMAGE, Dataset, Sample
from multibox.detections import Detections
from multibox.evaluation.metrics import compute_scores
from multibox.evaluation.predictions import (
    compare_classes,
    describe_postprocessing,
    predict_samples,
    read_detections,
)
from multibox.evaluation.selection import (
    Selection,
)
from multibox.evaluation.summary import Evaluation, evaluate_detections
from multibox.inference.detector import Detector
from multibox.inference.postprocess import override_nms_config
from multibox.models.config import ModelCard, Suppression
from multibox.utils.options import Metric

_AS_GIVEN_NOTE = "Detections are evaluated as given, with no score threshold or detection limit."


class EvaluationInput(NamedTuple):
    """The detections of one model or file, and how they were produced."""

    detections: list[Detections]  # one per selected sample
    card: ModelCard | None  # with the NMS that remains to be applied for the operating point
    postprocessing_note: str
    warnings: list[str]


def predict_input(
    detector: Detector,
    samples: list[Sample],
    score: float | None,
    iou: float | None,
    agnostic_nms: bool | None,
    max_detections: int | None,
    warnings: list[str],
) -> EvaluationInput:
    """Run `detector` with the options of `evaluate`. The result includes `warnings`."""
    card = detector.card
    min_score = min(card.suppression.score_threshold, 1 if score is None else score)
    graph_threshold = card.suppression.score_threshold
    if (
        card.nms_in_graph or card.layout != "native"
    ) and graph_threshold > Suppression().score_threshold:
        warnings = [
            *warnings,
            f"This export outputs no score below {graph_threshold:g}, so its mAP is lower than its "
            "source's; precision and recall are comparable. To compare mAP, export with "
            "--score 0.01.",
        ]
    iou = override_nms_config(card, iou=iou, agnostic_nms=agnostic_nms).iou
    config = card.suppression.replace(
        score_threshold=min_score, iou=iou, agnostic=bool(agnostic_nms)
    )
    detections = predict_samples(
        detector,
        samples,
        score=min_score,
        iou=iou,
        max_detections=max_detections,
        agnostic_nms=config.agnostic,
        progress=True,
    )
    note = describe_postprocessing(config, samples, max_detections)
    config = config.replace(agnostic=card.suppression.agnostic and agnostic_nms is None)
    return EvaluationInput(detections, replace(card, suppression=config), note, warnings)


def read_input(
    path: Path, dataset: Dataset, selection: Selection, is_subset: bool
) -> EvaluationInput:
    """Read a detections file. For `is_subset`, see `compare_classes`."""
    detections, warnings = read_detections(path, dataset, selection.samples)
    if file_classes := detections[0].classes:
        warnings[:0] = compare_classes(
            path.name, file_classes, dataset.classes, is_subset=is_subset
        )
    return EvaluationInput(detections, None, _AS_GIVEN_NOTE, warnings)


def evaluate_input(
    item: EvaluationInput,
    dataset: Dataset,
    selection: Selection,
    leaked: set[Sample],
    metric: Metric,
    score: float | None,
    has_training_hashes: bool,
) -> Evaluation:
    """Evaluate `item`, and add the notes and warnings that qualify its scores."""
    samples, classes = selection.samples, dataset.classes
    evaluation = evaluate_detections(samples, item.detections, classes, metric, item.card, score)
    scores = evaluation.scores
    notes, warnings = [item.postprocessing_note, *scores.notes], selection.warnings + item.warnings
    if leaked:
        verb = "has" if len(leaked) == 1 else "have"
        warning = (
            f"{len(leaked):,} of the {len(samples):,} images of split {selection.split!r} {verb} "
            "a near-duplicate in the training data, so the mAP is likely to be optimistic."
        )
        if indices := [index for index, sample in enumerate(samples) if sample not in leaked]:
            subset = [samples[i] for i in indices], [item.detections[i] for i in indices]
            subset_map = compute_scores(*subset, classes, metric).map
            warning += f" Without them, {scores.map_name} is {subset_map:.3f}."
        warnings.append(warning)
    if not has_training_hashes:
        notes.append("No training images are recorded, so none are skipped.")
    if count := len(dataset.problems):
        notes.append(f"The dataset has problems ({count:,}). Run multibox check to list them.")
    if count := sum(issue.kind == UNREADABLE_IMAGE for issue in dataset.problems):
        warnings.append(f"Unreadable images skipped: {count:,}.")
    scores = replace(scores, split=selection.split, notes=tuple(notes), cautions=tuple(warnings))
    return evaluation._replace(scores=scores)
