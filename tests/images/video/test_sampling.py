import numpy as np
import pytest

from multibox.images.video.base import DecodedFrame
from multibox.images.video.sampling import drop_near_duplicates, sample_frames


@pytest.mark.parametrize(
    ("times", "interval", "expected"),
    [
        ([index / 10 for index in range(10)], 0.3, [0, 3, 6, 9]),
        ([0, 0.4, 0.9995, 1.5, 7.2, 7.9, 8.1], 1, [0, 2, 4, 6]),
        ([0, 0.1, 0.2], 0, [0, 1, 2]),
    ],
)
def test_frames_are_sampled_by_time(times, interval, expected):
    frames = [DecodedFrame(index, time, None) for index, time in enumerate(times)]
    assert [frame.index for frame in sample_frames(frames, interval)] == expected


def test_noise_shake_and_exposure_are_duplicates_but_a_small_object_is_not():
    rng = np.random.default_rng(0)
    scene = rng.integers(60, 160, (720, 1280, 3), np.uint8)
    scene[100:200, 100:300] = 220
    shaken = np.roll(scene, (3, 6), (0, 1))
    noisy, with_object = scene - 15 + rng.integers(0, 31, scene.shape, np.uint8), scene.copy()
    with_object[301:311, 501:511] = 255
    images = [scene, noisy + 20, shaken, with_object, scene]
    frames = [DecodedFrame(index, 0, pixels.view) for index, pixels in enumerate(images)]
    assert [index for index, _ in drop_near_duplicates(frames)] == [0, 3]
