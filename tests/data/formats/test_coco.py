"""The COCO reader."""

import json

import pytest
from support.datasets import (
    BOX,
    IMAGE,
    get_boxes,
    get_issue_kinds,
    get_label_names,
    get_split_paths,
    make_coco_annotation,
    make_coco_document,
    write_and_load,
)

from multibox.utils.errors import MultiboxError


@pytest.fixture
def load_labels(tmp_path):
    return lambda labels, **options: write_and_load(
        tmp_path, {"a.jpg": IMAGE, "x.json": labels}, **options
    )


def make_document(*annotations, **fields):
    return make_coco_document("a.jpg", annotations=list(annotations), **fields)


def test_sparse_and_zero_category_ids_are_preserved(load_labels):
    categories = [{"id": 90, "name": "dog"}, {"id": 0, "name": "cat"}]
    dataset = load_labels(
        make_document(
            make_coco_annotation(category_id=90),
            make_coco_annotation(category_id=0),
            categories=categories,
        )
    )
    assert (dataset.classes, dataset.category_ids) == (("cat", "dog"), (0, 90))
    assert (get_label_names(dataset), dataset.samples[0].image_id) == (["dog", "cat"], 1)


def test_splits_merge_by_class_name_and_accept_string_ids(tmp_path):
    train = make_coco_document(
        "a.jpg", categories=[{"id": "1", "name": "cat"}, {"id": "x", "name": "dog"}]
    )
    val = make_coco_document(
        "b.jpg",
        annotations=[make_coco_annotation(image_id="1")],
        categories=[{"id": 1, "name": "dog"}],
    )
    files = {"a.jpg": IMAGE, "b.jpg": IMAGE, "train.json": train, "val.json": val}
    assert get_label_names(write_and_load(tmp_path, files)) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("root", "parent", "used", "classes"),
    [
        ("pets", "pets", [1], ("cat",)),
        ("cat", "cat", [1], ("cat",)),
        ("pets", "pets", [0, 1], ("pets", "cat")),
        ("pets", "none", [1], ("pets", "cat")),
    ],
)
def test_only_unused_supercategories_are_dropped(load_labels, root, parent, used, classes):
    categories = [
        {"id": 0, "name": root, "supercategory": "none"},
        {"id": 1, "name": "cat", "supercategory": parent},
    ]
    dataset = load_labels(
        make_document(
            *(make_coco_annotation(category_id=category_id) for category_id in used),
            categories=categories,
        )
    )
    assert dataset.classes == classes
    assert get_label_names(dataset)[-1] == "cat"
    assert dataset.category_ids[-1] == 1


def test_annotation_ids_are_ignored(load_labels):
    assert (
        get_boxes(
            load_labels(
                make_document(
                    make_coco_annotation(id=0), make_coco_annotation(id=0), make_coco_annotation()
                )
            )
        )
        == [BOX] * 3
    )


def test_crowd_flags_and_crowd_as_objects(load_labels):
    labels = make_document(
        make_coco_annotation(iscrowd=1.0),
        make_coco_annotation(iscrowd=True),
        make_coco_annotation(iscrowd=0),
    )
    dataset = load_labels(labels)
    assert dataset.samples[0].crowd.tolist() == [True, True, False]
    assert "--crowd-as-objects" in dataset.problems[0].message
    assert not load_labels(labels, crowd_as_objects=True).samples[0].crowd.any()


@pytest.mark.parametrize("size", [(0, 0), (None, None)])
def test_missing_fields_have_defaults(load_labels, size):
    dataset = load_labels(
        make_document(
            make_coco_annotation(iscrowd=None),
            make_coco_annotation(area=123.5, segmentation=[[1, 2]]),
            size=size,
        )
    )
    sample = dataset.samples[0]
    assert (sample.size, sample.areas.tolist()) == ((100, 80), [1600, 123.5])
    assert (sample.crowd.any(), dataset.problems) == (False, [])


@pytest.mark.parametrize("name", ["y\\a.jpg", "../y/a.jpg", "/data/upload/y/a.jpg", "Y/A.JPG "])
def test_file_names_from_another_machine_are_resolved(tmp_path, name):
    dataset = write_and_load(
        tmp_path, {"x/a.jpg": IMAGE, "y/a.jpg": IMAGE, "z/l.json": make_coco_document(name)}
    )
    assert get_split_paths(dataset) == {"all": ["y/a.jpg"]}


def test_missing_image_is_reported(load_labels):
    dataset = load_labels(make_coco_document("missing.jpg", "a.jpg"))
    assert get_boxes(dataset) == [BOX]
    assert "'missing.jpg'" in dataset.problems[0].message


def test_rotated_box_is_enclosed(load_labels):
    dataset = load_labels(
        make_document(make_coco_annotation(bbox=[30, 20, 40, 20], attributes={"rotation": 30.0}))
    )
    assert get_boxes(dataset) == [pytest.approx([27.68, 11.34, 72.32, 48.66], abs=0.01)]
    assert get_issue_kinds(dataset) == ["rotated boxes"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (
            make_document(make_coco_annotation(), make_coco_annotation(image_id=7)),
            r"annotations\[1\] has the image_id 7",
        ),
        (
            make_document(make_coco_annotation(category_id=7)),
            r"annotations\[0\] has the category_id 7",
        ),
        (make_document(make_coco_annotation(bbox=[1, 2])), r".*annotations\[0\] has a bbox"),
        (
            make_document(make_coco_annotation(bbox=["nan", 2, 3, 4])),
            r"annotations\[0\] .* not finite",
        ),
        (
            make_document(make_coco_annotation()) | {"images": make_document()["images"] * 2},
            r"images\[1\] repeats the id 1",
        ),
        (
            make_coco_document("a.jpg", "a.jpg", annotations=[make_coco_annotation()]),
            r"two entries \(ids 1 and 2\)",
        ),
        (
            make_document(make_coco_annotation(), categories=[{"id": 1, "name": "\x1b[2J"}]),
            ".*control characters",
        ),
        (json.dumps(make_document(make_coco_annotation()))[:-20], "broken JSON"),
        (
            json.dumps(make_document(make_coco_annotation())).encode("utf-16"),
            "not UTF-8 text .it is UTF-16",
        ),
    ],
)
def test_error_names_the_entry(load_labels, labels, message):
    with pytest.raises(MultiboxError, match=rf"x\.json: {message}"):
        load_labels(labels)


def test_missing_bbox_is_derived_from_polygons_or_skipped(load_labels):
    polygons = [[10, 20, 30, 20, 10, 40], [50, 60, 40, 60, 50, 50]]
    mask = {"counts": [1, 2], "size": [80, 100]}
    dataset = load_labels(
        make_document(
            make_coco_annotation(bbox=[], segmentation=polygons),
            make_coco_annotation(bbox=None, segmentation=mask),
        )
    )
    assert get_boxes(dataset) == [BOX]
    assert get_issue_kinds(dataset) == ["boxes from polygons", "boxes with no area"]


def test_empty_split_file_raises(tmp_path):
    files = {
        "a.jpg": IMAGE,
        "instances_train.json": make_coco_document("a.jpg"),
        "instances_val.json": "",
    }
    with pytest.raises(MultiboxError, match=r"instances_val\.json: is empty"):
        write_and_load(tmp_path, files)


@pytest.mark.parametrize(
    ("bbox", "box", "pattern"),
    [
        ([50, 40, 70, 60], [50, 40, 100, 80], "two corners"),
        ([0.5, 0.5, 0.25, 0.25], [0.5, 0.5, 0.75, 0.75], "fractions"),
    ],
)
def test_other_box_conventions_are_reported_but_not_converted(load_labels, bbox, box, pattern):
    dataset = load_labels(make_document(make_coco_annotation(bbox=bbox)))
    assert get_boxes(dataset) == [box]
    assert pattern in dataset.problems[0].message


def test_bom_crlf_and_key_order_are_accepted(load_labels):
    text = "\r\n" + json.dumps(
        make_document(make_coco_annotation()), indent="\t", sort_keys=True
    ).replace("\n", "\r\n")
    assert get_boxes(load_labels(text.encode("utf-8-sig"))) == [BOX]


def test_nan_in_an_optional_field_is_read_as_null(tmp_path):
    annotation = make_coco_annotation(segmentation=float("nan"), area=float("inf"))
    categories = [{"id": 1, "name": 'a "NaN" cat'}]
    document = make_coco_document("a.jpg", annotations=[annotation], categories=categories)
    dataset = write_and_load(tmp_path, {"a.jpg": IMAGE, "x.json": document})
    assert (get_boxes(dataset), dataset.classes) == ([BOX], ('a "NaN" cat',))
