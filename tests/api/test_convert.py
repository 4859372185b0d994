import json
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from support.datasets import (
    BOX,
    CAT_XML,
    DOG_XML,
    IMAGE,
    IMAGE_SIZE,
    get_boxes,
    get_label_names,
    make_coco_annotation,
    make_coco_document,
    write_and_load,
    write_files,
)

from multibox.api.convert import convert
from multibox.cli.app import main
from multibox.data.dataset import Dataset, Sample
from multibox.data.formats import write_dataset
from multibox.data.loading import load_dataset
from multibox.data.reading import Reading
from multibox.utils.errors import MultiboxError

CAT_FILES = {"a.jpg": IMAGE, "a.xml": CAT_XML}
CLASSES = ["no", "010", "<b>&amp;", "a: b # c", "猫", "كلب", '"it\'s"', "[red]", "~", "a  b"]
# Stems that collide, that are reserved in a dataset, or that are invalid in a split list.
PATHS = ["x/a.png", "y/a.png", "y/A.bmp", "classes.png", "train.png", "é 1.png", " b&<.v2.png"]
SPLITS = [("train",), ("train", "trainval"), ("val", "trainval"), ("test",)]


@st.composite
def draw_object(draw):
    """Draw (box, label, difficult, crowd), with corners on quarter pixels."""
    (x0, x1), (y0, y1) = (
        sorted(draw(st.lists(st.integers(0, 4 * side), min_size=2, max_size=2, unique=True)))
        for side in IMAGE_SIZE
    )
    flags = draw(st.booleans()), draw(st.booleans())
    return ((x0 / 4, y0 / 4, x1 / 4, y1 / 4), draw(st.integers(0, 2)), *flags)


def get_expected_rows(target, rows):
    """Return `rows` as they should read back after conversion to the format `target`."""
    if target == "yolo":
        return list(
            dict.fromkeys((box, label, False, False) for box, label, _, crowd in rows if not crowd)
        )
    if target == "tutorial":
        rows = [(tuple(map(round, box)), *rest) for box, *rest in rows]
    if target != "coco":
        valid_rows = (row for row in rows if min(row[0][2] - row[0][0], row[0][3] - row[0][1]) > 1)
        return [
            (box, label, difficult or crowd, False) for box, label, difficult, crowd in valid_rows
        ]
    return rows


def get_rows(sample):
    corners = map(tuple, sample.boxes.round(4).tolist())
    return list(zip(corners, sample.labels, sample.difficult, sample.crowd, strict=True))


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("images"), dict.fromkeys(PATHS, IMAGE))


@pytest.mark.parametrize("target", ["voc", "coco", "yolo", "tutorial"])
@settings(max_examples=40)
@given(
    classes=st.lists(st.sampled_from(CLASSES), min_size=3, max_size=3, unique=True),
    content=st.dictionaries(
        st.sampled_from(PATHS),
        st.tuples(st.sampled_from(SPLITS), st.lists(draw_object(), max_size=3)),
        min_size=1,
    ),
    voc_base=st.sampled_from([0, 1]),
)
def test_round_trip(image_directory, target, classes, content, voc_base):
    next(iter(content.values()))[1].append((tuple(BOX), 0, False, False))  # at least one box
    splits, written = {}, {}
    for path, (split_names, rows) in content.items():
        corners, labels, difficult, crowd = ([row[column] for row in rows] for column in range(4))
        arrays = np.array(corners, float).reshape(-1, 4), np.array(labels, int)
        sample = Sample(
            image_directory / path,
            IMAGE_SIZE,
            *arrays,
            np.array(difficult, bool),
            np.array(crowd, bool),
        )
        written[sample.path.read_bytes()] = (set(split_names), rows)
        for split_name in split_names:
            splits.setdefault(split_name, []).append(sample)
    with TemporaryDirectory() as out:
        reading = Reading(voc_base=voc_base)
        warnings = write_dataset(
            Dataset(image_directory, "voc", tuple(classes), splits), target, Path(out), reading
        )
        reloaded = load_dataset(out, reading)
        assert (reloaded.format, reloaded.classes) == (target, tuple(classes))
        assert len(reloaded.samples) == len(written)
        for sample in reloaded.samples:
            split_names, rows = written[sample.path.read_bytes()]
            assert get_rows(sample) == get_expected_rows(target, rows)
            if get_rows(sample) != rows:
                assert any(not warning.startswith(("Images", "Splits")) for warning in warnings)
            if target != "tutorial":
                assert {
                    name for name, split in reloaded.splits.items() if sample in split
                } == split_names


def test_tutorial_format_has_five_files(tmp_path):
    files = {
        "train/a.jpg": IMAGE,
        "train/a.xml": DOG_XML,
        "test/b.jpg": IMAGE,
        "test/b.xml": CAT_XML,
    }
    convert(write_files(tmp_path / "in", files), to="tutorial", out=tmp_path / "out")
    box = [10, 20, 49, 59]  # each XML value minus one
    assert {file.name: json.loads(file.read_text()) for file in (tmp_path / "out").iterdir()} == {
        "TRAIN_images.json": [str(tmp_path / "in/train/a.jpg")],
        "TRAIN_objects.json": [{"boxes": [box], "labels": [2], "difficulties": [0]}],
        "TEST_images.json": [str(tmp_path / "in/test/b.jpg")],
        "TEST_objects.json": [{"boxes": [box], "labels": [1], "difficulties": [0]}],
        "label_map.json": {"cat": 1, "dog": 2, "background": 0},
    }


def test_tutorial_format_resolves_moved_images_and_validates_labels(tmp_path):
    files = {
        "moved/a.jpg": IMAGE,
        "TRAIN_images.json": ["/media/ssd/VOC2007/JPEGImages/a.jpg"],
        "TRAIN_objects.json": [{"boxes": [[10, 20, 49, 59]], "labels": [1], "difficulties": [1]}],
        "label_map.json": {"cat": 1, "background": 0},
    }
    dataset = write_and_load(tmp_path, files)
    assert (get_boxes(dataset), get_label_names(dataset)) == ([BOX], ["cat"])
    with pytest.raises(MultiboxError, match="entry 0 has the label 1"):
        write_and_load(tmp_path, {"label_map.json": {"cat": 2}})
    with pytest.raises(MultiboxError, match=r"1 entries, but TRAIN_images\.json has 0"):
        write_and_load(tmp_path, {"TRAIN_images.json": []})


def test_coco_output_keeps_category_ids_and_loads_in_pycocotools(tmp_path):
    labels = make_coco_document(
        "a.jpg",
        annotations=[make_coco_annotation(id=0, category_id=18)],
        categories=[{"id": 18, "name": "猫"}],
    )
    convert(
        write_files(tmp_path / "in", {"a.jpg": IMAGE, "x.json": labels}),
        to="coco",
        out=tmp_path / "out",
    )
    with redirect_stdout(None):
        coco = COCO(tmp_path / "out/annotations/instances_default.json")
    assert coco.cats[18]["name"] == "猫"
    assert coco.anns == {
        1: make_coco_annotation(id=1, category_id=18, area=1600, iscrowd=0, segmentation=[])
    }


@pytest.mark.parametrize("out", ["in", "in/a.xml", "in/new", "nonempty"])
def test_existing_files_are_not_overwritten(tmp_path, out):
    write_files(
        tmp_path,
        {"nonempty/notes.md": "user content"}
        | {f"in/{name}": content for name, content in CAT_FILES.items()},
    )
    before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
    with pytest.raises(MultiboxError, match=r"exists already|is inside"):
        convert(tmp_path / "in", to="yolo", out=tmp_path / out)
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before


def test_failure_leaves_no_partial_dataset(tmp_path):
    dataset = write_and_load(tmp_path / "in", CAT_FILES | {"b.jpg": IMAGE, "b.xml": CAT_XML})
    (tmp_path / "in/b.jpg").unlink()
    with pytest.raises(FileNotFoundError):
        write_dataset(dataset, "voc", tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize(
    ("directories", "counts"),
    [
        (["x"] * 20, (18, 2)),
        (["x"] * 3, (2, 1)),
        (["train"] * 10 + ["test"] * 2, (9, 1)),
        (["val"] * 2, (0, 2)),
    ],
)
def test_yolo_output_always_has_disjoint_train_and_val(tmp_path, directories, counts):
    files = {
        f"{directory}/{index}.{suffix}": content
        for index, directory in enumerate(directories)
        for suffix, content in (("jpg", IMAGE), ("xml", CAT_XML))
    }
    conversion = convert(write_files(tmp_path / "in", files), to="yolo", out=tmp_path / "out")
    config = yaml.safe_load((conversion.out / "data.yaml").read_text())
    train, val = (
        set(path.iterdir())
        if path.is_dir()
        else {path.parent / p for p in path.read_text().split()}
        for path in (conversion.out / config["train"], conversion.out / config["val"])
    )
    assert (len(train), len(val)) == counts
    assert train.isdisjoint(val)
    assert all(path.is_file() and path.parent.name != "test" for path in train | val)
    assert load_dataset(conversion.out).splits.keys() == conversion.dataset.splits.keys()


def test_partial_output_of_killed_process_is_removed(tmp_path):
    write_files(tmp_path, {"out/.partial-0a1b2c3d/JPEGImages/a.jpg": b"incomplete"})
    conversion = convert(write_files(tmp_path / "in", CAT_FILES), to="yolo", out=tmp_path / "out")
    assert sorted(path.name for path in conversion.out.iterdir()) == [
        "data.yaml",
        "generated_train.txt",
        "generated_val.txt",
        "images",
        "labels",
    ]
    assert repr(conversion).startswith(
        f"<Dataset {str(tmp_path / 'in')!r}: voc labels; images: all 1;"
    )


def test_command_reports_lost_information(tmp_path, capsys):
    labels = make_coco_document(
        "a.jpg", annotations=[make_coco_annotation(), make_coco_annotation(iscrowd=1)]
    )
    data = write_files(tmp_path / "in", {"a.jpg": IMAGE, "x.json": labels})
    main(["convert", str(data), "--to", "yolo", "--out", str(tmp_path / "out")])
    assert "Crowd regions skipped: 1" in capsys.readouterr().out
