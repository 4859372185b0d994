"""Initial weights, `--keep-classes`, and the restoration of a resumed run."""

import shutil
from dataclasses import replace
from importlib.resources import files
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.training import (
    RESUMABLE_OPTIONS,
    TINY_OPTIONS,
    make_statistics,
    train_until_interrupted,
)

import multibox
from multibox import MultiboxError
from multibox.data.loading import load_dataset
from multibox.evaluation.summary import evaluate_detections
from multibox.loading import load_network
from multibox.models.metadata import BUNDLED_MODEL_PATH, read_card
from multibox.models.registry import build_network
from multibox.models.storage import save_network
from multibox.models.transfer import transfer_weights
from multibox.training import checkpoint
from multibox.training.distributed import Distributed
from multibox.training.input_policy import fit_priors
from multibox.training.options import TrainOptions
from multibox.training.plan import plan_new_run

CAT_IMAGE = str(files("skimage") / "data" / "chelsea.png")


@pytest.fixture(scope="module")
def base_run(shapes, tmp_path_factory):
    """Return a run with softmax scores and two of the three classes."""
    options = TINY_OPTIONS | {"recipe": multibox.Recipe(activation="softmax", steps=2)}
    out = tmp_path_factory.mktemp("base")
    return multibox.train(shapes, classes=["triangle", "circle"], out=out, **options)


def count_parameters(network):
    return sum(weight.numel() for weight in network.parameters())


def test_transfer_preserves_class_logits_by_name():
    source = multibox.build("nano", ["cat", "dog", "person"], size=64).eval()
    target = multibox.build("nano", ["Person", "drone", "cat"], size=64).eval()
    assert transfer_weights(source, target).startswith("2 of 3 classes")
    images = torch.randn(1, 3, 64, 64)
    (before,), (after,) = source(images), target(images)
    torch.testing.assert_close(after.offsets, before.offsets)
    torch.testing.assert_close(after.logits[..., [0, 1, 3]], before.logits[..., [0, 3, 1]])
    torch.testing.assert_close(after.logits[..., 2], before.logits[..., 1:].mean(-1))


def test_transfer_to_fitted_priors_preserves_decoded_boxes():
    source = multibox.build("nano", ["cat"], size=64).eval()
    statistics = make_statistics((640, 480), [(60, 150)], repeats=50)
    priors = fit_priors(source.card.priors, 64 * statistics.box_sizes)
    target = build_network(replace(source.card, priors=priors)).eval()
    transfer_weights(source, target)
    assert not target.priors.allclose(source.priors, atol=1)
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(target.decode(target(images)), source.decode(source(images)))


def test_coarse_levels_are_removed_for_small_objects_and_restored_for_large(shapes, tmp_path):
    dataset, bundled = load_dataset(shapes), load_network("bundled")

    def create_network(weights, box_fraction):
        samples = [
            replace(s, boxes=np.tile([0, 0, *s.size], (len(s.boxes), 1)) * box_fraction)
            for s in dataset.split("train")
        ]
        options = TrainOptions(shapes, size=384, weights=weights, split="train")
        resized = replace(dataset, splits={"train": samples})
        return plan_new_run(options, resized, Distributed(torch.device("cpu"))).network

    fine = create_network("bundled", 0.04)
    assert len(fine.card.priors.levels) == 2
    assert fine.state_dict().keys() < bundled.state_dict().keys()
    assert count_parameters(fine) < count_parameters(bundled) / 3
    fine.neck.out16[0].weight.data += 1
    save_network(fine, tmp_path / "fine.safetensors")
    full = create_network(tmp_path / "fine.safetensors", 0.6)
    assert full.neck.out16[0].weight.equal(fine.neck.out16[0].weight)
    assert full.neck.out32[0].weight.equal(bundled.neck.out32[0].weight)


@pytest.mark.slow
def test_keep_classes_adds_a_class_and_preserves_the_bundled_detections(shapes, tmp_path):
    options = {"size": 96, "epochs": 6, "batch": 4, "device": "cpu", "out": tmp_path}
    run = multibox.train(shapes, classes=["circle"], keep_classes=True, **options)
    base, card = read_card(BUNDLED_MODEL_PATH), read_card(run.model)
    assert card.classes == (*base.classes, "circle")
    assert card.get_thresholds()[:-1] == base.get_thresholds()
    assert multibox.evaluate(shapes, run, classes="circle").map > 0.3
    assert not run.kept.exists()
    assert card.scene_gates == (1,)
    assert load_file(run.model)["gates.1.scale"].all()
    base_network = multibox.build("nano", base.classes, weights="bundled", size=96)
    base_network.card = replace(base_network.card, resize_mode=base.resize_mode)
    expected, actual = (
        multibox.load(model, precision="fp32").predict(CAT_IMAGE, classes=base.classes, score=0.1)
        for model in (base_network, run)
    )
    assert len(expected)
    assert actual.names == expected.names
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)


@pytest.mark.slow
def test_keep_classes_resumes_without_the_base_model_file(shapes, base_run, tmp_path):
    base_path = shutil.copy(base_run.model, tmp_path / "base.safetensors")
    options = {"weights": base_path, "keep_classes": True, "epochs": 2, "batch": 4, "device": "cpu"}
    reference = multibox.train(shapes, out=tmp_path / "reference", **options)
    train_until_interrupted(shapes, tmp_path / "run", **options)
    assert read_card(tmp_path / "run/model.safetensors").classes == ("triangle", "circle", "square")
    base_path.unlink()
    resumed = multibox.train(shapes, out=tmp_path / "run", resume=True, device="cpu")

    assert read_card(resumed.model).activation == "softmax"
    base, expected, actual = (load_file(run.model) for run in (base_run, reference, resumed))
    assert all(expected[name].equal(base[name]) for name in base)
    assert all(actual[name].equal(expected[name]) for name in expected)


def test_dropped_classes_are_reported(shapes, base_run, tmp_path, caplog):
    options = TINY_OPTIONS | {"weights": base_run}
    multibox.train(shapes, classes="circle", epochs=1, out=tmp_path, **options)
    assert "will not detect 'triangle'; see --keep-classes" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "none"}, "requires a trained detector"),
        ({"arch": "ssd300"}, "cannot change it"),
        ({"priors": "fitted"}, "cannot change it"),
        ({"classes": "CIRCLE"}, "no class to add"),
    ],
)
def test_keep_classes_rejects_incompatible_options(shapes, base_run, tmp_path, options, message):
    options = {"weights": base_run, "keep_classes": True} | options
    with pytest.raises(MultiboxError, match=message):
        multibox.train(shapes, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_resume_reports_missing_images(shapes, tmp_path, caplog):
    data = shutil.copytree(shapes, tmp_path / "data")
    train_until_interrupted(data, tmp_path / "run", **RESUMABLE_OPTIONS)
    next(data.rglob("00003.jpg")).unlink()
    multibox.train(data, out=tmp_path / "run", resume=True)
    assert "1 of the images that the run started with" in caplog.text


def test_resume_rejects_changed_classes(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    train_until_interrupted(data, tmp_path / "run", **RESUMABLE_OPTIONS)
    for file in [*data.rglob("*.xml"), *data.glob("*.txt")]:
        file.write_text(file.read_text().replace("circle", "disc"))
    with pytest.raises(MultiboxError, match=r"classes circle.*now has disc"):
        multibox.train(data, out=tmp_path / "run", resume=True)


def test_local_run_does_not_replace_the_default_weights(shapes, base_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base_run.folder, "bundled")
    options = TrainOptions(shapes, size=96, split="train")
    card = plan_new_run(
        options, load_dataset(shapes), Distributed(torch.device("cpu"))
    ).network.card
    assert card.notes["start"].startswith("the bundled model")
    assert card.variant == read_card(BUNDLED_MODEL_PATH).variant


def test_report_of_added_classes_uses_their_nms_groups(shapes, base_run, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "evaluate_detections", spy := Mock(wraps=evaluate_detections))
    options = {"weights": base_run.model, "keep_classes": True, "epochs": 1, "device": "cpu"}
    multibox.train(shapes, out=tmp_path, **options)
    *_, card = spy.call_args.args
    assert card.classes == ("square",)
