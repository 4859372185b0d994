"""HTTPS video from a loopback server with a self-signed certificate."""

import shutil
import ssl
import subprocess
import sys
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from support.video import make_numbered_frame, write_video

from multibox.images.video import tls
from multibox.images.video.base import StreamUrl
from multibox.images.video.reader import open_video
from multibox.utils.errors import MultiboxError

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("openssl"),
    reason="needs openssl, and FFmpeg's GnuTLS backend",
)

HLS_OPTIONS = {
    "segments": {},
    "fragments": {"hls_segment_type": "fmp4"},
    "ranges": {"hls_flags": "single_file"},
}


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith("/moved/"):
            return super().do_GET()
        self.send_response(302 if self.path.endswith(".m3u8") else 404)
        self.send_header("Location", self.path.removeprefix("/moved"))
        return self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serve `a.ts` and playlists. The certificate is valid for 127.0.0.1, not for localhost."""
    directory = tmp_path_factory.mktemp("https")
    frames = [make_numbered_frame(number) for number in range(6)]
    write_video(directory / "a.ts", frames)
    for name, options in HLS_OPTIONS.items():
        write_video(
            directory / f"{name}.m3u8",
            frames,
            options={"hls_time": "0.05", **options},
            setup=lambda stream: setattr(stream.codec_context, "gop_size", 2),
        )
    key = '#EXT-X-KEY:METHOD=AES-128,URI="a.ts"\n#EXTINF'
    playlist = (directory / "segments.m3u8").read_text()
    (directory / "encrypted.m3u8").write_text(playlist.replace("#EXTINF", key, 1))
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "certificate.pem", directory / "key.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.ca_file = str(directory / "certificate.pem")
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def clear_environment(monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


def count_frames(server, name="a.ts", host="127.0.0.1", scheme="https"):
    url = StreamUrl(f"{scheme}://user:secret@{host}:{server.server_port}/{name}")
    with closing(open_video(url)) as video:
        return len(list(video.read_frames()))


@pytest.mark.parametrize(
    "name", ["a.ts", *(f"{name}.m3u8" for name in HLS_OPTIONS), "moved/fragments.m3u8"]
)
def test_ssl_cert_file_is_trusted(server, monkeypatch, name):
    monkeypatch.setenv("SSL_CERT_FILE", server.ca_file)
    assert count_frames(server, name) == 6


def test_system_certificates_are_trusted_by_default(server, monkeypatch):
    paths = ssl.get_default_verify_paths()._replace(openssl_cafile="/missing")
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    monkeypatch.setattr(tls, "_DEBIAN_CA_FILE", server.ca_file)
    assert count_frames(server) == 6


@pytest.mark.parametrize("scheme", ["https", "rtsps", "rtmps"])
def test_untrusted_certificate_is_rejected(server, scheme):
    with pytest.raises(MultiboxError, match=r"self-signed certificate.*SSL_CERT_FILE") as raised:
        count_frames(server, scheme=scheme)
    assert "secret" not in str(raised.value)


def test_hls_errors_name_the_cause(server, monkeypatch):
    monkeypatch.setattr(tls, "_FFMPEG_CA_FILE", "/missing")
    with pytest.raises(MultiboxError, match="self-signed certificate"):
        count_frames(server, "segments.m3u8")
    monkeypatch.setenv("SSL_CERT_FILE", server.ca_file)
    with pytest.raises(MultiboxError, match="404"):
        count_frames(server, "missing.m3u8")
    with pytest.raises(MultiboxError, match="encrypted"):
        count_frames(server, "encrypted.m3u8")


def test_wrong_host_name_is_rejected(server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", server.ca_file)
    with pytest.raises(MultiboxError, match="not valid for 'localhost'"):
        count_frames(server, host="localhost")


def test_invalid_ssl_cert_file_is_reported(server, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(path := tmp_path / "ca.pem"))
    with pytest.raises(MultiboxError, match=r"SSL_CERT_FILE=.*ca\.pem is not a file"):
        count_frames(server)
    path.write_text("not a certificate")
    with pytest.raises(MultiboxError, match=r"ca\.pem contains no certificate"):
        count_frames(server)
