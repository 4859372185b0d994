"""The `ssd` layout for LiteRT, which appends NMS to a converted and possibly quantized graph.

It uses built-in operators. TensorFlow's own SSD models end in `TFLite_Detection_PostProcess`, but
in LiteRT 2.3 with N > 1 threads, that operator drops every detection of class index N.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from multibox.exporting.card import get_group_offsets
from multibox.exporting.litert_graph import BOOL, FLOAT, INT, GraphEditor
from multibox.inference.engines.layouts import (
    SSD_OUTPUTS,
    PaddedDetections,
    decode_ssd_outputs,
    get_input_extent,
)
from multibox.inference.postprocess import CANDIDATES_PER_DETECTION
from multibox.models.config import ModelCard

_MIN_CANDIDATE_COUNT = 4096
_IOU_MARGIN = 1e-6  # the NMS operator suppresses at an IoU equal to its threshold; multibox, above


class _Candidates(NamedTuple):
    """The tensor indices of M rows. A row with a score of zero is padding."""

    boxes: int  # (M, 4) y0, x0, y1, x1 as fractions of the input size
    scores: int  # (M,)
    labels: int  # (M,) int32


def make_ssd_card(card: ModelCard) -> ModelCard:
    """Remove the NMS settings of `card` that this graph lacks. They rarely change a result."""
    config = card.suppression.replace(top_k=None, max_per_class=None, plus_one=False)
    return replace(card, suppression=config)


def append_ssd_outputs(model: bytes, card: ModelCard) -> bytes:
    """Replace the outputs `boxes` and `scores` with the detections of default `predict`."""
    editor, config = GraphEditor(model), card.suppression
    limit = config.max_detections
    assert limit
    candidates = _select_candidates(editor, card, CANDIDATES_PER_DETECTION * limit)
    # The stages of `postprocess.apply_nms`: per class, then per group, then the thresholds.
    if config.iou < 1:
        candidates = _apply_nms(editor, candidates, card, range(len(card.classes)))
        if config.agnostic:
            groups = config.get_class_groups(len(card.classes))
            candidates = _apply_nms(editor, candidates, card, groups)
    thresholds = editor.gather(editor.add_constant(card.get_thresholds()), candidates.labels)
    is_confident = editor.apply_elementwise("GREATER", candidates.scores, thresholds, dtype=BOOL)
    scores, indices = editor.select_top(editor.apply_mask(candidates.scores, is_confident), limit)

    scores = editor.reshape(scores, 1, limit)
    is_valid = editor.apply_elementwise("GREATER", scores, editor.add_constant([0]), dtype=BOOL)
    boxes = editor.reshape(editor.gather(candidates.boxes, indices), 1, limit, 4)
    boxes = editor.apply_mask(
        editor.clip_to_unit_range(boxes), editor.reshape(is_valid, 1, limit, 1)
    )
    labels = editor.apply_elementwise("CAST", editor.gather(candidates.labels, indices))
    count = editor.add_tensor([1], FLOAT)
    valid_counts = editor.apply_elementwise("CAST", is_valid)
    editor.add_operator("SUM", [valid_counts, editor.add_constant([1], INT)], [count])
    outputs = boxes, editor.apply_mask(labels, is_valid), scores, count
    editor.set_outputs(dict(zip(SSD_OUTPUTS, outputs, strict=True)))
    return editor.serialize()


def run_ssd_model(model: bytes, card: ModelCard, images: np.ndarray) -> PaddedDetections:
    """Run `model` on (N, H, W, 3) `images`. Like SSD applications, read its outputs by position."""
    interpreter = Interpreter(model_content=model)
    interpreter.allocate_tensors()

    def run_image(image: np.ndarray) -> list[np.ndarray]:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image[None])
        interpreter.invoke()
        return [interpreter.get_tensor(item["index"]) for item in interpreter.get_output_details()]

    outputs = zip(*map(run_image, images), strict=True)
    return decode_ssd_outputs(list(map(np.concatenate, outputs)), card)


def _select_candidates(editor: GraphEditor, card: ModelCard, min_count: int) -> _Candidates:
    """Return the (prior, class) pairs with the highest scores."""
    _, prior_count, class_count = editor.get_shape(editor.get_output("scores"))
    count = min(max(min_count, _MIN_CANDIDATE_COUNT), prior_count * class_count)
    flat_scores = editor.reshape(editor.get_output("scores"), prior_count * class_count)
    scores, indices = editor.select_top(flat_scores, count)
    priors, labels = (
        editor.apply_elementwise(name, indices, editor.add_constant([class_count], INT), dtype=INT)
        for name in ("FLOOR_DIV", "FLOOR_MOD")
    )
    boxes = editor.gather(editor.reshape(editor.get_output("boxes"), prior_count, 4), priors)
    boxes = editor.apply_elementwise("DIV", boxes, editor.add_constant(get_input_extent(card)))
    boxes = editor.gather(boxes, editor.add_constant([1, 0, 3, 2], INT), axis=1)
    if card.suppression.clip_first:
        boxes = editor.clip_to_unit_range(boxes)
    return _Candidates(boxes, scores, labels)


def _apply_nms(
    editor: GraphEditor, candidates: _Candidates, card: ModelCard, groups: Sequence[int]
) -> _Candidates:
    """Run greedy NMS within groups of classes. `groups` has the group index of each class."""
    [row_count] = editor.get_shape(candidates.scores)
    offsets = editor.add_constant(get_group_offsets(groups)[:, None])
    shifts = editor.gather(offsets, candidates.labels)
    threshold = editor.add_constant([min(card.get_thresholds())])
    is_candidate = editor.apply_elementwise("GREATER", candidates.scores, threshold, dtype=BOOL)
    # The operator orders equal scores arbitrarily. The rows are sorted, so it gets ranks instead.
    priorities = editor.apply_mask(editor.add_constant(range(row_count, 0, -1)), is_candidate)
    inputs = [
        editor.apply_elementwise("ADD", candidates.boxes, shifts),
        priorities,
        editor.add_constant(row_count, INT),
        editor.add_constant(min(card.suppression.iou + _IOU_MARGIN, 1)),
        editor.add_constant(0),
    ]
    indices, kept_count = editor.add_tensor([row_count], INT), editor.add_tensor([], INT)
    editor.add_operator("NON_MAX_SUPPRESSION_V4", inputs, [indices, kept_count])
    kept = _Candidates(*(editor.gather(column, indices) for column in candidates))
    row_indices = editor.add_constant(range(row_count), INT)
    is_valid = editor.apply_elementwise("LESS", row_indices, kept_count, dtype=BOOL)
    return kept._replace(scores=editor.apply_mask(kept.scores, is_valid))
