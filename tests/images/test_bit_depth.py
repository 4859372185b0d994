from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from multibox.images.bit_depth import FEWEST_BITS
from multibox.images.decode import fit_intensity_range, from_pillow, read_image
from multibox.images.inputs import generate_test_image


def save_16_bit(path, values):
    cv2.imwrite(str(path), values.astype(np.uint16))
    return path


def make_gradient(low, high, channels=1):
    return np.tile(np.linspace(low, high, 60)[:, None], (40, 1, channels))


@pytest.mark.parametrize("channels", [1, 3])
def test_intensity_scaling_is_shared_across_a_dataset(tmp_path, channels):
    images = [make_gradient(30_000, high, channels) for high in (31_000, 32_000, 34_000)]
    for pixels in images:
        pixels[:5, :5], pixels[20, 20], pixels[30, 30] = 31_000, 65_535, 0
    paths = [save_16_bit(tmp_path / f"{index}.png", image) for index, image in enumerate(images)]
    scaling = fit_intensity_range(paths)
    assert scaling == (30_000, 34_000)
    for path in paths:
        with Image.open(path) as image:
            for decoded in (read_image(path, deep_pixels=scaling), from_pillow(image, scaling)):
                assert decoded.pixels[2, 2].tolist() == [64] * 3
                assert decoded.pixels[20, 20].tolist() == [255] * 3


def test_overexposed_image_does_not_widen_the_range(tmp_path):
    highs = [65_535] + [4000] * 19
    paths = [
        save_16_bit(tmp_path / f"{n}.tif", make_gradient(0, high)) for n, high in enumerate(highs)
    ]
    assert fit_intensity_range(paths) == (0, 4000)


def test_8_bit_dataset_has_no_range(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), generate_test_image((40, 30)))
    (tmp_path / "broken.png").touch()
    assert fit_intensity_range(sorted(tmp_path.iterdir())) == FEWEST_BITS


def test_hot_pixel_does_not_change_the_inferred_bit_depth(tmp_path):
    values = make_gradient(0, 4095)
    clean = read_image(save_16_bit(tmp_path / "clean.png", values)).pixels
    values[20, 20] = 65_535
    hot = read_image(save_16_bit(tmp_path / "hot.png", values)).pixels
    assert (clean.max(), (hot != clean).any(2).sum()) == (255, 1)


def make_thermal_sample(path, object_level, spot_level, side=5, label=0):
    """Save a frame with a labeled object at (100, 100), and an unlabeled spot at (200, 200)."""
    values = np.tile(np.linspace(51_400, 51_560, 640), (512, 1))
    values[100 : 100 + side, 100 : 100 + side], values[200:203, 200:203] = object_level, spot_level
    values[300, 300] = 65_535
    boxes = np.array([[100.0, 100, 100 + side, 100 + side]])
    return SimpleNamespace(path=save_16_bit(path, values), boxes=boxes, labels=np.array([label]))


def measure_contrast(sample, scaling):
    pixels = read_image(sample.path, deep_pixels=scaling).pixels
    return abs(int(pixels[100, 100, 0]) - int(pixels[201, 201, 0]))


@pytest.mark.parametrize("side", [2, 5])
@pytest.mark.parametrize("levels", [(52_200, 51_750), (51_750, 52_200), (50_600, 51_100)])
def test_range_separates_small_objects_from_unlabeled_spots(tmp_path, levels, side):
    sample = make_thermal_sample(tmp_path / "a.png", *levels, side)
    black, white = scaling = fit_intensity_range([sample])
    assert 50_600 <= black < white <= 52_200
    assert measure_contrast(sample, scaling) > 40


def test_range_covers_a_rare_class(tmp_path):
    common = make_thermal_sample(tmp_path / "a.png", 51_750, 51_750)
    rare = make_thermal_sample(tmp_path / "b.png", 52_200, 51_750, label=1)
    assert fit_intensity_range([common, rare, *[common] * 200]) == (51_400, 52_200)


def test_float_range_ignores_missing_data(tmp_path):
    values = make_gradient(0.25, 0.5)[..., 0].astype(np.float32)
    values[:10], values[10:15], values[15:20] = np.nan, -9999, np.finfo(np.float32).min
    tifffile.imwrite(path := tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-9999", True)])
    scaling = fit_intensity_range([path])
    assert scaling == (0.25, 0.5)
    pixels = read_image(path, deep_pixels=scaling).pixels
    assert not pixels[:20].any()
    np.testing.assert_array_equal(pixels[30, :, 0], np.linspace(0, 255, 60).round())


@pytest.mark.parametrize(("dtype", "low", "high"), [("f4", -25, -5), ("i2", -1000, 3000)])
def test_negative_values_are_not_clipped_to_black(tmp_path, dtype, low, high):
    tifffile.imwrite(path := tmp_path / "a.tif", make_gradient(low, high)[..., 0].astype(dtype))
    np.testing.assert_allclose(read_image(path).pixels[0, :, 0], np.linspace(0, 255, 60), atol=1)
