"""NMS in standard ONNX operators, for deployments without Python post-processing."""

import re
from copy import deepcopy

import numpy as np
import onnx
from onnx import numpy_helper, parser

from multibox.exporting.card import get_group_offsets
from multibox.inference.engines.layouts import get_input_extent
from multibox.models.config import ModelCard

# The input's width, height, width and height. Otherwise `image_extent` is a constant.
_DYNAMIC_EXTENT = """
    input_shape = Shape(pixels)
    input_sides = Gather(input_shape, extent_axes)
    image_extent = Cast<to = 1>(input_sides)
"""

# Select the K = `top_k` best candidates for each of the R (image, class) rows. The appended
# zeros are for a dynamic input that has fewer than K priors.
_SELECT_CANDIDATES = """
    all_boxes = Pad(boxes, prior_padding)
    all_scores = Pad(scores, prior_padding)
    nonnegative_boxes = Relu(all_boxes)
    clipped_boxes = Min(nonnegative_boxes, image_extent)
    class_scores = Transpose<perm = [0, 2, 1]>(all_scores)
    top_scores, top_priors = TopK(class_scores, top_k)
    flat_priors = Reshape(top_priors, column_shape)
    top_boxes = GatherND<batch_dims = 1>({nms_boxes}, flat_priors)
    padded_boxes = Add(top_boxes, plus_one)
    row_boxes = Reshape(padded_boxes, row_boxes_shape)
    row_scores = Reshape(top_scores, row_scores_shape)
"""

_GREEDY_NMS = """
    zero_scores = Mul(row_scores, zero)
    kept = NonMaxSuppression(row_boxes, row_scores, max_per_class, iou_threshold, score_threshold)
    kept_scores = GatherND(row_scores, kept)
    nms_scores = ScatterND(zero_scores, kept, kept_scores)
"""

# Each iteration keeps the best pending box of every row, and decays the others by their IoU.
_SOFT_NMS = """
    min_corners, max_corners = Split<axis = 2>(row_boxes)
    box_sizes = Sub(max_corners, min_corners)
    areas = ReduceProd<axes = [2]>(box_sizes)
    initial_scores = Transpose<perm = [0, 2, 1]>(row_scores)
    zero_scores = Mul(initial_scores, zero)
    unused_scores, nms_scores = Loop(
        max_per_class, loop_condition, initial_scores, zero_scores
    ) <body = soft_nms_step (
        int64 iteration, bool condition, float[R, K, 1] pending, float[R, K, 1] kept
    ) => (bool next_condition, float[R, K, 1] next_pending, float[R, K, 1] next_kept) {
        next_condition = Identity(condition)
        above_threshold = Greater(pending, score_threshold)
        eligible = Where(above_threshold, pending, zero)
        best_index = ArgMax<axis = 1, keepdims = 0>(eligible)
        best_mask = Hardmax<axis = 1>(eligible)
        best_score = Mul(eligible, best_mask)
        next_kept = Add(kept, best_score)
        remaining = Sub(eligible, best_score)
        best_box = GatherND<batch_dims = 1>(row_boxes, best_index)
        best_row = Unsqueeze(best_box, axis_1)
        best_min, best_max = Split<axis = 2>(best_row)
        best_size = Sub(best_max, best_min)
        best_area = ReduceProd<axes = [2]>(best_size)
        overlap_min = Max(min_corners, best_min)
        overlap_max = Min(max_corners, best_max)
        signed_overlap = Sub(overlap_max, overlap_min)
        overlap_size = Relu(signed_overlap)
        intersection = ReduceProd<axes = [2]>(overlap_size)
        area_sum = Add(areas, best_area)
        union = Sub(area_sum, intersection)
        iou = Div(intersection, union)
        is_overlapping = Greater(iou, iou_threshold)
        decay = Where(is_overlapping, iou, zero)
        penalty = Mul(remaining, decay)
        next_pending = Sub(remaining, penalty)
    }>
"""

# A second pass, across the classes of each group, over the results of per-class NMS.
_AGNOSTIC_NMS = """
    input_length = ReduceMax(image_extent)
    group_shifts = Mul(group_offsets, input_length)
    merged_boxes = Add(padded_boxes, group_shifts)
    merged_scores = Reshape(nms_scores, merged_scores_shape)
    zero_merged_scores = Mul(merged_scores, zero)
    kept_indices = NonMaxSuppression(
        merged_boxes, merged_scores, candidate_count, iou_threshold, score_threshold
    )
    kept_group_scores = GatherND(merged_scores, kept_indices)
    agnostic_scores = ScatterND(zero_merged_scores, kept_indices, kept_group_scores)
"""

# Select the `max_detections` best detections above their class's threshold, padded with zeros.
_SELECT_DETECTIONS = """
    scores_by_class = Reshape({kept_scores}, scores_by_class_shape)
    is_confident = Greater(scores_by_class, class_thresholds)
    final_scores = Where(is_confident, scores_by_class, zero)
    image_scores = Flatten(final_scores)
    detection_scores, detection_indices = TopK(image_scores, max_detections)
    is_valid = Greater(detection_scores, zero)
    valid_counts = Cast<to = 7>(is_valid)
    counts = ReduceSum<keepdims = 0>(valid_counts, axis_1)
    unmasked_labels = Div(detection_indices, top_k)
    labels = Mul(unmasked_labels, valid_counts)
    index_column = Reshape(detection_indices, column_shape)
    valid_column = Reshape(is_valid, column_shape)
    selected_priors = GatherND<batch_dims = 1>(flat_priors, index_column)
    selected_boxes = GatherND<batch_dims = 1>(clipped_boxes, selected_priors)
    corners = Where(valid_column, selected_boxes, zero)
"""

# The output declarations, and the nodes that compute them, for each layout that includes NMS.
_OUTPUTS = {
    "native": (
        """float[batch, {limit}, 4] detection_boxes, float[batch, {limit}] detection_scores,
        int64[batch, {limit}] detection_classes, int64[batch] num_detections""",
        """detection_boxes = Identity(corners)
        detection_classes = Identity(labels)
        num_detections = Identity(counts)""",
    ),
    "ssd": (
        """float[batch, {limit}, 4] detection_boxes, float[batch, {limit}] detection_classes,
        float[batch, {limit}] detection_scores, float[batch] num_detections""",
        """relative_corners = Div(corners, image_extent)
        detection_boxes = Gather<axis = 2>(relative_corners, yxyx_order)
        detection_classes = Cast<to = 1>(labels)
        num_detections = Cast<to = 1>(counts)""",
    ),
}


def append_nms(model: onnx.ModelProto, card: ModelCard) -> onnx.ModelProto:
    """Return a copy of `model` that outputs the detections of default `predict`.

    `card` must come from `make_export_card`. `boxes` and `scores` remain as named intermediate
    tensors, which multibox's engine reads.
    """
    config = card.suppression
    declarations, output_nodes = _OUTPUTS[card.layout]
    stages = [
        _DYNAMIC_EXTENT if card.resize_mode == "dynamic" else "",
        _SELECT_CANDIDATES.format(nms_boxes="clipped_boxes" if config.clip_first else "all_boxes"),
        _SOFT_NMS if config.soft else _GREEDY_NMS,
        _AGNOSTIC_NMS if config.agnostic else "",
        _SELECT_DETECTIONS.format(
            kept_scores="agnostic_scores" if config.agnostic else "nms_scores"
        ),
        output_nodes,
    ]
    nms_graph = parser.parse_graph(f"""
        nms (float[batch, P, 4] boxes, float[batch, P, C] scores)
        => ({declarations.format(limit=config.max_detections)}) {{ {" ".join(stages)} }}""")
    model = deepcopy(model)
    model.graph.node.extend(nms_graph.node)
    used_names = set(re.findall(r"\w+", " ".join(stages)))  # runtimes warn about unused constants
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name)
        for name, value in _make_constants(card).items()
        if name in used_names
    )
    del model.graph.output[:]
    model.graph.output.extend(nms_graph.output)
    return model


def _make_constants(card: ModelCard) -> dict[str, np.ndarray | np.generic]:
    config, class_count = card.suppression, len(card.classes)
    top_k, limit = config.top_k, config.max_detections
    assert top_k
    group_offsets = get_group_offsets(config.get_class_groups(len(card.classes)))
    # Per-class NMS can stop at `limit` only if no later stage removes any of its results.
    max_per_class = config.max_per_class or (top_k if config.agnostic else limit)
    is_dynamic = card.resize_mode == "dynamic"
    return {
        **({} if is_dynamic else {"image_extent": get_input_extent(card)}),
        "extent_axes": np.array([2, 1, 2, 1], np.int64),
        "prior_padding": np.array([0, 0, 0, 0, top_k * is_dynamic, 0], np.int64),
        "zero": np.float32(0),
        "plus_one": np.array([0, 0, config.plus_one, config.plus_one], np.float32),
        "iou_threshold": np.array([config.iou], np.float32),
        "score_threshold": np.array([min(card.get_thresholds())], np.float32),
        "class_thresholds": np.array(card.get_thresholds(), np.float32)[:, None],
        "group_offsets": group_offsets.repeat(top_k)[:, None],
        "top_k": np.array([top_k], np.int64),
        "candidate_count": np.array([class_count * top_k], np.int64),
        "max_detections": np.array([limit], np.int64),
        "max_per_class": np.array(max_per_class if config.soft else [max_per_class], np.int64),
        "loop_condition": np.array(True),
        "axis_1": np.array([1], np.int64),
        "yxyx_order": np.array([1, 0, 3, 2], np.int64),
        "column_shape": np.array([0, -1, 1], np.int64),
        "row_boxes_shape": np.array([-1, top_k, 4], np.int64),
        "row_scores_shape": np.array([-1, 1, top_k], np.int64),
        "merged_scores_shape": np.array([-1, 1, class_count * top_k], np.int64),
        "scores_by_class_shape": np.array([-1, class_count, top_k], np.int64),
    }
