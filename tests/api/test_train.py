import json
import os
import shutil
import time

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support.training import TINY_OPTIONS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import multibox
from multibox import MultiboxError
from multibox.cli.app import main
from multibox.data.loading import load_dataset
from multibox.models.architectures.ssd import TUTORIAL_PRIORS
from multibox.models.metadata import BUNDLED_MODEL_PATH, read_card
from multibox.training.step import TrainStep


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    options = TINY_OPTIONS | {"batch": 8, "mosaic": 0, "rate": 0.01}
    return multibox.train(shapes, epochs=20, out=tmp_path_factory.mktemp("run"), **options)


@pytest.mark.slow
def test_run_writes_model_report_and_logs(shapes, run):
    assert read_card(run.model).classes == ("circle", "square", "triangle")
    assert run.score.map == pytest.approx(multibox.evaluate(shapes, run, split="val").map, abs=0.05)
    assert "triangle" in run.report.read_text()
    assert not run.checkpoint.exists()
    tags = EventAccumulator(str(run.folder)).Reload().Tags()["scalars"]
    assert {"loss/class", "loss/box", "val/mAP"} <= set(tags)


def test_existing_run_is_not_overwritten(shapes, run):
    before = run.model.read_bytes()
    with pytest.raises(MultiboxError, match=r"already contains model\.safetensors.*--resume"):
        multibox.train(shapes, epochs=1, out=run.folder, **TINY_OPTIONS)
    multibox.train(shapes, out=run.folder, resume=True)
    assert run.model.read_bytes() == before


def test_frozen_modules_keep_their_weights_and_statistics(shapes, run, tmp_path):
    options = TINY_OPTIONS | {"weights": run, "freeze": ["backbone"]}
    tuned = load_file(multibox.train(shapes, epochs=1, out=tmp_path, **options).model)
    changed = {
        name for name, original in load_file(run.model).items() if not original.equal(tuned[name])
    }
    assert {name.split(".")[0] for name in changed} == {"neck", "head"}


def test_images_of_the_test_split_are_not_decoded(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    for sample in load_dataset(data).split("test"):
        sample.path.write_bytes(sample.path.read_bytes()[:2000])
    result = multibox.train(data, epochs=1, out=tmp_path / "run", **TINY_OPTIONS)
    assert [len(names) for names in json.loads(result.split.read_text()).values()] == [28, 6]


@pytest.mark.parametrize("compile_seconds", [0, 96])
def test_schedule_completes_within_the_time_limit(shapes, tmp_path, monkeypatch, compile_seconds):
    # The fake clock advances one second per step, so the test is independent of machine load.
    step, progress = TrainStep.step, []
    monkeypatch.setattr(time, "monotonic", lambda: len(progress) + compile_seconds * bool(progress))
    monkeypatch.setattr(time, "process_time", time.monotonic)
    monkeypatch.setattr(
        TrainStep, "step", lambda *arguments: progress.append(arguments[2]) or step(*arguments)
    )
    multibox.train(shapes, minutes=(24 + compile_seconds) / 60, out=tmp_path, **TINY_OPTIONS)
    assert 16 <= len(progress) <= 24
    assert progress == sorted(progress)
    assert progress[-1] > 0.9


def test_batch_size_of_one_trains(shapes, tmp_path):
    result = multibox.train(
        shapes, epochs=1, split="val", out=tmp_path, **TINY_OPTIONS | {"batch": 1}
    )
    assert all(tensor.isfinite().all() for tensor in load_file(result.model).values())
    assert result.score is None  # its training images are excluded from validation


@pytest.mark.slow
def test_tutorial_recipe_uses_the_tutorial_priors(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(
        TrainStep, "step", lambda self, *_: setattr(self, "step_count", 1) or torch.ones(2)
    )
    options = {"arch": "ssd300", "recipe": "tutorial", "weights": "none", "split": "val"}
    card = read_card(multibox.train(shapes, epochs=1, out=tmp_path, **options).model)
    assert (card.priors, card.activation) == (TUTORIAL_PRIORS, "softmax")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arch ssd30", "Did you mean 'ssd300'"),
        ("--minutes 0", "--minutes must be above zero"),
        ("--minutes 1 --epochs 1", "not both"),
        ("--size 3x", "--size is from 32 to 4096"),
        ("--size 32000", "--size is from 32 to 4096"),
        ("--weights none --size 32 --batch 1", "larger --size, or a --batch of 2"),
        (f"--seed {2**64}", "--seed must be from 0 to"),
        ("--lr 0", "--rate must be above zero"),
        ("--split test", "never trained on"),
        ("--split trian", "Did you mean 'train'"),
        ("--weights missing.safetensors", "missing.safetensors: no such model"),
        ("--weights none --freeze backbon", "Did you mean 'backbone'"),
        ("--weights none --freeze backbone --freeze neck --freeze head", "nothing to train"),
        ("--weights none --recipe tutorial --arch nano", "is for --arch ssd300"),
        ("--arch pelee304 --weights BUNDLED", "does not have the backbone"),
        ("--variant.depth 3", "'depth'"),
        ("--variant.backbone resnet18", "--backbone"),
        ("--device tpu", "Unknown device 'tpu'"),
        ("--resume", "contains no run to resume"),
    ],
)
def test_invalid_option_is_reported_and_creates_no_files(shapes, tmp_path, options, message):
    options = options.replace("BUNDLED", str(BUNDLED_MODEL_PATH))
    with pytest.raises(SystemExit, match=message):
        main(["train", str(shapes), "--out", str(tmp_path / "run"), *options.split()])
    assert not (tmp_path / "run").exists()


def test_python_arguments_are_validated(shapes):
    with pytest.raises(MultiboxError, match=r"'quick'.*recipe"):
        multibox.train(shapes, recipe="quick")


@pytest.mark.slow
def test_training_image_hashes_survive_copying_export_and_fine_tuning(shapes, run, tmp_path):
    copy = shutil.copy(run.model, tmp_path / "copy.safetensors")
    export = multibox.export(run, out=tmp_path / "model.onnx").path
    data = multibox.convert(shapes, to="yolo", out=tmp_path / "converted").out
    for index, image in enumerate(sorted(data.rglob("*.jpg"))):  # renamed, and with no splits
        (unsplit := tmp_path / "unsplit").mkdir(exist_ok=True)
        image.rename(unsplit / f"new{index}.jpg")
        next(data.rglob(f"{image.stem}.txt")).rename(unsplit / f"new{index}.txt")
    (unsplit / "classes.txt").write_text("circle\nsquare\ntriangle")
    assert [multibox.evaluate(unsplit, model).images for model in (copy, export)] == [12, 12]
    assert len(read_card(copy).seen) == 28 * 6

    tuned = multibox.train(
        unsplit, epochs=1, out=tmp_path / "tuned", **TINY_OPTIONS | {"weights": copy}
    )
    unseen = {s.path.read_bytes() for n in ("val", "test") for s in load_dataset(shapes).split(n)}
    held_out = [(unsplit / name).read_bytes() for name in tuned.read_split().val]
    assert len(held_out) == 4
    assert unseen.issuperset(held_out)


@pytest.mark.slow
def test_fine_tuned_model_inherits_the_license_terms(shapes, tmp_path):
    run = multibox.train(shapes, epochs=1, size=64, split="val", out=tmp_path)
    assert any("PASCAL VOC" in term for term in read_card(run.model).terms)


def test_training_does_not_change_process_state(shapes, run, tmp_path, monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    before = torch.get_rng_state(), torch.get_num_threads(), dict(os.environ)
    multibox.train(shapes, epochs=1, seed=5, out=tmp_path, **TINY_OPTIONS)
    assert torch.get_rng_state().equal(before[0])
    assert (torch.get_num_threads(), os.environ) == before[1:]


def test_16_bit_images_share_an_intensity_range_stored_in_the_card(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    for image in list(data.rglob("*.jpg")):
        gray = np.asarray(Image.open(image).convert("L"), np.uint16)
        Image.fromarray(20_000 + 8 * gray).save(image.with_suffix(".png"))
        image.unlink()
    run = multibox.train(data, epochs=1, out=tmp_path / "run", **TINY_OPTIONS)
    black, white = read_card(run.model).normalisation.deep_pixels
    assert 19_000 < black < 20_500 < white < 23_000


def test_run_repr_summarizes_the_model(run):
    assert repr(run).startswith(f"<Run {run.folder}: nano, 3 classes, mAP 0.")
