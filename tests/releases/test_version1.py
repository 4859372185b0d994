"""Files saved in format version 1 must load, reproduce their scores, and resume.

`version1/` was written by multibox 0.1.0 and must never be regenerated. It holds 30 synthetic
images, a run of a very small nano that was interrupted at step 266 of 275, and its ONNX export.
"""

import shutil
from pathlib import Path

import pytest

import multibox

RELEASE = Path(__file__).with_name("version1")
DATA = RELEASE / "data"

# COCO mAP50-95 on all 30 images, as computed by the release that wrote the files.
INTERRUPTED_MAP = 0.338148
RESUMED_MAP = 0.337832


def evaluate_model(model):
    return multibox.evaluate(DATA, model, split="all", metric="coco", precision="fp32")


@pytest.mark.parametrize("name", ["run", "run/model.safetensors", "model.onnx"])
def test_model_reproduces_map(name):
    assert evaluate_model(RELEASE / name).map == pytest.approx(INTERRUPTED_MAP, abs=1e-4)


def test_run_records_training_images():
    assert "trained on 22 of these" in evaluate_model(RELEASE / "run").cautions[0]


@pytest.mark.slow
def test_interrupted_run_resumes(tmp_path):
    run_directory = shutil.copytree(RELEASE / "run", tmp_path / "run")
    options = {"size": 96, "device": "cpu", "precision": "fp32"}
    run = multibox.train(DATA, out=run_directory, resume=True, **options)
    assert run.finished
    assert run.read_history()[-1]["step"] == 275

    # Outside the run directory, only the model's own metadata can identify the training images.
    scores = evaluate_model(shutil.copy(run.model, tmp_path / "copy.safetensors"))
    assert scores.map == pytest.approx(RESUMED_MAP, abs=2e-3)
    assert "trained on 22 of these" in scores.cautions[0]


@pytest.mark.slow
def test_fine_tuned_model_inherits_training_images(tmp_path):
    options = {"weights": RELEASE / "run", "size": 64, "epochs": 1, "split": "val"}
    run = multibox.train(DATA, out=tmp_path, **options)
    assert "trained on 26 of these" in evaluate_model(run).cautions[0]


@pytest.mark.slow
def test_adding_a_class_preserves_map(tmp_path):
    options = {"weights": RELEASE / "run", "keep_classes": True, "epochs": 1}
    run = multibox.train(DATA, rename="circle=disc", out=tmp_path, **options)
    assert multibox.load(run).classes[-1] == "disc"
    assert evaluate_model(run).map == pytest.approx(INTERRUPTED_MAP, abs=1e-4)
