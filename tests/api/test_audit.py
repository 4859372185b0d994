import csv
import importlib
import logging
from dataclasses import replace

import pytest
from PIL import Image
from support.evaluation import make_detections, make_sample, write_records
from support.inference import CHANNELS, BlobEngine, draw_blobs

import multibox
from multibox import Detector, MultiboxError
from multibox.cli.app import main
from multibox.data.dataset import Dataset
from multibox.data.formats import write_dataset
from multibox.data.loading import load_dataset
from multibox.models.training_hashes import TrainingImageHashes

SIZE = (100, 100)
FORMULA = "=<b>red"
EXPECTED = {
    ("0.png", "missing"),
    ("1.png", "wrong_class"),
    ("2.png", "misplaced"),
    ("3.png", "duplicate"),
}


def make_box(index):
    x, y = 5 + 13 * (index % 5), 5 + 13 * (index // 5)
    return [x, y, x + 20, y + 20]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Return 30 images of a red square, with an error in each of the first four.

    The last image is a near-duplicate of 10.png.
    """
    root, samples = tmp_path_factory.mktemp("audit"), []
    shifted = [x + 7 for x in make_box(2)]
    errors = {0: ([], 0), 1: ([make_box(1)], 1), 2: ([shifted], 0), 3: ([make_box(3)] * 2, 0)}
    for index in range(30):
        Image.fromarray(draw_blobs(SIZE, make_box(index))).save(path := root / f"{index}.png")
        samples.append(
            make_sample(*errors.get(index, ([make_box(index)], 0)), path=path, size=SIZE)
        )
    (copy := root / "copy.png").write_bytes(samples[10].path.read_bytes() + b"re-encoded")
    samples.append(replace(samples[10], path=copy))
    write_dataset(Dataset(root, "coco", CHANNELS, {"all": samples}), "coco", root / "data")
    return root / "data"


@pytest.fixture
def engine(monkeypatch):
    """Make every `model` an exact detector of squares."""
    engine, module = BlobEngine(), importlib.import_module("multibox.api.audit")
    monkeypatch.setattr(module, "load", lambda *_, **__: Detector(engine))
    return engine


def record_training_images(engine, data, names):
    samples = [sample for sample in load_dataset(data).samples if sample.path.stem in names]
    engine.card = replace(engine.card, seen=TrainingImageHashes().serialize(samples))


def get_errors(audit):
    return {(finding.image.name, finding.kind) for finding in audit.findings}


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_finds_each_kind_and_changes_no_file(data, engine, tmp_path):
    files = read_files(data)
    audit = multibox.audit(data, "model", save_detections=tmp_path / "saved.jsonl")
    assert get_errors(audit) == EXPECTED
    assert read_files(data) == files
    assert "does not record its training images" in audit.warnings[0]
    assert get_errors(multibox.audit(data, detections=tmp_path / "saved.jsonl")) == EXPECTED


def test_training_images_and_their_near_duplicates_are_checked_only_for_duplicates(data, engine):
    record_training_images(engine, data, {"1", "3", "10"})
    audit = multibox.audit(data, "model")
    assert get_errors(audit) == EXPECTED - {("1.png", "wrong_class")}
    assert audit.image_count == 27
    assert "trained on 4 of the 31 images" in audit.warnings[0]


def test_rejects_a_model_that_was_trained_on_every_image(data, engine):
    record_training_images(engine, data, set(map(str, range(30))))
    with pytest.raises(MultiboxError, match=r"trained on all 31 images.*Omit --model"):
        multibox.audit(data, "model")


def test_warns_about_classes_that_the_model_lacks_and_does_not_judge_them(data, engine):
    audit = multibox.audit(data, "model", rename={"green": "lime"})
    assert get_errors(audit) == EXPECTED - {("1.png", "wrong_class")}
    assert "only for duplicate labels: 'lime'" in audit.warnings[0]


def test_command_writes_a_sorted_csv_and_a_report_in_which_names_stay_text(data, tmp_path, capsys):
    paths = [sample.path for sample in load_dataset(data).samples if sample.path.stem != "copy"]
    results = [make_detections(make_box(int(p.stem)), classes=[FORMULA], size=SIZE) for p in paths]
    records = write_records(tmp_path / "detections.jsonl", paths, results)
    arguments = ["audit", str(data), f"--detections={records}", f"--rename=red={FORMULA}"]
    for _ in range(2):  # the second run replaces the first one's outputs
        main([*arguments, f"--csv={tmp_path / 'audit.csv'}", f"--out={tmp_path}"])
    assert f"0.png: Missing object: add {FORMULA}" in capsys.readouterr().out

    with (tmp_path / "audit.csv").open(newline="") as file:
        rows = {row["kind"]: row for row in csv.DictReader(file)}
    scores = [float(row["score"]) for row in rows.values()]
    assert scores == sorted(scores, reverse=True)
    assert list(rows["missing"].values())[3:] == [""] * 5 + [
        f"'{FORMULA}",
        "5.0",
        "5.0",
        "25.0",
        "25.0",
    ]
    assert (rows["misplaced"]["x0"], rows["misplaced"]["suggested_x0"]) == ("38.0", "31.0")
    html = (tmp_path / "report.html").read_text()
    assert html.count('<svg class="thumbnail"') == 2 * len(EXPECTED)
    assert FORMULA not in html
    assert "add =&lt;b&gt;red" in html


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "bundled", "minutes": 1}, "--model cannot be combined with --minutes"),
        ({"minutes": 0}, "--minutes must be above zero"),
        ({"split": "val"}, "val"),
        ({"csv": "labels.csv"}, "is not an earlier result"),
        ({"save_detections": "labels.csv"}, "is not an earlier result"),
        ({"out": "labels.csv"}, "must be a directory"),
    ],
)
def test_rejects_invalid_options_before_training(data, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels.csv").write_text("image,label\n")
    with pytest.raises(MultiboxError, match=message):
        multibox.audit(data, **options)
    assert read_files(tmp_path) == {tmp_path / "labels.csv": b"image,label\n"}


@pytest.mark.slow
def test_cross_validation_predicts_a_split_and_leaves_no_run(data, tmp_path, monkeypatch, caplog):
    from multibox.models.storage import save_network

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("multibox.training.checkpoint.save_with_graph", save_network)  # faster
    dataset = load_dataset(data)
    splits = {"train": dataset.samples[:8], "val": dataset.samples[8:9]}
    write_dataset(replace(dataset, splits=splits), "coco", tmp_path / "data")
    files = read_files(tmp_path)
    with caplog.at_level(logging.INFO):
        audit = multibox.audit("data", epochs=1, split="val", device="cpu")
    assert audit.image_count == 1
    assert read_files(tmp_path) == files
    assert "Fold 1 of 1" in caplog.text
    assert str(tmp_path) not in caplog.text
