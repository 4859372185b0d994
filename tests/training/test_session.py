"""End-to-end runs: merged datasets, object crops and the directory lock."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.training import SMALL_NETWORK, TINY_OPTIONS

import multibox
from multibox import MultiboxError, Run
from multibox.cli.app import main
from multibox.data.formats import write_dataset
from multibox.data.merge import load_datasets
from multibox.inference.tiling import get_min_tile_size
from multibox.training.data.augmentation import AUGMENTATIONS
from multibox.training.data.batches import BatchLoader, BatchSpec
from multibox.training.data.image_cache import ImageCache


@pytest.fixture(scope="module")
def partial_datasets(shapes, tmp_path_factory):
    """Return the paths of two datasets that each annotate one class, and those classes."""
    root, classes = tmp_path_factory.mktemp("partial"), load_datasets(shapes).classes
    for index, label_format in enumerate(("voc", "coco")):
        dataset = load_datasets(shapes, classes=classes[index])
        dataset = replace(dataset, splits={"all": dataset.splits["train"][index::2]})
        write_dataset(dataset, label_format, root / label_format)
    return [root / "voc", root / "coco"], classes[:2]


@pytest.fixture
def small_objects(tmp_path):
    """Return a YOLO dataset of 512 x 384 images, each with six squares of about 32 pixels."""
    (root := tmp_path / "data").mkdir()
    (root / "classes.txt").write_text("square\n")
    rng = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 4)):
        for subdirectory in ("images", "labels"):
            (root / subdirectory / split).mkdir(parents=True)
        for index in range(count):
            pixels, lines = rng.integers(0, 60, (384, 512, 3), np.uint8), []
            for column in range(6):
                x, y, side = 80 * column + rng.integers(40), *rng.integers((0, 28), (340, 36))
                pixels[y : y + side, x : x + side] = 230
                box = np.array([x + side / 2, y + side / 2, side, side]) / ((512, 384) * 2)
                lines.append(" ".join(map(str, [0, *box])))
            cv2.imwrite(str(root / "images" / split / f"{index}.jpg"), pixels)
            (root / "labels" / split / f"{index}.txt").write_text("\n".join(lines))
    return root


def test_mosaic_and_mixup_combine_only_images_annotated_for_the_same_classes(partial_datasets):
    merged = load_datasets(partial_datasets[0])
    images = ImageCache(merged.samples, (64, 64), max_bytes=0)
    dataset = multibox.DetectionDataset(images, merged.classes, (64, 64), AUGMENTATIONS["fast"])
    batch = BatchLoader(dataset, seed=0, batch_size=16)[BatchSpec(0, mosaic=1, mixup=1)]
    dataset_indices = np.array([sample.dataset_index for sample in merged.samples])
    mosaics = dataset_indices[batch.sample_indices].reshape(-1, 4)
    assert set(mosaics[:, 0]) == {0, 1}
    assert (mosaics == mosaics[:, :1]).all()
    assert batch.targets.labelled.tolist() == np.eye(2, dtype=bool)[mosaics[:, 0]].tolist()
    assert batch.targets.labelled[batch.targets.pictures, batch.targets.labels].all()


def test_classes_of_merged_datasets_are_renamed_selected_and_saved(partial_datasets, tmp_path):
    paths, (first, second) = partial_datasets
    (tmp_path / "tiny.json").write_text(json.dumps(TINY_OPTIONS))
    options = ["--rename", f"{second}=other", "--classes", "other", first]
    options += ["--epochs", "1", "--config", str(tmp_path / "tiny.json")]
    main(["train", *map(str, paths), *options, "--out", str(tmp_path / "run")])
    card = multibox.load(tmp_path / "run").card
    assert card.classes == ("other", first)
    assert card.notes["trained on"].startswith("voc+coco, ")
    saved = json.loads((tmp_path / "run/settings.json").read_text())
    assert (saved["classes"], saved["rename"]) == (["other", first], {second: "other"})


@pytest.mark.slow
def test_model_trained_on_crops_detects_in_whole_images(small_objects, tmp_path, caplog):
    options = {"epochs": 20, "batch": 2, "rate": 0.01, "device": "cpu", **SMALL_NETWORK}
    run = multibox.train(small_objects, out=tmp_path / "run", **options)
    assert "trained on object crops" in caplog.text
    card = multibox.load(run).card
    assert card.size == multibox.check(small_objects).small.size == (480, 384)
    assert len(card.priors.levels) == 2
    # Tiles are as wide as the training images, so that objects keep their scale.
    assert get_min_tile_size(card, True) == (512, 410)
    assert card.default_score != 0.3
    assert run.score.map > 0.8
    assert multibox.evaluate(small_objects, run).map == pytest.approx(run.score.map, abs=0.03)


def test_concurrent_commands_cannot_share_a_directory(shapes, tmp_path, before_step, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start_second_command(_):
        with pytest.raises(MultiboxError, match="in use by another"):
            multibox.train(shapes, out="runs/shapes", resume=True)

    before_step(1, start_second_command)
    assert multibox.train(shapes, epochs=1, **TINY_OPTIONS).folder == Path("runs/shapes")
    assert [Run.new("shapes").folder.name for _ in range(2)] == ["shapes-2", "shapes-3"]


@pytest.mark.slow
def test_default_architecture_trains_without_the_slow_imports(shapes, tmp_path):
    program = (
        "import sys, multibox.cli.app as app; app.main(sys.argv[1:]);"
        "print({'timm', 'torchvision', 'torch._dynamo'} & sys.modules.keys())"
    )
    options = ["--size", "64", "--epochs", "1", "--device", "cpu", "--out", tmp_path]
    command = [sys.executable, "-c", program, "train", shapes, *options]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "set()"
    assert "leaked" not in result.stderr
