"""Assignment of images to splits, and removal of overlap between splits."""

import pytest
from support.datasets import (
    CAT_XML,
    IMAGE,
    get_issue_kinds,
    get_split_stems,
    make_image_bytes,
    write_and_load,
)


def make_voc_files(name, **lists):
    files = {f"{name}/ImageSets/Main/{split}.txt": "\n".join(ids) for split, ids in lists.items()}
    for stem in "".join(lists.values()):
        files |= {f"{name}/JPEGImages/{stem}.jpg": IMAGE, f"{name}/Annotations/{stem}.xml": CAT_XML}
        files[f"{name}/SegmentationClass/{stem}.png"] = IMAGE
    return files


def test_vocdevkit_merges_trainval_and_tests_on_2007(tmp_path):
    files = make_voc_files("VOC2007", train="a", val="b", trainval="ab", test="c")
    dataset = write_and_load(
        tmp_path, files | make_voc_files("VOC2012", train="a", val="e", trainval="ae", test="f")
    )
    assert get_split_stems(dataset) == {"train": "aa", "val": "be", "trainval": "abae", "test": "c"}
    assert dataset.split("trainval")[0] is dataset.split("train")[0]
    assert {sample.path.suffix for sample in dataset.samples} == {".jpg"}


def test_voc2012_alone_has_no_test_split(tmp_path):
    files = make_voc_files("VOC2012", trainval="ab", test="c")
    del files["VOC2012/Annotations/c.xml"]
    assert get_split_stems(write_and_load(tmp_path, files)) == {"trainval": "ab"}


def test_nonstandard_list_names_become_splits(tmp_path):
    dataset = write_and_load(tmp_path, make_voc_files("v", train="ab", train_small="a", night="c"))
    assert get_split_stems(dataset) == {"train": "ab", "night": "c", "train_small": "a"}


def test_images_outside_the_test_split_become_train(tmp_path):
    dataset = write_and_load(
        tmp_path, {"a.jpg": IMAGE, "a.xml": CAT_XML, "test/b.jpg": IMAGE, "test/b.xml": CAT_XML}
    )
    assert get_split_stems(dataset) == {"train": "a", "test": "b"}


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"train": "abc", "val": "cd"}, {"train": "ab", "val": "cd"}),
        ({"trainval": "abc", "test": "cd"}, {"trainval": "ab", "test": "cd"}),
        ({"train": "a", "val": "b", "test": "b"}, {"train": "a", "test": "b"}),
        # The Jetson capture tool's "merge sets".
        (
            {"train": "ab", "val": "ab", "trainval": "ab", "test": "ab"},
            {"train": "ab", "trainval": "ab"},
        ),
    ],
)
def test_overlapping_images_remain_in_one_split(tmp_path, lists, expected):
    dataset = write_and_load(tmp_path, make_voc_files("v", **lists))
    assert get_split_stems(dataset) == expected
    removed_count = len("".join(lists.values())) - len("".join(expected.values()))
    assert get_issue_kinds(dataset).count("pictures shared between splits") == removed_count


def test_duplicate_with_another_name_counts_as_overlap(tmp_path):
    original = make_image_bytes("same.bmp")
    modified = original[:-1] + bytes([original[-1] ^ 1])
    images = {"train/a.bmp": original, "train/b.bmp": modified, "test/c.bmp": original}
    dataset = write_and_load(
        tmp_path, images | {name.replace("bmp", "xml"): CAT_XML for name in images}
    )
    assert get_split_stems(dataset) == {"train": "b", "test": "c"}
    assert dataset.problems[0].message == "is identical to c.bmp in test; removed from train"
