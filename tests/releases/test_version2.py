"""Files saved in format version 2 must load, reproduce their scores, and resume.

`version2/` was written by multibox 0.2.0 from `version1/data`, and must never be regenerated:

- `run/`: a run of a very small nano, interrupted at step 266 of 275.
- `model.safetensors`: the model of that run after it was resumed, and its exports.
- `added_class.safetensors`: that model with a branch for `disc`, trained on the circles.
- `drafts/`: the output of `label` for the first two images, in each format.
"""

import json
import shutil
from pathlib import Path

import pytest

import multibox

RELEASE = Path(__file__).with_name("version2")
DATA = Path(__file__).with_name("version1") / "data"

# COCO mAP50-95 on all 30 images, as computed by the release that wrote the files.
MODEL_MAP = 0.571152
INTERRUPTED_MAP = 0.577400
ADDED_CLASS_AP = 0.682839


def evaluate_model(model, **options):
    return multibox.evaluate(DATA, model, split="all", metric="coco", precision="fp32", **options)


@pytest.mark.parametrize(
    ("name", "expected_map", "tolerance"),
    [
        ("run", INTERRUPTED_MAP, 1e-4),
        ("model.safetensors", MODEL_MAP, 1e-4),
        ("added_class.safetensors", MODEL_MAP, 1e-4),
        ("model.onnx", MODEL_MAP, 1e-4),
        ("nms.onnx", MODEL_MAP, 1e-4),
        ("float16.onnx", MODEL_MAP, 1e-4),
        ("model.param", MODEL_MAP, 1e-4),
        ("model.tflite", MODEL_MAP, 1e-4),
        # INT8 kernels round differently on different CPUs.
        ("int8.onnx", 0.574574, 1e-2),
        ("int8.tflite", 0.579994, 1e-2),
    ],
)
def test_model_reproduces_map_and_records_training_images(name, expected_map, tolerance):
    scores = evaluate_model(RELEASE / name)
    assert scores.map == pytest.approx(expected_map, abs=tolerance)
    assert "trained on 22 of these" in scores.cautions[0]


def test_added_class_reproduces_ap():
    scores = evaluate_model(RELEASE / "added_class.safetensors", rename="circle=disc")
    assert scores.ap["disc"] == pytest.approx(ADDED_CLASS_AP, abs=1e-4)


@pytest.mark.slow
def test_interrupted_run_resumes(tmp_path):
    run_directory = shutil.copytree(RELEASE / "run", tmp_path / "run")
    run = multibox.train(DATA, out=run_directory, resume=True, device="cpu", precision="fp32")
    assert run.finished
    assert run.read_history()[-1]["step"] == 275
    assert evaluate_model(run).map == pytest.approx(MODEL_MAP, abs=2e-3)


@pytest.mark.parametrize("label_format", ["voc", "coco", "yolo"])
def test_label_directory_resumes(label_format, tmp_path):
    output_directory = shutil.copytree(RELEASE / "drafts" / label_format, tmp_path / "drafts")
    journal = output_directory / "drafts.jsonl"
    original_lines = journal.read_text().splitlines()

    drafts = multibox.label(
        sorted((DATA / "JPEGImages").iterdir())[:3],
        to=label_format,
        out=output_directory,
        model=RELEASE / "model.safetensors",
        precision="fp32",
    )

    assert (drafts.kept, drafts.pictures) == (2, 1)
    *previous_lines, new_line = journal.read_text().splitlines()
    assert previous_lines == original_lines
    assert json.loads(new_line).keys() >= json.loads(original_lines[-1]).keys()
    samples = multibox.check(output_directory).dataset.samples
    assert [len(sample.boxes) for sample in samples] == [2, 2, drafts.objects]
