"""Selection among several label formats in one directory."""

import pytest
from support.datasets import (
    BOX,
    CAT_XML,
    DOG_XML,
    IMAGE,
    YOLO_ROW,
    get_boxes,
    get_label_names,
    make_coco_document,
    make_voc_object,
    make_voc_xml,
    write_and_load,
)

from multibox.utils.errors import MultiboxError


@pytest.mark.parametrize(
    ("files", "expected_format", "reason"),
    [
        ({"a.xml": CAT_XML, "b.xml": CAT_XML}, "voc", "the coco labels are redundant"),
        ({"a.xml": CAT_XML}, "coco", "the voc labels are redundant"),
        ({"a.txt": YOLO_ROW, "b.txt": YOLO_ROW}, "coco", "the yolo labels are redundant"),
        ({"a.xml": CAT_XML, "b.xml": CAT_XML[:-3]}, "coco", "b.xml: invalid XML"),
        ({"orphan.xml": DOG_XML}, "coco", "no images for them"),
    ],
)
def test_most_complete_format_is_selected(tmp_path, files, expected_format, reason):
    dataset = write_and_load(
        tmp_path,
        files | {"a.jpg": IMAGE, "b.jpg": IMAGE, "x.json": make_coco_document("a.jpg", "b.jpg")},
    )
    assert dataset.format == expected_format
    assert get_label_names(dataset) == ["cat"] * 2
    assert get_boxes(dataset) == [BOX] * 2
    assert f"using the {expected_format} labels" in dataset.problems[0].message
    assert reason in dataset.problems[0].message


def test_stray_label_in_another_format_is_listed_and_skipped(tmp_path):
    files = {f"{name}.jpg": IMAGE for name in "abcz"} | {f"{n}.xml": CAT_XML for n in "abc"}
    dataset = write_and_load(tmp_path, files | {"z.txt": YOLO_ROW, "classes.txt": "cat"})
    assert (dataset.format, get_boxes(dataset)) == ("voc", [BOX] * 3)
    assert [issue.image.name for issue in dataset.problems if issue.image] == ["z.jpg"]


def test_split_in_another_format_is_not_skipped(tmp_path):
    files = {f"train/{name}.jpg": IMAGE for name in "abc"} | {"val/z.jpg": IMAGE}
    files |= {f"train/{name}.xml": CAT_XML for name in "abc"} | {"val/z.txt": YOLO_ROW}
    with pytest.raises(MultiboxError, match="--format voc"):
        write_and_load(tmp_path, files)


def test_class_names_are_matched_across_formats(tmp_path):
    xml = make_voc_xml(make_voc_object("diningtable"))
    files = {
        "a.jpg": IMAGE,
        "a.xml": xml,
        "yolo/a.txt": YOLO_ROW,
        "yolo/classes.txt": "Dining table",
    }
    dataset = write_and_load(tmp_path, files)
    assert (dataset.format, dataset.classes) == ("voc", ("diningtable",))
