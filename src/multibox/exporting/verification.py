"""Numerical verification of an export against its source network, before the file is written."""

from collections.abc import Callable, Sequence

import numpy as np

from multibox.boxes.ops import to_numpy
from multibox.detections import Detections
from multibox.exporting.yolo import apply_class_thresholds
from multibox.images.inputs import generate_test_image
from multibox.images.transforms import resize_image
from multibox.inference.engines.torch_engine import TorchEngine
from multibox.inference.postprocess import override_nms_config, postprocess_batch
from multibox.inference.predictor import preprocess_image
from multibox.inference.sources import find_images
from multibox.models.config import ModelCard
from multibox.models.network import Network
from multibox.utils.errors import MultiboxError
from multibox.utils.paths import StrPath

Outputs = Sequence[np.ndarray]  # (N, P, 4) boxes and (N, P, C) scores

_IMAGE_COUNT = 2
_DYNAMIC_TEST_SIZE = (160, 224)  # odd multiples of 32, unlike the size of conversion
_FLOAT32_TOLERANCE = 1e-3
_FLOAT16_TOLERANCE = 0.05
# Rounding can move a value across a threshold, such as RefineDet's objectness filter.
_MAX_MISMATCHED_PRIOR_FRACTION = 0.001
_MAX_MISMATCHED_DETECTION_FRACTION = 0.05


class DynamicInputError(MultiboxError):
    """A graph with a dynamic input is incorrect, but one with a fixed input may work."""


def load_verification_images(
    card: ModelCard, path: StrPath | None, calibration_images: np.ndarray | None
) -> np.ndarray:
    """Return (N, H, W, 3) network inputs, the last of which is uniform gray.

    The others come from `path`, else from `calibration_images`, else they are synthetic.
    """
    if path is not None:
        images = [preprocess_image(file, card).pixels for file in find_images(path)[:_IMAGE_COUNT]]
    elif calibration_images is not None:
        images = list(calibration_images[:_IMAGE_COUNT])
    else:
        images = [generate_test_image(card.size, seed) for seed in range(_IMAGE_COUNT)]
    return np.stack([*images, np.full_like(images[0], 128)])


def verify_graph(
    format_name: str,
    run_graph: Callable[[np.ndarray], Outputs],
    network: Network,
    images: np.ndarray,
) -> Outputs:
    """Verify and return `run_graph(images)`. A dynamic graph is also verified at another size."""
    is_dynamic = network.card.resize_mode == "dynamic"
    batches = (
        [resize_image(images[0], _DYNAMIC_TEST_SIZE)[None], images] if is_dynamic else [images]
    )
    try:
        for batch in batches:
            outputs = run_graph(batch)
            _verify_outputs(format_name, outputs, network, batch)
    except (MultiboxError, RuntimeError) as error:  # LiteRT raises the latter for a shape mismatch
        if is_dynamic:
            raise DynamicInputError from error
        raise
    return outputs


def _verify_outputs(
    format_name: str, outputs: Outputs, network: Network, images: np.ndarray
) -> None:
    """Raise unless `outputs` match the PyTorch outputs of `network` on `images`.

    An undertrained network can amplify rounding errors, so the tolerance is widened by ten times
    the change in its outputs when 0.001 is added to every pixel.
    """
    engine, name = TorchEngine(network, "cpu"), f"The {format_name} graph"

    def run_network(pixels: np.ndarray) -> list[np.ndarray]:
        boxes, scores = engine.run(pixels)
        if network.card.layout == "yolo":
            scores = apply_class_thresholds(scores.mT, network.card).mT
        return [to_numpy(boxes), to_numpy(scores)]

    expected = run_network(images)
    if [array.shape for array in outputs] != [array.shape for array in expected]:
        raise MultiboxError(f"{name} has incorrect output shapes. No file was written.")
    if _compute_errors(outputs, expected).max() <= _FLOAT32_TOLERANCE:
        return
    perturbed = run_network(images + np.float32(0.001))
    sensitivity = _compute_errors(perturbed, expected).max(1, keepdims=True)
    _verify_close(name, outputs, expected, _FLOAT32_TOLERANCE + 10 * sensitivity)


def verify_float16(format_name: str, outputs: Outputs, expected: Outputs) -> None:
    """Raise unless the float16 `outputs` match the float32 `expected` outputs.

    Boxes of background priors are ignored: they get no box loss, so they can be unstable.
    """
    (boxes, scores), (expected_boxes, expected_scores) = outputs, expected
    is_foreground = expected_scores.max(-1, keepdims=True) > _FLOAT16_TOLERANCE
    masked_outputs = np.where(is_foreground, boxes, expected_boxes), scores
    _verify_close(f"The float16 {format_name} graph", masked_outputs, expected, _FLOAT16_TOLERANCE)


def verify_nms(nms_outputs: Sequence[np.ndarray], raw_outputs: Outputs, card: ModelCard) -> None:
    """Raise unless the in-graph `nms_outputs` match `postprocess_batch` on `raw_outputs`."""
    raw_boxes, raw_scores = raw_outputs
    sizes = [card.size] * len(raw_boxes)
    references = postprocess_batch(raw_boxes, raw_scores, sizes, card, override_nms_config(card))
    for boxes, scores, labels, count, expected in zip(*nms_outputs, references, strict=True):
        actual = Detections(boxes, scores, labels, card.classes, card.size)[:count]
        fraction = max(_measure_unmatched(actual, expected), _measure_unmatched(expected, actual))
        if fraction > _MAX_MISMATCHED_DETECTION_FRACTION:
            raise MultiboxError("The exported NMS differs from multibox's. No file was written.")


def make_unsupported_error(format_name: str, card: ModelCard, reason: str) -> MultiboxError:
    return MultiboxError(
        f"{format_name} does not support this {card.arch} model: {reason}. "
        "No file was written. Export to .onnx instead."
    )


def _verify_close(
    name: str, outputs: Outputs, expected: Outputs, tolerance: float | np.ndarray
) -> None:
    errors = _compute_errors(outputs, expected)
    mismatched_fraction = np.mean(~(errors <= tolerance))  # NaN is a mismatch
    if mismatched_fraction > _MAX_MISMATCHED_PRIOR_FRACTION:
        raise MultiboxError(
            f"{name} differs from the source model for {mismatched_fraction:.1%} of priors, "
            f"by up to {errors.max():.2g}. No file was written."
        )


def _compute_errors(outputs: Outputs, expected: Outputs) -> np.ndarray:
    """Return the (N, P) maximum of the absolute score error and the size-relative box error."""
    (boxes, scores), (expected_boxes, expected_scores) = outputs, expected
    sizes = (expected_boxes[..., 2:] - expected_boxes[..., :2]).max(-1).clip(min=10)
    box_errors = abs(boxes - expected_boxes).max(-1) / sizes
    return np.maximum(abs(scores - expected_scores).max(-1), box_errors)


def _measure_unmatched(detections: Detections, reference: Detections) -> float:
    """Return the fraction of `detections` that have no match in `reference`."""
    is_matched = (
        (detections.labels[:, None] == reference.labels)
        & (abs(detections.scores[:, None] - reference.scores) < 1e-4)
        & (abs(detections.boxes[:, None] - reference.boxes).max(-1) < 0.1)
    ).any(1)
    if len(detections) == len(reference):  # the detection limit breaks ties arbitrarily
        is_matched |= detections.scores - detections.scores.min(initial=1) < 1e-6
    return float(np.sum(~is_matched) / max(len(detections), 1))
