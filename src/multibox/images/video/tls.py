"""Certificate verification for HTTPS, RTSPS and RTMPS streams."""

import os
import socket
import ssl
import sys
from pathlib import Path
from urllib.parse import urlsplit

from multibox.images.video.base import StreamUrl
from multibox.utils.errors import MultiboxError

_DEFAULT_PORTS = {"https": 443, "rtsps": 322, "rtmps": 443}
_FFMPEG_CA_FILE = "/etc/pki/tls/cert.pem"  # the only default of PyAV's Linux wheels
_DEBIAN_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"


def get_tls_options(url: StreamUrl) -> dict[str, str]:
    """Return FFmpeg's TLS options. Plain HTTP needs them too, because it may redirect."""
    ca_file = _find_ca_file()
    if ca_file and url.scheme in _DEFAULT_PORTS and not Path(ca_file).is_file():
        raise MultiboxError(f"{url}: cannot be opened (SSL_CERT_FILE={ca_file} is not a file).")
    return {"tls_verify": "1", "ca_file": ca_file} if ca_file else {"tls_verify": "1"}


def needs_ca_file() -> bool:
    """Return whether FFmpeg's default certificates are missing, or overridden by the user."""
    is_missing = sys.platform == "linux" and not Path(_FFMPEG_CA_FILE).is_file()
    return is_missing or bool(os.environ.get("SSL_CERT_FILE"))


def create_tls_context() -> ssl.SSLContext:
    """Create a client context that trusts the same certificates as `get_tls_options`."""
    context = ssl.create_default_context(cafile=_find_ca_file())
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # FFmpeg is not strict
    return context


def diagnose_handshake(url: StreamUrl, timeout: float) -> str | None:
    """Repeat the handshake to describe its failure, which FFmpeg reports only as an I/O error."""
    if url.scheme not in _DEFAULT_PORTS:
        return None
    try:
        parts, context = urlsplit(url.url), create_tls_context()
        address = parts.hostname, parts.port or _DEFAULT_PORTS[url.scheme]
        with socket.create_connection(address, timeout) as connection:
            context.wrap_socket(connection, server_hostname=parts.hostname).close()
    except (OSError, ValueError) as error:
        return describe_tls_error(error)
    return None


def describe_tls_error(error: BaseException) -> str | None:
    """Describe the cause and the remedy of `error`, or return `None` if it is not a TLS error."""
    match error:
        case ssl.SSLCertVerificationError():
            return (
                f"certificate verification failed: {error.verify_message.rstrip('.')}. "
                "For a private certificate authority, set SSL_CERT_FILE to its PEM file"
            )
        case ssl.SSLError(library="X509" | "PEM"):
            return f"{_find_ca_file()} contains no certificate in PEM format"
        case ssl.SSLError():
            return f"TLS handshake failed: {error.reason}"
    return None


def _find_ca_file() -> str | None:
    """Return the file of trusted certificates, or `None` to use the operating system's store."""
    if (configured := os.environ.get("SSL_CERT_FILE")) or sys.platform != "linux":
        return configured or None
    import certifi

    candidates = ssl.get_default_verify_paths().openssl_cafile, _DEBIAN_CA_FILE
    return next((path for path in candidates if Path(path).is_file()), certifi.where())
