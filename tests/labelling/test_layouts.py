"""`label` adds to datasets as labeling tools write them."""

import json

import pytest
from support.labelling import read_files, read_labels, read_states, write_image

import multibox
from multibox import MultiboxError
from multibox.data.loading import load_dataset

pytestmark = pytest.mark.usefixtures("engine")

XML = (
    "<annotation><object><name>Blue</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax>"
    "<ymax>9</ymax></bndbox></object></annotation>"
)
ROW, NAMES = "1 0.5 0.5 0.2 0.2\n", "unused\nBlue\n"


def make_coco(file_name):
    annotation = {"id": 0, "image_id": 5, "category_id": 0, "bbox": [1, 1, 9, 9], "note": "kept"}
    images, categories = [{"id": 5, "file_name": file_name}], [{"id": 0, "name": "Blue"}]
    return json.dumps({"images": images, "categories": categories, "annotations": [annotation]})


# The split that drafts must join, the images `a` and `b`, and the other files.
DATASETS = {
    "labelImg VOC": ("all", ["a.png", "b.png"], {"a.xml": XML, "b.xml": XML}),
    "labelImg YOLO": (
        "all",
        ["a.png", "b.png"],
        {"txt/a.txt": ROW, "txt/b.txt": ROW, "txt/classes.txt": NAMES},
    ),
    "VOC with splits": (
        "train",
        ["JPEGImages/a.png", "JPEGImages/b.png"],
        {"Annotations/a.xml": XML, "Annotations/b.xml": XML}
        | {"ImageSets/Main/train.txt": "a", "ImageSets/Main/test.txt": "b\n"},
    ),
    "Ultralytics": (
        "train",
        ["images/train/a.png", "images/val/b.png"],
        {"labels/train/a.txt": ROW, "labels/val/b.txt": ROW}
        | {"data.yaml": "train: images/train\nval: images/val\nnames: [unused, Blue]\n"},
    ),
    "CVAT YOLO": (
        "train",
        ["obj_train_data/a.png", "obj_train_data/b.png"],
        {"obj_train_data/a.txt": ROW, "obj_train_data/b.txt": ROW, "obj.names": NAMES}
        | {"train.txt": "data/obj_train_data/a.png\r\ndata/obj_train_data/b.png\r\n"},
    ),
    "Roboflow COCO": (
        "train",
        ["train/a.png", "valid/b.png"],
        {"train/_annotations.coco.json": make_coco("a.png")}
        | {"valid/_annotations.coco.json": make_coco("b.png")},
    ),
    "Label Studio COCO": ("all", ["images/a.png"], {"result.json": make_coco("images\\a.png")}),
}


def write_files(root, image_paths, files):
    for seed, path in enumerate(image_paths, 20):
        write_image(root / path, 2 * seed)
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(content)


@pytest.mark.parametrize("name", DATASETS)
def test_drafts_join_training_split(name, inputs, out, engine):
    split, image_paths, files = DATASETS[name]
    write_files(out, image_paths, files)
    before = read_labels(out)
    write_image(inputs / "copy.png", 40)
    write_image((out / image_paths[0]).with_name("unlabeled .png"), 9)

    drafts = multibox.label([inputs, out], out=out)
    assert (drafts.pictures, drafts.kept, drafts.failures) == (5, 1 + len(before), [])
    engine.offset = 2
    assert multibox.label(out=out, redraft=True).redrafted == 5

    labels = read_labels(out)
    assert {image: labels.pop(image) for image in before} == before
    assert [[name for name, _ in objects] for objects in labels.values()] == [["Blue"]] * 5
    assert labels.keys() <= {sample.path.name for sample in load_dataset(out).split(split)}
    expected = dict.fromkeys(before, "reviewed") | dict.fromkeys(labels, "drafted")
    assert read_states(out) == expected

    (out / image_paths[0]).unlink()
    assert multibox.label(inputs, out=out).pictures == 0


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "2 0.5 0.5 0.2 0.2", "classes.txt": "red\nred\nblue"}, "duplicate names"),
        ({"a.xml": XML, "ImageSets/Main/test.txt": "a"}, "no training split"),
        ({"a.xml": XML.replace("Blue", "helmet")}, "'helmet', but the model has only"),
        ({"a.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,173,117,red,1,1,9,9"},
         "multibox convert"),
    ],
)  # fmt: skip
def test_unsuitable_dataset_is_not_modified(files, message, inputs, out):
    write_files(out, ["a.png"], files)
    before = read_files(out)
    with pytest.raises(MultiboxError, match=message):
        multibox.label(inputs, out=out)
    assert read_files(out) == before


@pytest.mark.parametrize("has_empty_labels", [False, True])
def test_unfinished_images_do_not_become_backgrounds(has_empty_labels, inputs, out):
    """Label Studio's YOLO export has an empty file for each unfinished image; labelImg has none."""
    files = {"a.txt": ROW, "classes.txt": NAMES}
    if has_empty_labels:
        files |= {"b.txt": "", "c.txt": "", "notes.json": '{"categories": []}'}
    write_files(out, ["a.png", "b.png", "c.png"], files)
    assert list(read_labels(out)) == ["a.png"]
    multibox.label(inputs, out=out)
    assert read_labels(out).keys().isdisjoint(["b.png", "c.png"])
    (out / "b.txt").write_text(ROW)
    assert multibox.label(out, out=out).pictures == 1
    assert [read_states(out)[f"{stem}.png"] for stem in "abc"] == ["reviewed"] * 2 + ["drafted"]


def test_drafted_test_image_stays_out_of_training_split(out):
    lists = {"ImageSets/Main/train.txt": "a", "ImageSets/Main/test.txt": "b\nc"}
    write_files(out, ["a.png", "b.png", "c.png"], {"a.xml": XML, "b.xml": XML} | lists)
    assert multibox.label(out, out=out).pictures == 1
    assert (out / "ImageSets/Main/train.txt").read_text() == "a"
