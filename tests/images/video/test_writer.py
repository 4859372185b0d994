from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from support.inference import draw_blobs
from support.video import read_video, write_video

from multibox.images.video.reader import open_video
from multibox.images.video.writer import VideoWriter

FRAME = draw_blobs((96, 64), (0, 0, 32, 16))


def transcode(source, stride=1):
    path = source.with_name("copy.mp4")
    with closing(open_video(source)) as video, path.open("wb") as file:
        writer = VideoWriter(file, video, stride)
        for frame in video.read_frames(stride):
            writer.write(frame.get_pixels(), frame.time)
        writer.close()
    return path


@pytest.mark.parametrize("size", [(96, 64), (97, 65)])
def test_output_is_h264_yuv420p_with_the_same_colors(tmp_path, size):
    pixels = np.full((size[1], size[0], 3), (200, 60, 120), np.uint8)
    path = transcode(write_video(tmp_path / "a.mkv", [pixels] * 3))
    with av.open(path) as container:
        decoder = container.streams.video[0].codec_context
        assert (decoder.name, decoder.pix_fmt) == ("h264", "yuv420p")
        assert container.streams.video[0].frames == 3
    assert abs(read_video(path)[1][0][: size[1], : size[0]].astype(int) - pixels).max() <= 5


@pytest.mark.parametrize("stride", [1, 2])
def test_variable_frame_rate_is_preserved(tmp_path, stride):
    times = [0, 0.04, 0.08, 1, 1.5, 4.9, 4.94, 4.98]
    source = write_video(tmp_path / "a.mp4", [FRAME] * 8, times=times, audio=("aac", 1))
    path = transcode(source, stride)
    assert read_video(path)[0] == pytest.approx(times[::stride], abs=1e-4)
    with av.open(path) as copy, av.open(source) as original:
        assert copy.duration == pytest.approx(original.duration, abs=2000)


def test_nonstandard_frame_rate_is_preserved(tmp_path):
    rate = Fraction(211222, 1000)
    times, _ = read_video(transcode(write_video(tmp_path / "a.mov", [FRAME] * 6, rate)))
    assert times == pytest.approx([index / rate for index in range(6)])


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(".mp4", "aac"), (".ts", "aac"), (".ts", "mp2"), (".mkv", "mp3"), (".mov", "pcm_s16le")],
)
def test_audio_is_complete_and_synchronized(tmp_path, suffix, codec):
    source = write_video(tmp_path / f"a{suffix}", [FRAME] * 30, Fraction(10), audio=(codec, 4))
    with av.open(path := transcode(source)) as container:
        frames = list(container.decode(audio=0))
    assert frames[0].time == pytest.approx(0, abs=0.06)
    assert sum(frame.samples / frame.sample_rate for frame in frames) == pytest.approx(4, abs=0.1)
    assert frames[50].to_ndarray().max() > 0.3
    assert read_video(path)[0][0] == 0


def test_pixel_aspect_ratio_is_preserved(tmp_path):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    with av.open(
        transcode(write_video(tmp_path / "a.mp4", [FRAME] * 2, setup=set_aspect_ratio))
    ) as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)
