"""Every checkpoint format gives the same tensors, and no code in a file is run."""

import pickle
from argparse import Namespace
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import save_as_jittor, save_as_sgrvinod

from multibox import MultiboxError
from multibox.importing.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")

TENSOR = torch.arange(24.0).reshape(2, 3, 4)
STATE = {"base.conv1_1.weight": TENSOR.permute(2, 0, 1), "base.conv1_1.bias": TENSOR[1, 1]}
ARRAYS = {key: tensor.numpy() for key, tensor in STATE.items()}


def make_pickle_writer(protocol):
    return lambda path: path.write_bytes(pickle.dumps(ARRAYS, protocol))


WRITERS = {
    "zip": lambda path: torch.save(OrderedDict(STATE), path),
    "legacy": lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
    "half": lambda path: torch.save({k: v.bfloat16() for k, v in STATE.items()}, path),
    "parallel": lambda path: torch.save({f"module.{k}": v for k, v in STATE.items()}, path),
    "trainer": lambda path: torch.save(
        {
            "model": STATE,
            "optimizer": {"state": TENSOR},
            "args": Namespace(),
            "best": np.float64(1),
        },
        path,
    ),
    "objects": lambda path: save_as_sgrvinod(STATE, path),
    "legacy objects": lambda path: save_as_sgrvinod(STATE, path, use_zip=False),
    "jittor": lambda path: save_as_jittor(ARRAYS, path),
    "safetensors": lambda path: save_file(
        {k: v.contiguous().clone() for k, v in STATE.items()}, path
    ),
    **{f"pickle {protocol}": make_pickle_writer(protocol) for protocol in (2, 3, 4, 5)},
    "fortran order": lambda path: path.write_bytes(
        pickle.dumps({key: np.asfortranarray(array) for key, array in ARRAYS.items()}, 5)
    ),
}


@pytest.mark.parametrize("file_format", WRITERS)
def test_every_format_gives_the_same_tensors(file_format, tmp_path):
    WRITERS[file_format](tmp_path / "checkpoint")
    tensors = read_checkpoint(tmp_path / "checkpoint").tensors
    torch.testing.assert_close(tensors, STATE, check_dtype=False, rtol=0, atol=0)


def test_file_written_by_jittor_is_read(shared):
    checkpoint = read_checkpoint(shared / "parity" / "jittor-container.pkl")
    assert checkpoint.from_numpy
    assert checkpoint.tensors["weight"].tolist() == [[[[1.5]]], [[[-2.0]]]]
    assert checkpoint.tensors["bias"].tolist() == [0.25, 0.5]


@pytest.mark.parametrize("file_format", WRITERS)
def test_truncated_file_is_rejected(file_format, tmp_path):
    path = tmp_path / "checkpoint"
    WRITERS[file_format](path)
    content = path.read_bytes()
    for length in (20, len(content) // 2, len(content) - 3):
        path.write_bytes(content[:length])
        with pytest.raises(
            MultiboxError, match=rf"checkpoint: .* {length:,} bytes .*truncated.*Supported"
        ):
            read_checkpoint(path)


def test_jittor_checksum_detects_a_modified_weight(tmp_path):
    path = tmp_path / "model_best.pkl"
    save_as_jittor(ARRAYS, path)
    path.write_bytes(path.read_bytes().replace(np.float32(23).tobytes(), bytes(4)))
    with pytest.raises(MultiboxError, match="checksum"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("content", "reason"), [(b"", "is empty"), (b"<!DOCTYPE html>", "DOCTYPE")]
)
def test_non_checkpoint_file_is_rejected(content, reason, tmp_path):
    (tmp_path / "download.pth").write_bytes(content)
    with pytest.raises(MultiboxError, match=f"not a checkpoint.*{reason}.*Supported"):
        read_checkpoint(tmp_path / "download.pth")


class FileCreator:
    """Creates a file when an unrestricted unpickler loads it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("file_format", ["zip", "legacy", "pickle"])
def test_pickle_with_a_forbidden_global_is_rejected_without_running_it(file_format, tmp_path):
    path, marker = tmp_path / "checkpoint", tmp_path / "ran"
    content = {"model": STATE, "extra": FileCreator(marker)}
    if file_format == "pickle":
        path.write_bytes(pickle.dumps(content | {"model": ARRAYS}))
    else:
        torch.save(content, path, _use_new_zipfile_serialization=file_format == "zip")
    with pytest.raises(MultiboxError, match=r"refused.*io\.open"):
        read_checkpoint(path)
    assert not marker.exists()
