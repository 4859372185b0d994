from dataclasses import replace

import pytest
from support.labelling import read_labels

import multibox
from multibox.labelling import threshold


@pytest.mark.parametrize(
    ("score", "class_thresholds", "min_object_count", "expected_names"),
    [
        (None, {}, 2, ["red"]),
        (None, {}, 3, ["red", "blue"]),
        (0.3, {}, 2, ["red", "blue"]),
        (None, {"blue": 0.2}, 2, ["red", "blue"]),
    ],
    ids=["tuned", "too few objects", "explicit score", "calibrated"],
)
def test_threshold_fits_reviewed_labels(
    score, class_thresholds, min_object_count, expected_names, inputs, out, engine, monkeypatch
):
    """The engine scores red 0.9 and blue 0.7, and a person deletes the blue boxes."""
    monkeypatch.setattr(threshold, "MIN_OBJECT_COUNT", min_object_count)
    engine.card = replace(engine.card, class_thresholds=class_thresholds)
    multibox.label(inputs, to="yolo", out=out)
    for path in out.glob("labels/[01].txt"):
        path.write_text(path.read_text().splitlines()[0])
    multibox.label(out=out, redraft=True, score=score)
    assert [name for name, _ in read_labels(out)["3.png"]] == expected_names
