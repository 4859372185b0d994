"""`predict` with lines, zones, blurring, several live sources and `--show`."""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.inference import BlobEngine, draw_blobs, make_card
from support.video import LiveServer, read_video, write_video

import multibox
from multibox.cli.app import main

SIZE = (200, 200)
LINE = "gate=-10,100,200,100"
FRAMES = [draw_blobs(SIZE, (80, y, 120, y + 20)) for y in range(170, 0, -12)]


@pytest.fixture(autouse=True)
def use_blob_engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("multibox.api.load.load_engine", lambda *_: BlobEngine())
    write_video("a.mp4", FRAMES, 10)


def read_jsonl(name="events.jsonl"):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def make_textured_image(is_detectable=True):
    """Return a red box and a green one. The left half has stripes too dark to be detected."""
    pixels = draw_blobs(SIZE, (140, 20, 180, 60), label=1)
    pixels += draw_blobs(SIZE, (20, 20, 80, 80)) * is_detectable
    pixels[:, :100:2, 2] = 100
    return pixels


def is_blurred(pixels, rows=slice(45, 60)):
    return np.asarray(pixels)[rows, 40:60, 2].std() < 10


def test_events_appear_in_the_log_the_summary_and_the_video(capfd):
    zone = "0,60,200,60,200,140,0,140"
    main(f"predict a.mp4 --line {LINE} --zone {zone} --events events.jsonl --out out".split())
    shared = {"id": 1, "label": "red", "source": "a.mp4"}
    assert read_jsonl() == [
        {"event": "enter", "name": "zone1", "frame": 4, "time": 0.4} | shared,
        {"event": "cross", "name": "gate", "direction": "in", "frame": 7, "time": 0.7} | shared,
        {"event": "exit", "name": "zone1", "frame": 10, "time": 1.0, "seconds": 0.6} | shared,
    ]
    assert capfd.readouterr().err.splitlines()[:3] == [
        "Distinct objects: 1 red",
        "Line gate: in 1 (1 red), out 0",
        "Zone zone1: entered 1 (1 red), exited 1 (1 red), mean dwell time 0.6 s",
    ]
    assert read_video("out/a.mp4")[1][0][100, 190, :2].min() > 80  # the yellow line


def test_events_are_printed_without_an_output_file(capfd):
    main(["predict", "a.mp4", "--line", "-10,100,200,100"])
    assert capfd.readouterr().out == "a.mp4, frame 7: red #1: cross line1 (in)\n"


def test_event_is_readable_at_its_final_path_during_the_run():
    counts = []
    options = {"line": LINE, "events": "events.jsonl"}
    for _ in range(2):  # the second run replaces the log
        multibox.predict("a.mp4", **options, on_result=lambda _: counts.append(len(read_jsonl())))
    assert counts == ([0] * 7 + [1] * 8) * 2


def test_earlier_events_move_to_a_numbered_file():
    for name in ("first", "second", "third"):
        multibox.predict("a.mp4", line={name: LINE.partition("=")[2]}, events="events.jsonl")
    for suffix, name in {"-2": "first", "-3": "second", "": "third"}.items():
        assert json.loads(Path(f"events{suffix}.jsonl").read_text())["name"] == name


def test_event_log_survives_a_failed_run_and_never_replaces_another_file():
    multibox.predict("a.mp4", line=LINE, events="events.jsonl")
    Path("bad.mp4").write_text("broken")
    assert multibox.predict("bad.mp4", line=LINE, events="events.jsonl").failures
    assert len(read_jsonl()) == 1
    with pytest.raises(multibox.MultiboxError, match="not an earlier result"):
        multibox.predict("a.mp4", line=LINE, events="bad.mp4")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.mp4 --events e.jsonl", "requires --line or --zone"),
        (f"a.mp4 --line {LINE} --events - --json -", "must be different files"),
        ("a.mp4 --line 1,2,3", "--line takes"),
        (f"a.png --line {LINE}", "--line requires a video"),
        ("a.mp4 --blur red", "requires --out"),
        ("a.mp4 --out out --blur rad", "Did you mean 'red'"),
    ],
)
def test_invalid_arguments_fail_before_any_output(arguments, message):
    Image.fromarray(FRAMES[0]).save("a.png")
    with pytest.raises(SystemExit, match=message):
        main(["predict", *arguments.split()])
    assert sorted(map(str, Path().iterdir())) == ["a.mp4", "a.png"]


def test_blur_applies_to_a_class_that_is_not_reported():
    Image.fromarray(make_textured_image()).save("a.png")
    summary = multibox.predict("a.png", out="out", blur=["red"], classes=["green"])
    assert summary.objects == {"green": 1}
    assert is_blurred(Image.open("out/a.png"))
    assert not is_blurred(Image.open("out/a.png"), rows=slice(150, 170))


def test_blur_applies_to_an_object_that_agnostic_nms_suppresses(monkeypatch):
    engine = BlobEngine(make_card(agnostic=True))
    monkeypatch.setattr("multibox.api.load.load_engine", lambda *_: engine)
    pixels = make_textured_image() + draw_blobs(SIZE, (20, 20, 80, 80), label=1)
    Image.fromarray(pixels).save("a.png")
    assert multibox.predict("a.png", out="out", blur=["green"]).objects == {"red": 1, "green": 1}
    assert is_blurred(Image.open("out/a.png"))
    [frame] = multibox.Detector(engine).video([pixels], blur=["green"], fps=10)
    assert is_blurred(frame.pixels)
    assert len(frame.detections) == 2


def test_blur_holds_through_missed_frames_until_the_timeout():
    images = [make_textured_image(index in (0, 3, 4, 5)) for index in range(30)]
    frames = list(multibox.Detector(BlobEngine()).video(images, blur=["red"], fps=10))
    assert all(is_blurred(frame.pixels) for frame in frames[:20])
    assert not is_blurred(frames[-1].pixels)
    assert not is_blurred(images[0])


def test_video_accepts_a_generator_that_reuses_its_buffer():
    def generate_frames():
        buffer = np.empty_like(FRAMES[0])
        for index, pixels in enumerate(FRAMES):
            buffer[:] = pixels
            yield buffer, index / 4

    frames = multibox.Detector(BlobEngine()).video(generate_frames(), line=LINE)
    assert [(event.frame, event.time) for frame in frames for event in frame.events] == [(7, 1.75)]


def test_live_sources_run_together_and_outlast_a_failed_one(caplog):
    servers = [LiveServer(scheme, frame_at=lambda _: FRAMES[6]) for scheme in ("http", "rtsp")]
    stopped_server = LiveServer("rtsp")
    stopped_server.stop()
    urls, frame_counts = [server.get_url() for server in servers], Counter()
    Path("events.jsonl").write_text('{"event":"enter","name":"previous run"}\n')

    def stop_when_all_progressed(result):
        frame_counts[result.image] += 1
        has_failed = "cannot be opened" in caplog.text
        if has_failed and min(frame_counts[name] for name in [*urls, "a.mp4"]) >= len(FRAMES):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        multibox.predict(
            [stopped_server.get_url(), *urls, "a.mp4"],
            zone="0,60,200,60,200,140,0,140",
            events="events.jsonl",
            json="results.jsonl",
            out="out",
            on_result=stop_when_all_progressed,
        )
    for server in servers:
        server.stop()
        assert len(read_video(f"out/127.0.0.1_{server.port}_live.mp4")[0]) >= len(FRAMES)
    previous_event, *events = read_jsonl()
    assert previous_event["name"] == "previous run"
    entries = [(event["source"], event["id"]) for event in events if event["event"] == "enter"]
    assert sorted(entries) == sorted((name, 1) for name in [*urls, "a.mp4"])
    assert len(read_jsonl("results.jsonl")) == frame_counts.total()


def test_show_receives_annotated_frames_and_images(monkeypatch):
    shown = []

    class FakeWindows:
        def show(self, name, pixels, time, is_live):
            shown.append((name, time, pixels[..., 2].max() > 100))

        def close(self):
            shown.append("closed")

    monkeypatch.setattr("multibox.inference.preview.PreviewWindows", FakeWindows)
    Image.fromarray(FRAMES[0]).save("a.png")
    multibox.predict(["a.png", "a.mp4"], stride=10, show=True)
    assert shown == [("a.png", None, True), ("a.mp4", 0, True), ("a.mp4", 1, True), "closed"]


@pytest.mark.skipif(sys.platform != "linux", reason="requires X11")
def test_show_without_a_display_names_the_cause(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    with pytest.raises(multibox.MultiboxError, match="--show requires"):
        multibox.predict("a.mp4", show=True)
