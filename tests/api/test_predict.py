import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from time import sleep
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image
from support.inference import BlobEngine, draw_blobs, make_card
from support.video import LiveServer, read_video, write_video

import multibox
from multibox.cli.app import main
from multibox.images.decode import read_image
from multibox.images.inputs import generate_test_image

RED_BOX_IMAGE = draw_blobs((200, 100), (20, 40, 120, 80))


@pytest.fixture(autouse=True)
def engine(tmp_path, monkeypatch):
    """Run each test in a temporary directory, with `BlobEngine` as the model."""
    monkeypatch.chdir(tmp_path)
    engine = BlobEngine()
    monkeypatch.setattr("multibox.api.load.load_engine", lambda *_: engine)
    return engine


def write_images(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RED_BOX_IMAGE).save(name)


def read_jsonl(name="results.jsonl"):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def read_files(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_directory_produces_an_annotated_image_and_a_record_per_image():
    names = ["a.png", "b.JPG", "c.bmp", "d.tif", "e.webp", "猫/a.png"]
    write_images(*(f"in/{name}" for name in [*names, "._a.png", ".hidden/a.png"]))
    main(["predict", "in", "--out", "out", "--json", "results.jsonl"])
    records = read_jsonl()
    assert [Path(record["image"]) for record in records] == [Path("in", name) for name in names]
    assert records[0]["detections"] == [{"label": "red", "score": 0.9, "box": [20, 40, 120, 80]}]
    assert sorted(read_files("out")) == names
    for name in names:
        assert read_image(Path("out", name)).pixels[..., 2].max() > 100  # a blue outline


def test_results_are_written_to_standard_output(capfd):
    write_images("a.png")
    main(["predict", "a.png"])
    assert capfd.readouterr().out == "a.png: 1 red\n"
    main(["predict", "a.png", "--json", "-", "--score", "0.95"])
    assert json.loads(capfd.readouterr().out)["detections"] == []


@pytest.mark.parametrize("output_options", [[], ["--out", "out"]])
def test_unreadable_files_are_reported_and_skipped(capfd, output_options):
    write_images("in/a.png", "in/z.png")
    for name in ("in/b.jpg", "in/c.mp4"):
        Path(name).write_text("broken")
    with pytest.raises(SystemExit, match="3 input files failed"):
        main(["predict", "in", "missing.jpg", "--json", "results.jsonl", *output_options])
    errors = capfd.readouterr().err
    assert all(name in errors for name in ("b.jpg", "c.mp4", "missing.jpg"))
    assert len(read_jsonl()) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "No source given"),
        (["missing.jpg"], "missing.jpg: no such file"),
        (["empty"], "empty: no images"),
        (["a.png", "--score", "30"], "score must be"),
        (["a.png", "--tile-size", "3"], "tile size must be"),
        (["a.png", "--out", "a.png"], "must be a directory"),
        (["a.png", "--classes", "rad"], "Did you mean 'red'"),
        (["--classes", "red", "a.png"], "before --classes"),
        (["a.png", "--stride", "0"], "stride must be"),
        (["a.png", "--track"], "requires a video source"),
        (["a.png", "--csv", "results.jsonl"], "must be different files"),
        (["*.jpg"], "no image or video matches"),
    ],
)
def test_invalid_arguments_fail_before_any_output(arguments, message):
    write_images("a.png")
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match=message):
        main(["predict", *arguments, "--json", "results.jsonl"])
    assert not Path("results.jsonl").exists()


def test_outputs_do_not_overwrite_inputs_other_outputs_or_unrelated_files():
    write_images("one/a.png", "two/a.png", "one/a-2.png", "three/a.png")
    before = read_files("one")
    multibox.predict(["one/a.png", "two", "three"], out="one")
    assert read_files("one").items() >= before.items()
    assert sorted(read_files("one").keys() - before.keys()) == ["a-3.png", "a-4.png", "a-5.png"]


def test_second_run_overwrites_its_outputs_unless_they_are_inputs():
    write_images("in/a.png")
    write_video("in/b.avi", [RED_BOX_IMAGE] * 2)
    for _ in range(2):
        assert multibox.predict("in", out="in/annotated", json="results.jsonl").images == 3
    assert (sorted(read_files("in/annotated")), len(read_jsonl())) == (["a.png", "b.mp4"], 3)
    multibox.predict("in/annotated/a.png", out="in/annotated")
    assert "a-2.png" in read_files("in/annotated")


@pytest.mark.parametrize("option", ["json", "csv"])
def test_json_and_csv_do_not_overwrite_unrelated_files(option):
    write_images("a.png")
    Path("labels.csv").write_text("image,label\r\na.png,cat\r\n")
    multibox.predict("a.png", json="mixed.jsonl")
    caption = '{"image":"a.jpg","caption":"a cat"}\n'
    Path("captions.jsonl").write_text(caption)
    Path("mixed.jsonl").write_text(Path("mixed.jsonl").read_text() + caption)
    before = read_files(".")
    for name in before:
        with pytest.raises(multibox.MultiboxError, match=name):
            multibox.predict("a.png", **{option: name})
    assert read_files(".") == before


@pytest.mark.parametrize("option", ["out", "crops"])
@pytest.mark.parametrize("source", ["y/images", "y/images/*.png"])
def test_output_directory_must_not_be_an_input_directory(option, source):
    write_images("y/images/a.png")
    with pytest.raises(multibox.MultiboxError, match="also an input directory"):
        multibox.predict(source, **{option: "y/images"})
    assert list(read_files("y")) == ["images/a.png"]


def test_glob_keeps_subdirectories_and_literal_names_take_precedence():
    write_images("in/a/1.png", "in/b/1.png", "in/b/2.jpg", "in/.c/1.png", "[1].png", "1.png")
    for _ in range(2):
        multibox.predict(["in/**/*.png", "[1].png"], out="in/out")
    assert sorted(read_files("in/out")) == ["[1].png", "a/1.png", "b/1.png"]


def test_unknown_suffix_is_classified_by_content():
    write_images("a.png")
    Path("a.png").rename("no_suffix")
    write_video("a.mkv", [RED_BOX_IMAGE] * 2).rename("video.001")
    Path("notes.txt").write_text("no image\n" * 100)
    summary = multibox.predict(["no_suffix", "video.001", "notes.txt"], out="out")
    assert (summary.images, len(summary.failures)) == (3, 1)
    assert sorted(read_files("out")) == ["no_suffix.jpg", "video.mp4"]


@pytest.mark.parametrize("name", ["a.png", "a.ppm", "a.jpg"])
def test_image_wider_than_the_jpeg_limit_is_annotated(name):
    Image.fromarray(draw_blobs((70_000, 20), (0, 0, 70_000, 10))).save(name, "PNG")
    assert not multibox.predict(name, out="out", crops="crops").failures
    assert read_image(f"out/{name}").size == (70_000, 20)
    assert read_image("crops/red/a_1.png").size == (70_000, 10)


@pytest.mark.parametrize("target", ["predictor.resize_image", "annotated_output.draw_detections"])
def test_out_of_memory_fails_only_that_image(monkeypatch, target):
    write_images("a.png")
    monkeypatch.setattr(f"multibox.inference.{target}", lambda *_: np.empty(2**60, np.uint8))
    [failure] = multibox.predict("a.png", out="out").failures
    assert failure.startswith("a.png: ")
    assert "not enough memory" in failure


def test_video_produces_an_annotated_video_and_a_record_per_frame():
    write_video("a.mp4", [RED_BOX_IMAGE, RED_BOX_IMAGE * 0] * 10)
    multibox.predict("a.mp4", out="out", json="results.jsonl")
    records = read_jsonl()
    assert [len(record["detections"]) for record in records] == [1, 0] * 10
    assert (records[9]["frame"], records[9]["time"]) == (9, pytest.approx(9 / 29.97, abs=1e-4))
    _, annotated = read_video("out/a.mp4")
    assert [pixels[..., 2].max() > 100 for pixels in annotated] == [True, False] * 10


def test_tiff_pages_are_processed_as_frames():
    first, *rest = map(Image.fromarray, [RED_BOX_IMAGE * 0, RED_BOX_IMAGE * 0, RED_BOX_IMAGE])
    first.save("a.tif", save_all=True, append_images=rest)
    Path("broken.tif").write_text("broken")
    summary = multibox.predict(["a.tif", "broken.tif"], json="results.jsonl", out="out")
    counts = [(record["frame"], len(record["detections"])) for record in read_jsonl()]
    assert (counts, len(summary.failures)) == ([(0, 0), (1, 0), (2, 1)], 1)


def test_track_ids_appear_in_summary_json_csv_and_crops(capfd):
    green = draw_blobs((200, 100), (0, 80, 30, 100), label=1)
    frames = [
        draw_blobs((200, 100), (x, 0, x + 40, 20), (160 - x, 40, 200 - x, 60))
        for x in range(0, 60, 6)
    ]
    write_video("a.mp4", [frame + green for frame in frames])
    options = "--classes red --stride 2 --track --csv t.csv --json results.jsonl --crops c"
    main(["predict", "a.mp4", "a.mp4", *options.split()])
    assert "Distinct objects: 4 red" in capfd.readouterr().err
    assert [record["frame"] for record in read_jsonl()] == [0, 2, 4, 6, 8] * 2
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    ids = [detection["id"] for record in read_jsonl() for detection in record["detections"]]
    assert [int(row["id"]) for row in rows] == ids == [1, 2] * 10
    assert list(rows[2].values())[:6] == ["a.mp4", "2", "0.066733", "1", "red", "0.9"]
    assert len(read_files("c/red")) == 20
    assert "a_frame000008_2_id2.jpg" in read_files("c/red")


@pytest.mark.parametrize("name", ["=1+1", "-2", "@a", " +b", "../../up", "/root", "..", "NUL"])
def test_class_names_are_escaped_in_csv_and_crop_paths(engine, name):
    engine.card = make_card(classes=[name, "green", "blue"])
    write_images("=a.png")
    multibox.predict("=a.png", csv="t.csv", crops="deep/down/crops")
    [row] = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert row["image"] == "'=a.png"
    assert row["label"] == (f"'{name}" if name[0] in "=-@ " else name)
    [crop] = Path().rglob("*.jpg")
    assert crop.parent.parent == Path("deep/down/crops")
    assert crop.parent.name != "NUL"
    assert read_image(crop).size == (100, 40)


def interrupt_at(frame):
    def raise_interrupt(result):
        if result.frame >= frame:
            raise KeyboardInterrupt

    return raise_interrupt


def test_failed_run_keeps_previous_outputs(caplog):
    video = write_video("a.mkv", [generate_test_image((96, 64), seed % 2) for seed in range(40)])
    Path("bad.jpg").write_text("broken")
    outputs = {"out": "out", "json": "out/results.jsonl", "csv": "out/results.csv"}
    multibox.predict(video, **outputs)
    before = read_files("out")

    assert multibox.predict("bad.jpg", **outputs).failures
    assert read_files("out") == before

    with pytest.raises(KeyboardInterrupt):
        multibox.predict(video, **outputs, on_result=interrupt_at(4))
    assert len(read_video("out/a.partial.mp4")[0]) == 5
    assert len(read_jsonl("out/results.partial.jsonl")) == 5
    assert "a.partial.mp4" in caplog.text

    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    summary = multibox.predict(video, **outputs)
    assert "truncated after" in summary.failures[0]
    assert len(read_video("out/a.partial-2.mp4")[0]) == summary.images > 10
    assert read_files("out").items() >= before.items()


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_FSIZE")
@pytest.mark.parametrize("source", ["a.png", "a.mp4"])
def test_full_disk_names_the_path_and_keeps_the_previous_output(source):
    import resource

    write_images("a.png")
    write_video("a.mp4", [RED_BOX_IMAGE] * 5)
    multibox.predict(source, out="out")
    before, limits = read_files("out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(OSError, match=f"out/{source}"):
            multibox.predict(source, out="out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files("out").items() >= before.items()


def test_concurrent_runs_leave_one_complete_file():
    write_images("a.png", "b.png")

    def run_concurrently(_):
        multibox.predict(["b.png"] * 5, json="results.jsonl")

    multibox.predict(["a.png"] * 2, json="results.jsonl", on_result=run_concurrently)
    assert [record["image"] for record in read_jsonl()] == ["a.png"] * 2


@pytest.mark.skipif(sys.platform == "win32", reason="requires symlinks and FIFOs")
def test_symlinks_and_fifos_are_written_through():
    write_images("a.png")
    Path("link.jsonl").symlink_to("results.jsonl")
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        multibox.predict("a.png", json="link.jsonl", csv="pipe")
        assert reader.read().startswith(b"image,label,score")
    assert (Path("link.jsonl").is_symlink(), Path("pipe").is_fifo(), len(read_jsonl())) == (1, 1, 1)


def test_interrupted_camera_recording_is_kept_and_never_overwritten(monkeypatch):
    def read_frame():
        sleep(0.002)
        return True, RED_BOX_IMAGE[..., ::-1].copy()

    camera = SimpleNamespace(isOpened=lambda: True, read=read_frame, release=lambda: None)
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: camera)
    for name in ("camera-0.mp4", "camera-0-2.mp4"):
        with pytest.raises(KeyboardInterrupt):
            multibox.predict("0", out="out", json="results.jsonl", on_result=interrupt_at(4))
        labels = {(record["image"], record["detections"][0]["label"]) for record in read_jsonl()}
        assert labels == {("camera 0", "red")}
        assert len(read_video(f"out/{name}")[0]) == len(read_jsonl())


def test_url_password_is_sent_to_the_server_but_not_to_any_output(monkeypatch, capfd, caplog):
    caplog.set_level("DEBUG", "multibox")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = LiveServer("http", frame_at=lambda _: RED_BOX_IMAGE)
    outputs = {"out": "out", "crops": "crops", "json": "results.jsonl", "csv": "t.csv"}
    with pytest.raises(KeyboardInterrupt):
        multibox.predict(server.get_url("me:s3cret@"), **outputs, on_result=interrupt_at(0))
    server.stop()
    assert read_jsonl()[0]["image"] == server.get_url()
    assert len(read_video(f"out/127.0.0.1_{server.port}_live.mp4")[0]) == 1
    assert "s3cret" not in f"{read_files('.')}{capfd.readouterr()}{caplog.text}"


@pytest.mark.parametrize("prefix", ["rtps://", "rtsp:/", "", "//"])
def test_malformed_url_is_reported_without_its_password(prefix):
    with pytest.raises(multibox.MultiboxError) as error_info:
        multibox.predict(f"{prefix}me:s3cret@127.0.0.1/live?a=1")
    assert "s3cret" not in str(error_info.value)


def test_image_prediction_imports_no_video_library_and_keeps_the_environment():
    write_images("a.png")
    write_video("a.mp4", [RED_BOX_IMAGE] * 2)
    program = """
import cv2, os, sys  # importing OpenCV sets environment variables
before = dict(os.environ)
import multibox
multibox.predict("a.png")
assert not {"av", "multibox.inference.tracking", "tkinter", "torch"} & set(sys.modules)
multibox.predict("a.mp4", out="out", track=True)
assert os.environ == before
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


def test_help_imports_no_heavy_library():
    program = """
import sys
sys.modules.update(numpy=None, cv2=None, torch=None, openvino=None)
from multibox.cli.app import main
for command in ([], ["predict"], ["export"], ["bench"]):
    main([*command, "--help"])
"""
    help_text = subprocess.check_output([sys.executable, "-c", program], timeout=100)
    assert b"--max-detections" in help_text
