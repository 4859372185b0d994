"""Measure the tracker's accuracy and its cost.

    PYTHONPATH=tests python benchmarks/tracking.py crossings VIDEO [--model M]
    PYTHONPATH=tests python benchmarks/tracking.py idf1 MOT15/train [SEQUENCE...] [--stride N]
    PYTHONPATH=tests python benchmarks/tracking.py scenes [--seeds 20]
    PYTHONPATH=tests python benchmarks/tracking.py overhead VIDEO [--model M]

VIDEO is Intel's car-detection.mp4. `idf1` needs `pip install trackers`, and `det/det.txt` and
`gt/gt.txt` for each sequence. The detections are those of github.com/abewley/sort. The tracker's
constants were chosen on the nine sequences other than TUD-Campus and TUD-Stadtmitte.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import cyclopts
import numpy as np
from support.tracking import SCENES, make_detections

import multibox
from multibox.boxes.ops import box_iou

ROAD_LINE = "0,216,768,216"
ROAD_ZONE = "100,100,668,100,668,332,100,332"
# Name -> (frame rate, frame size)
SEQUENCES = {
    "ADL-Rundle-6": (30, (1920, 1080)),
    "ADL-Rundle-8": (30, (1920, 1080)),
    "ETH-Bahnhof": (14, (640, 480)),
    "ETH-Pedcross2": (14, (640, 480)),
    "ETH-Sunnyday": (14, (640, 480)),
    "KITTI-13": (10, (1242, 375)),
    "KITTI-17": (10, (1224, 370)),
    "PETS09-S2L1": (7, (768, 576)),
    "Venice-2": (30, (1920, 1080)),
    "TUD-Campus": (25, (640, 480)),
    "TUD-Stadtmitte": (25, (640, 480)),
}

app = cyclopts.App(help=__doc__)


@app.command(name="crossings")
def check_crossings(video: Path, *, model: str | None = None):
    """Exit with status 1 unless two cars cross in each direction at strides 1, 2 and 4."""
    is_correct = True
    for stride in (1, 2, 4):
        with TemporaryDirectory() as directory:
            path = Path(directory, "events.jsonl")
            summary = multibox.predict(
                video, model=model, line=ROAD_LINE, events=path, stride=stride
            )
            events = [json.loads(line) for line in path.read_text().splitlines()]
        print(f"Stride {stride}: {summary}\n")
        is_correct &= Counter(event["direction"] for event in events) == {"in": 2, "out": 2}
    sys.exit(0 if is_correct else "Expected two crossings in each direction.")


def load_sequence(directory: Path, stride: int):
    """Return each frame's detections, time, ground-truth ids and ground-truth boxes."""
    frame_rate, size = SEQUENCES[directory.name]
    detected, truth = (np.loadtxt(directory / f"{n}/{n}.txt", delimiter=",") for n in ("det", "gt"))
    truth = truth[truth[:, 6] != 0]  # the benchmark ignores these rows
    for table in (detected, truth):
        table[:, 4:6] += table[:, 2:4]
    detected[:, 7] = 0  # the label
    frames = []
    for index in range(1, int(max(detected[:, 0].max(), truth[:, 0].max())) + 1, stride):
        detections = make_detections(detected[detected[:, 0] == index, 2:8], size)
        rows = truth[truth[:, 0] == index]
        frames.append((detections, index / frame_rate, rows[:, 1].astype(int), rows[:, 2:6]))
    return frames


def compute_idf1(frames, outputs) -> float:
    """Score the ids and boxes in `outputs` with the implementation in `trackers`."""
    from trackers.eval.identity import compute_identity_metrics

    outputs = [(ids[ids >= 0], boxes[ids >= 0]) for ids, boxes in outputs]
    overlaps = [
        box_iou(f[3][:, None], boxes) for f, (_, boxes) in zip(frames, outputs, strict=True)
    ]
    ids = [frame[2] for frame in frames], [ids for ids, _ in outputs]
    return 100 * compute_identity_metrics(*ids, overlaps)["IDF1"]


def run_tracker(frames):
    tracker = multibox.Tracker()
    results = [tracker.update(detections, time) for detections, time, *_ in frames]
    return [(result.ids, result.boxes) for result in results]


def run_byte_track(frames, **options):
    from trackers import ByteTrackTracker

    tracker = ByteTrackTracker(**options)
    results = [tracker.update(detections.to_supervision()) for detections, *_ in frames]
    return [(result.tracker_id, result.xyxy) for result in results]


@app.command(name="idf1")
def compare_idf1(root: Path, *sequences: str, stride: int = 1):
    """Compare IDF1 with the ByteTrack of `trackers`, on the same detections."""
    print(f"{'':16}{'multibox':>10}{'ByteTrack':>11}{'ByteTrack, given the frame rate':>33}")
    for name in sequences or SEQUENCES:
        frames = load_sequence(root / name, stride)
        outputs = (
            run_tracker(frames),
            run_byte_track(frames),
            run_byte_track(frames, frame_rate=SEQUENCES[name][0] / stride),
        )
        scores = [compute_idf1(frames, output) for output in outputs]
        print(f"{name:16}{scores[0]:10.1f}{scores[1]:11.1f}{scores[2]:33.1f}")


@app.command(name="scenes")
def count_scenes(*, seeds: int = 20):
    """Report how many simulated scenes give the exact numbers of objects and of crossings."""
    for name, scene in SCENES.items():
        exact_count, (width, height) = 0, scene.size
        for seed in range(seeds):
            tracker, crossing_count = multibox.Tracker(line=(width / 2, 0, width / 2, height)), 0
            for detections, time in scene.generate_frames(seed):
                tracker.update(detections, time)
                crossing_count += len(tracker.events)
            exact_count += tracker.counts == {"car": scene.object_count} == {"car": crossing_count}
        print(f"{name}: {exact_count} of {seeds} exact")


@app.command(name="overhead")
def measure_overhead(video: Path, *, model: str | None = None, rounds: int = 15):
    """Time `predict` without and with tracking, a line and a zone, in alternating runs."""
    cases = [{}, {"line": ROAD_LINE, "zone": ROAD_ZONE}]

    def time_case(options):
        start = process_time()
        seconds = multibox.predict(video, model=model, **options).seconds
        return seconds, process_time() - start

    durations = np.array([[time_case(options) for options in cases] for _ in range(rounds + 1)])
    for name, (plain, counted) in zip(("Wall", "CPU"), durations[1:].T, strict=True):
        low, median, high = np.percentile(100 * (1 - plain / counted), [25, 50, 75])
        print(
            f"{name} time: {np.median(plain):.2f} s without tracking; "
            f"cost {median:.1f}% (quartiles {low:.1f}% and {high:.1f}%)"
        )


if __name__ == "__main__":
    app()
