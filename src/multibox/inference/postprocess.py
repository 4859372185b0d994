"""Score thresholding and NMS for a batch, on NumPy arrays or PyTorch tensors."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple, Self

import numpy as np

from multibox.boxes import nms
from multibox.boxes.ops import (
    Array,
    Size,
    clip_boxes,
    find_kth_largest,
    get_namespace,
    is_on_cuda,
    rank_within_groups,
    to_numpy,
)
from multibox.detections import Detections
from multibox.models.config import ModelCard, Suppression
from multibox.utils.errors import MultiboxError
from multibox.utils.options import check_unit_interval

CANDIDATES_PER_DETECTION = 16  # nearly always enough to reach `max_detections` in one NMS pass


class Candidates(NamedTuple):
    """The scored boxes of a batch, flattened into parallel arrays."""

    boxes: Array  # (M, 4) in pixels of the original images
    scores: Array  # (M,)
    labels: Array  # (M,)
    image_indices: Array  # (M,) indices into the batch

    def select_rows(self, indices: Array) -> Self:
        return type(self)(*(column[indices] for column in self))

    def apply_mask(self, mask: Array) -> Self:
        # Boolean indexing synchronizes with the device, so convert the mask to indices once.
        return self.select_rows(get_namespace(mask).where(mask)[0])

    def sort_by_score(self) -> Self:
        return self.select_rows(get_namespace(self.scores).argsort(-self.scores, stable=True))

    def get_group_ids(self) -> Array:
        """Return (M,) ids that are unique to each (class, image) pair."""
        return self.labels * (self.image_indices.max() + 1) + self.image_indices


def override_nms_config(
    card: ModelCard,
    score: float | None = None,
    iou: float | None = None,
    max_detections: int | None = None,
    agnostic_nms: bool | None = None,
) -> Suppression:
    """Return the settings with which `card` predicts. An option of None keeps the model's value.

    `score` applies to every class, so it replaces the model's per-class thresholds.
    """
    check_unit_interval("score", score)
    check_unit_interval("iou", iou)
    if max_detections is not None and max_detections < 1:
        raise MultiboxError(f"max_detections must be at least 1, not {max_detections}.")
    config = card.suppression
    if iou is None:  # an NMS-free model has no IoU threshold that `agnostic_nms` could use
        iou = Suppression().iou if agnostic_nms and config.iou == 1 else config.iou
    raises_limit = (max_detections or 0) > (config.max_detections or config.max_per_class or 0)
    if iou == 1 or raises_limit:  # the per-class limits would cap the result
        config = config.replace(top_k=None, max_per_class=None)
    thresholds = card.get_thresholds() if score is None else (score,)
    return config.replace(
        score_threshold=min(thresholds),
        class_thresholds=thresholds if len(set(thresholds)) > 1 else (),
        iou=iou,
        max_detections=max_detections or config.max_detections,
        agnostic=config.agnostic if agnostic_nms is None else agnostic_nms,
        class_groups=config.class_groups if agnostic_nms is None else (),
    )


def restrict_classes(config: Suppression, labels: Sequence[int], class_count: int) -> Suppression:
    """Return `config` with a threshold that no score exceeds for the classes not in `labels`.

    Those classes do not count toward `max_detections`, but still take part in agnostic NMS.
    """
    thresholds = np.ones(class_count)
    thresholds[labels] = np.take(config.get_thresholds(class_count), labels)
    return config.replace(class_thresholds=tuple(thresholds.tolist()))


def postprocess_batch(
    boxes: Array,
    scores: Array,
    sizes: Sequence[Size],
    card: ModelCard,
    config: Suppression,
    resized_sizes: Sequence[Size] | None = None,
) -> list[Detections]:
    """Convert boxes (N, P, 4) and scores (N, P, C) to detections in images of `sizes`.

    `resized_sizes` is the size of each image in the top left of a padded network input. By default,
    each image fills an input of `card.size`.
    """
    xp = get_namespace(scores)
    batch_size, prior_count, class_count = scores.shape
    flat_scores = scores.reshape(batch_size, -1)
    candidate_mask = _compute_candidate_mask(scores, config).reshape(flat_scores.shape)
    # On a CPU, a batch only amortizes overhead. With many candidates it is several times slower
    # than its images, because each of them waits for the others and the IoUs outgrow the cache.
    if xp is np and batch_size > 1 and np.count_nonzero(candidate_mask) > nms.MAX_SCALAR_BOXES:
        results: list[Detections] = []
        for index, size in enumerate(sizes):
            outputs = boxes[index, None], scores[index, None]
            resized_size = resized_sizes and [resized_sizes[index]]
            results += postprocess_batch(*outputs, [size], card, config, resized_size)
        return results
    extents = xp.asarray([(*size, *size) for size in sizes], dtype=boxes.dtype, device=boxes.device)
    resized_extents = [(*size, *size) for size in resized_sizes or [card.size]]
    scales = extents / xp.asarray(resized_extents, dtype=boxes.dtype, device=boxes.device)

    def run_nms(mask: Array) -> list[Detections]:
        indices = xp.where(mask.reshape(-1))[0]
        box_indices, labels = indices // class_count, indices % class_count
        image_indices = box_indices // prior_count
        corners = boxes.reshape(-1, 4)[box_indices] * scales[image_indices]
        if config.clip_first:
            corners = xp.minimum(corners.clip(min=0), extents[image_indices])
        candidates = Candidates(corners, flat_scores.reshape(-1)[indices], labels, image_indices)
        if resized_sizes:  # a box in the padding would be clipped to no area
            candidates = candidates.apply_mask((corners < extents[image_indices])[:, :2].all(1))
        return _split_by_image(apply_nms(candidates.sort_by_score(), config), sizes, card.classes)

    # A box is never suppressed by one with a lower score. So if the top k candidates already yield
    # `max_detections`, the remaining candidates cannot change the result.
    if config.max_detections and not config.soft:
        k = CANDIDATES_PER_DETECTION * config.max_detections
        candidate_count = int(xp.count_nonzero(candidate_mask))
        while 3 * k * batch_size < candidate_count:
            results = run_nms(candidate_mask & (flat_scores >= find_kth_largest(flat_scores, k)))
            if all(len(result) == config.max_detections for result in results):
                return results
            k *= 8
    return run_nms(candidate_mask)


def filter_detections(detections: Detections, config: Suppression) -> Detections:
    """Apply the thresholds, limit and agnostic NMS of `config` to a result of per-class NMS."""
    boxes, scores, labels = detections.boxes, detections.scores, detections.labels
    candidates = Candidates(boxes, scores, labels, np.zeros_like(labels))
    candidates = _apply_final_filters(
        candidates.apply_mask(scores > config.score_threshold), config
    )
    return _split_by_image(candidates, [detections.size], detections.classes)[0]


def _compute_candidate_mask(scores: Array, config: Suppression) -> Array:
    """Return an (N, P, C) mask of NMS candidates. With ties, a class may exceed `top_k`."""
    # In agnostic NMS, a box below its class's threshold still suppresses lower-scoring ones.
    # Otherwise a high threshold for one class would relabel its objects as another class.
    is_per_class = config.class_thresholds and not config.agnostic
    threshold = _get_class_thresholds(config, scores) if is_per_class else config.score_threshold
    mask, top_k = scores > threshold, config.top_k
    batch_size, prior_count, class_count = scores.shape
    if top_k and get_namespace(scores).count_nonzero(mask) > batch_size * class_count * top_k:
        # Avoid sorting the many candidates that `top_k` would discard.
        min_scores = find_kth_largest(scores.mT.reshape(-1, prior_count), top_k)
        mask &= scores >= min_scores.reshape(batch_size, 1, class_count)
    return mask


def _get_class_thresholds(config: Suppression, scores: Array) -> Array:
    """Return the (C,) thresholds with the array type, dtype and device of `scores`."""
    xp = get_namespace(scores)
    return xp.asarray(config.class_thresholds, dtype=scores.dtype, device=scores.device)


def apply_nms(candidates: Candidates, config: Suppression) -> Candidates:
    """Apply the NMS, class thresholds and limits of `config` to candidates sorted by score."""
    candidates = _limit_per_class(candidates, config.top_k)
    if config.iou < 1 and len(candidates.scores) > 1:
        # NMS can stop at `max_detections` only if no later step removes any of its results.
        is_final = not (config.max_per_class or config.agnostic)
        limit = config.max_detections if is_final else None
        if config.soft:
            candidates = _apply_soft_nms(candidates, config, config.max_per_class or limit)
        else:
            candidates = candidates.apply_mask(_compute_greedy_mask(candidates, config, limit))
    return _apply_final_filters(_limit_per_class(candidates, config.max_per_class), config)


def _apply_final_filters(candidates: Candidates, config: Suppression) -> Candidates:
    if config.agnostic:
        candidates = candidates.apply_mask(_compute_agnostic_mask(candidates, config))
    if config.class_thresholds:
        thresholds = _get_class_thresholds(config, candidates.scores)
        candidates = candidates.apply_mask(candidates.scores > thresholds[candidates.labels])
    if config.max_detections and len(candidates.scores) > config.max_detections:
        ranks = rank_within_groups(candidates.image_indices)
        candidates = candidates.apply_mask(ranks < config.max_detections)
    return candidates


def _limit_per_class(candidates: Candidates, limit: int | None) -> Candidates:
    if limit and len(candidates.scores) > limit:
        return candidates.apply_mask(rank_within_groups(candidates.get_group_ids()) < limit)
    return candidates


def _compute_greedy_mask(candidates: Candidates, config: Suppression, limit: int | None) -> Array:
    """Return an (M,) mask of what per-class NMS keeps, up to at least `limit` boxes per image."""
    boxes, scores, _, image_indices = candidates
    if isinstance(boxes, np.ndarray) and len(scores) <= nms.MAX_SCALAR_BOXES:
        corners = boxes + np.array([0, 0, 1, 1]) if config.plus_one else boxes
        return nms.scalar_nms(corners, candidates.get_group_ids(), config.iou)
    if is_on_cuda(boxes) and len(scores) <= nms.MAX_CUDA_BOXES and not config.plus_one:
        keep_mask = get_namespace(scores).zeros_like(scores, dtype=bool)
        keep_mask[nms.cuda_nms(boxes, candidates.get_group_ids(), scores, config.iou)] = True
        return keep_mask
    indices, boxes, scores, labels = _pad_into_rows(candidates, image_indices, config.plus_one)
    return nms.greedy_nms(boxes, labels, scores > 0, config.iou, limit or inf)[indices]


def suppress_across_classes(detections: Detections, config: Suppression) -> Detections:
    """Apply the class-agnostic stage of NMS, if `config` has one, to per-class NMS's result."""
    if not config.agnostic:
        return detections
    labels = detections.labels
    candidates = Candidates(detections.boxes, detections.scores, labels, np.zeros_like(labels))
    return detections[_compute_agnostic_mask(candidates, config)]


def _compute_agnostic_mask(candidates: Candidates, config: Suppression) -> Array:
    xp, labels = get_namespace(candidates.labels), candidates.labels
    if config.iou == 1 or len(labels) < 2:
        return xp.ones_like(labels, dtype=bool)
    groups = xp.zeros_like(labels)
    if config.class_groups:
        groups = xp.asarray(config.class_groups, device=labels.device)[labels]
    return _compute_greedy_mask(candidates._replace(labels=groups), config, None)


def _apply_soft_nms(candidates: Candidates, config: Suppression, limit: int | None) -> Candidates:
    group_ids = candidates.get_group_ids()
    _, rows = get_namespace(group_ids).unique(group_ids, return_inverse=True)
    indices, boxes, scores, _ = _pad_into_rows(candidates, rows, config.plus_one)
    decayed = nms.soft_nms(boxes, scores, config.iou, config.score_threshold, limit or inf)[indices]
    return candidates._replace(scores=decayed).apply_mask(decayed > 0).sort_by_score()


def _pad_into_rows(
    candidates: Candidates, rows: Array, plus_one: bool
) -> tuple[Array, Array, Array, Array]:
    """Scatter the candidates into zero-padded rows, given the (M,) row index of each.

    Returns their (row, column) indices, boxes (R, K, 4), scores (R, K) and labels (R, K).
    """
    xp, columns = get_namespace(rows), rank_within_groups(rows)
    shape = (6, int(rows.max()) + 1, int(columns.max()) + 1)
    # One plane per coordinate, so that the IoU computation reads contiguous memory.
    planes = xp.zeros(shape, dtype=candidates.boxes.dtype, device=rows.device)
    planes[:4, rows, columns] = candidates.boxes.T
    planes[4, rows, columns] = candidates.scores
    planes[5, rows, columns] = xp.asarray(candidates.labels, dtype=planes.dtype)
    if plus_one:
        planes[2:4] += 1
    return (rows, columns), xp.moveaxis(planes[:4], 0, -1), planes[4], planes[5]


def _split_by_image(
    candidates: Candidates, sizes: Sequence[Size], classes: tuple[str, ...]
) -> list[Detections]:
    boxes, scores, labels, image_indices = map(to_numpy, candidates)
    rows_by_image = [np.flatnonzero(image_indices == index) for index in range(len(sizes))]
    return [
        Detections(clip_boxes(boxes[rows], size), scores[rows], labels[rows], classes, size)
        for rows, size in zip(rows_by_image, sizes, strict=True)
    ]
