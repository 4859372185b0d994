import logging

import pytest
import torch
from support.checkpoints import make_zero_state_dict
from torchvision.models import get_weight

from multibox import MultiboxError
from multibox.importing import torchvision_weights
from multibox.importing.labels import COCO_CLASSES, COCO_CLASSES_BY_ID
from multibox.loading import resolve_model_path
from multibox.models.metadata import read_card


@pytest.fixture(autouse=True)
def offline_with_empty_caches(tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise OSError("no network")

    monkeypatch.setenv("MULTIBOX_CACHE", str(tmp_path / "multibox"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)


def test_coco_ids_match_torchvision():
    weights = get_weight(torchvision_weights.TORCHVISION_WEIGHTS["ssd300-coco"])
    assert tuple(weights.meta["categories"][1:]) == COCO_CLASSES_BY_ID


def test_named_weights_are_converted_once_unless_corrupt(tmp_path, monkeypatch):
    checkpoint = tmp_path / "torch/hub/checkpoints/ssdlite320_mobilenet_v3_large_coco-a79551df.pth"
    checkpoint.parent.mkdir(parents=True)
    torch.save(make_zero_state_dict("torchvision's SSDLite320", 90), checkpoint)
    with pytest.raises(MultiboxError, match="no network"):  # the SHA-256 does not match the name
        resolve_model_path("ssdlite320-coco")

    monkeypatch.setattr(torchvision_weights, "compute_sha256", lambda _: bytes.fromhex("a79551df"))
    path = resolve_model_path("ssdlite320-coco")
    path.write_bytes(path.read_bytes()[:-9])
    assert resolve_model_path("ssdlite320-coco") == path  # converted again
    assert (read_card(path).classes, read_card(path).spare_logits) == (COCO_CLASSES, 10)
    checkpoint.unlink()
    assert resolve_model_path("ssdlite320-coco") == path


def test_download_is_logged_and_its_failure_explained(caplog):
    caplog.set_level(logging.INFO, "multibox")
    with pytest.raises(MultiboxError, match=r"no network.*Save https://.* as .*ssd300_vgg16_coco"):
        resolve_model_path("ssd300-coco")
    assert "Downloading ssd300-coco from https://" in caplog.text
