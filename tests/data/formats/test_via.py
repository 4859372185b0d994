"""The VGG Image Annotator reader, and the selection of the class attribute."""

from math import pi

import pytest
from support.datasets import BOX, IMAGE, get_boxes, get_label_names, get_split_paths, write_and_load

from multibox.utils.errors import MultiboxError

RECTANGLE = {"name": "rect", "x": 10, "y": 20, "width": 40, "height": 40}


def make_region(shape=RECTANGLE, **attributes):
    return {"shape_attributes": shape, "region_attributes": attributes}


@pytest.fixture
def load_regions(tmp_path):
    def load(*regions, **options):
        """Load one image for each of `regions`."""
        names = [f"{index}.jpg" for index in range(len(regions))]
        entries = {n: {"filename": n, "regions": [r]} for n, r in zip(names, regions, strict=True)}
        return write_and_load(
            tmp_path, dict.fromkeys(names, IMAGE) | {"x.json": entries}, **options
        )

    return load


@pytest.mark.parametrize(
    "document",
    [
        {"a.jpg9": {"filename": "a.jpg", "regions": {"0": make_region()}}},  # version 1
        {"_via_img_metadata": {"a.jpg9": {"filename": "a.jpg", "regions": [make_region()]}}},
        [{"filename": "https://example.com/a.jpg", "regions": [make_region(), None]}],
    ],
)
def test_document_layouts_are_accepted(tmp_path, document):
    dataset = write_and_load(tmp_path, {"a.jpg": IMAGE, "x.json": document})
    assert (get_boxes(dataset), dataset.classes) == ([BOX], ("object",))


def test_shapes_are_enclosed(load_regions):
    dataset = load_regions(
        make_region({"name": "circle", "cx": 30, "cy": 40, "r": 20}),
        make_region(
            {"name": "polygon", "all_points_x": [10, 50, 9.5], "all_points_y": [20, 30, 60]}
        ),
        make_region({"name": "ellipse", "cx": 30, "cy": 40, "rx": 20, "ry": 10, "theta": pi / 2}),
        make_region({"name": "point", "cx": 30, "cy": 40}),
    )
    assert get_boxes(dataset) == [BOX, [9.5, 20, 50, 60], [20, 20, 40, 60]]
    assert len(dataset.samples) == 3


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"Animal": "cat"}, {"animal": "dog", "note": ""}),
        ({"animal": {"cat": True, "dog": False}}, {"animal": {"dog": True}}),
        ({"animal": "cat", "occluded": "yes"}, {"animal": "dog", "occluded": "no"}),
        ({"name": "Tom", "type": "cat"}, {"name": "Rex", "type": "dog"}),
    ],
)
def test_class_attribute_is_inferred(load_regions, first, second):
    dataset = load_regions(make_region(**first), make_region(**second))
    assert get_label_names(dataset) == ["cat", "dog"]


def test_ambiguous_attributes_require_the_option(load_regions):
    region = make_region(animal="cat", color="black")
    with pytest.raises(MultiboxError, match=r"'animal', 'color'.*--class-attribute"):
        load_regions(region)
    assert load_regions(region, class_attribute="Color").classes == ("black",)
    assert load_regions(region, class_attribute="none").classes == ("object",)


def test_image_with_an_unclassified_region_is_skipped(load_regions):
    dataset = load_regions(make_region(animal="cat"), make_region(animal=""))
    assert get_split_paths(dataset) == {"all": ["0.jpg"]}
    assert dataset.problems[0].message == "has no 'animal' for region 1; skipped"
