import csv
import json
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.inference import BlobEngine, draw_blobs
from support.labelling import COCO_FILE, read_files, read_labels, write_image, write_input_images
from support.video import write_video

import multibox
from multibox import Detector, MultiboxError
from multibox.cli.app import main
from multibox.data.journal import LabelJournal
from multibox.labelling import drafting
from multibox.labelling.directory import DraftDirectory

parametrize_format = pytest.mark.parametrize("to", ["voc", "coco", "yolo"])


@pytest.fixture(autouse=True)
def detector(monkeypatch):
    detector = Detector(BlobEngine())
    monkeypatch.setattr("multibox.api.load.load_engine", lambda *_, **__: detector.engine)
    return detector


@pytest.fixture
def inputs(tmp_path):
    return write_input_images(tmp_path / "inputs")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "drafts"


@parametrize_format
def test_drafts_match_predict(to, inputs, out, detector):
    (exif := Image.Exif())[0x0112] = 6  # Orientation: rotated by 90 degrees
    write_image(inputs / "rotated.jpg", 5, exif=exif)
    write_image(inputs / "phone.avif", 6)
    for seed, name in enumerate(["a/0.png", "b/0.PNG", "1.bmp", "classes.png", "=café [1] &.png"]):
        write_image(inputs / name, 10 + seed)
    shutil.copy(inputs / "2.png", inputs / "duplicate.png")
    Image.new("RGB", (50, 40)).save(inputs / "empty.png")
    before = read_files(inputs)

    drafts = multibox.label(inputs, to=to, out=out)
    labels, journal = read_labels(out), LabelJournal(out)
    assert drafts.pictures == len(labels) == len(before) - 1
    assert "duplicate.png" not in labels
    assert "phone.jpg" in labels
    for entry in journal.entries.values():
        expected = detector.predict(inputs / entry.source)
        assert [name for name, _ in labels[entry.file_name]] == expected.names
        boxes = np.reshape([box for _, box in labels[entry.file_name]], (-1, 4))
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.011)
    assert read_files(inputs) == before
    assert "the bundled model" in (out / "MODEL_LABELLED.md").read_text()


def apply_corrections(out, to):
    """Edit the dataset: relabel image 0, clear 1, delete the label of 2, and delete image 3."""
    next(out.glob("*/3.png")).unlink()
    if to == "coco":
        document = json.loads((out / COCO_FILE).read_text())
        document["images"] = document["images"][:2]
        document["annotations"] = [
            {**document["annotations"][0], "category_id": 2, "is_checked": True}
        ]
        for category in document["categories"]:  # labeling tools may reassign IDs
            category["id"] = {1: 7, 2: 2, 3: 1}[category["id"]]
        (out / COCO_FILE).write_text(json.dumps(document))
        return
    files = sorted(out.glob("*/[0-3].xml" if to == "voc" else "labels/[0-3].txt"))
    if to == "voc":
        files[0].write_text(files[0].read_text().replace("red", "green"))
    else:
        files[0].write_text("1" + files[0].read_text()[1:])
    files[1].write_text("<annotation></annotation>" if to == "voc" else "")
    files[2].unlink()
    files[3].unlink()


@parametrize_format
def test_rerun_adds_new_images_and_preserves_corrections(to, inputs, out):
    multibox.label(inputs, to=to, out=out)
    apply_corrections(out, to)
    corrected = read_labels(out)
    assert corrected["0.png"][0][0] == "green"
    assert not any(corrected.get(f"{index}.png") for index in (1, 2, 3))

    moved = inputs.rename(inputs.with_name("moved"))
    (moved / "2.png").rename(moved / "renamed.png")
    write_image(moved / "later" / "3.png", 9)
    drafts = multibox.label(moved, to=to, out=out, score=0.5)
    assert (drafts.pictures, drafts.objects, drafts.kept) == (1, 2, 4)
    labels = read_labels(out)
    assert [name for name, _ in labels.pop("3-2.png")] == ["red", "blue"]
    assert labels == corrected
    assert "3.png" not in (out / "review.csv").read_text()
    assert to != "coco" or '"is_checked":true' in (out / COCO_FILE).read_text()

    before = read_files(out)
    assert multibox.label(moved, to=to, out=out).pictures == 0
    assert read_files(out) == before


@parametrize_format
def test_run_resumes_after_crash_at_any_step(to, inputs, tmp_path, monkeypatch):
    """A snapshot before each rename or removal simulates a crash at that point."""
    monkeypatch.setattr("os.fsync", lambda _: None)
    (inputs / "3.png").unlink()
    multibox.label(inputs / "0.png", to=to, out=(out := tmp_path / "drafts"))
    snapshots, counter = [], count()

    def wrap_with_snapshot(function):
        def snapshot_and_call(*arguments, **options):
            snapshots.append(shutil.copytree(out, tmp_path / f"snapshot-{next(counter)}"))
            return function(*arguments, **options)

        return snapshot_and_call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, wrap_with_snapshot(getattr(Path, name)))
        multibox.label(inputs, to=to, out=out)
    assert len(snapshots) > 7
    expected = read_labels(out)
    for directory in snapshots:
        multibox.label(inputs, to=to, out=directory)
        assert read_labels(directory) == expected


@pytest.mark.parametrize(("end", "entry_count"), [(-1, 4), (-20, 3)])
def test_unterminated_journal_line_is_repaired(inputs, out, end, entry_count):
    multibox.label(inputs, to="voc", out=out)
    path = out / "drafts.jsonl"
    path.write_bytes(content := path.read_bytes()[:end])
    journal = LabelJournal(out)
    assert (len(journal.entries), path.read_bytes()) == (entry_count, content)
    journal.append([journal.entries["0.png"]])
    assert LabelJournal(out).entries == journal.entries


@pytest.mark.parametrize("save_interval", [0, 100])
def test_keyboard_interrupt_saves_completed_drafts(inputs, out, monkeypatch, save_interval):
    calls, make_draft = count(), drafting.make_draft

    def interrupt_third_call(*arguments):
        if next(calls) == 2:
            assert len(list(out.glob("images/*"))) == (0 if save_interval else 2)
            raise KeyboardInterrupt
        return make_draft(*arguments)

    monkeypatch.setattr(drafting, "make_draft", interrupt_third_call)
    monkeypatch.setattr(drafting, "MIN_SAVE_INTERVAL", save_interval)
    monkeypatch.setattr(drafting, "MAX_SAVE_INTERVAL", save_interval)
    with pytest.raises(KeyboardInterrupt):
        multibox.label(inputs, to="coco", out=out)
    assert list(read_labels(out)) == ["0.png", "1.png"]
    drafts = multibox.label(inputs, to="coco", out=out)
    assert (drafts.pictures, drafts.kept, len(read_labels(out))) == (2, 2, 4)


def test_later_model_may_order_classes_differently(inputs, out, detector):
    multibox.label(inputs / "0.png", to="yolo", out=out)
    detector.engine.card = replace(detector.card, classes=("Blue", "green", "red"))
    multibox.label(inputs, to="yolo", out=out, model="runs/second/model.safetensors")
    assert [name for name, _ in read_labels(out)["1.png"]] == ["blue", "red"]
    assert "`second/model.safetensors (blobs)`" in (out / "MODEL_LABELLED.md").read_text()


def test_omitting_drafted_class_is_rejected_after_it_is_respelled(inputs, out):
    multibox.label(inputs / "0.png", to="voc", out=out, classes=["red", "blue"])
    (out / "classes.txt").write_text("red\nBlue\n")
    with pytest.raises(MultiboxError, match="also has 'Blue'"):
        multibox.label(inputs, to="voc", out=out, classes=["red"])
    (out / "classes.txt").write_text("red\nnavy\n")
    with pytest.raises(MultiboxError, match="has 'navy', but the model"):
        multibox.label(inputs, out=out)


def test_invalid_arguments_modify_no_files(inputs, out, tmp_path):
    with pytest.raises(MultiboxError, match=r"(?s)Did you mean 'green'.*owlv2.*multibox train"):
        multibox.label(inputs, to="voc", out=out, classes=["gren"])
    assert not out.exists()
    multibox.label(inputs / "0.png", to="voc", out=out, classes=["red", "blue"])
    before = read_files(tmp_path)
    for overrides, message in [
        ({"to": "coco"}, "contains voc labels"),
        ({"to": "tutorial"}, "Unknown format"),
        ({"classes": ["red", "green", "blue"]}, "has no class 'green'"),
        ({"classes": ["red"]}, "also has 'blue'"),
        ({"out": inputs}, "must be a new or empty directory"),
        ({"out": tmp_path / "new", "to": None}, "--to is required"),
        ({"out": tmp_path / "new", "model": "none", "classes": None}, "needs --classes"),
        ({"model": "none", "redraft": True}, "--redraft needs a model"),
        ({"every": -1}, "--every must be"),
        ({"rename": "rde=car"}, "Did you mean 'red'"),
        ({"accept": ["0.png", "9.png"]}, "9.png: matches no image"),
        ({"accept": ""}, "matches no image"),
        ({"pictures": []}, "No input images"),
        ({"pictures": [0]}, "save a stream or camera"),
        ({"pictures": tmp_path / "nowhere"}, "no such file"),
    ]:
        options = {"pictures": inputs, "to": "voc", "out": out, "classes": ["red", "blue"]}
        with pytest.raises(MultiboxError, match=message):
            multibox.label(**options | overrides)
    with (
        DraftDirectory(out, "voc").lock(["red", "blue"]),
        pytest.raises(MultiboxError, match="another `multibox label`"),
    ):
        multibox.label(**options)
    assert read_files(tmp_path) == before


def test_invalid_coco_file_is_not_modified(inputs, out):
    multibox.label(inputs / "0.png", to="coco", out=out)
    (out / COCO_FILE).write_text('{"images": [')
    with pytest.raises(MultiboxError, match="instances_default"):
        multibox.label(inputs, to="coco", out=out)
    assert (out / COCO_FILE).read_text() == '{"images": ['


def test_command_reports_summary_and_failures(inputs, capsys):
    """The output may be inside the input directory, and a corrupt image is skipped."""
    (inputs / "bad.jpg").write_bytes(b"no image")
    Image.new("RGB", (50, 40)).save(inputs / "=empty.png")
    command = ["label", str(inputs), "--to", "yolo", "--out", str(inputs / "drafts")]
    for summary in ("Drafted 5 images with 4 objects", "Skipped 5 already added"):
        with pytest.raises(SystemExit, match="1 input file failed"):
            main([*command, "--classes", "red"])
        captured = capsys.readouterr()
        assert summary in captured.out
        assert "=empty.png: no detections" in captured.out
        assert "bad.jpg" in captured.err
    rows = list(csv.reader((inputs / "drafts" / "review.csv").read_text().splitlines()))
    assert rows[:2] == [
        ["picture", "doubt", "objects", "why"],
        ["'=empty.png", "1.0", "0", "no detections"],
    ]
    assert sorted(rows[2:]) == [[f"{index}.png", "0.1", "1", "confident"] for index in range(4)]
    main(["label", "--out", str(inputs / "drafts"), "--accept", "=empty.png", "[01].png"])
    assert "Accepted 3 drafts. Reviewed: 3 of 5." in capsys.readouterr().out


def test_rename_merges_classes(inputs, out):
    """Magenta is detected as red and as blue, and must get one box."""
    pixels = draw_blobs((100, 100), (10, 10, 50, 50))
    Image.fromarray(pixels + pixels[..., ::-1]).save(inputs / "magenta.png")
    rename = ["red=shape", "blue=shape"]
    multibox.label(inputs / "0.png", to="yolo", out=out, classes=["shape"], rename=rename)
    multibox.label(inputs, out=out, classes=["red", "blue"], rename=rename)
    labels = read_labels(out)
    assert labels.pop("magenta.png") == [("shape", [10, 10, 50, 50])]
    assert [[name for name, _ in objects] for objects in labels.values()] == [["shape"] * 2] * 4
    with pytest.raises(MultiboxError, match=r"has 'shape', but the model has only .* --rename"):
        multibox.label(inputs, out=out)


def test_drafts_use_class_thresholds(inputs, out, detector):
    detector.engine.card = replace(detector.card, class_thresholds={"blue": 0.75})
    drafts = multibox.label(inputs / "0.png", to="voc", out=out)
    assert [name for name, _ in read_labels(out)["0.png"]] == ["red"]
    assert drafts.review == [(out / "JPEGImages" / "0.png", "1 possibly missed")]


def test_video_is_sampled_without_near_duplicates(tmp_path, out):
    """The object moves for a second, stops for two, and then returns to its first position."""
    positions = [0, 10, 20, 30, *[40] * 8, 0, 0]
    frames = [draw_blobs((160, 96), (x + 10, 20, x + 50, 60)) for x in positions]
    (directory := tmp_path / "videos").mkdir()
    video = write_video(directory / "clip.mp4", frames, rate=4)
    (directory / "broken.mp4").write_bytes(b"no video")

    drafts = multibox.label(directory, to="coco", out=out, every=0.5)
    assert ["broken.mp4" in str(error) for error in drafts.failures] == [True]
    lefts = {name: objects[0][1][0] for name, objects in read_labels(out).items()}
    expected = {"clip-000000.jpg": 10, "clip-000002.jpg": 30, "clip-000004.jpg": 50}
    assert lefts == pytest.approx(expected, abs=1.5)

    (out / "images" / "clip-000002.jpg").unlink()
    drafts = multibox.label(video.rename(tmp_path / "renamed.mp4"), out=out, every=0)
    assert (drafts.pictures, drafts.kept) == (2, 3)
    assert not list(out.glob(".partial-drafts/frames"))


def test_each_tiff_page_is_drafted(tmp_path, out):
    first, *others = (Image.fromarray(draw_blobs((90, 90), (x, 9, 80, 80))) for x in (10, 30, 50))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=others)
    assert multibox.label(tmp_path / "stack.tif", to="voc", out=out).pictures == 3


def test_copies_of_corrected_and_deleted_images_are_skipped(inputs, out):
    multibox.label(inputs, to="voc", out=out)
    apply_corrections(out, "voc")
    shutil.copytree(inputs, backup := inputs.with_name("backup"))
    for name in ("0", "3"):  # corrected and deleted
        with Image.open(inputs / f"{name}.png") as image:
            image.save(backup / f"{name}.jpg", quality=95, subsampling=0)
    with Image.open(inputs / "1.png") as image:  # the same name and scene, with a small object
        image.paste((0, 90, 0), (100, 20, 103, 23))
        image.save(backup / "1.png")
    drafts = multibox.label([inputs, backup], out=out)
    assert (drafts.pictures, drafts.kept) == (1, 9)
    assert [path.name for path, _ in drafts.review] == ["1-2.png"]
