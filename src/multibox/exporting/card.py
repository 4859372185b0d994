"""The card of an export. It specifies the graph to build, and lets `predict` reproduce it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from multibox.inference.postprocess import override_nms_config
from multibox.models.config import ModelCard
from multibox.utils.options import Layout

# For `top_k` and `max_detections` if the model sets none: the output shapes are static.
_DEFAULT_LIMIT = 1000
_GROUP_SPACING = 4  # in input sizes, because unclipped boxes extend beyond the input


def make_export_card(
    card: ModelCard,
    prior_count: int,
    format_name: str,
    *,
    layout: Layout = "native",
    nms: bool = False,
    score: float | None = None,
    max_detections: int | None = None,
) -> ModelCard:
    """Return `card` with the options of `multibox.export`."""
    card = replace(card, layout=layout)
    if score is not None:
        # A `yolo` graph applies only the thresholds in `class_thresholds`.
        class_thresholds = dict.fromkeys(card.classes, score) if layout == "yolo" else {}
        card = replace(
            card, default_score=score, class_thresholds=class_thresholds, branch_thresholds={}
        )
    # In ONNX, multibox reads the scores before the graph applies its thresholds.
    has_thresholds = layout == "ssd" or (layout == "yolo" and card.class_thresholds)
    if score is not None or (has_thresholds and format_name != "ONNX"):
        card = _raise_evaluation_threshold(card)
    if not (nms or layout == "ssd"):
        return card
    config = card.suppression
    if max_detections is not None:
        config = override_nms_config(card, config.score_threshold, max_detections=max_detections)
    top_k = min(config.top_k or max(_DEFAULT_LIMIT, max_detections or 0), prior_count)
    limit = min(config.max_detections or _DEFAULT_LIMIT, top_k * len(card.classes))
    config = config.replace(top_k=top_k, max_detections=limit)
    return replace(card, suppression=config, nms_in_graph=True)


def get_group_offsets(groups: Sequence[int]) -> np.ndarray:
    """Return (C,) box shifts, in input sizes, with which one NMS pass treats groups separately."""
    return _GROUP_SPACING * np.array(groups, np.float32)


def _raise_evaluation_threshold(card: ModelCard) -> ModelCard:
    """Make `eval` stop at the lowest prediction threshold, and drop the mAP measured below it."""
    config = card.suppression.replace(score_threshold=min(card.get_thresholds()))
    return replace(card, suppression=config, score=None)
