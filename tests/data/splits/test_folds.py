from collections import Counter

import pytest
from support.datasets import make_image_bytes
from support.evaluation import BOX, make_sample

from multibox.data.dataset import Dataset
from multibox.data.splits.folds import assign_folds


def assign_image_folds(root, contents, labels, fold_count, seed=0):
    samples = []
    for index, (content, label) in enumerate(zip(contents, labels, strict=True)):
        (path := root / f"frame{index}.jpg").write_bytes(content)
        samples.append(make_sample([BOX], label, path=path, size=(100, 80)))
    dataset = Dataset(root, "voc", ("a", "b", "c"), {"all": samples})
    return assign_folds(dataset, samples, fold_count, seed).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_folds_are_balanced_and_stratified_and_keep_near_duplicates_together(tmp_path, seed):
    contents = [make_image_bytes(f"{index}.jpg") for index in range(17)]
    contents.append(contents[10] + b"re-encoded")
    folds = assign_image_folds(tmp_path, contents, [1] * 3 + [2] * 3 + [0] * 12, 3, seed)
    assert Counter(folds) == {0: 6, 1: 6, 2: 6}
    assert sorted(folds[:3]) == sorted(folds[3:6]) == [0, 1, 2]
    assert folds[17] == folds[10]


def test_one_video_is_divided_into_consecutive_runs_that_keep_identical_files_together(tmp_path):
    contents = [make_image_bytes("scene.jpg") + bytes([index]) for index in [*range(11), 0]]
    first, *folds = assign_image_folds(tmp_path, contents, [0] * 12, 2)
    assert folds == [first] * 5 + [1 - first] * 5 + [first]
