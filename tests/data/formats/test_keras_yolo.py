"""The Keras-YOLO reader."""

import pytest
from support.datasets import IMAGE, get_split_paths, write_and_load

from multibox.utils.errors import MultiboxError

TWO_IMAGES = {"a.jpg": IMAGE, "b.jpg": IMAGE}


def test_plain_image_list_is_not_read_as_backgrounds(tmp_path):
    files = TWO_IMAGES | {"train.txt": "/me/a.jpg 10,20,50,60,0", "test.txt": "/me/b.jpg"}
    assert get_split_paths(write_and_load(tmp_path, files)) == {"train": ["a.jpg"]}
    with pytest.raises(MultiboxError, match=r"train\.txt: line 1 has '1,2,3'; expected a box"):
        write_and_load(tmp_path, {"train.txt": "a.jpg 10,20,50,60,0 1,2,3"})
