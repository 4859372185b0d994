"""Merging of several datasets, `--classes` and `--rename`."""

import json

import pytest
from support.datasets import (
    CAT_XML,
    DOG_XML,
    IMAGE,
    YOLO_ROW,
    get_label_names,
    get_split_paths,
    make_coco_document,
    make_image_bytes,
    make_voc_object,
    make_voc_xml,
    write_files,
)

from multibox.api.convert import convert
from multibox.cli.app import main
from multibox.data.merge import load_datasets
from multibox.data.reading import Reading
from multibox.data.splits.holdout import split_train_val
from multibox.utils.class_names import match_classes
from multibox.utils.errors import MultiboxError


@pytest.mark.parametrize(
    ("names", "candidates", "expected"),
    [
        (["Dining table", "cow", "cafe\u0301"], ["café", "diningtable"], [1, None, 0]),
        (["Dog", "dog"], ["dog"], [None, 0]),
        (["DOG"], ["dog", "Dog"], [None]),
        (["A-", "-1", "1_2"], ["A", "1", "12"], [None] * 3),
    ],
)
def test_class_name_matching(names, candidates, expected):
    assert match_classes(names, candidates) == expected


@pytest.fixture
def directories(tmp_path):
    pets = {
        "train/a.jpg": IMAGE,
        "train/a.xml": make_voc_xml(make_voc_object("cat"), make_voc_object("dog")),
    }
    pets |= {"val/b.jpg": IMAGE, "val/b.xml": DOG_XML, "test/c.jpg": IMAGE, "test/c.xml": CAT_XML}
    farm = {f"{n}.jpg": IMAGE for n in range(10)} | {f"{n}.txt": YOLO_ROW for n in range(10)}
    farm |= {"0.txt": "1" + YOLO_ROW[1:], "classes.txt": "cow\nDog\ncat"}
    return [write_files(tmp_path / "pets", pets), write_files(tmp_path / "farm", farm)]


def test_datasets_merge_by_class_name_and_record_labeled_classes(directories):
    dataset = load_datasets(directories)
    assert (dataset.format, dataset.classes) == ("voc+yolo", ("cat", "dog", "cow"))
    assert dataset.count_objects().tolist() == [2, 3, 9]
    split_sizes = {name: len(split) for name, split in dataset.splits.items()}
    assert split_sizes == {"train": 11, "val": 1, "test": 1}
    labeled_classes = {s.dataset_index: s.labeled_classes.tolist() for s in dataset.samples}
    assert labeled_classes == {0: [True, True, False], 1: [False, True, True]}


def test_dataset_without_val_split_contributes_a_holdout(directories):
    val = split_train_val(load_datasets(directories)).splits["val"]
    assert [sample.dataset_index for sample in val] == [0, 1]


def test_overlap_between_source_datasets_is_removed(directories):
    (directories[1] / "3.jpg").write_bytes((directories[0] / "test/c.jpg").read_bytes())
    assert "farm/3.jpg" not in get_split_paths(load_datasets(directories))["train"]


def test_classes_are_renamed_before_selection(directories):
    dataset = load_datasets(
        directories, classes=["cow", "PET"], rename={"cat": "pet", "dog": "pet"}
    )
    assert (dataset.classes, dataset.count_objects().tolist()) == (("cow", "pet"), [9, 5])
    swapped = load_datasets(directories[0], rename=["cat=dog", "dog=cat"], classes="dog")
    assert [len(sample.boxes) for sample in swapped.samples] == [1, 0, 1]
    assert (get_label_names(swapped), swapped.samples[0].labeled_classes) == (["dog"] * 2, None)


def test_coco_category_ids_follow_class_selection(tmp_path):
    categories = [{"id": 0, "name": "dog"}, {"id": 1, "name": "cat"}]
    write_files(
        tmp_path, {"a.jpg": IMAGE, "x.json": make_coco_document("a.jpg", categories=categories)}
    )
    assert load_datasets(tmp_path, classes=["cat"]).category_ids == (1,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["cwo"]}, "Unknown class 'cwo'. Did you mean 'cow'"),
        ({"rename": ["hen=bird"]}, "Unknown class 'hen'"),
        ({"rename": ["cow"]}, "OLD=NEW"),
        ({"rename": ["cow="]}, "is empty"),
        ({"rename": ["cow=a", "cow=b"]}, "two new names"),
        ({"classes": ["cat"]}, "no objects of 'cat'"),
    ],
)
def test_invalid_class_options_raise(directories, options, message):
    with pytest.raises(MultiboxError, match=message):
        load_datasets(directories[1], **options)


def test_cli_merges_renames_and_selects(directories, tmp_path, capsys):
    options = [*map(str, directories), "--rename", "cat=pet", "dog=pet", "--classes", "pet", "cow"]
    main(["convert", *options, "--to", "coco", "--out", str(tmp_path / "out")])
    assert "some classes (other tools ignore partial_labels.json): 3" in capsys.readouterr().out
    for data in (options, [str(tmp_path / "out")]):
        main(["check", *data, "--json", str(tmp_path / "check.json")])
        report = json.loads((tmp_path / "check.json").read_text())
        assert report["splits"]["train"]["classes"] == {"pet": 3, "cow": 9}


def get_labeled_classes(dataset):
    masks = {s.path.stem: s.get_labeled_mask(len(dataset.classes)) for s in dataset.samples}
    return {
        stem: sorted(name for name, is_set in zip(dataset.classes, mask, strict=True) if is_set)
        for stem, mask in masks.items()
    }


@pytest.mark.parametrize("target", ["voc", "coco", "yolo", "tutorial"])
def test_conversion_preserves_the_labeled_classes(directories, tmp_path, target):
    merged = convert(directories, to=target, out=tmp_path / "out").dataset
    assert get_labeled_classes(load_datasets(tmp_path / "out")) == get_labeled_classes(merged)
    renamed = get_labeled_classes(load_datasets(tmp_path / "out", rename=["cow=dog"]))
    assert (renamed["c"], renamed["1"]) == (["cat"], ["dog"])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({}, ["cat", "dog"]),
        ({"README.txt": "Empty rooms"}, ["cat", "dog"]),
        ({"x.txt": "", "y.txt": ""}, ["cat", "dog"]),
        ({"x.txt": "", "y.txt": "", "classes.txt": "room"}, ["cat", "dog"]),
        ({"x.txt": "", "y.txt": "", "classes.txt": "Cat\nroom"}, ["cat"]),
        ({"x.xml": make_voc_xml(), "y.xml": make_voc_xml()}, ["cat", "dog"]),
        ({"a.json": make_coco_document("x.jpg", "y.jpg") | {"annotations": []}}, ["cat"]),
    ],
)
def test_directory_without_objects_is_merged_as_background(directories, tmp_path, labels, expected):
    backgrounds = write_files(tmp_path / "rooms", {"x.jpg": IMAGE, "y.jpg": IMAGE} | labels)
    dataset = load_datasets([backgrounds, directories[0]])
    assert dataset.classes == ("cat", "dog")
    assert dataset.problems[0].message == "has no objects; its 2 images are used as background"
    train = split_train_val(dataset).splits["train"]
    assert {s.path.stem: len(s.boxes) for s in train} == {"x": 0, "y": 0, "a": 2}
    assert get_labeled_classes(dataset)["x"] == expected
    with pytest.raises(MultiboxError, match=r"found no labels|no usable boxes"):
        load_datasets(backgrounds)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images/labels.mat": b"MATLAB"}, r"labels\.mat may contain some"),
        ({"labels/x.txt": YOLO_ROW}, "labels may contain them"),
        ({"images/y.jpg": make_image_bytes("train/a.jpg")}, r"y\.jpg is identical to .*a\.jpg"),
    ],
)
def test_directory_that_may_have_objects_is_not_background(directories, tmp_path, files, message):
    paths = [
        directories[0],
        write_files(tmp_path / "new", {"images/x.jpg": IMAGE} | files) / "images",
    ]
    with pytest.raises(MultiboxError, match=f"{message}.*--unlabelled-as-background"):
        load_datasets(paths)
    forced = load_datasets(paths, Reading(unlabelled_as_background=True))
    assert get_split_paths(forced)["train"] == ["new/images/x.jpg", "pets/train/a.jpg"]


def test_backgrounds_do_not_displace_objects_from_the_holdout(directories, tmp_path):
    backgrounds = write_files(tmp_path / "rooms", {f"{n}.png": IMAGE for n in range(40)})
    val = split_train_val(load_datasets([directories[1], backgrounds])).splits["val"]
    assert [len(sample.boxes) for sample in val] == [1, 0]
