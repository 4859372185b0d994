"""The data pipeline and the training loop of scripts/bundled, without compilation."""

from importlib import import_module
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import multibox
from multibox.importing.labels import VOC_CLASSES

SCRIPT_DIRECTORY = Path(__file__).parents[2] / "scripts" / "bundled"


@pytest.fixture
def bank(tmp_path, monkeypatch):
    """One image for each source: a white rectangle on black, with its box."""
    monkeypatch.syspath_prepend(SCRIPT_DIRECTORY)
    shards = import_module("shards")
    pixels = np.zeros((320, 320, 3), np.uint8)
    pixels[64:192, 32:160] = 255
    objects = np.array([[0.1, 0.2, 0.5, 0.6]]), np.array([3])
    jpeg = shards.encode_jpeg(pixels)
    records = [shards.Record(jpeg, source, 4 / 3, *objects) for source in shards.Source]
    shards.write_shard(tmp_path / "0.npz", records)
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        shard_sizes = {"0.npz": len(records)}
        yield import_module("image_bank").ImageBank(tmp_path, shard_sizes, torch.device("cpu"))


def test_both_renderers_put_the_object_in_its_box(bank):
    augmentation = import_module("augmentation")
    indices = bank.sample_indices(import_module("shards").Source.COCO, (16, 4))
    layout = augmentation.sample_layout(bank.aspect_ratios[indices], 128, mosaic_probability=0)
    arguments = layout, torch.eye(3, 4).repeat(16, 1, 1), 128
    boxes, _ = augmentation.transform_boxes(bank.boxes[indices], bank.labels[indices], layout)
    has_box = boxes[:, 0].any(1)
    assert has_box.sum() > 10
    for images in (
        augmentation.render_pixels(bank.get_pixels(indices), *arguments),
        augmentation.render_jpegs([bank.jpegs[-4:]] * 16, *arguments),
    ):
        for image, box in zip(images[has_box], boxes[has_box, 0], strict=True):
            points = (image[..., 0] > 128).nonzero().flip(1)
            np.testing.assert_allclose([*points.amin(0), *points.amax(0) + 1], box, atol=1)


@pytest.mark.slow
def test_cpu_stage_trains_only_the_later_layers_and_resumes(bank, tmp_path, monkeypatch):
    trainer = import_module("trainer")
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=count().__next__))  # 1 s a call
    stage = trainer.Stage(tmp_path / "network.pt", minutes=4 / 60, batch_size=3, initial_size=64)
    trained, resumed = (multibox.build("nano", VOC_CLASSES, weights="bundled") for _ in range(2))
    initial_stem = trained.backbone.body.conv_stem.weight.clone()
    initial_boxes = trained.head.boxes[0].weight.clone()
    trainer.continue_training(trained, bank, stage)
    assert torch.equal(trained.backbone.body.conv_stem.weight, initial_stem)
    assert not torch.equal(trained.head.boxes[0].weight, initial_boxes)
    trainer.continue_training(resumed, bank, stage)  # the checkpoint is complete
    torch.testing.assert_close(resumed.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_miner_adds_the_candidates_with_the_highest_scores(bank):
    def predict(pixels):
        brightness = pixels.float().mean((1, 2, 3))
        candidate_brightness.extend(brightness.tolist())
        return SimpleNamespace(logits=torch.stack([0 * brightness, brightness], -1)[:, None])

    background, candidate_brightness = import_module("shards").Source.BACKGROUND, []
    miner = import_module("mining").BackgroundMiner(bank, candidate_count=8)
    miner.mine(predict)
    miner.close()
    *mined_indices, _ = bank.find_indices(background)  # the last is the fixture's
    brightness = [bank.get_pixels(index[None]).float().mean().item() for index in mined_indices]
    assert brightness == pytest.approx(sorted(candidate_brightness, reverse=True)[:2])
    assert set(bank.sample_indices(background, (100,)).tolist()) >= set(map(int, mined_indices))


def test_rescaling_kernels_preserves_the_output(bank):
    make = import_module("make")
    backbone, images = multibox.build("pico", ["a"]).backbone.eval(), torch.randn(1, 3, 64, 64)
    expected = backbone(images)
    make.rescale_kernels(backbone)
    kernel_rms = backbone.stem[0].weight.square().mean().sqrt().item()
    assert kernel_rms == pytest.approx(make.BACKBONE_KERNEL_RMS)
    torch.testing.assert_close(backbone(images), expected, rtol=1e-3, atol=1e-5)


def test_background_loss_depends_only_on_the_top_score_of_background_images(bank):
    batch = SimpleNamespace(sources=torch.tensor([0, import_module("shards").Source.BACKGROUND]))
    logits = torch.zeros(2, 5, 3)
    logits[0, :, 1], logits[1, 2, 2] = 9, 2
    loss = import_module("losses").compute_background_loss(SimpleNamespace(logits=logits), batch)
    assert loss.item() == pytest.approx(np.log1p(np.exp(2)))
