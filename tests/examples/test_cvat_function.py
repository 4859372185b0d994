"""Run the example through cvat-sdk's own driver, with a mock in place of the CVAT server."""

import runpy
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from cvat_sdk import models
from cvat_sdk.auto_annotation import annotate_task, driver
from PIL import Image
from support.inference import BlobEngine, draw_blobs

EXAMPLE = Path(__file__).parents[2] / "examples" / "cvat_function.py"
RED_BOX, BLUE_BOX = [20, 10, 60, 50], [100, 40, 180, 90]


@pytest.mark.parametrize(
    ("classes", "threshold", "expected"),
    [
        (None, None, [(7, RED_BOX), (8, BLUE_BOX)]),
        (None, 0.8, [(7, RED_BOX)]),
        ("Blue", None, [(9, BLUE_BOX)]),
    ],
)
def test_function_uploads_rectangles_with_task_labels(monkeypatch, classes, threshold, expected):
    pixels = draw_blobs((200, 100), RED_BOX) | draw_blobs((200, 100), BLUE_BOX, label=2)
    media = SimpleNamespace(load_image=lambda: Image.fromarray(pixels))
    samples = [SimpleNamespace(frame_index=3, frame_name="a.png", media=media)]
    labels = [
        models.Label(id=index, name=name, type="any", attributes=[], sublabels=[])
        for index, name in enumerate(["red", "blue", "Blue"], 7)
    ]
    task = Mock(labels=labels, samples=samples, iter_samples=lambda: nullcontext(samples))
    monkeypatch.setattr(driver, "TaskDataset", Mock(return_value=task))
    monkeypatch.setattr("multibox.api.load.load_engine", Mock(return_value=BlobEngine()))

    function, client = runpy.run_path(str(EXAMPLE))["create"](classes=classes), Mock()
    annotate_task(client, 1, function, allow_unmatched_labels=True, conf_threshold=threshold)
    [request] = client.tasks.api.partial_update_annotations.call_args.kwargs.values()
    assert [(shape.label_id, shape.points) for shape in request.shapes] == expected
    assert {(shape.frame, shape.type.value) for shape in request.shapes} == {(3, "rectangle")}
