"""The labelme reader."""

from support.datasets import BOX, IMAGE, get_boxes, get_issue_kinds, write_and_load


def test_shape_types_are_enclosed_or_skipped(tmp_path):
    shapes = [
        ("rectangle", [[50, 60], [10, 20]]),
        ("rectangle", [[10, 20], [50, 20], [50, 60], [10, 60]]),
        (None, [[10, 20], [50, 30], [30, 60]]),
        ("circle", [[30, 40], [42, 56]]),
        ("point", [[5, 5]]),
    ]
    document = {"shapes": [{"label": "cat", "shape_type": k, "points": p} for k, p in shapes]}
    dataset = write_and_load(
        tmp_path, {"a.jpg": IMAGE, "x.json": document | {"imagePath": "..\\me\\a.jpg"}}
    )
    assert (get_boxes(dataset), get_issue_kinds(dataset)) == ([BOX] * 4, ["shapes with no box"])
