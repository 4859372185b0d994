import traceback
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from threading import Thread, Timer
from time import sleep

import pytest
from support.hls import HlsServer
from support.video import LiveServer, make_numbered_frame, read_frame_number, write_video

from multibox.images.video.base import StreamUrl
from multibox.images.video.reader import open_video
from multibox.utils.errors import MultiboxError


@pytest.fixture(params=["http", "rtsp"])
def server(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("multibox.images.video.live.RETRY_DELAY_SECONDS", 0.02)
    server = LiveServer(request.param)
    yield server
    server.stop()


def test_slow_consumer_gets_the_latest_frame_across_a_reconnect(server):
    with closing(open_video(StreamUrl(server.get_url()))) as video:
        frames = video.read_frames()
        first = next(frames)
        sleep(0.3)
        second = next(frames)
        assert read_frame_number(second.get_pixels()) - read_frame_number(first.get_pixels()) > 5
        server.stop()
        Timer(0.1, server.start).start()
        restart_frame = (server.get_frame_age(0) + 0.1) * server.rate
        third = next(
            frame for frame in frames if read_frame_number(frame.get_pixels()) > restart_frame
        )
        assert first.index < second.index < third.index
        assert first.time < second.time < third.time


@pytest.mark.parametrize("is_stalled", [False, True])
def test_reconnect_times_out_without_leaking_the_password(
    server, monkeypatch, caplog, capfd, is_stalled
):
    monkeypatch.setattr("multibox.images.video.live.RECONNECT_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(
        "multibox.images.video.containers.READ_TIMEOUT_SECONDS", 1 if is_stalled else 10
    )
    url = StreamUrl(server.get_url("admin:" + "s3cret@"))
    with closing(open_video(url)) as video:
        frames = video.read_frames()
        next(frames)
        server.is_stalled = is_stalled
        if not is_stalled:
            server.stop()
        with pytest.raises(
            MultiboxError, match=r"127.0.0.1:\d+/live: connection lost after"
        ) as lost:
            list(frames)
    server.stop()
    with pytest.raises(MultiboxError, match="cannot be opened") as refused:
        open_video(url)
    tracebacks = [
        *traceback.format_exception(lost.value),
        *traceback.format_exception(refused.value),
    ]
    assert "s3cret" not in "".join([*tracebacks, caplog.text, capfd.readouterr().err, repr(url)])


def test_hls_yields_every_frame_once_and_ends_with_its_playlist(monkeypatch, caplog):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("multibox.images.video.live.RETRY_DELAY_SECONDS", 0.02)
    monkeypatch.setattr("multibox.images.video.live.MAX_SEGMENT_LAG_SECONDS", 100)
    with (
        HlsServer(count(2, 2).__next__, segment_count=4) as server,
        closing(open_video(StreamUrl(server.url))) as video,
    ):
        assert video.is_live
        frames = [(read_frame_number(item.get_pixels()), item.time) for item in video.read_frames()]
    assert frames == [(number, pytest.approx(number / 100)) for number in range(40)]
    assert "connection lost" not in caplog.text


def test_file_on_a_web_server_yields_every_frame(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_video(tmp_path / "a.ts", [make_numbered_frame(number) for number in range(50)])
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with closing(open_video(StreamUrl(f"http://127.0.0.1:{server.server_port}/a.ts"))) as video:
            assert [read_frame_number(frame.get_pixels()) for frame in video.read_frames()] == list(
                range(50)
            )
        server.shutdown()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://me:s3@c/r#t@cam:554/1?channel=2", "rtsp://cam:554/1?channel=2"),
        ("HTTP://cam/a?user=me&pwd=s3&size=2", "http://cam/a?user=me&pwd=***&size=2"),
        ("rtsp://cam/user=me_password=s3_channel=1", "rtsp://cam/user=me_password=***"),
        ("http://cam/a?password=s3@cret", "http://***"),
    ],
)
def test_url_is_formatted_without_credentials(url, expected):
    assert str(StreamUrl(url)) == expected
