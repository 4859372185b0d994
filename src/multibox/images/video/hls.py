"""Downloads for HLS over HTTPS. FFmpeg's demuxer does not pass `ca_file` to its own requests."""

import re
from base64 import b64encode
from functools import cached_property
from http.client import HTTPException, InvalidURL
from io import BytesIO
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import HTTPSHandler, OpenerDirector, Request, build_opener

from multibox.images.video.tls import create_tls_context, describe_tls_error
from multibox.utils.errors import summarize_error

_MAX_RESOURCE_BYTES = 2**30
_PLAYLIST_URI = re.compile(r'^[^#\s].*?(?=\s*$)|(?<=URI=")[^"]+', re.MULTILINE)


class HlsDownloader:
    """An `io_open` callback for PyAV, which downloads one playlist or segment per call."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.failure: str | None = None  # the cause of the most recent failed download

    @cached_property
    def _opener(self) -> OpenerDirector:
        return build_opener(HTTPSHandler(context=create_tls_context()))

    def __call__(self, url: str, _flags: int, options: dict[str, str]) -> BytesIO:
        """Return an empty file on failure, so that FFmpeg skips the segment as it usually does."""
        try:
            return BytesIO(self._download(url, options))
        except (OSError, ValueError, HTTPException) as error:
            reason = getattr(error, "reason", None)  # urllib wraps socket and TLS errors
            cause = reason if isinstance(reason, OSError) else error
            self.failure = describe_tls_error(cause) or summarize_error(cause)
            return BytesIO()

    def _download(self, url: str, options: dict[str, str]) -> bytes:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):  # FFmpeg adds `crypto+` for encrypted segments
            raise ValueError("encrypted or non-HTTP HLS segments are unsupported")
        user_info, _, host = parts.netloc.rpartition("@")
        request = Request(parts._replace(netloc=host).geturl())
        if user_info:
            token = b64encode(unquote(user_info).encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        start, end = int(options.get("offset", 0)), int(options.get("end_offset", 0))
        if end:
            request.add_header("Range", f"bytes={start}-{end - 1}")
        try:
            response = self._opener.open(request, timeout=self._timeout)
        except InvalidURL:  # its message has the URL, which may contain a token
            raise ValueError("invalid URL") from None
        with response:
            content = response.read(_MAX_RESOURCE_BYTES)
            if response.read(1):
                raise ValueError(f"an HLS segment exceeds {_MAX_RESOURCE_BYTES // 2**30} GiB")
        if content.startswith(b"#EXTM3U") and response.url != request.full_url:
            # FFmpeg does not see the redirect, so resolve relative URIs for it.
            playlist = content.decode()
            return _PLAYLIST_URI.sub(lambda uri: urljoin(response.url, uri[0]), playlist).encode()
        return content[start:end] if end and response.status != 206 else content
