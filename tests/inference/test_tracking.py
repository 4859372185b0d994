import gc

import numpy as np
import pytest
from support.tracking import SCENES, make_detections

import multibox
from multibox import MultiboxError, Tracker
from multibox.inference.tracking import Track


def make_row_of_boxes(frame):
    return make_detections([(x, 100, x + 50, 150, score, label) for x, score, label in frame])


def compute_track_ids(frames, tracker=None, interval=0.1):
    """Track `frames`. Each is a list of (x, score, label), by descending score."""
    tracker = tracker or Tracker(score=0.3)
    return [
        tracker.update(make_row_of_boxes(frame), index * interval).ids.tolist()
        for index, frame in enumerate(frames)
    ]


@pytest.mark.parametrize("name", [name for name in SCENES if name != "all at once"])
def test_simulated_scene_gives_the_exact_counts(name):
    scene = SCENES[name]
    width, height = scene.size
    tracker, events = Tracker(line=(width / 2, 0, width / 2, height)), []
    for detections, time in scene.generate_frames(seed=1):
        tracker.update(detections, time)
        events += tracker.events
    assert tracker.counts == {"car": scene.object_count}
    assert sorted(event.id for event in events) == list(range(1, scene.object_count + 1))


def test_crossing_objects_keep_their_ids():
    frames = [[(20 * step, 0.9, 0), (410 - 20 * step, 0.8, 0)] for step in range(20)]
    assert compute_track_ids(frames)[1:] == [[1, 2]] * 19


def test_fast_convoy_is_not_matched_backward():
    # Each object's nearest detection in the next frame is that of its follower.
    frames = [[(100 + 75 * step + 130 * k, 0.9, 0) for k in range(3)] for step in range(12)]
    tracker = Tracker()
    assert len({tuple(ids) for ids in compute_track_ids(frames, tracker)[4:]}) == 1
    assert tracker.counts == {"car": 3}


def test_track_survives_a_gap_until_the_timeout():
    frames = [[(10 * step, 0.9, 0)] for step in range(60)]
    frames[10:16], frames[25:50] = [[]] * 6, [[]] * 25
    ids = compute_track_ids(frames)
    assert (ids[9], ids[16], ids[59]) == ([1], [1], [2])


def test_track_expires_during_a_gap_without_frames():
    tracker, detections = Tracker(), make_row_of_boxes([(100, 0.9, 0)])
    ids = [tracker.update(detections, time).ids[0] for time in (0, 0.1, 30, 30.1)]
    assert ids == [-1, 1, -1, 2]


def test_time_lapse_is_tracked():
    frames = [[(100 + 5 * step, 0.9, 0)] for step in range(6)]
    assert compute_track_ids(frames, interval=10)[1:] == [[1]] * 5


def test_low_scores_extend_a_track_but_do_not_start_one():
    scores = [0.9] * 3 + [0.15] * 30 + [0.9]
    frames = [[(10 * step, score, 0), (900, 0.15, 0)] for step, score in enumerate(scores)]
    assert compute_track_ids(frames)[1:] == [[1, -1]] * 33


def test_class_is_decided_by_vote():
    tracker = Tracker()
    results = [
        tracker.update(make_row_of_boxes([(100, 0.9, label)]), index / 10)
        for index, label in enumerate([2, 0, 0, 0, 2, 0])
    ]
    assert [(result.names[0], result.ids[0]) for result in results[2:]] == [("car", 1)] * 4
    assert tracker.counts == {"car": 1}


def test_overlapping_objects_of_two_classes_keep_their_ids():
    frames = [[(100 + 10 * step, 0.9, 0), (120 + 10 * step, 0.8, 1)] for step in range(10)]
    frames[5] = frames[5][1:]
    assert compute_track_ids(frames)[4:7] == [[1, 2], [2], [1, 2]]


def test_false_positives_get_no_id_and_are_released():
    tracker, rng = Tracker(), np.random.default_rng(0)
    for index in range(300):
        rows = [(x, y, x + 50, y + 50, 0.5, 0) for x, y in rng.uniform(0, (1900, 950), (2, 2))]
        tracker.update(make_detections(rows), index / 25)
    assert not tracker.counts
    assert sum(type(item) is Track for item in gc.get_objects()) < 100


def test_time_must_not_decrease():
    tracker = Tracker()
    tracker.update(make_detections([]), 5)
    with pytest.raises(MultiboxError, match="new Tracker for each video"):
        tracker.update(make_detections([]), 0)


def test_real_video_has_two_crossings_in_each_direction(shared):
    video_path = shared / "data/video/car-detection.mp4"
    summary = multibox.predict(video_path, stride=2, line="0,216,768,216", device="cpu")
    [line] = summary.regions
    assert (summary.frames, line.inward.total(), line.outward.total()) == (189, 2, 2)
