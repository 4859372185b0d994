"""Resolution of the split paths in `data.yaml`."""

import pytest
from support.datasets import (
    BOX,
    CAT_XML,
    IMAGE,
    YOLO_ROW,
    get_boxes,
    get_issue_kinds,
    get_label_names,
    get_split_paths,
    get_split_stems,
    write_and_load,
    write_files,
)

from multibox.data.formats.yolo_config import read_config_names, write_config
from multibox.data.loading import load_dataset
from multibox.utils.errors import MultiboxError

CLASS_LIST = {"classes.txt": "cat\n"}
TWO_SPLITS = {f"{s}/images/{s}.jpg": IMAGE for s in ("train", "valid")} | {
    f"{s}/labels/{s}.txt": YOLO_ROW for s in ("train", "valid")
}


@pytest.mark.parametrize(
    "paths",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "path: /content/missing\ntrain: train/images\nval: valid/images\ntest:",
        "train: C:\\me\\train\\images\nval: /content/x/valid/images/",
        "train: [train/images]\nval:\n  - valid/images",
        "train: lists/one.txt\nval: data/lists/two.txt",
    ],
)
def test_data_yaml_path_forms(tmp_path, paths):
    lists = {"lists/one.txt": "./train/images/train.jpg", "lists/two.txt": "valid/images/valid.jpg"}
    dataset = write_and_load(tmp_path, TWO_SPLITS | lists | {"data.yaml": f"names: [cat]\n{paths}"})
    assert get_split_stems(dataset) == {"train": "train", "val": "valid"}


def test_missing_split_is_reported_with_candidate_paths(tmp_path):
    config = "names: [cat]\ntrain: ../train/images\nval: ../valid/images"
    files = {"train/images/a.jpg": IMAGE, "train/labels/a.txt": YOLO_ROW, "data.yaml": config}
    dataset = write_and_load(tmp_path, files)
    assert get_split_stems(dataset) == {"train": "a"}
    assert get_issue_kinds(dataset) == ["missing splits"]
    assert str(tmp_path / "valid/images") in dataset.problems[0].message


@pytest.mark.parametrize(
    "paths",
    [
        "path: /Users/me/project/set\ntrain: one/images\nval: two/images",
        "path: C:\\me\\Set\ntrain: ONE/Images\nval: lists/Held.TXT",
    ],
)
def test_data_yaml_paths_from_another_machine(tmp_path, paths):
    files = {f"set/{name}/images/{name}.jpg": IMAGE for name in ("one", "two")}
    files |= {f"set/{name}/labels/{name}.txt": YOLO_ROW for name in ("one", "two")}
    files |= {"set/lists/held.txt": "two.jpg", "data.yaml": f"names: [cat]\n{paths}"}
    assert get_split_stems(write_and_load(tmp_path, files)) == {"train": "one", "val": "two"}


def test_data_yaml_cannot_select_a_distant_ancestor(tmp_path):
    write_files(tmp_path, {"elsewhere/x.jpg": IMAGE, "elsewhere/x.txt": YOLO_ROW})
    files = {"a.jpg": IMAGE, "a.txt": YOLO_ROW, "data.yaml": "names: [cat]\ntrain: ../.."}
    assert get_split_paths(write_and_load(tmp_path / "sets/custom", files)) == {"all": ["a.jpg"]}


def test_stale_data_yaml_has_lower_priority(tmp_path):
    stale = {"old.yaml": "names: [cow]\ntrain: /missing/fit\nval: /missing/held"}
    current = {"data.yaml": "names: [cat]\ntrain: train/images\nval: valid/images"}
    dataset = write_and_load(tmp_path / "a", TWO_SPLITS | stale | current)
    assert (dataset.classes, get_issue_kinds(dataset)) == (("cat",), ["stale configurations"])
    assert write_and_load(tmp_path / "b", {"a.jpg": IMAGE, "a.xml": CAT_XML} | stale).classes == (
        "cat",
    )
    second = {"a.jpg": IMAGE, "a.txt": "1" + YOLO_ROW[1:], "classes.txt": "cat\ndog"}
    assert get_label_names(write_and_load(tmp_path / "c", second | stale)) == ["dog"]
    with pytest.raises(MultiboxError, match=r"old\.yaml and .*classes\.txt list different"):
        write_and_load(tmp_path / "d", TWO_SPLITS | CLASS_LIST | stale)


def test_data_yaml_prefers_paths_inside_the_dataset(tmp_path):
    config = {"data.yaml": "names: [cat]\ntrain: ../train/images\nval: ../valid/images"}
    write_files(tmp_path, TWO_SPLITS)
    assert (
        write_and_load(tmp_path / "copy", TWO_SPLITS | config).samples[0].path.parts[-4] == "copy"
    )
    external = load_dataset(write_files(tmp_path / "configs", config) / "data.yaml")
    assert get_split_stems(external) == {"train": "train", "val": "valid"}
    assert get_boxes(external) == [BOX, BOX]


def test_label_is_not_paired_across_splits(tmp_path):
    files = TWO_SPLITS | CLASS_LIST | {"train/images/x.jpg": IMAGE, "valid/labels/x.txt": YOLO_ROW}
    assert get_issue_kinds(write_and_load(tmp_path, files)) == [
        "labels with no picture",
        "unlabelled pictures",
    ]


def test_written_config_round_trips(tmp_path):
    write_config(path := tmp_path / "data.yaml", ["no", "猫"], {"train": "images"})
    assert path.read_text("utf-8") == "train: images\nnames:\n  0: 'no'\n  1: 猫\n"
    assert read_config_names(path) == {0: "no", 1: "猫"}


@pytest.mark.parametrize(
    ("config", "class_list", "classes"),
    [
        ("train: a\nvalidation: b\nnames: [cat, dog]", {}, ("cat", "dog")),
        ("Training: a\nvalid: b\nnc: 2", {}, ("0", "1")),
        ("train: a\nval: b\nnc: 2\nnames:", {"classes.txt": "cat\ndog"}, ("cat", "dog")),
    ],
)
def test_split_aliases_and_class_count(tmp_path, config, class_list, classes):
    files = {"a/0.jpg": IMAGE, "a/0.txt": YOLO_ROW, "b/1.jpg": IMAGE, "b/1.txt": YOLO_ROW}
    dataset = write_and_load(tmp_path, files | class_list | {"data.yaml": config})
    assert get_split_paths(dataset) == {"train": ["a/0.jpg"], "val": ["b/1.jpg"]}
    assert dataset.classes == classes
