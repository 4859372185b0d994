"""The TensorFlow CSV and Open Images readers."""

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

from multibox.utils.errors import MultiboxError

HEADER, ROW = "filename,class,xmin,ymin,xmax,ymax\n", "a.jpg,cat,10,20,50,60\n"


@pytest.fixture
def load_labels(tmp_path):
    return lambda text: write_and_load(tmp_path, {"a.jpg": IMAGE, "b.jpg": IMAGE, "x.csv": text})


@pytest.mark.parametrize(
    "text",
    [
        ",X Max,Y_MAX,Label,xmin,ymin,Image,notes\n0,50,60,cat,10,20,C:\\me\\a.jpg,\n",
        "sep=;\nMy boxes;;\n;;\n" + (HEADER + ROW).replace(",", ";").replace("50", "50,0"),
        (HEADER + ROW).replace(",", "\t"),
        HEADER + ",,,,,\n" + HEADER + '"a.jpg", "cat", "10,0", 20 , 5e1, 60.0,,\n',
    ],
)
def test_spreadsheet_dialects_are_accepted(load_labels, text):
    dataset = load_labels(text)
    assert (get_boxes(dataset), get_label_names(dataset)) == ([BOX], ["cat"])


def test_rows_may_be_unordered_and_empty_row_is_background(load_labels):
    dataset = load_labels(
        HEADER + ROW + "b.jpg,,,,,\nmissing.jpg,cow,1,1,5,5\n" + ROW.replace(",cat", " ,dog")
    )
    assert [sample.labels.tolist() for sample in dataset.samples] == [[0, 1], []]
    assert dataset.classes == ("cat", "dog")
    assert get_issue_kinds(dataset) == ["labels with no picture"]


def test_normalized_coordinates_are_detected(load_labels):
    assert get_boxes(load_labels(HEADER + "a.jpg,cat,0.1,0.25,0.5,0.75")) == [BOX]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "photo,what,left,top\n1,2,3,4",
            "has the columns photo, what, left, top; expected filename",
        ),
        (HEADER + "a.jpg,cat,10,5,20,50,60", "line 2 has 7 cells"),
        (HEADER + 'a.jpg,"cat,10,20,50,60\n' + ROW, "line . .*quotes"),
        (HEADER + 'a.jpg,cat,10,20,"1,050",60', "line 2 has '1,050' in xmax, whose comma"),
        (HEADER.replace(",", ";") + "a.jpg;cat;10;20;1.050;60", "the point in '1.050' may be"),
        (HEADER + "a.jpg,cat,10,20,50", "line 2 has '' in ymax"),
        (HEADER + "a.jpg,,10,20,50,60", "line 2: the class name"),
        (HEADER + ROW + ",dog,10,20,50,60", "line 3 has no image name"),
        ("xmin," + HEADER, "has two columns named 'xmin'"),
    ],
)
def test_error_names_the_cause(load_labels, text, message):
    with pytest.raises(MultiboxError, match=rf"x\.csv: {message}"):
        load_labels(text)


def test_split_file_with_other_columns_raises(tmp_path):
    files = {
        "a.jpg": IMAGE,
        "train_labels.csv": HEADER + ROW,
        "val_labels.csv": "photo,what\na.jpg,cat",
    }
    with pytest.raises(MultiboxError, match=r"val_labels\.csv: has the columns photo, what"):
        write_and_load(tmp_path, files)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("a.jpg,10,20,50,60,cat\nb.jpg,,,,,\n", "cat"),
        ("b.jpg,,,,,\n/home/me/a.jpg,10,20,50,60,7\n", "7"),
        ("My boxes;;\na.jpg;10,0;20;50;60;cat\nb.jpg", "cat"),
        ("a.jpg,cat,10,20,50,60\nb.jpg", "cat"),
        ("a.jpg,7,10,20,50,60\nb.jpg", "7"),
        ("a.jpg,10,20,50,60,cat,100,80\nb.jpg", "cat"),
        ("a.jpg,100,80,cat,10,20,50,60\nb.jpg", "cat"),
    ],
)
def test_columns_of_a_file_with_no_header_are_inferred(load_labels, text, name):
    dataset = load_labels(text)
    assert (get_boxes(dataset), get_label_names(dataset)) == ([BOX], [name])
    assert get_split_paths(dataset) == {"all": ["a.jpg", "b.jpg"]}


def test_unknown_header_is_not_skipped_as_a_title(load_labels):
    with pytest.raises(MultiboxError, match="has the columns image, x, y, w, h, label"):
        load_labels("image,x,y,w,h,label\na.jpg,10,20,40,40,cat")


def test_headerless_sizes_require_the_box_format_option(tmp_path):
    files = {"a.jpg": IMAGE, "x.csv": "a.jpg,50,20,40,40,cat"}
    with pytest.raises(MultiboxError, match="--box-format xywh"):
        write_and_load(tmp_path, files)
    assert get_boxes(write_and_load(tmp_path, files, box_format="xywh")) == [[50, 20, 90, 60]]


def test_open_images_group_flags_and_class_names(tmp_path):
    header = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf,ClassName\n"
    rows = 'a,/m/1,"0,1",0.5,0.25,0.75,0,cat\na,/m/1,0,"1,000",0,1,1,cat\n'
    dataset = write_and_load(
        tmp_path, {"a.jpg": IMAGE, "validation-annotations-bbox.csv": header + rows}
    )
    assert (get_split_paths(dataset), dataset.classes) == ({"val": ["a.jpg"]}, ("cat",))
    assert get_boxes(dataset) == [BOX, [0, 0, 100, 80]]
    assert dataset.samples[0].crowd.tolist() == [False, True]
