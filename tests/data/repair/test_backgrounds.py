"""Handling of images with no label file."""

import io
import zlib

import pytest
from PIL import Image
from support.datasets import (
    BOX,
    CAT_XML,
    IMAGE,
    IMAGE_SIZE,
    YOLO_ROW,
    get_boxes,
    get_issue_kinds,
    get_split_paths,
    make_coco_annotation,
    make_coco_document,
    make_image_bytes,
    make_voc_object,
    make_voc_xml,
    write_and_load,
    write_files,
)
from support.label_formats import WRITERS

from multibox.api.convert import convert
from multibox.data.loading import load_dataset
from multibox.data.repair.images import verify_images
from multibox.utils.errors import MultiboxError
from multibox.utils.files import OUTPUT_MARKER

ASSUMED_BACKGROUND, SKIPPED = "pictures with no label file", "unlabelled pictures"


def make_images(names):
    return {f"images/{name}.jpg": IMAGE for name in names}


def make_labeled_images(names):
    return (
        make_images(names)
        | {f"labels/{name}.txt": YOLO_ROW for name in names}
        | {"classes.txt": "cat"}
    )


def test_unlabeled_image_among_labeled_ones_is_background(tmp_path):
    dataset = write_and_load(
        tmp_path, {"images/a.jpg": IMAGE, "xml/a.xml": CAT_XML} | make_images("b")
    )
    assert [len(sample.boxes) for sample in dataset.samples] == [1, 0]
    assert get_issue_kinds(dataset) == [ASSUMED_BACKGROUND]


def test_directory_without_labels_is_skipped_and_reported(tmp_path):
    dataset = write_and_load(tmp_path, make_labeled_images("a") | {"new/b.jpg": IMAGE})
    assert len(dataset.samples) == 1
    assert get_issue_kinds(dataset) == ["folders with unlabelled pictures"]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (
            make_labeled_images("a") | make_images("bc"),
            "2 of 3 images in its directory or split are unlabeled",
        ),
        (make_labeled_images(range(8)) | make_images(range(8, 13)), "the labels stop at 7"),
        (
            make_labeled_images("ab") | make_images("c") | {"labels/x.txt": YOLO_ROW},
            "x.txt has no image",
        ),
    ],
)
def test_incomplete_or_mismatched_labeling_skips_unlabeled_images(tmp_path, files, reason):
    dataset = write_and_load(tmp_path, files)
    assert all(len(sample.boxes) for sample in dataset.samples)
    assert get_issue_kinds(dataset)[-1] == SKIPPED
    assert reason in dataset.problems[-1].message
    forced = write_and_load(tmp_path, files, unlabelled_as_background=True)
    assert len(forced.samples) == sum(name.endswith("jpg") for name in files)


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("line#1", "line_1"),
        ("my café (2)", "my_cafe_2"),
        ("a b", "a%20b"),
        ("c", "c.txt"),
        ("c", "0a1b2c3d-c"),
    ],
)
def test_renamed_label_files_are_paired_fuzzily(tmp_path, image, label):
    dataset = write_and_load(
        tmp_path,
        make_labeled_images("z") | make_images([image]) | {f"labels/{label}.txt": YOLO_ROW},
    )
    assert get_boxes(dataset) == [BOX] * 2
    assert get_issue_kinds(dataset) == ["labels paired by a similar name"]


def make_task_export(tool, labeled, names):
    """Return an export that lists all `names`, of which only the `labeled` have a cat."""
    file_names = [f"{name}.jpg" for name in names]
    if tool in WRITERS:
        objects = ([("cat", *BOX)] * (name in labeled) for name in names)
        images = [(name, IMAGE_SIZE, o) for name, o in zip(file_names, objects, strict=True)]
        return WRITERS[tool](images, ["cat"])
    if tool == "coco":
        annotations = [make_coco_annotation(image_id=name + 1) for name in labeled]
        return {"result.json": make_coco_document(*file_names, annotations=annotations)}
    if tool == "cvat-voc":
        source = "<source><annotation>Unknown</annotation></source>"
        return {f"{n}.xml": make_voc_xml(source, make_voc_object() * (n in labeled)) for n in names}
    directory = "obj_train_data" if tool == "cvat-yolo" else "labels"
    notes = {} if tool == "cvat-yolo" else {"notes.json": {"categories": []}}
    return notes | {f"{directory}/{name}.txt": YOLO_ROW * (name in labeled) for name in names}


@pytest.mark.parametrize(
    "tool",
    [
        *("cvat", "via", "via-csv", "edge-impulse", "ultralytics-ndjson"),
        *("coco", "cvat-voc", "cvat-yolo", "label-studio-yolo"),
    ],
)
def test_unfinished_task_is_read_like_missing_label_files(tmp_path, tool):
    names = range(12)
    write_files(tmp_path, make_images(names))
    for labeled, expected_count in (([0, 11], 2), (range(7), 7), ([*range(6), 11], 12)):
        files = make_task_export(tool, labeled, names)
        dataset = write_and_load(tmp_path, files)
        assert len(dataset.samples) == expected_count
        assert get_issue_kinds(dataset).count(SKIPPED) == 12 - expected_count
        assert len(write_and_load(tmp_path, {}, unlabelled_as_background=True).samples) == 12


@pytest.mark.parametrize("target", ["coco", "voc", "yolo"])
def test_explicit_backgrounds_survive_conversion(tmp_path, target):
    empty_labels = {f"labels/{name}.txt": "" for name in "bcd"}
    write_files(tmp_path / "in", make_labeled_images("abcd") | empty_labels)
    assert (
        len(load_dataset(convert(tmp_path / "in", to=target, out=tmp_path / "out").out).samples)
        == 4
    )


def test_mostly_mismatched_labels_raise(tmp_path):
    files = (
        make_labeled_images("a")
        | make_images("bc")
        | {"labels/x.txt": YOLO_ROW, "labels/y.txt": YOLO_ROW}
    )
    with pytest.raises(MultiboxError, match=r"2 label files have no image \(x\.txt\).*b\.jpg"):
        write_and_load(tmp_path, files)


def test_image_labeled_in_another_format_is_skipped(tmp_path):
    dataset = write_and_load(
        tmp_path,
        make_labeled_images("a") | make_images("b") | {"labels/b.xml": CAT_XML},
        format="yolo",
    )
    assert (get_boxes(dataset), get_issue_kinds(dataset)) == ([BOX], [SKIPPED])


def test_unlabeled_duplicate_of_a_labeled_image_is_skipped(tmp_path):
    original = make_image_bytes("images/a.jpg")
    Image.open(io.BytesIO(original)).resize((75, 60)).save(small := io.BytesIO(), "PNG")
    copies = {"images/a - Copy.jpg": original, "images/small.png": small.getvalue()}
    dataset = verify_images(
        write_and_load(tmp_path / "in", make_labeled_images("abc") | copies | make_images("d"))
    )
    assert [sample.path.stem for sample in dataset.samples] == ["a", "b", "c", "d"]
    assert get_issue_kinds(dataset) == [SKIPPED, ASSUMED_BACKGROUND, SKIPPED]
    assert len(convert(tmp_path / "in", to="voc", out=tmp_path / "out").dataset.samples) == 4


def test_listed_duplicate_resolves_to_the_labeled_image(tmp_path):
    lists = {"train.txt": "a.jpg", "test.txt": "/content/test/b.jpg"}
    dataset = write_and_load(
        tmp_path,
        make_labeled_images("ab") | lists | {"test/b.jpg": make_image_bytes("images/b.jpg")},
    )
    assert get_split_paths(dataset) == {"train": ["images/a.jpg"], "test": ["images/b.jpg"]}


@pytest.mark.parametrize("name", ["images/a-2.jpg", "a-drawn/images/a.jpg"])
def test_predict_output_is_never_background(tmp_path, name):
    write_files(tmp_path, {name: make_image_bytes("drawn.jpg") + OUTPUT_MARKER})
    dataset = write_and_load(tmp_path, make_labeled_images("a"), unlabelled_as_background=True)
    assert get_split_paths(dataset) == {"all": ["images/a.jpg"]}


WORDS = "ash Birch cedar Date elm fig Gum hazel ivy juniper Kapok lime maple nut oak Pine".split()  # noqa: SIM905
WORDS += ["quince", "rowan", "Spruce", "teak", "ulmus", "vine", "Willow", "yew"]
UPLOADS = [f"{zlib.crc32(word.encode()) | 0xA:08x}-{word}" for word in WORDS]


@pytest.mark.parametrize(
    ("names", "unlabeled", "is_skipped"),
    [
        (WORDS, WORDS[-5:], True),
        (sorted(WORDS), sorted(WORDS)[-5:], True),
        (UPLOADS, UPLOADS[-5:], True),
        (WORDS, WORDS[::3], True),  # labeled in an unknown order
        (WORDS, WORDS[::5], False),
        ([*WORDS[:9], *(f"zoo_{n}" for n in range(5))], [f"zoo_{n}" for n in range(5)], True),
        ([*WORDS[:9], *(f"neg_{n}" for n in range(5))], [f"neg_{n}" for n in range(5)], False),
    ],
)
def test_unfinished_task_is_detected_without_numbered_names(tmp_path, names, unlabeled, is_skipped):
    labeled = [name for name in names if name not in unlabeled]
    dataset = write_and_load(tmp_path, make_labeled_images(labeled) | make_images(unlabeled))
    assert {s.path.stem for s in dataset.samples} == set(labeled if is_skipped else names)


def test_unfinished_task_is_detected_in_the_order_of_its_listing(tmp_path):
    names = WORDS[::2] + WORDS[1::2][::-1]
    files = make_images(names) | make_task_export("coco", range(len(names) - 5), names)
    assert {s.path.stem for s in write_and_load(tmp_path, files).samples} == set(names[:-5])
