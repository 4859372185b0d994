"""`convert --to label-studio`, and reading the exports of its tasks."""

import json
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from support.datasets import (
    BOX,
    CAT_XML,
    COCO_BOX,
    IMAGE,
    make_image_bytes,
    make_voc_object,
    make_voc_xml,
    write_and_load,
    write_files,
)
from support.label_studio import IMAGES, UPRIGHT_SIZE, encode_blob_image, make_drafts

import multibox
from multibox.data.loading import load_dataset


def convert_to_tasks(data, out):
    """Return the tasks by the path of their image."""
    multibox.convert(data, to="label-studio", out=out)
    tasks = json.loads((out / "tasks.json").read_bytes())
    return {out / parse_qs(urlsplit(task["data"]["image"]).query)["d"][0]: task for task in tasks}


@pytest.mark.parametrize("to", ["yolo", "coco", "voc"])
def test_drafts_become_predictions_in_review_order(tmp_path, to):
    drafts = make_drafts(tmp_path, to)
    drafts = multibox.label([], out=drafts.out, accept=["plain.png"])
    tasks = convert_to_tasks(drafts.out, tmp_path / "studio")
    assert [path.stem for path in tasks] == [*(path.stem for path, _ in drafts.review), "plain"]
    assert len(tasks) == len(IMAGES)
    boxes = {Path(name).stem: box for name, (box, _) in IMAGES.items()}
    for path, task in tasks.items():
        key = "annotations" if path.stem == "plain" else "predictions"
        assert task.keys() == {"data", key}
        [result] = task[key][0]["result"]
        x, y, width, height = (result["value"][key] for key in ("x", "y", "width", "height"))
        assert [2 * x, y, 2 * (x + width), y + height] == pytest.approx(boxes[path.stem], abs=1)
        with Image.open(path) as image:  # browsers display no TIFF, and rotate no WebP
            assert image.format != "TIFF"
            assert image.size == UPRIGHT_SIZE or image.format == "JPEG"


def test_images_that_await_a_label_become_tasks_without_boxes(tmp_path):
    drafts = make_drafts(tmp_path)
    (path := tmp_path / "new.png").write_bytes(encode_blob_image("new.png", [0, 0, 9, 9]))
    multibox.label(path, out=drafts.out, model="none")
    task = convert_to_tasks(drafts.out, tmp_path / "studio")[tmp_path / "studio/images/new.png"]
    assert (task["predictions"], task.get("annotations")) == ([], None)


def test_export_supersedes_the_imported_tasks_and_drafts_are_skipped(tmp_path):
    drafts = make_drafts(tmp_path)
    multibox.label([], out=drafts.out, accept=["plain.png"])
    tasks = convert_to_tasks(drafts.out, out := tmp_path / "studio")
    task = tasks[out / "images/plain.png"]
    for name, day, x in [("b-first.json", 1, 20), ("a-second.json", 2, 50)]:
        task["annotations"][0]["updated_at"] = f"2027-01-0{day}T00:00:00Z"
        task["annotations"][0]["result"][0]["value"]["x"] = x
        write_files(out, {name: [task]})
    [sample] = load_dataset(out).samples
    np.testing.assert_allclose(sample.boxes, [[100, 10, 140, 50]])


def test_labels_round_trip_and_class_names_are_escaped(tmp_path):
    name = 'R&D "1" <b>'
    xml = make_voc_xml(make_voc_object(name.replace("&", "&amp;").replace("<", "&lt;")))
    write_files(tmp_path / "in", {"a.jpg": IMAGE, "a.xml": xml, "b.jpg": IMAGE, "b.xml": CAT_XML})
    multibox.convert(tmp_path / "in", to="label-studio", out=tmp_path / "out")
    dataset = load_dataset(tmp_path / "out")
    assert [sample.boxes.tolist() for sample in dataset.samples] == [[BOX], [BOX]]
    labels = ElementTree.parse(tmp_path / "out/label_config.xml").iter("Label")
    assert {label.get("value") for label in labels} == set(dataset.classes) == {name, "cat"}


@pytest.mark.parametrize(("name", "expected"), [("a.jpg", BOX), ("a.webp", [20, 10, 60, 50])])
def test_coco_export_has_boxes_as_the_browser_displayed_the_image(tmp_path, name, expected):
    document = {
        "images": [{"id": 0, "file_name": name, "width": 100, "height": 80}],  # unrotated
        "categories": [{"id": 0, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": COCO_BOX}],
        "info": {"contributor": "Label Studio"},
    }
    files = {name: make_image_bytes(name, orientation=6), "result.json": document}
    assert write_and_load(tmp_path, files).samples[0].boxes.tolist() == [expected]
