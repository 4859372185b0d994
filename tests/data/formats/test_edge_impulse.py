"""The Edge Impulse reader."""

from support.datasets import BOX, IMAGE, get_boxes, get_split_paths, write_and_load


def test_studio_export_with_both_kinds_of_label_file(tmp_path):
    boxes = [{"label": "cat", "x": 10, "y": 20, "width": 40, "height": 40}]
    entries = [
        {"path": "training/a.jpg", "category": "training", "boundingBoxes": boxes},
        {"path": "testing/a.jpg", "category": "testing", "boundingBoxes": boxes},
    ]
    files = {
        "info.labels": {"version": 1, "files": entries},
        "training/bounding_boxes.labels": {"boundingBoxes": {"a.jpg": boxes}},
        "training/a.jpg": IMAGE,
        "testing/a.jpg": IMAGE,
    }
    dataset = write_and_load(tmp_path, files)
    assert get_split_paths(dataset) == {"train": ["training/a.jpg"], "test": ["testing/a.jpg"]}
    assert (dataset.classes, get_boxes(dataset), dataset.problems) == (("cat",), [BOX] * 2, [])
