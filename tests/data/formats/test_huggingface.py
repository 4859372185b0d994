"""The Hugging Face reader."""

import json

import pytest
from support.datasets import (
    BOX,
    IMAGE,
    IMAGE_SIZE,
    get_boxes,
    get_label_names,
    get_split_stems,
    make_image_bytes,
    write_and_load,
)
from support.label_formats import write_parquet

from multibox.utils.errors import MultiboxError


@pytest.mark.parametrize(
    ("objects", "name"),
    [
        ({"bbox": [[10, 20, 40, 40]], "category": [1]}, "1"),
        ({"bbox": [[10, 20, 40, 40]], "label": ["cat"]}, "cat"),
        ([{"bbox": [10, 20, 40, 40], "category": "cat"}], "cat"),
    ],
)
def test_object_layouts_are_accepted(tmp_path, objects, name):
    line = json.dumps({"file_name": "a.jpg", "objects": objects})
    dataset = write_and_load(tmp_path, {"a.jpg": IMAGE, "metadata.jsonl": line})
    assert (get_label_names(dataset), get_boxes(dataset)) == ([name], [BOX])


@pytest.fixture
def pyarrow():
    return pytest.importorskip("pyarrow")


def test_parquet_shards_give_images_splits_and_class_names(tmp_path, pyarrow):
    for split, name in (("train", "a.jpg"), ("validation", "../b.png")):
        path = tmp_path / f"data/{split}-00000-of-00001.parquet"
        write_parquet(path, [(name, IMAGE_SIZE, [("cat", *BOX)])], ["dog", "cat"], make_image_bytes)
    for _ in range(2):  # the second load reads the cache
        dataset = write_and_load(tmp_path, {})
        assert get_split_stems(dataset) == {"train": "a", "val": "b"}
        assert (dataset.classes, get_label_names(dataset)) == (("dog", "cat"), ["cat"] * 2)
        assert get_boxes(dataset) == [BOX] * 2
        assert dataset.samples[0].path.read_bytes() == make_image_bytes("a.jpg")


def test_parquet_with_corners_requires_the_box_format_option(tmp_path, pyarrow):
    from pyarrow.parquet import write_table

    objects = [{"bbox": [50.0, 20.0, 90.0, 60.0], "label": "cat"}]
    row = {"image": {"bytes": make_image_bytes("a.png"), "path": None}, "objects": objects}
    write_table(pyarrow.Table.from_pylist([row]), tmp_path / "x.parquet")
    with pytest.raises(MultiboxError, match="--box-format xyxy"):
        write_and_load(tmp_path, {})
    dataset = write_and_load(tmp_path, {}, box_format="xyxy")
    assert (get_boxes(dataset), dataset.samples[0].path.name) == ([[50, 20, 90, 60]], "x-0.png")


@pytest.mark.parametrize("content", [b"PAR1 truncated", b"version https://git-lfs.github.com"])
def test_invalid_parquet_file_is_named(tmp_path, pyarrow, content):
    with pytest.raises(MultiboxError, match=r"x\.parquet: not a valid Parquet file"):
        write_and_load(tmp_path, {"x.parquet": content})
