"""The Create ML reader."""

from support.datasets import BOX, IMAGE, get_boxes, write_and_load

TWO_IMAGES = {"a.jpg": IMAGE, "b.jpg": IMAGE}


def test_one_file_per_image_as_written_by_labelimg(tmp_path):
    cat = {"label": "cat", "coordinates": {"x": 30, "y": 40, "width": 40, "height": 40}}
    files = {"a.json": [{"image": "a.jpg", "annotations": []}]}
    dataset = write_and_load(
        tmp_path, TWO_IMAGES | files | {"b.json": [{"image": "b.jpg", "annotations": [cat]}]}
    )
    assert (len(dataset.samples), get_boxes(dataset)) == (2, [BOX])
