import numpy as np
import pytest
from support.tracking import make_detections

from multibox import MultiboxError, Tracker
from multibox.inference.counting import parse_regions

LINE = "gate=400,500,600,500"
ZONE = "lot=400,400,600,400,600,600,400,600"


def collect_events(centers, **options):
    """Track a 60-pixel box at 10 fps. A center of None is a missed detection."""
    tracker, events = Tracker(**options), []
    for index, center in enumerate(centers):
        rows = [] if center is None else [(*np.add(center, -30), *np.add(center, 30), 0.9, 0)]
        tracker.update(make_detections(rows), index / 10)
        events += tracker.events
    return events


def make_vertical_path(*ys, x=500):
    return [(x, y) for y in ys]


@pytest.mark.parametrize(
    ("centers", "expected"),
    [
        (make_vertical_path(*range(565, 420, -10)), ["in"]),
        (make_vertical_path(*range(445, 560, 10), *range(555, 440, -10)), ["out", "in"]),
        (make_vertical_path(*range(565, 420, -10), x=700), []),  # beside the segment
        (make_vertical_path(*range(445, 500, 10), *[505, 495] * 20), ["out"]),
        (make_vertical_path(*range(445, 500, 10), *[505, 495] * 20, 505, 515, 525), ["out"]),
        (make_vertical_path(*[505, 495] * 20), []),  # parked on the line
        (make_vertical_path(460, 550, 640, 730), ["out"]),  # before the track is confirmed
        ([*make_vertical_path(440, 455, 470), None, None, (500, 515)], ["out"]),
    ],
)
def test_line_counts_each_crossing_once(centers, expected):
    assert [event.direction for event in collect_events(centers, line=LINE)] == expected


def test_direction_matches_supervision():
    import supervision

    line_zone = supervision.LineZone(supervision.Point(400, 500), supervision.Point(600, 500))
    tracker, directions = Tracker(line=LINE), []
    for index, y in enumerate(range(600, 340, -10)):
        detections = tracker.update(make_detections([(470, y, 530, y + 60, 0.9, 0)]), index / 10)
        line_zone.trigger(detections.to_supervision())
        directions += [event.direction for event in tracker.events]
    assert (directions, line_zone.in_count, line_zone.out_count) == (["in"], 1, 0)


@pytest.mark.parametrize(
    ("centers", "expected_seconds"),
    [
        (make_vertical_path(*range(345, 700, 10)), 2.0),
        (make_vertical_path(*range(505, 700, 10)), 1.0),  # first detected inside
        ([*make_vertical_path(*range(345, 506, 10)), *[None] * 30], 1.0),  # last detected inside
        (make_vertical_path(365, 375, 385, 395, *[405, 395] * 5, 385, 375), 0.9),  # jitter
    ],
)
def test_zone_reports_one_entry_and_one_exit(centers, expected_seconds):
    events = [(event.event, event.seconds) for event in collect_events(centers, zone=ZONE)]
    assert events == [("enter", None), ("exit", expected_seconds)]


@pytest.mark.parametrize(
    ("line", "expected_names"),
    [
        ("0, 5, 9, 5", ["line1"]),
        ((0, 5, 9, 5), ["line1"]),
        (np.array([[0, 5], [9, 5]]), ["line1"]),
        (["a=b=0,5,9,5", [(0, 5), (9, 5)]], ["a=b", "line2"]),
        ({"门": (0, 5, 9, 5)}, ["门"]),
    ],
)
def test_line_accepts_text_coordinates_and_mappings(line, expected_names):
    regions = parse_regions(line, None)
    assert [region.name for region in regions] == expected_names
    assert all(region.points.tolist() == [[0, 5], [9, 5]] for region in regions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"line": text}, "X0,Y0,X1,Y1") for text in ("", "1,2,3", "5,5,5,5", "0,0,nan,9", "a")],
        ({"line": "0,0,5,5,9,9"}, "two distinct points"),
        ({"zone": "0,0,5,5,9,9"}, "enclose an area"),
        ({"line": "0,0.5,1,0.5"}, "takes pixels"),
        ({"line": "a\n1=0,5,9,5"}, "control characters"),
        ({"line": "a=0,5,9,5", "zone": "a=0,0,9,0,9,9"}, "unique names"),
        ({"line": "0,1200,900,1200"}, "outside the 2000 x 1000 frame"),
    ],
)
def test_invalid_region_is_rejected(options, message):
    with pytest.raises(MultiboxError, match=message):
        collect_events([None], **options)
