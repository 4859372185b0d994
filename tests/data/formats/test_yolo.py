"""The YOLO reader."""

import pytest
from support.datasets import (
    BOX,
    IMAGE,
    YOLO_ROW,
    get_boxes,
    get_issue_kinds,
    get_label_names,
    write_and_load,
)

from multibox.data.formats.yolo import split_by_name
from multibox.utils.errors import MultiboxError

CLASS_1_ROW = "1" + YOLO_ROW[1:]


@pytest.fixture
def load_labels(tmp_path):
    def load_labels(rows, extra_files=None, **options):
        extra_files = {"classes.txt": "cat\n"} if extra_files is None else extra_files
        return write_and_load(tmp_path, {"a.jpg": IMAGE, "a.txt": rows, **extra_files}, **options)

    return load_labels


def test_empty_and_missing_label_files_are_reported_separately(load_labels):
    dataset = load_labels(
        YOLO_ROW, {"obj.names": "cat", "b.txt": "\n"} | {f"{n}.jpg": IMAGE for n in "bc"}
    )
    assert [len(sample.boxes) for sample in dataset.samples] == [1, 0, 0]
    assert get_issue_kinds(dataset) == ["empty label files", "pictures with no label file"]


def test_dataset_without_boxes_raises(load_labels):
    with pytest.raises(MultiboxError, match=r"no usable boxes.*polygons"):
        load_labels("")


def test_polygons_are_enclosed_per_row(load_labels):
    dataset = load_labels("0 .1 .25 .5 .25 .3 .75\n" + YOLO_ROW + "0 .3 .25 .5 .5 .3 .75 .1 .5\n")
    assert (get_boxes(dataset), get_issue_kinds(dataset)) == ([BOX] * 3, ["files with polygons"])


@pytest.mark.parametrize(
    ("extra_columns", "config"), [("17", ""), (".9 .9 .8 .8", "kpt_shape: [2, 2]")]
)
def test_track_ids_and_declared_keypoints_are_ignored(load_labels, extra_columns, config):
    dataset = load_labels(
        f"{YOLO_ROW.strip()} {extra_columns}", {"data.yaml": f"names: [cat]\n{config}"}
    )
    assert (get_boxes(dataset), get_issue_kinds(dataset)) == ([BOX], ["files with further columns"])


@pytest.mark.parametrize("points", [".2 .3 2 .4 .7 1", ".2 .3 1", "0 0 0 .2 .3 2 .9 .9 1 0 0 0"])
def test_keypoints_are_detected_by_visibility_flags(load_labels, points):
    dataset = load_labels(f"{YOLO_ROW.strip()} {points}")
    assert (get_boxes(dataset), get_issue_kinds(dataset)) == ([BOX], ["files with keypoints"])


@pytest.mark.parametrize("points", [".2 .3 .4 .7", ".2 .3 1 .4 .7 1", ".2 .3 .91 .4 .7 .85"])
def test_ambiguous_long_rows_require_an_option(load_labels, points):
    with pytest.raises(MultiboxError, match=r"a\.txt: .*--long-rows keypoints\|polygons"):
        load_labels(row := f"{YOLO_ROW.strip()} {points}")
    assert get_boxes(load_labels(row, long_rows="keypoints")) == [BOX]
    assert get_issue_kinds(load_labels(row, long_rows="polygons")) == ["files with polygons"]


def test_small_rotated_box_is_not_read_as_keypoints(load_labels):
    assert get_boxes(load_labels("0 .5 .45 .55 .5 .5 .55 .45 .5")) == [[45, 36, 55, 44]]


def test_decimal_commas_are_accepted(load_labels):
    assert get_boxes(load_labels("0 0,3 0,5 0,4 0,5\n0 0,500 0,5 1,000 1")) == [
        BOX,
        [0, 0, 100, 80],
    ]


def test_empty_config_raises(load_labels):
    with pytest.raises(MultiboxError, match=r"data\.yaml: is empty"):
        load_labels(YOLO_ROW, {"data.yaml": "\n"})


def test_small_overhang_is_clipped(load_labels):
    dataset = load_labels("0 0.5 0.5 1.02 0.5")
    assert get_boxes(dataset) == [[0, 20, 100, 60]]
    assert get_issue_kinds(dataset) == ["boxes partly outside"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 30 40 40 40", "not pixels"),
        (CLASS_1_ROW, r"has class 1, but .*classes\.txt has only 1"),
        ("-1 .5 .5 .1 .1", "class index"),
        ("0.5 .5 .5 .1 .1", "class index"),
        ("0 nan .5 .1 .1", "not finite"),
        ("0 .1 .1 .5 nan .3 .3", "not finite"),
        ("cat .5 .5 .1 .1", "not numbers"),
        ("0,0.5,0.5,0.1,0.1", "not numbers"),
        ("0 .5 .5 .1", "has 4 numbers"),
    ],
)
def test_error_names_file_and_line(load_labels, row, message):
    with pytest.raises(MultiboxError, match=rf"a\.txt: line 3 .*{message}"):
        load_labels(f"{YOLO_ROW}\n{row}")


def test_unused_classes_are_reported_and_keep_their_indices(load_labels):
    dataset = load_labels(CLASS_1_ROW, {"classes.txt": "dog\ncat\n"})
    assert (dataset.classes, dataset.count_objects().tolist()) == (("dog", "cat"), [0, 1])
    assert get_issue_kinds(dataset) == ["unused classes"]


def test_notes_json_is_preferred(load_labels):
    notes = {"categories": [{"id": 5, "name": "cat"}, {"id": 0, "name": "dog"}], "info": {}}
    dataset = load_labels(
        YOLO_ROW + "5" + YOLO_ROW[1:], {"classes.txt": "cat\ndog\n", "notes.json": notes}
    )
    assert get_label_names(dataset) == ["dog", "cat"]
    assert get_issue_kinds(dataset) == ["class lists that disagree"]


def test_each_directory_uses_its_nearest_class_list(load_labels):
    other = {"more/b.jpg": IMAGE, "more/b.txt": YOLO_ROW, "more/classes.txt": "dog\ncat"}
    assert get_label_names(load_labels(YOLO_ROW, other | {"classes.txt": "cat\ndog"})) == [
        "cat",
        "dog",
    ]


def test_conflicting_class_lists_require_an_option(load_labels):
    lists = {"classes.txt": "cat", "obj.names": "dog"}
    with pytest.raises(MultiboxError, match="--class-list"):
        load_labels(YOLO_ROW, lists)
    assert get_label_names(load_labels(YOLO_ROW, lists, class_list="obj.names")) == ["dog"]


def test_classes_are_numeric_without_a_list(load_labels):
    dataset = load_labels(YOLO_ROW + CLASS_1_ROW, {})
    assert (dataset.classes, get_issue_kinds(dataset)) == (("0", "1"), ["unnamed classes"])


@pytest.mark.parametrize("names_yaml", ["[no, on, 010]", "\n  2: 010\n  0: no\n  1: 'on'"])
def test_yaml_names_remain_strings(load_labels, names_yaml):
    assert load_labels(YOLO_ROW, {"data.yaml": f"nc: 3\nnames: {names_yaml}"}).classes == (
        "no",
        "on",
        "010",
    )


def test_nc_must_match_names(load_labels):
    with pytest.raises(MultiboxError, match=r"data\.yaml: nc is 2, but there are 1"):
        load_labels(YOLO_ROW, {"data.yaml": "nc: 2\nnames: [cat]"})


def test_bom_crlf_and_extra_whitespace_are_accepted(load_labels):
    rows = "\ufeff\r\n1.0\t0.3  5e-1 0.4 0.5 \r\n" + CLASS_1_ROW + "\r\n"
    dataset = load_labels(rows, {"Classes.TXT": "\ufeffdog \r\n\r\ncafé\r\n\r\n"})
    assert dataset.classes == ("dog", "café")
    assert get_label_names(dataset) == ["café"]
    assert get_boxes(dataset) == [BOX]
    assert get_issue_kinds(dataset) == ["repeated rows", "unused classes"]


def test_utf16_raises(load_labels):
    with pytest.raises(MultiboxError, match=r"a\.txt: not UTF-8"):
        load_labels(YOLO_ROW.encode("utf-16"))


def test_split_by_name_holds_out_the_end_of_each_series():
    names = [f"{clip}_{index}.jpg" for clip in ("road", "yard") for index in range(20)]
    splits = split_by_name(names)
    assert splits["val"] == ["road_18.jpg", "road_19.jpg", "yard_18.jpg", "yard_19.jpg"]
    assert sorted(splits["train"] + splits["val"]) == sorted(names)
