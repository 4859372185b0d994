from dataclasses import replace

import numpy as np
import pytest
from support.exports import CARD, IMAGE, build_tiny_network, make_torch_detector
from support.inference import assert_detections_close, build_test_network
from torch import nn

import multibox
from multibox.exporting import ncnn
from multibox.models.layers import L2Norm


@pytest.mark.slow
def test_nano_export_matches_pytorch_with_crlf_line_endings(tmp_path):
    exported = multibox.export(build_test_network(), out=tmp_path / "nano.param")
    assert sorted(exported.files + exported.sidecars) == sorted(tmp_path.iterdir())
    exported.path.write_bytes(exported.path.read_bytes().replace(b"\n", b"\r\n"))
    options = {"score": 0, "max_detections": 10}
    expected = make_torch_detector(build_test_network()).predict(IMAGE, **options)
    assert_detections_close(multibox.load(exported.path).predict(IMAGE, **options), expected)

    (tmp_path / "nano.bin").unlink()
    with pytest.raises(multibox.MultiboxError, match=r"needs its weights, nano\.bin"):
        multibox.load(exported.path)


def test_float16_halves_weights_of_bgr_model(tmp_path):
    network = build_tiny_network(normalisation=replace(CARD.normalisation, order="bgr"))
    path, weights = multibox.export(network, out=tmp_path / "a.param", float16=True).files
    assert weights.stat().st_size < 2.2 * sum(tensor.numel() for tensor in network.parameters())
    pixels = IMAGE[None, :48, :64].copy()
    expected = make_torch_detector(network).engine.run(pixels)[1]
    np.testing.assert_allclose(multibox.load(path).engine.run(pixels)[1], expected, atol=0.01)


def test_l2_norm_reduces_only_over_channels(tmp_path):
    network = build_tiny_network()
    network.backbone.first = nn.Sequential(
        network.backbone.first, L2Norm(network.backbone.first.out_channels, scale=2.0)
    )
    path = multibox.export(network, out=tmp_path / "a.param").path
    pixels = IMAGE[None, :48, :64].copy()
    expected = make_torch_detector(network).engine.run(pixels)[1]
    np.testing.assert_allclose(multibox.load(path).engine.run(pixels)[1], expected, atol=1e-3)


def test_unsupported_layer_is_reported(tmp_path):
    class ThresholdGate(nn.Module):  # like RefineDet's objectness filter
        def forward(self, features):
            return [features[0] * (features[0] >= 0.5)]

    network = build_tiny_network()
    network.neck = ThresholdGate()
    with pytest.raises(multibox.MultiboxError, match=r"does not support this tiny .* torch\.ge"):
        multibox.export(network, out=tmp_path / "a.param")
    assert not any(tmp_path.iterdir())


def test_incorrect_conversion_is_not_written(tmp_path, monkeypatch):
    convert, altered_network = ncnn._convert_network, build_tiny_network()
    altered_network.backbone.first.weight.data[0] = 0
    monkeypatch.setattr(
        ncnn, "_convert_network", lambda _, float16: convert(altered_network, float16)
    )
    with pytest.raises(multibox.MultiboxError, match="differs from the source model"):
        multibox.export(build_tiny_network(), out=tmp_path / "a.param")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.param", "a.bin", "a.param.json"])
def test_all_files_are_written_or_none(tmp_path, name, monkeypatch):
    def export_during_user_write(*_, **__):
        (tmp_path / name).write_text("user content")
        return ncnn.NcnnFiles(b"param", b"weights")

    monkeypatch.setattr(ncnn, "export_ncnn", export_during_user_write)
    with pytest.raises(multibox.MultiboxError, match=f"{name}: already exists"):
        multibox.export(build_tiny_network(), out=tmp_path / "a.param")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "user content"}
