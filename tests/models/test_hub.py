"""The download cache, with the real hub client and with Xet both enabled and disabled."""

import sys
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub import constants, file_download
from safetensors.numpy import save
from support.hub import serve_mock_hub

from multibox.models.hub import fetch_hub_file

FILENAME, CONTENT = "model.safetensors", save({"weight": np.zeros(100)})
XET_HASH = "ab" * 32  # has the same form as a SHA-256

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the cache needs symlinks")


@pytest.fixture(params=[True, False], ids=["xet", "http"])
def use_xet(request, tmp_path, monkeypatch):
    """Serve one file, and override the environment's Xet settings. Xet's transfer is mocked."""

    def download_with_xet(*, incomplete_path, **_):
        incomplete_path.write_bytes(CONTENT)

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", not request.param)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS", False)
    monkeypatch.setattr(file_download, "is_xet_available", lambda: request.param)
    monkeypatch.setattr(file_download, "xet_get", download_with_xet)
    (tmp_path / FILENAME).write_bytes(CONTENT)
    with serve_mock_hub(tmp_path, tmp_path / "cache", monkeypatch) as server:
        server.extra_headers = {"X-Xet-Hash": XET_HASH, "X-Xet-Refresh-Route": "/unused"}
        yield request.param


def test_file_is_downloaded_once_and_then_loads_offline(use_xet, monkeypatch):
    on_download = Mock()
    path = fetch_hub_file("acme/tiny", FILENAME, on_download)
    assert path.read_bytes() == CONTENT
    assert (path.resolve().name == XET_HASH) == use_xet

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_hub_file("acme/tiny", FILENAME, on_download) == path
    assert on_download.call_count == 1


@pytest.mark.usefixtures("use_xet")
def test_corrupt_file_is_downloaded_again(caplog):
    on_download = Mock()
    path = fetch_hub_file("acme/tiny", FILENAME, on_download)
    path.chmod(0o644)  # Xet's blobs are read-only
    path.write_bytes(CONTENT[:-1] + b"?")

    for _ in range(2):
        assert fetch_hub_file("acme/tiny", FILENAME, on_download).read_bytes() == CONTENT
        assert on_download.call_count == 2
    assert f"{FILENAME} of acme/tiny is corrupt" in caplog.text
