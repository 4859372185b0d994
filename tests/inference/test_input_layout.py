from dataclasses import replace
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.inference import BlobEngine, draw_blobs, make_card

from multibox import Detector
from multibox.images.encode import encode_image
from multibox.inference.input_layout import (
    MAX_INPUT_AREA,
    MAX_RESIZED_AREA,
    choose_layout,
    list_candidate_layouts,
)
from multibox.models.config import TrainingScale

VGA = (640, 480)
SQUARE_CARD = replace(make_card((320, 320)), resize_mode="dynamic")
VGA_CARD = replace(SQUARE_CARD, size=(256, 192), training_scale=TrainingScale(VGA, VGA, VGA))
SMALL_OBJECT_CARD = replace(
    VGA_CARD, training_scale=TrainingScale(VGA, VGA, VGA, {"red": 0.05}, large_object_length=0.08)
)
sizes = st.tuples(st.integers(1, 20_000), st.integers(1, 20_000))


@pytest.mark.parametrize(
    ("image_size", "expected"),
    [
        ((500, 500), (320, 320)),
        ((4032, 3024), (352, 288)),
        ((3024, 4032), (288, 352)),
        ((1500, 1000), (384, 256)),
        ((1920, 1080), (416, 224)),
        ((1080, 1920), (224, 416)),
    ],
)
def test_camera_frame_fills_an_input_of_at_most_the_model_area(image_size, expected):
    assert choose_layout(SQUARE_CARD, image_size) == (expected, expected)


@pytest.mark.parametrize("card", [VGA_CARD, VGA_CARD.with_fixed_input()])
@pytest.mark.parametrize(
    ("image_size", "expected_scale"),
    [
        (VGA, 0.4),
        ((1920, 480), 0.4),  # three side by side
        ((3840, 960), 0.2),  # the same at twice the resolution
        ((213, 480), 0.4),  # an upright strip
        ((426, 960), 0.2),
        ((640, 1440), 0.4),  # three stacked
        ((640, 160), 0.4),
        ((1280, 960), 0.2),
    ],
)
def test_objects_keep_their_training_scale(card, image_size, expected_scale):
    resized_size = choose_layout(card, image_size).resized_size
    np.testing.assert_allclose(np.divide(resized_size, image_size), expected_scale, rtol=0.01)


@pytest.mark.parametrize("card", [SQUARE_CARD, SMALL_OBJECT_CARD, VGA_CARD.with_fixed_input()])
@given(sizes)
def test_any_image_keeps_its_aspect_ratio_in_a_bounded_input(card, image_size):
    for input_size, (width, height) in list_candidate_layouts(card, image_size):
        assert input_size == card.size or card.resize_mode == "dynamic"
        assert input_size[0] % 32 == input_size[1] % 32 == 0
        assert prod(input_size) <= MAX_INPUT_AREA * prod(card.size)
        assert (width - 1) * (height - 1) <= MAX_RESIZED_AREA * prod(card.size)
        ratio = image_size[0] / image_size[1]
        assert (width - 1) / (height + 1) / 1.1 <= ratio
        assert ratio * (height - 1) <= 1.1 * (width + 1)


def test_side_within_a_wide_range_of_training_sizes_does_not_set_the_scale():
    card = replace(VGA_CARD, training_scale=TrainingScale(VGA, (200, 200), (4000, 3000)))
    assert choose_layout(card, (1600, 3840)).resized_size == (80, 192)


def test_camera_frames_share_a_few_input_shapes():
    image_sizes = [(width, 1000) for width in range(560, 1790, 3)]
    assert len({choose_layout(SQUARE_CARD, size).input_size for size in image_sizes}) <= 9


def test_stored_model_stretches_every_image():
    card = make_card((320, 320))
    assert list_candidate_layouts(card, (1920, 200)) == [((320, 320), (320, 320))]


@pytest.mark.parametrize("card", [VGA_CARD, VGA_CARD.with_fixed_input()])
@pytest.mark.parametrize("size", [(200, 480), (854, 480), (480, 640), (1920, 480), (6400, 480)])
def test_boxes_map_back_from_padded_and_tiled_inputs(card, size):
    expected = [[x, 300, x + 100, 400] for x in range(40, size[0] - 100, 410)]
    detections = Detector(BlobEngine(card)).predict(draw_blobs(size, *expected))
    np.testing.assert_allclose(detections.boxes[detections.boxes[:, 0].argsort()], expected, atol=6)


def test_batch_of_mixed_shapes_keeps_its_order():
    image_sizes = [VGA, (480, 640), (6400, 480), VGA, (200, 480), (480, 640)]
    images = [draw_blobs(size, (20 * i, 0, 20 * i + 50, 50)) for i, size in enumerate(image_sizes)]
    results = Detector(BlobEngine(VGA_CARD)).predict(images)
    assert [result.size for result in results] == image_sizes
    np.testing.assert_allclose([r.boxes[0, 0] for r in results], np.arange(6) * 20, atol=3)


def test_default_detection_limit_grows_with_the_input():
    card = replace(VGA_CARD, suppression=VGA_CARD.suppression.replace(max_detections=4))
    pixels = draw_blobs((1920, 480), *[(x, 0, x + 50, 50) for x in range(0, 1900, 200)])
    assert len(Detector(BlobEngine(card)).predict(pixels)) == 10
    assert len(Detector(BlobEngine(card)).predict(pixels, max_detections=4)) == 4


class SmallObjectEngine(BlobEngine):
    """Misses blobs of under 8 input pixels, and splits those of over 14 into two detections."""

    input_count = 0

    def run(self, pixels):
        self.input_count += len(pixels)
        boxes, scores = super().run(pixels)
        widths = (boxes[..., 2] - boxes[..., 0])[..., None]
        is_large = widths > 14
        left, right = boxes - is_large * widths * (0, 0, 0.5, 0), boxes + widths * (0.5, 0, 0, 0)
        return np.hstack([left, right]), np.hstack([scores * (widths >= 8), scores * is_large])


@pytest.mark.parametrize("card", [SMALL_OBJECT_CARD, SMALL_OBJECT_CARD.with_fixed_input()])
@pytest.mark.parametrize(
    ("size", "side"),
    [((320, 240), 28), ((320, 240), 14), ((1920, 1440), 28), ((1920, 1440), 84), ((1280, 960), 56)],
)
def test_small_object_model_selects_the_scale_of_the_scene(card, size, side):
    xs, ys = (range(side, length - side, 7 * side) for length in size)
    boxes = [(x, y, x + side, y + side) for x in xs for y in ys]
    jpeg = encode_image(draw_blobs(size, *boxes), ".jpg")  # the decoder must not downscale too far
    detections = Detector(SmallObjectEngine(card)).predict(jpeg)
    assert len(detections) == len(boxes)
    assert abs(detections.boxes[:, None] - boxes).max(2).min(0).max() < side / 4


def test_scale_selection_applies_the_options_afterward():
    pixels = draw_blobs((1920, 1440), *[(x, 100, x + 28, 128) for x in (100, 900, 1700)])
    pixels[600:628, 600:628, 1] = 255
    predict = Detector(SmallObjectEngine(SMALL_OBJECT_CARD)).predict
    assert predict(pixels, classes=["green"]).names == ["green"]
    assert predict(pixels, score=0.85).names == ["red"] * 3
    assert len(predict(pixels, max_detections=2)) == 2


@pytest.mark.parametrize(("size", "boxes"), [(VGA, []), ((1920, 1440), [(0, 0, 84, 84)])])
def test_second_scale_is_skipped_unless_it_may_be_right(size, boxes):
    engine = SmallObjectEngine(SMALL_OBJECT_CARD)
    assert len(Detector(engine).predict(draw_blobs(size, *boxes))) == len(boxes)
    assert engine.input_count == 1
