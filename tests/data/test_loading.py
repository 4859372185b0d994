"""Loading of the directory layouts that annotation tools and repositories produce."""

import pytest
from support.datasets import (
    BOX,
    CAT_XML,
    DOG_XML,
    IMAGE,
    YOLO_ROW,
    get_boxes,
    get_issue_kinds,
    get_label_names,
    get_split_paths,
    make_coco_annotation,
    make_coco_document,
    make_voc_object,
    make_voc_xml,
    write_and_load,
    write_files,
)

from multibox.data.loading import load_dataset
from multibox.data.reading import Reading
from multibox.utils.errors import MultiboxError

SHIFTED_COCO = make_coco_document(
    "a.jpg", annotations=[make_coco_annotation(bbox=[15, 20, 40, 40])]
)
CLASS_LIST = {"classes.txt": "cat\n"}

# (files, expected splits). Every image has one cat.
LAYOUTS = {
    "labelImg XML next to the images": ({"a.jpg": IMAGE, "a.xml": CAT_XML}, {"all": ["a.jpg"]}),
    "labelImg txt in a directory with any name": (
        {"fotos/a.jpg": IMAGE, "meine/a.txt": YOLO_ROW, "meine/classes.txt": "cat\n"},
        {"all": ["fotos/a.jpg"]},
    ),
    "CVAT VOC": (
        {
            "JPEGImages/a.jpg": IMAGE,
            "Annotations/a.xml": CAT_XML,
            "ImageSets/Main/default.txt": "a\n",
            "ImageSets/Main/cat_default.txt": "a  1\n",
            "ImageSets/Main/cat_train.txt": "a -1\n",
            "ImageSets/Action/train.txt": "a\n",
            "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:9,9,9::\n",
        },
        {"all": ["JPEGImages/a.jpg"]},
    ),
    "CVAT COCO, not yet split": (
        {"images/a.jpg": IMAGE, "annotations/instances_default.json": make_coco_document("a.jpg")},
        {"all": ["images/a.jpg"]},
    ),
    "CVAT COCO with subsets": (
        {
            "images/Train/a.jpg": IMAGE,
            "images/Validation/a.jpg": IMAGE,
            "annotations/instances_Train.json": make_coco_document("a.jpg"),
            "annotations/instances_Validation.json": make_coco_document("a.jpg"),
        },
        {"train": ["images/Train/a.jpg"], "val": ["images/Validation/a.jpg"]},
    ),
    "CVAT YOLO 1.1": (
        {
            "obj_train_data/a.jpg": IMAGE,
            "obj_train_data/a.txt": YOLO_ROW,
            "obj.names": "cat\n",
            "train.txt": "data/obj_train_data/a.jpg\n",
        },
        {"train": ["obj_train_data/a.jpg"]},
    ),
    "Label Studio COCO": (
        {"images/a.jpg": IMAGE, "result.json": make_coco_document("images/1/a.jpg")},
        {"all": ["images/a.jpg"]},
    ),
    "Roboflow COCO": (
        {
            "train/a.jpg": IMAGE,
            "train/_annotations.coco.json": make_coco_document("a.jpg"),
            "valid/a.jpg": IMAGE,
            "valid/_annotations.coco.json": make_coco_document("a.jpg"),
            "README.roboflow.txt": "Exported\n",
        },
        {"train": ["train/a.jpg"], "val": ["valid/a.jpg"]},
    ),
    "split directories first": (
        {f"{s}/images/a.jpg": IMAGE for s in ("train", "valid")}
        | {f"{s}/labels/a.txt": YOLO_ROW for s in ("train", "valid")}
        | CLASS_LIST,
        {"train": ["train/images/a.jpg"], "val": ["valid/images/a.jpg"]},
    ),
    "split directories last": (
        {f"images/{s}/a.jpg": IMAGE for s in ("train2017", "test")}
        | {f"labels/{s}/a.txt": YOLO_ROW for s in ("train2017", "test")}
        | CLASS_LIST,
        {"train": ["images/train2017/a.jpg"], "test": ["images/test/a.jpg"]},
    ),
    "split names inside directory names": (
        {
            "TrainPics/1.png": IMAGE,
            "ValidPics/1.png": IMAGE,
            "train_xml/1.xml": CAT_XML,
            "val_xml/1.xml": CAT_XML,
        },
        {"train": ["TrainPics/1.png"], "val": ["ValidPics/1.png"]},
    ),
    "darknet lists from another machine": (
        {
            "img/a.jpg": IMAGE,
            "img/a.txt": YOLO_ROW,
            "img/b c.jpg": IMAGE,
            "img/b c.txt": YOLO_ROW,
            **CLASS_LIST,
        }
        | {"2007_train.txt": "C:\\me\\img\\a.jpg\r\n", "2007_val.txt": "/home/me/img/b c.jpg\n"},
        {"train": ["img/a.jpg"], "val": ["img/b c.jpg"]},
    ),
    "lists with a second column": (
        {"i/a.jpg": IMAGE, "x/a.xml": CAT_XML, "i/b.jpg": IMAGE, "x/b.xml": CAT_XML}
        | {"train_list.txt": "i/a.jpg x/a.xml\n", "val_list.txt": "i/b.jpg x/b.xml\n"},
        {"train": ["i/a.jpg"], "val": ["i/b.jpg"]},
    ),
    "COCO's other tasks": (
        {
            "val2017/a.jpg": IMAGE,
            "annotations/instances_val2017.json": make_coco_document("a.jpg"),
            "annotations/person_keypoints_val2017.json": make_coco_document("a.jpg"),
            "annotations/captions_val2017.json": {"images": [], "annotations": [{"caption": ""}]},
        },
        {"val": ["val2017/a.jpg"]},
    ),
    "a complete COCO file next to its splits": (
        {"a.jpg": IMAGE, "b.jpg": IMAGE, "all.json": make_coco_document("a.jpg", "b.jpg")}
        | {"train.json": make_coco_document("a.jpg"), "val.json": make_coco_document("b.jpg")},
        {"train": ["a.jpg"], "val": ["b.jpg"]},
    ),
    "a directory for each class, one named train": (
        {"train/a.jpg": IMAGE, "train/a.xml": CAT_XML, "bus/a.jpg": IMAGE, "bus/a.xml": CAT_XML},
        {"all": ["bus/a.jpg", "train/a.jpg"]},
    ),
    "the same stem in nested directories": (
        {"images/a.jpg": IMAGE, "images/x/a.jpg": IMAGE, "images/y/a.jpg": IMAGE}
        | {"labels/a.xml": CAT_XML, "labels/x/a.xml": CAT_XML, "labels/y/a.xml": CAT_XML},
        {"all": ["images/a.jpg", "images/x/a.jpg", "images/y/a.jpg"]},
    ),
    "unusual names and suffixes": (
        dict.fromkeys(("a.JPG", "b.v2.jpeg", "c #1.bmp", "猫.tif", "é.webp"), IMAGE)
        | dict.fromkeys(("A.XML", "b.v2.xml", "c #1.bmp.xml", "猫.xml", "é.xml"), CAT_XML)
        | {"._a.JPG": b"\0", "._a.xml": b"\0", "__MACOSX/a.xml": b"\0", ".git/a.xml": b"\0"},
        {"all": ["a.JPG", "b.v2.jpeg", "c #1.bmp", "e\u0301.webp", "猫.tif"]},
    ),
    "unrelated files": (
        {"a.jpg": IMAGE, "a.xml": CAT_XML, "pom.xml": "<project/>", "package.json": {"name": "x"}}
        | {"requirements.txt": "numpy\n", "ci.yml": "on: push\n", "a.txt": "A cat on a mat.\n"},
        {"all": ["a.jpg"]},
    ),
}


@pytest.mark.parametrize(("files", "splits"), LAYOUTS.values(), ids=LAYOUTS)
def test_layout_loads_without_options(tmp_path, files, splits):
    dataset = write_and_load(tmp_path, files)
    assert get_split_paths(dataset) == splits
    assert dataset.classes == ("cat",)
    assert get_boxes(dataset) == [BOX] * len(dataset.samples)
    assert dataset.problems == []


@pytest.mark.parametrize(
    "labels", [{"a.xml": CAT_XML}, {"a.txt": YOLO_ROW}, {"a.json": make_coco_document("a.jpg")}]
)
def test_labels_without_images_require_the_images_option(tmp_path, labels):
    with pytest.raises(MultiboxError, match=r"no images .* --images"):
        write_and_load(tmp_path / "labels", labels)
    images = write_files(tmp_path / "elsewhere", {"a.jpg": IMAGE})
    assert get_boxes(load_dataset(tmp_path / "labels", Reading(images=images))) == [BOX]


def test_orphan_label_is_not_paired_with_another_directory(tmp_path):
    labels = {"x/a.xml": CAT_XML, "x/b.xml": CAT_XML, "y/a.xml": DOG_XML, "y/b.xml": CAT_XML}
    images = {"x/a.jpg": IMAGE, "x/b.jpg": IMAGE, "y/b.jpg": IMAGE}
    dataset = write_and_load(tmp_path, labels | images)
    assert get_label_names(dataset) == ["cat"] * 3
    assert dataset.problems[0].file == tmp_path / "y/a.xml"
    assert get_issue_kinds(dataset)[0] == "labels with no picture"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": IMAGE, "a.png": IMAGE, "a.txt": YOLO_ROW}, r"a\.jpg or .*a\.png"),
        (
            {"x/a.jpg": IMAGE, "y/a.jpg": IMAGE, "z/a.xml": CAT_XML},
            r"x.a\.jpg or .*y.a\.jpg.*--images",
        ),
        (
            {"a.jpg": IMAGE, "a.xml": CAT_XML, "fixed/a.xml": DOG_XML},
            r"labeled twice.*fixed.*--labels",
        ),
        (
            {"a.jpg": IMAGE, "x.json": make_coco_document("a.jpg"), "y.json": SHIFTED_COCO},
            r"x\.json.*y\.json",
        ),
        (
            {"a.jpg": IMAGE, "a.xml": CAT_XML, "x.json": SHIFTED_COCO},
            r"2 formats.*a\.jpg.*--format voc\|coco",
        ),
        (
            {"a.jpg": IMAGE, "a.xml": DOG_XML, "a.txt": YOLO_ROW, **CLASS_LIST},
            r"--format voc\|yolo",
        ),
        (
            {"a.jpg": IMAGE, "a.xml": CAT_XML, "b.jpg": IMAGE, "b.txt": YOLO_ROW},
            r"--format voc\|yolo",
        ),
        ({"a.jpg": IMAGE}, "found no labels in any of these formats: voc, coco"),
    ],
)
def test_ambiguous_layout_raises(tmp_path, files, message):
    with pytest.raises(MultiboxError, match=message):
        write_and_load(tmp_path, files)


def test_unsupported_image_types_are_reported(tmp_path):
    dataset = write_and_load(
        tmp_path,
        {"a.jpg": IMAGE, "a.xml": CAT_XML, "b.avif": IMAGE, "b.xml": CAT_XML, "c.DNG": b"raw"},
    )
    assert get_boxes(dataset) == [BOX] * 2
    assert get_issue_kinds(dataset) == ["pictures of other kinds"]


def test_options_resolve_ambiguous_label_sets(tmp_path):
    files = {
        "a.jpg": IMAGE,
        "old/a.xml": CAT_XML,
        "new/a.xml": DOG_XML,
        "yolo/rows/a.txt": YOLO_ROW,
    }
    write_files(tmp_path, files | {"yolo/obj.names": "cow", "yolo/train.txt": "a.jpg"})
    dogs = load_dataset(tmp_path, Reading(labels="new"))
    assert (dogs.classes, list(dogs.splits)) == (("dog",), ["all"])
    for reading in (Reading(format="yolo"), Reading(labels=tmp_path / "yolo/rows")):
        assert get_label_names(load_dataset(tmp_path, reading)) == ["cow"]


def test_filename_tag_resolves_a_shared_stem(tmp_path):
    files = {
        "a.jpg": IMAGE,
        "a.png": IMAGE,
        "a.xml": make_voc_xml("<filename>a.png</filename>", make_voc_object()),
    }
    assert get_split_paths(write_and_load(tmp_path, files)) == {"all": ["a.png"]}


def test_symlinked_directories_are_indexed_once(tmp_path):
    write_files(
        tmp_path, {"store/images/a.jpg": IMAGE, "store/xml/a.xml": CAT_XML, "data/notes.md": ""}
    )
    links = {"images": "../store/images", "again": "images", "labels": "../store/xml"}
    for name, target in (links | {"loop": ".", "up": "..", "broken": "missing"}).items():
        (tmp_path / "data" / name).symlink_to(target)
    assert get_boxes(load_dataset(tmp_path / "data")) == [BOX]
