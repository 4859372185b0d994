"""A mock Hugging Face hub on localhost, for use with the real hub client."""

import json
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

from huggingface_hub import constants

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        content = self._read_content()
        error_code = "" if content else "EntryNotFound"
        if not self.path.startswith(("/acme/tiny/", "/api/models/acme/tiny/")):
            error_code = "RepoNotFound"
        self.send_response(404 if error_code else 200)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        for name, value in self.server.extra_headers.items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def _read_content(self):
        directory = self.server.directory
        if not self.path.startswith("/api/"):
            file = directory / unquote(self.path.split("/", 5)[-1])
            return file.read_bytes() if file.is_file() else b""
        if "/tree/" not in self.path:
            return json.dumps({"id": "acme/tiny", "sha": self.server.commit}).encode()
        names = [file.relative_to(directory).as_posix() for file in directory.rglob("*.*")]
        entries = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
        return json.dumps(entries).encode()

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_hub(directory, cache_directory, monkeypatch):
    """Serve `directory` as `acme/tiny`. The server's `requests` lists each path and user agent."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.directory, server.requests, server.extra_headers = directory, [], {}
    server.commit = COMMIT
    url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
