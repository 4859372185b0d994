"""The Label Studio reader."""

import pytest
from support.datasets import (
    BOX,
    IMAGE,
    get_boxes,
    get_issue_kinds,
    get_label_names,
    get_split_paths,
    write_and_load,
)

TWO_IMAGES = {"a.jpg": IMAGE, "b.jpg": IMAGE}
ORIGINAL_SIZE = {"original_width": 100, "original_height": 80}
REGION = {"x": 10, "y": 25, "width": 40, "height": 50}


def make_annotation(kind="rectanglelabels", name="cat", region=REGION, **fields):
    return {"result": [{"type": kind, "value": region | {kind: [name]}, **ORIGINAL_SIZE}], **fields}


def make_task(*annotations, image="a.jpg", **fields):
    return {"data": {"image": image}, "annotations": annotations, **fields}


@pytest.mark.parametrize(
    "tasks",
    [
        make_task(make_annotation()),
        [
            make_task(
                make_annotation(
                    region={"x": 50, "y": 25, "width": 40, "height": 50, "rotation": 90}
                )
            )
        ],
        [
            make_task(
                make_annotation("polygonlabels", region={"points": [[10, 25], [50, 30], [20, 75]]})
            )
        ],
        [
            make_task(
                make_annotation(
                    "ellipselabels", region={"x": 30, "y": 50, "radiusX": 20, "radiusY": 25}
                )
            )
        ],
        [
            make_task(
                make_annotation(name="dog"),
                make_annotation(),
                make_annotation(name="cow", was_cancelled=True),
            )
        ],
        [make_task(make_annotation(ground_truth=True), make_annotation(name="dog"))],
        [make_task(make_annotation(), image="/data/local-files/?d=my%20set%5Ca.jpg")],
        [make_task(make_annotation(), image="https://example.com/a.jpg?signature=x.abc")],
        [make_task(make_annotation()), make_task(image="b.jpg", predictions=[make_annotation()])],
        [
            {
                "image": "a.jpg",
                "id": 1,
                "tag": [REGION | ORIGINAL_SIZE | {"rectanglelabels": ["cat"]}],
            }
        ],
    ],
)
def test_task_variants_give_the_same_box(tmp_path, tasks):
    dataset = write_and_load(tmp_path, TWO_IMAGES | {"export.json": tasks})
    assert get_split_paths(dataset) == {"all": ["a.jpg"]}
    assert get_label_names(dataset) == ["cat"]
    assert get_boxes(dataset) == [BOX]


def test_image_with_only_brush_masks_is_not_background(tmp_path):
    brushed = make_task(make_annotation("brushlabels", region={"rle": [1, 2]}), image="b.jpg")
    dataset = write_and_load(
        tmp_path, TWO_IMAGES | {"export.json": [make_task(make_annotation()), brushed]}
    )
    assert get_split_paths(dataset) == {"all": ["a.jpg"]}
    assert get_issue_kinds(dataset) == ["shapes with no box", "unlabelled pictures"]


def make_min_task(image, *regions, **fields):
    return {"image": image, "id": 1} | ({"box": regions} if regions else {}) | fields


def make_min_region(name=None, **fields):
    return REGION | ORIGINAL_SIZE | fields | ({"rectanglelabels": [name]} if name else {})


def test_json_min_distinguishes_unannotated_tasks_from_backgrounds(tmp_path):
    tasks = [
        make_min_task("a.jpg", make_min_region("cat"), annotation_id=0),
        make_min_task("b.jpg", annotation_id=1),
        make_min_task("c.jpg", annotator=None, annotation_id=None),
        make_min_task("d.jpg", annotation_id=2, was_cancelled=True),
    ]
    images = {f"{name}.jpg": IMAGE for name in "abcd"}
    dataset = write_and_load(tmp_path, images | {"export.json": tasks})
    assert get_split_paths(dataset) == {"all": ["a.jpg", "b.jpg"]}


def test_json_min_uses_the_latest_annotation(tmp_path):
    tasks = [
        make_min_task("a.jpg", make_min_region("cat"), annotation_id=2, created_at="2027-01-02"),
        make_min_task("a.jpg", make_min_region("dog"), annotation_id=1, created_at="2027-01-01"),
    ]
    assert get_label_names(write_and_load(tmp_path, TWO_IMAGES | {"x.json": tasks})) == ["cat"]


def make_choice_results(region_id, **choices):
    results = [("rectangle", "box", {})]
    results += [("choices", key, {"choices": [value]}) for key, value in choices.items()]
    return [
        {"id": region_id, "type": kind, "from_name": key, "value": REGION | value, **ORIGINAL_SIZE}
        for kind, key, value in results
    ]


@pytest.mark.parametrize(
    "tasks",
    [
        [
            make_task(
                {
                    "result": make_choice_results("r1", animal="cat", occluded="no")
                    + make_choice_results("r2", animal="dog", occluded="yes")
                }
            )
        ],
        [make_min_task("a.jpg", make_min_region(), make_min_region(x=5), animal=["cat", "dog"])],
        [
            make_min_task("a.jpg", make_min_region(), animal="cat"),
            make_min_task("b.jpg", make_min_region(), animal="dog"),
        ],
    ],
)
def test_per_region_choices_name_the_class(tmp_path, tasks):
    dataset = write_and_load(tmp_path, TWO_IMAGES | {"export.json": tasks})
    assert get_label_names(dataset) == ["cat", "dog"]


def test_rotated_ellipse_is_enclosed_tightly(tmp_path):
    # A circle of radius 20 pixels has the same bounds at every angle.
    region = {"x": 30, "y": 50, "radiusX": 20, "radiusY": 25, "rotation": 45}
    task = make_task(make_annotation("ellipselabels", region=region))
    assert get_boxes(write_and_load(tmp_path, TWO_IMAGES | {"export.json": task})) == [BOX]
