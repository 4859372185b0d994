"""multibox models that are shared on a mock hub."""

import shutil
import sys
from pathlib import Path

import pytest
from support.exports import IMAGE, TINY_TFLITE
from support.hub import COMMIT, serve_mock_hub
from support.inference import assert_detections_close

import multibox
from multibox.loading import load_card, resolve_model
from multibox.models.metadata import read_card

MODEL = Path(__file__).parents[1] / "releases" / "version2" / "run" / "model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (directory := tmp_path / "repository").mkdir()
    (directory / ".gitattributes").write_text("*.safetensors filter=lfs\n")
    with serve_mock_hub(directory, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.mark.parametrize("filename", ["model.safetensors", "blood cells.safetensors"])
def test_uploaded_model_is_downloaded_once(hub, filename, caplog):
    shutil.copy(MODEL, hub.directory / filename)
    shutil.copy(TINY_TFLITE, hub.directory)
    assert load_card("hf:acme/tiny") == read_card(MODEL)
    assert caplog.text.count("Downloading hf:acme/tiny") == 1
    hub.requests.clear()
    assert load_card(f"hf:acme/tiny@{COMMIT}") == read_card(MODEL)
    assert not hub.requests
    assert load_card("hf:acme/tiny") == read_card(MODEL)
    assert {path.rpartition("/")[2] for path, _ in hub.requests} == {".gitattributes"}


@pytest.mark.parametrize("filename", ["model.safetensors", "cells.safetensors"])
def test_new_upload_replaces_the_cached_model_also_offline(hub, filename, monkeypatch):
    shutil.copy(MODEL, hub.directory / filename)
    assert resolve_model("hf:acme/tiny").read_bytes() == MODEL.read_bytes()
    shutil.copy(new_model := MODEL.parents[1] / "model.safetensors", hub.directory / filename)
    hub.commit = "d" * 40
    assert resolve_model("hf:acme/tiny").read_bytes() == new_model.read_bytes()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert resolve_model("hf:acme/tiny").read_bytes() == new_model.read_bytes()
    assert resolve_model(f"hf:acme/tiny@{COMMIT}").read_bytes() == MODEL.read_bytes()


def test_uploaded_model_with_unrelated_config_resolves_to_its_file(hub):
    shutil.copy(MODEL, hub.directory)
    (hub.directory / "config.json").write_text('{"library": "multibox"}')
    assert resolve_model("hf:acme/tiny").read_bytes() == MODEL.read_bytes()


def test_uploaded_export_predicts_without_transformers(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    shutil.copy(TINY_TFLITE, hub.directory)
    expected = multibox.load(TINY_TFLITE).predict(IMAGE)
    assert len(expected)
    assert_detections_close(multibox.load("hf:acme/tiny").predict(IMAGE), expected)


def test_one_of_several_models_must_be_named(hub):
    (hub.directory / "v2").mkdir()
    for filename in ("a.safetensors", "v2/b.safetensors"):
        shutil.copy(MODEL, hub.directory / filename)
    assert load_card("hf:acme/tiny/v2/b.safetensors") == read_card(MODEL)
    with pytest.raises(multibox.MultiboxError, match=r"2 model files.* hf:acme/tiny/a\.safet"):
        load_card("hf:acme/tiny")
    with pytest.raises(multibox.MultiboxError, match=r"has no file c\.onnx"):
        load_card("hf:acme/tiny/c.onnx")


def test_model_uploaded_after_a_failed_load_is_found(hub):
    with pytest.raises(multibox.MultiboxError, match="has no multibox model file"):
        load_card("hf:acme/tiny")
    shutil.copy(MODEL, hub.directory)
    hub.commit = "d" * 40
    assert load_card("hf:acme/tiny") == read_card(MODEL)
