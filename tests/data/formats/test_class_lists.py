"""Reading of class list files."""

import pytest

from multibox.data.formats.class_lists import read_class_names


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "\ufeffdog \r\n\r\ntraffic light\r\n"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\ndog:9,9,9::\ntraffic light:::\n"),
        ("label_map.json", '{"traffic light": 2, "background": 0, "dog": 1}'),
    ],
)
def test_class_list_formats_give_the_same_names(tmp_path, name, text):
    (path := tmp_path / name).write_bytes(text.encode())
    assert read_class_names(path) == ["dog", "traffic light"]
