import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.evaluation import (
    BOX,
    DISJOINT_BOX,
    ConstantEngine,
    make_box_grid,
    make_detections,
    make_sample,
    write_records,
    write_voc,
)

import multibox
from multibox.cli.app import main
from multibox.data.loading import load_dataset
from multibox.inference.detector import Detector
from multibox.models.config import Suppression
from multibox.models.storage import read_network
from multibox.models.training_hashes import TrainingImageHashes
from multibox.utils.errors import MultiboxError

VERSION_1_RUN = Path(__file__).parents[1] / "releases/version1/run"


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    """Return a factory for a run directory whose model loads as a `ConstantEngine`."""

    def factory(boxes=(BOX,), score=0.9, classes=("cat",), trained_on=(), labels=0, **fields):
        detector = Detector(ConstantEngine(boxes, score, classes, labels))
        samples = [make_sample([], path=next(tmp_path.rglob(name))) for name in trained_on]
        detector.engine.card = replace(
            detector.card, seen=TrainingImageHashes().serialize(samples), **fields
        )
        monkeypatch.setattr("multibox.api.evaluate.load_engine", lambda *_: detector.engine)
        (run := tmp_path / "run").mkdir(exist_ok=True)
        (run / "model.safetensors").touch()
        return run

    return factory


@pytest.fixture
def make_dataset(tmp_path):
    """Return a factory for a dataset with one cat at `BOX` in each of the given image paths."""
    return lambda *paths: write_voc(
        tmp_path / "data", [make_sample([BOX], path=path) for path in paths], ["cat"]
    )


@pytest.fixture
def make_records(tmp_path):
    """Return a factory for a detections file with the given (image path, boxes) records."""

    def factory(*records, **options):
        images = [image for image, _ in records]
        detections = [make_detections(boxes, **options) for _, boxes in records]
        return write_records(tmp_path / "detections.jsonl", images, detections)

    return factory


@pytest.mark.parametrize(("metric", "labels"), [("voc07", "voc"), ("voc", "voc"), ("coco", "coco")])
def test_real_detections_match_reference_tools(shared, tmp_path, metric, labels):
    source, output = shared / "data/voc100", tmp_path / "scores.json"
    for directory in ("images", f"labels-{labels}"):
        shutil.copytree(source / directory, tmp_path / "data" / directory)
    options = ["--detections", source / "detections.jsonl", "--metric", metric, "--json", output]
    main(list(map(str, ["eval", tmp_path / "data", *options])))
    scores = json.loads(output.read_text())
    assert (scores["metric"], scores["images"]) == (metric, 100)
    for name, expected in json.loads((source / "expected-scores.json").read_text())[metric].items():
        assert scores[name] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("splits", "expected"),
    [(["train", "val", "test"], "test"), (["train", "val"], "val"), (["train"], "all")],
)
def test_default_split(make_dataset, make_run, splits, expected):
    data = make_dataset(*(f"{split}/{split}1.jpg" for split in splits))
    scores = multibox.evaluate(data, make_run())
    assert (scores.split, scores.images, scores.map) == (expected, 1, 1)


def test_test_split_without_objects_is_skipped(tmp_path, make_run):
    samples = [make_sample([BOX], path="val/a.jpg"), make_sample([], path="test/b.jpg")]
    data = write_voc(tmp_path / "data", samples, ["cat"])
    scores = multibox.evaluate(data, make_run())
    assert scores.split == "val"
    assert "Skipped split 'test'" in scores.cautions[0]
    with pytest.raises(MultiboxError, match="no objects to evaluate"):
        multibox.evaluate(data, make_run(), split="test")


def test_training_images_are_skipped_unless_split_is_given(make_dataset, make_run, caplog):
    data = make_dataset("a.jpg", "b.jpg", "c.jpg")
    run = make_run(trained_on=["a.jpg", "b.jpg"])
    assert multibox.evaluate(data, run).images == 1
    assert "trained on 2 of the 3 images" in caplog.text
    (run / "model.onnx").touch()
    assert multibox.evaluate(data, run / "model.onnx", split="all").images == 3
    assert "inflated: the model was trained on 2" in caplog.text


@pytest.mark.parametrize(
    ("train", "test", "split", "image_count", "warning"),
    [
        ("", "", None, 1, "near-duplicate in the training data: 1 of 2"),
        ("train/", "test/", None, 1, "near-duplicate in the training data: 1 of 2"),
        ("train/", "test/", "test", 2, "Without them, mAP50 is 0.000"),
    ],
)
def test_near_duplicate_of_training_image_does_not_silently_inflate_map(
    tmp_path, make_run, train, test, split, image_count, warning
):
    boxes = {f"{train}a.rf.1.jpg": BOX, f"{test}a.rf.2.jpg": BOX, f"{test}b.jpg": DISJOINT_BOX}
    samples = [make_sample([box], path=path) for path, box in boxes.items()]
    data = write_voc(tmp_path / "data", samples, ["cat"])
    scores = multibox.evaluate(data, make_run(trained_on=["a.rf.1.jpg"]), split=split)
    assert scores.images == image_count
    assert warning in scores.cautions[-1]


def test_split_of_only_near_duplicates_requires_split(make_dataset, make_run):
    data = make_dataset("train/a.rf.1.jpg", "test/a.rf.2.jpg")
    with pytest.raises(MultiboxError, match=r"near-duplicate of one.*--split test"):
        multibox.evaluate(data, make_run(trained_on=["a.rf.1.jpg"]))


@pytest.mark.parametrize(("names", "image_count"), [(["a.jpg"], 1), (["a.jpg", "b.jpg"], 2)])
def test_calibration_images_are_skipped_or_named(make_dataset, make_run, names, image_count):
    data = make_dataset("a.jpg", "b.jpg")
    samples = [sample for sample in load_dataset(data).samples if sample.path.name in names]
    scores = multibox.evaluate(
        data, make_run(calibration_hashes=TrainingImageHashes().serialize(samples))
    )
    assert scores.images == image_count
    assert ("Precision and recall are optimistic" in scores.cautions[-1]) == (image_count == 2)


def test_dataset_of_only_training_images_requires_split(make_dataset, make_run):
    with pytest.raises(MultiboxError, match=r"trained on every.*--split all"):
        multibox.evaluate(make_dataset("a.jpg"), make_run(trained_on=["a.jpg"]))


def test_notes_describe_postprocessing(make_dataset, make_run):
    scores = multibox.evaluate(make_dataset("a.jpg"), make_run(score=0.02))
    assert scores.map == 1
    expected = "Score threshold 0.01, NMS IoU 0.45, at most 200 detections per image."
    assert scores.notes[0] == expected
    assert "No training images are recorded" in scores.notes[-1]


def test_detection_limit_is_raised_unless_given(tmp_path, make_run):
    boxes = make_box_grid(1000)
    data, run = write_voc(tmp_path / "data", [make_sample(boxes)], ["cat"]), make_run(boxes)
    scores = multibox.evaluate(data, run, metric="coco")
    assert scores.map == pytest.approx(1)
    assert "at most 2,000 detections per image (raised to fit the data)" in scores.notes[0]
    assert multibox.evaluate(data, run, max_detections=100).map == pytest.approx(0.1)


def test_iou_of_one_disables_nms(tmp_path, make_run):
    boxes = [BOX, [14, 10, 54, 50]]
    data = write_voc(tmp_path / "data", [make_sample(boxes)], ["cat"])
    assert multibox.evaluate(data, make_run(boxes)).map == 0.5
    assert multibox.evaluate(data, make_run(boxes), iou=1).map == 1


def test_unmatched_classes_are_reported(tmp_path, make_run):
    data = write_voc(tmp_path / "data", [make_sample([BOX, DISJOINT_BOX], [0, 1])], ["cat", "dog"])
    scores = multibox.evaluate(data, make_run(classes=("cat", "bus")))
    assert scores.ap == {"cat": 1, "dog": 0}
    assert [warning.split(": ")[-1] for warning in scores.cautions] == ["'dog'.", "'bus'."]
    with pytest.raises(MultiboxError, match=r"No class of the model \('lynx'\).*\('cat', 'dog'\)"):
        multibox.evaluate(data, make_run(classes=("lynx",)))


def test_class_names_are_normalized_filtered_and_renamed(tmp_path, make_run):
    samples = [make_sample([BOX, DISJOINT_BOX], [0, 1])]
    data = write_voc(tmp_path / "data", samples, ["big cat", "dog"])
    assert multibox.evaluate(data, make_run(classes=("Big_Cat",))).ap == {"big cat": 1, "dog": 0}
    scores = multibox.evaluate(data, make_run(), rename=["big cat=cat"], classes=["cat"])
    assert scores.ap == {"cat": 1}


def test_class_is_ignored_in_dataset_that_does_not_annotate_it(tmp_path, make_run, capsys):
    dogs = write_voc(tmp_path / "dogs", [make_sample([DISJOINT_BOX], path="a.jpg")], ["dog"])
    cats = write_voc(tmp_path / "cats", [make_sample([BOX], path="b.jpg")], ["cat"])
    main(["eval", str(dogs), str(cats), "--model", str(make_run())])
    assert "precision 1.000, recall 0.500" in capsys.readouterr().out


def test_dataset_without_selected_split_is_reported(tmp_path, make_run):
    street = write_voc(tmp_path / "street", [make_sample([BOX], path="test/a.jpg")], ["cat"])
    depot = write_voc(tmp_path / "depot", [make_sample([BOX], path="b.jpg")], ["cat"])
    (depot / "b.jpg").write_bytes((depot / "b.jpg").read_bytes() + b"not a duplicate")
    scores = multibox.evaluate([street, depot], make_run())
    assert (scores.split, scores.images) == ("test", 1)
    assert [warning for warning in scores.cautions if "is not evaluated" in warning] == [
        f"{depot} is not evaluated: it contributes no images to split 'test'."
    ]


def test_truncated_image_is_skipped_and_counted(make_dataset, make_run):
    data = make_dataset(*(f"{index}.jpg" for index in range(30)))
    (data / "3.jpg").write_bytes((data / "3.jpg").read_bytes()[:-500])
    scores = multibox.evaluate(data, make_run())
    assert scores.images == 29
    assert scores.cautions[-1] == "Unreadable images skipped: 1."


@pytest.mark.parametrize(("score", "expected"), [(None, (0.3, 0.5, 1)), (0.95, (0.95, None, 0))])
def test_precision_and_recall_at_threshold(make_dataset, make_run, score, expected):
    scores = multibox.evaluate(make_dataset("a.jpg"), make_run([BOX, DISJOINT_BOX]), score=score)
    assert scores.at_threshold == expected
    assert repr(scores) == "<Scores: mAP50 1.000 (voc) on 1 images of all; cat 1.000>"


def test_selected_classes_give_no_warning_about_the_others(tmp_path, make_run):
    data = write_voc(tmp_path / "data", [make_sample([BOX, DISJOINT_BOX], [0, 1])], ["cat", "dog"])
    assert multibox.evaluate(data, make_run(classes=("cat", "dog")), classes="cat").cautions == ()


@pytest.mark.parametrize(
    ("options", "thresholds", "recall"),
    [([], [0.3, 0.7], 0.5), (["--score", "0.4"], [0.4, 0.4], 1)],
)
def test_terminal_json_and_report_use_the_same_thresholds(
    tmp_path, make_run, capsys, options, thresholds, recall
):
    boxes, classes = [BOX, DISJOINT_BOX], ("cat", "dog")
    data = write_voc(tmp_path / "data", [make_sample(boxes, [0, 1])], classes)
    run = make_run(boxes, 0.5, ("Cat", "Dog"), labels=[0, 1], class_thresholds={"Dog": 0.7})
    outputs = ["--json", tmp_path / "scores.json", "--out", tmp_path / "report"]
    main(list(map(str, ["eval", data, "--model", run, *outputs, *options])))
    scores, output = json.loads((tmp_path / "scores.json").read_text()), capsys.readouterr().out
    assert [scores["per_class"][name]["threshold"] for name in classes] == thresholds
    assert (scores["map50"], scores["map50_95"], scores["recall"]) == (1, 1, recall)
    assert scores["curves"]["dog"]["recall"][49:51] == [1, 0]
    assert [error["cause"] for error in scores["errors"]] == ["below_threshold"] * (recall < 1)
    assert "mAP50 1.000, mAP50-95 1.000" in output
    assert f"recall {recall:.3f}" in output
    assert f"{recall:.3f}</b><span>recall" in (tmp_path / "report/report.html").read_text("utf-8")


def test_score_below_the_model_minimum_is_evaluated(make_dataset, make_run):
    scores = multibox.evaluate(make_dataset("a.jpg"), make_run(score=0.005), score=0.001)
    assert scores.at_threshold.recall == 1


@pytest.mark.parametrize(
    ("agnostic_nms", "expected_map", "expected_recall"), [(None, 1, 0), (True, 0, 0), (False, 1, 1)]
)
def test_stored_agnostic_nms_applies_to_recall_but_not_to_map(
    make_dataset, make_run, agnostic_nms, expected_map, expected_recall
):
    config = Suppression(agnostic=True)
    run = make_run([BOX, BOX], [0.8, 0.9], ("cat", "dog"), labels=[0, 1], suppression=config)
    scores = multibox.evaluate(make_dataset("a.jpg"), run, agnostic_nms=agnostic_nms)
    assert (scores.map, scores.at_threshold.recall) == (expected_map, expected_recall)


def test_models_are_compared_on_images_that_none_was_trained_on(
    make_dataset, tmp_path, monkeypatch, capsys
):
    data, detectors = make_dataset(*(f"{index}.jpg" for index in range(14))), {}
    for name, box, image in [("weak", DISJOINT_BOX, "0.jpg"), ("strong", BOX, "1.jpg")]:
        detectors[name] = detector = Detector(ConstantEngine([box], 0.9, ("cat",)))
        seen = TrainingImageHashes().serialize([make_sample([], path=data / image)])
        detector.engine.card = replace(detector.card, seen=seen)
    monkeypatch.setattr(
        "multibox.api.evaluate.load_engine", lambda name, *_: detectors[name].engine
    )
    outputs = ["--json", str(tmp_path / "scores.json"), "--out", str(tmp_path / "report")]
    main(["eval", str(data), "--model", "weak", "--model", "strong", *outputs])
    weak_line, strong_line = capsys.readouterr().out.splitlines()[1:3]
    assert weak_line.split()[-5:] == ["-1.000", "-1.000", "to", "-1.000", "worse"]
    assert strong_line.split() == ["strong", *["1.000"] * 4, "best"]
    result = json.loads((tmp_path / "scores.json").read_text())
    assert (result["images"], result["best"]) == (12, "strong")
    assert [model["is_significant"] for model in result["models"]] == [True, False]
    assert "strong on data" in (tmp_path / "report/2/report.html").read_text("utf-8")


def test_network_and_its_model_file_have_same_map(shapes, tmp_path):
    model = VERSION_1_RUN / "model.safetensors"
    scores = multibox.evaluate(shapes, read_network(model), out=tmp_path, precision="fp32")
    assert scores.map == pytest.approx(multibox.evaluate(shapes, model, precision="fp32").map)
    assert scores.map > 0.1


@pytest.mark.parametrize(
    "image", ["é.jpg", "e\u0301.jpg", "test/é.jpg", "/moved/test/é.jpg", "C:\\data\\test\\é.jpg"]
)
def test_record_matches_image_by_path_or_name(make_dataset, make_records, image):
    records = make_records(("train/é.jpg", [DISJOINT_BOX]), (image, [BOX]))
    assert multibox.evaluate(make_dataset("train/é.jpg", "test/é.jpg"), detections=records).map == 1


def test_image_without_record_has_no_detections(make_dataset, make_records):
    data = make_dataset("a.jpg", "b.jpg")
    scores = multibox.evaluate(data, detections=make_records(("a.jpg", [BOX])))
    assert scores.map == 0.5
    assert "no record for 1 of the 2 images, such as b.jpg" in scores.cautions[0]
    assert multibox.evaluate(data, detections=make_records()).map == 0


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (["a.jpg"], {}, "'a.jpg' could be"),
        (["x/a.jpg", "x/a.jpg"], {}, "2 records match"),
        (["z.jpg"], {}, "none of its images, such as 'z.jpg'"),
        (["x/a.jpg"], {"size": (300, 300)}, "300 x 300, but the image is 640 x 480"),
        (["x/a.jpg"], {"classes": ["0"]}, "No class of detections.jsonl"),
    ],
)
def test_mismatched_records_are_rejected(make_dataset, make_records, images, options, message):
    records = make_records(*((image, [BOX]) for image in images), **options)
    with pytest.raises(MultiboxError, match=message):
        multibox.evaluate(make_dataset("x/a.jpg", "y/a.jpg"), detections=records)


@pytest.mark.parametrize("option", ["model", "iou", "agnostic_nms", "max_detections"])
def test_model_options_are_rejected_with_detections(option):
    with pytest.raises(MultiboxError, match="cannot be combined with --detections"):
        multibox.evaluate("data", detections="detections.jsonl", **{option: 1})


def test_only_previous_outputs_are_overwritten(make_dataset, make_records, tmp_path):
    data, records = make_dataset("a.jpg"), make_records(("a.jpg", [BOX]))
    for _ in range(2):
        multibox.evaluate(data, detections=records, json=tmp_path / "scores.json", out=tmp_path)
    (tmp_path / "report.html").write_text("user content")
    for outputs in ({"json": records}, {"out": tmp_path}, {"out": records}):
        with pytest.raises(MultiboxError, match=r"exists|is a file"):
            multibox.evaluate(data, detections=records, **outputs)
    assert (tmp_path / "report.html").read_text() == "user content"
    assert json.loads(records.read_text())["image"] == "a.jpg"


def test_dataset_and_training_reports_are_not_overwritten(make_dataset, make_records, tmp_path):
    data, records = make_dataset("a.jpg"), make_records(("a.jpg", [BOX]))
    multibox.check(data, out=tmp_path / "checked")
    run = shutil.copytree(VERSION_1_RUN, tmp_path / "run")
    for out, message in [
        (tmp_path / "checked", "not an earlier result"),
        (run, "training run directory"),
    ]:
        with pytest.raises(MultiboxError, match=message):
            multibox.evaluate(data, detections=records, out=out)


def test_report_of_run_plots_history_with_its_own_metric(make_dataset, make_run, tmp_path):
    run = make_run()
    (run / "history.jsonl").write_text('{"step":1,"minutes":0.1,"map":0.5}\n{"step":2,"min')
    (run / "settings.json").write_text('{"metric": "coco"}')
    multibox.evaluate(make_dataset("a.jpg"), run, metric="voc", out=tmp_path)
    assert "Validation mAP50-95" in (tmp_path / "report.html").read_text("utf-8")


def test_cli_escapes_class_names(make_dataset, make_records, capsys, monkeypatch):
    data, names = make_dataset("a.jpg"), ("[red]:dog:[/]", "\x1b[2J\n犬")
    dataset = replace(load_dataset(data), classes=names)
    monkeypatch.setattr("multibox.api.evaluate.load_datasets", lambda *_, **__: dataset)
    main(["eval", str(data), "--detections", str(make_records(("a.jpg", [BOX]), classes=names))])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines[1:3]] == [
        ["[red]:dog:[/]", "1", "1.000", "1.000", "0.3", "1.000", "1.000"],
        ["\\x1b[2J\\n犬", "0", "n/a", "n/a", "0.3", "n/a", "n/a"],
    ]
    assert "Metric voc: VOC area under the curve at IoU 0.5." in lines
