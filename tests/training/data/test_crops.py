import numpy as np
import pytest

from multibox.boxes.ops import box_iou
from multibox.training.data import crops
from multibox.training.data.augmentation import AUGMENTATIONS, LabeledImage, augment_images
from multibox.training.data.crops import UNIT_RECTANGLE, ObjectCropSampler


@pytest.mark.parametrize(
    "sample_view", [crops.sample_ssd_view, crops.sample_iou_crop_view, crops.sample_rfb_view]
)
def test_crops_meet_the_minimum_iou(sample_view, monkeypatch):
    monkeypatch.setattr(crops, "MIN_IOUS", (0.5,))
    monkeypatch.setattr(crops, "_sample_zoom_out", lambda *_, **__: UNIT_RECTANGLE)
    box, rng = np.array([[0.1, 0.1, 0.6, 0.6]]), np.random.default_rng(0)
    windows = np.array([sample_view(rng, box, 1.0).source for _ in range(200)])
    cropped = windows[(windows != UNIT_RECTANGLE).any(1)]
    assert len(cropped) > 30
    assert box_iou(cropped, box).min() >= 0.5


def test_object_crops_keep_the_input_scale_and_follow_the_class_weights():
    pixels = np.zeros((500, 1000, 3), np.uint8)
    boxes = np.array([[0, 0, 20, 20], [700, 300, 720, 320]])
    for label, (x0, y0, x1, y1) in enumerate(boxes):
        pixels[y0:y1, x0:x1, label] = 255
    images = [LabeledImage(pixels, boxes / ((1000, 500) * 2), np.array([0, 1]))] * 4
    sampler = ObjectCropSampler(np.divide(192, (1500, 750)), class_weights=np.array([1.0, 3.0]))
    canvas, rng = np.empty((192, 192, 3), np.uint8), np.random.default_rng(0)
    counts, sides = np.zeros(2), []
    for _ in range(50):
        annotations = augment_images(canvas, images, AUGMENTATIONS["gentle"], "both", rng, sampler)
        assert not canvas[..., 2].any()  # no fill color: every crop is inside its image
        for box, label in zip(*annotations[:2], strict=True):
            x0, y0, x1, y1 = np.rint(box).astype(int)
            assert canvas[y0:y1, x0:x1, label].mean() > 235
            counts[label] += 1
            sides.append(x1 - x0)
    assert counts == pytest.approx([42, 128], abs=15)
    assert np.median(sides) == pytest.approx(30, abs=2)


def sample_box_sizes(name, sampler, extent=(1, 1)):
    """Return 200 augmented sizes of a centered square box, relative to its size in prediction."""
    rng, (pixels, canvas) = np.random.default_rng(0), np.zeros((2, 192, 192, 3), np.uint8)
    half_sides = 0.05 / np.array(extent)
    box = np.concatenate([0.5 - half_sides, 0.5 + half_sides])
    images = [LabeledImage(pixels, box[None], np.array([0]), extent)]
    preset = AUGMENTATIONS[name].with_outer_zoom(0.16)
    boxes = np.vstack(
        [augment_images(canvas, images, preset, "none", rng, sampler)[0] for _ in range(200)]
    )
    return (boxes[:, 2:] - boxes[:, :2]) / 19.2


SAMPLERS = [None, ObjectCropSampler(np.ones(2), np.ones(1))]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("name", "near_fraction"), [("fast", 0.17), ("gentle", 0.3), ("steady", 0.82)]
)
def test_every_zoom_preset_covers_other_distances(name, near_fraction, sampler):
    zooms = np.sqrt(sample_box_sizes(name, sampler).prod(1))
    assert min(np.mean(zooms < 2 / 3), np.mean(zooms > 1.5)) > 0.02
    assert np.mean(abs(np.log(zooms)) < 0.08) == pytest.approx(near_fraction, abs=0.08)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_image_of_another_aspect_ratio_is_not_stretched_to_the_canvas(sampler):
    widths, heights = sample_box_sizes("steady", sampler, extent=(1.4, 0.7)).T
    assert np.median(widths / heights) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(("name", "expected"), [("fast", 0.2), ("gentle", 0.2), ("steady", 0.75)])
def test_training_includes_the_uninterpolated_pixels_of_prediction(name, expected, sampler):
    rng, canvas = np.random.default_rng(0), np.empty((64, 64, 3), np.uint8)
    pixels = rng.integers(0, 256, canvas.shape, np.uint8)
    images = [LabeledImage(pixels, np.array([[0.4, 0.4, 0.6, 0.6]]), np.array([0]))]
    preset, identical_count = AUGMENTATIONS[name].with_resampling(expected, 0), 0
    for _ in range(200):
        augment_images(canvas, images, preset, "none", rng, sampler)
        identical_count += np.array_equal(canvas, pixels)
    assert identical_count / 200 == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("expected", [0, 0.1])
def test_some_images_have_a_low_resolution(expected):
    rng, canvas = np.random.default_rng(0), np.empty((64, 64, 3), np.uint8)
    pixels = rng.integers(0, 256, canvas.shape, np.uint8)
    images = [LabeledImage(pixels, np.array([[0.4, 0.4, 0.6, 0.6]]), np.array([0]))]
    preset = AUGMENTATIONS["steady"].with_resampling(1, expected)
    blurred_count = 0
    for _ in range(400):
        augment_images(canvas, images, preset, "none", rng)
        blurred_count += canvas.std() < 0.7 * pixels.std()
    assert blurred_count / 400 == pytest.approx(expected, abs=0.04)
