"""The Pascal VOC reader, and box repair."""

import pytest
from support.datasets import (
    BOX,
    CAT_XML,
    IMAGE,
    get_boxes,
    get_issue_kinds,
    get_label_names,
    get_split_paths,
    make_voc_object,
    make_voc_xml,
    write_and_load,
)

from multibox.utils.errors import MultiboxError


@pytest.fixture
def load_labels(tmp_path):
    return lambda xml, **options: write_and_load(
        tmp_path, {"a.jpg": IMAGE, "a.xml": xml}, **options
    )


def test_coordinates_are_one_based_by_default(load_labels):
    xml = make_voc_xml(make_voc_object(box=(0, 5, 50, 60)))
    assert get_boxes(load_labels(xml)) == [[0, 4, 50, 60]]
    assert get_boxes(load_labels(xml, voc_base=0)) == [[0, 5, 50, 60]]


@pytest.mark.parametrize(
    "marker_xml",
    [
        "<source><database>Unknown</database><annotation>Unknown</annotation></source>",
        "<owner><flickrid>NULL</flickrid><name>Label Studio</name></owner>",
    ],
)
def test_zero_based_tools_are_detected_per_file(tmp_path, marker_xml):
    files = {
        "a.jpg": IMAGE,
        "a.xml": make_voc_xml(marker_xml, make_voc_object(box=BOX)),
        "b.jpg": IMAGE,
        "b.xml": CAT_XML,
    }
    dataset = write_and_load(tmp_path, files)
    assert get_boxes(dataset) == [BOX, BOX]
    assert get_issue_kinds(dataset) == ["VOC that counts from 0"]
    assert get_boxes(write_and_load(tmp_path, files, voc_base=1)) == [[9, 19, 50, 60], BOX]


def test_fractional_coordinates_are_preserved(load_labels):
    assert get_boxes(
        load_labels(make_voc_xml(make_voc_object(box=("11.0", " 21.7\n", "50,25", 60))))
    ) == [[10, 20.7, 50.25, 60]]


@pytest.mark.parametrize("value", ["left", "NaN", "inf", "", "1,234"])
def test_invalid_number_error_names_the_field(load_labels, value):
    with pytest.raises(MultiboxError, match=r"a\.xml: object 2 \('dog'\) has .* in <ymin>"):
        load_labels(make_voc_xml(make_voc_object(), make_voc_object("dog", (1, value, 9, 9))))


def test_roboflow_tag_order_and_overhang(load_labels):
    corners = "<xmin>11</xmin><xmax>101</xmax><ymin>21</ymin><ymax>60</ymax>"
    dataset = load_labels(
        make_voc_xml(f"<object><name>cat</name><bndbox>{corners}</bndbox></object>")
    )
    assert get_boxes(dataset) == [[10, 20, 100, 60]]
    assert get_issue_kinds(dataset) == ["boxes partly outside"]


def test_bad_boxes_are_repaired_or_skipped_and_reported(load_labels):
    inputs = [(50, 60, 11, 21), (7, 7, 7, 7), (91, 71, 120, 90), (200, 1, 220, 9)]
    dataset = load_labels(make_voc_xml(*(make_voc_object(box=box) for box in inputs)))
    assert get_boxes(dataset) == [BOX, [90, 70, 100, 80]]
    assert sorted(issue.message for issue in dataset.problems) == [
        "object 1 (cat at 50, 60, 11, 21) has swapped corners; reordered",
        "object 2 (cat at 7, 7, 7, 7) has no area; skipped",
        "object 3 (cat at 91, 71, 120, 90) is partly outside the image; clipped",
        "object 4 (cat at 200, 1, 220, 9) is outside the image; skipped",
    ]


def test_many_bad_boxes_raise(load_labels):
    xml = make_voc_xml(make_voc_object(box=(50, 21, 11, 60)) * 12, make_voc_object() * 12)
    with pytest.raises(MultiboxError, match=r"(?s)12 of 24 boxes.*a\.xml.*--allow-bad-boxes"):
        load_labels(xml)
    assert get_boxes(load_labels(xml, allow_bad_boxes=True)) == [BOX] * 24
    assert (
        len(get_boxes(load_labels(make_voc_xml(make_voc_object(box=(0, 0, 101, 81)) * 24)))) == 24
    )  # overhang of one pixel


@pytest.mark.parametrize(
    ("size", "expected_kinds"),
    [(None, []), ((0, 0), []), (("", ""), []), ((200, 160), ["wrong picture sizes"])],
)
def test_image_size_comes_from_the_file(load_labels, size, expected_kinds):
    dataset = load_labels(
        make_voc_xml(make_voc_object(), size=size).replace("</size>", "<depth/></size>")
    )
    assert dataset.samples[0].size == (100, 80)
    assert get_boxes(dataset) == [BOX]
    assert get_issue_kinds(dataset) == expected_kinds


def test_difficult_defaults_to_false(load_labels):
    flags = ["", "<difficult/>", "<difficult>1</difficult>", "<difficult>True</difficult>"]
    sample = load_labels(
        make_voc_xml(*(make_voc_object(extra_xml=flag) for flag in flags))
    ).samples[0]
    assert sample.difficult.tolist() == [False, False, True, True]


def test_nested_names_and_boxes_are_ignored(load_labels):
    part = make_voc_object("head", (1, 1, 5, 5)).replace("object", "part")
    attributes = "<attributes><attribute><name>big</name><value>no</value></attribute></attributes>"
    dataset = load_labels(
        make_voc_xml(
            "<owner><name>Someone</name></owner>", make_voc_object(extra_xml=part + attributes)
        )
    )
    assert (dataset.classes, get_boxes(dataset)) == (("cat",), [BOX])


def test_rotated_box_is_enclosed(load_labels):
    angle = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    assert get_boxes(
        load_labels(make_voc_xml(make_voc_object(box=(11, 31, 50, 50), extra_xml=angle)))
    ) == [[20, 20, 40, 60]]


def test_empty_and_all_difficult_images_are_kept(tmp_path):
    difficult_xml = make_voc_xml(make_voc_object(extra_xml="<difficult>1</difficult>"))
    dataset = write_and_load(
        tmp_path, {"a.jpg": IMAGE, "a.xml": make_voc_xml(), "b.jpg": IMAGE, "b.xml": difficult_xml}
    )
    assert [sample.boxes.shape for sample in dataset.samples] == [(0, 4), (1, 4)]


def test_pairing_uses_stem_then_filename_tag(tmp_path):
    def make_xml(image, name):
        return make_voc_xml(
            f"<filename>{image}</filename><path>C:\\x\\c.jpg</path>", make_voc_object(name)
        )

    files = {
        "a.xml": make_xml("c.jpg", "a"),
        "b.xml": make_xml("c", "b"),
        "z.xml": make_xml("a.jpg", "z"),
    }
    dataset = write_and_load(tmp_path, files | {"a.jpg": IMAGE, "c.jpg": IMAGE})
    assert get_split_paths(dataset) == {"all": ["a.jpg", "c.jpg"]}
    assert get_label_names(dataset) == ["a", "b"]
    assert get_issue_kinds(dataset) == ["labels with no picture"]


def test_class_names_are_normalized(load_labels):
    inputs = ["Dog", "dog ", "traffic\xa0light", "café", "cafe\u0301", "9", "R&amp;D"]
    dataset = load_labels(make_voc_xml(*map(make_voc_object, inputs)))
    assert get_label_names(dataset) == ["Dog", "dog", "traffic light", "café", "café", "9", "R&D"]
    assert [p.message for p in dataset.problems] == [
        "'Dog' and 'dog' differ only by case; kept as two classes"
    ]


def test_class_list_sets_order_and_unlisted_classes_are_reported(tmp_path):
    files = {
        "a.jpg": IMAGE,
        "a.xml": make_voc_xml(*map(make_voc_object, "abc")),
        "labels.txt": "BACKGROUND\nc\na",
    }
    dataset = write_and_load(tmp_path, files)
    assert (dataset.classes, get_label_names(dataset)) == (("c", "a", "b"), ["a", "b", "c"])
    assert dataset.problems[0].message == "the class 'b' is not in labels.txt; added"


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (CAT_XML[:-9], "invalid XML"),
        ("", "is empty"),
        (
            make_voc_xml("<path>R&D</path>", make_voc_object()),
            "invalid XML: line 1 has an unescaped &",
        ),
        (make_voc_xml(make_voc_object("café")).encode("cp1252"), "not UTF-8"),
        ("<annotations/>", "not VOC XML"),
        (make_voc_xml("<object><name>cat</name></object>"), r"object 1 \('cat'\) has no <bndbox>"),
        (make_voc_xml(make_voc_object(" ")), "object 1: .* empty"),
        (
            make_voc_xml(make_voc_object(extra_xml="<difficult>maybe</difficult>")),
            "object 1 .* <difficult>",
        ),
    ],
)
def test_invalid_file_raises(load_labels, xml, message):
    with pytest.raises(MultiboxError, match=rf"a\.xml: {message}"):
        load_labels(xml)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "iso-8859-1"])
def test_declared_encoding_and_crlf_are_accepted(load_labels, encoding):
    declaration = f"<?xml version='1.0' encoding='{encoding.removesuffix('-sig')}'?>\r\n"
    dataset = load_labels(
        (declaration + make_voc_xml(make_voc_object("café")) + "\r\n\r\n").encode(encoding)
    )
    assert (get_label_names(dataset), get_boxes(dataset)) == (["café"], [BOX])
