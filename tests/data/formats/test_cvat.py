"""The CVAT XML reader."""

from support.datasets import (
    BOX,
    IMAGE,
    get_boxes,
    get_issue_kinds,
    get_label_names,
    get_split_paths,
    write_and_load,
)

TWO_IMAGES = {"a.jpg": IMAGE, "b.jpg": IMAGE}


def test_shapes_and_subsets(tmp_path):
    xml = """<annotations><meta><project><labels>
      <label><name>dog</name></label><label><name>cat</name></label>
      <label><name>night</name><type>tag</type></label></labels></project></meta>
      <image name="a.jpg" subset="Train"><tag label="night"/>
        <box label="dog" xtl="10" ytl="20" xbr="50" ybr="60" rotation="90"/>
        <polygon label="cat" points="10,20;50,30;30,60"/>
        <ellipse label="cat" cx="30" cy="40" rx="20" ry="20" rotation="45"/>
        <mask label="cat" rle="1, 5" left="10" top="20" width="40" height="40"/>
        <polyline label="cat" points="1,2;3,4"/></image>
      <image name="b.jpg" subset="Validation"><tag label="night"/></image></annotations>"""
    dataset = write_and_load(tmp_path, TWO_IMAGES | {"annotations.xml": xml})
    assert (dataset.classes, get_boxes(dataset)) == (("dog", "cat"), [BOX] * 4)
    assert get_split_paths(dataset) == {"train": ["a.jpg"], "val": ["b.jpg"]}
    assert get_issue_kinds(dataset) == ["shapes with no box", "rotated boxes"]


def test_tracks_are_expanded_to_frames(tmp_path):
    def make_track(label, *outside):
        shapes = (
            f'<box frame="{n}" outside="{is_outside}" xtl="10" ytl="20" xbr="50" ybr="60"/>'
            for n, is_outside in enumerate(outside)
        )
        return f'<track label="{label}">{"".join(shapes)}</track>'

    frames = {f"images/frame_00000{n}.PNG": IMAGE for n in range(2)}
    xml = f"<annotations>{make_track('cat', 0, 0)}{make_track('dog', 0, 1)}</annotations>"
    dataset = write_and_load(tmp_path, frames | {"annotations.xml": xml})
    assert get_label_names(dataset) == ["cat", "dog", "cat"]
