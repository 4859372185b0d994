import os
import sys
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from support.inference import draw_blobs
from support.video import NTSC, write_video

from multibox.images.decode import read_image
from multibox.images.inputs import generate_test_image
from multibox.images.video.reader import open_video
from multibox.inference.sources import find_sources
from multibox.utils.errors import MultiboxError

FRAME = draw_blobs((96, 64), (0, 0, 32, 16))
NOISY_FRAMES = [generate_test_image((96, 64), seed) for seed in range(2)] * 20


def read_all_frames(path, stride=1):
    with closing(open_video(path)) as video:
        return list(video.read_frames(stride))


def is_similar(a, b):
    return a.shape == b.shape and abs(a.astype(int) - b).mean() < 5


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts", ".flv", ".h264"])
def test_frames_have_index_and_time(tmp_path, suffix):
    frames = read_all_frames(write_video(tmp_path / f"vidéo 1{suffix}", [FRAME] * 10), stride=3)
    assert [frame.index for frame in frames] == [0, 3, 6, 9]
    if suffix != ".h264":  # which has no timestamps
        expected = [index / NTSC for index in (0, 3, 6, 9)]
        assert [frame.time for frame in frames] == pytest.approx(expected, abs=1e-3)
    assert is_similar(frames[0].get_pixels(), FRAME)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("name", [b"\xff.mp4", b"http:a.mp4"])
def test_unusual_file_name_is_opened_as_a_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert len(read_all_frames(write_video(os.fsdecode(name), [FRAME] * 2))) == 2


@pytest.mark.parametrize(
    ("quarter_turns", "flipped"), [(1, False), (2, False), (3, False), (1, True)]
)
def test_display_rotation_is_applied(tmp_path, quarter_turns, flipped):
    def set_rotation(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=flipped)

    first, _ = read_all_frames(write_video(tmp_path / "a.mp4", [FRAME] * 2, setup=set_rotation))
    upright = np.rot90(FRAME, quarter_turns)
    assert is_similar(first.get_pixels(), upright[:, ::-1] if flipped else upright)


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mp4", ".flv"])
def test_truncated_video_reports_the_frame_count(tmp_path, suffix):
    options = {"movflags": "faststart"} if suffix == ".mp4" else {}
    content = write_video(
        path := tmp_path / f"a{suffix}", NOISY_FRAMES, options=options
    ).read_bytes()
    assert len(read_all_frames(path)) == 40
    path.write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(MultiboxError, match=rf"a\{suffix}: truncated after 2\d of 4\d"):
        read_all_frames(path)


@pytest.mark.parametrize("suffix", [".mkv", ".mp4", ".ts", ".flv"])
def test_audio_longer_than_video_is_not_truncation(tmp_path, suffix):
    path = write_video(tmp_path / f"a{suffix}", [FRAME] * 10, audio=("aac", 3))
    assert len(read_all_frames(path)) == 10


def test_losslessly_trimmed_video_is_not_truncation(tmp_path):
    """Trimming keeps the frames since the previous keyframe, hidden by an edit list."""
    original, trimmed = (
        write_video(tmp_path / "a.mp4", NOISY_FRAMES, Fraction(10)),
        tmp_path / "b.mp4",
    )
    with av.open(original) as source, av.open(trimmed, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.pts = packet.dts = packet.pts - int(3 / packet.time_base)
                packet.stream = stream
                output.mux(packet)
    assert [frame.time for frame in read_all_frames(trimmed)] == pytest.approx(np.arange(10) / 10)


@pytest.mark.parametrize("content", [b"", b"no video" * 100])
def test_unreadable_file_raises_without_ffmpeg_output(tmp_path, capfd, content):
    (path := tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(MultiboxError, match=r"bad\.mp4: cannot be opened"):
        open_video(path)
    assert capfd.readouterr().err == ""


def test_mpeg_ts_that_ends_inside_a_packet_is_truncated(tmp_path):
    content = write_video(path := tmp_path / "a.ts", NOISY_FRAMES).read_bytes()
    path.write_bytes(content[: len(content) // 2 | 1])
    with pytest.raises(MultiboxError, match=r"a\.ts: truncated after"):
        read_all_frames(path)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".avif", ".gif"])
def test_animated_image_is_a_video(tmp_path, suffix, caplog, monkeypatch):
    monkeypatch.setattr("multibox.images.decode._logged_warnings", set())
    images = [Image.new("RGB", (32, 32), (level, level, level)) for level in (0, 100, 200)]
    path = tmp_path / f"a{suffix}"
    images[0].save(path, save_all=True, append_images=images[1:], duration=[100, 300, 100])
    images[0].save(still_path := tmp_path / f"b{suffix}")
    assert [source.is_video for source in find_sources([path, still_path])[0]] == [True, False]
    frames = read_all_frames(path, stride=2)
    assert [(frame.index, frame.time) for frame in frames] == [(0, 0), (2, 0.4)]
    assert is_similar(frames[1].get_pixels(), np.asarray(images[2]))
    read_image(path)
    assert "only the first frame" in caplog.text
