import json
import os

import numpy as np
import pytest
from support.datasets import (
    CAT_XML,
    IMAGE,
    get_issue_kinds,
    make_coco_annotation,
    make_coco_document,
    make_voc_object,
    make_voc_xml,
    write_and_load,
    write_files,
)

from multibox.api.check import check
from multibox.cli.app import main
from multibox.data.loading import load_dataset
from multibox.data.reading import Reading
from multibox.data.shapes import draw_shapes
from multibox.data.statistics import measure_small_boxes
from multibox.images.decode import read_image
from multibox.utils.errors import MultiboxError


def test_command_counts_objects_after_repairs(tmp_path, capsys):
    xml = make_voc_xml(
        make_voc_object("[red]猫:cat:"), make_voc_object("[red]猫:cat:", box=(5, 5, 5, 5))
    )
    data = write_files(tmp_path / "data", {"a\x1b.jpg": IMAGE, "a\x1b.xml": xml})
    main(["check", str(data), "--json", str(tmp_path / "check.json"), "--out", str(tmp_path)])
    assert "[red]猫:cat:" in (tmp_path / "report.html").read_text("utf-8")
    output = capsys.readouterr().out
    assert "a\\x1b.xml: object 2 ([red]猫:cat: at 5, 5, 5, 5) has no area" in output
    assert output.count("[red]猫:cat:") == 2
    document = json.loads((tmp_path / "check.json").read_text())
    assert (document["format"], document["classes"]) == ("voc", ["[red]猫:cat:"])
    assert document["splits"] == {
        "all": {"images": 1, "objects": 1, "classes": {"[red]猫:cat:": 1}}
    }
    assert [problem["file"] for problem in document["problems"]] == [str(data / "a\x1b.xml")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no such directory"),
        ({"a.jpg": IMAGE, "a.xml": CAT_XML[:-3]}, r"a\.xml: invalid XML"),
        (
            {
                "a.jpg": IMAGE,
                "x.json": make_coco_document(
                    "a.jpg", annotations=[make_coco_annotation(iscrowd=1)]
                ),
            },
            "iscrowd",
        ),
    ],
)
def test_command_fails_on_untrainable_dataset(tmp_path, files, message):
    with pytest.raises(SystemExit, match=message):
        main(["check", str(write_files(tmp_path / "data", files))])


def test_json_overwrites_previous_output_but_not_labels(tmp_path):
    data = write_files(tmp_path, {"a.jpg": IMAGE, "x.json": make_coco_document("a.jpg")})
    for _ in range(2):
        check(data, json=data / "check.json")
    with pytest.raises(MultiboxError, match=r"x\.json: exists"):
        check(data, json=data / "x.json")
    assert json.loads((data / "x.json").read_text()) == make_coco_document("a.jpg")


@pytest.mark.parametrize("content", ['{"format": "a4", "classes": ["1b"]}', "[]", "notes"])
def test_json_does_not_overwrite_unrelated_file(tmp_path, content):
    write_files(tmp_path, {"data/a.jpg": IMAGE, "data/a.xml": CAT_XML, "existing.json": content})
    with pytest.raises(MultiboxError, match="not an earlier result"):
        check(tmp_path / "data", json=tmp_path / "existing.json")
    assert (tmp_path / "existing.json").read_text() == content


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_json_is_written_through_symlink_and_pipe(tmp_path):
    data = write_files(tmp_path / "data", {"a.jpg": IMAGE, "a.xml": CAT_XML})
    (link := tmp_path / "link.json").symlink_to("real.json")
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for path in (link, link, pipe):
            check(data, json=path)
        assert json.loads(reader.read()) == json.loads((tmp_path / "real.json").read_text())
    assert link.is_symlink()
    assert pipe.is_fifo()


def test_training_report_is_not_overwritten(tmp_path):
    run = write_files(
        tmp_path / "run", {"settings.json": {}, "split.json": {}, "report.html": "training report"}
    )
    with pytest.raises(MultiboxError, match="training run directory"):
        check(write_files(tmp_path / "data", {"a.jpg": IMAGE, "a.xml": CAT_XML}), out=run)
    assert (run / "report.html").read_text() == "training report"


def test_small_box_fraction_and_suggested_size(tmp_path):
    labels = make_coco_document(
        "a.jpg", annotations=[make_coco_annotation(), make_coco_annotation(bbox=[0, 0, 2, 1.6])]
    )  # 1/50 of each side
    samples = write_and_load(tmp_path, {"a.jpg": IMAGE, "x.json": labels}).samples
    assert measure_small_boxes(samples, (320, 320)) == (0.5, 416)
    assert measure_small_boxes(samples, (416, 416)) == (0, 416)


def test_drawn_shapes_fill_their_boxes(tmp_path):
    dataset = load_dataset(draw_shapes(tmp_path, count=20, seed=1))
    assert {name: len(samples) for name, samples in dataset.splits.items()} == {
        "train": 14,
        "val": 3,
        "test": 3,
    }
    assert dataset.problems == []
    for sample in dataset.samples:
        foreground = read_image(sample.path).pixels.max(2) > 190
        for x0, y0, x1, y1 in sample.boxes.astype(int):
            assert foreground[y0:y1, x0:x1].mean() > 0.45  # a triangle covers half of its box
            foreground[y0:y1, x0:x1] = False
        assert foreground.sum() < 10


def test_voc100_is_identical_in_three_formats(shared):
    assert load_dataset(shared / "data/voc100").format == "voc"

    def load_objects(format_name):
        dataset = load_dataset(shared / "data/voc100", Reading(format=format_name))
        offset = (1, 1, 0, 0) if format_name == "voc" else 0
        return sorted(
            (sample.path.name, dataset.classes[label], *np.round(box + offset, 2))
            for sample in dataset.samples
            for label, box in zip(sample.labels, sample.boxes, strict=True)
        )

    assert len(load_objects("voc")) == 273
    assert load_objects("voc") == load_objects("coco") == load_objects("yolo")


def test_bccd_and_coco50_object_counts(shared):
    bccd = load_dataset(shared / "data/bccd")
    assert [bccd.count_objects(split).sum() for split in ("train", "val", "test")] == [
        2804,
        1137,
        945,
    ]
    assert get_issue_kinds(bccd) == ["boxes with no area"] * 2
    coco50 = load_dataset(shared / "data/coco50")
    assert (len(coco50.split("val")), coco50.count_objects().sum(), coco50.category_ids[-1]) == (
        50,
        382,
        90,
    )


def test_invalid_labels_are_all_listed_and_replace_earlier_reports(tmp_path):
    def write_annotations(*annotations):
        document = make_coco_document("a.jpg", "b.jpg", annotations=annotations)
        return write_files(tmp_path / "data", {"a.jpg": IMAGE, "b.jpg": IMAGE, "x.json": document})

    outputs = {"json": tmp_path / "check.json", "out": tmp_path / "report"}
    check(write_annotations(make_coco_annotation()), **outputs)
    invalid = [make_coco_annotation(id=n, image_id=2, bbox=[1, "x", 3, 4]) for n in range(11)]
    invalid += [make_coco_annotation(id="z", image_id=2, category_id=9)]
    data = write_annotations(make_coco_annotation(), *invalid)
    with pytest.raises(MultiboxError, match=r"(?s)with id 10 .*id 'z' .*b\.jpg.*12 labels"):
        check(data, **outputs)
    problems = json.loads(outputs["json"].read_text())["problems"]
    assert [problem["annotation_id"] for problem in problems] == [*range(11), "z"]
    assert {problem["image"] for problem in problems} == {str(data / "b.jpg")}
    assert "Invalid labels: 12" in (outputs["out"] / "report.html").read_text()

    (data / "x.json").unlink()
    with pytest.raises(MultiboxError, match="found no labels"):
        check(data, **outputs)
    assert "found no labels" in json.loads(outputs["json"].read_text())["error"]
    assert "found no labels" in (outputs["out"] / "report.html").read_text()


def test_problem_names_its_annotation_and_marks_its_box(tmp_path):
    annotations = [make_coco_annotation(), make_coco_annotation(id=7, bbox=[70, 10, 40, 20])]
    files = {"a.jpg": IMAGE, "x.json": make_coco_document("a.jpg", annotations=annotations)}
    (issue,) = check(write_files(tmp_path / "data", files), out=tmp_path / "out").dataset.problems
    assert issue.message.startswith("annotations[1] with id 7 for a.jpg ")
    marker = 'x="70.0" y="10.0" width="30.0" height="20.0" stroke="var(--detection)"'
    assert marker in (tmp_path / "out/report.html").read_text()


def test_class_with_only_crowd_regions_is_rejected(tmp_path):
    annotations = [make_coco_annotation(), make_coco_annotation(category_id=2, iscrowd=1)]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    document = make_coco_document("a.jpg", annotations=annotations, categories=categories)
    data = write_files(tmp_path, {"a.jpg": IMAGE, "x.json": document})
    with pytest.raises(MultiboxError, match=r"every object of 'dog' .*--crowd-as-objects"):
        check(data)
    assert check(data, reading=Reading(crowd_as_objects=True)).dataset.classes == ("cat", "dog")
    assert check(data, classes=["cat"]).dataset.classes == ("cat",)
