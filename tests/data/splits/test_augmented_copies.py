"""Cropped and rotated copies, under names that do not reveal their origin."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from support.evaluation import make_sample

from multibox.data import keypoints
from multibox.data.dataset import Dataset
from multibox.data.splits import augmented_copies
from multibox.data.splits.holdout import split_train_val
from multibox.data.splits.near_duplicates import group_near_duplicates
from multibox.images.inputs import generate_test_image

SIZE = (240, 180)
CENTERS = np.array([[100, 70], [140, 110]])


def write_sample(directory, scene, angle=0, zoom=1, is_mirrored=False, centers=CENTERS):
    matrix = cv2.getRotationMatrix2D((110, 95), angle, zoom)
    if is_mirrored:
        matrix[0] = (0, 0, SIZE[0]) - matrix[0]
    path = directory / f"{len(list(directory.iterdir()))}.jpg"
    cv2.imwrite(path, cv2.warpAffine(generate_test_image(SIZE, scene), matrix, SIZE))
    centers = centers @ matrix[:, :2].T + matrix[:, 2]
    return make_sample(np.hstack([centers - 15, centers + 15]), path=path, size=SIZE)


def make_dataset(samples):
    return Dataset(Path(), "voc", ("cat",), {"all": samples})


@pytest.mark.parametrize(
    ("options", "is_copy"),
    [
        ({"zoom": 1.3}, True),
        ({"angle": 15}, True),
        ({"angle": 90}, True),
        ({"angle": -12, "zoom": 1.2, "is_mirrored": True}, True),
        ({"zoom": 1.3, "centers": CENTERS + 25}, False),  # the same scene, with other objects
    ],
)
def test_transformed_copy_is_grouped_with_its_original(tmp_path, options, is_copy):
    samples = [write_sample(tmp_path, scene) for scene in range(3)]
    samples.append(write_sample(tmp_path, 1, **options))
    assert group_near_duplicates(make_dataset(samples), samples) == [0, 1, 2, 1 if is_copy else 3]


def test_copies_outside_the_probe_stay_in_one_split(tmp_path, monkeypatch):
    monkeypatch.setattr(augmented_copies, "_PROBE_SIZE", 20)
    scenes = {write_sample(tmp_path, n, angle): n for angle in (0, 15, -15) for n in range(10)}
    dataset = make_dataset(samples := list(scenes))
    assert group_near_duplicates(dataset, samples) == list(scenes.values())
    val = split_train_val(dataset).splits["val"]
    assert (len(val), len({scenes[sample] for sample in val})) == (3, 1)


def test_dataset_without_copies_is_only_probed(tmp_path, monkeypatch):
    monkeypatch.setattr(augmented_copies, "_PROBE_SIZE", 8)
    samples = [write_sample(tmp_path, scene) for scene in range(16)]
    decoded, read_image = [], keypoints.read_image
    monkeypatch.setattr(
        keypoints, "read_image", lambda path, size: decoded.append(path) or read_image(path, size)
    )
    assert group_near_duplicates(make_dataset(samples), samples) == list(range(16))
    assert 8 <= len(decoded) < 12


@pytest.mark.parametrize("contrast", [0, 1], ids=["plain", "textured"])
def test_same_object_in_other_scenes_is_not_a_copy(tmp_path, contrast):
    sign = generate_test_image((10, 10), 9).repeat(8, 0).repeat(8, 1) // 128 * 255
    samples = []
    for scene, left in enumerate((20, 80, 140)):
        pixels = 100 + contrast * generate_test_image(SIZE, scene) // 8
        pixels[50:130, left : left + 80] = sign
        cv2.imwrite(path := tmp_path / f"{scene}.jpg", pixels)
        samples.append(make_sample([[left, 50, left + 80, 130]], path=path, size=SIZE))
    assert group_near_duplicates(make_dataset(samples), samples) == [0, 1, 2]
