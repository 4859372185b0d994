import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from multibox.training.data.augmentation import AUGMENTATIONS, LabeledImage, augment_images

seeds = st.integers(0, 2**32)
all_presets = pytest.mark.parametrize("preset", AUGMENTATIONS.values(), ids=AUGMENTATIONS.keys())


def make_single_object_image(rng, channel):
    """Return a black image with one rectangle in a color channel, which is also its label."""
    width, height = rng.integers(200, 400, 2)
    x0, y0 = rng.integers(0, 100, 2)
    x1, y1 = np.add((x0, y0), rng.integers(60, 100, 2))
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[y0:y1, x0:x1, channel] = 255
    boxes = np.array([[x0, y0, x1, y1]]) / ((width, height) * 2)
    return LabeledImage(pixels, boxes, np.array([channel]))


def assert_box_bounds_mask(box, mask):
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    # Interpolation blurs an edge over one source pixel, which may span several canvas pixels.
    np.testing.assert_allclose(box, [x, y, x + width, y + height], atol=2.5)


@all_presets
@settings(max_examples=40)
@given(seeds)
def test_boxes_stay_aligned_with_their_objects(preset, seed):
    rng, canvas = np.random.default_rng(seed), np.empty((128, 160, 3), np.uint8)
    boxes, *_ = augment_images(canvas, [make_single_object_image(rng, 0)], preset, "both", rng)
    for box in boxes:
        assert_box_bounds_mask(box, canvas[..., 0] > 150)


@given(seeds)
def test_mosaic_keeps_each_box_with_its_object_and_label(seed):
    rng, canvas = np.random.default_rng(seed), np.empty((128, 160, 3), np.uint8)
    images = [make_single_object_image(rng, channel) for channel in range(3)]
    images.append(LabeledImage(np.zeros((9, 9, 3), np.uint8), np.empty((0, 4)), np.empty(0, int)))
    boxes, labels, _ = augment_images(canvas, images, AUGMENTATIONS["fast"], "both", rng)
    for box, label in zip(boxes, labels, strict=True):
        assert_box_bounds_mask(box, canvas[..., label] > 150)


@all_presets
def test_most_outputs_keep_their_object(preset):
    rng, canvas = np.random.default_rng(0), np.empty((64, 64, 3), np.uint8)
    images = [make_single_object_image(rng, 0)]
    counts = [len(augment_images(canvas, images, preset, "none", rng)[0]) for _ in range(100)]
    assert np.mean(counts) > 0.6


@all_presets
@pytest.mark.parametrize("shape", [(1, 1), (2, 3000), (3000, 2)])
@pytest.mark.parametrize("boxes", [[], [[0, 0, 1e-4, 1]], [[0, 0, 1, 1]]])
def test_degenerate_images_give_valid_boxes(preset, shape, boxes):
    pixels = np.zeros((*shape, 3), np.uint8)
    image = LabeledImage(pixels, np.reshape(boxes, (-1, 4)), np.zeros(len(boxes)))
    rng, canvas = np.random.default_rng(0), np.empty((32, 32, 3), np.uint8)
    for _ in range(10):
        result, *_ = augment_images(canvas, [image], preset, "horizontal", rng)
        assert ((result >= 0) & (result <= 32)).all()
        assert (result[:, 2:] - result[:, :2] >= 1).all()
