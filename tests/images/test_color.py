"""Frames are encoded with the forward equations of H.273 and BT.2100, and read back from a file."""

from contextlib import closing

import av
import numpy as np
import pytest

from multibox.images.video.reader import open_video
from multibox.utils.errors import MultiboxError

COLORS = np.array([[64] * 3, [128] * 3, [170, 60, 50], [60, 160, 70], [50, 70, 180]])
LUMA = np.array([0.2627, 0.6780, 0.0593])
BT709_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)
YCGCO, BT2020_NCL, BT2020_CL, ICTCP, PQ, HLG = 8, 9, 10, 14, 16, 18


def round_trip(path, signals, matrix, transfer=2, full_range=False):
    """Encode (N, 3) luma and chroma `signals` as 10-bit patches, and return the decoded colors."""
    levels = signals * ([1023] * 3 if full_range else [876, 896, 896])
    levels = (levels + np.array([0 if full_range else 64, 512, 512])).round().astype(np.uint16)
    frame = av.VideoFrame(32 * len(signals), 32, "yuv420p10le")
    for plane, values in zip(frame.planes, levels.T, strict=True):
        rows = np.frombuffer(plane, np.uint16).reshape(plane.height, -1)
        rows[:, : plane.width] = values.repeat(plane.width // len(values))
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 30, width=frame.width, height=frame.height)
        stream.codec_context.pix_fmt = frame.format.name
        for target in (frame, stream.codec_context):
            target.colorspace, target.color_trc = matrix, transfer
            target.color_primaries, target.color_range = 9, 1 + full_range
        container.mux(stream.encode(frame) + stream.encode(None))
    with closing(open_video(path)) as video:
        [decoded] = video.read_frames()
        return decoded.get_pixels()[16, 16::32].astype(int)


def encode_ycbcr(rgb):
    luma = rgb @ LUMA
    return np.column_stack([luma, (rgb[:, 2] - luma) / 1.8814, (rgb[:, 0] - luma) / 1.4746])


def encode_pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(nits):
    scene = nits / 1000 * (nits @ LUMA / 1000)[:, None] ** (-1 / 6)
    highlights = 0.17883277 * np.log(abs(12 * scene - 0.28466892)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), highlights)


def convert_to_nits(colors):
    return 203 * (colors / 255) ** 2.4 @ BT709_TO_BT2020.T


@pytest.mark.parametrize("full_range", [False, True])
def test_ycgco_is_converted(tmp_path, full_range):
    signals = COLORS / 255 @ np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]).T / 4
    colors = round_trip(tmp_path / "a.mkv", signals, YCGCO, full_range=full_range)
    np.testing.assert_allclose(colors, COLORS, atol=2)


def test_constant_luminance_is_converted(tmp_path):
    rgb = COLORS / 255
    luma = 1.099 * (((rgb + 0.099) / 1.099) ** (1 / 0.45) @ LUMA) ** 0.45 - 0.099
    blue, red = rgb[:, 2] - luma, rgb[:, 0] - luma
    chroma = blue / np.where(blue <= 0, 1.9404, 1.5816), red / np.where(red <= 0, 1.7184, 0.9936)
    colors = round_trip(tmp_path / "a.mkv", np.column_stack([luma, *chroma]), BT2020_CL)
    np.testing.assert_allclose(colors, COLORS, atol=2)


@pytest.mark.parametrize(("transfer", "encode"), [(PQ, encode_pq), (HLG, encode_hlg)])
def test_hdr_keeps_midtones_and_compresses_highlights(tmp_path, transfer, encode):
    nits = np.vstack([convert_to_nits(COLORS), np.outer([203, 400, 1000], [1, 1, 1])])
    colors = round_trip(tmp_path / "a.mkv", encode_ycbcr(encode(nits)), BT2020_NCL, transfer)
    np.testing.assert_allclose(colors[:5], COLORS, atol=5)
    assert 220 < colors[5, 0] < colors[6, 0] < colors[7, 0] < 255


def test_ictcp_is_converted(tmp_path):
    lms = convert_to_nits(COLORS) @ np.array([[1688, 683, 99], [2146, 2951, 309], [262, 462, 3688]])
    matrix = np.array([[2048, 6610, 17933], [2048, -13613, -17390], [0, 7003, -543]])
    colors = round_trip(tmp_path / "a.mkv", encode_pq(lms / 4096) @ matrix / 4096, ICTCP, PQ)
    np.testing.assert_allclose(colors, COLORS, atol=5)


def test_unsupported_matrix_error_names_the_file(tmp_path):
    with pytest.raises(MultiboxError, match=r"a\.mkv: cannot be converted .* color matrix 11"):
        round_trip(tmp_path / "a.mkv", encode_ycbcr(COLORS / 255), matrix=11)
