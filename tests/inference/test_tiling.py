from itertools import pairwise

import numpy as np
import pytest
from support.inference import BlobEngine, assert_detections_close, draw_blobs, make_card

from multibox import Detector

detector = Detector(BlobEngine())


@pytest.mark.parametrize("seed", range(5))
def test_tiling_detects_each_object_once_at_any_size_and_position(seed):
    rng = np.random.default_rng(seed)
    expected = []
    for (left, right), side in zip(
        pairwise([0, 150, 300, 500, 800, 1400]), (12, 30, 70, 140, 500), strict=True
    ):
        x, y = rng.integers(left, right - side - 30), rng.integers(0, 700 - side)
        expected.append([x, y, x + side, y + side])
    pixels = draw_blobs((1400, 700), *expected)
    assert len(detector.predict(pixels)) < len(expected)
    detections = detector.predict(pixels, tile=True)
    boxes = detections.boxes[detections.boxes[:, 0].argsort()]
    assert boxes.shape == (5, 4)
    assert (abs(boxes - expected).max(1) <= [2, 2, 4, 8, 15]).all()


def test_model_detection_limit_applies_per_tile():
    corners = [(x, y, x + 12, y + 12) for x in range(0, 600, 30) for y in range(0, 450, 30)]
    pixels = draw_blobs((600, 450), *corners)
    assert len(detector.predict(pixels, tile=100)) == 300
    assert len(detector.predict([pixels], tile=True, max_detections=250)[0]) == 250


def test_tiling_does_not_affect_a_small_image():
    pixels = draw_blobs((120, 90), (0, 0, 30, 30))
    assert_detections_close(detector.predict(pixels, tile=True), detector.predict(pixels))


@pytest.mark.parametrize(("groups", "expected"), [((0, 1, 0), 2), ((0, 0, 1), 1)])
def test_tiles_are_merged_within_class_groups(groups, expected):
    pixels = sum(draw_blobs((300, 200), (120, 80, 150, 110), label=label) for label in (0, 1))
    engine = BlobEngine(make_card(agnostic=True, class_groups=groups))
    assert len(Detector(engine).predict(pixels, tile=True)) == expected
