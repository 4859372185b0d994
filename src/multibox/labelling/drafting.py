"""Conversion of a model's detections to draft labels, each with an uncertainty estimate."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import numpy as np

from multibox.boxes.nms import greedy_nms
from multibox.boxes.ops import box_iou
from multibox.data.dataset import Sample
from multibox.data.journal import JournalEntry
from multibox.detections import Detections
from multibox.images.decode import read_image
from multibox.inference.pipeline import Message, Pipeline, Result, track_progress
from multibox.inference.predictor import Predictor, capture_error
from multibox.inference.sources import Source
from multibox.labelling.classes import ClassMap
from multibox.labelling.inputs import InputImage
from multibox.utils.errors import MultiboxError

# The save interval bounds the work lost in a crash. It grows with the duration of a save, because
# COCO's single annotation file is rewritten each time.
MIN_SAVE_INTERVAL, MAX_SAVE_INTERVAL = 1.0, 30.0  # seconds
_INTERVAL_PER_SAVE_DURATION = 5

_CANDIDATE_FRACTION = 0.5  # of the score threshold; a higher score may be a missed object
_SAME_OBJECT_IOU = 0.5  # a candidate with this IoU with a draft box is not a missed object
_DUPLICATE_IOU = 0.8  # two draft boxes with this IoU probably cover one object

UNLABELED_REASON = "not labeled"

DraftBatch = list[tuple[Sample, JournalEntry]]


class Draft(NamedTuple):
    detections: Detections
    # The expected fraction of the boxes that need an edit, treating scores as probabilities. It is
    # a fraction so that crowded images do not rank first merely for their number of objects.
    uncertainty: float
    review_reason: str


@dataclass(frozen=True)
class Labeler:
    """Drafts labels with `predictor`, or empty labels if that is None."""

    predictor: Predictor | None
    model_name: str  # for the journal
    class_map: ClassMap

    def draft_images(
        self, images: Sequence[InputImage], save_batch: Callable[[DraftBatch], None]
    ) -> list[MultiboxError]:
        """Draft a label for each image, calling `save_batch` periodically and on exit.

        Returns:
            An error for each image that was skipped because it is unreadable.
        """
        sources = [Source(image.path, image.path, is_video=False) for image in images]
        errors, next_save_time = [], monotonic() + MIN_SAVE_INTERVAL
        batch: DraftBatch = []
        with closing(self._detect(sources)) as results, track_progress(sources) as report_result:
            try:
                for image, result in zip(images, results, strict=True):
                    report_result(result)
                    if isinstance(result, MultiboxError):
                        errors.append(result)
                    elif isinstance(result, Result):
                        batch.append(self._make_record(image, result.found))
                    if batch and (start_time := monotonic()) >= next_save_time:
                        full_batch, batch = batch, []  # a failed save must not be repeated on exit
                        save_batch(full_batch)
                        interval = _INTERVAL_PER_SAVE_DURATION * (monotonic() - start_time)
                        interval = min(max(MIN_SAVE_INTERVAL, interval), MAX_SAVE_INTERVAL)
                        next_save_time = monotonic() + interval
            finally:
                if batch:
                    save_batch(batch)
        return errors

    def map_classes(self, detections: Detections) -> Detections:
        """Relabel `detections` with the dataset's classes."""
        classes, label_map = self.class_map
        labels = np.array([label_map[name] for name in detections.names], np.int64)
        detections = replace(detections, labels=labels, classes=classes)
        if not self.predictor or len(set(label_map.values())) == len(label_map):
            return detections
        # Two classes that are merged may each have a box on the same object.
        boxes, is_valid = detections.boxes[None], np.ones((1, len(labels)), bool)
        iou_threshold = min(self.predictor.suppression.iou, _DUPLICATE_IOU)  # 1 disables NMS
        return detections[greedy_nms(boxes, labels[None], is_valid, iou_threshold, np.inf)[0]]

    def _detect(self, sources: list[Source]) -> Generator[Message]:
        """Yield a result or an error for each source. Results include low-scoring candidates."""
        if self.predictor is None:
            return (capture_error(_make_empty_result, source) for source in sources)
        # NMS never removes a box for a lower-scoring one, so the draft's boxes match `predict`.
        threshold = _CANDIDATE_FRACTION * self.predictor.suppression.score_threshold
        return Pipeline(self.predictor.with_score_threshold(threshold), sources).run()

    def _make_record(
        self, image: InputImage, candidates: Detections
    ) -> tuple[Sample, JournalEntry]:
        draft, threshold = Draft(candidates, 1.0, UNLABELED_REASON), 0.0
        if self.predictor:
            config = self.predictor.suppression
            thresholds = np.array(config.get_thresholds(len(candidates.classes)))
            draft = make_draft(candidates, thresholds, self.predictor.max_detections)
            draft = draft._replace(detections=self.map_classes(draft.detections))
            threshold = config.score_threshold
        detections = draft.detections
        boxes, flags = detections.boxes.astype(np.float64).round(2), np.zeros(len(detections), bool)
        # Detections are in descending order of score, so each class keeps its highest.
        class_scores = {row.name: round(row.score, 2) for row in reversed(list(detections))}
        entry = JournalEntry(
            image.file_name,
            image.source,
            image.sha256,
            self.model_name,
            threshold,
            uncertainty=draft.uncertainty,
            review_reason=draft.review_reason,
            class_scores=class_scores,
            thumbnail=image.thumbnail,
        )
        return Sample(image.path, detections.size, boxes, detections.labels, flags, flags), entry


def make_draft(
    candidates: Detections, class_thresholds: np.ndarray, max_detections: int | None
) -> Draft:
    """Keep the `candidates` above their (classes,) thresholds, and estimate the uncertainty.

    `candidates` are the top `max_detections` detections above a lower threshold.
    """
    thresholds = class_thresholds[candidates.labels].astype(candidates.scores.dtype)
    sizes = candidates.boxes[:, 2:] - candidates.boxes[:, :2]
    is_valid = (sizes > 1.01).all(1)  # VOC cannot represent a one-pixel box
    is_above = candidates.scores > thresholds
    kept = candidates[is_valid & is_above]
    is_near = candidates.scores > _CANDIDATE_FRACTION * thresholds
    missed = candidates[is_valid & is_near & ~is_above]
    missed = missed[box_iou(missed.boxes[:, None], kept.boxes).max(1, initial=0) < _SAME_OBJECT_IOU]
    is_duplicate = np.triu(box_iou(kept.boxes[:, None], kept.boxes) >= _DUPLICATE_IOU, 1).any(0)
    duplicate_count = int(is_duplicate.sum())
    low_confidence_count = int((kept.scores < (1 + class_thresholds[kept.labels]) / 2).sum())
    at_limit = len(candidates) == max_detections and bool(is_above.all())

    missed_count = float(missed.scores.sum())
    edit_count = float(np.where(is_duplicate, 1, 1 - kept.scores).sum()) + missed_count
    uncertainty = 1.0 if at_limit or not len(kept) else edit_count / (len(kept) + missed_count)
    conditions = {
        "no detections": not len(kept),
        "detection limit reached": at_limit,
        f"{low_confidence_count} low-confidence": low_confidence_count,
        f"{len(missed)} possibly missed": len(missed),
        f"{duplicate_count} overlapping": duplicate_count,
    }
    reasons = [reason for reason, applies in conditions.items() if applies]
    return Draft(kept, round(uncertainty, 2), ", ".join(reasons) or "confident")


def _make_empty_result(source: Source) -> Result:
    path = Path(str(source.location))
    size = read_image(path, min_size=(1, 1)).size
    return Result(str(path), Detections(np.empty((0, 4)), np.empty(0), np.empty(0, int), (), size))
