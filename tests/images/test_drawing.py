from dataclasses import replace

import numpy as np
import pytest
from support.evaluation import make_box_grid, make_detections

from multibox.images.drawing import draw_detections, get_class_color


def make_black_image(width, height):
    return np.zeros((height, width, 3), np.uint8)


@pytest.mark.parametrize("downscale", [1, 2])
def test_box_is_drawn_at_its_coordinates_on_a_copy(downscale):
    pixels = make_black_image(640 // downscale, 480 // downscale)
    annotated = draw_detections(pixels, make_detections([100, 200, 400, 300]))
    x0, y0, x1, y1 = np.array([100, 200, 400, 300]) // downscale
    assert not pixels.any()
    assert np.flatnonzero(annotated[(y0 + y1) // 2].any(1))[[0, -1]].tolist() == [x0, x1 - 1]
    assert np.flatnonzero(annotated[:, x1 - 10].any(1))[[0, -1]].tolist() == [y0, y1 - 1]
    assert tuple(annotated[y1 - 1, x0]) == get_class_color(0)
    assert len(np.unique(annotated[y0 - 16 : y0])) > 10  # the caption's antialiased text


@pytest.mark.parametrize("size", [(1, 1), (5, 300), (300, 5), (40, 30), (3000, 2000)])
def test_boxes_beyond_the_border_are_clipped_at_any_image_size(size):
    width, height = size
    boxes = [[0, 0, width, height], [-9, -9, 2 * width, 2 * height], [*size, *size]]
    annotated = draw_detections(
        make_black_image(*size), make_detections(boxes, classes=["long" * 50], size=size)
    )
    assert annotated.shape == (height, width, 3)
    assert annotated[0, 0].any()
    assert annotated[-1, -1].any()


def test_highest_scoring_caption_is_never_covered():
    single = draw_detections(make_black_image(640, 480), make_detections([0, 100, 12, 112], 0.9))
    boxes = np.tile([0, 100, 12, 112], (50, 1))
    crowded = draw_detections(
        make_black_image(640, 480), make_detections(boxes, np.linspace(0.9, 0.1, 50))
    )
    assert np.array_equal(single[:100], crowded[:100])


def test_box_count_is_not_limited():
    annotated = draw_detections(
        make_black_image(640, 480), make_detections(boxes := make_box_grid(1000))
    )
    assert annotated[boxes[:, 1].astype(int), boxes[:, 0].astype(int)].any(1).mean() > 0.9
    assert not draw_detections(make_black_image(8, 8), make_detections([])).any()


def test_track_id_is_drawn():
    detections = make_detections([100, 200, 400, 300])
    untracked, no_id, id_1, id_2 = (
        draw_detections(make_black_image(640, 480), replace(detections, ids=ids))
        for ids in (None, *np.array([[-1], [1], [2]]))
    )
    assert np.array_equal(untracked, no_id)
    assert not np.array_equal(id_1, id_2)
