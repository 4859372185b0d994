import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.evaluation import BOX, make_sample, write_voc

import multibox
from multibox.cli.app import main
from multibox.data.loading import load_dataset
from multibox.evaluation.selection import select_calibration_samples
from multibox.loading import load_network
from multibox.models.metadata import read_card
from multibox.models.storage import save_network
from multibox.models.training_hashes import TrainingImageHashes
from multibox.utils.errors import MultiboxError

VERSION_1_RUN = Path(__file__).parents[1] / "releases/version1/run"


@pytest.fixture(scope="module")
def calibration(shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("calibration") / "model.safetensors"
    return multibox.calibrate(shapes, model=VERSION_1_RUN, out=out, agnostic_nms=True)


def test_copy_predicts_with_its_thresholds_unless_a_score_is_given(shapes, calibration):
    source, calibrated = multibox.load(VERSION_1_RUN), multibox.load(calibration.out)
    assert calibrated.card.class_thresholds == calibration.thresholds
    thresholds = np.array(calibrated.card.get_thresholds())
    assert len(set(thresholds)) > 1
    images = [sample.path for sample in load_dataset(shapes).samples[:3]]
    candidates = source.predict(images, score=0.01, agnostic_nms=True)
    expected = [result[result.scores > thresholds[result.labels]] for result in candidates]
    assert any(expected)
    assert list(map(list, calibrated.predict(images))) == list(map(list, expected))
    assert list(map(list, calibrated.predict(images, score=0.01))) == list(map(list, candidates))
    tracked = [frame.detections.scores.tolist() for frame in calibrated.video(images, track=True)]
    assert tracked == [result.scores.tolist() for result in expected]


def test_evaluate_reproduces_the_calibration(shapes, calibration):
    scores = multibox.evaluate(shapes, calibration.out, split=calibration.split)
    assert f"calibrated on {calibration.images} of these" in scores.cautions[-1]
    for name, result in calibration.per_class.items():
        row = scores.per_class[name]
        assert (row.threshold, row.recall) == (result.threshold, result.recall)


def test_selected_class_is_recalibrated_and_others_keep_thresholds(
    shapes, calibration, tmp_path, capsys
):
    name = max(calibration.per_class, key=lambda name: calibration.per_class[name].recall)
    out = tmp_path / "model.safetensors"
    options = ["--model", calibration.out, "--out", out, "--min-recall", 0.05, "--classes", name]
    main(list(map(str, ["calibrate", shapes, *options])))
    row = capsys.readouterr().out.splitlines()[1].split()
    assert float(row[2]) != calibration.thresholds[name]
    assert read_card(out).class_thresholds == calibration.thresholds | {name: float(row[2])}


def test_only_a_calibrated_copy_is_overwritten(shapes, calibration, tmp_path):
    source = shutil.copy(VERSION_1_RUN / "model.safetensors", tmp_path)
    (other_file := tmp_path / "other.safetensors").write_text("user content")
    network = load_network(source)  # as a `--keep-classes` run on a calibrated model
    network.card = replace(network.card, class_thresholds=calibration.thresholds)
    save_network(network, derived := tmp_path / "derived.safetensors")
    for out in (source, other_file, derived):
        with pytest.raises(MultiboxError, match="not an earlier result"):
            multibox.calibrate(shapes, model=source, out=out)
    out = shutil.copy(calibration.out, tmp_path / "copy.safetensors")
    multibox.calibrate(shapes, model=source, out=out)
    assert not read_card(Path(out)).suppression.agnostic


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_recall": 0.8, "min_precision": 0.8}, "cannot be combined"),
        ({"min_recall": 80}, "--min-recall must be above 0 and at most 1, not 80"),
        ({"confidence": 1}, "--confidence"),
        ({"out": "model.onnx"}, r"must end in \.safetensors"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(MultiboxError, match=message):
        multibox.calibrate("data", **{"model": VERSION_1_RUN, "out": "a.safetensors"} | options)


def test_calibration_images_exclude_training_test_and_draft_images(tmp_path):
    paths = ["train/a.jpg", "train/b.jpg", "val/c.jpg", "val/d.jpg", "test/e.jpg"]
    boxes = [np.add(BOX, 80 * index) for index in range(len(paths))]
    samples = [make_sample([box], path=path) for box, path in zip(boxes, paths, strict=True)]
    dataset = load_dataset(write_voc(tmp_path, samples, ["cat"]))
    dataset.splits["val"][1] = replace(dataset.splits["val"][1], is_draft=True)

    def select_names(training_names):
        trained = [sample for sample in dataset.samples if sample.path.stem in training_names]
        digests = TrainingImageHashes().serialize(trained)
        hashes = TrainingImageHashes(
            frozenset(digests[i : i + 6] for i in range(0, len(digests), 6))
        )
        selection = select_calibration_samples(dataset, None, hashes)
        return "".join(sample.path.stem for sample in selection.samples)

    assert [select_names(names) for names in ("", "a", "ab", "ac")] == ["c", "bc", "c", "b"]
    with pytest.raises(MultiboxError, match="needs labeled validation images"):
        select_names("abcd")
