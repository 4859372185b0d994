import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from multibox.training.data.color import distort_hsv, distort_linearly, sample_color_params


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_hsv_distortion_matches_opencv(seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 100, (8, 8, 3), np.uint8) * 2 + 1  # odd, unlike the fill color
    brightness, contrast, saturation, hue_shift = params = sample_color_params(rng, 0.1)
    rgb = ((pixels + brightness).clip(0, 255) * contrast).clip(0, 255)
    hsv = cv2.cvtColor(rgb.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + 360 * hue_shift) % 360
    hsv[..., 1] = np.minimum(hsv[..., 1] * saturation, 1)
    actual = distort_hsv(torch.tensor(pixels)[None], torch.tensor(params)[None])[0]
    np.testing.assert_allclose(actual, cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), atol=0.01)


@pytest.mark.parametrize("distort", [distort_hsv, distort_linearly])
@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ([0, 1, 1, 0], [200, 50, 50]),
        ([0, 1, 1, 1 / 3], [50, 200, 50]),
        ([10, 0.5, 1, 0], [105, 30, 30]),
    ],
)
def test_distortion_matches_known_values(distort, params, expected):
    pixel = torch.tensor([[[[200, 50, 50]]]], dtype=torch.uint8)
    actual = distort(pixel, torch.tensor([params], dtype=torch.float32))
    np.testing.assert_allclose(actual.flatten(), expected, atol=0.01)
