"""Selection of the training split and of the validation holdout."""

import pytest
from support.datasets import CAT_XML, IMAGE, make_image_bytes, write_and_load

from multibox.data.dataset import Dataset
from multibox.data.splits.holdout import split_train_val
from multibox.utils.errors import MultiboxError


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    files = {f"{n:02}.jpg": IMAGE for n in range(60)} | {f"{n:02}.xml": CAT_XML for n in range(60)}
    return write_and_load(tmp_path_factory.mktemp("images"), files).samples


def run_split(split=None, seed=0, seen=(), **splits):
    dataset = Dataset(None, "voc", ("a",), splits)
    result = split_train_val(dataset, split, seed, seen.__contains__).splits
    assert not set(result["train"]) & set(result["val"])
    assert not {*result["train"], *result["val"]} & set(splits.get("test", []))
    return result["train"], result["val"]


def test_explicit_splits_are_preserved(samples):
    train, val = samples[:20], samples[20:40]
    assert run_split(train=train, val=val, trainval=train + val) == (train, val)


def test_trainval_is_used_when_a_test_split_exists(samples):
    splits = {"train": samples[:20], "val": samples[20:40], "trainval": samples[:40]}
    train, val = run_split(**splits, test=samples[40:])
    assert (len(train), len(val)) == (36, 4)
    assert set(val) <= set(splits["val"])
    assert run_split("trainval", **splits, test=samples[40:]) == (samples[:40], [])


def test_training_excludes_the_test_split(samples):
    assert run_split("all", train=samples[:9], test=samples[9:]) == (samples[:9], [])
    with pytest.raises(MultiboxError, match="never trained on"):
        run_split("test", train=samples[:9], test=samples[9:])


@pytest.mark.parametrize("name", ["all", "train", "val"])
def test_single_split_yields_a_seeded_holdout_of_a_tenth(samples, name):
    first, repeated, other = (run_split(seed=seed, **{name: samples})[1] for seed in (0, 0, 1))
    assert len(first) == 6
    assert first == repeated != other


def test_images_seen_by_initial_weights_are_not_held_out(samples):
    assert run_split(all=samples, seed=1, seen=samples[:54])[1] == samples[54:]


def test_duplicates_stay_in_one_split(tmp_path):
    files = {f"{n}.jpg": make_image_bytes(f"{n % 15}.jpg") for n in range(30)}
    samples = write_and_load(tmp_path, files | {f"{n}.xml": CAT_XML for n in range(30)}).samples
    train, val = ({s.path.read_bytes() for s in split} for split in run_split(all=samples))
    assert val
    assert not train & val
