"""`multibox.build`, `multibox.save`, and the integrity of saved files."""

from dataclasses import replace

import pytest
import torch
from support.inference import assert_detections_close, build_test_network

import multibox
from multibox import MultiboxError
from multibox.exporting.onnx import export_onnx_model
from multibox.images.inputs import generate_test_image
from multibox.models.metadata import BUNDLED_MODEL_PATH, embed_checksum, read_card
from multibox.models.storage import read_network


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    multibox.save(build_test_network(), directory / "a.safetensors")
    onnx_bytes = export_onnx_model(build_test_network()).SerializeToString()
    (directory / "a.onnx").write_bytes(embed_checksum(onnx_bytes))
    return directory


def test_network_in_training_mode_predicts_like_its_file_and_is_not_modified(model_directory):
    path, image = model_directory / "a.safetensors", generate_test_image((99, 80))
    network = read_network(path).train()
    actual, expected = (
        multibox.load(model, precision="fp32").predict(image, score=0.01)[:5]
        for model in (torch.nn.DataParallel(network), path)
    )
    assert_detections_close(actual, expected)
    assert network.training


@pytest.mark.parametrize("name", ["a.safetensors", "a.onnx"])
@pytest.mark.parametrize("corrupt_part", ["weights", "card"])
def test_corrupt_file_is_rejected(model_directory, tmp_path, name, corrupt_part):
    assert read_card(model_directory / name) == build_test_network().card
    content = bytearray((model_directory / name).read_bytes())
    if corrupt_part == "card":
        content = content.replace(b"circle", b"circus")
    else:
        content[len(content) // 2 : len(content) // 2 + 64] = bytes(64)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MultiboxError, match=f"{name}: the file is corrupt"):
        multibox.load(tmp_path / name)
    with pytest.raises(MultiboxError, match=f"{name}: the file is (corrupt|an export)"):
        multibox.build("nano", ["a"], weights=tmp_path / name)


def test_save_overwrites_only_the_same_model(model_directory, tmp_path):
    other_files = {"text": b"not a model", "other": BUNDLED_MODEL_PATH.read_bytes()}
    for name, content in other_files.items():
        (path := tmp_path / f"{name}.safetensors").write_bytes(content)
        with pytest.raises(MultiboxError, match="not an earlier result"):
            multibox.save(build_test_network(), path)
        assert path.read_bytes() == content
    multibox.save(build_test_network(), model_directory / "a.safetensors")


def test_build_inherits_license_image_hashes_and_class_weights():
    source = read_network(BUNDLED_MODEL_PATH)
    source.card = replace(source.card, seen=b"digest")
    network = multibox.build("nano", ["dog", "wolf"], weights=source, size="160x128")
    assert (network.card.terms, network.card.seen) == (source.card.terms, b"digest")
    assert "VOC" in network.card.terms[0]

    images = source.normalise(torch.from_numpy(generate_test_image((160, 128))[None]))
    rows = [0, 1 + source.card.classes.index("dog")]
    torch.testing.assert_close(
        network.eval()(images)[-1].logits[..., :2], source(images)[-1].logits[..., rows]
    )
