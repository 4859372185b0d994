"""Option validation, and custom architectures such as the one in examples/own_member.py."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.inference import assert_detections_close

import multibox
from multibox import MultiboxError
from multibox.images.inputs import generate_test_image
from multibox.models import registry
from multibox.models.storage import save_network

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_member.py"
IMAGE = generate_test_image((160, 120))


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.mark.parametrize(
    ("arch", "options", "message"),
    [
        ("ssd30", {}, "Did you mean 'ssd300'"),
        ("m2det320", {"variant": {"sfm": False}}, "Did you mean 'sfam'"),
        ("m2det320", {"variant": {"modules": 0}}, "at least 1"),
        ("ssd300", {"variant": {"backbone": "resnet18"}}, "Use --backbone resnet18"),
        ("ssd300", {"size": 4}, "--size is from 32 to 4096"),
    ],
)
def test_invalid_option_is_rejected(arch, options, message):
    with pytest.raises(MultiboxError, match=message):
        multibox.build(arch, ["cell"], **options)


@pytest.mark.slow
def test_custom_architecture_trains_exports_and_loads_without_its_code(
    shapes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(shapes), "1"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    multibox.save(multibox.build("plain128", ["a"], weights="runs/plain"), "tuned.safetensors")

    trained, exported = (multibox.load(m, precision="fp32") for m in ("runs/plain", "plain.onnx"))
    options = {"score": 0, "max_detections": 1}
    assert_detections_close(exported.predict(IMAGE, **options), trained.predict(IMAGE, **options))
    registry._registered.clear()
    assert multibox.load("tuned.safetensors", device="cpu").card.arch == "plain128"
    with pytest.raises(MultiboxError, match="installed or registered"):
        multibox.build("plain128", ["a"])


def test_entry_point_registers_an_architecture(tmp_path, monkeypatch):
    (package := tmp_path / "plugin-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[multibox.members]\nplain128 = own_member:PLAIN\n")
    for directory in (tmp_path, EXAMPLE.parent):
        monkeypatch.syspath_prepend(directory)
    assert registry.list_architectures()[-1] == "plain128"
    assert type(multibox.build("plain128", ["a"]).backbone).__name__ == "PlainBackbone"


def test_graph_cache_reflects_changes_to_a_custom_architecture(tmp_path):
    plain = multibox.register(runpy.run_path(str(EXAMPLE))["PLAIN"])
    save_network(multibox.build("plain128", ["a"]), tmp_path / "model.safetensors")
    old_score = multibox.load(tmp_path, device="cpu").predict(IMAGE, score=0).scores[0]

    def build_modified(card):
        network = plain.assemble(card)
        network.backbone.coarse.append(torch.nn.Hardsigmoid())
        network.backbone.fine.append(torch.nn.Hardsigmoid())
        return network

    multibox.register(replace(plain, assemble=build_modified))
    assert multibox.load(tmp_path, device="cpu").predict(IMAGE, score=0).scores[0] != old_score


def test_builtin_name_cannot_be_registered():
    with pytest.raises(MultiboxError, match="built-in architecture"):
        multibox.register(registry.get_architecture("nano"))
