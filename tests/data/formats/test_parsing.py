"""Resource limits of the label file parsers."""

import json
import os

import pytest
from support.datasets import (
    CAT_XML,
    IMAGE,
    YOLO_ROW,
    make_coco_document,
    make_voc_object,
    make_voc_xml,
    write_and_load,
    write_files,
)
from support.label_formats import WRITERS

from multibox.data.formats.parsing import MAX_MANIFEST_BYTES, MAX_SIDECAR_BYTES, MAX_YAML_BYTES
from multibox.data.loading import load_dataset
from multibox.utils.errors import MultiboxError

ENTITY = '<!DOCTYPE annotation [<!ENTITY a "cat">]>' + make_voc_xml(make_voc_object("&a;"))
DEEP = '"info": ' + "[" * 1_000_000 + "]" * 1_000_000 + "}"
DEEP_JSON = json.dumps(make_coco_document("a.jpg"))[:-1] + ", " + DEEP
CVAT = "<annotations><meta/>"
REJECTED = {
    "entities": ({"a.xml": ENTITY}, r"a\.xml: declares XML entities"),
    "UTF-16 entities": ({"a.xml": ENTITY.encode("utf-16")}, r"a\.xml: declares XML entities"),
    "deep XML": (
        {"a.xml": make_voc_xml("<a>" * 99, "</a>" * 99)},
        r"a\.xml: exceeds the nesting limit of 64",
    ),
    "deep JSON": ({"a.json": DEEP_JSON}, r"a\.json: nested deeper"),
    "deep YAML": (
        {"a.txt": YOLO_ROW, "d.yaml": "names: " + "[" * 99},
        r"d\.yaml: exceeds the nesting limit",
    ),
    "aliases": (
        {"a.txt": YOLO_ROW, "d.yaml": f"a: &a x\nnames: [{'*a, ' * 17}]"},
        "16 YAML aliases",
    ),
    "deep directories": ({"x/" * 70 + "a.xml": CAT_XML}, "limit of 64 directories"),
    "an implausible class index": (
        {"a.txt": YOLO_ROW + "9999" + YOLO_ROW[1:]},
        r"a\.txt: line 2 has class 9999",
    ),
    "CVAT entities": ({"x.xml": f"<!DOCTYPE a [<!ENTITY a 'b'>]>{CVAT}"}, "declares XML entities"),
    "deep CVAT": ({"x.xml": CVAT + "<a>" * 99}, r"x\.xml: exceeds the nesting limit of 64"),
    "deep labelme": ({"a.json": '{"shapes": [], ' + DEEP}, r"a\.json: nested deeper"),
    "deep Label Studio": ({"x.json": '[{"original_width": 1, ' + DEEP}, r"x\.json: nested deeper"),
    "deep Create ML": ({"x.json": '[{"image": "a", "annotations": [], ' + DEEP}, "nested deeper"),
    "deep Hugging Face": ({"x.jsonl": '{"file_name": "a", "bbox": 1, ' + DEEP}, "nested deeper"),
}


@pytest.mark.parametrize(("files", "message"), REJECTED.values(), ids=REJECTED)
def test_file_over_a_resource_limit_is_rejected(tmp_path, files, message):
    with pytest.raises(MultiboxError, match=message):
        write_and_load(tmp_path, {"a.jpg": IMAGE, **files})


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        ("a.xml", CAT_XML, MAX_SIDECAR_BYTES),
        ("a.txt", YOLO_ROW, MAX_SIDECAR_BYTES),
        ("a.json", make_coco_document("a.jpg"), MAX_MANIFEST_BYTES),
        ("a.yaml", "names: [cat]", MAX_YAML_BYTES),
    ],
)
def test_oversized_file_is_rejected(tmp_path, name, content, limit):
    os.truncate(write_files(tmp_path, {"a.jpg": IMAGE, name: content}) / name, limit + 1)
    with pytest.raises(MultiboxError, match=f"{name}: exceeds the size limit"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("format_name", WRITERS)
def test_size_limit_applies_to_every_format(tmp_path, format_name):
    labels = WRITERS[format_name]([("a.jpg", (100, 80), [("cat", 10, 20, 50, 60)])], ["cat"])
    write_files(tmp_path, {"a.jpg": IMAGE, **labels})
    os.truncate(tmp_path / next(iter(labels)), MAX_MANIFEST_BYTES + 1)
    with pytest.raises(MultiboxError, match=f"{next(iter(labels))}: exceeds the size limit"):
        load_dataset(tmp_path)
