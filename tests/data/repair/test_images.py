"""Images that are rotated, truncated or have the wrong extension."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.datasets import (
    BOX,
    CAT_XML,
    IMAGE,
    YOLO_ROW,
    get_boxes,
    get_issue_kinds,
    make_coco_annotation,
    make_coco_document,
    make_image_bytes,
    make_voc_object,
    make_voc_xml,
    write_and_load,
)

from multibox.data import thumbnails
from multibox.data.reading import Reading
from multibox.data.repair.images import verify_images
from multibox.images.decode import read_image
from multibox.utils.errors import MultiboxError

ROTATED_IMAGE = make_image_bytes("a.jpg", size=(80, 100), orientation=6)  # 100 x 80 when upright


@pytest.mark.parametrize("labels", [{"a.xml": CAT_XML}, {"a.txt": YOLO_ROW}])
def test_boxes_refer_to_the_upright_image(tmp_path, labels):
    dataset = write_and_load(tmp_path, {"a.jpg": ROTATED_IMAGE, **labels})
    assert (dataset.samples[0].size, get_boxes(dataset)) == ((100, 80), [BOX])


def test_declared_unrotated_size_is_ambiguous(tmp_path):
    files = {"a.jpg": ROTATED_IMAGE, "a.xml": make_voc_xml(make_voc_object(), size=(80, 100))}
    with pytest.raises(MultiboxError, match=r"a\.xml: a\.jpg has an EXIF .*--exif stored"):
        write_and_load(tmp_path, files)
    dataset = write_and_load(tmp_path, files, exif="upright")
    assert (get_boxes(dataset), dataset.problems) == ([BOX], [])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_on_stored_pixels_are_reoriented(tmp_path, orientation):
    image, exif = Image.new("RGB", (100, 80)), Image.Exif()
    image.paste("white", (10, 25, 40, 70))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(data := io.BytesIO(), "PNG", exif=exif)
    files = {"a.png": data.getvalue(), "a.xml": make_voc_xml(make_voc_object(box=(11, 26, 40, 70)))}
    dataset = write_and_load(tmp_path, files, exif="stored")
    ys, xs = np.nonzero(read_image(tmp_path / "a.png").pixels[..., 0])
    assert get_boxes(dataset) == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]


def make_truncated_dataset(count, total, kept_fraction):
    files = {f"{n}.jpg": make_image_bytes(f"{n}.jpg") for n in range(total)}
    for name in list(files)[:count]:
        files[name] = files[name][: int(kept_fraction * len(files[name]))]
    return files | {name.replace("jpg", "xml"): CAT_XML for name in files}


@pytest.mark.parametrize("kept_fraction", [0, 0.8], ids=["empty", "truncated"])
@pytest.mark.parametrize(("count", "total"), [(1, 2), (3, 10), (5, 100)])
def test_few_corrupt_images_are_reported_and_skipped(tmp_path, count, total, kept_fraction):
    dataset = verify_images(
        write_and_load(tmp_path, make_truncated_dataset(count, total, kept_fraction))
    )
    assert len(dataset.samples) == total - count
    assert get_issue_kinds(dataset) == ["unreadable pictures"] * count


@pytest.mark.parametrize("kept_fraction", [0, 0.8], ids=["empty", "truncated"])
@pytest.mark.parametrize(("count", "total"), [(2, 3), (4, 10)])
def test_many_corrupt_images_require_skip_unreadable(tmp_path, count, total, kept_fraction):
    with pytest.raises(MultiboxError, match=r"(?s)0\.jpg: not a readable .*--skip-unreadable"):
        verify_images(write_and_load(tmp_path, make_truncated_dataset(count, total, kept_fraction)))
    dataset = write_and_load(tmp_path, {}, skip_unreadable=True)
    assert (
        len(verify_images(dataset, reading=Reading(skip_unreadable=True)).samples) == total - count
    )


def test_only_requested_splits_are_decoded(tmp_path):
    images = {"train/a.jpg": IMAGE, "test/b.jpg": make_image_bytes("b.jpg")[:-300]}
    dataset = write_and_load(tmp_path, images | {"train/a.xml": CAT_XML, "test/b.xml": CAT_XML})
    assert verify_images(dataset, ["train"]) is dataset
    with pytest.raises(MultiboxError, match=r"b\.jpg"):
        verify_images(dataset, ["test"])


@pytest.mark.parametrize(
    "data", [make_image_bytes("a.png"), make_image_bytes("a.jpg") + b"more"], ids=["png", "tail"]
)
def test_image_type_is_detected_from_content(tmp_path, data):
    dataset = verify_images(write_and_load(tmp_path, {"a.jpg": data, "a.xml": CAT_XML}))
    assert (get_boxes(dataset), dataset.problems) == ([BOX], [])


@pytest.mark.parametrize("scale", [0.5, 1.25], ids=["enlarged", "reduced"])
def test_images_resized_after_labeling_require_rescale_boxes(tmp_path, scale):
    boxes = [[4, 4, 20, 20]] * 11 + [[40, 40, 96, 72]]
    document = make_coco_document(
        "a.jpg",
        annotations=[
            make_coco_annotation(bbox=[scale * v for v in (x0, y0, x1 - x0, y1 - y0)])
            for x0, y0, x1, y1 in boxes
        ],
        size=(100 * scale, 80 * scale),
    )
    with pytest.raises(MultiboxError, match=r"(?s)12 of 12 boxes.*--rescale-boxes"):
        write_and_load(tmp_path, {"a.jpg": IMAGE, "a.json": document})
    assert get_boxes(write_and_load(tmp_path, {}, rescale_boxes=True)) == boxes


@pytest.mark.parametrize("size", [(10, 10), (640, 480)])
def test_placeholder_image_size_is_only_reported(tmp_path, size):
    xml = make_voc_xml(make_voc_object() * 12, size=size)
    assert get_boxes(write_and_load(tmp_path, {"a.jpg": IMAGE, "a.xml": xml})) == [BOX] * 12


def test_many_boxes_in_fractions_are_not_read_as_pixels(tmp_path):
    annotations = [make_coco_annotation(bbox=[0.1, 0.2, 0.4, 0.4])] * 12
    files = {"a.jpg": IMAGE, "a.json": make_coco_document("a.jpg", annotations=annotations)}
    with pytest.raises(MultiboxError, match="fractions of the image size"):
        write_and_load(tmp_path, files)


def test_large_dataset_decodes_only_modified_images_again(tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "_MIN_STORED_COUNT", 1)
    monkeypatch.setattr(thumbnails, "_MIN_PROCESS_IMAGE_COUNT", 2)
    first = verify_images(write_and_load(tmp_path, make_truncated_dataset(0, 3, 1)))
    decoded = []
    monkeypatch.setattr(
        thumbnails, "read_image", lambda path, **_: decoded.append(path) or read_image(path)
    )
    second = verify_images(write_and_load(tmp_path, {"0.jpg": make_image_bytes("0.jpg")[:-300]}))
    assert (decoded, get_issue_kinds(second)) == (
        [str(tmp_path / "0.jpg")],
        ["unreadable pictures"],
    )
    assert list(second.thumbnails.values()) == list(first.thumbnails.values())[1:]


def test_single_image_that_was_resized_after_labeling_is_skipped(tmp_path):
    document = make_coco_document(
        "b.jpg", annotations=[make_coco_annotation(bbox=[80, 40, 40, 80])], size=(200, 160)
    )
    files = {"train/a.jpg": IMAGE, "train/a.json": make_coco_document("a.jpg")}
    dataset = write_and_load(tmp_path, files | {"val/b.jpg": IMAGE, "val/b.json": document})
    assert [sample.path.name for sample in dataset.samples] == ["a.jpg"]
    assert "--rescale-boxes" in dataset.problems[-1].message
    assert get_boxes(write_and_load(tmp_path, {}, rescale_boxes=True)) == [BOX, [40, 20, 60, 60]]


def test_thumbnail_cache_keeps_only_the_recent_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTIBOX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(thumbnails, "_MIN_STORED_COUNT", 1)
    monkeypatch.setattr(thumbnails, "_MAX_STORED_BYTES", 550)  # one image
    for name in "ab":
        verify_images(write_and_load(tmp_path / name, {"a.jpg": IMAGE, "a.xml": CAT_XML}))
    assert len(list(tmp_path.glob("cache/thumbnails/*"))) == 1
