import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from multibox import Detections, MultiboxError

DETECTIONS = Detections(
    np.float32([[10, 20, 30, 50], [0, 0, 9, 9], [60, 40, 60, 40]]),
    np.float32([0.9, 0.6, 0.3]),
    np.array([1, 0, 1]),
    ("<b>cat", "person", "dog"),
    (60, 50),
)
TRACKED = replace(DETECTIONS, ids=np.array([7, -1, 2]))


def test_names_compare_like_an_array_and_remain_a_list():
    assert DETECTIONS[DETECTIONS.names == "person"].names == ["person", "person"]
    assert DETECTIONS[(DETECTIONS.names != "person") & (DETECTIONS.scores > 0.5)].names == [
        "<b>cat"
    ]
    assert len(DETECTIONS[:0][DETECTIONS[:0].names == "person"]) == 0
    assert DETECTIONS.names != ["person"]
    assert json.dumps(DETECTIONS.names) == '["person", "<b>cat", "person"]'
    assert (DETECTIONS.names.count("person"), "dog" in DETECTIONS.names) == (2, False)
    assert pickle.loads(pickle.dumps(DETECTIONS.names)) == DETECTIONS.names


@pytest.mark.parametrize("index", ["person", False])
def test_string_or_bool_index_raises_and_suggests_only(index):
    with pytest.raises(TypeError, match="only"):
        DETECTIONS[index]


def test_only_filters_all_columns_and_rejects_unknown_names():
    assert TRACKED.only("Person", "dog").ids.tolist() == [7, 2]
    assert len(DETECTIONS.only(["dog"])) == 0
    with pytest.raises(MultiboxError, match="Did you mean 'person'"):
        DETECTIONS.only("persons")


def test_rows_are_builtin_types():
    first, second, _ = TRACKED
    assert (first, second.id) == (((10, 20, 30, 50), 0.9, 1, "person", 7), None)
    row = {"label": "person", "score": 0.9, "x0": 10, "y0": 20, "x1": 30, "y1": 50}
    assert json.loads(json.dumps(DETECTIONS.records()))[0] == row
    assert TRACKED.records()[0] == {"id": 7, **row}


def test_repr_shows_counts_and_html_is_escaped():
    assert repr(DETECTIONS) == "<Detections in 60 x 50: 2 person, 1 <b>cat>"
    assert repr(DETECTIONS[:0]) == "<Detections in 60 x 50: no detections>"
    assert "<td>&lt;b&gt;cat</td>" in DETECTIONS._repr_html_()
    assert "<b>" not in DETECTIONS._repr_html_()


def test_draw_and_crops_match_the_input_type(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 60, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    crops = DETECTIONS.crops(pixels)
    assert [crop.shape for crop in crops] == [(30, 20, 3), (9, 9, 3), (1, 1, 3)]
    assert np.array_equal(crops[0], pixels[20:50, 10:30])
    assert not np.shares_memory(crops[0], pixels)
    assert [crop.size for crop in DETECTIONS.crops(path)] == [(20, 30), (9, 9), (1, 1)]
    annotated = replace(DETECTIONS, path=str(path)).draw()
    assert isinstance(annotated, Image.Image)
    assert np.array_equal(annotated, DETECTIONS.draw(pixels))
    assert not np.array_equal(annotated, pixels)


def test_to_supervision_converts_every_column():
    pytest.importorskip("supervision")
    converted = TRACKED.to_supervision()
    assert np.array_equal(converted.xyxy, DETECTIONS.boxes)
    assert (converted.class_id.tolist(), converted.tracker_id.tolist()) == ([1, 0, 1], [7, -1, 2])
    assert converted["class_name"].tolist() == DETECTIONS.names
    assert len(DETECTIONS[:0].to_supervision()) == 0
