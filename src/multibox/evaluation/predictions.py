"""The detections to evaluate: predicted by a detector, or read from a JSON Lines file."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from multibox.data.dataset import Dataset, Sample
from multibox.detections import Detections
from multibox.inference.detector import Detector
from multibox.inference.predictor import raise_if_error
from multibox.inference.records import read_records
from multibox.models.config import Suppression
from multibox.utils.class_names import format_names, match_classes
from multibox.utils.errors import MultiboxError
from multibox.utils.paths import count_common_suffix, split_path
from multibox.utils.terminal import create_progress_bar


def predict_samples(
    detector: Detector,
    samples: Sequence[Sample],
    *,
    score: float | None = None,
    iou: float | None = None,
    max_detections: int | None = None,
    agnostic_nms: bool | None = False,
    progress: bool = False,
) -> list[Detections]:
    """Run `detector` on `samples` at `score`, by default the model's minimum score threshold.

    NMS is per class by default, as the AP protocols assume, even if the model's is class-agnostic.
    Unless `max_detections` is given, the model's limit is raised if the samples need it.
    """
    nms_config = detector.card.suppression
    limit = _get_raised_limit(nms_config, samples) if max_detections is None else max_detections
    paths = [sample.path for sample in samples]
    score = nms_config.score_threshold if score is None else score
    stream = detector.stream(
        paths, score=score, iou=iou, max_detections=limit, agnostic_nms=agnostic_nms
    )
    with create_progress_bar() if progress else nullcontext() as bar:
        results = bar.track(stream, len(paths), description="Detecting") if bar else stream
        return list(map(raise_if_error, results))


def describe_postprocessing(
    nms_config: Suppression, samples: Sequence[Sample], max_detections: int | None
) -> str:
    """Describe the score threshold, NMS IoU and detection limit that `predict_samples` uses."""
    raised_limit = None if max_detections else _get_raised_limit(nms_config, samples)
    limit = max_detections or raised_limit or nms_config.max_detections
    unit = "image" if limit else "class and image"
    limit = limit or nms_config.max_per_class
    limit_text = f"at most {limit:,} detections per {unit}" if limit else "no detection limit"
    return (
        f"Score threshold {nms_config.score_threshold:g}, "
        f"{'class-agnostic ' * nms_config.agnostic}NMS IoU {nms_config.iou:g}, "
        f"{limit_text}{' (raised to fit the data)' if raised_limit else ''}."
    )


def compare_classes(
    source_name: str,
    source_classes: Sequence[str],
    data_classes: Sequence[str],
    *,
    is_subset: bool = False,
) -> list[str]:
    """Match classes by name, and return warnings about unmatched ones. Raise if none matches.

    `is_subset` means that the user selected `data_classes`, so other classes are expected.
    """
    labels = dict(zip(source_classes, match_classes(source_classes, data_classes), strict=True))
    matched = set(labels.values()) - {None}
    if not matched:
        raise MultiboxError(
            f"No class of {source_name} ({format_names(source_classes)}) matches a class of the "
            f"dataset ({format_names(data_classes)}). Use --rename OLD=NEW to rename the latter."
        )
    warnings = []
    if missing := [name for label, name in enumerate(data_classes) if label not in matched]:
        warnings.append(
            f"Classes missing from {source_name}, whose objects count as false negatives: "
            f"{format_names(missing)}."
        )
    if not is_subset and (extra := [name for name, label in labels.items() if label is None]):
        warnings.append(
            f"Classes of {source_name} that are not in the dataset, and are not evaluated: "
            f"{format_names(extra)}."
        )
    return warnings


def read_detections(
    path: Path, dataset: Dataset, samples: Sequence[Sample]
) -> tuple[list[Detections], list[str]]:
    """Return the detections of each of `samples` from the file at `path`, and any warnings.

    A record belongs to the image of `dataset` whose path shares the longest suffix with its
    `image` field. An image without a record has no detections.
    """
    records = read_records(path)
    by_file_name = defaultdict(list)
    for sample in dataset.samples:
        parts = split_path(sample.path.absolute())
        by_file_name[parts[-1:]].append((parts, sample))

    selected = set(samples)
    candidates = defaultdict(list)  # per sample: (common suffix length, detections)
    for image, result in records:
        parts = split_path(image)
        lengths = {
            sample: count_common_suffix(parts, sample_parts)
            for sample_parts, sample in by_file_name.get(parts[-1:], ())
        }
        longest = max(lengths.values(), default=0)
        best = [sample for sample in lengths if lengths[sample] == longest and sample in selected]
        if len(best) > 1:
            raise MultiboxError(f"{path}: {image!r} could be {best[0].path} or {best[1].path}.")
        if best:
            candidates[best[0]].append((longest, result))
    if records and not candidates:
        raise MultiboxError(
            f"{path}: none of its images, such as {records[0][0]!r}, matches an evaluated image, "
            f"such as {samples[0].path}. Use --split to evaluate another split."
        )

    classes = records[0][1].classes if records else ()
    empty = np.empty((0, 4)), np.empty(0), np.empty(0, np.int64)
    detections = [
        _select_record(path, sample, candidates[sample])
        if sample in candidates
        else Detections(*empty, classes, sample.size)
        for sample in samples
    ]
    if not (missing := [sample for sample in samples if sample not in candidates]):
        return detections, []
    return detections, [
        f"{path.name} has no record for {len(missing):,} of the {len(samples):,} images, such as "
        f"{missing[0].path.name}. They are evaluated as having no detections."
    ]


def _get_raised_limit(nms_config: Suppression, samples: Sequence[Sample]) -> int | None:
    """Return twice the highest object count per image, or None if the model's limit covers it."""
    required = 2 * max((len(sample.labels) for sample in samples), default=0)
    model_limit = nms_config.max_detections or nms_config.max_per_class
    return required if model_limit and required > model_limit else None


def _select_record(
    path: Path, sample: Sample, candidates: list[tuple[int, Detections]]
) -> Detections:
    """Return the only candidate with the longest common path suffix, checking its image size."""
    longest = max(length for length, _ in candidates)
    result, *ties = (result for length, result in candidates if length == longest)
    if ties:
        raise MultiboxError(f"{path}: {1 + len(ties)} records match the image {sample.path}.")
    if result.size not in (sample.size, (0, 0)):
        raise MultiboxError(
            f"{path}: the record for {sample.path} gives the size {result.size[0]} x "
            f"{result.size[1]}, but the image is {sample.size[0]} x {sample.size[1]}."
        )
    return result
