import json

import numpy as np
import pytest
from support.inference import assert_detections_close

from multibox import Detections, MultiboxError
from multibox.inference.records import format_record, read_records

DETECTIONS = Detections(
    np.float32([[1, 2, 3.5, 4], [0, 0, 9, 9]]),
    np.float32([0.9, 0.3]),
    np.array([1, 0]),
    ("010", '猫 "x"'),
    (10, 20),
)


def test_record_has_the_documented_fields():
    assert json.loads(format_record("a.mp4", DETECTIONS[0], frame=0, time=0.0)) == {
        "image": "a.mp4",
        "frame": 0,
        "time": 0,
        "width": 10,
        "height": 20,
        "detections": [{"label": '猫 "x"', "score": 0.9, "box": [1, 2, 3.5, 4]}],
    }


def test_file_with_bom_crlf_and_blank_lines_is_read(tmp_path):
    lines = (
        format_record("a.jpg", DETECTIONS[::-1]) + b"\n" + format_record("é.jpg", DETECTIONS[:0])
    )
    (path := tmp_path / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n"))
    (first_image, detections), (second_image, empty) = read_records(path)
    assert (first_image, second_image, len(empty)) == ("a.jpg", "é.jpg", 0)
    assert_detections_close(detections, DETECTIONS)


@pytest.mark.parametrize(("old", "new"), [(b"0.9", b"NaN"), (b"3.5", b"0.5"), (b"label", b"name")])
def test_invalid_record_reports_its_line_number(tmp_path, old, new):
    line = format_record("a.jpg", DETECTIONS)
    (path := tmp_path / "a.jsonl").write_bytes(line + line.replace(old, new))
    with pytest.raises(MultiboxError, match=r"a\.jsonl, line 2"):
        read_records(path)
