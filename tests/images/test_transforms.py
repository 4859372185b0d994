import cv2
import numpy as np
import pytest
from PIL import Image

from multibox.images.inputs import generate_test_image
from multibox.images.transforms import resize_image


@pytest.mark.parametrize("size", [(500, 375), (640, 480), (300, 300), (1, 1)])
def test_moderate_resize_matches_opencv_and_pillow(size):
    pixels = generate_test_image(size)
    np.testing.assert_array_equal(resize_image(pixels, (300, 300)), cv2.resize(pixels, (300, 300)))
    expected = Image.fromarray(pixels).resize((300, 300), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(resize_image(pixels, (300, 300), antialias=True), expected)


@pytest.mark.parametrize("height", [1, 100, 1100])
def test_large_downscale_does_not_alias(height):
    stripes = np.zeros((height, 1100, 3), np.uint8)
    stripes[:, ::2] = 200
    assert np.ptp(cv2.resize(stripes, (100, 100))) == 200
    assert abs(resize_image(stripes, (100, 100)).astype(int) - 100).max() <= 1
