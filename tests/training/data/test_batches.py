from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.evaluation import make_sample

from multibox import DetectionDataset
from multibox.training.data.augmentation import AUGMENTATIONS
from multibox.training.data.batches import (
    BatchLoader,
    BatchSpec,
    compute_image_weights,
    sample_weighted_epoch,
)
from multibox.training.data.crops import ObjectCropSampler
from multibox.training.data.image_cache import ImageCache

BOX = [0, 0, 10, 10]


def test_epoch_contains_each_image_once_and_is_sharded_over_ranks(shapes):
    dataset = DetectionDataset.from_folder(shapes, 64, augmentation="ssd")
    loader = BatchLoader(dataset, seed=0, batch_size=28)
    first, second = loader[BatchSpec(0, 0)], loader[BatchSpec(1, 0)]
    for batch in (first, second):
        assert sorted(batch.sample_indices.tolist()) == list(range(28))
    assert not first.sample_indices.equal(second.sample_indices)
    assert replace(loader, rank=1, world_size=2)[BatchSpec(0, 0)].pixels.equal(first.pixels[1::2])


def test_batch_is_scaled_and_independent_of_the_thread_count(shapes):
    loader = BatchLoader(DetectionDataset.from_folder(shapes, "320x256"), seed=0, batch_size=4)
    spec = BatchSpec(3, mosaic=0.5, scale=0.6)
    assert loader[spec].pixels.shape == (4, 160, 192, 3)
    assert replace(loader, threads=2)[spec].pixels.equal(loader[spec].pixels)


def test_mixup_averages_pixels_and_concatenates_boxes(shapes):
    loader = BatchLoader(DetectionDataset.from_folder(shapes, 64), seed=0, batch_size=2)
    plain, mixed = loader[BatchSpec(0, 0, mixup=0)], loader[BatchSpec(0, 0, mixup=1)]
    assert (mixed.pixels[0] - plain.pixels.float().mean(0)).abs().max() <= 0.5
    assert mixed.targets.boxes[mixed.targets.pictures == 0].equal(plain.targets.boxes)


def test_image_weight_depends_on_its_rarest_class():
    common, rare = make_sample([BOX], [0]), make_sample([BOX], [2])
    samples = [*[common] * 99, make_sample([BOX] * 2, [0, 1]), *[rare] * 25, make_sample([])]
    weights = compute_image_weights(samples, class_count=4, power=0.5)
    assert weights.mean() == pytest.approx(1)
    assert weights[[99, 100, -1]] / weights[0] == pytest.approx([5, 2, 1])


def test_weighted_epoch_repeats_each_image_by_its_rounded_weight():
    weights = np.array([0.25, 0.25, 2.5, 1.0])
    epochs = [sample_weighted_epoch(weights, np.random.default_rng(seed)) for seed in range(200)]
    counts = np.array([np.bincount(epoch, minlength=4) for epoch in epochs])
    assert (np.abs(counts - weights) < 1).all()
    assert counts.mean(0) == pytest.approx(weights, abs=0.1)


def test_backgrounds_get_at_most_half_of_the_weight():
    samples = [make_sample([BOX], [0])] * 10 + [make_sample([])] * 500
    weights = compute_image_weights(samples, class_count=1, power=0.5)
    assert weights[:10].sum() == pytest.approx(weights[10:].sum())


def test_outer_zoom_mask_follows_the_boxes_through_mosaic_and_mixup(tmp_path):
    path = tmp_path / "image.png"
    cv2.imwrite(str(path), np.zeros((100, 100, 3), np.uint8))
    boxes = [[0, 0, 100, 100], [47, 47, 53, 53]]  # a crowd region, and an object of 6 pixels
    sample = replace(make_sample(boxes, [0, 0]), path=path, size=(100, 100))
    sample = replace(sample, crowd=np.array([True, False]))
    images = ImageCache([sample], (100, 100), max_bytes=0)
    preset = AUGMENTATIONS["steady"].with_outer_zoom(0.5)
    sampler = ObjectCropSampler(np.ones(2), class_weights=np.ones(1))
    dataset = DetectionDataset(images, ("a",), (100, 100), preset, object_crops=sampler)

    targets = BatchLoader(dataset, seed=0, batch_size=8)[BatchSpec(0, 0.5, mixup=0.5)].targets

    lengths = (targets.boxes[:, 2:] - targets.boxes[:, :2]).amax(1)
    assert 0 < targets.outer_zoom_mask.sum() < len(lengths)
    assert targets.outer_zoom_mask.equal((lengths - 6).abs() > 1)
